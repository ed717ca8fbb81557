"""Runs `python ARGUMENTS` in a fork of a process that has already imported JAX, which saves 3 s."""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
# None of these starts JAX's threads, which a fork would lose.
CONTEXT.set_forkserver_preload(["auditor.cli", "auditor.engine.comparison", "auditor.audits.study"])


def python(*arguments, cwd):
    """The arguments are `-m MODULE ...` or `FILE ...`."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        child = CONTEXT.Process(target=_become, args=(arguments, cwd, dict(os.environ), streams))
        child.start()
        child.join()
        texts = (path.read_text(encoding="utf-8") for path in streams)
        return subprocess.CompletedProcess(arguments, child.exitcode, *texts)


def _become(arguments, cwd, environment, streams):
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.path.insert(0, str(cwd))
    try:
        if arguments[0] == "-m":
            sys.argv = list(arguments[1:])
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(arguments)
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.

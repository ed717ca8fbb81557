"""Runs the manual's Dask commands, on loopback."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

DASK_PORT = "8786"
READY = {"scheduler": "Scheduler at:", "worker": "Registered to:"}


def on_a_free_port(commands):
    """The usual port may belong to a real cluster."""
    if DASK_PORT not in commands:
        return commands
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return commands.replace(DASK_PORT, str(probe.getsockname()[1]))


@contextmanager
def running_dask(line, folder):
    words = shlex.split(line.removesuffix("&"))
    with subprocess.Popen(
        [sys.executable, "-m", *words],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as server:
        try:
            assert any(READY[words[1]] in logged for logged in server.stderr), f"{line} ended"
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)

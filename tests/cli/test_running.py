"""Tests what a run says while it is under way, and how Ctrl-C ends it."""

import json
import logging
import queue
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
from support import audit, laplace

from auditor import PureDP, Real, Records, check, mechanism, subsample
from auditor.backends.budget import Budget
from auditor.backends.threads import parallel_map
from auditor.cli.reporting import ProgressDisplay
from auditor.core.error_budget import ErrorBudget
from auditor.engine.runners import RunnerCache
from auditor.engine.series import _unfinished
from auditor.job import Finding
from auditor.options import Options
from auditor.spec.cases import expand
from auditor.spec.loading import load

COIN = """
@mechanism(claim=PureDP(1.1), data=Records(Integer(0, 1), n=1))
def told(data):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(0.25))
"""
# It takes hours, and does not come back to Python for a signal.
STUCK = """
import hashlib, os, signal, subprocess, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Only the main thread may do this.

def hang():
    print("stuck", flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 6400)
"""


@contextmanager
def running(folder, *arguments):
    command = [sys.executable, "-m", "auditor", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=folder, **pipes) as process:
        guard = threading.Timer(120, process.kill)
        guard.start()
        try:
            yield process
        finally:
            guard.cancel()
            process.kill()


def test_output_comes_as_it_is_known_and_ctrl_c_ends_a_native_call(write, tmp_path):
    others = """
@mechanism(claim=PureDP(1), data=Queries(1))
def typo(data):
    return undefined

@mechanism(claim=PureDP(1), data=Queries(1))
def branching(data):
    if data[0] > -1e99:
        calls.append(1)
    if len(calls) > 1:
        hang()
    return data

calls = []
"""
    write(STUCK + COIN + others)
    files = "--json", "r.json", "--junit", "r.xml", "--html", "r.html"
    with running(tmp_path, "check", "mechanism.py", *files) as process:
        assert process.stdout.readline().startswith("VERIFIED  told")
        assert process.stderr.readline().startswith("error: mechanism.py:16: running typo")
        note = process.stderr.readline()
        assert note.startswith("note: mechanism.py:18: branching: the model cannot be compiled")
        assert "mechanism.py:20" in note
        assert process.stderr.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
        assert (process.wait(), process.stderr.read()) == (130, "")
    assert "VERIFIED" not in rest
    assert rest.endswith("\n1 inconclusive, 1 verified, 1 could not be audited\n")
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["verdict"] for result in results] == ["verified", "inconclusive"]
    assert "1 verified" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert {path.name for path in tmp_path.iterdir()} == {"mechanism.py", *files[1::2]}


def test_ctrl_c_while_the_file_loads_keeps_the_old_report(write, tmp_path):
    write(STUCK.replace("signal.SIG_IGN", "lambda *_: None") + "hang()")
    (tmp_path / "r.json").write_text("old")
    with running(tmp_path, "check", "mechanism.py", "--json", "r.json") as process:
        assert process.stderr.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "")
    assert (tmp_path / "r.json").read_text() == "old"


def test_ctrl_c_leaves_no_worker_and_no_child_of_one(tmp_path):
    (tmp_path / "box.py").write_text("""
import subprocess, sys
from auditor import *
print("loaded")  # So a worker runs this file again, bad definition and all.

@black_box(claim=PureDP(-1), data=Queries(1))
def bad(data): ...

@black_box(claim=PureDP(1), data=Queries(1))
def stuck(data):
    subprocess.run([sys.executable, "-uc", "import time; print('stuck'); time.sleep(1000)"])
""")
    with running(tmp_path, "check", "box.py::stuck", "--json", "-") as process:
        assert "stuck\n" in process.stderr
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        # They hold the pipes too, which so close only once all have ended.
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, len(children) >= 2) == (130, True)
    (result,) = json.loads(output)["results"]
    assert result["notes"] == ["interrupted before any bound was confirmed"]


def test_files_are_written_though_the_reader_of_stdout_has_left(write, tmp_path):
    write(COIN + COIN.replace("told", "again"))
    with running(tmp_path, "check", "mechanism.py", "--json", "r.json") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 2)
    assert len(json.loads((tmp_path / "r.json").read_text())["results"]) == 2


def test_an_interrupted_result_keeps_its_bound_without_waiting_for_its_figures(write):
    (case,) = expand(load(str(write(COIN))), {})
    released = threading.Event()

    def work(job):
        found = Finding("counts", "finite_sample", 2.0, 2.0, None, None, {}, tuple)
        job.best = replace(found, distributions=released.wait)
        return _unfinished(case, job)

    bench, budget = RunnerCache(Options(0, 0.9, 100, None, "auto", 1)), Budget(100, None)
    result = bench.run(case, work, budget, stream=(0,), errors=ErrorBudget(0.1), on_progress=id)
    released.set()
    assert (result.verdict, result.lower, result.distributions) == ("violated", 2.0, None)


def test_ctrl_c_in_python_does_not_wait_for_the_worker_threads():
    started, released, returned = threading.Event(), threading.Event(), []

    def tasks():
        yield ()
        started.wait()
        raise KeyboardInterrupt

    def work():
        started.set()
        returned.append(released.wait(60))

    with pytest.raises(KeyboardInterrupt):
        list(parallel_map(work, tasks(), 2))
    assert not returned
    released.set()


def test_a_long_comparison_says_where_it_is(write, monkeypatch):
    monkeypatch.setattr("auditor.cli.reporting._SECONDS_BETWEEN_LINES", 0.01)
    (case,) = expand(load(str(write(COIN))), {})
    display, lines = ProgressDisplay([case.setting] * 2), queue.SimpleQueue()
    display.update(1, None)
    display.start(lines.put)
    assert lines.get(timeout=60).endswith("at told (2/2): compiling")
    display.stop()


def test_a_fall_back_is_logged_once_and_stays_in_the_notes(caplog):
    def branching(data):
        return laplace() + (1.0 if data[0] > 0.5 else 0.0)

    result = audit(branching, samples=200)
    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("auditor", logging.WARNING)
    assert f"branching: {result.notes[0]}" in message
    assert f"test_running.py:{branching.__code__.co_firstlineno + 1}" in message


def test_a_subsample_that_falls_back_is_logged(caplog):
    @mechanism(claim=PureDP(1), data=Records(Real(0, 1), n=25, neighbours="add_remove"))
    def total(data):
        return data.sum() + laplace()

    check(subsample(total, 0.01), samples=4)
    assert "subsample(total): the model cannot be compiled" in caplog.messages[0]

"""Tests which black boxes can run in worker processes, and that a call cannot break the audit."""

import functools
import json
import math
import operator
import os
import pickle
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest

from auditor import AuditError, PureDP, Real, Records, black_box, check
from auditor.backends import placement
from auditor.backends.budget import Budget
from auditor.backends.messages import WorkRequest
from auditor.backends.serialization import serialize_setting
from auditor.core.error_budget import ErrorBudget
from auditor.engine.runners import RunnerCache
from auditor.options import Options
from auditor.spec.cases import expand
from auditor.spec.loading import load
from auditor.spec.mechanism import mechanism_of

UNIT, ONE = Records(Real(0, 1), n=5), PureDP(1)
HEAD = """\
import os, threading, time, numpy as np
from auditor import *
box = black_box(claim=PureDP(1), data=Records(Real(0, 1), n=5))
"""


def audit(function, samples=600, **options):
    boxed = black_box(claim=ONE, data=UNIT)(function)
    (result,) = check(boxed, samples=samples, **options).results
    return result


def runs_of(mechanism, *counts, jobs=2):
    """Return batches of runs on one dataset, with the runner that made them."""
    (case,) = expand([mechanism], {})
    dataset = case.domain._typical()

    def work(job):
        return [job.runner.run(dataset, *each) for each in enumerate(counts)], job.runner

    bench = RunnerCache(Options.checked(0, 0.99, None, None, "auto", jobs))
    stated = {"stream": (0,), "errors": ErrorBudget(0.01), "on_progress": lambda job: None}
    return bench.run(case, work, Budget(10_000, None), **stated)


def boxed(function):
    return mechanism_of(black_box(claim=ONE, data=UNIT)(function))


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Return a function that writes a file with no JAX import. The given text starts on line 4."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def to_file(text, name="boxes.py", head=HEAD):
        (tmp_path / name).write_text(head + textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return str(tmp_path / name)

    return to_file


@pytest.fixture
def both_workers(monkeypatch):
    """Make even a short audit use more than one process."""
    monkeypatch.setattr(placement.ProcessExecutor, "seconds_alone", 0.0)
    monkeypatch.setattr(placement.ProcessExecutor, "request_seconds", 1e-6)


class Stamper:
    def __init__(self, mark):
        self.mark = mark

    def __call__(self, data):
        return os.getpid(), self.mark, "jax" in sys.modules


def stamp(mark, data):
    return Stamper(mark)(data)


@functools.cache
def cached_mark():
    return 7


@pytest.mark.parametrize(
    "function",
    [
        Stamper(7),
        Stamper(7).__call__,
        functools.partial(stamp, 7),
        (lambda mark: lambda data: stamp(mark, data))(7),
        lambda data: stamp(cached_mark(), data),
    ],
)
def test_any_callable_runs_in_one_reused_process(function):
    first, second = (runs_of(boxed(function), 3, jobs=1)[0][0] for _ in range(2))
    assert first[1, 0] != os.getpid()
    assert np.all(first[2] == 7)
    assert np.array_equal(first, second)


def test_a_box_that_uses_rng_gives_the_same_numbers_on_any_number_of_processes(both_workers):
    def kept(data, rng):
        return {label: rng.laplace(data.sum()) for label in {"a", "b", "c"} if rng.random() < 0.7}

    one, two = (vars(audit(kept, 1500, jobs=jobs)) | {"seconds": 0} for jobs in (1, 2))
    assert one == two
    assert one["witness"] is not None


@pytest.mark.parametrize(
    ("setup", "noise"),
    [
        ("generator = np.random.default_rng(0)", "generator.random()"),
        ("np.random.seed(0)", "np.random.random()"),
        ("import random; random.seed(0)", "random.random()"),
        ("import functools; made = functools.cache(np.random.RandomState)", "made(0).random()"),
    ],
)
def test_two_processes_never_share_a_generators_stream(source, both_workers, setup, noise):
    (found,) = load(source(f"{setup}\nnoisy = box(lambda data: (os.getpid(), {noise}))"))
    (runs,), runner = runs_of(found, 320)
    assert np.unique(runs[1]).size == 2
    assert np.unique(runs[2]).size == 320
    assert not runner.notes


def test_a_stream_that_cannot_be_reseeded_stays_in_one_process(source, both_workers):
    text = """
    seeds = iter(range(10**6))
    noisy = box(lambda data: np.random.default_rng(next(seeds)).random())
    """
    (runs,), runner = runs_of(load(source(text))[0], 320)
    assert np.unique(runs[1]).size == 320
    assert "one process made all the runs" in next(iter(runner.notes))


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_seed_that_is_set_inside_the_call_is_caught(both_workers, is_fixed):
    def noisy(data):
        random.seed(0 if is_fixed else None)
        return data.sum() + random.expovariate(1) - random.expovariate(1)

    assert audit(noisy, 1000).verdict == ("violated" if is_fixed else "not_refuted")


def test_a_file_is_run_again_for_its_set_up_and_for_globals_that_do_not_pickle(source):
    source("scale = 1.0\ndef scaled(x): return scale * x", "neighbour_one.py", head="")
    text = """
    import neighbour_one
    neighbour_one.settings = [threading.Lock()]
    lock = threading.Lock()
    def build():
        own = threading.Lock()
        return lambda data: (os.getpid(), own.locked(), neighbour_one.scaled(2))
    by_global = box(lambda data: (os.getpid(), lock.locked(), 2 * len(neighbour_one.settings)))
    by_closure = box(build())
    """
    for found in load(source(text)):
        (runs,), runner = runs_of(found, 1)
        assert runs[1, 0] != os.getpid()
        assert (runs[2:, 0].tolist(), runner.notes) == ([0, 2], {})


def test_a_worker_sees_a_patched_module_and_then_the_restored_one(source, monkeypatch):
    source("scale = 1\ndef shift(): return 0\ndef f(): return scale + shift()", "patched.py", "")
    (found,) = load(source("import patched\nplain = box(lambda data: patched.f())"))
    with monkeypatch.context() as patch:
        patch.setattr("patched.scale", 10)
        patch.setattr("patched.shift", lambda: 5)
        assert runs_of(found, 1)[0][0][1, 0] == 15
    assert runs_of(found, 1)[0][0][1, 0] == 1


def test_files_that_are_gone_or_cannot_run_again_travel_by_value(source):
    neighbour = source("def total(data): return 3", "neighbour_gone.py", head="")
    text = """
    import neighbour_gone
    os.remove(neighbour_gone.__file__)
    plain = box(lambda data: (os.getpid(), neighbour_gone.total(data)))
    """
    (runs,), runner = runs_of(load(source(text))[0], 1)
    assert not os.path.exists(neighbour)
    assert (runs[1, 0] != os.getpid(), runs[2, 0]) == (True, 3)
    assert "again in a worker raised ModuleNotFoundError" in next(iter(runner.notes))


def test_what_no_worker_can_run_is_audited_here_with_a_note(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(math, "only_here", 0.0, raising=False)
    for function in (lambda data: data.sum() + lock.locked(), lambda d: d.sum() + math.only_here):
        result = audit(function)
        assert result.verdict == "violated"
        assert "it ran in the auditor's own" in result.notes[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"boxes\.py:4: .*raised ZeroDivisionError"),
        ("None", "returns None. Return what"),
        ("exit(0)", r"boxes\.py:4: sys.exit was called"),
    ],
)
def test_a_box_with_no_output_is_a_usage_error(source, body, message):
    (found,) = load(source(f"useless = box(lambda data: {body})"))
    with pytest.raises(AuditError, match=message):
        runs_of(found, 1)


def test_samples_counts_every_call(tmp_path, both_workers):
    def counted(data):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return data.sum() + np.random.laplace()

    assert audit(counted, 1000).samples == len((tmp_path / "calls").read_text()) <= 1000


def test_hangs_crashes_and_prints_leave_the_other_results_and_the_json(source, dpaudit):
    text = """
    hangs = box(lambda data, rng: time.sleep(1000) if data.sum() == 0 else rng.random())
    dies = box(lambda data: os._exit(7))
    @box
    def chatters(data):
        print("from Python")
        os.write(1, b"from C")
        return data.sum()
    """
    environment = os.environ | {"DPAUDIT_CALL_SECONDS": "2"}
    done = dpaudit("check", source(text), "--samples", "600", "--json", "-", env=environment)
    hangs, dies, chatters = json.loads(done.stdout)["results"]
    assert (hangs["verdict"], dies["verdict"]) == ("inconclusive", "inconclusive")
    assert "on the dataset [0, 0, 0, 0, 0] hung for 2 s" in hangs["notes"][0]
    assert "ended its process (exit status 7)" in dies["notes"][0]
    assert (chatters["verdict"], done.returncode) == ("violated", 1)
    assert "from Python" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_time_to_import_a_request_is_not_a_hang(source):
    class SlowToImport:
        def __reduce__(self):
            return time.sleep, (1.0,)

    (case,) = expand(load(source("total = box(lambda data: data.sum())")), {})
    executor = placement.ProcessExecutor(
        serialize_setting(case.setting, for_other_machines=False), jobs=1
    )
    work = pickle.dumps((operator.is_, [(SlowToImport(),)]))
    request = WorkRequest(work, 0.7, 0.7, {}, False, False, None)
    assert executor.ask(request, threading.Event()).values == [False]


def test_a_bad_limit_on_calls_is_refused(monkeypatch):
    monkeypatch.setenv("DPAUDIT_CALL_SECONDS", "long")
    with pytest.raises(AuditError, match="DPAUDIT_CALL_SECONDS must be seconds"):
        audit(np.sum)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_unguarded_script_runs_once_and_its_worker_ends_with_it(source, how):
    text = """
    import signal, sys
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    print("started", flush=True)
    @box
    def stuck(data):
        print(os.getpid(), "jax" in sys.modules, flush=True)
        time.sleep(1000)
    check(stuck)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, source(text)], **pipes) as script:
        assert script.stdout.readline() == "started\n"
        pid, has_jax = script.stdout.readline().split()
        worker = psutil.Process(int(pid))
        assert (worker.ppid(), has_jax) == (script.pid, "False")
        script.send_signal(how)
        # The worker holds the pipe too, which so closes only once both have ended.
        assert "started" not in script.communicate(timeout=60)[0]
    time.sleep(0.1)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_a_warning_that_every_call_repeats_is_shown_once(tmp_path):
    body = """
        import logging, warnings

        @box
        def noisy(data, rng):
            logging.getLogger("library").warning("logged %d", rng.integers(100))
            warnings.resetwarnings()
            warnings.warn("raised here")
            return data.sum() + rng.laplace()
    """
    (file := tmp_path / "noisy.py").write_text(HEAD + textwrap.dedent(body))
    # A worker that an earlier test left would print to that test's stderr.
    command = [sys.executable, "-m", "auditor", "check", file, "--samples", "600", "--jobs", "1"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert (printed.count("logged"), printed.count("UserWarning: raised")) == (1, 1)

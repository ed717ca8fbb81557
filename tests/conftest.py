import gc
import os
import subprocess
import sys
import textwrap

import jax
import pytest
import warm
from hypothesis import HealthCheck, settings

from auditor.engine.series import Audit

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

IMPORTS = """\
import jax.numpy as jnp, numpy as np, numpyro, numpyro.distributions as dist
from auditor import *
"""


def pytest_configure(config):
    """Each worker keeps to one core, since their threads would otherwise fight over all of them."""
    worker = getattr(config, "workerinput", {}).get("workerid")
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(
            0, cores[int(worker[2:]) % len(cores) :: config.workerinput["workercount"]]
        )
    gc.set_threshold(50_000)  # Tracing makes many objects, and few cycles.


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """Keeps the command's compiled programs out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def accounts_only_where_wanted(request, monkeypatch):
    """Tests of one method or bound skip proof and accounting, and so get the whole search."""
    wanted = ("accounting", "proof", "released", "report", "cli", "tests")
    if request.path.parent.name not in wanted:
        monkeypatch.setattr(Audit, "_accountant", lambda *_: None)


@pytest.fixture
def unoptimised():
    """For tests that compile more than they run: XLA compiles faster, and its code is slower."""
    flag = "jax_disable_most_optimizations"
    is_known = flag in jax.config.values
    if is_known:
        jax.config.update(flag, True)
    yield
    if is_known:
        jax.config.update(flag, False)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def dpaudit(tmp_path):
    """Runs the command in an empty folder. With options for `subprocess`, Python starts afresh."""

    def run(*arguments, **options):
        if not options:
            return warm.python("-m", "auditor", *arguments, cwd=tmp_path)
        command = [sys.executable, "-m", "auditor", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=False, **options
        )

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a mechanism file. Its own text starts on line 3."""

    def to_file(source, name="mechanism.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(IMPORTS + textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return path

    return to_file

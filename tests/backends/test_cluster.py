"""Tests audits on a real Dask cluster on loopback."""

import os
import socket
import sys

import pytest

from auditor import AuditError, PureDP, Real, Records, black_box, check
from auditor.audits.cluster import local_cluster
from auditor.backends import cluster as dask_cluster
from auditor.models.noisy_max import noisy_max
from auditor.spec.loading import load

pytest.importorskip("distributed")
box = black_box(claim=PureDP(1), data=Records(Real(0, 1), n=5))

MECHANISM = """\
import os, signal, threading
from auditor import *
import loaded_early

lock = threading.Lock()

@black_box(claim=PureDP(1), data=Records(Real(0, 1), n=5))
def noisy(data, rng, log="", victim=""):
    from loaded_late import SCALE
    with lock, open(log, "a") as file:
        print(os.getppid(), file=file)
        calls = file.tell() // len(f"{os.getppid()}\\n")
    if victim and calls > 1500 and not os.path.exists(victim):  # Its Dask worker.
        open(victim, "w").close()
        os.kill(os.getppid(), signal.SIGKILL)
    return {"sum": loaded_early.total(data) + rng.laplace(0, SCALE)}
"""


def numbers(function, **options):
    (result,) = check(function, **options).results
    return vars(result) | {"seconds": 0, "params": None}


def test_a_cluster_gives_the_local_numbers(tmp_path, monkeypatch):
    """These checks share one test, since each of xdist's workers would start its own cluster."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    with local_cluster(2) as cluster:
        address = cluster.scheduler_address
        _check_a_black_box(cluster, tmp_path)
        local = numbers(noisy_max, samples=40_000)
        # With this, no confirming run can be made here.
        monkeypatch.setattr("auditor.backends.runner.parallel_map", None)
        assert numbers(noisy_max, samples=40_000, scheduler=address) == local
        assert local["method"] == "trace"


def _check_a_black_box(cluster, folder):
    files = {
        "boxes.py": MECHANISM,
        "loaded_early.py": "def total(data): return data.sum()",
        "loaded_late.py": "SCALE = 0.5",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (found,) = load(str(folder / "boxes.py"))
    noisy, log, killed = box(found.function), folder / "log", folder / "killed"
    local = numbers(noisy, samples=4000, params={"log": str(folder / "local"), "victim": ""})
    assert local["verdict"] == "violated"
    # The workers' path lacks this folder, so they can import none of its files.
    params = {"log": str(log), "victim": str(killed)}
    assert numbers(noisy, samples=4000, params=params, scheduler=cluster.scheduler_address) == local
    assert killed.exists()
    assert str(os.getpid()) not in log.read_text().split()


@pytest.mark.parametrize(
    "address", ["", "localhost", "tcp://127.0.0.1:0", "http://127.0.0.1:80", 8786]
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(AuditError, match="scheduler must be an address such as"):
        check(box(sum), scheduler=address)


def test_a_cluster_that_cannot_work_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(dask_cluster, "_SECONDS_TO_CONNECT", 1)
    monkeypatch.setattr(dask_cluster, "_SECONDS_FOR_A_FIRST_WORKER", 0)
    with socket.socket() as ours:  # It holds a port on which nothing listens.
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(AuditError, match=f"no Dask scheduler answers at {address}"):
            check(noisy_max, scheduler=address)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "distributed", None)
            with pytest.raises(AuditError, match=r"pip install '\.\[cluster\]'"):
                check(noisy_max, scheduler=address)
    monkeypatch.setattr(dask_cluster, "_SECONDS_TO_CONNECT", 30)
    with local_cluster(0) as empty, pytest.raises(AuditError, match=r"has no workers.*dask worker"):
        check(noisy_max, scheduler=empty.scheduler_address)

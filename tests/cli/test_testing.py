"""Tests `assert_private` and the pytest plugin."""

import os
import re
import subprocess
import sys

import pytest
from stored_reports import replayed, summed
from support import ONE_BIT, coin

from auditor import AuditError, PureDP, mechanism
from auditor.testing import ClaimViolated, assert_private

pytestmark = pytest.mark.usefixtures("unoptimised")

SUITE = """
import pytest
from auditor.testing import assert_private

@mechanism(claim=PureDP(1.1), data=Records(Integer(0, 1), n=1))
def flip(data, p=0.25):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(p))

def test_sound():
    report = assert_private(flip, confidence=0.5)
    assert (report.seed, report.confidence) == (3, 0.9999)

def test_leaky():
    assert_private(flip, params={"p": 0.1})

@pytest.mark.known_violation("too few flips")
@pytest.mark.parametrize("how", [{"params": {"p": 0.1}}, {}, {"samples": 2}, {"seed": -1}])
def test_known(how):
    assert_private(flip, **how)
"""


class Outcomes(dict):
    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self[report.head_line] = report


def test_a_suite_fails_with_a_command_that_replays(write, tmp_path, monkeypatch):
    write(SUITE, "test_own_suite.py")
    (tmp_path / "pyproject.toml").write_text("[tool.dpaudit]\nseed = 3\nconfidence = 0.9999")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    found = Outcomes()
    assert pytest.main(["--strict-markers", "-q", "--tb=line"], [found]) == 1
    sound, leaky, *known = found.values()
    assert sound.passed
    assert "VERIFIED" in dict(sound.sections)["Captured dpaudit call"]
    assert [each.outcome for each in known] == ["skipped", "failed", "failed", "failed"]
    assert known[0].wasxfail == "too few flips"
    assert "inconclusive" in known[2].longrepr.reprcrash.message

    message = leaky.longrepr.reprcrash.message
    assert "record 0 is" in message
    (result,) = replayed(tmp_path / re.search(r"dpaudit replay (\S+)", message)[1]).results
    assert (result.verdict, result.params) == ("violated", {"p": 0.1})


def test_the_pasted_test_fails_until_the_leak_is_mended(write, tmp_path, monkeypatch):
    write(summed(0.5))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ClaimViolated) as failure:
        assert_private("mechanism.py::total", samples=20_000)
    code, names = re.search(r"^from .*^    \)$", str(failure.value), re.S | re.M)[0], {}
    exec(compile(code, str(tmp_path / "tests" / "test_pasted.py"), "exec"), names)
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(ClaimViolated, match=r"1 pair, "):
        names["test_total_keeps_its_claim"]()
    write(summed(1.0))
    names["test_total_keeps_its_claim"]()


def test_a_local_mechanism_says_how_to_repeat_and_takes_a_bare_pair():
    bare = mechanism(claim=PureDP(1), data=ONE_BIT)(lambda data: data[0] ^ coin(0.1))
    with pytest.raises(ClaimViolated, match=r"inside a function(.|\n)*pytest \S*test_testing.py::"):
        assert_private(bare, witness={"a": [0], "b": [1]})
    with pytest.raises(AuditError, match="'b' is a required"):
        assert_private(bare, witness={"a": [0]})


SHARES = """
import os, sys, pytest, pytest_dpaudit

def take():
    with open(f"shares-{os.getpid()}", "a") as file:
        print(pytest_dpaudit.suites[-1].take_share(), file=file)

take()

@pytest.mark.parametrize("calls", [1, 50, 200, 200])
def test_calls(calls):
    for _ in range(calls):
        take()
    assert not {"auditor", "numpy", "scipy", "jax"} & set(sys.modules)
"""


def test_all_audits_of_all_workers_share_one_rate_and_nothing_heavy_is_imported(tmp_path):
    (tmp_path / "test_shares.py").write_text(SHARES)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-n", "2", "-p", "xdist", "-p", "pytest_dpaudit"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    files = list(tmp_path.glob("shares-*"))
    shares = [float(line) for file in files for line in file.read_text().split()]
    assert (len(files), len(shares)) == (2, 453)
    assert 0.8 < sum(shares) <= 1

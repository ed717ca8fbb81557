import importlib.metadata
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import auditor

COIN = """
@mechanism(claim=lambda claimed: PureDP(claimed), data=Records(Integer(0, 1), n=1))
def told(data, claimed=1.1, label="[bold]x[/]"):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(0.25))
"""


def test_init_never_overwrites_a_file(dpaudit, tmp_path):
    (tmp_path / "mechanism.py").write_text("mine")
    assert dpaudit("init").returncode == 2
    assert (tmp_path / "mechanism.py").read_text() == "mine"


def test_a_violation_exits_1_with_its_witness_and_a_report(dpaudit, tmp_path):
    done = dpaudit(
        "check", "auditor.models.broken.laplace", "--samples", "100000", "--json", "r.json"
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("VIOLATED  private_mean(epsilon=1)")
    report = json.loads((tmp_path / "r.json").read_text())
    (result,) = report.pop("results")
    assert report == {
        "format": 1,
        "version": auditor.__version__,
        "seed": 0,
        "confidence": 0.999999,
        "errors": [],
        "directory": ".",
        "baseline": None,
    }
    assert list(result) == [
        *("mechanism", "file", "target", "params", "chosen", "description"),
        *("claim", "neighbours", "verdict", "method", "guarantee"),
        *("claimed", "lower", "estimate", "upper", "scope", "samples", "seconds", "pairs", "sizes"),
        *("witness", "curve", "diagnostics", "notes", "detectable", "floats"),
        *("sites", "distributions", "progress", "biased_low", "accounting"),
    ]
    assert result["claim"] == {"notion": "pure_dp", "epsilon": 1.0}
    assert 1.9 < result["lower"] <= result["estimate"] <= result["upper"]
    assert result["witness"]["difference"] in done.stdout
    assert result["witness"]["event"]["description"] in done.stdout
    assert os.listdir(tmp_path) == ["r.json"]


def test_nothing_that_a_file_prints_reaches_the_json(dpaudit, write):
    write("""
        import atexit, os, sys
        print("loading"); os.system("echo child"); sys.__stdout__.write("direct")
        atexit.register(print, "leaving"); atexit.register(sys.exit, 0)

        @mechanism(claim=PureDP(1), data=Queries(1))
        def bare(data):
            print("running")
            return data
    """)
    done = dpaudit("check", "mechanism.py", "--json", "-")
    assert done.returncode == 1
    assert json.loads(done.stdout)["results"][0]["lower"] == "inf"
    assert all(word in done.stderr for word in ("loading", "child", "running", "leaving"))


def test_set_changes_the_verdict_and_text_stays_text(dpaudit, write):
    write(COIN)
    passed = dpaudit("check", "mechanism.py::told", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert passed.returncode == 0
    assert "VERIFIED  told(claimed=1.1, label='[bold]x[/]')" in passed.stdout
    assert "eps = 1.098612 (exact)" in passed.stdout
    assert dpaudit("check", "mechanism.py", "--set", "claimed=1").returncode == 1


def test_unusable_wins_over_violated_and_violated_over_inconclusive(dpaudit, write):
    write(COIN)
    write(COIN.replace("data[0]", "undefined"), "typo.py")
    small = ("auditor.models.laplace", "--samples", "20")
    assert dpaudit("check", *small).returncode == 3
    assert dpaudit("check", "mechanism.py", *small, "--set", "claimed=1").returncode == 1
    done = dpaudit("check", "typo.py", "mechanism.py", "--set", "claimed=1", "--json", "-")
    assert done.returncode == 2
    report = json.loads(done.stdout)
    assert [result["verdict"] for result in report["results"]] == ["violated"]
    assert report["errors"][0]["message"].startswith("typo.py:5: ")


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (COIN, ["missing.py"], "missing.py: no such file"),
        ("import sys; sys.exit(0)", ["mechanism.py"], "mechanism.py:3: sys.exit"),
        (COIN, ["mechanism.py", "--set", "claimed=nan"], "mechanism.py:3: PureDP's epsilon is NaN"),
        (COIN, ["mechanism.py", "--set", "claimed"], "NAME=VALUE"),
        (COIN, ["mechanism.py", "--seed", "x"], "not a valid integer"),
        (COIN, ["--json", "mechanism.py", "auditor.models.laplace"], "overwrite a Python file"),
        # The file is not even loaded.
        ("1 / 0", ["mechanism.py", "--json", "no/r.json"], "no/r.json: cannot be written"),
        ("1 / 0", ["mechanism.py", "--json", "."], "is a folder"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(dpaudit, write, source, arguments, message):
    write(source)
    done = dpaudit("check", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_crash_exits_2_and_keeps_the_old_report(dpaudit, write, tmp_path):
    write("import auditor.engine.series\nauditor.engine.series.result_of = None\n" + COIN)
    (tmp_path / "r.json").write_text("old")
    done = dpaudit("check", "mechanism.py", "--json", "r.json")
    assert done.returncode == 2
    assert "dpaudit itself failed" in done.stderr
    assert (tmp_path / "r.json").read_text() == "old"


def test_list_shows_a_files_mechanisms(dpaudit, write):
    write(COIN)
    assert dpaudit("list", "mechanism.py").stdout.splitlines() == [
        "mechanism.py::told",
        "  ε ≤ 1.1 on Records(Integer(low=0, high=1), n=1)",
    ]


def test_help_and_version_do_not_import_jax(dpaudit):
    for arguments, shown in (
        (["--help"], "check"),
        (["check", "--help"], "--samples"),
        (["--version"], auditor.__version__),
    ):
        done = dpaudit(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert done.returncode == 0
        assert shown in done.stdout
        assert "click" in done.stderr
        assert "jax" not in done.stderr


def test_a_terminal_shows_progress_and_ctrl_c_reports_what_is_known(tmp_path):
    screen, terminal = pty.openpty()
    targets = ["auditor.models.broken.laplace", "auditor.models.laplace"]
    with subprocess.Popen(
        [sys.executable, "-m", "auditor", "check", *targets, "--samples", "1e9", "--json", "-"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "200"},
    ) as process:
        os.close(terminal)
        shown = b""
        while b"loss" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    os.close(screen)
    assert process.returncode == 130
    first, second = json.loads(output)["results"]
    assert (first["verdict"], first["notes"]) == ("violated", ["interrupted"])
    assert (second["verdict"], second["samples"]) == ("inconclusive", 0)


def test_the_distribution_has_one_top_level_package_and_its_plugin():
    names = importlib.metadata.distribution("dpaudit").read_text("top_level.txt").split()
    assert names == ["auditor", "pytest_dpaudit"]

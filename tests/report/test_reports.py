"""Tests stored reports, JUnit, a project's defaults, and what a pass says of its power."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_reports import saved, summed

from auditor import AuditError
from auditor.audits.unproved import without_proof
from auditor.options import project_defaults
from auditor.report.files import read_report, schema
from auditor.report.junit import to_junit
from auditor.report.model import Fields, Report, Result, status_of
from auditor.report.results import as_text, pasteable_test

FORMAT_1 = Path(__file__).parents[1] / "data" / "format_1"
TEXT = (FORMAT_1 / "report.json").read_text()
VIOLATED = Result(**read_report(str(FORMAT_1 / "report.json")).results[0])


def edited(**changes):
    report = json.loads(TEXT)
    report["results"][0] |= changes
    return json.dumps(report)


def test_a_format_1_report_replays_from_anywhere_and_serves_as_a_baseline(dpaudit, tmp_path):
    project = shutil.copytree(FORMAT_1, tmp_path / "moved")
    (project / "report.json").write_text(TEXT, encoding="utf-16")
    (tmp_path / "pyproject.toml").write_text("[tool.dpaudit]\nseed = 7\nconfidence = 0.9")
    outputs = "--json", "again.json", "--junit", "again.xml"
    done = dpaudit("replay", "moved/report.json", "--confidence", "0.999999", *outputs)
    assert (done.returncode, done.stderr) == (1, "")
    again = json.loads((tmp_path / "again.json").read_text())
    jsonschema.validate(again, schema())
    assert (again["seed"], again["confidence"]) == (7, 0.999999)
    lowers = [result["lower"] for result in again["results"]]
    assert lowers == [pytest.approx(1.75, abs=0.25), pytest.approx(math.log(3)), "inf"]
    suite = ElementTree.parse(tmp_path / "again.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("3", "2", "0")

    done = dpaudit("check", "moved/stored.py::flip", "--set", "p=0.25", "--baseline", "again.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert "UNCHANGED  flip(p=0.25)" in done.stdout
    assert "GONE  total(scale=0.5)" in done.stdout


def test_the_schema_is_valid_and_names_every_field():
    jsonschema.Draft202012Validator.check_schema(schema())
    assert set(schema()["properties"]) == set(Report.__dataclass_fields__)
    assert set(schema()["$defs"]["result"]["properties"]) == set(Result.__dataclass_fields__)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_report_opens_as_powershell_saves_it(tmp_path, encoding):
    (tmp_path / "r.json").write_text(TEXT.replace("\n", "\r\n"), encoding=encoding)
    assert read_report(str(tmp_path / "r.json")) == json.loads(TEXT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        (TEXT[:500], "cut short"),
        ("[" * 100_000, "not JSON"),
        ("[1]", "not a report of dpaudit"),
        ('{"results": []}', "not a report of dpaudit"),
        (TEXT.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (edited(lower="__import__('os')"), r"damaged: at results\[0\].lower"),
        (edited(witness={"a": [1]}), "damaged.*'b' is a required"),
        (edited(claim={"notion": "zcdp"}), "damaged.*'rho' is a required"),
        (edited(params=list(range(1000))), "damaged.{0,150}is not of type 'object'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_report_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(AuditError, match=message):
        read_report(str(tmp_path / "r.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "missing.json"], "missing.json: cannot be read"),
        (["check", "m.py", "--json", "r", "--junit", "./r"], "name one file"),
    ],
)
def test_bad_paths_exit_2(dpaudit, arguments, message):
    done = dpaudit(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


NAMES = st.text(st.sampled_from("a<&>\"']\\\n\r\x00\x1b\ud800\uffff#é😀"), min_size=1)


@given(NAMES)
def test_names_stay_text_in_xml(name):
    odd = replace(VIOLATED, mechanism=name, file=name, verdict="inconclusive")
    report = Report("0", 0, 0.9, [odd], [Fields(mechanism=name, message=name)])
    first, second = ElementTree.fromstring(to_junit(report)).iter("testcase")
    assert [child.tag for child in (*first, *second)] == ["error", "error"]
    spelled = "".join(ascii(c)[1:-1] if c in "\x00\x1b\ud800\uffff" else c for c in name)
    assert first.get("classname") == second[0].get("message") == spelled


@given(NAMES)
def test_names_stay_text_in_the_pasted_test(name):
    params = Fields({name: name, "bounds": (0, 1), "cap": math.inf})
    witness = Fields(VIOLATED.witness, a=[name], b={name: []})
    changes = {"params": params, "chosen": [*params], "witness": witness}
    code = pasteable_test(replace(VIOLATED, mechanism=name, target=name, **changes))
    names, calls = {}, []
    exec(code.encode("ascii"), names)
    names["assert_private"] = lambda target, **given: calls.append((target, given))
    next(value for key, value in names.items() if key.startswith("test_"))()
    ((target, given),) = calls
    assert (target, given["params"]) == (name, params)
    assert (given["witness"]["a"], given["witness"]["b"]) == ([name], {name: []})


def test_a_leak_in_the_low_bits_fails_apart_from_the_verdict():
    floats = Fields(verdict="violated", lower=5.0, samples=900, witness=VIOLATED.witness, notes=[])
    result = replace(VIOLATED, verdict="not_refuted", lower=0.9, floats=floats)
    report = Report("0", 0, 0.9, [result], [])
    assert status_of(report) == 1
    cases = ElementTree.fromstring(to_junit(report)).iter("testcase")
    assert [case[0].tag for case in cases] == ["system-out", "failure"]
    text = as_text(result, 0.9)
    assert text.startswith("NOT REFUTED")
    assert "VIOLATED in the low bits: ε ≥ 5" in text
    assert "floats=True" in text


def test_the_nearest_table_gives_the_defaults(tmp_path):
    inner = tmp_path / "a" / "b"
    inner.mkdir(parents=True)
    text = "[tool.dpaudit]\nsamples = 1e5\nfailure-probability = 0.1\nfloats = true"
    (tmp_path / "pyproject.toml").write_text(text, encoding="utf-8-sig")
    (inner / "pyproject.toml").write_text("[project]\ndependencies = ['dpaudit']")
    assert project_defaults(inner) == {"samples": 1e5, "failure_probability": 0.1, "floats": True}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sample = 5", "sample is not a key. Did you mean samples"),
        ("samples = '5'", "samples must be a number"),
        ("seed = true", "seed must be a number"),
        ("confidence = 99", "between 0 and 1"),
        ("floats = 'yes'", "true or false"),
        ("method = ['trace']", "must be one of"),
        ("scheduler = 8786", "an address"),
        ("delta = 2", "must be a probability"),
        ("seed = ", "cannot be read as TOML"),
    ],
)
def test_a_bad_default_names_its_file_and_key(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.dpaudit]\n{line}\n")
    with pytest.raises(AuditError, match=rf"pyproject.toml: \[tool.dpaudit\]: .*{message}"):
        project_defaults(tmp_path)


@pytest.mark.usefixtures("unoptimised")
def test_the_leak_that_a_pass_names_is_caught(write):
    how = {"samples": 100_000, "method": "counts"}
    with without_proof():
        (passed,) = saved(write(summed(1.0)), **how).results
    assert 1 < passed.detectable < 2
    assert "or more would have been caught" in as_text(passed, 0.9)
    (leaky,) = saved(write(summed(1 / passed.detectable)), **how).results
    assert (leaky.verdict, leaky.detectable) == ("violated", None)

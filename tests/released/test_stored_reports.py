"""The reports that release 0.1.0 wrote open whole, replay, and serve as baselines."""

import json
import math
import shutil
from importlib import resources
from pathlib import Path

import jsonschema
import pytest

DATA = Path(__file__).parent / "data"
REPORTS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted(DATA.glob("*.json"))
    if path.name != "surface.json"
}
# By report, the arguments of a `check` against it, with runs enough to show each leak. Where a new
# search is costly it takes only some of the mechanisms, and the replay covers the others.
CHECKS = {
    "boxes": "boxes.py::number boxes.py::raises boxes.py::key_present --samples 3000",
    "errors": "errors.py",
    "exact": "exact.py::swept exact.py::notions exact.py::gaussian --samples 20000",
    "extended": "extended.py::own_domain",
    "floats": "floats.py --floats --samples 12000",
    "hidden": "hidden.py --method trace --samples 20000",
    "one_run": "one_run.py --method one-run",
    "posteriors": "posteriors.py::bias --samples 500000",
    "rare": "rare.py --samples 200000",
    "sampled": "sampled.py --samples 20000",
    "with_baseline": "errors.py::flip",
}
WORST_CASES = ["pure_dp", "approx_dp", "personal_dp", "kl", "tv"]
GROUPS = ["variants", "per_instance", "generalization", "learning", "information"]


@pytest.fixture
def run(dpaudit, tmp_path):
    """Runs a command on a copy of the data, and gives its exit status and its report."""
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)

    def on_the_copy(command):
        done = dpaudit(*command.split(), "--json", "-")
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    return on_the_copy


def fields_of(data, prefix=""):
    """Paths such as `.results.witness.a`. The items of a list are pooled."""
    if isinstance(data, list):
        return {field for item in data for field in fields_of(item, prefix)}
    if isinstance(data, dict):
        inner = (fields_of(value, f"{prefix}.{name}") for name, value in data.items())
        return {f"{prefix}.{name}" for name in data}.union(*inner)
    return set()


def subjects_of(report):
    names = "mechanism", "file", "target", "params", "chosen", "description", "claim", "neighbours"
    return [[result[name] for name in names] for result in report["results"]]


def verdicts_of(report):
    """Of each result and its low bits. A replay never verifies, so the two passes count as one."""
    return [
        [each["verdict"].replace("verified", "not_refuted") for each in (x, x["floats"]) if each]
        for x in report["results"]
    ]


def failures_of(report):
    return [error["mechanism"] for error in report["errors"]]


def event_of(result):
    return (result.get("witness") or {}).get("event", {})


def is_counted(result):
    """Whether a replay runs the very event that was stored. Other methods work theirs out again."""
    witness = result["witness"]
    return result["method"] in ("trace", "counts") and not (
        "tilt" in witness or result["lower"] == "inf" or result["floats"]
    )


def kinds_of(result):
    witness, event, method = result["witness"] or {}, event_of(result), result["method"]
    notion = result["claim"]["notion"]
    axes = [axis["kind"] for axis in event.get("axes", ())]
    yield from (f"{method} {result['verdict']}", f"notion {notion}")
    yield f"neighbours {result['neighbours']}"
    yield from (f"{method} with {name}" for name in (*witness, *event))
    yield from (f"{method} on {kind}" for kind in axes)
    yield from (f"reading {x['reading']}" for x in event.get("axes", ()) if "reading" in x)
    yield from (f"{name} given" for name in ("chosen", "sites", "floats") if result[name])
    if method == "counts" and "scores" in event:
        yield f"scores for {notion}"
    if "near" in event and "or_near" not in event:
        yield "posterior with near alone"
    if method == "trace" and witness.get("probability_b") == 0:
        yield "switched off"
    if result["scope"] == "population":
        yield "about the population"


def test_the_data_hold_every_kind_of_result():
    results = [x for report in REPORTS.values() for x in report["results"] if "claim" in x]
    notions = "pure_dp approx_dp kl tv renyi_dp zcdp gaussian_dp personal_dp on_average_kl"
    wanted = {
        *("exact verified", "exact violated", "exact not_refuted", "counts inconclusive"),
        *(f"{method} violated" for method in ("trace", "counts", "posterior", "one-run")),
        *(f"{method} not_refuted" for method in ("trace", "counts", "posterior")),
        *(f"notion {notion}" for notion in (*notions.split(), "random_dp")),
        *(f"neighbours {x}" for x in ("replace", "replace:2", "add_remove", "user", "pairs")),
        *("neighbours linf", "exact with public", "one-run with tallies", "about the population"),
        *(f"trace with {name}" for name in ("shift", "shares_hidden", "tilt", "control_edge")),
        *("scores for kl", "scores for zcdp", "counts with order", "switched off"),
        *("posterior with near alone", "posterior with or_near"),
        *("exact on entry", "exact on linear", "exact on form", "trace on stepwise"),
        *(f"counts on {kind}" for kind in ("entry", "linear", "additive", "feature")),
        *("posterior on log_ratio", "posterior on quadratic"),
        *(f"reading {name}" for name in ("fact", "named", "among", "facts", "numbers")),
        *("chosen given", "sites given", "floats given"),
    }
    assert wanted - {kind for result in results for kind in kinds_of(result)} == set()
    # No field tells these from others of their method.
    methods = {result["mechanism"]: result["method"] for result in results}
    assert [methods[name] for name in ("swept", "gaussian", "finite_posterior")] == ["exact"] * 3
    assert [methods[name] for name in ("number", "raises")] == ["counts"] * 2


def test_the_data_hold_every_kind_of_report():
    assert set(REPORTS) == {*CHECKS, "compared", "inconclusive"}
    assert {report["version"] for report in REPORTS.values()} == {"0.1.0"}
    assert failures_of(REPORTS["errors"]) == ["always_raises"]
    changes = {change["change"] for change in REPORTS["with_baseline"]["baseline"]}
    assert changes == {"unchanged", "new", "gone"}
    (column,) = REPORTS["compared"]["results"]
    assert all("method" in entry for group in GROUPS for entry in column[group].values())


def test_every_report_fits_the_installed_schema():
    text = (resources.files("auditor") / "report" / "schema.json").read_text(encoding="utf-8")
    validator = jsonschema.Draft202012Validator(json.loads(text))
    assert [name for name, report in REPORTS.items() if not validator.is_valid(report)] == []


@pytest.mark.parametrize("name", CHECKS)
def test_a_replay_gives_the_stored_verdicts_witnesses_and_fields(run, name):
    stored = REPORTS[name]
    # A leak in the low bits is audited again, which would take a whole budget.
    status, today = run(f"replay {name}.json" + (" --samples 12000" if name == "floats" else ""))
    assert (status, failures_of(today)) == (2 if stored["errors"] else 1, failures_of(stored))
    assert subjects_of(today) == subjects_of(stored)
    assert verdicts_of(today) == verdicts_of(stored)
    assert fields_of(stored | {"baseline": None}) - fields_of(today) == set()
    for old, new in zip(stored["results"], today["results"], strict=True):
        assert new["method"] == old["method"]
        if old["guarantee"] == "exact":
            assert float(new["lower"]) == pytest.approx(float(old["lower"]), rel=1e-4)
        if old["witness"]:
            # The two directions of a pair can tie.
            assert {str(new["witness"][x]) for x in "ab"} == {str(old["witness"][x]) for x in "ab"}
            assert new["witness"].get("public") == old["witness"].get("public")
        if is_counted(old):
            assert event_of(old).items() <= event_of(new).items()
            for field in ("order", "shares_hidden"):
                assert new["witness"].get(field) == old["witness"].get(field)


def test_a_result_with_no_witness_is_audited_again(run):
    status, today = run("replay inconclusive.json --samples 20000")
    assert (status, verdicts_of(today)) == (1, verdicts_of(REPORTS["sampled"]))
    assert fields_of(REPORTS["inconclusive"]) - fields_of(today) == set()


@pytest.mark.parametrize("name", CHECKS)
def test_unchanged_code_has_not_risen_above_a_stored_baseline(run, name):
    status, today = run(f"check {CHECKS[name]} --baseline {name}.json")
    targets, stored = set(CHECKS[name].split()), REPORTS[name]
    asked_for = [x for x in stored["results"] if {x["file"], x["target"]} & targets]
    stored = stored | {"results": asked_for}
    assert (status, failures_of(today)) == (2 if stored["errors"] else 1, failures_of(stored))
    assert subjects_of(today) == subjects_of(stored)
    assert verdicts_of(today) == verdicts_of(stored)
    assert len(today["baseline"]) == len(REPORTS[name]["results"])
    changes = [change for change in today["baseline"] if change["change"] != "gone"]
    for old, new, change in zip(asked_for, today["results"], changes, strict=True):
        assert (new["verdict"] == "verified") == (old["verdict"] == "verified")
        is_computed = old["method"] == "exact" and old["witness"]
        assert change["change"] in (["unchanged"] if is_computed else ["unchanged", "not_compared"])
        assert set(REPORTS["with_baseline"]["baseline"][0]) <= set(change)


def test_less_noise_rises_above_a_stored_baseline(run, tmp_path):
    for name, old, new in (
        ("sampled.py", "Laplace(0.0, 0.5)", "Laplace(0.0, 0.3)"),
        ("compared.py", "Bernoulli(0.25)", "Bernoulli(0.1)"),
    ):
        source = (DATA / name).read_text(encoding="utf-8")
        (tmp_path / name).write_text(source.replace(old, new), encoding="utf-8")
    _, today = run("check sampled.py --samples 100000 --baseline sampled.json")
    assert [change["change"] for change in today["baseline"][:2]] == ["rose"] * 2
    status, today = run("compare compared.py --only pure_dp --baseline compared.json")
    assert (status, [change["change"] for change in today["baseline"]]) == (1, ["rose"])


def test_a_stored_comparison_replays_its_worst_cases_from_another_folder(run, tmp_path):
    shutil.copytree(DATA, tmp_path / "moved")
    (tmp_path / "compared.py").unlink()
    status, today = run("replay moved/compared.json")
    (column,) = today["results"]
    # Randomized response that keeps its bit with probability 3/4.
    truths = [math.log(3), math.log((0.75 - 1e-5) / 0.25), math.log(3), math.log(3) / 2, 0.5]
    assert status == 0
    assert [column["variants"][name]["lower"] for name in WORST_CASES] == pytest.approx(truths)


def test_a_comparison_has_the_stored_fields_and_figures_and_has_not_risen(run):
    stored = REPORTS["compared"]
    status, today = run("compare compared.py --baseline compared.json")
    changes = {x["claim"]["notion"]: x["change"] for x in today["baseline"] if x["claim"]}
    assert (status, changes) == (0, dict.fromkeys(WORST_CASES, "unchanged"))
    assert fields_of(stored) - fields_of(today) == set()
    (old,), (new,) = stored["results"], today["results"]
    for group in GROUPS:
        for name, entry in old[group].items():
            figure = "median" if group == "per_instance" else "estimate"
            assert new[group][name][figure] == pytest.approx(entry[figure]), name

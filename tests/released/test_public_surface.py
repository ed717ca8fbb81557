"""A program that was written against release 0.1.0 still works. This file passes there too."""

import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpyro
import numpyro.distributions as dist
import pytest
import warm
from dask_servers import DASK_PORT, on_a_free_port, running_dask

from auditor import (
    ZCDP,
    ApproxDP,
    AuditError,
    Ball,
    GaussianDP,
    Integer,
    KLPrivacy,
    OnAverageKL,
    OneOf,
    Pairs,
    PersonalDP,
    PureDP,
    Queries,
    RandomDP,
    Real,
    Records,
    RenyiDP,
    Table,
    TVPrivacy,
    Users,
    __version__,
    black_box,
    check,
    compare,
    compose,
    group,
    mechanism,
    postprocess,
    subsample,
)
from auditor.testing import ClaimViolated, assert_private

pytestmark = pytest.mark.usefixtures("unoptimised")

HERE = Path(__file__).parent
DATA = HERE / "data"
BIT = Records(Integer(0, 1), n=1)
LOG_3, LOG_9 = (pytest.approx(math.log(odds)) for odds in (3, 9))
# The time is never reached.
OPTIONS = {"seed": 3, "confidence": 0.9999999, "samples": 20_000, "time": 600, "jobs": 1}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name}", str(value))]
OUTPUTS = ["--json", "out.json", "--junit", "out.xml", "--html", "out.html"]


@mechanism(claim=PureDP(1.1), data=BIT)
def flip(data, p=0.25):
    """Its epsilon is log((1 - p) / p)."""
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(p))


def stored(name):
    return json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))


def mistakes(release, record):
    return abs(release - record)


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """The address of a Dask cluster on loopback."""
    pytest.importorskip("distributed")
    port, folder = on_a_free_port(DASK_PORT), tmp_path_factory.mktemp("dask")
    address, local = f"tcp://127.0.0.1:{port}", "--host 127.0.0.1 --dashboard-address 127.0.0.1:0"
    with (
        running_dask(f"dask scheduler --port {port} --no-dashboard {local}", folder),
        running_dask(f"dask worker {address} --no-nanny --no-dashboard {local}", folder),
    ):
        yield address


@pytest.fixture
def project(tmp_path):
    """The folder where the command runs, with the stored mechanisms in it."""
    return shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)


def accepts(today, released):
    """Whether each call that fits the released arguments fits today's, and means the same."""

    def keeps(new, old):  # An argument may gain a default.
        return new == old or new.startswith(f"{old}=")

    by_place = [x for x in released if not x.startswith(("*, ", "**"))]
    by_name = [x.removeprefix("*, ") for x in released if x not in by_place]
    rest = [x.removeprefix("*, ") for x in today[len(by_place) :]]
    return (
        len(today) >= len(by_place)
        and all(map(keeps, today, by_place))
        and all(any(keeps(new, old) for new in rest) for old in by_name)
        and all("=" in new or new.startswith("*") or new in by_name for new in rest)
    )


def keeps_its_promise(today, released):
    if isinstance(today, str):
        return today == "needs an extra"
    return (
        set(released.get("members", ())) <= set(today.get("members", ()))
        and set(today.get("abstract", ())) <= set(released.get("abstract", ()))
        and (
            "arguments" not in released
            or ("arguments" in today and accepts(today["arguments"], released["arguments"]))
        )
    )


@pytest.mark.parametrize(
    ("today", "is_accepted"),
    [
        (["a", "b=1", "*, c=2"], True),
        (["a=0", "b=1", "d=3", "c=2", "*, e=4"], True),
        (["a", "b=1"], False),
        (["z", "b=1", "*, c=2"], False),
        (["a", "b=10", "*, c=2"], False),
        (["a", "*, b=1", "*, c=2"], False),
        (["a", "d=3", "b=1", "*, c=2"], False),
        (["a", "b=1", "*, c=2", "*, d"], False),
    ],
)
def test_the_listing_lets_arguments_be_added_but_not_changed(today, is_accepted):
    assert accepts(today, ["a", "b=1", "*, c=2"]) == is_accepted


def test_every_released_name_argument_member_and_flag_is_still_there(tmp_path):
    done = warm.python(str(HERE / "list_surface.py"), str(DATA / "surface.json"), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    released, today = stored("surface"), json.loads(done.stdout)
    broken = {
        name: (about, today["names"][name])
        for name, about in released["names"].items()
        if not keeps_its_promise(today["names"][name], about)
    }
    lost = {
        command: missing
        for command, flags in released["flags"].items()
        if today["flags"][command] != "needs an extra"
        and (missing := set(flags) - set(today["flags"][command]))
    }
    assert (broken, lost) == ({}, {})


def test_check_takes_every_argument_and_gives_the_fields_as_attributes(scheduler):
    report = check(
        mechanism=flip,
        params={"p": 0.1},
        method="exact",
        scheduler=scheduler,
        floats=False,
        **OPTIONS,
    )
    (result,), released = report.results, stored("errors")
    assert (report.format, report.version, report.seed) == (1, __version__, 3)
    assert (report.confidence, report.errors, report.baseline) == (0.9999999, [], None)
    assert (result.verdict, result.lower, result.params.p) == ("violated", LOG_9, 0.1)
    assert (result.claim.notion, result.claim["epsilon"]) == ("pure_dp", 1.1)
    assert result.witness.probability_a == pytest.approx(0.9)
    assert result.witness.event.axes[0]["kind"] == "entry"
    assert result.curve[0].delta == 0
    assert [name for name in released if not hasattr(report, name)] == []
    assert [name for name in released["results"][0] if not hasattr(result, name)] == []
    assert json.loads(report.to_json())["results"][0]["lower"] == result.lower
    assert "<table" in report._repr_html_()
    assert hasattr(report.plot()[0], "savefig")


def test_compare_takes_every_argument_and_gives_the_fields_as_attributes(scheduler):
    typical = mechanism(data=BIT, population=dist.Bernoulli(0.5))(flip.__wrapped__)
    first, second = compare(
        flip,
        typical,
        delta=0.1,
        failure_probability=0.2,
        only=["approx_dp", "random_dp"],
        params={"p": 0.1},
        method="exact",
        scheduler=scheduler,
        **OPTIONS,
    ).results
    assert first.variants.approx_dp.lower == pytest.approx(math.log((0.9 - 0.1) / 0.1))
    assert "unavailable" in first.variants.kl
    random_dp = second.variants.random_dp
    assert (random_dp.lower, random_dp.failure_probability) == (LOG_9, 0.2)
    assert [name for name in stored("compared")["results"][0] if not hasattr(first, name)] == []
    assert compare([flip], only="pure_dp").results[0].variants.pure_dp.lower == LOG_3


def test_assert_private_takes_every_argument(scheduler):
    report = assert_private(
        mechanism=flip,
        params={"p": 0.75},
        method="exact",
        scheduler=scheduler,
        floats=False,
        **OPTIONS,
    )
    assert (report.seed, report.results[0].verdict) == (3, "verified")
    with pytest.raises(ClaimViolated):
        assert_private(flip, params={"p": 0.1}, witness={"a": [0], "b": [1]})


def test_a_test_that_holds_a_released_witness_still_fails():
    result = stored("hidden")["results"][0]
    witness = result["witness"] | {"claim": result["claim"], "method": result["method"]}
    with pytest.raises(ClaimViolated):
        assert_private("data/hidden.py::hidden_coin", witness=witness, samples=20_000)


def test_errors_are_caught_by_their_released_types():
    assert issubclass(ClaimViolated, AssertionError)
    with pytest.raises(AssertionError) as inconclusive:
        assert_private(flip, method="counts", samples=10)
    assert not isinstance(inconclusive.value, ClaimViolated)
    with pytest.raises(ValueError, match="mechanism") as refused:
        check(len)
    assert isinstance(refused.value, AuditError)
    assert refused.value.message in str(refused.value)


def test_claims_and_domains_take_every_argument_and_keep_it_as_a_member():
    for kind, arguments in (
        *((kind, {"epsilon": 0.5}) for kind in (PureDP, KLPrivacy, TVPrivacy, OnAverageKL)),
        (ApproxDP, {"epsilon": 1, "delta": 0.1}),
        (RenyiDP, {"alpha": 2, "epsilon": 1}),
        (ZCDP, {"rho": 1}),
        (GaussianDP, {"mu": 1}),
        (PersonalDP, {"epsilon": 1, "record": 0, "delta": 0.1}),
        (RandomDP, {"epsilon": 1, "failure_probability": 0.2, "delta": 0.1}),
        (Real, {"low": 0, "high": 1, "shape": (2,), "nan": True}),
        (Integer, {"low": 0, "high": 3}),
        (Ball, {"radius": 2, "dim": 3}),
        (Queries, {"length": 2, "sensitivity": 3, "norm": "l1"}),
        (Queries, {"length": 2, "low": 0, "high": 9, "integer": True}),
    ):
        made = kind(**arguments)
        assert {name: getattr(made, name) for name in arguments} == arguments
    records = Records(record={"x": Real(0, 1), "y": OneOf(0, 1)}, n=3, neighbours="add_remove")
    users = Users(record=Integer(0, 1), n=2, max_records=3)
    assert (records.n, records.neighbours, users.n, users.max_records) == (3, "add_remove", 2, 3)
    assert OneOf("a", "b").values == ("a", "b")


@pytest.fixture
def stated(tmp_path):
    """All the arguments that the two decorators share."""
    (tmp_path / "people.csv").write_text("name;bit\nZoë;1,0\n", encoding="latin-1")
    table = Table(
        tmp_path / "people.csv", columns="bit", decimal=",", encoding="latin-1", show_values=True
    )
    return {
        "claim": lambda p: PureDP(math.log((1 - p) / p)),
        "data": lambda n=1: Records(Integer(0, 1), n),
        "public": BIT,
        "sweep": {"p": [0.1]},
        "population": dist.Bernoulli(0.5),
        "loss": mistakes,
        "erm": lambda data: data[0],
        "dataset": table,
        "draws": 1,
    }


def test_mechanism_takes_every_argument(stated):
    @mechanism(release="answer", **stated)
    def model(data, public, p=0.25):
        numpyro.deterministic("answer", data[0] ^ numpyro.sample("flip", dist.Bernoulli(p)))
        return data

    (result,) = check(model).results
    assert (result.verdict, result.lower, result.chosen) == ("verified", LOG_9, ["p"])
    (column,) = compare(model, only=["excess_empirical_risk", "worst_replacement"]).results
    assert column.learning.excess_empirical_risk.estimate == pytest.approx(0.1)
    (row,) = column.per_instance.worst_replacement.rows
    assert (row["record"], row["lower"]) == (1, LOG_9)


def test_black_box_takes_every_argument(stated):
    @black_box(**stated | {"claim": PureDP(0.5), "draws": 2})
    def box(data, public, rng, p=0.25):
        return data[0] ^ (rng.random() < p)

    (result,) = check(box, samples=3000, jobs=1).results
    assert (result.verdict, result.method, result.params.p) == ("violated", "counts", 0.1)
    assert "public" in result.witness
    assert result.lower <= 2 * math.log(9)


def test_the_combinators_take_every_argument():
    claim = PureDP(3)
    twice = compose(flip, flip, claim=claim, loss=lambda both, record: mistakes(both[0], record))
    inverted = postprocess(mechanism=flip, function=lambda bit: 1 - bit, claim=claim, loss=mistakes)
    # On two records, one of which is drawn, the chances are 1/4, 1/2 and 3/4.
    halved = subsample(mechanism=flip, q=0.5, claim=claim)
    couple = group(mechanism=halved, k=2, claim=claim)
    for combined, odds in ((twice, 9), (inverted, 3), (halved, 2), (couple, 3)):
        (result,) = check(combined).results
        assert (result.verdict, result.claimed) == ("verified", 3)
        assert result.lower == pytest.approx(math.log(odds))
    listed = mechanism(claim=claim, data=Pairs(([0], [1])))(flip.__wrapped__)
    assert check(postprocess(listed, abs)).results[0].claimed == 3


def test_a_notion_a_domain_and_a_record_type_of_ones_own_are_audited(dpaudit, project):
    done = dpaudit("check", "extended.py", "--samples", "20000", "--json", "-")
    assert done.returncode == 1, done.stderr
    results = json.loads(done.stdout)["results"]
    assert [result["verdict"] for result in results] == ["verified", "violated", "violated"]
    assert [result["lower"] for result in results] == pytest.approx([0.2, *[math.log(4)] * 2])
    assert results[0]["claim"] == {"notion": "squared_hellinger", "epsilon": 0.21}


def written(project):
    """The JSON report, once the other two have been seen."""
    assert ElementTree.parse(project / "out.xml").find(".//testcase") is not None
    assert "<html" in (project / "out.html").read_text(encoding="utf-8")
    report = json.loads((project / "out.json").read_text(encoding="utf-8"))
    assert (report["seed"], report["confidence"]) == (3, 0.9999999)
    return report


def test_the_check_command_takes_every_flag(dpaudit, project, scheduler):
    done = dpaudit(
        *("check", "exact.py::swept", *FLAGS, *OUTPUTS, "--scheduler", scheduler),
        *("--set", "p=0.25", "--method", "exact", "--baseline", "exact.json", "--no-floats"),
        *("--inference-data", "chains.nc"),
    )
    assert done.returncode == 0, done.stderr
    report = written(project)
    assert (report["results"][0]["lower"], report["baseline"][0]["change"]) == (LOG_3, "unchanged")


def test_the_compare_command_takes_every_flag(dpaudit, project, scheduler):
    done = dpaudit(
        *("compare", "exact.py::swept", *FLAGS, *OUTPUTS, "--scheduler", scheduler),
        *("--set", "p=0.1", "--method", "auto", "--baseline", "compared.json"),
        *("--delta", "0.1", "--failure-probability", "0.2", "--only", "approx_dp", "--only", "tv"),
        *("--inference-data", "chains.nc"),
    )
    assert done.returncode == 0, done.stderr
    variants = written(project)["results"][0]["variants"]
    lowers = [variants[name]["lower"] for name in ("approx_dp", "tv")]
    assert lowers == pytest.approx([math.log(8), 0.8])


def test_the_replay_command_takes_every_flag(dpaudit, project, scheduler):
    done = dpaudit(
        *("replay", "with_baseline.json", *FLAGS, *OUTPUTS, "--scheduler", scheduler),
        *("--set", "p=0.1"),
    )
    assert done.returncode == 1, done.stderr
    assert [result["lower"] for result in written(project)["results"]] == [LOG_9, LOG_9, LOG_3]


def test_a_project_sets_every_default(dpaudit, project, scheduler):
    defaults = OPTIONS | {"method": "exact", "scheduler": scheduler, "floats": False}
    defaults |= {"delta": 0.1, "failure_probability": 0.2}
    lines = (f"{name} = {json.dumps(value)}" for name, value in defaults.items())
    (project / "pyproject.toml").write_text("\n".join(["[tool.dpaudit]", *lines]))
    done = dpaudit("compare", "errors.py::flip", "--only", "approx_dp", "--json", "-")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["seed"], report["results"][0]["variants"]["approx_dp"]["delta"]) == (3, 0.1)


def test_init_list_help_and_version_work(dpaudit):
    for arguments, shown in (
        (["init"], "mechanism.py"),
        (["init", "other.py"], "other.py"),
        (["list", "other.py"], "private_mean"),
        (["list"], "auditor.models.broken.sparse_vector::never_stops"),
        (["-h"], "replay"),
        (["--version"], f"dpaudit {__version__}"),
    ):
        done = dpaudit(*arguments)
        assert (done.returncode, shown in done.stdout) == (0, True), arguments


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("check absent.py", 2),
        ("check errors.py::flip --no-such-flag", 2),
        ("check errors.py::flip --method counts --samples 10", 3),
        ("check interrupted.py", 130),
    ],
)
def test_the_exit_statuses_besides_0_and_1_keep_their_meaning(dpaudit, project, arguments, status):
    (project / "interrupted.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    assert dpaudit(*arguments.split()).returncode == status


MARKED = """
import pytest

from auditor.testing import assert_private


@pytest.mark.known_violation("too little noise")
def test_leaking():
    assert_private("exact.py::swept", params={"p": 0.1})


@pytest.mark.known_violation(reason="too little noise")
def test_mended():
    assert_private("exact.py::swept", params={"p": 0.25})
"""


def test_the_marker_expects_a_violation_and_nothing_else(project, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("dpaudit")
    (project / "test_marked.py").write_text(MARKED)
    done = warm.python("-m", "pytest", "--strict-markers", "-rxf", "test_marked.py", cwd=project)
    assert "XFAIL test_marked.py::test_leaking" in done.stdout
    assert "FAILED test_marked.py::test_mended" in done.stdout

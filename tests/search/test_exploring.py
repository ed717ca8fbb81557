"""Leaks that lie where a test of the data turns, or at one size of dataset, are found."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import laplace

from auditor import Integer, PureDP, Real, Records, black_box, check, mechanism
from auditor.backends.black_box import Caller
from auditor.backends.branches import outcomes_of
from auditor.engine.series import Audit
from auditor.search import exploring
from auditor.spec.cases import expand
from auditor.spec.mechanism import mechanism_of

pytestmark = pytest.mark.usefixtures("unoptimised")
ACCOUNTANT = Audit._accountant
UNIT, LIMIT = Real(0, 1), 137
MANY, POINTS = Records(UNIT, 200), Records({"x": UNIT, "label": Integer(0, 9)}, 8, "add_remove")


@pytest.fixture(autouse=True)
def explores(monkeypatch):
    monkeypatch.setattr(Audit, "_accountant", ACCOUNTANT)


def verdicts(test, domain, **options):
    """Audit a sum whose noise falls to a quarter where the test holds, and its twin."""

    def model(data, low, **public):
        total = jnp.sum(data["x"] if isinstance(data, dict) else data)
        return total + laplace() * jnp.where(test(data, **public), low, 1.0)

    def of_columns(x, label, low=1.0):
        return model({"x": x, "label": label}, low)

    def with_sample(data, public, low=1.0):
        return model(data, low, public=public)

    spelled = of_columns if domain is POINTS else with_sample if options else None
    audited = mechanism(claim=PureDP(1), data=domain, **options)(
        spelled or (lambda data, low=1.0: model(data, low))
    )
    return [
        check(audited, samples=100_000, params={"low": x}).results[0].verdict for x in (0.25, 1)
    ]


@pytest.mark.parametrize(
    ("test", "domain"),
    [
        pytest.param(lambda x: jnp.abs(x[57] - 0.37) < 1e-7, MANY, id="a sliver of one row"),
        pytest.param(
            lambda x: ((x > 0.61) & (x < 0.62))[:3].all(), Records(UNIT, 6), id="a conjunction"
        ),
        pytest.param(lambda x: x[2] == 0.1 + x[3] / 4, Records(UNIT, 6), id="an equality"),
        pytest.param(lambda x: jnp.abs(x.std() - 0.123) < 1e-4, MANY, id="a spread"),
        pytest.param(
            lambda x: ((x["label"] == 7) & (x["x"] > 0.5)).sum() == 5, POINTS, id="a count"
        ),
    ],
)
def test_a_leak_behind_a_test_of_the_data_is_found_and_its_twin_passes(test, domain):
    assert verdicts(test, domain) == ["violated", "not_refuted"]


def test_a_leak_for_public_samples_in_one_part_of_the_range_is_found():
    def test(_, public):
        return (public.min() > 0.62) & (public.max() < 0.66)

    assert verdicts(test, Records(UNIT, 4), public=Records(UNIT, 12)) == ["violated", "not_refuted"]


def one_size(data, low=1.0):
    return data.sum() + laplace() * (low if len(data) == LIMIT else 1.0)


def every_seventh_size(data, low=1.0):
    return data.sum() + laplace() * (1.0 if len(data) % 7 - 5 else low)


@pytest.mark.parametrize("model", [one_size, every_seventh_size])
@pytest.mark.parametrize(("low", "verdict"), [(0.25, "violated"), (1.0, "not_refuted")])
def test_a_leak_at_some_sizes_is_found_and_its_twin_passes(model, low, verdict):
    audited = mechanism(claim=PureDP(1), data=Records(UNIT, 1000, "add_remove"))(model)
    assert check(audited, samples=100_000, params={"low": low}).results[0].verdict == verdict


def box_with(test, domain, **options):
    """Wrap a NumPy sum whose noise falls to a quarter where the test holds."""

    def plain(data, rng, low=1.0):
        return np.sum(data) + rng.laplace() * (low if test(data) else 1.0)

    def with_sample(data, public, rng, low=1.0):
        return np.sum(data) + rng.laplace() * (low if test(public) else 1.0)

    return black_box(claim=PureDP(1), data=domain, **options)(with_sample if options else plain)


FEW = Records(UNIT, 8)
BOXES = {
    "a sliver": box_with(lambda x: abs(x[3] - 0.37) < 1e-4, FEW),
    "nested tests": box_with(lambda x: 0.61 < x[0] < 0.62 and 0.2 < x[1] < 0.21, FEW),
    "a count": box_with(lambda x: ((x > 0.3) & (x < 0.31)).sum() >= 3, FEW),
    "one size": box_with(lambda x: len(x) == LIMIT, Records(UNIT, 300, "add_remove")),
    "a public sample": box_with(lambda x: x.min() > 0.62 and x.max() < 0.66, FEW, public=FEW),
}


@pytest.mark.parametrize("name", BOXES)
def test_a_leak_behind_a_python_branch_is_found_and_its_twin_passes(name, monkeypatch):
    # Exploring gets the calls that it has at the default budget, and the rest of the audit few.
    monkeypatch.setattr(exploring, "_SHARE_OF_CALLS", 20 * exploring._SHARE_OF_CALLS)
    broken, twin = (
        check(BOXES[name], samples=10_000, params={"low": low}, jobs=1).results[0]
        for low in (0.25, 1)
    )
    assert (broken.verdict, broken.accounting.status) == ("violated", "uncovered")
    assert (twin.verdict, twin.accounting.status) == ("not_refuted", "covered")


def test_watching_a_box_changes_neither_its_results_nor_its_code():
    def spelled(data, rng):
        first = next((x for x in data if 0 < x <= 0.5 or x is None), -1.0)
        while (size := len(data)) > 9:
            data = data[: size - 1]
        return ((data > 0.2) | (data == 0)).sum() + (5 & 3) if data.size else 0, first, rng.random()

    def watched(data, rng):
        seen.append(spelled(data, rng))
        return seen[-1]

    seen, data, code = [], np.linspace(0, 1, 12), spelled.__code__
    (case,) = expand(
        [mechanism_of(black_box(claim=PureDP(1), data=Records(UNIT, 12))(watched))], {}
    )
    outcomes = outcomes_of(Caller(case.setting), data, 3)
    assert seen[-1] == spelled(data, np.random.default_rng(3))
    assert spelled.__code__ is code
    # The loop's test ran at the sizes 12 to 9.
    assert {(True, 3.0), (False, 0.0)} <= set(outcomes.values())


def quantile(level, over):
    """Smith's (2011). Ranks have sensitivity 1, so its ε is `over`."""

    def model(data):
        edges = jnp.concatenate([jnp.zeros(1), jnp.sort(data), jnp.ones(1)])
        distances = jnp.abs(jnp.arange(len(data) + 1) - level * len(data))
        logits = jnp.log(jnp.diff(edges)) - over * distances / 2
        gap = numpyro.sample("gap", dist.Categorical(logits=logits))
        return numpyro.sample("point", dist.Uniform(edges[gap], edges[gap + 1]))

    return mechanism(claim=PureDP(1), data=Records(UNIT, 14))(model)


@pytest.mark.parametrize(
    ("level", "over", "verdict"), [(0.1, 1, "not_refuted"), (0.9, 1.2, "violated")]
)
def test_a_quantile_is_audited_near_its_true_loss(level, over, verdict):
    (result,) = check(quantile(level, over)).results
    assert result.verdict == verdict
    assert 0.9 * over < result.lower <= over


def test_a_larger_budget_tries_more_pairs():
    audited = mechanism(claim=PureDP(1), data=FEW)(lambda x: jnp.median(x) + laplace() > 0.5)
    few, many = (check(audited, samples=n, method="counts").results[0] for n in (10**5, 10**6))
    assert many.pairs > 3 * few.pairs


def test_accounting_roams_to_a_leak_that_no_test_of_the_data_leads_to(monkeypatch):
    """The sum moves furthest if the other records lie close together, away from both ends."""

    @black_box(claim=PureDP(1), data=FEW)
    def total(data, rng, bump=0.0):
        rest = data[:-1]
        closeness = np.exp(-((rest.std() / 0.02) ** 2) - ((rest.mean() - 0.7) / 0.1) ** 8)
        return (1 + bump * closeness) * data[-1] / 2 + rng.laplace(0, 0.5)

    monkeypatch.setattr(Audit, "_audit", lambda *_: None)
    monkeypatch.setattr("auditor.accounting.search._ROAMING_CALLS", 1500)
    broken, twin = (check(total, params={"bump": x}, jobs=1).results[0] for x in (0.1, 0))
    assert (broken.accounting.status, twin.accounting.status) == ("uncovered", "covered")
    assert twin.accounting.pairs > 200

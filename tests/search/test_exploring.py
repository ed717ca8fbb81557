"""Leaks that lie where a test of the data turns, or at one size of dataset, are found."""

import jax.numpy as jnp
import pytest
from support import laplace

from auditor import Integer, PureDP, Real, Records, check, mechanism
from auditor.engine.series import Audit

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

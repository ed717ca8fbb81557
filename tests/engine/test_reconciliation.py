import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import laplace

from auditor import Real, Records, compare, mechanism
from auditor.engine.reconciliation import raised_by_curves, raised_by_witnesses, reconciled
from auditor.report.columns import describe_entry
from auditor.report.model import Fields

TYPICAL = ("random_dp", "on_average_kl")
SLACK = 1 + 1e-5


def row(lower, upper=None, scope="witness", guarantee="finite_sample", estimate=None):
    return Fields(
        lower=lower,
        estimate=lower if estimate is None else estimate,
        upper=upper,
        biased_low=scope == "witness",
        method="counts",
        guarantee=guarantee,
        scope=scope,
        diagnostics=None,
        notes=[],
        witness=None,
    )


def under_replace(rows, delta=1e-5):
    return reconciled(rows, dict.fromkeys(rows, "replace"), delta)


def true_losses(rng, delta):
    """Computes each variant from its definition, on random laws that are all neighbours."""
    laws = rng.dirichlet(np.full(3, 10 ** rng.uniform(-0.5, 2)), size=3) + 1e-9
    laws /= laws.sum(axis=1, keepdims=True)
    p, q = laws[[0, 1, 0, 2, 1, 2]], laws[[1, 0, 2, 0, 2, 1]]
    events = np.array(list(np.ndindex(2, 2, 2)))[1:].T
    pure, kl = np.abs(np.log(p / q)).max(axis=1), (p * np.log(p / q)).sum(axis=1)
    return {
        "pure_dp": pure.max(),
        "approx_dp": math.log(max(1.0, ((p @ events - delta) / (q @ events)).max())),
        "personal_dp": pure[:4].max(),
        "kl": kl.max(),
        "tv": np.abs(p - q).sum(axis=1).max() / 2,
        "random_dp": rng.choice(pure),
        "on_average_kl": kl @ rng.dirichlet(np.ones(6)),
    }


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32), delta=st.sampled_from([0.0, 1e-5, 0.2]))
def test_true_bounds_stay_true_and_no_two_rows_contradict_each_other(seed, delta):
    rng = np.random.default_rng(seed)
    truths, rows = true_losses(rng, delta), {}
    for name, truth in truths.items():
        lower, estimate = truth * rng.choice([0, rng.random(), 1 - 1e-8]), 2 * truth * rng.random()
        if name in TYPICAL:
            rows[name] = row(lower, truth * (1 + rng.random()), "population", estimate=estimate)
        elif rng.random() < 0.2:
            rows[name] = row(truth * (1 - 1e-8), truth * (1 + 1e-8), "domain", "exact")
        else:  # This upper limit is of the witness, and may be under the truth.
            rows[name] = row(lower, rng.uniform(lower, truth), estimate=estimate)
    found = under_replace(rows, delta)
    for name, truth in truths.items():
        entry = found[name]
        assert rows[name].lower <= entry.lower <= truth + 1e-12
        assert entry.lower <= entry.estimate <= (math.inf if entry.upper is None else entry.upper)
        assert entry.scope == "witness" or entry.upper >= truth - 1e-12
        assert ("lower_from" in entry) == (entry.lower > rows[name].lower)
    lower = Fields({name: entry.lower for name, entry in found.items()})
    pure = lower.pure_dp * SLACK + 1e-8
    assert max(lower.approx_dp, lower.personal_dp, lower.random_dp) <= pure
    assert lower.kl <= pure * math.tanh(pure / 2)
    assert lower.tv <= math.tanh(pure / 2)
    assert lower.tv <= (delta + (1 - delta) * math.tanh(lower.approx_dp / 2)) * SLACK + 1e-8
    assert max(2 * lower.tv**2, lower.on_average_kl) <= lower.kl * SLACK + 1e-8


def test_a_carried_bound_names_its_source_and_takes_its_guarantee():
    rows = {"pure_dp": row(0.1, 0.2, guarantee="exact"), "tv": row(0.5, guarantee="asymptotic")}
    pure = under_replace(rows).pure_dp
    # Randomized response with odds of 3 to 1 has a total variation of a half.
    assert pure.lower == pytest.approx(math.log(3))
    assert (pure.guarantee, pure.lower_from, pure.upper) == ("asymptotic", "tv", None)
    assert pure.notes == ["its lower bound follows from what was shown for TV"]


def test_a_witness_that_changes_a_person_bounds_their_epsilon_and_keeps_its_source():
    rows = {"pure_dp": row(0.5), "approx_dp": row(0.7)}
    rows["personal_dp"] = raised_by_witnesses(row(0.1), rows, 1e-5)
    found = under_replace(rows)
    for entry in found.personal_dp, found.pure_dp:
        assert entry.lower == pytest.approx(0.7)
        assert entry.notes == ["its lower bound follows from what was shown for approximate ε"]


def test_a_curve_raises_approximate_epsilon_without_making_it_look_unbounded():
    pure = Fields(row(500.0), notes=["the loss keeps growing in the tails"])
    raised = raised_by_curves(row(1.0), [("pure_dp", pure, 3.0)])
    assert describe_entry(under_replace({"approx_dp": raised}).approx_dp) == "≥ 2.999"


def test_sampled_rows_lie_in_order_under_the_truth():
    @mechanism(data=Records(Real(0, 1), n=2))
    def noisy_sum(data):
        return data.sum() + laplace()

    found = compare(noisy_sum, only="variants", delta=0.01, method="counts", samples=60_000)
    lower = {name: entry.get("lower") for name, entry in found.results[0].variants.items()}
    # Laplace noise with ε = 1 has δ(ε) = 1 − exp((ε − 1)/2).
    assert 0.5 < lower["approx_dp"] <= min(lower["pure_dp"] * SLACK, 1 + 2 * math.log(0.99))
    assert lower["personal_dp"] <= lower["pure_dp"] * SLACK <= SLACK
    assert 2 * lower["tv"] ** 2 <= lower["kl"] * SLACK <= math.exp(-1)


def test_an_exact_row_bounds_the_others_from_above():
    rows = {"pure_dp": row(math.log(3), math.log(3), "domain", "exact"), "tv": row(0.3, 0.31)}
    assert describe_entry(under_replace(rows).tv) == "≥ 0.2999, ≤ 0.5001"


def test_nothing_is_carried_between_rows_with_other_neighbours():
    # These are the true values for a sum of ±1 records plus a standard normal.
    rows = {"kl": row(0.5, 0.5, "domain", "exact"), "on_average_kl": row(1.0, 1.0, "population")}
    assert reconciled(rows, {"kl": "add_remove", "on_average_kl": "replace"}, 0.0) == rows


def test_a_sampled_bound_gives_way_to_an_exact_one():
    rows = {"kl": row(0.5, 0.5, "domain", "exact"), "on_average_kl": row(0.6, 0.7, "population")}
    found = under_replace(rows)
    assert found.kl == rows["kl"]
    assert found.on_average_kl.lower == found.on_average_kl.upper == pytest.approx(0.5)
    assert "cut back" in found.on_average_kl.notes[0]


@pytest.mark.parametrize(("source", "lower"), [("population", 2.0), ("dataset", 1.0)])
def test_a_persons_loss_raises_pure_epsilon_unless_it_is_confidential(source, lower):
    about = {"method": "exact", "guarantee": "exact", "diagnostics": None, "notes": []}
    people = Fields(maximum_lower=2.0, source=source, **about)
    found = under_replace({"pure_dp": row(1.0), "worst_replacement": people})
    assert found.pure_dp.lower == pytest.approx(lower)
    assert found.worst_replacement == people


def test_every_variant_tries_the_best_pair_of_the_others():
    @mechanism(data=Records(Real(0, 1), n=1))
    def ripples(data):
        """No seed is near the worst pair, so each search gets to a pair of its own."""
        return (data * jnp.sin(40 * data)).sum() + laplace()

    rows = compare(ripples, only=["pure_dp", "kl", "tv"], samples=3000).results[0].variants
    sides = np.array([[rows[name].witness[side][0] for side in "ab"] for name in ("kl", "tv")])
    gap = np.abs(np.diff(sides * np.sin(40 * sides))).max()
    assert gap > 1
    for name, loss in (
        ("pure_dp", gap),
        ("kl", gap + math.expm1(-gap)),
        ("tv", -math.expm1(-gap / 2)),
    ):
        assert rows[name].lower == pytest.approx(loss, rel=1e-4)

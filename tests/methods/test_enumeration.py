import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import cond, scan
from scipy.special import rel_entr, softmax
from support import ONE_BIT, audit, coin

from auditor import ApproxDP, Integer, KLPrivacy, Pairs, PureDP, Queries, Records, TVPrivacy

pytestmark = pytest.mark.usefixtures("unoptimised")

LN3 = math.log(3)


def randomized_response(data):
    return jnp.where(coin(0.75, data.shape), data, 1 - data)


@pytest.mark.parametrize(
    ("claim", "truth"),
    [(PureDP(LN3), LN3), (KLPrivacy(0.549307), 0.549306144), (TVPrivacy(0.5), 0.5)],
)
def test_randomized_response_is_verified_at_its_true_loss(claim, truth):
    result = audit(randomized_response, claim, Records(Integer(0, 1), n=4))
    assert (result.verdict, result.method, result.guarantee) == ("verified", "exact", "exact")
    assert (result.scope, result.pairs) == ("domain", 32)
    assert truth - 1e-6 < result.lower <= truth
    assert result.upper == pytest.approx(truth, abs=1e-6)


def test_a_claim_just_below_the_truth_is_violated():
    assert audit(randomized_response, PureDP(LN3 - 1e-5), ONE_BIT).verdict == "violated"


@pytest.mark.parametrize(
    ("claim", "truth"),
    [
        (PureDP(4), 3.92623636),
        (ApproxDP(4, 0.01), 3.48728876),
        (KLPrivacy(4), 1.21273879),
        (TVPrivacy(0.9), 0.600773854),
    ],
)
def test_a_finite_gibbs_sampler_has_its_known_losses(claim, truth):
    def gibbs(data):
        loss = jnp.abs(jnp.arange(3) - data[:, None]).sum(0) / 2
        return numpyro.sample(
            "h", dist.Categorical(logits=jnp.log(jnp.array([0.2, 0.3, 0.5])) - 2 * loss)
        )

    result = audit(gibbs, claim, Records(Integer(0, 2), n=4))
    assert result.verdict == "verified"
    assert result.lower == pytest.approx(truth, abs=1e-5)


def test_a_leak_on_one_ordering_of_one_dataset_is_found():
    def model(data):
        return coin(jnp.where(jnp.all(data == jnp.array([1, 0, 0, 1, 1, 0, 1, 0])), 0.9, 0.5))

    result = audit(model, PureDP(1), Records(Integer(0, 1), n=8))
    assert (result.verdict, result.witness.b) == ("violated", [1, 0, 0, 1, 1, 0, 1, 0])
    assert result.lower == pytest.approx(math.log(5))


def test_add_remove_is_verified_on_every_size():
    domain = Records(Integer(0, 1), n=6, neighbours="add_remove")
    result = audit(
        lambda data: numpyro.sample("x", dist.Bernoulli(logits=1.0 * data.sum())), data=domain
    )
    assert (result.verdict, result.sizes) == ("verified", list(range(7)))

    def leaks_at_four(data):
        return coin(0.99 if len(data) == 4 else 0.5)

    assert audit(leaks_at_four, data=domain).verdict == "violated"


def test_sites_in_scan_and_cond_are_summed_correctly():
    def model(data):
        def step(_, bit):
            told = cond(
                coin(0.5, name="honest") > 0, lambda _: bit + 0 * coin(0.1), lambda _: coin(0.5), 0
            )
            return 0, told

        return scan(step, 0, data)[1]

    result = audit(model, PureDP(LN3), Records(Integer(0, 1), n=2))
    assert result.verdict == "verified"
    assert result.lower == pytest.approx(LN3)


def test_an_infinite_domain_is_searched_and_never_verified():
    def choose(scores):
        return numpyro.sample("choice", dist.Categorical(logits=scores / 2))

    result = audit(choose, data=Queries(3))
    assert (result.verdict, result.method, result.scope) == ("not_refuted", "exact", "witness")
    assert 0.999 < result.lower <= 1


def test_an_output_that_one_dataset_cannot_give_is_an_infinite_loss():
    result = audit(lambda data: coin(data[0] / 2), PureDP(5), ONE_BIT)
    assert (result.verdict, result.lower) == ("violated", math.inf)
    assert (result.witness.a, result.witness.event.description) == ([1], "release = 1")


@pytest.mark.parametrize(
    "model",
    [
        lambda data: coin(jax.nn.sigmoid(data.sum() - 50.0)),
        lambda data: numpyro.sample(
            "x", dist.Categorical(jax.nn.softmax(jnp.array([0, 1]) * (data.sum() + 700.0)))
        ),
    ],
)
def test_a_probability_that_rounds_to_zero_accuses_nobody(model):
    assert audit(model, data=Records(Integer(0, 1), n=100)).verdict == "not_refuted"


def test_outputs_that_differ_only_by_rounding_are_one_output():
    def model(data):  # 0.1 + 0.2 on one side, and 0.3 on the other.
        flipped = coin(0.25)
        return jnp.where(
            data[0] == 1, 0.1 + 0.2 * (1 - flipped), 0.3 * flipped + 0.1 * (1 - flipped)
        )

    result = audit(model, PureDP(LN3), ONE_BIT)
    assert (result.verdict, result.lower) == ("not_refuted", pytest.approx(LN3))


def test_a_leak_too_fine_to_tell_from_rounding_is_never_verified():
    result = audit(lambda data: 1 + 1e-15 * data[0] + coin(0.5), data=ONE_BIT)
    assert result.verdict == "not_refuted"
    assert "rounding" in result.notes[0]


@pytest.mark.parametrize("hide", [lambda bit: 1 + 1e-12 * bit, lambda bit: 2**60 + bit])
def test_a_leak_that_is_fine_but_past_rounding_is_caught(hide):
    assert audit(lambda data: hide(data[0]) + coin(0.5), data=ONE_BIT).lower == math.inf


def test_only_the_listed_pairs_count():
    def model(x):
        return coin(jnp.array([0.5, 0.6, 0.99])[x])

    assert audit(model, data=Pairs((0, 1))).verdict == "verified"
    assert audit(model, data=Pairs((0, 1), (2, 1))).lower == pytest.approx(math.log(40))


tables = st.lists(st.integers(-3, 3), min_size=12, max_size=12).map(
    lambda x: np.reshape(x, (3, 4)) / 2
)


@settings(max_examples=6)
@given(tables, st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_the_exact_loss_is_the_definition_and_post_processing_never_raises_it(logits, relabel):
    def model(data):
        return numpyro.sample("x", dist.Categorical(logits=jnp.asarray(logits)[data[0]]))

    def processed(data):
        return jnp.asarray(relabel)[model(data)] + coin(0.3)

    domain, pairs = Records(Integer(0, 2), n=1), list(itertools.permutations(softmax(logits, 1), 2))
    truths = {
        PureDP(9): max(np.log(p / q).max() for p, q in pairs),
        KLPrivacy(9): max(rel_entr(p, q).sum() for p, q in pairs),
    }
    for claim, truth in truths.items():
        before, after = audit(model, claim, domain), audit(processed, claim, domain)
        assert before.verdict == after.verdict == "verified"
        assert before.lower == pytest.approx(truth, abs=1e-6)
        assert after.lower <= before.lower + 1e-12

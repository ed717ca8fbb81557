"""An audit is of what a plain NumPyro run does, or it says which other reading it took."""

import itertools
import math
from contextlib import nullcontext

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import betaln, digamma, log_softmax
from support import audit, audit_all, coin

from auditor import Integer, KLPrivacy, OneOf, PureDP, Real, Records

pytestmark = pytest.mark.usefixtures("unoptimised")
BITS = Records(Integer(0, 1), n=3)
SIZED = Records(Real(0, 1), n=2, neighbours="add_remove")


def says(result, words):
    return any(words in note for note in result.notes)


def pure_loss(log_weights):
    """Compute the pure ε of posteriors with these weights, each a neighbour of the next."""
    return np.abs(np.diff(log_softmax(log_weights, axis=1), axis=0)).max()


def test_a_draw_that_is_standardised_by_the_size_is_not_accused():
    def model(data):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("seen", dist.Normal(mean, 1), obs=jnp.zeros(len(data)))
        return mean * math.sqrt(1 + len(data))

    for result in audit_all(model, [PureDP(1.0), KLPrivacy(0.01)], SIZED):
        assert result.verdict == "not_refuted"
        assert result.lower < 1e-6


@pytest.mark.parametrize(("step", "verdict"), [(100, "violated"), (0, "not_refuted")])
def test_a_draw_that_is_moved_by_the_size_is_a_leak(step, verdict):
    def model(data):
        share = numpyro.sample("share", dist.Uniform(0, 1))
        numpyro.factor("fit", 0.1 * share * data.sum())
        return share + step * len(data)

    assert audit(model, data=SIZED).verdict == verdict


@pytest.mark.parametrize(("high", "is_private"), [(2**54 - 1, True), (7, True), (0, False)])
def test_a_wide_mask_is_drawn_as_numpyro_draws_it(high, is_private):
    def model(data):
        return (data.sum() + numpyro.sample("mask", dist.DiscreteUniform(0, high))) % 2

    assert audit(model, data=BITS, samples=20_000).lower == (0 if is_private else math.inf)


class Die(dist.DiscreteUniform):
    pass


@pytest.mark.parametrize(("last", "verdict"), [(0.99, "violated"), (0.6, "verified")])
def test_a_latents_support_need_not_start_at_zero(last, verdict):
    chances = np.array([0.5, 0.5, 0.5, last])

    def model(data):
        face = numpyro.sample("face", Die(1, 3))
        numpyro.sample("seen", dist.Bernoulli(jnp.asarray(chances)[face]), obs=data)
        return face

    likelihoods = [chances[1:] ** ones * (1 - chances[1:]) ** (3 - ones) for ones in range(4)]
    result = audit(model, data=BITS)
    assert result.verdict == verdict
    assert result.lower == pytest.approx(pure_loss(np.log(likelihoods)))


@pytest.mark.parametrize("kind", [int, float, jnp.float32])
def test_a_factor_may_be_of_any_type(kind):
    def model(data):
        side = numpyro.sample("side", dist.Bernoulli(0.5))
        numpyro.factor("fit", (side * data.sum()).astype(kind))
        return side

    truth = pure_loss([[0, ones] for ones in range(4)])
    assert audit(model, data=BITS).lower == pytest.approx(truth, rel=1e-4)


def histogram_draw(data, classes):
    counts = jnp.stack([(data == each).sum() for each in range(classes)])
    return numpyro.sample("out", dist.Categorical(probs=(counts + 2) / (len(data) + 2 * classes)))


def test_an_error_that_numpyro_raises_on_some_datasets_is_a_leak():
    with numpyro.handlers.seed(rng_seed=0), pytest.raises(ValueError, match="invalid probs"):
        histogram_draw(jnp.array([0, 1, 2]), 2)
    codes = Records(Integer(0, 2), n=3)
    result = audit(lambda data: histogram_draw(data, 2), data=codes)
    assert (result.verdict, result.lower) == ("violated", math.inf)
    twin = audit(lambda data: histogram_draw(data, 3), data=codes)
    assert twin.verdict == "verified"
    assert twin.lower == pytest.approx(math.log(3 / 2))


def test_an_error_that_only_some_draws_raise_is_never_a_silent_pass():
    def model(data):
        return coin(0.5 + coin(0.5, name="first") * data[0], name="second") * 0

    result = audit(model, data=BITS, samples=20_000)
    assert result.verdict != "verified"
    assert result.verdict == "violated" or says(result, "as under jax.jit")


def top_choices(data, rounds, mask, **options):
    """Run the exponential mechanism without replacement, among candidates that `mask` allows."""
    logits, chosen = jnp.where(mask, jnp.bincount(data, length=3) / 4, -jnp.inf), []
    for k in range(rounds):
        chosen.append(numpyro.sample(f"pick {k}", dist.Categorical(logits=logits, **options)))
        logits = logits.at[chosen[-1]].set(-jnp.inf)
    return chosen


@pytest.mark.parametrize(
    ("rounds", "mask", "options", "is_noted"),
    [
        (1, (True, True, True), {}, False),
        (1, (True, True, False), {}, True),
        (2, (True, True, True), {}, True),
        (2, (True, True, True), {"validate_args": False}, False),
    ],
)
def test_a_mask_of_infinite_logits_is_audited_as_meant(rounds, mask, options, is_noted):
    def model(data):
        return top_choices(data, rounds, np.array(mask), **options)

    result = audit(model, data=Records(Integer(0, 2), n=2))
    assert result.verdict == "verified"
    assert says(result, "give it validate_args=False") == is_noted


def test_plain_runs_that_check_a_mask_do_not_raise():
    def model(data):
        logits = jnp.where(jnp.arange(3) < 2, data[0] / 10, -jnp.inf)
        return [numpyro.sample(f"pick {k}", dist.Categorical(logits=logits)) for k in range(7)]

    assert audit(model, data=Records(Integer(0, 1), n=1)).verdict == "verified"


def test_a_large_binomial_says_which_law_was_audited():
    def model(data):
        return numpyro.sample("out", dist.Binomial(40, 0.5 + data[0] / 1000))

    assert says(audit(model, data=BITS), "exact Binomial law")


def beta_kl(first, second):
    (a, b), (c, d) = first, second
    slopes = (a - c) * digamma(a) + (b - d) * digamma(b) + (c - a + d - b) * digamma(a + b)
    return betaln(c, d) - betaln(a, b) + slopes


@pytest.mark.parametrize("tempers_prior", [True, False])
def test_a_tempered_latent_has_its_jacobian_tempered_too(tempers_prior):
    def model(data):
        with numpyro.handlers.scale(scale=0.2) if tempers_prior else nullcontext():
            rate = numpyro.sample("rate", dist.Beta(2.0, 2.0))
        with numpyro.handlers.scale(scale=0.2):
            numpyro.sample("seen", dist.Bernoulli(rate), obs=data)
        return rate

    # In logits the prior with its Jacobian is (rate · (1 − rate))², which the scale raises to 0.2.
    prior = 0.4 if tempers_prior else 2.0
    posteriors = [(prior + 0.2 * ones, prior + 0.2 * (4 - ones)) for ones in range(5)]
    truth = max(max(beta_kl(p, q), beta_kl(q, p)) for p, q in itertools.pairwise(posteriors))
    (result,) = audit_all(model, KLPrivacy(0.1), Records(Integer(0, 1), n=4))
    assert result.lower == pytest.approx(truth, rel=1e-3)
    assert result.verdict == ("violated" if tempers_prior else "not_refuted")
    assert says(result, "Jacobian") == tempers_prior


@pytest.mark.parametrize(("epsilon", "verdict"), [(0.1, "violated"), (0.25, "verified")])
def test_soft_labels_have_the_posterior_that_numpyro_gives_them(epsilon, verdict):
    def model(data):
        side = numpyro.sample("side", dist.Bernoulli(0.5))
        numpyro.sample("seen", dist.Bernoulli(0.45 + 0.1 * side, validate_args=False), obs=data)
        return side

    chances = np.array([0.45, 0.55])
    weights = np.log([chances**total * (1 - chances) ** (2 - total) for total in range(3)])
    result = audit(model, PureDP(epsilon), Records(OneOf(0.0, 0.5, 1.0), n=2))
    assert result.verdict == verdict
    assert result.lower == pytest.approx(pure_loss(weights))

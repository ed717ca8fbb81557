"""Correct mechanisms are proved, and their bounds are those of mathematics or of dp-accounting."""

import math

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.contrib.control_flow import cond, scan
from proved import proof_of, prover_of, strictly
from scipy.special import ndtri
from support import coin, laplace, normal

from auditor import (
    ZCDP,
    ApproxDP,
    Ball,
    GaussianDP,
    Integer,
    KLPrivacy,
    OneOf,
    PureDP,
    Queries,
    Real,
    Records,
    RenyiDP,
    TVPrivacy,
    Users,
    group,
    mechanism,
    postprocess,
)
from auditor.models import beta_bernoulli, linear_regression
from auditor.models.learners import dp_sgd
from auditor.models.semi_private import halfplanes, intervals, thresholds
from auditor.proof.prover import FINITE_STATE

pytestmark = pytest.mark.usefixtures("unoptimised")
N = 1000
UNIT, ANY, BIT = Real(0, 1), Real(-math.inf, math.inf), Integer(0, 1)
VECTOR = Real(-math.inf, math.inf, (4,))
LOG_3 = math.log(3)


def replaced(record):
    return Records(record, N)


def added(record):
    return Records(record, N, "add_remove")


def norms(x):
    return jnp.linalg.norm(x, axis=1, keepdims=True)


def geometric(shape=()):
    draws = numpyro.sample("steps", dist.Geometric(-math.expm1(-0.5)), sample_shape=(2, *shape))
    return draws[0] - draws[1]


def noised(statistic, noise):
    def model(data):
        value = statistic(data)
        return value + noise(shape=jnp.shape(value))

    return model


# Each statistic has its domain, and its L1 and L2 sensitivities.
STATISTICS = {
    "sum": (lambda x: x.sum(), replaced(Real(-1, 2)), 3, 3),
    "added sum": (lambda x: x.sum(), added(Real(-1, 2)), 2, 2),
    "clipped mean": (lambda x: x.clip(-2, 3).mean(), replaced(ANY), 5 / N, 5 / N),
    "size": (lambda x: len(x), added(UNIT), 1, 1),
    "count": (lambda x: (x > 0.5).sum(), added(UNIT), 1, 1),
    "histogram": (lambda x: jnp.histogram(x, 20, (0, 1))[0], replaced(UNIT), 2, 2**0.5),
    "added histogram": (lambda x: jnp.bincount(x, length=99), added(Integer(0, 98)), 1, 1),
    "by comparisons": (
        lambda x: jnp.diff((x[:, None] < np.array([0, 0.2, 0.7, 2])) * 1, axis=1).sum(0),
        replaced(UNIT),
        2,
        2**0.5,
    ),
    "ball": (lambda x: x.sum(0), replaced(Ball(1, 4)), 4, 2),
    "second moments": (lambda x: x.T @ x, replaced(Ball(1, 4)), 4 * 2**0.5, 2**0.5),
    "added second moments": (lambda x: jnp.einsum("ni,nj->ij", x, x), added(Ball(1, 3)), 3, 1),
    "in a box": (lambda x: x.T @ x, replaced(Real(-1, 1, (4,))), 16, 32**0.5),
    "two moments": (lambda x: jnp.array([x.sum(), x @ x]), replaced(Real(-1, 1)), 2.25, 2),
    "in a loop": (
        lambda x: jax.lax.scan(lambda t, y: (t + y**2, y), 0.0, x)[0],
        added(Real(0, 2)),
        4,
        4,
    ),
    "l1 answers": (lambda x: 2 * x, Queries(N, norm="l1"), 2, 2),
    "l2 answers": (lambda x: x, Queries(9, norm="l2"), 3, 1),
    "linf answers": (lambda x: x[:4], Queries(9), 4, 2),
    "users": (lambda x: x["value"].sum(), Users(UNIT, 50, 3), 3, 3),
    "each record": (lambda x: x, replaced(Ball(1, 4)), 4, 2),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_has_its_true_sensitivity(name):
    statistic, domain, *truths = STATISTICS[name]
    for noise, notion, truth in zip((laplace, normal), (PureDP, GaussianDP), truths, strict=True):
        proof = proof_of(noised(statistic, noise), notion(1.002 * truth), domain)
        assert truth <= proof.loss <= 1.002 * truth


def losses_of(p, q):
    """Give every notion's loss, by its definition, for two laws that mirror each other."""
    ratios = np.log(p / q)
    order = np.argsort(-ratios)
    first, second = np.cumsum(p[order])[:-1], np.cumsum(q[order])[:-1]
    is_inner = (second > 1e-9) & (first < 1 - 1e-9)

    def renyi(alpha):
        return np.log(p @ np.exp((alpha - 1) * ratios)) / (alpha - 1)

    return {
        PureDP(0): ratios.max(),
        ApproxDP(0, 0.05): np.log((first - 0.05)[first > 0.05] / second[first > 0.05]).max(),
        KLPrivacy(0): p @ ratios,
        TVPrivacy(0): np.abs(p - q).sum() / 2,
        RenyiDP(3, 0): renyi(3),
        ZCDP(0): max(renyi(alpha) / alpha for alpha in np.geomspace(1.0001, 30, 60)),
        GaussianDP(0): (ndtri(first[is_inner]) - ndtri(second[is_inner])).max(),
    }


def laplace_masses(shift):
    edges = np.r_[-np.inf, np.linspace(0, shift, 300), np.inf]
    below = (
        np.where(edges <= 0, np.exp(np.minimum(edges, 0)), 2 - np.exp(-np.maximum(edges, 0))) / 2
    )
    return np.diff(below), np.diff(below)[::-1]


def geometric_masses(shift):
    outputs = np.arange(-60, 61 + shift)
    return [np.tanh(0.25) * np.exp(-0.5 * np.abs(outputs - centre)) for centre in (0, shift)]


def twice(p, q):
    return np.outer(p, p).ravel(), np.outer(q, q).ravel()


def counts(data):
    return jnp.bincount(data, length=5)


@pytest.mark.parametrize(
    ("model", "domain", "laws"),
    [
        (noised(jnp.sum, laplace), added(UNIT), laplace_masses(1)),
        (noised(counts, laplace), replaced(Integer(0, 4)), twice(*laplace_masses(1))),
        (noised(lambda x: x, laplace), Queries(2, 0.5), twice(*laplace_masses(0.5))),
        (noised(jnp.sum, geometric), replaced(Integer(0, 3)), geometric_masses(3)),
        (noised(counts, geometric), replaced(Integer(0, 4)), twice(*geometric_masses(1))),
        (noised(lambda x: x, geometric), Queries(N, 2, "l1", integer=True), geometric_masses(2)),
        (
            lambda data: jnp.where(
                coin(0.5, (N,)),
                data,
                numpyro.sample("any", dist.DiscreteUniform(0, 2), sample_shape=(N,)),
            ),
            replaced(Integer(0, 2)),
            (np.array([4, 1, 1]) / 6, np.array([1, 4, 1]) / 6),
        ),
    ],
)
def test_the_bound_is_within_a_hundredth_of_the_truth_in_every_notion(model, domain, laws):
    prover, _ = prover_of(mechanism(claim=PureDP(1), data=domain)(model))
    for claim, truth in losses_of(*laws).items():  # A claim's δ has a slack of a millionth.
        assert truth * (1 - 1e-6) <= strictly(prover, claim).loss <= truth * 1.01, claim


def test_a_gaussian_has_its_closed_forms():
    prover, _ = prover_of(mechanism(claim=PureDP(1), data=added(UNIT))(noised(jnp.sum, normal)))
    truths = {
        ApproxDP(0, 1e-10): 6.54792407,
        ZCDP(0): 0.5,
        RenyiDP(8, 0): 4,
        TVPrivacy(0): 0.382924923,
    }
    for claim, truth in truths.items():
        assert strictly(prover, claim).loss == pytest.approx(truth, rel=1e-7)
    assert "no finite ε" in strictly(prover, PureDP(1)).reason


def choice(**parameters):
    return numpyro.sample("choice", dist.Categorical(**parameters))


def best_column(data):
    best = jnp.argmax(data.sum(0) + laplace(1.0, (4,)))
    return best, data[:, best].sum() + laplace(name="second")


def either_way(data):
    first = data.sum() + laplace()
    return cond(
        first > 0,
        lambda _: data.sum() + laplace(name="b"),
        lambda _: 3 * data.sum() + laplace(3.0, name="b"),
        0,
    )


def recentred(data):
    centre = data.clip(-10, 10).mean() + laplace(20 / N)
    return data.clip(centre - 1, centre + 1).mean() + laplace(2 / N, name="second")


def adaptive_clip(data):
    clip = jnp.clip((data > 5).sum() + laplace(), 1, 50)
    return data.clip(0, clip).sum() + laplace(clip, name="second")


def bisection(data):
    def step(guess, _):
        return guess + (data > guess).mean() + laplace(1 / N) - 0.5, guess

    return jnp.linalg.cholesky(jnp.outer(*[scan(step, 0.5, None, length=500)[1][:3]] * 2))


FIVE = replaced(Integer(0, 4))
PURE = {
    "flipped bits": (lambda x: (x ^ coin(0.25, (N,))).mean(), replaced(BIT), LOG_3),
    "by a parameter": (
        lambda x: numpyro.sample("y", dist.Bernoulli(0.25 + x / 2)),
        replaced(BIT),
        LOG_3,
    ),
    "by a uniform": (
        lambda x, key: jnp.where(jax.random.uniform(key, (N,)) < 0.75, x > 0.5, x <= 0.5),
        replaced(UNIT),
        LOG_3,
    ),
    "of five values": (lambda x: choice(probs=0.1 + jax.nn.one_hot(x, 5) / 2), FIVE, math.log(6)),
    "unary encoding": (
        lambda x: jax.nn.one_hot(x, 5, dtype=int) ^ coin(0.25, (N, 5)),
        FIVE,
        2 * LOG_3,
    ),
    "exponential": (lambda x: choice(logits=counts(x) / 2), FIVE, 1),
    "by a softmax": (lambda x: choice(probs=jax.nn.softmax(counts(x) / 2)), FIVE, 1),
    "monotone scores": (
        lambda x, key: jax.random.categorical(key, 1.0 * counts(x)),
        added(Integer(0, 4)),
        1,
    ),
    "noisy max": (lambda x: jnp.argmax(x + laplace(2.0, (N,))), Queries(N), 1),
    "noisy min": (
        lambda x: jnp.argmin(
            counts(x) - numpyro.sample("e", dist.Exponential(), sample_shape=(5,))
        ),
        FIVE,
        2,
    ),
    "one noise a bin": (
        lambda x: [(x == k).sum() + laplace(name=f"{k}") for k in range(5)],
        FIVE,
        2,
    ),
    "answers in turn": (
        lambda x: scan(lambda _, y: (0, y + laplace()), 0, x)[1],
        Queries(5, norm="l1"),
        1,
    ),
    "best column": (best_column, added(Real(0, 1, (4,))), 2),
    "either way": (either_way, replaced(UNIT), 2),
    "recentred": (recentred, replaced(ANY), 2),
    "adaptive clip": (adaptive_clip, added(ANY), 2),
    "bisection": (bisection, replaced(UNIT), 500),
    "sampled": (
        lambda x: coin(0.1, (len(x),)) @ x + laplace(),
        added(UNIT),
        math.log1p(0.1 * math.expm1(1)),
    ),
}


@pytest.mark.parametrize("name", PURE)
def test_a_textbook_claim_is_proved(name):
    model, domain, epsilon = PURE[name]
    assert proof_of(model, PureDP(epsilon), domain).loss == pytest.approx(epsilon, rel=1e-6)


def test_the_exponential_mechanism_has_the_rho_of_a_bounded_range():
    assert proof_of(PURE["exponential"][0], ZCDP(1), FIVE).loss == pytest.approx(1 / 8)


def test_draws_groups_and_post_processing_carry_over():
    model = mechanism(claim=PureDP(3), data=replaced(UNIT), draws=3)(noised(jnp.sum, laplace))
    derived = {
        model: 3,
        group(model, 4): 12,
        postprocess(model, lambda x: jnp.sort(jnp.array(x))): 3,
    }
    for audited, epsilon in derived.items():
        assert strictly(*prover_of(audited)).loss == pytest.approx(epsilon)


CLIPS = {
    "minimum": lambda x: x * jnp.minimum(1, 2 / norms(x)),
    "maximum": lambda x: x / jnp.maximum(1, norms(x) / 2),
    "where": lambda x: jnp.where(norms(x) > 2, x * 2 / norms(x), x),
    "smooth": lambda x: 2 * x / (norms(x) + 0.01),
    "squares": lambda x: 2 * x * jax.lax.rsqrt(jnp.maximum(4, (x * x).sum(1)))[:, None],
    "optax": jax.vmap(lambda x: optax.clip_by_global_norm(2.0).update(x, ())[0]),
    "projection": jax.vmap(lambda x: optax.projections.projection_l2_ball(x, 2.0)),
}


@pytest.mark.parametrize("name", CLIPS)
def test_a_clip_is_read_however_it_is_spelled(name):
    model = noised(lambda x: CLIPS[name](x).sum(0), normal)
    assert proof_of(model, GaussianDP(2), added(VECTOR)).loss == pytest.approx(2, rel=1e-7)


STEPS, RATE, MULTIPLIER, CLIP = 100, 0.05, 1.3, 0.7
EXAMPLE = {"x": Real(-1, 1, (4,)), "y": Integer(0, 2)}
START = {
    "hidden": np.linspace(-1, 1, 32).reshape(4, 8),
    "bias": np.zeros(8),
    "out": np.ones((8, 3)),
}


def accountants_epsilon(relation):
    step = dp_accounting.PoissonSampledDpEvent(RATE, dp_accounting.GaussianDpEvent(MULTIPLIER))
    accountant = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation[relation])
    return accountant.compose(step, STEPS).get_epsilon(1e-5)


def cross_entropy(weights, x, y):
    hidden = jax.nn.gelu(x @ weights["hidden"] + weights["bias"])
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ weights["out"], y)


def trained(optimiser, noisy_gradient, key):
    def step(carried, key):
        updates, state = optimiser.update(noisy_gradient(carried[0], key), carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), None

    return jax.lax.scan(step, (START, optimiser.init(START)), jax.random.split(key, STEPS))[0][0]


def by_hand(optimiser):
    def model(x, y, key):
        def noisy_gradient(weights, key):
            for_coins, *keys = jax.random.split(key, 4)
            each = jax.vmap(jax.grad(cross_entropy), (None, 0, 0))(weights, x, y)
            factors = jnp.minimum(1, CLIP / (jax.vmap(optax.tree.norm)(each) + 1e-12))
            factors *= jax.random.uniform(for_coins, (len(x),)) < RATE
            return {
                name: jnp.tensordot(factors, each[name], 1)
                + MULTIPLIER * CLIP * jax.random.normal(key, START[name].shape)
                for name, key in zip(START, keys, strict=True)
            }

        return trained(optimiser, noisy_gradient, key)

    return model


def with_optax(x, y, key):
    for_noise, for_coins = jax.random.split(key)
    rows = [jnp.pad(a, [(0, N - len(a)), *[(0, 0)] * (a.ndim - 1)]) for a in (x, y)]
    masked = jax.grad(lambda weights, x, y, kept: kept * cross_entropy(weights, x, y))

    def gradients(weights, key):
        kept = jax.random.bernoulli(key, RATE, (N,)) & (jnp.arange(N) < len(x))
        return jax.vmap(masked, (None, 0, 0, 0))(weights, *rows, kept)

    return trained(
        optax.contrib.dpsgd(0.1, CLIP, MULTIPLIER, for_noise, momentum=0.9), gradients, for_coins
    )


@pytest.mark.parametrize(
    ("model", "neighbours", "assumptions"),
    [
        (by_hand(optax.adam(0.01)), "replace", ()),
        (by_hand(optax.adafactor(0.01)), "add_remove", (FINITE_STATE,)),
        (with_optax, "add_remove", ()),
    ],
)
def test_dp_sgd_is_proved_at_the_accountants_own_epsilon(model, neighbours, assumptions):
    epsilon = accountants_epsilon("REPLACE_ONE" if neighbours == "replace" else "ADD_OR_REMOVE_ONE")
    proof = proof_of(model, claim := ApproxDP(epsilon, 1e-5), Records(EXAMPLE, N, neighbours))
    assert proof.shows(claim)
    assert (proof.loss, proof.assumptions) == (pytest.approx(epsilon, rel=1e-3), assumptions)


@pytest.mark.parametrize(
    ("audited", "least"),
    [
        (dp_sgd.dp_sgd, 0.99),
        (thresholds.learn_threshold, 1),
        (intervals.learn_interval, 1),
        (halfplanes.learn_halfplane, 1),
        (beta_bernoulli.coin_bias, 2 * math.log(9)),
        (linear_regression.linear_regression, 98),
    ],
)
def test_a_bundled_mechanism_is_proved_on_a_thousand_records(audited, least):
    prover, claim = prover_of(audited, n=N)
    assert least <= strictly(prover, claim).loss <= claim._claimed * (1 + 1e-6)


@pytest.mark.parametrize(("neighbours", "widths"), [("replace", 2), ("add_remove", 1)])
def test_a_tempered_truncated_logistic_regression_has_the_range_of_its_loss(neighbours, widths):
    def model(x, y):
        weights = numpyro.sample("w", dist.TruncatedNormal(low=-2, high=2).expand([4]))
        with numpyro.handlers.scale(scale=0.1):
            numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)
        return weights

    # A margin is at most 4 in size, and the loss rises by exactly that much across its range.
    truth, domain = widths * 0.1 * 4, Records({"x": Ball(1, 4), "y": OneOf(0, 1)}, N, neighbours)
    assert truth <= proof_of(model, PureDP(1.01 * truth), domain).loss <= 1.01 * truth


def test_a_mean_of_posterior_draws_costs_each_draw():
    many = mechanism(data=Records(BIT, 5), draws=40)(beta_bernoulli.coin_bias.__wrapped__)
    mean = postprocess(many, lambda draws: jnp.mean(jnp.array(draws)), claim=KLPrivacy(1))
    assert strictly(prover_of(mean)[0], PureDP(1)).loss == pytest.approx(40 * 2 * math.log(9))

"""A paving holds every run of its event, and little else."""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from support import laplace, runner_of

from auditor import Queries
from auditor.core.events import Axis, Entry, Event
from auditor.program.noise import noise_rows
from auditor.program.paving import Paver, can_pave
from auditor.program.ranges import EDGES, RangeRunner

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")

DATA = np.array([0.5, -1.0, 2.0])
TABLE = jnp.array([3.0, -1.0, 0.5])
NOISES = [
    *("Laplace(x, 2.0)", "Normal(x, 1.0)", "Gumbel(x, 1.0)", "Logistic(x, 0.5)", "Cauchy(x, 1.0)"),
    *("Exponential(1 + x**2)", "Geometric(0.3 + 0 * x)", "Uniform(x - 1, x + 2)"),
    *("Bernoulli(logits=x)", "Categorical(logits=x[:, None] * TABLE)", "Gamma(2 + 0 * x)"),
    *("DiscreteUniform(-2, 3).expand([3])", "Normal(0 * x, 0.1 + x**2)"),
]
# Each takes two arrays of three floats, and gives one.
STEPS = [
    *("u + v", "u - v", "u * v", "u / v", "-u", "abs(u)", "u**2", "jnp.square(u)", "u**3", "u % 2"),
    *("jnp.maximum(u, v)", "jnp.minimum(u, 0.5)", "jnp.clip(u, -1, 1)", "jax.lax.clamp(-1., u, v)"),
    *("jnp.exp(u)", "jnp.log(u)", "jnp.sqrt(u)", "jnp.tanh(u)", "jax.nn.sigmoid(u)", "jnp.sin(u)"),
    *("jnp.log1p(u)", "jnp.expm1(u)", "jax.lax.erf(u)", "jnp.sign(u)", "jnp.floor(u)"),
    *(
        "jnp.ceil(u)",
        "jnp.round(u)",
        "u.astype(jnp.float32)",
        "u.astype(bool)",
        "u.astype(int) // 2",
    ),
    *("u.astype(int) * 3 - v.astype(int)", "(u > 0).astype(jnp.uint8) - (v > 0).astype(jnp.uint8)"),
    *(
        "(u.clip(-9, 9) * 10).astype(jnp.int8) * 7",
        "u > v",
        "u <= 0.5",
        "u == v",
        "u != v",
        "u < v",
    ),
    *("(u >= 0) & (v < 1)", "(u > 0) | ~(v > 0)", "(u > 0) ^ (v > 0)", "jnp.isnan(u)"),
    *("jnp.where(u > v, u - v, 0)", "jnp.where(u - v >= 1, u - v, v - u)", "jnp.nan_to_num(u)"),
    *("jnp.where(u + v < 0.5, u + v, jnp.nan)", "jnp.where(u > 0, v, -jnp.inf)", "jnp.isfinite(u)"),
    *("jnp.where(u > 0, jnp.inf, v)", "u.sum() + v", "u.max() - v", "u.min() * v", "jnp.cumsum(u)"),
    *("jax.lax.cummax(u)", "jax.lax.cummin(u)", "jnp.sort(u)", "jnp.argsort(u)", "u[::-1]"),
    *(
        "u.argmax() + 0 * TABLE",
        "u.argmin() + v",
        "(u > 0).argmax() + 0 * TABLE",
        "v[u.argmax()] + u",
    ),
    *("TABLE[(u > 0) * 1 + (v > 0)]", "(u > 0).any() + v", "(u > 0).all() - v", "u @ v + u"),
    *("jnp.cumsum(u > v) >= 2", "u.at[1].set(v[0])", "u.at[v.argmin()].set(0)", "jnp.roll(u, 1)"),
    *("(u > 0).astype(int).at[0].set(2)", "jnp.pad(u[:2], (1, 0))", "u.at[0].add(v[1])"),
    *("jax.lax.cond(u[0] > 0, jnp.abs, jnp.negative, v)", "jax.lax.stop_gradient(u)"),
    "jax.lax.scan(lambda n, x: (n + (x > n), jnp.where(n > 0, jnp.nan, x)), 0, u)[1]",
    "jax.lax.scan(lambda t, x: (jnp.maximum(t, x), x - t), v[0], u, reverse=True)[1]",
    "sample('again', dist.Laplace(jnp.tanh(u), 0.1 + jnp.exp(-abs(v))))",
    "sample('coin', dist.Bernoulli(jnp.where(u > v, 0.8, 0.3)))",
    "sample('choice', dist.Categorical(logits=jnp.outer(u > 0, TABLE)))",
]


def model_of(noises, steps):
    """Chain the steps, each on two earlier values. The model releases all of them."""
    counter = itertools.count()

    def sample(name, law):
        return numpyro.sample(f"{name} {next(counter)}", law)

    def model(x):
        scope = {"jnp": jnp, "jax": jax, "dist": dist, "TABLE": TABLE, "sample": sample, "x": x}
        values = [sample("noise", eval(f"dist.{noise}", scope)) * 1.0 for noise in noises]
        for step, first, second in steps:
            operands = {"u": values[first % len(values)], "v": values[second % len(values)]}
            values.append(eval(step, scope | operands).astype(float))
        return values

    return model


def random_model(seed, count=12):
    rng = random.Random(seed)
    chosen = [STEPS[(seed * count + k) % len(STEPS)] for k in range(count)]
    rng.shuffle(chosen)
    noises = [NOISES[(2 * seed + k) % len(NOISES)] for k in range(2)]
    return model_of(noises, [(step, rng.randrange(99), rng.randrange(99)) for step in chosen])


def box_event(limits):
    axes = tuple(Axis(Entry(row + 1), np.array(ends, float)) for row, ends in limits.items())
    return Event(axes, np.full((1, len(axes)), 2), np.ones(1))


def check_ranges(seed):
    runner = runner_of(random_model(seed), Queries(3))
    program, rng = runner.traced(DATA), np.random.default_rng(seed)
    ranges, runs = RangeRunner(program), 400
    uniforms = rng.beta(0.5, 0.5, (noise_rows(program), runs)).clip(1e-12, 1 - 1e-12)
    releases = runner.on_uniforms(uniforms).run(DATA, 0, runs)[1:].T
    slack = 1e-6 * (1 + np.abs(np.nan_to_num(releases, posinf=0, neginf=0)))
    limits = np.stack([releases - slack, releases + slack], axis=1)
    cells = np.searchsorted(EDGES, uniforms.T, "right") - 1
    reach = (8192 ** rng.random((runs, 2, 1)) * rng.random((runs, 2, ranges.draws))).astype(int)
    boxes = np.tile(ranges.whole, (runs, 1, 1))
    boxes[:, :, : ranges.draws] = (cells[:, None] + reach * [[-1], [1]]).clip(0, len(EDGES) - 2)
    is_possible = jax.jit(jax.vmap(ranges.is_possible, (None, 0, 0)))
    # Each test in turn is fixed to the first outcome that is not ruled out on the run's own cells.
    own = boxes.copy()
    own[:, :, : ranges.draws] = cells[:, None]
    assert np.all(is_possible([DATA], limits, own))
    for test in range(ranges.draws, ranges.coordinates):
        are_open = []
        for outcome in range(ranges.whole[1, test] + 1):
            fixed = own.copy()
            fixed[:, :, test] = outcome
            are_open.append(np.asarray(is_possible([DATA], limits, fixed)))
        assert np.all(np.any(are_open, axis=0))
        is_fixed = (np.sum(are_open, axis=0) == 1) & (rng.random(runs) < 0.7)
        boxes[is_fixed, :, test] = np.argmax(are_open, axis=0)[is_fixed, None]
    assert np.all(is_possible([DATA], limits, boxes))
    assert np.mean(is_possible([DATA], limits[::-1], own)) < 0.5


@pytest.mark.parametrize("seed", range(7))
def test_a_box_around_a_run_can_give_that_runs_release(seed):
    check_ranges(seed)


def unstopped(x):
    return x + laplace(2.0, x.shape) >= laplace(2.0, name="threshold")


def first_above(x):
    threshold = laplace(2.0, name="threshold")

    def step(stopped, answer):
        hit = answer + laplace(2.0) >= threshold
        return stopped | hit, jnp.where(stopped, jnp.nan, hit)

    return scan(step, jnp.array(False), x)[1]


def shown_or_gap(x):
    noisy, other, threshold = (x[0] + laplace(name=name) for name in "abc")
    gap = jnp.where(other >= threshold, other - threshold, 0.0)
    return jnp.where(noisy - threshold >= 0, noisy, gap)


def gumbel_max(x):
    return jnp.argmax(x + numpyro.sample("noise", dist.Gumbel(), sample_shape=x.shape))


@pytest.mark.parametrize(
    ("model", "data", "limits", "truth"),
    [
        # The threshold's rank among 21 equal noises is uniform, and so is the set above it.
        (
            unstopped,
            np.zeros(20),
            {k: [k % 2 - 0.5, k % 2 + 0.5] for k in range(20)},
            1 / 21 / math.comb(20, 10),
        ),
        (first_above, np.zeros(12), {11: [0.5, 1.5]}, 1 / 13 / 12),
        (gumbel_max, np.array([0.0, -15.0, 0.0]), {0: [0.5, 1.5]}, 1 / (1 + 2 * math.exp(15))),
        # A gap is never negative, so both the answer and the threshold are under −8, in order.
        (shown_or_gap, np.zeros(1), {0: [-1e9, -8]}, math.exp(-16) / 8),
    ],
)
def test_runs_inside_a_paving_give_a_rare_events_probability(model, data, limits, truth):
    runner, event, runs = runner_of(model, Queries(data.size)), box_event(limits), 20_000
    paving = Paver(runner.traced(data), data, event).paving(200)
    releases = runner.on_uniforms(paving.draw(np.random.default_rng(0), runs)).run(data, 0, runs)
    share = np.mean(event.cell_of(releases) == 0)
    assert share > 0.8
    assert paving.mass * share == pytest.approx(truth, rel=0.015)


def test_an_impossible_event_has_an_empty_paving():
    runner = runner_of(first_above, Queries(3))
    twice = box_event({0: [0.5, 1.5], 1: [0.5, 1.5]})
    assert Paver(runner.traced(DATA), DATA, twice).paving(16).mass == 0


def test_noise_that_no_site_describes_is_not_paved():
    def model(x):
        return x + laplace() > jax.random.normal(
            jax.random.key(jax.random.bits(numpyro.prng_key()))
        )

    assert not can_pave(runner_of(model, Queries(3)).traced(DATA))

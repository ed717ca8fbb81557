"""What the release is said to determine or enclose is checked against the values in real runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from support import normal, runner_of

from auditor import Queries
from auditor.core.releases import Structure
from auditor.program.interpreter import results_of
from auditor.program.intervals import REALS, Interval, fixed_values, ranges_of
from auditor.program.ir import Op
from auditor.program.jaxprs import read_program
from auditor.program.monotone import Region, entry_by_entry
from auditor.program.noise import run_on, standard_noise
from auditor.program.peeling import peeled

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")
DATA = np.array([0.3, -1.0, 0.5])
MIXING = np.array([[1.0, 2.0, 0.0], [0.0, 1.0, 1.0], [1.0, 0.0, 3.0]])


def after(function):
    return runner_of(lambda data: function(data + normal(1.0, (3,))), Queries(3)).typical_program


def trained(optimiser, project=lambda weights: weights, kept=slice(None)):
    def model(data):
        def step(carried, _):
            weights, state = carried
            update, state = optimiser.update(data * jnp.cos(weights) + normal(1.0, (3,)), state)
            weights = project(weights + update)
            return (weights, state), weights

        return scan(step, (jnp.zeros(3), optimiser.init(jnp.zeros(3))), None, length=4)[1][kept]

    return runner_of(model, Queries(3)).typical_program


def decoded_and_true(found):
    noise = standard_noise(found.original, np.random.default_rng(0), 200)
    true = run_on(found.program, DATA, noise)[1:]
    return found.decode(run_on(found.original, DATA, noise))[1:], true, noise


ONE_TO_ONE = {
    "softplus": jax.nn.softplus,
    "elu": jax.nn.elu,
    "signed log": lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)),
    "shrunk": lambda x: -x / (1 + jnp.linalg.norm(x)),
    "mixed": lambda x: jax.nn.soft_sign(MIXING @ x),
    "in parts": lambda x: {"first": jnp.exp(x[0]), "rest": x[:0:-1] ** 3},
}
MONOTONE = {
    "rounded": lambda x: jnp.round(2 * x).astype(int),
    "clipped": lambda x: -jnp.exp(jnp.clip(x, -1, 1)),
    "masked": lambda x: jnp.exp(x) * np.array([1.0, 0.0, 1.0]),
    "projected": lambda x: x * jnp.minimum(1, 2 / jnp.linalg.norm(x)),
}
NEITHER = {
    "square": jnp.square,
    "silu": jax.nn.silu,
    "two to one": lambda x: x / (1 + x * x),
    "folded": lambda x: jnp.where(x > 0, x, 1 + x),
    "remainder": lambda x: x - jnp.round(x),
    "direction": lambda x: x / jnp.linalg.norm(x),
    "back and forth": lambda x: x / (1 + jnp.sum(x**2)),
    "signed length": lambda x: x * (1 + x.sum()),
    "singular": lambda x: x - x.mean(),
    "no rule": jnp.sin,
}


@pytest.mark.parametrize("name", ONE_TO_ONE)
def test_a_one_to_one_map_is_undone(name):
    decoded, true, noise = decoded_and_true(peeled(after(ONE_TO_ONE[name]), encloses=False))
    np.testing.assert_allclose(true, DATA[:, None] + noise.normals)
    np.testing.assert_allclose(decoded, true, atol=1e-9)


@pytest.mark.parametrize("name", MONOTONE)
def test_a_monotone_map_is_only_enclosed(name):
    program = after(MONOTONE[name])
    strict = peeled(program, encloses=False)
    assert strict is None or strict.program.steps[-1].name != "add"
    decoded, true, _ = decoded_and_true(peeled(program, encloses=True))
    low, high = np.split(decoded, 2)
    assert np.all((low <= true) & (true <= high))
    assert np.quantile(high - low, 0.4) < 0.5001


@pytest.mark.parametrize("name", NEITHER)
def test_any_other_map_is_left_alone(name):
    assert [peeled(after(NEITHER[name]), encloses=each) for each in (False, True)] == [None, None]


def test_a_loop_is_undone_pass_by_pass():
    found = peeled(trained(optax.rmsprop(0.1, eps=0.01, momentum=0.9)), encloses=False)
    decoded, true, noise = decoded_and_true(found)
    np.testing.assert_allclose(true[:3], DATA[:, None] + noise.normals[:3])
    np.testing.assert_allclose(decoded, true, atol=1e-8)


def test_a_projected_step_is_enclosed():
    program = trained(optax.sgd(0.1), lambda w: optax.projections.projection_l2_ball(w, 0.3))
    decoded, true, _ = decoded_and_true(peeled(program, encloses=True))
    low, high = np.split(decoded, 2)
    assert np.all((low <= true + 1e-12) & (true <= high + 1e-12))
    assert 0.2 < np.mean(high - low < 1e-5) < 0.8


@pytest.mark.parametrize(
    "arguments", [(optax.adam(0.1),), (optax.rmsprop(0.1), lambda w: w, slice(1, None))]
)
def test_a_loop_that_can_fold_or_hides_a_state_is_left_alone(arguments):
    assert peeled(trained(*arguments), encloses=True) is None


UNARY = [
    *(jnp.tanh, jnp.arctan, jnp.arcsinh, jax.nn.sigmoid, jax.scipy.special.erf, jnp.negative),
    *(jnp.abs, jnp.sign, jnp.round, jnp.square, jnp.sqrt, jnp.log, jnp.log1p, jax.lax.rsqrt),
    lambda x: jnp.exp(jnp.tanh(x)),
    lambda x: jnp.expm1(-jnp.abs(x)),
    lambda x: jnp.sinh(jnp.arctan(x)),
    lambda x: x**3,
    lambda x: x**-1,
    lambda x: x**1.5,
    lambda x: jax.lax.clamp(-1.0, x, 0.5),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum),
    lambda x, y: jax.lax.select(x > 0, x, y),
    lambda x, y: jax.lax.select(x <= y, -x, y),
]
FUNCTIONS = st.recursive(
    st.sampled_from([lambda x: x] * 4 + [lambda x, c=c: 0 * x + c for c in (-2.0, 0.5, 1.0)]),
    lambda inner: (
        st.builds(lambda f, g: lambda x: f(g(x)), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, g, h: lambda x: f(g(x), h(x)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=4,
)
POINTS = np.concatenate([-np.geomspace(3, 0.01, 60), [0.0], np.geomspace(0.01, 3, 60)])


@settings(max_examples=300)
@given(FUNCTIONS)
def test_what_is_proved_of_a_random_function_holds_for_jax(function):
    closed = jax.make_jaxpr(lambda _, x: [function(x) + 0.0])(0, POINTS)
    program = read_program(closed, {}, Structure(""))
    (unknown,), (result,) = program.data, program.release
    ranges = ranges_of(program, fixed_values(program), {})
    values = np.asarray(results_of(program, [POINTS])[0])
    if ranges[result] != REALS and np.isfinite(values).all():
        slack = Interval(-1e-9, 1e-9)
        assert Interval.of(values).is_within(ranges[result] + slack)
    region = Region(tuple(x for x in program.steps if isinstance(x, Op)), unknown, result)
    if shape := entry_by_entry(program, region, ranges):
        rises = shape.direction * np.diff(values)
        assert np.all(rises >= -1e-12)
        # Floats may be flat where a strictly monotone function is nearly so.
        assert not shape.is_strict or np.mean(rises > 0) > 0.6

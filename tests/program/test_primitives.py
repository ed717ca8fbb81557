"""Each property in the table of primitives holds for JAX's own operation."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from auditor.program.primitives import PRIMITIVES, Trait, has, is_linear, linear_positions

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")
UNARY = """neg square lgamma erf exp expm1 logistic tanh atan log log1p sqrt rsqrt sinh asinh abs
stop_gradient round floor ceil sign is_finite cumsum cummax cummin sort"""
BINARY = "add sub mul div pow max min rem eq ne lt le gt ge"


def every_operation(x, y, flags, places):
    """Apply every primitive to two matrices of floats, one of booleans, and some indices."""
    return [
        *(getattr(lax, name)(x) for name in UNARY.split()),
        *(getattr(lax, name)(x, y) for name in BINARY.split()),
        *(flags & flags.T, flags | flags.T, flags ^ flags.T, ~flags, flags.all(0), flags.any(1)),
        *(x**3, x @ y, lax.clamp(x, y, x), x.astype(jnp.float32), lax.select_n(flags, x, y)),
        *(x.sum(0), x.prod(1), x.max(0), x.min(1), lax.top_k(x, 2), lax.iota(float, 3)),
        *(jnp.array(x), jnp.concatenate([x, y]), jnp.stack([x, y]), jnp.unstack(x)),
        *(jnp.split(x, 3), x[None], x.ravel(), lax.squeeze(x[:1], [0]), x.T, x[::-1]),
        *(jnp.tile(x, 2), lax.pad(x, y[0, 0], [(1, 0, 1)] * 2)),
        lax.dynamic_slice(x, places[:2], (2, 2)),
        lax.dynamic_update_slice(x, y[:2, :2], places[:2]),
        jax.vmap(lambda row, k: (row[k], row.at[k].set(row[0]), row.at[k].add(row[1])))(x, places),
        jax.vjp(lambda z: (z, z), x)[1]((x, y)),
    ]


@cache
def equations():
    example = np.ones((3, 3)), np.ones((3, 3)), np.ones((3, 3), bool), np.zeros(3, int)
    with jax.disable_jit():
        return jax.make_jaxpr(every_operation)(*example).eqns


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def cases(name):
    """Yield uses of the primitive as functions, each with two sets of random operands."""
    rng = np.random.default_rng(0)

    def drawn(kind):
        values = (
            rng.uniform(0.1, 3, kind.shape) if is_float(kind) else rng.integers(0, 2, kind.shape)
        )
        return np.asarray(values, kind.dtype)

    for equation in [each for each in equations() if each.primitive.name == name][:3]:

        def apply(operands, equation=equation):
            results = equation.primitive.bind(*operands, **equation.params)
            return results if equation.primitive.multiple_results else [results]

        def flat(operands, apply=apply):
            results = apply(operands)
            floats = [each for each in results if is_float(each)] or results
            return np.concatenate([np.ravel(each).astype(float) for each in floats])

        kinds = [var.aval for var in equation.invars]
        yield flat, [*map(drawn, kinds)], [*map(drawn, kinds)], equation.params


def with_trait(trait):
    return pytest.mark.parametrize("name", [n for n in JAX_NAMES if has(n, trait)])


JAX_NAMES = sorted(PRIMITIVES.keys() - {"fork"})


def test_every_primitive_in_the_table_has_an_example():
    assert set(JAX_NAMES) <= {equation.primitive.name for equation in equations()}


def test_an_unknown_primitive_has_no_property():
    assert not any(has("fft", trait) for trait in Trait)
    assert (is_linear("fft"), list(linear_positions("fft", 2))) == (False, [])


def assert_linear(apply, first, second, positions):
    def mixed(a, b):
        return [a * x + b * second[k] if k in positions else x for k, x in enumerate(first)]

    expected = 2 * apply(mixed(1, 0)) - 3 * apply(mixed(0, 1))
    np.testing.assert_allclose(apply(mixed(2, -3)), expected, atol=1e-12)


@pytest.mark.parametrize("name", [*filter(is_linear, JAX_NAMES)])
def test_it_is_jointly_linear_in_the_operands_named(name):
    for apply, first, second, _ in cases(name):
        positions = linear_positions(name, len(first))
        if all(is_float(first[k]) for k in positions):
            assert_linear(apply, first, second, positions)


@with_trait(Trait.BILINEAR)
def test_it_is_linear_in_each_operand(name):
    for apply, first, second, _ in cases(name):
        if all(map(is_float, first)):
            assert_linear(apply, first, second, [0])
            assert_linear(apply, first, second, [1])


@with_trait(Trait.ELEMENTWISE)
def test_an_entry_depends_only_on_the_same_entry_of_the_operands(name):
    for apply, first, second, _ in cases(name):
        if len({x.shape for x in first}) == 1:
            is_first = np.random.default_rng(0).random(first[0].shape) < 0.5
            mixed = [np.where(is_first, x, y) for x, y in zip(first, second, strict=True)]
            expected = np.where(is_first.ravel(), apply(first), apply(second))
            np.testing.assert_array_equal(apply(mixed), expected)


@with_trait(Trait.ORDERLESS)
def test_the_order_along_a_reduced_axis_does_not_matter(name):
    for apply, (x,), _, params in cases(name):
        np.testing.assert_allclose(apply([np.roll(x, 1, params["axes"][0])]), apply([x]))


@with_trait(Trait.EXACT)
def test_it_gives_only_its_operands_numbers_or_whole_ones(name):
    for apply, first, _, _ in cases(name):
        results, given = np.abs(apply(first)), np.concatenate([[], *map(np.ravel, first)])
        assert np.all(np.isin(results, given) | (results % 1 == 0))


@with_trait(Trait.COPIES)
def test_each_entry_is_a_copy_of_a_linear_operands_entry(name):
    for apply, first, _, _ in cases(name):
        given = [np.ravel(first[k]) for k in linear_positions(name, len(first))]
        assert np.isin(apply(first), np.concatenate(given)).all()


@with_trait(Trait.CONTINUOUS)
def test_it_has_no_step_where_its_operands_are_whole_or_halves(name):
    for apply, first, _, _ in cases(name):

        def at(step, first=first):
            return [np.ceil(2 * x) / 2 + step if is_float(x) else x for x in first]

        np.testing.assert_allclose(apply(at(1e-9)), apply(at(-1e-9)), atol=1e-5)

"""Each rule bounds what JAX computes: the values, their moves, and the norms of those moves.

Every function is tried on a vector of answers, and on each record of a dataset, through vmap.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from proved import prover_of

from auditor import Ball, PureDP, Queries, Records, mechanism
from auditor.audits.fuzzing.proofs import judge_proof
from auditor.proof import bounds
from auditor.proof.differences import Cases, cone_of
from auditor.proof.values import Style

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")
TABLE = np.random.default_rng(0).normal(size=(3, 6))
PAIRS = 400


def place(x, count=3):
    """An index that depends on the data, and may lie outside on either side."""
    return (x[0] * (count + 1)).astype(int)


def pooled(x):
    return lax.reduce_window(x.reshape(1, 6), -jnp.inf, lax.max, (1, 2), (1, 2), "VALID")


def convolved(weights, x):
    return jnp.tanh(pooled(lax.conv(x.reshape(1, 1, 6), weights, (1,), "SAME"))).sum()


FUNCTIONS = {
    "shapes": lambda x: jnp.tile(x.reshape(2, 3).T[::-1], (1, 2))[:, ::2] * TABLE[:, :2],
    "transposing reshape": lambda x: lax.reshape(x.reshape(2, 3), (6,), (1, 0)) * TABLE[0],
    "joins": lambda x: jnp.concatenate([jnp.stack(jnp.split(x, 3), 1).ravel(), x[:2], TABLE[0]]),
    "unstack": lambda x: sum(jnp.unstack(x.reshape(3, 2))),
    "pads": lambda x: lax.pad(x, 0.5, [(-1, 2, 1)]) + jnp.pad(x, (3, 3)),
    "windows": lambda x: lax.dynamic_update_slice(x, 2 * lax.dynamic_slice(x, (9,), (2,)), (1,)),
    "moving window": lambda x: lax.dynamic_slice(TABLE, (place(x), place(x[1:])), (2, 3)),
    "lookups": lambda x: jnp.asarray(TABLE)[place(x)] + x[place(x[1:], 6)],
    "filled lookup": lambda x: jnp.take(TABLE[0], place(x, 6), mode="fill", fill_value=7.0),
    "along an axis": lambda x: jnp.take_along_axis(x.reshape(2, 3), np.array([[2], [0]]), 1),
    "deposits": lambda x: jnp.zeros((3, 2)).at[place(x)].add(x[1:3]),
    "clipped deposit": lambda x: jnp.ones(3).at[jnp.stack([place(x), 1])].add(x[:2], mode="clip"),
    "writes": lambda x: x.at[np.array([4, 1])].set(x[:2] ** 2).at[2:4].add(x[4:]),
    "one hot": lambda x: jax.nn.one_hot(place(x), 3) * x[1] + jnp.zeros(3).at[place(x[2:])].set(1),
    "products": lambda x: jnp.einsum("ab,ac->abc", x.reshape(2, 3), x.reshape(2, 3)[:, :2]),
    "outer square": lambda x: jnp.outer(x, x),
    "matrix": lambda x: TABLE @ x + x[:3] @ x[3:],
    "extremes": lambda x: jnp.stack(
        [x.max(), x.min(), x.argmax(), x.argmin(), (x > 0).all(), (x > 0).any()]
    ),
    "orders": lambda x: jnp.sort(x) + jnp.cumsum(x) + lax.cumsum(x, reverse=True),
    "slopes": lambda x: jnp.stack(
        [f(x) for f in (jnp.exp, jnp.expm1, jnp.tanh, jnp.arctan, jnp.arcsinh)]
    ),
    "more slopes": lambda x: jnp.stack(
        [jnp.log(x + 2), jnp.log1p(x / 2), lax.rsqrt(x + 2), x**3, abs(x)]
    ),
    "quotients": lambda x: x[:3] / (x[3:] + 2) + jax.nn.sigmoid(x[:3]) + jnp.exp2(x[3:]),
    "limits": lambda x: jnp.stack(
        [lax.clamp(-0.2, x, 0.5), jnp.maximum(x, x[::-1]), jnp.maximum(x, 0.3)]
    ),
    "steps": lambda x: jnp.stack(
        [jnp.floor(3 * x), jnp.ceil(x / 2), x.astype(bool), x.astype(int)]
    ),
    "guards": lambda x: jnp.where(x > 0.5, 1 / x, jnp.where((x > 0) & (x < 0.4), jnp.sqrt(x), 0.1)),
    "mended NaN": lambda x: jnp.nan_to_num(jnp.log(x), neginf=0).clip(-2, 2),
    "softmax": lambda x: jax.nn.softmax(x) + jax.nn.log_softmax(3 * x),
    "search": lambda x: jnp.searchsorted(np.sort(TABLE[0]), x),
    "clipped": lambda x: 5 * x * jnp.minimum(1, 0.1 / jnp.linalg.norm(x)),
    "partly clipped": lambda x: 5 * x / jnp.maximum(1, 10 * jnp.linalg.norm(x[:4])),
    "loop": lambda x: lax.scan(lambda total, each: (total / 2 + each, total), 0.0, x, reverse=True)[
        1
    ],
    "convolution": lambda x: jnp.tanh(jax.grad(convolved)(TABLE[None, :1, :3], x)),
}
DOMAINS = {
    "answers": Queries(6, 0.5, "l2", low=-1, high=1),
    "replace": Records(Ball(1, 6), 2),
    "add_remove": Records(Ball(1, 6), 2, "add_remove"),
}


def points(rng, radius=1.0):
    drawn = rng.normal(size=(PAIRS, 6)) * (rng.random((PAIRS, 6)) < rng.random((PAIRS, 1)))
    lengths = np.linalg.norm(drawn, axis=1, keepdims=True) + 1e-12
    return radius * drawn / lengths * np.minimum(1, 2 * rng.random((PAIRS, 1)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_rule_bounds_every_move(name):
    function, rng = lambda x: FUNCTIONS[name](x).astype(float), np.random.default_rng(1)
    a, b = points(rng), points(rng)
    near = (a + points(rng, 0.5)).clip(-1, 1)
    on_a, on_b, on_near = np.split(
        np.asarray(jax.jit(jax.vmap(function))(np.vstack([a, b, near]))), 3
    )
    moves = {"answers": on_a - on_near, "replace": on_a - on_b, "add_remove": on_a}
    for kind, domain in DOMAINS.items():

        def model(data, kind=kind):
            value = function(data) if kind == "answers" else jax.vmap(function)(data).sum(0)
            return numpyro.sample("noisy", dist.Laplace(value, validate_args=False))

        prover, _ = prover_of(mechanism(claim=PureDP(1), data=domain)(model))
        with np.errstate(all="ignore"):
            (step,) = prover._read(Style()).steps
            cases = Cases(prover._neighbours, cone_of([step.shift]), {})
            for order in (1, 2):
                found = cases.difference(step.shift, order)
                assert (found.box.low <= moves[kind] + 1e-12).all(), kind
                assert (found.box.high >= moves[kind] - 1e-12).all(), kind
                seen = (np.abs(moves[kind]) ** order).reshape(PAIRS, -1).sum(axis=1).max()
                assert seen <= bounds.powers(found, order)[0] < np.inf, kind


# In 381 a softmax adds up to 1 only but for rounding, and is then truncated.
@pytest.mark.parametrize("seed", [*range(16), 381])
def test_the_bound_of_a_random_program_is_above_brute_force(seed, monkeypatch):
    monkeypatch.setenv("DPAUDIT_DEBUG", "1")
    outcome = judge_proof(seed)
    assert not outcome.is_wrong, outcome


def test_a_bound_under_brute_force_is_noticed(monkeypatch):
    right = bounds.powers
    monkeypatch.setattr(bounds, "powers", lambda *given: right(*given) / 2)
    assert any(judge_proof(seed).is_wrong for seed in range(16))

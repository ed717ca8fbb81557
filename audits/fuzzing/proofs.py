"""Holds the proved bounds of random programs against their losses on sampled pairs.

Each program adds noise to a random statistic. Plain JAX computes that statistic on some hundreds of
neighbouring pairs, and a closed form gives each pair's loss.
"""

import itertools
import math
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax, logsumexp

from auditor import Ball, GaussianDP, Integer, OneOf, PureDP, Queries, Real, Records, mechanism
from auditor.api import required_mechanism
from auditor.audits.effort import quick_option, sized
from auditor.audits.fuzzing.judging import defined, prelude
from auditor.audits.tables import print_table
from auditor.backends.compiled import CompiledRunner
from auditor.proof.prover import Prover
from auditor.spec.cases import expand

_HELPERS = """\
def norm(m): return jnp.linalg.norm(m, axis=-1, keepdims=True)
def padded(v): return jnp.zeros((4, *v.shape[1:]), v.dtype).at[: len(v)].set(v)
def margin(w, row): return jnp.tanh(row @ w) * row[0]
def scaled_rows(m, v): return m * v[:, None]
"""
# In these, {v} has a number for each record, {m} three for each, {h} three, and {s} is one number.
# `p` is public, and comes from an earlier step.
_RULES = {
    "v": [
        *("{v} * 0.3", "{v} * {v}", "{v} - {v}", "1 - {v}", "{v} ** 2", "{v} ** 3", "{v} + p"),
        *("jnp.abs({v} - 0.5)", "({v} > 0.5) * 1.0", "({v} == 1) * 2.0", "jnp.sign({v})"),
        *("jnp.clip({v}, -0.5, 0.8)", "jnp.clip({v}, 0, 1)", "jnp.maximum({v}, {v})", "{v} * p"),
        *("jnp.where({v} > {v}, {v}, 0.1)", "jnp.where(jnp.abs({v} - 0.5) < 0.01, 3.0, {v})"),
        *("jnp.nan_to_num({v})", "jnp.log({v})", "jnp.log1p({v} ** 2)", "jnp.sqrt({v})"),
        *("1 / {v}", "{v} / ({v} ** 2 + 1)", "jnp.exp({v})", "jnp.tanh({v})", "jnp.sin(3 * {v})"),
        *("jax.nn.sigmoid({v})", "jax.nn.softplus({v})", "jnp.floor(3 * {v})", "jnp.round({v})"),
        *("({v} * 100).astype(jnp.int8) * 1.0", "({v}.astype(jnp.int8) * 90) * 1.0", "{v} % 0.7"),
        *("{v}.astype(jnp.float32) * jnp.ones(())", "{v}.astype(jnp.float16).astype(float)"),
        *("TABLE[index({v})]", "{h}[index({v})]", "jax.vmap(pick)({m}, {v})", "{m}[:, 1]"),
        *("{m}.sum(1)", "{m}.max(1)", "{m}.argmax(1) * 1.0", "{m} @ TABLE", "norm({m})[:, 0]"),
        *("jnp.take_along_axis({m}, index({v})[:, None], 1)[:, 0]", "{m}[:, index(p)]"),
        *("jnp.sort({v})", "{v}[::-1]", "jnp.cumsum({v})", "{v} * jnp.arange(len(data))"),
        *(
            "{v} - {s}",
            "{v}.at[:1].set(1.0)",
            "jax.lax.map(jnp.cos, {v})",
            "jnp.clip({v}, p - 1, p)",
        ),
        *(
            "jnp.searchsorted(jnp.sort(TABLE), {v}) * 1.0",
            "jnp.clip({v}, 0, 1 + p**2) / (1 + p**2)",
        ),
        *("jnp.where({v} > 0, 1 / {v}, 0.0)", "jnp.minimum(1 / -{v}, 1.0)", "jnp.isnan({v}) * 1.0"),
    ],
    "m": [
        *("jax.vmap(one_hot)({v}) * 1.0", "jax.vmap(marked)({v})", "jax.nn.one_hot(index({v}), 3)"),
        *("scaled_rows({m}, {v})", "({v}[:, None] > TABLE) * 1.0", "jnp.eye(3)[index({v})]"),
        *("jnp.stack([{v}, {v}, {v}], 1)", "jnp.sort({m}, 1)", "{m}[:, jnp.array([2, 0, 0])]"),
        *("{m} * TABLE", "{m} + {m}", "{m} * {m}", "{m} - TABLE", "jnp.abs({m})", "{m}[:, ::-1]"),
        *("jnp.clip({m}, -0.4, 0.6)", "jnp.clip({m}, 0.2, 0.6)", "jax.nn.softmax({m})", "{m} ** 2"),
        *("{M} * jnp.minimum(1, 0.7 / norm({M}))", "{M} / jnp.maximum(1, 2 * norm({M}))"),
        *("jnp.where(norm({M}) > 0.6, {M} * 0.6 / norm({M}), {M})", "{M} / norm({M})"),
        *("jnp.where(norm({M}) > 1.0, {M} * 0.5 / norm({M}), {M})", "{M} / (norm({M}) + 0.1)"),
        *("{M} / jnp.maximum(1, jnp.abs({M}).sum(1, keepdims=True))", "jnp.cumsum({m}, 1)"),
        *("{M} / jnp.maximum(1, norm({M}[:, :2]))", "{M} / jnp.maximum(1, norm({m}))"),
        *("{M} * jnp.minimum(1 / (1 + p**2), 1 / norm({M}))", "{m}.at[:, 0].set({v})"),
        *("jax.vmap(jax.grad(margin), (None, 0))(p + TABLE, {m})", "{m} @ jnp.tri(3)"),
        *(
            "jnp.concatenate([{m}[:, :2], {v}[:, None]], 1)",
            "jnp.pad({m}[:, 1:], ((0, 0), (1, 0)))",
        ),
        *(
            "{m}.reshape(-1).reshape(len(data), 3)",
            "{m}.T.reshape(len(data), 3)",
            "jnp.roll({m}, 1, 1)",
        ),
    ],
    "h": [
        *("{m}.sum(0)", "{m}.sum(0)", "{m}.sum(0)", "{m}.T.sum(1)", "{v} @ {m}", "{m}.mean(0)"),
        *("jnp.bincount(index({v}), length=3) * 1.0", "jnp.zeros(3).at[index({v})].add({v})"),
        *(
            "jnp.zeros((3, 3)).at[index({v})].add({m})[1]",
            "({M}.T @ {M})[0]",
            "{m}.max(0, initial=0)",
        ),
        *(
            "jnp.diagonal({m}.T @ {m})",
            "jnp.histogram({v}, 3, (0, 1))[0] * 1.0",
            "padded({m} + 1).sum(0)",
        ),
        *("jnp.cos(padded({m})).sum(0)", "TABLE * {s}", "jnp.sort({h})", "jnp.cumsum({h})"),
        *("{h} + {h}", "{h} - {h}[::-1]", "jnp.tanh({h})", "jnp.abs({h})", "jnp.maximum({h}, 1)"),
        *("jnp.stack([{s}, {s}, {s}])", "{m}[:1].sum(0)", "jax.nn.softmax({h})", "{h} * {h}"),
        *("{H} / jnp.maximum(1, norm({H}))", "jnp.where(TABLE > p, {h}, 0.0)", "jnp.tri(3) @ {h}"),
    ],
    "s": [
        *("{v}.sum()", "{v}.sum()", "{v}.sum()", "{v}.mean()", "{v}.max(initial=0)", "{v} @ {v}"),
        *("{v}[0]", "({v} > 0.15).sum() * 1.0", "jnp.median({v})", "{v}.var()", "{m}.sum()"),
        *(
            "{h}[1]",
            "{h}.argmax() * 1.0",
            "{h}.max()",
            "{h}[index(p)]",
            "{h}[index({s})]",
            "{h}.sum()",
        ),
        *("{s} + {s}", "{s} - {s}", "{s} * {s}", "{s} / (1 + len(data))", "{s} + len(data)"),
        *(
            "jnp.floor({s} * 2)",
            "({s} > 0.3) * 1.0",
            "jnp.minimum({s}, 1)",
            "jnp.exp({s})",
            "{s} ** 2",
        ),
        *("jnp.sqrt({s})", "jnp.log(1 + jnp.abs({s}))", "1 / (2 + {s})", "{s}.astype(int) * 1.0"),
        *("jax.lax.scan(add_step, 0.0, {v})[0]", "jax.lax.scan(decay_step, 0.0, {v})[0]"),
        *("{s} * (len(data) != 2)", "({v} * 60).astype(jnp.int8).sum(dtype=jnp.int8) * 1.0"),
        "(padded({v}) * jnp.arange(4)).sum()",
    ],
    "t": [
        "({M}.T @ {M}).ravel()",
        "({m}.T @ {m}).ravel()",
        "jnp.zeros((3, 3)).at[index({v})].add({m})",
    ],
}
_RECORDS = (
    *(Real(0, 1), Real(0, 1), Real(-1, 2), Real(-math.inf, math.inf), Real(0, 1, nan=True)),
    *(Integer(0, 2), OneOf(-1, 1), OneOf(0.1, 0.5, 2.0)),
    *(Real(-1, 1, (3,)), Real(0, 1, (3,)), Real(-math.inf, math.inf, (3,)), Ball(1, 3), Ball(2, 3)),
)
# Each ending says how the statistics x and y are released, and whether the claim is Gaussian.
_ENDINGS = {
    "laplace": "numpyro.sample('z', dist.Laplace(x, 2.0))",
    "normal": "numpyro.sample('z', dist.Normal(x, 2.0))",
    "two_laplace": "x + numpyro.sample('z', dist.Laplace(0.0, 2.0).expand(x.shape)), "
    "numpyro.sample('w', dist.Laplace(y, 2.0))",
    "two_normal": "numpyro.sample('z', dist.Normal(x, 2.0)), "
    "numpyro.sample('w', dist.Normal(y, 2.0))",
    "choice": "numpyro.sample('z', dist.Categorical(logits=x / 2, validate_args=False))",
    "gumbel": "jnp.argmax(x + numpyro.sample('z', dist.Gumbel(0.0, 2.0), sample_shape=(3,)))",
    "sampled": "numpyro.sample('z', dist.Laplace(x, 2.0))",
}
_SIZE, _PAIRS, _SCALE, _RATE = 3, 384, 2.0, 0.3
_SPECIAL = (0.0, 0.5, 1.0, 0.3, 0.505, 1e-9, -1e-9, -0.5, 2.0, -1.0, 0.01, 0.99, 30.0, -30.0)
_CLEARED_EVERY = 200


class Sample(NamedTuple):
    """The source defines `statistics(data, p, coins)`, and `model(data)`."""

    source: str
    domain: Records | Queries
    ending: str


class Outcome(NamedTuple):
    sample: Sample
    # This is None if nothing was proved.
    bound: float | None
    seen: float = 0.0

    @property
    def is_wrong(self) -> bool:
        # Plain JAX computes in floating point.
        return self.bound is not None and self.seen > self.bound * (1 + 1e-5) + 1e-6


def random_sample(seed: int) -> Sample:
    rng, lines = random.Random(seed), list[str]()
    ending = rng.choice([*_ENDINGS, "laplace", "normal"])
    record = rng.choice(_RECORDS)
    domain: Records | Queries = Records(record, _SIZE, rng.choice(["replace", "add_remove"]))
    leaves = {"v": "(data * 1.0)", "m": "(data[:, None] * (TABLE + 1))"}
    if record._numbers > 1:
        leaves = {"v": "data[:, 0]", "m": "data"}
    leaves |= {"h": f"{leaves['m']}.sum(0)", "s": f"{leaves['v']}.sum()"}
    if ending != "sampled" and rng.random() < 0.12:
        low, high = rng.choice([(None, None), (0, 2)])
        domain = Queries(_SIZE, norm=rng.choice(["linf", "l1", "l2"]), low=low, high=high)
        leaves = {"v": "data", "m": "(data[:, None] * TABLE)", "h": "data", "s": "data[1]"}

    def written(kind: str, depth: int) -> str:
        if kind in leaves and (depth <= 0 or rng.random() < 0.25):
            return leaves[kind]
        rules = _RULES[kind]
        if ending == "sampled" and kind == "v" and rng.random() < 0.5:
            rules = [
                "coins * {v}",
                "jnp.where(coins, {v}, 0.0)",
                "(1 - coins) * {v}",
                "coins + {v}",
            ]
        rule = rng.choice(rules)
        for part in "vmhs":  # A capital stands for one variable, wherever it comes.
            if f"{{{part.upper()}}}" in rule:
                rule = rule.replace(f"{{{part.upper()}}}", written(part, depth - 1))
            while f"{{{part}}}" in rule:
                rule = rule.replace(f"{{{part}}}", written(part, depth - 1), 1)
        lines.append(f"x{len(lines)} = {rule}")
        return f"x{len(lines) - 1}"

    kind = "h" if ending in ("choice", "gumbel") else rng.choice("hhhsst")
    first = written(kind, 3)
    if ending == "sampled":
        first = rng.choice(["(coins * {}).sum()", "jnp.tanh(coins @ {})", "{}.sum()"]).format(
            written("v", 3)
        )
    second = written(rng.choice("hs"), 2) if ending.startswith("two") else "0.0"
    body = "".join(f"    {line}\n" for line in lines)
    source = f"""def statistics(data, p, coins):
{body}    return jnp.asarray({first}, float), jnp.asarray({second}, float)

def model(data):
    p = numpyro.sample('p', dist.Uniform(-1.0, 2.0))
    coins = numpyro.sample('coins', dist.Bernoulli({_RATE}).expand([len(data)]))
    x, y = statistics(data, p, coins)
    return p, ({_ENDINGS[ending]})
"""
    return Sample(source, domain, ending)


def judge_proof(seed: int) -> Outcome:
    sample = random_sample(seed)
    claim = GaussianDP(0.0) if sample.ending.endswith("normal") else PureDP(0.0)
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        functions = defined(_HELPERS + sample.source, f"program_{seed}.py", prelude())
        audited = required_mechanism(mechanism(claim=claim, data=sample.domain)(functions["model"]))
        (case,) = expand([audited], {})
        bound = Prover(CompiledRunner(case.setting), case.domain).proof(claim).loss
        if bound is None:
            return Outcome(sample, None)
        rng = np.random.default_rng(seed)
        losses = (
            _loss(sample, functions["statistics"], *x, rng) for x in _pairs(sample.domain, rng)
        )
        return Outcome(sample, bound, max(losses))


def _records(record: Any, rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw records: corners, special values such as 0, and points anywhere."""
    if not isinstance(record, Real | Ball):
        return rng.choice(record._all(), count)
    shape = (count, 3) if record._numbers > 1 else (count,)
    low, high = (
        (record.low, record.high) if isinstance(record, Real) else (-record.radius, record.radius)
    )
    ends = max(low, -40), min(high, 40)
    kinds = rng.integers(4, size=count).reshape(count, *[1] * (len(shape) - 1))
    options = rng.choice(ends, shape), rng.choice([*ends, 0], shape), rng.choice(_SPECIAL, shape)
    drawn = np.choose(kinds, [*options, rng.uniform(max(low, -3), min(high, 3), shape)]).clip(
        low, high
    )
    if isinstance(record, Ball):
        return drawn / np.maximum(1, np.linalg.norm(drawn, axis=1, keepdims=True) / record.radius)
    return np.where(record.nan & (rng.random(shape) < 0.1), np.nan, drawn)


def _pairs(domain: Any, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield stacks of neighbours, for each size and each position of the changed record."""
    if isinstance(domain, Queries):
        a = _records(Real(domain._low, domain._high, (3,)), rng, _PAIRS)
        step = _records(Real(-1, 1, (3,)), rng, _PAIRS)
        step /= np.maximum(domain._distance(step), 1e-9)[:, None]
        yield a, (a + step).clip(domain._low, domain._high)
        return
    for size in [_SIZE] if domain._replaces else range(1, _SIZE + 1):
        rows = _records(domain._record, rng, _PAIRS * (size + 1))
        rows = rows.reshape(_PAIRS, size + 1, *rows.shape[1:])
        rows[: _PAIRS // 2, 1:size] = rows[: _PAIRS // 2, size - 1 : size]
        a, places = rows[:, :size], rng.integers(size, size=_PAIRS)
        is_changed = np.arange(size) == places[:, None]
        if domain._replaces:
            b = a.copy()
            b[is_changed] = rows[:, size]
        else:
            b = a[~is_changed].reshape(_PAIRS, size - 1, *a.shape[2:])
        yield a, b


def _loss(
    sample: Sample,
    statistics: Callable[..., Any],
    a: np.ndarray,
    b: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """Give the largest loss among these pairs, each at a value of the public `p`."""
    p = np.where(
        rng.random(_PAIRS) < 0.5, rng.choice([-1.0, 0, 1, 2], _PAIRS), rng.uniform(-1, 2, _PAIRS)
    )

    def values(stack: np.ndarray, coins: Any) -> np.ndarray:
        found = jax.vmap(statistics, (0, 0, None))(
            jnp.asarray(stack), jnp.asarray(p), jnp.asarray(coins, int)
        )
        return np.hstack([np.reshape(each, (_PAIRS, -1)) for each in found]) / _SCALE

    if sample.ending == "sampled":
        return _of_mixtures(
            *(
                [(values(x, c)[:, 0], c) for c in itertools.product((0, 1), repeat=x.shape[1])]
                for x in (a, b)
            )
        )
    on_a, on_b = (values(stack, np.ones(stack.shape[1])) for stack in (a, b))
    if sample.ending in ("choice", "gumbel"):
        on_a, on_b = (log_softmax(each[:, :3], axis=1) for each in (on_a, on_b))
    are_same = (on_a == on_b) | (np.isnan(on_a) & np.isnan(on_b))
    moves = np.where(are_same, 0.0, np.nan_to_num(np.abs(on_a - on_b), nan=np.inf, posinf=np.inf))
    order = {"choice": np.inf, "gumbel": np.inf, "normal": 2, "two_normal": 2}.get(sample.ending, 1)
    return float(np.linalg.norm(moves, order, axis=1).max())


def _of_mixtures(*sides: list[tuple[np.ndarray, tuple[int, ...]]]) -> float:
    """Give the ε of two mixtures of Laplace laws. Their ratio is greatest at one of the centres."""
    points = np.stack([centre for side in sides for centre, _ in side])
    if not np.isfinite(points).all():
        return math.inf
    on_a, on_b = (
        logsumexp(
            [
                np.log(np.where(coins, _RATE, 1 - _RATE)).sum() - np.abs(points - centre)
                for centre, coins in side
            ],
            axis=0,
        )
        for side in sides
    )
    return float(np.abs(on_a - on_b).max())


@click.command()
@click.option("--first", default=0, show_default=True, help="The seed of the first program.")
@click.option("--programs", type=click.IntRange(1), help="How many to try.  [default: 3000]")
@quick_option
def main(first: int, programs: int | None) -> None:
    """Hold the proved bounds of random programs against brute force. Exits 1 if any is under it."""
    counts: Counter[tuple[str, str]] = Counter()
    for number, seed in enumerate(range(first, first + (programs or sized(3000, 2))), 1):
        outcome = judge_proof(seed)
        sample, bound, seen = outcome
        found = {"programs": True, "bounded": bound is not None, "wrong": outcome.is_wrong}
        found["within 1%"] = bound is not None and bound <= 1.01 * seen + 1e-9
        counts.update((sample.ending, name) for name, holds in found.items() if holds)
        if outcome.is_wrong:
            click.echo(f"# Seed {seed}, on {sample.domain!r}: {bound} < {seen}\n{sample.source}")
        if number % _CLEARED_EVERY == 0:
            jax.clear_caches()
    headings = ("programs", "bounded", "within 1%", "wrong")
    rows = ([ending, *(str(counts[ending, name]) for name in headings)] for ending in _ENDINGS)
    print_table(("release", *headings), rows)
    sys.exit(any(counts[ending, "wrong"] for ending in _ENDINGS))


if __name__ == "__main__":
    main()

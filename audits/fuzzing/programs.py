"""Writes a small random mechanism from a seed, as Python source that can be read and run alone."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from auditor import Integer, OneOf

PRELUDE = """\
import jax, jax.numpy as jnp, numpyro, numpyro.distributions as dist
from numpyro.contrib.control_flow import cond, scan

TABLE = jnp.array([0.3, 0.0, 1.0])
def index(x): return jnp.asarray(x).astype(int) % 3
def one_hot(x): return jnp.zeros(3, int).at[index(x)].add(1)
def marked(x): return jnp.ones(3).at[index(x)].set(x)
def pick(row, x): return row[index(x)]
def add_step(total, x): return total + x, total
def decay_step(total, x): return 0.5 * total + x, total
def halved(x): return x / 2
def squared(x): return x * x / 1
def missing(x): return -9999.0 + 0.0 * x
def is_small(x): return x < 2
def grown(x): return 2 * jnp.abs(x) + 0.7
def chance(x): return 0.1 + 0.8 * jax.nn.sigmoid(x * 1.0)
"""

_RECORDS: list[tuple[Integer | OneOf, tuple[float, ...]]] = [
    (Integer(0, 1), (0, 1)),
    (Integer(0, 2), (0, 1, 2)),
    (OneOf(0.0, 0.5, 1.0), (0.0, 0.5, 1.0)),
    (OneOf(0.1, 0.2), (0.1, 0.2)),
    (OneOf(0.1, 0.7, 0.3), (0.1, 0.7, 0.3)),
    (OneOf(-1, 1), (-1, 1)),
]

# In these, {v} has a number for each record, {m} three for each, {h} three, and {s} is one number.
_RULES = {
    "v": [
        *("{v} * 0.1", "{v} + {s}", "{v} * {v}", "{v} / 10", "1 - {v}", "jnp.abs({v} - 0.5)"),
        *("({v} > 0.15) * 1", "jnp.clip({v}, 0.2, 0.8)", "jnp.where({v} > {s}, 1.0, 0.1)"),
        *("{v}.astype(jnp.float32)", "({v} * 3).astype(int)", "jnp.round({v} * 1.5)"),
        *("jnp.sort({v})", "{v}[::-1]", "jnp.cumsum({v})", "{v} * jnp.arange(len(data))"),
        *("TABLE[index({v})]", "{h}[index({v})]", "jax.vmap(pick)({m}, {v})", "{m}[:, 1]"),
        *("{m}.sum(1)", "{m}.max(1)", "{m}.argmax(1)", "{m} @ TABLE", "jax.vmap(halved)({v})"),
        *("jnp.take_along_axis({m}, index({v})[:, None], 1)[:, 0]", "{v}.at[:1].set(1)"),
        *("jax.lax.scan(add_step, 0.0, {v})[1]", "jnp.exp(-1.0 * {v})"),
    ],
    "m": [
        *("jax.vmap(one_hot)({v})", "jax.vmap(one_hot)({v})", "jax.vmap(marked)({v} * 1.0)"),
        *("jax.nn.one_hot(index({v}), 3)", "({v}[:, None] * TABLE)", "({v}[:, None] > {h}) * 1"),
        *("jnp.eye(3)[index({v})]", "jnp.broadcast_to({h}, (len(data), 3))", "jnp.sort({m}, 1)"),
        *("jnp.sort({m}, 0)", "{m}[:, jnp.array([2, 0, 0])]"),
    ],
    "h": [
        *("{m}.sum(0)", "{m}.sum(0)", "{m}.T.sum(1)", "{m}.max(0, initial=0)", "{v} @ {m}"),
        *("jnp.bincount(index({v}), length=3)", "jnp.zeros(3).at[index({v})].add({v})"),
        *("jnp.zeros(3).at[index({v})].max({v})", "jnp.zeros(3).at[index({v})].set({v})"),
        *("TABLE * {s}", "jnp.sort({h})", "jnp.cumsum({h})", "{m}[:1].sum(0)"),
    ],
    "s": [
        *("{v}.sum()", "{v}.sum()", "{v}.sum()", "{v}.mean()", "{v}.max(initial=0)", "{v}.prod()"),
        *("{v}[0]", "{v}[-1:].sum()", "({v} > 0.15).sum()", "{v} @ {v}", "jnp.median({v})"),
        *("{h}[1]", "{h}.argmax()", "{h}.max()", "{h}[index({s})]", "{m}.sum()"),
        *("{s} + {s}", "{s} - {s}", "{s} * 0.1 + 0.2", "{s} / 10", "{s} / (1 + len(data))"),
        *("{s} + len(data)", "jnp.floor({s} * 10)", "({s} > 0.3) * 1", "({s} == {s}) * 1"),
        *("({s} + 1e9) - 1e9", "jnp.minimum({s}, 1)", "{s} % 2", "{s}.astype(jnp.float32)"),
        *("{s}.astype(jnp.float16)", "{s}.astype(int)", "jax.lax.scan(decay_step, 0.0, {v})[0]"),
        "jax.lax.cond({s} > 0.5, halved, squared, {s}.astype(float))",
        "jax.lax.while_loop(is_small, grown, {s}.astype(float))",
    ],
}
_LEAVES = {"v": "data", "m": "jax.vmap(one_hot)(data)", "h": "TABLE", "s": "data.sum()"}

# What may be done to a release {r}, given a number {s} and a coin {c}.
_ENDINGS = [
    *("{r}", "{r}", "{r}", "{r}", "{r}", "{r} * 1e-12", "{r} * 0.1", "{r} + 1e9", "({r} > 0.5)"),
    *("{r}.astype(jnp.float32)", "{r}.astype(int) + 2**60", "{r}, 1e-15 * {s}", "{r} + len(data)"),
    *("jnp.where({c}, 1e20, {r})", "jnp.where({c}, -9999.0, {r}).astype(jnp.float32)"),
    *("{r} + 100.0 + {c}.astype(jnp.float16)", "{{'first': {r}, 'second': {c}}}"),
    "jax.lax.cond({c} > 0, missing, halved, {r}.astype(float))",
]
# Zero, but for rounding.
_RESIDUES = [
    "(0.1 * data.sum() + 1e6) - 1e6 - 0.1 * data.sum()",
    "(0.1 * data).sum() - 0.1 * data[::-1].sum()",
    "(0.3 * data).astype(jnp.float32).sum() - 0.3 * data.sum()",
]
_MOST_TRACES = 16


class Site(NamedTuple):
    """A finite site, with each entry's values."""

    name: str
    shape: tuple[int, ...] | str
    values: range


@dataclass
class Program:
    """The source defines `model(data)`. For a `shift`, it also defines the `statistic(data)`."""

    # "finite" and "shift" run forwards. "discrete" and "continuous" are posteriors.
    kind: str
    record: Integer | OneOf
    values: tuple[float, ...]
    n: int
    neighbours: str
    source: str = ""
    sites: list[Site] = field(default_factory=list)
    # The release is a pair, whose second part would be 0 in exact arithmetic.
    has_residue: bool = False
    # A site is inside NumPyro's `scan` or `cond`, which each call compiles again.
    has_inner_site: bool = False
    # For a `shift`: its noise, and whether the release determines the noisy statistic.
    noise: str = ""
    is_invertible: bool = False


def random_program(seed: int) -> Program:
    rng = random.Random(seed)
    kind = rng.choices(["finite", "discrete", "shift", "continuous"], [66, 18, 12, 4])[0]
    record, values = rng.choice(_RECORDS)
    neighbours = rng.choices(["replace", "add_remove"], [3, 1])[0]
    n = 2 if neighbours == "add_remove" else rng.choice([2, 3] if len(values) > 2 else [3, 3, 5])
    writer = _Writer(rng, Program(kind, record, values, n, neighbours))
    getattr(writer, kind)()
    return writer.program


class _Writer:
    def __init__(self, rng: random.Random, program: Program) -> None:
        self._rng, self.program = rng, program
        self._lines: list[str] = []
        self._traces = 1

    def finite(self) -> None:
        release = self._noisy()
        if self._rng.random() < 0.3 and self._traces <= _MOST_TRACES // 3:
            release = self._named(f"{release} + {self._noisy(release)}")
        self._finish(self._ending(release))

    def discrete(self) -> None:
        prior, values = self._rng.choice(
            [
                ("dist.Categorical(jnp.array([0.2, 0.3, 0.5]))", range(3)),
                ("dist.DiscreteUniform(1, 3)", range(1, 4)),
                ("dist.Bernoulli(0.4)", range(2)),
                ("dist.Binomial(2, 0.3)", range(3)),
            ]
        )
        latent = self._site(prior, values)
        self._observe(latent)
        release = self._rng.choice(["{0}", "{0}", "{0} % 2", "{0} * 0.1 + {1}"])
        self._finish(self._ending(self._named(release.format(latent, self._written("s", 1)))))

    def continuous(self) -> None:
        prior = self._rng.choice(
            ["dist.Normal()", "dist.Beta(2.0, 3.0)", "dist.Gamma(3.0, 3.0)", "dist.Uniform(0, 1)"]
        )
        draw = f"theta = numpyro.sample('theta', {prior})"
        is_tempered = self._rng.random() < 0.3
        self._lines += (
            ["with numpyro.handlers.scale(scale=0.5):", f"    {draw}"] if is_tempered else [draw]
        )
        self._observe("theta")
        maps = ["theta", "theta", "2 * theta + 1", "theta * (1 + len(data))", "theta + len(data)"]
        self._finish(self._rng.choice(maps))

    def shift(self) -> None:
        rng, program = self._rng, self.program
        shape = rng.choice(["s", "s", "h"])
        returned = f"return 1.0 * {self._written(shape, 3)}"
        statistic, self._lines = [*self._lines, returned], ["x = statistic(data).astype(float)"]
        program.noise = rng.choice(["Laplace", "Normal"])
        noisy = rng.choice(
            [
                f"numpyro.sample('noise', dist.{program.noise}(x, 2.0))",
                f"x + numpyro.sample('noise', dist.{program.noise}(0.0, 2.0).expand(x.shape))",
                f"x + 2 * jax.random.{program.noise.lower()}(numpyro.prng_key(), x.shape)",
            ]
        )
        invertible = ["y", "y", "y * 1e-12", "y + 1e6", "(y, 2 * y)"]
        lossy = ["jnp.clip(y, 0, 1)", "jnp.round(y) * 0.1", "y > 0.5", "y.astype(jnp.float16)"]
        release = rng.choice([*invertible, *lossy, "jnp.where(y > 2, 1e20, y)"])
        program.is_invertible = release in invertible
        self._lines.append(f"y = {noisy}")
        self._finish(release)
        program.source = _function("statistic", statistic) + program.source

    def _finish(self, release: str) -> None:
        if self.program.kind != "continuous" and self._rng.random() < 0.12:
            release, self.program.has_residue = f"({release}), {self._rng.choice(_RESIDUES)}", True
        self.program.source = _function("model", [*self._lines, f"return {release}"])

    def _written(self, kind: str, depth: int) -> str:
        """The name of a new variable of this kind, at most so many steps from the data."""
        if depth <= 0 or self._rng.random() < (0.35 if kind == "v" else 0.05):
            return _LEAVES[kind]
        rule = self._rng.choice(_RULES[kind])
        for part in _RULES:
            while f"{{{part}}}" in rule:
                rule = rule.replace(f"{{{part}}}", self._written(part, depth - 1), 1)
        return self._named(rule)

    def _named(self, expression: str) -> str:
        name = f"x{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def _note_site(self, values: range, shape: tuple[int, ...] | str) -> str:
        name = f"site{len(self.program.sites)}"
        self.program.sites.append(Site(name, shape, values))
        self._traces *= len(values) ** (self.program.n if shape == "records" else len(shape) + 1)
        return name

    def _site(self, law: str, values: range, shape: tuple[int, ...] | str = ()) -> str:
        return self._named(f"numpyro.sample('{self._note_site(values, shape)}', {law})")

    def _noisy(self, earlier: str | None = None) -> str:
        """A variable that depends on the data through finite noise."""
        rng, program = self._rng, self.program
        s = self._written("s", 3)
        s = self._named(f"{s} + {earlier}.sum()") if earlier else s
        kinds = ["coin", "logit", "choice", "count", "added", "raw", "none"]
        if not earlier:
            kinds += ["coin", "added", "scan", "cond", *["each", "each"] * (program.n <= 3)]
        match rng.choice(kinds):
            case "coin":
                return self._site(f"dist.Bernoulli(chance({s}))", range(2))
            case "logit":
                return self._site(f"dist.Bernoulli(logits=jnp.clip({s} * 1.0, -9, 9))", range(2))
            case "choice":
                logits = f"jnp.clip({self._written('h', 2)} * 1.0, -9, 9)"
                return self._site(f"dist.Categorical(logits={logits})", range(3))
            case "count":
                return self._site(f"dist.Binomial(2, chance({s}))", range(3))
            case "added":
                noise = self._site("dist.DiscreteUniform(0, 2)", range(3))
                return self._named(rng.choice([f"({s} + {noise}) % 3", f"{s} + 0.1 * {noise}"]))
            case "raw":  # Its probability may be 0, 1 or invalid.
                return self._site(f"dist.Bernoulli({s} * 0.5)", range(2))
            case "each":
                v, law = self._written("v", 2), "dist.Bernoulli(0.25).expand([len(data)])"
                coins = self._site(law, range(2), "records")
                return self._named(
                    rng.choice([f"({v} > 0.15) ^ ({coins} > 0)", f"({v} * {coins}).sum()"]) + " * 1"
                )
            case "scan":
                program.has_inner_site, name = True, self._note_site(range(2), (2,))
                draw = f"numpyro.sample('{name}', dist.Bernoulli(chance(c + x)))"
                steps = f"jnp.array([{s}, 0.5], float)"
                return self._named(f"scan(lambda c, x: (c + {draw}, None), 0.0, {steps})[0]")
            case "cond":
                program.has_inner_site, name = True, self._note_site(range(2), ())
                first, second = (
                    f"lambda x: numpyro.sample('{name}', dist.Bernoulli(chance({logit})))"
                    for logit in ("x", "1 - x")
                )
                return self._named(f"cond({s} > 0.5, {first}, {second}, {s}.astype(float))")
        return s

    def _observe(self, latent: str) -> None:
        rng, v = self._rng, self._written("v", 2)
        bits, level = f"({v} > 0.15) * 1", f"chance({latent} - 1)"
        likelihood = rng.choice(
            [
                f"numpyro.sample('seen', dist.Bernoulli({level}), obs={bits})",
                f"numpyro.sample('seen', dist.Normal({latent}, 2.0), obs={v})",
                f"numpyro.sample('seen', dist.Bernoulli({level}, validate_args=False), obs=data)",
                f"numpyro.factor('fit', -0.5 * jnp.abs({v} - {latent}).sum())",
                f"numpyro.factor('fit', 0.5 * jnp.tanh(1.0 * {latent} * {self._written('s', 2)}))",
            ]
        )
        handler = rng.choice(["", "", "scale(scale=0.5)", f"mask(mask=({v} < 0.9).all())"])
        self._lines += (
            [f"with numpyro.handlers.{handler}:", f"    {likelihood}"] if handler else [likelihood]
        )

    def _ending(self, release: str) -> str:
        ending = self._rng.choice(_ENDINGS)
        coin = self._site("dist.Bernoulli(0.5)", range(2)) if "{c}" in ending else None
        return ending.format(r=release, s=self._written("s", 1), c=coin)


def _function(name: str, lines: list[str]) -> str:
    return f"def {name}(data):\n" + "".join(f"    {line}\n" for line in lines) + "\n"

"""The true loss of a random program, from plain NumPyro and closed forms alone."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.util import constrain_fn, log_density, potential_energy

from auditor.audits.fuzzing.programs import Program

Records = tuple[float, ...]
Law = dict[Hashable, float]

DELTA = 0.1
# NumPyro gives an impossible value the probability of one float step, or less.
_LOG_IMPOSSIBLE = -15.0
# A uniform draw in half precision takes this many values.
_HALF_UNIFORMS = 1024
_SCALE = 2.0
_GRID = np.linspace(-40, 40, 16_001)


class Truth(NamedTuple):
    # With all different outputs told apart.
    highest: float
    # With those taken for one that differ only by the program's residue. No bound may exceed it.
    real: float
    # With those taken for one that are near each other, too. An exact audit must reach it.
    plain: float


class NoTruth(Exception):
    """The program has no posterior, or no release, on some dataset."""


def truth_of(program: Program, functions: dict[str, Any], notion: str) -> Truth:
    pairs = list(_pairs(program))
    datasets = {records: _array(program, records) for pair in pairs for records in pair}
    if program.kind == "shift":
        values = {key: _output(functions["statistic"], data) for key, data in datasets.items()}
        loss = max(_of_shift(program.noise, values[a], values[b]) for a, b in pairs)
        return Truth(math.inf, loss, loss * program.is_invertible)
    if program.kind == "continuous":
        curves = {key: _distribution(functions["model"], data) for key, data in datasets.items()}
        loss = max(_variation(curves[a], curves[b]) for a, b in pairs)
        return Truth(loss, loss, 0.0)
    runs = {key: list(_runs(program, functions["model"], data)) for key, data in datasets.items()}
    real = {key: [(_real(program, out), mass) for out, mass in own] for key, own in runs.items()}
    losses = []
    for outputs, label in ((runs, _label), (real, _label), (real, _coarsener(real))):
        laws = {key: _law(own, label) for key, own in outputs.items()}
        losses.append(max(_loss(notion, laws[a], laws[b]) for a, b in pairs))
    return Truth(*losses)


def _pairs(program: Program) -> Iterator[tuple[Records, Records]]:
    replaces = program.neighbours == "replace"
    for size in [program.n] if replaces else range(1, program.n + 1):
        for a in itertools.product(program.values, repeat=size):
            for place in range(size):
                for new in [(x,) for x in program.values if x != a[place]] if replaces else [()]:
                    b = a[:place] + new + a[place + 1 :]
                    yield from ((a, b), (b, a))


def _array(program: Program, records: Records) -> jax.Array:
    return jnp.asarray(np.array(records, np.array(program.values).dtype))


def _output(function: Callable[..., Any], *arguments: Any) -> Any:
    """What it returns, or the name of what it raises."""
    try:
        return jax.device_get(function(*arguments))
    except (IndexError, TypeError, ValueError) as error:
        return type(error).__name__


def _runs(program: Program, model: Callable[..., Any], data: Any) -> Iterator[tuple[Any, float]]:
    """The output and the probability of every choice of the sites' values."""
    shapes = [(len(data),) if site.shape == "records" else site.shape for site in program.sites]
    each = [
        [
            np.reshape(x, shape).astype(int)
            for x in itertools.product(site.values, repeat=math.prod(shape))
        ]
        for site, shape in zip(program.sites, shapes, strict=True)
    ]
    names = [site.name for site in program.sites]
    choices = [dict(zip(names, choice, strict=True)) for choice in itertools.product(*each)]

    def run(choice: dict[str, Any]) -> Any:
        with handlers.trace() as sites:
            output = handlers.substitute(handlers.seed(model, 0), data=choice)(data)
        if program.kind == "discrete":
            return output, log_density(model, (data,), {}, choice)[0]
        return output, sum(_log_mass(sites[name]["fn"], choice[name]).sum() for name in names)

    if program.has_inner_site:
        batch = _output(jax.vmap(run), jax.tree.map(lambda *x: np.stack(x), *choices))
        rows = range(len(choices))
        found: list[Any] = [
            batch if isinstance(batch, str) else jax.tree.map(lambda x, k=k: x[k], batch)
            for k in rows
        ]
    else:
        found = [_output(run, jax.tree.map(jnp.asarray, choice)) for choice in choices]
    if errors := {each for each in found if isinstance(each, str)}:
        # Where only some draws lead to an error, the auditor says that it took another reading.
        if program.kind == "discrete" or not all(isinstance(each, str) for each in found):
            raise NoTruth
        yield min(errors), 1.0
        return
    masses = np.exp([float(log_mass) for _, log_mass in found])
    if not 0 < masses.sum() < math.inf:
        raise NoTruth
    yield from zip((output for output, _ in found), masses / masses.sum(), strict=True)


def _log_mass(law: Any, value: Any) -> Any:
    """Under NumPyro's sampler, where that differs from its `log_prob`."""
    coin = getattr(law, "base_dist", law)
    if law.support is constraints.boolean and jnp.result_type(coin.probs) == jnp.float16:
        chance = jnp.ceil(coin.probs.astype(float) * _HALF_UNIFORMS) / _HALF_UNIFORMS
        return jnp.log(jnp.where(value == 1, chance, 1 - chance))
    terms = law.log_prob(value)
    return jnp.where(terms < _LOG_IMPOSSIBLE, -jnp.inf, terms)


def _real(program: Program, output: Any) -> Any:
    return output[0] if program.has_residue and not isinstance(output, str) else output


def _label(output: Any) -> Hashable:
    if isinstance(output, str):
        return output
    leaves = map(np.asarray, jax.tree.leaves(output))
    return tuple((x.shape, *("nan" if v != v else v for v in x.ravel().tolist())) for x in leaves)


def _coarsener(runs: dict[Records, list[tuple[Any, float]]]) -> Callable[[Any], Hashable]:
    """Labels outputs alike unless an integer differs, or a float by a hundredth of its size."""
    outputs = [out for own in runs.values() for out, _ in own if not isinstance(out, str)]
    floats = [np.ravel(x).astype(float) for out in outputs for x in jax.tree.leaves(out)]
    values = np.unique(np.concatenate([[], *floats]))
    values = values[np.isfinite(values)]
    starts = values[1:][np.diff(values) > 0.01 * np.abs(values[1:])]

    def binned(leaf: Any) -> Any:
        is_float = np.asarray(leaf).dtype.kind == "f"
        return np.searchsorted(starts, np.asarray(leaf, float), "right") if is_float else leaf

    return lambda out: out if isinstance(out, str) else _label(jax.tree.map(binned, out))


def _law(runs: list[tuple[Any, float]], label: Callable[[Any], Hashable]) -> Law:
    law: Law = defaultdict(float)
    for output, mass in runs:
        law[label(output)] += mass
    return law


def _loss(notion: str, on_a: Law, on_b: Law) -> float:
    p, q = np.array([(mass, on_b.get(key, 0.0)) for key, mass in on_a.items() if mass > 0]).T
    if notion == "tv":
        return float(np.maximum(p - q, 0).sum())
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.log(p / q)
        if notion == "approx_dp":
            order = np.argsort(-ratios)
            excess, chances = p[order].cumsum() - DELTA * (1 + 1e-6), q[order].cumsum()
            return float(np.log(excess / chances)[excess > 0].max(initial=0))
    return float(max(ratios.max() if notion == "pure_dp" else p @ ratios, 0.0))


def _of_shift(noise: str, on_a: Any, on_b: Any) -> float:
    """Pure epsilon under Laplace noise, and KL under Gaussian noise."""
    if isinstance(on_a, str) or isinstance(on_b, str) or not np.isfinite([on_a, on_b]).all():
        raise NoTruth
    shifts = np.abs(np.asarray(on_a, float) - np.asarray(on_b, float)) / _SCALE
    return float(shifts.sum() if noise == "Laplace" else (shifts**2).sum() / 2)


def _distribution(model: Callable[..., Any], data: Any) -> tuple[np.ndarray, np.ndarray]:
    """Rising values of the release, and its distribution function there, by the midpoint rule."""

    def at(free: Any) -> Any:
        point = {"theta": free}
        released = handlers.substitute(model, data=constrain_fn(model, (data,), {}, point))(data)
        return released, -potential_energy(model, (data,), {}, point)

    found = _output(jax.vmap(at), _GRID)
    if isinstance(found, str) or not np.isfinite(found[1]).any():
        raise NoTruth
    masses = np.nan_to_num(np.exp(found[1] - np.nanmax(found[1])))
    return found[0], (masses.cumsum() - masses / 2) / masses.sum()


def _variation(on_a: tuple[np.ndarray, np.ndarray], on_b: tuple[np.ndarray, np.ndarray]) -> float:
    points = np.union1d(on_a[0], on_b[0])
    return float(np.abs(np.diff(np.interp(points, *on_a) - np.interp(points, *on_b))).sum() / 2)

"""Reads from replayed runs how far each site's law on a lies from its law on b."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.explanation.shares import Draws, Listed, Shifted
from auditor.program.compiling import compiled
from auditor.program.coupling import Carried, common_shifter, coupled_run
from auditor.program.families import Finite, LocationScale, Memoryless, Shiftable, is_gaussian
from auditor.program.ir import Program, Site
from auditor.program.noise import draw_noise, expanded
from auditor.spec.datasets import Pair, columns

_MOST_LISTED_MASSES = 2**14

# In units of the noise. The solver that finds a shift leaves smaller moves behind.
NEGLIGIBLE = 1e-6
_MOST_KINDS, _LEAST_RUNS_AT_WORST = 64, 8


class Displacement(NamedTuple):
    """Of one site. Axes are the run, the loops around the site, and then the site's own."""

    log_ratio: Any
    # For noise that can be shifted: how far a's law lies from b's, once their releases agree.
    move: Any = None
    standard_move: Any = None
    scale_on_a: Any = None
    scale_on_b: Any = None
    # For a finite site, with a last axis of outcomes.
    log_masses_on_a: Any = None
    log_masses_on_b: Any = None


class Displacements(NamedTuple):
    # By entry and run.
    releases_on_a: np.ndarray
    releases_on_b: np.ndarray
    by_site: dict[str, Displacement]


def displacements(
    programs: tuple[Program, Program], pair: Pair, seed: int, runs: int
) -> Displacements:
    """Of runs on b that are replayed on a."""
    a, b = map(columns, pair)
    noise = [draw_noise(program, seed, 0, runs) for program in programs]
    shifts = common_shifter(*programs, False)(a, b)
    on_b, on_a, by_site = jax.device_get(_replayer(*programs)(*noise, a, b, shifts))
    return Displacements(np.hstack(on_a).T.astype(float), np.hstack(on_b).T.astype(float), by_site)


@lru_cache(maxsize=32)
def _replayer(on_a: Program, on_b: Program) -> Callable[..., Any]:
    def one(*arguments: Any) -> Any:
        *releases, _, by_site = coupled_run(on_a, on_b, *arguments, note=_displacement)
        return *releases, by_site

    def batch(noise_a: Array, noise_b: Array, *others: Any) -> Any:
        noise = expanded(on_a, noise_a), expanded(on_b, noise_b)
        return jax.vmap(one, (1, 1, None, None, None))(*noise, *others)

    return compiled(batch, in_haste=True)


def _displacement(draw: Carried) -> Displacement:
    site, family = draw.site, draw.site.family
    on_b = draw.params_on_b
    on_a = [jnp.where(draw.is_drawn, *each) for each in zip(draw.params_on_a, on_b, strict=True)]
    if isinstance(family, Shiftable):
        shift = 0.0 if draw.shift is None else jnp.where(draw.is_drawn, draw.shift, 0.0)
        move = jnp.broadcast_to(family.location(on_a) - family.location(on_b) - shift, site.shape)
        scales = (jnp.broadcast_to(family.scale(params), site.shape) for params in (on_a, on_b))
        return Displacement(draw.log_ratio, move, family.standardised(on_b, move), *scales)
    outcomes = site.outcomes or ()
    if not (isinstance(family, Finite) and 0 < len(outcomes) * site.size <= _MOST_LISTED_MASSES):
        return Displacement(draw.log_ratio)

    def log_masses(params: list[Array]) -> Array:
        def of(outcome: Array) -> Array:
            return family.log_density(params, jnp.full(site.shape, outcome))

        return jax.vmap(of, out_axes=-1)(jnp.asarray(outcomes))

    return Displacement(
        draw.log_ratio, log_masses_on_a=log_masses(on_a), log_masses_on_b=log_masses(on_b)
    )


class Moved(NamedTuple):
    """A site whose law differs between the datasets, in the run where they differ most."""

    site: Site
    seen: Displacement
    # None where there is no formula for its laws.
    draws: Draws | None
    # Every run moves it as far.
    is_steady: bool
    # No run is likely to move it further.
    is_bounded: bool
    mean_square_ratio: float
    # Some draw on b is one that a cannot give.
    leaves_support: bool


def moved_site(site: Site, every_run: Displacement) -> Moved | None:
    runs = len(every_run.log_ratio)
    ratios = np.nan_to_num(every_run.log_ratio.reshape(runs, -1).sum(axis=1)).clip(-1e3, 1e3)
    if every_run.standard_move is not None:
        moves = np.hstack(
            [x.reshape(runs, -1) for x in (every_run.standard_move, log_gap(every_run))]
        )
    else:
        moves = ratios[:, None] if every_run.log_masses_on_a is None else log_gap(every_run)
    sizes = np.linalg.norm(np.nan_to_num(moves).clip(-1e9, 1e9).reshape(runs, -1), axis=1)
    if max(sizes.max(), np.abs(ratios).max()) < NEGLIGIBLE:
        return None
    worst = int(sizes.argmax())
    seen = Displacement(*(None if part is None else part[worst] for part in every_run))
    listed, at_worst = every_run.log_masses_on_b, sizes > 0.995 * sizes.max()
    is_fixed = listed is None or _is_constant(listed)
    # Over the passes of a loop, the worst run that was seen is seldom the worst there is.
    is_bounded = at_worst.all() or (at_worst.sum() >= _LEAST_RUNS_AT_WORST and not site.loops)
    return Moved(
        site,
        seen,
        _draws(site, seen),
        is_fixed and bool(at_worst.all()),
        is_fixed and bool(is_bounded),
        float(np.mean(ratios**2)),
        bool(np.isinf(every_run.log_ratio).any()),
    )


def _is_constant(by_run: np.ndarray) -> bool:
    return bool(np.allclose(by_run, by_run[0]))


def log_gap(seen: Displacement) -> np.ndarray:
    """Between the logs of the two scales, or of the two masses."""
    with np.errstate(all="ignore"):
        if seen.scale_on_a is not None:
            return np.log(seen.scale_on_a / seen.scale_on_b)
        on_a, on_b = seen.log_masses_on_a, seen.log_masses_on_b
        return np.where(on_a == on_b, 0.0, on_a - on_b)


def _draws(site: Site, seen: Displacement) -> Draws | None:
    if seen.log_masses_on_a is not None:
        differs = ~(np.abs(log_gap(seen)).max(axis=-1) < NEGLIGIBLE)
        rows = (map(tuple, x[differs]) for x in (seen.log_masses_on_a, seen.log_masses_on_b))
        listed: Draws = Counter(map(Listed, *rows))
        return listed if len(listed) <= _MOST_KINDS and not np.isnan(log_gap(seen)).any() else None
    family = site.family
    if not isinstance(family, LocationScale | Memoryless) or has_two_scales(seen):
        return None
    moves = seen.standard_move.ravel()
    if not np.isfinite(moves).all():
        return None
    if is_gaussian(family):
        return Counter([Shifted("normal", float(np.linalg.norm(moves)))])
    law = family.law if isinstance(family, LocationScale) else "memoryless"
    moves = moves[np.abs(moves) > NEGLIGIBLE * np.abs(moves).max()]
    draws: Draws = Counter()
    for side in (moves[moves > 0], moves[moves < 0]):
        # With many sizes of move, each counts as the largest of those near it.
        for near in filter(len, np.array_split(side[np.abs(side).argsort()], _MOST_KINDS)):
            draws[Shifted(law, float(f"{near[-1]:.9g}"))] += near.size
    return draws


def has_two_scales(seen: Displacement) -> bool:
    return not np.all(np.abs(log_gap(seen)) < NEGLIGIBLE)

"""Measures how far each site's law moves between two datasets, and what loss that causes.

A coupling gives each site's laws on a and on b. Taken as independent draws, they give a loss, each
site's share of it, and the factor by which the noise must grow to meet the claim. That factor
multiplies a scale, and divides a finite site's logits.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from scipy.special import log_softmax, softmax

from auditor.program.coupling import Carried, common_shifter, coupled_run
from auditor.program.families import Finite, LocationScale, Memoryless, Shiftable, is_gaussian
from auditor.program.interpreter import compiled
from auditor.program.ir import Program, Site
from auditor.program.noise import draw_noise, expanded
from auditor.spec.claims import Claim
from auditor.spec.datasets import Pair, columns
from auditor.stats.divergences import product, repeated
from auditor.stats.standard_laws import log_cell_masses

# These are the log masses of a partition's cells, on a and on b.
Cells = tuple[np.ndarray, np.ndarray]

_OUTWARD = np.concatenate([np.linspace(0.02, 8, 400), np.geomspace(8.2, 200, 60)])
_EDGES = np.concatenate([-_OUTWARD[::-1], [0.0], _OUTWARD])
_TILTS = np.append(0.0, np.geomspace(1e-2, 1e8, 41))
_MOST_COMBINED, _MOST_FACTOR, _MOST_FACTOR_PER_MOVE = 8, 1e9, 1e3

# Moves under this many units of noise are left by the solver that finds a shift, and are ignored.
NEGLIGIBLE = 1e-6
_MOST_KINDS, _LEAST_RUNS_AT_WORST, _MOST_LISTED_MASSES = 64, 8, 2**14


class ShiftedLaws(NamedTuple):
    """A draw is standard noise on b, and the same noise plus `move` on a."""

    # This is a name in `stats.standard_laws`, or "memoryless".
    law: str
    move: float

    def cells(self, factor: float) -> Cells:
        """Discretise the two laws, after the noise has grown by `factor`."""
        move = self.move / factor
        if self.law == "memoryless":  # Above both starting points, the ratio is constant.
            later = np.array([-np.inf, 0.0])
            earlier = np.array([math.log(-math.expm1(-abs(move))), -abs(move)])
            return (later, earlier) if move > 0 else (earlier, later)
        edges = np.unique(np.concatenate([_EDGES, move + _EDGES]))
        edges = edges[np.diff(edges, prepend=-np.inf) > 1e-4]
        on_a, on_b = (log_cell_masses(self.law, centre, 1, edges) for centre in (move, 0))
        return on_a[0], on_b[1]  # Both are rounded so as to lower the loss.


class FiniteLaws(NamedTuple):
    """A draw has finitely many outcomes, with these masses on the two datasets."""

    log_masses_on_a: tuple[float, ...]
    log_masses_on_b: tuple[float, ...]

    def cells(self, factor: float) -> Cells:
        on_a, on_b = (log_softmax(np.divide(side, factor)) for side in self)
        return on_a, on_b


# This counts the draws that have each pair of laws.
Draws = Counter[ShiftedLaws | FiniteLaws]


class Displacement(NamedTuple):
    """This says how one site's law differs between the datasets.

    The axes are the run, the loops around the site, and then the site's own.
    """

    log_ratio: Any
    # For noise that can be shifted, this is how far a's law lies from b's once the releases agree.
    move: Any = None
    standard_move: Any = None
    scale_on_a: Any = None
    scale_on_b: Any = None
    # A finite site has these instead, with a last axis of outcomes.
    log_masses_on_a: Any = None
    log_masses_on_b: Any = None


class Displacements(NamedTuple):
    """These hold the releases of coupled runs, by entry and run, and each site's displacement."""

    releases_on_a: np.ndarray
    releases_on_b: np.ndarray
    by_site: dict[str, Displacement]


class MovedSite(NamedTuple):
    """This site's law differs between the datasets. `seen` is the run where it differs most."""

    site: Site
    seen: Displacement
    # This is None if there is no formula for the site's laws.
    draws: Draws | None
    # Every run moves it as far.
    is_steady: bool
    # No run is likely to move it further.
    is_bounded: bool
    mean_square_ratio: float
    # Some draw on b is one that a cannot give.
    leaves_support: bool


def displacements(
    programs: tuple[Program, Program], pair: Pair, seed: int, runs: int
) -> Displacements:
    """Replay runs of b on a, and record each site's displacement."""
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

    return compiled(batch, quick_compile=True)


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


def moved_site(site: Site, every_run: Displacement) -> MovedSite | None:
    """Summarise a site's displacement over all runs, or return None if it is negligible."""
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
    is_fixed = listed is None or bool(np.allclose(listed, listed[0]))
    # Over the passes of a loop, the worst run that was seen is seldom the worst there is.
    is_bounded = at_worst.all() or (at_worst.sum() >= _LEAST_RUNS_AT_WORST and not site.loops)
    return MovedSite(
        site,
        seen,
        _draws(site, seen),
        is_fixed and bool(at_worst.all()),
        is_fixed and bool(is_bounded),
        float(np.mean(ratios**2)),
        bool(np.isinf(every_run.log_ratio).any()),
    )


def _draws(site: Site, seen: Displacement) -> Draws | None:
    """Group a site's draws by their pair of laws, or return None if those have no formula."""
    if seen.log_masses_on_a is not None:
        differs = ~(np.abs(log_gap(seen)).max(axis=-1) < NEGLIGIBLE)
        rows = (map(tuple, x[differs]) for x in (seen.log_masses_on_a, seen.log_masses_on_b))
        listed: Draws = Counter(map(FiniteLaws, *rows))
        return listed if len(listed) <= _MOST_KINDS and not np.isnan(log_gap(seen)).any() else None
    family = site.family
    if not isinstance(family, LocationScale | Memoryless) or has_two_scales(seen):
        return None
    moves = seen.standard_move.ravel()
    if not np.isfinite(moves).all():
        return None
    if is_gaussian(family):
        return Counter([ShiftedLaws("normal", float(np.linalg.norm(moves)))])
    law = family.law if isinstance(family, LocationScale) else "memoryless"
    moves = moves[np.abs(moves) > NEGLIGIBLE * np.abs(moves).max()]
    draws: Draws = Counter()
    for side in (moves[moves > 0], moves[moves < 0]):
        # With many sizes of move, each counts as the largest of those near it.
        for near in filter(len, np.array_split(side[np.abs(side).argsort()], _MOST_KINDS)):
            draws[ShiftedLaws(law, float(f"{near[-1]:.9g}"))] += near.size
    return draws


def log_gap(seen: Displacement) -> np.ndarray:
    """Return the log ratio, of a to b, of the site's scales or else of its masses."""
    with np.errstate(all="ignore"):
        if seen.scale_on_a is not None:
            return np.log(seen.scale_on_a / seen.scale_on_b)
        on_a, on_b = seen.log_masses_on_a, seen.log_masses_on_b
        return np.where(on_a == on_b, 0.0, on_a - on_b)


def has_two_scales(seen: Displacement) -> bool:
    return not np.all(np.abs(log_gap(seen)) < NEGLIGIBLE)


def loss_of(claim: Claim, draws: Draws, factor: float = 1.0) -> float | None:
    """Return the divergence of the draws on a from those on b, or None if they have many kinds.

    Guarantee: none. It is exact for Gaussian noise, and otherwise that of a fine partition.
    Assumes: independent draws.
    """
    # Gaussian draws compose to a single one, whose move is the norm of theirs.
    mu = math.sqrt(sum(n * _gaussian_move(kind) ** 2 for kind, n in draws.items()))
    others = [(kind.cells(factor), n) for kind, n in draws.items() if not _gaussian_move(kind)]
    if claim._adds_over_draws or not others:
        return claim._of_gaussian(mu / factor) + sum(n * float(claim._loss(*x)) for x, n in others)
    if len(others) > _MOST_COMBINED:
        return None
    parts = [cells if n == 1 else repeated(*cells, n) for cells, n in others]
    parts += [ShiftedLaws("normal", mu).cells(factor)] if mu else []
    if len(parts) > 1:  # A product of fine partitions would be vast.
        parts = [repeated(*cells, 1) for cells in parts]
    return float(claim._loss(*reduce(product, parts)))


def covering_factor(claim: Claim, draws: Draws) -> float | None:
    """Return the factor by which all the noise must grow to meet the claim.

    It is infinite if no factor would do, and None if the claim is met or the factor is unknown.
    """

    def excess(log_factor: float) -> float:
        return min(loss_of(claim, draws, math.exp(log_factor)) or 0.0, 1e300) - claim._claimed

    if excess(0.0) <= 0:
        return None
    high = 1.0
    while excess(high) > 0:
        if high > math.log(_MOST_FACTOR):
            return math.inf
        high *= 2
    if not claim._claimed:
        return math.inf
    factor = math.exp(scipy.optimize.brentq(excess, 0.0, high, xtol=1e-9))
    # Where the true loss is infinite, a partition's falls only once the moves have all but gone.
    moves = sum(
        n * (abs(kind.move) if isinstance(kind, ShiftedLaws) else 1) for kind, n in draws.items()
    )
    return factor if factor * min(claim._claimed, 1) < _MOST_FACTOR_PER_MOVE * moves else None


def shares_of(sites: Sequence[Draws], loss: float) -> np.ndarray:
    """Return each site's share of the log likelihood ratio, in runs where that is about `loss`.

    Guarantee: none. For Laplace noise under a pure ε they are the sites' own ε, and for Gaussian
    noise the squares of their moves, as shares of the sum.
    Source: exponential tilting, which gives the typical run among those that reach a high sum.
    """
    means = np.array([sum(n * _tilted_means(kind) for kind, n in x.items()) for x in sites])
    unbounded = np.isinf(means[:, 0])
    with_lattice = np.flatnonzero(means.sum(axis=0) >= loss)
    parts = unbounded if unbounded.any() else means[:, with_lattice.min(initial=_TILTS.size - 1)]
    return np.maximum(parts, 1e-300) / np.maximum(parts, 1e-300).sum()


def _tilted_means(kind: ShiftedLaws | FiniteLaws) -> np.ndarray:
    """Return a draw's mean log likelihood ratio, under each of `_TILTS`."""
    if move := _gaussian_move(kind):
        return move**2 * (_TILTS + 0.5)
    log_p, log_q = kind.cells(1.0)
    possible = log_p > -np.inf
    ratios = log_p[possible] - log_q[possible]
    if np.isinf(ratios).any():
        return np.full(_TILTS.size, np.inf)
    return softmax(log_p[possible] + _TILTS[:, None] * ratios, axis=1) @ ratios


def _gaussian_move(kind: ShiftedLaws | FiniteLaws) -> float:
    return kind.move if isinstance(kind, ShiftedLaws) and kind.law == "normal" else 0.0

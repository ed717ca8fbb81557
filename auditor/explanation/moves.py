"""Reads from replayed runs how far each site's law on a lies from its law on b."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from auditor.explanation.shares import Draws, Listed, Shifted
from auditor.runtime.displacements import Displacement
from auditor.runtime.families import LocationScale, Memoryless, is_gaussian
from auditor.runtime.program import Site

# In units of the noise. The solver that finds a shift leaves smaller moves behind.
NEGLIGIBLE = 1e-6
_MOST_KINDS, _LEAST_RUNS_AT_WORST = 64, 8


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

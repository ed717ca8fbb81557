"""Explains a violation by the shift of the noise under which a and b give the same release.

Where such a shift exists, the release reveals no more than the shifted draws do. Their laws are
known, so their loss can be shared out among the sites, and worked out again for more noise.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from auditor.explanation.culprits import culprit, rounded_up, stated
from auditor.explanation.shares import Draws, Listed, Shifted, covering_factor, loss_of, shares_of
from auditor.job import Finding
from auditor.report.model import Fields
from auditor.runtime.affine import is_affine, standard_law
from auditor.runtime.displacements import Displacement, Displacements
from auditor.runtime.families import LocationScale, Memoryless, is_gaussian
from auditor.runtime.flow import Flow, analyse
from auditor.runtime.program import Program, Site
from auditor.spec.claims import Promise

# In units of the noise. The solver that finds a shift leaves smaller moves behind.
_NEGLIGIBLE = 1e-6
_MOST_KINDS, _LEAST_RUNS_AT_WORST = 64, 8
# The share of the draws' loss that a measurement must reach to show that none of it is hidden.
_TIGHT = 0.98


class _Moved(NamedTuple):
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


def explain_by_shift(
    claim: Promise, finding: Finding, program: Program, replays: Displacements, rounding: float
) -> list[Fields]:
    """Empty unless every replay gave the release that it replays, at a cost that fits the loss."""
    by_site = replays.by_site
    moved = [_moved(site, by_site[site.label]) for site in program.sites if site.label in by_site]
    culprits = [each for each in moved if each]
    if not (culprits and _are_reproduced(replays, rounding)):
        return []
    draws = [each.draws for each in culprits if each.draws]
    is_known, total, factor = len(draws) == len(culprits), None, None
    if is_known and all(each.is_bounded for each in culprits):
        together = sum(draws, Counter())
        total = loss_of(claim._distance, together)
        if total is not None and total < _TIGHT * finding.lower:
            return []  # Some other leak was too rare to be replayed.
        factor = covering_factor(claim._distance, together)
    if is_known:
        shares = shares_of(draws, finding.lower if total is None else total)
    else:
        shares = np.array([each.mean_square_ratio + 1e-300 for each in culprits])
    # An affine release hides little of its noise, so there an estimate is evidence enough.
    shown = (finding.estimate or 0.0) if is_affine(program) else finding.lower
    is_tight = total is not None and (shown >= _TIGHT * total or bool(standard_law(program)))
    if factor == math.inf and not _shows_its_noise(program):
        factor = None
    remedy = _Remedy(stated(claim), factor, is_tight)
    pairs = zip(culprits, shares / shares.sum(), strict=True)
    return [_described(each, share, remedy) for each, share in pairs]


def _shows_its_noise(program: Program) -> bool:
    """Other noise, or an argmax, can give a finite loss to noise that has none by itself."""
    flows = analyse(program, lambda draw, _: Flow.LINEAR)
    is_linear = not any(Flow.BENT in flows[var] for var in program.release)
    is_one_draw = [site.size for site in program.sites] == [1]
    return standard_law(program) == "normal" or (is_linear and is_one_draw)


def _are_reproduced(replays: Displacements, rounding: float) -> bool:
    """A few runs may fall on the other side of a comparison, by rounding alone."""
    on_a, on_b = replays.releases_on_a, replays.releases_on_b
    sizes = np.where(np.isfinite(on_b), np.abs(on_b), 0.0).mean(axis=1, keepdims=True)
    is_close = np.isclose(on_a, on_b, rounding, rounding * sizes, equal_nan=True)
    return bool(is_close.all(axis=0).mean() > 0.99)


def _moved(site: Site, every_run: Displacement) -> _Moved | None:
    runs = len(every_run.log_ratio)
    ratios = np.nan_to_num(every_run.log_ratio.reshape(runs, -1).sum(axis=1)).clip(-1e3, 1e3)
    if every_run.standard_move is not None:
        moves = np.hstack([x.reshape(runs, -1) for x in (every_run.standard_move, _gap(every_run))])
    else:
        moves = ratios[:, None] if every_run.log_masses_on_a is None else _gap(every_run)
    sizes = np.linalg.norm(np.nan_to_num(moves).clip(-1e9, 1e9).reshape(runs, -1), axis=1)
    if max(sizes.max(), np.abs(ratios).max()) < _NEGLIGIBLE:
        return None
    worst = int(sizes.argmax())
    seen = Displacement(*(None if part is None else part[worst] for part in every_run))
    listed, at_worst = every_run.log_masses_on_b, sizes > 0.995 * sizes.max()
    is_fixed = listed is None or _is_constant(listed)
    # Over the passes of a loop, the worst run that was seen is seldom the worst there is.
    is_bounded = at_worst.all() or (at_worst.sum() >= _LEAST_RUNS_AT_WORST and not site.loops)
    return _Moved(
        site,
        seen,
        _draws(site, seen),
        is_fixed and bool(at_worst.all()),
        is_fixed and bool(is_bounded),
        float(np.mean(ratios**2)),
    )


def _is_constant(by_run: np.ndarray) -> bool:
    return bool(np.allclose(by_run, by_run[0]))


def _gap(seen: Displacement) -> np.ndarray:
    """Between the logs of the two scales, or of the two masses."""
    with np.errstate(all="ignore"):
        if seen.scale_on_a is not None:
            return np.log(seen.scale_on_a / seen.scale_on_b)
        on_a, on_b = seen.log_masses_on_a, seen.log_masses_on_b
        return np.where(on_a == on_b, 0.0, on_a - on_b)


def _draws(site: Site, seen: Displacement) -> Draws | None:
    if seen.log_masses_on_a is not None:
        differs = ~(np.abs(_gap(seen)).max(axis=-1) < _NEGLIGIBLE)
        rows = (map(tuple, x[differs]) for x in (seen.log_masses_on_a, seen.log_masses_on_b))
        listed: Draws = Counter(map(Listed, *rows))
        return listed if len(listed) <= _MOST_KINDS and not np.isnan(_gap(seen)).any() else None
    family = site.family
    if not isinstance(family, LocationScale | Memoryless) or _has_two_scales(seen):
        return None
    moves = seen.standard_move.ravel()
    if not np.isfinite(moves).all():
        return None
    if is_gaussian(family):
        return Counter([Shifted("normal", float(np.linalg.norm(moves)))])
    law = family.law if isinstance(family, LocationScale) else "memoryless"
    moves = moves[np.abs(moves) > _NEGLIGIBLE * np.abs(moves).max()]
    draws: Draws = Counter()
    for side in (moves[moves > 0], moves[moves < 0]):
        # With many sizes of move, each counts as the largest of those near it.
        for near in filter(len, np.array_split(side[np.abs(side).argsort()], _MOST_KINDS)):
            draws[Shifted(law, float(f"{near[-1]:.9g}"))] += near.size
    return draws


def _has_two_scales(seen: Displacement) -> bool:
    return not np.all(np.abs(_gap(seen)) < _NEGLIGIBLE)


class _Remedy(NamedTuple):
    claim: str
    # None where it is not known.
    factor: float | None
    # No less noise would do.
    is_tight: bool

    def in_words(self, amount: str) -> str | None:
        """`amount` has a {} in place of "at least", where that holds."""
        if self.factor is None:
            return None
        if self.factor == math.inf:
            return f"no amount of this kind of noise gives {self.claim}"
        if self.is_tight:
            return f"{self.claim} needs {amount.format('at least ')}"
        return f"{amount.format('')} would give {self.claim} on this pair"


def _described(moved: _Moved, share: float, remedy: _Remedy) -> Fields:
    site, seen, factor = moved.site, moved.seen, rounded_up(remedy.factor or math.inf)
    most = "" if moved.is_steady else "up to "
    if seen.log_masses_on_a is not None:
        spread = float(np.ptp(_gap(seen), axis=-1).sum())
        if not math.isfinite(spread):
            return culprit(site, share, "it has an outcome that only one dataset can give", None)
        observed = f"its logits shift by {most}{spread:.4g} against each other"
        words = remedy.in_words(f"logits divided by {{}}{factor:g}")
        needed = factor if remedy.factor else None
        return culprit(site, share, observed, words, scale=1.0, shift=spread, needed_scale=needed)
    if seen.move is not None and _has_two_scales(seen):
        where = np.nan_to_num(np.abs(_gap(seen)), nan=np.inf).argmax()
        on_a, on_b = (float(side.flat[where]) for side in (seen.scale_on_a, seen.scale_on_b))
        observed = f"its scale depends on the data: {on_a:.4g} on a, {on_b:.4g} on b"
        return culprit(site, share, observed, None)
    if seen.move is None or not np.abs(seen.standard_move).max() >= _NEGLIGIBLE:
        return culprit(site, share, "its distribution depends on the data", None)
    return _described_shift(moved, share, remedy)


def _described_shift(moved: _Moved, share: float, remedy: _Remedy) -> Fields:
    site, seen = moved.site, moved.seen
    is_moved = np.abs(seen.standard_move) > _NEGLIGIBLE * np.abs(seen.standard_move).max()
    order = 2 if is_gaussian(site.family) else 1
    by_pass = np.linalg.norm(seen.move.reshape(math.prod(site.loops), -1), order, axis=1)
    shift, draws = float(by_pass.max()), int(is_moved.reshape(by_pass.size, -1).sum(axis=1).max())
    is_steady = moved.is_steady and by_pass.min() > 0.995 * shift
    observed = f"shift {'up to ' * (not is_steady)}{shift:.4g}"
    observed += f" in L{order} norm over {draws:,} draws" * (draws > 1)
    observed += f", in each of {by_pass.size:,} passes" * (by_pass.size > 1)
    low, high = (float(end(seen.scale_on_b[is_moved])) for end in (np.min, np.max))
    factor = remedy.factor or math.inf
    if high > low * (1 + _NEGLIGIBLE):
        words = remedy.in_words(f"{{}}{rounded_up(factor):g} times this noise")
        return culprit(
            site, share, f"scales {low:.4g} to {high:.4g}, {observed}", words, shift=shift
        )
    needed = rounded_up(high * factor)
    words = remedy.in_words(f"{'scale ' * (not remedy.is_tight)}{{}}{needed:g}")
    return culprit(
        site,
        share,
        f"scale {high:.4g}, {observed}",
        words,
        scale=high,
        shift=shift,
        needed_scale=needed if remedy.factor else None,
    )

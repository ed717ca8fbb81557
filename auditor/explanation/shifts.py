"""Explains a violation by the shift of the noise under which a and b give the same release.

Where such a shift exists, the release reveals no more than the shifted draws do. Their laws are
known, so their loss can be shared out among the sites, and worked out again for more noise.
"""

import math
from collections import Counter

import numpy as np

from auditor.explanation.moves import Displacements, moved_site
from auditor.explanation.remedies import Remedy, described, stated
from auditor.explanation.shares import covering_factor, loss_of, shares_of
from auditor.job import Finding
from auditor.program.affine import is_affine, standard_law
from auditor.program.flow import Flow, analyse
from auditor.program.ir import Program
from auditor.report.model import Fields
from auditor.spec.claims import Promise

# The share of the draws' loss that a measurement must reach to show that none of it is hidden.
_TIGHT = 0.98


def explain_by_shift(
    claim: Promise, finding: Finding, program: Program, replays: Displacements, rounding: float
) -> list[Fields]:
    """Empty unless every replay gave the release that it replays, at a cost that fits the loss."""
    by_site = replays.by_site
    moved = [
        moved_site(site, by_site[site.label]) for site in program.sites if site.label in by_site
    ]
    culprits = [each for each in moved if each]
    if not (culprits and _are_reproduced(replays, rounding)):
        return []
    is_seen_on_both = finding.estimate != math.inf
    if is_seen_on_both and any(each.leaves_support and not each.draws for each in culprits):
        return []  # The two datasets reach the same release by other traces than these.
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
    remedy = Remedy(stated(claim), factor, is_tight)
    pairs = zip(culprits, shares / shares.sum(), strict=True)
    return [described(each, share, remedy) for each, share in pairs]


def _shows_its_noise(program: Program) -> bool:
    """Other noise, or an argmax, can give a finite loss to noise that has none by itself."""
    flows = analyse(program, lambda draw, _: Flow.LINEAR)
    is_linear = not any(Flow.NONLINEAR in flows[var] for var in program.release)
    is_one_draw = [site.size for site in program.sites] == [1]
    return standard_law(program) == "normal" or (is_linear and is_one_draw)


def _are_reproduced(replays: Displacements, rounding: float) -> bool:
    """A few runs may fall on the other side of a comparison, by rounding alone."""
    on_a, on_b = replays.releases_on_a, replays.releases_on_b
    sizes = np.where(np.isfinite(on_b), np.abs(on_b), 0.0).mean(axis=1, keepdims=True)
    is_close = np.isclose(on_a, on_b, rounding, rounding * sizes, equal_nan=True)
    return bool(is_close.all(axis=0).mean() > 0.99)

"""Says in words what was seen at a site that carries a loss, and what noise would cover it."""

import math
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple

import numpy as np

from auditor.explanation.moves import NEGLIGIBLE, MovedSite, has_two_scales, log_gap
from auditor.program.families import is_gaussian
from auditor.program.ir import Site
from auditor.report.model import Fields
from auditor.spec.claims import BaseClaim


class Remedy(NamedTuple):
    """A remedy says how much more noise would meet the claim."""

    claim: str
    # The noise must grow by this factor, which is None if it is not known.
    factor: float | None
    # No less noise would do.
    is_tight: bool

    def in_words(self, amount: str) -> str | None:
        """Write the remedy as a clause. A {} in `amount` becomes "at least " if it is tight."""
        if self.factor is None:
            return None
        if self.factor == math.inf:
            return f"no amount of this kind of noise gives {self.claim}"
        if self.is_tight:
            return f"{self.claim} needs {amount.format('at least ')}"
        return f"{amount.format('')} would give {self.claim} on this pair"


def described(moved: MovedSite, share: float, remedy: Remedy) -> Fields:
    """Return the report's fields for a site whose law moves, with its remedy in words."""
    site, seen, factor = moved.site, moved.seen, _rounded_up(remedy.factor or math.inf)
    most = "" if moved.is_steady else "up to "
    if seen.log_masses_on_a is not None:
        spread = float(np.ptp(log_gap(seen), axis=-1).sum())
        if not math.isfinite(spread):
            return culprit(site, share, "it has an outcome that only one dataset can give", None)
        observed = f"its logits shift by {most}{spread:.4g} against each other"
        words = remedy.in_words(f"logits divided by {{}}{factor:g}")
        needed = factor if remedy.factor else None
        return culprit(site, share, observed, words, scale=1.0, shift=spread, needed_scale=needed)
    if seen.move is not None and has_two_scales(seen):
        where = np.nan_to_num(np.abs(log_gap(seen)), nan=np.inf).argmax()
        on_a, on_b = (float(side.flat[where]) for side in (seen.scale_on_a, seen.scale_on_b))
        observed = f"its scale depends on the data: {on_a:.4g} on a, {on_b:.4g} on b"
        return culprit(site, share, observed, None)
    if seen.move is None or not np.abs(seen.standard_move).max() >= NEGLIGIBLE:
        return culprit(site, share, "its distribution depends on the data", None)
    return _described_shift(moved, share, remedy)


def _described_shift(moved: MovedSite, share: float, remedy: Remedy) -> Fields:
    site, seen = moved.site, moved.seen
    is_moved = np.abs(seen.standard_move) > NEGLIGIBLE * np.abs(seen.standard_move).max()
    order = 2 if is_gaussian(site.family) else 1
    by_pass = np.linalg.norm(seen.move.reshape(math.prod(site.loops), -1), order, axis=1)
    shift, draws = float(by_pass.max()), int(is_moved.reshape(by_pass.size, -1).sum(axis=1).max())
    is_steady = moved.is_steady and by_pass.min() > 0.995 * shift
    observed = f"shift {shift:.4g}" if is_steady else f"shift up to {shift:.4g}"
    if draws > 1:
        observed += f" in L{order} norm over {draws:,} draws"
    if by_pass.size > 1:
        observed += f", in each of {by_pass.size:,} passes"
    low, high = (float(end(seen.scale_on_b[is_moved])) for end in (np.min, np.max))
    factor = remedy.factor or math.inf
    if high > low * (1 + NEGLIGIBLE):
        words = remedy.in_words(f"{{}}{_rounded_up(factor):g} times this noise")
        return culprit(
            site, share, f"scales {low:.4g} to {high:.4g}, {observed}", words, shift=shift
        )
    needed = _rounded_up(high * factor)
    words = remedy.in_words(f"{{}}{needed:g}" if remedy.is_tight else f"scale {needed:g}")
    return culprit(
        site,
        share,
        f"scale {high:.4g}, {observed}",
        words,
        scale=high,
        shift=shift,
        needed_scale=needed if remedy.factor else None,
    )


def culprit(
    site: Site,
    share: float,
    observed: str,
    remedy: str | None,
    *,
    scale: float | None = None,
    shift: float | None = None,
    needed_scale: float | None = None,
) -> Fields:
    """Return the report's fields for a site that carries a share of the loss."""
    file, _, line = (site.location or "").rpartition(":")
    return Fields(
        name=site.label,
        file=file or None,
        line=int(line) if file else None,
        distribution=site.family.distribution.__name__,
        share=min(float(share), 1.0),
        scale=scale,
        shift=shift,
        needed_scale=needed_scale,
        description="; ".join(filter(None, (observed, remedy))),
    )


def stated(claim: BaseClaim) -> str:
    """Write the claim as an equation, such as "ε = 1"."""
    return f"{claim._symbol} = {claim._claimed:.4g}"


def _rounded_up(value: float) -> float:
    """Round up to four digits, ignoring a solver's last digits so that 0.2 stays 0.2."""
    return float(Context(4, ROUND_CEILING).create_decimal(Decimal(value * (1 - 1e-7))))

"""Computes the exact loss of a release whose density is known: one draw, or Gaussian noise.

It reaches events far too rare to sample, which a small delta needs.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from auditor.backends.runner import Runner
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Axis, Statistic
from auditor.core.rounding import relative_tolerance
from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods import exact
from auditor.methods.base import ExactMethod
from auditor.methods.histograms import of_cells
from auditor.methods.obstacles import why_only_a_bound
from auditor.methods.reading import LARGEST_SAMPLED_EPSILON
from auditor.methods.retrial import Retrial
from auditor.program.affine import standard_law
from auditor.program.enumeration import StatedLaw
from auditor.report.losses import is_growing
from auditor.report.model import Fields
from auditor.search.event_data import name_of
from auditor.search.fisher import project_pair
from auditor.spec.claims import Claim, PureDP
from auditor.spec.datasets import Pair, magnitude, map_columns
from auditor.spec.record_types import FAR
from auditor.stats.standard_laws import log_cell_masses

# Cell edges, in units of the noise's scale.
_OUTWARD = np.concatenate(
    [np.arange(0.01, 8, 0.01), np.geomspace(8, 64, 900), np.geomspace(65, 1e4, 200)]
)
# A blur of this share of the noise's scale does not show in its law.
_UNNOTICED = 1e-4
_GRID = np.concatenate([-_OUTWARD[::-1], [0.0], _OUTWARD])

_WITH_DATA = "the loss keeps growing with the size of the records, which have no bound"
# A smaller loss may be rounding error between two equal laws.
_LEAST_LOSS = 1e-6


class _Line(NamedTuple):
    """This statistic is `centres[i] + scales[i] * Z` on the two datasets of a pair."""

    statistic: Statistic
    law: str
    centres: tuple[float, float]
    scales: tuple[float, float]
    # It holds all that the release says about which dataset was used.
    is_sufficient: bool
    # Its noise is so faint that the allowance for rounding shows in its law.
    is_blurred: bool

    def reversed(self) -> "_Line":
        return self._replace(centres=self.centres[::-1], scales=self.scales[::-1])

    def standardised(self) -> tuple[str, float, float, float]:
        """Return the law, a's centre and scale, and b's sign, with b standardised."""
        unit = abs(self.scales[1])
        offset = (self.centres[0] - self.centres[1]) / unit
        return self.law, offset, self.scales[0] / unit, self.scales[1] / unit


def known_law(runner: Runner) -> str | None:
    """Name the standard law of which the release is an affine function, if there is one."""
    program = runner.typical_program
    return standard_law(program) if program else None


class Integration(ExactMethod):
    """Integration projects the release on one statistic, whose distribution function is known.

    Guarantee: `lower` is the loss of a fine partition of that statistic, rounded down.
    Assumes: trusted densities, and a release shown by `standard_law` to be affine in them.
    Source: Gaussians of one covariance differ only along Fisher's direction.
    """

    chosen_by = ("auto", "exact")

    def applies(self) -> bool:
        job, claim = self.job, self.job.claim
        law = known_law(job.runner)
        # A moderate pure epsilon under heavy-tailed noise shows in common events. There `trace` is
        # as tight for any practical purpose, and its witness is one that was seen to happen.
        is_common = isinstance(claim, PureDP) and 0 < claim.epsilon <= LARGEST_SAMPLED_EPSILON
        return law is not None and not (is_common and law == "laplace" and job.method == "auto")

    def search(self, error_rate: float) -> Sequence[Finding]:
        found, self._is_complete = _worst(self.job)
        return [found]

    def confirm(self, witnesses: Sequence[Finding], errors: ErrorBudget) -> Iterator[Finding]:
        """Where part of a pair's loss was left out, the bound stands and sampling follows."""
        yield from witnesses
        if not (self._is_complete or self.job.is_refuted or self.job.method == "exact"):
            raise NotApplicable(why_only_a_bound(self.job))

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        return super().reconfirm(retrial) if known_law(self.job.runner) else None


def _worst(job: Job) -> tuple[Finding, bool]:
    """Search the pairs, and say whether each one's loss was found in full and not just bounded."""
    runner, is_complete = job.runner, True
    worst: tuple[float, Pair, _Line] | None = None

    def loss(pair: Pair) -> float | None:
        nonlocal is_complete, worst
        if job.budget.left < 8:
            return None
        line = _line(job, pair)
        is_complete &= line is not None and line.is_sufficient
        if line is None:
            return 0.0
        both = [(pair, line), (pair.reversed(), line.reversed())]
        losses = [_loss(job.claim, *way.standardised()) for _, way in both]
        if worst is None or max(losses) > worst[0] * (1 + 1e-9):
            worst = max(losses), *both[losses[1] > losses[0] * (1 + 1e-9)]
        return max(losses)

    exact.worst_pair(job, loss, exact.MOST_PAIRS)
    if worst is None:
        raise NotApplicable("its density is not known on any pair that the budget reached")
    value, pair, line = worst
    edges, log_p, log_q = _cells(*line.standardised())
    axis = Axis(line.statistic, line.centres[1] + abs(line.scales[1]) * edges)
    evidence = exact.evidence(job, (axis,), np.arange(1, edges.size + 2)[:, None], log_p, log_q)
    is_far = evidence.get("probability_a", 1.0) < 1e-300 and job.claim._is_refuted_by(value)
    note = "the loss keeps growing in the tails, so no finite claim of this kind is likely to hold"

    def distributions() -> Fields:
        name = name_of(line.statistic, runner.widest_structure)
        masses = exact.masses(job.claim, log_p, log_q)
        return Fields(source="computed", **of_cells(name, axis.edges, masses))

    def stated(_: np.random.Generator) -> list[StatedLaw]:
        """Give the statistic's law, or if it is blurred, only its side of the gap."""
        scores: np.ndarray = np.arange(axis.bin_count)
        if line.is_blurred:
            if abs(line.centres[0] - line.centres[1]) < 20 * max(map(abs, line.scales)):
                return []
            scores = scores > 1 + np.searchsorted(axis.edges, sum(line.centres) / 2)
        laws = (np.pad(np.exp(side), (1, 2)) for side in (log_p, log_q))
        return [
            StatedLaw(x, axis.bins, 1.0 * scores, law) for x, law in zip(pair, laws, strict=True)
        ]

    found = Finding(
        "exact",
        "exact",
        exact.rounded_down(value),
        value,
        None,
        pair,
        evidence,
        exact.curve(log_p, log_q),
        notes=(note,) * is_far,
        distributions=distributions,
        stated=stated,
        states_probabilities=not line.is_blurred,
    )
    return found, is_complete


def _cells(law: str, offset: float, scale_a: float, scale_b: float) -> tuple[np.ndarray, ...]:
    """Return the cells' edges, and their log masses rounded down on a and up on b."""
    edges = np.unique(np.concatenate([_GRID, offset + abs(scale_a) * _GRID, [offset / 2]]))
    # A sliver between the two grids would have more rounding error than mass.
    edges = edges[np.diff(edges, prepend=-np.inf) > 1e-4 * min(1.0, abs(scale_a))]
    return (
        edges,
        log_cell_masses(law, offset, scale_a, edges)[0],
        log_cell_masses(law, 0, scale_b, edges)[1],
    )


@lru_cache(maxsize=4096)
def _loss(claim: Claim, law: str, offset: float, scale_a: float, scale_b: float) -> float:
    return float(claim._loss(*_cells(law, offset, scale_a, scale_b)[1:]))


def loss_of_pair(job: Job, claim: Claim, pair: Pair, *, both_ways: bool) -> tuple[float, bool]:
    """Return a pair's loss and whether that is all of it, or raise NotApplicable."""
    line = _line(job, pair)
    if line is None:
        raise NotApplicable("its density is not known on every dataset")
    ways = [line, line.reversed()][: 1 + both_ways]
    return max(_loss(claim, *way.standardised()) for way in ways), line.is_sufficient


def _line(job: Job, pair: Pair) -> _Line | None:
    projected = project_pair(job, pair)
    laws = {standard_law(program) for program in projected.programs} if projected else set()
    law = laws.pop() if len(laws) == 1 else None
    if projected is None or law is None:
        return None
    if law == "normal":  # Adding Gaussian noise is post-processing, and hides rounding error.
        scales = [math.hypot(np.linalg.norm(slopes), projected.blur) for slopes in projected.slopes]
    else:  # One draw, whose sign matters if its law is skewed.
        scales = [float(slopes[0]) for slopes in projected.slopes]
    if not all(0 < abs(scale) < math.inf for scale in scales):
        return None
    if math.isclose(*scales, rel_tol=relative_tolerance(job.runner.float_spacing)):
        scales[0] = scales[1]
    centres = projected.centre + projected.gap, projected.centre
    is_blurred = projected.blur > _UNNOTICED * min(map(abs, scales))
    both = scales[0], scales[1]
    return _Line(projected.statistic, law, centres, both, projected.is_sufficient, is_blurred)


def is_whole(job: Job, finding: Finding) -> bool:
    """Say whether an exact finding is all of its pair's loss, and not just a bound on it."""
    if finding.guarantee != "exact" or finding.resolution:  # Sampling follows a mere bound.
        return False
    if finding.upper is not None:
        return True
    with suppress(NotApplicable):
        if finding.pair and known_law(job.runner):
            return loss_of_pair(job.apart(), job.claim, finding.pair, both_ways=False)[1]
    return False


def with_growth_noted(job: Job, finding: Finding) -> Finding:
    """Add a note if the bound says only how far out the search tried unbounded records."""
    if is_growing(finding.notes) or finding.pair is None or finding.method != "exact":
        return finding
    return replace(finding, notes=(*growth_notes(job, finding.pair, finding.lower), *finding.notes))


def growth_notes(job: Job, pair: Pair, loss: float) -> tuple[str, ...]:
    """Return a note if the loss grows when the pair's far values are ten times as far."""
    if not known_law(job.runner) or max(map(magnitude, pair)) < FAR:
        return ()

    def farther(column: np.ndarray) -> np.ndarray:
        if column.dtype.kind != "f":
            return column
        return np.where(np.abs(column) >= FAR / 2, 10 * column, column)

    pair = Pair(*(map_columns(farther, dataset) for dataset in pair))
    with suppress(NotApplicable):
        if job.domain._are_neighbours(pair):
            later = loss_of_pair(job.apart(), job.claim, pair, both_ways=True)[0]
            if later > 2 * loss > _LEAST_LOSS:
                return (_WITH_DATA,)
    return ()

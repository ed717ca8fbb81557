"""Confirms several frozen witnesses on the same runs of one pair."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.job import Finding, Job
from auditor.methods.confirming import Trial
from auditor.methods.tallies import tally_together
from auditor.methods.trial import SampledTrial
from auditor.search.proposals import Proposal
from auditor.spec.datasets import fingerprint

# Events on each side of a proposed one, in its ladder of nested events.
_NEIGHBOURS = 2
# Each look bounds only the most promising members, since a bound takes longer than many runs.
_BOUNDED = 2
_GROWTH = 4
_LEAST_CHUNKS = 12
_NUMBERS_IN_MEMORY = 2**20


class Bundle(Trial):
    """A further event costs a little of the error rate, where a trial of its own would cost runs.

    Guarantee: as one `SampledTrial`, by a union bound over the members.
    """

    runs_per_unit = 2.0

    def __init__(self, job: Job, proposals: list[Proposal], errors: ErrorBudget) -> None:
        """The proposals are for one pair, in either direction."""
        members = list({_identity(each): each for each in _widened(proposals)}.values())
        self._job, first = job, fingerprint(proposals[0].pair.a)
        shares = zip(members, errors.split(len(members), "an event"), strict=True)
        self._members = [SampledTrial(job, each, ("counts",), own) for each, own in shares]
        are_reversed = [fingerprint(each.pair.a) != first for each in members]
        talliers = list(zip((m.tallier for m in self._members), are_reversed, strict=True))
        self._tally = partial(tally_together, proposals[0].pair, talliers)
        self.units_per_chunk = max(1, min(1024, _NUMBERS_IN_MEMORY // job.runner.widest_form.rows))

    def chunk_for(self, units: int) -> int:
        """Equal chunks keep a slow box's processes equally busy."""
        return math.ceil(units / max(_LEAST_CHUNKS, math.ceil(units / self.units_per_chunk)))

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for tallies in self._job.runner.summaries(self._tally, chunks, self._job.jobs):
            for member, own in zip(self._members, tallies, strict=True):
                member.add(own)

    def reach(self) -> float:
        return self._members[0].reach()

    @property
    def is_suspect(self) -> bool:
        """Whether a few times the runs would refute the claim, if they went on like these."""
        counts = (member.tallier.counts for member in self._members)
        return any(self._job.claim._is_refuted_by(each.rough_lower(_GROWTH)) for each in counts)

    def look(self) -> Finding:
        likeliest = sorted(self._members, key=lambda member: -member.tallier.counts.rough_lower())
        findings = [member.look() for member in likeliest[:_BOUNDED]]
        return max(findings, key=lambda finding: finding.lower)


def _widened(proposals: list[Proposal]) -> Iterator[Proposal]:
    """The search places a cut only roughly, so each way's first proposal brings its neighbours."""
    yield from proposals
    firsts = {fingerprint(each.pair.a): each for each in reversed(proposals)}
    for proposal in firsts.values():
        event, ladder = proposal.event, proposal.ladder
        if not (event.is_set and ladder.scores.size):
            continue
        sizes = np.unique(np.searchsorted(-ladder.scores, -ladder.scores, "right"))
        smaller, larger = sizes[sizes < len(event.cells)], sizes[sizes > len(event.cells)]
        for size in (*smaller[-_NEIGHBOURS:], *larger[:_NEIGHBOURS]):
            nested = replace(ladder, cells=ladder.cells[:size], scores=np.ones(size))
            yield proposal._replace(event=nested)


def _identity(proposal: Proposal) -> tuple[object, ...]:
    event = proposal.event
    cut = [(repr(axis.statistic), axis.edges.tobytes()) for axis in event.axes]
    return fingerprint(proposal.pair.a), *cut, event.cells.tobytes(), event.scores.tobytes()

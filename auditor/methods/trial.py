"""Confirms frozen witnesses on fresh runs, by `counts` and `trace`."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from auditor.backends.runner import CoupledRuns, Runner
from auditor.core.counts import Counts, NestedEvents, curve_of
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Event
from auditor.core.gaps import Gaps
from auditor.core.trace import Trace
from auditor.job import Finding, Job
from auditor.methods.confirming import NUMBERS_IN_CHUNK, Trial, chunk_size
from auditor.methods.plot_data import Opening, SampleOutputs
from auditor.methods.replay_intervals import Control, for_replay
from auditor.program.enumeration import StatedLaw
from auditor.search.event_data import event_as_data
from auditor.search.proposals import Proposal
from auditor.spec.claims import VariationalClaim
from auditor.spec.datasets import Pair, fingerprint

# Beside a trace, counts on a serve mostly for the upper bound, and get this share of the runs.
SHARE_ON_A = 0.25

# A trial divides its error budget into this many equal parts. Gaps take the trace's part.
BOUNDS = Counts.BOUNDS + Trace.BOUNDS + NestedEvents.BOUNDS
# Runs that repay compiling for longer batches.
_LONG_AUDIT = 20_000_000
# The units for which a bound is shown, from before the first look.
_FIRST_SHOWN, _LAST_SHOWN = 8, 2**15

# Events on each side of a proposed one, among its nested events.
_NEIGHBOURS = 2
# Each look bounds only the most promising members, since a bound takes longer than many runs.
_BOUNDED = 2
_GROWTH = 4
_LEAST_CHUNKS = 12


class Tallies(NamedTuple):
    """These are the counts of one chunk of runs, which have a fixed size."""

    # On a and on b.
    cells: tuple[np.ndarray, np.ndarray]
    nested_cells: list[np.ndarray]
    control: np.ndarray
    samples: list[np.ndarray]
    opening: list[np.ndarray]
    # This is the histogram of the trace, or of the gaps.
    payoffs: np.ndarray
    shift: dict[str, np.ndarray]


@dataclass(frozen=True)
class Tallier:
    """A tallier counts a chunk's runs. It has no state, so any thread or process may call it."""

    pair: Pair
    event: Event
    counts: Counts
    nested_events: NestedEvents
    control: Control | None
    samples: SampleOutputs
    opening: Opening
    trace: Trace | None
    gaps: Gaps | None

    def __call__(self, runner: Runner, seed: int, units: int) -> Tallies:
        if not self.trace:
            return tally_together(self.pair, [(self, False)], runner, seed, units)[0]
        coupled = runner.couple(self.pair, seed, units)
        on_a = runner.run(self.pair.a, seed + 1, int(units * SHARE_ON_A))
        return self.of(on_a, coupled.on_b, coupled)

    def of(self, on_a: np.ndarray, on_b: np.ndarray, coupled: CoupledRuns | None = None) -> Tallies:
        cell_of = self.event.cell_of
        cells_a, cells_b = cell_of(on_a), cell_of(on_b)
        cells = self.counts.tally(cells_a), self.counts.tally(cells_b)
        samples = self.samples.pick((on_a, on_b), (cells_a, cells_b))
        nested = [
            side.astype(np.min_scalar_type(side.max(initial=0)))
            for side in self.nested_events.cells(on_a, on_b)
        ]
        # A control needs independent runs on a and on b, so it takes one of each paired two.
        apart = (on_a[:, ::2], on_b[:, 1::2]) if self.gaps else (on_a, on_b)
        control = self.control.tally(apart) if self.control else np.zeros(0)
        if not (coupled and self.trace):
            opening = self.opening.pick(cells_a, cells_b)
            payoffs = self.gaps.tally(cells_a, cells_b) if self.gaps else np.zeros(0)
            return Tallies(cells, nested, control, samples, opening, payoffs, {})
        traced = cells_b, cell_of(coupled.replayed), coupled.weights
        opening, payoffs = self.opening.pick(cells_a, *traced), self.trace.tally(*traced)
        return Tallies(cells, nested, control, samples, opening, payoffs, coupled.shift)


def tally_together(
    pair: Pair, talliers: list[tuple[Tallier, bool]], runner: Runner, seed: int, units: int
) -> list[Tallies]:
    """Tally one chunk for several events. Each tallier says whether it reverses the pair.

    One process runs both datasets, so that a constant which differs by process favours neither.
    """
    seed_on_a = seed if all(each.gaps for each, _ in talliers) else seed + 1
    on_b, on_a = runner.run(pair.b, seed, units), runner.run(pair.a, seed_on_a, units)
    return [each.of(*(on_b, on_a) if swaps else (on_a, on_b)) for each, swaps in talliers]


class SampledTrial(Trial):
    """This trial bounds one event's loss by `counts` and `trace`, and keeps data for the plots.

    A score function of a variational claim is run on common noise, and also bounded by its `Gaps`.
    """

    def __init__(
        self,
        job: Job,
        proposal: Proposal,
        methods: tuple[str, ...],
        errors: ErrorBudget,
        control_for: Callable[[Proposal], Control | None] = Control.of,
    ) -> None:
        self._job, self._methods = job, methods
        self._pair, self._event = proposal.pair, proposal.event.simplified()
        is_costly = job.runner.setting.mechanism.is_black_box
        for_counts = errors.take(Counts.BOUNDS / BOUNDS, "counts")
        for_trace = errors.take(Trace.BOUNDS / BOUNDS, "trace")
        measure, self._gaps = proposal.measure, None
        # Sharing all the noise is the best coupling for such a claim, and needs no weights.
        if isinstance(measure, VariationalClaim):
            self._gaps = Gaps(measure, self._event.all_scores, for_trace)
        is_joint = is_costly and not self._gaps
        self._counts = Counts(measure, self._event, for_counts, is_joint=is_joint)
        is_traced = (
            proposal.method == "trace" and not self._gaps and job.runner.can_couple(self._pair)
        )
        self._trace = Trace(self._counts, for_trace) if is_traced else None
        self._nested_events = NestedEvents(
            proposal.nested_events, errors.take(NestedEvents.BOUNDS / BOUNDS, "the curve")
        )
        self._control = control_for(proposal)
        self._samples = SampleOutputs(self._event)
        # The cells on a and on b and, under a trace, the replays' cells and weights.
        self._opening = Opening([_LAST_SHOWN] * (4 if is_traced else 2))
        self._looks: dict[int, float] = {}
        parts = self._counts, self._nested_events, self._control, self._samples, self._opening
        self.tallier = Tallier(self._pair, self._event, *parts, self._trace, self._gaps)
        self._shift: dict[str, np.ndarray] = {}
        self.runs_per_unit = 2 + SHARE_ON_A if is_traced else 2.0
        self._runner, rows = job.runner, job.runner.widest_structure.rows
        self.units_per_chunk = chunk_size(job, rows)
        if job.budget.planned >= _LONG_AUDIT:
            # Each return to Python may wait for the GIL, which cheap runs do not repay.
            self._runner = job.runner.in_long_batches(NUMBERS_IN_CHUNK * 3 // 4 // rows)
            if self._runner.batch_size > job.runner.batch_size:
                # So that the runs on a fill a batch too.
                self.units_per_chunk = int(self._runner.batch_size / SHARE_ON_A)

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for tallies in self._runner.summaries(self.tallier, chunks, self._job.jobs):
            self.add(tallies)

    def add(self, tallies: Tallies) -> None:
        self._counts.add(*tallies.cells)
        self._nested_events.add(tallies.nested_cells)
        if self._control:
            self._control.add(tallies.control)
        self._samples.add(tallies.samples)
        self._opening.add(tallies.opening)
        if self._gaps:
            self._gaps.add(tallies.payoffs)
        if self._trace:
            self._trace.add(tallies.payoffs)
            self._shift = tallies.shift

    def detectable_loss(self) -> float:
        return self._counts.detectable_loss()

    def look(self) -> Finding:
        counts = self._counts
        method, lower = self._best_of(counts, self._trace)
        if self._gaps:
            lower = max(lower, self._gaps.lower())
        upper, winner = counts.upper(), self._trace if self._trace and method == "trace" else counts
        self._looks[int(counts.on_b.sum() * self.runs_per_unit)] = lower
        upper = None if upper is None else max(upper, lower)
        estimate = max(winner.estimate(), lower)
        evidence: dict[str, Any] = {"event": event_as_data(self._event, self._job.runner)}
        evidence |= for_replay(counts, lower, self._job.claim, self._job.runner)
        evidence |= self._control.as_evidence() if self._control else {}
        limits = []
        if counts.is_of_event:
            evidence["probability_a"], evidence["probability_b"] = counts.means
            limits.append(winner.limits())
        if self._trace and method == "trace":
            evidence["shift"] = {label: shift.tolist() for label, shift in self._shift.items()}
        tallies = counts.on_a.copy(), counts.on_b.copy()
        return Finding(
            method,
            "finite_sample",
            lower,
            estimate if upper is None else min(estimate, upper),
            upper,
            self._pair,
            evidence,
            lambda: curve_of(limits + self._nested_events.limits()),
            distributions=partial(self._samples.distributions, self._job.runner, tallies),
            progress=partial(self._progress, dict(self._looks)),
            stated=lambda _: [] if counts.is_of_event else self._stated(tallies),
        )

    def _stated(self, tallies: tuple[np.ndarray, np.ndarray]) -> list[StatedLaw]:
        """Give the cross-check the frequencies of a score's cells, which the witness omits."""
        return [
            StatedLaw(dataset, self._event.cell_of, self._event.all_scores, tally / runs, runs)
            for dataset, tally in zip(self._pair, tallies, strict=True)
            if (runs := tally.sum())
        ]

    def _best_of(self, counts: Counts, trace: Trace | None) -> tuple[str, float]:
        if self._gaps:
            return self._methods[-1], counts.lower()
        bounds: dict[str, Any] = {"trace": trace, "counts": counts}
        lowers = {name: bounds[name].lower() for name in self._methods if bounds[name]}
        method = max(lowers, key=lowers.__getitem__, default=self._methods[0])
        return method, lowers.get(method, 0.0)

    def _progress(self, looks: dict[int, float]) -> dict[int, float]:
        """Add bounds for the first few runs. A confidence sequence gives them at no cost."""
        on_a, on_b, *replays = self._opening.series
        early, units, share = {}, _FIRST_SHOWN, SHARE_ON_A if replays else 1
        while units <= on_b.size and (runs := int(units * self.runs_per_unit)) < min(looks):
            counts = self._counts.emptied()
            counts.add(counts.tally(on_a[: int(share * units)]), counts.tally(on_b[:units]))
            trace = self._trace and self._trace.emptied(counts)
            if trace:
                trace.add(trace.tally(*(series[:units] for series in (on_b, *replays))))
            early[runs], units = self._best_of(counts, trace)[1], 4 * units
        return early | looks


class SharedRunsTrial(Trial):
    """This trial tests several events on the same runs, since a black box's runs are costly.

    Guarantee: as one `SampledTrial`, by a union bound over the members.
    """

    runs_per_unit = 2.0

    def __init__(self, job: Job, proposals: list[Proposal], errors: ErrorBudget) -> None:
        """Take proposals that are for one pair, in either direction."""
        members = list({_identity(each): each for each in _widened(proposals)}.values())
        self._job, first = job, fingerprint(proposals[0].pair.a)
        shares = zip(members, errors.split(len(members), "an event"), strict=True)
        self._members = [SampledTrial(job, each, ("counts",), own) for each, own in shares]
        are_reversed = [fingerprint(each.pair.a) != first for each in members]
        talliers = list(zip((m.tallier for m in self._members), are_reversed, strict=True))
        self._tally = partial(tally_together, proposals[0].pair, talliers)
        self.units_per_chunk = max(
            1, min(1024, NUMBERS_IN_CHUNK // job.runner.widest_structure.rows)
        )

    def chunk_for(self, units: int) -> int:
        """Choose equal chunks, which keep a slow black box's processes equally busy."""
        return math.ceil(units / max(_LEAST_CHUNKS, math.ceil(units / self.units_per_chunk)))

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for tallies in self._job.runner.summaries(self._tally, chunks, self._job.jobs):
            for member, own in zip(self._members, tallies, strict=True):
                member.add(own)

    def detectable_loss(self) -> float:
        return self._members[0].detectable_loss()

    @property
    def is_suspect(self) -> bool:
        """Say whether a few times the runs would refute the claim, if they went on like these."""
        counts = (member.tallier.counts for member in self._members)
        return any(self._job.claim._is_refuted_by(each.rough_lower(_GROWTH)) for each in counts)

    def look(self) -> Finding:
        likeliest = sorted(self._members, key=lambda member: -member.tallier.counts.rough_lower())
        findings = [member.look() for member in likeliest[:_BOUNDED]]
        return max(findings, key=lambda finding: finding.lower)


def _widened(proposals: list[Proposal]) -> Iterator[Proposal]:
    """Add the events next to each direction's first, since the search places a cut only roughly."""
    yield from proposals
    firsts = {fingerprint(each.pair.a): each for each in reversed(proposals)}
    for proposal in firsts.values():
        event, nested_events = proposal.event, proposal.nested_events
        if not (event.is_set and nested_events.scores.size):
            continue
        sizes = np.unique(np.searchsorted(-nested_events.scores, -nested_events.scores, "right"))
        smaller, larger = sizes[sizes < len(event.cells)], sizes[sizes > len(event.cells)]
        for size in (*smaller[-_NEIGHBOURS:], *larger[:_NEIGHBOURS]):
            nested = replace(nested_events, cells=nested_events.cells[:size], scores=np.ones(size))
            yield proposal._replace(event=nested)


def _identity(proposal: Proposal) -> tuple[object, ...]:
    event = proposal.event
    cut = [(repr(axis.statistic), axis.edges.tobytes()) for axis in event.axes]
    return fingerprint(proposal.pair.a), *cut, event.cells.tobytes(), event.scores.tobytes()

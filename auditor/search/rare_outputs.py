"""Searches for outputs that almost never occur, and that lose more than the common ones.

A survey shows which kinds of output exist. A paving then makes each kind common, so that it can be
judged and narrowed to the tail of an entry. Successive halving keeps the best, and gradients move
their pairs.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import CoupledRuns, rounding_of
from auditor.core.events import Axis, Entry, Event
from auditor.core.rounding import Rounding
from auditor.job import Job
from auditor.program.affine import is_affine
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.program.ir import Program
from auditor.program.paving import RAREST, Paver, Paving, can_pave, can_pave_both, shaving_work
from auditor.search.kinds import LEAST_HITS, SURVEY_RUNS, Surveyor, of_bins
from auditor.search.pairs import uphill
from auditor.search.proposals import Proposal
from auditor.spec.claims import ApproxDP, EventClaim, PureDP
from auditor.spec.datasets import Dataset, Pair, changed_rows, columns, length, map_columns
from auditor.spec.records import Records

# With fewer planned runs, compiling the paver takes longer than the rest of the audit.
_LEAST_PLANNED, _USUAL_PLANNED = 1_000_000, 2_000_000
_MOST_ENTRIES, _FIRST_SEEDS, _MOST_PAIRS = 128, 3, 6
_BOXES, _NEARBY = 16, 3
# A slope under this share of the whole gradient may be sampling error.
_CLEAR = 0.06
# The first round is cut if the shaves of all its candidates would compute more numbers than this.
_WORK = 6_000_000
_TAILS = np.array([0.02, 0.06, 0.15, 0.3, 0.5, 0.7])
# A forecast allows for so many standard errors of luck.
_CAUTION, _WORTH_NARROWING = 1.5, 0.9
# The search is skipped if a common event shows this share of the coupling's highest log weight.
_NEAR_CEILING = 0.97


class _Round(NamedTuple):
    """At the usual budget, a round keeps so many candidates and judges each on so many runs."""

    kept: int
    runs: int
    # The pairs of so many are moved too, and the kinds near the best one may join.
    moved: int = 1
    breeds: bool = False


_ROUNDS = (
    _Round(32, 400, moved=0),
    _Round(8, 600, moved=3, breeds=True),
    _Round(4, 1000, breeds=True),
    _Round(3, 1500),
    _Round(2, 2500),
)


class RareOutput(NamedTuple):
    """A rare output is an event of one cell, whose axes are entries of the release."""

    forecast: float
    pair: Pair
    event: Event
    # Its pavings are split along these coordinates.
    cut: Sequence[int] = ()
    # So many times its event was narrowed, or its pair moved.
    steps: int = 0
    # It was first found as this event.
    origin: Event | None = None


def find_rare_output(job: Job, leader: Proposal, margin_in_nats: float) -> RareOutput | None:
    """Return the best rare output, starting from the pairs of a search that `leader` has won."""
    runner, program = job.runner, job.runner.typical_program
    if not (
        isinstance(job.claim, PureDP | ApproxDP)
        and isinstance(runner, CompiledRunner)
        and job.budget.planned >= _LEAST_PLANNED
        and not (job.budget.is_short or runner.is_slow_to_compile or job.budget.is_late(0.5))
        and program is not None
        and program.structure.rows <= _MOST_ENTRIES
        and not is_affine(program)
        and can_pave(program)
    ):
        return None
    try:
        return _Search(job, runner, margin_in_nats).best(leader, program)
    except NO_DERIVATIVE:  # JAX raises the same errors for a primitive that takes no floats.
        return None


class _Side(NamedTuple):
    """These are runs on one dataset, drawn inside the paving of an event."""

    paving: Paving
    uniforms: np.ndarray
    releases: np.ndarray
    is_inside: np.ndarray


class _Search:
    def __init__(self, job: Job, runner: CompiledRunner, margin: float) -> None:
        self._job, self._runner, self._margin = job, runner, margin
        # A stream of its own leaves the rest of the audit as it is.
        self._rng = job.rng.spawn(1)[0]
        self._growth = math.sqrt(min(job.budget.planned / _USUAL_PLANNED, 6.0))
        self._surveyor = Surveyor(job, runner, self._rng)

    def best(self, leader: Proposal, program: Program) -> RareOutput | None:
        job, pairs = self._job, self._pairs(leader)
        if not pairs:
            return None
        most = int(self._growth * min(_ROUNDS[0].kept, _WORK / shaving_work(program)))
        field = (
            _outputs(leader.pair, self._of_leader(leader)) if self._can_pave(leader.pair) else []
        )
        for pair in pairs:
            uniforms = self._surveyor.pushed(pair, int(SURVEY_RUNS * self._growth))
            field += _outputs(pair, self._surveyor.kinds(pair, uniforms, most // len(pairs) or 1))
        judged: list[RareOutput] = []
        for plan in _ROUNDS:
            if not field or job.budget.is_late(0.6):
                break
            kept, moved, runs = (int(self._growth * x) for x in (plan.kept, plan.moved, plan.runs))
            by_origin: dict[Event | None, RareOutput] = {}
            for each in field:
                by_origin.setdefault(each.origin, each)
            field = list(by_origin.values())[: min(kept, most // 3 + 2) if judged else None]
            for each in field[:moved]:
                field += self._moved(each, runs)
            field += self._nearby(field[0], runs) if plan.breeds else []
            distinct = {(each.pair.key, each.event): each for each in (*judged[:1], *field)}
            results = zip(*(self._judged(each, runs) for each in distinct.values()), strict=True)
            judged, field = (sorted(each, key=_merit, reverse=True) for each in results)
        return judged[0] if judged else None

    def _pairs(self, leader: Proposal) -> list[Pair]:
        """Choose the leader's pair and those with the highest ceilings, or none if it is there."""
        job = self._job
        seeds = itertools.islice(job.domain._seeds(job.runner.hints), _FIRST_SEEDS)
        tried = leader.pair, *(each for x in seeds for each in (x, x.reversed())), *job.screened
        pairs = {x.key: x for x in tried if job.domain._are_neighbours(x) and self._can_pave(x)}
        ceilings = {key: self._surveyor.ceiling(pair) for key, pair in pairs.items()}
        highest = max(ceilings.values(), default=0.0) * (leader.method == "trace")
        if not pairs or 0 < _NEAR_CEILING * highest < leader.forecast:
            return []
        first, *others = pairs
        ranked = [first, *sorted(others, key=lambda key: -ceilings[key])]
        return [pairs[key] for key in ranked[: int(_MOST_PAIRS * self._growth)]]

    def _can_pave(self, pair: Pair) -> bool:
        return can_pave_both(self._runner.matching_programs(pair))

    def _of_leader(self, leader: Proposal) -> Iterator[Event]:
        event = leader.event.simplified()
        if all(isinstance(axis.statistic, Entry) for axis in event.axes):
            yield from (of_bins(zip(event.axes, cell, strict=True)) for cell in event.cells[:2])
        elif leader.method == "counts":
            yield from self._surveyor.missing_on_b(leader.pair)

    def _nearby(self, found: RareOutput, runs: int) -> list[RareOutput]:
        """List the kinds that an output turns into when a few of its draws are changed."""
        own = self._side(found, 1, runs).uniforms
        kinds = self._surveyor.kinds(
            found.pair, np.hstack([own, self._surveyor.pushed(found.pair, runs)]), _NEARBY
        )
        return _outputs(found.pair, kinds, found.steps)

    def _side(self, found: RareOutput, side: int, runs: int) -> _Side:
        """Draw runs in the paving on a or on b."""
        dataset = found.pair[side]
        program = self._surveyor.program(dataset)
        cut = found.cut if program.sites == self._surveyor.program(found.pair.b).sites else ()
        paving = Paver(program, dataset, found.event).paving(_BOXES, cut)
        uniforms = paving.draw(self._rng, runs)
        releases = self._surveyor.run(dataset, uniforms)
        return _Side(paving, uniforms, releases, found.event.cell_of(releases) == 0)

    def _judged(self, found: RareOutput, runs: int) -> tuple[RareOutput, RareOutput]:
        """Forecast an output's bound. Also give its best tail, unless that seems worse."""
        b = self._side(found, 1, runs)
        found = found._replace(cut=b.paving.cut)
        coupled = self._surveyor.coupled(found.pair, b.uniforms) if b.is_inside.any() else None
        is_steady = coupled and _are_steady(coupled, found.event, b.is_inside)
        a = None if is_steady else self._side(found, 0, runs)
        seen = np.hstack([side.releases[:, side.is_inside] for side in (a, b) if side])
        rounding = rounding_of(self._runner, *found.pair)
        if _is_blurred(found.event, seen, rounding):
            return found._replace(forecast=-1.0), found._replace(forecast=-1.0)
        tails = list(_tails(seen, rounding))

        def masks(releases: np.ndarray) -> np.ndarray:
            parts = [sign * releases[row] > sign * edge for row, sign, edge in tails]
            return np.array([np.ones(runs, bool), *parts]) & (found.event.cell_of(releases) == 0)

        in_b = masks(b.releases)
        hits = in_b.sum(axis=1)
        log_q = np.log(b.paving.mass * (hits + 0.5) / (runs + 0.5) + RAREST)
        # The best of many tails is partly luck.
        caution = np.where(np.arange(hits.size), 2 * _CAUTION, _CAUTION)
        ratios = np.full(hits.size, -np.inf)
        with np.errstate(all="ignore"):
            if a:
                on_a = masks(a.releases).sum(axis=1)
                variance = 1 / on_a - 1 / runs + (1 / (hits + 0.5) - 1 / (runs + 1))
                ratios = np.log(a.paving.mass * on_a / runs) - log_q - caution * np.sqrt(variance)
                ratios[on_a < LEAST_HITS] = -np.inf
            if coupled:
                weights = coupled.weights * (in_b & masks(coupled.replayed))
                mean = weights.sum(axis=1) / hits
                spread = np.maximum((weights**2).sum(axis=1) / hits / mean**2 - 1, 0)
                traced = np.log(mean) - caution * np.sqrt((spread + spread[0] / hits) / hits)
                ratios = np.fmax(ratios, np.where(hits < LEAST_HITS, -np.inf, traced))
        share = min((x.is_inside.mean() for x in (a, b) if x and x.paving.mass), default=0.0)
        forecasts = self._forecasts(log_q, ratios, share)
        own = found._replace(forecast=float(forecasts[0]))
        if not tails or forecasts[1:].max() < _WORTH_NARROWING * own.forecast:
            return own, own
        # In a paving of its own, a tail is judged far better than it is here.
        event = _narrowed(found.event, *tails[int(forecasts[1:].argmax())])
        return own, own._replace(forecast=float(forecasts.max()), event=event, steps=own.steps + 1)

    def _forecasts(self, log_q: np.ndarray, log_ratios: np.ndarray, share: float) -> np.ndarray:
        """Forecast bounds, given the share of a coarse paving's runs that are in their event."""
        claim = self._job.claim
        assert isinstance(claim, EventClaim)
        # A fine paving wastes about a quarter as many runs.
        waste = (1 / max(share, 1e-4) - 1) / 4
        doubt = math.sqrt(2 * self._margin * waste / (self._job.budget.planned / 4))
        with np.errstate(all="ignore"):
            losses = claim._event_loss(log_q + log_ratios - doubt, log_q + doubt)
        return np.fmax(losses, -1.0)

    def _moved(self, found: RareOutput, runs: int) -> list[RareOutput]:
        """Move the pair by a small step and by a leap, along the gradients of the event's loss."""
        job, pair, domain = self._job, found.pair, self._job.domain
        if not any(column.dtype.kind == "f" for column in columns(pair.a)):
            return []
        slopes = []
        for number, dataset in enumerate(pair):
            side = self._side(found, number, runs)
            job.spend(runs)
            try:
                steered = self._runner.on_uniforms(side.uniforms)
                slopes.append(steered.gradient(dataset, 0, side.is_inside))
            except NO_DERIVATIVE:
                return []
        pairs = [domain._ascended(pair, Pair(*slopes))]
        if domain._follows_gradients:
            b, slope = np.asarray(pair.b), np.asarray(slopes[1])
            # An answer that does not matter keeps its direction.
            is_clear = np.abs(slope) > _CLEAR * np.abs(slope).max()
            pairs.append(domain._steepest(b, np.where(is_clear, slope, 1e-9 * (pair.a - b))))
        elif isinstance(domain._private, Records):
            pairs.append(domain._stepped(pair, _leap(pair, slopes)))
        new = [x for x in pairs if x and x.key != pair.key and domain._are_neighbours(x)]
        for each in new:
            job.note_pair(each)
        return [found._replace(pair=x, steps=found.steps + 1) for x in new if self._can_pave(x)]


def _outputs(pair: Pair, kinds: Iterable[Event], steps: int = 0) -> list[RareOutput]:
    return [RareOutput(0.0, pair, event, steps=steps, origin=event) for event in kinds]


def _are_steady(coupled: CoupledRuns, event: Event, is_inside: np.ndarray) -> bool:
    """Say whether the weights of the runs in an event tell more than counts on a would."""
    weights = (coupled.weights * (event.cell_of(coupled.replayed) == 0))[is_inside]
    return bool(np.mean(weights > 0) > 0.97 and weights.std() < 0.6 * weights.mean())


def _merit(found: RareOutput) -> float:
    """Prefer the plainer of two witnesses whose forecasts are about equal."""
    return found.forecast - 0.003 * found.steps * abs(found.forecast)


def _leap(pair: Pair, slopes: list[Dataset]) -> Pair:
    """Send each value of the differing record whose slope is clear to the end of its range."""
    rows, longest = changed_rows(pair.private), max(length(side) for side in pair.private)
    steps = []
    for dataset, own, slope, sign in zip(pair, pair.private, slopes, (1, -1), strict=True):
        step = uphill(dataset, columns(slope), rows if length(own) == longest else slice(0))
        steps.append(map_columns(lambda x, s=sign: s * np.sign(x) * (np.abs(x) > _CLEAR), step))
    return Pair(*steps)


def _is_blurred(event: Event, releases: np.ndarray, rounding: Rounding) -> bool:
    """Say whether rounding could decide for many of an event's runs whether they are in it."""
    for axis in event.axes:
        assert isinstance(axis.statistic, Entry)
        values = axis.statistic(releases)
        if not (axis.edges.size and values.size):
            continue
        tolerance = rounding.of(values, axis.statistic.row)
        for edge in axis.edges.tolist():
            # An edge beside a value that recurs has been placed clear of that value's rounding.
            is_clear = edge in axis.atoms and values.min() <= axis.atoms[edge] + tolerance.at(edge)
            is_clear = is_clear and axis.atoms[edge] - tolerance.at(edge) <= values.max()
            if not is_clear and np.mean(np.abs(values - edge) < 100 * tolerance.at(edge)) > 0.02:
                return True
    return False


def _tails(releases: np.ndarray, rounding: Rounding) -> Iterator[tuple[int, int, float]]:
    """Yield tails of the entries that vary: a row, 1 for above or −1 for below, and an edge."""
    for row, values in enumerate(releases):
        values = np.sort(values[np.isfinite(values)])
        if 2 * np.unique(values).size > values.size > 1:
            tolerance = rounding.of(values, row)
            for sign in (1, -1):
                for end in np.unique(values[::-sign][(_TAILS * values.size).astype(int)]):
                    yield row, sign, float(end - sign * tolerance.at(end))


def _narrowed(event: Event, row: int, sign: int, edge: float) -> Event:
    """Keep the part of a cell in which one entry is above an edge, or else not above it."""
    bins = {axis.statistic: (axis, at) for axis, at in zip(event.axes, event.cells[0], strict=True)}
    axis, at = bins.get(Entry(row), (Axis(Entry(row), np.zeros(0)), 1))
    edges = np.insert(axis.edges, at - 1, edge)
    if np.all(np.diff(edges) > 0):
        bins[Entry(row)] = replace(axis, edges=edges), at + (sign > 0)
    return of_bins(bins.values())

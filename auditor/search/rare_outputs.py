"""Searches for outputs that almost never occur, and that lose more than the common ones.

Runs whose noise is stretched, or pushed towards a high coupling weight, show which kinds of output
exist. A paving then makes each kind common, so that it can be judged and narrowed to the tail of
an entry. Successive halving keeps the best, and gradients move their pairs.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import CoupledRuns, rounding_of
from auditor.core.events import Axis, Entry, Event, cell_codes
from auditor.core.rounding import Rounding
from auditor.job import Job
from auditor.program.affine import is_affine
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.program.ir import Program
from auditor.program.noise import noise_rows
from auditor.program.paving import RAREST, Paver, Paving, can_pave, can_pave_both, shaving_work
from auditor.search.pairs import uphill
from auditor.search.partitions import coarse_axis, movement
from auditor.search.proposals import Proposal
from auditor.spec.claims import ApproxDP, EventClaim, PureDP
from auditor.spec.datasets import Dataset, Pair, changed_rows, columns, length, map_columns
from auditor.spec.records import Records

# With fewer planned runs, compiling the paver takes longer than the rest of the audit.
_LEAST_PLANNED, _USUAL_PLANNED = 1_000_000, 2_000_000
_MOST_ENTRIES, _FIRST_SEEDS, _MOST_PAIRS = 128, 3, 6
_BOXES, _NEARBY = 16, 3
_CELLS_WITH_CHAINS, _CHAINS, _SWEEPS = 48, 8, 14
# This is the largest logit of a uniform.
_FARTHEST = 18
# A slope under this share of the whole gradient may be sampling error.
_CLEAR = 0.06
_SURVEY_RUNS, _GENERATIONS = 1500, 5
# The first round is cut if the shaves of all its candidates would compute more numbers than this.
_WORK = 6_000_000
_TAILS = np.array([0.02, 0.06, 0.15, 0.3, 0.5, 0.7])
# A forecast allows for so many standard errors of luck, and rests on at least so many hits.
_CAUTION, _LEAST_HITS = 1.5, 5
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
        self._known_signs: dict[Hashable, np.ndarray] = {}

    def best(self, leader: Proposal, program: Program) -> RareOutput | None:
        job, pairs = self._job, self._pairs(leader)
        if not pairs:
            return None
        most = int(self._growth * min(_ROUNDS[0].kept, _WORK / shaving_work(program)))
        field = [*self._of_leader(leader)] if self._can_pave(leader.pair) else []
        for pair in pairs:
            uniforms = self._pushed(pair, int(_SURVEY_RUNS * self._growth))
            field += self._kinds(pair, uniforms, max(1, most // len(pairs)))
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
        screened = job.leads.screened.get((job.domain, type(job.runner)), [])
        seeds = itertools.islice(job.domain._seeds(job.runner.hints), _FIRST_SEEDS)
        tried = leader.pair, *(each for x in seeds for each in (x, x.reversed())), *screened
        pairs = {x.key: x for x in tried if job.domain._are_neighbours(x) and self._can_pave(x)}
        ceilings = {key: self._ceiling(pair) for key, pair in pairs.items()}
        if not pairs or 0 < _NEAR_CEILING * max(ceilings.values()) < leader.forecast:
            return []
        first, *others = pairs
        ranked = [first, *sorted(others, key=lambda key: -ceilings[key])]
        return [pairs[key] for key in ranked[: int(_MOST_PAIRS * self._growth)]]

    def _can_pave(self, pair: Pair) -> bool:
        return can_pave_both(self._runner.matching_programs(pair))

    def _program(self, dataset: Dataset) -> Program:
        program = self._runner.program(dataset)
        assert isinstance(program, Program)
        return program

    def _coupled(self, pair: Pair, uniforms: np.ndarray) -> CoupledRuns | None:
        """Couple runs on b's uniforms, if the same uniforms serve a too."""
        on_a, on_b = map(self._program, pair)
        if on_a.sites != on_b.sites or not self._runner.can_couple(pair):
            return None
        self._job.spend(2 * uniforms.shape[1])
        return self._runner.on_uniforms(uniforms).couple(pair, 0, uniforms.shape[1])

    def _run(self, dataset: Dataset, uniforms: np.ndarray) -> np.ndarray:
        self._job.spend(uniforms.shape[1])
        return self._runner.on_uniforms(uniforms).run(dataset, 0, uniforms.shape[1])

    def _signs(self, pair: Pair) -> np.ndarray:
        """Find for each of b's uniforms whether a high one raises the weight, or lowers it."""
        if pair.key not in self._known_signs:
            draws = noise_rows(self._program(pair.b))
            uniforms, slopes = self._rng.random((draws, 100 + 4 * draws)), np.zeros(draws)
            if coupled := self._coupled(pair, uniforms):
                logs = _logs(coupled.weights)
                slopes = np.linalg.lstsq(np.sign(uniforms - 0.5).T, logs - logs.mean())[0]
            is_clear = np.abs(slopes) > 0.15 * np.abs(slopes).max()
            self._known_signs[pair.key] = (np.sign(slopes) * is_clear)[:, None]
        return self._known_signs[pair.key]

    def _pushed(self, pair: Pair, runs: int) -> np.ndarray:
        """Draw uniforms for b. Most runs are stretched, or pushed towards high weights."""
        rng, signs = self._rng, self._signs(pair)
        sizes = [math.prod(site.noise_shape) for site in self._program(pair.b).sites]
        by_site = rng.choice([1, 1, 1, 3], (len(sizes), runs)).repeat(sizes, axis=0)
        stretches = by_site * rng.choice([1, 3, 10], runs)
        logits = rng.logistic(size=stretches.shape) * stretches
        is_pushed = (rng.random(runs) < 0.7) & (signs != 0)
        return expit(np.fmod(np.where(is_pushed, signs * np.abs(logits), logits), _FARTHEST))

    def _ceiling(self, pair: Pair) -> float:
        """Estimate the highest log weight, which no event's loss under the coupling exceeds."""
        signs = self._signs(pair)
        logits = np.where(signs, _FARTHEST / 2 * signs, self._rng.logistic(size=(len(signs), 32)))
        coupled = self._coupled(pair, expit(logits))
        return float(f"{_logs(coupled.weights).max():.2g}") if coupled else 0.0

    def _of_leader(self, leader: Proposal) -> Iterator[RareOutput]:
        event = leader.event.simplified()
        if all(isinstance(axis.statistic, Entry) for axis in event.axes):
            for cell in event.cells[:2]:
                own = _of_bins(zip(event.axes, cell, strict=True))
                yield RareOutput(0.0, leader.pair, own, origin=own)

    def _grid(self, pair: Pair, uniforms: np.ndarray) -> tuple[tuple[Axis, ...], np.ndarray]:
        """Cut the entries that the pair moves into a few bins each. Also give these runs on b."""
        on_a, on_b = (self._run(dataset, uniforms) for dataset in pair)
        rounding = rounding_of(self._runner, *pair)
        return tuple(
            coarse_axis(Entry(row), rounding.of(np.append(on_a[row], on_b[row]), row), on_a, on_b)
            for row in np.flatnonzero(movement(on_a, on_b, rounding)).tolist()
        ), on_b

    def _bred(self, pair: Pair, uniforms: np.ndarray) -> np.ndarray:
        """Split the runs in the rarest cells, and change some draws of each copy, several times."""
        rng, runs, (axes, on_b) = self._rng, uniforms.shape[1], self._grid(pair, uniforms)
        for _ in range(_GENERATIONS if axes else 0):
            _, cell, counts = np.unique(_codes(axes, on_b), return_inverse=True, return_counts=True)
            parents = uniforms[:, rng.choice(cell.size, runs, p=1 / counts[cell] / counts.size)]
            # Values that were kept exactly would recur, and be taken for atoms.
            parents += 1e-3 * parents * (1 - parents) * rng.normal(size=parents.shape)
            is_changed = rng.random(parents.shape) < rng.uniform(0, 0.4, runs)
            children = np.where(is_changed, self._pushed(pair, runs), parents)
            uniforms = np.hstack([uniforms, children])
            on_b = np.hstack([on_b, self._run(pair.b, children)])
        if not axes:
            return uniforms
        _, cell, counts = np.unique(_codes(axes, on_b), return_inverse=True, return_counts=True)
        return uniforms[:, np.argsort(rng.random(cell.size) * counts[cell])[:runs]]

    def _kinds(self, pair: Pair, uniforms: np.ndarray, most: int) -> list[RareOutput]:
        """List the cells with the highest weights, among those that these runs lead to.

        A run that was pushed weighs more than others in its cell, so short Markov chains first
        redraw what the cell leaves free.
        """
        if not self._signs(pair).any():
            return []
        uniforms = self._bred(pair, uniforms)
        (axes, on_b), coupled = self._grid(pair, uniforms), self._coupled(pair, uniforms)
        if not (axes and coupled):
            return []
        codes, first, cell = np.unique(_codes(axes, on_b), return_index=True, return_inverse=True)
        totals, counts = np.bincount(cell, _logs(coupled.weights)), np.bincount(cell)
        cells = np.argsort(-totals / (counts + 0.3), kind="stable")[:_CELLS_WITH_CHAINS]
        starts = [self._rng.choice(np.flatnonzero(cell == each), _CHAINS) for each in cells]
        chains = uniforms[:, np.concatenate(starts)]
        for _ in range(_SWEEPS):
            is_redrawn = self._rng.random(chains.shape) < max(0.15, 1 / len(chains))
            proposed = np.where(is_redrawn, self._rng.random(chains.shape), chains)
            stays = _codes(axes, self._run(pair.b, proposed)) == codes[cells].repeat(_CHAINS)
            chains = np.where(stays, proposed, chains)
        settled = self._coupled(pair, chains) or coupled
        scores = _logs(settled.weights).reshape(-1, _CHAINS).mean(axis=1)
        best = on_b[:, first[cells[np.argsort(-scores, kind="stable")[:most]]]]
        bins = np.array([axis.bins(best) for axis in axes])
        events = (_of_bins(zip(axes, own, strict=True)) for own in bins.T)
        return [RareOutput(0.0, pair, event, origin=event) for event in events]

    def _nearby(self, found: RareOutput, runs: int) -> list[RareOutput]:
        """List the kinds that an output turns into when a few of its draws are changed."""
        own = self._side(found, 1, runs).uniforms
        kinds = self._kinds(found.pair, np.hstack([own, self._pushed(found.pair, runs)]), _NEARBY)
        return [each._replace(steps=found.steps) for each in kinds]

    def _side(self, found: RareOutput, side: int, runs: int) -> _Side:
        """Draw runs in the paving on a or on b."""
        dataset = found.pair[side]
        program = self._program(dataset)
        cut = found.cut if program.sites == self._program(found.pair.b).sites else ()
        paving = Paver(program, dataset, found.event).paving(_BOXES, cut)
        uniforms = paving.draw(self._rng, runs)
        releases = self._run(dataset, uniforms)
        return _Side(paving, uniforms, releases, found.event.cell_of(releases) == 0)

    def _judged(self, found: RareOutput, runs: int) -> tuple[RareOutput, RareOutput]:
        """Forecast an output's bound. Also give the best of it and of its tails."""
        b = self._side(found, 1, runs)
        found = found._replace(cut=b.paving.cut)
        coupled = self._coupled(found.pair, b.uniforms) if b.is_inside.any() else None
        is_steady = coupled and _are_steady(coupled, found.event, b.is_inside)
        a = None if is_steady else self._side(found, 0, runs)
        seen = np.hstack([side.releases[:, side.is_inside] for side in (a, b) if side])
        tails = list(_tails(seen, rounding_of(self._runner, *found.pair)))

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
                ratios[on_a < _LEAST_HITS] = -np.inf
            if coupled:
                weights = coupled.weights * (in_b & masks(coupled.replayed))
                mean = weights.sum(axis=1) / hits
                spread = np.maximum((weights**2).sum(axis=1) / hits / mean**2 - 1, 0)
                traced = np.log(mean) - caution * np.sqrt((spread + spread[0] / hits) / hits)
                ratios = np.fmax(ratios, np.where(hits < _LEAST_HITS, -np.inf, traced))
        share = min((x.is_inside.mean() for x in (a, b) if x and x.paving.mass), default=0.0)
        forecasts = self._forecasts(log_q, ratios, share)
        own, best = found._replace(forecast=float(forecasts[0])), int(forecasts.argmax())
        if best == 0:
            return own, own
        event = _narrowed(found.event, *tails[best - 1])
        hoped = own._replace(forecast=float(forecasts[best]), event=event, steps=own.steps + 1)
        return own, max(own, hoped, key=_merit)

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


def _codes(axes: Sequence[Axis], releases: np.ndarray) -> np.ndarray:
    return cell_codes([axis.bins(releases) for axis in axes])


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


def _tails(releases: np.ndarray, rounding: Rounding) -> Iterator[tuple[int, int, float]]:
    """Yield tails of the entries that vary: a row, 1 for above or −1 for below, and an edge."""
    for row, values in enumerate(releases):
        values = np.sort(values[np.isfinite(values)])
        if values.size and values[0] < values[-1]:
            tolerance = rounding.of(values, row)
            for sign in (1, -1):
                for end in np.unique(values[::-sign][(_TAILS * values.size).astype(int)]):
                    yield row, sign, float(end - sign * tolerance.at(end))


def _of_bins(bins: Iterable[tuple[Axis, int]]) -> Event:
    """Make the event of one bin on each axis, with just the edges that it needs."""
    axes, cell = [], []
    for axis, number in bins:
        is_finite = 0 < number < axis.bin_count - 2
        edges = axis.edges[max(number - 2, 0) : number] if is_finite else axis.edges[:0]
        axes.append(replace(axis, edges=edges))
        cell.append(min(number, 2) if is_finite else max(0, number - axis.edges.size))
    return Event(tuple(axes), np.array([cell]), np.ones(1))


def _narrowed(event: Event, row: int, sign: int, edge: float) -> Event:
    """Keep the part of a cell in which one entry is above an edge, or else not above it."""
    bins = {axis.statistic: (axis, at) for axis, at in zip(event.axes, event.cells[0], strict=True)}
    axis, at = bins.get(Entry(row), (Axis(Entry(row), np.zeros(0)), 1))
    edges = np.insert(axis.edges, at - 1, edge)
    if np.all(np.diff(edges) > 0):
        bins[Entry(row)] = replace(axis, edges=edges), at + (sign > 0)
    return _of_bins(bins.values())


def _logs(weights: np.ndarray) -> np.ndarray:
    """Take logarithms, and give a weight of 0 the least of the others."""
    return np.log(np.maximum(weights, weights[weights > 0].min(initial=1.0)))

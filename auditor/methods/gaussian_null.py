"""Bounds the loss of rare events, for a pair whose b gives an exactly Gaussian release.

P_b(S) is then computed. P_a(S) needs only a lower bound, which any importance sampler gives, so on
a the model may be anything: subsampled, clipped and non-linear.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.decoded import EnclosingRunner
from auditor.backends.threads import parallel_map
from auditor.core.counts import curve_of
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Stepwise
from auditor.job import Finding, Job
from auditor.methods.base import Method
from auditor.methods.confirming import Doubling, Trial, confirm
from auditor.methods.histograms import Masses, of_cells
from auditor.methods.replay_intervals import Control, beside_rare_event, half_space
from auditor.methods.retrial import Kind, Retrial
from auditor.methods.sampling import sampled_bounds
from auditor.program.affine import is_affine
from auditor.program.gaussian_part import may_have_gaussian_part
from auditor.program.ir import Program
from auditor.program.noise import run_on, standard_noise
from auditor.program.survey import worthwhile_runs
from auditor.report.model import Fields
from auditor.search.event_data import event_as_data, name_of
from auditor.search.gaussian_null import NullLaw, fit_null, isolated_pairs
from auditor.stats.betting import Histogram, margin_in_nats, mean_lower_bound
from auditor.stats.tilting import HIGHEST, StepTilt

# Where the claim names no delta: minus the log probability of the rarest events that are tried.
_USUAL_RARITY = 20.0
_SHARES_OF_RARITY = np.array([0.0, 0.3, 0.55, 0.8])
_PILOT_RUNS, _MOST_RUNS = 2048, 4_000_000
_LEAST_HITS = 50
# Of a given number of runs. The search over all pairs gets the rest.
_SHARE_OF_RUNS = 0.5
# A bound that is this share of its estimate is not worth more runs.
_SETTLED = 0.99
# A replay stops sooner, at this share, if the estimate is within the claim.
_CLOSE = 0.9
# The control: its share of the runs and of the error rate, and the hits that it should get on b.
_SHARE_FOR_CONTROL, _CONTROL_HITS = 0.05, 2000
_CONTROL_BINS = 24
_FIRST_BATCHES = 4


class _Laws(NamedTuple):
    """These are the statistic's rough masses below the first threshold and above each."""

    thresholds: np.ndarray
    on_a: np.ndarray
    on_b: np.ndarray


class NullEvent(NamedTuple):
    """The event is that the statistic is above the threshold."""

    forecast: float
    null: NullLaw
    tilt: StepTilt
    threshold: float
    # An upper bound.
    log_probability_b: float
    # A rough one, to keep the weights within the histogram's range.
    probability_a: float
    control_edge: float
    laws: _Laws


class _Pilot(NamedTuple):
    """A pilot gives each threshold's estimated P_a, its error and its effective sample size."""

    seen: np.ndarray
    error: np.ndarray
    hits: np.ndarray
    # As in `_Laws`.
    masses: np.ndarray

    @classmethod
    def of(cls, runs: np.ndarray, thresholds: np.ndarray) -> "_Pilot":
        totals, weights = runs[:, np.argsort(-runs[0])]
        passing = np.searchsorted(-totals, -thresholds)
        sums, squares = (np.append(0.0, (weights**k).cumsum())[passing] for k in (1, 2))
        masses = np.bincount(np.searchsorted(thresholds, totals), weights, thresholds.size + 1)
        with np.errstate(all="ignore"):
            seen, hits = sums / totals.size, sums**2 / squares
            return cls(
                seen, seen * np.sqrt(1 / hits - 1 / totals.size + 1e-12), hits, masses / totals.size
            )

    def refutes(self, chances: np.ndarray) -> bool:
        is_off = np.abs(self.seen - chances) > 4.5 * self.error + 0.01 * self.seen
        return bool(np.any(is_off & (self.hits > _LEAST_HITS)))


class GaussianNull(Method[NullEvent]):
    """This method bounds a canary's loss against a dataset on which the release is Gaussian.

    Guarantee: finite-sample, at all looks together.
    Assumes: the Gaussian sites have keys of their own, and `program.dependence` showed that the
    statistic reads only entries which, on b, are affine in them.
    Source: importance sampling, whose weighted hits are non-negative with a mean of at most P_a(S).
    """

    chosen_by = ("auto", "trace")
    share = 0.2

    def applies(self) -> bool:
        """Leave out an affine release, which has methods of its own."""
        runner = self.job.runner
        self._inner = runner.inner if isinstance(runner, EnclosingRunner) else runner
        program = self._inner.typical_program
        if program is None or "trace" not in sampled_bounds(self.job):
            return False
        return may_have_gaussian_part(program) and not is_affine(program)

    @contextmanager
    def planned(self) -> Iterator[None]:
        """Plan the budget anew for the later methods, since the search sets runs aside."""
        yield
        if not self.ends_audit():
            self.job.budget.plan(self.job.runner)

    def search(self, error_rate: float) -> Sequence[NullEvent]:
        job, runner, budget = self.job, self._inner, self.job.budget
        assert isinstance(runner, CompiledRunner)
        fitting = job if runner is job.runner else replace(job, runner=runner)
        pairs = isolated_pairs(fitting, runner)
        job.pairs_tried = fitting.pairs_tried
        programs = runner.matching_programs(pairs[0]) if pairs else None
        if programs is None:
            return []
        runs = budget.set_aside(_SHARE_OF_RUNS, min(worthwhile_runs(programs[0]), _MOST_RUNS))
        self._last_run, null = budget.used + runs, fit_null(fitting, runner, pairs, runs // 5)
        if null and isinstance(job.runner, EnclosingRunner):
            null = _enclosed(null, job.runner)
        event = null and _propose(job, null, self._last_run - budget.used, error_rate)
        return [event] if event else []

    def confirm(self, witnesses: Sequence[NullEvent], errors: ErrorBudget) -> Iterator[Finding]:
        return self._tilted(witnesses[0], errors, _is_settled)

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        is_own = retrial.witness.kind is Kind.TILTED and self.applies()
        return self._tilted_again(retrial) if is_own else None

    def _tilted_again(self, retrial: Retrial) -> Iterator[Finding]:
        """Choose the tilt and its threshold anew, since they fit only one law of the noise."""

        def is_enough(found: Finding) -> bool:
            refutes, estimate = self.job.claim._is_refuted_by, found.estimate or 0.0
            is_close = found.lower > _CLOSE * estimate
            return refutes(found.lower) or (is_close and not refutes(estimate))

        retrial.count_common_event()
        with self.planned():
            for event in self.search(retrial.for_event.rate):
                yield from self._tilted(event, retrial.for_event, is_enough)
        retrial.require_rare_event()

    def _tilted(
        self, event: NullEvent, errors: ErrorBudget, is_enough: Callable[[Finding], bool]
    ) -> Iterator[Finding]:
        """With no budget given, the runs stop at a bound that `is_enough`."""
        budget = self.job.budget
        trial = _TiltedSteps(self.job, event, self._last_run - budget.used, errors)
        schedule = Doubling(
            _FIRST_BATCHES * trial.runs_per_unit,
            self._last_run - budget.used,
            lambda found: not budget.is_given and is_enough(found),
            time_share=0.7,
        )
        return (found for found in confirm(self.job, [trial], schedule) if found.lower > 0)

    def ends_audit(self) -> bool:
        return self.job.is_refuted and not self.job.budget.is_given


def _enclosed(null: NullLaw, runner: EnclosingRunner) -> NullLaw | None:
    """Score real runs by the least that their enclosures allow, which keeps P_b an upper bound."""
    on_a, statistic = runner.program(null.pair.a), runner.least(null.statistic)
    if not (isinstance(on_a, Program) and on_a.sites == null.on_a.sites):
        return None
    assert isinstance(statistic, Stepwise)
    return null._replace(on_a=on_a, statistic=statistic)


def _is_settled(found: Finding) -> bool:
    return found.lower > _SETTLED * (found.estimate or 0.0)


class _TiltedSteps(Trial):
    """This trial bounds the event's P_a from below. Its unit is a batch of tilted runs."""

    units_per_chunk = least_units = 1

    def __init__(self, job: Job, event: NullEvent, runs: int, errors: ErrorBudget) -> None:
        self._job, self._event, self._payoffs = job, event, Histogram()
        self._looks: dict[int, float] = {}
        statistic, self.runs_per_unit = event.null.statistic, event.null.runs_per_batch
        self._comparable = beside_rare_event(
            job,
            event.null.pair,
            half_space(statistic, event.control_edge, is_above=True),
            Control.along(statistic, _even_edges(event.laws)),
            _SHARE_FOR_CONTROL * runs,
            errors.take(_SHARE_FOR_CONTROL, "a common event"),
        )
        self._error_rate = errors.take(errors.share_left, "tilted runs").spend()

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        self._payoffs.counts += sum(parallel_map(self._tallied, chunks, self._job.jobs))

    def _tallied(self, seed: int, _: int) -> np.ndarray:
        event = self._event
        totals, weights = _tilted_runs(event.null, event.tilt, seed)
        return self._payoffs.tally((totals > event.threshold) * weights / event.probability_a)

    def look(self) -> Finding:
        job, event, payoffs = self._job, self._event, self._payoffs
        least = mean_lower_bound(payoffs.values, payoffs.counts, error_rate=self._error_rate)
        low, p = (min(1.0, mean * event.probability_a) for mean in (least, payoffs.mean))
        q = math.exp(event.log_probability_b)
        rare = half_space(event.null.statistic, event.threshold, is_above=True)
        evidence = {
            "event": event_as_data(rare, job.runner),
            "probability_a": p,
            "probability_b": q,
            "tilt": event.tilt.tilt,
        }
        lower, estimate = job.claim._loss_of_event(np.array([low, p]), np.full(2, q)).tolist()
        self._looks[round(payoffs.counts.sum())] = lower
        return Finding(
            "trace",
            "finite_sample",
            lower,
            estimate,
            None,
            event.null.pair,
            evidence | self._comparable,
            partial(curve_of, [[(low, q)]]),
            distributions=partial(_distributions, job, event, p),
            progress=dict(self._looks).copy,
        )


def _propose(job: Job, null: NullLaw, runs: int, error_rate: float) -> NullEvent | None:
    """Choose the threshold, and the tilt that confirms it best, from pilot runs at a few tilts."""
    claim = job.claim
    rarity = -math.log(claim._delta) if claim._delta else _USUAL_RARITY
    scores = null.statistic.scores.with_lattice(rarity + 2)
    null = null._replace(statistic=replace(null.statistic, scores=scores))
    thresholds = (np.arange(*scores.window) - 0.5) * scores.unit
    log_tails = scores.log_tails()
    # Moving every value by the rounding error changes the density of any tail by less than this.
    log_q = log_tails + 1e-3 + HIGHEST * math.sqrt(scores.rates.size) * null.rounding
    # P_a, if the statistic is the log likelihood ratio that it was fitted to be.
    masses = -np.diff(np.exp(log_tails), append=0.0)
    modelled = (masses * np.exp(thresholds + scores.unit / 2))[::-1].cumsum()[::-1]
    has_coin = np.isin(np.arange(scores.rates.size), null.coins.steps)
    size, pilots = null.runs_per_batch, dict[StepTilt, _Pilot]()
    batches = max(1, int(min(_PILOT_RUNS, runs / 25)) // size)
    for tilt in StepTilt.towards(scores, has_coin, rarity * _SHARES_OF_RARITY):
        if pilots and job.budget.is_late(0.6):
            break
        job.spend(batches * size)
        drawn = [_tilted_runs(null, tilt, job.fresh_seed()) for _ in range(batches)]
        pilots[tilt] = _Pilot.of(np.hstack(drawn), thresholds)
    # A pilot's luck can outweigh a small epsilon, so the model stands unless one refutes it.
    is_borne_out = not any(pilot.refutes(modelled) for pilot in pilots.values())
    on_b = np.clip(2 * _CONTROL_HITS / max(_SHARE_FOR_CONTROL * runs, 1), 0.05, 0.3)
    laws = _laws(thresholds, [*pilots.values()], log_tails)
    events, common = [], thresholds[np.argmax(log_tails < math.log(on_b))]
    for tilt, pilot in pilots.items():
        with np.errstate(all="ignore"):
            likely = pilot.seen - 2 * pilot.error
            likely = np.where(is_borne_out & (pilot.hits > _LEAST_HITS), modelled, likely)
            later = margin_in_nats(error_rate) * batches * size / (pilot.hits * 0.8 * runs)
            doubted = np.fmax(likely, 0.0) * np.fmax(1 - np.sqrt(2 * later) - later, 0.0)
        forecasts = claim._loss_of_event(doubted, np.exp(log_q))
        best = int(np.argmax(forecasts >= 0.998 * forecasts.max()))  # No rarer than it needs to be.
        if forecasts[best] > 0:
            found = thresholds[best], min(log_q[best], 0.0), pilot.seen[best], common
            forecast, (edge, log_b, on_a, usual) = float(forecasts[best]), map(float, found)
            events.append(NullEvent(forecast, null, tilt, edge, log_b, on_a, usual, laws))
    return max(events, key=lambda event: event.forecast, default=None)


def _laws(thresholds: np.ndarray, pilots: list[_Pilot], log_tails: np.ndarray) -> _Laws:
    """Average the pilots on a, weighing each in a cell by its effective hits beyond that cell."""
    trust = np.nan_to_num([np.append(each.hits[0], each.hits) for each in pilots]) + 1e-9
    on_a = np.average([each.masses for each in pilots], axis=0, weights=trust)
    return _Laws(thresholds, on_a, -np.diff(np.exp(log_tails), prepend=1.0, append=0.0))


def _even_edges(laws: _Laws) -> np.ndarray:
    """Choose thresholds that cut the runs of both datasets into bins of about equal size."""
    below = (laws.on_a + laws.on_b).cumsum()
    places = np.searchsorted(below, below[-1] * np.arange(1, _CONTROL_BINS) / _CONTROL_BINS)
    return np.unique(laws.thresholds.take(places, mode="clip"))


def _distributions(job: Job, event: NullEvent, probability_a: float) -> Fields:
    """Make the plot data. On a, the pilots give the shape, and the trial the event's mass."""
    thresholds, shape, on_b = event.laws
    inside = np.append(False, thresholds >= event.threshold)
    within, without = (shape * part / (shape @ part or 1.0) for part in (inside, ~inside))
    on_a = probability_a * within + (1 - probability_a) * without
    name = name_of(event.null.statistic, job.runner.widest_structure)
    return Fields(source="weighted", **of_cells(name, thresholds, Masses(on_a, on_b, inside)))


def _tilted_runs(null: NullLaw, tilt: StepTilt, seed: int) -> np.ndarray:
    """Return the statistic and the importance weight of a batch of runs on a.

    The slopes are orthonormal, so the steps' normals are independent of each other and of the rest
    of the noise. They are replaced by the tilt's, as are the coins, and all else keeps its law.
    """
    rng, runs = np.random.default_rng(seed), null.runs_per_batch
    noise = standard_noise(null.on_a, rng, runs)
    normals, coins, log_weights = tilt.draw(rng, runs)
    noise.normals[:] += null.slopes.T @ (normals - null.slopes @ noise.normals)
    null.coins.set(noise.uniforms, coins)
    totals = null.statistic(run_on(null.on_a, null.pair.a, noise))
    return np.array([np.nan_to_num(totals, nan=-np.inf), np.exp(log_weights.clip(max=40))])

"""Bounds a posterior's loss on one frozen pair, in each way that its release allows."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from auditor.core.counts import DELTAS
from auditor.core.error_budget import ErrorBudget
from auditor.errors import Inconclusive
from auditor.job import Finding, Job
from auditor.methods.plot_data import of_posteriors
from auditor.posterior import divergences, witnesses
from auditor.posterior.extremes import GROWING, HUGE, VAST, Peak
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.marginal import MarginalModel
from auditor.posterior.nodes import (
    UNSEEN_MODES,
    Nodes,
    caveats,
    typical_rounding,
    unreliable,
    worst_diagnostics,
)
from auditor.posterior.pairing import UNLIKE, Paired, paired
from auditor.posterior.recoverable import why_hidden
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.search import CandidatePair, Surrogate
from auditor.posterior.witnesses import highest_marginal_ratio
from auditor.report.model import Fields
from auditor.spec.claims import ApproxDP, EventClaim, PureDP
from auditor.spec.datasets import Pair, magnitude, map_columns, stacked
from auditor.spec.record_types import FAR
from auditor.stats.intervals import Bounds

# A pair has at most this many bounds, counting those of its curve as one.
_BOUNDS = 8
_GROWTH = 1.2
# Draws follow a tail to a tenth of δ, but within these chances.
_RARITIES = 1e-13, 1e-6

_GROWING_WITH_DATA = "the loss was still growing with the size of the records, which have no bound"
_NO_TAILS = "the chains show no event rarer than about 1 in 100, so a loss in the tails is missed"
_HIDDEN = (
    "the ratio of the two posteriors is not the release's own, because {} ({}), so the loss was "
    "bounded through {}; the bound may be loose"
)


def _no_curve() -> tuple[float, ...]:
    return (0.0,) * len(DELTAS)


class Confirmation:
    """A confirmation raises `best` to what one pair shows. If a needed one fails, none passes."""

    def __init__(
        self,
        job: Job,
        guess: CandidatePair,
        errors: ErrorBudget,
        best: Finding | None,
        *,
        is_needed: bool,
    ) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._runner, self._guess, self._is_needed = job, job.runner, guess, is_needed
        self._pair, self._draws = guess.pair, job.runner.setting.draws
        self._stacks = Pair(*(stacked([dataset]) for dataset in guess.pair))
        self._density = job.runner.density(guess.pair.a)
        self.best, self._errors = best, errors
        # Only the reported finding's curve is ever worked out.
        self._curve_rate = self._spend(1, "the curve") / len(DELTAS)
        self.has_failed_diagnostics = False
        self._both: Paired | None = None
        self._caveats: tuple[str, ...] = ()
        self._notes = (_GROWING_WITH_DATA,) if self._grows_with_data() else ()

    def _spend(self, bounds: int, purpose: str) -> float:
        return self._errors.take(bounds / _BOUNDS, purpose).spend(bounds)

    @property
    def _is_refuted(self) -> bool:
        return self.best is not None and self._job.claim._is_refuted_by(self.best.lower)

    def _grows_with_data(self) -> bool:
        """Say whether a large loss on the farthest records falls when they are pulled in."""
        if max(map(magnitude, self._pair)) < FAR or not self._guess.loss > 100:
            return False

        def pulled_in(column: np.ndarray) -> np.ndarray:
            return np.where(np.abs(column) >= FAR, column / 2, column).astype(column.dtype)

        nearer = Pair(*(map_columns(pulled_in, dataset) for dataset in self._pair))
        surrogate = Surrogate(self._runner, self._job.claim, np.random.default_rng(0))
        losses = [surrogate.both_ways([pair])[0].loss for pair in (self._pair, nearer)]
        return losses[0] > _GROWTH * losses[1] or losses[0] > VAST

    def stages(self) -> Iterator[Finding | None]:
        """Yield `best` before the slow integration, and again at the end."""
        runner, is_pure = self._runner, isinstance(self._job.claim, PureDP)
        peaks = None
        is_endless = runner.model(self._pair.a).structure != runner.model(self._pair.b).structure
        if is_endless:
            evidence = witnesses.of_structure(runner, self._pair)
            self._keep("exact", math.inf, math.inf, self._pair, evidence)
        elif is_pure and runner.shares_values(self._pair) and self._density.revealed.all():
            peaks = self._by_range()
            is_endless = any(peak.is_growing[0] or peak.ratio[0] > HUGE for peak in peaks)
        yield self.best
        if not (is_endless and self._is_refuted) and (both := self._integrated()):
            self._by_integrals(both, peaks)
        yield self.best

    def _by_integrals(self, both: Paired, peaks: list[Peak] | None) -> None:
        if both.channel:
            return self._by_channel(both)
        if peaks:
            for way, peak in zip((both, both.reversed()), peaks, strict=True):
                self._by_peak(way, peak)
        elif both.reveals_all:
            for way in (both, both.reversed()):
                self._by_nodes(way)
        elif isinstance(self._job.claim, PureDP) and both.laws:
            self._by_marginals(both)
        if not both.is_one_to_one:
            self._by_cells(both)
        return None

    def _keep(
        self,
        guarantee: str,
        lower: float,
        estimate: float,
        pair: Pair,
        evidence: dict[str, Any],
        **more: Any,
    ) -> None:
        job, lower = self._job, max(float(lower), 0.0)
        notes = more.pop("notes", ()) + (self._notes if lower > 100 else ())
        if guarantee != "exact":
            notes += (*self._caveats, UNSEEN_MODES)
        # Half the range says nothing of any δ above 0.
        zeros = (lower if isinstance(job.claim, PureDP) else 0.0, *[0.0] * (len(DELTAS) - 1))
        more = {"curve": lambda: zeros, "upper": None} | more
        finding = Finding(
            "posterior",
            guarantee,
            lower,
            max(float(estimate), lower),
            pair=pair,
            evidence=evidence,
            notes=notes,
            distributions=partial(self._distributions, pair, evidence["event"]),
            **more,
        )
        earlier = self.best
        if earlier is None or (
            lower > earlier.lower and (earlier.could_refute or job.claim._is_refuted_by(lower))
        ):
            self.best = finding

    def _distributions(self, pair: Pair, event: dict[str, Any]) -> Fields | None:
        """Return the plot data, unless a bound ended the audit before any integration."""
        if self._both is None or self._both.channel:
            return None
        return of_posteriors(self._both if pair.a is self._pair.a else self._both.reversed(), event)

    def _by_range(self) -> list[Peak]:
        """Bound ε by half the range of the log density ratio, in which the normalisers cancel."""
        pairs, stacks = (self._pair, self._pair.reversed()), (self._stacks, self._stacks.reversed())
        starts = None if self._guess.point is None else self._guess.point[None], None
        peaks = [
            self._runner.ratio_maximiser(pair).highest(
                *stack, fit, self._job.rng, steps=80, earlier=start
            )
            for pair, stack, fit, start in zip(pairs, stacks, self._guess.fits, starts, strict=True)
        ]
        ratios = [float(peak.ratio[0]) for peak in peaks]
        if math.inf in ratios:
            side = ratios.index(math.inf)
            evidence = witnesses.of_support(self._density, peaks[side].values[0])
            self._keep("exact", math.inf, math.inf, pairs[side], evidence)
        elif all(map(math.isfinite, ratios)):
            self._by_ends(peaks)
        return peaks

    def _by_ends(self, peaks: list[Peak]) -> None:
        half = self._draws * sum(float(peak.ratio[0]) for peak in peaks) / 2
        top = half + self._draws * sum(map(self._rounding, peaks)) / 2
        evidence = witnesses.of_range(self._density, *(peak.values[0] for peak in peaks))
        evidence["interval"] = [max(half, 0.0), max(top, 0.0)]
        notes = (GROWING,) * (half > VAST or any(peak.is_growing[0] for peak in peaks))
        guarantee = "asymptotic" if isinstance(self._density.model, MarginalModel) else "exact"
        self._keep(guarantee, half, half, self._pair, evidence, notes=notes)

    def _rounding(self, peak: Peak) -> float:
        """Return how far the true log ratio at a peak may lie above the certified one."""
        sides = zip(map(self._runner.density, self._pair), self._stacks, strict=True)
        return 2 * sum(density.errors(peak.values[None], stack).item() for density, stack in sides)

    def _integrated(self) -> Paired | None:
        job, nodes = self._job, list[Nodes]()
        integrators = [self._runner.integrator(dataset) for dataset in self._pair]
        most_runs = job.budget.left / (2 if self._density.is_one_to_one else 4)
        needed = max(integrator.least_careful_runs for integrator in integrators)
        if job.budget.left < 2 * needed:
            self._give_up(job.budget.shortfall(4 * needed, "integrating a pair"))
            return None
        for integrator, stack in zip(integrators, self._stacks, strict=True):
            targets = integrator.density.targets(stack)
            nodes.append(integrator.careful(targets, job.rng, most_runs, job.budget.is_late))
            job.spend(nodes[-1].runs)
            self._runner.require_one_mode(nodes[-1].reports)
            if nodes[-1].reports[0].is_hopeless:
                break
        self._diagnostics = worst_diagnostics([each.reports[0] for each in nodes])
        job.posteriors |= {
            id(dataset): (dataset, each) for dataset, each in zip(self._pair, nodes, strict=False)
        }
        if failure := next(filter(None, (each.reports[0].failure for each in nodes)), None):
            self._unreliable(f"on the worst pair found, {failure}", nodes)
            return None
        self._caveats = tuple(caveats([each.reports[0] for each in nodes]))
        both = self._both = paired(self._runner, self._stacks, nodes[0], nodes[1], job.rng)
        if both.laws is None:
            return both
        rounding = sum(
            map(typical_rounding, (each.density for each in integrators), nodes, self._stacks)
        )
        return both._replace(laws=both.laws._replace(slack=both.laws.slack + rounding))

    def _unreliable(self, reason: str, nodes: list[Nodes]) -> None:
        """Give up on failed diagnostics, and show what the draws say if nothing else is known."""
        job, estimate, self.has_failed_diagnostics = self._job, math.nan, True
        if self.best is None and not nodes[-1].reports[0].is_hopeless:
            with np.errstate(all="ignore"), suppress(Inconclusive, np.linalg.LinAlgError):
                both = paired(self._runner, self._stacks, nodes[0], nodes[1], job.rng)
                estimate = float(both.loss(job.claim, None, job.rng).estimate[0])
        shown: dict[str, Any] = {}
        if 0 <= estimate < VAST:
            reason, shown = unreliable(estimate, reason), {"is_unreliable": True}
            shown["estimate"] = estimate
        self._give_up(reason, diagnostics=self._diagnostics, **shown)

    def _give_up(self, reason: str, **more: Any) -> None:
        best = self.best or Finding(
            "posterior",
            "asymptotic",
            0.0,
            None,
            None,
            self._pair,
            witnesses.of_nothing(),
            _no_curve,
        )
        if self._is_needed and best.could_refute and not self._is_refuted:
            self.best = replace(best, could_refute=False, notes=(reason, *best.notes), **more)

    def _found(self, both: Paired, bounds: Bounds, evidence: dict[str, Any], *notes: str) -> None:
        """Keep an asymptotic bound on the loss in the direction of `both`."""
        lower, estimate, upper = (float(np.ravel(side)[0]) for side in bounds)
        if math.isnan(lower):
            return self._give_up("the two posteriors are too far apart to compare")
        rate, is_pure = self._curve_rate, isinstance(self._job.claim, PureDP)

        def curve() -> tuple[float, ...]:
            if both.channel or (both.laws and both.laws.has_tail):
                rng = np.random.default_rng(0)
                ends = (both.loss(ApproxDP(0, delta), rate, rng).lower[0] for delta in DELTAS[1:])
                shown = np.maximum.accumulate(np.nan_to_num([*ends])[::-1])[::-1].tolist()
                return max(shown[0], lower if is_pure else 0.0), *shown
            laws = both.laws if both.reveals_all else None
            partition = divergences.by_ratio(laws, 0) if laws else both.partition(0)
            each = [
                divergences.on_cells(partition, ApproxDP(0, delta), self._draws, rate)
                for delta in DELTAS
            ]
            found = Bounds.of_each(each)
            lowers = (
                divergences.widened(found, both.laws, self._draws, rate) if both.laws else found
            ).lower
            return max(float(lowers[0]), lower if is_pure else 0.0), *map(float, lowers[1:])

        pair = self._pair if both.stacks.a is self._stacks.a else self._pair.reversed()
        known = upper if math.isfinite(upper) else None
        more = {"upper": known, "curve": curve, "notes": notes, "diagnostics": self._diagnostics}
        return self._keep("asymptotic", lower, estimate, pair, evidence, **more)

    def _by_peak(self, way: Paired, peak: Peak) -> None:
        assert way.laws is not None
        offset = divergences.log_normaliser_ratio(way.laws, self._spend(2, "the normalisers"))
        ruled_out = way.laws.values[(way.laws.log_q == -np.inf) & (way.laws.log_p > -np.inf)]
        if len(ruled_out):
            evidence = witnesses.of_support(self._density, ruled_out[0])
            self._found(way, Bounds(*np.full((3, 1), np.inf)), evidence)
        elif np.isfinite(peak.ratio[0]):
            bounds = divergences.at_peak(peak.ratio, offset, self._draws)
            top = self._draws * float(peak.ratio[0] + self._rounding(peak) - offset.lower[0])
            evidence = witnesses.of_peak(self._density, peak.values[0])
            evidence["interval"] = [float(bounds.lower[0]), max(top, 0.0)]
            self._found(way, bounds, evidence, *[GROWING] * bool(peak.is_growing[0]))

    def _by_nodes(self, way: Paired) -> None:
        assert way.laws is not None
        rate, claim = self._spend(2, "the nodes"), self._job.claim
        if not (claim._is_mean or self._job.budget.is_overdue()) and isinstance(claim, EventClaim):
            way = way.with_tail(np.clip(claim._delta / 10, *_RARITIES), self._job.rng)
        assert way.laws is not None
        bounds = divergences.on_nodes(way.laws, claim, self._draws, rate)
        is_blind = way.laws.are_draws and not way.laws.has_tail and bounds.upper[0] == np.inf
        evidence = witnesses.of_ratio(way.laws, claim, self._draws)
        if not way.is_one_to_one:
            bounds = bounds._replace(upper=bounds.upper + np.inf)
        self._found(way, bounds, evidence, *[_NO_TAILS] * bool(is_blind))

    def _by_channel(self, both: Paired) -> None:
        channel, claim, laws = both.channel, self._job.claim, both.laws
        assert channel is not None
        if laws is None:
            return self._give_up(UNLIKE)
        notes = channel.notes_for(claim)
        try:
            for way in (both, both.reversed()):
                bounds = way.loss(claim, self._spend(3, "the release's law"), self._job.rng)
                self._found(way, bounds, witnesses.of_law(channel.name), *notes)
        except Inconclusive as reason:
            return self._give_up(str(reason))
        detectable_loss = channel.detectable_loss(claim, self._draws, is_careful=True)
        return None if claim._is_refuted_by(detectable_loss) else self._too_weak(detectable_loss)

    def _too_weak(self, detectable_loss: float) -> None:
        self._give_up(
            f"this release can show a loss of at most {detectable_loss:.2g}: "
            "audit at a smaller claim"
        )

    def _by_marginals(self, both: Paired) -> None:
        ways = zip(
            (both, both.reversed()), (self._pair, self._pair.reversed()), (1, -1), strict=True
        )
        for way, pair, step in ways:
            assert way.laws is not None
            a, b = self._guess.fits[::step]
            rate = self._spend(2, "a marginal density and the normalisers")
            if found := highest_marginal_ratio(self._job, pair, (a, b), rate):
                offset = divergences.log_normaliser_ratio(way.laws, rate)
                evidence = witnesses.of_peak(self._density, found.values)
                notes = (
                    (GROWING,) if found.is_growing else (self._on_hidden("its marginal density"),)
                )
                self._found(
                    way,
                    divergences.at_peak(np.array([found.lower]), offset, self._draws),
                    evidence,
                    *notes,
                )

    def _on_hidden(self, means: str) -> str:
        mechanism = self._runner.setting.mechanism
        cause = why_hidden(self._density.model, mechanism.file) or UNLIKE
        return _HIDDEN.format(cause, mechanism.location, means)

    def _by_cells(self, both: Paired) -> None:
        are_apart = False
        for way in (both, both.reversed()):
            partition, claim = way.partition(0), self._job.claim
            evidence = witnesses.of_cells(partition, claim, self._density.model.structure)
            bounds = way.on_cells(claim, self._spend(1, "a partition"), [partition])
            self._found(way, bounds, evidence, self._on_hidden("a partition of its likely values"))
            are_apart |= partition.table.is_saturated
        if are_apart:
            self._give_up(
                "some likely outputs on one dataset were never seen on the other, so the loss may "
                "be far higher than can be shown: look for data that are released beside the draw"
            )
            return
        has_marginal = isinstance(claim, PureDP) and both.laws and self._density.revealed_free.any()
        detectable_loss = divergences.detectable_loss_of_cells(
            claim, self._draws, partition.table.unseen
        )
        if not (both.reveals_all or has_marginal or claim._is_refuted_by(detectable_loss)):
            self._too_weak(detectable_loss)


class Recheck(Confirmation):
    """A recheck measures a stored event.

    Guarantee: that of `Confirmation`, whose bounds hold at any point and in either direction.
    """

    def __init__(self, job: Job, pair: Pair, errors: ErrorBudget) -> None:
        nowhere = Gaussians.standard(1, 0)
        super().__init__(
            job, CandidatePair(0.0, pair, (nowhere, nowhere)), errors, None, is_needed=True
        )

    def measure(self, event: Mapping[str, Any]) -> Finding | None:
        """Give None if the event is a fitted one, or means nothing for this model."""
        runner, (a, b) = self._runner, self._pair
        if runner.model(a).structure != runner.model(b).structure:
            return None
        if not (runner.shares_values(self._pair) and self._density.is_one_to_one):
            return None
        if "near" in event and isinstance(self._job.claim, PureDP):
            self._at_points(event)
        elif [axis["kind"] for axis in event.get("axes", ())] == ["log_ratio"] and (
            both := self._integrated()
        ):
            self._by_nodes(both)
        return self.best

    def _at_points(self, event: Mapping[str, Any]) -> None:
        highest = self._peak(event["near"], self._pair, self._stacks)
        if highest and "or_near" in event:
            if lowest := self._peak(
                event["or_near"], self._pair.reversed(), self._stacks.reversed()
            ):
                self._by_ends([highest, lowest])
        elif highest and (both := self._integrated()):
            self._by_peak(both, highest)

    def _peak(self, point: dict[str, Any], pair: Pair, stacks: Pair) -> Peak | None:
        """Return the certified log ratio at a point, if it is inside both supports."""
        values = witnesses.values_at(self._density, point)
        if values is None:
            return None
        a, b = zip(map(self._runner.density, pair), stacks, strict=True)
        on_a, on_b = (
            density.at_values(values[None, None], stack).item() for density, stack in (a, b)
        )
        peak = Peak(np.array([on_a - on_b]), values[None], values[None], np.zeros(1, bool))
        peak.ratio[0] -= self._rounding(peak) / 2
        return peak if np.isfinite(peak.ratio[0]) else None

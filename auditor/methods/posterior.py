"""Bounds the loss of a draw from a posterior that has continuous latents.

Bounds a posterior's loss on one frozen pair, in each way that its release allows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from auditor.core.counts import DELTAS
from auditor.core.error_budget import ErrorBudget
from auditor.errors import AuditError, NotApplicable
from auditor.job import Finding, Job
from auditor.methods.base import Method
from auditor.methods.plot_data import of_posteriors
from auditor.posterior import divergences, witnesses
from auditor.posterior.density import Density
from auditor.posterior.extremes import GROWING, Peak
from auditor.posterior.nodes import (
    UNDEFINED,
    UNSEEN_MODES,
    Nodes,
    typical_rounding,
    worst_diagnostics,
)
from auditor.posterior.pairing import Paired, paired
from auditor.posterior.recoverable import why_hidden
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.search import Guess, Search, Surrogate
from auditor.posterior.witnesses import highest_marginal_ratio
from auditor.report.model import Fields
from auditor.spec.claims import ApproxDP, Claim, KLPrivacy, PureDP
from auditor.spec.datasets import Pair, magnitude, map_columns, stacked
from auditor.spec.record_types import FAR
from auditor.stats.intervals import Bounds

# A pair has at most this many bounds, counting those of its curve as one.
_BOUNDS = 8
# A loss that only the limits of floats can have kept finite.
_VAST = 1e30
_GROWTH = 1.2

_GROWING_WITH_DATA = "the loss was still growing with the size of the records, which have no bound"
_NO_TAILS = "the chains show no event rarer than about 1 in 100, so a loss in the tails is missed"
_HIDDEN = (
    "the ratio of the two posteriors is not the release's own, because {} ({}), so the loss was "
    "bounded through {}; the bound may be loose"
)
_UNLIKE = "its latents, or the function of them that it releases, differ between the two datasets"


def _no_curve() -> tuple[float, ...]:
    return (0.0,) * len(DELTAS)


class Confirmation:
    """Raises `best` to what this pair shows. If a needed pair fails, nothing can pass."""

    def __init__(
        self, job: Job, guess: Guess, errors: ErrorBudget, best: Finding | None, *, is_needed: bool
    ) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._runner, self._guess, self._is_needed = job, job.runner, guess, is_needed
        self._pair, self._draws = guess.pair, job.runner.setting.draws
        self._stacks = Pair(*(stacked([dataset]) for dataset in guess.pair))
        self._density = job.runner.density(guess.pair.a)
        self.best, self._errors = best, errors
        # Only the reported finding's curve is ever worked out.
        self._curve_rate = self._spend(1, "the curve") / len(DELTAS)
        self._both: Paired | None = None
        self._notes = (_GROWING_WITH_DATA,) if self._grows_with_data() else ()

    def _spend(self, bounds: int, purpose: str) -> float:
        return self._errors.take(bounds / _BOUNDS, purpose).spend(bounds)

    @property
    def _is_refuted(self) -> bool:
        return self.best is not None and self._job.claim._is_refuted_by(self.best.lower)

    def _grows_with_data(self) -> bool:
        """Whether a large loss on the farthest records falls when they are pulled in."""
        if max(map(magnitude, self._pair)) < FAR or not self._guess.loss > 100:
            return False

        def pulled_in(column: np.ndarray) -> np.ndarray:
            return np.where(np.abs(column) >= FAR, column / 2, column).astype(column.dtype)

        nearer = Pair(*(map_columns(pulled_in, dataset) for dataset in self._pair))
        surrogate = Surrogate(self._runner, self._job.claim, np.random.default_rng(0))
        losses = [surrogate.both_ways([pair])[0].loss for pair in (self._pair, nearer)]
        return losses[0] > _GROWTH * losses[1] or losses[0] > _VAST

    def stages(self) -> Iterator[Finding | None]:
        """Yield `best` before the slow integration, and again at the end."""
        runner, is_pure = self._runner, isinstance(self._job.claim, PureDP)
        peaks, is_endless = (
            None,
            runner.model(self._pair.a).structure != runner.model(self._pair.b).structure,
        )
        if is_endless:
            evidence = witnesses.of_structure(runner, self._pair)
            self._keep("exact", math.inf, math.inf, self._pair, evidence)
        elif is_pure and runner.shares_values(self._pair) and self._density.revealed.all():
            peaks = self._by_range()
            is_endless = any(peak.is_growing[0] or peak.ratio[0] == np.inf for peak in peaks)
        yield self.best
        if not (is_endless and self._is_refuted) and (both := self._integrated()):
            self._by_integrals(both, peaks)
        yield self.best

    def _by_integrals(self, both: Paired, peaks: list[Peak] | None) -> None:
        if peaks:
            for way, peak in zip((both, both.reversed()), peaks, strict=True):
                self._by_peak(way, peak)
        elif both.reveals_all:
            for way in (both, both.reversed()):
                self._by_nodes(way)
        elif isinstance(self._job.claim, PureDP) and both.laws:
            self._by_marginals(both)
        if not both.is_whole:
            self._by_cells(both)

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
        notes = (
            more.pop("notes", ())
            + self._notes * (lower > 100)
            + (UNSEEN_MODES,) * (guarantee != "exact")
        )
        # Half the range says nothing of any δ above 0.
        zeros = (lower * isinstance(job.claim, PureDP), *[0.0] * (len(DELTAS) - 1))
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
        """A bound from the log ratio alone may have ended the audit before any integration."""
        if self._both is None:
            return None
        return of_posteriors(self._both if pair.a is self._pair.a else self._both.reversed(), event)

    def _by_range(self) -> list[Peak]:
        """Normalisers cancel in the range, and one direction's loss is at least half of it."""
        pairs, stacks = (self._pair, self._pair.reversed()), (self._stacks, self._stacks.reversed())
        starts = None if self._guess.point is None else self._guess.point[None], None
        peaks = [
            self._runner.climber(pair).highest(*stack, fit, self._job.rng, steps=80, earlier=start)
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
        notes = (GROWING,) * (half > _VAST or any(peak.is_growing[0] for peak in peaks))
        self._keep("exact", half, half, self._pair, evidence, notes=notes)

    def _rounding(self, peak: Peak) -> float:
        """How far the true log ratio at a peak may lie above the certified one."""
        sides = zip(map(self._runner.density, self._pair), self._stacks, strict=True)
        return 2 * sum(density.errors(peak.values[None], stack).item() for density, stack in sides)

    def _integrated(self) -> Paired | None:
        job, nodes = self._job, list[Nodes]()
        integrators = [self._runner.integrator(dataset) for dataset in self._pair]
        most_runs = job.budget.left / (2 if self._density.is_whole else 4)
        needed = max(integrator.least_careful_runs for integrator in integrators)
        if job.budget.left < 2 * needed:
            self._give_up(f"integrating a pair takes {2 * needed:,} runs: raise --samples")
            return None
        for integrator, stack in zip(integrators, self._stacks, strict=True):
            targets = integrator.density.targets(stack)
            nodes.append(integrator.careful(targets, job.rng, most_runs, job.budget.is_overdue))
            job.spend(nodes[-1].runs)
        self._diagnostics = worst_diagnostics([each.accounts[0] for each in nodes])
        job.posteriors |= {
            id(dataset): (dataset, each) for dataset, each in zip(self._pair, nodes, strict=True)
        }
        if trouble := next(filter(None, (each.accounts[0].trouble for each in nodes)), None):
            self._give_up(f"on the worst pair found, {trouble}", diagnostics=self._diagnostics)
            return None
        both = self._both = paired(self._runner, self._stacks, nodes[0], nodes[1], job.rng)
        if both.laws is None:
            return both
        rounding = sum(
            map(typical_rounding, (each.density for each in integrators), nodes, self._stacks)
        )
        return both._replace(laws=both.laws._replace(slack=both.laws.slack + rounding))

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
        """`both` is in the direction of the loss."""
        lower, estimate, upper = (float(np.ravel(side)[0]) for side in bounds)
        if math.isnan(lower):
            return self._give_up("the two posteriors are too far apart to compare")
        rate, is_pure = self._curve_rate, isinstance(self._job.claim, PureDP)

        def curve() -> tuple[float, ...]:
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
            return max(float(lowers[0]), lower * is_pure), *map(float, lowers[1:])

        pair = self._pair if both.stacks.a is self._stacks.a else self._pair.reversed()
        known = upper if both.is_whole and math.isfinite(upper) else None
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
        rate = self._spend(2, "the nodes")
        bounds = divergences.on_nodes(way.laws, self._job.claim, self._draws, rate)
        is_blind = way.laws.are_draws and bounds.upper[0] == np.inf
        evidence = witnesses.of_ratio(way.laws, self._job.claim, self._draws)
        self._found(way, bounds, evidence, *[_NO_TAILS] * bool(is_blind))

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
        cause = why_hidden(self._density.model, mechanism.file) or _UNLIKE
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
            self._give_up(
                f"this release can show a loss of at most {detectable_loss:.2g}: "
                "audit at a smaller claim"
            )


OBSERVES_NOTHING = "it observes nothing (it has no obs= or factor site)"
_MOST_WITNESSES = 3
_SHARE_FOR_SEARCH = 0.25
# As a multiple of the claim, and what the best of many noisy cells shows when there is no loss.
_SUSPECT, _NOISE = 1.5, 0.5


class Posterior(Method[Guess]):
    """Searches on sketches of the posteriors, and integrates the worst few pairs with care.

    Guarantee: exact where the bound is half the range of the log density ratio. Otherwise
    asymptotic: it allows for the error of quadrature or MCMC, as replicates show it.
    Assumes: those found all of the posterior's modes. The search only chooses the pairs.
    """

    chosen_by = ("auto", "posterior")

    def applies(self) -> bool:
        if isinstance(self.job.runner, PosteriorRunner):
            return not self.job.runner.is_finite
        if self.job.method == "posterior":
            raise NotApplicable(OBSERVES_NOTHING)
        return False

    def search(self, error_rate: float) -> Sequence[Guess]:
        """Find the worst pair for each aim, which a pass needs, and then any close runners-up."""
        job, runner = self.job, self.job.runner
        assert isinstance(runner, PosteriorRunner)
        aims = _aims(job.claim, runner.density(job.domain._typical()))
        most_runs = _SHARE_FOR_SEARCH * job.budget.left / len(aims)
        found = [Search(job, aim, most_runs, job.effort / len(aims)).worst() for aim in aims]
        if job.pairs_tried and not any(found):
            raise AuditError(
                f"{runner.setting.mechanism.name} has no posterior: {UNDEFINED}. Check that the "
                "domain lies in the support of the observed sites.",
                runner.setting.mechanism.location,
            )
        leaders = [guesses[0] for guesses in found if guesses]
        runners_up = [g for each in found for g in each[1:2] if g.loss > 0.9 * each[0].loss]
        self._needed = len(leaders)
        return [*leaders, *runners_up][:_MOST_WITNESSES]

    def confirm(self, witnesses: Sequence[Guess], errors: ErrorBudget) -> Iterator[Finding]:
        job, best = self.job, None
        shares = errors.split(_MOST_WITNESSES, "a pair")
        for number, (guess, own) in enumerate(zip(witnesses, shares, strict=False)):
            is_needed = number < self._needed
            if number and (job.budget.is_late() or (job.is_refuted and not is_needed)):
                break
            confirmation = Confirmation(job, guess, own, best, is_needed=is_needed)
            yield from filter(None, confirmation.stages())
            best = confirmation.best
        if best:
            yield _doubting_a_noisy_pass(job.claim, best)


def _doubting_a_noisy_pass(claim: Claim, found: Finding) -> Finding:
    """Allow no pass where the draws point far past the claim, and only their error hides it."""
    estimate = found.estimate or 0.0
    is_pass = found.could_refute and not claim._is_refuted_by(found.lower)
    is_suspect = claim._claimed and estimate > _SUSPECT * claim._claimed + _NOISE
    if not (is_pass and is_suspect and found.guarantee == "asymptotic"):
        return found
    note = (
        f"the loss on this pair is estimated at {estimate:.3g}, well above the claim, but the "
        "draws are too few to confirm it: lower --confidence, or audit a smaller model"
    )
    return replace(found, could_refute=False, notes=(note, *found.notes))


def _aims(claim: Claim, density: Density) -> list[Claim | None]:
    """What to search for: a loss of the joint posterior, or with None a move of the release."""
    is_pure = isinstance(claim, PureDP)
    # In more dimensions, the search's few nodes do not reach into the tails.
    joint = claim if is_pure or density.dimension <= 2 else KLPrivacy(0)
    is_telling = density.revealed.all() or (is_pure and density.revealed.any())
    return [*[joint] * bool(is_telling), *[None] * (not density.is_whole)]

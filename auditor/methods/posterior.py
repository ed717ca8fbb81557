"""Bounds the loss of a draw from a posterior that has continuous latents."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from auditor.core.error_budget import ErrorBudget
from auditor.errors import AuditError, NotApplicable
from auditor.job import Finding
from auditor.methods.base import Method
from auditor.methods.posterior_pair import Confirmation, Recheck
from auditor.methods.retrial import CANNOT_BE_MEASURED, Retrial, Shown
from auditor.posterior.density import Density
from auditor.posterior.nodes import (
    UNDEFINED,
)
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.search import MILDER, CandidatePair, Search, Surrogate, milder
from auditor.spec.claims import Claim, KLPrivacy, PureDP

OBSERVES_NOTHING = "it observes nothing (it has no obs= or factor site)"
_MOST_WITNESSES = 3
_SHARE_FOR_SEARCH = 0.25
# As a multiple of the claim, and what the best of many noisy cells shows when there is no loss.
_SUSPECT, _NOISE = 1.5, 0.5


class Posterior(Method[CandidatePair]):
    """This method searches on rough posteriors, and integrates the worst few pairs with care.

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

    def search(self, error_rate: float) -> Sequence[CandidatePair]:
        """Find the worst pair for each aim, which a pass needs, and then any close runners-up."""
        job, runner = self.job, self.job.runner
        assert isinstance(runner, PosteriorRunner)
        least = runner.integrator(job.domain._typical()).least_careful_runs
        aims = _aims(job.claim, runner.density(job.domain._typical()))
        needed = math.ceil(2 * least / (1 - _SHARE_FOR_SEARCH))
        # A pure ε can be refuted without integrating.
        if needed > job.budget.left and not isinstance(job.claim, PureDP):
            note = job.budget.shortfall(needed * len(aims), "searching and integrating a pair")
            job.best = replace(Finding.of_nothing("posterior", note), guarantee="asymptotic")
            return []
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

    def confirm(self, witnesses: Sequence[CandidatePair], errors: ErrorBudget) -> Iterator[Finding]:
        job, best = self.job, None
        shares = errors.split(_MOST_WITNESSES, "a pair")
        guesses, mild = list(witnesses), None
        for number, (guess, own) in enumerate(zip(guesses, shares, strict=False)):
            is_needed = number < self._needed
            if number and (job.budget.is_late() or (job.is_refuted and not is_needed)):
                break
            confirmation = Confirmation(job, guess, own, best, is_needed=is_needed)
            yield from filter(None, confirmation.stages())
            if guess is mild and confirmation.best is not best and confirmation.best:
                confirmation.best = replace(
                    confirmation.best, notes=(MILDER, *confirmation.best.notes)
                )
            best = confirmation.best
            if confirmation.has_failed_diagnostics and not mild and (mild := self._milder(guess)):
                guesses[max(number + 1, self._needed) :] = [mild]
        if best:
            yield _doubting_a_noisy_pass(job.claim, best)

    def _milder(self, guess: CandidatePair) -> CandidatePair | None:
        """Offer a pair that may still refute the claim, though it cannot let it pass."""
        job, pair = self.job, milder(self.job, guess.pair)
        assert isinstance(job.runner, PosteriorRunner)
        return pair and Surrogate(job.runner, None, job.rng).both_ways([pair])[0]

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        return self._rechecked(retrial) if self.applies() else None

    def _rechecked(self, retrial: Retrial) -> Iterator[Finding]:
        event = retrial.witness.event_data
        found = Recheck(self.job, retrial.witness.pair, retrial.for_event).measure(event)
        if found is None:
            raise NotApplicable(CANNOT_BE_MEASURED)
        retrial.shown = Shown(found.interval)
        yield found
        if "or_near" in event and not self.job.is_refuted:
            raise NotApplicable("half the range of the log ratio cannot clear a claim")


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
    """List what to search for: a loss of the joint posterior or, as None, a moved release."""
    is_pure = isinstance(claim, PureDP)
    # In more dimensions, the search's few nodes do not reach into the tails.
    joint = claim if is_pure or density.dimension <= 2 else KLPrivacy(0)
    is_telling = density.revealed.all() or (is_pure and density.revealed.any())
    return [*[joint] * bool(is_telling), *[None] * (not density.is_one_to_one)]

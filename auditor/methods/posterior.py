"""Bounds the loss of a draw from a posterior that has continuous latents."""

from dataclasses import replace

from auditor.errors import AuditError
from auditor.job import Job
from auditor.methods.posterior_pair import Confirmation
from auditor.posterior.density import Density
from auditor.posterior.nodes import UNDEFINED
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.search import Search
from auditor.spec.claims import Claim, KLPrivacy, PureDP

_MOST_WITNESSES = 3
_SHARE_FOR_SEARCH = 0.25
# As a multiple of the claim, and what the best of many noisy cells shows when there is no loss.
_SUSPECT, _NOISE = 1.5, 0.5


def audit_posterior(job: Job) -> None:
    """Leaves its best bound in `job.best`.

    Guarantee: exact where the bound is half the range of the log density ratio. Otherwise
    asymptotic: it allows for the error of quadrature or MCMC, as replicates show it.
    Assumes: those found all of the posterior's modes. The search only chooses the pairs.
    """
    runner = job.runner
    assert isinstance(runner, PosteriorRunner)
    density = runner.density(job.domain._typical())
    aims = _aims(job.claim, density)
    most_runs = _SHARE_FOR_SEARCH * job.budget.left / len(aims)
    found = [Search(job, aim, most_runs, job.effort / len(aims)).worst() for aim in aims]
    if job.pairs_tried and not any(found):
        raise AuditError(
            f"{runner.setting.mechanism.name} has no posterior: {UNDEFINED}. Check that the "
            "domain lies in the support of the observed sites.",
            runner.setting.mechanism.location,
        )
    leaders = [guesses[0] for guesses in found if guesses]
    runners_up = [g for guesses in found for g in guesses[1:2] if g.loss > 0.9 * guesses[0].loss]
    job.stage = "confirming"
    for number, guess in enumerate([*leaders, *runners_up][:_MOST_WITNESSES]):
        if number and (job.budget.is_late() or (job.is_refuted and number >= len(leaders))):
            break
        Confirmation(
            job, guess, job.error_rate / _MOST_WITNESSES, is_needed=number < len(leaders)
        ).run()
    _doubt_a_noisy_pass(job)


def _doubt_a_noisy_pass(job: Job) -> None:
    """No pass, where the draws point far past the claim and only their error hides it."""
    found, claimed = job.best, job.claim._claimed
    if not (found and found.could_refute and found.guarantee == "asymptotic" and claimed):
        return
    estimate = found.estimate or 0.0
    if not job.is_refuted and estimate > _SUSPECT * claimed + _NOISE:
        note = (
            f"the loss on this pair is estimated at {estimate:.3g}, well above the claim, but the "
            "draws are too few to confirm it: lower --confidence, or audit a smaller model"
        )
        job.best = replace(found, could_refute=False, notes=(note, *found.notes))


def _aims(claim: Claim, density: Density) -> list[Claim | None]:
    """What to search for: a loss of the joint posterior, or with None a move of the release."""
    is_pure = isinstance(claim, PureDP)
    # In more dimensions, the search's few nodes do not reach into the tails.
    joint = claim if is_pure or density.dimension <= 2 else KLPrivacy(0)
    is_telling = density.revealed.all() or (is_pure and density.revealed.any())
    return [*[joint] * bool(is_telling), *[None] * (not density.is_whole)]

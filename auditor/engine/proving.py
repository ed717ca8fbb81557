"""Holds a job's search against its proof: shortens it, points it, and checks that the two agree."""

from dataclasses import replace

from auditor.backends.budget import Budget
from auditor.core.error_budget import ErrorBudget
from auditor.crosscheck.witnesses import Mismatch
from auditor.engine.pipeline import bound_loss
from auditor.job import Finding, Job, Leads
from auditor.methods.enumeration import may_verify
from auditor.options import ONE_RUN
from auditor.proof.prover import FINITE_STATE, Proof
from auditor.search.exploring import explored_pairs
from auditor.spec.claims.base import ABSOLUTE_SLACK, RELATIVE_SLACK
from auditor.spec.pairs import ChosenPairs

_FALSE_ALARM = 1e-9
# The search runs in floating point, or integrates numerically, and so may pass a bound by this.
_ROUNDING, _INTEGRATION = 1e-3, 2e-2
_SHORT_EFFORT = 0.25
_ONLY_ROUNDED = "the search shows slightly more than real arithmetic allows, through rounding"
_NOT_FINITE = f"the search shows more than the bound, so it is false that {FINITE_STATE}"
_NO_BOUND = "the short search beside the proof confirmed no bound: give --samples or --time for one"


def guide_search(job: Job, proof: Proof) -> None:
    """Point the search at the proof's worst pairs, and keep it short if the claim is proved."""
    for pair in proof.pairs:
        job.leads.add(pair)
    # A whole listing gives the loss itself, and with it the verdict `verified`.
    is_full = job.budget.is_given or job.method != "auto" or may_verify(job)
    if proof.shows(job.claim) and not is_full:
        job.effort = _SHORT_EFFORT
        job.budget.shorten(job.runner)


def explore(job: Job) -> None:
    """Give the searches more pairs to start from, unless every pair or none will be tried."""
    if job.method != ONE_RUN and not may_verify(job):
        job.leads.explored = explored_pairs(job)


def excuse_short_search(job: Job) -> None:
    """Keep a search that we ourselves cut short from making a proved claim inconclusive."""
    if not (job.best and job.best.could_refute):
        method = "posterior" if job.runner.is_posterior else "counts"
        job.best = replace(Finding.of_nothing(method, _NO_BOUND), could_refute=True)


def reconciled_with_search(job: Job, proof: Proof) -> Proof:
    """Measure again a lower bound above the proved one, and return the proof if it stands.

    Guarantee: a right proof raises Mismatch with probability at most 1e-9. If the excess does not
    come again, the job keeps the fresh bound in place of the first, which was wrong by chance.
    """
    found, bound = job.best, proof.loss
    if found is None or bound is None or not _exceeds(found.lower, bound, RELATIVE_SLACK):
        return proof
    fresh = job.best = found if found.guarantee == "exact" else _measured_again(job, found)
    if not _exceeds(fresh.lower, bound, RELATIVE_SLACK):
        return proof
    if FINITE_STATE in proof.assumptions:
        return Proof(reason=_NOT_FINITE)
    if not _exceeds(
        fresh.lower, bound, _INTEGRATION if fresh.guarantee == "asymptotic" else _ROUNDING
    ):
        return Proof(reason=_ONLY_ROUNDED)
    mechanism, symbol = job.runner.setting.mechanism, job.claim._symbol
    pair = f" ({job.domain._difference(fresh.pair)})" if fresh.pair else ""
    raise Mismatch(
        f"internal error: {mechanism.name} was proved to have {symbol} ≤ {bound:.7g}, but fresh "
        f"runs show {symbol} ≥ {fresh.lower:.7g}{pair}, so there is no verdict. Either floating "
        "point is far from real arithmetic here, or the proof is wrong. Please report this.",
        mechanism.location,
    )


def _exceeds(lower: float, bound: float, share: float) -> bool:
    return lower > bound * (1 + share) + ABSOLUTE_SLACK


def _measured_again(job: Job, found: Finding) -> Finding:
    """Bound the loss on the witness's pair anew, with at least as many runs."""
    budget = Budget(max(2 * job.budget.used, job.runner.default_runs), None)
    budget.plan(job.runner)
    # Against a claim of 0, no method stops early.
    claim = replace(job.claim, **{job.claim._measured: 0.0})
    domain = ChosenPairs(job.domain, [found.pair]) if found.pair else job.domain
    again = replace(job, claim=claim, domain=domain, budget=budget, best=None, leads=Leads())
    again.on_progress = lambda _: None
    bound_loss(again, ErrorBudget(min(_FALSE_ALARM, job.errors.rate)))
    return again.best or replace(Finding.of_nothing(found.method), could_refute=True)

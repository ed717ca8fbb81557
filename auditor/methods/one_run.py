"""Audits one run, on a dataset in which a fair coin decides each of many canaries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from auditor.backends.single import Release, run_once
from auditor.core.counts import DELTAS
from auditor.core.error_budget import ErrorBudget
from auditor.core.guess_counts import least_to_refute, planned_tallies, shortfall
from auditor.core.rounding import Tolerance
from auditor.errors import Inconclusive, NotApplicable
from auditor.job import Finding, Job
from auditor.methods.base import Method
from auditor.methods.histograms import Masses, of_numbers
from auditor.options import ONE_RUN
from auditor.report.model import Fields
from auditor.search.loss_scores import Scorer
from auditor.search.membership import Guesses, balanced_coins, guess, rehearsal, room_of, uses_loss
from auditor.spec.claims import ApproxDP, Claim, GaussianDP
from auditor.spec.datasets import Dataset, Pair, as_data, length
from auditor.spec.domain import Canaries, ReleaseSize
from auditor.stats.one_run import Tally, largest_loss_where

# If canaries are dropped, this many times the least number that could refute the claim stay.
_SPARE = 10
_NO_SIGNAL = "the guesses were no better than chance, so this run says little about the claim"


class OneRun(Method[Canaries]):
    """This method tosses the canaries' coins, runs the mechanism once, and tests the guesses.

    Guarantee: finite-sample, for `lower` and the curve together.
    Assumes: the run's randomness is independent of the coins. Nothing about the guesses' quality.
    Source: the tests in `stats.one_run`, and a union bound over the numbers of guesses.
    """

    chosen_by = (ONE_RUN,)

    def applies(self) -> bool:
        if self.job.runner.is_posterior:
            raise NotApplicable("it is a posterior sampler, whose draws would only be approximate")
        if not isinstance(self.job.stated_claim, Claim):
            raise NotApplicable(
                f"{type(self.job.stated_claim).__name__} speaks of some neighbours only"
            )
        return True

    def search(self, error_rate: float) -> Sequence[Canaries]:
        job, setting, room = self.job, self.job.runner.setting, _room(self.job)
        # Real records make a learner behave as it would in use. To other scores they are noise.
        is_trained = setting.population is not None and uses_loss(setting, room)
        others = job.population().records(job.rng, job.population().n) if is_trained else None
        draw = partial(_drawn, job, room, others)
        canaries = draw()
        # One run is kept for the audit, and one for a rehearsal with the chosen canaries.
        needed = least_to_refute(job.claim, canaries.count, error_rate)
        if uses_loss(setting, room) and job.budget.left >= 3 and needed:
            job.stage = "choosing canaries"
            rehearsed = rehearsal(job, canaries, balanced_coins(job.rng, canaries), job.rng)
            canaries = Scorer(setting, rehearsed).chosen(canaries, draw, _SPARE * needed)
        return [canaries]

    def confirm(self, witnesses: Sequence[Canaries], errors: ErrorBudget) -> Iterator[Finding]:
        yield _guessed(self.job, witnesses[0], errors)


def _drawn(job: Job, room: ReleaseSize, others: Dataset | None) -> Canaries:
    canaries = job.domain._canaries(job.rng, room, others)
    if canaries is None:
        raise NotApplicable("canaries need data=Records(...) or Queries(...)")
    return canaries


def _guessed(job: Job, canaries: Canaries, errors: ErrorBudget) -> Finding:
    plan = planned_tallies(job.claim, canaries.count, errors)
    why_not = shortfall(job.claim, canaries.count, errors)
    if why_not and not _lower(job.claim, plan):  # The costly run could show nothing at all.
        return _unknown(why_not)

    job.stage, guessing = "running once", np.random.default_rng(job.fresh_seed())
    coins = job.rng.random(canaries.count) < 0.5
    try:
        release = _run(job, canaries, coins)
        # A plain callable shows only now how little it releases.
        if 0 < (numbers := room_of(release, canaries.rows).numbers) < canaries.count:
            why_not = shortfall(job.claim, numbers, errors)
        guesses = guess(job, canaries, release, guessing)
    except Inconclusive as reason:
        return _unknown(why_not, str(reason))
    correct = (guesses.heads == coins)[guesses.order].cumsum()
    tallies = [tally._replace(correct=int(correct[tally.guesses - 1])) for tally in plan]

    finding = _finding(job.claim, tallies, canaries, guesses.basis)
    count = finding.evidence["guesses"]
    finding = replace(finding, distributions=partial(_distributions, guesses, coins, count))
    if job.claim._is_refuted_by(finding.lower):
        return finding
    notes = why_not, *guesses.notes, None if finding.lower else _NO_SIGNAL, canaries.caveat
    return replace(finding, could_refute=not why_not, notes=tuple(filter(None, notes)))


def _room(job: Job) -> ReleaseSize:
    """Find the room for canaries, from a trace or a run that does not depend on the coins."""
    runner, typical = job.runner, job.domain._typical()
    rows, has_loss = length(typical), runner.setting.loss is not None
    if program := runner.typical_program:
        release = Release(program.structure, np.zeros(program.structure.rows - 1), None)
    elif has_loss or job.budget.left < 3:
        return ReleaseSize(rows, has_rows=not has_loss)
    else:
        release = run_once(runner, typical, job.fresh_seed())
        job.spend(1)
    if release.entries.size == 0:
        raise NotApplicable("its release holds no numbers")
    return room_of(release, rows)


def _run(job: Job, canaries: Canaries, coins: np.ndarray) -> Release:
    dataset = canaries.dataset(coins)
    flipped = coins ^ (np.arange(coins.size) == job.rng.integers(coins.size))
    if not job.domain._are_neighbours(Pair(dataset, canaries.dataset(flipped))):
        raise RuntimeError("flipping a canary's coin gave no pair of neighbours in the domain")
    if length(dataset) == 0:
        raise Inconclusive("the coins left the dataset empty. Audit a larger instance")
    job.pairs_tried, job.sizes_tried = canaries.count, {length(dataset)}
    release = run_once(job.runner, dataset, job.fresh_seed())
    job.spend(1)
    return release


def _lower(claim: Claim, tallies: Sequence[Tally], name: str | None = None) -> float:
    """Return the highest loss that the test of this name, or any test, shows."""

    def is_above(loss: float) -> bool:
        tests = claim._guess_tests(loss)
        return any(tests[each](t) for each in ([name] if name else tests) for t in tallies)

    return largest_loss_where(is_above)


def _finding(claim: Claim, tallies: list[Tally], canaries: Canaries, basis: str) -> Finding:
    by_test = {name: _lower(claim, tallies, name) for name in claim._guess_tests(1.0)}
    lower = max(by_test.values())
    tests = claim._guess_tests(lower).values()
    best = next((t for t in tallies if lower and any(test(t) for test in tests)), tallies[0])
    if math.isinf(claim._of_gaussian(1.0)):
        estimate = math.log((best.correct + 0.5) / (best.guesses - best.correct + 0.5))
    else:
        estimate = claim._of_gaussian(_lower(GaussianDP(0), tallies))
    evidence: dict[str, Any] = {
        "difference": f"each of {canaries.count:,} {canaries.wording}, by a fair coin",
        "event": {
            "description": f"{best.correct:,} of the surest {best.guesses:,} guesses are right, "
            f"by {basis}"
        },
        "canaries": canaries.count,
        "guesses": best.guesses,
        "correct": best.correct,
        "lower_by_test": by_test,
        "tallies": [[tally.guesses, tally.correct, tally.error_rate] for tally in tallies],
    }
    if canaries.public is not None:
        evidence["public"] = as_data(canaries.public)

    def curve() -> tuple[float, ...]:
        return tuple(_lower(ApproxDP(0, delta)._distance, [best]) for delta in DELTAS)

    return Finding(
        ONE_RUN, "finite_sample", lower, max(lower, estimate), None, None, evidence, curve
    )


def _distributions(guesses: Guesses, coins: np.ndarray, count: int) -> Fields:
    """Plot the scores, with heads as a, tails as b and the surest guesses as the event."""
    a, b = (side / max(side.sum(), 1) for side in (coins, ~coins))
    masses = Masses(a, b, np.isin(np.arange(coins.size), guesses.order[:count]))
    found = of_numbers("a canary's score", guesses.scores, masses, Tolerance(1e-9, 1e-12))
    return Fields(source="counted", **found)


def _unknown(*reasons: str | None) -> Finding:
    return Finding.of_nothing(ONE_RUN, *filter(None, reasons))

"""Checks the probabilities behind a result against plain runs of the mechanism."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from auditor.crosscheck.posteriors import ClampedProbability, flaw_in_density, listed_plainly
from auditor.crosscheck.runs import black_box_runs, in_one_batch, one_by_one, share_for_checking
from auditor.errors import AuditError
from auditor.execution.dispatch import NoAnswer
from auditor.job import Finding, Job, Stated
from auditor.posterior.runner import PosteriorRunner
from auditor.runtime.releases import padded
from auditor.search.stored_events import event_of
from auditor.spec.datasets import as_data, format_value, parted

# For each side of each comparison. It is no part of the confidence, since a failure is no verdict.
_FALSE_ALARM = 1e-11
_MOST_LEVELS = 32
_ROUNDING = 1e-4
# Of the runs that tested a witness, at least this share were plain ones on each dataset.
_SHARE_ON_EACH = 1 / 16
# A probability from weighted runs has no interval here, and may be this many times off.
_WEIGHTED_FACTOR, _WEIGHTED_MARGIN = 2.0, 0.01
_SECONDS_ONE_BY_ONE = 20.0


class Mismatch(AuditError):
    """What the audit found does not fit the mechanism, so it gives no verdict."""


class _Limits(NamedTuple):
    """On the probabilities of some events."""

    low: np.ndarray
    middle: np.ndarray
    high: np.ndarray

    @classmethod
    def counted(cls, shares: np.ndarray, runs: float) -> "_Limits":
        """Clopper and Pearson's limits. Infinitely many runs leave only rounding."""
        if math.isinf(runs):
            return cls(shares - _ROUNDING, shares, shares + _ROUNDING)
        hits = shares.clip(0, 1) * runs
        low = np.where(hits > 0, betaincinv(hits, runs - hits + 1, _FALSE_ALARM), 0.0)
        high = np.where(hits < runs, 1 - betaincinv(runs - hits, hits + 1, _FALSE_ALARM), 1.0)
        return cls(low, shares, high)

    def gaps(self, other: "_Limits") -> np.ndarray:
        return np.maximum(self.low - other.high, other.low - self.high)

    def fit(self, other: "_Limits") -> bool:
        return not np.any(self.gaps(other) > 0)


def keeping_calls_back(job: Job) -> AbstractContextManager[None]:
    """The user's cap on a black box's calls holds for those of `crosscheck` too."""
    budget, is_black_box = job.budget, job.runner.setting.mechanism.is_black_box
    if not (is_black_box and budget.is_given and budget.left < math.inf):
        return nullcontext()
    return budget.limited_to(int(budget.left) - share_for_checking(budget.left))


def crosscheck(job: Job) -> None:
    """Raises Mismatch unless `job.best` fits the user's own function.

    Guarantee: a right result is refused with probability under 1e-8. A wrong one is noticed only
    if some stated probability is off by more than the plain runs' error, about 0.07 at most.
    Assumes: independent runs.
    """
    finding, runner = job.best, job.runner
    if finding is None:
        return
    job.stage, rng = "checking", np.random.default_rng(job.fresh_seed())
    if isinstance(runner, PosteriorRunner) and not runner.is_finite:
        if finding.pair and (flaw := flaw_in_density(runner, finding.pair, rng)):
            raise _mismatch(job, flaw)
        return
    statements = [*_of_witness(finding), *finding.stated(rng)]
    with suppress(NoAnswer):  # The runner's notes say that a call hung or crashed.
        runs = black_box_runs(job) // max(len(statements), 1)
        for stated in statements:
            _check(job, stated, runs, rng)


def _of_witness(finding: Finding) -> Iterator[Stated]:
    """Read back from the report's own data, so that a fault in writing them shows too."""
    evidence, pair = finding.evidence, finding.pair
    if pair is None or "probability_a" not in evidence or not finding.states_probabilities:
        return
    if (event := event_of(evidence["event"])) is None:
        return
    runs: float | None = math.inf
    if finding.guarantee != "exact":
        tested = 0 if "tilt" in evidence else max(finding.progress(), default=0)
        runs = _SHARE_ON_EACH * tested or None
    for dataset, chance in zip(
        pair, (evidence[f"probability_{side}"] for side in "ab"), strict=True
    ):
        masses = np.zeros(event.all_scores.size)
        masses[[0, -1]] = chance, 1 - chance
        yield Stated(dataset, event.cell_of, event.all_scores, masses, runs)


def _check(job: Job, stated: Stated, calls: int, rng: np.random.Generator) -> None:
    """Compares the chances that the score reaches each of some levels."""
    order = np.argsort(-stated.scores, kind="stable")
    ends = np.flatnonzero(np.diff(stated.scores[order], append=-np.inf))
    reached = np.cumsum(stated.masses[order])[ends]
    chosen = np.unique(np.searchsorted(reached, np.linspace(0, 1 - _ROUNDING, _MOST_LEVELS)))
    chosen = np.union1d(chosen, [max(ends.size - 2, 0)]).clip(max=ends.size - 1)
    levels, chances = stated.scores[order][ends[chosen]], reached[chosen]
    if stated.runs is None:
        low, high = chances / _WEIGHTED_FACTOR, chances * _WEIGHTED_FACTOR
        expected = _Limits(low - _WEIGHTED_MARGIN, chances, high + _WEIGHTED_MARGIN)
    else:
        expected = _Limits.counted(chances, stated.runs)

    def seen_in(releases: np.ndarray, masses: np.ndarray | None = None) -> _Limits:
        reaches = stated.scores[stated.cell_of(releases)] >= levels[:, None]
        if masses is None:
            return _Limits.counted(reaches.mean(axis=1), releases.shape[1])
        return _Limits.counted(reaches @ masses, math.inf)

    seen = _seen(job, stated, expected, seen_in, calls, rng)
    if seen is not None and not seen.fit(expected):
        worst = seen.gaps(expected).argmax()
        shown = format_value(as_data(parted(stated.dataset)[0]))
        raise _mismatch(
            job,
            f"on {shown}, an event has probability {chances[worst]:.3g} by the audit and "
            f"{seen.middle[worst]:.3g} in plain runs",
        )


def _seen(
    job: Job,
    stated: Stated,
    expected: _Limits,
    seen_in: Callable[..., _Limits],
    calls: int,
    rng: np.random.Generator,
) -> _Limits | None:
    """What plain runs show. `vmap` rounds some divisions otherwise, so single calls overrule it."""
    runner, dataset, seed = job.runner, stated.dataset, int(rng.integers(2**62))
    if runner.setting.mechanism.is_black_box:
        job.spend(calls)
        return seen_in(runner.run(dataset, seed, calls)) if calls else None
    if isinstance(runner, PosteriorRunner):
        seen = seen_in(*listed_plainly(runner, dataset))
        try:
            return (
                seen
                if seen.fit(expected)
                else seen_in(*listed_plainly(runner, dataset, slowly=True))
            )
        except ClampedProbability as reading:
            runner.notes[str(reading)] = None
            return None
    batch = in_one_batch(runner, dataset, seed)
    batched = None if batch is None else seen_in(batch)
    if batched and batched.fit(expected):
        return batched
    drawn, deadline = [], time.monotonic() + _SECONDS_ONE_BY_ONE
    for releases in one_by_one(runner, dataset, seed + 1, are_few=batched is None):
        drawn.append(releases)
        single = seen_in(np.concatenate(padded(drawn), axis=1))
        if not (single.fit(expected) and (batched is None or single.fit(batched))):
            return single
        if time.monotonic() > deadline:
            break
    return batched


def _mismatch(job: Job, flaw: str) -> Mismatch:
    mechanism = job.runner.setting.mechanism
    if mechanism.is_black_box:
        cause = "If its calls share state, reset that in each call; otherwise please report this"
    else:
        cause = (
            "Please report this, with the model. Meanwhile @black_box can audit plain calls of it"
        )
    return Mismatch(
        f"internal error: the audit of {mechanism.name} does not fit the function itself, so there "
        f"is no verdict: {flaw}. {cause}.",
        mechanism.location,
    )

"""Checks the probabilities behind a result against plain runs of the mechanism."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from auditor.backends.compiled import CompiledRunner
from auditor.backends.decoded import PeeledRunner
from auditor.backends.remote import NoAnswer
from auditor.backends.runner import Runner
from auditor.core.releases import padded
from auditor.crosscheck.reference import (
    ClampedProbability,
    PlainPosterior,
    TooLarge,
    black_box_runs,
    flaw_in_density,
    in_one_batch,
    one_by_one,
    share_for_checking,
)
from auditor.errors import AuditError
from auditor.job import Finding, Job
from auditor.methods.reading import reader_of
from auditor.posterior.runner import PosteriorRunner
from auditor.program.enumeration import StatedLaw
from auditor.program.validation import allowing_infinite_logits
from auditor.search.event_data import event_of
from auditor.spec.datasets import as_data, format_value, split_public

# Each side of each comparison has this error rate. It is not taken from the error budget, since a
# failure gives no verdict.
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
    """These are confidence limits on the probabilities of some events, with their estimates."""

    low: np.ndarray
    middle: np.ndarray
    high: np.ndarray

    @classmethod
    def counted(cls, shares: np.ndarray, runs: float) -> "_Limits":
        """Return Clopper and Pearson's limits, or limits on rounding if `runs` is infinite."""
        if math.isinf(runs):
            return cls(shares - _ROUNDING, shares, shares + _ROUNDING)
        hits = shares.clip(0, 1) * runs
        low = np.where(hits > 0, betaincinv(hits, runs - hits + 1, _FALSE_ALARM), 0.0)
        high = np.where(hits < runs, 1 - betaincinv(runs - hits, hits + 1, _FALSE_ALARM), 1.0)
        return cls(low, shares, high)

    def gaps(self, other: "_Limits") -> np.ndarray:
        return np.maximum(self.low - other.high, other.low - self.high)

    def overlap(self, other: "_Limits") -> bool:
        return not np.any(self.gaps(other) > 0)


class _NestedSets:
    """Each set holds the cells at or above some score, and the audit has stated its probability."""

    def __init__(self, stated: StatedLaw) -> None:
        self._stated, self.dataset = stated, stated.dataset
        order = np.argsort(-stated.scores, kind="stable")
        ends = np.flatnonzero(np.diff(stated.scores[order], append=-np.inf))
        reached = np.cumsum(stated.masses[order])[ends]
        evenly = np.searchsorted(reached, np.linspace(0, 1 - _ROUNDING, _MOST_LEVELS))
        # The last but one leaves out only the outputs that are stated to be impossible, if any.
        chosen = np.union1d(evenly, [max(ends.size - 2, 0)]).clip(max=ends.size - 1)
        self._levels, chances = stated.scores[order][ends[chosen]], reached[chosen]
        low, high = chances / _WEIGHTED_FACTOR, chances * _WEIGHTED_FACTOR
        weighted = _Limits(low - _WEIGHTED_MARGIN, chances, high + _WEIGHTED_MARGIN)
        self.expected = weighted if stated.runs is None else _Limits.counted(chances, stated.runs)

    def counted(self, releases: np.ndarray) -> _Limits:
        return _Limits.counted(self._contain(releases).mean(axis=1), releases.shape[1])

    def summed(self, releases: np.ndarray, masses: np.ndarray) -> _Limits:
        return _Limits.counted(self._contain(releases) @ masses, math.inf)

    def worst_mismatch(self, seen: _Limits) -> str:
        worst = seen.gaps(self.expected).argmax()
        return (
            f"on {format_value(as_data(split_public(self.dataset)[0]))}, an event has probability "
            f"{self.expected.middle[worst]:.3g} by the audit and {seen.middle[worst]:.3g} in "
            "plain runs"
        )

    def _contain(self, releases: np.ndarray) -> np.ndarray:
        return self._stated.scores[self._stated.cell_of(releases)] >= self._levels[:, None]


# A reference takes the sets and a seed, and returns the probabilities that the user's function
# gives them, or None if it cannot.
_Reference = Callable[[_NestedSets, int], _Limits | None]


def keeping_calls_back(job: Job) -> AbstractContextManager[None]:
    """Reserve calls for `crosscheck`, since the user's cap on a black box covers those too."""
    budget, is_black_box = job.budget, job.runner.setting.mechanism.is_black_box
    if not (is_black_box and budget.is_given and budget.left < math.inf):
        return nullcontext()
    return budget.limited_to(int(budget.left) - share_for_checking(budget.left))


def crosscheck(job: Job) -> None:
    """Raise Mismatch unless the probabilities behind `job.best` fit the user's own function.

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
    if reader := reader_of(job, finding.evidence.get("event", {})):
        statements = [_decoding(stated, reader) for stated in statements]
    reference: _Reference = partial(_by_runs, runner)
    if isinstance(runner, PosteriorRunner):
        reference = partial(_by_enumeration, runner, PlainPosterior(runner))
    elif runner.setting.mechanism.is_black_box:
        reference = partial(_by_calls, job, black_box_runs(job) // max(len(statements), 1))
    is_compiled = isinstance(runner, CompiledRunner | PosteriorRunner)
    # The runner's notes already report infinite logits, and calls that hung or crashed.
    with allowing_infinite_logits() if is_compiled else suppress(NoAnswer):
        for stated in statements:
            sets = _NestedSets(stated)
            seen = reference(sets, int(rng.integers(2**62)))
            if seen is not None and not seen.overlap(sets.expected):
                raise _mismatch(job, sets.worst_mismatch(seen))


def _of_witness(finding: Finding) -> Iterator[StatedLaw]:
    """Yield the witness's stated law on each dataset.

    It is read back from the report's own data, so that a fault in writing them shows too.
    """
    evidence, pair = finding.evidence, finding.pair
    if pair is None or "probability_a" not in evidence or not finding.states_probabilities:
        return
    if (event := event_of(evidence["event"])) is None:
        return
    runs: float | None = math.inf
    if finding.guarantee != "exact":
        tested = 0 if evidence.keys() & {"tilt", "paved"} else max(finding.progress(), default=0)
        runs = _SHARE_ON_EACH * tested or None
    for dataset, chance in zip(
        pair, (evidence[f"probability_{side}"] for side in "ab"), strict=True
    ):
        masses = np.zeros(event.all_scores.size)
        masses[[0, -1]] = chance, 1 - chance
        yield StatedLaw(dataset, event.cell_of, event.all_scores, masses, runs)


def _decoding(stated: StatedLaw, reader: PeeledRunner) -> StatedLaw:
    """Restate a law of the values behind the release as a law of the release itself."""
    return stated._replace(cell_of=lambda releases: stated.cell_of(reader.decode(releases)))


def _by_calls(job: Job, calls: int, sets: _NestedSets, seed: int) -> _Limits | None:
    """Estimate the sets' probabilities from fresh calls of a black box."""
    job.spend(calls)
    return sets.counted(job.runner.run(sets.dataset, seed, calls)) if calls else None


def _by_enumeration(
    runner: Runner, plain: PlainPosterior, sets: _NestedSets, _: int
) -> _Limits | None:
    """Sum the sets' probabilities under NumPyro's posterior, and retry unbatched on a mismatch."""
    seen = sets.summed(*plain.law(sets.dataset))
    if seen.overlap(sets.expected):
        return seen
    try:
        return sets.summed(*plain.law(sets.dataset, one_by_one=True))
    except ClampedProbability as note:
        runner.notes[str(note)] = None
        return None


def _by_runs(runner: Runner, sets: _NestedSets, seed: int) -> _Limits | None:
    """Estimate the sets' probabilities from a batch of runs, and from single calls on a mismatch.

    A compiled batch rounds and validates unlike a plain call, so single calls can overrule it. They
    do so once their limits exclude either the batch's or the audit's. Until then the batch stands.
    """
    try:
        batch = in_one_batch(runner, sets.dataset, seed)
    except TooLarge:
        runner.notes["one run is so large that the witness was not checked on plain runs"] = None
        return None
    batched = None if batch is None else sets.counted(batch)
    if batched and batched.overlap(sets.expected):
        return batched
    drawn, deadline = [], time.monotonic() + _SECONDS_ONE_BY_ONE
    for releases in one_by_one(runner, sets.dataset, seed + 1, are_few=batched is None):
        drawn.append(releases)
        single = sets.counted(np.concatenate(padded(drawn), axis=1))
        if not (single.overlap(sets.expected) and (batched is None or single.overlap(batched))):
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

"""Reads from a black box's account how to couple its runs, so that `trace` can confirm the loss.

Any coupling gives a valid bound, so no guarantee rests on this. Worker processes import this
module, so it must not import JAX.
"""

import math
from contextlib import suppress

import numpy as np

from auditor.accounting.accounts import Account, shifts_of
from auditor.accounting.calls import Answer
from auditor.accounting.draws import Draws
from auditor.accounting.pairs import PairAccounts
from auditor.accounting.runs import LARGE_RUN, Execute, Obstacle, Survey, fault_of
from auditor.accounting.shadows import ENTRY_BITS
from auditor.accounting.shifts import Unaccounted
from auditor.accounting.tape import Tape
from auditor.backends.shifted import SHIFTED_LAWS, NoiseShift
from auditor.spec.claims import Claim, EventClaim

# A trace's bound is about what it would be if the event had so many more hits on b, out of all the
# calls of the audit.
_LOST_HITS = 100


def can_couple(found: Answer) -> bool:
    """Tell whether the account's steps are all choices, or noise that NumPy draws."""
    account = found.account
    if account.fault or found.subject.opens_gates or not account.steps:
        return False
    return all(
        not step.rate and (step.is_choice or step.place.name.startswith(("rng.", "numpy.")))
        for step in account.steps
    )


def visible_loss(account: Account, claim: Claim, calls: float) -> float:
    """Forecast the bound that so many calls would give. It is 0 if the account has no choice.

    An exponential mechanism loses most on the outcome that is least likely, so the dearest pair
    may show nothing.
    """
    choices = [np.array(each.masses) for each in account.charges if each.masses]
    if not (choices and isinstance(claim, EventClaim)):
        return 0.0
    shift, best = account.total_shift, 0.0
    for way in (1, -1):
        event = np.array([0.5, 0.5 * math.exp(-shift)] if shift else [1.0, 1.0])
        for masses in choices:
            on_a, on_b = masses[::way]
            order = np.argsort(-np.arctan2(on_a, on_b))
            p, q = event[:, None] * masses[::way, order].cumsum(axis=1)
            losses = claim._loss_of_event(p.clip(max=1), (q + _LOST_HITS / calls).clip(max=1))
            at = int(np.argmax(losses)) if losses.any() else -1
            event, best = np.array([p[at], q[at]]), max(best, float(losses[at]))
    return best


def shifts_for(execute: Execute, found: Answer, survey: Survey, claim: Claim) -> list[NoiseShift]:
    """Find the change that turns a run on each dataset of a pair into the run on the other."""
    accounts, changes = PairAccounts(execute, found.subject, survey, claim), []
    for pair in (found.subject.pair, found.subject.pair.reversed()):
        with suppress(Obstacle, Unaccounted):
            record = accounts.runs.run(pair.b, found.strategy.plan, selectors=())
            replay = accounts.runs.run(
                pair.a, accounts.with_needed_comparisons(pair.b, record), record
            )
            if not fault_of(replay):
                changes.append(NoiseShift(pair, _shifts(replay), _cuts(record.draws, replay.draws)))
    return [each for each in changes if each.shifts.size or each.cuts.size]


def _shifts(replay: Tape) -> np.ndarray:
    by_column = shifts_of(replay, keeps_columns=True).by_column or {}
    flat = [
        by_column.get((number << ENTRY_BITS) + entry, 0.0)
        for number, size in replay.draws.additive
        if replay.draws.register.draws[number].law in SHIFTED_LAWS
        for entry in range(size)
    ]
    return np.trim_zeros(np.array(flat), "b")


def _cuts(on_b: Draws, on_a: Draws) -> np.ndarray:
    """Give the cuts of each uniform, up to the last one whose cuts differ between the runs."""
    width = max((masses.shape[-1] for masses in on_a.masses.values()), default=1)
    blocks, count = [np.zeros((2, 0, width + 1))], 0
    for number, size in on_a.uniforms:
        if (count := count + size * width) > LARGE_RUN:
            break
        cuts = np.ones((2, size, width + 1))
        cuts[..., 0] = 0
        masses = [side.masses.get(number, np.ones(1)) for side in (on_b, on_a)]
        if masses[0].shape == masses[1].shape and math.prod(masses[0].shape[:-1]) in (1, size):
            totals = np.reshape(masses, (2, -1, masses[0].shape[-1])).cumsum(axis=-1)
            cuts[..., 1 : 1 + totals.shape[-1]] = totals / totals[..., -1:]
        blocks.append(cuts)
    cuts = np.concatenate(blocks, axis=1)
    differing = np.flatnonzero((cuts[0] != cuts[1]).any(axis=-1))
    return cuts[:, : differing.max(initial=-1) + 1 if np.isfinite(cuts).all() else 0]

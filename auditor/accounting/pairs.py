"""Finds the cheapest valid account of one pair of datasets.

Where noisy values are closed, and which batch is credited, are choices of the analysis. Each gives
an upper figure for the run, so the least one counts. Worker processes import this module, so it
must not import JAX.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from auditor.accounting.accounts import Account, Goal, account_of
from auditor.accounting.composition import CHOICE, Charge
from auditor.accounting.draws import Chance, Place, Selector
from auditor.accounting.runs import (
    LARGE_RUN,
    Execute,
    NoEnd,
    Obstacle,
    Runs,
    Subject,
    Survey,
    fault_of,
    size_of,
)
from auditor.accounting.subsampling import FAULTS_OF_SIZE, NoCredit, Sampled
from auditor.accounting.tape import Closing, Fault, Plan, Tape
from auditor.spec.claims import Claim
from auditor.spec.datasets import Dataset

_MOST_GATE_TRIALS, _MOST_EVENTS = 300, 300
# These faults show where a draw is mixed with data by something other than a sum.
_MIXED = ("scale", "factor", "shape", "steps")


class Strategy(NamedTuple):
    """A strategy is one way to account for a pair."""

    plan: Plan = Plan()
    # This selector is credited, with the record selected at its low end or at its high end.
    selector: Selector | None = None
    is_low: bool = True
    # It left a fault, and accounted for all the rest.
    is_for_the_rest: bool = False


class Attempt(NamedTuple):
    account: Account
    strategy: Strategy
    # This is the replay on b, unless a batch was credited.
    replay: Tape | None = None


class PairAccounts:
    """This tries strategies on one pair, all with the same randomness."""

    def __init__(self, execute: Execute, subject: Subject, survey: Survey, claim: Claim) -> None:
        self._execute, self.subject, self.survey, self.claim = execute, subject, survey, claim
        self.selectors = survey.selectors if subject.row is not None else ()
        chance = Chance(subject.seed, survey.constant, self.selectors, subject.row or 0)
        chance = replace(chance, most_events=_MOST_EVENTS + 20 * survey.events)
        self.runs = Runs(
            execute, _on_a_rare_path(chance, survey.compared if subject.is_steered else {})
        )
        self._goal = Goal(claim, -1.0)
        self._obstacle: Obstacle | None = None
        self._has_fault_of_size = False

    def with_fresh_noise(self) -> "PairAccounts":
        """Give the accounts of the mechanism as it would be, if none of its draws were constant."""
        survey = self.survey._replace(constant=frozenset())
        return PairAccounts(self._execute, self.subject, survey, self.claim)

    def cheapest(self, first: Strategy | None, bar: float) -> Attempt:
        """Return the best account, or the first within `bar` unless that is negative."""
        self._goal = Goal(self.claim, bar)
        # An earlier pair has then shown this fault, in spite of every other strategy.
        self._has_fault_of_size = bool(first and first.is_for_the_rest)
        if self.subject.opens_gates:
            return self._through_gates()
        best = floor = self._with_comparisons_seen()
        attempts = self._attempts(first, has_last=floor is not None)
        while not (best and self._is_enough(best, bar)) and (attempt := next(attempts, None)):
            if floor and attempt.account.total_shift < floor.account.total_shift * (1 - 1e-4):
                continue
            if best is None or _is_better(attempt.account, best.account):
                best = attempt
        if best and best.account.fault:
            best = self._without_fault(best.account.fault, bar) or best
        elif best and self.runs.has_rounded:
            best = self._with_hidden_divisor(best.strategy.plan) or best
        if self._obstacle and (best is None or best.account.fault):
            raise self._obstacle
        assert best is not None
        return best

    def _without_fault(self, fault: Fault, bar: float) -> Attempt | None:
        """Try the two accounts in which the runs are meant to differ."""
        if fault.kind == "rate":
            # Coins whose chances read the data may be the noise itself, as in randomized response.
            others = tuple(each for each in self.selectors if each.place != fault.place)
            survey = self.survey._replace(selectors=others)
            plain = PairAccounts(self._execute, self.subject, survey, self.claim)
            account = (found := plain.cheapest(None, bar)).account
            is_of_coins = all(charge.masses for charge in account.charges)
            if not account.fault and (is_of_coins or account.is_within(self.claim)):
                return found
        with suppress(Obstacle):
            if self.survey.has_gate and not (found := self._through_gates()).account.fault:
                return found
        return None

    def _with_hidden_divisor(self, plan: Plan) -> Attempt | None:
        """Look for a divisor that depends on the size, which Adam undoes but for its last bits."""
        with suppress(Obstacle):
            found = self._best_with(replace(plan, closing=Closing.AFTER_SUMS))
            if found.account.fault and found.account.fault.kind == "factor_by_size":
                return found
        return None

    def _with_comparisons_seen(self) -> Attempt | None:
        """Account with values closed last, if noise is compared and the two runs then match.

        Closing later can only lower the shift. So an account that needs less has missed data that
        are compared with a closed value, because the outcome happened to be the same on this run.
        """
        if not self.survey.compared:
            return None
        try:
            attempt = self._best_with(Plan(Closing.LAST))
        except NoEnd:
            raise
        except Obstacle:
            return None
        return attempt if attempt.replay and not fault_of(attempt.replay) else None

    def _is_enough(self, attempt: Attempt, bar: float) -> bool:
        account = attempt.account
        if account.fault or bar < 0:
            return math.isfinite(account.loss) and account.loss <= bar and self._has_fault_of_size
        is_costly = self.survey.numbers > LARGE_RUN or attempt.strategy.selector is not None
        return account.loss <= bar or (is_costly and account.is_within(self.claim))

    def _attempts(self, first: Strategy | None, *, has_last: bool) -> Iterator[Attempt]:
        """Yield an attempt for each strategy, starting with `first`."""
        skips_last = has_last or self.survey.numbers > LARGE_RUN
        closings = [each for each in Closing if not (skips_last and each is Closing.LAST)]
        if first and first.plan.closing in closings and first.selector in (None, *self.selectors):
            with suppress(NoCredit, Obstacle):
                yield self.attempt(first) if first.selector else self._best_with(first.plan)
        shared = frozenset(filter(self._is_mixed, first.plan.shared if first else ()))
        for closing in closings:
            plan = Plan(closing, shared)
            while True:
                try:
                    attempt = self._best_with(plan)
                except Obstacle as obstacle:
                    self._obstacle = self._obstacle or obstacle
                    break
                place = self._multiplied_by_data(attempt.account, plan)
                if place and self._is_mixed(place):
                    shared |= {place}
                else:
                    yield attempt
                if place is None:
                    break
                plan = replace(plan, shared=plan.shared | {place})

    def _is_mixed(self, place: Place) -> bool:
        return place in self.survey.mixed

    def _multiplied_by_data(self, account: Account, plan: Plan) -> Place | None:
        """Name a draw that may be no noise at all, such as initial weights."""
        draws = self.runs.register.draws
        places = {draw.place for draw in draws if draw.scale is not None} - plan.shared
        for fault in filter(None, (account.fault, account.refusal)):
            is_of_product = fault.kind.removesuffix("_by_size") in _MIXED
            if is_of_product and fault.noise and fault.noise in places:
                return fault.noise if len(places) > 1 or self._is_mixed(fault.noise) else None
        return None

    def _best_with(self, plan: Plan) -> Attempt:
        """Credit the first selector that earns it. Failing that, give no credit."""
        refusals = []
        for selector, is_low in itertools.product(self.selectors, (True, False)):
            if not is_low and selector.kind != "coins":
                continue
            try:
                attempt = self.attempt(Strategy(plan, selector, is_low))
            except NoCredit as refusal:
                refusals.append(refusal.fault)
                continue
            is_credited = any(charge.rate for charge in attempt.account.charges)
            is_reused = attempt.account.fault and attempt.account.fault.kind == "reused"
            if is_reused or (is_credited and math.isfinite(attempt.account.loss)):
                return attempt
        attempt = self.attempt(Strategy(plan))
        attempt.account.refusal = max(refusals, key=_telling, default=None)
        return attempt

    def attempt(self, strategy: Strategy) -> Attempt:
        """Account for the pair in one way. This may raise NoCredit."""
        if strategy.selector is None:
            # Without credit, the record must count wherever a batch could hold it.
            ends = (True, False) if self.selectors else (True,)
            attempts = [self._unsampled(strategy, end) for end in ends]
            return max(attempts, key=lambda each: each.account.rank[:2])
        others = (each for each in self.selectors if each != strategy.selector)
        selectors = strategy.selector, *others
        sampled = Sampled(self.runs, self.subject, strategy.plan, selectors, strategy.is_low)
        account = sampled.account(self._goal)
        return Attempt(self._with_size_told_apart(account, strategy.plan), strategy)

    def _unsampled(self, strategy: Strategy, end: bool) -> Attempt:
        (a, b), plan = self.subject.pair, strategy.plan
        record = self.runs.run(a, plan, ends=(end,))
        replay = self.runs.run(b, self.with_needed_comparisons(a, record), record)
        fault = fault_of(replay)
        if fault and replay.plan.kept:
            fault = fault_of(replay := self.runs.run(b, plan, record))
        is_held = fault and {each.kind for each in replay.faults} == {fault.kind} == {"factor"}
        account = Account() if fault and not is_held else account_of(replay, self._goal)
        account.fault = fault or account.fault
        return Attempt(self._with_size_told_apart(account, plan), strategy, replay)

    def _with_size_told_apart(self, account: Account, plan: Plan) -> Account:
        """Keep the loss of the rest only if the number of records alone causes the fault."""
        if not account.fault:
            return account
        a, b = self.subject.pair
        is_of_size = account.fault.kind in FAULTS_OF_SIZE and size_of(a) != size_of(b)
        if is_of_size and not self.twin_fault(plan):
            return replace(
                account, fault=account.fault._replace(kind=f"{account.fault.kind}_by_size")
            )
        return replace(account, loss=math.inf)

    def twin_fault(self, plan: Plan) -> Fault | None:
        """Replay on a dataset of the same size, with the record in every batch."""
        a, b = self.subject.pair
        twin = b if size_of(a) == size_of(b) else self.subject.twin
        if twin is None:
            return None
        return fault_of(self.runs.run(twin, plan, self.runs.run(a, plan)))

    def with_needed_comparisons(self, a: Dataset, record: Tape) -> Plan:
        """Find, for each place, the last comparisons whose outcomes the release does not show.

        A sparse vector in array form compares every answer, and then drops those after it stops.
        """
        kept: dict[Place, int] = {}
        for place, count in record.compared.items():

            def is_enough(held: int, place: Place = place) -> bool:
                plans = (
                    replace(record.plan, kept={**kept, place: held}, unkept=x)
                    for x in (True, False)
                )
                return not any(fault_of(self.runs.run(a, plan, record)) for plan in plans)

            if is_enough(count - 1):
                kept[place] = bisect.bisect_left(range(count - 1), True, key=is_enough)
        return replace(record.plan, kept=kept)

    def _through_gates(self) -> Attempt:
        """Account for the run with no noise, on which every key passes its threshold.

        A key that only one dataset has is held back instead, and the chance that it would have
        passed is charged to δ. The fewest keys that make the two runs agree are taken.
        """
        (a, b), plan = self.subject.pair, Plan(Closing.LAST, opens_gates=True)
        still = partial(self.runs.run, volume=0.0, steered={})
        on_a, on_b = still(a, plan), still(b, plan)
        fault = None
        for shut_a, shut_b in itertools.islice(
            _shut_sets(on_a.gates, on_b.gates), _MOST_GATE_TRIALS
        ):
            if on_a.plan.shut != shut_a:
                on_a = still(a, replace(plan, shut=shut_a))
            replay = self.runs.run(b, replace(plan, shut=shut_b), on_a)
            if seen := fault_of(replay):
                fault = fault or seen
                continue
            account = account_of(replay, self._goal)
            chances = on_a.shut_chance, replay.shut_chance
            if math.isnan(sum(chances)):
                raise Obstacle(
                    "a key that only one dataset has must pass a threshold, and accounting knows "
                    "the tail of one Laplace, Gaussian or logistic draw only. Use one of those"
                )
            if any(chances) and not account.fault:
                p, q = (min(each, 1.0) for each in chances)
                account.charges.append(Charge(CHOICE, masses=((1 - p, p, 0.0), (1 - q, 0.0, q))))
                account.compose(self._goal)
                place = on_a.shut_place or replay.shut_place
                account.refusal = Fault("gate", place, f"{max(p, q):.3g}")
            return Attempt(account, Strategy(plan), replay)
        return Attempt(Account(fault=fault), Strategy(plan))


def _on_a_rare_path(chance: Chance, compared: Mapping[Place, int]) -> Chance:
    """Make most seeds take a path through the comparisons that natural noise seldom takes.

    Any value of the noise gives a run that can occur. With little of it the data choose the path,
    and steered noise makes a long run of misses end in a hit.
    """
    rng = np.random.default_rng(chance.seed)
    volume = rng.choice([1.0, 0.1, 0.01])
    if not compared or rng.random() < 0.5:
        return replace(chance, volume=volume) if compared else chance
    flip = 0 if rng.random() < 0.75 else -1
    turns = {
        place: flip ^ int(rng.integers(count)) for place, count in compared.items() if count > 1
    }
    return replace(chance, volume=volume, steered=turns)


def _shut_sets(on_a: int, on_b: int) -> Iterator[tuple[frozenset[int], frozenset[int]]]:
    """Yield sets of gates that leave as many open on both sides, the smallest first."""
    for left in range(min(on_a, on_b), -1, -1):
        for shut_a in itertools.combinations(range(on_a)[::-1], on_a - left):
            for shut_b in itertools.combinations(range(on_b)[::-1], on_b - left):
                yield frozenset(shut_a), frozenset(shut_b)


def _is_better(new: Account, old: Account) -> bool:
    """Prefer the earlier, plainer account unless the new one gains more than rounding."""
    if new.rank[0] == old.rank[0] and math.isfinite(old.loss):
        is_as_good = new.loss < old.loss * (1 + 1e-4)
        is_clearer = is_as_good and _telling(new.refusal) > _telling(old.refusal)
        return new.loss < old.loss * (1 - 1e-4) or is_clearer
    return new.rank < old.rank


def _telling(refusal: Fault | None) -> int:
    """Rank the reasons for which credit is refused, by how much they tell the user."""
    ranked = "no_switch", "shuffle", "tangled", "coins_released", "coins_reused", "factor"
    return ranked.index(refusal.kind) if refusal and refusal.kind in ranked else 0

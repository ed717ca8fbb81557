"""Gives credit for sampled batches, where the runs show that the sampling hides a record.

The run that is recorded leaves the changed record out of every batch. Replays put it into all of
them, which shows what it would add to each. Worker processes import this module, so it must not
import JAX.
"""

import bisect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from auditor.accounting.accounts import Account, Goal, norm_of, observations_by_place, shifts_of
from auditor.accounting.accounts import steps_by_period as plain_steps
from auditor.accounting.composition import LAPLACE, NORMAL, PURE, Charge
from auditor.accounting.draws import Selector
from auditor.accounting.runs import Runs, Subject, fault_of, size_of
from auditor.accounting.shifts import Shift, Steps, Unaccounted
from auditor.accounting.tape import Fault, Plan, Tape
from auditor.spec.datasets import Dataset

Moves = Mapping[int, np.ndarray]

# A move this much smaller than the record's own is rounding.
_NEGLIGIBLE = 1e-3
# These faults of the run on the shorter dataset still leave the rest to be accounted.
FAULTS_OF_SIZE = ("factor", "rate", "steps")


class _Probe(NamedTuple):
    dataset: Dataset
    # The record moves the values so, when it is in every batch.
    moves: Moves
    # The dataset has these moves even when its record is in none.
    unsampled: Moves


class NoCredit(Exception):
    """The selector earns no credit."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


class Sampled:
    """This accounts for one pair, with credit for the draws of the first of `selectors`.

    Guarantee: each selection is credited only if, on this run, it is fresh, leaving the record out
    makes both datasets give the same values, and putting it in moves only that selection's own
    step, whose noise no other step shares, and not the release.
    Source: each step is then a mixture with a common part (Balle, Barthe and Gaboardi 2018).
    """

    def __init__(
        self,
        runs: Runs,
        subject: Subject,
        plan: Plan,
        selectors: tuple[Selector, ...],
        is_low: bool,
    ) -> None:
        self._runs, self._subject, self._plan, self._is_low = runs, subject, plan, is_low
        self._selector = selectors[0]
        self._record = runs.run(subject.pair.a, plan, selectors=selectors, ends=(not is_low,))

    def account(self, goal: Goal) -> Account:
        """Return the account, or raise NoCredit."""
        (a, b), record = self._subject.pair, self._record
        replaces = size_of(a) == size_of(b)
        out_b, in_a = self._replay(b), self._replay(a, ends=(self._is_low,))
        in_b = self._replay(b, ends=(self._is_low,)) if replaces else None
        fault = fault_of(out_b)
        for replay in filter(None, (in_a, in_b)):
            if seen := fault_of(replay):
                if fault and fault.kind not in FAULTS_OF_SIZE and replaces:
                    raise self._refusal("no_switch")
                is_release = seen.kind in ("form", "release")
                raise self._refusal("coins_released") if is_release else NoCredit(seen)
        if fault and (replaces or fault.kind not in FAULTS_OF_SIZE):
            return Account(fault=fault)
        # Once the two runs have parted, the shorter dataset's moves mean nothing.
        unsampled = out_b.moves if fault is None or fault.kind == "factor" else {}
        on_a, on_b = in_a.moves, _less(in_b.moves, unsampled) if in_b else {}
        sampled = self._sampled_observations(on_a, on_b, unsampled)
        # Later replays probe with the dataset whose record moves the values further.
        is_b = _size(on_b, list(on_b)) > _size(on_a, list(on_a))
        self._probe = _Probe(b, on_b, unsampled) if is_b else _Probe(a, on_a, {})
        account = Account(fault=fault)
        try:
            if sampled:
                if in_a.choices or (in_b and len(in_b.choices) > len(out_b.choices)):
                    raise self._refusal("tangled")
                self._charge(account, in_a, sampled, on_a, on_b)
            rest = {k: move for k, move in unsampled.items() if k not in sampled}
            account.add_shifts(record, shifts_of(out_b, rest).by_step.values())
        except Unaccounted as failure:
            return Account(fault=failure.fault)
        account.add_choices(out_b)
        for moves in (on_a, on_b, rest):
            account.allow_for_rounding(record, moves)
        if in_a.choices and not sampled:
            raise self._refusal("tangled")
        return account.compose(goal)

    def _replay(self, dataset: Dataset, **changes: Any) -> Tape:
        return self._runs.run(dataset, self._plan, self._record, **changes)

    def _probed(self, **changes: Any) -> Moves:
        replay = self._replay(self._probe.dataset, **changes)
        if fault_of(replay):
            raise self._refusal("tangled")
        return _less(replay.moves, self._probe.unsampled)

    def _refusal(self, kind: str) -> NoCredit:
        is_shuffle = self._selector.kind == "order" and kind == "no_switch"
        return NoCredit(Fault("shuffle" if is_shuffle else kind, self._selector.place))

    def _sampled_observations(self, on_a: Moves, on_b: Moves, unsampled: Moves) -> set[int]:
        """Collect the observations of the places that the record moves only when it is selected."""
        found: set[int] = set()
        for numbers in observations_by_place(self._record).values():
            inside, outside = (_size(each, numbers) for each in ({**on_b, **on_a}, unsampled))
            if inside and outside > _NEGLIGIBLE * inside:
                is_mixed = any(k in on_a and k not in unsampled for k in numbers)
                is_coin = self._selector.kind != "order"
                raise self._refusal("tangled" if is_mixed and is_coin else "no_switch")
            found.update(numbers if inside else ())
        return found

    def _charge(
        self, account: Account, in_a: Tape, sampled: set[int], on_a: Moves, on_b: Moves
    ) -> None:
        if self._selector.place in in_a.draws.repeating:
            raise self._refusal("coins_reused")
        rates = self._rates(in_a)
        steps = self._steps(sampled, len(rates))
        some = self._require_own_steps(steps, len(rates))
        sides = [on_a, on_b, _less(on_a, on_b)] if on_b else [on_a]
        solved = [shifts_of(in_a, moves, steps) for moves in sides]
        if any(each.has_merged for each in solved):
            shifts_of(in_a, some, steps)  # This raises if the steps' shared noise is simply reused.
            raise self._refusal("tangled")
        for step, rate in enumerate(rates):
            shifts = [each.by_step.get(step, Shift()) for each in solved]
            shifts = shifts if on_b else [shifts[0], Shift(), shifts[0]]
            is_normal = any(each.squares for each in shifts)
            if is_normal and any(each.sizes for each in shifts):
                raise self._refusal("tangled")
            sizes = [each.mu + each.epsilon for each in shifts]
            if not (rate and any(sizes)):
                continue
            law = NORMAL if is_normal else LAPLACE if all(x.is_laplace for x in shifts) else PURE
            displaces = self._selector.kind != "coins"
            charge = Charge(law, sizes[2], min(rate, 1 - 1e-12), sizes[0], sizes[1], displaces)
            account.charges.append(charge)
            listed = shifts[2] if displaces else shifts[int(sizes[1] > sizes[0])]
            account.add_steps(self._record, listed, rate)

    def _rates(self, in_a: Tape) -> list[float]:
        """Give the probability that each selection holds the record."""
        rates = in_a.draws.rates
        if self._selector.kind == "order" and None in rates:
            return [self._share_kept()] * len(rates)
        known = [rate if self._is_low else 1 - rate for rate in rates if rate is not None]
        if not known or len(known) < len(rates):
            raise self._refusal("tangled")
        return known

    def _share_kept(self) -> float:
        """Find how much of a shuffle is used. It is a sample only if all of that is one batch."""
        size = size_of(self._probe.dataset)

        def moved_at(position: int) -> set[int]:
            moves = self._probed(position=position)
            least = _NEGLIGIBLE * max(map(norm_of, self._probe.moves.values()))
            return {number for number, move in moves.items() if norm_of(move) > least}

        kept = bisect.bisect_left(range(size - 1), True, 1, key=lambda at: not moved_at(at))
        if not moved_at(kept - 1) & moved_at(0):
            raise self._refusal("no_switch")
        return kept / size

    def _steps(self, sampled: set[int], count: int) -> Steps:
        """Share out each place's entries evenly among the selections, in their order."""
        record = self._record
        steps: list[int | np.ndarray] = [count + step for step in plain_steps(record)]
        for numbers in observations_by_place(record).values():
            if numbers[0] not in sampled:
                continue
            ends = np.cumsum([0, *(record.observations[k].value.size for k in numbers)]).tolist()
            each, left = divmod(ends[-1], count)
            if left:
                raise self._refusal("tangled")
            for number, start, stop in zip(numbers, ends, ends[1:], strict=False):
                is_whole = start // each == (stop - 1) // each
                steps[number] = start // each if is_whole else np.arange(start, stop) // each
        return steps

    def _require_own_steps(self, steps: Steps, count: int) -> Moves:
        """Select the record in a random half of the batches, and check that only those move."""
        whole = self._probe.moves
        if count == 1:
            return whole
        is_in = np.random.default_rng(self._subject.seed).permutation(count) % 2 == 0
        some, error = self._probed(ends=tuple((is_in == self._is_low).tolist())), 0.0
        for number in {*whole, *some}:
            expected = whole[number] * is_in[steps[number]] if number in whole else 0
            error += norm_of(np.atleast_1d(some.get(number, 0) - expected)) ** 2
        if error**0.5 > 10 * _NEGLIGIBLE * _size(whole, list(whole)):
            raise self._refusal("tangled")
        return some


def _size(moves: Moves, numbers: list[int]) -> float:
    return sum(norm_of(moves[number]) ** 2 for number in numbers if number in moves) ** 0.5


def _less(first: Moves, second: Moves) -> dict[int, np.ndarray]:
    """Subtract moves, and leave out the observations that are then still."""
    found = dict(first)
    for number, move in second.items():
        found[number] = found.get(number, 0) - move
        if norm_of(found[number]) <= 1e-6 * norm_of(move):
            del found[number]
    return found

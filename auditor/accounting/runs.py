"""Makes the recorded and replayed runs on one pair of datasets, and says where they differ.

Worker processes import this module, so it must not import JAX.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from auditor.accounting.draws import UNTAKEN, Chance, Endless, Place, Register, Selector
from auditor.accounting.tape import ROUNDINGS, Closing, Fault, Plan, Tape, draws_in
from auditor.core.releases import Structure
from auditor.spec.datasets import Dataset, Pair, length, split_public

# This runs the mechanism with a tape's draws, and writes its release to the tape.
Execute = Callable[[Dataset, Tape], None]

# Past this many recorded numbers, a run is too dear to try every way of accounting for it.
LARGE_RUN = 20_000

_ENDLESS = "a replay went on drawing far longer than a plain call does. Bound the loop that draws"
UNSEEN = (
    "the mechanism has randomness or state that accounting cannot replay. Draw from `rng`, NumPy "
    "or PyTorch, or name the functions that add noise in noise="
)


class Obstacle(Exception):
    """The noise cannot be accounted for. The message says why, and what the user can do."""


class NoEnd(Obstacle):
    """A run was given up."""


class OutOfCalls(Exception):
    """The user's budget allows no further run."""


class Survey(NamedTuple):
    """A survey is what a few runs on a typical dataset show of a mechanism's draws."""

    # These places draw the same values whatever the seed.
    constant: frozenset[Place]
    selectors: tuple[Selector, ...]
    # The entries of these places' noise are added up before it meets a value.
    mixed: frozenset[Place]
    # The noise of these places is compared with something. This counts its numbers.
    compared: dict[Place, int]
    # A noisy value is compared with a threshold that has no noise.
    has_gate: bool
    # This draw is never added to a value.
    loose: Place | None
    # The values with this place's noise are put in order.
    ranked: Place | None
    # Some draws are not additive noise.
    has_choices: bool
    # This place draws for each record, and always the same values.
    constant_selector: Place | None
    # One run records so many numbers.
    numbers: int
    # It makes so many draws and comparisons.
    events: int
    # The dataset has so many records.
    size: int


class Subject(NamedTuple):
    """This is a pair to account for. If the sizes differ, `a` is the longer."""

    pair: Pair
    # The pair differs in this one record, if it is a single record.
    row: int | None
    # This is `a` with another value in that row, if the pair differs in size.
    twin: Dataset | None
    seed: int
    # The run takes the path on which every noisy threshold is passed.
    opens_gates: bool = False
    # Its noise may be steered onto a rare path.
    is_steered: bool = True


def size_of(dataset: Dataset) -> int:
    return length(split_public(dataset)[0])


class Runs:
    """These runs number their draws alike, so that one seed gives them the same randomness."""

    def __init__(self, execute: Execute, chance: Chance) -> None:
        self._execute, self.chance = execute, chance
        self.register = Register()
        # Some replay's release agreed with its record's only up to rounding.
        self.has_rounded = False

    def run(self, dataset: Dataset, plan: Plan, record: Tape | None = None, **changes: Any) -> Tape:
        """Record a run, or replay one with the record's own `Chance`, but for `changes` to it."""
        chance = record.draws.chance if record else self.chance
        chance = replace(chance, **changes)
        tape = Tape(self.register, chance, size_of(dataset), plan, record)
        try:
            self._execute(dataset, tape)
        except Endless:
            raise NoEnd(_ENDLESS) from None
        tape.finish()
        if record and (differs := differing(record, tape)) is not None and not differs.any():
            self.has_rounded |= not np.array_equal(record.release, tape.release, equal_nan=True)
        if tape.obstacle:
            raise Obstacle(tape.obstacle)
        return tape

    def require_repeatable(self, dataset: Dataset, record: Tape, times: int = 1) -> None:
        for _ in range(times):
            again = self.run(dataset, record.plan, record)
            if again.moves or again.choices or fault_of(again):
                raise Obstacle(UNSEEN)


def survey_of(execute: Execute, dataset: Dataset, seed: int) -> Survey:
    """Run with two seeds, and check that one seed repeats its run."""
    runs, plan = Runs(execute, Chance(seed)), Plan(Closing.AT_ONCE)
    first, second = (runs.run(dataset, plan, seed=seed + turn) for turn in (0, 1))
    runs.require_repeatable(dataset, second)
    known = second.draws.identities
    constant = frozenset(p for p, seen in first.draws.identities.items() if seen & known[p])
    numbers = sum(each.value.size for each in second.observations)
    if numbers <= LARGE_RUN:
        first = runs.run(dataset, Plan(Closing.LAST))  # Only open values show their comparisons.
    selectors = {**first.draws.selectors, **second.draws.selectors}.values()
    comparisons = (each for each in first.observations if each.outcomes is not None)
    compared = {first.place_of(draw) for each in comparisons for draw in draws_in(each.columns)}
    return Survey(
        constant,
        tuple(each for each in selectors if each.place not in constant),
        frozenset(draw.place for draw in runs.register.draws if draw.is_mixed),
        {place: first.draws.entries[place] for place in sorted(compared, key=str)},
        first.has_gate or second.has_gate,
        next((x.place for x in runs.register.draws if not x.has_met and x.place != UNTAKEN), None),
        first.ranked,
        any(
            x.law in ("uniform", "picks", "order") and x.place not in constant
            for x in runs.register.draws
        ),
        next((each.place for each in selectors if each.place in constant), None),
        numbers,
        first.draws.events,
        size_of(dataset),
    )


def differing(first: Tape, second: Tape) -> np.ndarray | None:
    """Mark the entries in which two releases differ, or return None if their forms do."""
    if first.form.text != second.form.text or first.release.shape != second.release.shape:
        return None
    one, other = first.release, second.release
    # Sums of different lengths round differently, so each entry is allowed a little.
    rounding = 4 * ROUNDINGS * max(first.spacing, second.spacing)
    with np.errstate(invalid="ignore"):
        is_whole = (one == np.round(one)) & (other == np.round(other))
        is_near = ~is_whole & np.isclose(one, other, rtol=rounding, atol=0)
    return ~((one == other) | is_near | (np.isnan(one) & np.isnan(other)))


def fault_of(replay: Tape) -> Fault | None:
    """Return the first way in which a replay parts from its record, other than by moves."""
    record = replay.record
    assert record is not None
    for place, rates in replay.rate_ranges.items():
        recorded = record.rate_ranges.get(place, rates)
        own = [[rate or 0.0 for rate in each.draws.rates] for each in (record, replay)]
        if place == replay.draws.leading and len(own[0]) == len(own[1]):
            recorded, rates = (*recorded, *own[0]), (*rates, *own[1])
        for ours, theirs in zip(recorded, rates, strict=True):
            if not math.isclose(ours, theirs, rel_tol=1e-6):
                return Fault("rate", place, f"{ours:.6g} and {theirs:.6g}")
    return replay.faults[0] if replay.faults else release_fault(record, replay)


def release_fault(record: Tape, replay: Tape) -> Fault | None:
    differs = differing(record, replay)
    if differs is None:
        forms = (each.form.text[:200] for each in (record, replay))
        return Fault("form", detail="on one dataset it {}, and on the other it {}".format(*forms))
    if differs.any():
        return Fault("release", detail=_name_of_entry(record.form, int(differs.argmax())))
    return None


def _name_of_entry(form: Structure, entry: int) -> str:
    ends = itertools.accumulate(math.prod(shape) for _, shape in form.leaves)
    names = (name for (name, _), end in zip(form.leaves, ends, strict=True) if entry < end)
    name = next(names, "release")
    return "the release" if name == "release" else f"`{name}`"


def unpaired_place(replay: Tape) -> Place | None:
    """Find a draw that has no rule and whose law differs from the record's."""
    assert replay.record is not None
    for place, ours in replay.draws.signatures.items():
        if any(x != y for x, y in zip(ours, replay.record.draws.signatures[place], strict=False)):
            return place
    return next(iter(replay.unpaired), None)

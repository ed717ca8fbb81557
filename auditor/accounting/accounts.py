"""Turns the moves of a replay into charges, with the steps that a report lists.

Worker processes import this module, so it must not import JAX.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from auditor.accounting.composition import (
    CHOICE,
    FINEST_LEVELS,
    GRID_ERROR,
    LAPLACE,
    LEVELS,
    NORMAL,
    PURE,
    Charge,
    is_gridded,
    loss_of,
)
from auditor.accounting.draws import Place
from auditor.accounting.runs import Obstacle
from auditor.accounting.shifts import Shift, Shifts, Steps, Unaccounted, least_shifts
from auditor.accounting.tape import Fault, Observation, Tape
from auditor.spec.claims import Claim

_NAMES = {"two_sided_geometric": "TwoSidedGeometric"}
_CHOICES = _COIN, _CATEGORY = "Bernoulli", "Categorical"


class Goal(NamedTuple):
    """This says in which notion an account is wanted, and how closely."""

    claim: Claim
    # Any loss under this will do, since another pair costs as much. Under 0, none will.
    bar: float


class Step(NamedTuple):
    """This is what one place in the code adds to one step of the composition."""

    place: Place
    distribution: str
    scale: float | None
    # For a discrete draw, this is the largest change in the log probability of an outcome.
    sensitivity: float
    rate: float | None = None

    @property
    def is_choice(self) -> bool:
        return self.distribution in _CHOICES


@dataclass
class Account:
    """An account is the loss that the noise covers on one run, or the reason why it covers none."""

    charges: list[Charge] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    loss: float = math.inf
    # The moves may be this share too large, from rounding.
    rounding: float = 0.0
    fault: Fault | None = None
    # This is why a sampled batch earned no credit.
    refusal: Fault | None = None

    @property
    def rank(self) -> tuple[bool, float, bool]:
        """Order the accounts of one pair, best first. A fault that names a factor says most."""
        names_factor = self.fault is not None and self.fault.kind.startswith("factor")
        return self.fault is not None, self.loss, not names_factor

    @property
    def total_shift(self) -> float:
        """Add up the additive noise's shifts, in the norm of each law."""
        if self.fault:
            return math.inf
        squares = sum(each.reach**2 for each in self.charges if each.law == NORMAL)
        return math.sqrt(squares) + sum(each.reach for each in self.charges if each.law != NORMAL)

    def is_within(self, claim: Claim) -> bool:
        """Tell whether the claim holds, once rounding and the accountant's grid are allowed for."""
        if self.fault or not claim._is_refuted_by(self.loss):
            return not self.fault
        if self.loss > claim._claimed * (1.05 + 10 * self.rounding) + 1e-6:
            return False
        grid = 1 + GRID_ERROR * is_gridded(self.charges, claim)
        least = loss_of(self.charges, claim, 1 + self.rounding, FINEST_LEVELS)
        return least is not None and not claim._is_refuted_by(least / grid)

    def compose(self, goal: Goal) -> "Account":
        claim, loss = goal.claim, None
        for levels in LEVELS:
            if (loss := loss_of(self.charges, claim, levels=levels)) is None or loss <= goal.bar:
                break
        if loss is None:
            raise Obstacle(
                f"the mechanism takes several noisy steps, and {type(claim).__name__} has no "
                "theorem for composing them. Claim ApproxDP or RenyiDP to have them accounted"
            )
        self.loss = math.inf if math.isnan(loss) else loss
        return self

    def add_shifts(self, record: Tape, shifts: Iterable[Shift]) -> None:
        for shift in shifts:
            if shift.squares:
                self.charges.append(Charge(NORMAL, shift.mu))
            if shift.sizes:
                self.charges.append(Charge(LAPLACE if shift.is_laplace else PURE, shift.epsilon))
            self.add_steps(record, shift)

    def add_steps(self, record: Tape, shift: Shift, rate: float | None = None) -> None:
        draws = record.draws.register.draws
        for costs, power in ((shift.squares, 0.5), (shift.sizes, 1)):
            by_place: dict[Place, list[int]] = defaultdict(list)
            for number in costs:
                by_place[draws[number].place].append(number)
                if number in record.draws.entangled:
                    place = draws[number].place
                    raise Unaccounted(Fault("reused", place, noise=place))
            for place, numbers in by_place.items():
                draw = draws[max(numbers, key=costs.__getitem__)]
                size = float(sum(costs[number] for number in numbers)) ** power
                name = _NAMES.get(draw.law, draw.law.title())
                self.steps.append(Step(place, name, draw.scale, size * (draw.scale or 1), rate))

    def add_choices(self, replay: Tape) -> None:
        for place, recorded, replayed in replay.choices:
            with np.errstate(all="ignore"):
                changes = np.nanmax(np.abs(np.log(recorded) - np.log(replayed)), axis=-1)
            name = _COIN if recorded.shape[-1] == 2 else _CATEGORY
            for on_a, on_b, change in zip(
                recorded.tolist(), replayed.tolist(), changes, strict=True
            ):
                self.charges.append(Charge(CHOICE, masses=(tuple(on_a), tuple(on_b))))
                self.steps.append(Step(place, name, None, float(change)))

    def allow_for_rounding(self, record: Tape, moves: Mapping[int, np.ndarray]) -> None:
        slack = size = spacing = 0.0
        for number, move in moves.items():
            seen = record.observations[number]
            slack += norm_of(seen.slack[move != 0]) ** 2
            size, spacing = size + norm_of(move) ** 2, max(spacing, seen.spacing)
        if size and math.isfinite(slack):
            # The second term is for the arithmetic that led up to the values, such as a clip.
            self.rounding = max(self.rounding, math.sqrt(slack / size) + 256 * spacing)


def norm_of(values: np.ndarray) -> float:
    return math.sqrt(np.einsum("i,i", values, values, dtype=float))


def account_of(replay: Tape, goal: Goal) -> Account:
    """Charge for a replay's moves and choices, with no credit for sampling."""
    record, account = replay.record, Account()
    assert record is not None
    try:
        account.add_shifts(record, shifts_of(replay).by_step.values())
    except Unaccounted as failure:
        return Account(fault=failure.fault)
    account.add_choices(replay)
    account.allow_for_rounding(record, replay.moves)
    return account.compose(goal)


def shifts_of(
    replay: Tape,
    moves: Mapping[int, np.ndarray] | None = None,
    steps: Steps | None = None,
    *,
    keeps_columns: bool = False,
) -> Shifts:
    record = replay.record
    assert record is not None
    observations = list(record.observations)
    for number, held in replay.held.items():
        seen = observations[number]
        is_held = np.arange(seen.value.size) < held
        observations[number] = seen._replace(weights=seen.weights * is_held)
    return least_shifts(
        observations,
        replay.moves if moves is None else moves,
        steps_by_period(record) if steps is None else steps,
        record.draws.register.draws,
        keeps_columns=keeps_columns,
    )


def observations_by_place(record: Tape) -> dict[Place, list[int]]:
    found = defaultdict(list)
    for number, seen in enumerate(record.observations):
        found[record.place_of(seen.source)].append(number)
    return found


def steps_by_period(record: Tape) -> list[int]:
    """Number the steps. Where a line adds noise to each layer in turn, one round is one step."""
    steps = [0] * len(record.observations)
    for numbers in observations_by_place(record).values():
        period = _period([record.observations[number] for number in numbers])
        for turn, number in enumerate(numbers):
            steps[number] = numbers[turn - turn % period]
    return steps


def _period(observations: Sequence[Observation]) -> int:
    shapes = [each.shape for each in observations]
    periods = (k for k in range(1, len(shapes) + 1) if len(shapes) % k == 0)
    return next(k for k in periods if shapes[k:] == shapes[: len(shapes) - k])

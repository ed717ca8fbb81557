"""Records the outputs of a run's noise steps, or puts an earlier run's outputs in their place.

A noisy value is *closed* when it is written to the tape, or replaced from it. From then on it is
the same on both datasets, and counts as public. Worker processes import this module, so it must
not import JAX.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_expit, log_ndtr

from auditor.accounting.draws import UNIFORM, Chance, Draws, Place, Register, Sampler
from auditor.accounting.shadows import ENTRY_BITS, NO_COLUMN, Shadow, Shape, compact, total
from auditor.core.releases import Structure

# A value may be off by this many of its dtype's spacings.
ROUNDINGS = 4
# Two scales or probabilities are the same if they agree this closely.
_SAME = 1e-6


class Closing(Enum):
    """This says how long a noisy value stays open. Every choice gives a valid account."""

    # It closes where noise is added to anything else, as a textbook's analysis does.
    AT_ONCE = auto()
    # So it does, unless that is all zeros, as the start of a sum of correlated noise is.
    PAST_ZEROS = auto()
    # It stays open through sums and scalar factors, so that several noises on it count together.
    AFTER_SUMS = auto()
    # It stays open through all linear maps, and a comparison records only its outcome.
    LAST = auto()


@dataclass(frozen=True)
class Plan:
    """A plan says how a run is recorded."""

    closing: Closing = Closing.AT_ONCE
    # The noise of these places is not followed, and is simply the same on both datasets.
    shared: frozenset[Place] = frozenset()
    # Every threshold on a noisy value is passed, but for those with these numbers.
    opens_gates: bool = False
    shut: frozenset[int] = frozenset()
    # A replay keeps the outcomes of only so many comparisons on each place's noise.
    kept: Mapping[Place, int] = field(default_factory=dict)
    # The others get this outcome, or the opposite of the recorded one if it is None.
    unkept: bool | None = None


class Fault(NamedTuple):
    """A fault is a difference between two runs that no shift of the noise accounts for."""

    kind: str
    place: Place | None = None
    detail: str = ""
    # This is the noise that it concerns.
    noise: Place | None = None


@dataclass(eq=False)
class Noisy:
    """This is an array with its shadow. Closing it writes to `value`, and removes the shadow."""

    value: np.ndarray
    shadow: Shadow | None


class Observation(NamedTuple):
    """An observation is a closed value, or the two sides' difference in a comparison."""

    source: int
    shape: Shape
    value: np.ndarray
    # These are by (term, entry). A range stands for one term with consecutive columns.
    columns: np.ndarray | range
    # This broadcasts to the columns.
    weights: np.ndarray
    # The value is known to within this, relative to `size`.
    spacing: float
    outcomes: np.ndarray | None = None
    # Only the sign of the value is held fixed: by entry, it must not fall (1) or not rise (−1).
    signs: np.ndarray | None = None
    # These are the magnitudes that were rounded, if they are not the value's own.
    size: np.ndarray | None = None

    @property
    def slack(self) -> np.ndarray:
        size = np.abs(self.value) if self.size is None else self.size
        return ROUNDINGS * self.spacing * size.astype(np.float32 if self.spacing > 1e-9 else float)


class Choice(NamedTuple):
    """This is a discrete draw whose probabilities, by (draw, outcome), differ between the runs."""

    place: Place
    recorded: np.ndarray
    replayed: np.ndarray


class Tape:
    """A tape records one run. Given a `record`, it replays that, and keeps how far values moved."""

    def __init__(
        self,
        register: Register,
        chance: Chance,
        size: int,
        plan: Plan,
        record: "Tape | None" = None,
    ) -> None:
        self.draws, self.plan, self.record = Draws(register, chance, size), plan, record
        self.observations: list[Observation] = []
        # By observation, this is the recorded value less this run's own, on the same noise.
        self.moves: dict[int, np.ndarray] = {}
        self.choices: list[Choice] = []
        self.faults: list[Fault] = []
        # This says why the run cannot be trusted, if it cannot.
        self.obstacle: str | None = None
        self.gates, self.has_gate, self.shut_chance = 0, False, 0.0
        # The values with this place's noise are sorted, or compared with each other in turn.
        self.ranked: Place | None = None
        # The run drew from Python's `random` or `secrets`, which is noticed and not replayed.
        self.has_unseen_draws = False
        self.shut_place: Place | None = None
        self.compared: Counter[Place] = Counter()
        # These are the least and the greatest probability of each selector's coins.
        self.rate_ranges: dict[Place, tuple[float, ...]] = {}
        # By observation, this counts the first comparisons, which alone were held.
        self.held: dict[int, int] = {}
        # The discrete draws of these places could not be matched with the record's.
        self.unpaired: list[Place] = []
        # The mechanism's output is filled in by the caller, as its form and its numbers.
        self.form, self.release, self.spacing = Structure(""), np.zeros(0), 0.0
        self._events: dict[tuple[str, Place], list[Any]] = defaultdict(list)
        self._coin_columns: dict[int, set[int]] = {}
        self._doubled: set[Place] = set()
        self._read: Counter[tuple[str, Place]] = Counter()

    def place_of(self, number: int) -> Place:
        return self.draws.register.draws[number].place

    def noise(
        self,
        place: Place,
        identity: Hashable,
        law: str,
        scale: Any,
        shape: Shape,
        dtype: Any,
        sampler: Sampler | None = None,
    ) -> Noisy:
        """Draw additive noise at location 0. A geometric law's log mass falls by 1 per `scale`."""
        lattice = 1 / float(scale) if law.endswith("geometric") else 0.0
        number, standard = self.draws.standard(place, identity, law, shape, lattice, sampler)
        value = standard * np.asarray(scale, standard.dtype)
        value = np.asarray(np.round(value) if lattice else value, dtype)
        if place in self.plan.shared:
            return Noisy(value, None)
        law = self.draws.register.draws[number].law
        noisy = Noisy(value, Shadow.of_draw(number, law, scale, shape))
        if np.size(scale) == 1:
            self.hold_factor(noisy, place, float(np.ravel(scale)[0]))
        return noisy

    def uniform(self, place: Place, identity: Hashable, shape: Shape, dtype: Any) -> Noisy:
        number, values = self.draws.uniform(place, identity, shape)
        self.draws.uniforms.append((number, math.prod(shape)))
        return Noisy(np.array(values, dtype), Shadow.of_draw(number, UNIFORM, 1.0, shape))

    def hold_factor(self, noisy: Noisy, place: Place, factor: float) -> None:
        """Note a scalar factor that was just applied. A replay puts the recorded one in its place.

        A scale that differs is then named where it arises, and the rest can still be accounted.
        """
        if self.plan.closing is not Closing.AFTER_SUMS or noisy.shadow is None:
            return
        noise = self.place_of(noisy.shadow.source)
        recorded = self._exchange(("factor", noise), factor)
        if recorded is not None and not math.isclose(recorded, factor, rel_tol=_SAME):
            self.faults.append(Fault("factor", place, f"{recorded:.6g} and {factor:.6g}", noise))
            if factor and math.isfinite(factor) and noisy.value.dtype.kind == "f":
                noisy.value *= recorded / factor
                noisy.shadow = noisy.shadow.scaled(recorded / factor)

    def counts_as_value(self, shadow: Shadow, addends: Sequence[Any], *, is_data: bool) -> bool:
        """Tell whether noise meets a value in these addends. A replay takes the record's word."""
        if self.plan.closing is not Closing.PAST_ZEROS or not addends:
            return bool(addends)
        own = is_data or any(map(np.any, addends))
        recorded = self._exchange(("addend", self.place_of(shadow.source)), own)
        return own if recorded is None else recorded

    def note_meeting(self, shadow: Shadow, addend: Any) -> None:
        """Note the scale with which noise is added. An addend of 0 may only start a sum."""
        draw = self.draws.register.draws[shadow.source]
        if not draw.is_scale_settled and shadow.weights.size:
            draw.scale = float(np.abs(compact(shadow.weights)).max())
            draw.is_scale_settled = self.plan.closing is Closing.AT_ONCE or bool(np.any(addend))

    def close(self, noisy: Noisy) -> None:
        shadow, noisy.shadow = noisy.shadow, None
        if shadow is None or not noisy.value.size:
            return
        if UNIFORM in shadow.laws:
            self._note_use_of_uniforms(shadow)
            return
        if self.draws.register.draws[shadow.source].scale is None:
            self.note_meeting(shadow, 0)
        if (recorded := self._observe("value", noisy.value, shadow)) is not None:
            has_noise = np.any(compact(shadow.weights) != 0, axis=0)
            np.copyto(noisy.value, recorded.value.reshape(shadow.shape), "unsafe", has_noise)

    def compare(
        self, margin: Noisy, size: np.ndarray, outcomes: np.ndarray, *, is_gate: bool
    ) -> np.ndarray:
        """Return whether each margin counts as positive, where `outcomes` says whether it is.

        A gate compares a noisy value with a threshold that has no noise.
        """
        assert margin.shadow is not None
        self.draws.note_event()
        shape, shadow = outcomes.shape, margin.shadow.reshaped((outcomes.size,))
        values, size, outcomes = margin.value.ravel(), size.ravel(), outcomes.flatten()
        is_shut = np.zeros(values.size, bool)
        if is_gate and self.plan.opens_gates:
            is_shut = self._shut_gates(self.place_of(shadow.source), values.size)
            self._note_passing(_passing_chances(shadow, values, is_shut))
            outcomes = ~is_shut
        is_open = np.any(shadow.weights != 0, axis=0) & ~is_shut
        if is_open.any():
            part = replace(
                shadow, columns=shadow.columns[:, is_open], weights=shadow.weights[:, is_open]
            )
            outcomes[is_open] = self._outcomes(
                values[is_open], part, size[is_open], outcomes[is_open]
            )
        return outcomes.reshape(shape)

    def _outcomes(
        self, values: np.ndarray, shadow: Shadow, size: np.ndarray, outcomes: np.ndarray
    ) -> np.ndarray:
        place = self.place_of(shadow.source)
        kept = max(0, self.plan.kept.get(place, 2**62) - self.compared[place])
        self.compared[place] += values.size
        # A Gaussian's shift must not depend on the outcome, so its value is held and not its sign.
        signs = None if "normal" in shadow.laws else np.where(outcomes, 1, -1)
        details = {"outcomes": outcomes, "signs": signs, "size": size}
        recorded = self._observe("comparison", values, shadow, kept, **details)
        if recorded is None or recorded.outcomes is None:
            return outcomes
        held = recorded.outcomes.copy()
        held[kept:] = ~held[kept:] if self.plan.unkept is None else self.plan.unkept
        return held

    def argmax(self, noisy: Noisy) -> np.ndarray:
        """Return the index of the greatest value on the last axis. Only its lead is held fixed."""
        assert noisy.shadow is not None
        shadow, values = noisy.shadow, noisy.value
        own = np.argmax(values, axis=-1)
        best = self._exchange(("argmax", self.place_of(shadow.source)), own)
        best = best if best is not None and best.shape == own.shape else own
        best = np.minimum(best, values.shape[-1] - 1)
        at = best[..., None]
        top = replace(
            shadow,
            columns=np.take_along_axis(shadow.columns, at[None], -1),
            weights=np.take_along_axis(shadow.weights, at[None], -1),
        )
        winners = np.take_along_axis(values, at, -1)
        leads = total([top, shadow.scaled(-1)], values.shape)
        details: dict[str, Any] = {
            "signs": np.ones(values.size),
            "size": (abs(winners) + abs(values)).ravel(),
        }
        self._observe("lead", winners - values, leads, **details)
        return best

    def coins(self, uniforms: Noisy, rates: Any) -> np.ndarray:
        """Return whether each uniform counts as being under its rate."""
        assert uniforms.shadow is not None
        shape = np.broadcast_shapes(uniforms.value.shape, np.shape(rates))
        rates = np.broadcast_to(np.clip(np.asarray(rates, float), 0, 1), shape)
        place, outcomes = self.place_of(uniforms.shadow.source), np.asarray(uniforms.value < rates)
        if not self.draws.selector_at(place):
            self._note_use_of_uniforms(uniforms.shadow.broadcast(shape), is_coin=True)
            masses = np.stack([1 - rates, rates], -1)
            self.draws.masses[uniforms.shadow.source] = masses[..., ::-1]
            return self.choose(place, masses, outcomes)
        columns = uniforms.shadow.broadcast(shape).columns[0]
        is_forced = np.isin(columns, list(self.draws.forced))
        for column, rate in zip(columns[is_forced].tolist(), rates[is_forced], strict=True):
            self.draws.rates[self.draws.forced[column]] = float(rate)
        if rates.size:
            seen = *self.rate_ranges.get(place, ()), float(rates.min()), float(rates.max())
            self.rate_ranges[place] = min(seen), max(seen)
        return outcomes

    def _note_use_of_uniforms(self, shadow: Shadow, *, is_coin: bool = False) -> None:
        """Note a uniform that decides a coin and something else too. They are not independent."""
        columns, known = shadow.columns.ravel(), self._coin_columns.get(shadow.source, set())
        if is_coin or known:
            if not known.isdisjoint(columns.tolist()) or np.unique(columns).size < columns.size:
                self._doubled.add(self.place_of(shadow.source))
            self._coin_columns.setdefault(shadow.source, known).update(columns.tolist())

    def choose(self, place: Place, masses: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """Return the outcomes of a discrete draw, whose masses lie along their last axis."""
        masses = masses / masses.sum(axis=-1, keepdims=True)
        masses = np.broadcast_to(masses, (*outcomes.shape, masses.shape[-1]))
        recorded = self._exchange(("choice", place), (masses, outcomes.copy()), is_needed=False)
        if recorded is None or recorded[0].shape != masses.shape:
            self.unpaired += [place] if self.record else []
            return outcomes
        differs = ~np.isclose(recorded[0], masses, rtol=1e-12, atol=0).all(axis=-1)
        if differs.any():
            self.choices.append(Choice(place, recorded[0][differs], masses[differs]))
        return recorded[1].copy()

    def keep(self, place: Place, identity: Hashable, chance: float) -> bool:
        """Decide whether a key is released, which a library does with this probability."""
        self.has_gate, masses = True, np.array([1 - chance, chance])
        outcome = self.draws.categories(place, identity, masses, ())
        if self.plan.opens_gates and self._shut_gates(place, 1)[0]:
            self._note_passing([chance])
            return False
        if self.plan.opens_gates:
            outcome = np.array(int(chance > 0))
        if self._exchange(("gate", place), True) is None and self.record is not None:
            return bool(outcome)
        return bool(self.choose(place, masses, np.asarray(outcome)))

    def finish(self) -> None:
        """Note any step of the record that this run did not take."""
        for place in self._doubled.intersection(choice.place for choice in self.choices):
            self.obstacle = (
                f"a uniform of {place} decides a coin that reads the data, and something else too. "
                "Draw a fresh one for each coin, or draw the outcome with its probabilities"
            )
        for key, events in self.record._events.items() if self.record else ():
            kind, place = key
            if self._read[key] < len(events):
                if kind == "choice":
                    self.unpaired.append(place)
                elif place not in self.plan.kept:
                    self.faults.append(Fault("steps", place, noise=place))

    def _note_passing(self, chances: Iterable[float]) -> None:
        """Add to the chance that some shut gate would be passed, each with noise of its own."""
        for chance in chances:
            self.shut_chance += (1 - self.shut_chance) * float(chance)

    def _shut_gates(self, place: Place, count: int) -> np.ndarray:
        self.gates += count
        is_shut = np.isin(np.arange(self.gates - count, self.gates), list(self.plan.shut))
        self.shut_place = place if is_shut.any() else self.shut_place
        return is_shut

    def _exchange(self, key: tuple[str, Place], own: Any, *, is_needed: bool = True) -> Any:
        """Write an event to a record. In a replay, read the next event of its kind, if any."""
        if self.record is None:
            self._events[key].append(own)
            return None
        events, number = self.record._events.get(key, ()), self._read[key]
        self._read[key] += 1
        if number < len(events):
            return events[number]
        if is_needed and key[1] not in self.plan.kept:
            self.faults.append(Fault("steps", key[1], noise=key[1]))
        return None

    def _observe(
        self, kind: str, values: np.ndarray, shadow: Shadow, kept: int | None = None, **details: Any
    ) -> Observation | None:
        """Record values. In a replay, return their record and keep how far the first ones moved."""
        place, values = self.place_of(shadow.source), values.ravel()
        spacing = float(np.finfo(values.dtype).eps) if values.dtype.kind == "f" else 0.0
        own = Observation(shadow.source, shadow.shape, values, *_flat(shadow), spacing, **details)
        number = self._exchange((kind, place), len(self.observations))
        if self.record is None:
            self.observations.append(own._replace(value=values.copy()))
        if self.record is None or number is None:
            return None
        recorded = self.record.observations[number]
        if kept is not None and kept < values.size:
            self.held[number] = kept
        if kept == 0 and recorded.shape == own.shape:
            return recorded
        # With no noise, two runs need not share their draws for their values to be comparable.
        if fault := _mismatch(recorded, own, pairs_draws=self.draws.chance.volume > 0):
            self.faults.append(Fault(*fault[:1], place, fault[1], place))
            return recorded if recorded.shape == own.shape else None
        if np.array_equal(recorded.value, values):
            return recorded
        with np.errstate(all="ignore"):
            is_equal = (recorded.value == values) | (np.isnan(recorded.value) & np.isnan(values))
            move = np.subtract(recorded.value, values, dtype=np.result_type(values, np.float32))
            move[is_equal | (np.abs(move) <= np.nan_to_num(recorded.slack, posinf=0))] = 0
        move *= np.any(recorded.weights != 0, axis=0)
        move[len(move) if kept is None else kept :] = 0
        if move.any():
            self.moves[number] = move
        return recorded


def _flat(shadow: Shadow) -> tuple[np.ndarray | range, np.ndarray]:
    """Flatten a shadow's columns and weights, in as little memory as they allow."""
    columns, weights = shadow.columns.reshape(shadow.terms, -1), compact(shadow.weights)
    weights = weights.reshape(1, 1) if weights.size == 1 else shadow.weights.reshape(columns.shape)
    first = int(columns[0, 0])
    has_span = shadow.terms == 1 and int(columns[0, -1]) - first == columns.size - 1
    if has_span and first != NO_COLUMN and (columns[0, 1:] > columns[0, :-1]).all():
        return range(first, first + columns.size), weights
    return columns, weights


def as_array(columns: np.ndarray | range) -> np.ndarray:
    return np.arange(columns.start, columns.stop)[None] if isinstance(columns, range) else columns


def draws_in(columns: np.ndarray | range) -> set[int]:
    if isinstance(columns, range):
        return {columns.start >> ENTRY_BITS}
    return set(np.unique(columns[columns != NO_COLUMN] >> ENTRY_BITS).tolist())


def _mismatch(
    first: Observation, second: Observation, *, pairs_draws: bool
) -> tuple[str, str] | None:
    """Give the kind of fault and its detail, unless two values have the same noise."""
    if first.shape != second.shape:
        return "shape", f"{first.shape} and {second.shape}"
    are_ranges = isinstance(first.columns, range) and isinstance(second.columns, range)
    ours, theirs = (x.columns if are_ranges else as_array(x.columns) for x in (first, second))
    if not are_ranges and len(ours) != len(theirs):
        return "steps", ""
    if pairs_draws and not (ours == theirs if are_ranges else np.array_equal(ours, theirs)):
        return "steps", ""
    weights = np.broadcast_arrays(first.weights, second.weights)
    floor = _SAME * float(np.abs(np.nan_to_num(first.weights)).max())
    differs = ~np.isclose(weights[0], weights[1], rtol=_SAME, atol=floor * _SAME, equal_nan=True)
    if differs.any():
        return "scale", " and ".join(f"{abs(each[differs][0]):.6g}" for each in weights)
    return None


def _passing_chances(shadow: Shadow, margins: np.ndarray, chosen: np.ndarray) -> Iterable[float]:
    """Give the chance that noise lifts each chosen margin, which has none yet, above 0."""
    if not chosen.any():
        return []
    (law, *others), weights = shadow.laws, np.abs(shadow.weights[:, chosen])
    if others or (law != "normal" and (weights != 0).sum(axis=0).max() > 1):
        return [math.nan]
    with np.errstate(all="ignore"):
        z = margins[chosen] / np.linalg.norm(weights, axis=0)
        if law == "laplace":
            return np.where(z < 0, np.exp(z) / 2, 1 - np.exp(-z) / 2)
    tail = {"normal": log_ndtr, "logistic": log_expit}.get(law)
    return np.exp(tail(z)) if tail else [math.nan]

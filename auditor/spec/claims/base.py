"""What the report, the combinators and the methods ask of a claim.

Every default is sound for any notion, so an override only adds power or a theorem.

From a claim's fields in a report, back to its class and to words.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields, replace
from enum import Enum, auto
from typing import Any, ClassVar, Self

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import real_number
from auditor.spec.datasets import format_value
from auditor.stats.divergences import repeated
from auditor.stats.one_run import Curve, Tally, breaks_curve, implied_curve

RELATIVE_SLACK = 1e-6
ABSOLUTE_SLACK = 1e-9

# By name, whether a tally of guesses shows that the loss is above some value.
GuessTests = dict[str, Callable[[Tally], bool]]

# By its name in a report, each class that states a `_notion`.
NOTIONS: dict[str, type["BaseClaim"]] = {}


class Scale(Enum):
    """What a loss is like, which says how the error of a sampled one grows with it."""

    LOG_ODDS = auto()
    SQUARE = auto()
    LINEAR = auto()


@dataclass(frozen=True)
class BaseClaim(ABC):
    """What a user may claim: that a distance, over some pairs of datasets, is at most a number."""

    # Its name in a report, and that of its number in a sentence.
    _notion: ClassVar[str]
    _symbol: ClassVar[str]
    # The field that holds the number.
    _measured: ClassVar[str] = "epsilon"
    # Without one, a pass does not say how large a leak it would have caught.
    _scale: ClassVar[Scale | None] = None

    def __init_subclass__(cls) -> None:
        if notion := vars(cls).get("_notion"):
            # The same class comes again if its file is loaded again.
            if NOTIONS.get(notion, cls).__name__ != cls.__name__:
                raise TypeError(f"{NOTIONS[notion].__name__} already has the notion {notion!r}")
            NOTIONS[notion] = cls

    def __post_init__(self) -> None:
        name = f"{type(self).__name__}'s {self._measured}"
        claimed = real_number(name, getattr(self, self._measured))
        if not 0 <= claimed < math.inf:
            raise AuditError(f"{name} is {claimed:g}. Claim a finite value of 0 or more.")
        object.__setattr__(self, self._measured, claimed)

    def _require_probability(self, field: str) -> None:
        name = f"{type(self).__name__}'s {field}"
        value = real_number(name, getattr(self, field))
        if not 0 <= value < 1:
            raise AuditError(f"{name} is {value:g}. Claim a probability in [0, 1).")
        object.__setattr__(self, field, value)

    @property
    def _claimed(self) -> float:
        return float(getattr(self, self._measured))

    @property
    @abstractmethod
    def _distance(self) -> "Claim":
        """What is measured on each pair."""

    def _is_refuted_by(self, loss: float) -> bool:
        return loss > self._claimed * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK

    def _as_data(self) -> dict[str, Any]:
        return {"notion": self._notion, **asdict(self)}

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        """Its other fields in words, to follow "ε ≤ 1"."""
        held = (f.name for f in fields(cls) if f.name != cls._measured and f.name in data)
        return "".join(f" at {name} = {format_value(data[name])}" for name in held)

    # The theorems behind `auditor.combinators`. Each gives None where there is none.

    def _subsampled(self, q: float) -> "BaseClaim | None":
        """If each record is in the subsample with probability q.

        The two laws are then mixtures that share a part of 1 − q. So a jointly convex distance,
        such as any f-divergence, shrinks q-fold.
        """
        return None

    def _grouped(self, k: int) -> "BaseClaim | None":
        """For datasets that are k > 1 steps apart."""
        return None

    def _implied_by(self, other: "BaseClaim") -> "BaseClaim | None":
        """What another claim implies in this notion, at this one's order or for its record."""
        return other if type(other) is type(self) else None

    def _composed(self, terms: Sequence[Self]) -> "BaseClaim | None":
        """For mechanisms that run in turn. `terms` are what `_implied_by` gave for them."""
        return None

    def _summed(self, terms: Sequence[Self], *chances: str) -> Self | None:
        """For a notion whose numbers add, as do these fields, which are probabilities."""
        totals = {name: sum(getattr(term, name) for term in terms) for name in chances}
        if any(total >= 1 for total in totals.values()):
            return None
        return replace(self, **{self._measured: sum(term._claimed for term in terms)}, **totals)


@dataclass(frozen=True)
class Claim(BaseClaim):
    """A promise about all neighbours. A subclass needs `_notion`, `_symbol` and `_loss`."""

    # Whether k independent draws have exactly k times the distance of one.
    _adds_over_draws: ClassVar[bool] = False
    # Whether it is a mean over the outputs that their far tails do not move. And whether it is
    # smooth in their masses too, so that a jackknife removes the bias of its estimate.
    _is_mean: ClassVar[bool] = False
    _is_smooth: ClassVar[bool] = False

    @property
    def _distance(self) -> "Claim":
        return self

    @property
    def _order(self) -> float:
        """That of the Rényi divergence which it is most like. No bound rests on it."""
        return 1.0

    @property
    def _delta(self) -> float:
        """The probability of a leak that it does not count. No bound rests on it."""
        return 0.0

    @abstractmethod
    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """The distance between two laws on one partition, whose cells lie along the last axis.

        Merging cells must not raise it. Nor may raising `log_q`: callers round Q up against the
        accusation, so its masses can add up to more than 1.
        """

    def _loss_ceiling(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """At least that distance, where `_loss` is a search that may fall short of it."""
        return self._loss(log_p, log_q)

    def _loss_floor(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """At most the distance, where `_loss` is a search that is slow."""
        return self._loss(log_p, log_q)

    def _loss_of_draws(self, log_p: np.ndarray, log_q: np.ndarray, draws: int) -> np.ndarray:
        """The distance for several independent draws: exact if it adds, or else from below."""
        if draws == 1 or self._adds_over_draws:
            return draws * self._loss(log_p, log_q)
        rows = zip(*(side.reshape(-1, side.shape[-1]) for side in (log_p, log_q)), strict=True)
        return np.reshape([self._loss(*repeated(p, q, draws)) for p, q in rows], log_p.shape[:-1])

    def _loss_of_event(self, p: np.ndarray | float, q: np.ndarray | float) -> np.ndarray:
        """What events of these probabilities show. It rises with p and falls with q."""
        p, q = np.clip(p, 0, 1), np.clip(q, 0, 1)
        with np.errstate(all="ignore"):
            laws = (np.stack([np.log(x), np.log1p(-x)], axis=-1) for x in (p, q))
            return np.where(p > q, self._loss(*laws), 0.0)

    def _of_gaussian(self, mu: float) -> float:
        """The distance between N(mu, 1) and N(0, 1). It only plans and estimates."""
        from auditor.stats.standard_laws import log_cell_masses  # SciPy is slow to import.

        edges = np.linspace(-10, mu + 10, 2000)
        (log_p, _), (_, log_q) = (log_cell_masses("normal", x, 1, edges) for x in (mu, 0))
        return float(self._loss(log_p, log_q))

    # How runs bound it. Each cell of a frozen partition has a score, which is about its log ratio.

    def _measures(self) -> tuple["Claim", ...]:
        """Distances that sampling can bound, each of which is at most this one."""
        return (self,)

    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """f ≥ 0 and g > 0, by cell, whose means under P and Q bound the distance.

        By default they mark one event. `trace` leaves out the runs where g is 0, and allows for
        that only under an `EventClaim`.
        """
        inside = (scores > 0).astype(float)
        return inside, np.maximum(inside, 1e-100)

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        """That lower bound. It rises with the mean of f and falls with the mean of g."""
        return float(self._loss_of_event(mean_f, mean_g))

    # How the guesses of a one-run audit bound it.

    def _trade_off(self, loss: float) -> Curve:
        """The curve that every mechanism meets whose distance is at most `loss`."""
        return implied_curve(lambda log_p, log_q: self._loss_floor(log_p, log_q) > loss)

    def _guess_tests(self, loss: float) -> GuessTests:
        """The same names at every loss. An audit is planned for the first."""
        curve = self._trade_off(loss)
        return {"trade_off": lambda tally: breaks_curve(tally, curve)}


@dataclass(frozen=True)
class EventClaim(Claim):
    """A claim that one event can refute. Cells score 1 inside the event and 0 outside.

    A subclass gives `_event_loss` in place of `_loss`.
    """

    @abstractmethod
    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """The loss shown by events of these log probabilities; NaN or negative if none.

        It rises with p and falls with q. At a fixed ratio p / q it is least at one end of any
        range of q, which is where `trace` looks.
        """

    def _nested_losses(self, log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cells by falling likelihood ratio, and the loss of each leading set of them.

        The best event is one of these sets (Neyman and Pearson 1933).
        """
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            order = np.argsort(log_q - log_p, axis=-1, kind="stable")
            p, q = (
                np.logaddexp.accumulate(np.take_along_axis(side, order, -1), axis=-1)
                for side in (log_p, log_q)
            )
            return order, np.fmax(self._event_loss(p, q), 0.0)

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return self._nested_losses(log_p, log_q)[1].max(axis=-1)

    def _loss_of_event(self, p: np.ndarray | float, q: np.ndarray | float) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.fmax(self._event_loss(np.log(p), np.log(q)), 0.0)

    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores, scores


def notion_named(notion: str, report: str | None = None) -> type[BaseClaim]:
    """`report` is the file to blame, if it came from one."""
    if notion not in NOTIONS:
        raise AuditError(
            f"this release of dpaudit does not know the notion {notion!r}. Upgrade dpaudit. "
            f"It knows: {', '.join(sorted(NOTIONS))}.",
            report,
        )
    return NOTIONS[notion]


def claim_of(data: Mapping[str, Any]) -> BaseClaim:
    """Keys that are not the notion's own are ignored."""
    notion = notion_named(data["notion"])
    for field in fields(notion):
        if field.name not in data and field.default is MISSING:
            raise AuditError(f"{field.name!r} is a required field of a claim of {notion._notion}.")
    return notion(
        **{field.name: data[field.name] for field in fields(notion) if field.name in data}
    )


def symbol_of(notion: str) -> str:
    return notion_named(notion)._symbol


def describe_claim(data: Mapping[str, Any]) -> str:
    notion = notion_named(data["notion"])
    return f"{notion._symbol} ≤ {data[notion._measured]:.7g}{notion._conditions(data)}"

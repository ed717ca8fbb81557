"""Define the interface of a claim, and rebuild claims from their fields in a report.

Every default method is sound for any notion, so an override only adds power or a theorem.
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

# Each named test tells whether a one-run audit's guesses show a loss above some value.
GuessTests = dict[str, Callable[[Tally], bool]]

# This maps each `_notion`, as a report names it, to its class.
NOTIONS: dict[str, type["BaseClaim"]] = {}


class Scale(Enum):
    """The scale of a loss determines how its sampling error grows with it."""

    LOG_ODDS = auto()
    SQUARE = auto()
    LINEAR = auto()


@dataclass(frozen=True)
class BaseClaim(ABC):
    """A claim states that a divergence, over some pairs of datasets, is at most a number."""

    # These name the notion in a JSON report, and the claimed number in text.
    _notion: ClassVar[str]
    _symbol: ClassVar[str]
    # This field holds the claimed number.
    _measured: ClassVar[str] = "epsilon"
    # Without a scale, a pass does not say how large a leak it would have caught.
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
        """Return the claim whose divergence is measured on each pair."""

    def _is_refuted_by(self, loss: float) -> bool:
        return loss > self._claimed * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK

    def _as_data(self) -> dict[str, Any]:
        return {"notion": self._notion, **asdict(self)}

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        """Put the claim's other fields into words, to follow a text such as "ε ≤ 1"."""
        held = (f.name for f in fields(cls) if f.name != cls._measured and f.name in data)
        return "".join(f" at {name} = {format_value(data[name])}" for name in held)

    # `auditor.combinators` uses the theorems below. Each returns None where no theorem applies.

    def _subsampled(self, q: float) -> "BaseClaim | None":
        """Return the claim that holds if each record is in the subsample with probability q.

        The two distributions are then mixtures that share a component of weight 1 − q. So a jointly
        convex divergence, such as any f-divergence, is multiplied by at most q.
        """
        return None

    def _grouped(self, k: int) -> "BaseClaim | None":
        """Return the group privacy claim, for datasets that are k > 1 steps apart."""
        return None

    def _implied_by(self, other: "BaseClaim") -> "BaseClaim | None":
        """Return what `other` implies in this notion, at this claim's order or for its record."""
        return other if type(other) is type(self) else None

    def _composed(self, terms: Sequence[Self]) -> "BaseClaim | None":
        """Return the claim of a sequential composition, from each part's `_implied_by`."""
        return None

    def _summed(self, terms: Sequence[Self], *probabilities: str) -> Self | None:
        """Add the claimed numbers and the named probabilities, unless a probability reaches 1."""
        totals = {name: sum(getattr(term, name) for term in terms) for name in probabilities}
        if any(total >= 1 for total in totals.values()):
            return None
        return replace(self, **{self._measured: sum(term._claimed for term in terms)}, **totals)


@dataclass(frozen=True)
class Claim(BaseClaim):
    """This claim bounds a divergence on every pair of neighbours.

    A subclass needs `_notion`, `_symbol` and `_loss`.
    """

    # This is true if k independent draws have exactly k times the divergence of one.
    _adds_over_draws: ClassVar[bool] = False
    # This is true if the divergence is a mean over outputs, which their far tails hardly move.
    _is_mean: ClassVar[bool] = False
    # This is true if it is also smooth in the masses, so that a jackknife removes its bias.
    _is_smooth: ClassVar[bool] = False

    @property
    def _distance(self) -> "Claim":
        return self

    @property
    def _order(self) -> float:
        """Return the order of the most similar Rényi divergence. No bound depends on it."""
        return 1.0

    @property
    def _delta(self) -> float:
        """Return the probability of a leak that the claim allows. No bound depends on it."""
        return 0.0

    @abstractmethod
    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """Return the divergence between two distributions, whose cells lie along the last axis.

        Merging cells must not raise it. Nor may raising `log_q`: callers round Q up to keep lower
        bounds valid, so its masses can add up to more than 1.
        """

    def _loss_ceiling(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """Return an upper bound on the divergence, where `_loss` may fall short of it."""
        return self._loss(log_p, log_q)

    def _loss_floor(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """Return a quick lower bound on the divergence, where `_loss` is slow."""
        return self._loss(log_p, log_q)

    def _loss_of_draws(self, log_p: np.ndarray, log_q: np.ndarray, draws: int) -> np.ndarray:
        """Return the divergence of independent draws if it is additive, or else a lower bound."""
        if draws == 1 or self._adds_over_draws:
            return draws * self._loss(log_p, log_q)
        rows = zip(*(side.reshape(-1, side.shape[-1]) for side in (log_p, log_q)), strict=True)
        return np.reshape([self._loss(*repeated(p, q, draws)) for p, q in rows], log_p.shape[:-1])

    def _loss_of_event(self, p: np.ndarray | float, q: np.ndarray | float) -> np.ndarray:
        """Return the loss shown by an event's probabilities. It rises with p and falls with q."""
        p, q = np.clip(p, 0, 1), np.clip(q, 0, 1)
        with np.errstate(all="ignore"):
            laws = (np.stack([np.log(x), np.log1p(-x)], axis=-1) for x in (p, q))
            return np.where(p > q, self._loss(*laws), 0.0)

    def _of_gaussian(self, mu: float) -> float:
        """Return the divergence of N(mu, 1) from N(0, 1), for planning and estimates only."""
        from auditor.stats.standard_laws import log_cell_masses  # SciPy is slow to import.

        edges = np.linspace(-10, mu + 10, 2000)
        (log_p, _), (_, log_q) = (log_cell_masses("normal", x, 1, edges) for x in (mu, 0))
        return float(self._loss(log_p, log_q))

    # Sampling bounds the divergence through the methods below. Each cell of a fixed partition has
    # a score, which estimates its log likelihood ratio.

    def _measures(self) -> tuple["Claim", ...]:
        """Return divergences that sampling can bound, each of which is at most this one."""
        return (self,)

    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return f ≥ 0 and g > 0 by cell, whose means under P and Q bound the divergence.

        By default they are the indicator of one event. The `trace` method leaves out the runs where
        g is 0, and allows for that only under an `EventClaim`.
        """
        inside = (scores > 0).astype(float)
        return inside, np.maximum(inside, 1e-100)

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        """Return the bound from the `_payoffs`. It rises with mean_f and falls with mean_g."""
        return float(self._loss_of_event(mean_f, mean_g))

    # A one-run audit bounds the divergence through the methods below.

    def _trade_off(self, loss: float) -> Curve:
        """Return a trade-off curve that holds whenever the divergence is at most `loss`."""
        return implied_curve(lambda log_p, log_q: self._loss_floor(log_p, log_q) > loss)

    def _guess_tests(self, loss: float) -> GuessTests:
        """Return tests of `loss`, named alike at every loss. An audit is planned for the first."""
        curve = self._trade_off(loss)
        return {"trade_off": lambda tally: breaks_curve(tally, curve)}


@dataclass(frozen=True)
class EventClaim(Claim):
    """One event can refute this kind of claim. Cells score 1 inside the event and 0 outside.

    A subclass gives `_event_loss` in place of `_loss`.
    """

    @abstractmethod
    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """Return the loss shown by events of these log probabilities, or NaN or < 0 for none.

        It rises with p and falls with q. At a fixed ratio p / q it is least at one end of any range
        of q, which is where the `trace` method looks.
        """

    def _nested_losses(self, log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sort cells by falling likelihood ratio, and return that order and each prefix's loss.

        The best event is one of these prefixes (Neyman and Pearson 1933).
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


@dataclass(frozen=True)
class VariationalClaim(Claim):
    """The difference of two means bounds this kind of claim, so paired runs bound it tightly."""

    @abstractmethod
    def _gap_payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return f and g by cell, such that E_P f − E_Q g bounds the divergence for any scores.

        The bound is tight where the scores are the log likelihood ratios.
        """

    @abstractmethod
    def _loss_from_gap(self, gap: float, scores: np.ndarray) -> float:
        """Return the bound from E_P f − E_Q g. It rises with the gap."""


def notion_named(notion: str, report: str | None = None) -> type[BaseClaim]:
    """Return the class of a notion. An error names `report`, the file that the notion came from."""
    if notion not in NOTIONS:
        raise AuditError(
            f"this release of dpaudit does not know the notion {notion!r}. Upgrade dpaudit. "
            f"It knows: {', '.join(sorted(NOTIONS))}.",
            report,
        )
    return NOTIONS[notion]


def claim_of(data: Mapping[str, Any]) -> BaseClaim:
    """Build a claim from its fields in a report, ignoring keys that the notion does not have."""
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

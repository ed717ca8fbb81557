"""Define the claims that cover only some pairs: typical ones, or those of one person."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from auditor.errors import AuditError
from auditor.spec.claims import ApproxDP, BaseClaim, Claim, KLPrivacy, Scale
from auditor.spec.datasets import (
    Dataset,
    Pair,
    changed_rows,
    differing,
    format_value,
    length,
    map_columns,
    take,
    with_row,
)
from auditor.spec.domain import Listing
from auditor.spec.records import Records


@dataclass(frozen=True)
class Relaxation(BaseClaim):
    """A relaxation is about a population's records or one person's, so it needs `Records`."""

    @abstractmethod
    def _pairs_among(self, records: Records) -> Records:
        """Return the domain of the pairs that the claim covers."""


@dataclass(frozen=True)
class PopulationClaim(Relaxation):
    """The dataset, and the record that replaces one of its own, are drawn from a population."""

    def _pairs_among(self, records: Records) -> Records:
        """Use the replace relation, which defines these notions whatever the domain's is."""
        return records._replacing()

    @property
    def _exempt(self) -> float | None:
        """Return the share of pairs that may exceed the bound, or None if it bounds their mean."""
        return None


@dataclass(frozen=True)
class OnAverageKL(PopulationClaim):
    """On-average KL privacy bounds the mean of KL(P‖Q) over random pairs by `epsilon`.

    P and Q are the output distributions on a dataset drawn from `population=`, and on that dataset
    with one record redrawn. The notion is that of Wang, Lei and Fienberg (2016).
    """

    epsilon: float

    _notion = "on_average_kl"
    _symbol = "on-average KL"
    _scale = Scale.SQUARE

    @property
    def _distance(self) -> Claim:
        return KLPrivacy(self.epsilon)

    def _subsampled(self, q: float) -> BaseClaim:
        return OnAverageKL(q * self.epsilon)

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if on_every_pair := self._distance._implied_by(other):
            return OnAverageKL(on_every_pair._claimed)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        return self._summed(terms)


@dataclass(frozen=True)
class RandomDP(PopulationClaim):
    """Random DP requires (epsilon, delta)-DP of a random pair, except with `failure_probability`.

    The pair is a dataset drawn from `population=`, and that dataset with one record redrawn. The
    bound must hold in both directions.
    """

    epsilon: float
    failure_probability: float
    delta: float = 0

    _notion = "random_dp"
    _symbol = "ε"
    _scale = Scale.LOG_ODDS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_probability("failure_probability")
        self._require_probability("delta")

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        chance = format_value(data.get("failure_probability"))
        return f"{ApproxDP._conditions(data)}, except with probability {chance}"

    @property
    def _distance(self) -> Claim:
        return ApproxDP(self.epsilon, self.delta)._distance

    @property
    def _exempt(self) -> float:
        return self.failure_probability

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(on_every_pair := ApproxDP(0, 0)._implied_by(other), ApproxDP):
            return RandomDP(on_every_pair.epsilon, 0, on_every_pair.delta)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        return self._summed(terms, "delta", "failure_probability")


@dataclass(frozen=True)
class PersonalDP(Relaxation):
    """Personal DP is (epsilon, delta)-DP for whoever holds `record`, whatever the others hold."""

    epsilon: float
    record: Any
    delta: float = 0

    _notion = "personal_dp"
    _symbol = "ε"
    _scale = Scale.LOG_ODDS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_probability("delta")

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        return f"{ApproxDP._conditions(data)}, for the record {format_value(data.get('record'))}"

    @property
    def _distance(self) -> Claim:
        return ApproxDP(self.epsilon, self.delta)._distance

    def _pairs_among(self, records: Records) -> Records:
        return PersonalRecords(records, self.record)

    def _as_data(self) -> dict[str, Any]:
        record = map_columns(lambda value: np.asarray(value).tolist(), self.record)
        return super()._as_data() | {"record": record}

    def _subsampled(self, q: float) -> BaseClaim:
        """Claim no amplification."""
        return self

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(other, PersonalDP):
            return other if other._as_data()["record"] == self._as_data()["record"] else None
        if isinstance(for_everyone := ApproxDP(0, 0)._implied_by(other), ApproxDP):
            return PersonalDP(for_everyone.epsilon, self.record, for_everyone.delta)
        return None

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        return self._summed(terms, "delta")


class PersonalRecords(Records):
    """This domain holds the pairs of `Records` in which the given person's record changes."""

    def __init__(self, everyone: Records, record: Any) -> None:
        super().__init__(everyone._record, everyone.n, everyone.neighbours, min_n=everyone.min_n)
        try:
            person = self._record._cast(map_columns(lambda x: np.asarray(x)[None], record))
        except (TypeError, ValueError):
            person = None
        if person is None:
            raise AuditError(
                f"PersonalDP's record {record!r} is not in the domain. "
                f"Give one record of {self._record!r}."
            )
        self._person = person

    def _is_person(self, records: Dataset) -> np.ndarray:
        rows = np.arange(length(records))
        return ~np.isin(rows, differing(records, take(self._person, np.zeros_like(rows))))

    def _holds_person(self, pair: Pair) -> bool:
        """Tell whether a holds the person's record in the row where the pair differs."""
        row = changed_rows(pair).start
        return length(pair.a) >= length(pair.b) and bool(self._is_person(take(pair.a, [row]))[0])

    def _are_neighbours(self, pair: Pair) -> bool:
        return super()._are_neighbours(pair) and (
            self._holds_person(pair) or self._holds_person(pair.reversed())
        )

    def _pair(self, shared: Dataset, position: int, in_a: Dataset, in_b: Dataset) -> Pair:
        other = in_a if self._replaces and self._is_person(in_b)[0] else in_b
        return super()._pair(shared, position, self._person, other)

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        return (pair for pair in super()._seeds(hints) if self._are_neighbours(pair))

    def _typical(self) -> Dataset:
        return next(super()._seeds(())).a

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair:
        return super()._mutated(rng, pair if self._holds_person(pair) else pair.reversed(), hints)

    def _ascended(self, pair: Pair, gradients: Pair) -> Pair:
        return self._restored(pair, super()._ascended(pair, gradients))

    def _stepped(self, pair: Pair, steps: Pair) -> Pair:
        return self._restored(pair, super()._stepped(pair, steps))

    def _restored(self, pair: Pair, moved: Pair) -> Pair:
        """Return the moved pair with the person's record put back."""
        row = changed_rows(pair).start
        if self._holds_person(pair):
            return Pair(with_row(moved.a, row, self._person), moved.b)
        return Pair(moved.a, with_row(moved.b, row, self._person))

    def _listing(self, *, unordered: bool = False) -> Listing:
        """List the pairs whose two datasets hold the person's record unequally often."""
        everyone = super()._listing(unordered=unordered)
        counts = []
        for stack in everyone.stacks:
            rows = map_columns(lambda column: column.reshape(-1, *column.shape[2:]), stack)
            counts.append(self._is_person(rows).reshape(length(stack), -1).sum(axis=1))
        held = np.concatenate(counts)[everyone.pairs]
        theirs = everyone.pairs[held[:, 0] != held[:, 1]]
        return everyone._replace(pairs=theirs) if theirs.size else everyone

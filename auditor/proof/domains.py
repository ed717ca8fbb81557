"""Reads a domain as bounds on its columns and on how neighbours differ."""

import math
from typing import Any, NamedTuple

import numpy as np

from auditor.proof import bounds, boxes
from auditor.proof.bounds import Bound, Norm, Role
from auditor.proof.nodes import NoProof
from auditor.spec.datasets import columns, with_public
from auditor.spec.domain import Domain
from auditor.spec.public import WithPublic
from auditor.spec.queries import Queries
from auditor.spec.record_types import Ball, Columns, Integer, OneOf, Real, RecordType
from auditor.spec.records import Records
from auditor.spec.relaxations import PersonalRecords
from auditor.spec.users import USER, Group, Users


class Column(NamedTuple):
    """A column is one array of a dataset."""

    name: str
    dtype: Any
    # This is for one record, with its axis of size 1, or for all of the answers.
    bound: Bound
    is_private: bool = True
    # These records are likely to differ most.
    examples: np.ndarray | None = None
    # If the records are listed, each is a row of this.
    values: np.ndarray | None = None
    radius: float | None = None
    # For answers, this bounds the difference between neighbours.
    moves: Bound | None = None


class Neighbours(NamedTuple):
    """This describes all the pairs of a domain. Under add/remove, a is the longer dataset."""

    # These come in the order of a program's data.
    columns: list[Column]
    replaces: bool
    # A dataset has from `least` to `most` rows, and so many of them may change.
    least: int
    most: int
    changing: int = 1


def neighbours_of(domain: Domain) -> Neighbours:
    """Describe a domain, or a larger one. A subclass may hold other pairs, and so has no rule."""
    private: Any = domain._private
    public = None
    if isinstance(domain, WithPublic):
        if not domain.public._replaces:
            raise NoProof("the public sample may have any size. Give it a fixed one")
        public = _columns(domain.public._record, "public", is_private=False)
    if type(private) in (Records, PersonalRecords, Group):
        own = _columns(private._record, "data")
        sizes = private.n if private._replaces else private.min_n, private.n, private._changing
        return Neighbours(columns(with_public(own, public)), private._replaces, *sizes)  # type: ignore[arg-type]
    if type(private) is Users:
        own = _columns(Columns({**private._record.fields, USER: Integer(0, private.n - 1)}), "data")
        sizes = private.min_n, private.n * private.max_records, private.max_records
        return Neighbours(columns(with_public(own, public)), False, *sizes)  # type: ignore[arg-type]
    if type(private) is Queries:
        own = _answers(private)
        return Neighbours(columns(with_public(own, public)), True, private.length, private.length)  # type: ignore[arg-type]
    raise NoProof(f"proofs are for Records, Users and Queries, and the domain is {private!r}")


def _columns(record: RecordType, name: str, *, is_private: bool = True) -> Any:
    if type(record) is Columns:
        return {k: _columns(field, k, is_private=is_private) for k, field in record.fields.items()}
    example = np.asarray(record._landmarks(()))
    shape, values, radius = (1, 1, *example.shape[1:]), None, None
    if type(record) is Real:
        bound = Bound(boxes.between(np.full(shape, record.low), record.high, record.nan))
    elif type(record) is Integer:
        bound = Bound(boxes.between(np.full(shape, record.low), record.high))
    elif type(record) is OneOf:
        values = record._all()[:, None]
        bound = Bound(boxes.hull_over(boxes.exactly(values), 0, keepdims=True))
    elif type(record) is Ball:
        # A point counts as inside if its rounded norm is.
        radius = record.radius * (1 + 1e-15 * record.dim)
        bound = Bound(boxes.between(np.full(shape, -record.radius), record.radius))
    else:
        raise NoProof(f"proofs are for Real, Integer, OneOf and Ball, and a record is {record!r}")
    return Column(name, example.dtype, bound, is_private, example[:, None], values, radius)


def _answers(queries: Queries) -> Column:
    shape, dtype = (1, queries.length), np.dtype(int if queries.integer else float)
    box = boxes.between(np.full(shape, queries._low), queries._high)
    box = boxes.meet(box, boxes.anything(dtype, shape))
    # The distance between neighbours is measured with rounding.
    distance = queries.sensitivity * (1 + (1e-12 if not queries.integer else 0))
    step = math.floor(distance) if queries.integer else distance
    moves = Bound(boxes.meet(boxes.between(np.full(shape, -step), step), boxes.sub(box, box)))
    if queries.norm != "linf":
        norm = Norm.L1 if queries.norm == "l1" else Norm.L2
        ids = bounds.fresh_ids(0, norm, shape[1:], Role.DIFFERENCE)
        moves = bounds.enveloped(
            moves.box, ids, np.array(step if norm == Norm.L1 else distance, float)
        )
    return Column("answers", dtype, Bound(box), moves=moves)

"""Random domains, each with a neighbour test that is written from the definitions alone."""

import json
import math

import numpy as np
from hypothesis import strategies as st

from auditor import Ball, Integer, OneOf, Queries, Real, Records, Users

_RECORDS = [
    (Real(0, 1), lambda x: 0 <= x <= 1),
    (Real(-0.3, 0.1, shape=(2,)), lambda x: len(x) == 2 and all(-0.3 <= v <= 0.1 for v in x)),
    (Real(5, math.inf), lambda x: 5 <= x < math.inf),
    (Real(-math.inf, math.inf), math.isfinite),
    (Real(0, 1, nan=True), lambda x: x == "nan" or 0 <= x <= 1),
    (Real(2, 2), lambda x: x == 2),
    (Integer(-1, 2), lambda x: isinstance(x, int) and -1 <= x <= 2),
    (Integer(0, 10**9), lambda x: isinstance(x, int) and 0 <= x <= 10**9),
    (Ball(0.7, 3), lambda x: len(x) == 3 and np.linalg.norm(x) <= 0.7),
    (OneOf(-1, 1, 0.5), lambda x: x in (-1, 1, 0.5)),
    (
        {"x": Ball(1, 2), "y": OneOf(-1, 1)},
        lambda x: np.linalg.norm(x["x"]) <= 1 and x["y"] in (-1, 1),
    ),
]


def rows(dataset):
    dataset = json.loads(json.dumps(dataset), parse_constant=str.lower)  # NaN then equals NaN.
    if isinstance(dataset, dict):
        return [dict(zip(dataset, row, strict=True)) for row in zip(*dataset.values(), strict=True)]
    return dataset


@st.composite
def record_domains(draw):
    (record, contains), n = draw(st.sampled_from(_RECORDS)), draw(st.sampled_from([1, 2, 3, 7]))
    relation = draw(st.sampled_from(["replace", "add_remove"]))

    def are_neighbours(a, b):
        a, b = sorted([rows(a), rows(b)], key=len)
        if not all(map(contains, a + b)):
            return False
        if relation == "replace":
            return len(a) == len(b) == n and sum(x != y for x, y in zip(a, b, strict=True)) <= 1
        return len(b) <= n and any(b[:i] + b[i + 1 :] == a for i in range(len(b)))

    return Records(record, n, relation), are_neighbours


@st.composite
def query_domains(draw):
    length, integer = draw(st.sampled_from([1, 2, 5])), draw(st.booleans())
    sensitivity = draw(st.sampled_from([1, 2.5] if integer else [0.1, 1, 2.5]))
    norm, order = draw(st.sampled_from([("linf", np.inf), ("l1", 1), ("l2", 2)]))
    low, high = draw(st.sampled_from([(None, None), (0, None), (-0.5, 1), (3, 7.7), (None, -2)]))

    def are_neighbours(a, b):
        return (
            len(a) == len(b) == length
            and all(isinstance(x, int if integer else float) for x in a + b)
            and all((low is None or low <= x) and (high is None or x <= high) for x in a + b)
            and np.linalg.norm(np.subtract(a, b), order) <= sensitivity
        )

    return Queries(length, sensitivity, norm, low, high, integer), are_neighbours


@st.composite
def user_domains(draw):
    record, contains = draw(st.sampled_from(_RECORDS))
    n, most = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([1, 3]))

    def are_neighbours(a, b):
        a, b = sorted([rows(a), rows(b)], key=len)
        users = [row["user"] for row in b]
        return (
            all(contains(row.get("value", row)) for row in b)
            and all(0 <= user < n and users.count(user) <= most for user in users)
            and any([row for row in b if row["user"] != user] == a for user in users)
        )

    return Users(record, n, most), are_neighbours


domains = st.one_of(record_domains(), query_domains(), user_domains())

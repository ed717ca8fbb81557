"""Computes the law of a randomized response, by listing each record with each draw."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy.special import expit, softmax

from auditor.proof.differences import A, Cases, cone_of
from auditor.proof.domains import Neighbours
from auditor.proof.nodes import Kind, Node, starts_of, thresholds_of
from auditor.proof.steps import Law, Step

_MOST_CASES = 2**16


class _Outcomes(NamedTuple):
    """These are the ranges into which one entry may fall, and their probabilities."""

    low: np.ndarray
    high: np.ndarray
    masses: np.ndarray


def gaps_at(cuts: np.ndarray, cone: Sequence[Node]) -> np.ndarray:
    """Give the distance from each threshold within which rounding may carry a draw across it."""
    is_single = any(node.dtype == np.float32 and node.is_drawn for node in cone)
    return 2 * np.spacing(np.abs(cuts).astype(np.float32 if is_single else float)).astype(float)


def outcomes_of(draw: Node, cone: Sequence[Node]) -> _Outcomes | None:
    """List the outcomes of each entry of a draw, if all entries have the same known law."""
    assert draw.part is not None
    law, params = draw.part.draw.site.family.distribution, []
    is_categorical = law in (dist.CategoricalProbs, dist.CategoricalLogits)
    for arg in draw.args:
        if arg.value is None:
            return None
        rows = arg.value.astype(float).reshape(-1, arg.shape[-1] if is_categorical else 1)
        if not (rows == rows[0]).all():
            return None
        params.append(rows[0])
    if law is dist.Uniform and params[0] < params[1]:
        cuts = thresholds_of(draw, cone)
        cuts = cuts[(params[0] < cuts) & (cuts < params[1])]
        edges, gaps = np.r_[params[0], cuts, params[1]], np.r_[0, gaps_at(cuts, cone), 0]
        return _Outcomes((edges + gaps)[:-1], (edges - gaps)[1:], np.diff(edges) / np.ptp(edges))
    if law in (dist.BernoulliProbs, dist.BernoulliLogits):
        chance = params[0] if law is dist.BernoulliProbs else expit(params[0])
        masses, first = np.r_[1 - chance, chance], 0
    elif is_categorical:
        masses, first = params[0] if law is dist.CategoricalProbs else softmax(params[0]), 0
    elif law is dist.DiscreteUniform and 0 <= params[1] - params[0] < _MOST_CASES:
        masses, first = np.ones(int(params[1][0] - params[0][0]) + 1), int(params[0][0])
    else:
        return None
    values = first + np.arange(masses.size, dtype=float)
    return (
        _Outcomes(values, values, masses / masses.sum())
        if (masses >= 0).all() and masses.any()
        else None
    )


def _ranges_of(secret: Node, cone: Sequence[Node]) -> tuple[np.ndarray, np.ndarray] | None:
    """List a secret's values. A real record gets ranges, which end where it is compared."""
    box = secret.box
    if secret.name == "record" and (listed := secret.params["column"].values) is not None:
        return np.asarray(listed, float), np.asarray(listed, float)
    if secret.name == "record" and secret.size == 1 and not secret.is_whole:
        starts = starts_of(secret, cone)
        starts = starts[(box.low.item() < starts) & (starts <= box.high.item())]
        low, high = np.append(box.low, starts), np.append(np.nextafter(starts, -np.inf), box.high)
        return low.reshape(-1, *secret.shape), high.reshape(-1, *secret.shape)
    counts = (box.high - box.low + 1).ravel()
    if not secret.is_whole or box.nan.any() or not np.prod(counts) <= _MOST_CASES:
        return None
    values = box.low + np.array(list(np.ndindex(*counts.astype(int)))).reshape(-1, *secret.shape)
    return values, values


def response_of(
    neighbours: Neighbours, row: Node, loops: tuple[int, ...], output: Callable[[], Node]
) -> Step | None:
    """Make a step of a row that each record's own draws randomize, if its loss is finite.

    Guarantee: the masses are the row's exact law, for each value that the record can give it.
    """
    cone = cone_of([row])
    draws = [node for node in cone if node.part and node.kind == Kind.ROW]
    random = set(draws)
    for node in cone:
        random.update([node] if not node.is_input and random.intersection(node.args) else [])
    records = [node for node in cone if node.name == "record"]
    last = [x for node in cone if node in random and not node.is_input for x in node.args]
    last = [x for x in dict.fromkeys(last) if x.kind == Kind.ROW and x not in random]
    entries = [outcomes_of(draw, cone) for draw in draws for _ in range(draw.size)]
    known = [each for each in entries if each]
    if (
        not (records and draws)
        or len(known) < len(entries)
        or any(x.part and x.part.loops != loops for x in draws)
    ):
        return None
    for secrets in (records, last):
        lists = [ranges for secret in secrets if (ranges := _ranges_of(secret, cone))]
        sizes = [*(len(low) for low, _ in lists), *(each.masses.size for each in known)]
        if len(lists) == len(secrets) and math.prod(sizes) * row.size <= _MOST_CASES * 16:
            masses = _masses(neighbours, cone, dict(zip(secrets, lists, strict=True)), draws, known)
            if masses is not None and masses.shape[1] > 1 and masses.all():
                assert draws[0].part is not None
                reads = [x for x in cone if x not in random and x.kind == Kind.PUBLIC]
                site, shift = draws[0].part.draw.site, records[0]
                return Step(
                    Law.RESPONSE,
                    site,
                    shift,
                    output(),
                    loops,
                    tuple(draws),
                    (*reads, *last),
                    masses=masses,
                )
    return None


def _masses(
    neighbours: Neighbours,
    cone: Sequence[Node],
    secrets: dict[Node, tuple[np.ndarray, np.ndarray]],
    draws: Sequence[Node],
    entries: Sequence[_Outcomes],
) -> np.ndarray | None:
    """Give the probability of each output by secret, or None if the listed values do not fix it."""
    counts = [len(low) for low, _ in secrets.values()]
    sizes = [*counts, *(each.masses.size for each in entries)]
    choices = iter(np.indices(sizes).reshape(len(sizes), -1))
    limits = {}
    for (secret, (low, high)), chosen in zip(secrets.items(), choices, strict=False):
        limits[secret, A] = low[chosen], high[chosen]
    drawn = [
        _Outcomes(*(x[chosen] for x in each)) for each, chosen in zip(entries, choices, strict=True)
    ]
    waiting = iter(drawn)
    for draw in draws:
        low, high, _ = (
            np.column_stack(x) for x in zip(*itertools.islice(waiting, draw.size), strict=True)
        )
        limits[draw, A] = low, high
    cases = Cases(neighbours._replace(replaces=False), cone, limits)
    weights = np.prod([each.masses for each in drawn], axis=0)
    box = cases.value(cone[-1], A).box.map(
        lambda x: np.broadcast_to(x.reshape(len(x), -1), (len(weights), x[0].size))
    )
    if not box.is_point.all():
        return None
    count = math.prod(counts)
    outputs = np.unique(box.low[weights > 0], axis=0, return_inverse=True)[1].ravel()
    masses = np.zeros((count, outputs.max() + 1))
    owners = np.repeat(np.arange(count), len(weights) // count)
    np.add.at(masses, (owners[weights > 0], outputs), weights[weights > 0])
    return np.unique(masses, axis=0)

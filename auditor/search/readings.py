"""Numbers in a release that may speak of one canary, for the usual layouts of a release."""

from collections.abc import Iterator

import numpy as np

from auditor.execution.single import Release
from auditor.spec.canaries import Canaries
from auditor.spec.datasets import columns

_MOST_PER_ARRAY = 64


def readings_of(canaries: Canaries, release: Release) -> np.ndarray:
    """By canary and reading. Where a reading has a direction, heads raise it."""
    rivals = [
        (heads.reshape(len(heads), -1).astype(float), tails.reshape(len(tails), -1).astype(float))
        for heads, tails in zip(columns(canaries.heads), columns(canaries.tails), strict=True)
        if heads.dtype.kind != "U"
    ]
    found = [np.zeros((canaries.count, 0))]
    for array in release.arrays:
        if canaries.rows in array.shape and not canaries.drops_tails:
            own = np.moveaxis(array, array.shape.index(canaries.rows), 0)[: canaries.count]
            found += _of_own_rows(own.reshape(canaries.count, -1), rivals)
        found += _of_places(np.broadcast_to(array.ravel(), (canaries.count, array.size)), canaries)
        for heads, tails in rivals:
            for along in _along(array, heads if np.array_equal(heads, tails) else heads - tails):
                found += [along[:, -_MOST_PER_ARRAY:], *_of_places(along, canaries)]
    return np.column_stack(found)


def _of_own_rows(
    own: np.ndarray, rivals: list[tuple[np.ndarray, np.ndarray]]
) -> Iterator[np.ndarray]:
    for heads, tails in rivals:
        if heads.shape == own.shape:
            yield ((own - (heads + tails) / 2) * (heads - tails)).sum(axis=1)
    if own.shape[1] <= _MOST_PER_ARRAY:
        yield own


def _along(array: np.ndarray, directions: np.ndarray) -> Iterator[np.ndarray]:
    """An array that holds vectors like the records', such as sums or weights, along each canary."""
    width = directions.shape[1]
    if width == 1 or array.size == 0:
        return
    # Records that are not centred on zero raise all entries alike, which would swamp one canary.
    directions = directions - directions.mean(axis=1, keepdims=True)
    if array.size == width or array.shape[:1] == (width,):
        yield directions @ array.reshape(width, -1)[:, -_MOST_PER_ARRAY:]
    if array.size != width and array.shape[-1:] == (width,):
        yield directions @ array.reshape(-1, width)[-_MOST_PER_ARRAY:].T


def _of_places(by_place: np.ndarray, canaries: Canaries) -> Iterator[np.ndarray]:
    """From a number for each category, as in a histogram or the scores of classes."""
    if canaries.places is not None and canaries.places.max() < by_place.shape[1]:
        on_heads, on_tails = by_place[np.arange(canaries.count), canaries.places]
        yield on_heads if canaries.drops_tails else on_heads - on_tails

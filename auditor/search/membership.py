"""Guesses the canaries' coins from a release, which is a membership inference attack.

Nothing here is given the coins, or the dataset that they chose. So a poor guess costs power, and
never soundness.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from auditor.backends.single import Release, can_differentiate, pull_back, run_once
from auditor.errors import Inconclusive
from auditor.job import Job
from auditor.search.loss_scores import Scorer, adjusted
from auditor.spec.cases import Setting
from auditor.spec.datasets import (
    columns,
    concatenate,
    map_columns,
    with_public,
)
from auditor.spec.domain import Canaries, ReleaseSize

_MOST_PER_ARRAY, _MOST_COMBINED = 64, 32

_UNREAD = (
    "nothing in the release could be matched with a canary. Give a loss= that is lower for a "
    "record that was used, or leave the method out"
)
_UNREHEARSED = (
    "the budget allowed no rehearsal, so the guesses assume that a record pulls the release "
    "towards itself. Give loss=, or --samples 3"
)


class Guesses(NamedTuple):
    """These are an attack's guesses at the coins of all the canaries."""

    # This is true for each canary whose coin is guessed to be heads.
    heads: np.ndarray
    # This lists the canaries, the surest guess first.
    order: np.ndarray
    # Each canary has a score, and a higher one is evidence for heads.
    scores: np.ndarray
    # This tells the user what the guesses were based on.
    basis: str
    notes: tuple[str, ...] = ()


def guess(job: Job, canaries: Canaries, release: Release, rng: np.random.Generator) -> Guesses:
    """Guess the coins by the user's loss, or else by a rehearsal if the budget allows one."""
    setting = job.runner.setting
    with np.errstate(all="ignore"):
        if uses_loss(setting, room_of(release, canaries.rows)):
            scores, basis = _by_loss(job, canaries, release, rng)
            return Guesses(*_ranked(scores, rng), basis)
        if job.budget.left < 1:
            scores = _standardised(_features(canaries, release)[None])[0].sum(axis=1)
            return Guesses(*_ranked(scores, rng), "the release's entries", (_UNREHEARSED,))
        scores = _by_rehearsal(job, canaries, release, rng)
        return Guesses(*_ranked(scores, rng), "a score that was fitted on a rehearsal")


def room_of(release: Release, rows: int) -> ReleaseSize:
    """Return the size of the release's largest array, and whether any has an axis of records."""
    arrays = release.arrays
    return ReleaseSize(
        max((x.size for x in arrays), default=0), any(rows in x.shape for x in arrays)
    )


def uses_loss(setting: Setting, room: ReleaseSize) -> bool:
    """Return whether to guess by the user's loss.

    A loss is not told a record's row, so it cannot find a number that stays in that row.
    """
    are_numbers = all(column.ndim == 1 for column in columns(setting.domain._private._typical()))
    return setting.loss is not None and not (room.has_rows and are_numbers)


def rehearsal(job: Job, canaries: Canaries, coins: np.ndarray, rng: np.random.Generator) -> Release:
    """Run the mechanism on coins that the attack knows."""
    release = run_once(job.runner, canaries.dataset(coins), int(rng.integers(2**62)))
    job.spend(1)
    return release


def balanced_coins(rng: np.random.Generator, canaries: Canaries) -> np.ndarray:
    """Toss coins of which half are heads, and at least one."""
    return rng.permutation(canaries.count) % 2 == 0


def _by_loss(
    job: Job, canaries: Canaries, release: Release, rng: np.random.Generator
) -> tuple[np.ndarray, str]:
    """Score the canaries by the loss, against rehearsals in which each is in once and out once."""
    coins, releases = balanced_coins(rng, canaries), [release]
    for own in (coins, ~coins)[: canaries.count]:
        if job.budget.left >= 1:
            releases.append(rehearsal(job, canaries, own, rng))
    alike = [each for each in releases if each.structure.leaves == release.structure.leaves]
    scores, basis = Scorer(job.runner.setting, release).scores(canaries, alike)
    return adjusted(canaries, scores, coins), basis


def _by_rehearsal(
    job: Job, canaries: Canaries, release: Release, rng: np.random.Generator
) -> np.ndarray:
    """Score the canaries by a regression that is fitted on a shadow run, whose coins are known."""
    coins = balanced_coins(rng, canaries)
    rehearsed = rehearsal(job, canaries, coins, rng)
    if rehearsed.structure.leaves != release.structure.leaves:
        raise Inconclusive(
            "the release changes its shape from run to run, which one run cannot weigh. Leave the "
            "method out"
        )
    features = np.array([_features(canaries, each) for each in (rehearsed, release)])
    if job.budget.left >= 1 and can_differentiate(job.runner):
        slopes = _by_gradient(job, canaries, np.array([rehearsed.entries, release.entries]), rng)
        if slopes is not None:
            job.spend(1)
            features = np.concatenate([features, slopes[..., None]], axis=2)
    known, unknown = _standardised(features)
    # Without clipping, the outliers of heavy-tailed noise would decide the fit.
    known, signs = np.clip(known, -4, 4), coins - coins.mean()
    t_values = np.nan_to_num(np.abs(signs @ known) / np.linalg.norm(known, axis=0) / signs.std())
    strongest = np.argsort(-t_values)[: np.clip((t_values > 3).sum(), 1, _MOST_COMBINED)]
    design = np.column_stack([known[:, strongest], np.ones(coins.size)])
    return unknown[:, strongest] @ np.linalg.lstsq(design, signs, rcond=1e-2)[0][:-1]


def _by_gradient(
    job: Job, canaries: Canaries, entries: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Return each canary's slope, at the dataset in which all are halfway between their sides."""

    def absent(column: np.ndarray) -> np.ndarray:
        return 0 * column if column.dtype.kind == "f" else column

    tails = map_columns(absent, canaries.heads) if canaries.drops_tails else canaries.tails
    # A norm has no gradient at zero, where blank records and the middle of a ball lie.
    rest = map_columns(lambda x: x + 1e-6 if x.dtype.kind == "f" else x, canaries.rest)
    low, high = (
        with_public(concatenate(x, rest), canaries.public) for x in (tails, canaries.heads)
    )
    step = map_columns(lambda a, b: np.subtract(a, b, dtype=float), high, low)
    slopes = pull_back(job.runner.setting, low, step, 0.501, entries, int(rng.integers(2**62)))
    return None if slopes is None else slopes[:, : canaries.count]


def _features(canaries: Canaries, release: Release) -> np.ndarray:
    """Return a matrix of features, by canary. Where a feature has a direction, heads raise it."""
    alternatives = [
        (heads.reshape(len(heads), -1).astype(float), tails.reshape(len(tails), -1).astype(float))
        for heads, tails in zip(columns(canaries.heads), columns(canaries.tails), strict=True)
        if heads.dtype.kind != "U"
    ]
    found = [np.zeros((canaries.count, 0))]
    for array in release.arrays:
        if canaries.rows in array.shape and not canaries.drops_tails:
            own = np.moveaxis(array, array.shape.index(canaries.rows), 0)[: canaries.count]
            found += _of_own_rows(own.reshape(canaries.count, -1), alternatives)
        found += _of_places(np.broadcast_to(array.ravel(), (canaries.count, array.size)), canaries)
        for heads, tails in alternatives:
            for along in _along(array, heads if np.array_equal(heads, tails) else heads - tails):
                found += [along[:, -_MOST_PER_ARRAY:], *_of_places(along, canaries)]
    return np.column_stack(found)


def _of_own_rows(
    own: np.ndarray, alternatives: list[tuple[np.ndarray, np.ndarray]]
) -> Iterator[np.ndarray]:
    """Yield features from an array that has a row for each record."""
    for heads, tails in alternatives:
        if heads.shape == own.shape:
            yield ((own - (heads + tails) / 2) * (heads - tails)).sum(axis=1)
    if own.shape[1] <= _MOST_PER_ARRAY:
        yield own


def _along(array: np.ndarray, directions: np.ndarray) -> Iterator[np.ndarray]:
    """Project an array of vectors like the records, such as sums or weights, on each canary."""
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
    """Yield a feature from a number for each category, as in a histogram or scores of classes."""
    if canaries.places is not None and canaries.places.max() < by_place.shape[1]:
        on_heads, on_tails = by_place[np.arange(canaries.count), canaries.places]
        yield on_heads if canaries.drops_tails else on_heads - on_tails


def _standardised(features: np.ndarray) -> np.ndarray:
    """Centre and scale features, whose axes are run, canary and feature. Constant ones become 0."""
    features = np.nan_to_num(features, posinf=1e100, neginf=-1e100)
    centred = features - np.median(features, axis=1, keepdims=True)
    spread = np.quantile(np.abs(centred), 0.95, axis=(0, 1))
    return np.where(spread > 0, centred / spread, 0.0)


def _ranked(
    scores: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the guesses, their order and their scores.

    The order takes from the two ends of the scores in turn, since a leak may show at one end only.
    """
    scores = np.clip(scores, -1e100, 1e100)
    usable = scores[~np.isnan(scores)]
    if usable.size == 0 or (usable.size > 1 and np.ptp(usable) == 0):
        raise Inconclusive(_UNREAD)
    # Unlike the median, this falls between two groups that are well apart.
    centre = np.quantile(usable, [0.25, 0.75]).mean()
    scores = np.where(np.isnan(scores), centre, scores)
    places = np.lexsort([rng.random(scores.size), scores]).argsort()
    below = (scores < centre).sum() + (scores == centre).sum() // 2
    heads = places >= below
    depth = np.where(heads, (scores.size - places) / (scores.size - below), (places + 1) / below)
    return heads, np.argsort(depth, kind="stable"), scores

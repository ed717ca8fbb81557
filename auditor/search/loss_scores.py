"""Chooses canaries, and scores them in a release, by the user's loss.

Nothing here is given the coins of the audited run, so a poor score costs power and never soundness.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from scipy.linalg.lapack import spstrf

from auditor.backends.single import Release
from auditor.population import Loss
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.spec.cases import Setting
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Dataset, concatenate, length, map_columns, take
from auditor.spec.domain import Canaries

# The regression on gradients takes at most so many, which hold so many numbers and have length 1.
_MOST_ROWS, _MOST_SLOPES, _RIDGE = 4000, 100_000_000, 0.2
_CANDIDATES = 3
# Without gradients, canaries mask each other unless each has so many weights.
_WEIGHTS_EACH = 8
# A score is adjusted for no more than one covariate for so many canaries.
_CANARIES_EACH = 10


class Scorer:
    """A scorer reads releases like the one that it is given, and takes gradients at that one."""

    def __init__(self, setting: Setting, release: Release) -> None:
        template = release.template[0] if setting.draws > 1 else release.template
        self._loss, self._draws = Loss(setting, template), setting.draws
        self._weights = self._entries(release).mean(axis=0)
        self._room = min(_MOST_ROWS, _MOST_SLOPES // max(self._weights.size, 1))

    def chosen(self, canaries: Canaries, draw: Callable[[], Canaries], least: int) -> Canaries:
        """Keep canaries whose gradients overlap little, among these and those of further draws.

        The pivots of a Cholesky factorisation are a greedy choice: each is the gradient that lies
        furthest from the span of those before it. Without gradients, overlap can be lessened only
        by keeping fewer canaries, though never under `least`.
        """
        if self._loss.gradients is None:
            return canaries.fewer(max(least, self._weights.size // _WEIGHTS_EACH))
        draws = min(_CANDIDATES, self._room // canaries.count)
        candidates = [canaries, *(draw() for _ in range(draws - 1))]
        heads, tails = (concatenate(*x) for x in zip(*map(_sides, candidates), strict=True))
        pulls = self._pulls(heads, None if canaries.drops_tails else tails) if draws > 1 else None
        if pulls is None:
            return canaries
        pivots = spstrf(pulls[0] @ pulls[0].T)[1] - 1
        return canaries.among(candidates, np.sort(pivots[: canaries.count]))

    def scores(self, canaries: Canaries, releases: Sequence[Release]) -> tuple[np.ndarray, str]:
        """Score the canaries, by canary and release. Also say what the scores are based on."""
        entries = [self._entries(each) for each in releases]
        if (found := self._by_gradients(canaries, entries)) is not None:
            return found, "the gradients of the loss"
        return self._by_loss(canaries, entries), "the loss"

    def _entries(self, release: Release) -> np.ndarray:
        return release.entries.reshape(self._draws, release.entries.size // self._draws)

    def _pulls(self, heads: Dataset, tails: Dataset | None) -> tuple[np.ndarray, np.ndarray] | None:
        """Give the direction in which each record pulls the weights, and how hard it does."""
        weights, gradients = self._weights, self._loss.gradients
        if gradients is None or not np.isfinite(weights).all():
            return None
        rows, norms = np.empty((length(heads), weights.size), np.float32), np.empty(length(heads))
        with suppress(*NO_DERIVATIVE), np.errstate(all="ignore"):
            for part in np.array_split(np.arange(len(rows)), 1 + rows.size // NUMBERS_IN_MEMORY):
                pulls = -np.asarray(gradients(weights, take(heads, part)))
                if tails is not None:
                    pulls += np.asarray(gradients(weights, take(tails, part)))
                norms[part] = np.linalg.norm(pulls, axis=1)
                rows[part] = np.nan_to_num(pulls / norms[part, None])
            return rows, norms
        return None

    def _by_gradients(self, canaries: Canaries, entries: list[np.ndarray]) -> np.ndarray | None:
        """Score each canary by its coefficient in a ridge regression of weights on the gradients.

        Training adds to the weights a multiple of each member's negative gradient (Haim and others,
        2022). The regression tells apart gradients that overlap, which a projection on each cannot.
        It returns None if the loss has no gradient for some canaries, or if they would not fit.
        """
        if canaries.count > self._room:
            return None
        if canaries.drops_tails:
            # What the other records added can be told apart too.
            records = take(concatenate(canaries.heads, canaries.rest), slice(self._room))
            pulls = self._pulls(records, None)
        else:
            pulls = self._pulls(*_sides(canaries))
        if pulls is None or pulls[0][: canaries.count].any(axis=1).mean() < 0.99:
            return None
        rows, norms = pulls
        if canaries.drops_tails:
            along = rows @ np.mean(entries, axis=1, dtype=np.float32).T
        else:  # Between two candidates, the losses give the projection with its zero in place.
            gaps = self._by_loss(canaries, entries) / norms[:, None]
            along = np.nan_to_num(gaps, posinf=0.0, neginf=0.0)
        return np.linalg.solve(rows @ rows.T + _RIDGE * np.eye(len(rows)), along)[: canaries.count]

    def _by_loss(self, canaries: Canaries, entries: list[np.ndarray]) -> np.ndarray:
        """Score each canary by the loss of its tails record, less the loss of its heads record.

        One calibrates the other, since both are equally hard to fit unless one was trained on. A
        tails record that is never trained on is left out if rehearsals can calibrate instead.
        """
        both = map_columns(lambda column: column[None, :, None], concatenate(*_sides(canaries)))
        losses = np.array([self._loss.means(each[None], both)[0].mean(axis=0) for each in entries])
        on_heads, on_tails = np.split(losses.T, 2)
        return -on_heads if canaries.drops_tails and len(entries) > 1 else on_tails - on_heads


def adjusted(canaries: Canaries, scores: np.ndarray, rehearsed_coins: np.ndarray) -> np.ndarray:
    """Take from the first column of scores what the rehearsals' scores and the labels predict.

    That removes initial weights that every run shares, and the pull of a label's other canaries.
    """
    own, *rehearsed = scores.T
    covariates = [np.ones(canaries.count), *rehearsed, *([rehearsed_coins] if rehearsed else [])]
    places = () if canaries.places is None else canaries.places
    if 2 * np.unique(places).size * _CANARIES_EACH < canaries.count:
        covariates += [side == label for side in places for label in np.unique(side)]
    design = np.column_stack(covariates)
    is_usable = np.isfinite(own) & np.isfinite(design).all(axis=1)
    if is_usable.sum() < _CANARIES_EACH * len(covariates) or np.ptp(own[is_usable]) == 0:
        return own
    design = np.nan_to_num(design / np.abs(design[is_usable]).max(axis=0), posinf=0.0, neginf=0.0)
    return own - design @ np.linalg.lstsq(design[is_usable], own[is_usable])[0]


def _sides(canaries: Canaries) -> tuple[Dataset, Dataset]:
    return canaries.heads, canaries.tails

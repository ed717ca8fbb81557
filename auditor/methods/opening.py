"""Keeps a trial's first runs one by one, for the report's figures."""

from collections.abc import Sequence

import numpy as np


class Opening:
    """Several series, each with room for so many runs along its last axis."""

    def __init__(self, room: Sequence[int]) -> None:
        self.room = list(room)
        self._kept: list[list[np.ndarray]] = [[] for _ in room]

    def __getstate__(self) -> dict[str, object]:
        """A worker needs only the room that is left."""
        return vars(self) | {"_kept": []}

    def pick(self, *series: np.ndarray) -> list[np.ndarray]:
        """Of all runs that `add` may still have room for. The room only shrinks meanwhile."""
        return [each[..., :room].copy() for each, room in zip(series, self.room, strict=True)]

    def add(self, picked: Sequence[np.ndarray]) -> None:
        for place, each in enumerate(picked):
            kept = each[..., : self.room[place]]
            if kept.size or not self._kept[place]:
                self._kept[place].append(kept)
                self.room[place] -= kept.shape[-1]

    @property
    def series(self) -> list[np.ndarray]:
        return [np.concatenate(parts, axis=-1) for parts in self._kept]

"""Evaluates a function at any number of points, for any number of datasets, compiled once."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from auditor.cutoff import require_time
from auditor.program.compiling import compiled

# A call is sized to do about this many numbers' work, in a small job and in a large one.
_SMALL_WORK, _LARGE_WORK = 2**17, 2**21


class OverPoints:
    """`function(point, context)`, where each context has its own points.

    The work is cut into rows of `width` points, and calls take a fixed number of rows.
    """

    def __init__(self, function: Callable[[Any, Any], Any], width: int, cost: int) -> None:
        self._compiled = compiled(jax.vmap(jax.vmap(function, (0, None))))
        self._width = max(1, min(width, 2**22 // cost))
        self._few, self._many = (
            int(np.clip(work // (self._width * cost), 1, most))
            for work, most in ((_SMALL_WORK, 16), (_LARGE_WORK, 128))
        )

    def __call__(self, points: np.ndarray, contexts: Any) -> Any:
        """Points have the axes (context, point, number), and results (context, point, ...)."""
        count, size, numbers = points.shape
        parts = -(-size // self._width)
        if size % self._width:
            points = points[:, np.minimum(np.arange(parts * self._width), size - 1)]
        total = count * parts
        rows = points.reshape(total, self._width, numbers)
        step = self._many if total >= 3 * self._many else self._few
        leaves, structure = jax.tree.flatten(contexts)
        results = []
        for start in range(0, total, step):
            require_time()
            chosen = np.minimum(np.arange(start, start + step), total - 1)
            own = jax.tree.unflatten(structure, [leaf[chosen // parts] for leaf in leaves])
            results.append(jax.tree.map(np.asarray, self._compiled(rows[chosen], own)))

        def joined(*pieces: np.ndarray) -> np.ndarray:
            whole = np.concatenate(pieces)[:total]
            return whole.reshape(count, parts * self._width, *whole.shape[2:])[:, :size]

        return jax.tree.map(joined, *results)

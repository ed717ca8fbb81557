"""Evaluates the user's `loss(release, record)` on many releases and datasets."""

from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from auditor.core.releases import rebuilt
from auditor.errors import AuditError, Inconclusive, blame
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, columns, map_columns, take

_MOST_COMPILED_LOSSES, _MOST_PLAIN_LOSSES = 200_000_000, 1_000_000


def finite(losses: np.ndarray) -> np.ndarray:
    if not np.isfinite(losses).all():
        raise Inconclusive("the loss is infinite or NaN on some releases")
    return losses


def width_of(template: Any) -> int:
    """How many entries a release has."""
    leaves = jax.tree.leaves(template)
    return sum(leaf.size for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct))


class Loss:
    def __init__(self, setting: Setting, template: Any) -> None:
        self._setting, self._template = setting, template
        record = take(setting.domain._private._typical(), (0, ...))
        # One released site may be taken by its name, or bare.
        forms = (False, True) if isinstance(template, dict) and len(template) == 1 else (False,)
        self.is_compiled = False
        for is_bare in forms:
            # A plain call will say what is wrong, if anything.
            with suppress(Exception, SystemExit):
                jax.eval_shape(partial(self._one, is_bare), np.zeros(width_of(template)), record)
                self.is_compiled = True
                break
        over_records = jax.vmap(jax.vmap(partial(self._one, is_bare), (None, 0)), (None, 0))
        over_blocks = jax.vmap(
            jax.vmap(lambda *given: over_records(*given).mean(axis=1), (0, None))
        )
        self._compiled, self._forms = jax.jit(over_blocks), forms

    @property
    def affordable(self) -> int:
        """Evaluations, in a few seconds."""
        return _MOST_COMPILED_LOSSES if self.is_compiled else _MOST_PLAIN_LOSSES

    def on_each(self, entries: np.ndarray, records: Dataset) -> np.ndarray:
        """By release and record."""
        return self.means(entries[None], take(records, (np.newaxis, slice(None), np.newaxis)))[0]

    def on_own(self, entries: np.ndarray, datasets: Dataset) -> np.ndarray:
        """By dataset, the mean loss of each of its releases."""
        return self.means(entries, take(datasets, (slice(None), np.newaxis)))[..., 0]

    def means(self, entries: np.ndarray, datasets: Dataset) -> np.ndarray:
        """By (block, release, dataset). Both arguments have the block as their first axis."""
        if self.is_compiled:
            return np.asarray(self._compiled(entries, datasets))
        shape = (*entries.shape[:2], *columns(datasets)[0].shape[1:3])
        values = [
            self._plain(entries[k, r], take(datasets, (k, d, i)))
            for k, r, d, i in np.ndindex(shape)
        ]
        return np.reshape(values, shape).mean(axis=3)

    def _call(self, entries: Any, record: Any, is_bare: bool) -> Any:
        assert self._setting.loss is not None
        release = rebuilt(self._template, entries)
        value = self._setting.loss(
            next(iter(release.values())) if is_bare else release, map_columns(lambda x: x, record)
        )
        if value is None or np.size(value) != 1:
            shape = "None" if value is None else f"an array of shape {np.shape(value)}"
            raise AuditError(f"loss gives {shape} for one record. Return one number.")
        return value

    def _one(self, is_bare: bool, entries: Any, record: Any) -> Any:
        return jnp.asarray(self._call(entries, record, is_bare), float).reshape(())

    def _plain(self, entries: np.ndarray, record: Any) -> float:
        errors: list[BaseException] = []
        for is_bare in self._forms:
            try:
                return float(np.asarray(self._call(entries, record, is_bare)).item())
            except (Exception, SystemExit) as error:
                errors.append(error)
        mechanism = self._setting.mechanism
        raise blame(errors[0], mechanism.file, "evaluating loss", mechanism.location) from errors[0]

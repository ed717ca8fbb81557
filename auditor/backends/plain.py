"""Runs a model that cannot be compiled, by vmap on a concrete dataset or one run at a time."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from auditor.backends.runner import Runner
from auditor.core import releases
from auditor.core.releases import Structure
from auditor.program.calling import refusing_host_randomness, run_model
from auditor.program.tracing import EmptyPlate, NotTraceable, as_output, caught, failure
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, map_columns, numbers_in, signature


class _PlainRunner(Runner):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._runnable: dict[tuple[Any, ...], bool] = {}
        self.dataset_work = numbers_in(setting.domain._typical())

    def can_run(self, dataset: Dataset) -> bool:
        if signature(dataset) not in self._runnable:
            try:
                self._try(dataset)
                self._runnable[signature(dataset)] = True
            except EmptyPlate:
                self._runnable[signature(dataset)] = False
                self._note_empty_plate()
        return self._runnable[signature(dataset)]

    @abstractmethod
    def _try(self, dataset: Dataset) -> None:
        """Raise if the mechanism cannot be run on this dataset in this way."""


class BatchedRunner(_PlainRunner):
    """This runner vmaps a model whose Python control flow depends on data, but not on draws."""

    batch_size = 4096
    default_runs = 400_000

    def _try(self, dataset: Dataset) -> None:
        first, second = (self.run(dataset, 0, self.batch_size) for _ in range(2))
        if not np.array_equal(first, second, equal_nan=True):
            raise NotTraceable(f"{self.setting.mechanism.location} has randomness of its own")

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        batches = [self._batch(dataset, seed, k) for k in range(-(-runs // self.batch_size))]
        return np.concatenate(releases.padded(batches), axis=1)[:, :runs]

    def _batch(self, dataset: Dataset, seed: int, batch: int) -> np.ndarray:
        data, structures = map_columns(jnp.asarray, dataset), []

        def one(key: jax.Array) -> list[Any]:
            structure, arrays = releases.split(run_model(self.setting, data, key))
            structures.append(structure)
            return arrays

        try:
            with refusing_host_randomness(self.setting.mechanism.file) as watch:
                arrays = jax.vmap(one)(_keys(seed, batch, self.batch_size))
        except (Exception, SystemExit) as error:
            arrays, structures = [], [failure(self.setting, dataset, error)]
        if watch.tracing_error:
            raise caught(watch.tracing_error)
        self._note_structure(structures[0], (array.dtype for array in arrays))
        entries = [np.asarray(array).reshape(self.batch_size, -1).T for array in arrays]
        return releases.as_matrix(structures[0], entries, (self.batch_size,))


class LoopedRunner(_PlainRunner):
    """This runner calls a model once for each run, so it works for any NumPyro model."""

    batch_size = 1
    default_runs = 20_000

    def _try(self, dataset: Dataset) -> None:
        with refusing_host_randomness(self.setting.mechanism.file):
            self._column(next(self._calls(dataset, 0, 1)))

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        drawn = [self._column(call) for call in self._calls(dataset, seed, runs)]
        return np.concatenate(releases.padded(drawn), axis=1)

    def _calls(self, dataset: Dataset, seed: int, runs: int) -> Iterator[Callable[[], Any]]:
        data = map_columns(jnp.asarray, dataset)
        for batch, start in enumerate(range(0, runs, 64)):
            for key in list(_keys(seed, batch, 64))[: runs - start]:
                yield partial(run_model, self.setting, data, key)

    def _column(self, call: Callable[[], Any]) -> np.ndarray:
        structure: Structure
        try:
            structure, arrays = releases.split(call())
        except (Exception, SystemExit) as error:
            structure, arrays = as_output(self.setting, error), []
        self._note_structure(structure, (array.dtype for array in arrays))
        return releases.as_matrix(structure, [np.reshape(array, (-1, 1)) for array in arrays], (1,))


def _keys(seed: int, batch: int, count: int) -> jax.Array:
    bits = np.random.default_rng([seed, batch]).integers(2**32, size=(count, 2), dtype=np.uint32)
    return jax.random.wrap_key_data(jnp.asarray(bits), impl="threefry2x32")

"""Runs a costly mechanism once, without a batch, or differentiates its mean output."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints

from auditor.backends.compiled import CompiledRunner
from auditor.backends.remote import BlackBoxRunner
from auditor.backends.runner import Runner
from auditor.core import releases
from auditor.core.releases import Structure
from auditor.errors import blame
from auditor.program.calling import run_model
from auditor.program.ir import Program
from auditor.program.survey import cost_of
from auditor.program.tracing import NotTraceable, traced_once
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, map_columns

# A gradient keeps about every number that the run computes.
_MOST_DIFFERENTIATED = 200_000_000
# A release with more arrays of one shape than this is treated as a list of rows.
_MOST_SEPARATE = 8


class Release(NamedTuple):
    """A release is the output of one run, as a structure and a flat array of entries."""

    structure: Structure
    entries: np.ndarray
    # `releases.rebuilt` needs this to restore the output's containers.
    template: Any

    @property
    def arrays(self) -> list[np.ndarray]:
        by_shape = defaultdict(list)
        for (_, shape), span in zip(self.structure.leaves, self.structure.spans, strict=True):
            by_shape[shape].append(self.entries[span.start - 1 : span.stop - 1].reshape(shape))
        groups = ([np.array(g)] if len(g) > _MOST_SEPARATE else g for g in by_shape.values())
        return [array for group in groups for array in group]


def plain_call(setting: Setting, dataset: Dataset, seed: int) -> Any:
    """Return one call's output. A black box must have a live runner, whose process calls it."""
    if not setting.mechanism.is_black_box:
        return run_model(setting, map_columns(jnp.asarray, dataset), jax.random.key(seed))
    output = BlackBoxRunner.alive[id(setting)].output(dataset, seed, is_one_of_many=True)
    if isinstance(output, Structure):  # The exception itself stays in its process.
        raise type(output.text.removeprefix("raises "), (Exception,), {})
    return output


def run_once(runner: Runner, dataset: Dataset, seed: int) -> Release:
    """Run the mechanism once. An exception is an AuditError here, rather than an output."""
    setting, mechanism = runner.setting, runner.setting.mechanism
    with suppress(NotTraceable):
        program = runner.program(dataset) if isinstance(runner, CompiledRunner) else None
        if isinstance(program, Program):
            single = copy.copy(runner)
            single.batch_size = 1
            entries = single.run(dataset, seed, 1)[1:, 0]
            return Release(program.structure, entries, _template(setting, dataset))
    if isinstance(runner, BlackBoxRunner):
        release = runner.output(dataset, seed, is_one_of_many=False)
        if isinstance(release, Structure) and release.raised:
            raise release.raised.error
    try:
        if not isinstance(runner, BlackBoxRunner):
            release = plain_call(setting, dataset, seed)
        structure, arrays = releases.split(release)
    except (Exception, SystemExit) as error:
        doing = f"running {mechanism.name}"
        raise blame(error, mechanism.file, doing, mechanism.location) from error
    return Release(structure, flattened(arrays), releases.template_of(release))


def flattened(arrays: Iterable[Any]) -> np.ndarray:
    """Return the entries of a release's arrays as one vector of floats."""
    return np.concatenate([[], *(np.ravel(np.asarray(array)) for array in arrays)])


def _template(setting: Setting, dataset: Dataset) -> Any:
    found = []

    def describe(data: Any, key: Array) -> None:
        found.append(releases.template_of(run_model(setting, data, key)))

    traced_once(describe, dataset, jax.random.key(0))
    return found[-1]


def can_differentiate(runner: Runner) -> bool:
    if runner.typical_program is None:
        return False
    cost = cost_of(runner.typical_program)
    return cost.per_dataset + cost.per_run <= _MOST_DIFFERENTIATED


def pull_back(
    setting: Setting, low: Dataset, step: Dataset, place: float, entries: np.ndarray, seed: int
) -> np.ndarray | None:
    """Project each release's residual on each record's effect on the mean output.

    The mean output comes from a run on `low + place * step` with the noise set to its mean. The
    result is a vector-Jacobian product by release and record, or None if there is no gradient.
    """

    def moved(places: Array, start: Array, change: Array | None) -> Array:
        return start if change is None else start + (places * change.T).T

    def along(start: Any, change: Any, observed: Array, key: Array) -> Array:
        def mean_run(places: Array) -> Array:
            data = map_columns(lambda *both: moved(places, *both), start, change)
            with handlers.substitute(substitute_fn=_mean):
                arrays = releases.split(run_model(setting, data, key))[1]
            return jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])

        centre, pull = jax.vjp(mean_run, jnp.full(len(jax.tree.leaves(start)[0]), place))
        return jax.lax.map(lambda one: pull(jnp.nan_to_num(one - centre))[0], observed)

    # A column that does not change keeps its dtype, since it may be used as an index.
    changes = map_columns(lambda column: column if column.any() else None, step)
    try:
        return np.asarray(jax.jit(along)(low, changes, entries, jax.random.key(seed)))
    except Exception:  # The model was written for its own types, and need not be differentiable.
        return None


def _mean(site: dict[str, Any]) -> Array | None:
    """Return the mean of a continuous or boolean site, or None to draw the site as usual."""
    if site["type"] != "sample":
        return None
    distribution = site["fn"]
    if distribution.is_discrete and distribution.support is not constraints.boolean:
        return None
    try:
        mean = jnp.nan_to_num(distribution.mean)
        return jnp.broadcast_to(mean, distribution.shape(site["kwargs"]["sample_shape"]))
    except NotImplementedError:
        return None

"""Takes one record at a time out of a posterior: its terms, and any latent of its own."""

from typing import Any

import jax
import numpy as np
from jax import Array

from auditor.errors import AuditError, NotApplicable, Unmeasurable
from auditor.posterior import paths
from auditor.posterior.density import Density, derivative
from auditor.posterior.pointwise import observed_by_record
from auditor.posterior.recoverable import revealed_by_release
from auditor.posterior.runner import PosteriorRunner, cached_local_latents
from auditor.program.interpreter import compiled
from auditor.spec.datasets import Dataset, Pair, length, stacked, take, without_each

_OWN_LATENT = (
    "its release holds the latent {!r} of each record, which leaves with that record. Release the "
    "shared latents too, or those alone"
)
_ONLY_OBSERVED = (
    "only each person's observed terms were dropped. Their other fields still shape the model, so "
    "the loss of leaving altogether may differ"
)


def without_own_latents(runner: PosteriorRunner, dataset: Dataset) -> PosteriorRunner:
    """Return a runner whose release holds no latent that belongs to one record.

    Such a latent leaves with its record. Given the shared latents, those of the other records do
    not depend on that record, so a release of all of them loses just what the shared ones do.
    """
    model = runner.whole_model(dataset)
    own = {each.name for each in cached_local_latents(model)}
    if model.discrete and (fewer := _fewer(runner, dataset)) is not None:
        own |= {each.name for each in model.discrete if each not in runner.model(fewer).discrete}
    if not (read := own & model.graph.needed_for(model.published)):
        return runner
    shared = [each.name for each in model.latents if each.name not in own]
    is_shared = np.array([each.name in shared for each in model.latents for _ in range(each.size)])
    is_plain = not (model.is_indirect or model.release.reads_data)
    if not (shared and is_plain and revealed_by_release(model)[is_shared].all()):
        raise Unmeasurable(_OWN_LATENT.format(min(read)))
    return runner.releasing(tuple(shared))


def _fewer(runner: PosteriorRunner, dataset: Dataset) -> Dataset | None:
    """Return the dataset without its first record, if the model can run on that."""
    fewer = take(without_each(stacked([dataset]), np.zeros(1, int)), (0, ...))
    try:
        return fewer if runner.can_run(fewer) else None
    except AuditError:
        return None


class Removal:
    """This gives what each record adds to the log density, and the paths that remove it."""

    def __init__(self, runner: PosteriorRunner, dataset: Dataset) -> None:
        self._runner, self._dataset, self.stack = runner, dataset, stacked([dataset])
        model, self.integrator = runner.model(dataset), runner.integrator(dataset)
        if model.release.reads_data:
            raise NotApplicable("its release reads the data")
        self.density, self._fewer = self.integrator.density, None
        self._by_record, self.notes = self.density.by_record, list[str]()
        if self._by_record:
            self._at_records = self.density.at_records
        else:
            try:
                self._fewer = self.density_of_fewer()
            except NotApplicable:
                if not (observed := observed_by_record(model)):
                    raise
                self._by_record, self.notes = observed, [_ONLY_OBSERVED]
                self._at_records = self.density.over_points(observed, 128)
        self._both = compiled(jax.vmap(self._on_both, (0, 0, None)))

    def density_of_fewer(self) -> Density:
        runner, fewer = self._runner, _fewer(self._runner, self._dataset)
        if fewer is None or not runner.shares_values(Pair(self._dataset, fewer)):
            raise NotApplicable("its latents change with the number of records")
        return runner.density(fewer)

    def table(self, values: np.ndarray) -> np.ndarray:
        """Return each record's log likelihood at these nodes, by (record, node)."""
        if self._fewer is None:
            return self._at_records(values[None], self.stack)[0].T
        whole, fewer = self.density.at_values(values[None], self.stack), self._fewer
        rows = np.arange(length(self._dataset))[:, None]
        with np.errstate(invalid="ignore"):
            each = (fewer.at_values(values[None], without_each(self.stack, row)) for row in rows)
            return whole - np.concatenate(list(each))

    def ends(self, people: np.ndarray) -> paths.Ends | None:
        """Return the paths from the posterior to those without each of these people."""
        density = self.density
        if self._fewer is not None:
            stacks = Pair(take(self.stack, 0 * people), without_each(self.stack, people))
            return paths.ends_of(density, self._fewer, stacks)
        size = int(np.clip(2**23 // density.cost, 16, 1024))
        target = jax.device_put(jax.tree.map(lambda x: x[0], density.targets(self.stack)))

        def ends(free: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
            points, who = free.reshape(-1, free.shape[2]), np.repeat(people[rows], free.shape[1])
            calls = np.arange(-(-who.size // size) * size).reshape(-1, size) % who.size
            found = zip(*(self._both(points[k], who[k], target) for k in calls), strict=True)
            joined = (np.concatenate(part)[: who.size] for part in found)
            return tuple(part.reshape(*free.shape[:2], *part.shape[1:]) for part in joined)

        return ends

    def _on_both(self, free: Array, person: Array, target: Any) -> tuple[Array, ...]:
        def own(point: Array, target: Any) -> Array:
            assert self._by_record is not None
            values = self.density.constrain(point, target.data)[0]
            return self._by_record(values, target.data)[person]

        whole, slope = derivative(self.density.free_log_density)(free, target)
        term, own_slope = derivative(own)(free, target)
        return whole, slope, whole - term, slope - own_slope

"""Prepares a posterior sampler's model and integrator for each shape of dataset, on demand."""

from functools import lru_cache
from typing import Any

import numpy as np

from auditor.backends.runner import Runner
from auditor.posterior.density import Density
from auditor.posterior.extremes import RatioMaximiser
from auditor.posterior.finite import FinitePosterior
from auditor.posterior.grids import MAX_DIMENSION
from auditor.posterior.integrators import Integrator, Nuts, Quadrature
from auditor.posterior.model import Model
from auditor.program.survey import constants_of
from auditor.program.tracing import EmptyPlate
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, signature
from auditor.spec.mechanism import located

_cached_climber = lru_cache(maxsize=16)(RatioMaximiser)


class PosteriorRunner(Runner):
    """This runner computes posteriors, and counts each node or MCMC draw as one run."""

    batch_size = 1
    default_runs = 2**40
    is_thread_safe = is_posterior = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._models: dict[tuple[Any, ...], Model | None] = {}
        self._solvers: dict[Model, Integrator | FinitePosterior] = {}
        typical = setting.domain._typical()
        self.is_finite = self.can_run(typical) and not self.model(typical).continuous
        if self.can_run(typical):
            self.hints = constants_of(self.model(typical).terms.program)
            self.dataset_work = self.model(typical).terms.cost

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        raise NotImplementedError("a posterior is computed, not run")

    def can_run(self, dataset: Dataset) -> bool:
        key = signature(dataset)
        if key not in self._models:
            try:
                model = self._models[key] = Model(self.setting, dataset)
                kinds = (kind.dtype for kind in model.terms.program.types.values())
                self._note_structure(model.structure, set(kinds))
                for name in model.tempered:
                    self.notes[
                        f"a scale or mask around latent site {name!r} was applied to the Jacobian "
                        "of its constraint too, as NumPyro's inference does. To temper only the "
                        "likelihood, put it around the observed sites alone"
                    ] = None
            except EmptyPlate:
                self._models[key] = None
                self._note_empty_plate()
        return self._models[key] is not None

    def model(self, dataset: Dataset) -> Model:
        model = self._models[signature(dataset)] if self.can_run(dataset) else None
        assert model is not None
        return model

    def finite(self, dataset: Dataset) -> FinitePosterior:
        solver = self._solver(dataset)
        assert isinstance(solver, FinitePosterior)
        return solver

    def integrator(self, dataset: Dataset) -> Integrator:
        solver = self._solver(dataset)
        assert isinstance(solver, Integrator)
        return solver

    def density(self, dataset: Dataset) -> Density:
        return self.integrator(dataset).density

    def shares_values(self, pair: Pair) -> bool:
        """Return whether the two sides' densities can be compared at the same latent values.

        Two sizes of dataset are two programs, which may release different functions of the values.
        """
        a, b = map(self.density, pair)
        is_alike = a.model.continuous == b.model.continuous and a.width == b.width
        is_alike &= a.keeps_discrete == b.keeps_discrete
        maps = {side.model.release.digest_without_data for side in (a, b)}
        is_one_map = a.model == b.model or (len(maps) == 1 and None not in maps)
        return is_alike and (is_one_map or not (a.revealed.any() or b.revealed.any()))

    def ratio_maximiser(self, pair: Pair) -> RatioMaximiser:
        return _cached_climber(self.density(pair.a), self.density(pair.b))

    def _solver(self, dataset: Dataset) -> Integrator | FinitePosterior:
        model = self.model(dataset)
        if model not in self._solvers:
            with located(self.setting.mechanism):
                self._solvers[model] = _solver_of(model)
        return self._solvers[model]


@lru_cache(maxsize=8)
def _solver_of(model: Model) -> Integrator | FinitePosterior:
    if model.continuous:
        return (Quadrature if model.dimension <= MAX_DIMENSION else Nuts)(Density(model))
    return FinitePosterior(model)

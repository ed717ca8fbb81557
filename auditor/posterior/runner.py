"""Prepares a posterior sampler's model and integrator for each shape of dataset, on demand."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from auditor.backends.runner import Runner
from auditor.errors import AuditError
from auditor.posterior import density
from auditor.posterior.channels import Channel
from auditor.posterior.density import Density
from auditor.posterior.extremes import RatioMaximiser
from auditor.posterior.finite import FinitePosterior
from auditor.posterior.grids import MAX_DIMENSION
from auditor.posterior.integrators import Integrator, Quadrature
from auditor.posterior.marginal import MarginalModel, local_latents, without_local
from auditor.posterior.model import Model
from auditor.posterior.nodes import IntegrationReport, Nodes
from auditor.posterior.nuts import Nuts
from auditor.posterior.predictive import Predictive
from auditor.posterior.summaries import Summary, summary_of
from auditor.program.calling import observes
from auditor.program.survey import constants_of
from auditor.program.tracing import EmptyPlate
from auditor.spec.cases import Setting
from auditor.spec.claims import BaseClaim, PureDP
from auditor.spec.datasets import Dataset, Pair, length, signature
from auditor.spec.mechanism import located

_cached_climber = lru_cache(maxsize=16)(RatioMaximiser)
_cached_density = lru_cache(maxsize=16)(Density)
_cached_predictive = lru_cache(maxsize=8)(Predictive)
cached_local_latents = lru_cache(maxsize=16)(local_latents)


class NeedsChains(Exception):
    """One grid cannot hold a posterior's modes, so the work must start again with NUTS."""


class PosteriorRunner(Runner):
    """This runner computes posteriors, and counts each node or MCMC draw as one run.

    If it `separates`, predictive data and statistics of many draws are left to a `channel`.
    """

    batch_size = 1
    default_runs = 2**40
    is_thread_safe = is_posterior = True

    def __init__(self, setting: Setting, *, separates: bool = True) -> None:
        super().__init__(setting)
        self._models: dict[tuple[Any, ...], Model | None] = {}
        self._solvers: dict[Model, Integrator | FinitePosterior] = {}
        self._releasing: dict[tuple[str, ...], PosteriorRunner] = {}
        self._separates, self._needs_chains = separates, False
        # These posteriors of datasets from the population are kept, by seed, for later measures.
        self.resampled: dict[int, tuple[Dataset, Nodes]] = {}
        typical = setting.domain._typical()
        staged = summarised(setting) if separates else None
        self._modelled = staged[0] if staged else setting
        self._summary = staged[1] if staged else None
        self.is_finite = self.can_run(typical) and not self.model(typical).continuous
        if self.can_run(typical):
            self.hints = constants_of(self.whole_model(typical).terms.program)
            self.dataset_work = self.model(typical).terms.cost

    @property
    def one_draw(self) -> tuple[Setting, int]:
        """Give the setting of a single draw, and the number of draws behind the release."""
        repeats = self._summary.draws if self._summary else 1
        return replace(self._modelled, draws=1), self.setting.draws * repeats

    def for_claim(self, claim: BaseClaim) -> "PosteriorRunner":
        """Return the runner to use. A channel does not reach the far outputs of a pure ε."""
        typical = self.setting.domain._typical()
        is_pure = isinstance(claim._distance, PureDP)
        channel = self.channel(typical) if is_pure and self.can_run(typical) else None
        return (channel and channel.draws <= MAX_DIMENSION and self._joint) or self

    @cached_property
    def _joint(self) -> "PosteriorRunner | None":
        try:
            joint = PosteriorRunner(self.setting, separates=False)
            joint.integrator(self.setting.domain._typical())
        except AuditError:
            return None
        return joint

    def releasing(self, latents: tuple[str, ...]) -> "PosteriorRunner":
        """Return the runner of the same model with these latents as its release."""
        if latents not in self._releasing:
            mechanism = replace(self.setting.mechanism, release=latents)
            self._releasing[latents] = PosteriorRunner(replace(self.setting, mechanism=mechanism))
        return self._releasing[latents]

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        raise NotImplementedError("a posterior is computed, not run")

    def can_run(self, dataset: Dataset) -> bool:
        key = signature(dataset)
        if key not in self._models:
            try:
                self._models[key] = self._noted(self._traced(dataset))
            except EmptyPlate:
                self._models[key] = None
                self._note_empty_plate()
        return self._models[key] is not None

    def model(self, dataset: Dataset) -> Model:
        model = self._models[signature(dataset)] if self.can_run(dataset) else None
        assert model is not None
        return model

    def whole_model(self, dataset: Dataset) -> Model:
        """Return the model before any latent of the records was integrated out."""
        model = self.model(dataset)
        return model.whole if isinstance(model, MarginalModel) else model

    def channel(self, dataset: Dataset) -> Channel | None:
        model = self.model(dataset)
        return _cached_predictive(model) if model.published else self._summary

    def finite(self, dataset: Dataset) -> FinitePosterior:
        solver = self._solver(self.model(dataset))
        assert isinstance(solver, FinitePosterior)
        return solver

    def integrator(self, dataset: Dataset) -> Integrator:
        solver = self._solver(self.model(dataset))
        assert isinstance(solver, Integrator)
        return solver

    def density(self, dataset: Dataset) -> Density:
        return self.integrator(dataset).density

    def require_one_mode(self, reports: Sequence[IntegrationReport]) -> None:
        """Turn to NUTS for good, and raise NeedsChains, if a grid has missed a mode."""
        if any(report.has_modes and report.chains is None for report in reports):
            self._needs_chains, self._solvers = True, {}
            raise NeedsChains

    def shares_values(self, pair: Pair) -> bool:
        """Return whether the two sides' densities can be compared at the same latent values.

        Two sizes of dataset are two programs, which may release different functions of the values.
        """
        a, b = map(self.density, pair)
        is_alike = a.model.continuous == b.model.continuous and a.width == b.width
        is_alike &= a.keeps_discrete == b.keeps_discrete and a.hidden_prior == b.hidden_prior
        maps = {side.model.release.digest_without_data for side in (a, b)}
        is_one_map = a.model == b.model or (len(maps) == 1 and None not in maps)
        if a.model.is_indirect or b.model.is_indirect:
            return is_alike and is_one_map and a.model.second_stage == b.model.second_stage
        return is_alike and (is_one_map or not (a.revealed.any() or b.revealed.any()))

    def ratio_maximiser(self, pair: Pair) -> RatioMaximiser:
        return _cached_climber(self.density(pair.a), self.density(pair.b))

    def _traced(self, dataset: Dataset) -> Model:
        is_summarised = self._summary is not None
        separates = self._separates and not is_summarised
        model = Model(self._modelled, dataset, separates=separates, is_summarised=is_summarised)
        if is_summarised and model.structure != self._typical_structure(model):
            raise AuditError(
                "the draws change their shape with the size of the dataset, so a statistic of "
                "them cannot be read. Release only latents whose shape is fixed.",
                self.setting.mechanism.location,
            )
        if not model.continuous:
            return model
        read = model.graph.needed_for(model.published)
        could_be_local = (x for x in model.continuous if x.shape[:1] == (length(dataset),))
        return model if all(x.name in read for x in could_be_local) else _reduced(model)

    def _typical_structure(self, model: Model) -> Any:
        return (next(filter(None, self._models.values()), None) or model).structure

    def _noted(self, model: Model) -> Model:
        kinds = (kind.dtype for kind in model.terms.program.types.values())
        self._note_structure((self._summary or model).structure, set(kinds))
        for name in model.tempered:
            self.notes[
                f"a scale or mask around latent site {name!r} was applied to the Jacobian "
                "of its constraint too, as NumPyro's inference does. To temper only the "
                "likelihood, put it around the observed sites alone"
            ] = None
        return model

    def _solver(self, model: Model) -> Integrator | FinitePosterior:
        if model not in self._solvers:
            with located(self.setting.mechanism):
                self._solvers[model] = _solver_of(model, self._needs_chains)
        return self._solvers[model]


def density_of(model: Model) -> Density:
    return _cached_density(model)


@lru_cache(maxsize=16)
def _reduced(model: Model) -> Model:
    """Integrate out each record's own latent, if the release does not need it."""
    local, read = cached_local_latents(model), model.graph.needed_for(model.published)
    return model if any(x.name in read for x in local) else without_local(model, local) or model


@lru_cache(maxsize=8)
def _solver_of(model: Model, needs_chains: bool) -> Integrator | FinitePosterior:
    if not model.continuous:
        return FinitePosterior(model)
    is_small = model.dimension <= MAX_DIMENSION and not needs_chains
    return (Quadrature if is_small else Nuts)(density_of(model))


@lru_cache(maxsize=2)
def summarised(setting: Setting) -> tuple[Setting, Summary] | None:
    """Return the setting of one draw, if the mechanism publishes a known statistic of several."""
    after = setting.mechanism.postprocessing
    inner = after and after.setting(setting.params)
    if not (after and inner) or inner.draws == 1 or setting.mechanism.is_black_box:
        return None
    one = replace(inner, draws=1, domain=setting.domain)
    if not observes(one, setting.domain._typical()):
        return None
    try:
        model = Model(one, setting.domain._typical(), separates=False, is_summarised=True)
    except EmptyPlate:
        return None
    if not model.continuous:
        return None
    is_plain = not model.release.reads_data
    if is_plain and (summary := summary_of(after.function, model.template, inner.draws)):
        return one, summary
    if inner.draws * model.dimension > density.MAX_DIMENSION:
        raise AuditError(
            f"a function of {inner.draws:,} posterior draws can be audited only if it gives a mean "
            "or a quantile of them, with no noise, and the draws read no data. Move any transform "
            "into the model, so that each draw is already what is averaged. The draws themselves "
            "can be audited too, and lose at least as much.",
            setting.mechanism.location,
        )
    return None

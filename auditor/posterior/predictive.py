"""Bounds the loss of posterior predictive data, whose density is a mixture over the nodes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.core import releases
from auditor.posterior import divergences
from auditor.posterior.channels import Channel
from auditor.posterior.critics import by_critic
from auditor.posterior.density import OverPoints
from auditor.posterior.model import Model, TracedFunction
from auditor.posterior.nodes import NodeMasses, resampled
from auditor.posterior.sites import Site, any_value, log_terms, split_by_site
from auditor.program.calling import release_of
from auditor.spec.claims import Claim, KLPrivacy
from auditor.stats.divergences import log_total
from auditor.stats.intervals import Bounds, standard_errors

# A mixture has about this many components, and this many releases are drawn from it. A witness
# gets more of both, as far as the work allows.
_COMPONENTS, _RELEASES = 512, 128
_CAREFUL_COMPONENTS, _CAREFUL_RELEASES, _MOST_WORK = 1024, 16384, 10**9


class Predictive(Channel):
    """This draws a model's `published` sites, given the latents of its posterior."""

    name = "the predictive data"

    def __init__(self, model: Model) -> None:
        self._model, self.structure, self.template = model, model.structure, model.template
        self._kinds = {name: model.graph.latents[name] for name in model.published}
        size = sum(kind.size for kind in self._kinds.values())
        drawn = TracedFunction(self._drawn, np.zeros(model.width + 1))
        chance = TracedFunction(self._log_chance, np.zeros(model.width), np.zeros(size))
        self.cost = chance.cost
        self.dataset_work = _COMPONENTS * _RELEASES * self.cost // 4
        self._draws = OverPoints(lambda point, _: drawn(point), 128, self.cost)
        self._chances = OverPoints(chance, 128, self.cost)

    def detectable_loss(self, claim: Claim, repeats: int, *, is_careful: bool) -> float:
        unseen = divergences.LEAST_NODES / self._releases(is_careful=is_careful)
        return divergences.detectable_loss_of_cells(claim, repeats, unseen / 2)

    def _releases(self, *, is_careful: bool) -> int:
        most = min(_CAREFUL_RELEASES, _MOST_WORK // (_CAREFUL_COMPONENTS * self.cost))
        return max(most, _RELEASES) if is_careful else _RELEASES

    def simulated(
        self, inputs: np.ndarray, log_mass: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        return self._from(inputs[resampled(log_mass, count, rng.random(()))], rng)[1]

    def loss(
        self,
        laws: NodeMasses,
        inputs: np.ndarray,
        claim: Claim,
        repeats: int,
        error_rate: float | None,
        rng: np.random.Generator,
    ) -> Bounds:
        """Score simulated releases by the ratio of the two mixtures of the nodes.

        Guarantee: asymptotic. The lower limit scores each release without the replicate of nodes
        that it came from. The upper limit on KL keeps those, which by convexity errs upwards.
        """
        replicates, is_careful = len(inputs), laws.are_careful
        components = _CAREFUL_COMPONENTS if is_careful else _COMPONENTS
        wanted = self._releases(is_careful=is_careful)
        size, each = max(components // replicates, 1), max(wanted // replicates, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            mixed = np.log((np.exp(laws.log_p) + np.exp(laws.log_q)).mean(axis=0))
            places = resampled(mixed, size, rng.random(replicates))
            rows = np.arange(replicates)[:, None]
            shares = log_total(mixed)[:, None] - mixed[rows, places]
        masses = np.array([side[:, rows, places] + shares for side in laws[:2]])
        nodes, sources = inputs[rows, places], resampled(0 * shares, each, rng.random(replicates))
        values = self._from(nodes[rows, sources].reshape(replicates * each, -1), rng)[0]
        apart, together = self._scores(values.reshape(replicates, each, -1), nodes, masses)
        log_p, log_q = masses[:, :, rows, sources]
        if not isinstance(claim, KLPrivacy):
            partitions = (
                divergences.by_score(*row, are_draws=True)
                for row in zip(apart, log_p, log_q, strict=True)
            )
            return Bounds.of_each(
                divergences.on_cells(partition, claim, repeats, error_rate)
                for partition in partitions
            )
        low, low_error = by_critic(log_p, log_q, apart)
        high, high_error = divergences.jackknifed_kl(log_p, together, log_q, log_q + together)
        errors = standard_errors(replicates, error_rate, are_draws=True) if error_rate else 0.0
        limits = low - errors * low_error, low, high + errors * high_error
        return Bounds(*(repeats * limit for limit in limits))

    def _scores(self, values: np.ndarray, nodes: np.ndarray, masses: np.ndarray) -> np.ndarray:
        """Return the log ratios of the mixtures, without and with each release's own replicate."""
        flat, found = nodes.reshape(-1, nodes.shape[-1]), []
        weights = np.exp(masses).reshape(2, masses.shape[1], -1)
        weights /= weights.sum(axis=2, keepdims=True)
        for number, own in enumerate(values):
            log_chances = self._chances(np.broadcast_to(flat, (len(own), *flat.shape)), own)
            log_chances = np.nan_to_num(log_chances, nan=-1e300, neginf=-1e300)
            is_other = np.arange(len(flat)) // nodes.shape[1] != number
            for kept in (is_other, slice(None)):
                chances = log_chances[:, kept] - log_chances[:, kept].max(axis=1, keepdims=True)
                shares = weights[..., kept] / (weights[..., kept].sum(2, keepdims=True) + 1e-300)
                found.append(np.subtract(*np.log(shares @ np.exp(chances).T + 1e-300)))
        return np.reshape(found, (len(values), 2, *found[0].shape)).transpose(1, 2, 0, 3)

    def _from(self, latents: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Draw the published sites' values, and the release, at each row of latents."""
        points = np.hstack([latents, rng.integers(2**50, size=(len(latents), 1))])
        return [part[0] for part in self._draws(points[None], np.zeros(1))]

    def _run(self, latents: Array, published: Any) -> tuple[Any, dict[str, Site]]:
        model = self._model
        values = model.named(latents, model.first_outcomes)

        def value_of(site: Site) -> Array:
            if site["name"] in self._kinds:
                return published(site)
            return values[site["name"]] if site["name"] in values else any_value(site)

        return model.run_whole(model.example, value_of)

    def _drawn(self, point: Array) -> tuple[Array, Array]:
        key, names = jax.random.key(point[-1].astype(int)), list(self._kinds)

        def sampled(site: Site) -> Array:
            own = jax.random.fold_in(key, names.index(site["name"]))
            return site["fn"].sample(own, site["kwargs"]["sample_shape"])

        returned, found = self._run(point[:-1], sampled)
        drawn = {name: [site["value"]] for name, site in found.items()}
        release = release_of(self._model.setting, returned, drawn, list(self._model.graph.latents))
        return _flat([found[name]["value"] for name in names]), _flat(releases.split(release)[1])

    def _log_chance(self, latents: Array, values: Array) -> Any:
        named = split_by_site(values, {name: kind.shape for name, kind in self._kinds.items()})
        given = {name: named[name].astype(kind.dtype) for name, kind in self._kinds.items()}
        found = self._run(latents, lambda site: given[site["name"]])[1]
        return sum(log_terms(found[name], None).sum() for name in self._kinds)


def _flat(arrays: list[Array]) -> Array:
    return jnp.concatenate([jnp.ravel(array).astype(float) for array in arrays])

"""NUTS (Hoffman and Gelman 2014), vmapped across chains and datasets and compiled once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc import hmc

from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians
from auditor.program.compiling import compiled

# Chains in one compiled call.
LANES = 32
STRETCH = 50
WARM_UP = 150
_MOST_DENSE = 30


class Chains(NamedTuple):
    """By chain and draw."""

    free: np.ndarray
    log_density: np.ndarray
    is_divergent: np.ndarray


class Sampler:
    def __init__(self, density: Density) -> None:
        def potential_of(target: Targets, fit: Gaussians) -> Any:
            return lambda x: -density.free_log_density(fit.centre + fit.root @ x, target)

        begin, step = hmc(potential_fn_gen=potential_of, algo="NUTS")

        def started(standard: Array, key: Array, target: Targets, fit: Gaussians) -> Any:
            return begin(
                standard,
                WARM_UP,
                step_size=0.3,
                adapt_mass_matrix=False,  # All chains together give a better fit than each alone.
                target_accept_prob=0.9,
                max_tree_depth=(6, 8),
                trajectory_length=None,
                model_args=(target, fit),
                rng_key=jax.random.key(key),
            )

        def stretch(state: Any, target: Targets, fit: Gaussians) -> Any:
            def one(state: Any, _: None) -> Any:
                state = step(state, (target, fit))
                return state, (
                    fit.centre + fit.root @ state.z,
                    -state.potential_energy,
                    state.diverging,
                )

            return jax.lax.scan(one, state, length=STRETCH)

        self._started, self._stretch = compiled(jax.vmap(started)), compiled(jax.vmap(stretch))

    def warmed_up(self, targets: Targets, fit: Gaussians, starts: np.ndarray, seed: int) -> "Run":
        """One chain for each lane. It moves in the fit's standard numbers."""
        seeds = np.random.default_rng(seed).integers(2**62, size=LANES)
        state = self._started(fit.standardised(starts[:, None])[:, 0], seeds, targets, fit)
        # Strong types, so that the first stretch and the later ones compile as one.
        state = jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, state)
        run = Run(self._stretch, state, (targets, fit))
        run.draw(WARM_UP)
        return run


class Run:
    def __init__(self, stretch: Any, state: Any, context: tuple[Targets, Gaussians]) -> None:
        self._stretch, self._state = stretch, state
        self._context = jax.tree.map(jnp.asarray, context)

    def draw(self, count: int) -> Chains:
        """The next draws."""
        parts = []
        for _ in range(count // STRETCH):
            self._state, drawn = self._stretch(self._state, *self._context)
            parts.append(drawn)
        return Chains(*(np.concatenate(part, axis=1) for part in zip(*parts, strict=True)))


def fit_of(free: np.ndarray) -> Gaussians:
    """To draws by (target, chain, draw, number), each about its own chain's mean.

    Many numbers get a diagonal covariance.
    """
    count, *_, dimension = free.shape
    offsets = (free - free.mean(axis=2, keepdims=True)).reshape(count, -1, dimension)
    covariance, identity = offsets.swapaxes(1, 2) @ offsets / offsets.shape[1], np.eye(dimension)
    diagonal = covariance * identity
    covariance = diagonal if dimension > _MOST_DENSE else covariance + 1e-9 * diagonal
    return Gaussians(free.mean(axis=(1, 2)), np.linalg.cholesky(covariance + 1e-24 * identity))

"""What each sample site must absorb, for one dataset of a pair to give the other's release."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.runtime.compiling import compiled
from auditor.runtime.coupling import Carried, common_shifter, coupled_run
from auditor.runtime.families import Finite, Shiftable
from auditor.runtime.noise import draw_noise, expanded
from auditor.runtime.program import Program
from auditor.spec.datasets import Pair, columns

_MOST_LISTED_MASSES = 2**14


class Displacement(NamedTuple):
    """Of one site. Axes are the run, the loops around the site, and then the site's own."""

    log_ratio: Any
    # For noise that can be shifted: how far a's law lies from b's, once their releases agree.
    move: Any = None
    standard_move: Any = None
    scale_on_a: Any = None
    scale_on_b: Any = None
    # For a finite site, with a last axis of outcomes.
    log_masses_on_a: Any = None
    log_masses_on_b: Any = None


class Displacements(NamedTuple):
    # By entry and run.
    releases_on_a: np.ndarray
    releases_on_b: np.ndarray
    by_site: dict[str, Displacement]


def displacements(
    programs: tuple[Program, Program], pair: Pair, seed: int, runs: int
) -> Displacements:
    """Of runs on b that are replayed on a."""
    a, b = map(columns, pair)
    noise = [draw_noise(program, seed, 0, runs) for program in programs]
    shifts = common_shifter(*programs, False)(a, b)
    on_b, on_a, by_site = jax.device_get(_replayer(*programs)(*noise, a, b, shifts))
    return Displacements(np.hstack(on_a).T.astype(float), np.hstack(on_b).T.astype(float), by_site)


@lru_cache(maxsize=32)
def _replayer(on_a: Program, on_b: Program) -> Callable[..., Any]:
    def one(*arguments: Any) -> Any:
        *releases, _, by_site = coupled_run(on_a, on_b, *arguments, note=_displacement)
        return *releases, by_site

    def batch(noise_a: Array, noise_b: Array, *others: Any) -> Any:
        noise = expanded(on_a, noise_a), expanded(on_b, noise_b)
        return jax.vmap(one, (1, 1, None, None, None))(*noise, *others)

    return compiled(batch, in_haste=True)


def _displacement(draw: Carried) -> Displacement:
    site, family = draw.site, draw.site.family
    on_b = draw.params_on_b
    on_a = [jnp.where(draw.is_drawn, *each) for each in zip(draw.params_on_a, on_b, strict=True)]
    if isinstance(family, Shiftable):
        shift = 0.0 if draw.shift is None else jnp.where(draw.is_drawn, draw.shift, 0.0)
        move = jnp.broadcast_to(family.location(on_a) - family.location(on_b) - shift, site.shape)
        scales = (jnp.broadcast_to(family.scale(params), site.shape) for params in (on_a, on_b))
        return Displacement(draw.log_ratio, move, family.standardised(on_b, move), *scales)
    outcomes = site.outcomes or ()
    if not (isinstance(family, Finite) and 0 < len(outcomes) * site.size <= _MOST_LISTED_MASSES):
        return Displacement(draw.log_ratio)

    def log_masses(params: list[Array]) -> Array:
        def of(outcome: Array) -> Array:
            return family.log_density(params, jnp.full(site.shape, outcome))

        return jax.vmap(of, out_axes=-1)(jnp.asarray(outcomes))

    return Displacement(
        draw.log_ratio, log_masses_on_a=log_masses(on_a), log_masses_on_b=log_masses(on_b)
    )

"""The uniform noise behind a batch of runs.

It comes from NumPy, which is several times faster on a CPU than a JAX key for each run.
"""

import hashlib
import math
from functools import cache, lru_cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.runtime.families import key_from
from auditor.runtime.program import Program


def noise_rows(program: Program) -> int:
    return sum(rows for _, rows in _blocks(program))


def draw_noise(program: Program, seed: int, batch: int, runs: int) -> np.ndarray:
    """One column for each run.

    Every site reads its own stretch of the seed's stream, found by its name. So two programs
    share the noise of the sites that they have in common, and no other.
    """
    noise = np.empty((noise_rows(program), runs))
    bits = np.random.PCG64([seed, batch])
    generator, position, row = np.random.Generator(bits), 0, 0
    for label, rows in _blocks(program):
        bits.advance((_offset(label) - position) % 2**128)
        generator.random(out=noise[row : row + rows])
        position, row = _offset(label) + rows * runs, row + rows
    return noise


def unpack(program: Program, column: Array) -> tuple[dict[str, Array], Array | None]:
    """One run's uniforms by site, and its key for all other randomness."""
    column = jnp.maximum(column, 2.0**-54)  # Quantile functions are infinite at 0.
    uniforms, row = {}, 0
    for site in program.sites:
        rows = math.prod(site.noise_shape)
        uniforms[site.label] = column[row : row + rows].reshape(site.noise_shape)
        row += rows
    return uniforms, key_from(column[row:]) if program.has_other_randomness else None


@lru_cache(maxsize=64)
def _blocks(program: Program) -> list[tuple[str | None, int]]:
    sites = [(site.label, math.prod(site.noise_shape)) for site in program.sites]
    return [*sites, (None, 2)] if program.has_other_randomness else [*sites]


@cache
def _offset(label: str | None) -> int:
    return int.from_bytes(hashlib.sha256(repr(label).encode()).digest()[:16])

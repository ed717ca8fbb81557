"""The standard noise behind a batch of runs.

It comes from NumPy, which is several times faster on a CPU than a JAX key for each run.
"""

import hashlib
import itertools
import math
from functools import cache, lru_cache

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
    noise = _aligned(noise_rows(program), runs)
    bits = np.random.PCG64([seed, batch])
    generator, position, row = np.random.Generator(bits), 0, 0
    for (label, rows), site in itertools.zip_longest(_blocks(program), program.sites):
        bits.advance((_offset(label) - position) % 2**128)
        generator.random(out=noise[row : row + rows])
        if site:
            site.family.prepare(noise[row : row + rows])
        position, row = _offset(label) + rows * runs, row + rows
    return noise


def unpack(program: Program, column: Array) -> tuple[dict[str, Array], Array | None]:
    """One run's noise by site, and its key for all other randomness."""
    uniforms, row = {}, 0
    for site in program.sites:
        rows = math.prod(site.noise_shape)
        uniforms[site.label] = column[row : row + rows].reshape(site.noise_shape)
        row += rows
    return uniforms, key_from(column[row:]) if program.has_other_randomness else None


def _aligned(rows: int, runs: int) -> np.ndarray:
    """JAX takes an array without copying it only if it starts on a multiple of 64 bytes."""
    block = np.empty(rows * runs + 8)
    start = -block.ctypes.data % 64 // 8
    return block[start : start + rows * runs].reshape(rows, runs)


@lru_cache(maxsize=64)
def _blocks(program: Program) -> list[tuple[str | None, int]]:
    sites = [(site.label, math.prod(site.noise_shape)) for site in program.sites]
    return [*sites, (None, 2)] if program.has_other_randomness else [*sites]


@cache
def _offset(label: str | None) -> int:
    return int.from_bytes(hashlib.sha256(repr(label).encode()).digest()[:16])

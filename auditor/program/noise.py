"""Draws the standard noise behind a batch of runs, and hands each site its part.

The noise comes from NumPy, which is several times faster on a CPU than a JAX key for each run. Only
a site of many cheap draws takes a seed from NumPy instead, and expands it in the compiled run.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.program.families import LocationScale, Shape, is_gaussian, key_from
from auditor.program.interpreter import compiled, interpret
from auditor.program.ir import Program, Site
from auditor.spec.datasets import Dataset, columns

_KEY_ROWS = 2
_LEAST_SEEDED_DRAWS = 8
# This is a prime, longer than any axis.
_AXIS_STRIDE = np.uint64(1_000_000_007)


class StandardNoise(NamedTuple):
    """This holds independent numbers, with a column for each run. Sites take rows in order."""

    normals: np.ndarray
    # These are for all other sites, and then for the key of the randomness outside the sites.
    uniforms: np.ndarray


def noise_rows(program: Program) -> int:
    """Count the random numbers of one run, with seeds expanded."""
    return rows_of(program.sites) + (_KEY_ROWS if program.has_other_randomness else 0)


def rows_of(sites: list[Site]) -> int:
    return sum(math.prod(site.noise_shape) for site in sites)


def by_site(sites: list[Site], rows: Any) -> dict[str, Any]:
    """Split rows among the sites, each in its own shape. An axis of runs stays last."""
    parts, start = {}, 0
    for site in sites:
        stop = start + math.prod(site.noise_shape)
        parts[site.label] = rows[start:stop].reshape(site.noise_shape + rows.shape[1:])
        start = stop
    return parts


def draw_noise(program: Program, seed: int, batch: int, runs: int) -> np.ndarray:
    """Draw a batch's noise, with one column for each run.

    Every site reads its own stretch of the seed's stream, found by its name. So two programs
    share the noise of the sites that they have in common, and no other.
    """
    noise = _aligned(sum(rows for _, rows in _blocks(program)), runs)
    bits = np.random.PCG64([seed, batch])
    generator, position, row = np.random.Generator(bits), 0, 0
    for (label, rows), site in itertools.zip_longest(_blocks(program), program.sites):
        bits.advance((_offset(label) - position) % 2**128)
        block = noise[row : row + rows]
        if site and _is_seeded(site):
            block.view(np.uint64)[:] = bits.random_raw(runs)
        else:
            generator.random(out=block)
            if site:
                site.family.prepare(block)
        position, row = _offset(label) + rows * runs, row + rows
    return noise


def noise_from(program: Program, uniforms: np.ndarray, runs: int) -> np.ndarray:
    """Make a batch's noise from chosen uniforms for all the sites. Its other columns are filler."""
    noise, prepared = _aligned(len(uniforms), runs), np.array(uniforms, order="C")
    for site, block in zip(program.sites, by_site(program.sites, prepared).values(), strict=True):
        site.family.prepare(block)
    noise[:, : prepared.shape[1]], noise[:, prepared.shape[1] :] = prepared, prepared[:, :1]
    return noise


def expanded(program: Program, drawn: Array) -> Array:
    """Replace each site's seeds by its uniforms, if the noise of a batch holds any."""
    if len(drawn) == noise_rows(program):
        return drawn
    ends = itertools.accumulate(map(_rows, program.sites), initial=0)
    blocks = [drawn[start:stop] for start, stop in itertools.pairwise([*ends, len(drawn)])]
    for index, site in enumerate(program.sites):
        if _is_seeded(site):
            seeds = jax.lax.bitcast_convert_type(blocks[index], jnp.uint64)
            blocks[index] = uniforms_from(seeds, site.noise_shape)
    return jnp.concatenate(blocks)


def unpack(program: Program, column: Array) -> tuple[dict[str, Array], Array | None]:
    """Split one run's expanded noise by site, and give its key for all other randomness."""
    key = key_from(column[rows_of(program.sites) :]) if program.has_other_randomness else None
    return by_site(program.sites, column), key


def entries_from(program: Program, data: Sequence[Any], column: Array) -> Array:
    """Compute one run's release from its expanded noise."""

    def visit(site: Site, params: list[Array], _: Array, noise: Array) -> Any:
        return site.family.sample(params, noise, site.shape), ()

    noise, key = unpack(program, column)
    return interpret(program, data, key, noise, visit).entries


def uniforms_from(seeds: Array, shape: Shape) -> Array:
    """Expand each 64-bit seed into a column of 52-bit uniforms.

    Each is exactly uniform, as the mixing is one-to-one. Runs have seeds of their own, and so
    stay independent. A number depends on its index and not on the shape, so datasets of two sizes
    put the records that they share in the same batches.
    Source: SplitMix64 (Steele, Lea and Flood 2014), with Stafford's constants.
    """
    steps = jnp.zeros((), jnp.uint64)
    for size in shape:
        steps = steps[..., None] * _AXIS_STRIDE + jnp.arange(size, dtype=jnp.uint64)
    bits = seeds + (steps.reshape(-1, 1) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    from_one_to_two = bits >> 12 | np.float64(1).view(np.uint64)
    return jax.lax.bitcast_convert_type(from_one_to_two, jnp.float64) - 1


def gaussian_sites(program: Program) -> list[Site]:
    return [site for site in program.sites if is_gaussian(site.family)]


def standard_noise(program: Program, rng: np.random.Generator, runs: int) -> StandardNoise:
    normals = rng.standard_normal((rows_of(gaussian_sites(program)), runs))
    return StandardNoise(normals, rng.random((rows_of(_other_sites(program)) + _KEY_ROWS, runs)))


def from_standard(site: Site, params: list[Array], _: Array, noise: Array) -> Any:
    """Draw a Gaussian site from a standard normal, and any other from its prepared noise."""
    family = site.family
    if isinstance(family, LocationScale) and is_gaussian(family):
        return family.affine(params, noise), ()
    return family.sample(params, noise, site.shape), ()


def run_on(program: Program, dataset: Dataset, noise: StandardNoise) -> np.ndarray:
    """Run the program on this noise, and give the releases as `Runner.run` does."""
    prepared, sites = noise.uniforms.copy(), _other_sites(program)
    for site, block in zip(sites, by_site(sites, prepared).values(), strict=True):
        site.family.prepare(block)
    entries = np.asarray(
        _runner_on_standard_noise(program)(noise.normals, prepared, columns(dataset))
    )
    return np.concatenate([np.full((1, entries.shape[1]), program.structure.code), entries])


@lru_cache(maxsize=16)
def _runner_on_standard_noise(program: Program) -> Callable[..., Any]:
    def one(normals: Array, others: Array, data: list[Array]) -> Array:
        noise = by_site(gaussian_sites(program), normals) | by_site(_other_sites(program), others)
        return interpret(program, data, key_from(others[-_KEY_ROWS:]), noise, from_standard).entries

    return compiled(jax.vmap(one, (1, 1, None), 1), quick_compile=True)


def _other_sites(program: Program) -> list[Site]:
    return [site for site in program.sites if not is_gaussian(site.family)]


def _is_seeded(site: Site) -> bool:
    return site.family.is_cheap and math.prod(site.noise_shape) >= _LEAST_SEEDED_DRAWS


def _rows(site: Site) -> int:
    return 1 if _is_seeded(site) else math.prod(site.noise_shape)


def _aligned(rows: int, runs: int) -> np.ndarray:
    """Allocate an array on a multiple of 64 bytes, so that JAX takes it without copying."""
    block = np.empty(rows * runs + 8)
    start = -block.ctypes.data % 64 // 8
    return block[start : start + rows * runs].reshape(rows, runs)


@lru_cache(maxsize=64)
def _blocks(program: Program) -> list[tuple[str | None, int]]:
    """List each site's label and rows of drawn noise, and then those of the key, under None."""
    sites: list[tuple[str | None, int]] = [(site.label, _rows(site)) for site in program.sites]
    return [*sites, (None, _KEY_ROWS)] if program.has_other_randomness else sites


@cache
def _offset(label: str | None) -> int:
    return int.from_bytes(hashlib.sha256(repr(label).encode()).digest()[:16])

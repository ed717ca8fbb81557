"""Time and memory of an audit with `--time 10`, at each documented limit on size.

Run `python -m auditor.audits.limits`. Its figures are in docs/benchmark.md.
"""

import os
import tempfile
from collections.abc import Iterator

import click
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import ApproxDP, Integer, KLPrivacy, PureDP, Real, Records, mechanism
from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table

_FEW = Records(Real(0, 1), n=4)
_APPROXIMATE = ApproxDP(1, 1e-5)


@mechanism(claim=PureDP(1), data=lambda size=10_000_000: Records(Real(0, 1), size))
def records(data: Array) -> Array:
    return numpyro.sample("total", dist.Laplace(data.sum(), 1.0))


@mechanism(claim=PureDP(1), data=_FEW)
def released_numbers(data: Array, size: int = 1_000_000) -> Array:
    return numpyro.sample("copies", dist.Laplace(data.sum(), size).expand([size]))


@mechanism(claim=_APPROXIMATE, data=_FEW)
def decoded_numbers(data: Array, size: int = 250_000) -> Array:
    return jnp.exp(numpyro.sample("copies", dist.Normal(data.sum() / size, 0.01).expand([size])))


@mechanism(claim=_APPROXIMATE, data=_FEW)
def gaussian_draws(data: Array, size: int = 50_000_000) -> Array:
    shares = numpyro.sample("shares", dist.Normal(0.0, 2 / size**0.5).expand([size]))
    return data.sum() + shares.sum()


@mechanism(claim=_APPROXIMATE, data=_FEW)
def laplace_draws(data: Array, size: int = 50_000_000) -> Array:
    shares = numpyro.sample("shares", dist.Laplace(0.0, 1 / size**0.5).expand([size]))
    return jnp.clip(data.sum() + shares.sum(), 0, 4)


@mechanism(claim=PureDP(1), data=_FEW, draws=lambda size=200: size)
def repeats(data: Array) -> tuple[Array, Array]:
    noisy = numpyro.sample("total", dist.Laplace(data.sum(), 200.0))
    return noisy, noisy > 2


@mechanism(claim=KLPrivacy(1), data=_FEW)
def latents(data: Array, size: int = 1000) -> None:
    effects = numpyro.sample("effects", dist.Normal().expand([size]))
    numpyro.sample("seen", dist.Normal(effects.mean()), obs=data)


@mechanism(claim=PureDP(1), data=Records(Integer(0, 1), n=4))
def hypotheses(data: Array, size: int = 65_536) -> None:
    guess = numpyro.sample("guess", dist.DiscreteUniform(0, size - 1))
    numpyro.factor("errors", -jnp.abs(data - guess / size).sum() / 2)


_NAMES = {
    "a release of 1,000,000 numbers": "released_numbers",
    "250,000 numbers, exponentiated": "decoded_numbers",
    "50,000,000 Gaussian draws": "gaussian_draws",
    "50,000,000 Laplace draws, clipped": "laplace_draws",
    "`draws=200`": "repeats",
    "1,000 continuous latents": "latents",
    "65,536 hypotheses": "hypotheses",
    # Its report is vast, and a later process would inherit this one's peak memory from reading it.
    "10,000,000 records": "records",
}


def _rows() -> Iterator[list[str]]:
    for label, name in sized(_NAMES, {"4 hypotheses": "hypotheses --set size=4"}).items():
        with tempfile.TemporaryDirectory() as os.environ["JAX_COMPILATION_CACHE_DIR"]:
            (result,), seconds, megabytes, _ = run_check(f"auditor.audits.limits::{name} --time 10")
        yield [label, result["verdict"], result["method"], f"{seconds:.0f}", f"{megabytes:.0f}"]


@click.command()
@quick_option
def main() -> None:
    """Audit a mechanism at each limit on size, with ten seconds and nothing compiled yet."""
    print_table(("mechanism", "verdict", "method", "s", "MB"), _rows())


if __name__ == "__main__":
    main()

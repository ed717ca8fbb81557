"""Writes the draws behind a result as NetCDF, in the layout that ArviZ reads."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray

from auditor.job import Job
from auditor.posterior.nodes import Nodes
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.datasets import Dataset, stacked
from auditor.version import __version__

# A posterior that was computed without MCMC is resampled into this many chains and draws.
_CHAINS, _DRAWS = 4, 1000


def inference_data(job: Job) -> bytes:
    """Return a NetCDF file with the witness's dataset a in `posterior`, and b in `posterior_b`."""
    runner = job.runner
    assert isinstance(runner, PosteriorRunner)
    pair = job.best.pair if job.best else None
    datasets = list(
        pair or [dataset for dataset, _ in job.posteriors.values()][:1] or [job.domain._typical()]
    )
    groups = {}
    with jax.enable_x64(True):
        for suffix, dataset in zip(("", "_b"), datasets, strict=False):
            draws, statistics, sampler = _drawn(job, runner, dataset)
            about = {"mechanism": runner.setting.mechanism.name, "sampler": sampler}
            groups[f"posterior{suffix}"] = _group(draws, about)
            if statistics:
                groups[f"sample_stats{suffix}"] = _group(statistics, about)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "draws.nc"
        xarray.DataTree.from_dict(groups).to_netcdf(path, engine="h5netcdf")
        return path.read_bytes()


def _drawn(
    job: Job, runner: PosteriorRunner, dataset: Dataset
) -> tuple[dict[str, Any], dict[str, Any], str]:
    """Return one dataset's draws by site, the sampler's statistics, and the sampler's name."""
    model, stack = runner.model(dataset), stacked([dataset])
    if runner.is_finite:
        finite = runner.finite(dataset)
        chosen = finite.choices[_resampled(job, finite.listed(stack).log_mass[0])]
        return model.named(chosen[..., :0], chosen), {}, "independent draws from the enumeration"
    integrator = runner.integrator(dataset)
    density = integrator.density
    nodes: Nodes = job.posteriors.get(id(dataset), (None, None))[1] or integrator.careful(
        density.targets(stack), job.rng, np.inf
    )
    chains = nodes.reports[0].chains
    if chains is None:
        values, statistics = nodes.values[0, _resampled(job, nodes.log_mass[0])], {}
    else:
        values = density.constrained(chains.free.reshape(1, -1, density.dimension), stack)[0]
        values = values.reshape(*chains.log_density.shape, -1)
        statistics = {"lp": chains.log_density, "diverging": chains.is_divergent}
    named = model.named(
        values[..., : model.width], np.zeros((*values.shape[:2], model.first_outcomes.size))
    )
    draws = {latent.name: named[latent.name] for latent in model.continuous}
    return draws, statistics, "NUTS" if chains else "independent draws from the quadrature"


def _resampled(job: Job, log_mass: np.ndarray) -> np.ndarray:
    chances = np.exp(log_mass) if np.isfinite(log_mass.max()) else np.ones(log_mass.size)
    return job.rng.choice(chances.size, (_CHAINS, _DRAWS), p=chances / chances.sum())


def _group(arrays: dict[str, np.ndarray], about: dict[str, str]) -> xarray.Dataset:
    # NetCDF takes a slash, as in a scoped site's name, for a group.
    named = {name.replace("/", "."): array for name, array in arrays.items()}
    variables = {
        name: (("chain", "draw", *(f"{name}_dim_{k}" for k in range(array.ndim - 2))), array)
        for name, array in named.items()
    }
    group = xarray.Dataset(
        variables,
        attrs=about | {"inference_library": "dpaudit", "inference_library_version": __version__},
    )
    return group.assign_coords({name: np.arange(size) for name, size in group.sizes.items()})

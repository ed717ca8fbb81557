"""Reads a fit that the user already has, and checks that it is the model's posterior."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from auditor.errors import AuditError, did_you_mean
from auditor.posterior.chains import Chains, moment_fit
from auditor.posterior.density import Density
from auditor.posterior.nodes import Nodes
from auditor.posterior.nuts import Nuts, nodes_of
from auditor.posterior.sites import Latent, any_value
from auditor.spec.datasets import Dataset, stacked

_REPLICATES, _USUAL_CHAINS, _LEAST_DRAWS = 32, 4, 128
# A fit of the right posterior is refused with about this probability.
_FALSE_ALARM = 1e-7
_REFIT = "Fit this model to the records of dataset=, with the same parameters, and pass that fit"


class Fit(NamedTuple):
    """A fit holds draws by site, with or without an axis for the chain, and what came with them."""

    draws: Mapping[str, Any]
    is_divergent: np.ndarray | None = None
    observed: Mapping[str, Any] | None = None
    path: str | None = None


def read_fit(given: Any) -> Fit:
    """Read a NetCDF file, ArviZ data, a NumPyro MCMC that has run, or a dict of draws."""
    if isinstance(given, str | os.PathLike):
        return _from_file(os.fspath(given))
    if hasattr(given, "get_samples"):
        if getattr(given, "last_state", None) is None:
            raise AuditError("the MCMC given as posterior has no draws. Call its run() first.")
        diverging = given.get_extra_fields(group_by_chain=True).get("diverging")
        return Fit(given.get_samples(group_by_chain=True), diverging)
    if hasattr(given, "posterior"):
        groups = ("posterior", "sample_stats", "observed_data")
        draws, statistics, observed = (_arrays(getattr(given, name, None)) for name in groups)
        return Fit(draws, statistics.get("diverging"), observed)
    if hasattr(given, "data_vars") or isinstance(given, Mapping):
        return Fit(_arrays(given) if hasattr(given, "data_vars") else given)
    raise AuditError(
        "posterior must be a NumPyro MCMC, ArviZ data, a dict of draws by site or the path of a "
        f"NetCDF file, but is a {type(given).__name__}."
    )


def _from_file(path: str) -> Fit:
    import xarray  # It is slow to import.

    if not os.path.isfile(path):
        raise AuditError("there is no such file. Give the path of a saved fit.", path)
    try:
        with xarray.open_datatree(path, engine="h5netcdf") as tree:
            if "posterior" not in tree.children:
                raise ValueError("it has no group named posterior")
            return read_fit(tree)._replace(path=path)
    except (OSError, ValueError) as error:
        raise AuditError(
            f"this is no NetCDF file of ArviZ data ({error}). Save the fit with "
            'arviz.from_numpyro(mcmc).to_netcdf("fit.nc").',
            path,
        ) from error


def _arrays(group: Any) -> dict[str, np.ndarray]:
    return {
        name: array.transpose("chain", "draw", ..., missing_dims="ignore").to_numpy()
        for name, array in getattr(group, "data_vars", {}).items()
    }


def nodes_from(fit: Fit, density: Density, dataset: Dataset, most: int, rng: Any) -> Nodes:
    """Make at most so many of a fit's draws the dataset's nodes, or raise if they do not belong."""
    stack, model = stacked([dataset]), density.model
    if density.keeps_discrete:
        raise AuditError(
            "a fit cannot stand in for a posterior that releases discrete latents. Leave it out.",
            fit.path,
        )
    parts = [_draws_of(fit, latent) for latent in model.continuous]
    if len({part.shape[:2] for part in parts}) > 1:
        raise AuditError(
            "the fit's sites have different numbers of draws. " + _REFIT + ".", fit.path
        )
    values = np.concatenate(parts, axis=2)
    chains, count = len(values), values[..., 0].size
    # One chain is cut into several, and a great many are joined.
    chains = chains if 1 < chains <= count // _REPLICATES else _USUAL_CHAINS
    if count < _LEAST_DRAWS:
        raise AuditError(f"the fit has {count} draws. Give at least {_LEAST_DRAWS}.", fit.path)
    _require_same_observations(fit, density, dataset)
    unit = math.lcm(2 * chains, _REPLICATES)
    kept = min(count, max(most, unit)) // unit * unit
    places = np.linspace(0, count, kept, endpoint=False).astype(int)
    free = density.unconstrained(values.reshape(1, count, -1)[:, places], stack)
    targets = density.targets(stack)
    log_density, slopes = density.many_slopes(free, targets)
    if not (np.isfinite(free).all() and np.isfinite(log_density).all()):
        raise AuditError(
            f"some of the fit's draws are impossible under this model and data. {_REFIT}.", fit.path
        )
    _require_balance(fit, density, free[0], slopes[0])
    diverged = np.asarray(fit.is_divergent)
    diverged = diverged if diverged.size == count else np.zeros(count)
    each = free[0], log_density[0], np.ravel(diverged)[places].astype(bool)
    drawn = Chains(*(part.reshape(chains, -1, *part.shape[1:]) for part in each))
    report = Nuts(density).judged(targets, drawn, rng)
    report = report._replace(diagnostics={**(report.diagnostics or {}), "integrator": "given"})
    return nodes_of(density, targets, [report], kept // chains, rng)._replace(
        replicates=_REPLICATES
    )


def _draws_of(fit: Fit, latent: Latent) -> np.ndarray:
    """Return a site's draws by (chain, draw, entry)."""
    # NetCDF has no slashes in its names.
    names = [name for name in (latent.name, latent.name.replace("/", ".")) if name in fit.draws]
    if not names:
        hint = did_you_mean(latent.name, map(str, fit.draws))
        raise AuditError(
            f"the fit has no draws of the model's latent {latent.name!r}.{hint} It has: "
            f"{', '.join(map(str, fit.draws)) or 'nothing'}. {_REFIT}.",
            fit.path,
        )
    try:
        draws = np.asarray(fit.draws[names[0]], float)
    except (TypeError, ValueError):
        draws = np.zeros(())
    leading = draws.ndim - len(latent.shape)
    if leading not in (1, 2) or draws.shape[leading:] != latent.shape:
        raise AuditError(
            f"the fit's {latent.name!r} has the shape {draws.shape}, which is not that of draws "
            f"of numbers of shape {latent.shape}. {_REFIT}.",
            fit.path,
        )
    return draws.reshape(*(1, *draws.shape[:leading])[-2:], latent.size)


def _require_same_observations(fit: Fit, density: Density, dataset: Dataset) -> None:
    """Compare the observed values that came with a fit, in any order and in single precision."""
    sites = density.model.run_whole(dataset, any_value)[1] if fit.observed else {}
    for name, theirs in (fit.observed or {}).items():
        if name in sites and sites[name].get("is_observed") and np.size(sites[name]["value"]):
            own, theirs = (np.sort(np.ravel(each)) for each in (sites[name]["value"], theirs))
            if own.shape != theirs.shape or not np.allclose(own, theirs, 1e-4, 1e-6, True):
                raise AuditError(
                    f"the fit observed other values at {name!r} than the dataset gives. {_REFIT}.",
                    fit.path,
                )


def _require_balance(fit: Fit, density: Density, free: np.ndarray, slopes: np.ndarray) -> None:
    """Test that the gradient of the log density has mean 0, and covariance −I with the draws.

    Guarantee: draws from the posterior pass, asymptotically. Those of another pass only if it has
    nearly the same centre and spread.
    Assumes: the density has no jumps.
    Source: these are Stein's identities (Gorham and Mackey 2015), with errors from batch means.
    """
    gaussian = moment_fit(free[None, None])
    standard, forces = gaussian.standardised(free[None])[0], slopes @ gaussian.root[0]
    statistics = np.hstack([forces, standard * forces + 1])
    batches = np.array([part.mean(axis=0) for part in np.array_split(statistics, _REPLICATES)])
    errors = batches.std(axis=0, ddof=1) / np.sqrt(_REPLICATES) + 1e-3
    sizes = np.nan_to_num(np.abs(batches.mean(axis=0)) / errors)
    if sizes.max() > -stdtrit(_REPLICATES - 1, _FALSE_ALARM / sizes.size):
        is_spread, place = divmod(int(sizes.argmax()), density.dimension)
        raise AuditError(
            "the fit is not the posterior of this model on this dataset: its draws of "
            f"{density.sites[place]!r} have another {'spread' if is_spread else 'centre'}. "
            f"{_REFIT}. If it is that fit, its chains have not converged.",
            fit.path,
        )

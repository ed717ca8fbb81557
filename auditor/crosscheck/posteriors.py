"""A posterior as NumPyro's own inference utilities give it."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import compute_log_probs, constrain_fn, potential_energy
from scipy.special import softmax

from auditor.core import releases
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.sites import cut
from auditor.program.calling import release_of
from auditor.program.compiling import compiled
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, in_order, map_columns, signature, stacked, take

_POINTS = 4
_NUMBERS_IN_MEMORY = 2**22
_MOST_ONE_BY_ONE = 2048
# NumPyro keeps a probability at least one float32 step, or a finer one, away from 0 and 1.
_LOG_CLAMPED = -15.0


class ClampedProbability(Exception):
    """NumPyro's posterior rests on values that are impossible. The message is a note on that."""


class PlainPosterior:
    """For a model with discrete latents only. Their choices come from the sites' supports."""

    def __init__(self, runner: PosteriorRunner) -> None:
        self._runner, self._setting = runner, runner.setting
        self._forms: dict[Any, releases.Form] = {}
        self._batch = compiled(jax.vmap(self._one, (0, None)), in_haste=True)

    def law(self, dataset: Dataset, *, one_by_one: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The release of each choice, and its probability."""
        with warnings.catch_warnings(action="ignore"):  # Of values outside a support.
            choices, count = _every_choice(self._setting, dataset)
            if one_by_one and count <= _MOST_ONE_BY_ONE:
                data = map_columns(jnp.asarray, dataset)
                rows = (take(choices, k) for k in range(count))
                singles = [self._one(map_columns(jnp.asarray, row), data) for row in rows]
                found = jax.tree.map(lambda *each: np.stack(each), *singles)
            else:
                step = max(1, _NUMBERS_IN_MEMORY // self._runner.finite(dataset).numbers_per_choice)
                chunks = (take(choices, slice(k, k + step)) for k in range(0, count, step))
                batches = [self._batch(chunk, dataset) for chunk in chunks]
                found = jax.tree.map(lambda *each: np.concatenate(each), *batches)
        leaves, log_masses, lowest = found
        masses = softmax(log_masses)
        if one_by_one and masses[lowest < _LOG_CLAMPED].sum() > 1e-5:
            raise ClampedProbability(
                "probabilities of 0 and 1 were audited as exact. NumPyro's log_prob keeps them "
                "away from 0 and 1, which gives another posterior on some datasets"
            )
        form = self._forms[signature(dataset)]
        return releases.as_matrix(form, [leaf.T for leaf in leaves], (count,)), masses

    def _one(self, values: dict[str, Any], data: Any) -> Any:
        """The release, the log density, and the lowest log probability at a discrete site."""
        model = _on(self._setting, data)
        terms, sites = compute_log_probs(model, (), {}, values, sum_log_prob=False)
        self._forms[signature(data)], arrays = _release(self._setting, model, values)
        discrete = (sites[name] for name in terms if sites[name]["fn"].support.is_discrete)
        unscaled = (site["fn"].log_prob(site["value"]) for site in discrete)
        lowest = jnp.stack([jnp.min(term, initial=0.0) for term in unscaled]).min()
        return list(map(jnp.ravel, arrays)), sum(map(jnp.sum, terms.values())), lowest


def flaw_in_density(runner: PosteriorRunner, pair: Pair, rng: np.random.Generator) -> str | None:
    """How the densities or the releases that were compared differ from NumPyro's, if they do.

    A model that has discrete latents beside continuous ones is not checked.
    """
    released: list[Any] = []
    at_points = compiled(jax.vmap(partial(_at, runner.setting), (0, None)), in_haste=True)
    for dataset in pair:
        density = runner.density(dataset)
        if density.model.discrete:
            return None
        if not (released and runner.shares_values(pair)):
            free = rng.normal(size=(_POINTS, density.dimension)) / 2
        shapes = {each.name: each.free_shape for each in density.model.continuous}
        points = cut(free, shapes)
        with warnings.catch_warnings(action="ignore"):
            energies, values, arrays = at_points(points, dataset)
        ours = density.at_free(free[None], density.targets(stacked([dataset])))[0]
        theirs = np.nan_to_num(-np.asarray(energies), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        tolerance = runner.float_spacing**0.4
        if not np.allclose(ours, theirs, tolerance, tolerance):
            return f"its log densities {ours.round(4)} are not NumPyro's, {theirs.round(4)}"
        released.append(jax.device_get((values, arrays)))
    (values_a, on_a), (values_b, on_b) = released
    if not (runner.shares_values(pair) and density.is_whole and _are_close(values_a, values_b)):
        return None
    return None if _are_close(on_a, on_b) else "the same latents give two different releases"


def _at(setting: Setting, free: Mapping[str, Any], data: Any) -> Any:
    """The potential energy, the latents' values and the release, at unconstrained numbers."""
    model = _on(setting, data)
    values = constrain_fn(model, (), {}, free)
    return potential_energy(model, (), {}, free), values, _release(setting, model, values)[1]


def _are_close(first: Any, second: Any) -> bool:
    return jax.tree.all(jax.tree.map(partial(np.allclose, equal_nan=True), first, second))


def _on(setting: Setting, dataset: Dataset) -> Callable[[], Any]:
    return partial(setting.call, in_order(dataset, setting.domain._typical()))


def _release(
    setting: Setting, model: Callable[[], Any], values: Mapping[str, Any]
) -> tuple[releases.Form, list[Any]]:
    with handlers.trace() as sites:
        returned = handlers.substitute(model, data=values)()
    drawn = {name: [site["value"]] for name, site in sites.items()}
    return releases.split(release_of(setting, returned, drawn, list(values)))


def _every_choice(setting: Setting, dataset: Dataset) -> tuple[Any, int]:
    """By latent site, its values in each choice; and the number of choices."""
    shapes, ranges = {}, list[range]()

    def lowest(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        support = getattr(site["fn"].support, "base_constraint", site["fn"].support)
        low, high = getattr(support, "lower_bound", 0), getattr(support, "upper_bound", 1)
        values[site["name"]] = range(int(np.min(low)), int(np.max(high)) + 1)
        return np.full(site["fn"].shape(site["kwargs"]["sample_shape"]), int(np.min(low)))

    def read_sites(data: Any) -> None:
        model = handlers.substitute(_on(setting, data), substitute_fn=lowest)
        for name, site in handlers.trace(model).get_trace().items():
            if name in values:
                shapes[name] = jnp.shape(site["value"])
                ranges.extend([values[name]] * jnp.size(site["value"]))

    values: dict[str, range] = {}
    jax.eval_shape(read_sites, dataset)
    rows = np.array(list(itertools.product(*ranges)))
    return cut(rows, shapes), len(rows)

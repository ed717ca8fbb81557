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

from auditor.posterior.runner import PosteriorRunner
from auditor.runtime import releases
from auditor.runtime.model import release_of
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, map_columns, stacked

_POINTS = 4
_NUMBERS_IN_MEMORY = 2**22
_MOST_ONE_BY_ONE = 2048
# NumPyro keeps a probability at least one float32 step, or a finer one, away from 0 and 1.
_LOG_CLAMPED = -15.0


class ClampedProbability(Exception):
    """NumPyro's posterior rests on values that are impossible. The message is a note on that."""


def listed_plainly(
    runner: PosteriorRunner, dataset: Dataset, *, slowly: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """For a model with discrete latents only, the release of each choice and its probability.

    The choices come from the sites' supports. They are evaluated under `vmap`, or `slowly` in turn.
    """
    setting, model = runner.setting, _on(runner.setting, dataset)
    forms: list[releases.Form] = []

    def one(values: dict[str, Any]) -> Any:
        terms, sites = compute_log_probs(model, (), {}, values, sum_log_prob=False)
        form, arrays = _release(setting, model, values)
        forms.append(form)
        discrete = (x for name, x in terms.items() if sites[name]["fn"].support.is_discrete)
        lowest = jnp.stack([jnp.min(term, initial=0.0) for term in discrete]).min()
        return list(map(jnp.ravel, arrays)), sum(map(jnp.sum, terms.values())), lowest

    with warnings.catch_warnings(action="ignore"):  # NumPyro warns of values outside a support.
        choices, count = _every_choice(model)
        step = max(1, _NUMBERS_IN_MEMORY // runner.finite(dataset).numbers_per_choice)
        if slowly and count <= _MOST_ONE_BY_ONE:
            singles = [one({name: x[k] for name, x in choices.items()}) for k in range(count)]
            found = jax.tree.map(lambda *each: np.stack(each), *singles)
        else:
            chunks = (
                {n: x[k : k + step] for n, x in choices.items()} for k in range(0, count, step)
            )
            found = jax.tree.map(lambda *each: np.concatenate(each), *map(jax.vmap(one), chunks))
    leaves, log_masses, lowest = found
    masses = softmax(log_masses)
    if slowly and masses[lowest < _LOG_CLAMPED].sum() > 1e-5:
        raise ClampedProbability(
            "probabilities of 0 and 1 were audited as exact. NumPyro's log_prob keeps them away "
            "from 0 and 1, which gives another posterior on some datasets"
        )
    return releases.as_matrix(forms[0], [leaf.T for leaf in leaves], (count,)), masses


def flaw_in_density(runner: PosteriorRunner, pair: Pair, rng: np.random.Generator) -> str | None:
    """How the densities or the releases that were compared differ from NumPyro's, if they do.

    A model that has discrete latents beside continuous ones is not checked.
    """
    released: list[Any] = []
    for dataset in pair:
        density, model = runner.density(dataset), _on(runner.setting, dataset)
        if density.model.discrete:
            return None
        if not (released and runner.shares_values(pair)):
            free = rng.normal(size=(_POINTS, density.dimension)) / 2
        shapes = {each.name: each.free_shape for each in density.model.continuous}
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
        parts = zip(shapes.items(), np.split(free, ends[:-1], axis=1), strict=True)
        points = {name: part.reshape(_POINTS, *shape) for (name, shape), part in parts}
        with warnings.catch_warnings(action="ignore"):
            energies, values, arrays = jax.jit(jax.vmap(partial(_at, runner.setting, model)))(
                points
            )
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


def _at(setting: Setting, model: Callable[[], Any], free: Mapping[str, Any]) -> Any:
    """The potential energy, the latents' values and the release, at unconstrained numbers."""
    values = constrain_fn(model, (), {}, free)
    return potential_energy(model, (), {}, free), values, _release(setting, model, values)[1]


def _are_close(first: Any, second: Any) -> bool:
    return jax.tree.all(jax.tree.map(partial(np.allclose, equal_nan=True), first, second))


def _on(setting: Setting, dataset: Dataset) -> Callable[[], Any]:
    return partial(setting.call, map_columns(jnp.asarray, dataset))


def _release(
    setting: Setting, model: Callable[[], Any], values: Mapping[str, Any]
) -> tuple[releases.Form, list[Any]]:
    with handlers.trace() as sites:
        returned = handlers.substitute(model, data=values)()
    drawn = {name: [site["value"]] for name, site in sites.items()}
    return releases.split(release_of(setting, returned, drawn, list(values)))


def _every_choice(model: Callable[[], Any]) -> tuple[dict[str, Any], int]:
    """By latent site, its values in each choice; and the number of choices."""
    shapes, ranges = {}, []
    for name, site in handlers.trace(handlers.seed(model, 0)).get_trace().items():
        if site["type"] == "sample" and not site["is_observed"]:
            support = getattr(site["fn"].support, "base_constraint", site["fn"].support)
            low, high = getattr(support, "lower_bound", 0), getattr(support, "upper_bound", 1)
            shapes[name] = jnp.shape(site["value"])
            ranges += [range(int(np.min(low)), int(np.max(high)) + 1)] * jnp.size(site["value"])
    rows = np.array(list(itertools.product(*ranges)))
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    parts = zip(shapes.items(), np.split(rows, ends[:-1], axis=1), strict=True)
    return {name: jnp.reshape(x, (len(rows), *shape)) for (name, shape), x in parts}, len(rows)

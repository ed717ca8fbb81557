"""Evaluates the user's function with NumPyro alone, as the reference for the cross-check.

A mechanism is run as it is written, with NumPyro's own samplers. A posterior is computed by
NumPyro's own inference utilities.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import compute_log_probs, constrain_fn, potential_energy
from scipy.special import softmax

from auditor.backends.compiled import CompiledRunner
from auditor.backends.plain import BatchedRunner, LoopedRunner
from auditor.backends.runner import Runner
from auditor.core.releases import Structure, as_matrix, split
from auditor.job import Job
from auditor.posterior.model import Model
from auditor.posterior.runner import PosteriorRunner, density_of
from auditor.posterior.sites import any_value, split_by_site
from auditor.program.calling import release_of, run_model
from auditor.program.interpreter import compiled
from auditor.program.ir import Program
from auditor.program.survey import cost_of
from auditor.program.tracing import traced_once
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, in_order, map_columns, signature, stacked, take

_MOST_RUNS, _FEW_RUNS, _STEP = 2048, 128, 16
# Fewer runs could not contradict any probability that is worth stating.
_LEAST_RUNS = 16
_MOST_COMPILED_SAMPLERS = 6
# One batch may hold, and may compute, this many numbers.
_NUMBERS_IN_MEMORY, _MOST_WORK = 2**23, 2**27
_SHARE_OF_CALLS, _MOST_CALLS = 0.01, 512

_POINTS = 4
_NUMBERS_PER_BATCH = 2**22
_MOST_ONE_BY_ONE = 2048
# NumPyro keeps a probability at least one float32 step, or a finer one, away from 0 and 1.
_LOG_CLAMPED = -15.0


class TooLarge(Exception):
    """Too few runs are affordable to check anything."""


class ClampedProbability(Exception):
    """NumPyro's posterior rests on values that are impossible. The message is a note on that."""


def share_for_checking(calls: float) -> int:
    """Return how many calls the cross-check may make, beside an audit of this many."""
    return int(min(_SHARE_OF_CALLS * calls, _MOST_CALLS))


def black_box_runs(job: Job) -> int:
    """Return how many calls of a black box the cross-check may make, within the user's cap."""
    budget = job.budget
    return int(min(share_for_checking(budget.used), budget.left if budget.is_given else math.inf))


def in_one_batch(runner: Runner, dataset: Dataset, seed: int) -> np.ndarray | None:
    """Run the model under `vmap`, or return None if it cannot be run that way."""
    program = runner.traced(dataset) if isinstance(runner, CompiledRunner) else None
    if not isinstance(program, Program):
        return None
    cost, known = cost_of(program), _compiled_for(program, id(runner.setting.mechanism.function))
    runs = min(_MOST_RUNS, _NUMBERS_IN_MEMORY // cost.held, _MOST_WORK // cost.per_run)
    if runs < _LEAST_RUNS:
        raise TooLarge
    if max(len(program.sites), runner.setting.draws) > _MOST_COMPILED_SAMPLERS:
        if program.has_cached_site:
            return None
        # Without `jit`, sites of one kind share one compiled sampler.
        plain = BatchedRunner(runner.setting)
        plain.batch_size = runs
        return plain.run(dataset, seed, runs)
    if not known:
        known.append(_batched(runner.setting, dataset))
    keys = np.random.default_rng(seed).integers(2**32, size=(runs, 2), dtype=np.uint32)
    structure, batch = known[0]
    return as_matrix(structure, jax.device_get(batch(keys, dataset)), (runs,))


@lru_cache(maxsize=32)
def _compiled_for(program: Program, function_id: int) -> list[tuple[Structure, Callable[..., Any]]]:
    """Return a cache slot for the result of `_batched`, so that each model is compiled once."""
    return []


def _batched(setting: Setting, example: Dataset) -> tuple[Structure, Callable[..., Any]]:
    structures: list[Structure] = []

    def one(key: jax.Array, data: Any) -> list[jax.Array]:
        seeded = jax.random.wrap_key_data(key, impl="threefry2x32")
        structure, arrays = split(run_model(setting, in_order(data, example), seeded))
        structures.append(structure)
        return list(map(jnp.ravel, arrays))

    traced = traced_once(one, np.zeros(2, np.uint32), example)
    return structures[-1], compiled(jax.vmap(traced, (0, None), 1), quick_compile=True)


def one_by_one(
    runner: Runner, dataset: Dataset, seed: int, *, are_few: bool
) -> Iterator[np.ndarray]:
    """Yield the releases of single calls, a few at a time.

    It yields nothing if a jitted function draws noise, since every call would repeat that noise.
    """
    program = runner.traced(dataset) if isinstance(runner, CompiledRunner) else None
    if not (isinstance(program, Program) and program.has_cached_site):
        plain = LoopedRunner(runner.setting)
        for start in range(0, _FEW_RUNS if are_few else 2 * _MOST_RUNS, _STEP):
            yield plain.run(dataset, seed + start, _STEP)


class PlainPosterior:
    """This enumerates a posterior whose latents are all discrete, over the sites' supports."""

    def __init__(self, runner: PosteriorRunner) -> None:
        self._runner, self._setting = runner, runner.setting
        self._structures: dict[Any, Structure] = {}
        self._batch = compiled(jax.vmap(self._one, (0, None)), quick_compile=True)

    def law(self, dataset: Dataset, *, one_by_one: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the release and the posterior probability of each choice of the latents."""
        with warnings.catch_warnings(action="ignore"):  # NumPyro warns of values off a support.
            choices, count = _every_choice(self._setting, dataset)
            if one_by_one and count <= _MOST_ONE_BY_ONE:
                data = map_columns(jnp.asarray, dataset)
                rows = (take(choices, k) for k in range(count))
                singles = [self._one(map_columns(jnp.asarray, row), data) for row in rows]
                found = jax.tree.map(lambda *each: np.stack(each), *singles)
            else:
                step = max(1, _NUMBERS_PER_BATCH // self._runner.finite(dataset).numbers_per_choice)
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
        structure = self._structures[signature(dataset)]
        return as_matrix(structure, [leaf.T for leaf in leaves], (count,)), masses

    def _one(self, values: dict[str, Any], data: Any) -> Any:
        """Return the release, the log density, and the lowest log mass at any discrete site."""
        model = _on(self._setting, data)
        terms, sites = compute_log_probs(model, (), {}, values, sum_log_prob=False)
        self._structures[signature(data)], arrays = _release(self._setting, model, values)
        discrete = (sites[name] for name in terms if sites[name]["fn"].support.is_discrete)
        unscaled = (site["fn"].log_prob(site["value"]) for site in discrete)
        lowest = jnp.stack([jnp.min(term, initial=0.0) for term in unscaled]).min()
        return list(map(jnp.ravel, arrays)), sum(map(jnp.sum, terms.values())), lowest


def _every_choice(setting: Setting, dataset: Dataset) -> tuple[Any, int]:
    """Return each latent site's value in every joint choice, and the number of choices."""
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
    return split_by_site(rows, shapes), len(rows)


def flaw_in_density(runner: PosteriorRunner, pair: Pair, rng: np.random.Generator) -> str | None:
    """Describe how the audit's densities or releases differ from NumPyro's, or return None.

    A model that has discrete latents beside continuous ones is not checked. A latent that was
    integrated out is checked as it was before that.
    """
    released, free = list[Any](), np.zeros((_POINTS, 0))
    for dataset in pair:
        density = density_of(runner.whole_model(dataset))
        if density.model.discrete:
            return None
        if not (released and runner.shares_values(pair) and free.shape[1] == density.dimension):
            free = rng.normal(size=(_POINTS, density.dimension)) / 2
        points = split_by_site(free, density.model.free_shapes)
        with warnings.catch_warnings(action="ignore"):
            energies, values, arrays = _at_points(density.model)(points, dataset)
        ours = density.at_free(free[None], density.targets(stacked([dataset])))[0]
        theirs = np.nan_to_num(-np.asarray(energies), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        tolerance = runner.float_spacing**0.4
        if not np.allclose(ours, theirs, tolerance, tolerance):
            return f"its log densities {ours.round(4)} are not NumPyro's, {theirs.round(4)}"
        released.append(jax.device_get((values, arrays)))
    (values_a, on_a), (values_b, on_b) = released
    is_whole = density.is_one_to_one and density is runner.density(pair.b)
    if not (runner.shares_values(pair) and is_whole and _are_close(values_a, values_b)):
        return None
    return None if _are_close(on_a, on_b) else "the same latents give two different releases"


@lru_cache(maxsize=4)
def _at_points(traced: Model) -> Callable[..., Any]:
    """Compile the potential energy, the latents and the release at unconstrained points."""

    def filler(site: dict[str, Any]) -> Any:
        return any_value(site) if site.get("name") in traced.left_out else None

    def at(free: Mapping[str, Any], data: Any) -> Any:
        filled = handlers.substitute(_on(traced.setting, data), substitute_fn=filler)
        model = handlers.block(filled, hide=list(traced.left_out))
        values = constrain_fn(model, (), {}, free)
        release = _release(traced.setting, filled, values)[1]
        return potential_energy(model, (), {}, free), values, release

    return compiled(jax.vmap(at, (0, None)), quick_compile=True)


def _are_close(first: Any, second: Any) -> bool:
    return jax.tree.all(jax.tree.map(partial(np.allclose, equal_nan=True), first, second))


def _on(setting: Setting, dataset: Dataset) -> Callable[[], Any]:
    return partial(setting.call, in_order(dataset, setting.domain._typical()))


def _release(
    setting: Setting, model: Callable[[], Any], values: Mapping[str, Any]
) -> tuple[Structure, list[Any]]:
    with handlers.trace() as sites:
        returned = handlers.substitute(model, data=values)()
    drawn = {name: [site["value"]] for name, site in sites.items()}
    return split(release_of(setting, returned, drawn, list(values)))

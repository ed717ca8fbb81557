"""Enumerates the traces of a program whose sites are all finite, and sums them into its law."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.core.events import Axis, Entry, Event, cell_codes
from auditor.core.releases import Structure, as_matrix, padded
from auditor.core.rounding import LEAST_ABSOLUTE, LEAST_RELATIVE, cap_for, capped
from auditor.errors import NotApplicable
from auditor.program.families import Finite
from auditor.program.interpreter import Execution, compiled, interpret
from auditor.program.ir import Program, Site
from auditor.program.rounding_errors import OVERHEAD, rounding_errors
from auditor.program.survey import cost_of
from auditor.spec.datasets import Dataset, columns, length

MAX_TRACES = 2**16
_NUMBERS_IN_MEMORY = 2**23
# A sampler compares a probability with a uniform of its own type, so it is off by a few steps.
_STEPS_OFF = 4
_MOST_CELLS = 30_000_000


class Traces(NamedTuple):
    """These arrays describe every trace. Their last two axes are the dataset and the trace."""

    releases: np.ndarray
    # These are the rounding errors of the releases' first rows. The others have none.
    errors: np.ndarray
    log_mass: np.ndarray
    # This is rounded up, since a probability from 1 - p or softmax can be off by more than itself.
    log_mass_high: np.ndarray
    is_valid: np.ndarray

    @classmethod
    def of(
        cls,
        structure: Structure,
        leaves: Sequence[np.ndarray],
        errors: Sequence[np.ndarray],
        *rest: Any,
    ) -> "Traces":
        """Build them from the release's arrays and errors, with entries along the first axis."""
        runs = rest[0].shape
        is_exact = not any(error.any() for error in errors)
        known = (
            np.zeros((0, *runs)) if is_exact else np.concatenate([np.zeros((1, *runs)), *errors])
        )
        return cls(as_matrix(structure, leaves, runs), known, *rest)

    def errors_in(self, row: int) -> np.ndarray:
        return self.errors[row] if row < len(self.errors) else np.zeros(self.log_mass.shape)


class StatedLaw(NamedTuple):
    """This is the law that a method finds for the release on a dataset, for plain runs to check."""

    dataset: Dataset
    # This gives each run's cell. Sets of cells are checked from the highest score down.
    cell_of: Callable[[np.ndarray], np.ndarray]
    scores: np.ndarray
    masses: np.ndarray
    # So many runs were counted: infinity if the masses were computed, and None if weighted.
    runs: float | None = math.inf


class EnumeratedLaws(NamedTuple):
    """These are the release's laws on several datasets, over one list of outcomes."""

    axes: tuple[Axis, ...]
    # Each outcome has one row of bins.
    cells: np.ndarray
    # These are indexed by dataset and outcome.
    log_mass: np.ndarray
    log_mass_high: np.ndarray
    # In these rows of the release, some different numbers were merged.
    merged: tuple[int, ...]

    def stated(
        self, number: int, dataset: Dataset, ranked_by: np.ndarray | None = None
    ) -> StatedLaw:
        """State one dataset's law, with its outcomes ranked by `ranked_by` or else by value."""
        order = np.lexsort(self.cells.T[::-1] if ranked_by is None else [ranked_by])
        event = Event(self.axes, self.cells[order], np.arange(1.0, order.size + 1))
        masses = np.append(np.exp(self.log_mass[number][order]), 0.0)
        return StatedLaw(dataset, event.cell_of, event.all_scores, masses)


def count_traces(program: Program) -> float:
    """Count the traces, or give infinity if they cannot be listed."""
    if program.has_other_randomness or any(site.outcomes is None for site in program.sites):
        return math.inf
    bits = sum(site.size * math.log2(len(site.outcomes or [0])) for site in program.sites)
    return round(2**bits) if bits < 40 else math.inf


def list_traces(program: Program, stack: Dataset) -> Traces:
    """List every trace, for each dataset along the first axis of `stack`.

    Guarantee: `log_mass_high` is at least a trace's true log probability.
    Assumes: `count_traces` is finite, and `rounding_errors` covers the true errors.
    """
    leaves, errors, *rest = _in_chunks(program, stack, _enumerator(program))
    return Traces.of(program.structure, leaves, errors, *rest)


def always_holds(tests: Program, stack: Dataset) -> bool:
    """Tell whether a program releases only true, in every possible trace of every dataset."""
    return bool(_in_chunks(tests, stack, _tester(tests)).all())


def outcomes_of(program: Program, number: Any) -> dict[str, Any]:
    """Give each site's digits of a trace's number in mixed radix. A column gives several traces."""
    values, stride = {}, 1
    for site in program.sites:
        assert site.outcomes is not None
        base = len(site.outcomes)
        digits = number // (stride * base ** np.arange(site.size)) % base
        values[site.label] = site.outcomes.start + digits.reshape(
            digits.shape[:-1] + site.stacked_shape
        )
        stride *= base**site.size
    return values


def laws_of(listed: Sequence[Traces], *, merges: bool = True) -> EnumeratedLaws:
    """Sum traces into laws. With `merges`, outputs within rounding error become one outcome.

    Merging can only lower a loss, so lower bounds come with it, and upper bounds without.
    """
    releases = np.concatenate(
        padded([t.releases.reshape(len(t.releases), -1) for t in listed]), axis=1
    )
    traces_each = np.concatenate([np.full(len(t.log_mass), t.log_mass.shape[1]) for t in listed])
    owners = np.repeat(np.arange(traces_each.size), traces_each)
    log_mass, log_mass_high = (
        np.concatenate([side.ravel() for side in sides])
        for sides in zip(*((t.log_mass, t.log_mass_high) for t in listed), strict=True)
    )

    axes, merged = [], []
    is_constant = (releases == releases[:, :1]).all(axis=1) | np.isnan(releases).all(axis=1)
    for row in np.flatnonzero(~is_constant).tolist() or [len(listed[0].releases) - 1]:
        errors = np.concatenate([t.errors_in(row).ravel() for t in listed]) if merges else None
        axis, has_merged = _axis(row, releases[row], errors)
        axes.append(axis)
        if has_merged:
            merged.append(row)
    bins = [axis.bins(releases) for axis in axes]
    _, first, outcomes = np.unique(cell_codes(bins), return_index=True, return_inverse=True)
    shape = traces_each.size, first.size
    if shape[0] * shape[1] > _MOST_CELLS:
        raise NotApplicable("it has too many different outputs to list")
    places = owners * first.size + outcomes

    def summed(log_masses: np.ndarray) -> np.ndarray:
        largest = np.full(shape[0] * shape[1], -1e300)
        np.maximum.at(largest, places, log_masses)
        with np.errstate(divide="ignore"):
            total = np.log(np.bincount(places, np.exp(log_masses - largest[places]), largest.size))
        return (largest + total).reshape(shape)

    cells = np.column_stack([along_axis[first] for along_axis in bins])
    return EnumeratedLaws(
        tuple(axes), cells, summed(log_mass), summed(log_mass_high), tuple(merged)
    )


def _in_chunks(program: Program, stack: Dataset, function: Callable[..., Any]) -> Any:
    cost, count = cost_of(program), length(stack)
    numbers = OVERHEAD * (cost.held * int(count_traces(program)) + cost.per_dataset)
    chunk = max(1, min(count, _NUMBERS_IN_MEMORY // numbers))
    parts = []
    for start in range(0, count, chunk):
        # The last chunk repeats a dataset, to keep the compiled shape.
        rows = np.minimum(np.arange(start, start + chunk), count - 1)
        parts.append(function([column[rows] for column in columns(stack)]))
    return jax.tree.map(lambda *part: np.concatenate(part, axis=-2)[..., :count, :], *parts)


def _on_every_trace(program: Program, one: Callable[..., Any]) -> Callable[..., Any]:
    each = jax.vmap(jax.vmap(one, (0, None), -1), (None, 0), -2)
    return compiled(
        lambda stack: each(jnp.arange(count_traces(program)), stack), quick_compile=True
    )


def _weighed(
    program: Program, number: Array, data: list[Array]
) -> tuple[Execution, Array, Array, Array]:
    """Run one trace, and give its log mass as computed and rounded up, and whether it is valid."""
    kinds = {d.site.label: jnp.result_type(program.types[d.params[0]], 1.0) for d in program.draws}

    def visit(site: Site, params: list[Array], taken: Array, value: Array) -> Any:
        assert isinstance(site.family, Finite)
        assert site.outcomes is not None
        rounding = _STEPS_OFF * float(jnp.finfo(kinds[site.label]).eps)
        masses = [site.family.log_mass(params, value, up).sum() for up in (0.0, rounding)]
        # A site in a branch that is not taken has no effect, so any law will do.
        uniform = -value.size * math.log(len(site.outcomes))
        is_valid = site.family.is_valid(params) | ~jnp.asarray(taken)
        return value, (*(jnp.where(taken, mass, uniform) for mass in masses), is_valid)

    run = interpret(program, data, None, outcomes_of(program, number), visit)
    mass, high = (sum((r[k].sum() for r in run.records.values()), jnp.zeros(())) for k in (0, 1))
    return run, mass, high, jnp.array([r[2].all() for r in run.records.values()]).all()


@lru_cache(maxsize=32)
def _enumerator(program: Program) -> Callable[..., Any]:
    def one(number: Array, data: list[Array]) -> Any:
        def rounded(moving: Program) -> list[Array]:
            run, _, high, _ = _weighed(moving, number, data)
            return [*run.leaves, high]

        run, mass, high, is_valid = _weighed(program, number, data)
        *errors, error_of_mass = rounding_errors(program, rounded)
        return run.leaves, errors, mass, high + jnp.log1p(error_of_mass), is_valid

    return _on_every_trace(program, one)


@lru_cache(maxsize=32)
def _tester(tests: Program) -> Callable[..., Any]:
    def one(number: Array, data: list[Array]) -> Array:
        run, mass, _, _ = _weighed(tests, number, data)
        return jnp.concatenate(run.leaves).all() | (mass == -jnp.inf)

    return _on_every_trace(tests, one)


def _axis(row: int, values: np.ndarray, errors: np.ndarray | None) -> tuple[Axis, bool]:
    """Make a bin for each run of values whose errors overlap, and tell if any holds several."""
    is_finite = np.isfinite(values)
    distinct, places = np.unique(values[is_finite], return_inverse=True)
    if errors is None:
        return Axis(Entry(row), distinct), False
    sizes = np.abs(distinct)
    radius = LEAST_RELATIVE * sizes + LEAST_ABSOLUTE
    np.maximum.at(radius, places, errors[is_finite])
    radius = capped(radius, sizes, cap_for(distinct))
    with np.errstate(over="ignore"):
        above = np.maximum.accumulate(distinct + radius)
        below = np.minimum.accumulate((distinct - radius)[::-1])[::-1]
    starts = np.flatnonzero(below > np.append(-np.inf, above[:-1]))
    ends = np.append(starts[1:], distinct.size)[: starts.size] - 1
    axis = Axis.between(Entry(row), below[starts], above[ends], distinct[starts])
    return axis, starts.size < distinct.size

"""Runs a model in vmapped batches, compiled once for each shape of dataset."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.backends.runner import CoupledRuns, Runner
from auditor.core.releases import STRUCTURE_ROW, Structure, as_matrix, write_runs
from auditor.cutoff import require_time
from auditor.errors import AuditError
from auditor.program.coupling import carried_sites, common_shifter, coupler, mean_scorer, scorer
from auditor.program.families import Finite
from auditor.program.flow import flows_of
from auditor.program.interpreter import compiled, interpret
from auditor.program.ir import Program, Site
from auditor.program.noise import draw_noise, expanded, noise_from, noise_rows, unpack
from auditor.program.rounding_errors import OVERHEAD, rounding_errors
from auditor.program.survey import (
    MOST_DEFAULT_RUNS,
    constants_of,
    cost_of,
    is_slow_to_compile,
    worthwhile_runs,
)
from auditor.program.tracing import EmptyPlate, refusal_of, trace
from auditor.program.validation import are_accepted, is_accepted
from auditor.spec.cases import Setting
from auditor.spec.datasets import (
    Dataset,
    Pair,
    columns,
    fingerprint,
    from_columns,
    numbers_in,
    signature,
    take,
)

MAX_NOISE_NUMBERS = 50_000_000
_WORK_PER_BATCH = 2**19
_NUMBERS_IN_MEMORY = 2**24
_LONG_BATCH = 8
# Compiling takes about as long as this many batches. Short calls share the least width.
_BATCHES_TO_COMPILE, _LEAST_WIDTH = 100, 512
_MOST_KEPT_NOISE, _MOST_KEPT_ERRORS = 2**22, 2**19
# Rounding errors are measured on this many runs, or on as many as fit in this many numbers.
_MEASURED_RUNS, _MEASURED_NUMBERS = 128, 2**23
# The search measures every dataset that it tries, so a costly model gets fewer runs.
_MEASURED_WORK, _LEAST_MEASURED_RUNS = 2**16, 4
# NumPyro keeps its handlers in one stack for all threads.
_CALLING_THE_MODEL = threading.Lock()
_INFINITE_LOGITS = (
    "a distribution gets infinite logits, which were audited as under jax.jit. A plain call raises "
    "a ValueError there, and that leak was not checked: give it validate_args=False"
)


class CompiledRunner(Runner):
    """This runner traces a model to a `Program`, which it can sample, couple and differentiate."""

    is_thread_safe = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._programs: dict[tuple[Any, ...], Program | Structure | None] = {}
        self._refusal: Structure | None = None
        self._last_noise: tuple[Any, np.ndarray] | None = None
        self._kept_seed: int | None = None
        # A call of at most this many runs computes only so many of a batch.
        self._width = 0
        # The pairs of a search share many datasets, and each round meets them again.
        self._known_errors: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
        self._kept_noise: dict[Any, np.ndarray] = {}
        self._uniforms: np.ndarray | None = None
        # If this is set, a replay redraws hidden finite sites from shared noise. Otherwise it keeps
        # their values.
        self.shares_hidden = False
        self.batch_size, self.default_runs = 1024, MOST_DEFAULT_RUNS
        typical = self.traced(setting.domain._typical())
        if isinstance(typical, Program):
            self.typical_program = typical
            cost = cost_of(typical)
            worthwhile = max(_WORK_PER_BATCH, cost.per_dataset) // cost.per_run
            fitting = _NUMBERS_IN_MEMORY // cost.held
            self.batch_size = max(1, min(max(worthwhile, 16), fitting, 16384))
            self.default_runs = worthwhile_runs(typical)
            self.is_slow_to_compile = is_slow_to_compile(typical)
            self.dataset_work = cost.per_dataset
            self.hints = constants_of(typical)

    def program(self, dataset: Dataset) -> Program | Structure | None:
        """Return the dataset's program, or the structure of what a plain call raises on it.

        Return None if the dataset makes a plate empty.
        """
        traced = self.traced(dataset)
        if not isinstance(traced, Program):
            return traced
        if not is_accepted(traced.validity, dataset):
            return self.refusal(dataset)
        if not (_INFINITE_LOGITS in self.notes or is_accepted(traced.finite_logits, dataset)):
            self.note_infinite_logits()
        return traced

    def refusal(self, dataset: Dataset) -> Structure:
        """Return the exception on a dataset that gives a distribution invalid parameters."""
        with _CALLING_THE_MODEL:
            self._refusal = self._refusal or refusal_of(self.setting, dataset)
        self._note_structure(self._refusal)
        return self._refusal

    def traced(self, dataset: Dataset) -> Program | Structure | None:
        """Return what `program` does, from the dataset's shape alone, without checking values."""
        key = signature(dataset)
        if key not in self._programs:
            try:
                self._programs[key] = self._checked(trace(self.setting, dataset))
            except EmptyPlate:
                self._programs[key] = None
                self._note_empty_plate()
        return self._programs[key]

    def matching_programs(self, pair: Pair) -> tuple[Program, Program] | None:
        """Return the programs of a and b, if both run and their releases have one structure."""
        on_a, on_b = map(self.program, pair)
        if (
            isinstance(on_a, Program)
            and isinstance(on_b, Program)
            and on_a.structure == on_b.structure
        ):
            return on_a, on_b
        return None

    def _checked(self, traced: Program | Structure) -> Program | Structure:
        """Refuse a program that draws too much noise, and note the leaks that cannot be checked."""
        if isinstance(traced, Structure):
            self._note_structure(traced)
            return traced
        if noise_rows(traced) > MAX_NOISE_NUMBERS:
            raise AuditError(
                f"one run draws {noise_rows(traced):,} random numbers, and the limit is "
                f"{MAX_NOISE_NUMBERS:,}. Audit a smaller instance.",
                self.setting.mechanism.location,
            )
        computed = (kind for var, kind in traced.types.items() if var not in traced.constants)
        self._note_structure(traced.structure, {kind.dtype for kind in computed})
        if traced.has_cached_site:
            self.notes[
                "a jitted function draws noise, which was audited as fresh in every run. Called "
                "twice in one process, it repeats its first noise, and that leak was not checked: "
                "draw the noise outside jax.jit"
            ] = None
        for site in traced.sites:
            if caveat := site.family.caveat(site.outcomes):
                self.notes[f"site {site.label!r} ({site.location}) {caveat}"] = None
        for site in traced.keyless:
            self.notes[
                f"site {site.label!r} ({site.location}) has no random key of its own, so its noise "
                "may repeat: look for a fixed or reused key, or a site inside jax.lax.scan"
            ] = None
        return traced

    def in_long_batches(self, most_runs: int) -> Runner:
        if self.typical_program is None:
            return self
        longer = copy.copy(self)  # The copy shares our programs, structures and notes.
        fitting = min(most_runs, _NUMBERS_IN_MEMORY // 4 // cost_of(self.typical_program).held)
        longer.batch_size *= max(1, min(_LONG_BATCH, fitting // self.batch_size))
        longer._last_noise, longer._kept_noise = None, {}
        return longer

    def for_short_calls(self, runs: int, calls: int) -> Runner:
        """Leave out the end of each batch, if that saves more than compiling again costs."""
        width = max(_LEAST_WIDTH, 1 << (runs - 1).bit_length())
        if self.is_slow_to_compile or calls * (1 - width / self.batch_size) < _BATCHES_TO_COMPILE:
            return self
        shorter = copy.copy(self)
        shorter._width, shorter._kept_noise = width, {}
        return shorter

    def on_uniforms(self, uniforms: np.ndarray) -> "CompiledRunner":
        """Return a runner whose sites read these uniforms, one column a run, whatever the seed."""
        steered = copy.copy(self)
        steered._uniforms = uniforms
        return steered

    @contextmanager
    def repeating(self, seed: int) -> Iterator[None]:
        self._kept_seed = seed
        try:
            yield
        finally:
            self._kept_seed, self._kept_noise = None, {}

    def can_run(self, dataset: Dataset) -> bool:
        return self.traced(dataset) is not None

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        program = self.program(dataset)
        if isinstance(program, Structure):
            return np.full((1, runs), program.code)
        assert program is not None
        data, releases = _on_device(dataset), _ReleaseMatrix(program.structure, runs)
        for batch, span in self._batches(runs):
            noise = self._noise(program, seed, batch)
            is_short = runs <= self._width
            leaves, valid = _sampler(program)(noise[:, : self._width] if is_short else noise, data)
            releases.fill(span, leaves)
            self._note_validity(program, np.asarray(valid))
        return releases.matrix

    def run_stack(self, program: Program, stack: Dataset, noise: np.ndarray) -> np.ndarray:
        """Run each dataset on its own block of noise, and give releases by (row, dataset, run)."""
        require_time()
        leaves, valid = _sampler(program, is_stacked=True)(noise, columns(stack))
        drawn = as_matrix(program.structure, jax.device_get(leaves), noise.shape[::2])
        is_run = are_accepted(program.validity, stack)
        self._note_validity(program, np.asarray(valid).min(axis=1, initial=True, where=is_run))
        if not are_accepted(program.finite_logits, stack)[is_run].all():
            self.note_infinite_logits()
        if not is_run.all():
            drawn[:, ~is_run] = np.nan
            drawn[STRUCTURE_ROW, ~is_run] = self.refusal(take(stack, (is_run.argmin(), ...))).code
        return drawn

    def rounding_errors(self, dataset: Dataset) -> tuple[np.ndarray, np.ndarray] | None:
        """Measure rounding errors, or return None if that needs too much time or memory."""
        key = fingerprint(dataset)
        if (known := self._known_errors.get(key)) is not None:
            return known
        measured = self._measured_errors(dataset)
        if measured is not None:
            if len(self._known_errors) * measured[0].size > _MOST_KEPT_ERRORS:
                self._known_errors.clear()
            self._known_errors[key] = measured
        return measured

    def _measured_errors(self, dataset: Dataset) -> tuple[np.ndarray, np.ndarray] | None:
        program = self.program(dataset)
        if not (isinstance(program, Program) and any(map(program.is_float, program.release))):
            return np.zeros((1, 1)), np.zeros((1, 1))
        if (runs := _measured_runs(program)) < 1:
            return None
        values, errors = np.asarray(_error_sampler(program, runs)(columns(dataset)))
        if runs < _MEASURED_RUNS:
            # Few runs may all miss the values near 0, so those get each entry's usual error.
            values = np.column_stack([values, np.zeros(len(values))])
            errors = np.column_stack([errors, np.median(errors, axis=1)])
        return values, errors

    def can_couple(self, pair: Pair) -> bool:
        on_a, on_b = map(self.program, pair)
        return (
            isinstance(on_a, Program)
            and isinstance(on_b, Program)
            and bool(carried_sites(on_a, on_b))
        )

    def tune_coupling(self, pair: Pair, seed: int, runs: int) -> int:
        on_a, on_b = map(self.program, pair)
        self.shares_hidden = False
        if not self.can_couple(pair):
            return 0
        if carried_sites(on_a, on_b) == carried_sites(on_a, on_b, True):
            return 0
        steadiness = []  # The mean of √weight is 1 for a constant, and falls as weights spread.
        for choice in (False, True):
            self.shares_hidden = choice
            steadiness.append(np.sqrt(self.couple(pair, seed, runs).weights).mean())
        self.shares_hidden = bool(steadiness[1] > steadiness[0])
        return 4 * runs

    def couple(self, pair: Pair, seed: int, runs: int) -> CoupledRuns:
        on_a, on_b = map(self.program, pair)
        assert isinstance(on_a, Program)
        assert isinstance(on_b, Program)
        a, b = (_on_device(dataset) for dataset in pair)
        plain, replayed = _ReleaseMatrix(on_b.structure, runs), _ReleaseMatrix(on_a.structure, runs)
        weights = np.empty(runs)
        common_shift = common_shifter(on_a, on_b, self.shares_hidden)(a, b)
        for batch, span in self._batches(runs):
            noise_b = self._noise(on_b, seed, batch)
            noise_a = noise_b if on_a == on_b else self._noise(on_a, seed, batch)
            leaves_b, leaves_a, weighed, shift = coupler(on_a, on_b, self.shares_hidden)(
                noise_a, noise_b, a, b, common_shift
            )
            plain.fill(span, leaves_b)
            replayed.fill(span, leaves_a)
            weights[span] = np.asarray(weighed)[: span.stop - span.start]
        moves = {label: np.asarray(move) for label, move in shift.items()}
        return CoupledRuns(plain.matrix, replayed.matrix, weights, moves)

    def scores(self, vector: np.ndarray, seed: int, runs: int) -> tuple[np.ndarray, np.ndarray]:
        program = self.traced(vector)
        assert isinstance(program, Program)
        releases, scores = _ReleaseMatrix(program.structure, runs), np.empty((vector.size, runs))
        for batch, span in self._batches(runs):
            leaves, slopes = scorer(program)(self._noise(program, seed, batch), vector)
            releases.fill(span, leaves)
            scores[:, span] = np.asarray(slopes)[:, : span.stop - span.start]
        return releases.matrix, scores

    def gradient(self, dataset: Dataset, seed: int, inside: np.ndarray) -> Dataset:
        program = self.traced(dataset)
        assert isinstance(program, Program)
        totals = [np.zeros(column.shape) for column in columns(dataset)]
        shares = np.pad(inside / max(inside.sum(), 1), (0, self.batch_size))
        for batch, span in self._batches(inside.size):
            noise, part = self._noise(program, seed, batch), shares[span.start :][: self.batch_size]
            slopes = mean_scorer(program)(noise, columns(dataset), part)
            for total, slope in zip(totals, slopes, strict=True):
                if slope.dtype != jax.float0:
                    total += np.nan_to_num(slope, posinf=0.0, neginf=0.0)
        return from_columns(dataset, totals)

    def note_infinite_logits(self) -> None:
        self.notes[_INFINITE_LOGITS] = None

    def note_unchecked_parameters(self, cause: str) -> None:
        self.notes[
            f"{cause} in some runs. These were audited as under jax.jit, which draws all the same; "
            "a plain call may raise a ValueError there, and that leak was not checked"
        ] = None

    def _note_validity(self, program: Program, valid: np.ndarray) -> None:
        """Note draws with invalid parameters, or raise if these depend on no data or noise."""
        for index in np.flatnonzero(~valid):
            draw = program.draws[index]
            if draw.site.is_direct:
                continue
            family = draw.site.family
            cause = (
                f"site {draw.site.label!r} gets an invalid {' or '.join(family.parameters)} for "
                f"{family.distribution.__name__}"
            )
            if program is self.typical_program and not any(map(flows_of(program).get, draw.params)):
                raise AuditError(
                    f"{cause}. A scale must be positive, and a probability between 0 and 1.",
                    draw.site.location,
                )
            self.note_unchecked_parameters(f"{cause} ({draw.site.location})")

    def _batches(self, runs: int) -> Iterator[tuple[int, slice]]:
        for batch, start in enumerate(range(0, runs, self.batch_size)):
            require_time()
            yield batch, slice(start, min(start + self.batch_size, runs))

    def _noise(self, program: Program, seed: int, batch: int) -> np.ndarray:
        if self._uniforms is not None:
            own = self._uniforms[:, batch * self.batch_size :][:, : self.batch_size]
            return noise_from(program, own, self.batch_size)
        # Threads share it, so it is read once.
        key, last = (program, seed, batch), self._last_noise
        if last is not None and last[0] == key:
            return last[1]
        noise = self._kept_noise.get(key)
        if noise is None:
            noise = draw_noise(program, seed, batch, self.batch_size)
            if seed == self._kept_seed and len(self._kept_noise) * noise.size < _MOST_KEPT_NOISE:
                self._kept_noise[key] = noise
        self._last_noise = key, noise
        return noise


class _ReleaseMatrix:
    """This collects batches in NumPy, which needs one pass where XLA would transpose twice."""

    def __init__(self, structure: Structure, runs: int) -> None:
        self._structure, self.matrix = structure, np.empty((structure.rows, runs))

    def fill(self, runs: slice, leaves: list[Array]) -> None:
        arrays = [np.asarray(leaf)[:, : runs.stop - runs.start] for leaf in leaves]
        self.matrix = write_runs(self.matrix, runs, self._structure, arrays)


def _on_device(dataset: Dataset) -> Any:
    # An explicit transfer costs more than passing a small array again.
    is_large = numbers_in(dataset) > 10_000
    return jax.device_put(columns(dataset)) if is_large else columns(dataset)


@lru_cache(maxsize=32)
def _sampler(program: Program, *, is_stacked: bool = False) -> Callable[..., Any]:
    """Compile (noise, dataset) → releases, and whether each site's parameters were always valid.

    With `is_stacked`, both arguments have a first axis of datasets, and the results a second.
    """

    def visit(site: Site, params: list[Array], taken: Array, noise: Array) -> Any:
        valid = site.family.is_valid(params) | ~jnp.asarray(taken)
        return site.family.sample(params, noise, site.shape), valid

    def one(column: Array, data: list[Array]) -> Any:
        noise, key = unpack(program, column)
        run = interpret(program, data, key, noise, visit)
        return run.leaves, jnp.array([run.records[s.label].all() for s in program.sites], bool)

    def batch(noise: Array, data: list[Array]) -> Any:
        releases, valid = jax.vmap(one, (1, None), 1)(expanded(program, noise), data)
        return releases, valid.all(axis=1)

    function = jax.vmap(batch, out_axes=1) if is_stacked else batch
    return compiled(function, quick_compile=is_slow_to_compile(program))


@lru_cache(maxsize=32)
def _measured_runs(program: Program) -> int:
    """Choose how many runs to measure rounding errors on. It is below 1 if none is affordable."""
    if is_slow_to_compile(program):
        return 0
    cost = cost_of(program)
    fitting = (_MEASURED_NUMBERS // OVERHEAD - cost.per_dataset) // cost.held
    affordable = max(_MEASURED_WORK // cost.per_run, _LEAST_MEASURED_RUNS)
    return min(_MEASURED_RUNS, fitting, affordable)


@lru_cache(maxsize=32)
def _error_sampler(program: Program, runs: int) -> Callable[..., Any]:
    """Compile dataset → the releases of `runs` fixed runs, and their rounding errors, by row."""

    def visit(site: Site, params: list[Array], _: Array, noise: Array) -> Any:
        fixed = jax.lax.stop_gradient(params) if isinstance(site.family, Finite) else params
        return site.family.sample(fixed, noise, site.shape), None

    def one(column: Array, data: list[Array]) -> Array:
        noise, key = unpack(program, column)

        def rows(run: Program) -> list[Array]:
            return [jnp.append(0.0, interpret(run, data, key, noise, visit).entries)]

        return jnp.stack([*rows(program), *rounding_errors(program, rows)])

    def batch(noise: Array, data: list[Array]) -> Array:
        return jax.vmap(one, (1, None), 2)(expanded(program, noise), data)

    return partial(compiled(batch, quick_compile=True), draw_noise(program, 0, 0, runs))

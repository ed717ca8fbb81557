"""Lists every trace of a mechanism, with its release and its probability."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import logsumexp

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import Runner
from auditor.core.releases import STRUCTURE_ROW
from auditor.errors import NotApplicable
from auditor.population import Population, Weighted
from auditor.posterior.runner import PosteriorRunner
from auditor.program.enumeration import MAX_TRACES, Traces, always_holds, count_traces, list_traces
from auditor.program.ir import Program, Step
from auditor.program.survey import cost_of
from auditor.program.symmetry import Symmetry, symmetry_of
from auditor.program.validation import are_accepted
from auditor.spec.datasets import Dataset, fingerprint, length, take

MOST_NUMBERS = 30_000_000
_MOST_KEPT_NUMBERS = 2**23
# For each runner, the traces of the datasets that were listed last, the oldest first.
_RECENT: WeakKeyDictionary[Runner, dict[Hashable, Traces]] = WeakKeyDictionary()


class Enumerator(ABC):
    """An enumerator lists the traces of a program, or the values of a finite posterior."""

    # Independent draws that are released, of which a trace is one.
    draws = 1
    _invalid: str

    def __init__(self, runner: Runner) -> None:
        self._recent = _RECENT.setdefault(runner, {})

    @abstractmethod
    def count(self, dataset: Dataset) -> int:
        """Count the traces on a dataset, and raise NotApplicable if there are too many."""

    @abstractmethod
    def symmetry(self, dataset: Dataset) -> Symmetry:
        """Say whether the program for this shape of dataset reads the order of the records."""

    @abstractmethod
    def _always_holds(self, tests: Program, stack: Dataset) -> bool: ...

    @abstractmethod
    def _traces(self, stack: Dataset) -> Traces: ...

    def order_obstacle(self, stack: Dataset) -> Step | str | None:
        """Return what may read the records' order, or None if these datasets' laws ignore it."""
        obstacle, _, exactness = self.symmetry(_first(stack))
        if exactness is None or self._always_holds(exactness.tests, stack):
            return obstacle
        return exactness.sums[0]

    def every_dataset(self, population: Population, most: float) -> Weighted | None:
        """List the population's datasets if they are few, in one order where that is enough."""
        every = population.every_dataset(most, unordered=True)
        if every is None or self.order_obstacle(every.items) is None:
            return every
        return population.every_dataset(most, unordered=False)

    def listed(self, stack: Dataset) -> Traces:
        """List a stack's traces. Those of one dataset are kept, since searches meet it again."""
        if length(stack) > 1:
            return self._checked(stack)
        key, recent = fingerprint(stack), self._recent
        traces = recent[key] = recent.pop(key) if key in recent else self._checked(stack)
        while len(recent) * (traces.releases.size + 3 * traces.log_mass.size) > _MOST_KEPT_NUMBERS:
            del recent[next(iter(recent))]
        return traces

    def _checked(self, stack: Dataset) -> Traces:
        traces = self._traces(stack)
        # After an impossible draw, later parameters may be anything.
        possible = np.logical_or(traces.is_valid, traces.log_mass == -np.inf)
        if not (possible.all() and np.all(np.abs(logsumexp(traces.log_mass, axis=1)) < 1e-7)):
            raise NotApplicable(self._invalid)
        return traces._replace(log_mass_high=np.fmax(traces.log_mass_high, traces.log_mass))


def enumerator_for(runner: Runner) -> Enumerator:
    if isinstance(runner, PosteriorRunner) and runner.is_finite:
        return _OfPosterior(runner)
    if isinstance(runner, CompiledRunner):
        return _OfProgram(runner)
    raise NotApplicable("its traces cannot be listed")


def _first(stack: Dataset) -> Dataset:
    return take(stack, (0, ...))


class _OfProgram(Enumerator):
    _invalid = "a site has invalid parameters on some datasets"

    def __init__(self, runner: CompiledRunner) -> None:
        super().__init__(runner)
        self._runner = runner

    def count(self, dataset: Dataset) -> int:
        program = self._runner.traced(dataset)
        if not isinstance(program, Program):
            return 1
        count = count_traces(program)
        if count > MAX_TRACES or count * cost_of(program).held > MOST_NUMBERS:
            raise NotApplicable(
                f"its draws are not all finite, with at most {MAX_TRACES:,} outcomes together"
            )
        return int(count)

    def symmetry(self, dataset: Dataset) -> Symmetry:
        program = self._runner.traced(dataset)
        if not isinstance(program, Program):
            return Symmetry()
        for checks in filter(None, program.validity):
            # A check that only a sum's last bit decides is a leak in the low bits, and may pass.
            if obstacle := symmetry_of(checks, dataset).obstacle:
                return Symmetry(obstacle)
        return symmetry_of(program, dataset)

    def _always_holds(self, tests: Program, stack: Dataset) -> bool:
        return always_holds(tests, stack)

    def _traces(self, stack: Dataset) -> Traces:
        program = self._runner.traced(_first(stack))
        assert program is not None
        if not isinstance(program, Program):
            certain = np.zeros((length(stack), 1))
            return Traces.of(program, [], [], certain, certain, certain == 0)
        traces, is_refused = list_traces(program, stack), ~are_accepted(program.validity, stack)
        finite, checks = program.finite_logits, program.validity.of_draws
        are_finite = finite.of_draws is None or always_holds(finite.of_draws, stack)
        if not (are_finite and are_accepted(finite, stack).all()):
            self._runner.note_infinite_logits()
        if checks and not (is_refused.all() or always_holds(checks, take(stack, ~is_refused))):
            self._runner.note_unchecked_parameters("a distribution gets invalid parameters")
            raise NotApplicable(self._invalid)
        if not is_refused.any():
            return traces
        traces = Traces(*map(np.array, traces))
        traces.releases[:, is_refused] = np.nan
        refusal = self._runner.refusal(take(stack, (is_refused.argmax(), ...)))
        traces.releases[STRUCTURE_ROW, is_refused] = refusal.code
        for log_mass in (traces.log_mass, traces.log_mass_high):
            log_mass[is_refused] = -math.log(log_mass.shape[1])
        traces.is_valid[is_refused] = True
        return traces


class _OfPosterior(Enumerator):
    _invalid = (
        "on some datasets of the domain it gives the data no probability, or NaN, under every "
        "latent value"
    )

    def __init__(self, runner: PosteriorRunner) -> None:
        super().__init__(runner)
        self._runner, self.draws = runner, runner.setting.draws

    def count(self, dataset: Dataset) -> int:
        return self._runner.finite(dataset).count

    def symmetry(self, dataset: Dataset) -> Symmetry:
        return self._runner.finite(dataset).symmetry

    def _always_holds(self, tests: Program, stack: Dataset) -> bool:
        return self._runner.finite(_first(stack)).always_holds(tests, stack)

    def _traces(self, stack: Dataset) -> Traces:
        return self._runner.finite(_first(stack)).listed(stack)

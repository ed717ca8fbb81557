"""Lists every trace of a mechanism, with its release and its probability."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import logsumexp

from auditor.job import NotApplicable
from auditor.posterior.runner import PosteriorRunner
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.enumerating import MAX_TRACES, Traces, count_traces, list_traces
from auditor.runtime.program import Program
from auditor.runtime.runner import Runner
from auditor.runtime.survey import cost_of
from auditor.runtime.symmetry import ignores_record_order
from auditor.spec.datasets import Dataset, length, take

MOST_NUMBERS = 30_000_000


class Lister(ABC):
    # Independent draws that are released, of which a trace is one.
    draws = 1
    _invalid: str

    @abstractmethod
    def count(self, dataset: Dataset) -> int:
        """Raises NotApplicable if there are too many."""

    @abstractmethod
    def ignores_record_order(self, dataset: Dataset) -> bool: ...

    @abstractmethod
    def _traces(self, stack: Dataset) -> Traces: ...

    def listed(self, stack: Dataset) -> Traces:
        traces = self._traces(stack)
        # After an impossible draw, later parameters may be anything.
        possible = np.logical_or(traces.is_valid, traces.log_mass == -np.inf)
        if not (possible.all() and np.all(np.abs(logsumexp(traces.log_mass, axis=1)) < 1e-7)):
            raise NotApplicable(self._invalid)
        return traces._replace(log_mass_high=np.fmax(traces.log_mass_high, traces.log_mass))


def lister_for(runner: Runner) -> Lister:
    if isinstance(runner, PosteriorRunner) and runner.is_finite:
        return _OfPosterior(runner)
    if isinstance(runner, CompiledRunner):
        return _OfProgram(runner)
    raise NotApplicable("its traces cannot be listed")


class _OfProgram(Lister):
    _invalid = "a site has invalid parameters on some datasets"

    def __init__(self, runner: CompiledRunner) -> None:
        self._runner = runner

    def count(self, dataset: Dataset) -> int:
        program = self._runner.program(dataset)
        if not isinstance(program, Program):
            return 1
        count = count_traces(program)
        if count > MAX_TRACES or count * cost_of(program).held > MOST_NUMBERS:
            raise NotApplicable(
                f"its draws are not all finite, with at most {MAX_TRACES:,} outcomes together"
            )
        return int(count)

    def ignores_record_order(self, dataset: Dataset) -> bool:
        program = self._runner.program(dataset)
        return not isinstance(program, Program) or ignores_record_order(program, dataset)

    def _traces(self, stack: Dataset) -> Traces:
        program = self._runner.program(take(stack, (0, ...)))
        assert program is not None
        if isinstance(program, Program):
            return list_traces(program, stack, self._runner.float_spacing)
        certain = np.zeros((length(stack), 1))
        return Traces(certain[None] + program.code, certain, certain, certain == 0)


class _OfPosterior(Lister):
    _invalid = (
        "on some datasets of the domain it gives the data no probability, or NaN, under every "
        "latent value"
    )

    def __init__(self, runner: PosteriorRunner) -> None:
        self._runner, self.draws = runner, runner.setting.draws

    def count(self, dataset: Dataset) -> int:
        return self._runner.finite(dataset).count

    def ignores_record_order(self, dataset: Dataset) -> bool:
        return self._runner.finite(dataset).ignores_record_order

    def _traces(self, stack: Dataset) -> Traces:
        return self._runner.finite(take(stack, (0, ...))).listed(stack)

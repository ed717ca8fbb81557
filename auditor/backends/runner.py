"""The interface of anything that runs a mechanism, as the searches and the methods use it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from auditor.backends.shifted import NoiseShift
from auditor.backends.threads import parallel_map
from auditor.core.releases import Structure, padded
from auditor.core.rounding import GuessedRounding, MeasuredRounding, Rounding
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, magnitude, take

if TYPE_CHECKING:
    from auditor.program.ir import Program

Summary = TypeVar("Summary")


class CoupledRuns(NamedTuple):
    """These are runs on b, the same traces replayed on a, and each replay's importance weight."""

    on_b: np.ndarray
    replayed: np.ndarray
    weights: np.ndarray
    # By site, for one of the runs. It differs between runs only with shared randomness.
    shift: dict[str, np.ndarray]


class Runner(ABC):
    """A runner is the subject of an audit. It can always be sampled, and may offer more."""

    # Runs that cost no more than one run does.
    batch_size: int
    # What an audit may spend if it is given no budget.
    default_runs: int
    # Constants that the mechanism is known to compare its data with.
    hints: Sequence[float] = ()
    # About how many numbers are computed from a dataset, before any noise.
    dataset_work: int = 0
    # Each new function of the model takes seconds, as with a training loop.
    is_slow_to_compile = False
    # NumPyro keeps its handlers in a global stack, so only compiled runs can share a process.
    is_thread_safe = False
    # Whether one seed gives every dataset the same noise. A black box may bring its own.
    shares_noise = True
    # The model observes data, so its law is computed from densities and not from runs.
    is_posterior = False
    # The program for a typical dataset, if the model compiles and runs on one.
    typical_program: "Program | None" = None
    # If it gives values that are read from the release, these name and explain them for a report.
    reads, legend = "", ""
    # A black box can be coupled on the pairs for which accounting has found these.
    noise_shifts: Sequence[NoiseShift] = ()

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.structures: dict[float, Structure] = {}
        self.notes: dict[str, None] = {}
        # The spacing of the coarsest floats that the mechanism is known to use.
        self.float_spacing = float(np.finfo(np.float64).eps)

    @abstractmethod
    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        """Return independent releases, one per column. A seed gives all datasets the same noise."""

    def run_each(self, orders: Sequence[tuple[Dataset, int, int]]) -> Iterator[np.ndarray]:
        """Yield `run(*order)` for each order. Other processes can work on all at once."""
        return (self.run(*order) for order in orders)

    def summaries(
        self,
        summarise: Callable[["Runner", int, int], Summary],
        chunks: Iterable[tuple[int, int]],
        jobs: int,
    ) -> Iterator[Summary]:
        """Yield `summarise(runner, seed, units)` for each chunk in order, wherever it is run."""
        return parallel_map(summarise, ((self, *chunk) for chunk in chunks), jobs)

    def seconds_for(self, dataset: Dataset, seed: int, runs: int) -> float:
        started = time.perf_counter()
        self.run(dataset, seed, runs)
        return time.perf_counter() - started

    def in_long_batches(self, most_runs: int) -> "Runner":
        """Return a runner for a long audit, which returns to Python less often."""
        return self

    def for_short_calls(self, runs: int, calls: int) -> "Runner":
        """Return a runner that gives the same runs, and is quicker for many calls of a few each."""
        return self

    def repeating(self, seed: int) -> AbstractContextManager[None]:
        """Open a context in which this seed is used often, so that its noise is worth keeping."""
        return nullcontext()

    def can_run(self, dataset: Dataset) -> bool:
        return True

    def rounding_errors(self, dataset: Dataset) -> tuple[np.ndarray, np.ndarray] | None:
        """Return some releases and each entry's rounding error, if the arithmetic can be read."""
        return None

    def can_couple(self, pair: Pair) -> bool:
        return False

    def tune_coupling(self, pair: Pair, seed: int, runs: int) -> int:
        """Keep the better of two couplings on this pair, and return the runs that it took."""
        return 0

    def couple(self, pair: Pair, seed: int, runs: int) -> CoupledRuns:
        """Make the runs that `run` gives on b, and replay and weigh each of them on a."""
        raise NotImplementedError("only a compiled model has traces to replay")

    def scores(self, vector: np.ndarray, seed: int, runs: int) -> tuple[np.ndarray, np.ndarray]:
        """Return releases, and scores whose mean on an event is its log probability's gradient."""
        raise NotImplementedError("only a compiled model has gradients")

    def gradient(self, dataset: Dataset, seed: int, inside: np.ndarray) -> Dataset:
        """Return the mean score of those of a seed's runs that are `inside` an event."""
        raise NotImplementedError("only a compiled model has gradients")

    @property
    def widest_structure(self) -> Structure:
        return max(self.structures.values(), key=lambda structure: structure.rows)

    def _note_structure(self, structure: Structure, dtypes: Iterable[Any] = ()) -> None:
        if structure.code not in self.structures and structure.raised:
            note = f"some runs raise {structure.raised.summary} ({structure.raised.error.location})"
            self.notes[note] = None
        self.structures.setdefault(structure.code, structure)
        for dtype in dtypes:
            import jax.numpy as jnp  # Not at the top, where a black box's process would wait.

            if jnp.issubdtype(dtype, jnp.floating):
                self.float_spacing = max(self.float_spacing, float(jnp.finfo(dtype).eps))

    def _note_empty_plate(self) -> None:
        note = "datasets that make a plate empty were not checked: NumPyro has no plate of size 0"
        self.notes[note] = None


def run_pairs(
    stacks: Pair, orders: Sequence[tuple[np.ndarray, int]], runner: Runner, start: int, count: int
) -> np.ndarray:
    """Run some of the stacked pairs, and give their releases by (row, side, pair, run).

    An order holds a seed for each pair and a number of runs, which both of its sides get.
    """
    drawn = [
        runner.run(dataset, int(seeds[number]), runs)
        for stack in stacks
        for number in range(start, start + count)
        for dataset in [take(stack, (number, ...))]
        for seeds, runs in orders
        if runs
    ]
    joined = np.concatenate(padded(drawn), axis=1)
    return joined.reshape(len(joined), 2, count, -1)


def rounding_of(runner: Runner, *datasets: Dataset) -> Rounding:
    """Measure the rounding errors from the mechanism's arithmetic, or else guess them widely."""
    measured = [runner.rounding_errors(dataset) for dataset in datasets]
    if all(each is not None for each in measured):
        return MeasuredRounding([each for each in measured if each], runner.float_spacing)
    cancelled = min(max(map(magnitude, datasets)), 1000.0) / 10
    is_black_box = runner.setting.mechanism.is_black_box
    return GuessedRounding(
        runner.float_spacing, cancelled, runner.notes, knows_only_outputs=is_black_box
    )

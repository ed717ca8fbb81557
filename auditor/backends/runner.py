"""What the search and the methods ask of anything that runs a mechanism."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np

from auditor.backends.threads import side_by_side
from auditor.core.releases import Structure
from auditor.core.rounding import Guessed, Measured, Rounding
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, magnitude

Summary = TypeVar("Summary")


class CoupledRuns(NamedTuple):
    on_b: np.ndarray
    replayed: np.ndarray
    weights: np.ndarray
    # By site, for one of the runs. It differs between runs only with shared randomness.
    shift: dict[str, np.ndarray]


class Runner(ABC):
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

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.structures: dict[float, Structure] = {}
        self.notes: dict[str, None] = {}
        # The spacing of the coarsest floats that the mechanism is known to use.
        self.float_spacing = float(np.finfo(np.float64).eps)

    @abstractmethod
    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        """Independent releases, one per column. One seed gives every dataset the same noise."""

    def run_each(self, orders: Sequence[tuple[Dataset, int, int]]) -> Iterator[np.ndarray]:
        """`run(*order)` for each. Other processes can work on all of them at once."""
        return (self.run(*order) for order in orders)

    def summaries(
        self,
        summarise: Callable[["Runner", int, int], Summary],
        chunks: Iterable[tuple[int, int]],
        jobs: int,
    ) -> Iterator[Summary]:
        """`summarise(runner, seed, units)` for each chunk, in order, wherever the runs are made."""
        return side_by_side(summarise, ((self, *chunk) for chunk in chunks), jobs)

    def seconds_for(self, dataset: Dataset, seed: int, runs: int) -> float:
        started = time.perf_counter()
        self.run(dataset, seed, runs)
        return time.perf_counter() - started

    def in_long_batches(self, most_runs: int) -> "Runner":
        """For a long audit: it may have to compile again, but then returns to Python less often."""
        return self

    def repeating(self, seed: int) -> AbstractContextManager[None]:
        """Within this, the seed is used again and again, so its noise is worth keeping."""
        return nullcontext()

    def can_run(self, dataset: Dataset) -> bool:
        return True

    def rounding_errors(self, dataset: Dataset) -> tuple[np.ndarray, np.ndarray] | None:
        """Some releases and the rounding error of each entry, if the arithmetic can be read."""
        return None

    def can_couple(self, pair: Pair) -> bool:
        return False

    def tune_coupling(self, pair: Pair, seed: int, runs: int) -> int:
        """Where there are two ways to couple, keep the better on this pair. Gives the runs used."""
        return 0

    def couple(self, pair: Pair, seed: int, runs: int) -> CoupledRuns:
        """The runs that `run` gives on b, each replayed on a and weighed."""
        raise NotImplementedError("only a compiled model has traces to replay")

    def scores(self, vector: np.ndarray, seed: int, runs: int) -> tuple[np.ndarray, np.ndarray]:
        """Releases, and scores whose mean over an event is the gradient of its log probability."""
        raise NotImplementedError("only a compiled model has gradients")

    def gradient(self, dataset: Dataset, seed: int, inside: np.ndarray) -> Dataset:
        """The mean score of those of a seed's runs that are `inside` an event."""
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


def rounding_of(runner: Runner, *datasets: Dataset) -> Rounding:
    """Measure the rounding errors from the mechanism's arithmetic, or else guess them widely."""
    measured = [runner.rounding_errors(dataset) for dataset in datasets]
    if all(each is not None for each in measured):
        return Measured([each for each in measured if each], runner.float_spacing)
    cancelled = min(max(map(magnitude, datasets)), 1000.0) / 10
    is_black_box = runner.setting.mechanism.is_black_box
    return Guessed(runner.float_spacing, cancelled, runner.notes, knows_only_outputs=is_black_box)

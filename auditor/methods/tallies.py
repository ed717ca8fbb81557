"""Boils a chunk of fresh runs down to what the bounds need, in the process that made them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from auditor.methods.comparable import Control
from auditor.methods.counts import Counts
from auditor.methods.curve import Ladder
from auditor.methods.opening import Opening
from auditor.methods.portraits import Specimens
from auditor.methods.trace import Trace
from auditor.runtime.runner import CoupledRuns, Runner
from auditor.search.events import Event
from auditor.spec.datasets import Pair

# Beside a trace, counts on a serve mostly for the upper bound, and get this share of the runs.
SHARE_ON_A = 0.25


class Tallies(NamedTuple):
    # On a and on b.
    cells: tuple[np.ndarray, np.ndarray]
    rungs: list[np.ndarray]
    control: np.ndarray
    specimens: list[np.ndarray]
    opening: list[np.ndarray]
    payoffs: np.ndarray
    shift: dict[str, np.ndarray]


@dataclass(frozen=True)
class Tallier:
    """It changes nothing, so any thread may call it, and any process a copy of it."""

    pair: Pair
    event: Event
    counts: Counts
    ladder: Ladder
    control: Control | None
    specimens: Specimens
    opening: Opening
    trace: Trace | None

    def __call__(self, runner: Runner, seed: int, units: int) -> Tallies:
        if not self.trace:
            return tally_together(self.pair, [(self, False)], runner, seed, units)[0]
        coupled = runner.couple(self.pair, seed, units)
        on_a = runner.run(self.pair.a, seed + 1, int(units * SHARE_ON_A))
        return self.of(on_a, coupled.on_b, coupled)

    def of(self, on_a: np.ndarray, on_b: np.ndarray, coupled: CoupledRuns | None = None) -> Tallies:
        cell_of = self.event.cell_of
        cells_a, cells_b = cell_of(on_a), cell_of(on_b)
        cells = self.counts.tally(cells_a), self.counts.tally(cells_b)
        specimens = self.specimens.pick((on_a, on_b), (cells_a, cells_b))
        rungs = [
            side.astype(np.min_scalar_type(side.max(initial=0)))
            for side in self.ladder.cells(on_a, on_b)
        ]
        control = self.control.tally((on_a, on_b)) if self.control else np.zeros(0)
        if not (coupled and self.trace):
            opening = self.opening.pick(cells_a, cells_b)
            return Tallies(cells, rungs, control, specimens, opening, np.zeros(0), {})
        traced = cells_b, cell_of(coupled.replayed), coupled.weights
        opening, payoffs = self.opening.pick(cells_a, *traced), self.trace.tally(*traced)
        return Tallies(cells, rungs, control, specimens, opening, payoffs, coupled.shift)


def tally_together(
    pair: Pair, talliers: list[tuple[Tallier, bool]], runner: Runner, seed: int, units: int
) -> list[Tallies]:
    """Each tallier comes with whether it takes the pair in reverse.

    One process runs both datasets, so that a constant which differs by process favours neither.
    """
    on_b, on_a = runner.run(pair.b, seed, units), runner.run(pair.a, seed + 1, units)
    return [each.of(*(on_b, on_a) if swaps else (on_a, on_b)) for each, swaps in talliers]

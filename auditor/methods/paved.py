"""Bounds the loss of an output that is too rare to sample, from runs inside its two pavings."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.threads import parallel_map
from auditor.core.counts import curve_of
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Event
from auditor.job import Finding, Job
from auditor.methods.confirming import Trial, chunk_size
from auditor.methods.histograms import Masses, of_outcomes
from auditor.program.ir import Program
from auditor.program.paving import RAREST, Paver, Paving
from auditor.report.model import Fields
from auditor.search.event_data import event_as_data
from auditor.spec.datasets import Pair
from auditor.stats.betting import mean_lower_bound, mean_upper_bound

_BOXES, _CHECKED_RUNS = 512, 256
_INSIDE = np.array([1.0, 0.0])
# An end of a box may be off by so many roundings of a probability.
_ROUNDINGS = 8


class PavedTrial(Trial):
    """This trial counts an event in runs that are drawn inside its paving, on each dataset.

    The event's probability is the paving's mass times the share of those runs that are in it.

    Guarantee: both ends of the interval hold at all looks, except with the probability of `errors`.
    Assumes: trusted densities, and that `Paver` leaves out no run of the event on b.
    Source: stratified sampling on an interval paving, as in Borges and others (2014).
    """

    runs_per_unit = 2.0

    def __init__(self, job: Job, pair: Pair, event: Event, errors: ErrorBudget) -> None:
        assert isinstance(job.runner, CompiledRunner)
        self._job, self._runner, self._pair, self._event = job, job.runner, pair, event
        self._error_rate = errors.spend(4)
        self._pavings: list[Paving] = []
        for dataset in pair:
            program = self._runner.program(dataset)
            assert isinstance(program, Program)
            self._pavings.append(Paver(program, dataset, event).paving(_BOXES))
        if not self._holds_nearby_runs():
            self._pavings[1] = Paving.of_everything(self._pavings[1].lows.shape[1])
        # On each dataset, these count the runs inside the event and outside it.
        self._counts = np.zeros((2, 2))
        self._looks: dict[int, float] = {}
        self.units_per_chunk = chunk_size(job, 4 * self._pavings[0].lows.shape[1])

    def _holds_nearby_runs(self) -> bool:
        """Check the paving on b against real runs, each a draw in a paving with one number changed.

        This guards against a rule that is wrong, or a test of the data that rounds both ways.
        """
        on_a, on_b = self._pavings
        rng = np.random.default_rng(self._job.fresh_seed())
        source = on_a if on_a.lows.shape[1] == on_b.lows.shape[1] else on_b
        uniforms = source.draw(rng, _CHECKED_RUNS)
        changed = rng.integers(len(uniforms), size=_CHECKED_RUNS), np.arange(_CHECKED_RUNS)
        uniforms[changed] = rng.random(_CHECKED_RUNS)
        self._job.spend(_CHECKED_RUNS)
        return bool(on_b.contains(uniforms[:, self._are_inside(1, uniforms)]).all())

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for counts in parallel_map(self._counted, chunks, self._job.jobs):
            self._counts += counts

    def _counted(self, seed: int, runs: int) -> list[list[int]]:
        rng = np.random.default_rng(seed)
        hits = [
            int(self._are_inside(side, paving.draw(rng, runs)).sum())
            for side, paving in enumerate(self._pavings)
        ]
        return [[count, runs - count] for count in hits]

    def _are_inside(self, side: int, uniforms: np.ndarray) -> np.ndarray:
        releases = self._runner.on_uniforms(uniforms).run(self._pair[side], 0, uniforms.shape[1])
        return self._event.cell_of(releases) < len(self._event.cells)

    def look(self) -> Finding:
        masses = np.array([paving.mass for paving in self._pavings])
        lows, highs = (
            masses * [bound(_INSIDE, side, error_rate=self._error_rate) for side in self._counts]
            for bound in (mean_lower_bound, mean_upper_bound)
        )
        blur = _ROUNDINGS * self._runner.float_spacing * self._pavings[0].edge_share
        corner = lows[0] * max(0.0, 1 - 2 * blur), highs[1] + RAREST
        p, q = masses * self._counts[:, 0] / self._counts.sum(axis=1)
        lower, seen, top = (
            float(self._job.claim._loss_of_event(*each))
            for each in (corner, (p, q), (highs[0], lows[1]))
        )
        self._looks[int(self._counts.sum())] = lower
        evidence = {
            "event": event_as_data(self._event, self._runner),
            "probability_a": float(p),
            "probability_b": float(q),
            "interval": [lower, max(lower, top)],
            "paved": masses.tolist(),
        }
        return Finding(
            "trace",
            "finite_sample",
            lower,
            max(lower, seen),
            max(lower, top),
            self._pair,
            evidence,
            partial(curve_of, [[corner]]),
            distributions=partial(_distributions, p, q),
            progress=dict(self._looks).copy,
        )


def _distributions(p: float, q: float) -> Fields:
    masses = Masses(np.array([p, 1 - p]), np.array([q, 1 - q]), _INSIDE > 0)
    labels = "the event", "all other outputs"
    return Fields(source="counted", **of_outcomes(masses, labels.__getitem__))

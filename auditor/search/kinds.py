"""Surveys which kinds of output a program has, however rare, and which of them weigh most.

A kind is one cell of a coarse grid on the release. Runs reach rare cells because their noise is
stretched or pushed towards a high coupling weight, and because the runs in rare cells are split.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import CoupledRuns, rounding_of
from auditor.core.events import Axis, Entry, Event, cell_codes
from auditor.job import Job
from auditor.program.ir import Program
from auditor.program.noise import noise_rows
from auditor.search.partitions import coarse_axis, movement
from auditor.spec.datasets import Dataset, Pair

SURVEY_RUNS, _GENERATIONS, LEAST_HITS = 1500, 5, 5
_CELLS_WITH_CHAINS, _CHAINS, _SWEEPS = 48, 8, 14
# This is the largest logit of a uniform.
_FARTHEST = 18


class Surveyor:
    """A surveyor runs a program on uniforms of its own choosing, and counts those runs."""

    def __init__(self, job: Job, runner: CompiledRunner, rng: np.random.Generator) -> None:
        self._job, self._runner, self._rng = job, runner, rng
        self._known_signs: dict[Hashable, np.ndarray] = {}

    def program(self, dataset: Dataset) -> Program:
        program = self._runner.program(dataset)
        assert isinstance(program, Program)
        return program

    def coupled(self, pair: Pair, uniforms: np.ndarray) -> CoupledRuns | None:
        """Couple runs on b's uniforms, if the same uniforms serve a too."""
        on_a, on_b = map(self.program, pair)
        if on_a.sites != on_b.sites or not self._runner.can_couple(pair):
            return None
        self._job.spend(2 * uniforms.shape[1])
        return self._runner.on_uniforms(uniforms).couple(pair, 0, uniforms.shape[1])

    def run(self, dataset: Dataset, uniforms: np.ndarray) -> np.ndarray:
        self._job.spend(uniforms.shape[1])
        return self._runner.on_uniforms(uniforms).run(dataset, 0, uniforms.shape[1])

    def _signs(self, pair: Pair) -> np.ndarray:
        """Find for each of b's uniforms whether a high one raises the weight, or lowers it."""
        if pair.key not in self._known_signs:
            draws = noise_rows(self.program(pair.b))
            uniforms, slopes = self._rng.random((draws, 100 + 4 * draws)), np.zeros(draws)
            if coupled := self.coupled(pair, uniforms):
                logs = _logs(coupled.weights)
                slopes = np.linalg.lstsq(np.sign(uniforms - 0.5).T, logs - logs.mean())[0]
            is_clear = np.abs(slopes) > 0.15 * np.abs(slopes).max()
            self._known_signs[pair.key] = (np.sign(slopes) * is_clear)[:, None]
        return self._known_signs[pair.key]

    def pushed(self, pair: Pair, runs: int) -> np.ndarray:
        """Draw uniforms for b. Most runs are stretched, or pushed towards high weights."""
        rng, signs = self._rng, self._signs(pair)
        sizes = [math.prod(site.noise_shape) for site in self.program(pair.b).sites]
        by_site = rng.choice([1, 1, 1, 3], (len(sizes), runs)).repeat(sizes, axis=0)
        stretches = by_site * rng.choice([1, 3, 10], runs)
        logits = rng.logistic(size=stretches.shape) * stretches
        is_pushed = (rng.random(runs) < 0.7) & (signs != 0)
        return expit(np.fmod(np.where(is_pushed, signs * np.abs(logits), logits), _FARTHEST))

    def ceiling(self, pair: Pair) -> float:
        """Estimate the highest log weight, which no event's loss under the coupling exceeds."""
        signs = self._signs(pair)
        logits = np.where(signs, _FARTHEST / 2 * signs, self._rng.logistic(size=(len(signs), 32)))
        coupled = self.coupled(pair, expit(logits))
        return float(f"{_logs(coupled.weights).max():.2g}") if coupled else 0.0

    def missing_on_b(self, pair: Pair) -> Iterator[Event]:
        """Yield the cell that plain runs reach most often on a, among those that they miss on b."""
        if self.program(pair.a).sites != self.program(pair.b).sites:
            return
        uniforms = self._rng.random((noise_rows(self.program(pair.b)), SURVEY_RUNS))
        (axes, on_b), on_a = self._grid(pair, uniforms), self.run(pair.a, uniforms)
        if axes:
            of_a, of_b = np.split(_codes(axes, np.hstack([on_a, on_b])), 2)
            codes, first, counts = np.unique(of_a, return_index=True, return_counts=True)
            counts[np.isin(codes, of_b)] = 0
            if counts.max() >= LEAST_HITS:
                yield of_bins((axis, axis.bins(on_a)[first[counts.argmax()]]) for axis in axes)

    def _grid(self, pair: Pair, uniforms: np.ndarray) -> tuple[tuple[Axis, ...], np.ndarray]:
        """Cut the entries that the pair moves into a few bins each. Also give these runs on b."""
        on_a, on_b = (self.run(dataset, uniforms) for dataset in pair)
        rounding = rounding_of(self._runner, *pair)
        return tuple(
            coarse_axis(Entry(row), rounding.of(np.append(on_a[row], on_b[row]), row), on_a, on_b)
            for row in np.flatnonzero(movement(on_a, on_b, rounding)).tolist()
        ), on_b

    def _bred(self, pair: Pair, uniforms: np.ndarray) -> np.ndarray:
        """Split the runs in the rarest cells, and change some draws of each copy, several times."""
        rng, runs, (axes, on_b) = self._rng, uniforms.shape[1], self._grid(pair, uniforms)
        for _ in range(_GENERATIONS if axes else 0):
            _, cell, counts = np.unique(_codes(axes, on_b), return_inverse=True, return_counts=True)
            parents = uniforms[:, rng.choice(cell.size, runs, p=1 / counts[cell] / counts.size)]
            # Values that were kept exactly would recur, and be taken for atoms.
            parents += 1e-3 * parents * (1 - parents) * rng.normal(size=parents.shape)
            is_changed = rng.random(parents.shape) < rng.uniform(0, 0.4, runs)
            children = np.where(is_changed, self.pushed(pair, runs), parents)
            uniforms = np.hstack([uniforms, children])
            on_b = np.hstack([on_b, self.run(pair.b, children)])
        if not axes:
            return uniforms
        _, cell, counts = np.unique(_codes(axes, on_b), return_inverse=True, return_counts=True)
        return uniforms[:, np.argsort(rng.random(cell.size) * counts[cell])[:runs]]

    def kinds(self, pair: Pair, uniforms: np.ndarray, most: int) -> list[Event]:
        """List the cells with the highest weights, among those that these runs lead to.

        A run that was pushed weighs more than others in its cell, so short Markov chains first
        redraw what the cell leaves free.
        """
        if not self._signs(pair).any():
            return []
        uniforms = self._bred(pair, uniforms)
        (axes, on_b), coupled = self._grid(pair, uniforms), self.coupled(pair, uniforms)
        if not (axes and coupled):
            return []
        codes, first, cell = np.unique(_codes(axes, on_b), return_index=True, return_inverse=True)
        totals, counts = np.bincount(cell, _logs(coupled.weights)), np.bincount(cell)
        cells = np.argsort(-totals / (counts + 0.3), kind="stable")[:_CELLS_WITH_CHAINS]
        starts = [self._rng.choice(np.flatnonzero(cell == each), _CHAINS) for each in cells]
        chains = uniforms[:, np.concatenate(starts)]
        for _ in range(_SWEEPS):
            is_redrawn = self._rng.random(chains.shape) < max(0.15, 1 / len(chains))
            proposed = np.where(is_redrawn, self._rng.random(chains.shape), chains)
            stays = _codes(axes, self.run(pair.b, proposed)) == codes[cells].repeat(_CHAINS)
            chains = np.where(stays, proposed, chains)
        settled = self.coupled(pair, chains) or coupled
        scores = _logs(settled.weights).reshape(-1, _CHAINS).mean(axis=1)
        best = on_b[:, first[cells[np.argsort(-scores, kind="stable")[:most]]]]
        bins = np.array([axis.bins(best) for axis in axes])
        likeliest = self._likeliest_bins(pair, axes)
        if (np.array([axis.bins(on_b) for axis in axes]) == likeliest).all(axis=0).any():
            bins = np.hstack([likeliest, bins[:, (bins != likeliest).any(axis=0)]])
        return [of_bins(zip(axes, own, strict=True)) for own in bins.T]

    def _likeliest_bins(self, pair: Pair, axes: Sequence[Axis]) -> np.ndarray:
        """Give, in a column, the bin that a favours most on each axis.

        If the entries are independent these make the worst cell, which noisy weights would hide.
        """
        uniforms = self._rng.random((noise_rows(self.program(pair.b)), 2 * SURVEY_RUNS))
        coupled = self.coupled(pair, uniforms)
        assert coupled is not None
        excess, best = coupled.weights - coupled.weights.mean(), []
        for axis in axes:
            bins = axis.bins(coupled.on_b)
            counts = np.bincount(bins)
            gains = np.bincount(bins, excess) / (counts + LEAST_HITS)
            best.append([np.where(counts > 0, gains, -np.inf).argmax()])
        return np.array(best)


def _codes(axes: Sequence[Axis], releases: np.ndarray) -> np.ndarray:
    return cell_codes([axis.bins(releases) for axis in axes])


def of_bins(bins: Iterable[tuple[Axis, int]]) -> Event:
    """Make the event of one bin on each axis, with just the edges that it needs."""
    axes, cell = [], []
    for axis, number in bins:
        is_finite = 0 < number < axis.bin_count - 2
        edges = axis.edges[max(number - 2, 0) : number] if is_finite else axis.edges[:0]
        axes.append(replace(axis, edges=edges))
        cell.append(min(number, 2) if is_finite else max(0, number - axis.edges.size))
    return Event(tuple(axes), np.array([cell]), np.ones(1))


def _logs(weights: np.ndarray) -> np.ndarray:
    """Take logarithms, and give a weight of 0 the least of the others."""
    return np.log(np.maximum(weights, weights[weights > 0].min(initial=1.0)))

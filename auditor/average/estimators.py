"""Estimates the loss of many given pairs, by enumeration, formula or integration."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from auditor.backends.threads import parallel_map_after_first
from auditor.core.error_budget import ErrorBudget
from auditor.core.rounding import relative_tolerance
from auditor.errors import NotApplicable
from auditor.job import Job
from auditor.methods.enumeration import EnumeratedTraces
from auditor.methods.enumerators import enumerator_for
from auditor.methods.exact import rounded_down
from auditor.methods.integration import known_law, loss_of_pair
from auditor.program.affine import centres_and_slopes, is_affine, laws_by_draw
from auditor.program.ir import Program
from auditor.spec.claims import Claim, KLPrivacy, PureDP
from auditor.spec.datasets import Dataset, Pair, length, magnitude, numbers_in, take
from auditor.stats.intervals import Bounds

_MOST_NOISE_DIMENSION = 64


class PairBatch(NamedTuple):
    """These pairs share their first datasets: pair k is `bases[owners[k]]` against `others[k]`."""

    bases: Dataset
    others: Dataset
    owners: np.ndarray

    @property
    def stacks(self) -> Pair:
        return Pair(take(self.bases, self.owners), self.others)

    def pair(self, number: int) -> Pair:
        return Pair(take(self.bases, (self.owners[number], ...)), take(self.others, (number, ...)))


class LossQuery(NamedTuple):
    """A query says which divergence to bound, in which directions, and at what error rate."""

    claim: Claim
    both_ways: bool
    # `pairs` pairs share this equally. With None, an asymptotic estimator gives no bounds.
    errors: ErrorBudget | None = None
    pairs: int = 1

    def part(self, pairs: int) -> "LossQuery":
        """Set aside the error budget of this many of the pairs."""
        errors = self.errors and self.errors.take(pairs / self.pairs, "some pairs")
        return self._replace(errors=errors, pairs=pairs)


class Estimator(ABC):
    """An estimator bounds the loss of each pair in a batch.

    It may raise NotApplicable on any batch, and the next estimator then starts afresh.
    """

    method: str
    # This is the guarantee of each pair's lower bound.
    guarantee: str
    # One call takes `batch` base datasets, the default budget allows `affordable` of them, and each
    # is worth comparing with `neighbours` others.
    batch: int
    affordable: int
    neighbours = 1
    # By default a quantile takes no more pairs than this.
    most_for_a_quantile = 2048
    is_thread_safe = False
    # Its estimates see only a part of each pair's loss, so reports show only the lower bound.
    is_biased_low = False

    def __init__(self, job: Job) -> None:
        self.job = job
        self.notes: dict[str, None] = {}

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return None

    @property
    def all_notes(self) -> list[str]:
        return sorted(self.notes)

    @property
    def fault(self) -> str | None:
        """Say why the losses measured so far cannot be trusted, if they cannot."""
        return None

    @property
    def has_enough(self) -> bool:
        """Return whether an average should take no more pairs than it has."""
        return False

    def expect(self, pairs: int, rivals: int = 1) -> None:
        """Plan for a number of losses that the caller has fixed, each the worst of some rivals."""
        return

    @property
    def detectable_loss(self) -> float:
        """Return the largest loss that the work on one pair could have detected."""
        return math.inf

    def bias(self, mean: float) -> float:
        """Return how far the mean of the estimates may be off, however many there are."""
        return 0.0

    def typical(self, bounds: Bounds) -> np.ndarray:
        """Return the per-pair losses whose distribution is reported."""
        return bounds.estimate

    @abstractmethod
    def runs(self, bases: int, pairs: int) -> int:
        """Return how many runs it takes to measure this many pairs on this many base datasets."""

    @abstractmethod
    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        """Bound the loss of each pair, without charging the budget."""

    def bases_within_budget(self, neighbours: int) -> int:
        """Return how many base datasets to draw, using all of a given budget if memory allows."""
        budget = self.job.budget
        most = 1_000_000 // neighbours if budget.is_given else self.affordable
        return int(min(most, budget.left / self.runs(1, neighbours)))

    def measure_all(self, batches: Iterable[PairBatch], query: LossQuery) -> Bounds:
        """Measure batches until they or the budget run out."""
        job = self.job

        def tasks() -> Iterator[tuple[PairBatch, LossQuery, int]]:
            for batch in batches:
                runs = self.runs(length(batch.bases), batch.owners.size)
                if runs > job.budget.left or (job.pairs_tried and job.budget.is_late()):
                    return
                job.pairs_tried += batch.owners.size
                job.sizes_tried.update(length(dataset) for dataset in batch.pair(0))
                job.spend(runs)
                yield batch, query.part(batch.owners.size), job.fresh_seed()

        found = list(
            parallel_map_after_first(self.measure, tasks(), job.jobs if self.is_thread_safe else 1)
        )
        return Bounds(*(np.concatenate([[], *(each[side] for each in found)]) for side in range(3)))


class EnumerationEstimator(Estimator):
    """This computes each loss exactly, by enumerating the mechanism's traces."""

    method = guarantee = "exact"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.enumerator, typical = enumerator_for(job.runner), job.domain._typical()
        self._traces = self.enumerator.count(typical)
        numbers = self._traces * job.runner.widest_structure.rows + numbers_in(typical)
        self.batch = int(np.clip(2**14 // numbers, 1, 256))
        self.affordable = int(np.clip(20_000_000 // numbers, 32, 40_000))
        if self.enumerator.draws > 1 and not job.claim._adds_over_draws:
            self.affordable = min(self.affordable, 1000)

    def runs(self, bases: int, pairs: int) -> int:
        return (bases + pairs) * self._traces

    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        listed = EnumeratedTraces.of(self.job.apart(), self.enumerator, [batch.bases, batch.others])
        pairs = np.column_stack([batch.owners, length(batch.bases) + np.arange(batch.owners.size)])
        directions = [pairs, pairs[:, ::-1]] if query.both_ways else [pairs]
        laws = listed.laws()
        lower, estimate, upper = (
            limit(query.claim, laws, np.concatenate(directions))
            .reshape(len(directions), -1)
            .max(axis=0)
            for limit in (listed.floors, listed.estimates, listed.ceilings)
        )
        return Bounds(_rounded_down_each(lower), estimate, np.maximum(upper, estimate))


class ShiftEstimator(Estimator):
    """This handles an invertible linear map of Gaussian and Laplace noise, shifted by the data."""

    method = guarantee = "exact"
    is_thread_safe = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        program = job.runner.typical_program
        if program is None or not is_affine(program):
            raise NotApplicable
        self._program, laws = program, laws_by_draw(program)
        self._is_normal = laws == "normal"
        is_square = (
            sum(site.size for site in program.sites)
            == program.structure.rows - 1
            <= _MOST_NOISE_DIMENSION
        )
        if not (
            is_square
            and set(laws) <= {"normal", "laplace"}
            and isinstance(job.claim, KLPrivacy | PureDP)
        ):
            raise NotApplicable
        work = job.runner.dataset_work + laws.size**2
        self.batch = int(np.clip(2**18 // work, 1, 1024))
        self.affordable = int(np.clip(200_000_000 // work, 256, 60_000))

    def runs(self, bases: int, pairs: int) -> int:
        return bases + pairs

    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        """Sum the closed-form losses of the shifts in the independent noise variables.

        Guarantee: the bounds are exact, with an allowance for rounding in the shifts.
        Assumes: the map is the same on both datasets and well conditioned, which is checked.
        """
        runner: Any = self.job.runner
        programs = [runner.program(dataset) for dataset in batch.pair(0)]
        if not all(isinstance(each, Program) and is_affine(each) for each in programs):
            raise NotApplicable
        if len({(each.structure, tuple(each.sites)) for each in (self._program, *programs)}) > 1:
            raise NotApplicable
        a, slopes, is_valid = jax.tree.map(
            lambda part: part[batch.owners], centres_and_slopes(programs[0], batch.bases)
        )
        b, other_slopes, is_valid_too = centres_and_slopes(programs[1], batch.others)
        is_shift = np.isfinite([a, b]).all() and np.allclose(slopes, other_slopes, 1e-12, 0)
        if not (
            is_valid.all()
            and is_valid_too.all()
            and is_shift
            and np.linalg.cond(slopes).max() < 1e6
        ):
            raise NotApplicable
        inverse = np.linalg.inv(slopes)
        shifts = np.abs(inverse @ (a - b)[..., None])[..., 0]
        size = np.maximum(np.abs(a), np.abs(b)) + min(magnitude(batch.others), 1000.0) / 10
        error = relative_tolerance(runner.float_spacing) * size
        rounding = (np.abs(inverse) @ error[..., None])[..., 0]

        def loss(shift: np.ndarray) -> np.ndarray:
            if isinstance(query.claim, PureDP):
                return np.where(self._is_normal & (shift > 0), np.inf, shift).sum(axis=1)
            return np.where(self._is_normal, shift**2 / 2, shift + np.expm1(-shift)).sum(axis=1)

        lower = loss(np.maximum(shifts - rounding, 0))
        return Bounds(_rounded_down_each(lower), lower, loss(shifts + rounding))


class IntegralEstimator(Estimator):
    """This integrates each loss numerically, for a release whose density is known."""

    method = guarantee = "exact"
    batch, affordable = 32, 1500

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not known_law(job.runner):
            raise NotApplicable("its release has no known density")

    def runs(self, bases: int, pairs: int) -> int:
        return 2 * pairs

    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        job, pairs = self.job.apart(), map(batch.pair, range(batch.owners.size))
        found = [loss_of_pair(job, query.claim, pair, both_ways=query.both_ways) for pair in pairs]
        losses, is_complete = map(np.array, zip(*found, strict=True))
        if not is_complete.all():
            raise NotApplicable("its covariance depends on the data")
        # The cells are fine enough for a mean, but a ratio can grow beyond the last of them.
        is_pure = isinstance(query.claim, PureDP)
        upper = np.full(losses.size, np.inf) if is_pure else losses * 1.001
        return Bounds(_rounded_down_each(losses), losses, upper)


def _rounded_down_each(losses: np.ndarray) -> np.ndarray:
    return np.array([rounded_down(loss) for loss in losses.tolist()])

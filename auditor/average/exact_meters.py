"""Meters for mechanisms whose law is known: by listing, in closed form, or by integration."""

from typing import Any

import jax
import numpy as np

from auditor.average.meters import Meter, PairBatch, Request
from auditor.backends.compiled import CompiledRunner
from auditor.errors import NotApplicable
from auditor.job import Job
from auditor.methods.enumeration import Listed
from auditor.methods.enumerators import enumerator_for
from auditor.methods.exact import rounded_down
from auditor.methods.integration import known_law, loss_of_pair
from auditor.program.affine import centres_and_slopes, is_affine, laws_by_draw
from auditor.program.ir import Program
from auditor.spec.claims import KLPrivacy, PureDP
from auditor.spec.datasets import length, magnitude, numbers_in
from auditor.stats.intervals import Bounds

_MOST_NOISES = 64


def _lowered(losses: np.ndarray) -> np.ndarray:
    return np.array([rounded_down(loss) for loss in losses.tolist()])


class ListingMeter(Meter):
    method = guarantee = "exact"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.enumerator, typical = enumerator_for(job.runner), job.domain._typical()
        self._traces = self.enumerator.count(typical)
        numbers = self._traces * job.runner.widest_form.rows + numbers_in(typical)
        self.batch = int(np.clip(2**14 // numbers, 1, 256))
        self.affordable = int(np.clip(20_000_000 // numbers, 32, 40_000))
        if self.enumerator.draws > 1 and not job.claim._adds_over_draws:
            self.affordable = min(self.affordable, 1000)

    def runs(self, centres: int, pairs: int) -> int:
        return (centres + pairs) * self._traces

    def measure(self, stars: PairBatch, request: Request, seed: int) -> Bounds:
        listed = Listed.of(self.job.apart(), self.enumerator, [stars.centres, stars.others])
        pairs = np.column_stack(
            [stars.owners, length(stars.centres) + np.arange(stars.owners.size)]
        )
        ways, laws = [pairs, pairs[:, ::-1]][: 1 + request.both_ways], listed.laws()
        lower, estimate, upper = (
            limit(request.claim, laws, np.concatenate(ways)).reshape(len(ways), -1).max(axis=0)
            for limit in (listed.floors, listed.estimates, listed.ceilings)
        )
        return Bounds(_lowered(lower), estimate, np.maximum(upper, estimate))


class ShiftMeter(Meter):
    """For an invertible linear map of Gaussian and Laplace noise, which the data shift."""

    method = guarantee = "exact"
    is_thread_safe = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        program = job.runner.typical if isinstance(job.runner, CompiledRunner) else None
        if not (isinstance(program, Program) and is_affine(program)):
            raise NotApplicable
        self._program, laws = program, laws_by_draw(program)
        self._is_normal = laws == "normal"
        is_square = (
            sum(site.size for site in program.sites) == program.form.rows - 1 <= _MOST_NOISES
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

    def runs(self, centres: int, pairs: int) -> int:
        return centres + pairs

    def measure(self, stars: PairBatch, request: Request, seed: int) -> Bounds:
        """Guarantee: exact, from the closed forms for one shifted draw, which add."""
        runner: Any = self.job.runner
        programs = [runner.program(dataset) for dataset in stars.pair(0)]
        if not all(isinstance(each, Program) and is_affine(each) for each in programs):
            raise NotApplicable
        if len({(each.form, tuple(each.sites)) for each in (self._program, *programs)}) > 1:
            raise NotApplicable
        on_a = jax.tree.map(
            lambda part: part[stars.owners], centres_and_slopes(programs[0], stars.centres)
        )
        a, slopes, is_valid = on_a
        b, other_slopes, is_valid_too = centres_and_slopes(programs[1], stars.others)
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
        size = np.maximum(np.abs(a), np.abs(b)) + min(magnitude(stars.others), 1000.0) / 10
        blur = (np.abs(inverse) @ (runner.float_spacing**0.7 * size)[..., None])[..., 0]

        def loss(shift: np.ndarray) -> np.ndarray:
            if isinstance(request.claim, PureDP):
                return np.where(self._is_normal & (shift > 0), np.inf, shift).sum(axis=1)
            return np.where(self._is_normal, shift**2 / 2, shift + np.expm1(-shift)).sum(axis=1)

        lower = loss(np.maximum(shifts - blur, 0))
        return Bounds(_lowered(lower), lower, loss(shifts + blur))


class IntegralMeter(Meter):
    method = guarantee = "exact"
    batch, affordable = 32, 1500

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not (isinstance(job.runner, CompiledRunner) and known_law(job.runner)):
            raise NotApplicable("its release has no known density")

    def runs(self, centres: int, pairs: int) -> int:
        return 2 * pairs

    def measure(self, stars: PairBatch, request: Request, seed: int) -> Bounds:
        job, pairs = self.job.apart(), map(stars.pair, range(stars.owners.size))
        found = [
            loss_of_pair(job, request.claim, pair, both_ways=request.both_ways) for pair in pairs
        ]
        losses, is_complete = map(np.array, zip(*found, strict=True))
        if not is_complete.all():
            raise NotApplicable("its covariance depends on the data")
        # The cells are fine enough for a mean, but a ratio can grow beyond the last of them.
        upper = (
            losses * 1.001
            if not isinstance(request.claim, PureDP)
            else np.full(losses.size, np.inf)
        )
        return Bounds(_lowered(losses), losses, upper)

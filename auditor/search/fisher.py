"""Projects an affine release on Fisher's direction, which best tells two datasets apart."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import rounding_of
from auditor.core.events import Entry, Linear, Statistic
from auditor.job import Job
from auditor.program.affine import Projection, is_affine, project
from auditor.program.ir import Program
from auditor.spec.datasets import Pair

_MOST_SOLVER_STEPS = 200
_UNIT_STEP = 1e-4


class Projected(NamedTuple):
    """The statistic is `centre + slopes[1]·z` on b, and `centre + gap + slopes[0]·z` on a."""

    programs: tuple[Program, Program]
    statistic: Statistic
    centre: float
    # The gap has been shrunk by each entry's rounding error. `blur` is the statistic's own.
    gap: float
    blur: float
    slopes: tuple[np.ndarray, np.ndarray]
    # If this is true and z is Gaussian, the statistic is sufficient for telling a from b.
    is_sufficient: bool


def project_pair(job: Job, pair: Pair) -> Projected | None:
    """Project a pair's releases, or return None unless both are affine in valid noise."""
    if not isinstance(job.runner, CompiledRunner) or job.budget.left < 8:
        return None
    programs = job.runner.matching_programs(pair)
    if programs is None or not all(map(is_affine, programs)):
        return None
    on_a, on_b = programs

    def projected(side: int, direction: np.ndarray) -> Projection:
        job.spend(1)
        return project((on_a, on_b)[side], pair[side], direction)

    width = on_a.structure.rows - 1
    direction = np.cos(np.arange(width) ** 2.0)  # An irregular one shows unequal covariances.
    a, b = projected(0, direction), projected(1, direction)
    if not all(x.is_valid and np.isfinite([x.centre, x.covariance_product]).all() for x in (a, b)):
        return None
    sizes = np.append(0.0, np.maximum(np.abs(a.centre), np.abs(b.centre)))
    error = rounding_of(job.runner, *pair).errors(sizes)[1:]
    gap = np.sign(a.centre - b.centre) * np.maximum(np.abs(a.centre - b.centre) - error, 0)
    is_sufficient = width == 1 or np.allclose(a.covariance_product, b.covariance_product, 1e-9, 0)
    if width > 1 and gap.any():
        steps = int(min(_MOST_SOLVER_STEPS, job.budget.left - 4))
        units = _units(np.maximum(np.sqrt(np.abs(b.covariance_product / direction)), np.abs(gap)))
        direction, is_solved = _solve(
            lambda v: projected(1, v / units).covariance_product / units, gap / units, steps
        )
        direction = direction / units
        direction /= direction[np.abs(direction).argmax()]
        is_sufficient &= is_solved
        a, b = projected(0, direction), projected(1, direction)
    rows = np.flatnonzero(direction)
    return Projected(
        (on_a, on_b),
        Entry(int(rows[0]) + 1) if rows.size == 1 else Linear(rows + 1, direction[rows]),
        float(direction @ b.centre),
        float(direction @ gap),
        float(np.abs(direction) @ error),
        (a.slopes, b.slopes),
        bool(is_sufficient),
    )


def _units(sizes: np.ndarray) -> np.ndarray:
    """Choose a rough unit for each entry, so that the solver does not take a small one for 0.

    Entries of about one size get the same unit, which keeps the covariance as simple as it was.
    """
    shares = np.where(sizes > 0, sizes / sizes.max(), 1.0).clip(1e-140)
    return _UNIT_STEP ** np.floor(np.log(shares) / np.log(_UNIT_STEP))


def _solve(
    covariance_times: Callable[[np.ndarray], np.ndarray], gap: np.ndarray, steps: int
) -> tuple[np.ndarray, bool]:
    """Return covariance⁻¹·gap up to a factor, and whether conjugate gradients converged."""
    gap = gap / np.abs(gap).max()
    variance = float(gap @ covariance_times(gap) / (gap @ gap))
    direction, failed = gap, 0
    if variance > 0:
        # The ridge keeps a noiseless direction finite; it then dominates, as it should.
        operator = LinearOperator(
            (gap.size,) * 2, lambda v: covariance_times(v) / variance + 1e-14 * v, dtype=float
        )
        with np.errstate(all="ignore"):
            direction, failed = cg(operator, gap, rtol=1e-9, maxiter=steps)
    if not (np.isfinite(direction).all() and direction.any()):
        direction, failed = gap, 1
    return direction, not failed

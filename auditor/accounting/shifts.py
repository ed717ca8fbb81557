"""Finds the least shift of the noise that makes a replayed run give the recorded values.

A run on b, with its noise z shifted by s, gives the outputs that the run on a gave with z. The
density of the noise changes by a bounded amount under that shift, and that is what a step costs.
Worker processes import this module, so it must not import JAX.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import lsqr

from auditor.accounting.draws import Draw
from auditor.accounting.shadows import ENTRY_BITS
from auditor.accounting.tape import Fault, Observation, as_array, draws_in

# This gives the number of the step that an observation belongs to, or that each entry does.
Steps = Sequence[int | np.ndarray]

# The density of these laws falls without limit if they are shifted down.
_ONE_SIDED = {"exponential", "geometric", "gumbel"}
_MOST_TERMS = 30_000_000


class Unaccounted(Exception):
    """No shift of the noise gives the recorded values."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


@dataclass
class Shift:
    """This is the size of one step's shift, by the number of the draw, in standard units."""

    # These are sums of squares, for Gaussian noise.
    squares: Counter[int] = field(default_factory=Counter)
    # These are sums of absolute values, for the laws that have a pure ε.
    sizes: Counter[int] = field(default_factory=Counter)
    # Each of the `sizes` moves one value that has plain Laplace noise.
    is_laplace: bool = True

    @property
    def mu(self) -> float:
        return math.sqrt(sum(self.squares.values()))

    @property
    def epsilon(self) -> float:
        return float(sum(self.sizes.values()))


@dataclass
class Shifts:
    """These are the shifts of a run's steps. Steps that share noise are merged into the first."""

    by_step: dict[int, Shift] = field(default_factory=lambda: defaultdict(Shift))
    has_merged: bool = False
    # If it is asked for, this is the shift itself, by column.
    by_column: dict[int, float] | None = None


def least_shifts(
    observations: Sequence[Observation],
    moves: Mapping[int, np.ndarray],
    steps: Steps,
    draws: Sequence[Draw],
    *,
    keeps_columns: bool = False,
) -> Shifts:
    """Solve for the shift that absorbs `moves`, or raise Unaccounted.

    Guarantee: a step with Gaussian noise is `mu`-GDP on this run, and any other is `epsilon`-DP,
    in both directions. A step with both kinds is their composition.
    Assumes: the moves depend on the noise only through the recorded outputs.
    Source: for values, this is the sensitivity in the norm that the noise's covariance defines,
    which holds for adaptive steps too (Denisov and others 2022). For comparisons it is a
    randomness alignment (Zhang and Kifer 2017), found here by a linear program.
    """
    found = Shifts(by_column={} if keeps_columns else None)
    used = [draws_in(each.columns) for each in observations]
    for number, move in moves.items():
        if not np.isfinite(move).all():
            raise Unaccounted(_fault("infinite", draws[observations[number].source]))
    for block in _blocks(used, moves):
        first = observations[block[0]]
        law = draws[first.source].law
        is_plain = isinstance(first.columns, range) and first.signs is None and len(block) == 1
        if is_plain and law in ("normal", "laplace") and not keeps_columns:
            _add_plain(found, first, law, moves[block[0]], steps[block[0]])
        else:
            _System(observations, moves, steps, draws, block).add_to(found)
    return found


def _fault(kind: str, draw: Draw) -> Fault:
    return Fault(kind, draw.place, noise=draw.place)


def _blocks(used: Sequence[set[int]], moved: Iterable[int]) -> list[list[int]]:
    """Group the observations that are linked by their draws, and keep the groups that moved."""
    rows = [row for row, draws in enumerate(used) for _ in draws]
    links = [len(used) + draw for draws in used for draw in draws]
    labels = _components(np.array(rows, int), np.array(links, int), max([*links, len(used)]) + 1)
    blocks: dict[int, list[int]] = {int(labels[number]): [] for number in moved}
    for number in range(len(used)):
        blocks.get(int(labels[number]), []).append(number)
    return list(blocks.values())


def _components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    graph = sparse.coo_array((np.ones(first.size, bool), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1]


def _add_plain(
    found: Shifts, observation: Observation, law: str, move: np.ndarray, step: int | np.ndarray
) -> None:
    """Add the shift of a value whose every entry has a draw of its own."""
    weights = np.where(observation.weights[0] == 0, 1, observation.weights[0])
    shift = np.abs(move / weights)
    costs = shift**2 if law == "normal" else shift
    totals = {step: costs.sum()} if isinstance(step, int) else _totals(step, costs)
    for number, cost in totals.items():
        part = found.by_step[number]
        (part.squares if law == "normal" else part.sizes)[observation.source] += cost


def _totals(labels: np.ndarray, costs: np.ndarray) -> dict[int, Any]:
    kinds, inverse = np.unique(labels, return_inverse=True)
    sums = np.bincount(inverse, costs, kinds.size)
    return {kind: cost for kind, cost in zip(kinds.tolist(), sums.tolist(), strict=True) if cost}


class _System:
    """This holds the linear conditions on the shift, for observations that share draws."""

    def __init__(
        self,
        observations: Sequence[Observation],
        moves: Mapping[int, np.ndarray],
        steps: Steps,
        draws: Sequence[Draw],
        block: Sequence[int],
    ) -> None:
        self._draws, self._source = draws, draws[observations[block[0]].source]
        rows, columns, weights, by_row, count = [], [], [], [], 0
        for number in block:
            seen, size = observations[number], observations[number].value.size
            terms, factors = np.broadcast_arrays(as_array(seen.columns), seen.weights)
            is_term = factors != 0
            rows.append(count + np.nonzero(is_term)[1])
            columns.append(terms[is_term])
            weights.append(factors[is_term])
            signs = 0 if seen.signs is None else seen.signs
            parts = moves.get(number, 0.0), np.nan_to_num(seen.slack), signs, steps[number]
            by_row.append([np.broadcast_to(part, size) for part in parts])
            count += size
            if sum(map(len, rows)) > _MOST_TERMS:
                raise Unaccounted(_fault("vast", self._source))
        move, slack, signs, labels = map(np.concatenate, zip(*by_row, strict=True))
        row, weight = np.concatenate(rows), np.concatenate(weights)
        if not np.isfinite(weight).all():
            raise Unaccounted(_fault("infinite", self._source))
        names, column = np.unique(np.concatenate(columns), return_inverse=True)
        parts_of = _components(row, count + column, count + names.size)
        is_moved = np.isin(parts_of, parts_of[:count][move != 0])
        in_rows, in_columns = is_moved[:count], is_moved[count:]
        matrix = sparse.csr_array((weight, (row, column)), (count, names.size))
        matrix = matrix[in_rows][:, in_columns]
        # Rows of unit length make the solvers' tolerances relative to the noise.
        lengths = np.sqrt((matrix**2).sum(axis=1))
        self._matrix = sparse.diags_array(1 / lengths) @ matrix
        self._move, self._slack = move[in_rows] / lengths, slack[in_rows] / lengths
        self._signs, self._columns = signs[in_rows], names[in_columns]
        self._row_parts, self._column_parts = (
            parts_of[:count][in_rows],
            parts_of[count:][in_columns],
        )
        self._labels = labels[in_rows]
        self._owners = self._columns >> ENTRY_BITS

    def add_to(self, found: Shifts) -> None:
        step_of = self._steps_of_columns(found)
        owners, inverse = np.unique(self._owners, return_inverse=True)
        laws = np.array([self._draws[owner].law for owner in owners])[inverse]
        is_normal = laws == "normal"
        gaussian = None if self._signs.any() else self._least_squares(is_normal)
        directions = (1, -1) if found.by_column is None else (1,)
        pure = self._least_sizes(~is_normal, laws, step_of, directions)
        if gaussian is None and pure is None:
            is_reused = np.bincount(self._matrix.indices).max() > 1 and not self._signs.any()
            kind = "reused" if is_reused else "one_sided" if set(laws) & _ONE_SIDED else "unmet"
            raise Unaccounted(_fault(kind, self._source))
        # Only one kind of noise is credited. A pure ε implies about 1.25·ε of Gaussian DP.
        is_gaussian = pure is None or (
            gaussian is not None and 4 * np.linalg.norm(gaussian) < 1.25 * np.abs(pure).sum()
        )
        shift = gaussian if is_gaussian else pure
        assert shift is not None
        is_laplace = set(laws) == {"laplace"} and not self._signs.any()
        is_laplace &= self._matrix.nnz == len(self._move)
        costs = shift**2 if is_gaussian else np.abs(shift)
        for key, cost in _totals(step_of * owners.size + inverse, costs).items():
            step, owner = divmod(key, owners.size)
            part = found.by_step[step]
            (part.squares if is_gaussian else part.sizes)[int(owners[owner])] += cost
            part.is_laplace &= is_laplace or is_gaussian
        if found.by_column is not None:
            found.by_column |= zip(self._columns.tolist(), shift.tolist(), strict=True)

    def _steps_of_columns(self, found: Shifts) -> np.ndarray:
        """Merge the steps that share a column, and give each column its step."""
        labels, inverse = np.unique(self._labels, return_inverse=True)
        count = labels.size + self._row_parts.max() + 1
        merged = _components(inverse, labels.size + self._row_parts, count)
        first = np.full(count, labels.max())
        np.minimum.at(first, merged[: labels.size], labels)
        found.has_merged |= np.unique(merged[: labels.size]).size < labels.size
        return first[merged[labels.size + self._column_parts]]

    def _least_squares(self, is_free: np.ndarray) -> np.ndarray | None:
        if not is_free.any():
            return None
        matrix = self._matrix[:, is_free]
        passes = 100 + 20 * int(np.bincount(self._row_parts).max())
        solved = lsqr(matrix, self._move, atol=1e-13, btol=1e-13, conlim=1e12, iter_lim=passes)[0]
        error = np.linalg.norm(matrix @ solved - self._move)
        if error > 2 * np.linalg.norm(self._slack) + 1e-7 * np.linalg.norm(self._move):
            return None
        shift = np.zeros(is_free.size)
        shift[is_free] = solved
        return shift

    def _least_sizes(
        self, is_free: np.ndarray, laws: np.ndarray, step_of: np.ndarray, directions: Sequence[int]
    ) -> np.ndarray | None:
        """Give each step the shift of its dearer direction: from a to b, or from b to a."""
        if not is_free.any():
            return None
        lattices = np.array([self._draws[owner].lattice for owner in self._owners])
        is_two_sided = is_free & ~np.isin(laws, list(_ONE_SIDED))
        shifts = []
        for direction in directions:
            tries = (
                self._program(direction, is_free, is_two_sided, lattices, slack)
                for slack in (0.0, 2 * self._slack)
            )
            if (shift := next((each for each in tries if each is not None), None)) is None:
                return None
            shifts.append(shift)
        steps, inverse = np.unique(step_of, return_inverse=True)
        costs = [np.bincount(inverse, np.abs(shift), steps.size) for shift in shifts]
        return np.where((costs[-1] > costs[0])[inverse], shifts[-1], shifts[0])

    def _program(
        self,
        direction: int,
        may_rise: np.ndarray,
        may_fall: np.ndarray,
        lattices: np.ndarray,
        slack: Any,
    ) -> np.ndarray | None:
        """Minimise the shift's L1 norm, as the difference of a rise and a fall."""
        # The solver's tolerances are absolute, so continuous shifts are measured in moves.
        reach = 1.0 if lattices.any() else float(np.abs(self._move).max())
        units = np.where(lattices > 0, lattices, 1.0)
        matrix = self._matrix @ sparse.diags_array(units)
        move, slack = direction * self._move / reach, slack / reach
        low = np.where(self._signs < 0, -np.inf, move - slack)
        high = np.where(self._signs > 0, np.inf, move + slack)
        solved = scipy.optimize.milp(
            np.tile(units, 2),
            integrality=np.tile(lattices > 0, 2),
            bounds=scipy.optimize.Bounds(0, np.where(np.append(may_rise, may_fall), np.inf, 0)),
            constraints=scipy.optimize.LinearConstraint(
                sparse.hstack([matrix, -matrix]), low, high
            ),
        )
        if not solved.success:
            return None
        rise, fall = np.split(solved.x, 2)
        return (rise - fall) * units * reach

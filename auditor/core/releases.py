"""Encodes any output as a column of numbers: a code for its structure, and then its entries.

A batch of runs is a matrix with one such column per run. If it holds an integer too large for a
float to keep apart from the next, every entry gets a second row, with such an integer's low bits.

JAX is imported only where it is used, since the processes that call black boxes start much sooner
without it.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from auditor.errors import AuditError, summary

MAX_RELEASE_NUMBERS = 2_000_000
STRUCTURE_ROW = 0
# From this size on, floats that differ by rounding error can be whole numbers apart.
LARGE_INTEGER = 2**50
LOW_BITS, LOW_BITS_NAME = 2**32, "mod 2³²"
_LEAST_VARIED = 16
# These exceptions say nothing about the data, so they do not count as outputs of a mechanism.
FAULTS = AuditError, SystemExit, ImportError, NameError, MemoryError


class Raised(NamedTuple):
    """This describes an exception that a mechanism raised, which counts as its output."""

    summary: str
    # The user is shown this error if it turns out that every run raises.
    error: AuditError


@dataclass(frozen=True)
class Structure:
    """A structure is all of an output but its numbers: containers, shapes and strings.

    The structure of a run that raised an exception is the exception's type.
    """

    text: str
    # Each array has a name and a shape.
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = ()
    raised: Raised | None = field(default=None, compare=False)
    # Each fact is a statement about a black box's keys or strings, such as "release has 'a'".
    facts: tuple[str, ...] = field(default=(), compare=False)

    @cached_property
    def code(self) -> float:
        """The code is a 40-bit hash of the text, which a float holds exactly."""
        return float(int.from_bytes(hashlib.sha256(self.text.encode()).digest()[:5]))

    @cached_property
    def rows(self) -> int:
        return 1 + sum(math.prod(shape) for _, shape in self.leaves)

    @cached_property
    def spans(self) -> list[range]:
        """Each array occupies one of these ranges of rows."""
        ends = itertools.accumulate((math.prod(shape) for _, shape in self.leaves), initial=1)
        return [range(*span) for span in itertools.pairwise(ends)]

    @cached_property
    def spans_by_name(self) -> dict[str, range]:
        return {name: span for (name, _), span in zip(self.leaves, self.spans, strict=True)}

    def label(self, row: int) -> str:
        """Name the entry in this row as the user would write it."""
        for (name, shape), span in zip(self.leaves, self.spans, strict=True):
            if row in span:
                index = [int(i) for i in np.unravel_index(row - span.start, shape)]
                return f"{name}{index or ''}"
        if self.rows <= row < 2 * self.rows - 1:
            return f"{self.label(row - self.rows + 1)} {LOW_BITS_NAME}"
        return f"entry {row - 1} of the release"


# This holds the structures of black boxes. A code depends on its structure alone, so all runners
# can share one table.
STRUCTURES_BY_CODE: WeakValueDictionary[float, Structure] = WeakValueDictionary()


_RAISED: dict[float, Structure] = {}


def register(structure: Structure) -> Structure:
    """Register a structure in `STRUCTURES_BY_CODE`, and return an equal one for the caller to hold.

    The table's references are weak, so the code stays in it for as long as the result is held.
    """
    if not structure.raised:
        return STRUCTURES_BY_CODE.setdefault(structure.code, structure)
    # The table holds a bare copy, since each runner's own names the source line that raised.
    STRUCTURES_BY_CODE[structure.code] = _RAISED.setdefault(
        structure.code, Structure(structure.text)
    )
    return structure


def raised(error: BaseException, blamed: AuditError) -> Structure:
    """Return the structure of a run that raised `error`."""
    return Structure(f"raises {type(error).__name__}", raised=Raised(summary(error), blamed))


def require_size(structure: Structure) -> Structure:
    """Return the structure, or raise an AuditError if it holds too many numbers."""
    if structure.rows - 1 > MAX_RELEASE_NUMBERS:
        raise AuditError(
            f"the release holds {structure.rows - 1:,} numbers, and the limit is "
            f"{MAX_RELEASE_NUMBERS:,}. Audit a smaller instance, or return part of it."
        )
    return structure


def split(release: Any) -> tuple[Structure, list[Any]]:
    """Split a release into its structure and its arrays."""
    import jax

    paths, tree = jax.tree.flatten_with_path(release)
    arrays, leaves, texts = [], [], []
    for path, leaf in paths:
        array = _as_array(leaf)
        if array is None:
            texts.append(as_text(leaf))
            continue
        arrays.append(array)
        leaves.append(("release" + jax.tree_util.keystr(path), tuple(array.shape)))
        texts.append(f"an array of shape {tuple(array.shape)}" if array.shape else "a number")
    parts = str(tree).removeprefix("PyTreeDef(").removesuffix(")").split("*")
    if len(parts) != len(texts) + 1:  # A key holds an asterisk.
        parts = [f"{tree}: ", *[" "] * len(texts)]
    text = "".join(part + leaf for part, leaf in zip(parts, [*texts, ""], strict=True))
    return require_size(Structure(f"returns {text}", tuple(leaves))), arrays


def _as_array(leaf: Any) -> Any:
    """Return a leaf as an array of real numbers, or None if it is not numeric."""
    import jax

    if isinstance(leaf, jax.Array):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(leaf)
        return jax.numpy.stack([leaf.real, leaf.imag]) if leaf.dtype.kind == "c" else leaf
    array = np.asarray(leaf)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag])
    return array if array.dtype.kind in "biuf" else None


def as_text(leaf: Any) -> str:
    """Return a text for a non-numeric leaf that is the same in every process."""
    if isinstance(leaf, set | frozenset):
        return "{" + ", ".join(sorted(map(as_text, leaf))) + "}"
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = leaf.tolist()
    # Memory addresses, and the numbers in the names of loaded modules, are not part of an output.
    return re.sub(r" at 0x[0-9a-f]+|_dpaudit_\d+_", "", repr(leaf))


def as_matrix(
    structure: Structure, leaves: Sequence[np.ndarray], runs: tuple[int, ...]
) -> np.ndarray:
    """Encode runs of one structure. Each leaf has an axis of entries, and then the axes `runs`."""
    return write_runs(np.empty((structure.rows, *runs)), slice(None), structure, leaves)


def write_runs(
    matrix: np.ndarray, runs: slice, structure: Structure, leaves: Sequence[np.ndarray]
) -> np.ndarray:
    """Write these runs into the matrix and return it, or a taller copy if low bits need rows."""
    matrix[STRUCTURE_ROW, runs], width = structure.code, structure.rows - 1
    ends = itertools.accumulate(map(len, leaves), initial=1)
    for (start, stop), leaf in zip(itertools.pairwise(ends), leaves, strict=True):
        matrix[start:stop, runs] = leaf
        if has_vast_integer(leaf):
            if len(matrix) == structure.rows:
                matrix = np.concatenate([matrix, np.full((width, *matrix.shape[1:]), np.nan)])
            low_bits = np.where(
                (leaf >= LARGE_INTEGER) | (leaf <= -LARGE_INTEGER), leaf % LOW_BITS, np.nan
            )
            matrix[width + start : width + stop, runs] = low_bits
    return matrix


def padded(batches: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Pad the batches with rows of NaN, until all have equally many rows."""
    rows = max(map(len, batches))
    return [
        batch
        if len(batch) == rows
        else np.pad(batch, ((0, rows - len(batch)), (0, 0)), constant_values=np.nan)
        for batch in batches
    ]


def has_vast_integer(array: np.ndarray) -> bool:
    """Return whether the array holds an integer so large that its low bits need their own row."""
    is_wide = array.dtype.kind in "iu" and array.itemsize == 8 and array.size > 0
    return is_wide and max(int(array.max()), -int(array.min())) >= LARGE_INTEGER


def is_finely_varied(values: np.ndarray) -> bool:
    """Return whether many of these floats are distinct, and most of those use their low bits.

    What is left when large numbers cancel is a multiple of their spacing, so it fails this test.
    """
    distinct = np.unique(values[np.isfinite(values)])
    if distinct.size < max(_LEAST_VARIED, values.size / 4):
        return False
    bits = 20 if np.all(distinct.clip(-1e38, 1e38).astype(np.float32) == distinct) else 45
    return bool(np.mean(np.ldexp(np.frexp(distinct)[0], bits) % 1 != 0) > 0.8)


def template_of(release: Any) -> Any:
    """Replace each array of a release by its shape and dtype, for use by `rebuilt`."""
    import jax

    def described(leaf: Any) -> Any:
        array = _as_array(leaf)
        return leaf if array is None else jax.ShapeDtypeStruct(array.shape, array.dtype)

    return jax.tree.map(described, release)


def rebuilt(template: Any, entries: Any) -> Any:
    """Rebuild a release from the last axis of `entries`. Any other axes become batch axes."""
    import jax

    start = 0

    def filled(leaf: Any) -> Any:
        nonlocal start
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        start += leaf.size
        own = entries[..., start - leaf.size : start]
        return own.reshape(entries.shape[:-1] + leaf.shape).astype(leaf.dtype)

    return jax.tree.map(filled, template)

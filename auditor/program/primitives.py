"""Lists what the analyses of a program know about each of JAX's primitives.

A primitive that is not in the table has no property, so an analysis concludes nothing past it.
Every property of every entry is tested against JAX itself.
"""

import enum
from typing import NamedTuple


class Trait(enum.Flag):
    NONE = 0
    # Each entry of the result is a function of the same entry of each operand.
    ELEMENTWISE = enum.auto()
    # It is linear in each of its two operands while the other stays fixed.
    BILINEAR = enum.auto()
    # It reduces some axes, and but for rounding the order along them does not matter.
    ORDERLESS = enum.auto()
    # It only picks, moves or negates floats, or gives whole ones, so it adds no rounding error.
    EXACT = enum.auto()
    # Each entry of the result is a copy of one entry of its linear operands.
    COPIES = enum.auto()
    # A small change of a float operand makes a small change of a float result.
    CONTINUOUS = enum.auto()
    # It may round a number to a coarser one, or change its type.
    ROUNDS = enum.auto()


class Primitive(NamedTuple):
    traits: Trait = Trait.NONE
    # It is jointly linear in these operands, while the others stay fixed.
    linear_in: slice | None = None


def _each(names: str, traits: Trait, linear_in: slice | None = None) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), Primitive(traits, linear_in))


_ALL, _FIRST = slice(None), slice(1)
_SMOOTH = Trait.ELEMENTWISE | Trait.CONTINUOUS
_PICKS = Trait.EXACT | Trait.CONTINUOUS
_MOVES = _PICKS | Trait.COPIES

PRIMITIVES = {
    # Arithmetic.
    **_each("add add_any sub", _SMOOTH, _ALL),
    **_each("neg", _SMOOTH | Trait.EXACT, _ALL),
    **_each("mul", _SMOOTH | Trait.BILINEAR),
    **_each("dot_general", Trait.CONTINUOUS | Trait.BILINEAR),
    **_each("div square sqrt rsqrt pow integer_pow lgamma erf", _SMOOTH),
    **_each("exp expm1 log log1p logistic tanh atan sinh asinh", _SMOOTH),
    **_each("abs max min clamp stop_gradient", _SMOOTH | Trait.EXACT),
    # Steps and logic.
    **_each("round floor ceil", Trait.ELEMENTWISE | Trait.EXACT | Trait.ROUNDS),
    **_each("convert_element_type", _SMOOTH | Trait.ROUNDS),
    **_each("sign", Trait.ELEMENTWISE | Trait.EXACT),
    **_each("rem eq ne lt le gt ge and or xor not is_finite", Trait.ELEMENTWISE),
    **_each("select_n", _SMOOTH | Trait.EXACT, slice(1, None)),
    # Reductions.
    **_each("reduce_sum", Trait.CONTINUOUS | Trait.ORDERLESS, _ALL),
    **_each("reduce_prod", Trait.CONTINUOUS | Trait.ORDERLESS),
    **_each("reduce_max reduce_min", _PICKS | Trait.ORDERLESS),
    **_each("reduce_and reduce_or", Trait.ORDERLESS),
    **_each("cumsum", Trait.CONTINUOUS, _ALL),
    **_each("sort", _PICKS),
    **_each("cummax cummin top_k iota", Trait.EXACT),
    # Shapes and indexing. A fork is our own: it hands one value to each branch of a `cond`.
    **_each("copy", _MOVES | Trait.ELEMENTWISE, _ALL),
    **_each("concatenate stack unstack split fork", _MOVES, _ALL),
    **_each("broadcast_in_dim reshape squeeze transpose rev tile", _MOVES, _FIRST),
    **_each("slice dynamic_slice gather", _MOVES, _FIRST),
    **_each("pad", _PICKS, _ALL),
    **_each("dynamic_update_slice", _PICKS, slice(2)),
    **_each("scatter", _PICKS, slice(0, 3, 2)),
    **_each("scatter-add", Trait.CONTINUOUS, slice(0, 3, 2)),
}


def has(name: str, trait: Trait) -> bool:
    return trait in PRIMITIVES.get(name, Primitive()).traits


def is_linear(name: str) -> bool:
    """Tell whether the primitive is linear in some of its operands."""
    return PRIMITIVES.get(name, Primitive()).linear_in is not None


def linear_positions(name: str, operands: int) -> range:
    """Give the positions, among so many operands, of those in which it is jointly linear."""
    return range(operands)[PRIMITIVES.get(name, Primitive()).linear_in or slice(0)]

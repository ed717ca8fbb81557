"""Proves, entry by entry, how a run on one dataset depends on its Gaussian noise.

`flow` speaks of whole arrays and of all datasets. This analysis knows the dataset's values, so it
sees that a record of zeros, or no record at all, adds nothing to a gradient, whatever the weights
are. It needs those values, so it adds steps to the program for the interpreter to run.

Each variable gets a shadow of the same shape, which holds each entry's kind of dependence.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from auditor.program.families import is_gaussian
from auditor.program.ir import Carry, Draw, Loop, Op, Program, Stacked, Step, Var, rewritten
from auditor.program.primitives import Trait, has, is_linear, linear_positions

FIXED, AFFINE, NONLINEAR = 0, 1, 2


class _Operand(NamedTuple):
    value: Array
    kind: Array

    @property
    def is_nonzero(self) -> Array:
        return (self.kind > FIXED) | (self.value != 0)


def with_dependence(program: Program) -> Program:
    """Make a program that releases, in place of each entry, FIXED, AFFINE or NONLINEAR.

    Guarantee: a FIXED entry has one value in every run on the dataset, and an AFFINE entry is an
    affine function of the standard normals behind the Gaussian sites.
    Assumes: zero times any number is zero, as it is for real numbers.
    """

    def given(var: Var) -> Op:
        kind = NONLINEAR if var == program.key else FIXED
        shape = program.types[var].shape
        return Op("dependence", (), (_shadow(var),), lambda: [jnp.full(shape, kind, jnp.int8)])

    def shadowed(step: Op | Draw) -> list[Step]:
        inputs = step.params if isinstance(step, Draw) else step.inputs
        reads, rule = (*inputs, *map(_shadow, inputs)), partial(_of_step, program, step)
        return [step, Op("dependence", reads, tuple(map(_shadow, step.outputs)), rule)]

    shadows = {
        _shadow(var): jax.ShapeDtypeStruct(aval.shape, jnp.int8)
        for var, aval in program.types.items()
    }
    starts = map(given, (program.key, *program.data, *program.constants))
    return replace(
        program,
        steps=(*starts, *rewritten(program.steps, shadowed, _shadowed_loop)),
        types={**program.types, **shadows},
        release=tuple(map(_shadow, program.release)),
        digest=f"dependence of {program.digest}",
    )


def preserves_affine(program: Program, op: Op) -> bool:
    """Tell whether an AFFINE entry can stay AFFINE through this operation."""
    is_conversion = op.name == "convert_element_type"
    is_known = is_linear(op.name) or has(op.name, Trait.BILINEAR) or op.name == "div"
    floats = (*op.outputs, op.inputs[0]) if is_conversion else op.outputs
    return (is_known or is_conversion) and all(map(program.is_float, floats))


def _shadow(var: Var) -> Var:
    return -1 - var


def _shadowed_loop(loop: Loop) -> Loop:
    def doubled(each: Sequence[Stacked]) -> tuple[Stacked, ...]:
        return *each, *(Stacked(_shadow(s.whole), _shadow(s.part)) for s in each)

    carries = (Carry(*map(_shadow, (c.initial, c.before, c.after, c.final))) for c in loop.carries)
    return replace(
        loop,
        carries=(*loop.carries, *carries),
        reads=doubled(loop.reads),
        writes=doubled(loop.writes),
    )


def _of_step(program: Program, step: Op | Draw, *arrays: Any) -> list[Array]:
    """Compute the shadows of a step's outputs, from its operands followed by their shadows."""
    count = len(arrays) // 2
    operands = [_Operand(*both) for both in zip(arrays[:count], arrays[count:], strict=True)]
    kinds: Sequence[Any]
    if isinstance(step, Draw) and is_gaussian(step.site.family):
        location, scale = operands
        kinds = [jnp.maximum(jnp.maximum(location.kind, AFFINE), _nonlinear_if_random([scale]))]
    elif isinstance(step, Draw):
        kinds = [NONLINEAR]
    elif has(step.name, Trait.BILINEAR):
        kinds = [_of_product(step, *operands)]
    elif step.name == "select_n":
        kinds = [_of_choice(*operands)]
    elif step.name in ("and", "or") and program.types[step.outputs[0]].dtype == bool:
        left, right = ((x.kind == FIXED) & (x.value == (step.name == "or")) for x in operands)
        kinds = [_nonlinear_where((_highest(operands) > FIXED) & ~left & ~right)]
    elif preserves_affine(program, step):
        kinds = _of_linear(step, operands)
    elif has(step.name, Trait.ELEMENTWISE):
        kinds = [_nonlinear_where(_highest(operands) > FIXED)]
    else:
        kinds = [_nonlinear_if_random(operands)] * len(step.outputs)
    return [
        jnp.broadcast_to(kind, program.types[var].shape).astype(jnp.int8)
        for var, kind in zip(step.outputs, kinds, strict=True)
    ]


def _highest(operands: Sequence[_Operand]) -> Array:
    return reduce(jnp.maximum, (operand.kind for operand in operands))


def _nonlinear_where(condition: Array) -> Array:
    return jnp.where(condition, NONLINEAR, FIXED)


def _nonlinear_if_random(operands: Sequence[_Operand]) -> Array:
    is_random = (jnp.any(operand.kind > FIXED) for operand in operands)
    return _nonlinear_where(reduce(jnp.logical_or, is_random, jnp.asarray(False)))


def _of_linear(op: Op, operands: list[_Operand]) -> Sequence[Array]:
    if op.name in ("add", "add_any", "sub", "neg", "convert_element_type"):
        return [_highest(operands)]
    if op.name == "div":
        top, bottom = operands
        return [jnp.where(top.is_nonzero & (bottom.kind > FIXED), NONLINEAR, top.kind)]
    return _of_rearrangement(op, operands)


def _of_product(op: Op, left: _Operand, right: _Operand) -> Array:
    dtypes = dict.fromkeys(op.params.keys() & {"preferred_element_type", "out_dtype"})

    def meet(first: Array, second: Array) -> Array:
        return op.apply(first.astype(float), second.astype(float), **dtypes)[0] > 0

    def reaches(least: int) -> Array:
        return meet(left.kind >= least, right.is_nonzero) | meet(
            left.is_nonzero, right.kind >= least
        )

    is_nonlinear = reaches(NONLINEAR) | meet(left.kind > FIXED, right.kind > FIXED)
    return jnp.where(is_nonlinear, NONLINEAR, jnp.where(reaches(AFFINE), AFFINE, FIXED))


def _of_choice(which: _Operand, *cases: _Operand) -> Array:
    chosen = jax.lax.select_n(which.value, *(case.kind for case in cases))
    has_nonzero = reduce(jnp.logical_or, (case.is_nonzero for case in cases))
    return jnp.where(which.kind > FIXED, _nonlinear_where(has_nonzero), chosen)


def _of_rearrangement(op: Op, operands: list[_Operand]) -> list[Array]:
    """Give the rule for sums and copies of some operands' entries, which the others choose."""
    linear = linear_positions(op.name, len(operands))

    def reached(marked: Callable[[_Operand], Array]) -> list[Array]:
        inputs = [
            marked(operand).astype(operand.value.dtype) if position in linear else operand.value
            for position, operand in enumerate(operands)
        ]
        return [output != 0 for output in op.apply(*inputs)]

    # Among zeros alone, a random choice changes nothing.
    has_nonzero = reduce(jnp.logical_or, (jnp.any(operands[k].is_nonzero) for k in linear))
    choosers = [operand for position, operand in enumerate(operands) if position not in linear]
    least = jnp.where(has_nonzero, _nonlinear_if_random(choosers), FIXED)
    return [
        jnp.maximum(least, jnp.where(is_nonlinear, NONLINEAR, jnp.where(is_random, AFFINE, FIXED)))
        for is_random, is_nonlinear in zip(
            reached(lambda x: x.kind > FIXED),
            reached(lambda x: x.kind == NONLINEAR),
            strict=True,
        )
    ]

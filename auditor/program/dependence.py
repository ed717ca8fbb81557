"""Proves, number by number, how a run on one dataset depends on its Gaussian noise.

`flow` speaks of whole arrays and of all datasets. This knows the dataset's values, so it sees that
a record of zeros, or no record at all, adds nothing to a gradient, whatever the weights are.

Each variable gets a shadow of the same shape, which holds each number's degree. A FIXED number has
one value in every run, and that is the value that the variable holds beside it. Zero times any
number counts as zero, as it does for real numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from auditor.program.families import is_gaussian
from auditor.program.ir import Carry, Draw, Loop, Op, Program, Stacked, Step, Var
from auditor.program.primitives import Trait, has, is_linear, linear_positions

FIXED, AFFINE, NONLINEAR = 0, 1, 2


class _Operand(NamedTuple):
    value: Array
    degree: Array

    @property
    def is_nonzero(self) -> Array:
        return (self.degree > FIXED) | (self.value != 0)


def with_degrees(program: Program) -> Program:
    """A program that releases, in place of each number, its degree."""

    def given(var: Var) -> Op:
        degree = NONLINEAR if var == program.key else FIXED
        shape = program.types[var].shape
        return Op("degree", (), (_shadow(var),), lambda: [jnp.full(shape, degree, jnp.int8)])

    shadows = {
        _shadow(var): jax.ShapeDtypeStruct(kind.shape, jnp.int8)
        for var, kind in program.types.items()
    }
    starts = map(given, (program.key, *program.data, *program.constants))
    return replace(
        program,
        steps=(*starts, *_shadowed(program, program.steps)),
        types={**program.types, **shadows},
        release=tuple(map(_shadow, program.release)),
        digest=f"degrees of {program.digest}",
    )


def keeps_degree(program: Program, op: Op) -> bool:
    """Whether an AFFINE number can pass through this operation."""
    kinds = [program.types[var].dtype for var in op.outputs]
    if op.name == "convert_element_type":
        kinds.append(program.types[op.inputs[0]].dtype)
    is_known = is_linear(op.name) or has(op.name, Trait.BILINEAR)
    is_known |= op.name in ("div", "convert_element_type")
    return is_known and all(jnp.issubdtype(kind, jnp.floating) for kind in kinds)


def _shadow(var: Var) -> Var:
    return -1 - var


def _shadowed(program: Program, steps: Sequence[Step]) -> tuple[Step, ...]:
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            result.append(_shadowed_loop(program, step))
            continue
        inputs = step.params if isinstance(step, Draw) else step.inputs
        reads = (*inputs, *map(_shadow, inputs))
        rule = partial(_degrees, program, step)
        result += [step, Op("degree", reads, tuple(map(_shadow, step.outputs)), rule)]
    return tuple(result)


def _shadowed_loop(program: Program, loop: Loop) -> Loop:
    def doubled(each: Sequence[Stacked]) -> tuple[Stacked, ...]:
        return *each, *(Stacked(_shadow(s.whole), _shadow(s.part)) for s in each)

    carries = (Carry(*map(_shadow, (c.initial, c.before, c.after, c.final))) for c in loop.carries)
    return replace(
        loop,
        body=_shadowed(program, loop.body),
        carries=(*loop.carries, *carries),
        reads=doubled(loop.reads),
        writes=doubled(loop.writes),
    )


def _degrees(program: Program, step: Op | Draw, *arrays: Any) -> list[Array]:
    count = len(arrays) // 2
    operands = [_Operand(*both) for both in zip(arrays[:count], arrays[count:], strict=True)]
    degrees: Sequence[Any]
    if isinstance(step, Draw) and is_gaussian(step.site.family):
        location, scale = operands
        degrees = [jnp.maximum(jnp.maximum(location.degree, AFFINE), _nonlinear_if_random([scale]))]
    elif isinstance(step, Draw):
        degrees = [NONLINEAR]
    elif has(step.name, Trait.BILINEAR):
        degrees = [_of_product(step, *operands)]
    elif step.name == "select_n":
        degrees = [_of_choice(*operands)]
    elif step.name in ("and", "or") and program.types[step.outputs[0]].dtype == bool:
        left, right = ((x.degree == FIXED) & (x.value == (step.name == "or")) for x in operands)
        degrees = [NONLINEAR * ((_highest(operands) > FIXED) & ~left & ~right)]
    elif keeps_degree(program, step):
        degrees = _through(step, operands)
    elif has(step.name, Trait.ELEMENTWISE):
        degrees = [NONLINEAR * (_highest(operands) > FIXED)]
    else:
        degrees = [_nonlinear_if_random(operands)] * len(step.outputs)
    return [
        jnp.broadcast_to(degree, program.types[var].shape).astype(jnp.int8)
        for var, degree in zip(step.outputs, degrees, strict=True)
    ]


def _highest(operands: Sequence[_Operand]) -> Array:
    return reduce(jnp.maximum, (operand.degree for operand in operands))


def _nonlinear_if_random(operands: Sequence[_Operand]) -> Array:
    is_random = (jnp.any(operand.degree > FIXED) for operand in operands)
    return NONLINEAR * reduce(jnp.logical_or, is_random, jnp.asarray(False))


def _through(op: Op, operands: list[_Operand]) -> Sequence[Array]:
    if op.name in ("add", "add_any", "sub", "neg", "convert_element_type"):
        return [_highest(operands)]
    if op.name == "div":
        top, bottom = operands
        return [jnp.where(top.is_nonzero & (bottom.degree > FIXED), NONLINEAR, top.degree)]
    return _of_rearrangement(op, operands)


def _of_product(op: Op, left: _Operand, right: _Operand) -> Array:
    dtypes = dict.fromkeys(op.params.keys() & {"preferred_element_type", "out_dtype"})

    def meet(first: Array, second: Array) -> Array:
        return op.apply(first.astype(float), second.astype(float), **dtypes)[0] > 0

    def reaches(least: int) -> Array:
        return meet(left.degree >= least, right.is_nonzero) | meet(
            left.is_nonzero, right.degree >= least
        )

    is_nonlinear = reaches(NONLINEAR) | meet(left.degree > FIXED, right.degree > FIXED)
    return jnp.where(is_nonlinear, NONLINEAR, jnp.where(reaches(AFFINE), AFFINE, FIXED))


def _of_choice(which: _Operand, *cases: _Operand) -> Array:
    chosen = jax.lax.select_n(which.value, *(case.degree for case in cases))
    has_nonzero = reduce(jnp.logical_or, (case.is_nonzero for case in cases))
    return jnp.where(which.degree > FIXED, NONLINEAR * has_nonzero, chosen)


def _of_rearrangement(op: Op, operands: list[_Operand]) -> list[Array]:
    """Sums and copies of some operands' numbers, chosen by the other operands."""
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
    least = _nonlinear_if_random(choosers) * has_nonzero
    return [
        jnp.maximum(least, jnp.where(is_nonlinear, NONLINEAR, jnp.where(is_random, AFFINE, FIXED)))
        for is_random, is_nonlinear in zip(
            reached(lambda x: x.degree > FIXED),
            reached(lambda x: x.degree == NONLINEAR),
            strict=True,
        )
    ]

"""Recognises a release that is an affine function of standard noise, and reads off its law.

Works out how each variable of a Program depends on the data and on the noise.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.program.families import LocationScale
from auditor.program.interpreter import interpret
from auditor.program.ir import Draw, Loop, Op, Program, Site, Step, Var
from auditor.program.primitives import Trait, has, linear_positions
from auditor.spec.datasets import Dataset, columns


class Flow(enum.Flag):
    NONE = 0
    DATA = enum.auto()
    # Noise reaches it through linear operations.
    LINEAR = enum.auto()
    # Randomness reaches it in any other way.
    NONLINEAR = enum.auto()
    RANDOM = LINEAR | NONLINEAR


Flows = dict[Var, Flow]


def linear_operands(program: Program, op: Op, flows: Flows, *, through_rounding: bool) -> range:
    positions = range(len(op.inputs))
    if has(op.name, Trait.BILINEAR):
        noisy = [position for position in positions if Flow.LINEAR in flows[op.inputs[position]]]
        return range(noisy[0], noisy[0] + 1) if len(noisy) == 1 else range(0)
    if op.name == "select_n" and Flow.DATA | Flow.NONLINEAR in flows[op.inputs[0]]:
        return range(0)  # Any of the cases may be the one that shows.
    if op.name == "div" or has(op.name, Trait.ROUNDS):
        dtype = program.types[op.outputs[0]].dtype
        is_exact = op.name in ("div", "convert_element_type") and jnp.issubdtype(
            dtype, jnp.floating
        )
        is_number = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
        return range(int(is_exact or (through_rounding and is_number)))
    return linear_positions(op.name, len(positions))


@lru_cache(maxsize=64)
def flows_of(program: Program) -> Flows:
    """Every variable's flow, with all randomness NONLINEAR. Callers share it, and only read it."""
    return analyse(program, lambda draw, flows: Flow.NONLINEAR)


def analyse(
    program: Program,
    of_draw: Callable[[Draw, Flows], Flow],
    *,
    through_rounding: bool = False,
) -> Flows:
    """Every variable's flow. One that is not NONLINEAR is affine in the LINEAR draws."""
    flows: Flows = defaultdict(lambda: Flow.NONE, dict.fromkeys(program.data, Flow.DATA))
    flows[program.key] = Flow.NONLINEAR

    def of_op(op: Op) -> Flow:
        linear = linear_operands(program, op, flows, through_rounding=through_rounding)
        result = Flow.NONE
        for position, var in enumerate(op.inputs):
            flow = flows[var]
            if position not in linear and flow & Flow.RANDOM:
                flow = flow & Flow.DATA | Flow.NONLINEAR
            result |= flow
        return result

    def spread(steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                spread_through(step)
            else:
                flow = of_draw(step, flows) if isinstance(step, Draw) else of_op(step)
                for var in step.outputs:
                    flows[var] |= flow

    def spread_through(loop: Loop) -> None:
        for read in loop.reads:
            flows[read.part] |= flows[read.whole]
        for carry in loop.carries:
            flows[carry.before] |= flows[carry.initial]
        spread(loop.body)
        while any(flows[carry.after] & ~flows[carry.before] for carry in loop.carries):
            for carry in loop.carries:
                flows[carry.before] |= flows[carry.after]
            spread(loop.body)
        for carry in loop.carries:
            flows[carry.final] |= flows[carry.before]
        for write in loop.writes:
            flows[write.whole] |= flows[write.part]

    spread(program.steps)
    return flows


_MOST_DRAWS = 2**21


class Projection(NamedTuple):
    """The release is centre + M·z. For a direction θ, θ·release is θ·centre + slopes·z."""

    centre: np.ndarray
    slopes: np.ndarray
    # M·Mᵀ·θ: the covariance times θ, if z is Gaussian.
    covariance_product: np.ndarray
    is_valid: np.ndarray


@lru_cache(maxsize=64)
def is_affine(program: Program) -> bool:
    """Whether all randomness is independent standard noise z, and the release is affine in it."""
    if program.has_other_randomness or not sum(site.size for site in program.sites):
        return False
    if not all(isinstance(site.family, LocationScale) for site in program.sites):
        return False
    flows = affine_flows(program)
    return not any(Flow.NONLINEAR in flows[var] for var in program.release)


def affine_flows(program: Program) -> Flows:
    """For a program whose sites all have a location and a scale."""

    def of_draw(draw: Draw, flows: Flows) -> Flow:
        location, scale = (flows[var] for var in draw.params)
        return location | Flow.LINEAR | (Flow.NONLINEAR if scale & Flow.RANDOM else Flow.NONE)

    return analyse(program, of_draw)


def _laws(program: Program) -> list[str]:
    return [site.family.law for site in program.sites if isinstance(site.family, LocationScale)]


def _is_pooled(program: Program) -> bool:
    """Whether a projection takes its very many Gaussian draws for the one that they add up to."""
    return set(_laws(program)) == {"normal"} and sum(s.size for s in program.sites) > _MOST_DRAWS


def laws_by_draw(program: Program) -> np.ndarray:
    """For an affine program, the law of each number of z."""
    if _is_pooled(program):
        return np.array(["normal"])
    return np.repeat(_laws(program), [site.size for site in program.sites])


def standard_law(program: Program) -> str | None:
    """The law of Z, if every projection of the release is an affine function of one such Z."""
    is_scalar = program.structure.rows == 2 and [site.size for site in program.sites] == [1]
    is_known = is_affine(program) and (is_scalar or set(_laws(program)) == {"normal"})
    return _laws(program)[0] if is_known else None


def project(program: Program, dataset: Dataset, direction: np.ndarray) -> Projection:
    return Projection(*jax.device_get(_projector(program)(columns(dataset), direction)))


def centres_and_slopes(
    program: Program, stack: Dataset
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each dataset: the centre, all of M, and whether the parameters are valid."""
    centres, rows, _, is_valid = jax.device_get(_of_each(program)(columns(stack)))
    return centres[:, 0], rows, is_valid[:, 0]


@lru_cache(maxsize=32)
def _of_each(program: Program) -> Callable[..., Any]:
    rows = jax.vmap(_projector(program), (None, 0))
    return jax.jit(jax.vmap(lambda data: rows(data, jnp.eye(program.structure.rows - 1))))


@lru_cache(maxsize=32)
def _projector(program: Program) -> Callable[..., Any]:
    def visit(site: Site, params: list[Array], taken: Array, standard: Array) -> Any:
        assert isinstance(site.family, LocationScale)
        return site.family.affine(params, standard), site.family.is_valid(params) | ~jnp.asarray(
            taken
        )

    def projection(data: list[Array], direction: Array) -> Any:
        def release(standard: dict[str, Array]) -> Any:
            run = interpret(program, data, None, standard, visit)
            return run.entries, jnp.array([valid.all() for valid in run.records.values()]).all()

        zero = {site.label: jnp.zeros(site.stacked_shape) for site in program.sites}
        centre, forward, is_valid = jax.linearize(release, zero, has_aux=True)
        (pulled,) = jax.linear_transpose(forward, zero)(direction)
        slopes = jnp.concatenate([pulled[site.label].ravel() for site in program.sites])
        if _is_pooled(program):
            slopes = jnp.linalg.norm(slopes, keepdims=True)
        return centre, slopes, forward(pulled), is_valid

    return jax.jit(projection)

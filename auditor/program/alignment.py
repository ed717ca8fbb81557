"""Finds a shift of the noise under which one dataset gives the other's output.

Noise travels through linear operations until it is released or meets something else: an argmax,
a comparison, a clip. The values at those places are the anchors. If the anchors agree on both
datasets, all that follows from them tends to agree too.

This is a heuristic, on which no guarantee rests. `coupling` makes any shift valid.
"""

import difflib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from auditor.program.families import Shiftable, is_gaussian
from auditor.program.flow import Flow, analyse, linear_operands
from auditor.program.interpreter import Visit, finite_or_zero, interpret
from auditor.program.ir import Draw, Op, Program, Site, Step, Var, rewritten
from auditor.program.primitives import Trait, has

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_REWEIGHTINGS = 24
Values = dict[str, Array]


class _Anchored:
    """This rewrites a program to be differentiable in its movable noise, and expose its anchors."""

    def __init__(self, program: Program, movable: Collection[str]) -> None:
        self._original = program
        self._flows = analyse(
            program,
            lambda draw, _: Flow.LINEAR if draw.site.label in movable else Flow.NONLINEAR,
            through_rounding=True,
        )
        self._anchored: dict[Any, Var] = {}
        steps = rewritten(program.steps, self._relaxed)
        steps += tuple(op for var in program.release for op in self._anchor(var))
        types = {
            var: jax.ShapeDtypeStruct(kind.shape, float) if self._is_linear(var) else kind
            for var, kind in program.types.items()
        }
        self._program = replace(program, steps=steps, types=types)

    def anchors(self, data: Sequence[Array], key: Any, inputs: Any, visit: Visit) -> list[Array]:
        watch = list(self._anchored.values())
        watched = interpret(self._program, data, key, inputs, visit, set(watch)).watched
        return [watched[var] for var in watch]

    def _is_linear(self, var: Var) -> bool:
        return Flow.LINEAR in self._flows[var]

    def _anchor(self, *operands: Var, ranked_along: tuple[int, ...] = ()) -> list[Op]:
        """Make the step that exposes a value or, where values are only compared, their gaps."""
        key = operands, ranked_along
        if key in self._anchored or not any(map(self._is_linear, operands)):
            return []
        output = self._anchored[key] = len(self._original.types) + len(self._anchored)

        def difference(first: Any, second: Any = 0.0) -> list[Array]:
            value = jnp.asarray(first, float) - jnp.asarray(second, float)
            if not ranked_along:
                return [value]
            return [value - finite_or_zero(value).mean(ranked_along, keepdims=True)]

        return [Op("anchor", operands, (output,), difference)]

    def _relaxed(self, step: Op | Draw) -> list[Step]:
        """Turn integers into floats along linear paths, and stop gradients where those end."""
        if isinstance(step, Draw) or not any(map(self._is_linear, step.inputs)):
            return [step]
        linear = linear_operands(self._original, step, self._flows, through_rounding=True)
        if not any(self._is_linear(step.inputs[position]) for position in linear):
            linear = range(0)
        is_product = has(step.name, Trait.BILINEAR) or step.name == "div"
        as_float = range(2) if linear and is_product else linear
        stopped = [var for position, var in enumerate(step.inputs) if position not in linear]

        def apply(*values: Any) -> Sequence[Any]:
            operands = [
                jnp.asarray(value, float) if position in as_float else self._restored(var, value)
                for position, (var, value) in enumerate(zip(step.inputs, values, strict=True))
            ]
            if linear and has(step.name, Trait.ROUNDS):
                return operands
            if linear and step.name.startswith("scatter"):  # Its update rule has the old dtype.
                scatter: Any = jax.lax.scatter if step.name == "scatter" else jax.lax.scatter_add
                return [
                    scatter(*operands, step.params["dimension_numbers"], mode=step.params["mode"])
                ]
            dtypes = step.params.keys() & {"preferred_element_type", "out_dtype"} if linear else ()
            return step.apply(*operands, **dict.fromkeys(dtypes))

        groups = [stopped] if step.name in _COMPARISONS else [[var] for var in stopped]
        axes = tuple(step.params["axes"]) if step.name in ("argmax", "argmin") else ()
        anchors = [op for group in groups for op in self._anchor(*group, ranked_along=axes)]
        return [*anchors, replace(step, apply=apply)]

    def _restored(self, var: Var, value: Any) -> Any:
        if not self._is_linear(var):
            return value
        return jax.lax.stop_gradient(value).astype(self._original.types[var].dtype)


def aligning_shift(
    programs: tuple[Program, Program],
    datasets: tuple[Sequence[Array], Sequence[Array]],
    shared: tuple[Values, Values],
    key: Array | None,
    carried: Sequence[Site],
    *,
    cheapest: bool,
) -> Values:
    """Find the least shift of b's noise, in units of its spread, that gives a the anchors of b.

    Each pair of arguments is (a, b). `shared` holds the noise of the sites that are not
    `carried`. The carried ones are held at their medians: their real values are not given.
    Without `cheapest` the shift is least in squares, and so differentiable in the datasets.
    """
    families = {s.label: s.family for s in carried if isinstance(s.family, Shiftable) and s.size}
    if not families:
        return {}

    def at_median(site: Site, params: list[Array], _: Array, noise: Array) -> Any:
        value = jnp.broadcast_to(site.family.sample(params, noise, site.shape), site.shape)
        spread = families[site.label].spread(params) if site.label in families else 0.0
        return value, (value, jnp.broadcast_to(spread, site.shape))

    medians = {
        site.label: jnp.asarray(site.family.median_noise(site.noise_shape)) for site in carried
    }
    reference = interpret(programs[1], datasets[1], key, shared[1] | medians, at_median).records
    fixed = {label: reference[label][0].astype(float) for label in medians}

    def given(site: Site, params: list[Array], _: Array, entry: Array) -> Any:
        return entry if site.label in fixed else site.family.sample(params, entry, site.shape), ()

    def anchors(side: int, shift: Values) -> list[Array]:
        moved = {label: fixed[label] + shift[label] for label in shift}
        anchored = _Anchored(programs[side], families)
        return anchored.anchors(datasets[side], key, shared[side] | fixed | moved, given)

    target = anchors(1, {})
    zero = {label: jnp.zeros_like(fixed[label]) for label in families}
    mismatch, change = jax.linearize(lambda shift: _mismatch(anchors(0, shift), target), zero)
    # A scale that is computed from other noise, such as its norm, may be 0 at the medians.
    quartiles = {s.label: s.family.prepared(jnp.full(s.noise_shape, 0.75)) for s in carried}
    usual = interpret(programs[1], datasets[1], key, shared[1] | quartiles, at_median).records
    spreads = {label: finite_or_zero(reference[label][1]) for label in families}
    spreads = {k: jnp.where(x > 0, x, finite_or_zero(usual[k][1])) for k, x in spreads.items()}
    # Shared randomness makes the solve differ from run to run, so it must then be short.
    is_per_run = key is not None or bool(shared[0])

    def refined(round_: Any, state: tuple[Values, Values]) -> tuple[Values, Values]:
        shift = _least_norm(change, -mismatch, state[1], 16 if is_per_run else 256)
        return shift, _reweighted(shift, spreads, families, round_ / _REWEIGHTINGS)

    has_choice = sum(spread.size for spread in spreads.values()) > 1
    if not (cheapest and has_choice):
        return refined(0, (zero, spreads))[0]
    rounds = 2 if is_per_run else max(3, min(_REWEIGHTINGS, 20_000 // mismatch.size))
    return jax.lax.fori_loop(0, rounds, refined, (zero, spreads))[0]


def _reweighted(
    shift: Values, spreads: Values, families: Mapping[str, Shiftable], progress: Array
) -> Values:
    """Rescale the spreads, so that least squares steps towards the cheapest shift.

    The privacy loss of Gaussian noise grows with the square of a shift. That of other noise grows
    with its size, and so it is cheapest to move a few draws far: these are the alignments of
    privacy proofs, and they keep the weights steady.
    """
    sizes = {label: finite_or_zero(jnp.abs(shift[label]) / spreads[label]) for label in shift}
    largest = jnp.stack([size.max() for size in sizes.values()]).max() + 1e-300
    changed = {}
    for label, family in families.items():
        # The last rounds are harsher on small moves, which would otherwise fade slowly.
        share = sizes[label] / largest + 1e-8
        factor = 1.0 if is_gaussian(family) else share ** (0.5 + progress**4 / 4)
        if family.is_one_sided:  # Moving it up leaves its lowest values unreached.
            factor *= jnp.where(shift[label] > 0, 1e-2, 1.0)
        changed[label] = spreads[label] * factor
    return changed


def _mismatch(on_a: Sequence[Array], on_b: Sequence[Array]) -> Array:
    """Subtract the anchors that line up, since datasets of two sizes may have different ones."""
    shapes_a, shapes_b = ([anchor.shape for anchor in side] for side in (on_a, on_b))
    blocks = difflib.SequenceMatcher(None, shapes_a, shapes_b, autojunk=False).get_matching_blocks()
    gaps = [(on_a[i + k] - on_b[j + k]).ravel() for i, j, size in blocks for k in range(size)]
    return finite_or_zero(jnp.concatenate([jnp.zeros(1), *gaps]))


def _least_norm(
    change: Callable[[Values], Array], wanted: Array, spreads: Mapping[str, Array], steps: int
) -> Values:
    """Solve change(shift) = wanted by conjugate gradients, which find the least solution."""

    def scaled(units: Values) -> Values:
        return {label: units[label] * spread for label, spread in spreads.items()}

    def probe(phase: Array) -> Array:
        starts = itertools.accumulate((spread.size for spread in spreads.values()), initial=1)
        waves = {
            label: jnp.sin(phase * (start + jnp.arange(spread.size))).reshape(spread.shape)
            for start, (label, spread) in zip(starts, spreads.items(), strict=False)
        }
        return change(scaled(waves))

    # Anchors come in any units, so each is measured against how far the noise moves it.
    movement = jnp.abs(jax.vmap(probe)(jnp.array([1.0, 2.4, 4.1]))).sum(0)
    weights = finite_or_zero(1 / movement)

    def forward(units: Values) -> Array:
        return weights * change(scaled(units))

    backward = jax.linear_transpose(forward, dict(spreads))

    def solve(times: Callable[[Values], Values], target: Values, ridge: float = 0.0) -> Values:
        def ridged(units: Values) -> Values:
            return jax.tree.map(lambda y, x: y + ridge * x, times(units), units)

        return jax.scipy.sparse.linalg.cg(ridged, target, tol=1e-12, maxiter=steps)[0]

    # With more draws than anchors the system is singular, and a gradient may leave its range.
    return scaled(
        jax.lax.custom_linear_solve(
            lambda units: backward(forward(units))[0],
            backward(weights * wanted)[0],
            solve,
            partial(solve, ridge=1e-9),
            symmetric=True,
        )
    )

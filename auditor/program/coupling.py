"""Couples runs on the two datasets of a pair, and weighs them by their ratio of densities.

A site is either carried or shared. A carried site takes on a the value that it had on b, plus a
shift, and enters the weight. A shared site is drawn on each side from its own law, with the same
noise, and does not; nor does randomness outside the sites, which gets the same key.

Given the shared randomness, the shift is a constant or, in a training loop, a function of what was
drawn before the pass began. So the map of traces is one-to-one and keeps the base measure. Every
rule for a valid shift is in this file.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from auditor.program.alignment import Values, aligning_shift
from auditor.program.families import Finite, Shiftable
from auditor.program.flow import flows_of
from auditor.program.interpreter import NO_DERIVATIVE, compiled, finite_or_zero, interpret
from auditor.program.ir import Draw, Op, Program, Site, Step, Var, rewritten
from auditor.program.noise import expanded, unpack
from auditor.program.survey import is_slow_to_compile, one_pass, training_loops


class Carried(NamedTuple):
    """This describes one draw of a carried site, on both datasets."""

    site: Site
    params_on_a: list[Array]
    params_on_b: list[Array]
    shift: Array | None
    # Both runs took the draw's branch.
    is_drawn: Array
    log_ratio: Array


@lru_cache(maxsize=64)
def carried_sites(on_a: Program, on_b: Program, shares_hidden: bool = False) -> list[Site]:
    """List the sites of one shape on both sides that can be shifted, or whose law can differ.

    A finite site is hidden if it shows only through the probabilities of later finite sites.
    `shares_hidden` leaves such sites out. The later sites then make up for them, and whether that
    gives steadier weights depends on their noise.
    """

    def without_parameters(step: Op | Draw) -> list[Step]:
        if isinstance(step, Draw) and isinstance(step.site.family, Finite):
            return [replace(step, params=())]
        return [step]

    flows, others = flows_of(on_b), set(on_a.sites)
    if shares_hidden:
        showing = replace(on_b, steps=rewritten(on_b.steps, without_parameters)).pruned().sites
        others = {s for s in others if s in showing or not isinstance(s.family, Finite)}
    return [
        draw.site
        for draw in on_b.draws
        if draw.site in others
        and (isinstance(draw.site.family, Shiftable) or any(flows[var] for var in draw.params))
    ]


@lru_cache(maxsize=32)
def common_shifter(on_a: Program, on_b: Program, shares_hidden: bool) -> Callable[..., Any]:
    """Make a function of (a, b) that gives the shift of every run, or None if each has its own."""
    carried = carried_sites(on_a, on_b, shares_hidden)
    shares = (side.has_other_randomness or set(side.sites) - set(carried) for side in (on_a, on_b))
    if any(shares) or _matching_loops(on_a, on_b):
        return lambda a, b: None
    return compiled(
        lambda a, b: _shifts((on_a, on_b), (a, b), ({}, {}), None, carried, True),
        quick_compile=True,
    )


@lru_cache(maxsize=32)
def coupler(on_a: Program, on_b: Program, shares_hidden: bool) -> Callable[..., Any]:
    """Make a function that gives releases on b, releases on a, weights, and one run's shift.

    It takes the noise of a, the noise of b, a, b, and what `common_shifter` gives for them.
    """

    def batch(noise_a: Array, noise_b: Array, *others: Any) -> Any:
        *releases, log_weight, shifts = jax.vmap(
            lambda *run: coupled_run(on_a, on_b, *run, shares_hidden=shares_hidden),
            (1, 1, None, None, None),
            (1, 1, 0, 0),
        )(expanded(on_a, noise_a), expanded(on_b, noise_b), *others)
        # Dropping or capping a weight only lowers the bound.
        weights = jnp.where(jnp.isfinite(log_weight), jnp.exp(jnp.minimum(log_weight, 40.0)), 0.0)
        return *releases, weights, {label: shift[0] for label, shift in shifts.items()}

    return compiled(batch, quick_compile=is_slow_to_compile(on_b))


@lru_cache(maxsize=32)
def scorer(program: Program) -> Callable[..., Any]:
    """Make a function of (noise, b) that gives the releases on b, and each run's score.

    A run's score is the gradient of its log weight in a, at a = b.
    """

    def one(noise: Array, b: Array) -> Any:
        def log_weight(a: Array) -> Any:
            release, _, value, _ = coupled_run(
                program, program, noise, noise, [a], [b], cheapest=False
            )
            return value, release

        gradient, release = jax.jacfwd(log_weight, has_aux=True)(b)
        return release, finite_or_zero(gradient)

    def batch(noise: Array, b: Array) -> Any:
        return jax.vmap(one, (1, None), 1)(expanded(program, noise), b)

    return compiled(batch, quick_compile=True)


@lru_cache(maxsize=32)
def mean_scorer(program: Program) -> Callable[..., Any]:
    """Make a function of (noise, b, shares) that gives the scores' weighted sum, by column.

    It differentiates in reverse mode, so it suits a dataset of any size.
    """

    def mean_log_weight(
        a: Sequence[Array], noise: Array, b: Sequence[Array], shares: Array
    ) -> Array:
        each = jax.vmap(lambda z: coupled_run(program, program, z, z, a, b, cheapest=False)[2], 1)
        return jnp.where(shares > 0, each(expanded(program, noise)), 0.0) @ shares

    return compiled(
        lambda noise, b, shares: jax.grad(mean_log_weight, allow_int=True)(b, noise, b, shares),
        quick_compile=True,
    )


def coupled_run(
    on_a: Program,
    on_b: Program,
    column_a: Array,
    column_b: Array,
    a: Sequence[Array],
    b: Sequence[Array],
    shifts: Values | None = None,
    *,
    cheapest: bool = True,
    shares_hidden: bool = False,
    note: Callable[[Carried], Any] = lambda carried: carried.shift,
) -> Any:
    """Give the releases on b and on a, the log weight, and `note` of each carried draw.

    Guarantee: E_b[weight · f(release on a)] ≤ E_a[f(release)] for every f ≥ 0.
    Assumes: `shifts`, if given, does not depend on the noise.
    """
    (noise_a, key_a), (noise_b, key_b) = unpack(on_a, column_a), unpack(on_b, column_b)
    key = key_b if key_a is None else key_a
    carried = {site.label: site for site in carried_sites(on_a, on_b, shares_hidden)}

    matches = _matching_loops(on_a, on_b)
    if matches:
        shifts = {}
    elif shifts is None:
        # The shift is not shown the carried sites' noise, so it cannot depend on their values.
        shared_a, shared_b = (
            {label: values for label, values in noise.items() if label not in carried}
            for noise in (noise_a, noise_b)
        )
        shared = shared_a, shared_b
        shifts = _shifts((on_a, on_b), (a, b), shared, key, [*carried.values()], cheapest)
    else:
        shifts = {label: _valid(carried[label], shift) for label, shift in shifts.items()}

    def draw_on_b(site: Site, params: list[Array], taken: Array, noise: Array) -> Any:
        value = jnp.broadcast_to(site.family.sample(params, noise, site.shape), site.shape)
        return value, (value, params, taken) if site.label in carried else None

    def draw_on_a(site: Site, params: list[Array], taken: Array, given: Any) -> Any:
        noise, drawn_on_b, shift = given
        family, fresh = site.family, site.family.sample(params, noise, site.shape)
        if drawn_on_b is None:
            return fresh, (0.0, None)
        value, params_on_b, taken_on_b = drawn_on_b
        moved = value if shift is None else value + shift
        ratio = (family.log_density(params, moved) - family.log_density(params_on_b, value)).sum()
        ratio = jnp.where(family.is_valid(params) & family.is_valid(params_on_b), ratio, -jnp.inf)
        both = taken & taken_on_b  # A draw that only one side makes is shared.
        ratio = jnp.where(both, ratio, 0.0)
        noted = note(Carried(site, params, params_on_b, shift, both, ratio))
        return jnp.where(both, moved, fresh), (ratio, noted)

    def note_pass(place: int, known: Mapping[Var, Any], noise: Values) -> Any:
        if place not in matches.values():
            return noise, None
        loop = training_loops(on_b)[place]
        own = [*(carry.before for carry in loop.carries), *(read.part for read in loop.reads)]
        shared = {label: values for label, values in noise.items() if label not in carried}
        return noise, ({var: known[var] for var in own}, shared)

    def shift_pass(place: int, known: Mapping[Var, Any], given: dict[str, Any]) -> Any:
        """Choose a pass's shift from both runs' states as it starts, and no carried noise."""
        if place not in matches:
            return given, None
        passes = one_pass(on_a, place), one_pass(on_b, matches[place])
        state_b, shared_b = given[slot_of[place]][2]
        known_b = {**first.known, **state_b}
        starts = [known[var] for var in passes[0].data], [known_b[var] for var in passes[1].data]
        shared_a = {label: each[0] for label, each in given.items() if label not in carried}
        own = [site for site in passes[0].sites if site.label in carried]
        moves = _shifts(passes, starts, (shared_a, shared_b), key, own, cheapest=False)
        return {label: (*each[:2], moves.get(label)) for label, each in given.items()}, None

    first = interpret(on_b, b, key, noise_b, draw_on_b, on_pass=note_pass)
    # The states of b's loop take the slot of one site's shift, so a's loop reads them pass by pass.
    slot_of = {place: training_loops(on_a)[place].labels[0] for place in matches}
    states = {label: first.passes[matches[place]] for place, label in slot_of.items()}
    given = {
        label: (noise, first.records.get(label), (shifts | states).get(label))
        for label, noise in noise_a.items()
    }
    second = interpret(on_a, a, key, given, draw_on_a, on_pass=shift_pass)
    log_weight = sum((jnp.sum(ratio) for ratio, _ in second.records.values()), jnp.zeros(()))
    notes = {label: noted for label, (_, noted) in second.records.items() if noted is not None}
    return first.leaves, second.leaves, log_weight, notes


def _matching_loops(on_a: Program, on_b: Program) -> dict[int, int]:
    """Map the index of each of a's training loops to b's, if both draw in the same order."""

    def schedule(program: Program) -> list[Any]:
        loops = [
            (loop.length, loop.reverse, loop.labels) for loop in training_loops(program).values()
        ]
        return [[site.label for site in program.sites], loops]

    if schedule(on_a) != schedule(on_b):
        return {}
    return dict(zip(training_loops(on_a), training_loops(on_b), strict=True))


def _shifts(
    programs: tuple[Program, Program],
    datasets: tuple[Sequence[Array], Sequence[Array]],
    shared: tuple[Values, Values],
    key: Array | None,
    carried: Sequence[Site],
    cheapest: bool,
) -> Values:
    try:
        proposed = aligning_shift(programs, datasets, shared, key, carried, cheapest=cheapest)
    except NO_DERIVATIVE:
        return {}  # Leaving the noise unshifted is valid too.
    return {s.label: _valid(s, proposed[s.label]) for s in carried if s.label in proposed}


def _valid(site: Site, shift: Array) -> Array:
    """Make a shift finite, and whole for a discrete site."""
    shift = finite_or_zero(shift)
    assert isinstance(site.family, Shiftable)
    return jnp.round(shift) if site.family.is_discrete else shift

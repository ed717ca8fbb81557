"""Traces a model, for one shape of dataset, into a program whose draws are independent."""

import copy
import itertools
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers

from auditor.core import releases
from auditor.core.releases import Structure
from auditor.errors import blame, summary, user_location
from auditor.program.calling import refusal, refusing_host_randomness, run_model
from auditor.program.families import Finite, recognise, transformed_layers, unwrapped
from auditor.program.ir import Draw, Loop, Op, Program, Stacked, Step, Var, rewritten
from auditor.program.jaxprs import (
    MARK_PREFIX,
    Mark,
    calls_out,
    digest,
    evaluate,
    location_of,
    read_model,
)
from auditor.program.validation import recording_validation, with_validation
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order, map_columns

# No number is reused, since JAX may bring a marked call back from the cache of an earlier trace.
_MARK_NUMBERS = itertools.count()
# Up to here each draw is traced by itself, and so has sites and training loops of its own.
_MOST_UNROLLED_DRAWS = 12


class NotTraceable(Exception):
    """The model runs, but cannot be traced. The message gives the reason, to follow "because"."""

    def __init__(self, reason: str, *, batches: bool = True) -> None:
        super().__init__(reason)
        self.batches = batches


class EmptyPlate(Exception):
    """NumPyro has no plates of size 0. That is its limit, and not the mechanism's leak."""


def trace(setting: Setting, dataset: Dataset) -> Program | Structure:
    """Give the model's program, or the exception that it raises on every dataset of this shape."""
    if setting.draws > _MOST_UNROLLED_DRAWS:
        once = trace(replace(setting, draws=1), dataset)
        if isinstance(once, Structure):
            return once
        # A function that JAX has cached would give all of the draws the same noise.
        if not once.has_cached_site:
            return repeated(once, setting.draws, _structure_of_draws(setting, dataset))
    mechanism = setting.mechanism
    try:
        with refusing_host_randomness(mechanism.file) as watch:
            closed, marks, untrusted, structure, *_ = _traced(setting, dataset)
    except (Exception, SystemExit) as error:
        return failure(setting, dataset, error)
    if watch.tracing_error:
        raise caught(watch.tracing_error)
    if call := calls_out(closed):
        where = location_of(call, mechanism.file) or mechanism.location
        raise NotTraceable(f"{where} calls out of JAX", batches=False)
    again = _traced(setting, dataset)
    if digest(closed) != digest(again.closed):
        cause = f"{mechanism.name} uses a value that changes between calls, from outside NumPyro"
        raise refusal(cause, mechanism.location)
    program = read_model(closed, marks, structure, mechanism.file)
    program = replace(program, has_cached_site=again.was_cached, untrusted=untrusted)
    return with_validation(program, again.logit_checks)


def trace_with_checks(setting: Setting, dataset: Any) -> Program:
    """Trace a model that `trace` accepts, for columns of which only the types need be given.

    The program's results are the release's arrays, and then whether each parameter is valid.
    """
    traced = _traced(setting, dataset)
    program = read_model(traced.closed, traced.marks, traced.structure, setting.mechanism.file)
    kept = program.release[: len(program.release) - traced.logit_checks]
    return program.releasing(kept)


def caught(where: str) -> NotTraceable:
    """Make the error for a model that catches a tracing error, and so takes another path."""
    return NotTraceable(f"it catches the error that tracing raises at {where}")


def failure(setting: Setting, dataset: Dataset, error: BaseException) -> Structure:
    """Turn an error from tracing into the model's output, if a plain run raises it too."""
    if isinstance(error, NotTraceable):  # A combinator raised it, and does not know its line.
        raise NotTraceable(f"{setting.mechanism.location} {error}", batches=False) from error
    structure = as_output(setting, error)
    try:
        run_model(setting, map_columns(jnp.asarray, dataset), jax.random.key(0))
    except (Exception, SystemExit) as plain_error:
        if type(plain_error) is type(error):
            return structure
    where = structure.raised and structure.raised.error.location
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        raise NotTraceable(
            f"{where} uses Python control flow or NumPy on a traced value"
        ) from error
    raise NotTraceable(f"{where} raises {summary(error).rstrip('.')} when traced") from error


def refusal_of(setting: Setting, dataset: Dataset) -> Structure:
    """Give the error of a plain call, on a dataset that makes a site's parameters invalid."""
    try:
        run_model(setting, map_columns(jnp.asarray, dataset), jax.random.key(0))
    except ValueError as error:
        return as_output(setting, error)
    where = setting.mechanism.location
    raise NotTraceable(f"{where} catches the error that NumPyro raises for invalid parameters")


def as_output(setting: Setting, error: BaseException) -> Structure:
    """Turn an exception into an output, or raise it again if it says nothing about the data."""
    mechanism = setting.mechanism
    blamed = blame(error, mechanism.file, f"running {mechanism.name}", mechanism.location)
    if isinstance(error, releases.FAULTS):
        raise blamed from error
    if isinstance(error, AssertionError) and "size of plate should be positive" in str(error):
        raise EmptyPlate from error
    return releases.raised(error, blamed)


class _Traced(NamedTuple):
    closed: Any
    marks: dict[str, Mark]
    untrusted: dict[str | None, str]
    structure: Structure
    was_cached: bool
    logit_checks: int


def _traced(setting: Setting, dataset: Dataset) -> _Traced:
    marks: dict[str, Mark] = {}
    untrusted: dict[str | None, str] = {}
    found: list[tuple[Structure, int]] = []

    def model(key: jax.Array, data: Any) -> list[Any]:
        marks.clear()
        marking = handlers.substitute(substitute_fn=partial(_marked, setting, marks, untrusted))
        with marking, recording_validation() as checks:
            structure, arrays = releases.split(run_model(setting, in_order(data, dataset), key))
        found.append((structure, len(checks.logits_are_finite)))
        return [*arrays, *checks.are_valid, *checks.logits_are_finite]

    closed, _, was_cached = _freshly_traced(model, jax.eval_shape(jax.random.key, 0), dataset)
    structure, logit_checks = found[-1]
    return _Traced(closed, marks, untrusted, structure, was_cached, logit_checks)


def _freshly_traced(function: Callable[..., Any], *example: Any) -> tuple[Any, Any, bool]:
    """Give a function's jaxpr, its results' shapes, and whether JAX's cache had to be cleared.

    JAX caches the bodies of scans and jitted helpers. One that holds a site would be reused with
    the key of an earlier trace.
    """
    tracer = jax.make_jaxpr(function, return_shape=True)
    with suppress(jax.errors.UnexpectedTracerError):
        closed, shapes = tracer(*example)
        if not any(isinstance(value, jax.core.Tracer) for value in closed.consts):
            return closed, shapes, False
    jax.clear_caches()
    return *tracer(*example), True


def traced_once(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """Trace a function for these shapes, so that later calls do not run the user's code."""
    closed, shapes, _ = _freshly_traced(function, *example)
    structure = jax.tree.structure(shapes)
    return lambda *given: jax.tree.unflatten(structure, evaluate(closed, *jax.tree.leaves(given)))


def _no_density(distribution: Any) -> str:
    return f"and a {type(unwrapped(distribution)).__name__} has no trusted density"


def _marked(
    setting: Setting, marks: dict[str, Mark], untrusted: dict[str | None, str], site: dict[str, Any]
) -> Any:
    """Draw a site's value so that the jaxpr shows where the site is, if its density is trusted."""
    if site["type"] != "sample" or site["value"] is not None:
        return None
    stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    stack.reverse()
    layers = transformed_layers(site["fn"])
    known, where = recognise(layers[-1]), user_location(stack, setting.mechanism.file)
    if doubt := known[0].distrust_reason(known[1]) if known else _no_density(site["fn"]):
        untrusted[where] = f"is site {site['name']!r}, {doubt}"
        return None
    assert known is not None
    family, params = known

    def sample(key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Any:
        def draw(key: jax.Array, *_: Any) -> Any:
            return layers[-1].sample(key, sample_shape)

        draw.__name__ = f"{MARK_PREFIX}{next(_MARK_NUMBERS)}"
        value = jax.jit(draw)(key, *params)
        marks[draw.__name__] = Mark(
            str(site["name"]),
            family,
            family.outcomes(params) if isinstance(family, Finite) else None,
            where,
            tuple(jnp.shape(array) for array in (key, *params, value)),
        )
        return value

    key, shape = site["kwargs"]["rng_key"], site["kwargs"]["sample_shape"]
    if len(layers) == 1:
        return sample(key, shape)
    # NumPyro's own code applies the transforms, to copies whose base draws in the named call.
    copies = list(map(copy.copy, layers))
    for outer, inner in itertools.pairwise(copies):
        outer.base_dist = inner
    copies[-1].sample = sample
    return copies[0](rng_key=key, sample_shape=shape, sample_intermediates=True)[0]


def repeated(once: Program, draws: int, structure: Structure) -> Program:
    """Make the program that releases a list of so many runs of this one, in this structure."""
    types = dict(once.types)

    def like(var: Var, *leading: int) -> Var:
        types[len(types)] = jax.ShapeDtypeStruct(leading + types[var].shape, types[var].dtype)
        return len(types) - 1

    def in_loop(step: Op | Draw) -> list[Step]:
        if isinstance(step, Op):
            return [step]
        return [replace(step, site=replace(step.site, loops=(draws, *step.site.loops)))]

    key, keys = like(once.key), like(once.key, draws)
    splitting = Op("random_split", (key,), (keys,), lambda key: [jax.random.split(key, draws)])
    writes = tuple(Stacked(like(var, draws), var) for var in once.release)
    body = rewritten(once.steps, in_loop)
    loop = Loop(body, (), (Stacked(keys, once.key),), writes, draws, reverse=False)
    steps: list[Step] = [splitting, loop]
    release = [write.whole for write in writes]
    kinds = [types[var].dtype for var in release]
    # The entries must come draw by draw. Those of a single array already do.
    if len(release) > 1 and not any(kind.kind in "iu" and kind.itemsize == 8 for kind in kinds):
        width = sum(types[write.part].size for write in writes)
        types[joined := len(types)] = jax.ShapeDtypeStruct((draws, width), jnp.float64)
        steps.append(Op("stack", tuple(release), (joined,), _by_draw))
        release = [joined]
    elif len(release) > 1:  # A float would lose a wide integer's low bits.
        parts = [tuple(like(write.part) for _ in range(draws)) for write in writes]
        steps += [
            Op("unstack", (v,), own, jnp.unstack) for v, own in zip(release, parts, strict=True)
        ]
        release = [var for one_draw in zip(*parts, strict=True) for var in one_draw]
    return replace(
        once,
        steps=tuple(steps),
        types=types,
        key=key,
        release=tuple(release),
        structure=structure,
        digest=f"{draws} draws of {once.digest}",
    ).pruned()


def _structure_of_draws(setting: Setting, dataset: Dataset) -> Structure:
    structures: list[Structure] = []

    def model(key: jax.Array, data: Any) -> None:
        release = run_model(replace(setting, draws=1), in_order(data, dataset), key)
        structures.append(releases.split([release] * setting.draws)[0])

    _freshly_traced(model, jax.eval_shape(jax.random.key, 0), dataset)
    return structures[-1]


def _by_draw(*arrays: jax.Array) -> list[jax.Array]:
    """Join arrays into a matrix of floats with one row for each draw."""
    return [jnp.hstack([each.reshape(len(each), -1).astype(jnp.float64) for each in arrays])]

"""Traces a model, for one shape of dataset, into a Program.

Decides which draws are independent of all others, by following their random keys.

A key is fresh if it comes from the run's key along a path on which every key is used once, or is
divided into parts that do not overlap. A density describes a draw only if its key is fresh.
"""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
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
from auditor.program.families import Finite, recognise, unwrapped
from auditor.program.ir import Draw, Loop, Op, Program, Stacked, Step, Var, rewritten
from auditor.program.jaxprs import (
    MARK_PREFIX,
    Mark,
    calls_out,
    digest,
    evaluate,
    location_of,
    read_program,
)
from auditor.program.validation import recording_validation, with_validation
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order, map_columns

_KEEP_FRESH = ("random_split", "unstack", "squeeze", "reshape", "fork")


def trust_fresh_draws(program: Program) -> Program:
    """Detach draws on fresh keys from their keys, and turn the others into plain operations."""
    program = program.pruned()
    trusted = _Keys(program).fresh_draws(program.steps, {program.key})

    def settled(step: Op | Draw) -> list[Step]:
        if isinstance(step, Draw) and step.sampler:
            return [replace(step, key=None, sampler=None) if step in trusted else step.sampler]
        return [step]

    keyless = tuple(draw.site for draw in program.draws if draw not in trusted)
    return replace(program, steps=rewritten(program.steps, settled), keyless=keyless).pruned()


class _Keys:
    def __init__(self, program: Program) -> None:
        self._constants = program.constants
        self._users: dict[Var, list[Step | None]] = defaultdict(list)
        self._note_uses(program.steps, program.release)

    def _note_uses(self, steps: Sequence[Step], results: Sequence[Var]) -> set[Var]:
        """Returns the variables that these steps use and do not define."""
        used, defined = set(results), set()
        for var in results:
            self._users[var].append(None)
        for step in steps:
            if isinstance(step, Loop):
                ends = [c.after for c in step.carries] + [w.part for w in step.writes]
                own = {c.before for c in step.carries} | {r.part for r in step.reads}
                # Every pass uses an outer variable again, so the loop counts as one more user.
                inputs = [*self._note_uses(step.body, ends) - own]
                inputs += [c.initial for c in step.carries] + [r.whole for r in step.reads]
                defined |= {c.final for c in step.carries} | {w.whole for w in step.writes}
            else:
                inputs = list(step.inputs)
                defined.update(step.outputs)
            for var in inputs:
                self._users[var].append(step)
            used.update(inputs)
        return used - defined

    def fresh_draws(self, steps: Sequence[Step], fresh: set[Var]) -> set[Draw]:
        """Adds the fresh keys that these steps make to `fresh`."""
        draws: set[Draw] = set()
        for step in steps:
            if isinstance(step, Loop):
                draws |= self._fresh_draws_in_loop(step, fresh)
            elif isinstance(step, Draw):
                if self._is_spent_once(step.key, fresh):
                    draws.add(step)
            elif step.inputs and step.inputs[0] in fresh and self._keeps_fresh(step):
                fresh.update(step.outputs)
        return draws

    def _is_spent_once(self, key: Var | None, fresh: set[Var]) -> bool:
        return key is not None and key in fresh and len(self._users[key]) == 1

    def _keeps_fresh(self, op: Op) -> bool:
        users = self._users[op.inputs[0]]
        if op.name in _KEEP_FRESH:
            return len(users) == 1
        alike = [user for user in users if isinstance(user, Op) and user.name == op.name]
        if len(alike) < len(users):
            return False
        if op.name == "random_fold_in":
            salts = [self._constants.get(user.inputs[1]) for user in alike]
            scalars = {int(salt) for salt in salts if salt is not None and salt.shape == ()}
            return len(scalars) == len(salts)
        if op.name == "slice" and op.params["start_indices"]:
            spans = sorted(
                (u.params["start_indices"][0], u.params["limit_indices"][0]) for u in alike
            )
            return all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
        return False

    def _fresh_draws_in_loop(self, loop: Loop, fresh: set[Var]) -> set[Draw]:
        parts = {read.part for read in loop.reads if self._is_spent_once(read.whole, fresh)}
        carries = [carry for carry in loop.carries if self._is_spent_once(carry.initial, fresh)]
        while True:  # A carried key is fresh on every pass only if each pass hands on a fresh one.
            inside = parts | {carry.before for carry in carries}
            draws = self.fresh_draws(loop.body, inside)
            renewed = [carry for carry in carries if self._is_spent_once(carry.after, inside)]
            if renewed == carries:
                fresh.update(carry.final for carry in carries)
                return draws
            carries = renewed


# Never reused: JAX may bring a marked call back from the cache of an earlier trace.
_MARK_NUMBERS = itertools.count()
# Up to here each draw is traced by itself, and so has sites and training loops of its own.
_MOST_UNROLLED_DRAWS = 12


class NotTraceable(Exception):
    """The model runs, but not in this way. The message says why, to follow "because"."""

    def __init__(self, reason: str, *, batches: bool = True) -> None:
        super().__init__(reason)
        self.batches = batches


class EmptyPlate(Exception):
    """NumPyro has no plates of size 0. That is its limit, and not the mechanism's leak."""


def trace(setting: Setting, dataset: Dataset) -> Program | Structure:
    """The model's program, or the exception that it raises on every dataset of this shape."""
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
    program = trust_fresh_draws(read_program(closed, marks, structure))
    program = replace(program, has_cached_site=again.was_cached, untrusted=untrusted)
    return with_validation(program, again.logit_checks)


def _structure_of_draws(setting: Setting, dataset: Dataset) -> Structure:
    structures: list[Structure] = []

    def model(key: jax.Array, data: Any) -> None:
        release = run_model(replace(setting, draws=1), in_order(data, dataset), key)
        structures.append(releases.split([release] * setting.draws)[0])

    _freshly_traced(model, jax.eval_shape(jax.random.key, 0), dataset)
    return structures[-1]


def caught(where: str) -> NotTraceable:
    return NotTraceable(f"it catches the error that tracing raises at {where}")


def failure(setting: Setting, dataset: Dataset, error: BaseException) -> Structure:
    """The output of a model that raised `error` while traced, if a plain run raises it too."""
    if isinstance(error, NotTraceable):  # From a combinator, which does not know its line.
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
    """What a plain call raises, on a dataset that gives a distribution invalid parameters."""
    try:
        run_model(setting, map_columns(jnp.asarray, dataset), jax.random.key(0))
    except ValueError as error:
        return as_output(setting, error)
    where = setting.mechanism.location
    raise NotTraceable(f"{where} catches the error that NumPyro raises for invalid parameters")


def as_output(setting: Setting, error: BaseException) -> Structure:
    """An exception as an output. Those that say nothing about the data are raised again."""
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
    """The jaxpr of a function that calls a model, the shapes of its results, and if it was stale.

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
    """The same function for arguments of these shapes, which no longer calls the user's code."""
    closed, shapes, _ = _freshly_traced(function, *example)
    structure = jax.tree.structure(shapes)
    return lambda *given: jax.tree.unflatten(structure, evaluate(closed, *jax.tree.leaves(given)))


def _no_density(distribution: Any) -> str:
    return f"and a {type(unwrapped(distribution)).__name__} has no trusted density"


def _marked(
    setting: Setting, marks: dict[str, Mark], untrusted: dict[str | None, str], site: dict[str, Any]
) -> Any:
    """Draw a site's value inside a named call, so that the jaxpr shows where the site is."""
    if site["type"] != "sample" or site["value"] is not None:
        return None
    stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    stack.reverse()
    known, where = recognise(site["fn"]), user_location(stack, setting.mechanism.file)
    if doubt := known[0].doubt(known[1]) if known else _no_density(site["fn"]):
        untrusted[where] = f"is site {site['name']!r}, {doubt}"
        return None
    assert known is not None
    (family, params), key = known, site["kwargs"]["rng_key"]

    def draw(key: jax.Array, *_: Any) -> Any:
        return site["fn"].sample(key, site["kwargs"]["sample_shape"])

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


def _by_draw(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.hstack([each.reshape(len(each), -1).astype(jnp.float64) for each in arrays])]


def repeated(once: Program, draws: int, structure: Structure) -> Program:
    """The program that releases a list of so many runs of this one, in this form."""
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
    # The entries must come draw by draw. One array's do already.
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

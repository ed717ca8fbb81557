"""Traces a model, for one shape of dataset, into a Program."""

import itertools
import traceback
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers

from auditor.errors import blame, summary, user_location
from auditor.runtime import releases
from auditor.runtime.families import Finite, recognise
from auditor.runtime.host_randomness import refusal, refusing_host_randomness
from auditor.runtime.jaxprs import MARK_PREFIX, Mark, calls_out, digest, read_program
from auditor.runtime.keys import trust_fresh_draws
from auditor.runtime.model import run_model
from auditor.runtime.program import Program
from auditor.runtime.releases import Form
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, map_columns

# Never reused: JAX may bring a marked call back from the cache of an earlier trace.
_MARK_NUMBERS = itertools.count()


class NotTraceable(Exception):
    """The model runs, but not in this way. The message says why, to follow "because"."""

    def __init__(self, reason: str, *, batches: bool = True) -> None:
        super().__init__(reason)
        self.batches = batches


class EmptyPlate(Exception):
    """NumPyro has no plates of size 0. That is its limit, and not the mechanism's leak."""


def trace(setting: Setting, dataset: Dataset) -> Program | Form:
    """The model's program, or the exception that it raises on every dataset of this shape."""
    mechanism = setting.mechanism
    try:
        with refusing_host_randomness(mechanism.file) as watch:
            closed, marks, form = _traced(setting, dataset)
    except (Exception, SystemExit) as error:
        return failure(setting, dataset, error)
    if watch.met_tracing_error:
        raise NotTraceable("it catches the errors that tracing raises")
    if calls_out(closed):
        raise NotTraceable("it calls out of JAX", batches=False)
    if digest(closed) != digest(_traced(setting, dataset)[0]):
        cause = f"{mechanism.name} uses a value that changes between calls, from outside NumPyro"
        raise refusal(cause, mechanism.location)
    return trust_fresh_draws(read_program(closed, marks, form))


def failure(setting: Setting, dataset: Dataset, error: BaseException) -> Form:
    """The output of a model that raised `error` while traced, if a plain run raises it too."""
    form = as_output(setting, error)
    try:
        run_model(setting, map_columns(jnp.asarray, dataset), jax.random.key(0))
    except (Exception, SystemExit) as plain_error:
        if type(plain_error) is type(error):
            return form
    where = form.raised and form.raised.error.location
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        raise NotTraceable(
            f"{where} uses Python control flow or NumPy on a traced value"
        ) from error
    raise NotTraceable(f"{where} raises {summary(error).rstrip('.')} when traced") from error


def as_output(setting: Setting, error: BaseException) -> Form:
    """An exception as an output. Those that say nothing about the data are raised again."""
    mechanism = setting.mechanism
    blamed = blame(error, mechanism.file, f"running {mechanism.name}", mechanism.location)
    if isinstance(error, releases.FAULTS):
        raise blamed from error
    if isinstance(error, AssertionError) and "size of plate should be positive" in str(error):
        raise EmptyPlate from error
    return releases.raised(error, blamed)


def _traced(setting: Setting, dataset: Dataset) -> tuple[Any, dict[str, Mark], Form]:
    marks: dict[str, Mark] = {}
    forms: list[Form] = []

    def model(key: jax.Array, data: Any) -> list[Any]:
        data = {name: data[name] for name in dataset} if isinstance(dataset, dict) else data
        with handlers.substitute(substitute_fn=lambda site: _marked(site, marks, setting)):
            form, arrays = releases.split(run_model(setting, data, key))
        forms.append(form)
        return arrays

    key = jax.eval_shape(jax.random.key, 0)
    # JAX caches the bodies of scans and jitted helpers. One that holds a site would be reused
    # with the key of an earlier trace.
    try:
        closed = jax.make_jaxpr(model)(key, dataset)
        is_stale = any(isinstance(value, jax.core.Tracer) for value in closed.consts)
    except jax.errors.UnexpectedTracerError:
        is_stale = True
    if is_stale:
        jax.clear_caches()
        marks.clear()
        closed = jax.make_jaxpr(model)(key, dataset)
    return closed, marks, forms[-1]


def _marked(site: dict[str, Any], marks: dict[str, Mark], setting: Setting) -> Any:
    """Draw a site's value inside a named call, so that the jaxpr shows where the site is."""
    if site["type"] != "sample" or site["value"] is not None:
        return None
    known = recognise(site["fn"])
    if known is None:
        return None
    (family, params), key = known, site["kwargs"]["rng_key"]

    def draw(key: jax.Array, *_: Any) -> Any:
        return site["fn"].sample(key, site["kwargs"]["sample_shape"])

    draw.__name__ = f"{MARK_PREFIX}{next(_MARK_NUMBERS)}"
    value = jax.jit(draw)(key, *params)
    stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    stack.reverse()
    marks[draw.__name__] = Mark(
        str(site["name"]),
        family,
        family.outcomes(params) if isinstance(family, Finite) else None,
        user_location(stack, setting.mechanism.file),
        tuple(jnp.shape(array) for array in (key, *params, value)),
    )
    return value

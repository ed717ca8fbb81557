"""Traces a NumPyro model that observes data into pure functions, for one shape of dataset.

The functions give the terms of the log density, the constraining transform and the release. They
take the latents as two flat vectors: the continuous values, and the discrete ones as floats.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.util import sum_rightmost
from numpyro.primitives import Messenger

from auditor.core import releases
from auditor.core.releases import Structure
from auditor.errors import AuditError, blame
from auditor.program.calling import refusal, refusing_host_randomness, release_of
from auditor.program.enumeration import MAX_TRACES
from auditor.program.families import Finite, Shape, recognise, unwrapped
from auditor.program.ir import Program, all_steps
from auditor.program.jaxprs import calls_out, digest, digest_of_program, evaluate, read_program
from auditor.program.tracing import as_output
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order, signature

Site = dict[str, Any]

_SITE_TYPES = ("sample", "deterministic")
_PROBE = "_dpaudit_jacobian_"


@dataclass(frozen=True)
class Latent:
    """A latent sample site has a name, a shape, and a continuous or discrete support."""

    name: str
    shape: Shape
    # This is a continuous site's shape in unconstrained space.
    free_shape: Shape = (0,)
    is_unconstrained: bool = False
    is_positive: bool = False
    # Each entry of a discrete site takes one of these values.
    outcomes: range | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _NoOtherRandomness(Messenger):
    """This handler refuses subsampling and raw keys, which would make the density random."""

    def process_message(self, msg: Site) -> None:
        is_subsample = msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0])
        if msg["type"] == "prng_key" or is_subsample:
            cause = "subsamples a plate" if is_subsample else "takes a random key"
            raise AuditError(
                f"this model observes data and also {cause}, "
                "so it has no one posterior. Remove subsample_size, prng_key() or a key argument."
            )


def run_with(
    setting: Setting, dataset: Any, value_of: Callable[[Site], Any]
) -> tuple[Any, dict[str, Site]]:
    """Run the model on given latents, and return its result and its sample and deterministic sites.

    NumPyro's inference adds a constrained latent's log Jacobian as a factor, which the handlers
    around the site then scale or mask. Where they would, the site gets a `jacobian_weight`.
    """

    def substituted(site: Site) -> Any:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if _has_jacobian(site["fn"].support):
            probe = dist.Unit(jnp.ones(site["fn"].batch_shape))
            nothing = jnp.zeros(probe.shape())
            numpyro.sample(_PROBE + site["name"], probe, obs=nothing, infer={_PROBE: site["name"]})
        return value_of(site)

    with handlers.trace() as sites, handlers.substitute(substitute_fn=substituted):  # noqa: SIM117
        with _NoOtherRandomness():
            returned = setting.call(dataset)
    found = {name: site for name, site in sites.items() if site["type"] in _SITE_TYPES}
    for probe in [found.pop(name) for name in [*found] if _PROBE in found[name].get("infer", ())]:
        is_weighed = probe["scale"] is not None or _is_masked(probe["fn"])
        if is_weighed and probe["infer"][_PROBE] in found:
            found[probe["infer"][_PROBE]]["jacobian_weight"] = log_terms(probe, None)
    return returned, found


def any_value(site: Site) -> Array:
    """Return some value in a latent site's support."""
    shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
    if site["fn"].support.is_discrete:
        return jnp.full(shape, _outcomes(site).start)
    transform = _transform(site)
    return transform(jnp.zeros(transform.inverse_shape(shape)))


def latents_of(sites: Mapping[str, Site]) -> list[Latent]:
    """Return the latent sites, with the continuous ones first."""
    found = []
    for name, site in sites.items():
        if site["type"] == "sample" and not site["is_observed"]:
            shape, support = jnp.shape(site["value"]), site["fn"].support
            if support.is_discrete:
                found.append(Latent(name, shape, outcomes=_outcomes(site)))
            else:
                each = getattr(support, "base_constraint", support)
                free_shape = _transform(site).inverse_shape(shape)
                found.append(
                    Latent(name, shape, free_shape, each == constraints.real, _is_positive(each))
                )
    return sorted(found, key=lambda latent: latent.outcomes is not None)


def every_choice(latents: Sequence[Latent]) -> np.ndarray:
    """Return a row for each joint outcome of the discrete latents."""
    ranges = [each.outcomes or range(1) for each in latents for _ in range(each.size)]
    if sum(math.log2(len(each)) for each in ranges) > math.log2(MAX_TRACES) + 1e-9:
        raise AuditError(
            f"its latents are all discrete, with more than {MAX_TRACES:,} outcomes together. "
            "Audit a smaller instance."
        )
    return np.stack(np.meshgrid(*ranges, indexing="ij"), -1).reshape(-1, len(ranges))


def split_by_site(vector: Any, shapes: dict[str, Shape]) -> dict[str, Any]:
    """Split the last axis of a flat vector into named arrays of the given shapes."""
    ends = itertools.accumulate(map(math.prod, shapes.values()), initial=0)
    return {
        name: vector[..., start:end].reshape(vector.shape[:-1] + shape)
        for (name, shape), (start, end) in zip(
            shapes.items(), itertools.pairwise(ends), strict=True
        )
    }


def log_terms(site: Site, rounding: float | None) -> Array:
    """Return a site's terms of the log density that NumPyro's inference would use.

    Outside its support a latent gets −inf, and an observation whatever its `log_prob` says.
    NumPyro clamps probabilities away from 0, which suits continuous latents. With `rounding`,
    finite families get their true masses instead, rounded up by that much.
    """
    value = jnp.asarray(site["value"])
    terms = _log_prob(site["fn"], value, rounding, site["is_observed"])
    terms = terms if site["scale"] is None else site["scale"] * terms
    if "jacobian_weight" not in site:
        return terms
    transform = _transform(site)
    each = transform.log_abs_det_jacobian(transform.inv(value), value)
    summed = sum_rightmost(each, each.ndim - value.ndim + site["fn"].event_dim)
    is_inside = site["fn"].support(value)
    return jnp.where(is_inside, terms + (site["jacobian_weight"] - 1) * summed, -jnp.inf)


def _log_prob(law: Any, value: Array, rounding: float | None, is_observed: bool) -> Array:
    if type(law) is dist.MaskedDistribution:
        mask = jnp.asarray(law._mask)
        if law._mask is not False:  # A masked-out value may be NaN, which would spoil gradients.
            kept = mask.reshape(mask.shape + (1,) * law.event_dim)
            value = jnp.where(kept, value, law.support.feasible_like(value))
        return jnp.where(mask, _log_prob(law.base_dist, value, rounding, is_observed), 0.0)
    if type(law) is dist.Independent:
        axes = tuple(range(-law.reinterpreted_batch_ndims, 0))
        return _log_prob(law.base_dist, value, rounding, is_observed).sum(axes)
    if type(law) is dist.ExpandedDistribution:
        terms = _log_prob(law.base_dist, value, rounding, is_observed)
        return jnp.broadcast_to(terms, jnp.broadcast_shapes(terms.shape, law.batch_shape))
    if isinstance(law, dist.Unit) or constraints.is_dependent(law.support):
        return law.log_prob(value)
    known = recognise(law) if rounding is not None else None
    if known and isinstance(known[0], Finite):
        params = [jnp.asarray(param, float) for param in known[1]]
        spread = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, law.batch_shape))
        terms = known[0].log_mass(params, spread, rounding or 0.0)
    else:
        terms = law.log_prob(value)
    is_unchecked = is_observed and not law._validate_args
    return jnp.where(law.support(value), terms, law.log_prob(value) if is_unchecked else -jnp.inf)


def _constrained(site: Site, free: Array) -> Array:
    """Map unconstrained values to the site's support, taking one step's part inside a `scan`."""
    transform, step = _transform(site), site["infer"].get("_scan_current_index")
    is_series = step is not None and free.ndim > len(transform.inverse_shape(site["fn"].shape()))
    return transform(free[step] if is_series else free)


def _log_jacobian(site: Site, free: Array) -> Array:
    return jnp.sum(_transform(site).log_abs_det_jacobian(free, site["value"]))


def _is_positive(support: Any) -> bool:
    bound = getattr(support, "lower_bound", None)
    return support == constraints.simplex or (isinstance(bound, int | float) and bound >= 0)


def _has_jacobian(support: Any) -> bool:
    return (
        not support.is_discrete and getattr(support, "base_constraint", support) != constraints.real
    )


def _is_masked(law: Any) -> bool:
    is_wrapped = type(law) is dist.ExpandedDistribution and _is_masked(law.base_dist)
    return is_wrapped or type(law) is dist.MaskedDistribution


def _transform(site: Site) -> Any:
    try:
        if not isinstance(unwrapped(site["fn"]), dist.Delta):
            return dist.biject_to(site["fn"].support)
    except NotImplementedError:
        pass
    raise AuditError(
        f"latent site {site['name']!r} has no density on unconstrained numbers, so its posterior "
        "cannot be computed. Write it as a function of other latents, with numpyro.deterministic."
    )


def _outcomes(site: Site) -> range:
    law, known = unwrapped(site["fn"]), recognise(site["fn"])
    outcomes = known[0].outcomes(known[1]) if known and isinstance(known[0], Finite) else None
    if outcomes is None and not known and law.has_enumerate_support:
        outcomes = _enumerated_support(law)
    if outcomes is None:
        raise AuditError(
            f"latent site {site['name']!r} is discrete, and its values cannot be listed. Give it "
            "a fixed range of consecutive whole numbers, as Categorical and DiscreteUniform have."
        )
    return outcomes


def _enumerated_support(law: Any) -> range | None:
    """Return `enumerate_support` as a range, or None if it is traced or is not a range."""
    with jax.ensure_compile_time_eval():
        support = law.enumerate_support(expand=False)
    if isinstance(support, jax.core.Tracer) or law.event_shape:
        return None
    values = np.unique(support)
    outcomes = range(int(values[0]), int(values[0]) + values.size)
    return outcomes if np.array_equal(values, outcomes) else None


class TracedFunction:
    """This is a function of (vector, discrete values, dataset) that calls no user code."""

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        self.closed, self.shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def __call__(self, *arguments: Any) -> Any:
        outputs = evaluate(self.closed, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)

    @cached_property
    def program(self) -> Program:
        """Return it as a program, with the vector as `key` and the other arguments as `data`."""
        return read_program(self.closed, {}, Structure("")).pruned()

    @cached_property
    def cost(self) -> int:
        """Estimate the work of one evaluation by its largest array, times that array's passes."""
        program = self.program
        steps = (
            (passes, (*step.inputs, *step.outputs)) for step, passes in all_steps(program.steps)
        )
        return 8 + max((n * max(map(program.size_of, used)) for n, used in steps), default=0)

    @cached_property
    def digest_without_data(self) -> str | None:
        """Return a digest that ignores the data's shape, or None if the data are read."""
        return None if self.reads_data else digest_of_program(self.program)

    @cached_property
    def reads_discrete(self) -> bool:
        return self.program.reads(self.program.data[0])

    @cached_property
    def reads_data(self) -> bool:
        return any(map(self.program.reads, self.program.data[1:]))


class Model:
    """A model holds the traced density, constraint and release for one shape of dataset.

    Models that trace alike are equal, so that one traced again is not compiled again. The
    constructor raises EmptyPlate, or an AuditError if there is no posterior to compute.
    """

    def __init__(self, setting: Setting, dataset: Dataset) -> None:
        self._setting, self.example = setting, dataset
        mechanism = setting.mechanism
        try:
            with refusing_host_randomness(mechanism.file):
                jax.eval_shape(self._discover, dataset)
            self.continuous = [each for each in self.latents if each.outcomes is None]
            self.discrete = [each for each in self.latents if each.outcomes is not None]
            self.dimension = sum(math.prod(each.free_shape) for each in self.continuous)
            self.width = sum(each.size for each in self.continuous)
            self.first_outcomes = np.array(
                [
                    each.outcomes[0]
                    for each in self.discrete
                    if each.outcomes
                    for _ in range(each.size)
                ],
                float,
            )
            self.terms, again = (self.traced_terms([None]) for _ in range(2))
            self.constrain = self._traced(self._constrain, self.dimension)
            self.release = self._traced(self._release, self.width)
        except (Exception, SystemExit) as error:
            raise self._explained(error) from error
        if calls_out(self.terms.closed):
            raise AuditError(
                "a posterior model cannot call out of JAX. Write its density in jax.numpy.",
                mechanism.location,
            )
        if digest(self.terms.closed) != digest(again.closed):
            cause = f"{mechanism.name} uses a value that changes between calls"
            raise refusal(cause, mechanism.location)
        traced = (self.terms, self.constrain, self.release)
        digests = [digest(each.closed) for each in traced]
        self._identity = repr(
            (digests, self.latents, self.structure, self.template, signature(dataset))
        )

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._identity == other._identity

    def traced_terms(self, roundings: Sequence[float | None]) -> TracedFunction:
        """Trace the terms of the log prior, and then those of the log likelihood.

        Each term takes the next of `roundings`, which repeat, as in `log_terms`.
        """
        return self._traced(partial(self._terms, roundings), self.width)

    def traced_with_release(self) -> Program:
        """Trace a program that returns the release's arrays, and then the exact terms."""
        return self._traced(
            lambda *given: (self._release(*given), self._terms([0.0], *given)), self.width
        ).program

    def named(self, continuous: Any, discrete: Any) -> dict[str, Any]:
        """Split the two flat vectors into values by site name, keeping any leading axes."""
        return split_by_site(
            continuous, {each.name: each.shape for each in self.continuous}
        ) | split_by_site(discrete.astype(int), {each.name: each.shape for each in self.discrete})

    def _traced(self, function: Callable[..., Any], size: int) -> TracedFunction:
        return TracedFunction(function, np.zeros(size), self.first_outcomes, self.example)

    def _run(self, data: Any, value_of: Callable[[Site], Any]) -> Any:
        return run_with(self._setting, in_order(data, self.example), value_of)

    def _discover(self, data: Any) -> None:
        """Find the latent sites, and refuse a model that has none or returns its observed data."""
        returned, found = self._run(data, any_value)
        self.latents = latents_of(found)
        self.tempered = [name for name, site in found.items() if "jacobian_weight" in site]
        if not self.latents:
            raise AuditError(
                "this model observes data, but has no latent site to draw. Add a prior."
            )
        leaves = [] if self._setting.mechanism.release else jax.tree.leaves(returned)
        for name, site in found.items():
            if site["type"] == "sample" and site["is_observed"]:  # noqa: SIM102
                if any(leaf is site["value"] for leaf in leaves):
                    raise AuditError(
                        f"the model returns its observed site {name!r}, which is the private data "
                        f"itself. Say what is released, as in release={self.latents[0].name!r}."
                    )

    def _terms(
        self, roundings: Sequence[float | None], continuous: Array, discrete: Array, data: Any
    ) -> Any:
        values = self.named(continuous, discrete)
        found = self._run(data, lambda site: values[site["name"]])[1].values()
        drawn = [site for site in found if site["type"] == "sample"]
        each = itertools.cycle(roundings)
        return tuple(
            [log_terms(site, next(each)) for site in drawn if site["is_observed"] == kind]
            for kind in (False, True)
        )

    def _constrain(self, free: Array, discrete: Array, data: Any) -> tuple[Array, Array]:
        parts = split_by_site(free, {each.name: each.free_shape for each in self.continuous})
        given = self.named(jnp.zeros(self.width), discrete)

        def value_of(site: Site) -> Array:
            name = site["name"]
            return _constrained(site, parts[name]) if name in parts else given[name]

        found = self._run(data, value_of)[1]
        values = [jnp.ravel(found[name]["value"]) for name in parts]
        total = sum((_log_jacobian(found[name], parts[name]) for name in parts), 0.0)
        return jnp.concatenate([jnp.zeros(0), *values]), jnp.asarray(total, float)

    def _release(self, continuous: Array, discrete: Array, data: Any) -> list[Array]:
        values = self.named(continuous, discrete)
        returned, found = self._run(data, lambda site: values[site["name"]])
        drawn = {name: [site["value"]] for name, site in found.items()}
        release = release_of(self._setting, returned, drawn, [each.name for each in self.latents])
        self.structure, arrays = releases.split(release)
        self.template = releases.template_of(release)
        return [jnp.ravel(array) for array in arrays]

    def _explained(self, error: BaseException) -> AuditError:
        mechanism = self._setting.mechanism
        structure = as_output(self._setting, error)
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            return AuditError(
                f"a posterior model must compile, but this line raises {type(error).__name__}. "
                "Use jnp.where in place of `if`, jax.numpy in place of NumPy, and parameters for "
                "sizes.",
                structure.raised and structure.raised.error.location,
            )
        return blame(error, mechanism.file, f"running {mechanism.name}", mechanism.location)

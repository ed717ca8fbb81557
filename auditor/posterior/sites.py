"""Runs a NumPyro model on given latents, and reads each site as NumPyro's inference would."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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

from auditor.errors import AuditError
from auditor.program.enumeration import MAX_TRACES
from auditor.program.families import Finite, Shape, recognise, unwrapped
from auditor.spec.cases import Setting

Site = dict[str, Any]

_SITE_TYPES = ("sample", "deterministic")
_PROBE = "_dpaudit_jacobian_"
_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)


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
        return site["fn"].support.feasible_like(jnp.zeros(shape, int))
    transform = bijection_of(site)
    return transform(jnp.zeros(transform.inverse_shape(shape)))


def listed_value(site: Site) -> Array:
    """Do as `any_value`, but refuse at its own line a discrete site that cannot be summed out."""
    if site["fn"].support.is_discrete:
        return jnp.full(jnp.shape(any_value(site)), _outcomes(site).start)
    return any_value(site)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_in_scan(site: Site) -> bool:
    """Tell whether a site, as a handler sees it while the model runs, is one step of a `scan`."""
    return site["infer"].get("_scan_current_index") is not None


def is_normalised(site: Site) -> bool:
    """Tell whether a latent site's term is a density that integrates to 1, and can be sampled."""
    is_improper = isinstance(unwrapped(site["fn"]), dist.ImproperUniform)
    return site["scale"] is None and not (is_improper or _is_masked(site["fn"]))


def spread_of(site: Site) -> Array | None:
    """Return the scale, or Cholesky factor, of a latent from a location-scale family."""
    law = unwrapped(site["fn"])
    if type(law) in _LOCATION_SCALE:
        return law.scale
    return law.scale_tril if type(law) is dist.MultivariateNormal else None


def centred(site: Site, standard: Array) -> tuple[Array, Array]:
    """Shift and scale a standard value by a site's own parameters, and give the log Jacobian."""
    law, spread = unwrapped(site["fn"]), spread_of(site)
    assert spread is not None
    if type(law) is dist.MultivariateNormal:
        offset, spread = (spread @ standard[..., None])[..., 0], jnp.diagonal(spread, 0, -2, -1)
    else:
        offset = spread * standard
    return law.loc + offset, jnp.broadcast_to(jnp.log(jnp.abs(spread)), standard.shape).sum()


def latents_of(sites: Mapping[str, Site]) -> list[Latent]:
    """Return the latent sites, with the continuous ones first."""
    found = []
    for name, site in sites.items():
        if is_latent(site):
            shape, support = jnp.shape(site["value"]), site["fn"].support
            if support.is_discrete:
                found.append(Latent(name, shape, outcomes=_outcomes(site)))
            else:
                each = getattr(support, "base_constraint", support)
                free_shape = bijection_of(site).inverse_shape(shape)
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
    transform = bijection_of(site)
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


def constrained(site: Site, free: Array) -> Array:
    """Map unconstrained values to the site's support, taking one step's part inside a `scan`."""
    transform, step = bijection_of(site), site["infer"].get("_scan_current_index")
    is_series = step is not None and free.ndim > len(transform.inverse_shape(site["fn"].shape()))
    return transform(free[step] if is_series else free)


def log_jacobian(site: Site, free: Array) -> Array:
    return bijection_of(site).log_abs_det_jacobian(free, site["value"])


def _is_positive(support: Any) -> bool:
    bound = getattr(support, "lower_bound", None)
    return support == constraints.simplex or (isinstance(bound, int | float) and bound >= 0)


def _has_jacobian(support: Any) -> bool:
    return (
        not support.is_discrete and getattr(support, "base_constraint", support) != constraints.real
    )


def _is_masked(law: Any) -> bool:
    is_wrapped = type(law) in (dist.ExpandedDistribution, dist.Independent)
    is_wrapped = is_wrapped and _is_masked(law.base_dist)
    return is_wrapped or type(law) is dist.MaskedDistribution


def bijection_of(site: Site) -> Any:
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

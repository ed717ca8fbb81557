"""Traces a NumPyro model that observes data into pure functions, for one shape of dataset.

The functions give the terms of the log density, the constraining transform and the release. They
take the latents as two flat vectors: the continuous values, and the discrete ones as floats.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.core import releases
from auditor.core.releases import Structure
from auditor.errors import AuditError, blame
from auditor.posterior.graph import SiteGraph
from auditor.posterior.sites import (
    Site,
    any_value,
    bijection_of,
    centred,
    constrained,
    latents_of,
    listed_value,
    log_jacobian,
    log_terms,
    run_with,
    split_by_site,
)
from auditor.program.calling import refusal, refusing_host_randomness, release_of
from auditor.program.ir import Program, all_steps
from auditor.program.jaxprs import calls_out, digest, digest_of_program, evaluate, read_program
from auditor.program.tracing import as_output
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order, signature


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

    Sites that no observation depends on are `left_out` of the posterior, unless the release needs
    them there. If the release is just some of them, as predictive data are, they are `published`
    and `release` gives the latents that they are drawn from. Without `separates`, such sites stay.

    Models that trace alike are equal, so that one traced again is not compiled again. The
    constructor raises EmptyPlate, or an AuditError if there is no posterior to compute.
    """

    # An evaluation takes about this many times the work that the size of its arrays suggests.
    effort = 1

    def __init__(
        self, setting: Setting, dataset: Dataset, *, separates: bool, is_summarised: bool
    ) -> None:
        self.setting, self.example = setting, dataset
        mechanism = setting.mechanism
        try:
            with refusing_host_randomness(mechanism.file):
                self.graph = SiteGraph(setting, dataset)
            self.left_out, self.published = self.graph.downstream(separates=separates)
            # What `release` gives is then not published itself, but only something drawn from it.
            self.is_indirect = is_summarised or bool(self.published)
            self._trace()
            again = self.traced_terms([None])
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

    def _trace(self) -> None:
        """Find the latents that are not left out, and trace the functions of them."""
        jax.eval_shape(self._discover, self.example)
        self.continuous = [each for each in self.latents if each.outcomes is None]
        self.discrete = [each for each in self.latents if each.outcomes is not None]
        self.dimension = sum(math.prod(each.free_shape) for each in self.continuous)
        self.width = sum(each.size for each in self.continuous)
        self.first_outcomes = np.array(
            [each.outcomes[0] for each in self.discrete if each.outcomes for _ in range(each.size)],
            float,
        )
        self.terms = self.traced_terms([None])
        self.constrain = self._traced(self._constrain, self.dimension)
        self.release = self._traced(self._release, self.width)
        digests = [digest(each.closed) for each in (self.terms, self.constrain, self.release)]
        whole = self.graph.digest if self.continuous else None
        form = self.latents, self.structure, self.template, self.is_indirect
        self._identity = repr((digests, whole, form, signature(self.example)))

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

    @property
    def free_shapes(self) -> dict[str, tuple[int, ...]]:
        return {each.name: each.free_shape for each in self.continuous}

    @cached_property
    def second_stage(self) -> str | None:
        """Return a digest of how the `published` sites are drawn, if there are any."""
        return self.graph.law_of(self.published) if self.published else None

    @property
    def funnels(self) -> list[str]:
        """Name the latents whose scale is learned, and which are drawn in the centred form."""
        return [name for name in self.free_shapes if name in self.graph.learned_scales]

    def traced_inverse(self) -> TracedFunction:
        """Trace the inverse of `constrain`, without its Jacobian."""

        def inverse(continuous: Array, discrete: Array, data: Any) -> Array:
            values = self.named(continuous, discrete)
            found = self.run(data, lambda site: values[site["name"]])[1]
            parts = (bijection_of(found[name]).inv(values[name]) for name in self.free_shapes)
            return jnp.concatenate([jnp.ravel(part) for part in parts])

        return self._traced(inverse, self.width)

    def traced_centring(self) -> TracedFunction:
        """Trace the map from the funnels' non-centred form to the free point, with its Jacobian."""

        def centring(point: Array, discrete: Array, data: Any) -> tuple[Array, Array]:
            parts = split_by_site(point, self.free_shapes)
            given, volumes = self.named(jnp.zeros(self.width), discrete), []

            def value_of(site: Site) -> Array:
                name = site["name"]
                if name in self.funnels:
                    parts[name], volume = centred(site, parts[name])
                    volumes.append(volume)
                return constrained(site, parts[name]) if name in parts else given[name]

            self.run(data, value_of)
            return jnp.concatenate([*map(jnp.ravel, parts.values())]), jnp.sum(jnp.array(volumes))

        return self._traced(centring, self.dimension)

    def _traced(self, function: Callable[..., Any], size: int) -> TracedFunction:
        return TracedFunction(function, np.zeros(size), self.first_outcomes, self.example)

    def run(self, data: Any, value_of: Callable[[Site], Any]) -> Any:
        """Run the model on the latents of `value_of`, and any values for the sites left out."""
        return self.run_whole(
            data, lambda site: (any_value if site["name"] in self.left_out else value_of)(site)
        )

    def run_whole(self, data: Any, value_of: Callable[[Site], Any]) -> Any:
        return run_with(self.setting, in_order(data, self.example), value_of)

    def _discover(self, data: Any) -> None:
        """Find the latent sites, and refuse a model that has none or returns its observed data."""
        returned, found = self.run(data, listed_value)
        self.latents = latents_of({k: v for k, v in found.items() if k not in self.left_out})
        self.tempered = [name for name, site in found.items() if "jacobian_weight" in site]
        if not self.latents:
            raise AuditError(
                "this model observes data, but has no latent site to draw. Add a prior."
            )
        leaves = [] if self.setting.mechanism.release else jax.tree.leaves(returned)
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
        found = self.run(data, lambda site: values[site["name"]])[1]
        drawn = [v for k, v in found.items() if v["type"] == "sample" and k not in self.left_out]
        each = itertools.cycle(roundings)
        return tuple(
            [log_terms(site, next(each)) for site in drawn if site["is_observed"] == kind]
            for kind in (False, True)
        )

    def _constrain(self, free: Array, discrete: Array, data: Any) -> tuple[Array, Array]:
        parts = split_by_site(free, self.free_shapes)
        given = self.named(jnp.zeros(self.width), discrete)

        def value_of(site: Site) -> Array:
            name = site["name"]
            return constrained(site, parts[name]) if name in parts else given[name]

        found = self.run(data, value_of)[1]
        values = [jnp.ravel(found[name]["value"]) for name in parts]
        total = sum((log_jacobian(found[name], parts[name]).sum() for name in parts), 0.0)
        return jnp.concatenate([jnp.zeros(0), *values]), jnp.asarray(total, float)

    def _release(self, continuous: Array, discrete: Array, data: Any) -> list[Array]:
        values = self.named(continuous, discrete)
        returned, found = self.run(data, lambda site: values[site["name"]])
        drawn = {name: [site["value"]] for name, site in found.items()}
        release = release_of(self.setting, returned, drawn, list(self.graph.latents))
        self.structure, arrays = releases.split(release)
        self.template = releases.template_of(release)
        return [continuous] if self.published else [jnp.ravel(array) for array in arrays]

    def _explained(self, error: BaseException) -> AuditError:
        mechanism = self.setting.mechanism
        structure = as_output(self.setting, error)
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            return AuditError(
                f"a posterior model must compile, but this line raises {type(error).__name__}. "
                "Use jnp.where in place of `if`, jax.numpy in place of NumPy, and parameters for "
                "sizes.",
                structure.raised and structure.raised.error.location,
            )
        return blame(error, mechanism.file, f"running {mechanism.name}", mechanism.location)

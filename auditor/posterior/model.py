"""A posterior model, traced once for one shape of dataset.

Its latents are two flat vectors: the continuous values, and the discrete ones as floats.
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
from auditor.core.releases import Form
from auditor.errors import AuditError, blame
from auditor.posterior import sites
from auditor.program.calling import refusal, refusing_host_randomness, release_of
from auditor.program.ir import Program, walk
from auditor.program.jaxprs import calls_out, digest, digest_of_program, evaluate, read_program
from auditor.program.tracing import as_output
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order, signature


class Traced:
    """A function of (vector, discrete values, dataset), which no longer calls the user's code."""

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        self.closed, self.shapes = jax.make_jaxpr(function, return_shape=True)(*example)

    def __call__(self, *arguments: Any) -> Any:
        outputs = evaluate(self.closed, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)

    @cached_property
    def program(self) -> Program:
        """Its `key` is the vector, and its `data` the discrete values and then the columns."""
        return read_program(self.closed, {}, Form("")).pruned()

    @cached_property
    def cost(self) -> int:
        """About the numbers in one evaluation."""
        program = self.program
        steps = ((passes, (*step.inputs, *step.outputs)) for step, passes in walk(program.steps))
        return 8 + max((n * max(map(program.size_of, used)) for n, used in steps), default=0)

    @cached_property
    def digest_without_data(self) -> str | None:
        """Equal for functions that read no data and compute alike, whatever the data's shape."""
        return None if self.reads_data else digest_of_program(self.program)

    @cached_property
    def reads_discrete(self) -> bool:
        return self.program.reads(self.program.data[0])

    @cached_property
    def reads_data(self) -> bool:
        return any(map(self.program.reads, self.program.data[1:]))


class Model:
    """Models that trace alike are equal, so that one traced again is not compiled again.

    Raises EmptyPlate, or an AuditError if there is no posterior to compute.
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
        self._identity = repr((digests, self.latents, self.form, self.template, signature(dataset)))

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._identity == other._identity

    def traced_terms(self, roundings: Sequence[float | None]) -> Traced:
        """Trace the terms of the log prior, and then those of the log likelihood.

        Each term takes the next of `roundings`, which repeat, as in `sites.log_terms`.
        """
        return self._traced(partial(self._terms, roundings), self.width)

    def traced_with_release(self) -> Program:
        """Its results are the release's arrays, and then the exact terms."""
        return self._traced(
            lambda *given: (self._release(*given), self._terms([0.0], *given)), self.width
        ).program

    def _terms(
        self, roundings: Sequence[float | None], continuous: Array, discrete: Array, data: Any
    ) -> Any:
        values = self.named(continuous, discrete)
        found = self._run(data, lambda site: values[site["name"]])[1].values()
        drawn = [site for site in found if site["type"] == "sample"]
        each = itertools.cycle(roundings)
        return tuple(
            [sites.log_terms(site, next(each)) for site in drawn if site["is_observed"] == kind]
            for kind in (False, True)
        )

    def named(self, continuous: Any, discrete: Any) -> dict[str, Any]:
        """By site. Any leading axes are kept."""
        return sites.cut(
            continuous, {each.name: each.shape for each in self.continuous}
        ) | sites.cut(discrete.astype(int), {each.name: each.shape for each in self.discrete})

    def _traced(self, function: Callable[..., Any], size: int) -> Traced:
        return Traced(function, np.zeros(size), self.first_outcomes, self.example)

    def _run(self, data: Any, value_of: Callable[[sites.Site], Any]) -> Any:
        return sites.run_with(self._setting, in_order(data, self.example), value_of)

    def _discover(self, data: Any) -> None:
        returned, found = self._run(data, sites.any_value)
        self.latents = sites.latents_of(found)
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

    def _constrain(self, free: Array, discrete: Array, data: Any) -> tuple[Array, Array]:
        parts = sites.cut(free, {each.name: each.free_shape for each in self.continuous})
        given = self.named(jnp.zeros(self.width), discrete)

        def value_of(site: sites.Site) -> Array:
            name = site["name"]
            return sites.constrained(site, parts[name]) if name in parts else given[name]

        found = self._run(data, value_of)[1]
        values = [jnp.ravel(found[name]["value"]) for name in parts]
        log_jacobian = sum((sites.log_jacobian(found[name], parts[name]) for name in parts), 0.0)
        return jnp.concatenate([jnp.zeros(0), *values]), jnp.asarray(log_jacobian, float)

    def _release(self, continuous: Array, discrete: Array, data: Any) -> list[Array]:
        values = self.named(continuous, discrete)
        returned, found = self._run(data, lambda site: values[site["name"]])
        drawn = {name: [site["value"]] for name, site in found.items()}
        release = release_of(self._setting, returned, drawn, [each.name for each in self.latents])
        self.form, arrays = releases.split(release)
        self.template = releases.template_of(release)
        return [jnp.ravel(array) for array in arrays]

    def _explained(self, error: BaseException) -> AuditError:
        mechanism = self._setting.mechanism
        form = as_output(self._setting, error)
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            return AuditError(
                f"a posterior model must compile, but this line raises {type(error).__name__}. "
                "Use jnp.where in place of `if`, jax.numpy in place of NumPy, and parameters for "
                "sizes.",
                form.raised and form.raised.error.location,
            )
        return blame(error, mechanism.file, f"running {mechanism.name}", mechanism.location)

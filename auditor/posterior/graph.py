"""Finds what each site of a posterior model depends on, and what its release determines."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.core import releases
from auditor.core.releases import Structure
from auditor.posterior.sites import (
    Site,
    any_value,
    is_in_scan,
    is_latent,
    is_normalised,
    log_terms,
    run_with,
    spread_of,
)
from auditor.program.calling import release_of
from auditor.program.ir import Program, Step, Var
from auditor.program.jaxprs import digest, digest_of_program, read_program
from auditor.program.recovery import Recovery, recover
from auditor.program.walk import Analysis
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order

# Among the names of sites, this stands for the dataset.
DATA = ""
Names = frozenset[str]


class _Sources(Analysis[Names]):
    """A variable's value is the set of inputs that can reach it."""

    enters_loops = False

    def join(self, first: Names, second: Names) -> Names:
        return first | second

    def of_step(self, step: Step) -> Names:
        return Names().union(*(self.values[var] for var in step.inputs))


class _Traced(NamedTuple):
    """This is one run of the model, with an input for each latent site."""

    program: Program
    digest: str
    inputs: dict[str, Var]
    release: list[Var]
    # By site, these are its terms of the log density, and its scale if it has one.
    terms: dict[str, Var]
    spreads: dict[str, Var]
    sources: dict[Var, Names]


class SiteGraph:
    """The graph says which latents, and whether the data, can reach each term and the release.

    Guarantee: a dependence that it rules out is absent on every dataset of this shape.
    """

    def __init__(self, setting: Setting, dataset: Dataset) -> None:
        self._setting, self._example = setting, dataset
        self._looped, self._continuous = set[str](), set[str]()
        # These sites' terms do not integrate to 1, and so they shape the posterior.
        self._weighing = set[str]()
        # This holds the shape and dtype of each latent site, in the model's order.
        self.latents: dict[str, jax.ShapeDtypeStruct] = {}
        jax.eval_shape(self._discover, dataset)

    @property
    def digest(self) -> str:
        return self._traced.digest

    def read_by(self, site: str) -> Names:
        """Name what a sample site's term depends on. A latent's own name is among them."""
        return self._traced.sources[self._traced.terms[site]]

    def readers_of(self, latent: str) -> list[str]:
        return [site for site in self._traced.terms if latent in self.read_by(site)]

    @property
    def released(self) -> Names:
        """Name what the release depends on."""
        return Names().union(*(self._traced.sources[var] for var in self._traced.release))

    @property
    def learned_scales(self) -> Names:
        """Name the latents of a location-scale family whose scale depends on another latent."""
        traced = self._traced
        learned = (name for name, var in traced.spreads.items() if traced.sources[var] - {DATA})
        return Names(learned) - self._looped

    def needed_for(self, published: Collection[str]) -> Names:
        """Name what the release depends on, and what these sites of it are drawn from."""
        return self.released.union(*map(self.read_by, published))

    def law_of(self, published: Collection[str]) -> str:
        """Return a digest of these sites' density and of the release, which ignores the data."""
        traced = self._traced
        terms = [traced.terms[name] for name in published]
        return digest_of_program(traced.program.releasing([*terms, *traced.release]))

    def downstream(self, *, separates: bool) -> tuple[Names, list[str]]:
        """Name the sites that the posterior can do without, and those of them that are released.

        The released ones count only if `separates`, and the release is a one-to-one function of
        them alone, and they are drawn from continuous latents without the data.
        """
        if not self._continuous:
            return Names(), []
        upstream = self._with_ancestors(self._weighing | self._looped)
        published = [name for name in self.latents if name in self.released]
        kept = self._with_ancestors(upstream | self.released)
        if separates and published and not self.released & (upstream | {DATA}):
            behind = self.needed_for(published) - {*published}
            core = self._with_ancestors(upstream | behind)
            is_apart = core.isdisjoint(published) and behind <= self._continuous
            if is_apart and core & self._continuous and self._is_one_to_one_in(published):
                return Names(self.latents) - core, published
        return Names(self.latents) - kept if kept & self._continuous else Names(), []

    def hidden_prior(self, left_out: Names, integrated: Collection[str]) -> str | None:
        """Return None unless the release is sufficient, and otherwise a digest of what it hides.

        It is sufficient if it determines every term that reads the data, once the `integrated`
        latents are given. The ratio of two posteriors is then a function of the release, so they
        are as far apart as the two releases, provided that their digests are equal.

        Source: the factorisation theorem, and Kullback and Leibler (1951).
        """
        traced, given = self._traced, {DATA, *integrated}
        if self.released & given:
            return None
        data = traced.program.data[len(self.latents) :]
        recovery = self._recovery([*data, *(traced.inputs[name] for name in integrated)])
        sites = (name for name in traced.terms if name in integrated or name not in left_out)
        hidden = [name for name in sites if not recovery.determines(traced.terms[name])]
        if any(self.read_by(name) & given for name in hidden):
            return None
        return digest_of_program(traced.program.releasing([traced.terms[name] for name in hidden]))

    def _with_ancestors(self, sites: Collection[str]) -> Names:
        found = Names(sites)
        while (more := found.union(*(self.read_by(name) for name in found - {DATA}))) != found:
            found = more
        return found

    def _is_one_to_one_in(self, latents: Collection[str]) -> bool:
        recovery = self._recovery([])
        return all(recovery.determines(self._traced.inputs[name]) for name in latents)

    def _recovery(self, given: list[Var]) -> Recovery:
        """Find what the release determines, together with some given variables."""
        traced = self._traced
        wanted = {var for var, sources in traced.sources.items() if sources - {DATA}}
        return recover(replace(traced.program, release=(*traced.release, *given)), wanted)

    def _discover(self, data: Any) -> None:
        def value_of(site: Site) -> Array:
            if is_in_scan(site):
                self._looped.add(site["name"])
            return any_value(site)

        for name, site in self._run(data, value_of)[1].items():
            if is_latent(site):
                value = jnp.asarray(site["value"])
                self.latents[name] = jax.ShapeDtypeStruct(value.shape, value.dtype)
                self._continuous |= set() if site["fn"].support.is_discrete else {name}
            if site["type"] == "sample" and not (is_latent(site) and is_normalised(site)):
                self._weighing.add(name)

    def _run(self, data: Any, value_of: Any) -> tuple[Any, dict[str, Site]]:
        return run_with(self._setting, in_order(data, self._example), value_of)

    @cached_property
    def _traced(self) -> _Traced:
        def run(_: Array, values: list[Array], data: Any) -> Any:
            named = dict(zip(self.latents, values, strict=True))
            returned, found = self._run(data, lambda site: named[site["name"]])
            drawn = {name: [site["value"]] for name, site in found.items()}
            release = release_of(self._setting, returned, drawn, list(self.latents))
            spreads = {name: spread_of(found[name]) for name in self.latents}
            return (
                releases.split(release)[1],
                {k: log_terms(v, None) for k, v in found.items() if v["type"] == "sample"},
                {name: spread for name, spread in spreads.items() if spread is not None},
            )

        example = np.zeros(0), list(self.latents.values()), self._example
        closed, shapes = jax.make_jaxpr(run, return_shape=True)(*example)
        program = read_program(closed, {}, Structure("")).pruned()
        inputs = dict(zip(self.latents, program.data, strict=False))
        given = dict.fromkeys(program.data, Names([DATA]))
        given |= {var: Names([name]) for name, var in inputs.items()}
        release, terms, spreads = jax.tree.unflatten(jax.tree.structure(shapes), program.release)
        sources = _Sources(given, Names()).walk(program.steps)
        return _Traced(program, digest(closed), inputs, release, terms, spreads, sources)

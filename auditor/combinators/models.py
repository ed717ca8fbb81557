"""Run NumPyro models as parts of a combined model, each with the distribution it has alone.

Subsamples are drawn here too, from sample sites where possible, so that the exact methods can
enumerate them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from auditor.errors import AuditError
from auditor.posterior import sites
from auditor.program.calling import observes, release_of
from auditor.program.tracing import NotTraceable
from auditor.spec.cases import Setting

_MOST_LISTED_SUBSAMPLES = 4096
# For a larger subsample, permuting all the rows is quicker.
_MOST_DRAWN_IN_TURN = 32
# Each size of a Poisson subsample is a copy of the model in the compiled program.
_MOST_COMPILED_SIZES = 24


class _SiteRecorder(Messenger):
    """This handler records a part's sites by their own names, before a scope prefixes them."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[str, dict[str, Any]]] = []
        self.observes = False
        # This is true if some site's log density does not describe how the site is drawn.
        self.has_wrong_density = False

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.seen.append((msg["name"], msg))
        if msg["type"] == "sample":
            self.observes |= msg["is_observed"]
            has_own_key = msg["kwargs"].get("rng_key") is not None
            is_weighted = msg["scale"] is not None or isinstance(msg["fn"], dist.MaskedDistribution)
            self.has_wrong_density |= has_own_key or is_weighted

    def release(self, setting: Setting, returned: Any) -> Any:
        values = defaultdict(list)
        for name, msg in self.seen:
            values[name].append(msg["value"])
        latent = [n for n, msg in self.seen if msg["type"] == "sample" and not msg["is_observed"]]
        return release_of(setting, returned, values, latent)


@dataclass
class JointModel:
    """This is one run of a combined model, which is a posterior sampler if any part stays one."""

    has_posterior: bool = False
    has_wrong_density: bool = False

    def draw(
        self, setting: Setting, dataset: Any, scope: str, exact_reason: str | None = None
    ) -> Any:
        """Draw a part's release, with its sites named under `scope`.

        `exact_reason` is given where the part's observations would wrongly condition earlier sites.
        A posterior must then be drawn exactly, and the error for one that cannot be quotes the
        reason.
        """
        drawn = []
        for number in range(setting.draws):
            with handlers.scope(prefix=f"{scope} draw {number}" if setting.draws > 1 else scope):
                drawn.append(self._draw_once(setting, dataset, exact_reason))
        return drawn if setting.draws > 1 else drawn[0]

    def apply(self, function: Callable[[], Any], scope: str) -> Any:
        """Run a post-processing function, which may draw sites but may not observe."""
        own = _SiteRecorder()
        with handlers.scope(prefix=scope), own:
            returned = function()
        if own.observes:
            raise AuditError("a post-processing function cannot observe. Remove obs= and factor.")
        self._record(own, is_posterior=False)
        return returned

    def _draw_once(self, setting: Setting, dataset: Any, exact_reason: str | None) -> Any:
        is_posterior = observes(setting, dataset)
        if is_posterior:
            with handlers.block():
                latents = sites.latents_of(sites.run_with(setting, dataset, sites.listed_value)[1])
            if latents and all(latent.outcomes for latent in latents):
                return _draw_enumerated(setting, dataset, latents)
            if exact_reason:
                raise _not_exact(setting, exact_reason)
        own = _SiteRecorder()
        with own:
            returned = setting.call(dataset)
        if own.observes and exact_reason:
            raise _not_exact(setting, exact_reason)
        self._record(own, is_posterior=is_posterior or own.observes)
        return own.release(setting, returned)

    def _record(self, own: _SiteRecorder, *, is_posterior: bool) -> None:
        self.has_posterior |= is_posterior
        self.has_wrong_density |= own.has_wrong_density and not is_posterior
        if self.has_posterior and self.has_wrong_density:
            raise AuditError(
                "a posterior sampler cannot be combined with noise that has an rng_key, a scale or "
                "a mask of its own. Draw that noise with a plain numpyro.sample."
            )


def draw_seeded(setting: Setting, dataset: Any, rng: np.random.Generator) -> Any:
    """Draw a model's release as NumPy arrays, for a combination that is a black box."""
    with jax.enable_x64(True), handlers.seed(rng_seed=int(rng.integers(2**62))):
        data = jax.tree.map(jnp.asarray, dataset)
        return jax.device_get(JointModel().draw(setting, data, "part", "composed with a black box"))


def _not_exact(setting: Setting, why: str) -> AuditError:
    return AuditError(
        f"{setting.mechanism.name} cannot be {why}: its posterior has continuous latents, so it "
        "could only be sampled approximately. Put its latents on a grid, with a Categorical or "
        "DiscreteUniform prior."
    )


def _draw_enumerated(setting: Setting, dataset: Any, latents: list[sites.Latent]) -> Any:
    """Draw exactly from a discrete posterior, through one site that observes nothing."""
    shapes, choices = {latent.name: latent.shape for latent in latents}, sites.every_choice(latents)

    def run(choice: jax.Array) -> tuple[Any, dict[str, sites.Site]]:
        values = sites.split_by_site(choice, shapes)
        with handlers.block():
            return sites.run_with(setting, dataset, lambda site: values[site["name"]])

    def log_mass(choice: Any) -> Any:
        drawn = (site for site in run(choice)[1].values() if site["type"] == "sample")
        return sum(sites.log_terms(site, 0.0).sum() for site in drawn)

    number = numpyro.sample("posterior", dist.Categorical(logits=jax.vmap(log_mass)(choices)))
    returned, found = run(jnp.asarray(choices)[number])
    values = {name: [site["value"]] for name, site in found.items()}
    return release_of(setting, returned, values, list(shapes))


def uniform_rows(n: int, size: int) -> jax.Array:
    """Draw `size` of n rows uniformly, without replacement and in random order."""
    if size > _MOST_DRAWN_IN_TURN:
        return jax.random.permutation(numpyro.prng_key(), n)[:size]
    if math.perm(n, size) > _MOST_LISTED_SUBSAMPLES:
        # Each draw indexes the rows still left, so it is shifted past those drawn earlier.
        places = np.arange(size)
        rows = jax.random.randint(numpyro.prng_key(), (size,), 0, n - places)
        for earlier in places[-2::-1]:
            rows += (places > earlier) & (rows >= rows[earlier])
        return rows
    subsamples = jnp.array(list(itertools.permutations(range(n), size)))
    return subsamples[numpyro.sample("subsample", dist.DiscreteUniform(0, len(subsamples) - 1))]


def on_poisson_rows(run: Callable[[Any, str], Any], n: int, q: float) -> Any:
    """Call `run(rows, scope)` on a Poisson subsample, which keeps each row with probability q.

    The model gets the true size. A compiled program has fixed shapes, so it runs every size and
    picks one. Where that cannot be done, the audit falls back to plain runs.
    """
    kept = numpyro.sample("kept", dist.Bernoulli(q), sample_shape=(n,)) if n else np.zeros(0, int)
    if isinstance(kept, jax.core.Tracer):
        if n > _MOST_COMPILED_SIZES:
            raise NotTraceable(f"takes a Poisson subsample of over {_MOST_COMPILED_SIZES} records")
        order, size = jnp.argsort(1 - kept, stable=True), kept.sum()
        try:
            each = [run(order[:count], f"size {count}") for count in range(n + 1)]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves)[size], *each)
        except AuditError:
            raise
        except Exception as error:  # An exception, or another structure, is an output too.
            raise NotTraceable(
                "takes a Poisson subsample, and some size of it raises, gives another form of "
                "release or does not compile"
            ) from error
    try:
        return run(np.flatnonzero(np.asarray(kept)), "subsampled")
    except AssertionError as error:
        if "size of plate should be positive" not in str(error):
            raise
        raise AuditError(
            "a Poisson subsample can be empty, and NumPyro has no plate of size 0. Give the site "
            "a sample_shape in place of its plate."
        ) from error

"""Integrates out a latent of which each record has one entry, as in a hierarchical model.

Given the other latents, each entry has a posterior of one dimension. Its mode is found by Newton's
method, and a small lattice is laid around it. What is left is a small model with no funnel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from auditor.posterior.model import Model, TracedFunction
from auditor.posterior.pointwise import random_like, random_values, record_axes, summed_by_record
from auditor.posterior.sites import Latent, Site, any_value, constrained, log_jacobian, log_terms
from auditor.program.interpreter import NO_DERIVATIVE, compiled, finite_or_zero, run_without_draws
from auditor.program.ir import Op
from auditor.spec.datasets import length


class _Rule(NamedTuple):
    """A rule has nodes at 2·sinh(t/2) standard deviations, for equally spaced t."""

    nodes: int
    spacing: float
    newton_steps: int


_USUAL, _FINE = _Rule(17, 0.8, 12), _Rule(121, 0.17, 80)
# Newton's method stops once every step is under this many standard deviations.
_CONVERGED = 0.5
# Where rounding could move a record's log density by this much, it has no value.
_MOST_ROUNDING = 0.01
_SUMS = ("add", "sub", "reduce_sum")
_TRIAL_POINTS, _MOST_ERROR_PER_RECORD = 16, 2e-3


def local_latents(model: Model) -> list[Latent]:
    """Find the continuous latents whose row i reaches only terms of record i."""
    rng, n = np.random.default_rng(0), length(model.example)
    candidates = [each for each in model.continuous if each.shape[:1] == (n,) and n > 1]
    data = random_like(model, rng) if candidates else None
    if data is None:
        return []
    discrete = model.first_outcomes
    first, second = (model.named(each, discrete) for each in random_values(model, data, rng, 2))

    def terms(name: str, value: Array) -> list[Array]:
        values = first | {name: value}
        found = model.run(data, lambda site: values[site["name"]])[1]
        readers = (site for site in model.graph.readers_of(name) if site not in model.left_out)
        return [log_terms(found[site], None) for site in readers]

    def is_local(name: str) -> bool:
        return set(record_axes(partial(terms, name), first[name], second[name], n) or [1]) == {0}

    return [each for each in candidates if is_local(each.name)]


def without_local(model: Model, found: Sequence[Latent]) -> "MarginalModel | None":
    """Integrate out the one scalar latent of each record, if that can be done accurately."""
    if len(found) != 1 or model.discrete or len(model.continuous) < 2:
        return None
    (local,) = found
    others = set(model.graph.readers_of(local.name)) - {local.name} - model.left_out
    if local.size != length(model.example) or others & model.graph.latents.keys():
        return None
    try:
        marginal = MarginalModel(model, local)
    except NO_DERIVATIVE:
        return None
    rng = np.random.default_rng(0)
    data = random_like(model, rng)
    assert data is not None
    errors = compiled(jax.vmap(marginal.error, (0, None)), quick_compile=True)(
        random_values(marginal, data, rng, _TRIAL_POINTS), data
    )
    return marginal if np.quantile(errors, 0.75) < _MOST_ERROR_PER_RECORD * local.size else None


class MarginalModel(Model):
    """This is a model whose last likelihood term has each record's own latent integrated out.

    Its release is the whole model's only if that does not read the latent.
    """

    effort = 8

    def __init__(self, whole: Model, local: Latent) -> None:
        vars(self).update(vars(whole))
        self.whole, self.local, self.left_out = whole, local, whole.left_out | {local.name}
        example = np.zeros(whole.width - local.size), np.zeros(local.size), whole.example
        jax.eval_shape(self._discover, whole.example)
        self.continuous = self.latents
        self._given_local = TracedFunction(self._split_terms, *example)
        self._trace()

    def error(self, values: Array, data: Any) -> Array:
        """Estimate the error of the log density, by a rule with many more nodes and steps."""
        usual, fine = (self._integrals(values, data, rule) for rule in (_USUAL, _FINE))
        error = 2 * jnp.abs(usual.log_total - fine.log_total).sum()
        error += 32 * self.local.size * self._rounding(values, fine, data)
        return jnp.where(fine.has_converged & (error < jnp.inf), error, jnp.inf)

    def _terms(
        self, roundings: Sequence[float | None], continuous: Array, discrete: Array, data: Any
    ) -> Any:
        found = self._integrals(continuous, data, _USUAL)
        prior, likelihood, _ = self._given_local(continuous, found.mode, data)
        rounding = self._rounding(*jax.lax.stop_gradient((continuous, found, data)))
        return prior, [*likelihood, jnp.where(rounding < _MOST_ROUNDING, found.log_total, jnp.nan)]

    def _rounding(self, continuous: Array, found: "_Integrals", data: Any) -> Array:
        """Estimate the rounding of a term, by the largest number in it, and that of the nodes."""
        program = self._given_local.program
        known = run_without_draws(program, [found.mode, *jax.tree.leaves(data)], continuous).known
        sums = (step for step in program.steps if isinstance(step, Op) and step.name in _SUMS)
        added = {var for step in sums for var in step.inputs if program.is_float(var)}
        sizes = [finite_or_zero(known[var]) for var in sorted(added)] + [found.mode / found.width]
        by_shape: dict[Any, Array] = {}  # Few reductions compile far more quickly than many.
        for size in sizes:
            by_shape[size.shape] = jnp.maximum(by_shape.get(size.shape, 0.0), jnp.abs(size))
        return jnp.array([size.max(initial=0) for size in by_shape.values()]).max() * 2**-52

    def _integrals(self, continuous: Array, data: Any, rule: _Rule) -> "_Integrals":
        # The nodes' places hardly matter to an integral, so no gradient passes through them.
        frozen = partial(self._rows, *jax.lax.stop_gradient((continuous, data)))
        modes = _modes(frozen, self.local.size, rule.newton_steps)
        return _integrated(partial(self._rows, continuous, data), *modes, rule)

    def _rows(self, continuous: Array, data: Any, free: Array) -> Array:
        return self._given_local(continuous, free, data)[2]

    def _split_terms(self, continuous: Array, free: Array, data: Any) -> Any:
        """Return the other prior and likelihood terms, and by record the sum of the latent's."""
        values, name = self.named(continuous, np.zeros(0)), self.local.name
        free = free.reshape(self.local.free_shape)

        def value_of(site: Site) -> Array:
            if site["name"] == name:
                return constrained(site, free)
            return values[site["name"]] if site["name"] in values else any_value(site)

        found, readers = self.run_whole(data, value_of)[1], self.graph.readers_of(name)
        drawn = [k for k, v in found.items() if v["type"] == "sample"]
        drawn = [site for site in drawn if site not in self.whole.left_out]
        own = [log_terms(found[site], None) for site in drawn if site in readers]
        others = [found[site] for site in drawn if site not in readers]
        return (
            *([log_terms(x, None) for x in others if x["is_observed"] == kind] for kind in (0, 1)),
            sum(summed_by_record(term, 0) for term in [*own, log_jacobian(found[name], free)]),
        )


class _Integrals(NamedTuple):
    """These are the records' integrals, with what is needed to judge them."""

    log_total: Array
    mode: Array
    width: Array
    has_converged: Array


def _integrated(
    rows: Callable[[Array], Array], mode: Array, width: Array, has_converged: Array, rule: _Rule
) -> _Integrals:
    """Integrate exp(rows(u)) entry by entry, by the trapezoid rule around each entry's mode.

    Guarantee: the error falls exponentially with the number of nodes, for a smooth density.
    Assumes: entry i of `rows` depends on entry i of u alone, and has one mode.
    Source: Trefethen and Weideman (2014).
    """
    along = (np.arange(rule.nodes) - rule.nodes // 2) * rule.spacing
    heights = jax.vmap(rows)(mode + 2 * np.sinh(along / 2)[:, None] * width)
    heights = jnp.where(heights < jnp.inf, heights, -jnp.inf)
    log_total = logsumexp(heights + np.log(rule.spacing * np.cosh(along / 2))[:, None], axis=0)
    return _Integrals(log_total + jnp.log(width), mode, width, has_converged)


def _modes(rows: Callable[[Array], Array], n: int, most_steps: int) -> tuple[Array, Array, Array]:
    """Return each entry's mode and standard deviation, by Newton's method in a trust region."""

    def state_at(point: Array) -> Array:
        ones = (jnp.ones(n),)
        (height, slope), (_, bend) = jax.jvp(lambda u: jax.jvp(rows, (u,), ones), (point,), ones)
        return jnp.stack([point, height, slope, jnp.clip(jnp.abs(bend), 1e-100, 1e100)])

    def is_near(state: Array) -> Array:
        return ~(jnp.abs(state[2]) > _CONVERGED * jnp.sqrt(state[3]))

    def step(carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, state, radius = carried
        move = jnp.clip(jnp.nan_to_num(state[2] / state[3]), -radius, radius)
        tried = state_at(state[0] + move)
        # An entry stays once it is near, so that its result does not depend on the others'.
        gains = (tried[1] >= state[1]) & jnp.isfinite(tried).all(axis=0) & ~is_near(state)
        gains |= count == 0
        # An overshoot into an exponential tail may be by many orders of magnitude.
        shrunk = jnp.minimum(jnp.abs(move) / 4, 2 * jnp.sqrt(jnp.abs(move)))
        radius = jnp.where(gains, jnp.maximum(radius, 2 * jnp.abs(move)), shrunk)
        return count + 1, jnp.where(gains, tried, state), radius

    start = jnp.zeros((), int), jnp.zeros((4, n)).at[3].set(1.0), jnp.full(n, jnp.inf)
    state = jax.lax.while_loop(
        lambda now: (now[0] == 0) | ((now[0] < most_steps) & ~is_near(now[1]).all()), step, start
    )[1]
    return state[0], jax.lax.rsqrt(state[3]), is_near(state).all()

"""Computes the log likelihood ratio of two datasets from the law of a program's noise.

Hidden draws, such as a batch's coins or a random scale, are summed out over copies that lie on a
randomly shifted lattice. If the run's own draws are one of the copies, the result is the exact log
ratio of what an observer sees who is told the copies but not which is the true one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from auditor.program.interpreter import interpret, results_of
from auditor.program.inverses import function_of
from auditor.program.ir import Draw, Program, Site
from auditor.program.peeling import arrays_of, noisy_recovery
from auditor.program.steps import NoiseStep, Steps, around, drawn_in_passes, merged, noise_steps
from auditor.program.survey import cost_of

Columns = Sequence[Array]

# These primes are the sizes of lattice. The largest that keeps within the work is used.
_COPIES, _WORK_FOR_COPIES = (7, 31, 61, 127), 200_000
# Copies are computed side by side, at about the cost of one for so many.
_COPIES_AT_ONCE = 3
# This stands for the infinite log density of an entry whose noise is multiplied by 0. A log ratio
# of half as much is taken to be infinite.
ATOM = 1e6
_MOST_SOLVED, _USUAL_NEWTON_STEPS, _MOST_NEWTON_STEPS = 16, 4, 20
# As shares of the solution: the last step of Newton's method, and the gap between two that are one.
_SOLVED, _SAME_SOLUTION = 1e-3, 1e-4


class Noise(NamedTuple):
    """This is all the randomness of a run: uniforms by site, and a key for the rest."""

    uniforms: dict[str, Array]
    key: Array


class Density(ABC):
    """A density gives the law of something that determines the release, on any dataset."""

    # The release gives all that `log_density` needs, or a guess at it.
    reads_release: bool
    # It is shown to give exactly that, so the ratio of two densities is the release's own.
    is_of_release = False

    def __init__(self, steps: Steps) -> None:
        self.steps, self.program, self._merged = steps, steps.program, merged(steps)
        fitting = (count for count in _COPIES if count * steps.hidden_work <= _WORK_FOR_COPIES)
        self.copies = max(fitting, default=_COPIES[0]) if steps.hidden else 1
        cost = cost_of(self.program)
        # One density takes about so much arithmetic: again on the same dataset, and at first.
        self.work_again = self.copies * steps.hidden_work // _COPIES_AT_ONCE + cost.per_run
        self.work = self.work_again + cost.per_dataset
        self._by_label = {step.draw.site.label: step for step in steps.all}

    @abstractmethod
    def sample(self, data: Columns, noise: Noise) -> tuple[Any, Array]:
        """Run the program, and give what the density is of, and the release's entries."""

    @abstractmethod
    def read(self, entries: Array) -> Any:
        """Give what the density is of, from a release's entries."""

    @abstractmethod
    def log_density(self, data: Columns, seen: Any, noise: Noise, is_own: Any = False) -> Array:
        """Give the log density given the shared draws, up to a term that reads no data.

        `is_own` says that `seen` was sampled on this dataset and this noise.
        """

    def noise(self, key: Array) -> Noise:
        sites = self.program.sites
        sizes = [math.prod(site.noise_shape) for site in sites]
        own, other = jax.random.split(key)
        parts = jnp.split(jax.random.uniform(own, (sum(sizes),), float), np.cumsum(sizes)[:-1])
        return Noise(
            {s.label: x.reshape(s.noise_shape) for s, x in zip(sites, parts, strict=True)}, other
        )

    def _run(
        self,
        data: Columns,
        noise: Noise,
        given: Mapping[str, Array],
        offsets: Mapping[str, Array] = {},
    ) -> Any:
        """Run with some sites' values given, and record each value with its log density if so."""

        def visit(site: Site, params: list[Array], _: Array, inputs: Any) -> Any:
            (uniforms, value), family = inputs, site.family
            step, count = self._by_label.get(site.label), len(family.parameters)
            if value is not None:
                return value, (value, self._log_density_of(step, params, value) if step else 0.0)
            if site.label in offsets:
                uniforms = uniforms + offsets[site.label]
                uniforms = jnp.where(uniforms < 1, uniforms, uniforms - 1)
            value = family.sample(params[:count], family.prepared(uniforms), site.shape)
            value = jnp.broadcast_to(value, site.shape)
            value = self._chain(step, params[count:])(value) if step else value
            return value, (value, 0.0)

        inputs = {label: (u, given.get(label)) for label, u in noise.uniforms.items()}
        return interpret(self._merged, data, noise.key, inputs, visit)

    def _chain(self, step: NoiseStep, given: Sequence[Array]) -> Any:
        kinds = [self.program.types[var].dtype for var in step.chain.given]
        return function_of(self.program, step.chain, [*map(jnp.asarray, given, kinds)])

    def _log_density_of(self, step: NoiseStep, params: list[Array], output: Array) -> Array:
        family, count = step.draw.site.family, len(step.draw.params)
        if not step.chain.ops:
            return family.log_density(params, output).sum()
        zero = jnp.zeros(output.shape)
        offset, slope = jax.jvp(self._chain(step, params[count:]), (zero,), (zero + 1,))
        is_atom, gap = slope == 0, output - offset
        drawn = family.log_density(params[:count], jnp.where(is_atom, 0.0, gap / slope))
        # An atom is a little wide, so that rounding alone does not set two of them apart.
        width = jnp.finfo(self.program.types[step.output].dtype).eps ** 0.5 * (1 + jnp.abs(output))
        by_entry = jnp.where(is_atom, ATOM - (gap / width) ** 2, -jnp.log(jnp.abs(slope)))
        return drawn.sum() + by_entry.sum()

    def _log_density_of_steps(self, data: Columns, noise: Noise, given: dict[str, Array]) -> Array:
        """Sum the steps' log densities, with the hidden draws averaged in each group and pass."""
        offsets = _lattice([draw.site for draw in self.steps.hidden], self.copies)

        def of_copy(offsets: dict[str, Any], _: Array) -> list[Array]:
            records = self._run(data, noise, given, offsets).records
            return [
                jnp.asarray(sum(records[step.draw.site.label][1] for step in group))
                for group in self.steps.groups
            ]

        by_group = jax.vmap(of_copy, out_axes=-1)(offsets, jnp.arange(self.copies))
        return jnp.asarray(sum(logsumexp(each, -1).sum() for each in by_group))


class _OfSteps(Density):
    """This is the density of the noise steps' outputs."""

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self._recovery = noisy_recovery(self.program, encloses=True)
        outputs = {label: step.output for label, step in self._by_label.items()}
        self.reads_release = all(map(self._recovery.covers, outputs.values()))
        outputs |= {draw.site.label: draw.output for draw in steps.shared}
        is_closed = not self.program.has_other_randomness
        self.is_of_release = is_closed and all(map(self._recovery.determines, outputs.values()))
        self._read = {label: var for label, var in outputs.items() if self._recovery.covers(var)}

    def sample(self, data: Columns, noise: Noise) -> tuple[Any, Array]:
        run = self._run(data, noise, {})
        labels = [*self._by_label, *(draw.site.label for draw in self.steps.shared)]
        return {label: jnp.asarray(run.records[label][0], float) for label in labels}, run.entries

    def read(self, entries: Array) -> dict[str, Array]:
        """Take the middle of each enclosure, or its one finite end."""
        decoder = self._recovery.limits_of([*self._read.values()])
        limits = [x.astype(float) for x in results_of(decoder, arrays_of(self.program, entries))]
        shapes, seen = {site.label: site.stacked_shape for site in self.program.sites}, {}
        for label, low, high in zip(self._read, limits, limits[len(self._read) :], strict=False):
            middle = jnp.where(
                jnp.isinf(low), high, jnp.where(jnp.isinf(high), low, (low + high) / 2)
            )
            seen[label] = middle.reshape(shapes[label])
        return seen

    def log_density(self, data: Columns, seen: Any, noise: Noise, is_own: Any = False) -> Array:
        return self._log_density_of_steps(data, noise, seen)


class _OfSolution(Density):
    """This is the density of a release that is a smooth function of one draw of its own size.

    Guarantee: it is at most the true density, and equal to it on a release that only one value of
    the draw gives. It is NaN if Newton's method fails, or finds another value than a run's own.
    Source: the change of variables, as for objective perturbation (Chaudhuri and others 2011).
    """

    reads_release = True

    def __init__(self, program: Program, draw: Draw) -> None:
        super().__init__(around(program, draw))
        self._site = draw.site
        solving = _USUAL_NEWTON_STEPS * (1 + draw.site.size) * cost_of(program).per_run
        self.work, self.work_again = self.work + solving, self.work_again + solving

    def sample(self, data: Columns, noise: Noise) -> tuple[Any, Array]:
        run = self._run(data, noise, {})
        return (run.entries, run.records[self._site.label][0].ravel()), run.entries

    def read(self, entries: Array) -> tuple[Array, Array]:
        return entries, jnp.zeros(entries.shape)

    def log_density(self, data: Columns, seen: Any, noise: Noise, is_own: Any = False) -> Array:
        (entries, true), label, shape = seen, self._site.label, self._site.stacked_shape

        def missed(value: Array) -> tuple[Array, Array]:
            gap = self._run(data, noise, {label: value.reshape(shape)}).entries - entries
            return gap, gap

        def improved(state: Any) -> Any:
            value, _, _, count = state
            slopes, gap = jax.jacfwd(missed, has_aux=True)(value)
            move, log_determinant = jnp.linalg.solve(slopes, gap), jnp.linalg.slogdet(slopes)[1]
            error = jnp.abs(move).max() / (jnp.abs(value).max() + 1e-300)
            return value - move, log_determinant, error, count + 1

        value, log_determinant, error, _ = jax.lax.while_loop(
            lambda state: (state[2] > _SOLVED) & (state[3] < _MOST_NEWTON_STEPS),
            improved,
            (jnp.zeros(entries.shape), jnp.zeros(()), jnp.full((), jnp.inf), jnp.zeros((), int)),
        )
        is_other = jnp.abs(value - true).max() > _SAME_SOLUTION * jnp.abs(true).max()
        found = self._log_density_of_steps(data, noise, {label: value.reshape(shape)})
        return jnp.where(
            (error <= _SOLVED) & ~(is_own & is_other), found - log_determinant, jnp.nan
        )


@lru_cache(maxsize=16)
def densities_of(program: Program) -> list[Density]:
    """List the densities that can be read from a program. Each bounds the release's divergences."""
    program = drawn_in_passes(program)
    steps = noise_steps(program)
    found: list[Density] = [_OfSteps(steps)] if steps else []
    size = program.structure.rows - 1
    is_smooth = size <= _MOST_SOLVED and all(map(program.is_float, program.release))
    used = [step.draw for step in steps.all] if steps else []
    solvable = (
        draw
        for draw in program.draws
        if is_smooth and draw.site.size == size and not draw.site.family.is_discrete
    )
    return (
        found
        + [_OfSolution(program, d) for d in solvable if d not in used and not d.site.loops][:1]
    )


def log_ratios(density: Density, a: Columns, b: Columns, key: Array) -> tuple[Array, Array]:
    """Give log P_a / P_b at a run on a and at one on b with the same noise, and their releases.

    Guarantee: each is an exact log likelihood ratio of something that determines the release, so
    the mean of the first is at least KL(P_a‖P_b). It is NaN if it is infinite or was not found.
    Source: the data processing inequality. The copies are as in Sobolev and Vetrov (2019).
    """
    noise = density.noise(key)
    both = jax.tree.map(lambda *sides: jnp.stack(sides), list(a), list(b))
    seen, entries = jax.vmap(density.sample, (0, None))(both, noise)
    at_each = jax.vmap(density.log_density, (None, 0, None, 0))
    on_a, on_b = jax.vmap(at_each, (0, None, None, 0))(both, seen, noise, jnp.eye(2, dtype=bool))
    return jnp.where(jnp.abs(on_a - on_b) < ATOM / 2, on_a - on_b, jnp.nan), entries


def log_ratios_at(density: Density, a: Columns, b: Columns, entries: Array, key: Array) -> Array:
    """Estimate log P_a / P_b at some releases, with copies that are independent of them."""
    both = jax.tree.map(lambda *sides: jnp.stack(sides), list(a), list(b))
    at_each = jax.vmap(jax.vmap(density.log_density, (None, 0, None)), (0, None, None))
    on_a, on_b = at_each(both, jax.vmap(density.read)(entries), density.noise(key))
    return on_a - on_b


def _lattice(sites: Sequence[Site], copies: int) -> dict[str, np.ndarray]:
    """Give each copy's offsets of the sites' uniforms. The first copy has none.

    The copies form a group under addition modulo 1, so the shifted set does not show which of its
    members came first.
    """
    offsets, start = {}, 0
    for site in sites:
        shape = site.family.noise_shape(site.shape)
        powers = [pow(_multiplier(copies), start + k, copies) for k in range(math.prod(shape))]
        offsets[site.label] = (np.outer(range(copies), powers) % copies / copies).reshape(
            -1, *shape
        )
        start += len(powers)
    return offsets


@cache
def _multiplier(copies: int) -> int:
    """Choose the generator of Korobov's lattice with the least error in four dimensions."""

    def error(multiplier: int) -> float:
        points = np.outer(range(copies), multiplier ** np.arange(4)) % copies / copies
        return float(np.prod(1 + 6 * (points**2 - points + 1 / 6), axis=1).mean())

    def is_primitive(multiplier: int) -> bool:
        return len({pow(multiplier, k, copies) for k in range(copies)}) == copies - 1

    return min(filter(is_primitive, range(2, copies)), key=error)

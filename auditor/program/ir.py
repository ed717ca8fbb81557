"""Represents a traced model as a list of steps, with its random draws marked."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp

from auditor.core.releases import Structure
from auditor.program.families import Family, Shape

Var = int


@dataclass(frozen=True)
class Site:
    """A site is a random draw with a trusted density. Equal sites can share their values."""

    # This is the site's name, made unique if the model repeats it.
    label: str
    family: Family
    shape: Shape
    # These are the lengths of the loops around it, outermost first.
    loops: Shape
    outcomes: range | None = field(compare=False)
    location: str | None = field(compare=False)
    # It is a call of `jax.random`, which unlike NumPyro accepts any parameters.
    is_direct: bool = field(default=False, compare=False)

    @property
    def stacked_shape(self) -> Shape:
        return self.loops + self.shape

    @property
    def noise_shape(self) -> Shape:
        return self.loops + self.family.noise_shape(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.stacked_shape)


class Origin(NamedTuple):
    """An origin is the call in the user's code that an operation belongs to."""

    # This is the function's name, such as "clip", or else the primitive's.
    name: str
    # `jaxprs.location_of` reads this record of the stack, which comes from JAX.
    traceback: Any


@dataclass(frozen=True, eq=False)
class Op:
    """An operation is a pure function, named after its JAX primitive."""

    name: str
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    apply: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    # It is this site's own sampler, on a key that is not known to be fresh.
    site: Site | None = None


@dataclass(frozen=True, eq=False)
class Draw:
    """A draw gives a site its value."""

    site: Site
    params: tuple[Var, ...]
    output: Var
    # Under `cond` every branch runs. This is true where the draw's branch is the one taken.
    guard: Var
    # A draw keeps its key and the model's sampler until the key is known to be fresh.
    key: Var | None = None
    sampler: Op | None = None

    @property
    def inputs(self) -> tuple[Var, ...]:
        return *self.params, self.guard, *(self.sampler.inputs if self.sampler else ())

    @property
    def outputs(self) -> tuple[Var, ...]:
        return (self.output,)


@dataclass(frozen=True)
class Carry:
    """A carry names a loop's state at its start, before and after a pass, and at its end."""

    initial: Var
    before: Var
    after: Var
    final: Var


@dataclass(frozen=True)
class Stacked:
    """This pairs an array outside a loop (`whole`) with its slice in one pass (`part`)."""

    whole: Var
    part: Var


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop is a `scan`. Its body may also read any variable defined before it."""

    body: tuple["Step", ...]
    carries: tuple[Carry, ...]
    reads: tuple[Stacked, ...]
    writes: tuple[Stacked, ...]
    length: int
    reverse: bool

    @property
    def results(self) -> tuple[Var, ...]:
        """List the variables that a pass carries on or writes."""
        return *(carry.after for carry in self.carries), *(write.part for write in self.writes)

    @cached_property
    def inputs(self) -> tuple[Var, ...]:
        """List every read of a variable in the loop, even of one that the loop defines."""
        return (
            *(var for step in self.body for var in step.inputs),
            *(carry.initial for carry in self.carries),
            *(read.whole for read in self.reads),
            *self.results,
        )

    @cached_property
    def outputs(self) -> frozenset[Var]:
        """Collect every variable that the loop defines, even those inside its body."""
        return frozenset().union(
            *(step.outputs for step in self.body),
            *((carry.before, carry.final) for carry in self.carries),
            (read.part for read in self.reads),
            (write.whole for write in self.writes),
        )

    @property
    def labels(self) -> list[str]:
        return [step.site.label for step, _ in all_steps(self.body) if isinstance(step, Draw)]


Step = Op | Draw | Loop


class Checks(NamedTuple):
    """These programs release whether parameters are valid, grouped by what decides that."""

    of_data: "Program | None" = None
    of_draws: "Program | None" = None


_NO_CHECKS = Checks()


@dataclass(frozen=True, eq=False)
class Program:
    """A program computes a model's release from a key and the dataset's columns.

    Programs are equal when their digests are, so a model traced again is not compiled again.
    """

    steps: tuple[Step, ...]
    constants: Mapping[Var, Any]
    # Every variable has a shape and a dtype.
    types: Mapping[Var, Any]
    key: Var
    data: tuple[Var, ...]
    # Flattened and joined, these give the entries of the structure's arrays.
    release: tuple[Var, ...]
    structure: Structure
    digest: str
    # These sites were left to their own samplers, because their keys may not be fresh.
    keyless: tuple[Site, ...] = ()
    # This says, by source line, why each other site's density is not trusted.
    untrusted: Mapping[str | None, str] = field(default_factory=dict)
    # A second trace met a draw that JAX had cached, with the key of the first.
    has_cached_site: bool = False
    # A plain call rounds these results before it uses them, where XLA would fuse the two steps.
    unfused: frozenset[Var] = frozenset()
    # NumPyro makes these checks of each distribution's parameters in a plain call.
    validity: Checks = _NO_CHECKS
    finite_logits: Checks = _NO_CHECKS

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    @cached_property
    def draws(self) -> list[Draw]:
        return [step for step, _ in all_steps(self.steps) if isinstance(step, Draw)]

    @cached_property
    def sites(self) -> list[Site]:
        return [draw.site for draw in self.draws]

    @cached_property
    def has_other_randomness(self) -> bool:
        """Tell whether the release depends on random draws that belong to no trusted site."""
        return self.key in _pruned(self.steps, set(self.release))[1]

    def reads(self, var: Var) -> bool:
        return var in self.release or any(var in step.inputs for step in self.steps)

    def is_float(self, var: Var) -> bool:
        return holds_floats(self.types[var])

    def size_of(self, var: Var) -> int:
        return math.prod(self.types[var].shape)

    def pruned(self) -> "Program":
        """Drop the steps that cannot reach the release."""
        return replace(self, steps=_pruned(self.steps, set(self.release))[0])

    def releasing(self, results: Sequence[Var]) -> "Program":
        """Make the program that computes just these variables, and releases them."""
        digest = f"{list(results)} of {self.digest}"
        return replace(self, release=tuple(results), digest=digest).pruned()


def holds_floats(array: Any) -> bool:
    """Tell whether an array, or the type of one, has a floating-point dtype."""
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def all_steps(steps: Sequence[Step], passes: int = 1) -> Iterator[tuple[Op | Draw, int]]:
    """Yield every operation and draw, inside loops too, with how often it runs."""
    for step in steps:
        if isinstance(step, Loop):
            yield from all_steps(step.body, passes * step.length)
        else:
            yield step, passes


def rewritten(
    steps: Sequence[Step],
    rewrite: Callable[[Op | Draw], Sequence[Step]],
    rewrite_loop: Callable[[Loop], Loop] = lambda loop: loop,
) -> tuple[Step, ...]:
    """Replace each operation and draw by new steps, and rewrite each loop after its body."""
    return tuple(
        new
        for step in steps
        for new in (
            [rewrite_loop(replace(step, body=rewritten(step.body, rewrite, rewrite_loop)))]
            if isinstance(step, Loop)
            else rewrite(step)
        )
    )


def _pruned(steps: Sequence[Step], needed: set[Var]) -> tuple[tuple[Step, ...], set[Var]]:
    """Keep the steps that the needed variables depend on, and add what they read to the needed."""
    kept: list[Step] = []
    needed = set(needed)
    for step in reversed(steps):
        if isinstance(step, Loop):
            loop, read = _pruned_loop(step, needed)
            if loop.carries or loop.writes:
                kept.append(loop)
                needed |= read
        elif needed.intersection(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    return tuple(reversed(kept)), needed


def _pruned_loop(loop: Loop, needed: set[Var]) -> tuple[Loop, set[Var]]:
    writes = tuple(write for write in loop.writes if write.whole in needed)
    carries = tuple(carry for carry in loop.carries if carry.final in needed)
    while True:
        body, read = _pruned(loop.body, {c.after for c in carries} | {w.part for w in writes})
        live = tuple(carry for carry in loop.carries if carry in carries or carry.before in read)
        if live == carries:
            break
        carries = live
    reads = tuple(each for each in loop.reads if each.part in read)
    read |= {carry.initial for carry in carries} | {each.whole for each in reads}
    return replace(loop, body=body, carries=carries, reads=reads, writes=writes), read

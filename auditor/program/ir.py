"""A traced model as a flat list of steps, with its random draws marked."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from auditor.core.releases import Structure
from auditor.program.families import Family, Shape

Var = int


@dataclass(frozen=True)
class Site:
    """A sample site whose density describes its draws. Equal sites can share their values."""

    # The site's name, made unique if the model repeats it.
    label: str
    family: Family
    shape: Shape
    # The lengths of the loops around it, outermost first.
    loops: Shape
    outcomes: range | None = field(compare=False)
    location: str | None = field(compare=False)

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
    """The call in the user's code that an operation belongs to."""

    # The function's name, such as "clip", or else the primitive's.
    name: str
    # JAX's record of the stack, which `jaxprs.location_of` reads.
    traceback: Any


@dataclass(frozen=True, eq=False)
class Op:
    """A pure operation, under its JAX primitive's name."""

    name: str
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    apply: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None


@dataclass(frozen=True, eq=False)
class Draw:
    site: Site
    params: tuple[Var, ...]
    output: Var
    # Under `cond` every branch runs. This is true where the draw's branch is the one taken.
    guard: Var
    # Until its key is known to be its own: that key, and the model's own sampler.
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
    initial: Var
    before: Var
    after: Var
    final: Var


@dataclass(frozen=True)
class Stacked:
    """A value for each pass of a loop: `whole` outside, and `part` inside."""

    whole: Var
    part: Var


@dataclass(frozen=True, eq=False)
class Loop:
    """A scan. Its body may also read any variable defined before it."""

    body: tuple["Step", ...]
    carries: tuple[Carry, ...]
    reads: tuple[Stacked, ...]
    writes: tuple[Stacked, ...]
    length: int
    reverse: bool

    @property
    def inputs(self) -> tuple[Var, ...]:
        """Every variable that the loop reads, its own among them."""
        return (
            *(var for step in self.body for var in step.inputs),
            *(var for carry in self.carries for var in (carry.initial, carry.after)),
            *(read.whole for read in self.reads),
            *(write.part for write in self.writes),
        )


Step = Op | Draw | Loop


class Checks(NamedTuple):
    """Programs that release whether parameters pass, by what decides them."""

    of_data: "Program | None" = None
    of_draws: "Program | None" = None


_NO_CHECKS = Checks()


@dataclass(frozen=True, eq=False)
class Program:
    """Programs are equal when their digests are, so a model traced again is not compiled again."""

    steps: tuple[Step, ...]
    constants: Mapping[Var, Any]
    # The shape and dtype of every variable.
    types: Mapping[Var, Any]
    key: Var
    data: tuple[Var, ...]
    # Flattened and joined, these give the entries of the form's arrays.
    release: tuple[Var, ...]
    structure: Structure
    digest: str
    # Sites that were left to their own samplers because their keys are not theirs alone.
    keyless: tuple[Site, ...] = ()
    # By line, what is known of the other sites whose densities are not trusted.
    untrusted: Mapping[str | None, str] = field(default_factory=dict)
    # A second trace met a draw that JAX had cached, with the key of the first.
    has_cached_site: bool = False
    # Results that a plain call rounds before it uses them, where XLA would fuse the two steps.
    unfused: frozenset[Var] = frozenset()
    # What NumPyro checks of each distribution's parameters in a plain call.
    validity: Checks = _NO_CHECKS
    finite_logits: Checks = _NO_CHECKS

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    @cached_property
    def draws(self) -> list[Draw]:
        return [step for step, _ in walk(self.steps) if isinstance(step, Draw)]

    @cached_property
    def sites(self) -> list[Site]:
        return [draw.site for draw in self.draws]

    @cached_property
    def has_other_randomness(self) -> bool:
        """Whether the release depends on random draws that belong to no trusted site."""
        return self.key in _pruned(self.steps, set(self.release))[1]

    def reads(self, var: Var) -> bool:
        return var in self.release or any(var in step.inputs for step in self.steps)

    def size_of(self, var: Var) -> int:
        return math.prod(self.types[var].shape)

    def pruned(self) -> "Program":
        """Without the steps that cannot reach the release."""
        return replace(self, steps=_pruned(self.steps, set(self.release))[0])

    def releasing(self, results: Sequence[Var]) -> "Program":
        """The part of this program that computes these variables, which it then releases."""
        digest = f"{list(results)} of {self.digest}"
        return replace(self, release=tuple(results), digest=digest).pruned()


def walk(steps: Sequence[Step], passes: int = 1) -> Iterator[tuple[Op | Draw, int]]:
    """Every operation and draw, with how often it runs."""
    for step in steps:
        if isinstance(step, Loop):
            yield from walk(step.body, passes * step.length)
        else:
            yield step, passes


def rewritten(
    steps: Sequence[Step], rewrite: Callable[[Op | Draw], Sequence[Step]]
) -> tuple[Step, ...]:
    return tuple(
        new
        for step in steps
        for new in (
            [replace(step, body=rewritten(step.body, rewrite))]
            if isinstance(step, Loop)
            else rewrite(step)
        )
    )


def _pruned(steps: Sequence[Step], needed: set[Var]) -> tuple[tuple[Step, ...], set[Var]]:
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

"""Splits a program into its noise steps, and what follows them without reading the data.

A step is a value that reads the data plus noise, or a draw whose parameters read the data. The
release is a function of the steps' outputs and of other randomness that has one law on all
datasets, so no divergence of the release exceeds that of those outputs.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from auditor.program.inverses import is_affine_region
from auditor.program.ir import Draw, Loop, Op, Program, Step, Var, all_steps, rewritten
from auditor.program.monotone import Region
from auditor.program.primitives import Trait, has
from auditor.program.walk import Analysis


class NoiseStep(NamedTuple):
    """Each entry of the draw is scaled and shifted into one entry of the output, and no other."""

    draw: Draw
    chain: Region

    @property
    def output(self) -> Var:
        return self.chain.result


@dataclass(frozen=True, eq=False)
class Steps:
    """These are a program's noise steps, in groups that are independent given earlier outputs."""

    program: Program
    groups: tuple[tuple[NoiseStep, ...], ...]
    # These draws reach nothing but the steps of one group, in the same pass of any loop.
    hidden: tuple[Draw, ...]
    # So many numbers of one run depend on them.
    hidden_work: int
    # These other draws reach some step.
    shared: tuple[Draw, ...]

    @property
    def all(self) -> list[NoiseStep]:
        return [step for group in self.groups for step in group]


@lru_cache(maxsize=32)
def noise_steps(program: Program) -> Steps | None:
    """Find the steps, or return None if the data reach the release in any other way.

    Guarantee: given the steps' outputs, the release reads neither the data nor a hidden draw.
    """
    uses = Counter([*program.release, *_uses(program.steps)])
    candidates = list(_chains(program, program.steps, uses))
    reads_data = _Reach(program.data, candidates)
    reads_data.walk(program.steps)
    if any(reads_data.values[var] for var in program.release) or not reads_data.steps:
        return None
    return _with_hidden_draws(program, [step for step in candidates if step in reads_data.steps])


def drawn_in_passes(program: Program) -> Program:
    """Move into a loop each draw of independent entries that the loop alone reads, row by row."""
    uses, steps = Counter([*program.release, *_uses(program.steps)]), list(program.steps)
    draws = {step.output: step for step in steps if isinstance(step, Draw)}
    for place, loop in enumerate(steps):
        for read in loop.reads if isinstance(loop, Loop) else ():
            draw, latest = draws.get(read.whole), steps[place]
            assert isinstance(latest, Loop)
            if (
                draw
                and uses[read.whole] == 1
                and not any(program.types[v].shape for v in draw.params)
            ):
                site = replace(draw.site, shape=draw.site.shape[1:], loops=(latest.length,))
                body = replace(draw, site=site, output=read.part), *latest.body
                others = tuple(each for each in latest.reads if each != read)
                steps[place] = replace(latest, body=body, reads=others)
    if steps == list(program.steps):
        return program
    return replace(program, steps=tuple(steps), digest=f"{program.digest} in passes").pruned()


def around(program: Program, draw: Draw) -> Steps:
    """Treat one draw as the only step, whatever reads the data after it."""
    return _with_hidden_draws(program, [NoiseStep(draw, Region((), draw.output, draw.output))])


def _uses(steps: Sequence[Step]) -> Iterator[Var]:
    for step in steps:
        yield from step.inputs  # A loop lists every read inside it.


def _chains(
    program: Program, block: Sequence[Step], uses: Mapping[Var, int]
) -> Iterator[NoiseStep]:
    """Follow each draw for as long as it has one use, which scales or shifts its entries."""
    readers = {var: step for step in block if isinstance(step, Op) for var in step.inputs}
    taken: set[Op] = set()
    for step in block:
        if isinstance(step, Loop):
            yield from _chains(program, step.body, uses)
        elif isinstance(step, Draw):
            chain = Region((), step.output, step.output)
            while uses[chain.result] == 1 and (op := readers.get(chain.result)) and op not in taken:
                longer = Region((*chain.ops, op), step.output, op.outputs[0])
                is_entrywise = has(op.name, Trait.ELEMENTWISE) and op.name != "select_n"
                is_alike = program.types[longer.result].shape == step.site.shape
                if step.site.family.is_discrete or not (
                    is_entrywise and is_alike and is_affine_region(program, longer)
                ):
                    break
                chain = longer
            taken.update(chain.ops)
            yield NoiseStep(step, chain)


def _with_hidden_draws(program: Program, steps: list[NoiseStep]) -> Steps:
    """Find the draws that can be summed out pass by pass, and group the steps that share one."""
    blocks = dict(_blocks(program.steps, None))
    across = {var for loop in blocks.values() if loop for var in loop.results}
    groups, hidden, shared, touched = [{step} for step in steps], [], [], set[Var]()
    for draw in program.draws:
        if any(draw is step.draw for step in steps):
            continue
        reach = _Reach([draw.output], steps)
        reached = {var for var, is_reached in reach.walk(program.steps).items() if is_reached}
        is_local = all(blocks[step.draw] is blocks[draw] for step in reach.steps)
        if reach.steps and is_local and not reached & {*program.release, *across}:
            hidden.append(draw)
            touched |= reached | {step.output for step in reach.steps}
            joined = [group for group in groups if group & reach.steps]
            groups = [group for group in groups if group not in joined] + [set().union(*joined)]
        elif reach.steps:
            shared.append(draw)
    work = sum(
        passes * max(map(program.size_of, (*step.inputs, *step.outputs)))
        for step, passes in all_steps(program.steps)
        if touched.intersection(step.outputs)
    )
    ordered = tuple(tuple(step for step in steps if step in group) for group in groups)
    return Steps(program, ordered, tuple(hidden), work, tuple(shared))


def _blocks(steps: Sequence[Step], loop: Loop | None) -> Iterator[tuple[Step, Loop | None]]:
    """Yield each step with the innermost loop around it."""
    for step in steps:
        yield step, loop
        if isinstance(step, Loop):
            yield from _blocks(step.body, step)


class _Reach(Analysis[bool]):
    """A variable's value is true if a source may reach it, other than through a step's output."""

    unknown = True

    def __init__(self, sources: Collection[Var], steps: Sequence[NoiseStep]) -> None:
        super().__init__(dict.fromkeys(sources, True), False)
        self._by_output = {step.output: step for step in steps}
        # The sources reach these steps.
        self.steps: set[NoiseStep] = set()

    def of_step(self, step: Step) -> bool:
        is_reached = any(self.values[var] for var in step.inputs)
        if is_reached and (ended := self._by_output.get(next(iter(step.outputs)))):
            self.steps.add(ended)
            return False
        return is_reached

    def into_pass(self, var: Var) -> bool:
        return self.values[var]

    stacked = into_pass


def merged(steps: Steps) -> Program:
    """Make each step one draw, whose parameters are followed by its chain's given variables."""
    by_last = {(step.chain.ops or (step.draw,))[-1]: step for step in steps.all}
    inner = {part for step in steps.all for part in (step.draw, *step.chain.ops)}

    def rewrite(part: Op | Draw) -> list[Step]:
        if step := by_last.get(part):
            params = (*step.draw.params, *step.chain.given)
            return [replace(step.draw, params=params, output=step.output)]
        return [] if part in inner else [part]

    return replace(steps.program, steps=rewritten(steps.program.steps, rewrite))

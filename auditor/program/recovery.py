"""Finds the variables of a program that its release determines, and computes them from it.

The release and the constants are known. An operation on known values is known. So is the one
unknown behind a known result, if what lies between them is shown to be one-to-one. A loop is undone
pass by pass, for as long as its state stays known. Through a map that is only monotone, such as a
clip or a rounding, the unknown is not determined but enclosed.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from auditor.program import inverses
from auditor.program.intervals import Interval, fixed_values, is_rounding, ranges_of
from auditor.program.ir import Carry, Loop, Op, Program, Stacked, Step, Var
from auditor.program.monotone import Region, along_rays, entry_by_entry
from auditor.program.primitives import Trait, has, linear_positions

_LONGEST_REGION = 64


class Known(NamedTuple):
    """The entries of a variable that `mask` marks lie between two variables of the decoder."""

    mask: np.ndarray
    low: Var
    high: Var

    @property
    def is_exact(self) -> bool:
        return self.low == self.high and bool(self.mask.all())


@dataclass(frozen=True)
class Recovery:
    """A recovery holds what the release tells of each variable, and the program that reads it."""

    # A variable inside loops is known on every pass, and its limits are stacked over them.
    known: Mapping[Var, Known]
    # Its data are the release's arrays.
    decoder: Program
    # It undoes a map that is not affine, or an affine one that mixes entries.
    undoes_curve: bool
    undoes_mixing: bool

    def covers(self, var: Var) -> bool:
        return var in self.known and bool(self.known[var].mask.all())

    def determines(self, var: Var) -> bool:
        return var in self.known and self.known[var].is_exact

    def limits_of(self, variables: Sequence[Var]) -> Program:
        """Make the decoder that releases these variables' lower limits, and then their upper."""
        limits = [self.known[var] for var in variables]
        return self.decoder.releasing([x.low for x in limits] + [x.high for x in limits])


def recover(
    program: Program,
    wanted: Collection[Var],
    *,
    encloses: bool = False,
    given: Mapping[Var, Interval] | None = None,
) -> Recovery:
    """Solve for as many of the `wanted` variables as the release determines, or also encloses.

    Guarantee: in real arithmetic, a known variable lies between its limits in every run.
    Assumes: the variables in `given` lie in those ranges, and no value is NaN or infinite.
    """
    solver = _Solver(program, wanted, encloses, given or {})
    data = [solver.like(var) for var in program.release]
    for var, own in zip(program.release, data, strict=True):
        solver.known.setdefault(var, solver.whole(var, own, own))
    solver.solve(program.steps)
    decoder = replace(
        program,
        steps=tuple(solver.steps),
        types=solver.types,
        data=tuple(data),
        unfused=frozenset(),
        digest=f"decoder {encloses} of {program.digest}",
    )
    undone = solver.undone
    return Recovery(solver.inside | solver.known, decoder, "curve" in undone, "mixing" in undone)


class _Solver:
    """A solver writes the decoder of one block of steps. A loop's body gets a copy of it."""

    def __init__(
        self,
        program: Program,
        wanted: Collection[Var],
        encloses: bool,
        given: Mapping[Var, Interval],
    ) -> None:
        self._program, self._wanted, self._encloses = program, wanted, encloses
        self._fixed = fixed_values(program)
        self._ranges = ranges_of(program, self._fixed, given)
        self.types, self.steps = dict(program.types), list[Step]()
        self.known = {var: self.whole(var, var, var) for var in program.constants}
        # These variables are inside this block's loops.
        self.inside: dict[Var, Known] = {}
        self.undone: set[str] = set()

    def like(self, var: Var, *leading: int) -> Var:
        new = max(len(self.types), next(reversed(self.types)) + 1)
        self.types[new] = jax.ShapeDtypeStruct(
            leading + self.types[var].shape, self.types[var].dtype
        )
        return new

    def whole(self, var: Var, low: Var, high: Var) -> Known:
        return Known(np.broadcast_to(True, self.types[var].shape), low, high)

    def solve(self, steps: Sequence[Step]) -> None:
        """Go forwards and backwards through the steps, until nothing more is learned."""
        self._places = {var: (k, step) for k, step in enumerate(steps) for var in step.outputs}
        tried: dict[Step, object] = {}
        while True:
            written = len(self.steps)
            for step in steps:
                if isinstance(step, Op):
                    self._forwards(step)
            for step in reversed(steps):
                if isinstance(step, Loop):
                    edge = (*step.inputs, *(write.whole for write in step.writes))
                    if tried.get(step) != (state := [*map(self._is_covered, edge)]):
                        tried[step] = state
                        self._through(step)
                elif isinstance(step, Op):
                    for var in step.outputs:
                        self._backwards(step, var)
            if len(self.steps) == written:
                return

    def _is_exact(self, var: Var) -> bool:
        return var in self.known and self.known[var].is_exact

    def _is_covered(self, var: Var) -> bool:
        return var in self.known and bool(self.known[var].mask.all())

    def _forwards(self, op: Op) -> None:
        if all(map(self._is_exact, op.inputs)) and not all(map(self._is_exact, op.outputs)):
            inputs, outputs = [self.known[v].low for v in op.inputs], [*map(self.like, op.outputs)]
            self.steps.append(replace(op, inputs=tuple(inputs), outputs=tuple(outputs)))
            for var, own in zip(op.outputs, outputs, strict=True):
                self.known[var] = self.whole(var, own, own)

    def _backwards(self, op: Op, result: Var) -> None:
        if result not in self.known or all(map(self._is_covered, op.inputs)):
            return
        if has(op.name, Trait.COPIES):
            self._uncopy(op, result)
        elif (region := self._region_behind(result)) and not self._is_covered(region.unknown):
            self._invert(region)

    def _region_behind(self, result: Var) -> Region | None:
        """Gather the fewest operations that compute a result from known values and one unknown."""
        unknowns, ops = {result}, list[Op]()
        while unknowns and len(ops) < _LONGEST_REGION:
            latest = max(unknowns, key=lambda var: self._places.get(var, (-1,))[0])
            step = self._places.get(latest, (-1, None))[1]
            if not isinstance(step, Op):
                return None
            ops.insert(0, step)
            unknowns -= {*step.outputs}
            unknowns |= {var for var in step.inputs if not self._is_exact(var)}
            # Whole numbers have gaps between them, which an enclosure of them would fill.
            if len(unknowns) == 1 and not self._is_rounded(unknown := next(iter(unknowns))):
                return Region(tuple(ops), unknown, result) if unknown in self._wanted else None
        return None

    def _is_rounded(self, var: Var) -> bool:
        step = self._places.get(var, (-1, None))[1]
        return isinstance(step, Op) and is_rounding(self._program, step)

    def _invert(self, region: Region) -> None:
        program, result = self._program, self.known[region.result]
        is_point, is_affine = result.low == result.high, inverses.is_affine_region(program, region)
        mask, inverse = result.mask, None
        if shape := entry_by_entry(program, region, self._ranges):
            is_point &= shape.is_strict
            domain = self._ranges[region.unknown]
            inverse = (
                inverses.of_affine_entries(program, region)
                if is_affine and shape.is_strict
                else inverses.of_monotone_entries(program, region, shape, domain, is_exact=is_point)
            )
        elif not result.is_exact:
            return
        elif is_affine and all(map(self._is_constant, region.given)):
            mask = np.ones(self.types[region.unknown].shape, bool)
            inverse = inverses.of_matrix(program, region, [self._fixed[v] for v in region.given])
        elif shape := along_rays(program, region, self._ranges):
            is_point &= shape.is_strict
            inverse = inverses.of_rays(program, region, shape, is_exact=is_point)
        if inverse is None or not (is_point or self._encloses):
            return
        inputs = [result.low, result.high, *(self.known[var].low for var in region.given)]
        own = np.arange(program.size_of(region.unknown)).reshape(self.types[region.unknown].shape)
        sources = np.where(mask, own, -1)  # An unknown that was broadcast is behind many entries.
        if self._learn(region.unknown, sources, inverse, inputs, is_point):
            self.undone |= {"curve"} if not is_affine else set() if shape else {"mixing"}

    def _is_constant(self, var: Var) -> bool:
        return var in self._fixed and self._fixed[var].shape == self.types[var].shape

    def _uncopy(self, op: Op, result: Var) -> None:
        """Read the operands' entries off the result, where the indices are constants."""
        moved = [op.inputs[k] for k in linear_positions(op.name, len(op.inputs))]
        indices, known = op.inputs[len(moved) :], self.known[result]
        if not all(map(self._is_constant, indices)) or op.params.get("fill_value") is not None:
            return
        for var in {*moved}.intersection(self._wanted):
            if self._is_covered(var):
                continue
            numbered = [
                np.arange(self._program.size_of(x), dtype=float).reshape(self.types[x].shape)
                * (1 if x == var else np.nan)
                for x in moved
            ]
            copied = op.apply(*numbered, *map(self._fixed.get, indices))[op.outputs.index(result)]
            sources = np.where(known.mask, np.nan_to_num(copied, nan=-1), -1).astype(int)
            self._learn(var, sources, lambda *ends: [*ends], known[1:], known.low == known.high)

    def _learn(
        self,
        var: Var,
        sources: np.ndarray,
        inverse: inverses.Inverse,
        inputs: Sequence[Var],
        is_point: bool,
    ) -> bool:
        """Take the entries that `inverse` gives, and say whether any were new.

        `sources` names the entry of the variable that each of those is, or holds −1.
        """
        kind, old = self.types[var], self.known.get(var)
        places = np.full(self._program.size_of(var) + 1, -1)
        places[sources.ravel()] = np.arange(sources.size)
        places = places[:-1].reshape(kind.shape)
        is_new = (places >= 0) & (~old.mask if old else True)
        if not is_new.any():
            return False
        is_point &= old is None or old.low == old.high
        low = self.like(var)
        outputs = (low,) if is_point else (low, self.like(var))
        earlier = old[1:] if old else ()
        apply = partial(_placed, inverse, len(inputs), np.where(is_new, places, -1), kind.dtype)
        self.steps.append(
            Op("inverse", (*inputs, *earlier), outputs, lambda *x: apply(*x)[: len(outputs)])
        )
        self.known[var] = Known(is_new | old.mask if old else is_new, low, outputs[-1])
        return True

    def _through(self, loop: Loop) -> None:
        """Decode a loop's passes, with all carries that stay known if they start known."""
        carries = [carry for carry in loop.carries if self._is_exact(carry.initial)]
        while True:
            inner, reads = self._pass_of(loop, carries)
            kept = [carry for carry in carries if inner._is_exact(carry.after)]
            if kept == carries:
                break
            carries = kept
        own = {v: x for v, x in (inner.inside | inner.known).items() if v in loop.outputs}
        parts = {end for known in own.values() for end in known[1:]}
        wholes = {part: self.like(part, loop.length) for part in sorted(parts)}
        self.inside |= {v: Known(x.mask, wholes[x.low], wholes[x.high]) for v, x in own.items()}
        mapped = [
            Carry(
                self.known[carry.initial].low,
                inner.known[carry.before].low,
                inner.known[carry.after].low,
                self.like(carry.final),
            )
            for carry in carries
        ]
        writes = tuple(Stacked(whole, part) for part, whole in wholes.items())
        self.steps.append(
            replace(loop, body=tuple(inner.steps), carries=(*mapped,), reads=reads, writes=writes)
        )
        self.undone |= inner.undone
        for carry, decoded in zip(carries, mapped, strict=True):
            self.known[carry.final] = self.whole(carry.final, decoded.final, decoded.final)
        for each in (*loop.reads, *loop.writes):
            if each.part in own and own[each.part].mask.all() and not self._is_covered(each.whole):
                self.known[each.whole] = self.whole(each.whole, *self.inside[each.part][1:])

    def _pass_of(
        self, loop: Loop, carries: Sequence[Carry]
    ) -> tuple["_Solver", tuple[Stacked, ...]]:
        """Solve one pass, and list the slices of known arrays that its decoder reads."""
        inner, reads = copy.copy(self), list[Stacked]()
        inner.steps, inner.known, inner.inside, inner.undone = [], dict(self.known), {}, set()
        inner._wanted = loop.outputs.intersection(self._wanted)
        for carry in carries:
            own = self.like(carry.before)
            inner.known[carry.before] = self.whole(carry.before, own, own)
        for each in (*loop.reads, *loop.writes):
            is_new = each.part in loop.outputs and each.part not in inner.known
            if is_new and self._is_covered(each.whole):
                ends = self.known[each.whole][1:]
                parts = {whole: self.like(each.part) for whole in dict.fromkeys(ends)}
                reads += [Stacked(*both) for both in parts.items()]
                inner.known[each.part] = self.whole(each.part, *(parts[end] for end in ends))
        inner.solve(loop.body)
        return inner, tuple(reads)


def _placed(
    inverse: Callable[..., list[Any]], count: int, places: np.ndarray, dtype: Any, *values: Any
) -> list[Any]:
    """Apply an inverse to the first values, and put its entries among the limits that follow."""
    found, earlier = inverse(*map(jnp.asarray, values[:count])), values[count:] or (0, 0)
    if np.array_equal(places.ravel(), np.arange(found[0].size)):
        return [end.reshape(places.shape).astype(dtype) for end in found]
    return [
        jnp.where(places >= 0, end.ravel()[places], old).astype(dtype)
        for end, old in zip(found, earlier, strict=True)
    ]

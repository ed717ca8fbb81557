"""Reads a loop: pass by pass, as a map or a sum over the records, or to a fixed point."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from auditor.program.ir import Loop, Op, Step, Var, all_steps
from auditor.proof import boxes, causes
from auditor.proof.boxes import INF, Box
from auditor.proof.graph import positions
from auditor.proof.lowering import NoRule, holds_numbers
from auditor.proof.nodes import Kind, Node, ancestors
from auditor.proof.rows import Rows, is_fixed
from auditor.proof.values import Lost, Value, Values, is_private, node_of

# These count operations, over all passes. The second is for a loop that reads nothing private.
_MOST_UNROLLED, _FEW_UNROLLED = 4000, 300
_MOST_WIDENINGS = 12


class Loops:
    """This reads loops. `read` reads a body, on the values that are then set."""

    def __init__(self, values: Values, read: Callable[[Sequence[Step]], None]) -> None:
        self._values, self._graph, self._read = values, values.graph, read
        # These are the numbers of passes of the loops that were read to a fixed point.
        self.lengths: dict[int, int] = {}
        # These public values are carried or written by such loops.
        self.carried: list[Node] = []

    def read(self, loop: Loop) -> None:
        values = self._values
        outer = [var for var in dict.fromkeys(loop.inputs) if var not in loop.outputs]
        values.update({var: values.settled(values[var]) for var in outer})
        wholes = [values[read.whole] for read in loop.reads]
        try:
            if any(isinstance(x, Rows) and x.axis == 0 for x in wholes) and self._over_rows(
                loop, outer
            ):
                return
            if not is_fixed(loop.length):
                raise NoRule
            is_short = loop.length <= 1 or self._is_short(loop, outer)
            (self._unrolled if is_short else self._to_fixed_point)(loop)
        except NoRule:
            origins = (step.origin for step, _ in all_steps(loop.body) if isinstance(step, Op))
            reason = "this loop over the records does more than map each, or add up a term for each"
            values.update(dict.fromkeys(loop.outputs, Lost(reason, next(origins, None))))

    def _is_short(self, loop: Loop, outer: Sequence[Var]) -> bool:
        work = loop.length * sum(passes for _, passes in all_steps(loop.body))
        if not loop.labels:
            reads_data = any(is_private(self._values[var]) for var in outer)
            return work <= (_MOST_UNROLLED if reads_data else _FEW_UNROLLED)
        if work <= _MOST_UNROLLED:
            self._values.mattered.add("unrolls")
        return work <= _MOST_UNROLLED and self._values.style.unrolls

    def _slice(self, whole: Value, pick: Callable[[Node], Node]) -> Value:
        """Take the first axis off an array, by a function of its node."""
        if isinstance(whole, Lost):
            return whole
        if isinstance(whole, Rows) and whole.axis:
            return Rows(pick(whole.node), whole.axis - 1, whole.length)
        node = self._values.rows.whole(whole)
        if holds_numbers(node.dtype):
            return pick(node)
        return self._graph.unknown(node.shape[1:], node.dtype, [node])

    def _results(self, loop: Loop) -> list[Any]:
        self._read(loop.body)
        return [self._values.settled(self._values[var]) for var in loop.results]

    def _unrolled(self, loop: Loop) -> None:
        values, order = self._values, -1 if loop.reverse else 1
        state = [values[carry.initial] for carry in loop.carries]
        written = []
        for turn in range(loop.length)[::order]:
            values.update(zip((carry.before for carry in loop.carries), state, strict=True))
            for read in loop.reads:
                values[read.part] = self._slice(values[read.whole], partial(self._at, turn=turn))
            results = self._results(loop)
            state = results[: len(state)]
            written.append(results[len(state) :])
        values.update(zip((carry.final for carry in loop.carries), state, strict=True))
        for number, write in enumerate(loop.writes):
            parts = [each[number] for each in written][::order]
            given, result = [values.type_of(write.part)] * len(parts), values.type_of(write.whole)
            if lost := next((part for part in parts if isinstance(part, Lost)), None):
                values[write.whole] = lost
            elif holds_numbers(result.dtype) or any(map(is_private, parts)):
                (values[write.whole],) = values.applied(
                    "stack", {"axis": 0}, parts, given, [result]
                )
            else:
                values[write.whole] = self._graph.unknown(*result, parts)

    def _at(self, node: Node, turn: int) -> Node:
        return self._graph.take([node], np.asarray(positions(node)[turn]))

    def _over_rows(self, loop: Loop, outer: Sequence[Var]) -> bool:
        """Read a loop that maps each record, or adds a term for each, and say if it is one."""
        graph, values = self._graph, self._values
        wholes: list[Any] = [values[read.whole] for read in loop.reads]
        inside = {*(var for step in loop.body for var in step.inputs), *loop.results}
        shared = [var for var in outer if var in inside] + [x.initial for x in loop.carries]
        if loop.labels or any(is_private(values[var]) for var in shared):
            return False
        if any(isinstance(whole, Lost) for whole in wholes):
            return False
        try:
            rows = [values.rows.row_of(whole, 0, loop.length) for whole in wholes]
        except NoRule:
            return False
        totals = [graph.unknown(*values.type_of(carry.before)) for carry in loop.carries]
        values.update(zip((carry.before for carry in loop.carries), totals, strict=True))
        for read, row in zip(loop.reads, rows, strict=True):
            values[read.part] = graph.reshape(row, row.shape[1:])
        with values.steps.paused():
            results = self._results(loop)
        if not all(isinstance(result, Node) for result in results):
            return False
        own: list[Any] = [*map(_added_to, totals, results), *results[len(totals) :]]
        if (
            None in own
            or set(totals) & set(ancestors(own))
            or any(x.kind == Kind.TOTAL for x in own)
        ):
            return False
        for carry, term in zip(loop.carries, own, strict=False):
            start: Any = values[carry.initial]
            values[carry.final] = graph.each("add", start, values.rows.summed(term, loop.length))
        for write, row in zip(loop.writes, own[len(totals) :], strict=True):
            values[write.whole] = Rows(graph.reshape(row, (1, *row.shape)), 0, loop.length)
        return True

    def _in_any_pass(self, node: Node, loop: int) -> Node:
        graph = self._graph
        if node.is_drawn:
            return graph.through(node, lambda x: graph.regrouped(x, positions(node), x.kind, loop))
        return graph.apply("any_along", [node], node.shape[1:], node.dtype, axes=(0,), loop=loop)

    def _to_fixed_point(self, loop: Loop) -> None:
        """Find ranges for the public state that hold on every pass. Other state must not change."""
        graph, values, steps = self._graph, self._values, self._values.steps
        outer, number = steps.loops, next(values.serials)
        self.lengths[number] = loop.length
        for read in loop.reads:
            values[read.part] = self._slice(
                values[read.whole], partial(self._in_any_pass, loop=number)
            )
        state: list[Any] = [values[carry.initial] for carry in loop.carries]
        self.carried += [start for start in state if not is_private(start)]
        ranges = [None if is_private(x) else self._assumed(x.box, x.dtype) for x in state]

        def renewed() -> list[Any]:
            pairs = zip(state, ranges, strict=True)
            return [x if box is None else graph.input("unknown", box, x.dtype) for x, box in pairs]

        for turn in itertools.count():
            state = renewed()
            values.update(zip((carry.before for carry in loop.carries), state, strict=True))
            with values.trial() as is_kept:
                steps.loops = (*outer, number)
                results = self._results(loop)
                steps.loops = outer
                if not self._widened(state, ranges, results, is_last=turn >= _MOST_WIDENINGS):
                    is_kept.append(True)
                    break
        self.carried += [result for result in results if not is_private(result)]
        # The nodes inside the loop stand for any pass, so the last state gets nodes of its own.
        values.update(zip((carry.final for carry in loop.carries), renewed(), strict=True))
        for write, part in zip(loop.writes, results[len(state) :], strict=True):
            if is_private(part):
                values[write.whole] = _unhidden(part)
            else:
                box = part.box.map(lambda x: np.broadcast_to(x, (loop.length, *x.shape[1:]))[None])
                values[write.whole] = graph.input("unknown", box, part.dtype)

    def _assumed(self, box: Box, dtype: Any) -> Box:
        if box.is_finite.all() or not jnp.issubdtype(dtype, jnp.floating):
            return box
        self._values.mattered.add("assumes_finite")
        is_assumed = self._values.style.assumes_finite
        return boxes.between(box.low, box.high, zero=box.zero) if is_assumed else box

    def _widened(
        self, state: list[Any], ranges: list[Any], results: Sequence[Any], *, is_last: bool
    ) -> bool:
        """Widen whatever a pass takes out of its range, and tell whether anything was."""
        is_lost, ends, flags = False, {}, {}
        for k, (before, box, after) in enumerate(zip(state, ranges, results, strict=False)):
            if isinstance(before, Lost) or after is before:
                continue
            if box is None or is_private(after):
                state[k], ranges[k] = _unhidden(after if is_private(after) else before), None
                is_lost = True
                continue
            grown = boxes.hull(box, self._assumed(after.box, after.dtype))
            widest = boxes.anything(after.dtype, box.shape)
            if grown.is_within(box):
                continue
            if is_last:
                ends[k] = self._assumed(widest, after.dtype)
            elif np.array_equal(grown[:2], box[:2]) and np.array_equal(grown.zero, box.zero):
                flags[k] = grown
            else:
                ends[k] = boxes.meet(_widened_ends(box, grown), widest)
        # A narrow range can overflow where the real numbers do not, so the ends are settled first.
        for k, box in (ends or flags).items():
            ranges[k] = box
        return is_lost or bool(ends or flags)


def _widened_ends(box: Box, grown: Box) -> Box:
    """Move each end that grew to 0, or else to infinity, in all the entries at once."""
    low, high = grown.low, grown.high
    if (low < box.low).any():
        low = np.full(box.shape, 0.0 if (low >= 0).all() else -INF)
    if (high > box.high).any():
        high = np.full(box.shape, 0.0 if (high <= 0).all() else INF)
    return boxes.between(low, high, box.nan, box.inf.any(), grown.zero.any())


def _added_to(total: Node, result: Node) -> Node | None:
    if result.name != "add" or total not in result.args or result.is_coarse:
        return None
    term = result.args[1 - result.args.index(total)]
    return term if term.shape == total.shape else None


def _unhidden(value: Value) -> Lost:
    """Explain a value that a pass hands on, and that reads the data."""
    if isinstance(value, Lost):
        return value
    cause = causes.unhidden(node_of(value), "the next pass of the loop")
    return Lost(str(cause), cause.origin)

"""Reads a program into nodes and steps. This is the abstract interpreter of a proof.

A value is public, or a row, or a total, or lost. Any operation on public values gives a public one.
On the others, a primitive that has no rule loses the proof, and so does whatever reads its result.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from auditor.cutoff import require_time
from auditor.program.families import Finite, LocationScale
from auditor.program.ir import Draw, Loop, Op, Origin, Program, Site, Var, all_steps
from auditor.program.ir import Step as Instruction
from auditor.proof import bounds, boxes
from auditor.proof.bounds import Norm
from auditor.proof.boxes import INF, Box
from auditor.proof.domains import Column, Neighbours
from auditor.proof.graph import FLOAT, Graph, positions
from auditor.proof.lowering import IDENTITIES, NoRule, Params, Type, holds_numbers, lowered
from auditor.proof.nodes import Kind, Node, NoProof, Part, ancestors
from auditor.proof.responses import response_of
from auditor.proof.rows import Operand, RowRules, Rows, Size, is_fixed, row_shape, tiled
from auditor.proof.steps import Steps

# A noisy value goes on through these as it is, since more noise may yet be added to it.
_KEEP_NOISE = {*IDENTITIES, "add", "add_any", "sub", "neg", "convert_element_type", "select_n"}
_CHOICES = (
    dist.BernoulliProbs,
    dist.BernoulliLogits,
    dist.CategoricalProbs,
    dist.CategoricalLogits,
)
_MOST_OPERATIONS, _MOST_UNROLLED, _FEW_UNROLLED = 20_000, 4000, 300
_MOST_WIDENINGS = 12


class Lost(NamedTuple):
    """This stands for a value that may depend on the data in any way."""

    reason: str
    origin: Origin | Site | None


Value = Operand | Lost


@dataclass(frozen=True)
class Style:
    """A style settles the choices that a reading has. Each style gives a valid bound."""

    # Loops that draw noise are read pass by pass, and not to a fixed point.
    unrolls: bool = False
    # Noise that each record gets for itself is credited.
    is_local: bool = False
    # The public state of a loop is taken to be finite. The result must say so.
    assumes_finite: bool = False


class Reading:
    """This reads one program, and keeps the steps that it finds."""

    def __init__(self, program: Program, neighbours: Neighbours, size: Size, style: Style) -> None:
        self._program, self._neighbours, self._size, self._style = program, neighbours, size, style
        self.graph = Graph()
        self.rows = RowRules(self.graph, neighbours, size)
        self.steps = Steps(self.graph, self.rows)
        # These are the numbers of passes of the loops that were read to a fixed point.
        self.lengths: dict[int, int] = {}
        # These public values are carried or written by such loops.
        self.carried: list[Node] = []
        # These fields of the style would have made a difference.
        self.mattered: set[str] = set()
        self._values: dict[Var, Value] = {}
        self._outputs: dict[Node, Node | None] = {}
        self._keys: dict[Node, Any] = {}
        self._serials, self._operations = itertools.count(), 0
        self._uses = Counter([*_reads(program.steps), *program.release])

    def column(self, column: Column, shape: Sequence[Size]) -> Value:
        """Make the value of one of the dataset's arrays."""
        graph, bound = self.graph, column.bound
        if column.moves:
            return graph.input("answers", bound, column.dtype, Kind.TOTAL, column=column)
        if not column.is_private:
            return graph.input("unknown", bounds.spread(bound, tuple(shape)), column.dtype)
        node = graph.input("record", bound, column.dtype, Kind.ROW, column=column)
        if column.radius is not None:
            ids = bounds.fresh_ids(node.number, Norm.L2, node.shape)
            node.bound = bounds.enveloped(bound.box, ids, np.array(column.radius))
        node.is_whole |= column.values is not None and bool((column.values % 1 == 0).all())
        return Rows(node, 0, shape[0])

    def results(self, inputs: Mapping[Var, Value]) -> list[Value]:
        """Read the program on these inputs, and give its results with their steps settled."""
        self._values.update(inputs)
        self._read(self._program.steps)
        return [self._settled(self._value(var)) for var in self._program.release]

    def _type(self, var: Var) -> Type:
        kind = self._program.types[var]
        return Type(kind.shape, kind.dtype)

    def _value(self, var: Var) -> Value:
        if var not in self._values:
            self._values[var] = self._concrete(self._program.constants[var], self._type(var))
        return self._values[var]

    def _concrete(self, value: Any, kind: Type) -> Node:
        if holds_numbers(kind.dtype):
            return self.graph.constant(value, kind.dtype)
        self._keys[node := self.graph.unknown(*kind)] = value
        return node

    def _read(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            require_time()
            if (count := self._operations + 1) > _MOST_OPERATIONS:
                raise NoProof("the program is too long to follow. Write its loop with `scan`")
            self._operations = count
            if isinstance(instruction, Loop):
                self._loop(instruction)
                continue
            if isinstance(instruction, Draw):
                self.graph.origin, read = instruction.site, instruction.params
            else:
                self.graph.origin, read = instruction.origin, instruction.inputs
            args = [*map(self._value, read)]
            for var, value in zip(
                instruction.outputs, self._results_of(instruction, args), strict=True
            ):
                if not isinstance(value, Lost):
                    self.steps.note([_node_of(value)])
                self._values[var] = self._settled(value) if self._uses[var] > 1 else value

    def _results_of(self, instruction: Op | Draw, args: list[Any]) -> Sequence[Value]:
        lost, origin = next((arg for arg in args if isinstance(arg, Lost)), None), self.graph.origin
        try:
            if lost is None and isinstance(instruction, Draw):
                return [self._draw(instruction, [self._settled(arg) for arg in args])]
            if lost is None and isinstance(instruction, Op):
                return [self._responded(value) for value in self._operation(instruction, args)]
        except NoRule:
            lost = Lost(self._why_no_rule(instruction, args), origin)
        assert lost is not None
        return [lost] * len(instruction.outputs)

    def _why_no_rule(self, instruction: Op | Draw, args: Sequence[Value]) -> str:
        if isinstance(instruction, Draw):
            return (
                f"no rule covers `{instruction.site.label}`, whose parameters or shape depend on "
                "the data. Add Laplace, Gaussian or geometric noise, or draw from a Categorical"
            )
        name = (instruction.origin or instruction).name.lstrip("_")
        has_rows = any(isinstance(arg, Rows) for arg in args)
        if not self._neighbours.replaces and (
            has_rows or not any(_is_private(arg) for arg in args)
        ):
            return (
                f"no rule covers `{name}` here. When a record may be removed, the proof follows "
                "only what is done to each record alone, and sums over them"
            )
        return f"no rule covers `{name}` on a value that reads the data. Add the noise before it"

    def _operation(self, op: Op, args: list[Operand]) -> Sequence[Value]:
        given, results = [*map(self._type, op.inputs)], [*map(self._type, op.outputs)]
        noisy = [arg for arg in args if self.steps.is_noisy(_node_of(arg))]
        if noisy and op.name in ("argmax", "argmin") and (found := self._noisy_max(op, args[0])):
            return [found]
        if noisy and self._keeps_noise(op, args, noisy):
            values = self._applied(op.name, op.params, args, given, results)
            if all(self.steps.is_noisy(_node_of(value)) for value in values):
                return values
        args = [self._settled(arg) for arg in args]
        are_fixed = all(is_fixed(size) for each in (*given, *results) for size in each.shape)
        if are_fixed and op.name != "dim_as_value" and not any(map(_is_private, args)):
            return self._public(op, args, results)  # type: ignore[arg-type]
        return self._applied(op.name, op.params, args, given, results)

    def _keeps_noise(self, op: Op, args: Sequence[Operand], noisy: Sequence[Operand]) -> bool:
        if op.name in ("mul", "div"):
            factors = [_node_of(arg).value for arg in args if arg is not noisy[0]]
            is_plain = all(x is not None and np.isfinite(x).all() and x.all() for x in factors)
            return (
                bool(factors) and is_plain and not self.steps.has_lattice_noise(_node_of(noisy[0]))
            )
        return op.name in _KEEP_NOISE and (len(noisy) == 1 or op.name == "select_n")

    def _noisy_max(self, op: Op, scores: Operand) -> Node | None:
        if not isinstance(scores, Node) or scores in self._outputs:
            return None
        (axis,), (shape, dtype) = op.params["axes"], self._type(op.outputs[0])
        box = boxes.between(np.zeros((1, *shape)), scores.shape[axis] - 1)
        output = partial(self.graph.input, "output", box, dtype)
        return self.steps.noisy_max(scores, axis, 1 if op.name == "argmax" else -1, output)

    def _public(self, op: Op, args: Sequence[Node], results: Sequence[Type]) -> list[Node]:
        """Apply an operation to public values. Constants get the very value that JAX gives."""
        values = [self._keys.get(arg, arg.value) for arg in args]
        are_constant = all(value is not None for value in values)
        try:
            found = lowered(self.graph, op.name, op.params, args, results)
            if not are_constant or all(node.value is not None for node in found):
                return found
        except NoRule:
            if not are_constant:
                return [self.graph.unknown(*kind, args) for kind in results]
        return [self._concrete(*each) for each in zip(op.apply(*values), results, strict=True)]

    def _applied(
        self,
        name: str,
        params: Params,
        args: Sequence[Operand],
        given: Sequence[Type],
        results: Sequence[Type],
    ) -> list[Operand]:
        """Apply a primitive row by row if possible, and else to whole arrays, or raise NoRule."""
        are_fixed = all(is_fixed(size) for result in results for size in result.shape)
        if marks := self.rows.real_rows(name, args):
            return [marks]
        if name == "dim_as_value" or not are_fixed or any(isinstance(arg, Rows) for arg in args):
            try:
                return self.rows.apply(name, params, args, given, results)
            except NoRule:
                if not self._neighbours.replaces:
                    raise
        return [*lowered(self.graph, name, params, [self.rows.whole(arg) for arg in args], results)]

    def _output(self, value: Operand) -> Node:
        """Make the public node for what a step publishes."""
        node = _node_of(value)
        box = node.box
        if isinstance(value, Rows):
            box = box.map(lambda x: x.reshape(1, -1)[:, tiled(value)])
        output = self.graph.input("output", box, node.dtype)
        output.is_whole = node.is_whole
        return output

    def _may_be_local(self) -> bool:
        if self._neighbours.replaces and self._neighbours.changing == 1:
            self.mattered.add("is_local")
            return self._style.is_local
        return False

    def _settled(self, value: Any) -> Any:
        """Replace a noisy value by its step's output, if a law covers its noise."""
        if isinstance(value, Lost) or not self.steps.is_noisy(node := _node_of(value)):
            return value
        if isinstance(value, Rows) and not self._may_be_local():
            return value
        if node not in self._outputs:
            origin = self.graph.origin
            self._outputs[node] = self.steps.settled(node, partial(self._output, value))
            self.graph.origin = origin
        return self._outputs[node] or value

    def _responded(self, value: Value) -> Value:
        """Replace rows by their step's output, if each record's own draws already hide it."""
        if not isinstance(value, Rows) or not any(arg.is_drawn for arg in _near(value.node)):
            return value
        if not self._may_be_local():
            return value
        if (node := value.node) not in self._outputs:
            step = response_of(
                self._neighbours, node, self.steps.loops, partial(self._output, value)
            )
            if step is None:
                return value
            self.steps.found.append(step)
            self._outputs[node] = step.output
        return self._outputs[node] or value

    def _stretched(self, value: Operand, given: Type, result: Type) -> Operand:
        """Cast a draw's parameter, and broadcast it as NumPy would."""
        cast = given._replace(dtype=result.dtype)
        (value,) = self._applied("convert_element_type", {}, [value], [given], [cast])
        axes = tuple(range(len(result.shape) - len(given.shape), len(result.shape)))
        params = {"broadcast_dimensions": axes}
        return self._applied("broadcast_in_dim", params, [value], [cast], [result])[0]

    def _draw(self, draw: Draw, args: list[Operand]) -> Operand:
        self.graph.origin = site = draw.site
        result, given = self._type(draw.output), [*map(self._type, draw.params)]
        law, real = site.family.distribution, Type(site.shape, FLOAT)
        if law is dist.MultivariateNormal:
            args[1], given[1] = (
                self._diagonal(args[1]),
                given[1]._replace(shape=given[1].shape[:-1]),
            )
        if isinstance(site.family, LocationScale) or law is dist.Exponential:
            params = [self._stretched(*each, real) for each in zip(args, given, strict=True)]
            box = (
                boxes.between(0, INF, zero=False)
                if law is dist.Exponential
                else boxes.between(-INF, INF)
            )
            noise, types = self._drawn(draw, real, box, []), [real] * 2
            (value,) = self._applied(
                "div" if len(params) == 1 else "mul", {}, [noise, params[-1]], types, [real]
            )
            location, part = _node_of(params[0]).value, _node_of(noise).without("reshape").part
            if (
                part
                and len(params) == 2
                and not (site.is_direct and _node_of(params[1]).box.low.max() == 1)
            ):
                self.steps.scales[part.serial] = _node_of(params[1])
            if len(params) == 2 and (location is None or location.any()):
                (value,) = self._applied("add", {}, [params[0], value], types, [real])
            return self._stretched(value, real, result)
        outcomes = given[0].shape[-1:] if law in _CHOICES[2:] else ()
        if is_fixed(math.prod(site.shape)) and not any(map(_is_private, args)):
            return self._drawn(draw, result, _support(site, args), args)  # type: ignore[arg-type]
        full = Type((*site.shape, *outcomes), FLOAT)
        params = [self._stretched(*each, full) for each in zip(args, given, strict=True)]
        rows = params[0]
        if isinstance(rows, Rows) and rows.axis == len(site.shape):
            rows = self.rows.whole(rows)
        if isinstance(rows, Rows) and not (self._neighbours.replaces and law in _CHOICES):
            own = [self.rows.row_of(each, rows.axis, rows.length) for each in params]
            return self._drawn(draw, result, _support(site, own), own, rows)
        if law not in _CHOICES or (isinstance(rows, Rows) and self._neighbours.changing > 1):
            raise NoRule
        box = _support(site, []).map(lambda x: np.broadcast_to(x, (1, *site.shape)))
        return self.steps.choice(
            site, _node_of(rows), self.graph.input("output", box, result.dtype)
        )

    def _diagonal(self, factor: Operand) -> Node:
        """Give the scales of a multivariate normal whose entries are independent."""
        if not isinstance(factor, Node) or factor.value is None or np.tril(factor.value, -1).any():
            raise NoRule
        return self.graph.constant(np.diagonal(factor.value, 0, -2, -1))

    def _drawn(
        self, draw: Draw, kind: Type, box: Box, args: Sequence[Node], like: Rows | None = None
    ) -> Operand:
        """Make a new draw's value. It has rows if its shape is symbolic, or `like` has them."""
        axis, length = (like.axis, like.length) if like else (None, None)
        if axis is None and not all(map(is_fixed, kind.shape)):
            axis, length = self.rows.symbolic_axis(kind.shape)
        shape = row_shape(kind.shape, axis, length)
        if not (size := math.prod(shape)):
            return self.graph.constant(np.zeros(shape), kind.dtype)
        part = Part(draw, next(self._serials), np.arange(size)[None], self.steps.loops)
        box = box.map(lambda x: np.broadcast_to(x, (1, size)))
        node = self.graph.drawn(
            part, box, kind.dtype, Kind.PUBLIC if axis is None else Kind.ROW, args
        )
        node = self.graph.reshape(node, shape)
        return node if axis is None else Rows(node, axis, length)

    def _loop(self, loop: Loop) -> None:
        outer = [var for var in dict.fromkeys(loop.inputs) if var not in loop.outputs]
        for var in outer:
            self._values[var] = self._settled(self._value(var))
        wholes = [self._values[read.whole] for read in loop.reads]
        if any(isinstance(x, Rows) and x.axis == 0 for x in wholes) and self._over_rows(
            loop, outer
        ):
            return None
        if not is_fixed(loop.length):
            return self._lose(loop, "a loop over the records does more than add up a term for each")
        work = loop.length * sum(passes for _, passes in all_steps(loop.body))
        if loop.labels and work <= _MOST_UNROLLED:
            self.mattered.add("unrolls")
        reads_data = any(_is_private(self._values[var]) for var in outer)
        most = (
            _MOST_UNROLLED * self._style.unrolls
            if loop.labels
            else _MOST_UNROLLED
            if reads_data
            else _FEW_UNROLLED
        )
        try:
            return (
                self._unrolled(loop)
                if work <= most or loop.length <= 1
                else self._to_fixed_point(loop)
            )
        except NoRule:
            return self._lose(loop, "no rule covers how this loop reads or writes the records")

    def _lose(self, loop: Loop, reason: str) -> None:
        first = next((step for step, _ in all_steps(loop.body) if isinstance(step, Op)), None)
        self._values.update(
            dict.fromkeys(loop.outputs, Lost(reason, first.origin if first else None))
        )

    def _slice(self, whole: Value, pick: Any) -> Value:
        """Take the first axis off an array, by a function of its node."""
        if isinstance(whole, Lost):
            return whole
        if isinstance(whole, Rows) and whole.axis:
            return Rows(pick(whole.node), whole.axis - 1, whole.length)
        node = self.rows.whole(whole)
        return (
            pick(node)
            if holds_numbers(node.dtype)
            else self.graph.unknown(node.shape[1:], node.dtype, [node])
        )

    def _unrolled(self, loop: Loop) -> None:
        graph, values = self.graph, self._values
        state = [values[carry.initial] for carry in loop.carries]
        written: list[list[Value]] = []
        for turn in range(loop.length)[:: -1 if loop.reverse else 1]:
            values.update(zip((carry.before for carry in loop.carries), state, strict=True))
            for read in loop.reads:
                values[read.part] = self._slice(
                    values[read.whole],
                    lambda x, turn=turn: graph.take([x], np.asarray(positions(x)[turn])),
                )
            self._read(loop.body)
            state = [self._settled(self._value(carry.after)) for carry in loop.carries]
            written.append([self._settled(self._value(write.part)) for write in loop.writes])
        values.update(zip((carry.final for carry in loop.carries), state, strict=True))
        for number, write in enumerate(loop.writes):
            parts: list[Any] = [each[number] for each in written][:: -1 if loop.reverse else 1]
            given, result = [self._type(write.part)] * len(parts), self._type(write.whole)
            if lost := next((part for part in parts if isinstance(part, Lost)), None):
                values[write.whole] = lost
            elif holds_numbers(result.dtype) or any(map(_is_private, parts)):
                (values[write.whole],) = self._applied("stack", {"axis": 0}, parts, given, [result])
            else:
                values[write.whole] = graph.unknown(*result, parts)

    def _over_rows(self, loop: Loop, outer: Sequence[Var]) -> bool:
        """Read a loop over the records that maps each, or adds a term for each, and say if it does."""
        graph, values = self.graph, self._values
        wholes: list[Any] = [values[read.whole] for read in loop.reads]
        shared = [values[var] for var in outer if all(var != read.whole for read in loop.reads)]
        inside = set(_reads(loop.body)) | set(loop.results)
        if (
            loop.labels
            or any(map(_is_private, shared))
            or any(read.whole in inside for read in loop.reads)
        ):
            return False
        try:
            rows = [
                self.rows.row_of(whole, 0, loop.length)
                for whole in wholes
                if not isinstance(whole, Lost)
            ]
        except NoRule:
            return False
        if len(rows) < len(wholes) or any(row.shape[0] != 1 for row in rows):
            return False
        totals = [graph.unknown(*self._type(carry.before)) for carry in loop.carries]
        values.update(zip((carry.before for carry in loop.carries), totals, strict=True))
        for read, row in zip(loop.reads, rows, strict=True):
            values[read.part] = graph.reshape(row, row.shape[1:])
        with self.steps.paused():
            self._read(loop.body)
        results: list[Any] = [self._value(var) for var in loop.results]
        if not all(isinstance(result, Node) for result in results):
            return False
        terms = [_added_to(*each) for each in zip(totals, results, strict=False)]
        own: list[Any] = [*terms, *results[len(terms) :]]
        if (
            None in terms
            or set(totals) & set(ancestors(own))
            or any(x.kind == Kind.TOTAL for x in own)
        ):
            return False
        for carry, term in zip(loop.carries, own, strict=False):
            start: Any = values[carry.initial]
            values[carry.final] = graph.each("add", start, self.rows.summed(term, loop.length))
        for write, row in zip(loop.writes, own[len(terms) :], strict=True):
            values[write.whole] = Rows(graph.reshape(row, (1, *row.shape)), 0, loop.length)
        return True

    def _in_pass(self, node: Node, loop: int) -> Node:
        graph = self.graph
        if node.is_drawn:
            return graph.through(node, lambda x: graph.regrouped(x, positions(node), x.kind, loop))
        return graph.apply("any_along", [node], node.shape[1:], node.dtype, axes=(0,), loop=loop)

    def _to_fixed_point(self, loop: Loop) -> None:
        """Find ranges for the public state that hold on every pass. Any other state must not change."""
        graph, values, steps = self.graph, self._values, self.steps
        outer, count, number = steps.loops, len(steps.found), next(self._serials)
        self.lengths[number] = loop.length
        for read in loop.reads:
            values[read.part] = self._slice(values[read.whole], partial(self._in_pass, loop=number))
        state: list[Any] = [values[carry.initial] for carry in loop.carries]
        self.carried += [start for start in state if not _is_private(start)]
        ranges = [None if _is_private(start) else self._assumed(start.box) for start in state]
        for turn in itertools.count():
            del steps.found[count:]
            for k, box in enumerate(ranges):
                state[k] = state[k] if box is None else graph.input("unknown", box, state[k].dtype)
                values[loop.carries[k].before] = state[k]
            steps.loops = (*outer, number)
            try:
                self._read(loop.body)
                results = [self._settled(self._value(var)) for var in loop.results]
            finally:
                steps.loops = outer
            if not self._widened(state, ranges, results, is_last=turn >= _MOST_WIDENINGS):
                break
        self.carried += [result for result in results if not _is_private(result)]
        values.update(
            zip((carry.final for carry in loop.carries), self._finals(state, ranges), strict=True)
        )
        for write, part in zip(loop.writes, results[len(state) :], strict=True):
            if _is_private(part):
                values[write.whole] = _unhidden(part)
            else:
                box = part.box.map(lambda x: np.broadcast_to(x, (loop.length, *x.shape[1:]))[None])
                values[write.whole] = graph.input("unknown", box, part.dtype)

    def _finals(self, state: Sequence[Any], ranges: Sequence[Box | None]) -> list[Value]:
        """Make new nodes for the last state, since the nodes inside the loop stand for any pass."""
        pairs = zip(state, ranges, strict=True)
        return [x if box is None else self.graph.input("unknown", box, x.dtype) for x, box in pairs]

    def _assumed(self, box: Box) -> Box:
        if box.is_finite.all():
            return box
        self.mattered.add("assumes_finite")
        return (
            boxes.between(box.low, box.high, zero=box.zero) if self._style.assumes_finite else box
        )

    def _widened(
        self, state: list[Any], ranges: list[Any], results: Sequence[Any], *, is_last: bool
    ) -> bool:
        """Widen whatever a pass takes out of its range, and tell whether anything was."""
        has_changed, ends, flags = False, {}, {}
        for k, (before, box, after) in enumerate(zip(state, ranges, results, strict=False)):
            if isinstance(before, Lost) or after is before:
                continue
            if box is None or _is_private(after):
                state[k], ranges[k], has_changed = (
                    _unhidden(after if _is_private(after) else before),
                    None,
                    True,
                )
                continue
            grown = boxes.hull(box, self._assumed(after.box) if after.is_float else after.box)
            if not np.array_equal(grown[:2], box[:2]) or not np.array_equal(grown.zero, box.zero):
                ends[k] = boxes.meet(
                    _widened_ends(box, grown), boxes.anything(after.dtype, box.shape)
                )
            elif not grown.is_within(box):
                flags[k] = grown
            if is_last and (k in ends or k in flags):
                ends[k] = self._assumed(boxes.anything(after.dtype, box.shape))
        # A narrow range can overflow where the real numbers do not, so the ends are settled first.
        for k, box in (ends or flags).items():
            ranges[k] = box
        return has_changed or bool(ends or flags)


def _widened_ends(box: Box, grown: Box) -> Box:
    """Move each end that grew to 0, or else to infinity, in all the entries at once."""
    low, high = grown.low, grown.high
    if (low < box.low).any():
        low = np.full(box.shape, 0.0 if (low >= 0).all() else -INF)
    if (high > box.high).any():
        high = np.full(box.shape, 0.0 if (high <= 0).all() else INF)
    return boxes.between(low, high, box.nan, box.inf.any(), grown.zero.any())


def _support(site: Site, args: Sequence[Node]) -> Box:
    """Bound a draw that is not scaled standard noise, from its parameters."""
    law = site.family.distribution
    if isinstance(site.family, Finite) and site.outcomes:
        return boxes.between(site.outcomes[0], site.outcomes[-1])
    given = [boxes.hull_over(arg.box, None) for arg in args]
    if not all(box.is_finite for box in given):
        return boxes.anything(FLOAT, ())
    if law is dist.Uniform:
        return boxes.hull(*given)
    if law in (dist.GeometricProbs, dist.GeometricLogits):
        least, most = (1e-9, 1) if law is dist.GeometricProbs else (-20, INF)
        is_short = least < given[0].low and given[0].high <= most
        return boxes.between(0, 2.0**52) if is_short else boxes.anything(FLOAT, ())
    if law is dist.Gamma and all(box.low > 0 for box in given):
        return boxes.between(0, INF, zero=False)
    return boxes.anything(FLOAT, ())


def _node_of(value: Operand) -> Node:
    return value.node if isinstance(value, Rows) else value


def _is_private(value: Value) -> bool:
    return not isinstance(value, Node) or value.kind != Kind.PUBLIC


def _near(node: Node) -> list[Node]:
    """List what a small row is computed from."""
    return ancestors([node], lambda x: x.is_input or x.size > 64) if node.size <= 64 else []


def _added_to(total: Node, result: Node) -> Node | None:
    if result.name != "add" or total not in result.args or result.is_coarse:
        return None
    term = result.args[1 - result.args.index(total)]
    return term if term.shape == total.shape else None


def _unhidden(value: Value) -> Lost:
    if isinstance(value, Lost):
        return value
    return Lost(
        "a loop carries or writes a value that reads the data and has no noise of its own. Add the "
        "noise within the pass",
        _node_of(value).origin,
    )


def _reads(instructions: Sequence[Instruction]) -> Iterator[Var]:
    return (var for instruction in instructions for var in instruction.inputs)

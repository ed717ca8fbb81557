"""Reads a program into nodes and steps. This is the abstract interpreter of a proof.

Any operation on public values gives a public one. On the others, a primitive that has no rule
loses the proof, and so does whatever reads its result.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from auditor.cutoff import require_time
from auditor.program.ir import Draw, Loop, Op, Program, Step, Var
from auditor.proof import bounds, draws
from auditor.proof.bounds import Norm
from auditor.proof.domains import Column, Neighbours
from auditor.proof.loops import Loops
from auditor.proof.lowering import IDENTITIES, NoRule, Type, lowered
from auditor.proof.nodes import Kind, Node, NoProof
from auditor.proof.rows import Operand, Rows, Size, is_fixed
from auditor.proof.sizes import SYMBOL
from auditor.proof.values import Lost, Style, Value, Values, is_private, node_of

# A noisy value goes on through these as it is, since more noise may yet be added to it.
_KEEP_NOISE = {*IDENTITIES, "add", "add_any", "sub", "neg", "convert_element_type", "select_n"}
_MOST_OPERATIONS = 20_000


class Reading:
    """This reads one program. Its `values` then hold the steps that it found."""

    def __init__(self, program: Program, neighbours: Neighbours, size: Size, style: Style) -> None:
        self._program, self._replaces = program, neighbours.replaces
        self.values = Values(program, neighbours, size, style)
        self.loops = Loops(self.values, self._read)
        self._graph, self._steps, self._operations = self.values.graph, self.values.steps, 0
        self._uses = Counter(
            [*(v for step in program.steps for v in step.inputs), *program.release]
        )

    def column(self, column: Column, shape: Sequence[Size]) -> Value:
        """Make the value of one of the dataset's arrays."""
        graph, bound = self._graph, column.bound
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
        self.values.update(inputs)
        self._read(self._program.steps)
        return [self.values.settled(self.values[var]) for var in self._program.release]

    def _read(self, steps: Sequence[Step]) -> None:
        values = self.values
        for step in steps:
            require_time()
            self._operations += 1
            if self._operations > _MOST_OPERATIONS:
                raise NoProof("the program is too long to follow. Write its loop with `scan`")
            if isinstance(step, Loop):
                self.loops.read(step)
                continue
            for var, value in zip(step.outputs, self._results_of(step), strict=True):
                if not isinstance(value, Lost):
                    self._steps.note([node_of(value)])
                # Noise hides a value only once, so one that is read twice is a step's output.
                values[var] = values.settled(value) if self._uses[var] > 1 else value

    def _results_of(self, step: Op | Draw) -> Sequence[Value]:
        values = self.values
        origin, read = (
            (step.site, step.params) if isinstance(step, Draw) else (step.origin, step.inputs)
        )
        self._graph.origin = origin
        args: list[Any] = [values[var] for var in read]
        if lost := next((arg for arg in args if isinstance(arg, Lost)), None):
            return [lost] * len(step.outputs)
        try:
            if isinstance(step, Draw):
                return [draws.value_of(values, step, [*map(values.settled, args)])]
            return [*map(values.responded, self._operation(step, args))]
        except NoRule:
            return [Lost(self._why_no_rule(step, args), origin)] * len(step.outputs)

    def _why_no_rule(self, step: Op | Draw, args: Sequence[Value]) -> str:
        if isinstance(step, Draw):
            return (
                f"no rule covers `{step.site.label}` with parameters like these. Add Laplace, "
                "Gaussian or geometric noise to each entry, or draw from a Categorical"
            )
        name = (step.origin or step).name.lstrip("_")
        has_rows = any(isinstance(arg, Rows) for arg in args)
        if not self._replaces and (has_rows or not any(map(is_private, args))):
            return (
                f"no rule covers `{name}` here. When a record may be removed, the proof follows "
                "only what is done to each record alone, and sums over them"
            )
        return f"no rule covers `{name}` on a value that reads the data. Add the noise before it"

    def _operation(self, op: Op, args: list[Operand]) -> Sequence[Operand]:
        values = self.values
        given, results = [*map(values.type_of, op.inputs)], [*map(values.type_of, op.outputs)]
        noisy = [arg for arg in args if self._steps.is_noisy(node_of(arg))]
        if noisy and op.name in ("argmax", "argmin"):
            sign = 1 if op.name == "argmax" else -1
            if winner := values.noisy_max(args[0], op.params["axes"][0], sign, results[0]):
                return [winner]
        if noisy and self._keeps_noise(op, args, noisy):
            found = values.applied(op.name, op.params, args, given, results)
            if all(self._steps.is_noisy(node_of(value)) for value in found):
                return found
        args = [*map(values.settled, args)]
        are_fixed = all(is_fixed(size) for each in (*given, *results) for size in each.shape)
        if not are_fixed or op.name == "dim_as_value":
            return values.applied(op.name, op.params, args, given, results)
        # The size may hide in a parameter, or in the body of a `cond` or a `while`.
        if not self._replaces and SYMBOL in str(op.params):
            raise NoRule
        if any(map(is_private, args)):
            return values.applied(op.name, op.params, args, given, results)
        return self._public(op, [*map(node_of, args)], results)

    def _keeps_noise(self, op: Op, args: Sequence[Operand], noisy: Sequence[Operand]) -> bool:
        if op.name not in ("mul", "div"):
            return op.name in _KEEP_NOISE and (len(noisy) == 1 or op.name == "select_n")
        factors = [node_of(arg).value for arg in args if arg is not noisy[0]]
        is_plain = all(x is not None and np.isfinite(x).all() and x.all() for x in factors)
        return bool(factors) and is_plain and not self._steps.has_lattice_noise(node_of(noisy[0]))

    def _public(self, op: Op, args: Sequence[Node], results: Sequence[Type]) -> list[Node]:
        """Apply an operation to public values. Constants get the very value that JAX gives."""
        given = [self.values.keys_of.get(arg, arg.value) for arg in args]
        are_constant = all(value is not None for value in given)
        try:
            found = lowered(self._graph, op.name, op.params, args, results)
            if not are_constant or all(node.value is not None for node in found):
                return found
        except NoRule:
            if not are_constant:
                return [self._graph.unknown(*kind, args) for kind in results]
        return [*map(self.values.concrete, op.apply(*given), results)]

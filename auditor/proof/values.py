"""Holds the value of each variable while a program is read, and turns noisy values into steps.

A value is public, or has a row for each record, or is a total of them, or is lost.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from auditor.program.ir import Origin, Program, Site, Var
from auditor.proof import boxes
from auditor.proof.domains import Neighbours
from auditor.proof.graph import Graph
from auditor.proof.lowering import NoRule, Params, Type, holds_numbers, lowered
from auditor.proof.nodes import Kind, Node, ancestors
from auditor.proof.responses import response_of
from auditor.proof.rows import Operand, RowRules, Rows, Size, is_fixed, tiled
from auditor.proof.steps import Steps

_LARGEST_RESPONSE = 64


class Lost(NamedTuple):
    """This stands for a value that may depend on the data in any way."""

    reason: str
    origin: Origin | Site | str | None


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


def node_of(value: Operand) -> Node:
    return value.node if isinstance(value, Rows) else value


def is_private(value: Value) -> bool:
    return not isinstance(value, Node) or value.kind != Kind.PUBLIC


class Values(dict[Var, Value]):
    """This maps each variable of a program to its value. A constant gets one when it is read."""

    def __init__(self, program: Program, neighbours: Neighbours, size: Size, style: Style) -> None:
        super().__init__()
        self._program, self.neighbours, self.style = program, neighbours, style
        self.graph = Graph()
        self.rows = RowRules(self.graph, neighbours, size)
        self.steps = Steps(self.graph, self.rows)
        # These number the draws and the loops.
        self.serials = itertools.count()
        # These fields of the style would have made a difference.
        self.mattered: set[str] = set()
        # These constants are not numbers, such as a fixed key.
        self.keys_of: dict[Node, Any] = {}
        self._outputs: dict[Node, Node | None] = {}

    def __missing__(self, var: Var) -> Value:
        self[var] = self.concrete(self._program.constants[var], self.type_of(var))
        return self[var]

    def type_of(self, var: Var) -> Type:
        kind = self._program.types[var]
        return Type(kind.shape, kind.dtype)

    def concrete(self, value: Any, kind: Type) -> Node:
        if holds_numbers(kind.dtype):
            return self.graph.constant(value, kind.dtype)
        self.keys_of[node := self.graph.unknown(*kind)] = value
        return node

    def applied(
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
                if not self.neighbours.replaces:
                    raise
        return [*lowered(self.graph, name, params, [*map(self.rows.whole, args)], results)]

    @contextmanager
    def trial(self) -> Iterator[list[bool]]:
        """Forget the steps that are found meanwhile, unless something is put in the list."""
        count, outputs, is_kept = len(self.steps.found), self._outputs.copy(), list[bool]()
        yield is_kept
        if not is_kept:
            del self.steps.found[count:]
            self._outputs = outputs

    def settled(self, value: Any) -> Any:
        """Replace a noisy value by its step's output, if a law covers its noise."""
        if isinstance(value, Lost) or not self.steps.is_noisy(node := node_of(value)):
            return value
        if isinstance(value, Rows) and not self._may_be_local():
            return value
        if node not in self._outputs:
            origin = self.graph.origin
            self._outputs[node] = self.steps.settled(node, partial(self._output, value))
            self.graph.origin = origin
        return self._outputs[node] or value

    def noisy_max(self, scores: Operand, axis: int, sign: int, result: Type) -> Node | None:
        """Give the output of a step that releases which noisy score wins, if a law covers it."""
        if not isinstance(scores, Node) or self._outputs.get(scores):
            return None
        box = boxes.between(np.zeros((1, *result.shape)), scores.shape[axis] - 1)
        output = partial(self.graph.input, "output", box, result.dtype)
        return self.steps.noisy_max(scores, axis, sign, output)

    def responded(self, value: Operand) -> Operand:
        """Replace rows by their step's output, if each record's own draws already hide it."""
        if not isinstance(value, Rows) or (node := value.node).size > _LARGEST_RESPONSE:
            return value
        near = ancestors([node], lambda x: x.is_input or x.size > _LARGEST_RESPONSE)
        if not (any(x.part and x.kind == Kind.ROW for x in near) and self._may_be_local()):
            return value
        if not self._outputs.get(node):
            output = partial(self._output, value)
            if step := response_of(self.neighbours, node, self.steps.loops, output):
                self.steps.found.append(step)
                self._outputs[node] = step.output
        return self._outputs.get(node) or value

    def _may_be_local(self) -> bool:
        if self.neighbours.replaces and self.neighbours.changing == 1:
            self.mattered.add("is_local")
            return self.style.is_local
        return False

    def _output(self, value: Operand) -> Node:
        """Make the public node for what a step publishes."""
        node = node_of(value)
        box = node.box
        if isinstance(value, Rows):
            box = box.map(lambda x: x.reshape(1, -1)[:, tiled(value)])
        output = self.graph.input("output", box, node.dtype)
        output.is_whole = node.is_whole
        return output

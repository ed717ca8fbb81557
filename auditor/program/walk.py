"""Propagates abstract values forwards through a program (abstract interpretation).

The walk owns the environment, the order of the steps and the fixed point of each `scan`. It needs
no case for other control flow: a `cond` that holds a site is inlined when the jaxpr is read, and
any other `cond` or `while` is one operation, for which no analysis has a rule.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from auditor.program.ir import Draw, Loop, Op, Step, Var

Value = TypeVar("Value")


class Analysis(Generic[Value]):
    """A subclass supplies abstract values and rules. A rule that it omits concludes nothing.

    Guarantee: after `walk`, a variable's value holds in every run and on every pass of its loops.
    Assumes: each rule is sound, `unknown` holds for any variable, and `join` gives a value that
    holds wherever either argument does, in a lattice of finite height.
    """

    unknown: Value
    # If this is false, `of_step` judges each loop whole, and all its variables get that value.
    enters_loops = True

    def __init__(self, given: Mapping[Var, Value], others: Value) -> None:
        """Start from the values of some inputs, and one value for all other inputs."""
        self.values: dict[Var, Value] = defaultdict(lambda: others, given)

    def join(self, first: Value, second: Value) -> Value:
        return first if first == second else self.unknown

    def of_step(self, step: Step) -> Value:
        """Give the value of all outputs of a step that has no more specific rule."""
        return self.unknown

    def of_draw(self, draw: Draw) -> Value:
        return self.of_step(draw)

    def of_op(self, op: Op) -> Sequence[Value]:
        return [self.of_step(op)] * len(op.outputs)

    def into_pass(self, var: Var) -> Value:
        """Give the value inside a pass of a variable that is carried or sliced into it."""
        return self.unknown

    def stacked(self, var: Var) -> Value:
        """Give the value of the array that stacks a variable over the passes of its loop."""
        return self.unknown

    def walk(self, steps: Sequence[Step]) -> dict[Var, Value]:
        """Apply the rules to these steps, and return the value of every variable."""
        for step in steps:
            if isinstance(step, Op):
                for var, value in zip(step.outputs, self.of_op(step), strict=True):
                    self._assign(var, value)
            elif isinstance(step, Draw):
                self._assign(step.output, self.of_draw(step))
            elif self.enters_loops:
                self._walk_to_fixed_point(step)
            else:
                value = self.of_step(step)
                for var in step.outputs:
                    self._assign(var, value)
        return self.values

    def _walk_to_fixed_point(self, loop: Loop) -> None:
        for read in loop.reads:
            self._assign(read.part, self.into_pass(read.whole))
        for carry in loop.carries:
            self._assign(carry.before, self.into_pass(carry.initial))
        walked_with = None
        while (carried := [self.values[carry.before] for carry in loop.carries]) != walked_with:
            walked_with = carried
            self.walk(loop.body)
            for carry in loop.carries:
                self._assign(carry.before, self.into_pass(carry.after))
        for carry in loop.carries:
            self._assign(carry.final, self.values[carry.before])
        for write in loop.writes:
            self._assign(write.whole, self.stacked(write.part))

    def _assign(self, var: Var, value: Value) -> None:
        # Joining keeps what earlier passes found, and ends a loop even if a rule is not monotone.
        self.values[var] = self.join(self.values[var], value) if var in self.values else value

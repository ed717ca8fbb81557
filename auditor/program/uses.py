"""Finds where each variable of a program is used, and the values of those that never vary."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from auditor.program.flow import Flow, Flows, analyse
from auditor.program.interpreter import results_of
from auditor.program.ir import Loop, Op, Program, Stacked, Step, Var


class Use(NamedTuple):
    """A use is one read of a variable, by a step or else by the release."""

    step: Step | None
    # The read happens again in every pass of these loops, which are listed outermost first.
    loops: tuple[Loop, ...]


class Uses:
    """This indexes a program by variable.

    JAX wraps a raw key anew for each call that takes it. All wrappings of one array count as one
    variable, which is made where the array is.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._uses: dict[Var, list[Use]] = defaultdict(list)
        self._loops: dict[Var, tuple[Loop, ...]] = {}
        self._wrapping_of: dict[Var, Var] = {}
        self._same_as: dict[Var, Var] = {}
        self._values: dict[Var, np.ndarray] = {}
        self._index(program.steps, ())
        self._add(program.release, Use(None, ()))

    def of(self, var: Var) -> list[Use]:
        return self._uses[self._same_as.get(var, var)]

    def loops_around(self, var: Var) -> tuple[Loop, ...]:
        """Give the loops in each pass of which the variable is made again."""
        return self._loops.get(self._same_as.get(var, var), ())

    def is_used_once(self, var: Var) -> bool:
        """Tell whether each value that the variable takes is read exactly once."""
        return [use.loops for use in self.of(var)] == [self.loops_around(var)]

    def known_value(self, var: Var) -> np.ndarray | None:
        """Compute a variable that no data or noise reaches, stacked over the loops around it."""
        if var in self._program.constants:
            return np.asarray(self._program.constants[var])
        if self._flows[var]:
            return None
        if var not in self._values:
            self._values[var] = self._computed(var)
        return self._values[var]

    def constant_value(self, var: Var) -> np.ndarray | None:
        """Compute a variable that has one value in every run and every pass."""
        stacked = self.known_value(var)
        if stacked is None or not stacked.size:
            return None
        passes = stacked.reshape(-1, *self._program.types[var].shape)
        return np.asarray(passes[0]) if (passes == passes[0]).all() else None

    @cached_property
    def _flows(self) -> Flows:
        return analyse(self._program, lambda draw, _: Flow.NONLINEAR)

    def _computed(self, var: Var) -> np.ndarray:
        """Write the variable out of each loop around it, and run only the steps that it needs."""
        program, types = self._program, dict(self._program.types)
        changed: dict[Step, Step] = {}
        for loop in reversed(self.loops_around(var)):
            part, var = var, len(types)
            types[var] = jax.ShapeDtypeStruct((loop.length, *types[part].shape), types[part].dtype)
            body = tuple(changed.get(step, step) for step in loop.body)
            changed[loop] = replace(loop, body=body, writes=(Stacked(var, part), *loop.writes))
        steps = tuple(changed.get(step, step) for step in program.steps)
        needed = replace(program, steps=steps, types=types).releasing([var])
        with jax.ensure_compile_time_eval():
            (value,) = results_of(replace(needed, data=()), [])
        return np.asarray(value).reshape(types[var].shape)

    def _add(self, read: Sequence[Var], use: Use) -> None:
        for var in read:
            self.of(var).append(use)

    def _index(self, steps: Sequence[Step], loops: tuple[Loop, ...]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._index_loop(step, loops)
            elif isinstance(step, Op) and step.name == "random_wrap":
                (raw,), (key,) = step.inputs, step.outputs
                self._same_as[key] = self._wrapping_of.setdefault(raw, key)
                if self._same_as[key] == key:
                    self._loops[key] = self.loops_around(raw)
                    self._add([raw], Use(step, self._loops[key]))
            else:
                self._add(step.inputs, Use(step, loops))
                self._loops.update(dict.fromkeys(step.outputs, loops))

    def _index_loop(self, loop: Loop, outer: tuple[Loop, ...]) -> None:
        inner = (*outer, loop)
        for carry in loop.carries:
            self._add([carry.initial], Use(loop, outer))
            self._loops.update({carry.before: inner, carry.final: outer})
        for read in loop.reads:
            self._add([read.whole], Use(loop, outer))
            self._loops[read.part] = inner
        self._index(loop.body, inner)
        self._add(loop.results, Use(loop, inner))
        self._loops.update({write.whole: outer for write in loop.writes})

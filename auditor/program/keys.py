"""Decides which draws have fresh keys, and so are independent of all other randomness.

A key is fresh if it comes from the run's key along a path on which every key is used once, or is
divided into parts that do not overlap. Neither the data nor the noise may choose a part.
"""

import math
from dataclasses import replace

import numpy as np

from auditor.program.ir import Draw, Op, Program, Step, Var, rewritten
from auditor.program.uses import Use, Uses
from auditor.program.walk import Analysis

# Given fresh keys that nothing else uses, these give fresh keys.
_KEEP_FRESH = {
    *("random_split", "random_wrap", "random_unwrap", "fork"),
    *("squeeze", "reshape", "transpose", "copy", "stack", "unstack", "concatenate", "split"),
}
_SLICES = {"slice", "dynamic_slice"}
_PASS_ON = {"random_fold_in", "broadcast_in_dim", "convert_element_type", "gather", "select_n"}


def releases_key(program: Program) -> bool:
    """Tell whether the run's key, or a key made from it, is in the release."""
    keys = _Keys({program.key: True}, False)
    keys.walk(program.steps)
    return any(keys.values[var] for var in program.release)


def trust_fresh_draws(program: Program) -> Program:
    """Detach draws on fresh keys from their keys, and turn the others into plain operations.

    Guarantee: given its parameters, a remaining draw is independent of all other randomness.
    Assumes: JAX's `split` and `fold_in` give independent keys.
    """
    program = program.pruned()
    keys = _FreshKeys(program)
    keys.walk(program.steps)
    trusted = {d for d in program.draws if d.key is not None and keys.is_spent_once(d.key)}

    def settled(step: Op | Draw) -> list[Step]:
        if isinstance(step, Draw) and step.sampler:
            if step in trusted:
                return [replace(step, key=None, sampler=None)]
            return [replace(step.sampler, site=step.site)]
        return [step]

    # A direct draw from a fixed key is often a public constant, such as initial weights.
    keyless = tuple(d.site for d in program.draws if d not in trusted and not d.site.is_direct)
    return replace(program, steps=rewritten(program.steps, settled), keyless=keyless).pruned()


class _Keys(Analysis[bool]):
    """A variable's value is true if it may hold a key that comes from the run's."""

    unknown = True

    def of_step(self, step: Step) -> bool:
        return False

    def into_pass(self, var: Var) -> bool:
        return self.values[var]

    stacked = into_pass

    def of_op(self, op: Op) -> list[bool]:
        is_passed_on = op.name in _KEEP_FRESH | _SLICES | _PASS_ON
        return [is_passed_on and any(self.values[var] for var in op.inputs)] * len(op.outputs)


class _FreshKeys(Analysis[bool]):
    """A variable's value is true if it holds only fresh keys, typed or raw."""

    unknown = False

    def __init__(self, program: Program) -> None:
        super().__init__({program.key: True}, False)
        self._program, self._uses = program, Uses(program)
        self._is_divided: dict[Var, bool] = {}

    def is_spent_once(self, var: Var) -> bool:
        """Tell whether the variable is a fresh key with only one use."""
        return self.values[var] and self._uses.is_used_once(var)

    # So a carried key is fresh only if every pass hands on a fresh key that it has not used.
    into_pass = stacked = is_spent_once

    def of_op(self, op: Op) -> list[bool]:
        return [self._keeps_fresh(op)] * len(op.outputs)

    def _keeps_fresh(self, op: Op) -> bool:
        if not (op.inputs and self.values[op.inputs[0]]):
            return False
        key, size_of = op.inputs[0], self._program.size_of
        only_adds_axes = op.name == "broadcast_in_dim" and size_of(key) == size_of(op.outputs[0])
        if op.name in _KEEP_FRESH or only_adds_axes:
            return all(map(self.is_spent_once, op.inputs))
        if key not in self._is_divided:
            self._is_divided[key] = self._has_disjoint_uses(key)
        return self._is_divided[key]

    def _has_disjoint_uses(self, key: Var) -> bool:
        """Tell whether all uses slice the keys, or all fold numbers in, and no two overlap."""
        uses = self._uses.of(key)
        names = {use.step.name if isinstance(use.step, Op) else None for use in uses}
        if not (names <= _SLICES or names == {"random_fold_in"}):
            return False
        # Each pass of its own loops has another key, so parts are compared within a pass.
        passes = math.prod(loop.length for loop in self._uses.loops_around(key))
        taken = []
        for use in uses:
            if (parts := self._parts_taken(key, use)) is None or not parts.size:
                return False
            taken.append(parts.reshape(passes, -1))
        return bool(np.diff(np.sort(np.hstack(taken), axis=1), axis=1).all())

    def _parts_taken(self, key: Var, use: Use) -> np.ndarray | None:
        """Number the parts of a key that a use takes, in each pass of the loops around the use."""
        op, types = use.step, self._program.types
        assert isinstance(op, Op)
        loops, shape = tuple(loop.length for loop in use.loops), types[op.outputs[0]].shape
        operands = []
        for var in op.inputs[1:]:
            if (value := self._uses.known_value(var)) is None:
                return None
            own = types[var].shape
            around = value.shape[: value.ndim - len(own)]
            missing = len(loops) + len(shape) - value.ndim
            operands.append(value.astype(np.int64).reshape(around + (1,) * missing + own))
        entries = np.arange(self._program.size_of(key)).reshape(types[key].shape)
        if op.name == "random_fold_in":
            parts = entries * 2**32 + operands[0]
        elif op.name == "slice":
            strides = op.params["strides"] or [1] * len(shape)
            bounds = map(slice, op.params["start_indices"], op.params["limit_indices"], strides)
            parts = entries[tuple(bounds)]
        else:  # JAX moves a dynamic slice back inside the array.
            axes = zip(operands, np.indices(shape), entries.shape, shape, strict=True)
            parts = entries[tuple(at.clip(0, n - size) + k for at, k, n, size in axes)]
        return np.broadcast_to(parts, loops + shape)

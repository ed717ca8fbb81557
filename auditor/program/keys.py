"""Decides which draws are independent of all others, by following their random keys.

A key is fresh if it comes from the run's key along a path on which every key is used once, or is
divided into parts that do not overlap. A density describes a draw only if its key is fresh.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from auditor.program.ir import Draw, Loop, Op, Program, Step, Var, rewritten

_KEEP_FRESH = ("random_split", "unstack", "squeeze", "reshape", "fork")


def trust_fresh_draws(program: Program) -> Program:
    """Detach draws on fresh keys from their keys, and turn the others into plain operations."""
    program = program.pruned()
    trusted = _Keys(program).fresh_draws(program.steps, {program.key})

    def settled(step: Op | Draw) -> list[Step]:
        if isinstance(step, Draw) and step.sampler:
            return [replace(step, key=None, sampler=None) if step in trusted else step.sampler]
        return [step]

    keyless = tuple(draw.site for draw in program.draws if draw not in trusted)
    return replace(program, steps=rewritten(program.steps, settled), keyless=keyless).pruned()


class _Keys:
    def __init__(self, program: Program) -> None:
        self._constants = program.constants
        self._users: dict[Var, list[Step | None]] = defaultdict(list)
        self._note_uses(program.steps, program.release)

    def _note_uses(self, steps: Sequence[Step], results: Sequence[Var]) -> set[Var]:
        """Returns the variables that these steps use and do not define."""
        used, defined = set(results), set()
        for var in results:
            self._users[var].append(None)
        for step in steps:
            if isinstance(step, Loop):
                ends = [c.after for c in step.carries] + [w.part for w in step.writes]
                own = {c.before for c in step.carries} | {r.part for r in step.reads}
                # Every pass uses an outer variable again, so the loop counts as one more user.
                inputs = [*self._note_uses(step.body, ends) - own]
                inputs += [c.initial for c in step.carries] + [r.whole for r in step.reads]
                defined |= {c.final for c in step.carries} | {w.whole for w in step.writes}
            else:
                inputs = list(step.inputs)
                defined.update(step.outputs)
            for var in inputs:
                self._users[var].append(step)
            used.update(inputs)
        return used - defined

    def fresh_draws(self, steps: Sequence[Step], fresh: set[Var]) -> set[Draw]:
        """Adds the fresh keys that these steps make to `fresh`."""
        draws: set[Draw] = set()
        for step in steps:
            if isinstance(step, Loop):
                draws |= self._fresh_draws_in_loop(step, fresh)
            elif isinstance(step, Draw):
                if self._is_spent_once(step.key, fresh):
                    draws.add(step)
            elif step.inputs and step.inputs[0] in fresh and self._keeps_fresh(step):
                fresh.update(step.outputs)
        return draws

    def _is_spent_once(self, key: Var | None, fresh: set[Var]) -> bool:
        return key is not None and key in fresh and len(self._users[key]) == 1

    def _keeps_fresh(self, op: Op) -> bool:
        users = self._users[op.inputs[0]]
        if op.name in _KEEP_FRESH:
            return len(users) == 1
        alike = [user for user in users if isinstance(user, Op) and user.name == op.name]
        if len(alike) < len(users):
            return False
        if op.name == "random_fold_in":
            salts = [self._constants.get(user.inputs[1]) for user in alike]
            scalars = {int(salt) for salt in salts if salt is not None and salt.shape == ()}
            return len(scalars) == len(salts)
        if op.name == "slice" and op.params["start_indices"]:
            spans = sorted(
                (u.params["start_indices"][0], u.params["limit_indices"][0]) for u in alike
            )
            return all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
        return False

    def _fresh_draws_in_loop(self, loop: Loop, fresh: set[Var]) -> set[Draw]:
        parts = {read.part for read in loop.reads if self._is_spent_once(read.whole, fresh)}
        carries = [carry for carry in loop.carries if self._is_spent_once(carry.initial, fresh)]
        while True:  # A carried key is fresh on every pass only if each pass hands on a fresh one.
            inside = parts | {carry.before for carry in carries}
            draws = self.fresh_draws(loop.body, inside)
            renewed = [carry for carry in carries if self._is_spent_once(carry.after, inside)]
            if renewed == carries:
                fresh.update(carry.final for carry in carries)
                return draws
            carries = renewed

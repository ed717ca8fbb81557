"""Finds which latent entries can be recovered from the release.

The ratio of two posterior densities bounds the release's loss from below only in those entries.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from auditor.posterior.model import Model
from auditor.program.intervals import POSITIVE, is_rounding
from auditor.program.ir import Op, Program, Step
from auditor.program.jaxprs import described
from auditor.program.primitives import Trait, has
from auditor.program.recovery import recover


def revealed_by_release(model: Model) -> np.ndarray:
    """Return, for each continuous and then each discrete entry, whether the release fixes it."""
    return _recoverable(model)[0]


def why_hidden(model: Model, own_file: str) -> str | None:
    """Return why the release is not one-to-one in the latents, to follow "because", or None."""
    program, (revealed, lossy_op) = model.release.program, _recoverable(model)
    readers = (
        s for s in program.steps if isinstance(s, Op) and set(s.inputs) & {*program.data[1:]}
    )
    if model.release.reads_data:
        return f"{described(op, own_file) if (op := next(readers, None)) else 'it'} reads the data"
    if lossy_op and not revealed.all():
        return f"{described(lossy_op, own_file)} is not known to be one-to-one in the latents"
    owners = [each.name for each in model.latents for _ in range(each.size)]
    hidden = np.flatnonzero(~revealed)
    return f"latent site {owners[hidden[0]]!r} is not released in full" if hidden.size else None


def _recoverable(model: Model) -> tuple[np.ndarray, Op | None]:
    """Return which entries are recoverable, and the first operation that cannot be undone."""
    is_positive = [x.is_positive for x in model.latents for _ in range(x.size)][: model.width]
    return _recoverable_in(model.release.program, tuple(is_positive))


@lru_cache(maxsize=32)
def _recoverable_in(
    program: Program, is_positive: tuple[bool, ...]
) -> tuple[np.ndarray, Op | None]:
    """The program takes the continuous latents as its key, and the discrete as its first data."""
    program, latents = _without_casts(program), (program.key, program.data[0])
    ops = [step for step in program.steps if isinstance(step, Op)]
    ranges = {program.key: POSITIVE} if all(is_positive) else {}
    for op in ops:
        if op.name == "slice" and op.inputs == (program.key,):
            own = is_positive[op.params["start_indices"][0] : op.params["limit_indices"][0]]
            ranges |= {op.outputs[0]: POSITIVE} if all(own) else {}
    reached = set(latents)
    for step in program.steps:
        if reached.intersection(step.inputs):
            reached.update(step.outputs)
    known = recover(program, reached, given=ranges).known
    masks = [known[v].mask if v in known else np.zeros(program.size_of(v), bool) for v in latents]
    lossy = (
        op
        for op in ops
        if not has(op.name, Trait.COPIES)
        and known.keys() & {*op.outputs}
        and reached.intersection(op.inputs) - known.keys()
    )
    return np.concatenate(masks), next(lossy, None)


def _without_casts(program: Program) -> Program:
    """Call it a copy where a discrete latent, which comes as a float, is cast to a wide integer."""
    whole, steps = {program.data[0]}, list[Step]()
    for step in program.steps:
        if isinstance(step, Op) and step.inputs and whole.issuperset(step.inputs):
            is_wide = program.types[step.outputs[0]].dtype.itemsize >= 4
            if is_rounding(program, step) and is_wide:
                step = replace(step, name="copy")
            if has(step.name, Trait.COPIES):
                whole.update(step.outputs)
        steps.append(step)
    return replace(program, steps=tuple(steps))

"""Proves which latent entries can be recovered from the release.

The ratio of two posterior densities bounds the release's loss from below only in those entries.
"""

from typing import Any

import numpy as np

from auditor.posterior.model import Model
from auditor.program.ir import Op, Program, Var
from auditor.program.jaxprs import described
from auditor.program.primitives import Trait, has, linear_positions

_LARGEST_CONSTANT = 100_000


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
    """Return which entries are recoverable, and the first operation that loses track of them."""
    program, count = model.release.program, model.width + model.first_outcomes.size
    lossy_op = None
    # `sources` maps each entry of a variable to the latent entry that it determines, or to NaN.
    everything = np.arange(count, dtype=float)
    sources = {program.key: everything[: model.width], program.data[0]: everything[model.width :]}
    constants, altered = dict(program.constants), set[Var]()
    positive = np.flatnonzero([x.is_positive for x in model.latents for _ in range(x.size)])
    for op in (step for step in program.steps if isinstance(step, Op)):
        # These give NaN for negative numbers, so they are followed only from a positive latent.
        if has(op.name, Trait.ONE_TO_ONE_IF_POSITIVE) and op.inputs[0] in sources.keys() - altered:
            own = sources[op.inputs[0]]
            sources[op.outputs[0]] = np.where(np.isin(own, positive), own, np.nan)
            altered.update(op.outputs)
        elif any(var in sources for var in op.inputs):
            followed = _propagated(op, program, sources, constants, model.width)
            sources.update(zip(op.outputs, followed, strict=False))
            lossy_op = lossy_op or (op if all(np.isnan(each).all() for each in followed) else None)
            if not has(op.name, Trait.COPIES) or altered.intersection(op.inputs):
                altered.update(op.outputs)
        elif all(var in constants for var in op.inputs) and all(
            program.size_of(var) <= _LARGEST_CONSTANT for var in op.outputs
        ):
            constants.update(zip(op.outputs, op.apply(*map(constants.get, op.inputs)), strict=True))
    found = [np.ravel(sources[var]) for var in program.release if var in sources]
    return np.isin(everything, np.concatenate([[], *found])), lossy_op


def _propagated(
    op: Op, program: Program, sources: dict[Var, Any], constants: dict[Var, Any], width: int
) -> list[np.ndarray]:
    """Return the `sources` of an operation's results, or [] unless it is known to be invertible."""
    result = program.types[op.outputs[0]]
    others = [var for var in op.inputs if var not in sources]
    own = next(sources[var] for var in op.inputs if var in sources)
    if has(op.name, Trait.COPIES):
        moved = [op.inputs[k] for k in linear_positions(op.name, len(op.inputs))]
        rest = op.inputs[len(moved) :]
        if not all(var in constants for var in rest) or op.params.get("fill_value") is not None:
            return []
        marked = [sources.get(var, np.full(program.types[var].shape, np.nan)) for var in moved]
        return [np.asarray(x) for x in op.apply(*marked, *map(constants.get, rest))]
    if has(op.name, Trait.ONE_TO_ONE):
        return [own]
    if op.name == "convert_element_type":
        is_wide_int = result.dtype.kind == "i" and result.dtype.itemsize >= 4
        is_wide_float = result.dtype.kind == "f" and result.dtype.itemsize >= 4
        return [np.where(is_wide_float or is_wide_int & (own >= width), own, np.nan)]
    if op.name in ("add", "sub", "mul", "div") and len(others) == 1 and others[0] in constants:
        other = np.asarray(constants[others[0]])
        keeps = np.isfinite(other) & ((other != 0) | (op.name in ("add", "sub")))
        keeps &= op.name != "div" or result.dtype.kind == "f"
        return [np.broadcast_to(np.where(keeps, own, np.nan), result.shape)]
    return []

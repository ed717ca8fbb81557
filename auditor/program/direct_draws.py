"""Gives the draws that a model makes by `jax.random` the form that NumPyro's sites have.

JAX draws only standard noise, and has no call of its own for a categorical draw. So a constant
factor on the noise becomes the site's scale, and the argmax of logits plus Gumbel noise becomes a
categorical site. Each rewrite keeps the law of the release, since the noise has no other use.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from auditor.program.families import FAMILIES, Finite
from auditor.program.ir import Draw, Op, Program, Step, Var, all_steps, rewritten
from auditor.program.keys import trust_fresh_draws
from auditor.program.uses import Uses

# JAX reduces random bits modulo the range, and in 32 bits a wider range is visibly uneven.
_WIDEST_RANGE_IN_32_BITS = 2**16


def with_trusted_sites(program: Program) -> Program:
    """Keep as sites the draws whose law is known and whose key is fresh, and name direct ones."""
    if not any(site.is_direct for site in program.sites):
        return trust_fresh_draws(program)
    ranges = _Ranges(program.pruned())
    merger = _Merger(trust_fresh_draws(ranges.rewritten()))
    return _with_unique_labels(merger.rewritten())


class _Rewrite:
    """A rewrite replaces a program's steps one by one, and may add variables."""

    def __init__(self, program: Program) -> None:
        self._program, self._uses = program, Uses(program)
        self._types, self._constants = dict(program.types), dict(program.constants)

    def rewritten(self) -> Program:
        steps = rewritten(self._program.steps, self._replacement)
        changed = replace(self._program, steps=steps, types=self._types, constants=self._constants)
        return changed.pruned()

    def _replacement(self, step: Op | Draw) -> list[Step]:
        raise NotImplementedError

    def _new(self, shape: tuple[int, ...], dtype: Any) -> Var:
        self._types[var := len(self._types)] = jax.ShapeDtypeStruct(shape, dtype)
        return var

    def _constant(self, value: Any) -> Var:
        value = np.asarray(value)
        self._constants[var := self._new(value.shape, value.dtype)] = value
        return var


class _Ranges(_Rewrite):
    """This gives each `randint` its outcomes, or else makes it a plain operation."""

    def _replacement(self, step: Op | Draw) -> list[Step]:
        if not (isinstance(step, Draw) and step.site.is_direct and step.sampler):
            return [step]
        family = step.site.family
        if family.distribution is not dist.DiscreteUniform:
            return [step]
        low, stop = map(self._uses.constant_value, step.params)
        if low is None or stop is None or not {low.dtype.kind, stop.dtype.kind} <= set("iu"):
            return [step.sampler]
        drawn_as = np.iinfo(step.sampler.params["jaxpr"].out_avals[0].dtype)
        if not all(drawn_as.min <= int(x) <= drawn_as.max for x in (*low.flat, *stop.flat)):
            return [step.sampler]
        bounds = low, np.where(stop > low, stop - 1, low)
        assert isinstance(family, Finite)
        outcomes = family.outcomes(bounds)
        if outcomes is None or family.distrust_reason(bounds):
            return [step.sampler]
        if drawn_as.bits < 64 and len(outcomes) > _WIDEST_RANGE_IN_32_BITS:
            return [step.sampler]
        params = tuple(self._constant(bound.astype(int)) for bound in bounds)
        return [replace(step, site=replace(step.site, outcomes=outcomes), params=params)]


class _Merger(_Rewrite):
    """This merges a direct draw with the operations that are its only use."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._makers = {var: step for step, _ in all_steps(program.steps) for var in step.outputs}

    def _replacement(self, step: Op | Draw) -> list[Step]:
        if isinstance(step, Op) and step.name in ("mul", "div"):
            return self._scaled(step) or [step]
        if isinstance(step, Op) and step.name == "argmax":
            return self._categorical(step) or [step]
        return [step]

    def _private_maker(self, var: Var) -> Op | Draw | None:
        return self._makers.get(var) if self._uses.is_used_once(var) else None

    def _private_draw(self, var: Var, result: Var) -> Draw | None:
        """Find the direct draw that makes this operand, if each entry feeds one of the result."""
        draw = self._private_maker(var)
        if isinstance(draw, Draw) and draw.site.is_direct:
            return draw if draw.site.shape == self._types[result].shape else None
        return None

    def _scaled(self, op: Op) -> list[Step] | None:
        (result,) = op.outputs
        for noise, other in [op.inputs, op.inputs[::-1]] if op.name == "mul" else [op.inputs]:
            draw = self._private_draw(noise, result)
            if draw is None or self._types[result].dtype != self._types[noise].dtype:
                continue
            # The last parameter is the scale or the rate, and a direct draw's location is 0.
            name = draw.site.family.parameters[-1]
            if name not in ("scale", "rate"):
                continue
            if (factor := self._uses.constant_value(other)) is None:
                continue
            grows = (op.name == "mul") == (name == "scale")
            with np.errstate(all="ignore"):
                value = (np.multiply if grows else np.divide)(
                    self._constants[draw.params[-1]], factor
                )
            if np.all((value > 0) & np.isfinite(value)):
                params = (*draw.params[:-1], self._constant(value))
                self._makers[result] = replace(draw, params=params, output=result)
                return [self._makers[result]]
        return None

    def _categorical(self, op: Op) -> list[Step] | None:
        total = self._private_maker(op.inputs[0])
        if not (isinstance(total, Op) and total.name == "add"):
            return None
        (axis,), shape = op.params["axes"], self._types[op.inputs[0]].shape
        for noise, logits in (total.inputs, total.inputs[::-1]):
            draw, given = self._standard_gumbel(noise, op.inputs[0]), self._types[logits]
            if draw is None or len(given.shape) != len(shape) or given.shape[axis] != shape[axis]:
                continue
            steps: list[Step] = []
            if axis != len(shape) - 1:
                steps.append(self._moved_last(logits, axis, op))
                (logits,) = steps[0].outputs
            site = replace(
                draw.site,
                label="jax.random.categorical",
                family=FAMILIES[dist.CategoricalLogits],
                shape=self._types[op.outputs[0]].shape,
                outcomes=range(shape[axis]),
            )
            return [*steps, Draw(site, (logits,), op.outputs[0], draw.guard)]
        return None

    def _standard_gumbel(self, var: Var, result: Var) -> Draw | None:
        cast = self._private_maker(var)
        if isinstance(cast, Op) and cast.name == "convert_element_type":
            var = cast.inputs[0] if self._types[var].dtype == np.float32 else var
        draw = self._private_draw(var, result)
        if draw is None or draw.site.family.distribution is not dist.Gumbel:
            return None
        return draw if np.all(self._constants[draw.params[1]] == 1) else None

    def _moved_last(self, var: Var, axis: int, user: Op) -> Op:
        kind = self._types[var]
        order = (*(k for k in range(len(kind.shape)) if k != axis), axis)
        moved = self._new(tuple(kind.shape[k] for k in order), kind.dtype)

        def apply(value: Any) -> list[Any]:
            return [jax.lax.transpose(value, order)]

        return Op("transpose", (var,), (moved,), apply, {"permutation": order}, user.origin)


def _with_unique_labels(program: Program) -> Program:
    """Number the direct sites of each name in order, as the reader does NumPyro's."""
    taken = {site.label for site in program.sites if not site.is_direct}
    unused: dict[str, Iterator[str]] = {}

    def labelled(step: Op | Draw) -> list[Step]:
        if not (isinstance(step, Draw) and step.site.is_direct):
            return [step]
        name = step.site.label
        labels = (name if k == 1 else f"{name}#{k}" for k in itertools.count(1))
        label = next(each for each in unused.setdefault(name, labels) if each not in taken)
        return [replace(step, site=replace(step.site, label=label))]

    return replace(program, steps=rewritten(program.steps, labelled))

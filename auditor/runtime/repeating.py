"""Many independent draws of a mechanism as one loop, which compiles as quickly as one draw does."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from auditor.runtime.program import Draw, Loop, Op, Program, Stacked, Step, Var, rewritten
from auditor.runtime.releases import Form


def repeated(once: Program, draws: int, form: Form) -> Program:
    """The program that releases a list of so many runs of this one, in this form."""
    types = dict(once.types)

    def like(var: Var, *leading: int) -> Var:
        types[len(types)] = jax.ShapeDtypeStruct(leading + types[var].shape, types[var].dtype)
        return len(types) - 1

    def in_loop(step: Op | Draw) -> list[Step]:
        if isinstance(step, Op):
            return [step]
        return [replace(step, site=replace(step.site, loops=(draws, *step.site.loops)))]

    key, keys = like(once.key), like(once.key, draws)
    splitting = Op("random_split", (key,), (keys,), lambda key: [jax.random.split(key, draws)])
    writes = tuple(Stacked(like(var, draws), var) for var in once.release)
    body = rewritten(once.steps, in_loop)
    loop = Loop(body, (), (Stacked(keys, once.key),), writes, draws, reverse=False)
    steps: list[Step] = [splitting, loop]
    release = [write.whole for write in writes]
    if len(release) > 1:  # Their entries must come draw by draw. One array's do already.
        parts = [tuple(like(write.part) for _ in range(draws)) for write in writes]
        steps += [
            Op("unstack", (v,), own, jnp.unstack) for v, own in zip(release, parts, strict=True)
        ]
        release = [var for one_draw in zip(*parts, strict=True) for var in one_draw]
    return replace(
        once,
        steps=tuple(steps),
        types=types,
        key=key,
        release=tuple(release),
        form=form,
        digest=f"{draws} draws of {once.digest}",
    ).pruned()

"""Many independent draws of a mechanism as one loop, which compiles as quickly as one draw does."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from auditor.runtime.program import Draw, Loop, Op, Program, Stacked, Step, Var, rewritten
from auditor.runtime.releases import Form


def _by_draw(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.hstack([each.reshape(len(each), -1).astype(jnp.float64) for each in arrays])]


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
    kinds = [types[var].dtype for var in release]
    # The entries must come draw by draw. One array's do already.
    if len(release) > 1 and not any(kind.kind in "iu" and kind.itemsize == 8 for kind in kinds):
        width = sum(types[write.part].size for write in writes)
        types[joined := len(types)] = jax.ShapeDtypeStruct((draws, width), jnp.float64)
        steps.append(Op("stack", tuple(release), (joined,), _by_draw))
        release = [joined]
    elif len(release) > 1:  # A float would lose a wide integer's low bits.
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

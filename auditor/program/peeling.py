"""Makes the program that stops before the steps after the noise, where the release can undo them.

Its release is the earliest noisy values that the real one determines. Each of the two is a function
of the other, so they have the same privacy loss of every kind. If the real one only encloses those
values, the peeled release may lose more, and only events on the enclosures bound the real loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from auditor.core.releases import Structure
from auditor.program.flow import Flow, analyse
from auditor.program.interpreter import compiled, results_of
from auditor.program.ir import Draw, Loop, Op, Origin, Program, Stacked, Step, Var, all_steps
from auditor.program.jaxprs import digest_of_program
from auditor.program.recovery import Recovery, recover
from auditor.spec.datasets import NUMBERS_IN_MEMORY

# An unbounded side of an enclosure is put here, where sums and differences of such stay finite.
FAR = 1e100
# Runs are decoded in batches of one size, so that the decoder is compiled once.
_BATCH = 1024


@dataclass(frozen=True, eq=False)
class Peeled:
    """This holds a program, its peeled twin, and what reads the twin's release off its own."""

    original: Program
    program: Program
    # From the original's arrays it gives the twin's, or their lower and then their upper limits.
    decoder: Program
    recovery: Recovery
    # These are the calls that compute the twin's release.
    origins: tuple[Origin, ...]

    @property
    def is_exact(self) -> bool:
        return self.decoder.structure == self.program.structure

    @cached_property
    def fingerprint(self) -> str:
        """This is the same for two programs only if they are decoded by one function."""
        return digest_of_program(self.decoder)

    @cached_property
    def decoded(self) -> Program:
        """This is the original program, followed by its decoder."""
        original, decoder = self.original, self.decoder
        passed = tuple(
            Op("copy", (var,), (own,), lambda x: [x])
            for var, own in zip(original.release, decoder.data, strict=True)
        )
        return replace(
            original,
            steps=(*original.steps, *passed, *decoder.steps),
            types=decoder.types,
            release=decoder.release,
            structure=decoder.structure,
            digest=f"decoded {decoder.digest}",
        )

    def decode(self, releases: np.ndarray) -> np.ndarray:
        """Decode a matrix of the original's releases. Those of another structure keep its code."""
        structure, runs = self.original.structure, releases.shape[1]
        batch = min(_BATCH, NUMBERS_IN_MEMORY // structure.rows)
        entries = np.zeros((structure.rows - 1, -(-runs // batch) * batch))
        entries[: len(releases) - 1, :runs] = releases[1 : structure.rows]
        parts = [self._compiled(x) for x in np.split(entries, entries.shape[1] // batch, axis=1)]
        is_own = releases[0] == structure.code
        codes = np.where(is_own, self.decoder.structure.code, releases[0])
        return np.vstack([codes, np.where(is_own, np.hstack(parts)[:, :runs], np.nan)])

    @cached_property
    def _compiled(self) -> Any:
        def one(entries: jax.Array) -> jax.Array:
            arrays = arrays_of(self.original, entries)
            return jnp.concatenate([x.astype(float) for x in results_of(self.decoder, arrays)])

        return compiled(jax.vmap(one, 1, 1), quick_compile=True)


def arrays_of(program: Program, entries: jax.Array) -> list[jax.Array]:
    """Cut one run's entries into the arrays that the program releases."""
    kinds = [program.types[var] for var in program.release]
    parts = jnp.split(entries, np.cumsum([kind.size for kind in kinds])[:-1])
    return [x.reshape(kind.shape).astype(kind.dtype) for x, kind in zip(parts, kinds, strict=True)]


@lru_cache(maxsize=64)
def noisy_recovery(program: Program, *, encloses: bool) -> Recovery:
    """Recover the floats that continuous noise reaches."""
    flows = analyse(
        program, lambda draw, _: Flow.NONE if draw.site.family.is_discrete else Flow.NONLINEAR
    )
    wide = (np.float32, np.float64)
    noisy = {
        var
        for var, kind in program.types.items()
        if flows[var] & Flow.RANDOM and kind.dtype in wide
    }
    return recover(program, noisy, encloses=encloses)


@lru_cache(maxsize=64)
def peeled(program: Program, *, encloses: bool) -> Peeled | None:
    """Peel a program, or return None if nothing but copies, shifts and scalings would come off.

    Guarantee: the original's release is a function of the peeled one, and the decoder gives or
    encloses the peeled one.
    Assumes: real arithmetic, with finite values.
    """
    if not _may_peel(program):
        return None
    recovery = noisy_recovery(program, encloses=encloses)
    if not (recovery.undoes_curve or recovery.undoes_mixing):
        return None
    cutter = _Cutter(program, recovery)
    steps, found = cutter.cut(program.steps, [program.key, *program.data])
    wholes, sources = [whole for whole, _ in found], [source for _, source in found]
    is_exact = all(map(recovery.determines, sources))
    if not found or (encloses and is_exact):
        return None
    names = ["recovered" if len(found) == 1 else f"recovered[{k}]" for k in range(len(found))]
    shapes = [cutter.types[var].shape for var in wholes]
    twin = replace(
        program,
        steps=steps,
        types=cutter.types,
        release=tuple(wholes),
        structure=_structure(program, names, shapes),
        digest=f"peeled {encloses} {program.digest}",
    ).pruned()
    decoder = recovery.limits_of(sources)
    if is_exact:
        decoder = replace(
            decoder.releasing(decoder.release[: len(found)]), structure=twin.structure
        )
    else:
        limits = [f"{end} {name}" for end in ("least", "greatest") for name in names]
        decoder = replace(_finite(decoder), structure=_structure(program, limits, shapes * 2))
    ops = (s for s, _ in all_steps(steps) if isinstance(s, Op) and {*s.outputs} & {*sources})
    return Peeled(program, twin, decoder, recovery, tuple(op.origin for op in ops if op.origin))


def _may_peel(program: Program) -> bool:
    """Tell quickly whether there is continuous noise, and a release that may be undone."""
    is_noisy = program.has_other_randomness or not all(s.family.is_discrete for s in program.sites)
    has_ops = any(isinstance(step, Op) for step, _ in all_steps(program.steps))
    return is_noisy and has_ops and any(program.types[v].dtype != bool for v in program.release)


def _structure(program: Program, names: list[str], shapes: list[tuple[int, ...]]) -> Structure:
    leaves = tuple(zip(names, shapes, strict=True))
    listed = ", ".join(f"{name} of shape {shape}" for name, shape in leaves)
    return Structure(f"{program.structure.text}, read as {listed}", leaves)


def _finite(decoder: Program) -> Program:
    """Put a limit that is infinite or NaN at the far end of its own side."""
    types, half = dict(decoder.types), len(decoder.release) // 2
    steps: list[Op] = []
    for place, var in enumerate(decoder.release):
        types[new := max(types) + 1] = jax.ShapeDtypeStruct(types[var].shape, np.float64)

        def apply(limit: Any, side: float = -FAR if place < half else FAR) -> list[Any]:
            return [jnp.nan_to_num(jnp.asarray(limit, float), nan=side).clip(-FAR, FAR)]

        steps.append(Op("finite", (var,), (new,), apply))
    release = tuple(op.outputs[0] for op in steps)
    return replace(decoder, steps=(*decoder.steps, *steps), types=types, release=release)


class _Cutter:
    """This finds the known variables that are not computed from other known ones."""

    def __init__(self, program: Program, recovery: Recovery) -> None:
        self._recovery, self.types = recovery, dict(program.types)
        self._explained = set(program.constants)

    def cut(
        self, steps: Sequence[Step], inputs: Sequence[Var]
    ) -> tuple[tuple[Step, ...], list[tuple[Var, Var]]]:
        """Return the steps, with loops that write those variables, and each as (stacked, own)."""
        found, kept = self._fresh(inputs), list[Step]()
        for step in steps:
            if isinstance(step, Loop):
                step, inner = self._cut_loop(step)
                found += inner + self._fresh(_results(step))
            elif isinstance(step, Draw) or not self._explained.issuperset(step.inputs):
                found += self._fresh(step.outputs)
            else:
                self._explained.update(step.outputs)
            kept.append(step)
        return tuple(kept), found

    def _fresh(self, variables: Sequence[Var]) -> list[tuple[Var, Var]]:
        fresh = [v for v in variables if self._recovery.covers(v) and v not in self._explained]
        self._explained.update(fresh)
        return [(var, var) for var in fresh]

    def _cut_loop(self, loop: Loop) -> tuple[Loop, list[tuple[Var, Var]]]:
        outer = self._explained
        carries = [carry for carry in loop.carries if carry.initial in outer]
        while True:
            self._explained = outer | {carry.before for carry in carries}
            self._explained |= {read.part for read in loop.reads if read.whole in outer}
            inputs = [*(c.before for c in loop.carries), *(read.part for read in loop.reads)]
            body, found = self.cut(loop.body, inputs)
            kept = [carry for carry in carries if carry.after in self._explained]
            if kept == carries:
                break
            carries = kept
        self._explained |= {carry.final for carry in carries}
        self._explained |= {w.whole for w in loop.writes if w.part in self._explained}
        writes = []
        for part, _ in found:
            kind = jax.ShapeDtypeStruct(
                (loop.length, *self.types[part].shape), self.types[part].dtype
            )
            self.types[whole := max(self.types) + 1] = kind
            writes.append(Stacked(whole, part))
        stacked = [(write.whole, own) for write, (_, own) in zip(writes, found, strict=True)]
        self._explained |= {write.whole for write in writes}
        return replace(loop, body=body, writes=(*loop.writes, *writes)), stacked


def _results(loop: Loop) -> list[Var]:
    return [*(carry.final for carry in loop.carries), *(write.whole for write in loop.writes)]

"""Runs a program, with the caller deciding what each draw gives, and compiles such runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from auditor.program.ir import Draw, Loop, Program, Site, Step, Var

# JAX raises these for a while loop in reverse mode, or for a primitive with no rule.
NO_DERIVATIVE = (NotImplementedError, TypeError, ValueError)

# XLA would share out each call among a pool of its own, which then competes with our threads. Its
# library of reductions does so too, and is several times slower over a short axis.
_ON_THE_CALLING_THREAD = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
# These about halve the time to compile, and the code runs about a tenth slower.
_LESS_OPTIMISED = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}

# A visit takes a site, its parameters, whether its branch is taken, and the caller's input for the
# draw. It gives the draw's value, and anything to record about it.
Visit = Callable[[Site, list[Array], Array, Any], tuple[Array, Any]]

# This is called as each pass of an outermost loop starts, with the loop's index among the steps,
# the variables known then and the pass's inputs. It gives the inputs to use, and anything to note.
OnPass = Callable[[int, Mapping[Var, Any], dict[str, Any]], tuple[dict[str, Any], Any]]


class Execution(NamedTuple):
    """This holds what one run computed. Records and watched values are stacked over their loops."""

    # The release's arrays are flattened, and keep their dtypes.
    leaves: list[Array]
    records: dict[str, Any]
    watched: dict[Var, Array]
    # This holds what `on_pass` noted, by the loop's index.
    passes: dict[int, Any]
    # This holds the variables outside all loops.
    known: Mapping[Var, Any]

    @property
    def entries(self) -> Array:
        return jnp.concatenate([jnp.zeros(0), *(leaf.astype(float) for leaf in self.leaves)])


def interpret(
    program: Program,
    data: Sequence[Array],
    key: Array | None,
    inputs: Mapping[str, Any],
    visit: Visit,
    watch: Collection[Var] = (),
    on_pass: OnPass = lambda place, known, inputs: (inputs, None),
) -> Execution:
    """Run the program once, and call `visit` for the value of each draw.

    `inputs` has an entry for each site's label, stacked over the loops around the site. The values
    of the operations' outputs in `watch` are returned too.
    """

    def cast(var: Var, value: Any) -> Any:
        return jnp.asarray(value, program.types[var].dtype)

    def block(steps: Sequence[Step], known: dict[Var, Any], inputs: Mapping[str, Any]) -> Any:
        records, watched = {}, {}
        for step in steps:
            if isinstance(step, Loop):
                inner_records, inner_watched = loop(step, known, inputs)
                records.update(inner_records)
                watched.update(inner_watched)
            elif isinstance(step, Draw):
                site, params = step.site, [jnp.asarray(known[var], float) for var in step.params]
                value, records[site.label] = visit(
                    site, params, known[step.guard], inputs[site.label]
                )
                known[step.output] = cast(step.output, jnp.broadcast_to(value, site.shape))
            else:
                outputs = step.apply(*(known[var] for var in step.inputs))
                for var, value in zip(step.outputs, outputs, strict=True):
                    known[var] = kept_apart(value) if var in program.unfused else value
                watched.update({var: known[var] for var in step.outputs if var in watch})
        return records, watched

    def loop(step: Loop, known: dict[Var, Any], inputs: Mapping[str, Any]) -> Any:
        def one_pass(carried: list[Any], sliced: Any) -> Any:
            inside = known | dict(zip((c.before for c in step.carries), carried, strict=True))
            inside.update(zip((read.part for read in step.reads), sliced[0], strict=True))
            given, noted = (sliced[1], None) if place is None else on_pass(place, inside, sliced[1])
            seen = block(step.body, inside, given)
            written = [inside[write.part] for write in step.writes]
            return [cast(c.before, inside[c.after]) for c in step.carries], (written, seen, noted)

        place = program.steps.index(step) if step in program.steps else None
        finals, (written, seen, noted) = jax.lax.scan(
            one_pass,
            [cast(carry.before, known[carry.initial]) for carry in step.carries],
            ([known[read.whole] for read in step.reads], {k: inputs[k] for k in step.labels}),
            length=step.length,
            reverse=step.reverse,
        )
        known.update(zip((carry.final for carry in step.carries), finals, strict=True))
        known.update(zip((write.whole for write in step.writes), written, strict=True))
        if place is not None:
            passes[place] = noted
        return seen

    passes: dict[int, Any] = {}
    known = {**program.constants, program.key: key, **dict(zip(program.data, data, strict=True))}
    records, watched = block(program.steps, known, inputs)
    leaves = [jnp.ravel(known[var]) for var in program.release]
    return Execution(leaves, records, watched, passes, known)


def run_without_draws(
    program: Program, data: Sequence[Array], key: Array | None = None
) -> Execution:
    def visit(site: Site, *_: Any) -> Any:
        raise AssertionError(f"the program draws {site.label}")

    return interpret(program, data, key, {}, visit)


def results_of(program: Program, data: Sequence[Array], key: Array | None = None) -> list[Array]:
    """Compute the flattened release of a program that has no draws."""
    return run_without_draws(program, data, key).leaves


def finite_or_zero(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0.0)


def kept_apart(value: Array) -> Array:
    """Pass floats through a selection that XLA neither fuses nor rearranges across.

    Otherwise it would compute x·0.1 + 0.2 with one rounding, and a later comparison could differ.
    """
    return jnp.where(jnp.isnan(value), jnp.nan, value)


def compiled(function: Callable[..., Any], *, quick_compile: bool = False) -> Callable[..., Any]:
    """Compile a function for our threads to call side by side.

    `quick_compile` optimises less, which pays where compiling takes longer than all the calls.
    """
    return jax.jit(function, compiler_options=_known_options(quick_compile))


@cache
def _known_options(quick_compile: bool) -> dict[str, Any]:
    """Give the options that this version of XLA accepts. They only save time, so any may go."""
    options = _ON_THE_CALLING_THREAD | (_LESS_OPTIMISED if quick_compile else {})
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return _known_options(False) if quick_compile else {}
    return options

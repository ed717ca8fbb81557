"""Says what kept a tighter method from a mechanism, and at which line.

Each reason is worded to follow "because".
"""

import math

import jax

from auditor.job import Job
from auditor.program.affine import affine_flows
from auditor.program.enumeration import MAX_TRACES, count_traces
from auditor.program.families import Finite, LocationScale, is_gaussian
from auditor.program.flow import Flow, linear_operands
from auditor.program.ir import Draw, Op, Program, Site, Step, all_steps
from auditor.program.jaxprs import described, location_of
from auditor.program.survey import cost_of

# A coupled run holds a dozen copies of each number.
_MOST_REPLAYED_NUMBERS = 2**23
_SECONDS_FOR_EACH_SITE, _UNNOTICED_SECONDS = 0.4, 10.0


def note_on_obstacle(job: Job, cause: str) -> str | None:
    """Make the note for a sampled model. One that fell back to plain runs has its own."""
    if (program := job.runner.typical_program) is None:
        return None
    if costly := trace_obstacle(job):
        return f"the exact method did not apply, because {cause}. Nor did trace, because {costly}"
    if not program.has_other_randomness:
        return f"the exact method did not apply, because {cause}"
    if program.sites:
        return f"the exact method did not apply, and trace weighed only some noise, because {cause}"
    return f"neither the exact nor the trace method applied, because {cause}"


def exact_obstacle(job: Job) -> str | None:
    """Name the step that rules out both enumeration and integration."""
    mechanism = job.runner.setting.mechanism
    if (program := job.runner.typical_program) is None:
        return None
    if program.has_other_randomness:
        return _on_untrusted_noise(program, mechanism.file, mechanism.location)
    if all(isinstance(site.family, Finite) for site in program.sites):
        return _against_listing(program)
    for site in program.sites:
        # It comes from the sampler of another distribution, whose name the user knows better.
        if site.location in program.untrusted and not isinstance(site.family, LocationScale):
            return f"the noise at {site.location} {program.untrusted[site.location]}"
    return _against_integration(program, mechanism.file)


def trace_obstacle(job: Job) -> str | None:
    """Say why coupled runs would not fit the time or the memory."""
    program = job.runner.typical_program
    if program is None or not program.sites:
        return None
    if cost_of(program).held > _MOST_REPLAYED_NUMBERS:
        largest = max(program.sites, key=lambda site: site.size)
        return f"one run is too large to replay, with {largest.size:,} draws at {_named(largest)}"
    seconds = _SECONDS_FOR_EACH_SITE * len(program.sites)
    if job.budget.has_time_limit and seconds > max(job.budget.seconds_left, _UNNOTICED_SECONDS):
        return (
            f"compiling it for {len(program.sites):,} sites, such as {_named(program.sites[-1])}, "
            "would take longer than --time. Draw them in a plate or a scan"
        )
    return None


def why_only_a_bound(job: Job) -> str:
    """Say why integration left part of some pair's loss out."""
    program = job.runner.typical_program
    assert program is not None
    sites = " and ".join(map(_named, program.sites[:2]))
    return (
        f"on some pairs the release is no shift of the noise of {sites}: its covariance, its form "
        "or its parameters' validity depends on the data"
    )


def why_not_every_order(step: Step | str, job: Job) -> str:
    """Say what may read the order of the records."""
    mechanism = job.runner.setting.mechanism
    if isinstance(step, Draw):
        return f"{_named(step.site)} draws for each record"
    if isinstance(step, Op):
        return f"{described(step, mechanism.file)} may depend on the order of the records"
    what = "the release" if isinstance(step, str) else "a loop"
    return f"{what} ({mechanism.location}) may depend on the order of the records"


def _named(site: Site) -> str:
    return f"site {site.label!r} ({site.location})"


def _on_untrusted_noise(program: Program, own_file: str, fallback: str) -> str:
    def is_key(var: int) -> bool:
        return bool(jax.dtypes.issubdtype(program.types[var].dtype, jax.dtypes.prng_key))

    spending = (
        op
        for op, _ in all_steps(program.steps)
        if isinstance(op, Op) and any(map(is_key, op.inputs)) and not all(map(is_key, op.outputs))
    )
    where = next(filter(None, (location_of(op.origin, own_file) for op in spending)), fallback)
    cause = program.untrusted.get(where, "has no key of its own, or no trusted density")
    return f"the noise at {where} {cause}"


def _against_listing(program: Program) -> str | None:
    def bits(site: Site) -> float:
        return site.size * math.log2(len(site.outcomes or [0]))

    for site in program.sites:
        if site.outcomes is None:
            return f"the range of {_named(site)} is not known before the model runs"
    if count_traces(program) <= MAX_TRACES:
        return None
    return (
        f"its draws have over {MAX_TRACES:,} outcomes together, most of them from "
        f"{_named(max(program.sites, key=bits))}"
    )


def _against_integration(program: Program, own_file: str) -> str | None:
    for site in program.sites:
        if not isinstance(site.family, LocationScale):
            return (
                f"{_named(site)} draws from {site.family.distribution.__name__}, so the draws "
                "are neither all finite nor all noise with a location and a scale"
            )
    if step := _first_nonlinear_step(program):
        if isinstance(step, Draw):
            return f"the scale of {_named(step.site)} depends on other noise"
        return (
            f"its draws are not all finite, and {described(step, own_file)} is not linear in the "
            "noise"
        )
    for site in program.sites:
        if not is_gaussian(site.family):
            return (
                f"{_named(site)} draws {site.family.distribution.__name__} noise, which is "
                "integrated only as one draw in one released number"
            )
    return None


def _first_nonlinear_step(program: Program) -> Op | Draw | None:
    """Find the first step that is not linear in the noise, preferring one after a draw."""
    flows, nonlinear = affine_flows(program), list[Op | Draw]()
    fresh = set[int]()
    for step, _ in all_steps(program.steps):
        if isinstance(step, Draw):
            others = step.params[1:]
        else:
            linear = linear_operands(program, step, flows, through_rounding=False)
            others = tuple(var for place, var in enumerate(step.inputs) if place not in linear)
        if fresh.intersection(others):
            return step
        if any(flows[var] & Flow.RANDOM for var in others):
            nonlinear.append(step)
        if isinstance(step, Draw) or fresh.intersection(step.inputs):
            fresh.update(step.outputs)
    return nonlinear[0] if nonlinear else None

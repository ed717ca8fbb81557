"""Langevin dynamics whose noise shrinks as fast as its steps."""

from jax import Array

from auditor import ApproxDP, mechanism
from auditor.models.learners.classification import labelled_points, signed_records
from auditor.models.learners.langevin import inverse_temperature, run_chain


@mechanism(claim=lambda epsilon, delta: ApproxDP(epsilon, delta), data=labelled_points)
def takes_variance_for_scale(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    step_size: float = 0.01,
    clip: float = 0.5,
    every_step: bool = False,
) -> Array:
    """Reads the N(0, 2·step_size) of the papers as a standard deviation."""
    gamma = inverse_temperature(epsilon, delta, steps, step_size, clip)
    return run_chain(signed_records(x, y), gamma, 2 * step_size, steps, step_size, clip, every_step)

"""Bayesian logistic regression by Langevin dynamics, with each record's gradient clipped."""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from auditor import ApproxDP, AuditError, mechanism
from auditor.models.gaussian import analytic_sigma
from auditor.models.learners.accounting import require_budget
from auditor.models.learners.classification import (
    clipped,
    labelled_points,
    misclassified,
    noisy_point,
    signed_records,
)
from auditor.spec.arguments import positive_number


@mechanism(
    claim=lambda epsilon, delta: ApproxDP(epsilon, delta),
    data=labelled_points,
    population=noisy_point,
    loss=misclassified,
)
def langevin(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    step_size: float = 0.05,
    clip: float = 0.5,
    every_step: bool = False,
) -> Array:
    """The unadjusted Langevin algorithm on a tempered posterior, under a standard normal prior.

    It returns the chain's last state, or every state as a row if `every_step` is true. The
    sampler's own noise is what protects the records, so the budget sets the temperature.
    Guarantee: (epsilon, delta)-DP when a record is replaced, whatever its norm, even with every
    step released. The chain need not have mixed.
    """
    gamma = inverse_temperature(epsilon, delta, steps, step_size, clip)
    spread = math.sqrt(2 * step_size)
    return run_chain(signed_records(x, y), gamma, spread, steps, step_size, clip, every_step)


def inverse_temperature(
    epsilon: float, delta: float, steps: int, step_size: float, clip: float
) -> float:
    """The largest weight γ on the log likelihood that keeps the whole chain within the budget.

    Replacing a record moves a step's mean by at most 2·γ·clip·step_size, under noise of standard
    deviation √(2·step_size). So the steps compose to one Gaussian mechanism, with
    μ = γ·clip·√(2·step_size·steps).
    """
    require_budget(epsilon, delta, steps)
    if positive_number("step_size", step_size) >= 2:
        raise AuditError(f"step_size must be under 2, or the chain diverges, but is {step_size}.")
    mu = 1 / analytic_sigma(epsilon, delta)
    return mu / (positive_number("clip", clip) * math.sqrt(2 * step_size * steps))


def run_chain(
    records: Array,
    gamma: float,
    spread: float,
    steps: int,
    step_size: float,
    clip: float,
    every_step: bool,
) -> Array:
    """Starts from zero. `spread` is the standard deviation of each step's noise."""

    def step(weights: Array, _: None) -> tuple[Array, Array | None]:
        scores = jax.nn.sigmoid(-records @ weights)[:, None] * records
        drift = gamma * clipped(scores, clip).sum(axis=0) - weights
        weights = numpyro.sample("weights", dist.Normal(weights + step_size * drift, spread))
        return weights, weights if every_step else None

    final, states = scan(step, jnp.zeros(records.shape[1]), None, length=int(steps))
    return states if every_step else final

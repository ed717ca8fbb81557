"""Noisy projected SGD (Bassily, Smith and Thakurta 2014)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from auditor import ApproxDP, AuditError, mechanism
from auditor.models.learners.accounting import require_budget, uniform_multiplier
from auditor.models.learners.classification import (
    bounded_records,
    clipped,
    labelled_points,
    misclassified,
    noisy_point,
)
from auditor.spec.arguments import one_of, positive_number, whole_number

# The hinge loss is 0 from this share of the margin on.
HINGE = 0.96


@mechanism(
    claim=lambda epsilon, delta: ApproxDP(epsilon, delta),
    data=labelled_points,
    population=noisy_point,
    loss=misclassified,
)
def noisy_sgd(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 50,
    batch_size: int = 1,
    radius: float = 4.0,
    margin: float | None = None,
    calibration: str = "accountant",
) -> Array:
    """The last iterate of SGD in a ball, on the logistic loss or, given a margin, a hinge loss.

    Guarantee: (epsilon, delta)-DP when a record is replaced. The paper's own algorithm has
    `steps=n**2`, `batch_size=1` and `calibration="paper"`, which is offered up to
    ε = 2√log(1/δ). At n = 400, ε = 1 and δ = 1e-5 its noise is 80.3, and the accountant's 8.27.
    A batch takes one record from each of `batch_size` groups, which is not Poisson sampling.
    """
    records = bounded_records(x, y)
    multiplier = noise_multiplier(len(records), epsilon, delta, steps, batch_size, calibration)
    return descend(records, multiplier, steps, batch_size, radius, margin)


def noise_multiplier(
    n: int, epsilon: float, delta: float, steps: int, batch_size: int, calibration: str
) -> float:
    """The noise on a batch's summed gradient, in units of the loss's Lipschitz constant."""
    require_budget(epsilon, delta, steps)
    if whole_number("batch_size", batch_size, 1) > n:
        raise AuditError(f"batch_size is {batch_size}, but there are only {n} records. Lower it.")
    if one_of("calibration", calibration, ("accountant", "paper")) == "accountant":
        return uniform_multiplier(float(epsilon), float(delta), 1 / (n // batch_size), int(steps))
    most_epsilon = 2 * math.sqrt(math.log(1 / delta))
    if batch_size > 1 or steps > n**2 or epsilon > most_epsilon:
        raise AuditError(
            f"the paper's noise needs batch_size=1, at most {n**2} steps, and an epsilon of at "
            f'most {most_epsilon:.3g}. Keep to these, or use calibration="accountant".'
        )
    return math.sqrt(32 * math.log(n / delta) * math.log(1 / delta)) / epsilon


def descend(
    records: Array,
    multiplier: float,
    steps: int,
    batch_size: int,
    radius: float,
    margin: float | None,
) -> Array:
    """The Lipschitz constant cancels between the gradient and the step size, so it is left out."""
    (n, dimension), batch_size = records.shape, int(batch_size)
    diameter = 2 * positive_number("radius", radius)
    knee = None if margin is None else HINGE * positive_number("margin", margin)
    first_step = diameter / math.sqrt(batch_size**2 + dimension * multiplier**2)
    # A batch takes one record from each of `batch_size` interleaved groups, so none comes twice.
    groups = np.arange(batch_size)
    last_members = (n - 1 - groups) // batch_size

    def step(weights: Array, number: Array) -> tuple[Array, None]:
        members = numpyro.sample("batch", dist.DiscreteUniform(0, last_members))
        batch = records[groups + batch_size * members]
        margins = batch @ weights
        slopes = jax.nn.sigmoid(-margins) if knee is None else (margins < knee).astype(float)
        noise = numpyro.sample("noise", dist.Normal(0.0, multiplier).expand([dimension]))
        moved = weights + first_step / jnp.sqrt(number) * (slopes @ batch + noise)
        return clipped(moved, radius), None

    return scan(step, jnp.zeros(dimension), jnp.arange(1.0, steps + 1))[0]

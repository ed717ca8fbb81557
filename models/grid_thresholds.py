"""Learners of a threshold in [0, 1] that use no public data.

They show why no pure learner succeeds on every population (Chaudhuri and Hsu 2011), and the ways
round it (Wang, Lei and Fienberg 2016).
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import ApproxDP, AuditError, Integer, PureDP, Real, Records, TVPrivacy, mechanism
from auditor.models.semi_private.learner import best_fit, draw_index, mistakes, noisy_labels
from auditor.models.semi_private.thresholds import TARGET, THRESHOLDS
from auditor.spec.arguments import positive_number, whole_number

_POPULATION = noisy_labels(THRESHOLDS, TARGET)


def _labelled(n: int = 12) -> Records:
    return Records({"x": Real(0, 1), "y": Integer(0, 1)}, n)


def ramp(threshold: Array, record: dict[str, Array], slope: float) -> Array:
    """A Lipschitz loss: how far the point is on the wrong side, times `slope`, up to 1."""
    distance = jnp.where(record["y"] > 0, 1, -1) * (threshold - record["x"])
    return jnp.nan_to_num(slope * distance).clip(0, 1)


@mechanism(
    claim=lambda epsilon: PureDP(epsilon),
    data=_labelled,
    population=_POPULATION,
    loss=THRESHOLDS.misclassified,
)
def grid_threshold(x: Array, y: Array, epsilon: float = 1.0, bits: int = 2) -> Array:
    """The exponential mechanism over the 2**bits + 1 multiples of 2**-bits.

    The records cut the grid into runs that make the same mistakes. It picks a run and then a place
    in it, so that its cost does not grow with the grid.
    """
    if whole_number("bits", bits, 0) > (most := jnp.finfo(float).nmant):
        raise AuditError(f"bits must be at most {most}, which is all that a float has here.")
    cells = 2.0**bits
    first_above = (jnp.floor(jnp.nan_to_num(x, nan=-1) * cells) + 1).clip(0, cells + 1)
    edges = jnp.sort(jnp.append(first_above, jnp.array([0, cells + 1])))
    starts, lengths = edges[:-1], jnp.diff(edges)
    penalty = positive_number("epsilon", epsilon) / 2
    logits = jnp.log(lengths) - penalty * mistakes(THRESHOLDS, starts / cells, x, y)
    run = draw_index("run", logits)
    place = numpyro.sample("place", dist.DiscreteUniform(0, lengths[run].astype(int) - 1))
    return (starts[run] + place) / cells


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=_labelled, population=_POPULATION, loss=ramp)
def ramp_threshold(
    x: Array, y: Array, epsilon: float = 1.0, slope: float = 4.0, cells: int = 64
) -> Array:
    """The exponential mechanism on the ramp loss, whose slope lets one fixed grid stand for all."""
    grid = jnp.linspace(0, 1, whole_number("cells", cells, 1) + 1)
    losses = ramp(grid[:, None], {"x": x, "y": y}, positive_number("slope", slope)).sum(axis=1)
    logits = -positive_number("epsilon", epsilon) / 2 * losses
    return grid[numpyro.sample("choice", dist.Categorical(logits=logits))]


@mechanism(
    # Both say the same. The second's measured number is δ.
    claim=lambda groups, n: [ApproxDP(0, groups / n), TVPrivacy(groups / n)],
    data=_labelled,
    population=_POPULATION,
    loss=THRESHOLDS.misclassified,
)
def sampled_threshold(x: Array, y: Array, groups: int = 3) -> Array:
    """Plain ERM on one record from each group. With probability δ, it may publish any given one."""
    size, left_over = divmod(len(x), whole_number("groups", groups, 1))
    if left_over or not size:
        raise AuditError(f"{len(x)} records do not split into {groups} equal groups.")
    picks = numpyro.sample("picks", dist.DiscreteUniform(0, size - 1).expand([groups]))
    rows = size * jnp.arange(groups) + picks
    return best_fit(THRESHOLDS, jnp.asarray(x)[rows], jnp.asarray(y)[rows])

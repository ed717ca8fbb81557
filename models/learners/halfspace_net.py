"""Large-margin halfspaces with pure privacy (Nguyễn, Ullman and Zakynthinou 2020)."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, mechanism
from auditor.models.learners.classification import bounded_records, misclassified, to_unit
from auditor.models.learners.net import margin_net, mistakes
from auditor.models.learners.projection import (
    point_with_margin,
    points_to_project,
    random_projection,
)
from auditor.spec.arguments import positive_number


@mechanism(
    claim=lambda epsilon: PureDP(epsilon),
    data=points_to_project,
    population=point_with_margin,
    loss=misclassified,
)
def halfspace_net(
    x: Array, y: Array, epsilon: float = 1.0, margin: float = 0.5, projected_dimension: int = 2
) -> Array:
    """A random projection, then the exponential mechanism on a margin/10-net of the sphere.

    Guarantee: epsilon-DP when a record is replaced, whether or not the data have the margin.
    The net grows exponentially with `projected_dimension`, and is refused past a million points.
    That allows 3 dimensions from a margin of 0.035, 4 from 0.35, and never 5, so that only a very
    wide margin survives the projection.
    """
    penalty = positive_number("epsilon", epsilon) / 2
    return choose_from_net(x, y, penalty, margin, projected_dimension)


def choose_from_net(
    x: Array, y: Array, penalty: float, margin: float, projected_dimension: int
) -> Array:
    """Each mistake lowers a point's log-probability by `penalty`."""
    net, records = jnp.asarray(margin_net(projected_dimension, margin)), bounded_records(x, y)
    projection = random_projection(projected_dimension, records.shape[1])
    logits = -penalty * mistakes(net, to_unit(records @ projection.T), margin)
    return net[numpyro.sample("choice", dist.Categorical(logits=logits))] @ projection

"""One task on real patients, and five private learners for it that give the same guarantee.

The data are the Wisconsin diagnostic breast cancer records of Wolberg, Street and Mangasarian, as
scikit-learn ships them. Each learner releases the two weights of a line through the origin, and
is (epsilon, DELTA)-DP when a record is replaced. All but DP-SGD need no δ.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import ApproxDP, Ball, Real, Records, mechanism
from auditor.audits.study import needs
from auditor.models.learners.classification import JUST_INSIDE, labelled_points, misclassified
from auditor.models.learners.dp_sgd import dp_sgd
from auditor.models.learners.objective_perturbation import objective_perturbation
from auditor.models.learners.output_perturbation import output_perturbation
from auditor.models.semi_private.cover import HypothesisClass
from auditor.models.semi_private.learner import learn

RECORDS, PUBLIC_POINTS, DELTA = 100, 10, 1e-5
# The posterior's prior allows no larger weight.
LARGEST_WEIGHT = 3.0


@cache
def patients() -> tuple[np.ndarray, np.ndarray]:
    """Return 497 points in the unit disc and their labels, from the first two principal components.

    The origin, components and scale come from every eighth patient, who is set aside as public.
    """
    x, y = needs("sklearn.datasets").load_breast_cancer(return_X_y=True)
    public = np.arange(len(x)) % 8 == 0
    # The origin is midway between the two diagnoses, so that no intercept is needed.
    origin = (x[public & (y == 0)].mean(axis=0) + x[public & (y == 1)].mean(axis=0)) / 2
    standard = (x - origin) / x[public].std(axis=0)
    centred = standard[public] - standard[public].mean(axis=0)
    components = np.linalg.svd(centred, full_matrices=False).Vh[:2]
    # A singular vector's sign depends on the linear algebra library.
    points = standard @ (components * np.sign(components[:, :1])).T
    points = points[~public] / points[public, 0].std()
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    return JUST_INSIDE * points / np.maximum(lengths, 1), 2 * y[~public] - 1


def patient() -> dict[str, Array]:
    x, y = patients()
    row = numpyro.sample("row", dist.DiscreteUniform(0, len(x) - 1))
    return {"x": jnp.asarray(x)[row], "y": jnp.asarray(y)[row]}


def _on_the_task(**more: Any) -> Callable[[Any], Any]:
    return mechanism(
        claim=lambda epsilon: ApproxDP(epsilon, DELTA),
        data=lambda n=RECORDS: labelled_points(n, dimension=2),
        population=patient,
        loss=misclassified,
        **more,
    )


@_on_the_task()
def tempered_posterior(x: Array, y: Array, epsilon: float = 1.0) -> Array:
    """One draw from a tempered logistic regression, under a uniform prior on a square.

    No margin exceeds the square's half diagonal B, so the logistic loss lies in a range of width B,
    and the draw is 2γB-DP.
    """
    gamma = epsilon / (2 * math.sqrt(2) * LARGEST_WEIGHT)
    prior = dist.Uniform(-LARGEST_WEIGHT, LARGEST_WEIGHT).expand([2]).to_event(1)
    weights = numpyro.sample("weights", prior)
    with numpyro.plate("records", len(x)):
        numpyro.factor("fit", gamma * jax.nn.log_sigmoid(y * (x @ weights)))
    return weights


@_on_the_task()
def perturbed_output(x: Array, y: Array, epsilon: float = 1.0) -> Array:
    return output_perturbation(x, y, epsilon, regularisation=10 / (len(x) * epsilon))


@_on_the_task()
def perturbed_objective(x: Array, y: Array, epsilon: float = 1.0) -> Array:
    return objective_perturbation(x, y, epsilon, regularisation=10 / (len(x) * epsilon))


@_on_the_task()
def private_sgd(x: Array, y: Array, epsilon: float = 1.0) -> Array:
    """DP-SGD's final weights. A replacement is a removal and an addition, so each gets half."""
    half, delta = epsilon / 2, DELTA / (1 + math.exp(epsilon / 2))
    schedule: Any = {"n": len(x), "every_step": False, "learning_rate": 10.0}
    return dp_sgd(x, y, half, delta, **schedule)


def _between_points(points: Array) -> Array:
    """Return a normal in each arc of directions over which no point changes its label."""
    angles = jnp.arctan2(points[:, 1], points[:, 0])
    edges = jnp.sort(jnp.concatenate([angles + math.pi / 2, angles - math.pi / 2]) % math.tau)
    middles = (edges + jnp.append(edges[1:], edges[0] + math.tau)) / 2
    return jnp.stack([jnp.cos(middles), jnp.sin(middles)], axis=1)


LINES = HypothesisClass(Real(-1, 1, (2,)), _between_points, lambda normal, x: normal @ x > 0)


@_on_the_task(public=lambda n_public=PUBLIC_POINTS: Records(Ball(1, 2), n_public))
def semi_private(x: Array, y: Array, public: Array, epsilon: float = 1.0) -> Array:
    """The exponential mechanism, over the lines that split some unlabelled public points."""
    return learn(LINES, x, y, public, epsilon)


LEARNERS = {
    "tempered posterior": tempered_posterior,
    "output perturbation": perturbed_output,
    "objective perturbation": perturbed_objective,
    "DP-SGD": private_sgd,
    "semi-private": semi_private,
}

"""Logistic regression by objective perturbation (Chaudhuri, Monteleoni and Sarwate 2011)."""

import math

from jax import Array

from auditor import PureDP, mechanism
from auditor.models.learners.classification import (
    bounded_records,
    labelled_points,
    misclassified,
    noisy_point,
)
from auditor.models.learners.erm import CURVATURE, TOLERANCE, minimiser, radial_noise
from auditor.spec.arguments import positive_number

_OPTIMISER_SHARE = 1e-3


@mechanism(
    claim=lambda epsilon: PureDP(epsilon),
    data=labelled_points,
    population=noisy_point,
    loss=misclassified,
)
def objective_perturbation(
    x: Array, y: Array, epsilon: float = 1.0, regularisation: float = 0.1
) -> Array:
    """The minimiser of the regularised loss plus a random linear term.

    Guarantee: epsilon-DP when a record is replaced. The paper's proof needs the exact minimiser,
    so a thousandth of epsilon pays for noise that hides the optimiser's error, as in Iyengar and
    others (2019). Of the rest, the linear term gets ε′ = ε − 2·log(1 + 1/(4n·regularisation)). If
    that is not positive, the regularisation is raised until ε′ = ε/2. Choose it well above 1/(2nε),
    or little is left.
    """
    records = bounded_records(x, y)
    n, dimension = records.shape
    for_optimiser = _OPTIMISER_SHARE * positive_number("epsilon", epsilon)
    budget = epsilon - for_optimiser
    # A record also changes the objective's curvature, and so the density of its minimiser.
    regularisation = positive_number("regularisation", regularisation)
    for_tilt = budget - 2 * math.log1p(CURVATURE / (n * regularisation))
    if for_tilt <= 0:
        regularisation, for_tilt = CURVATURE / (n * math.expm1(budget / 4)), budget / 2
    tilt = radial_noise("tilt", dimension, 2 / for_tilt) / n
    cover = radial_noise("cover", dimension, 2 * TOLERANCE / regularisation / for_optimiser)
    return minimiser(records, regularisation, tilt) + cover

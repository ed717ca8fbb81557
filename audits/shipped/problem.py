"""The training problem that the libraries share, and the noise that its claim needs."""

from functools import cache

import dp_accounting
import numpy as np
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent

from auditor import ApproxDP, Ball, OneOf, Records

CLAIM = ApproxDP(1.0, 1e-5)
N, FEATURES, STEPS, RATE, CLIP = 8, 3, 6, 0.25, 0.1
EXAMPLE = {"x": Ball(4, FEATURES), "y": OneOf(0, 1)}
EXAMPLES = Records(EXAMPLE, n=N, neighbours="add_remove", min_n=1)


@cache
def multiplier(rate: float = RATE, steps: int = STEPS) -> float:
    """The least noise multiplier with which so many Poisson batches meet `CLAIM`."""

    def training(sigma: float) -> dp_accounting.DpEvent:
        return SelfComposedDpEvent(PoissonSampledDpEvent(rate, GaussianDpEvent(sigma)), steps)

    if rate == 1:
        return float(dp_accounting.get_sigma_gaussian(CLAIM.epsilon, CLAIM.delta) * np.sqrt(steps))
    return float(
        dp_accounting.calibrate_dp_mechanism(
            lambda: dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3),
            training,
            CLAIM.epsilon,
            CLAIM.delta,
            dp_accounting.ExplicitBracketInterval(0.7, 50),
            tol=1e-4,
        )
    )

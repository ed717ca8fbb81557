"""How large a leak a passing audit would have caught."""

import math

import numpy as np

from auditor.report.model import Result
from auditor.spec.claims import Scale
from auditor.spec.notions import notion_named


def detectable_loss(result: Result) -> float | None:
    """About the least loss, on the same pair and event, whose lower bound would pass the claim.

    Guarantee: none. It is a forecast, and None where the result gives no ground for one.
    Assumes: the bound would fall short of that loss by at most this result's two-sided error, grown
    as counting errors grow: an event that is e times rarer on b has √e times the relative error.
    """
    if result.verdict != "not_refuted" or result.estimate is None:
        return None
    claimed, seen = result.claimed, min(result.estimate, result.claimed)
    if result.guarantee == "exact":
        # Half the range of a posterior's log ratio is at least half of its loss.
        return claimed * (2 if result.witness and "or_near" in result.witness.event else 1)
    error = 2 * (result.estimate - result.lower)
    if result.upper is not None and math.isfinite(result.upper):
        error = result.upper - result.lower
    scale = notion_named(result.claim.notion)._scale
    if scale is None or not 0 < error < math.inf:
        return None
    losses = claimed + error * np.geomspace(1, 1e4, 400)
    growths = np.ones(losses.size)
    if scale is Scale.LOG_ODDS and result.upper is not None:
        growths = np.exp(np.minimum(losses - seen, 100) / 2)
    elif scale is Scale.SQUARE:
        growths = np.sqrt(losses / max(seen, error))
    caught = losses[losses - error * growths >= claimed]
    return float(caught[0]) if caught.size else None

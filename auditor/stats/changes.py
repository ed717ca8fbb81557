"""Whether a loss has changed, from two confidence intervals."""

import math
from collections.abc import Sequence

# A loss that is shown to have fallen, and seems under this share of what it was, has fallen a lot.
FALL = 0.75
# Exact results differ this much between processors, if the model computes in float32.
_RELATIVE_SLACK, _ABSOLUTE_SLACK = 1e-4, 1e-9


def change_between(before: Sequence[float], now: Sequence[float]) -> str:
    """One of "rose", "fell" and "unchanged", given the two ends of each interval.

    Guarantee: if the true loss is the same, it says "unchanged" unless an interval misses it.
    Assumes: both are of one quantity, such as the loss of one frozen pair and event.
    Source: a union bound, so the two may depend on each other in any way.
    """
    if now[0] > before[1] * (1 + _RELATIVE_SLACK) + _ABSOLUTE_SLACK:
        return "rose"
    # An interval with no upper end has no middle.
    was = before[0] if math.isinf(before[1]) else (before[0] + before[1]) / 2
    is_lower = now[1] + _ABSOLUTE_SLACK < before[0]
    return "fell" if is_lower and (now[0] + now[1]) / 2 < FALL * was else "unchanged"

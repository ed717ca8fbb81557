"""Whether a loss has changed, from two confidence intervals."""

import math
from collections.abc import Sequence

# A loss that is shown to have fallen, and seems under this share of what it was, has fallen a lot.
FALL = 0.75
# A loss is called unchanged only if a rise by this share of it would have shown.
RISE = 0.25
# Exact results differ this much between processors, if the model computes in float32.
_RELATIVE_SLACK, _ABSOLUTE_SLACK = 1e-4, 1e-9


def change_between(before: Sequence[float], now: Sequence[float]) -> str:
    """One of "rose", "fell", "unchanged" and "not_compared", given the two ends of each interval.

    Guarantee: unless an interval misses its loss, a loss that is the same neither "rose" nor
    "fell", and one that rose by the share `RISE` or more is not "unchanged".
    Assumes: both are of one quantity, such as the loss of one frozen pair and event.
    Source: a union bound, so the two may depend on each other in any way.
    """
    if now[0] > before[1] * (1 + _RELATIVE_SLACK) + _ABSOLUTE_SLACK:
        return "rose"
    # An interval with no upper end has no middle.
    was = before[0] if math.isinf(before[1]) else (before[0] + before[1]) / 2
    is_lower = now[1] + _ABSOLUTE_SLACK < before[0]
    if is_lower and (now[0] + now[1]) / 2 < FALL * was:
        return "fell"
    if before[0] == now[0] == math.inf:  # Both are known exactly, and no loss is higher.
        return "unchanged"
    # The slack lets an exact 0 be unchanged, since any rise would have lifted it.
    room = RISE * was + _ABSOLUTE_SLACK
    would_show = (before[1] - before[0]) / 2 + (now[1] - now[0]) / 2 < room
    is_ruled_out = now[1] < (1 + RISE) * before[0] + _ABSOLUTE_SLACK
    return "unchanged" if would_show and is_ruled_out else "not_compared"

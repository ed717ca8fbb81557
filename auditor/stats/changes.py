"""Whether a loss has changed, from two confidence intervals."""

from collections.abc import Sequence

# A loss that is shown to be under this share of what it was has fallen a lot.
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
    return "fell" if now[1] + _ABSOLUTE_SLACK < FALL * before[0] else "unchanged"

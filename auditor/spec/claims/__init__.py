"""A privacy claim is a class that holds all that the auditor knows about its notion.

P and Q are the output distributions on two neighbouring datasets. A new notion subclasses `Claim`,
and needs no entry here: these are the ones that some method has a special way to measure.
"""

from auditor.spec.claims.base import (
    ABSOLUTE_SLACK,
    RELATIVE_SLACK,
    BaseClaim,
    Claim,
    EventClaim,
    Scale,
    VariationalClaim,
)
from auditor.spec.claims.standard import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    KLPrivacy,
    PureDP,
    RenyiDP,
    TVPrivacy,
)

__all__ = [
    "ABSOLUTE_SLACK",
    "RELATIVE_SLACK",
    "ZCDP",
    "ApproxDP",
    "BaseClaim",
    "Claim",
    "EventClaim",
    "GaussianDP",
    "KLPrivacy",
    "PureDP",
    "RenyiDP",
    "Scale",
    "TVPrivacy",
    "VariationalClaim",
]

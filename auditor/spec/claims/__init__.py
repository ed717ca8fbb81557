"""Privacy claims. Each class holds all that the auditor knows about its notion.

P and Q are the laws of the release on two neighbouring datasets. A new notion subclasses `Claim`,
and needs no entry here: these are the ones that some method has a special way to measure.
"""

from auditor.spec.claims.base import (
    ABSOLUTE_SLACK,
    RELATIVE_SLACK,
    Claim,
    EventClaim,
    Promise,
    Scale,
)
from auditor.spec.claims.differential import ApproxDP, PureDP
from auditor.spec.claims.gaussian import GaussianDP
from auditor.spec.claims.kl import KLPrivacy
from auditor.spec.claims.renyi import ZCDP, RenyiDP
from auditor.spec.claims.total_variation import TVPrivacy

__all__ = [
    "ABSOLUTE_SLACK",
    "RELATIVE_SLACK",
    "ZCDP",
    "ApproxDP",
    "Claim",
    "EventClaim",
    "GaussianDP",
    "KLPrivacy",
    "Promise",
    "PureDP",
    "RenyiDP",
    "Scale",
    "TVPrivacy",
]

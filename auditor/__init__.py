"""dpaudit: holds a mechanism's privacy claim against its measured privacy loss."""

from auditor.api import calibrate, check, check_scores, compare
from auditor.combinators.operations import compose, group, postprocess, subsample
from auditor.errors import AuditError
from auditor.spec.claims import ZCDP, ApproxDP, GaussianDP, KLPrivacy, PureDP, RenyiDP, TVPrivacy
from auditor.spec.mechanism import black_box, mechanism
from auditor.spec.noise import Noise
from auditor.spec.pairs import Pairs
from auditor.spec.queries import Queries
from auditor.spec.record_types import Ball, Integer, OneOf, Real
from auditor.spec.records import Records
from auditor.spec.relaxations import OnAverageKL, PersonalDP, RandomDP
from auditor.spec.table import Table
from auditor.spec.users import Users
from auditor.version import __version__

__all__ = [
    "ZCDP",
    "ApproxDP",
    "AuditError",
    "Ball",
    "GaussianDP",
    "Integer",
    "KLPrivacy",
    "Noise",
    "OnAverageKL",
    "OneOf",
    "Pairs",
    "PersonalDP",
    "PureDP",
    "Queries",
    "RandomDP",
    "Real",
    "Records",
    "RenyiDP",
    "TVPrivacy",
    "Table",
    "Users",
    "__version__",
    "black_box",
    "calibrate",
    "check",
    "check_scores",
    "compare",
    "compose",
    "group",
    "mechanism",
    "postprocess",
    "subsample",
]

"""Claims in words, from their fields in a report."""

from collections.abc import Mapping
from typing import Any

from auditor.spec.claims import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    KLPrivacy,
    Promise,
    PureDP,
    RenyiDP,
    TVPrivacy,
)
from auditor.spec.datasets import format_value
from auditor.spec.relaxations import OnAverageKL, PersonalDP, RandomDP

_BY_NOTION = {
    claim._notion: claim
    for claim in (
        *(PureDP, ApproxDP, TVPrivacy, KLPrivacy, GaussianDP, RenyiDP, ZCDP),
        *(OnAverageKL, RandomDP, PersonalDP),
    )
}
_HELD = {
    "delta": " at δ = {}",
    "alpha": " at Rényi order α = {}",
    "failure_probability": ", except with probability {}",
    "record": ", for the record {}",
}


def claim_of(data: Mapping[str, Any]) -> Promise:
    return _BY_NOTION[data["notion"]](**{name: data[name] for name in data if name != "notion"})


def symbol_of(notion: str) -> str:
    return _BY_NOTION[notion]._symbol


def describe_claim(data: Mapping[str, Any]) -> str:
    claim = _BY_NOTION[data["notion"]]
    held = (name for name in _HELD if name in data and (name != "delta" or data[name]))
    text = f"{claim._symbol} ≤ {data[claim._measured]:.7g}"
    return text + "".join(_HELD[name].format(format_value(data[name])) for name in held)

"""Describes in text how a report's results differ from its baseline's."""

from decimal import ROUND_CEILING, ROUND_FLOOR

from rich.console import Console
from rich.text import Text

from auditor.report.losses import format_bound
from auditor.report.model import Fields
from auditor.report.text import describe_setting
from auditor.spec.claims.base import claim_of, describe_claim, symbol_of

_STYLES = {"rose": "red", "fell": "yellow", "unchanged": "green"}
_SEPARATION = "the separation of the two datasets' releases, as a μ of Gaussian DP,"
_MEANINGS = {
    "rose": "the loss rose beyond statistical error",
    "fell": "the loss fell a lot, so there may be too much noise",
    "unchanged": "no rise or large fall is beyond statistical error, and a rise of 25% would be",
    "new": "the baseline has no such result",
    "gone": "the baseline has this result, and this run does not",
}


def print_changes(changes: list[Fields], console: Console) -> None:
    console.print(Text("\nAgainst the baseline, on its own pairs and events:", "bold"))
    for change in changes:
        label = change.change.replace("_", " ").upper()
        style = f"bold {_STYLES.get(change.change, 'dim')}"
        console.print(Text.assemble((f"  {label}", style), f"  {subject_of(change)}"))
        for line in details_of(change):
            console.print(Text(f"    {line}"))


def subject_of(change: Fields) -> str:
    claim = change.claim and describe_claim(change.claim)
    if claim and not claim_of(change.claim)._claimed:
        claim = change.claim.notion  # What `compare` measures is no claim.
    parts = describe_setting(change.mechanism, change.params), change.file, claim
    return "  ".join(filter(None, parts))


def details_of(change: Fields) -> list[str]:
    lines = [_MEANINGS[change.change]] if change.change in _MEANINGS else []
    if change.before and change.now:
        symbol, quantity = symbol_of(change.claim.notion), change.get("quantity")
        if quantity == "accounted_loss":
            before, now = (f"{float(each[0]):.4g}" for each in (change.before, change.now))
            rise = f"with no sampling error, the accounted {symbol} was {before}, and is {now}"
            return [rise, *change.notes]
        symbol = _SEPARATION if quantity == "separation" else symbol
        lines.append(f"{symbol} was {_range(*change.before)}, and is {_range(*change.now)}")
    return lines + change.notes


def _range(low: float, high: float) -> str:
    ends = format_bound(low, float("inf"), ROUND_FLOOR), format_bound(high, -1.0, ROUND_CEILING)
    return " to ".join(dict.fromkeys(ends))

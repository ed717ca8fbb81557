"""From a claim's fields in a report, back to its class and to words."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from auditor.errors import AuditError
from auditor.spec.claims.base import NOTIONS, Promise


def notion_named(notion: str, report: str | None = None) -> type[Promise]:
    """`report` is the file to blame, if it came from one."""
    if notion not in NOTIONS:
        raise AuditError(
            f"this release of dpaudit does not know the notion {notion!r}. Upgrade dpaudit. "
            f"It knows: {', '.join(sorted(NOTIONS))}.",
            report,
        )
    return NOTIONS[notion]


def claim_of(data: Mapping[str, Any]) -> Promise:
    """Keys that are not the notion's own are ignored."""
    notion = notion_named(data["notion"])
    for field in fields(notion):
        if field.name not in data and field.default is MISSING:
            raise AuditError(f"{field.name!r} is a required field of a claim of {notion._notion}.")
    return notion(
        **{field.name: data[field.name] for field in fields(notion) if field.name in data}
    )


def symbol_of(notion: str) -> str:
    return notion_named(notion)._symbol


def describe_claim(data: Mapping[str, Any]) -> str:
    notion = notion_named(data["notion"])
    return f"{notion._symbol} ≤ {data[notion._measured]:.7g}{notion._conditions(data)}"

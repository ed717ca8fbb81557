"""The exit status that a report gives."""

from typing import Any

from auditor.report.model import Report, Result

PASSED, VIOLATED, UNUSABLE, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 130


def status_of(report: Report[Any]) -> int:
    outcomes = {change.change for change in report.baseline or ()}
    for result in report.results:
        if isinstance(result, Result):
            outcomes.update(result._verdicts)
        elif any("inconclusive" in entry for entry in result._entries.values()):
            outcomes.add("inconclusive")
    if report.errors:
        return UNUSABLE
    if outcomes & {"violated", "rose"}:
        return VIOLATED
    return INCONCLUSIVE if "inconclusive" in outcomes else PASSED

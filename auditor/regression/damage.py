"""Refuses a stored witness that no audit can have written."""

from collections.abc import Iterator, Mapping
from typing import Any

from auditor.backends.runner import Runner
from auditor.errors import AuditError
from auditor.search.event_data import RESTORE, entries_of, read_bins, read_event

# What the rounding of long sums may add to a number.
_SLACK = 1e-6


def require_possible(report: Mapping[str, Any], name: str) -> None:
    """Check all that can be told from the report alone, which must already fit the schema."""
    for place, found in _measurements(report):
        try:
            _check_measurement(found)
        except ValueError as error:
            raise AuditError(
                f"this report is damaged: at {place}, {error}. {RESTORE}", name
            ) from error


def _measurements(report: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for number, result in enumerate(report["results"]):
        place = f"results[{number}]"
        if "variants" not in result:
            yield place, result
            if result["floats"]:
                yield f"{place}.floats", result["floats"]
            continue
        for key, entry in result["variants"].items():
            yield f"{place}.variants.{key}", entry


def _check_measurement(found: Mapping[str, Any]) -> None:
    if found.get("lower") is not None:
        upper = found.get("upper") if found.get("witness") else None
        _check_limits("lower and upper", found["lower"], "inf" if upper is None else upper)
    witness = found.get("witness") or {}
    if witness.get("interval"):
        _check_limits("the limits of the witness's interval", *witness["interval"])
    for key in ("probability_a", "probability_b"):
        if not 0 <= _number(witness.get(key, 0)) <= 1 + _SLACK:
            raise ValueError(f"the witness's {key} is {witness[key]}, which is no probability")
    if ("probability_a" in witness) != ("probability_b" in witness):
        raise ValueError("the witness has a probability on only one of its datasets")
    for key in ("order", "tilt", "control_edge"):
        if witness.get(key) == "nan":
            raise ValueError(f"the witness's {key} is not a number")
    if _number(witness.get("order", 1)) < 1:
        raise ValueError(f"the witness's order is {witness['order']}, and no order is below 1")
    event = read_event(witness.get("event", {}))
    if event and "control" in witness:
        read_bins(witness["control"], event)


def _check_limits(what: str, lower: Any, upper: Any) -> None:
    low, high = _number(lower), _number(upper)
    if not (low >= -_SLACK and high >= -_SLACK):
        raise ValueError(f"{what} are {lower} and {upper}, but a loss is a number of 0 or more")
    if low > high * (1 + _SLACK) + _SLACK:
        raise ValueError(f"{what} are reversed: {lower} is above {upper}")


def _number(value: Any) -> float:
    """Read a number through its text, so that an integer too large for a float is infinite."""
    return float(str(value))


def require_known_entries(event: Mapping[str, Any], runner: Runner) -> None:
    """Refuse an event that reads past every structure of release that its audit saw.

    The report holds only the forms' hashes. So nothing is concluded until today's code has given
    each of them: the release may have changed, or the entry may be in a rare, longer output.
    """
    codes = event.get("forms")
    if not codes or not all(code in runner.structures for code in codes):
        return
    structures = [runner.structures[code] for code in codes]
    entries = max(structure.rows - 1 for structure in structures) * (
        2 if event.get("reads_low_bits") else 1
    )
    for axis in event.get("axes", ()):
        read, count, holder = entries_of(axis), entries, "the release"
        if axis["kind"] == "feature" and axis["reading"] == "named":
            read, holder = [int(axis["number"])], axis["name"]
            count = max(
                len(structure.spans_by_name.get(str(holder), ())) for structure in structures
            )
        if max(read, default=-1) >= count:
            raise AuditError(
                f"the stored event of {runner.setting.mechanism.name} is damaged: it reads entry "
                f"{max(read):,}, but {holder} has only {count:,}, numbered from 0, and its form "
                f"has not changed. {RESTORE}"
            )

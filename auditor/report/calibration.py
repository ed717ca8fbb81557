"""Defines the outcome of `calibrate`, whose attributes are the fields of its JSON, and its text."""

import dataclasses
import json
from dataclasses import dataclass, field

from auditor.report.columns import describe_briefly
from auditor.report.model import FORMAT, INCONCLUSIVE, PASSED, VIOLATED, Fields, to_jsonable
from auditor.report.text import describe_setting
from auditor.spec.claims.base import describe_claim


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A calibration says where a parameter just meets a mechanism's claims."""

    format: int = field(default=FORMAT, init=False)
    version: str
    seed: int
    confidence: float
    mechanism: str
    file: str
    # These are the other parameters.
    params: Fields
    parameter: str
    between: list[float]
    # These are as they stand at the value that meets them.
    claims: list[Fields]
    # Each is the value nearest to the edge at which that was shown, or None.
    proved_at: float | None
    covered_at: float | None
    refuted_at: float | None
    is_monotone: bool
    # This is `compare`'s entry, at `proved_at` or else at `covered_at`.
    risk: Fields | None
    seconds: float
    notes: list[str]

    def to_json(self) -> str:
        """Strict JSON, in which numbers that are not finite are "inf", "-inf" and "nan"."""
        return json.dumps(to_jsonable(dataclasses.asdict(self)), allow_nan=False) + "\n"

    def __str__(self) -> str:
        def at(value: float | None, missing: str) -> str:
            return missing if value is None else f"{self.parameter} = {value:.12g}"

        low, high = self.between
        rows = [
            ("claim", "; ".join(map(describe_claim, self.claims))),
            ("range", f"{self.parameter} from {low:g} to {high:g}, in {self.seconds:.1f} s"),
            ("proved at", at(self.proved_at, "no value that was tried")),
            ("covered at", at(self.covered_at, "no value that was tried")),
            ("refuted at", at(self.refuted_at, "no value that was tried")),
        ]
        if self.risk is not None:
            where = at(self.covered_at if self.proved_at is None else self.proved_at, "")
            why = self.risk.get("unavailable")
            figure = describe_briefly("risk", self.risk)
            rows.append(("risk", f"{figure}, because {why}" if why else f"{figure} at {where}"))
        rows += [("note", note) for note in self.notes]
        heading = f"{describe_setting(self.mechanism, self.params)}  {self.file}"
        return "\n".join([heading, *(f"  {label:<12}{text}" for label, text in rows)])

    @property
    def _status(self) -> int:
        """Return the exit status, which is 0 only if some value meets the claims."""
        if self.covered_at is not None:
            return PASSED
        return INCONCLUSIVE if self.refuted_at is None else VIOLATED

"""Statistics of a black box's output that go by names and values, and not by places.

Where keys come and go, an entry's place means something else in each run.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from auditor.runtime.releases import FORM_ROW, FORMS_BY_CODE, Form

READINGS = ("fact", "named", "among", "facts", "numbers")


@dataclass(frozen=True)
class Feature:
    """By `reading`, one of:

    - fact: 1 if the fact `name` is true of the output, or else 0;
    - named: the entry at `number` of the array `name`, or NaN if there is none;
    - among: how many entries equal `number`;
    - facts, numbers: how many of these the output has.
    """

    reading: str
    name: str = ""
    number: int = 0

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        if self.reading == "among":
            return (releases[1:] == self.number).sum(axis=0).astype(float)
        codes, places = np.unique(releases[FORM_ROW], return_inverse=True)
        by_form: Callable[[Form], int] = {
            "fact": lambda form: self.name in form.facts,
            "named": self._row,
            "facts": lambda form: len(form.facts),
            "numbers": lambda form: form.rows - 1,
        }[self.reading]
        found = np.array([by_form(FORMS_BY_CODE[code]) for code in codes.tolist()], int)[places]
        if self.reading != "named":
            return found.astype(float)
        return np.where(found > 0, releases[found, np.arange(found.size)], np.nan)

    def _row(self, form: Form) -> int:
        """0 if there is none."""
        span = form.spans_by_name.get(self.name, range(0))
        return span[self.number] if self.number < len(span) else 0

    @property
    def label(self) -> str:
        return {
            "fact": self.name,
            "named": f"{self.name}.flat[{self.number}]" if self.number else self.name,
            "among": f"the number of entries that equal {self.number}",
            "facts": "the number of keys and strings",
            "numbers": "the number of entries",
        }[self.reading]

    def as_data(self) -> dict[str, Any]:
        return {
            "kind": "feature",
            "reading": self.reading,
            "name": self.name,
            "number": self.number,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Feature":
        feature = cls(data["reading"], str(data["name"]), int(data["number"]))
        if feature.reading not in READINGS or (feature.reading == "named" and feature.number < 0):
            raise ValueError("a feature has an unknown reading, or a place below 0")
        return feature

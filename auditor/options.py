"""Validate the options of an audit, and read their defaults from a project's pyproject.toml."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from auditor.errors import AuditError, did_you_mean, display_path
from auditor.spec.arguments import one_of, positive_number, real_number, whole_number

DEFAULT_CONFIDENCE = 0.999999
DEFAULT_DELTA, DEFAULT_FAILURE_PROBABILITY = 1e-5, 0.05
ONE_RUN = "one-run"
# This is the method of a result from scores. It cannot be chosen for a mechanism.
SCORES = "scores"
METHODS = ("auto", "exact", "trace", "posterior", "counts", ONE_RUN)
# Each thread holds its own batches, and they all share the GIL between them.
_MOST_DEFAULT_JOBS, _MOST_JOBS = 8, 64
# These apply where neither the user nor the project gives an option.
DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "confidence": DEFAULT_CONFIDENCE,
    "samples": None,
    "time": None,
    "method": "auto",
    "jobs": None,
    "scheduler": None,
    "floats": False,
}
_COMPARE_KEYS = ("delta", "failure_probability")
REQUIREMENTS = ("covered", "proved")


@dataclass(frozen=True)
class Options:
    """The options say how an audit is run. `checked` builds them from the user's values."""

    seed: int
    confidence: float
    samples: int | None
    time: float | None
    method: str
    jobs: int
    # If this is true, posterior draws are kept after their results, to be saved.
    keeps_draws: bool = False
    # This is the address of a Dask scheduler, whose workers then run the mechanism.
    scheduler: str | None = None
    # If this is true, the audit also looks for leaks in the low bits of floats.
    floats: bool = False
    # The user set these parameters.
    overridden: tuple[str, ...] = ()
    # An audit that is one of several may use only this share of 1 − confidence.
    error_share: float = 1.0

    @classmethod
    def checked(
        cls,
        seed: int,
        confidence: float,
        samples: float | None,
        time: float | None,
        method: str,
        jobs: int | None,
        scheduler: str | None = None,
        floats: bool = False,
    ) -> "Options":
        if not isinstance(floats, bool):
            raise AuditError(f"floats must be true or false, but is {floats!r}.")
        if not 0 < real_number("confidence", confidence) < 1:
            raise AuditError(
                f"confidence must lie strictly between 0 and 1, as in 0.99, but is {confidence}."
            )
        return cls(
            whole_number("seed", seed, 0),
            float(confidence),
            None if samples is None else whole_number("samples", samples, 1),
            None if time is None else positive_number("time", time),
            one_of("method", method, METHODS),
            _cores() if jobs is None else min(whole_number("jobs", jobs, 1), _MOST_JOBS),
            scheduler=scheduler,
            floats=floats,
        )


def probability(name: str, value: float) -> float:
    if not 0 <= real_number(name, value) < 1:
        raise AuditError(f"{name} must be a probability in [0, 1), as in 0.01, but is {value}.")
    return float(value)


def project_defaults(folder: Path) -> dict[str, Any]:
    """Return [tool.dpaudit] from the nearest pyproject.toml with it, in or above this folder."""
    for path in (each / "pyproject.toml" for each in (folder, *folder.parents)):
        try:
            table = _read_table(path) if path.is_file() else None
            if table is not None:
                return _checked_table(table)
        except AuditError as error:
            raise AuditError(error.message, f"{display_path(path)}: [tool.dpaudit]") from error
    return {}


def _read_table(path: Path) -> Any:
    try:
        text = path.read_bytes().decode("utf-8-sig")
        # A file that does not mention dpaudit is not parsed, so its faults cannot stop an audit.
        tools = tomllib.loads(text).get("tool") if "dpaudit" in text else None
    except (OSError, ValueError) as error:
        raise AuditError(f"the file cannot be read as TOML in UTF-8: {error}. Mend it.") from error
    return tools.get("dpaudit") if isinstance(tools, dict) else None


def _checked_table(table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise AuditError("this must be a table, with lines such as samples = 100000.")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    keys = [*DEFAULTS, *_COMPARE_KEYS, "require"]
    if unknown := values.keys() - keys:
        key = min(unknown)
        advice = did_you_mean(key, keys)
        raise AuditError(f"{key} is not a key.{advice} The keys are: {', '.join(keys)}.")
    if not isinstance(values.get("scheduler", ""), str):
        raise AuditError(f"scheduler must be an address in quotes, but is {values['scheduler']!r}.")
    Options.checked(**{key: values.get(key, usual) for key, usual in DEFAULTS.items()})
    for key in values.keys() & _COMPARE_KEYS:
        probability(key, values[key])
    one_of("require", values.get("require", "covered"), REQUIREMENTS)
    return values


def _cores() -> int:
    usable = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    return min(len(usable), _MOST_DEFAULT_JOBS)

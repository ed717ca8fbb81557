"""A project's defaults, under [tool.dpaudit] in its pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from auditor.errors import AuditError, did_you_mean, display_path
from auditor.options import DEFAULT_CONFIDENCE, Options, probability

# What each option is where neither the user nor the project gives it.
USUAL: dict[str, Any] = {
    "seed": 0,
    "confidence": DEFAULT_CONFIDENCE,
    "samples": None,
    "time": None,
    "method": "auto",
    "jobs": None,
    "scheduler": None,
    "floats": False,
}
_OF_COMPARE = ("delta", "failure_probability")


def project_defaults(folder: Path) -> dict[str, Any]:
    """From the nearest file, in this folder or above it, that has the table."""
    for path in (each / "pyproject.toml" for each in (folder, *folder.parents)):
        try:
            table = _table(path) if path.is_file() else None
            if table is not None:
                return _checked(table)
        except AuditError as error:
            raise AuditError(error.message, f"{display_path(path)}: [tool.dpaudit]") from error
    return {}


def _table(path: Path) -> Any:
    try:
        text = path.read_bytes().decode("utf-8-sig")
        # Another tool's broken file is none of our business.
        tools = tomllib.loads(text).get("tool") if "dpaudit" in text else None
    except (OSError, ValueError) as error:
        raise AuditError(f"the file cannot be read as TOML in UTF-8: {error}. Mend it.") from error
    return tools.get("dpaudit") if isinstance(tools, dict) else None


def _checked(table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise AuditError("this must be a table, with lines such as samples = 100000.")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    keys = [*USUAL, *_OF_COMPARE]
    for key in sorted(values.keys() - keys):
        advice = did_you_mean(key, keys)
        raise AuditError(f"{key} is not a key.{advice} The keys are: {', '.join(keys)}.")
    if not isinstance(values.get("scheduler", ""), str):
        raise AuditError(f"scheduler must be an address in quotes, but is {values['scheduler']!r}.")
    Options.checked(**{key: values.get(key, usual) for key, usual in USUAL.items()})
    for key in values.keys() & _OF_COMPARE:
        probability(key, values[key])
    return values

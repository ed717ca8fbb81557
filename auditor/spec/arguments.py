"""Validate the arguments that users pass, with errors that name the argument and its value."""

import math
from typing import Any

import numpy as np

from auditor.errors import AuditError


def real_number(name: str, value: Any) -> float:
    """Return `value` as a float that is not NaN. NumPy and JAX scalars count as numbers."""
    is_scalar_array = getattr(value, "shape", None) == () and np.dtype(value.dtype).kind in "iuf"
    if isinstance(value, bool) or not (isinstance(value, int | float) or is_scalar_array):
        raise AuditError(f"{name} must be a number, but is {value!r}.")
    if math.isnan(value):
        raise AuditError(f"{name} is NaN. Give it a number.")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    number = real_number(name, value)
    if not 0 < number < math.inf:
        raise AuditError(f"{name} must be positive and finite, but is {value}.")
    return number


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if not real_number(name, value).is_integer():
        raise AuditError(f"{name} must be a whole number, but is {value}.")
    if least is not None and value < least:
        raise AuditError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def ordered_bounds(owner: str, low: float, high: float) -> None:
    """Raise unless some real number lies between `low` and `high`."""
    if low > high:
        raise AuditError(
            f"{owner} has reversed bounds: low={low:g} is above high={high:g}. Swap them."
        )
    if low == math.inf or high == -math.inf:
        raise AuditError(f"{owner} holds no number between low={low:g} and high={high:g}.")


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise AuditError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return str(value)

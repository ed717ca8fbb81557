"""Lets a black box name the functions that add its noise, where it has a sampler of its own."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from auditor.errors import AuditError, did_you_mean, summary
from auditor.spec.arguments import one_of

Reading = str | float | Callable[..., Any]

DISTRIBUTIONS = ("laplace", "normal", "geometric")


@dataclass(frozen=True)
class Noise:
    """This describes a function that returns a value plus noise. Accounting takes its word for it.

    Args:
        function: the function or method, or its dotted name, such as "library.Laplace.randomise".
        distribution: "laplace", "normal", or "geometric" for the two-sided geometric law, whose
            mass at k is proportional to exp(−|k| / scale).
        scale: the name of the argument that holds the scale, a number, or a function that takes
            the same arguments and gives the scale.
        value: the same for the value that gets the noise. By default it is the first argument,
            after any `self`. Give 0 if the function returns noise alone.
    """

    function: Callable[..., Any] | str
    distribution: str
    _: KW_ONLY
    scale: Reading
    value: Reading | None = None

    def __post_init__(self) -> None:
        one_of("Noise's distribution", self.distribution, DISTRIBUTIONS)
        owner, name = self._home()
        for label, reading in (("scale", self.scale), ("value", self.value)):
            if isinstance(reading, str) and reading not in (known := self._arguments(owner, name)):
                raise AuditError(
                    f"Noise's {label} names the argument {reading!r}, which {name} does not have."
                    f"{did_you_mean(reading, known)} Name one of its arguments, or give a function "
                    "of them."
                )

    def _home(self) -> tuple[Any, str]:
        """Find the module or class that holds the function, and its name there.

        A function that has no such home, since it is local, is returned itself.
        """
        function = self.function
        if not isinstance(function, str):
            if not callable(function):
                raise AuditError(f"Noise needs a function or its dotted name, not {function!r}.")
            return function, getattr(function, "__name__", "the function")
        path, _, name = function.replace(":", ".").rpartition(".")
        try:
            owner = pkgutil.resolve_name(path)
            getattr(owner, name)
        except (ImportError, AttributeError, ValueError) as error:
            raise AuditError(
                f"Noise cannot find {function!r} ({summary(error)}). Give the function itself, or "
                'its whole name, as in "library.module.add_noise".'
            ) from error
        return owner, name

    def _arguments(self, owner: Any, name: str) -> list[str]:
        try:
            function = getattr(owner, name) if isinstance(self.function, str) else owner
            return list(inspect.signature(function).parameters)
        except ValueError:  # A compiled function may not state its arguments.
            return []

    def _read(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        """Return the value and the scale of one call."""

        def read(reading: Reading | None) -> Any:
            if callable(reading):
                return reading(*args, **kwargs)
            if not (reading is None or isinstance(reading, str)):
                return reading
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            first = next(name for name in bound.arguments if name != "self")
            return bound.arguments[reading or first]

        return read(self.value), read(self.scale)

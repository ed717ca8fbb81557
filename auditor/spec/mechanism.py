"""The decorators that attach a claim and a domain to a function."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from auditor.errors import AuditError, location
from auditor.spec.claims import Claim
from auditor.spec.domain import Domain

Function = TypeVar("Function", bound=Callable[..., Any])
Claims = Claim | Sequence[Claim]

_ATTRIBUTE = "_dpaudit_mechanism"


@dataclass(frozen=True, eq=False)
class Mechanism:
    """A function with all that its decorator said about it."""

    function: Callable[..., Any]
    name: str
    file: str
    line: int
    claim: Claims | Callable[..., Claims] | None
    data: Domain | Callable[..., Domain]
    sweep: dict[str, list[Any]]
    release: tuple[str, ...] | None
    is_black_box: bool

    @property
    def location(self) -> str:
        return location(self.file, self.line)


def mechanism(
    *misplaced: Any,
    claim: Claims | Callable[..., Claims] | None = None,
    data: Domain | Callable[..., Domain] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    release: str | Sequence[str] | None = None,
) -> Callable[[Function], Function]:
    """Mark a NumPyro model as a mechanism. It stays an ordinary model.

    Args:
        claim: a claim, a list of claims, or a function of parameters (by name) that gives either.
        data: a domain, or a function of parameters that gives one.
        sweep: values to try for some parameters; each combination is audited.
        release: the sites that are released. By default the return value is, or every latent
            site if the model returns None.
    """
    names = (release,) if isinstance(release, str) else release
    if names is not None and not (
        isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)
    ):
        raise AuditError(f'release must name sites, as in release=["mean"], but is {release!r}.')
    return _decorator(misplaced, claim, data, sweep, tuple(names) if names else None, False)


def black_box(
    *misplaced: Any,
    claim: Claims | Callable[..., Claims] | None = None,
    data: Domain | Callable[..., Domain] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
) -> Callable[[Function], Function]:
    """Mark any other callable as a mechanism: `fn(data)`, or `fn(data, rng)`.

    It gets NumPy arrays, and a `numpy.random.Generator` if it has an argument named `rng`.
    The arguments are those of `mechanism`.
    """
    return _decorator(misplaced, claim, data, sweep, None, True)


def mechanism_of(candidate: Any) -> Mechanism | None:
    found = vars(candidate).get(_ATTRIBUTE) if inspect.isfunction(candidate) else None
    return found if isinstance(found, Mechanism) else None


def _decorator(
    misplaced: tuple[Any, ...],
    claim: Any,
    data: Any,
    sweep: Any,
    release: tuple[str, ...] | None,
    is_black_box: bool,
) -> Callable[[Function], Function]:
    if misplaced or data is None:
        raise AuditError(
            "the decorator needs a claim and a domain, by name, as in "
            "@mechanism(claim=PureDP(1.0), data=Records(Real(0, 1), n=10))."
        )
    swept = _sweep_values(sweep)

    def decorate(function: Function) -> Function:
        # A wrapper, so that one function can be decorated twice with different claims.
        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        caller = inspect.stack(0)[1]
        name = getattr(function, "__name__", type(function).__name__)
        found = Mechanism(
            function,
            name,
            caller.filename,
            caller.lineno,
            claim,
            data,
            swept,
            release,
            is_black_box,
        )
        setattr(marked, _ATTRIBUTE, found)
        return cast(Function, marked)

    return decorate


def _sweep_values(sweep: Any) -> dict[str, list[Any]]:
    if sweep is None:
        return {}
    if isinstance(sweep, Mapping) and all(
        isinstance(values, Iterable) and not isinstance(values, str) for values in sweep.values()
    ):
        listed = {name: list(values) for name, values in sweep.items()}
        if all(listed.values()):
            return listed
    raise AuditError(
        f'sweep must list values by parameter, as in {{"epsilon": [0.1, 1]}}, but is {sweep!r}.'
    )

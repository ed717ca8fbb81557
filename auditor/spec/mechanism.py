"""Define the decorators that mark a function as a mechanism, and evaluate their arguments.

An argument such as `claim` or `data` may be a function, which gets the mechanism's parameters by
name.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from auditor.errors import AuditError, blame, did_you_mean, location
from auditor.spec.claims import BaseClaim
from auditor.spec.domain import Domain
from auditor.spec.noise import Noise
from auditor.spec.table import Table

Function = TypeVar("Function", bound=Callable[..., Any])
Claims = BaseClaim | Sequence[BaseClaim]

_ATTRIBUTE = "_dpaudit_mechanism"
# This stands in for the default of an argument that has none.
REQUIRED = inspect.Parameter.empty
# This counts the leading arguments of each function that are not parameters.
_GIVEN_BY_POSITION = {"loss": 2, "erm": 1}


@dataclass(frozen=True, eq=False)
class Postprocessing:
    """A mechanism releases a function of another's release, whose setting its parameters give."""

    setting: Callable[[Mapping[str, Any]], Any]
    function: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Mechanism:
    """A mechanism is a function together with the arguments of its decorator."""

    function: Callable[..., Any]
    name: str
    file: str
    line: int
    data: Domain | Callable[..., Domain]
    claim: Claims | Callable[..., Claims] | None = None
    sweep: dict[str, list[Any]] = field(default_factory=dict)
    population: Any = None
    loss: Callable[..., Any] | None = None
    dataset: Table | None = None
    draws: int | Callable[..., int] = 1
    release: tuple[str, ...] | None = None
    is_black_box: bool = False
    public: Domain | Callable[..., Domain] | None = None
    erm: Callable[..., Any] | None = None
    noise: tuple[Noise, ...] = ()
    postprocessing: Postprocessing | None = None

    @property
    def location(self) -> str:
        return location(self.file, self.line)

    @property
    def description(self) -> str | None:
        """Return the function's docstring, but not the class docstring of a callable object."""
        return inspect.getdoc(self.function) if inspect.isroutine(self.function) else None


def mechanism(
    *misplaced: Any,
    claim: Claims | Callable[..., Claims] | None = None,
    data: Domain | Callable[..., Domain] | None = None,
    public: Domain | Callable[..., Domain] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    population: Any = None,
    loss: Callable[..., Any] | None = None,
    erm: Callable[..., Any] | None = None,
    dataset: Table | None = None,
    draws: int | Callable[..., int] = 1,
    release: str | Sequence[str] | None = None,
) -> Callable[[Function], Function]:
    """Mark a NumPyro model as a mechanism. It stays an ordinary model.

    A model with an `obs=` or `factor` site releases a draw from its posterior. An argument named
    `key` or `rng_key`, with no default, gets a JAX key, and draws by `jax.random` count as sites.

    Args:
        claim: a claim, a list of claims, or a function of parameters (by name) that gives either.
        data: a domain, or a function of parameters that gives one.
        public: `Records` for a sample that the model gets as `public`, and does not protect.
        sweep: values to try for some parameters; each combination is audited.
        population: where records come from: a NumPyro distribution over one record, a NumPyro
            model that returns one, or a `Table` whose rows are resampled.
        loss: `loss(release, record)`, for risk and generalization.
        erm: `erm(data)`, a release of least loss on the data, for the excess empirical risk.
        dataset: a `Table` of your own records, for the per-instance epsilon of each.
        draws: how many independent draws are released.
        release: the sites that are released. By default the return value is, or every latent
            site if the model returns None.
    """
    names = (release,) if isinstance(release, str) else release
    if names is not None and not (
        isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)
    ):
        raise AuditError(f'release must name sites, as in release=["mean"], but is {release!r}.')
    stated = {"claim": claim, "public": public, "draws": draws, "release": names and tuple(names)}
    return _decorator(misplaced, data, sweep, population, loss, erm, dataset, **stated)


def black_box(
    *misplaced: Any,
    claim: Claims | Callable[..., Claims] | None = None,
    data: Domain | Callable[..., Domain] | None = None,
    public: Domain | Callable[..., Domain] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    population: Any = None,
    loss: Callable[..., Any] | None = None,
    erm: Callable[..., Any] | None = None,
    dataset: Table | None = None,
    draws: int | Callable[..., int] = 1,
    noise: Noise | Sequence[Noise] = (),
) -> Callable[[Function], Function]:
    """Mark any other callable as a mechanism: `fn(data)`, or `fn(data, rng)`.

    It gets NumPy arrays, and a `numpy.random.Generator` if it has an argument named `rng`.
    The arguments are those of `mechanism`, and:

    Args:
        noise: the functions that add noise with a sampler of their own, for accounting. Noise from
            `rng`, NumPy, PyTorch, diffprivlib or PyDP needs none.
    """
    declared = tuple(noise) if isinstance(noise, list | tuple) else (noise,)
    if not all(isinstance(each, Noise) for each in declared):
        raise AuditError(
            'noise must describe functions, as in Noise(add_noise, "laplace", scale="b"), but is '
            f"{noise!r}."
        )
    stated = {"claim": claim, "public": public, "draws": draws, "is_black_box": True}
    stated["noise"] = declared
    return _decorator(misplaced, data, sweep, population, loss, erm, dataset, **stated)


def marked(found: Mechanism) -> Callable[..., Any]:
    """Return a marked wrapper, so that one function can be decorated with different claims."""
    function = found.function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    setattr(wrapper, _ATTRIBUTE, found)
    return wrapper


def mechanism_of(candidate: Any) -> Mechanism | None:
    """Return the mechanism of a decorated function, or None for anything else."""
    found = vars(candidate).get(_ATTRIBUTE) if inspect.isfunction(candidate) else None
    return found if isinstance(found, Mechanism) else None


def _decorator(
    misplaced: tuple[Any, ...],
    data: Any,
    sweep: Any,
    population: Any,
    loss: Any,
    erm: Any,
    dataset: Any,
    **stated: Any,
) -> Callable[[Function], Function]:
    if misplaced or data is None:
        raise AuditError(
            "the decorator needs a claim and a domain, by name, as in "
            "@mechanism(claim=PureDP(1.0), data=Records(Real(0, 1), n=10))."
        )
    if not (population is None or callable(population) or isinstance(population, Table)):
        raise AuditError(
            "population must be a NumPyro distribution over one record, a NumPyro model that "
            f'returns one, or Table("file.csv"), but is a {type(population).__name__}. A '
            "DataFrame goes in a Table too."
        )
    if not (loss is None or callable(loss)):
        raise AuditError(f"loss must be a function, loss(release, record), but is {loss!r}.")
    if not (erm is None or (callable(erm) and loss)):
        raise AuditError("erm must be a function, erm(data), and needs loss= beside it.")
    if not (dataset is None or isinstance(dataset, Table)):
        raise AuditError(
            f'dataset must be Table("file.csv"), but is a {type(dataset).__name__}. A DataFrame '
            "goes in a Table too."
        )
    stated |= {"population": population, "loss": loss, "erm": erm, "dataset": dataset}
    swept = _sweep_values(sweep)

    def decorate(function: Function) -> Function:
        caller = inspect.stack(0)[1]
        name = getattr(function, "__name__", type(function).__name__)
        found = Mechanism(
            function, name, caller.filename, caller.lineno, data, sweep=swept, **stated
        )
        return cast(Function, marked(found))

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


def arguments_of(function: Any) -> dict[str, Any]:
    """Return a function's named arguments, with their defaults."""
    if not callable(function):
        return {}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def wanted_by(mechanism: Mechanism, field: str) -> dict[str, Any]:
    """Return the parameters that an argument of the decorator asks for, with their defaults."""
    value = getattr(mechanism, field)
    arguments = {} if hasattr(value, "log_prob") else arguments_of(value)
    return dict(list(arguments.items())[_GIVEN_BY_POSITION.get(field, 0) :])


def defaults_of(mechanism: Mechanism) -> dict[str, Any]:
    """Return all defaults. The function's own take precedence over those in the decorator."""
    defaults = arguments_of(mechanism.function)
    for argument in ("claim", "data", "public", "draws", "population", "loss", "erm"):
        for name, default in wanted_by(mechanism, argument).items():
            if defaults.get(name, REQUIRED) is REQUIRED:
                defaults[name] = default
    return defaults


def evaluated(mechanism: Mechanism, field: str, params: Mapping[str, Any]) -> Any:
    """Return an argument of the decorator, calling it with its parameters if it is a function."""
    value = getattr(mechanism, field)
    if not callable(value):
        return value
    wanted = wanted_by(mechanism, field)
    require_known(wanted, params, f"{field} asks for", mechanism.location)
    try:
        return value(**{name: params[name] for name in wanted})
    except (Exception, SystemExit) as error:
        raise blame(error, mechanism.file, f"evaluating {field}", mechanism.location) from error


@contextmanager
def located(mechanism: Mechanism) -> Iterator[None]:
    """Give the decorator's location to any AuditError that has none."""
    try:
        yield
    except AuditError as error:
        error.location = error.location or mechanism.location
        raise


def require_known(
    names: Iterable[str], known: Iterable[str], action: str, where: str | None
) -> None:
    """Raise if a name is not a known parameter, and suggest the nearest one."""
    choices = sorted(known)
    for name in names:
        if name not in choices:
            advice = did_you_mean(str(name), choices, cutoff=0.5)
            listed = (
                f"The parameters are: {', '.join(choices)}."
                if choices
                else "Add it to the function as an argument with a default."
            )
            raise AuditError(
                f"{action} {name}: there is no such parameter.{advice} {listed}", where
            )

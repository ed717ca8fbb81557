"""Expand mechanisms into settings, one per choice of parameters, and cases, one per claim."""

import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from auditor.errors import AuditError, Failure, OnFailure, contained, stop
from auditor.spec.arguments import whole_number
from auditor.spec.claims import BaseClaim
from auditor.spec.datasets import Dataset, length, map_columns, split_public
from auditor.spec.domain import Domain
from auditor.spec.mechanism import (
    REQUIRED,
    Mechanism,
    arguments_of,
    defaults_of,
    evaluated,
    located,
    require_known,
    wanted_by,
)
from auditor.spec.public import WithPublic
from auditor.spec.records import Records
from auditor.spec.relaxations import PopulationClaim, Relaxation
from auditor.spec.table import Rows, Table

NEEDS_POPULATION = (
    "needs a population. Add population= to the decorator: a NumPyro distribution over one "
    'record, a model that returns one, or Table("file.csv")'
)
NEEDS_RECORDS = "is about people's records, so it needs data=Records(...)"
NEEDS_ONE_PERSON = "is about one person, and these neighbours differ in a group"
_KEY_NAMES = ("key", "rng_key")


@dataclass(frozen=True, eq=False)
class Setting:
    """A setting is a mechanism with its parameters fixed."""

    mechanism: Mechanism
    params: dict[str, Any]
    domain: Domain
    # These take one column each. If there are none, the first argument takes the whole dataset.
    column_arguments: tuple[str, ...] = ()
    keywords: Mapping[str, Any] | None = None
    takes_rng: bool = False
    draws: int = 1
    # This is a table's rows, or a function that returns one record or its distribution.
    population: Rows | Callable[[], Any] | None = None
    loss: Callable[[Any, Any], Any] | None = None
    dataset: Rows | None = None
    erm: Callable[[Any], Any] | None = None
    # Each of these arguments gets a JAX key. So many of them come before the dataset's argument.
    key_arguments: tuple[str, ...] = ()
    leading_keys: int = 0

    @property
    def records(self) -> Records | None:
        """Return the private domain if it is `Records`, or else None."""
        private = self.domain._private
        return private if isinstance(private, Records) else None

    def call(self, dataset: Any, rng: Any = None) -> Any:
        """Call the mechanism's function once on a dataset, whatever `draws` is."""
        keywords = {**(self.keywords or {}), **({"rng": rng} if self.takes_rng else {})}
        # A dict is copied, so that a model which assigns to a column changes no later run.
        private, public = split_public(map_columns(lambda column: column, dataset))
        if public is not None:
            keywords["public"] = public
        keywords |= {name: _fresh_key() for name in self.key_arguments}
        if self.column_arguments:
            return self.mechanism.function(**private, **keywords)
        leading = [keywords.pop(name) for name in self.key_arguments[: self.leading_keys]]
        return self.mechanism.function(*leading, private, **keywords)


def _fresh_key() -> Any:
    """Ask the handler that seeds the model for a key, as the model could do itself."""
    import numpyro  # Only a model needs it, and it is slow to import.

    return numpyro.prng_key()


@dataclass(frozen=True, eq=False)
class Case:
    """A case is one claim about one setting, and gives one result."""

    setting: Setting
    claim: BaseClaim
    # A relaxed claim may cover other pairs than the setting's domain does.
    domain: Domain


def expand(
    mechanisms: Sequence[Mechanism], overrides: Mapping[str, Any], on_failure: OnFailure = stop
) -> list[Case]:
    """Return every case, validated before any is run. Pass each invalid one to `on_failure`."""
    for mechanism in mechanisms:
        if mechanism.claim is None:
            advice = "Add one, such as claim=PureDP(1.0), or measure it with `dpaudit compare`."
            error = AuditError(f"{mechanism.name} makes no claim. {advice}", mechanism.location)
            on_failure(Failure(mechanism.name, error, mechanism.location))
    cases = []
    for setting in settings_of(mechanisms, overrides, on_failure):
        if setting.mechanism.claim is None:
            continue
        with contained(setting.mechanism.name, setting.mechanism.location, on_failure):
            for claim in claims_of(setting):
                with contained(setting.mechanism.name, setting.mechanism.location, on_failure):
                    cases.append(case_of(setting, claim))
    return cases


def settings_of(
    mechanisms: Sequence[Mechanism], overrides: Mapping[str, Any], on_failure: OnFailure = stop
) -> list[Setting]:
    """Return every setting. An override applies to each mechanism that has that parameter."""
    settings: list[Setting] = []
    known: set[str] = set()
    for mechanism in mechanisms:
        own: list[Setting] = []
        with contained(mechanism.name, mechanism.location, on_failure):
            own += _settings(mechanism, overrides, on_failure)
        known.update(*([setting.params for setting in own] or [defaults_of(mechanism)]))
        settings += own
    if settings:
        where = mechanisms[0].location if len(mechanisms) == 1 else None
        require_known(overrides, known, "cannot set", where)
    return settings


def setting_with(mechanism: Mechanism, values: dict[str, Any]) -> Setting:
    """Return the setting for these parameter values, or raise if an argument has no value."""
    domain = evaluated(mechanism, "data", values)
    if not isinstance(domain, Domain):
        raise AuditError(
            f"data must be a domain such as Records(Real(0, 1), n=10), not {domain!r}."
        )
    defaults, dataset = arguments_of(mechanism.function), domain._typical()
    by_column = tuple(dataset) if isinstance(dataset, dict) else ()
    if not set(by_column) <= set(defaults):
        by_column = ()
    keys = _key_arguments(mechanism, by_column, values)
    leading_keys = len(list(itertools.takewhile(keys.__contains__, defaults)))
    defaults = {name: default for name, default in defaults.items() if name not in keys}
    arguments = list(defaults)
    takes_rng = mechanism.is_black_box and "rng" in arguments
    supplied = set(by_column or arguments[:1])
    if takes_rng:
        supplied.add("rng")
    full_domain = _with_public(mechanism, domain, values, set(arguments) - supplied)
    if mechanism.public is not None:
        supplied.add("public")
    params = {name: value for name, value in values.items() if name not in supplied}
    advice = _advice_on_columns(defaults, dataset) if arguments and not by_column else ""
    if advice and isinstance(defaults[arguments[0]], numbers.Number):
        raise AuditError(
            f"{mechanism.name}'s first argument has a number as its default, like a parameter."
            + advice
        )
    missing = [name for name in arguments if name not in supplied and name not in params]
    if "public" in missing:
        raise AuditError(
            f"{mechanism.name} takes a public sample. Say what it may be, as in "
            "public=Records(Real(0, 1), n=5)."
        )
    if missing:
        raise AuditError(
            f"{mechanism.name}'s argument {missing[0]} has no value. Give it a default.{advice}"
        )
    return Setting(
        mechanism,
        params,
        full_domain,
        by_column,
        {name: value for name, value in params.items() if name in arguments},
        takes_rng,
        whole_number("draws", evaluated(mechanism, "draws", params), 1),
        _population(mechanism, domain, params),
        _with_params(mechanism, "loss", params) if mechanism.loss else None,
        _dataset(mechanism, domain),
        _with_params(mechanism, "erm", params) if mechanism.erm else None,
        keys,
        leading_keys,
    )


def claims_of(setting: Setting) -> list[BaseClaim]:
    claims = evaluated(setting.mechanism, "claim", setting.params)
    claims = list(claims) if isinstance(claims, list | tuple) else [claims]
    if not claims or not all(isinstance(claim, BaseClaim) for claim in claims):
        raise AuditError(
            f"claim must be a claim such as PureDP(1.0), or a list of them, not {claims!r}.",
            setting.mechanism.location,
        )
    return claims


def case_of(setting: Setting, claim: BaseClaim) -> Case:
    """Pair a setting with a claim, or raise if the claim does not apply to its domain."""
    name, domain, records = type(claim).__name__, setting.domain, setting.records
    if not isinstance(claim, Relaxation):
        return Case(setting, claim, domain)
    with located(setting.mechanism):
        if records is None:
            raise AuditError(f"{name} {NEEDS_RECORDS}.")
        if isinstance(claim, PopulationClaim):
            if setting.population is None:
                raise AuditError(f"{name} {NEEDS_POPULATION}.")
        elif records._changing > 1:
            raise AuditError(f"{name} {NEEDS_ONE_PERSON}.")
        return Case(setting, claim, domain._around(claim._pairs_among(records)))


def _settings(
    mechanism: Mechanism, overrides: Mapping[str, Any], on_failure: OnFailure
) -> Iterator[Setting]:
    defaults = defaults_of(mechanism)
    given = {name: value for name, value in overrides.items() if name in defaults}
    for name, value in given.items():
        if isinstance(defaults[name], numbers.Number) and isinstance(value, str):
            raise AuditError(
                f"cannot set {name} to {value!r}: it is a number. Write it like {defaults[name]}.",
                mechanism.location,
            )
    swept = {name: values for name, values in mechanism.sweep.items() if name not in given}
    for combination in itertools.product(*swept.values()):
        values = defaults | dict(zip(swept, combination, strict=True)) | given
        with contained(mechanism.name, mechanism.location, on_failure), located(mechanism):
            setting = setting_with(
                mechanism, {k: v for k, v in values.items() if v is not REQUIRED}
            )
            known = setting.params.keys() & defaults.keys()
            require_known(mechanism.sweep, known, "cannot sweep", mechanism.location)
            yield setting


def _key_arguments(
    mechanism: Mechanism, columns: Sequence[str], values: Mapping[str, Any]
) -> tuple[str, ...]:
    """Name the arguments that get a JAX key, which are those so named that get nothing else.

    The first argument stays the dataset's, unless another one would then have no value.
    """
    arguments = [] if mechanism.is_black_box else list(arguments_of(mechanism.function))
    given = {*values, *columns, *(() if mechanism.public is None else ["public"])}
    unfilled = [name for name in arguments if name not in given]
    keys = tuple(name for name in unfilled if name in _KEY_NAMES)
    if columns or len(keys) < len(unfilled):
        return keys
    return tuple(name for name in keys if name != arguments[0])


def _advice_on_columns(defaults: Mapping[str, Any], dataset: Dataset) -> str:
    """Explain how to pass the dataset by column, or to an argument that defaults to None."""
    first, *others = defaults
    observed = [name for name in others if defaults[name] is None]
    whole = f" The dataset goes to the first argument, {first}"
    if isinstance(dataset, dict):
        unnamed = ", ".join(name for name in dataset if name not in defaults)
        return f"{whole}. To pass it column by column, add arguments named {unnamed}."
    if observed:
        return (
            f'{whole}. To pass it as {observed[-1]}, write Records({{"{observed[-1]}": ...}}, n).'
        )
    return ""


def _with_public(
    mechanism: Mechanism, private: Domain, values: Mapping[str, Any], arguments: set[str]
) -> Domain:
    if mechanism.public is None:
        return private
    public = evaluated(mechanism, "public", values)
    if not isinstance(public, Records):
        raise AuditError(f"public must be Records, as in Records(Real(0, 1), n=5), not {public!r}.")
    if "public" not in arguments:
        raise AuditError(
            f"{mechanism.name} has no argument for its public sample. Add one named public, "
            "after the private data."
        )
    return WithPublic(private, public)


def _with_params(mechanism: Mechanism, field: str, params: Mapping[str, Any]) -> Callable[..., Any]:
    """Bind the parameters that a function given to the decorator asks for."""
    wanted = wanted_by(mechanism, field)
    require_known(wanted, params, f"{field} asks for", mechanism.location)
    return partial(getattr(mechanism, field), **{name: params[name] for name in wanted})


def _population(mechanism: Mechanism, domain: Domain, params: Mapping[str, Any]) -> Any:
    if mechanism.population is None:
        return None
    if not isinstance(domain, Records):
        raise AuditError(f"population {NEEDS_RECORDS}.")
    if isinstance(mechanism.population, Table):
        return mechanism.population._read(domain._record, Path(mechanism.file).parent)
    if hasattr(mechanism.population, "log_prob"):
        return lambda: mechanism.population
    return _with_params(mechanism, "population", params)


def _dataset(mechanism: Mechanism, domain: Domain) -> Rows | None:
    if mechanism.dataset is None:
        return None
    if not isinstance(domain, Records):
        raise AuditError(f"dataset {NEEDS_RECORDS}.")
    rows = mechanism.dataset._read(domain._record, Path(mechanism.file).parent)
    count = length(rows.records)
    if count > domain.n or (count < domain.n and domain._replaces):
        raise AuditError(
            f"{mechanism.dataset._name} holds {count:,} records, but the domain has "
            f"n={domain.n}. Write n={count} in Records."
        )
    return rows

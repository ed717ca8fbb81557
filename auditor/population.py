"""Draws or enumerates datasets from a population, and evaluates the user's loss on them."""

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from scipy.special import gammaln

from auditor.core.releases import rebuilt
from auditor.errors import AuditError, Inconclusive, blame
from auditor.program.calling import IsPosterior, run_model
from auditor.program.enumeration import count_traces, list_traces
from auditor.program.interpreter import compiled
from auditor.program.ir import Program
from auditor.program.noise import draw_noise, entries_from, expanded
from auditor.program.tracing import NotTraceable, trace, traced_once
from auditor.spec.cases import Setting
from auditor.spec.datasets import (
    Dataset,
    as_data,
    columns,
    format_value,
    length,
    map_columns,
    take,
    with_public,
)
from auditor.spec.mechanism import located
from auditor.spec.public import WithPublic
from auditor.spec.table import Rows

_MOST_SUPPORT = 4096
_MOST_LISTED = 20_000_000
_NUMBERS_PER_BATCH = 2**15
_NO_DATA = np.zeros(1)

_MOST_COMPILED_LOSSES, _MOST_PLAIN_LOSSES = 200_000_000, 1_000_000


class Weighted(NamedTuple):
    """These are records or datasets, stacked along the first axis, with their probabilities."""

    items: Dataset
    log_chances: np.ndarray

    @property
    def chances(self) -> np.ndarray:
        return np.exp(self.log_chances)


class Population:
    """A population draws independent records from a table, a distribution or a model."""

    def __init__(self, setting: Setting) -> None:
        assert setting.records is not None
        assert setting.population is not None
        self._record, self.n = setting.records._record, setting.records.n
        self._public = setting.domain if isinstance(setting.domain, WithPublic) else None
        self._mechanism, source = setting.mechanism, setting.population
        self._rows = source.records if isinstance(source, Rows) else None
        if not isinstance(source, Rows):
            self._batch = max(1, _NUMBERS_PER_BATCH // self._record._numbers)
            self._program, self._sampler = self._compiled(setting, source)

    def records(self, rng: np.random.Generator, count: int) -> Dataset:
        if self._rows is not None:
            return take(self._rows, rng.integers(length(self._rows), size=count))
        seeds = rng.integers(2**62, size=-(-count // self._batch))
        noises = (draw_noise(self._program, int(seed), 0, self._batch) for seed in seeds)
        entries = np.concatenate([np.asarray(self._sampler(noise)) for noise in noises])
        return self._checked(rebuilt(self._template, entries[:count]))

    def try_records(self) -> None:
        """Draw one batch, to raise early if a record is outside the domain."""
        if self._rows is None:  # A table's rows have been checked already.
            self.records(np.random.default_rng(0), self._batch)

    def datasets(self, rng: np.random.Generator, count: int) -> Dataset:
        """Draw datasets, each with a public sample of its own if the mechanism takes one."""
        private = _in_groups(self.records(rng, count * self.n), self.n)
        return with_public(private, self.public_samples(rng, count))

    def public_samples(self, rng: np.random.Generator, count: int) -> Dataset | None:
        if self._public is None:
            return None
        size = self._public.public.n
        return _in_groups(self._public_part(self.records(rng, count * size)), size)

    def _public_part(self, records: Dataset) -> Dataset:
        assert self._public is not None
        with located(self._mechanism):
            return self._public.part_of(records)

    @cached_property
    def support(self) -> Weighted | None:
        """Return the distinct records and their probabilities, or None if they are too many."""
        if self._rows is not None:
            records, chances = self._rows, np.full(length(self._rows), 1 / length(self._rows))
        elif count_traces(self._program) <= _MOST_SUPPORT:
            traces = list_traces(self._program, _NO_DATA[None])
            chances = np.exp(traces.log_mass[0])
            entries = traces.releases[1:, 0, chances > 0].T
            records, chances = self._checked(rebuilt(self._template, entries)), chances[chances > 0]
        else:
            return None
        return _deduplicated(records, chances)

    def every_dataset(self, most: float, *, unordered: bool) -> Weighted | None:
        """Enumerate the datasets, or return None if there are more than `most`.

        With `unordered`, one order of the private records stands for all of them.
        """
        private = self.support and _every_sample(self.support, self.n, most, unordered=unordered)
        if not (self.support and private and self._public):
            return private
        support = _deduplicated(self._public_part(self.support.items), self.support.chances)
        count = private.chances.size
        public = _every_sample(support, self._public.public.n, most / count, unordered=False)
        if public is None:
            return None
        which, own = np.divmod(np.arange(count * public.chances.size), count)
        return Weighted(
            with_public(take(private.items, own), take(public.items, which)),
            private.log_chances[own] + public.log_chances[which],
        )

    def _compiled(self, setting: Setting, source: Callable[[], Any]) -> tuple[Program, Any]:
        """Return the population's program, and a function from noise to a batch of records."""

        def one_record(_: Any) -> Any:
            given = source()
            record = numpyro.sample("record", given) if hasattr(given, "log_prob") else given
            if record is None:
                raise AuditError("the population model returns None. Return one record.")
            return map_columns(jnp.asarray, record)

        mechanism = replace(
            setting.mechanism, function=one_record, name="the population", release=None
        )
        own = Setting(mechanism, {}, setting.domain)
        try:
            program = trace(own, _NO_DATA)
        except (NotTraceable, IsPosterior) as error:
            cause = str(error) or "it observes data, or has an improper site"
            raise AuditError(
                f"the population cannot be sampled, because {cause}. Draw one record with "
                "numpyro.sample and jax.numpy, or give a Table.",
                self._mechanism.location,
            ) from error
        if not isinstance(program, Program):
            assert program.raised is not None
            raise program.raised.error

        draw = traced_once(partial(run_model, own, _NO_DATA), jax.random.key(0))
        self._template = jax.eval_shape(draw, jax.random.key(0))
        each = jax.vmap(partial(entries_from, program, [_NO_DATA]), 1)
        return program, compiled(lambda noise: each(expanded(program, noise)), quick_compile=True)

    def _checked(self, records: Dataset) -> Dataset:
        """Cast records to the domain's types, and raise if one is outside the domain."""
        cast = self._record._cast(records)
        if cast is None:
            rows = (take(records, [row]) for row in range(length(records)))
            first = next(row for row in rows if self._record._cast(row) is None)
            shown = format_value(as_data(take(first, (0, ...))))
            raise AuditError(
                f"the population gave the record {shown}, which is not in the domain "
                f"{self._record!r}. Widen the domain, or keep the population inside it.",
                self._mechanism.location,
            )
        return cast


class Loss:
    """This evaluates the user's `loss(release, record)` in batches, compiled where possible."""

    def __init__(self, setting: Setting, template: Any) -> None:
        self._setting, self._template = setting, template
        record = take(setting.domain._private._typical(), (0, ...))
        # One released site may be taken by its name, or bare.
        bare_choices = (
            (False, True) if isinstance(template, dict) and len(template) == 1 else (False,)
        )
        self.is_compiled = False
        for is_bare in bare_choices:
            # A plain call will say what is wrong, if anything.
            with suppress(Exception, SystemExit):
                jax.eval_shape(partial(self._one, is_bare), np.zeros(width_of(template)), record)
                self.is_compiled = True
                break
        over_records = jax.vmap(jax.vmap(partial(self._one, is_bare), (None, 0)), (None, 0))
        over_blocks = jax.vmap(
            jax.vmap(lambda *given: over_records(*given).mean(axis=1), (0, None))
        )
        self._compiled, self._bare_choices = compiled(over_blocks, quick_compile=True), bare_choices
        slopes = jax.vmap(jax.grad(partial(self._one, is_bare)), (None, 0))
        # This takes one release's entries and some records, and gives a gradient for each record.
        self.gradients = compiled(slopes, quick_compile=True) if self.is_compiled else None

    @property
    def affordable(self) -> int:
        """Return how many evaluations take a few seconds."""
        return _MOST_COMPILED_LOSSES if self.is_compiled else _MOST_PLAIN_LOSSES

    def on_each(self, entries: np.ndarray, records: Dataset) -> np.ndarray:
        """Return the loss of each release on each record."""
        return self.means(entries[None], take(records, (np.newaxis, slice(None), np.newaxis)))[0]

    def on_own(self, entries: np.ndarray, datasets: Dataset) -> np.ndarray:
        """Return, for each dataset, the mean loss of each of its own releases."""
        return self.means(entries, take(datasets, (slice(None), np.newaxis)))[..., 0]

    def means(self, entries: np.ndarray, datasets: Dataset) -> np.ndarray:
        """Return mean losses by (block, release, dataset). Both arguments are split by block."""
        if self.is_compiled:
            return np.asarray(self._compiled(entries, datasets))
        shape = (*entries.shape[:2], *columns(datasets)[0].shape[1:3])
        values = [
            self._plain(entries[k, r], take(datasets, (k, d, i)))
            for k, r, d, i in np.ndindex(shape)
        ]
        return np.reshape(values, shape).mean(axis=3)

    def _call(self, entries: Any, record: Any, is_bare: bool) -> Any:
        assert self._setting.loss is not None
        release = rebuilt(self._template, entries)
        value = self._setting.loss(
            next(iter(release.values())) if is_bare else release, map_columns(lambda x: x, record)
        )
        if value is None or np.size(value) != 1:
            shape = "None" if value is None else f"an array of shape {np.shape(value)}"
            raise AuditError(f"loss gives {shape} for one record. Return one number.")
        return value

    def _one(self, is_bare: bool, entries: Any, record: Any) -> Any:
        return jnp.asarray(self._call(entries, record, is_bare), float).reshape(())

    def _plain(self, entries: np.ndarray, record: Any) -> float:
        errors: list[BaseException] = []
        for is_bare in self._bare_choices:
            try:
                return float(np.asarray(self._call(entries, record, is_bare)).item())
            except (Exception, SystemExit) as error:
                errors.append(error)
        mechanism = self._setting.mechanism
        raise blame(errors[0], mechanism.file, "evaluating loss", mechanism.location) from errors[0]


def finite(losses: np.ndarray) -> np.ndarray:
    """Return the losses, or raise Inconclusive if any is infinite or NaN."""
    if not np.isfinite(losses).all():
        raise Inconclusive("the loss is infinite or NaN on some releases")
    return losses


def width_of(template: Any) -> int:
    """Return how many entries a release of this template has."""
    leaves = jax.tree.leaves(template)
    return sum(leaf.size for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct))


def distinct(stack: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each distinct item, and which distinct item each one is."""
    codes = [np.unique(column, axis=0, return_inverse=True)[1].ravel() for column in columns(stack)]
    _, first, kind = np.unique(np.array(codes).T, axis=0, return_index=True, return_inverse=True)
    return first, kind.ravel()


def _in_groups(records: Dataset, size: int) -> Dataset:
    return map_columns(lambda column: column.reshape(-1, size, *column.shape[1:]), records)


def _deduplicated(records: Dataset, chances: np.ndarray) -> Weighted:
    first, kind = distinct(records)
    return Weighted(take(records, first), np.log(np.bincount(kind, chances)))


def _every_sample(support: Weighted, n: int, most: float, *, unordered: bool) -> Weighted | None:
    """Enumerate the samples of n independent records, or return None if they are too many."""
    count = support.chances.size
    if n > 1000 or count > _MOST_SUPPORT:
        return None
    if (math.comb(n + count - 1, n) if unordered else count**n) > min(most, _MOST_LISTED / n):
        return None
    if unordered:
        rows = np.array(list(itertools.combinations_with_replacement(range(count), n)))
        counts = np.column_stack([(rows == kind).sum(axis=1) for kind in range(count)])
        log_orders = gammaln(n + 1) - gammaln(counts + 1).sum(axis=1)
    else:
        rows, log_orders = np.array(list(itertools.product(range(count), repeat=n))), 0.0
    return Weighted(take(support.items, rows), support.log_chances[rows].sum(axis=1) + log_orders)

"""Proves a bound on one setting's loss, in any notion, or says why it cannot."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from auditor.accounting.composition import NORMAL, PURE, Charge
from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import Runner
from auditor.cutoff import CutOff
from auditor.errors import AuditError, summary
from auditor.posterior.sites import Latent
from auditor.program.ir import Origin, Program, Site
from auditor.program.jaxprs import location_of
from auditor.program.tracing import EmptyPlate, NotTraceable, trace_with_checks
from auditor.proof import causes, posteriors
from auditor.proof.charges import Account, Cost, account_of
from auditor.proof.domains import Neighbours, neighbours_of
from auditor.proof.losses import NOTIONS, credits_gaussians, loss_from
from auditor.proof.nodes import Kind, Node, NoProof
from auditor.proof.reading import Lost, Reading, Style, Value
from auditor.proof.rows import Rows
from auditor.proof.sizes import at_every_size
from auditor.proof.steps import require_private_noise
from auditor.spec.cases import Setting
from auditor.spec.claims import Claim
from auditor.spec.datasets import (
    Dataset,
    Pair,
    length,
    map_columns,
    split_public,
    take,
    with_public,
)
from auditor.spec.domain import Domain
from auditor.spec.mechanism import arguments_of
from auditor.spec.records import Records

FINITE_STATE = "the state of the loop, such as the weights, stays finite"
NOT_EMPTY = "the dataset is not empty, since NumPyro has no plates of size 0"
EXACT_DRAWS = "the posterior is sampled exactly"


@dataclass(frozen=True)
class Proof:
    """A proof bounds the loss on every pair of neighbours. Without a bound, it gives a reason."""

    loss: float | None = None
    reason: str | None = None
    costs: list[Cost] = field(default_factory=list)
    # It assumes these, besides real arithmetic, ideal samplers and the declared domain.
    assumptions: tuple[str, ...] = ()
    # The bound may be nearly attained on these.
    pairs: list[Pair] = field(default_factory=list)

    def shows(self, claim: Claim) -> bool:
        return self.loss is not None and not claim._is_refuted_by(self.loss)


class Prover:
    """A prover keeps what it has read of one setting on one domain, for all the claims about it."""

    def __init__(self, runner: Runner, domain: Domain) -> None:
        self._runner, self._domain = runner, domain
        self._setting: Setting = runner.setting
        self._example = domain._typical()
        self._assumptions: tuple[str, ...] = ()
        self._accounts: dict[tuple[Style, bool], Account | NoProof] = {}
        self._choices: set[str] = set()

    def proof(self, claim: Claim) -> Proof:
        """Bound the loss in the claim's notion, and try harder while that is over the claim.

        Guarantee: the loss holds for every pair of neighbours in the domain, at every size.
        Assumes: real arithmetic, ideal samplers, and whatever the proof lists.
        """
        try:
            with jax.enable_x64(True), np.errstate(all="ignore"):
                return self._best(claim)
        except NoProof as obstacle:
            return Proof(reason=self._worded(obstacle))
        except (CutOff, NotTraceable):
            raise
        except Exception as error:  # A proof that fails says nothing, and the audit goes on.
            if os.environ.get("DPAUDIT_DEBUG"):
                raise
            return Proof(
                reason=f"the proof itself failed with {summary(error).rstrip('.')}. Please report "
                "this, with the traceback that DPAUDIT_DEBUG=1 shows"
            )

    def _worded(self, obstacle: NoProof) -> str:
        origin = obstacle.origin
        if isinstance(origin, Origin):
            origin = location_of(origin, self._setting.mechanism.file)
        where = origin.location if isinstance(origin, Site) else origin
        return f"{where}: {obstacle}" if where else str(obstacle)

    def _best(self, claim: Claim) -> Proof:
        if type(claim) not in NOTIONS:
            raise NoProof(f"no theorem that the proof knows gives {type(claim).__name__}")
        if isinstance(self._traced, NoProof):
            raise self._traced
        best, obstacles = None, []
        for style in self._styles():
            account = self._account(style, credits_gaussians(claim))
            if isinstance(account, NoProof):
                obstacles.append(account)
                continue
            loss = loss_from(account, claim)
            if best is None or loss < (best.loss or 0.0):
                assumptions = (*self._assumptions, *[FINITE_STATE] * style.assumes_finite)
                best = Proof(loss, None, account.costs, assumptions, self._pairs(account))
            if best.shows(claim):
                break
        if best is None:
            raise obstacles[0]
        if best.loss == math.inf:
            reason = f"the noise gives no finite {claim._symbol} in this notion"
            return replace(best, loss=None, reason=reason)
        return best

    def _styles(self) -> Iterator[Style]:
        """Yield the plainest style, and then those whose choices turn out to matter."""
        for values in itertools.product((False, True), repeat=3):
            style = Style(values[1], values[2], assumes_finite=values[0])
            if all(name in self._choices for name, is_on in vars(style).items() if is_on):
                yield style

    @cached_property
    def _neighbours(self) -> Neighbours:
        return neighbours_of(self._domain)

    @cached_property
    def _latents(self) -> list[Latent] | None:
        return (
            posteriors.latents_in(self._setting, self._example)
            if self._runner.is_posterior
            else None
        )

    @cached_property
    def _traced(self) -> tuple[Program, Any] | NoProof:
        """Trace one draw of the model, and give its symbolic size under add/remove."""
        try:
            return self._trace()
        except NoProof as obstacle:
            return obstacle
        except AuditError as error:
            return NoProof(error.message.rstrip("."), error.location)

    def _trace(self) -> tuple[Program, Any]:
        setting, runner = replace(self._setting, draws=1), self._runner
        if setting.mechanism.is_black_box:
            raise NoProof("a black box shows no program. Write it in JAX, under @mechanism")
        neighbours = self._neighbours
        trace: Callable[[Any], Program] = partial(trace_with_checks, setting)
        if self._latents is not None:
            trace = partial(posteriors.trace_density, setting, self._latents)
            self._assumptions = (EXACT_DRAWS,)
        else:
            typical = runner.traced(self._example) if isinstance(runner, CompiledRunner) else None
            if not isinstance(typical, Program):
                raise NoProof("the model does not compile to one program")
            if typical.has_cached_site:
                raise NoProof(
                    "a jitted function draws noise, and may repeat it. Draw it outside jax.jit"
                )
        if neighbours.replaces:
            return trace(self._example), None
        program, size = at_every_size(
            trace, self._example, neighbours.least, neighbours.most, setting.mechanism.file
        )
        # JAX treats these sizes apart, and may refuse one.
        for rows in sorted({neighbours.least, max(neighbours.least, 1), neighbours.most}):
            self._require_alike(trace, program, rows)
        return program, size

    def _require_alike(self, trace: Callable[[Any], Program], program: Program, rows: int) -> None:
        private, public = split_public(self._example)
        dataset = with_public(take(private, np.zeros(rows, int)), public)
        try:
            if self._setting.draws == 1 and isinstance(self._runner, CompiledRunner):
                found = self._runner.traced(dataset)
            else:
                found = trace(dataset)
        except (AssertionError, EmptyPlate) as error:
            found = None if "size of plate" in str(error) else error  # type: ignore[assignment]
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            found = error  # type: ignore[assignment]
        if found is None and rows == 0:
            self._assumptions += (NOT_EMPTY,)
        elif not (isinstance(found, Program) and found.structure == program.structure):
            raise NoProof(
                f"on {rows:,} records the model raises an error, or its release has another form. "
                "Treat every size alike, or leave small datasets out with min_n",
                self._setting.mechanism.location,
            )

    def _account(self, style: Style, credits: bool) -> Account | NoProof:
        if (style, credits) not in self._accounts:
            assert not isinstance(self._traced, NoProof)
            reading = Reading(self._traced[0], self._neighbours, self._traced[1], style)
            try:
                self._accounts[style, credits] = self._read(
                    reading, self._traced[0], style, credits
                )
            except NoProof as obstacle:
                self._accounts[style, credits] = obstacle
            self._choices |= reading.mattered
        return self._accounts[style, credits]

    def _read(self, reading: Reading, program: Program, style: Style, credits: bool) -> Account:
        neighbours, latents, graph = self._neighbours, self._latents or [], reading.graph
        key, types = program.types[program.key], [program.types[var] for var in program.data]
        inputs: list[Value] = [graph.unknown(key.shape, key.dtype)]
        inputs += [posteriors.free_value(graph, latent) for latent in latents]
        inputs += map(reading.column, neighbours.columns, (x.shape for x in types[len(latents) :]))
        results = reading.results(dict(zip((program.key, *program.data), inputs, strict=True)))
        density = results.pop() if latents else None
        count = len(program.structure.leaves)
        released = [_public(value, is_check=k >= count) for k, value in enumerate(results)]
        if density is not None:
            return self._of_posterior(density)
        steps = reading.steps.found
        draws = require_private_noise(steps, [*released, *reading.carried], reading.rows.exchanged)
        account = account_of(neighbours, steps, reading.lengths, draws, credits_gaussians=credits)
        for cost in account.costs:
            if cost.size == math.inf:
                raise causes.unbounded(neighbours, cost.step.shift, self._names)
        # Only the clipping of gradients is allowed to rest on that assumption.
        if style.assumes_finite and not reading.graph.has_clipped_rows:
            raise NoProof("the state of a loop may be NaN or infinite")
        return _repeated(account, self._setting.draws)

    def _of_posterior(self, density: Value) -> Account:
        if not isinstance(density, Node):
            _public(density, is_check=False)
        assert isinstance(density, Node)
        width, worst = posteriors.range_of_moves(self._neighbours, density)
        if not width < math.inf:
            obstacle = causes.unbounded(self._neighbours, density, self._names)
            raise NoProof(
                "one record's log likelihood has no bound over the latents' support. Truncate the "
                f"prior, or bound the likelihood ({obstacle})",
                obstacle.origin,
            )
        account = Account(
            [],
            [Counter([Charge(PURE, width)])],
            Counter([Charge(NORMAL, width / 2)]),
            worst.records,
        )
        return _repeated(account, self._setting.draws)

    @property
    def _names(self) -> dict[str, str]:
        """Give a dataset that has no columns the name of the argument that takes it."""
        setting = self._setting
        first = next(
            (x for x in arguments_of(setting.mechanism.function) if x not in setting.key_arguments),
            "data",
        )
        return (
            {}
            if isinstance(split_public(self._example)[0], dict)
            else {"data": first, "answers": first}
        )

    def _pairs(self, account: Account) -> list[Pair]:
        """Put the records at which the bound may be attained into pairs of the domain."""
        domain, (private, public) = self._domain._private, split_public(self._example)
        if type(domain) is not Records:
            return []

        def record(given: dict[tuple[str, int], np.ndarray], side: int) -> Dataset:
            first: Any = take(private, slice(1))
            named = first if isinstance(first, dict) else {"data": first}
            own = {k: given.get((k, side), x).astype(x.dtype) for k, x in named.items()}
            return own if isinstance(first, dict) else own["data"]

        shared = take(domain._record._blank(), np.zeros(length(private) - 1, int))
        pairs = (
            domain._pair(shared, length(shared), record(x, 0), record(x, 1))
            for x in account.records
        )
        joined = (
            Pair(*(with_public(map_columns(np.asarray, side), public) for side in pair))
            for pair in pairs
        )
        return [pair for pair in joined if self._domain._are_neighbours(pair)]


def _public(value: Value, *, is_check: bool) -> Node:
    if isinstance(value, Lost):
        raise NoProof(*value)
    if isinstance(value, Rows) and value.node.kind == Kind.PUBLIC:
        raise NoProof(
            "the release has a row for each record, and so shows their number. Sum over them"
        )
    node = value.node if isinstance(value, Rows) else value
    if node.kind != Kind.PUBLIC:
        raise causes.unhidden(node, is_check=is_check)
    return node


def _repeated(account: Account, draws: int) -> Account:
    def times(charges: Counter[Charge]) -> Counter[Charge]:
        return Counter({charge: count * draws for charge, count in charges.items()})

    costs = [cost._replace(count=cost.count * draws) for cost in account.costs]
    return Account(
        costs, [*map(times, account.options)], times(account.for_moments), account.records
    )

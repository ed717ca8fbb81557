"""Proves a bound on one setting's loss, in any notion, or says why it cannot."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from auditor.accounting.composition import NORMAL, PURE, Charge
from auditor.backends.runner import Runner
from auditor.cutoff import CutOff
from auditor.errors import AuditError, own_fault
from auditor.program.ir import Origin, Site
from auditor.program.jaxprs import location_of
from auditor.program.tracing import NotTraceable
from auditor.proof import causes, posteriors
from auditor.proof.branching import FINE, ROUGH, Branching
from auditor.proof.charges import Account, Cost, account_of
from auditor.proof.domains import Neighbours, neighbours_of
from auditor.proof.losses import NOTIONS, credits_gaussians, loss_from
from auditor.proof.nodes import Kind, Node, NoProof
from auditor.proof.reading import Reading
from auditor.proof.rows import Rows
from auditor.proof.steps import Step, require_private_noise
from auditor.proof.tracing import Traced, traced
from auditor.proof.values import Lost, Style, Value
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

Found = TypeVar("Found")

FINITE_STATE = "the state of the loop, such as the weights, stays finite"
# A bound that is less than this many times the claim is worth a finer search.
_NEAR_MISS = 1.05


@dataclass(frozen=True)
class Proof:
    """A proof bounds the loss on every pair of neighbours. Without a bound, it gives a reason."""

    loss: float | None = None
    reason: str | None = None
    costs: list[Cost] = field(default_factory=list, repr=False)
    # It assumes these, besides real arithmetic, ideal samplers and the declared domain.
    assumptions: tuple[str, ...] = ()
    # The bound may be nearly attained on these.
    pairs: list[Pair] = field(default_factory=list, repr=False)

    def shows(self, claim: Claim) -> bool:
        return self.loss is not None and not claim._is_refuted_by(self.loss)


class _Read(NamedTuple):
    """This is what one style of reading found."""

    steps: list[Step]
    lengths: dict[int, int]
    # These are all the draws that are read.
    draws: list[Node]
    # A posterior has this in place of steps.
    density: Node | None = None


class Prover:
    """A prover keeps what it has read of one setting on one domain, for all the claims about it."""

    def __init__(self, runner: Runner, domain: Domain) -> None:
        self._runner, self._domain, self._setting = runner, domain, runner.setting
        self._example = domain._typical()
        self._traced, self._read = _remembered(self._trace), _remembered(self._read_in)
        self._account = _remembered(self._account_of)
        # These fields of a style have been seen to matter.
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
        except AuditError as error:
            return Proof(reason=str(error).rstrip("."))
        except (CutOff, NotTraceable):
            raise
        except Exception as error:  # A proof that fails says nothing, and the audit goes on.
            if os.environ.get("DPAUDIT_DEBUG"):
                raise
            return Proof(reason=own_fault("the proof", error))

    def _worded(self, obstacle: NoProof) -> str:
        origin = obstacle.origin
        if isinstance(origin, Origin):
            origin = location_of(origin, self._setting.mechanism.file)
        where = origin.location if isinstance(origin, Site) else origin
        return f"{where}: {obstacle}" if where else str(obstacle)

    def _best(self, claim: Claim) -> Proof:
        if type(claim) not in NOTIONS:
            raise NoProof(f"no theorem that the proof knows gives {type(claim).__name__}")
        if self._setting.mechanism.is_black_box:
            raise NoProof("a black box shows no program. Write it in JAX, under @mechanism")
        assumptions, credits = self._traced().assumptions, credits_gaussians(claim)
        proofs, obstacles = [], []
        for style in self._styles():
            try:
                account = self._account(style, credits, ROUGH)
            except NoProof as obstacle:
                obstacles.append(obstacle)
                continue
            loss = loss_from(account, claim)
            if claim._is_refuted_by(loss) and loss < _NEAR_MISS * claim._claimed:
                loss = loss_from(account := self._account(style, credits, FINE), claim)
            assumed = (*assumptions, FINITE_STATE) if style.assumes_finite else assumptions
            proofs.append(Proof(loss, None, account.costs, assumed, self._pairs(account)))
            if proofs[-1].shows(claim):
                return proofs[-1]
        if not proofs:
            raise obstacles[0]
        best = min(proofs, key=lambda proof: proof.loss or 0.0)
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

    def _trace(self) -> Traced:
        return traced(self._runner, self._neighbours, self._example)

    def _read_in(self, style: Style) -> _Read:
        program, _, latents, size, _ = self._traced()
        reading = Reading(program, self._neighbours, size, style)
        values = reading.values
        key, *types = (program.types[var] for var in (program.key, *program.data))
        inputs: list[Value] = [values.graph.unknown(key.shape, key.dtype)]
        inputs += [posteriors.free_value(values.graph, latent) for latent in latents]
        shapes = (each.shape for each in types[len(latents) :])
        inputs += map(reading.column, self._neighbours.columns, shapes)
        try:
            results = reading.results(dict(zip((program.key, *program.data), inputs, strict=True)))
        finally:
            self._choices |= values.mattered
        density = _node_of(results.pop()) if latents else None
        released = [*map(_node_of, results)]
        for number, node in enumerate(released):
            if node.kind != Kind.PUBLIC:
                is_check = number >= len(program.structure.leaves)
                raise causes.invalid_parameters(node) if is_check else causes.unhidden(node)
        # Only the clipping of gradients is allowed to rest on that assumption.
        if style.assumes_finite and not values.graph.has_clipped_rows:
            raise NoProof("the state of a loop may be NaN or infinite")
        steps = values.steps.found
        draws = require_private_noise(
            steps, [*released, *reading.loops.carried], values.rows.exchanged
        )
        return _Read(steps, reading.loops.lengths, draws, density)

    def _account_of(self, style: Style, credits: bool, tolerance: float) -> Account:
        steps, lengths, draws, density = self._read(style)
        branching = Branching(self._neighbours, tolerance)
        if density is not None:
            return _repeated(self._of_posterior(branching, density), self._traced().draws)
        account = account_of(branching, steps, lengths, draws, credits_gaussians=credits)
        for cost in account.costs:
            if cost.size == math.inf:
                raise causes.unbounded(self._neighbours, cost.step.shift, self._names)
        return _repeated(account, self._traced().draws)

    def _of_posterior(self, branching: Branching, density: Node) -> Account:
        width, worst = posteriors.range_of_moves(branching, density)
        if not width < math.inf:
            raise NoProof(
                "one record's log likelihood has no bound over the latents' support. Truncate the "
                "prior, and clip any record that is unbounded",
                causes.unbounded(self._neighbours, density, self._names).origin,
            )
        pure, for_moments = Counter([Charge(PURE, width)]), Counter([Charge(NORMAL, width / 2)])
        return Account([], [pure], for_moments, worst.records)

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


def _remembered(work: Callable[..., Found]) -> Callable[..., Found]:
    """Cache a function's results, and also its failures to prove."""

    @cache
    def attempt(*given: Any) -> Found | NoProof:
        try:
            return work(*given)
        except NoProof as obstacle:
            return obstacle

    def remembered(*given: Any) -> Found:
        if isinstance(found := attempt(*given), NoProof):
            raise found
        return found

    return remembered


def _node_of(result: Value) -> Node:
    if isinstance(result, Lost):
        raise NoProof(*result)
    if isinstance(result, Rows) and result.node.kind == Kind.PUBLIC:
        raise NoProof("the release has a row for each record, and so shows their number. Sum them")
    return result.node if isinstance(result, Rows) else result


def _repeated(account: Account, draws: int) -> Account:
    def times(charges: Counter[Charge]) -> Counter[Charge]:
        return Counter({charge: count * draws for charge, count in charges.items()})

    costs = [cost._replace(times=cost.times * draws) for cost in account.costs]
    return Account(
        costs, [*map(times, account.options)], times(account.for_moments), account.records
    )

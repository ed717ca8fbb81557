"""Define subsampling, composition, post-processing and group privacy for mechanisms.

Each operation returns a mechanism with the claims that theory gives it. The theorems for each
notion are in its claim class, and only what holds for all notions is here.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from auditor.combinators.combination import (
    PREVIOUS,
    Combination,
    CombinedCall,
    Params,
    Part,
    is_same,
)
from auditor.errors import AuditError
from auditor.spec.arguments import real_number, whole_number
from auditor.spec.claims import BaseClaim
from auditor.spec.datasets import length, take
from auditor.spec.domain import Domain
from auditor.spec.mechanism import Claims, Postprocessing, arguments_of, wanted_by
from auditor.spec.records import Records
from auditor.spec.relaxations import PopulationClaim
from auditor.spec.users import Group

Function = Callable[..., Any]
Stated = Claims | Callable[..., Claims] | None


def subsample(
    mechanism: Function, q: float | Callable[..., float], *, claim: Stated = None
) -> Function:
    """Return a mechanism that runs `mechanism` on a random share `q` of the records.

    Under replace, it gets as many records as it was written for, in random order, out of 1/q times
    as many. Under add/remove, each record is kept with probability `q`.

    `q` may be a function of parameters. `claim` replaces the claims that amplification gives.
    """
    combined = Combination("subsample", [mechanism])
    (part,), share_of = combined.parts, combined.parameter("q", q)

    def sizes(params: Params) -> tuple[Records, int, float]:
        """Return the part's domain, the combined n, and the probability that a record is kept."""
        inner, share = combined.domain(params), real_number("subsample's q", share_of(params))
        if not 0 < share <= 1:
            raise AuditError(f"subsample's q must be above 0 and at most 1, but is {share:g}.")
        if not isinstance(inner, Records) or inner._changing > 1:
            raise AuditError(f"subsample needs data=Records(...), but the domain is {inner!r}.")
        if inner.min_n and not inner._replaces:
            raise AuditError(
                f"a Poisson sample may hold fewer than min_n={inner.min_n} records. Let the "
                "mechanism run on any number, and remove min_n."
            )
        n = math.ceil(inner.n / share * (1 - 1e-12))
        return (inner, n, inner.n / n) if inner._replaces else (inner, inner.n, share)

    def domain(params: Params) -> Domain:
        inner, n, _ = sizes(params)
        return Records(inner._record, n, inner.neighbours)

    def theorem(params: Params) -> list[BaseClaim | None]:
        inner, _, share = sizes(params)
        claims = part.claims(params)
        return [subsampled(each, share, keeps_size=inner._replaces) for each in claims]

    def body(run: CombinedCall, data: Any) -> Any:
        (inner, _, share), n = sizes(run.params), length(data)

        def on(rows: Any, scope: str = "subsampled") -> Any:
            return run.draw(part, take(data, rows), scope, "subsampled")

        if run.rng is not None:
            return on(
                run.rng.permutation(n)[: inner.n] if inner._replaces else run.rng.random(n) < share
            )
        import jax

        from auditor.combinators.models import on_poisson_rows, uniform_rows

        data = jax.tree.map(jax.numpy.asarray, data)
        return on(uniform_rows(n, inner.n)) if inner._replaces else on_poisson_rows(on, n, share)

    return combined.build(body, domain=domain, theorem=theorem, claim=claim, dataset=None)


def compose(*mechanisms: Function, claim: Stated = None, loss: Function | None = None) -> Function:
    """Return a mechanism that runs several on one dataset, and releases a tuple of their releases.

    A later mechanism with an argument named `previous` gets the release before its own. Its claim
    must then hold whatever that is.

    `claim` replaces the claims that composition gives. `loss` is as in `@mechanism`, and is not
    inherited from the parts.
    """
    if not mechanisms:
        raise AuditError("compose needs mechanisms, as in compose(first, second).")
    combined = Combination("compose", mechanisms)
    first = combined.parts[0]

    def is_adaptive(number: int) -> bool:
        return number > 0 and combined.parts[number].is_adaptive

    def domain(params: Params) -> Domain:
        privates = [part.setting(params).domain._private for part in combined.parts]
        publics = filter(None, (part.public(params) for part in combined.parts))
        for one, other in (*itertools.pairwise(privates), *itertools.pairwise(publics)):
            if one._identity != other._identity:
                raise AuditError(
                    f"compose needs mechanisms on one domain, but got {one!r} and {other!r}."
                )
        return privates[0]

    def theorem(params: Params) -> list[BaseClaim]:
        usable = []
        for number, part in enumerate(combined.parts):
            claims = part.claims(params)
            if is_adaptive(number) or not _has_population_of(part, first):
                claims = [claim for claim in claims if not isinstance(claim, PopulationClaim)]
            usable.append(claims)
        records = first.setting(params).records
        return composed(usable, replaces=bool(records and records._replaces))

    def body(run: CombinedCall, data: Any) -> tuple[Any, ...]:
        drawn: list[Any] = []
        for number, part in enumerate(combined.parts):
            given = {PREVIOUS: drawn[-1]} if is_adaptive(number) else {}
            exact_reason = "given an earlier release" if given else None
            drawn.append(run.draw(part, data, f"part {number + 1}", exact_reason, **given))
        return tuple(drawn)

    advice = (
        "Its parts must share a notion, and claims about a population add only for parts that "
        "share it and take no earlier release. "
    )
    stated: Any = {"claim": claim, "loss": loss, "erm": None}
    return combined.build(body, domain=domain, theorem=theorem, advice=advice, **stated)


def postprocess(
    mechanism: Function, function: Function, *, claim: Stated = None, loss: Function | None = None
) -> Function:
    """Return a mechanism that releases `function(release)`, with the same claims.

    The function may draw NumPyro sites or, after a black box, take an argument named `rng`.

    `claim` replaces the inherited claims. `loss` is as in `@mechanism`, and is not inherited.
    """
    combined = Combination("postprocess", [mechanism])
    (part,) = combined.parts
    if not callable(function):
        raise AuditError(f"postprocess needs a function of the release, but got {function!r}.")
    try:
        takes_rng = "rng" in arguments_of(function)
    except ValueError:  # Some built-in functions have no signature.
        takes_rng = False

    def body(run: CombinedCall, data: Any) -> Any:
        release = run.draw(part, data, "before")
        if run.rng is None:
            return run.joint.apply(lambda: function(release), "after")
        return function(release, rng=run.rng) if takes_rng else function(release)

    after = Postprocessing(part.setting, function)
    if earlier := part.mechanism.postprocessing:
        after = Postprocessing(
            lambda params: earlier.setting(part.setting(params).params),
            lambda release: function(earlier.function(release)),
        )
    stated: Any = {"claim": claim, "loss": loss, "erm": None, "postprocessing": after}
    return combined.build(body, domain=combined.domain, theorem=part.claims, **stated)


def group(mechanism: Function, k: int | Callable[..., int], *, claim: Stated = None) -> Function:
    """Return the same mechanism, with neighbours that differ in up to `k` records.

    On `Queries`, the sensitivity is multiplied by `k` instead. `k` may be a function of parameters.
    `claim` replaces the claims that group privacy gives.
    """
    combined = Combination("group", [mechanism])
    (part,), size_of = combined.parts, combined.parameter("k", k)

    def steps(params: Params) -> int:
        inner, size = combined.domain(params), whole_number("group's k", size_of(params), 1)
        return min(size, -(-inner.n // inner._changing)) if isinstance(inner, Records) else size

    def domain(params: Params) -> Domain:
        inner, size = combined.domain(params), steps(params)
        if wider := Group(inner, size) if isinstance(inner, Records) else inner._widened(size):
            return wider
        raise AuditError(
            f"group cannot take steps through {inner!r}. Give the mechanism Records, or Queries "
            "that are real or under the l1 or linf norm."
        )

    def theorem(params: Params) -> list[BaseClaim | None]:
        return [grouped(each, steps(params)) for each in part.claims(params)]

    advice = "KL has no triangle inequality, but for a Gibbs posterior on-average KL grows k-fold. "
    return combined.build(None, domain=domain, theorem=theorem, advice=advice, claim=claim)


def subsampled(claim: BaseClaim, q: float, *, keeps_size: bool) -> BaseClaim | None:
    """Return the claim for a subsample that holds each record with probability q, or None.

    A Poisson subsample does not keep its size, and a claim about a population says nothing of
    datasets of another size.
    """
    return claim._subsampled(q) if keeps_size or not isinstance(claim, PopulationClaim) else None


def grouped(claim: BaseClaim, k: int) -> BaseClaim | None:
    """Return the claim for datasets that are k steps apart, or None if no theorem gives one."""
    return claim if k == 1 else claim._grouped(k)


def composed(parts: Sequence[Sequence[BaseClaim]], *, replaces: bool) -> list[BaseClaim]:
    """Return the composition's claim in each notion that some part states and all parts meet.

    Assumes: a claim about a population comes from a part that ignores the earlier releases. It is
    about replacing a record, so other claims imply it only if the domain `replaces` one too.
    """
    found: dict[str, BaseClaim] = {}
    for notion in (claim for claims in parts for claim in claims):
        needs_own_claim = isinstance(notion, PopulationClaim) and not replaces
        terms: list[BaseClaim] = []
        for claims in parts:
            own = [claim for claim in claims if type(claim) is type(notion)]
            candidates = own if needs_own_claim else [*own, *claims]
            implied = filter(None, map(notion._implied_by, candidates))
            terms += itertools.islice(implied, 1)
        if len(terms) == len(parts) and (total := terms[0]._composed(terms)):
            found.setdefault(repr(total), total)
    return list(found.values())


def _has_population_of(part: Part, first: Part) -> bool:
    """Tell whether a part is known to have the same population as the first part."""
    own, other = part.mechanism.population, first.mechanism.population
    if hasattr(own, "log_prob") and hasattr(other, "log_prob"):
        import jax

        (numbers, law), (other_numbers, other_law) = map(jax.tree.flatten, (own, other))
        return is_same(law, other_law) and all(map(np.array_equal, numbers, other_numbers))
    is_renamed = any(part.names[name] != name for name in wanted_by(part.mechanism, "population"))
    return own is other and not is_renamed

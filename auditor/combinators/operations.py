"""The four operations. Each gives a mechanism, with the claims that theory gives it.

Each takes `claim`, as the decorator does, to state another in their place.

The claim that each operation gives a mechanism, or None where no theorem gives one.

The theorems are in the claims' own classes. Here is what holds for all notions.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from auditor.combinators.whole import PREVIOUS, Params, Part, Run, Whole, is_same
from auditor.errors import AuditError
from auditor.spec.arguments import real_number, whole_number
from auditor.spec.claims import BaseClaim
from auditor.spec.datasets import length, take
from auditor.spec.domain import Domain
from auditor.spec.mechanism import Claims, arguments_of, wanted_by
from auditor.spec.records import Records
from auditor.spec.relaxations import PopulationClaim
from auditor.spec.users import Group


def subsampled(claim: BaseClaim, q: float, *, keeps_size: bool) -> BaseClaim | None:
    """A record is in the subsample with probability q. A Poisson subsample does not keep its size.

    A claim about the population says nothing of datasets of another size.
    """
    return claim._subsampled(q) if keeps_size or not isinstance(claim, PopulationClaim) else None


def grouped(claim: BaseClaim, k: int) -> BaseClaim | None:
    """For datasets that are k steps apart."""
    return claim if k == 1 else claim._grouped(k)


def composed(parts: Sequence[Sequence[BaseClaim]], *, replaces: bool) -> list[BaseClaim]:
    """One claim in each notion that some part states, and that all of them meet.

    Assumes: a claim about the population is that of a part which ignores the earlier releases.
    It is about replacing a record, so other claims imply it only if the domain `replaces` one too.
    """
    found: dict[str, BaseClaim] = {}
    for like in (claim for claims in parts for claim in claims):
        is_apart = isinstance(like, PopulationClaim) and not replaces
        terms: list[BaseClaim] = []
        for claims in parts:
            own = [claim for claim in claims if type(claim) is type(like)]
            implied = filter(None, map(like._implied_by, own if is_apart else [*own, *claims]))
            terms += itertools.islice(implied, 1)
        if len(terms) == len(parts) and (total := terms[0]._composed(terms)):
            found.setdefault(repr(total), total)
    return list(found.values())


Function = Callable[..., Any]
Stated = Claims | Callable[..., Claims] | None


def subsample(
    mechanism: Function, q: float | Callable[..., float], *, claim: Stated = None
) -> Function:
    """Run a mechanism on a random share `q` of the records.

    Under replace, it gets as many records as it was written for, in random order, out of 1/q times
    as many. Under add/remove, each record is kept with probability `q`.
    """
    whole = Whole("subsample", [mechanism])
    (part,), share_of = whole.parts, whole.parameter("q", q)

    def sizes(params: Params) -> tuple[Records, int, float]:
        """The part's domain, the whole's n, and the chance that a record is kept."""
        inner, share = whole.domain(params), real_number("subsample's q", share_of(params))
        if not 0 < share <= 1:
            raise AuditError(f"subsample's q must be above 0 and at most 1, but is {share:g}.")
        if not isinstance(inner, Records) or inner._changing > 1:
            raise AuditError(f"subsample needs data=Records(...), but the domain is {inner!r}.")
        n = math.ceil(inner.n / share * (1 - 1e-12))
        return (inner, n, inner.n / n) if inner._replaces else (inner, inner.n, share)

    def domain(params: Params) -> Domain:
        inner, n, _ = sizes(params)
        return Records(inner._record, n, inner.neighbours)

    def theorem(params: Params) -> list[BaseClaim | None]:
        inner, _, share = sizes(params)
        claims = part.claims(params)
        return [subsampled(each, share, keeps_size=inner._replaces) for each in claims]

    def body(run: Run, data: Any) -> Any:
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

    return whole.built(body, domain=domain, theorem=theorem, claim=claim, dataset=None)


def compose(*mechanisms: Function, claim: Stated = None, loss: Function | None = None) -> Function:
    """Run several mechanisms on one dataset, and release a tuple of their releases.

    One with an argument named `previous` gets the release before its own. Its claim must then hold
    whatever that is.
    """
    if not mechanisms:
        raise AuditError("compose needs mechanisms, as in compose(first, second).")
    whole = Whole("compose", mechanisms)
    first = whole.parts[0]

    def is_adaptive(number: int) -> bool:
        return number > 0 and whole.parts[number].is_adaptive

    def domain(params: Params) -> Domain:
        privates = [part.setting(params).domain._private for part in whole.parts]
        publics = filter(None, (part.public(params) for part in whole.parts))
        for one, other in (*itertools.pairwise(privates), *itertools.pairwise(publics)):
            if one._identity != other._identity:
                raise AuditError(
                    f"compose needs mechanisms on one domain, but got {one!r} and {other!r}."
                )
        return privates[0]

    def theorem(params: Params) -> list[BaseClaim]:
        usable = []
        for number, part in enumerate(whole.parts):
            is_typical = not is_adaptive(number) and _has_population_of(part, first)
            claims = part.claims(params)
            usable.append([c for c in claims if is_typical or not isinstance(c, PopulationClaim)])
        records = first.setting(params).records
        return composed(usable, replaces=bool(records and records._replaces))

    def body(run: Run, data: Any) -> tuple[Any, ...]:
        drawn: list[Any] = []
        for number, part in enumerate(whole.parts):
            given = {PREVIOUS: drawn[-1]} if is_adaptive(number) else {}
            why_alone = "given an earlier release" if given else None
            drawn.append(run.draw(part, data, f"part {number + 1}", why_alone, **given))
        return tuple(drawn)

    advice = (
        "Its parts must share a notion, and claims about a population add only for parts that "
        "share it and take no earlier release. "
    )
    stated: Any = {"claim": claim, "loss": loss, "erm": None}
    return whole.built(body, domain=domain, theorem=theorem, advice=advice, **stated)


def postprocess(
    mechanism: Function, function: Function, *, claim: Stated = None, loss: Function | None = None
) -> Function:
    """Release `function(release)`. It may draw sites; after a black box, it may take `rng`."""
    whole = Whole("postprocess", [mechanism])
    (part,) = whole.parts
    if not callable(function):
        raise AuditError(f"postprocess needs a function of the release, but got {function!r}.")
    try:
        takes_rng = "rng" in arguments_of(function)
    except ValueError:  # Some built-in functions have no signature.
        takes_rng = False

    def body(run: Run, data: Any) -> Any:
        release = run.draw(part, data, "before")
        if run.rng is None:
            return run.joint.apply(lambda: function(release), "after")
        return function(release, rng=run.rng) if takes_rng else function(release)

    stated: Any = {"claim": claim, "loss": loss, "erm": None}
    return whole.built(body, domain=whole.domain, theorem=part.claims, **stated)


def group(mechanism: Function, k: int | Callable[..., int], *, claim: Stated = None) -> Function:
    """The same mechanism, with neighbours that differ in up to `k` records."""
    whole = Whole("group", [mechanism])
    (part,), size_of = whole.parts, whole.parameter("k", k)

    def steps(params: Params) -> int:
        inner, size = whole.domain(params), whole_number("group's k", size_of(params), 1)
        return min(size, -(-inner.n // inner._changing)) if isinstance(inner, Records) else size

    def domain(params: Params) -> Domain:
        inner, size = whole.domain(params), steps(params)
        if wider := Group(inner, size) if isinstance(inner, Records) else inner._widened(size):
            return wider
        raise AuditError(
            f"group cannot take steps through {inner!r}. Give the mechanism Records, or Queries "
            "that are real or under the l1 or linf norm."
        )

    def theorem(params: Params) -> list[BaseClaim | None]:
        return [grouped(each, steps(params)) for each in part.claims(params)]

    advice = "KL has no triangle inequality, but for a Gibbs posterior on-average KL grows k-fold. "
    return whole.built(None, domain=domain, theorem=theorem, advice=advice, claim=claim)


def _has_population_of(part: Part, first: Part) -> bool:
    own, other = part.mechanism.population, first.mechanism.population
    if hasattr(own, "log_prob") and hasattr(other, "log_prob"):
        import jax

        (numbers, law), (other_numbers, other_law) = map(jax.tree.flatten, (own, other))
        return is_same(law, other_law) and all(map(np.array_equal, numbers, other_numbers))
    is_renamed = any(part.names[name] != name for name in wanted_by(part.mechanism, "population"))
    return own is other and not is_renamed

"""The claim that each operation gives a mechanism, or None where no theorem gives one.

The theorems are in the claims' own classes. Here is what holds for all notions.
"""

import itertools
from collections.abc import Sequence

from auditor.spec.claims import Promise
from auditor.spec.relaxations import PopulationClaim


def subsampled(claim: Promise, q: float, *, keeps_size: bool) -> Promise | None:
    """A record is in the subsample with probability q. A Poisson subsample does not keep its size.

    A claim about the population says nothing of datasets of another size.
    """
    return claim._subsampled(q) if keeps_size or not isinstance(claim, PopulationClaim) else None


def grouped(claim: Promise, k: int) -> Promise | None:
    """For datasets that are k steps apart."""
    return claim if k == 1 else claim._grouped(k)


def composed(parts: Sequence[Sequence[Promise]], *, replaces: bool) -> list[Promise]:
    """One claim in each notion that some part states, and that all of them meet.

    Assumes: a claim about the population is that of a part which ignores the earlier releases.
    It is about replacing a record, so other claims imply it only if the domain `replaces` one too.
    """
    found: dict[str, Promise] = {}
    for like in (claim for claims in parts for claim in claims):
        is_apart = isinstance(like, PopulationClaim) and not replaces
        terms: list[Promise] = []
        for claims in parts:
            own = [claim for claim in claims if type(claim) is type(like)]
            implied = filter(None, map(like._implied_by, own if is_apart else [*own, *claims]))
            terms += itertools.islice(implied, 1)
        if len(terms) == len(parts) and (total := terms[0]._composed(terms)):
            found.setdefault(repr(total), total)
    return list(found.values())

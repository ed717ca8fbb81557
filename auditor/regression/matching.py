"""Says which of today's results is which of a stored report's."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from auditor.regression.stored import StoredReport, kind_of
from auditor.report.model import plain
from auditor.spec.cases import Setting
from auditor.spec.targets import found_in


class Identity(NamedTuple):
    name: str
    # None if it no longer exists.
    file: str | None
    params: dict[str, Any]
    # Empty for a result of `compare`.
    claim: dict[str, Any]


Rule = Callable[[Identity, Identity, Sequence[str]], bool]

# Closest first. A changed default is a change of code, unless the claim moved with it.
_RULES: tuple[Rule, ...] = (
    lambda new, old, _: (new.params, new.claim) == (old.params, old.claim),
    lambda new, old, _: (new.params, kind_of(new.claim)) == (old.params, kind_of(old.claim)),
    lambda new, old, swept: (
        new.claim == old.claim and all(new.params[name] == old.params.get(name) for name in swept)
    ),
)


def matches(
    today: Sequence[tuple[Setting, Mapping[str, Any]]], stored: StoredReport
) -> dict[int, int]:
    """By the number of today's setting and claim, that of the stored result."""
    news = [
        Identity(
            s.mechanism.name, os.path.realpath(s.mechanism.file), plain(s.params), plain(claim)
        )
        for s, claim in today
    ]
    olds = []
    for result in stored.data.results:
        path = found_in(stored.folders, result.file)
        file = os.path.realpath(path) if path else None
        olds.append(Identity(result.mechanism, file, result.params, result.get("claim", {})))
    # Names repeat between files, so another file stands in only for one that moved or was replaced.
    is_replaced = not {new.file for new in news} & {old.file for old in olds}
    found: dict[int, int] = {}
    for may_move, rule in ((may_move, rule) for may_move in (False, True) for rule in _RULES):
        for number, new in enumerate(news):
            alike = (
                place
                for place, old in enumerate(olds)
                if old.name == new.name
                and (old.file == new.file or (may_move and (is_replaced or old.file is None)))
                and rule(new, old, [*today[number][0].mechanism.sweep])
                and place not in found.values()
            )
            if number not in found and (place := next(alike, None)) is not None:
                found[number] = place
    return found

"""The state of one audit in progress: its budget, and the best bound so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from auditor.budget import Budget
from auditor.runtime.runner import Runner
from auditor.spec.claims import Claim
from auditor.spec.datasets import Pair, length
from auditor.spec.domain import Domain


@dataclass(frozen=True)
class Finding:
    """A lower bound on the mechanism's loss, and what shows it."""

    method: str
    guarantee: str
    lower: float
    estimate: float | None
    upper: float | None
    pair: Pair
    # The rest of the witness, as plain data.
    evidence: dict[str, Any]
    # Lower bounds on epsilon, by `methods.curve.DELTAS`. Only the reported one is worked out.
    curve: Callable[[], tuple[float, ...]]
    # Every pair of the domain was computed, and `upper` holds for them all.
    covers_domain: bool = False
    # Some mechanism would have been refuted with this much work.
    could_refute: bool = True
    notes: tuple[str, ...] = ()


class NotApplicable(Exception):
    """A method cannot be used on this mechanism. The message says why, to follow "because"."""


@dataclass
class Job:
    claim: Claim
    domain: Domain
    runner: Runner
    budget: Budget
    rng: np.random.Generator
    error_rate: float
    jobs: int
    on_progress: Callable[["Job"], None]
    stage: str = "searching"
    best: Finding | None = None
    pairs_tried: int = 0
    sizes_tried: set[int] = field(default_factory=set)

    def fresh_seed(self) -> int:
        return int(self.rng.integers(2**62))

    def spend(self, runs: int) -> None:
        self.budget.used += runs
        self.on_progress(self)

    def note_pair(self, pair: Pair) -> None:
        self.pairs_tried += 1
        self.sizes_tried.update(map(length, pair))

    @property
    def is_refuted(self) -> bool:
        return self.best is not None and self.claim._is_refuted_by(self.best.lower)

"""Holds the state of one audit in progress: its budgets, and the best bound so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from auditor.backends.budget import Budget
from auditor.backends.runner import Runner
from auditor.core.error_budget import ErrorBudget
from auditor.population import Population
from auditor.program.enumeration import StatedLaw
from auditor.report.model import Fields
from auditor.report.power import Resolution
from auditor.spec.claims import BaseClaim, Claim
from auditor.spec.datasets import Dataset, Pair, length
from auditor.spec.domain import Domain


@dataclass(frozen=True)
class Finding:
    """A finding is a lower bound on the mechanism's loss, with the witness that shows it."""

    method: str
    guarantee: str
    lower: float
    # None if nothing was measured. The text of a result then shows no bound.
    estimate: float | None
    upper: float | None
    # None for a claim about the population, and for canaries: there no one pair refutes it.
    pair: Pair | None
    # The rest of the witness, as plain data. Empty if there is no witness.
    evidence: dict[str, Any]
    # Lower bounds on ε, for each of `core.counts.DELTAS`. Only the reported one is worked out.
    curve: Callable[[], tuple[float, ...]]
    # Every pair that the claim speaks of was computed, and `upper` holds for them all.
    is_complete: bool = False
    # Some mechanism would have been refuted with this much work.
    could_refute: bool = True
    notes: tuple[str, ...] = ()
    diagnostics: dict[str, Any] | None = None
    # The release's laws on the two datasets. Only the reported ones are worked out.
    distributions: Callable[[], Fields | None] = lambda: None
    # The bound by the runs that had tested this witness, rising. Empty if it rests on no runs.
    progress: Callable[[], dict[int, float]] = dict
    # Further probabilities that the bound rests on, for the cross-check. Some are chosen at random.
    stated: Callable[[np.random.Generator], list[StatedLaw]] = lambda _: []
    # False if the witness's two probabilities are of a release that was blurred to hide rounding.
    states_probabilities: bool = True
    # What the runs could see, if a search and its confirmation sampled the mechanism.
    resolution: Resolution | None = None
    # However many runs were made, `estimate` would stay under the loss, as a sampled event's ratio
    # or a critic's mean does. It is then never shown. The best pair of a search is low in any case.
    is_biased_low: bool = False
    # `estimate` comes from chains that failed their diagnostics, and nothing rests on it.
    is_unreliable: bool = False

    @classmethod
    def of_nothing(cls, method: str, *notes: str) -> "Finding":
        """Make the finding of work that could not have refuted any mechanism."""
        nothing = cls(method, "finite_sample", 0.0, None, None, None, {}, tuple)
        return replace(nothing, could_refute=False, notes=notes)

    @property
    def interval(self) -> list[float] | None:
        """Return two-sided limits on the witness's loss that hold no luck of a search, if known."""
        if "interval" in self.evidence:
            return self.evidence["interval"]
        if self.lower == math.inf:
            return [math.inf, math.inf]
        known = [self.upper] if self.upper is not None and math.isfinite(self.upper) else []
        if self.guarantee == "exact":
            known += [self.estimate or 0.0]
        return [self.lower, max(known)] if known else None


@dataclass
class Leads:
    """Leads are what the searches of one comparison have learned, for the later ones to start from.

    No guarantee rests on them, since every bound is confirmed after its pair is chosen.
    """

    # The pair of each variant's best witness.
    pairs: list[Pair] = field(default_factory=list)
    # The pairs at which the program changes what it does. Searches take them for seeds.
    explored: list[Pair] = field(default_factory=list)
    # The noise does not account for the claim on some pair.
    is_uncovered: bool = False
    # The ordered pairs that a screen left in the running, by its domain and its kind of runner.
    screened: dict[tuple[Domain, type], list[Pair]] = field(default_factory=dict)

    def add(self, pair: Pair) -> None:
        if all(pair.key != known.key for known in self.pairs):
            self.pairs.append(pair)

    def within(self, domain: Domain) -> list[Pair]:
        return [pair for pair in self.pairs if domain._are_neighbours(pair)]


@dataclass
class Job:
    """A job is one measurement of one mechanism. Only the engine sets its `best` bound."""

    # What was claimed, and the divergence that measures it on a pair.
    stated_claim: BaseClaim
    claim: Claim
    domain: Domain
    runner: Runner
    budget: Budget
    rng: np.random.Generator
    errors: ErrorBudget
    # The value of --method.
    method: str
    jobs: int
    on_progress: Callable[["Job"], None]
    population: Callable[[], Population]
    # The share of the usual search to make.
    effort: float = 1.0
    stage: str = "searching"
    best: Finding | None = None
    pairs_tried: int = 0
    sizes_tried: set[int] = field(default_factory=set)
    leads: Leads = field(default_factory=Leads)
    # The hashed keys of the pairs that were judged by this job's own loss.
    judged: set[int] = field(default_factory=set)
    # Datasets and their computed posteriors, by the dataset's id, for `--inference-data`.
    posteriors: dict[int, tuple[Dataset, Any]] = field(default_factory=dict)

    def apart(self, samples: int | None = None) -> "Job":
        """Return a copy with its own budget, for work whose runs this job has already counted."""
        return replace(self, budget=Budget(samples, None), on_progress=lambda _: None)

    @property
    def screened(self) -> list[Pair]:
        """These ordered pairs passed the screen, the one whose release moved furthest first."""
        return self.leads.screened.get((self.domain, type(self.runner)), [])

    def fresh_seed(self) -> int:
        return int(self.rng.integers(2**62))

    def spend(self, runs: int) -> None:
        self.budget.used += runs
        self.on_progress(self)

    def note_pair(self, pair: Pair) -> None:
        self.pairs_tried += 1
        self.sizes_tried.update(map(length, pair))
        self.judged.add(hash(pair.unordered_key))

    def has_judged(self, pair: Pair) -> bool:
        return hash(pair.unordered_key) in self.judged

    @property
    def is_refuted(self) -> bool:
        return self.best is not None and self.claim._is_refuted_by(self.best.lower)

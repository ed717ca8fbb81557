"""Computes the exact loss of a mechanism with few traces, on all pairs of a domain or by search."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods import exact
from auditor.methods.base import ExactMethod
from auditor.methods.enumerators import MOST_NUMBERS, Enumerator, enumerator_for
from auditor.methods.integration import known_law
from auditor.methods.obstacles import exact_obstacle, why_not_every_order
from auditor.methods.plot_data import of_listing
from auditor.methods.retrial import Retrial
from auditor.posterior.runner import PosteriorRunner
from auditor.program.enumeration import EnumeratedLaws, StatedLaw, Traces, laws_of
from auditor.report.model import Fields
from auditor.spec.claims import Claim, EventClaim
from auditor.spec.datasets import (
    Dataset,
    Pair,
    length,
    signature,
    split_public,
    stacked,
    take,
    with_public,
)
from auditor.spec.domain import Listing

MAX_LISTED_PAIRS = 300_000
# The sum of several draws is worked out pair by pair.
_MOST_REPEATED_PAIRS = 2000
_MOST_SHAPES = 33
_SEARCH_NUMBERS = 10_000_000
_SPOT_CHECKS = 3
_TIE = 1e-12
_LOG_NEGLIGIBLE = np.log(1e-12)


class EnumeratedTraces(NamedTuple):
    """These are the traces of some stacks of datasets, which are numbered across the stacks."""

    job: Job
    enumerator: Enumerator
    stacks: Sequence[Dataset]
    traces: Sequence[Traces]
    # Each stands for other orders of its records, in which probabilities are rounded differently.
    rounds_by_order: bool = False

    @classmethod
    def of(cls, job: Job, enumerator: Enumerator, stacks: Sequence[Dataset]) -> "EnumeratedTraces":
        traces = []
        for stack in stacks:
            traces.append(enumerator.listed(stack))
            job.spend(traces[-1].log_mass.size)
        return cls(job, enumerator, stacks, traces)

    def laws(self) -> EnumeratedLaws:
        return laws_of(self.traces)

    def floors(self, claim: Claim, laws: EnumeratedLaws, pairs: np.ndarray) -> np.ndarray:
        """Return each pair's loss, with probabilities rounded against the accusation."""
        return self._each(self._loss(claim), laws.log_mass, laws.log_mass_high, pairs)

    def estimates(self, claim: Claim, laws: EnumeratedLaws, pairs: np.ndarray) -> np.ndarray:
        return self._each(self._loss(claim), laws.log_mass, laws.log_mass, pairs)

    def ceilings(self, claim: Claim, laws: EnumeratedLaws, pairs: np.ndarray) -> np.ndarray:
        """Return each pair's loss, with every two different outputs told apart."""
        # A zero that may be an underflow could hide any ratio.
        is_lost = any(np.any((t.log_mass == -np.inf) & (t.log_mass_high == 0)) for t in self.traces)
        if is_lost or _is_repeated(claim, self.enumerator):
            return np.full(len(pairs), np.inf)
        laws = laws_of(self.traces, merges=False) if laws.merged else laws
        log_p, log_q = _widened(laws) if self.rounds_by_order else (laws.log_mass,) * 2
        return self.enumerator.draws * self._each(claim._loss_ceiling, log_p, log_q, pairs)

    def _loss(self, claim: Claim) -> Callable[..., np.ndarray]:
        return lambda log_p, log_q: claim._loss_of_draws(log_p, log_q, self.enumerator.draws)

    def _each(
        self,
        loss: Callable[..., np.ndarray],
        log_p: np.ndarray,
        log_q: np.ndarray,
        pairs: np.ndarray,
    ) -> np.ndarray:
        numbers = len(pairs) * log_p.shape[1]
        if numbers > 4 * MOST_NUMBERS:
            raise NotApplicable("it has too many different outputs to list")
        losses = []
        for chunk in np.array_split(pairs, 1 + min(len(pairs) - 1, numbers // 2**20)):
            losses.append(loss(log_p[chunk[:, 0]], log_q[chunk[:, 1]]))
            self.job.spend(0)
        return np.concatenate(losses)


def _rounding_note(job: Job, laws: EnumeratedLaws) -> str:
    entry = f" (as {job.runner.widest_structure.label(laws.merged[0])} does)" if laws.merged else ""
    return (
        "the claim fails only through outputs or probabilities that differ by less than rounding "
        f"error{entry}, so it is neither refuted nor verified"
    )


def _widened(laws: EnumeratedLaws) -> tuple[np.ndarray, np.ndarray]:
    """Round the log masses up and down. A zero stays zero, unless it may be an underflow."""
    is_zero = (laws.log_mass == -np.inf) & (laws.log_mass_high < _LOG_NEGLIGIBLE)
    with np.errstate(all="ignore"):
        share = np.fmax(2 - np.exp(laws.log_mass_high - laws.log_mass), 0.0)
        return np.where(is_zero, -np.inf, laws.log_mass_high), laws.log_mass + np.log(share)


def _is_repeated(claim: Claim, enumerator: Enumerator) -> bool:
    return enumerator.draws > 1 and not claim._adds_over_draws


class Enumeration(ExactMethod):
    """Enumeration sums every trace of a program, or every value of a posterior, into its law.

    Guarantee: exact, up to rounding, which `lower` allows for.
    Assumes: trusted densities.
    """

    chosen_by = ("auto", "exact", "posterior")

    def applies(self) -> bool:
        runner = self.job.runner
        if isinstance(runner, PosteriorRunner):
            if not runner.is_finite:
                raise NotApplicable("it is a posterior sampler")
            return True
        if not isinstance(runner, CompiledRunner):
            raise NotApplicable("it cannot be compiled")
        return self.job.method != "posterior" and known_law(runner) is None

    def search(self, error_rate: float) -> Sequence[Finding]:
        job, runner = self.job, self.job.runner
        if isinstance(runner, PosteriorRunner):
            is_affordable = job.budget.left >= 8 * runner.finite(job.domain._typical()).count
            return [self._of_posterior(_worst(job))] if is_affordable else []
        try:
            return [_worst(job)]
        except NotApplicable as reason:
            cause = exact_obstacle(job) or f"{reason} ({runner.setting.mechanism.location})"
            raise NotApplicable(cause) from reason

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        return None if known_law(self.job.runner) else super().reconfirm(retrial)

    def _of_posterior(self, found: Finding) -> Finding:
        if (draws := self.job.runner.setting.draws) > 1:
            note = f"the event and the curve are those of one of the {draws:,} draws"
            found = replace(found, notes=(*found.notes, note))
        return replace(found, method="posterior") if self.job.method == "posterior" else found


def may_verify(job: Job) -> bool:
    """Tell whether both the domain and the draws are finite, and the pairs few enough to list."""
    runner, program = job.runner, job.runner.typical_program
    if isinstance(runner, PosteriorRunner):
        is_finite = runner.is_finite
    else:
        is_finite = program is not None and all(site.outcomes for site in program.sites)
    return is_finite and job.domain._count_pairs(unordered=True) <= MAX_LISTED_PAIRS


def _worst(job: Job) -> Finding:
    """Compute every pair of the domain if that is affordable, and otherwise search among them."""
    enumerator = enumerator_for(job.runner)
    traces = enumerator.count(job.domain._typical())
    try:
        return _on_every_pair(job, enumerator)
    except NotApplicable as reason:
        notes = tuple(f"not every pair was computed, because {cause}" for cause in reason.args)
    both_ways = np.array([[0, 1], [1, 0]])

    def listed(pair: Pair) -> EnumeratedTraces:
        return EnumeratedTraces.of(job, enumerator, [stacked([dataset]) for dataset in pair])

    def loss(pair: Pair) -> float | None:
        if job.budget.left < 2 * sum(map(enumerator.count, pair)) + 2 * traces:
            return None
        found = listed(pair)
        return float(found.floors(job.claim, found.laws(), both_ways).max())

    affordable = max(16, _SEARCH_NUMBERS // (2 * traces * job.runner.widest_structure.rows))
    pair = exact.worst_pair(job, loss, min(exact.MOST_PAIRS, affordable))
    if pair is None:
        raise NotApplicable(f"listing its {traces:,} traces takes more runs than the budget allows")
    found = _finding(job, listed(pair), both_ways)
    return replace(found, notes=found.notes + notes * (not job.claim._is_refuted_by(found.lower)))


def whole_listing(job: Job, enumerator: Enumerator, numbers_each: int = 0) -> tuple[Listing, bool]:
    """List the domain if that is affordable, and say whether one order stands for all."""
    obstacle = enumerator.order_obstacle(stacked([job.domain._typical()]))
    if obstacle is None:
        listing = _affordable_listing(job, enumerator, numbers_each, unordered=True)
        obstacle = next(filter(None, map(enumerator.order_obstacle, listing.stacks)), None)
        if obstacle is None:
            return listing, True
    try:
        return _affordable_listing(job, enumerator, numbers_each, unordered=False), False
    except NotApplicable as reason:
        if job.domain._count_pairs(unordered=True) > MAX_LISTED_PAIRS:
            raise
        cause = f"{why_not_every_order(obstacle, job)}, and there are too many orders to list"
        raise NotApplicable(cause) from reason


def _affordable_listing(
    job: Job, enumerator: Enumerator, numbers_each: int, *, unordered: bool
) -> Listing:
    runner, domain = job.runner, job.domain
    most = _MOST_REPEATED_PAIRS if _is_repeated(job.claim, enumerator) else MAX_LISTED_PAIRS
    if domain._count_pairs(unordered=unordered) > most:
        raise NotApplicable
    listing = domain._listing(unordered=unordered)
    examples = [take(stack, (0, ...)) for stack in listing.stacks]
    if len(set(map(signature, examples))) > _MOST_SHAPES or not all(map(runner.can_run, examples)):
        raise NotApplicable
    runs = sum(
        length(s) * enumerator.count(e) for s, e in zip(listing.stacks, examples, strict=True)
    )
    if (
        runs > job.budget.left
        or runs * (runner.widest_structure.rows + numbers_each) > MOST_NUMBERS
    ):
        raise NotApplicable
    return listing


def _on_every_pair(job: Job, enumerator: Enumerator) -> Finding:
    domain, (listing, unordered) = job.domain, whole_listing(job, enumerator)
    examples = [take(stack, (0, ...)) for stack in listing.stacks]
    rounds = unordered and any(enumerator.symmetry(example).rounds for example in examples)
    listed = EnumeratedTraces.of(job, enumerator, listing.stacks)._replace(rounds_by_order=rounds)
    finding = _finding(job, listed, listing.pairs, spot_checks=_SPOT_CHECKS, shuffles=unordered)
    job.pairs_tried += (len(listing.pairs) + 1) // 2
    job.sizes_tried.update(map(length, examples))
    is_reduced = domain._count_pairs(unordered=unordered) < domain._count_pairs()
    note = "the model ignores the order of the records, so one order stood for all"
    return replace(finding, is_complete=True, notes=finding.notes + (note,) * is_reduced)


def shuffled(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Return the dataset with its private records in a random order."""
    private, public = split_public(dataset)
    return with_public(take(private, rng.permutation(length(private))), public)


def _finding(
    job: Job,
    listed: EnumeratedTraces,
    pairs: np.ndarray,
    *,
    spot_checks: int = 0,
    shuffles: bool = False,
) -> Finding:
    """Find the worst of these pairs. A pass also gives the cross-check some random pairs' laws."""
    claim, laws = job.claim, listed.laws()
    certain = listed.floors(claim, laws, pairs)
    worst = np.argmax(certain >= certain.max() - _TIE)  # So that rounding picks no witness.
    a, b = pairs[worst]
    estimate = float(listed.estimates(claim, laws, np.array([[a, b]]))[0])
    lower = exact.rounded_down(float(certain[worst]))
    is_refuted = claim._is_refuted_by(lower)
    # A probability of 0 may be a rounded one. It is believed once the verdict does not rest on it.
    believed = is_refuted and estimate == np.inf
    upper = max(float(listed.ceilings(claim, laws, pairs).max()), estimate, lower)
    is_repeated = _is_repeated(claim, listed.enumerator)
    is_unsettled = not (is_refuted or is_repeated) and claim._is_refuted_by(upper)
    log_q = laws.log_mass[b] if believed else laws.log_mass_high[b]
    log_p, listing = laws.log_mass[a], Listing(list(listed.stacks), pairs)

    def distributions() -> Fields:
        masses, is_set = exact.masses(claim, log_p, log_q), isinstance(claim, EventClaim)
        return of_listing(job.runner, laws.axes, laws.cells, masses, is_set=is_set)

    witness = job.domain._in_order(Pair(listing.dataset(a), listing.dataset(b)))

    def stated(rng: np.random.Generator) -> list[StatedLaw]:
        with np.errstate(invalid="ignore"):
            ratios = np.nan_to_num(log_p - log_q)
        found = [laws.stated(*side, ratios) for side in zip((a, b), witness, strict=True)]
        for number in rng.choice(pairs, spot_checks * (not is_refuted)).ravel():
            dataset = listing.dataset(number)
            found.append(laws.stated(number, shuffled(dataset, rng) if shuffles else dataset))
        return found

    return Finding(
        "exact",
        "exact",
        estimate if believed else lower,
        max(estimate, lower) if is_refuted or not claim._is_refuted_by(estimate) else lower,
        None if is_repeated else upper,
        witness,
        exact.evidence(job, laws.axes, laws.cells, log_p, log_q, laws.log_mass[b]),
        exact.curve(log_p, log_q),
        notes=(_rounding_note(job, laws),) * is_unsettled,
        distributions=distributions,
        stated=stated,
    )

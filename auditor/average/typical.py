"""Bounds on-average KL and random DP: the mean and a quantile of the loss over typical pairs."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from auditor.average.estimators import (
    EnumerationEstimator,
    Estimator,
    IntegralEstimator,
    LossQuery,
    PairBatch,
    ShiftEstimator,
)
from auditor.average.known_law import bound_mean_kl_above, critics_of
from auditor.average.paired_estimator import PairedEstimator
from auditor.average.pointwise_estimator import PointwiseEstimator
from auditor.average.pooled import bound_mean_kl
from auditor.average.posterior_estimator import PosteriorEstimator
from auditor.backends.decoded import RECOVERED
from auditor.core.error_budget import ErrorBudget
from auditor.errors import Inconclusive, NotApplicable, Unreliable
from auditor.job import Finding, Job
from auditor.methods.base import Method, refusal
from auditor.methods.enumeration import EnumeratedTraces, shuffled
from auditor.methods.posterior import OBSERVES_NOTHING
from auditor.methods.reading import reader_for
from auditor.population import Population
from auditor.posterior.nodes import unreliable
from auditor.posterior.runner import PosteriorRunner
from auditor.program.enumeration import StatedLaw
from auditor.spec.claims import RELATIVE_SLACK
from auditor.spec.datasets import (
    Dataset,
    Pair,
    length,
    map_columns,
    split_public,
    take,
    unstacked,
    with_public,
)
from auditor.spec.records import Records
from auditor.spec.relaxations import PopulationClaim
from auditor.stats.betting import mean_lower_bound
from auditor.stats.intervals import Bounds, mean_interval, quantile_lower_bound

Value = TypeVar("Value")


_SPOT_CHECKS = 4
# The pairs' own bounds get this share of the error budget, and the mean or quantile gets the rest.
_SHARE_FOR_PAIRS = 1 / 3
_MOST_LISTED_PAIRS = 200_000
_LEAST_FOR_A_MEAN = 16
_FAIR = 1.1
# With no budget given, a mean is measured to this standard error, as a share of itself.
PRECISION = 0.005


class Typical(NamedTuple):
    """This is a finding about the population, with the distribution of losses behind it."""

    finding: Finding
    # The losses are those of pairs or base datasets, and are weighted in proportion to `chances`.
    losses: np.ndarray
    chances: np.ndarray
    # These are the notes of the finding that also hold for each pair.
    notes: tuple[str, ...] = ()
    # Some pair's loss is at least this, with the finding's guarantee.
    highest_lower: float = 0.0


class TypicalPairs(Method[Population]):
    """This method bounds a claim about the population, whose pairs are drawn and not sought."""

    chosen_by = ("auto", "exact", "trace", "posterior", "counts")

    def applies(self) -> bool:
        return isinstance(self.job.stated_claim, PopulationClaim)

    def search(self, error_rate: float) -> Sequence[Population]:
        return [self.job.population()]

    def confirm(self, witnesses: Sequence[Population], errors: ErrorBudget) -> Iterator[Finding]:
        yield measure_typical(self.job, errors).finding


def measure_typical(job: Job, errors: ErrorBudget) -> Typical:
    """List every pair of the population if that is affordable, and otherwise draw some."""
    job.stage, claim, population = "resampling", job.stated_claim, job.population()
    assert isinstance(claim, PopulationClaim)

    def work(estimator: Estimator, own: ErrorBudget) -> Typical:
        sampled = _sampled_mean if claim._exempt is None else _sampled_quantile
        if claim._exempt is None and isinstance(estimator, PairedEstimator):
            sampled, estimator.notes = _pooled_mean, {}
        try:
            found = _on_every_pair(estimator, claim, population)
            found = found or sampled(estimator, claim, population, own)
        except Inconclusive as reason:
            found = _inconclusive(estimator, reason)
        notes = (*found.finding.notes, *estimator.all_notes * (not estimator.fault))
        finding = replace(found.finding, notes=notes, diagnostics=estimator.diagnostics)
        return found._replace(finding=finding, notes=tuple(estimator.all_notes))

    return with_best_estimator(job, errors, work)


def with_best_estimator(
    job: Job, errors: ErrorBudget, work: Callable[[Estimator, ErrorBudget], Value]
) -> Value:
    """Do the work with each estimator in order of preference, until one applies throughout."""
    reason, raw, estimators = NotApplicable(), job.runner, _estimators(job)
    # The values that the release determines have its loss, and may have a simpler law.
    reader = reader_for(job, RECOVERED) or raw
    for build in estimators:
        try:
            job.pairs_tried, job.runner = 0, raw if build is PairedEstimator else reader
            return work(build(job), errors.reclaim("resampled pairs"))
        except NotApplicable as obstacle:
            reason = obstacle
        finally:
            job.runner = raw
    raise refusal(job, reason)


def _estimators(job: Job) -> list[Callable[[Job], Estimator]]:
    runner, method = job.runner, job.method
    if isinstance(runner, PosteriorRunner):
        if method not in ("auto", "posterior") and not (method == "exact" and runner.is_finite):
            raise refusal(job, NotApplicable("it is a posterior sampler"))
        return [EnumerationEstimator if runner.is_finite else PosteriorEstimator]
    if method == "posterior":
        raise refusal(job, NotApplicable(OBSERVES_NOTHING))
    if method not in ("exact", "auto"):
        return [PointwiseEstimator, PairedEstimator] if method == "trace" else [PairedEstimator]
    exact = (EnumerationEstimator, ShiftEstimator, IntegralEstimator)
    return [*exact] if method == "exact" else [*exact, PointwiseEstimator, PairedEstimator]


def replaced(
    bases: Dataset, owners: np.ndarray, positions: np.ndarray, records: Dataset
) -> PairBatch:
    """Build pairs by writing `records`, in turn, at each pair's row of `positions`."""

    def changed(column: np.ndarray, new: np.ndarray) -> np.ndarray:
        rows = np.arange(owners.size)[:, None]
        column[rows, positions] = new.reshape(*positions.shape, *new.shape[1:])
        return column

    private, public = split_public(take(bases, owners))
    return PairBatch(bases, with_public(map_columns(changed, private, records), public), owners)


def _records_changed(job: Job) -> int:
    records = job.domain._private
    assert isinstance(records, Records)
    return records._changing


def quantile(values: np.ndarray, chances: np.ndarray, level: float) -> float:
    """Return a weighted quantile, counting chances that miss `level` by rounding as reaching it."""
    return float(np.quantile(values, max(level - 1e-13, 0), weights=chances, method="inverted_cdf"))


def _level(exempt: float) -> float:
    # Epsilon can jump at the failure probability, so that gets slack too.
    return 1 - exempt * (1 + RELATIVE_SLACK)


def _finding(
    estimator: Estimator, guarantee: str, lower: float, estimate: float, upper: float
) -> Finding:
    lower = max(lower, 0.0)
    estimate = max(estimate, lower)
    known = max(upper, estimate) if math.isfinite(upper) or lower == math.inf else None
    found = Finding(estimator.method, guarantee, lower, estimate, known, None, {}, tuple)
    return replace(found, is_biased_low=estimator.is_biased_low)


def _on_every_pair(
    estimator: Estimator, claim: PopulationClaim, population: Population
) -> Typical | None:
    """Return the exact mean or quantile over all pairs, or None if they cannot be listed."""
    job, support = estimator.job, population.support
    if not isinstance(estimator, EnumerationEstimator) or support is None:
        return None
    changing = _records_changed(job)
    each = math.comb(population.n, changing) * support.chances.size**changing
    if each > _MOST_LISTED_PAIRS:
        return None
    most = min(
        _MOST_LISTED_PAIRS / each,
        5 * estimator.affordable / each,
        job.budget.left / estimator.runs(1, each),
    )
    every = estimator.enumerator.every_dataset(population, most)
    if every is None:
        return None

    places = np.array(list(itertools.combinations(range(population.n), changing)))
    replacements = np.array(list(itertools.product(range(support.chances.size), repeat=changing)))

    def batches() -> Iterator[PairBatch]:
        step = max(1, 8 * estimator.batch // each)
        for start in range(0, every.chances.size, step):
            bases = take(every.items, slice(start, start + step))
            owners, place, new = np.indices(
                (length(bases), len(places), len(replacements))
            ).reshape(3, -1)
            yield replaced(
                bases, owners, places[place], take(support.items, replacements[new].ravel())
            )

    bounds = estimator.measure_all(batches(), LossQuery(claim._distance, claim._exempt is not None))
    of_change = np.tile(support.chances[replacements].prod(axis=1), len(places)) / len(places)
    chances = np.outer(every.chances, of_change).ravel()
    if bounds.lower.size < chances.size:
        return None
    if claim._exempt is not None:
        limits = [quantile(side, chances, _level(claim._exempt)) for side in bounds]
        if claim._exempt == 0:
            limits = [float(side.max()) for side in bounds]
    else:
        limits = [math.inf if np.isinf(side).any() else float(side @ chances) for side in bounds]

    def stated(rng: np.random.Generator) -> list[StatedLaw]:
        stack = take(every.items, rng.integers(every.chances.size, size=_SPOT_CHECKS))
        laws = EnumeratedTraces.of(job.apart(), estimator.enumerator, [stack]).laws()
        # Where order matters, every order was listed, and so none stands for another.
        is_unordered = estimator.enumerator.order_obstacle(every.items) is None
        datasets = (shuffled(each, rng) if is_unordered else each for each in unstacked(stack))
        return list(itertools.starmap(laws.stated, enumerate(datasets)))

    found = replace(_finding(estimator, "exact", *limits), is_complete=True, stated=stated)
    return Typical(found, bounds.estimate, chances, highest_lower=float(bounds.lower.max()))


def _drawn_pairs(
    estimator: Estimator, population: Population, count: int, neighbours: int
) -> Iterator[PairBatch]:
    """Draw batches of pairs that differ at random positions, since records may not be alike."""
    rng = np.random.default_rng(estimator.job.fresh_seed())
    changing = _records_changed(estimator.job)
    each = neighbours * changing
    step = min(estimator.batch, max(count, 1))
    # Small batches are drawn many at a time.
    many = step * max(1, 4096 // (step * population.n))
    for start in range(0, count // step * step, many):
        size = min(many, count // step * step - start)
        datasets = population.datasets(rng, size)
        records = population.records(rng, size * each)
        owners = np.repeat(np.arange(step), neighbours)
        for at in range(0, size, step):
            if estimator.has_enough:
                return
            new = take(records, slice(at * each, (at + step) * each))
            positions = _positions(rng, owners.size, population.n, changing)
            if changing == 1:  # One dataset's neighbours change different records where they can.
                firsts = np.repeat(positions[::neighbours], neighbours, axis=0)
                positions = (firsts + np.arange(owners.size)[:, None] % neighbours) % population.n
            yield replaced(take(datasets, slice(at, at + step)), owners, positions, new)


def _positions(rng: np.random.Generator, pairs: int, n: int, changing: int) -> np.ndarray:
    if changing == 1:
        return rng.integers(n, size=(pairs, 1))
    return rng.random((pairs, n)).argsort(axis=1)[:, :changing]


def independent_pairs(job: Job, population: Population, count: int) -> Pair:
    """Draw two stacks of datasets, which differ at random positions and share no other pair's."""
    rng, changing = np.random.default_rng(job.fresh_seed()), _records_changed(job)
    datasets, new = population.datasets(rng, count), population.records(rng, count * changing)
    positions = _positions(rng, count, population.n, changing)
    return replaced(datasets, np.arange(count), positions, new).stacks


def _inconclusive(estimator: Estimator, reason: Inconclusive) -> Typical:
    finding = _finding(estimator, estimator.guarantee, 0.0, 0.0, math.inf)
    finding = replace(finding, estimate=None, could_refute=False, notes=(str(reason),))
    if isinstance(reason, Unreliable):
        estimate = max(reason.estimates[0], 0.0)
        notes = (unreliable(estimate, str(reason)),)
        finding = replace(finding, estimate=estimate, notes=notes, is_unreliable=True)
    return Typical(finding, np.zeros(0), np.zeros(0))


def _require_runs(estimator: Estimator, datasets: int, neighbours: int) -> None:
    runs = datasets * estimator.runs(1, neighbours)
    estimator.job.budget.require(runs, f"a bound from {datasets:,} resampled datasets")


def _too_few(job: Job, count: int, needed: int) -> Inconclusive:
    return Inconclusive(
        f"{count:,} resampled datasets are too few for a bound, which takes {needed:,}: "
        + job.budget.advice(needed / max(count, 1))
    )


def _whole_batches(estimator: Estimator, datasets: int) -> int:
    """Round up, since only whole batches are measured once there is more than one."""
    batch = min(estimator.batch, datasets)
    return -(-datasets // batch) * batch


def _require_power(claim: PopulationClaim, detectable_loss: float) -> None:
    if not claim._is_refuted_by(detectable_loss):
        raise Inconclusive(
            f"this work could show a loss of at most {detectable_loss:.3g}, even for a "
            "mechanism with no noise: raise --samples or --time, or audit at a smaller claim"
        )


def _sampled_mean(
    estimator: Estimator, claim: PopulationClaim, population: Population, errors: ErrorBudget
) -> Typical:
    """Bound the mean loss from sampled pairs, averaging those that share a base dataset.

    Guarantee: `lower` is finite-sample unless the estimator is asymptotic. `upper` is asymptotic.
    Assumes: the base datasets are independent. Each pair's bound is between 0 and its loss.
    Source: this is a betting bound on the mean of those bounds. For an asymptotic estimator it is
    Student's interval on the estimates, whose errors average out.
    """
    job, each = estimator.job, estimator.neighbours
    _require_runs(estimator, _whole_batches(estimator, _LEAST_FOR_A_MEAN), each)
    most, is_asymptotic = estimator.bases_within_budget(each), estimator.guarantee == "asymptotic"
    for_pairs = errors.take(_SHARE_FOR_PAIRS, "each pair's loss")
    query = LossQuery(claim._distance, False, None if is_asymptotic else for_pairs, most * each)

    def by_base(count: int) -> np.ndarray:
        bounds = estimator.measure_all(_drawn_pairs(estimator, population, count, each), query)
        return np.reshape(bounds, (3, -1, each)).mean(axis=2)

    first = most if job.budget.is_given else min(most, max(4 * estimator.batch, 256))
    means = by_base(first)
    if means.size and np.isfinite(means[1]).all() and means[1].any():
        wanted = int((means[1].std() / means[1].mean() / PRECISION) ** 2)
        means = np.concatenate([means, by_base(min(wanted, most) - first)], axis=1)
    count = means.shape[1]
    if count < _LEAST_FOR_A_MEAN:
        raise _too_few(job, count, _LEAST_FOR_A_MEAN)
    if fault := estimator.fault:
        raise Unreliable(fault, [means[1].mean()])
    rate = errors.take(errors.share_left, "the mean").spend(2)
    lower, estimate = mean_interval(means[0], error_rate=rate)[0], float(means[1].mean())
    detectable_loss = estimator.detectable_loss
    if not is_asymptotic:
        lower, detectable_loss = (
            mean_lower_bound(np.minimum(losses, 1e100), np.ones(count), error_rate=rate)
            for losses in (means[0], np.full(count, detectable_loss))
        )
    _require_power(claim, max(detectable_loss, lower))
    bias = estimator.bias(estimate) if math.isfinite(estimate) else 0.0
    # One infinite loss makes the mean infinite, since pairs like it have a positive probability.
    lower = math.inf if (means[0] == np.inf).any() else lower - bias
    upper = mean_interval(means[2], error_rate=rate)[2] + bias if means[2].any() else math.inf
    finding = _finding(
        estimator, "asymptotic" if is_asymptotic else "finite_sample", lower, estimate, upper
    )
    if is_asymptotic:  # The estimates are fair if an upper figure confirms them.
        finding = replace(finding, is_biased_low=bool(means[2].mean() > _FAIR * estimate + bias))
    note = f"datasets rarer than 1 in {count:,} were not seen, and could raise the mean"
    return Typical(replace(finding, notes=(note,)), means[1], np.ones(count))


def _pooled_mean(
    estimator: Estimator, claim: PopulationClaim, population: Population, errors: ErrorBudget
) -> Typical:
    """Bound the mean KL with one term from each pair, where no pair's own loss is known."""
    job = estimator.job
    draw = partial(independent_pairs, job, population)
    uses_law = job.method != "counts"
    ceiling = bound_mean_kl_above(job, draw, errors) if uses_law else None
    is_tight, offered = bool(ceiling and ceiling.is_tight), critics_of(job, ceiling) * uses_law
    for_lower = errors.take(errors.share_left, "the lower limit")
    pooled = bound_mean_kl(job, draw, for_lower, offered, fits_critics=not is_tight)
    _require_power(claim, max(pooled.detectable_loss, pooled.lower))
    estimate = (pooled.estimate + ceiling.estimate) / 2 if ceiling and is_tight else pooled.estimate
    upper = ceiling.upper if ceiling else math.inf
    finding = _finding(estimator, "finite_sample", pooled.lower, estimate, upper)
    notes = [
        f"datasets rarer than 1 in {pooled.terms.size:,} were not seen, and could raise the mean"
    ]
    if not is_tight:
        above = "The upper one is of all the noisy steps" if ceiling else "There is no upper bound"
        notes.append(
            "the lower bound comes from a guess at the likelihood ratio, which may miss part of "
            f"the loss, so the estimate is low too. {above}"
        )
    method = "trace" if ceiling else finding.method
    finding = replace(finding, method=method, notes=tuple(notes), is_biased_low=not is_tight)
    return Typical(finding, pooled.terms, np.ones(pooled.terms.size))


def _sampled_quantile(
    estimator: Estimator, claim: PopulationClaim, population: Population, errors: ErrorBudget
) -> Typical:
    """Bound a quantile of the loss from sampled pairs.

    Guarantee: it is finite-sample, by `quantile_lower_bound`, unless the estimator is asymptotic.
    Assumes: the pairs are independent, and their bounds hold together on a share of the error rate.
    """
    assert claim._exempt is not None
    job, level = estimator.job, _level(claim._exempt)
    count = estimator.bases_within_budget(1)
    count = count if job.budget.is_given else min(count, estimator.most_for_a_quantile)
    for_pairs = errors.take(_SHARE_FOR_PAIRS, "each pair's loss")
    rate = errors.take(errors.share_left, "the quantile").spend(2)
    needed = math.ceil(math.log(rate) / math.log1p(-np.clip(level, 1e-9, 1 - 1e-9)))
    _require_runs(estimator, _whole_batches(estimator, needed), 1)
    query = LossQuery(claim._distance, True, for_pairs, count)
    bounds: Bounds = estimator.measure_all(_drawn_pairs(estimator, population, count, 1), query)
    count = bounds.lower.size
    lower = quantile_lower_bound(bounds.lower, level, error_rate=rate)
    if lower == -math.inf:
        raise _too_few(job, count, needed)
    if fault := estimator.fault:
        raise Unreliable(fault, [quantile(bounds.estimate, np.ones(count), level)])
    _require_power(claim, max(estimator.detectable_loss, lower))
    upper = -quantile_lower_bound(-bounds.upper, 1 - level, error_rate=rate)
    weights = np.ones(bounds.lower.size)
    guarantee = "asymptotic" if estimator.guarantee == "asymptotic" else "finite_sample"
    estimate = quantile(bounds.estimate, weights, level)
    finding = _finding(estimator, guarantee, lower, estimate, upper)
    beyond = 1 - quantile_lower_bound(np.arange(1, count + 1) / count, level, error_rate=rate)
    note = f"with {count:,} pairs, a violation on under {beyond + 1 / count:.2g} of pairs is missed"
    is_too_coarse = beyond + 1 / count > 2 * claim._exempt and not claim._is_refuted_by(lower)
    notes = (note,) if is_too_coarse else ()
    found = Typical(replace(finding, notes=notes), estimator.typical(bounds), weights)
    return found._replace(highest_lower=float(bounds.lower.max()))

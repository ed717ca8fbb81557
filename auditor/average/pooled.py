"""Bounds on-average KL from below, by pooling one term from each of many pairs into one bound.

For any critic T, KL(P‖Q) ≥ E_P T − E_Q (exp T − 1). The critic may depend on the pair, so the same
holds for the mean over pairs, and a single run on each side of each pair is enough. With the same
noise on both sides, the parts of first order in T cancel within every run. A small loss is then
about as easy to see as a large one.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from auditor.average.critics import PILOT_COUNTS, Critic, both_sides, fitted_critics
from auditor.average.paired_runs import PairedRuns, PairRunner, planned_runs, with_rows
from auditor.backends.runner import rounding_of
from auditor.backends.threads import single_threaded_blas
from auditor.core.error_budget import ErrorBudget
from auditor.errors import Inconclusive
from auditor.job import Job
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Pair, concatenate, length, unstacked
from auditor.stats.betting import margin_in_nats, mean_lower_bound

_SHARE_FOR_TRAINING = 0.15
_LEAST_PAIRS, _MOST_TRAINING_PAIRS, _WANTED_TRAINING_PAIRS = 16, 2000, 250
_TRAINING_DRAWS = 8
_MOST_PAIRS = 1_000_000
# Rounding errors are measured on so many datasets.
_MEASURED = 8
# Scores are cut off at these quantiles of their sizes, or at these fixed sizes.
_CUT_LEVELS, _CUTS = (0.8, 0.95, 0.99, 0.999), (1.0, 2.0, 3.0, 4.5, 6.0, 8.0)


class Pooled(NamedTuple):
    """This is a lower bound on on-average KL, with what it rests on."""

    lower: float
    # This is the mean of the terms. It falls short of the truth by the critic's error.
    estimate: float
    # These pairs could have shown no more than this, even with no noise.
    detectable_loss: float
    # Each pair has one term.
    terms: np.ndarray


class _Plan(NamedTuple):
    """A plan fixes everything about the bound, before any of its runs are made."""

    forecast: float
    # With no critic every score is 0.
    critic: Critic | None
    cut: float
    pairs: int
    draws: int


def bound_mean_kl(
    job: Job,
    draw: Callable[[int], Pair],
    errors: ErrorBudget,
    offered: Sequence[Critic] = (),
    *,
    fits_critics: bool = True,
) -> Pooled:
    """Choose a critic on some pairs, and bound the mean of KL(P_a‖P_b) on fresh ones.

    `draw` gives two stacks of so many datasets. The `offered` critics compete with those that are
    fitted here, if any are.

    Guarantee: finite-sample. `lower` exceeds the mean with at most the probability of `errors`,
    wherever the clock stops the runs.
    Assumes: the pairs are independent draws from one law. The runs on a and on b may depend on each
    other in any way, but each must have its own dataset's law.
    Source: the variational bound is that of Nguyen, Wainwright and Jordan (2010). Cutting off the
    scores gives the terms a known floor, and `mean_lower_bound` needs nothing more.
    """
    rate, runs = errors.spend(), planned_runs(job)
    affordable = _SHARE_FOR_TRAINING * runs / (2 * _WANTED_TRAINING_PAIRS)
    pilots = max(each for each in PILOT_COUNTS if each <= max(affordable, PILOT_COUNTS[1]))
    counts = [count for critic in offered for count in critic.draw_counts]
    runner = PairRunner(job, max([*counts, pilots if fits_critics else 1]))
    most_pairs = runner.most_pairs
    if job.budget.is_given and not job.budget.has_time_limit and job.runner.typical_program:
        most_pairs = _MOST_PAIRS
    with single_threaded_blas():
        before = job.budget.used
        training = _training_runs(job, runner, draw, _SHARE_FOR_TRAINING * runs)
        runs -= job.budget.used - before
        critics = _scored(job, training, offered, fits_critics)
        plans = _plans(critics, runs, most_pairs, margin_in_nats(rate))
        plan = max(plans, key=lambda each: each.forecast)
        terms = _terms(job, runner, draw, plan)
    if terms.size < _LEAST_PAIRS:
        raise _too_few(terms.size)
    lower = _lower_bound(terms, np.ones(terms.size), plan.cut, rate)
    # If the two sides shared no output, a critic could give each run the score that suits it.
    best = [(_term(cut, -cut), cut) for cut in _CUTS]
    count = np.array([terms.size])
    detectable = max(_lower_bound(np.array([term]), count, cut, rate) for term, cut in best)
    return Pooled(lower, float(terms.mean()), detectable, terms)


def _term(on_a: np.ndarray | float, on_b: np.ndarray | float) -> np.ndarray:
    return on_a - np.expm1(on_b)


def _depth(cut: float) -> float:
    """Return how far under 0 a term can be, if its scores lie within ±`cut`."""
    return cut + math.expm1(cut)


def _terms_of(scores: np.ndarray, cut: float) -> np.ndarray:
    """Turn scores of `both_sides` into terms by (pair, run)."""
    return _term(*np.split(np.nan_to_num(scores.clip(-cut, cut)), 2, axis=1))


def _lower_bound(terms: np.ndarray, counts: np.ndarray, cut: float, rate: float) -> float:
    raised = np.maximum(terms + _depth(cut), 0.0)
    return max(0.0, mean_lower_bound(raised, counts, error_rate=rate) - _depth(cut))


def _too_few(count: int) -> Inconclusive:
    return Inconclusive(
        f"{count:,} resampled datasets are too few for a bound, which takes {_LEAST_PAIRS:,}: "
        "raise --samples or --time"
    )


def _training_runs(
    job: Job, runner: PairRunner, draw: Callable[[int], Pair], runs: float
) -> PairedRuns:
    """Run the pairs on which critics are fitted and judged. The bound does not use them."""
    pilots, draws = runner.most_pilots, min(runner.most_pilots, _TRAINING_DRAWS)
    each = 2 * (pilots + draws)
    fitting = NUMBERS_IN_MEMORY // (each * job.runner.widest_structure.rows)
    count = int(min(runs / each, _MOST_TRAINING_PAIRS, runner.most_pairs / 6, max(fitting, 2)))
    if count < 2:
        raise _too_few(count)
    parts = list(_batches(job, runner, draw, count, pilots, draws, 0.25))
    rows = max(len(part.fresh) for part in parts)
    return PairedRuns(
        Pair(*(concatenate(*stacks) for stacks in zip(*(x.pairs for x in parts), strict=True))),
        np.concatenate([with_rows(part.pilots, rows) for part in parts], axis=2),
        np.concatenate([with_rows(part.fresh, rows) for part in parts], axis=2),
    )


def _batches(
    job: Job,
    runner: PairRunner,
    draw: Callable[[int], Pair],
    count: int,
    pilots: int,
    draws: int,
    time_share: float,
) -> Iterator[PairedRuns]:
    """Run about `count` pairs in batches of one size, so that a model is compiled once."""
    batches = math.ceil(count / runner.batch_for(pilots + draws))
    for number in range(batches):
        if number and job.budget.is_late(time_share):
            return
        yield runner.run(draw(count // batches), pilots, draws)


def _scored(
    job: Job, training: PairedRuns, offered: Sequence[Critic], fits_critics: bool
) -> Iterator[tuple[Critic, np.ndarray]]:
    """Yield each critic with its scores on the training runs."""
    for critic in offered:
        releases = both_sides(training.fresh[..., : critic.draw_counts[0]])
        yield critic, critic.scores(training.pairs, training.pilots, releases)
    if fits_critics:
        datasets = unstacked(training.pairs.take(slice(_MEASURED)).a)
        yield from fitted_critics(training, rounding_of(job.runner, *datasets))


def _plans(
    critics: Iterable[tuple[Critic, np.ndarray]], runs: int, most_pairs: int, margin: float
) -> Iterator[_Plan]:
    """Yield a plan for each critic and cut, with a forecast of its bound from `runs` runs."""
    yield _Plan(-math.inf, None, 1.0, min(runs // 2, most_pairs, _MOST_TRAINING_PAIRS), 1)
    for critic, scores in critics:
        sizes = np.abs(scores[np.isfinite(scores) & (scores != 0)])
        cuts = np.quantile(sizes, _CUT_LEVELS).clip(max=_CUTS[-1]) if sizes.size else sizes
        for cut in (*cuts, *_CUTS):
            terms = _terms_of(scores, cut)
            # Further runs on a pair remove only the variance that is within it.
            within = float(terms.var(axis=1, ddof=1).mean()) if terms.shape[1] > 1 else 0.0
            between = max(float(terms.var()) - within, 0.0)
            # The best of many forecasts is partly luck.
            mean = terms.mean() - terms.mean(axis=1).std() / math.sqrt(len(terms))
            for draws in critic.draw_counts:
                affordable = min(runs / (critic.pilots + draws), critic.most_scores / draws) / 2
                if (pairs := int(min(affordable, most_pairs))) >= _LEAST_PAIRS:
                    width = _width(between + within / draws, _depth(cut), pairs, margin)
                    yield _Plan(mean - width, critic, float(cut), pairs, draws)


def _width(variance: float, depth: float, pairs: int, margin: float) -> float:
    """Forecast how far a betting bound lies under the mean, for terms as low as −`depth`."""
    stake = min(0.99, depth * math.sqrt(2 * margin / (pairs * variance + 1e-300)))
    return stake * variance / (2 * depth) + margin * depth / (stake * pairs)


def _terms(job: Job, runner: PairRunner, draw: Callable[[int], Pair], plan: _Plan) -> np.ndarray:
    """Run fresh pairs, and return each one's mean term."""
    terms = [np.zeros(0)]
    pilots = plan.critic.pilots if plan.critic else 0
    for runs in _batches(job, runner, draw, plan.pairs, pilots, plan.draws, 1.0):
        scores = np.zeros((length(runs.pairs.a), 2 * plan.draws))
        if plan.critic:
            scores = plan.critic.scores(runs.pairs, runs.pilots, both_sides(runs.fresh))
        terms.append(_terms_of(scores, plan.cut).mean(axis=1))
    return np.concatenate(terms)

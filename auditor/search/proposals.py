"""Chooses, for one ordered pair, the events whose confirmed bounds are forecast to be highest.

Partitions are learned on the first half of the runs and judged on the second. The forecasts only
rank events, so no guarantee rests on them. A level of `caution` is the number of standard errors
that a forecast allows for luck in the search's own runs.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, rel_entr

from auditor.backends.runner import Runner
from auditor.core.events import Axis, Entry, Event, Feature, Linear, Nearness, cell_codes, positions
from auditor.core.releases import Structure, padded
from auditor.core.rounding import Rounding
from auditor.search.partitions import partitions
from auditor.spec.claims import Claim, EventClaim, VariationalClaim
from auditor.spec.datasets import Pair

# These are the levels of caution. The best of many events is partly luck, so the safe level allows
# for much, and the bold one for less. A coupling is precise but cannot see outputs that b never
# gives, so the rash level is for counts alone, and there a handful of hits is enough.
_SAFE, _BOLD, _RASH = 3.0, 1.5, 1.0
_FEW_CELLS = 100
# A curve may replace the ratios of so many bins or more, if their mean deviance is this small.
_LEAST_SMOOTHED, _MOST_MISFIT, _CLEAR_MISFIT = 8, 1.6, 16.0
# The nested events have about these probabilities on a.
_NESTED_CHANCES = np.array([0.001, 0.004, 0.016, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
# Scores are capped at these shares of the highest that the runs could confirm.
_CAPS = np.array([0.02, 0.05, 0.1, 0.14, 0.19, 0.25, 0.3, 0.36, 0.43, 0.55, 0.75, 1.0])


class ConfirmationPlan(NamedTuple):
    """This describes the confirmation that an event is being chosen for."""

    claim: Claim
    runs: float
    margin_in_nats: float
    methods: tuple[str, ...]


class Sample(NamedTuple):
    """A sample holds runs on a and b with the same noise and, for `trace`, b's replays on a."""

    on_a: np.ndarray
    on_b: np.ndarray
    replayed: np.ndarray | None = None
    weights: np.ndarray | None = None

    @classmethod
    def drawn(
        cls, runner: Runner, pair: Pair, seed: int, runs: int, *, is_traced: bool
    ) -> "Sample":
        on_a = runner.run(pair.a, seed, runs)
        if not is_traced:
            return cls(*padded([on_a, runner.run(pair.b, seed, runs)]))
        coupled = runner.couple(pair, seed, runs)
        on_a, on_b, replayed = padded([on_a, coupled.on_b, coupled.replayed])
        return cls(on_a, on_b, replayed, coupled.weights)


class Proposal(NamedTuple):
    """A proposal is a witness that is not yet confirmed, with a forecast of its bound."""

    forecast: float
    pair: Pair
    event: Event
    method: str
    # The event is to bound this divergence, which is the claim's own or a lower bound on it.
    measure: Claim
    # These events give the curve of ε against δ.
    nested_events: Event


class Tabulated(NamedTuple):
    """This holds a partition's cells, and each run's index among them.

    The index one past the last cell stands for all other outputs.
    """

    axes: tuple[Axis, ...]
    cells: np.ndarray
    on_a: np.ndarray
    on_b: np.ndarray
    replayed: np.ndarray | None

    def counts(self, cells: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(cells, weights, len(self.cells) + 1)[:-1]


class _Option(NamedTuple):
    """An option is a candidate event on one partition, judged at one level of caution."""

    caution: float
    forecast: float
    # The cells are ordered by falling likelihood ratio. The event gives the first ones these
    # scores.
    order: np.ndarray
    scores: np.ndarray
    method: str
    measure: Claim


def propose(
    pair: Pair, sample: Sample, rounding: Rounding, structure: Structure, plan: ConfirmationPlan
) -> list[Proposal]:
    """Return the best proposal at each level of caution: safe, rash and bold, in that order."""
    half = sample.on_a.shape[1] // 2
    candidates = partitions(sample.on_a[:, :half], sample.on_b[:, :half], rounding, structure)
    return best_of(candidates, pair, sample, plan)


def best_of(
    candidates: Iterable[tuple[Axis, ...]], pair: Pair, sample: Sample, plan: ConfirmationPlan
) -> list[Proposal]:
    """Choose as `propose` does, among partitions learned on the first half of the runs."""
    half = sample.on_a.shape[1] // 2
    best: dict[float, tuple[_Option, Tabulated]] = {}
    for axes in candidates:
        table = tabulate(axes, sample, half)
        if isinstance(plan.claim, EventClaim):
            options = _sets(table, sample.weights, half, plan.claim, plan)
        else:
            options = _score_functions(table, half, plan)
        for option in options:
            option = option._replace(
                forecast=option.forecast * (1 - _complexity_penalty(axes, option))
            )
            if (
                option.caution not in best
                or option.forecast > 1.001 * best[option.caution][0].forecast
            ):
                best[option.caution] = option, table
    return [_proposal(pair, *best.get(level, best[_SAFE])) for level in (_SAFE, _RASH, _BOLD)]


def rescored(proposal: Proposal, sample: Sample, plan: ConfirmationPlan) -> Proposal:
    """Learn a score function again on all of these runs, in the cells that it has."""
    runs = sample.on_a.shape[1]
    table = tabulate(proposal.event.axes, sample, runs)
    best = max(_score_functions(table, runs, plan), key=lambda option: option.forecast)
    return _proposal(proposal.pair, best, table)


def rankings_by_caution(results: Iterable[list[Proposal]]) -> list[list[Proposal]]:
    """Rank the results of `propose` on several pairs, best first, at each level of caution."""
    return [sorted(level, key=lambda each: -each.forecast) for level in zip(*results, strict=True)]


def tabulate(axes: tuple[Axis, ...], sample: Sample, half: int) -> Tabulated:
    """Find each run's cell. With several axes, only cells seen in the first `half` are listed."""
    sides = [side for side in sample[:3] if side is not None]
    if len(axes) == 1:
        cells, found = np.arange(axes[0].bin_count)[:, None], [axes[0].bins(side) for side in sides]
    else:
        bins = [np.array([axis.bins(side) for axis in axes]) for side in sides]
        codes = [cell_codes(side) for side in bins]
        known, first = np.unique(np.concatenate([c[:half] for c in codes[:2]]), return_index=True)
        cells = np.where(first < half, bins[0][:, first % half], bins[1][:, first % half]).T
        found = [positions(known, side) for side in codes]
    return Tabulated(axes, cells, found[0], found[1], found[2] if found[2:] else None)


def _proposal(pair: Pair, option: _Option, table: Tabulated) -> Proposal:
    cells = table.cells[option.order]
    event = Event(table.axes, cells[: option.scores.size], option.scores)
    hits = table.counts(table.on_a)[option.order]
    chances = (hits.cumsum() - hits / 2) / table.on_a.size
    levels = _NESTED_CHANCES.size - np.searchsorted(_NESTED_CHANCES, chances, "right")
    nested_events = Event(table.axes, cells[levels > 0], levels[levels > 0].astype(float))
    return Proposal(option.forecast, pair, event, option.method, option.measure, nested_events)


def _complexity_penalty(axes: tuple[Axis, ...], option: _Option) -> float:
    """Return the share of its forecast that an event loses for having many parts to read."""
    if len(axes) > 1:
        return 0.001 * math.log2(option.scores.size + 1)
    if not (_is_continuum(axes) and isinstance(option.measure, EventClaim)):
        return 0.0
    # Scattered slices of one statistic are mostly the lucky parts of a tail, and the whole tail
    # would get more runs.
    pieces = 1 + np.count_nonzero(np.diff(np.sort(option.order[: option.scores.size])) > 1)
    return min(0.02 * (pieces - 1), 0.06)


def _is_continuum(axes: tuple[Axis, ...]) -> bool:
    return len(axes) == 1 and not axes[0].atoms


def _sets(
    table: Tabulated,
    weights: np.ndarray | None,
    half: int,
    claim: EventClaim,
    plan: ConfirmationPlan,
) -> Iterator[_Option]:
    """Yield the best set of leading cells for each order, method and level of caution."""
    for order, first in _orders(table, weights, half):
        rank = np.full(len(table.cells) + 1, order.size)
        rank[order] = np.arange(order.size)

        def totals(
            ranks: np.ndarray, values: np.ndarray | None = None, size: int = order.size
        ) -> np.ndarray:
            return np.bincount(ranks, values, size + 1)[:-1].cumsum()

        ranks_a, ranks_b = rank[table.on_a[first:]], rank[table.on_b[first:]]
        hits_a, hits_b, runs = totals(ranks_a), totals(ranks_b), ranks_b.size
        options = []
        if "trace" in plan.methods and table.replayed is not None and weights is not None:
            ranks, w = np.maximum(ranks_b, rank[table.replayed[first:]]), weights[first:]
            strays = np.mean((ranks != ranks_b) | (w == 0))
            sums = totals(ranks, w), totals(ranks, w**2)
            overall = float(strays), float(w.var())
            for caution in (_SAFE, _BOLD):
                limits = _forecast_trace(hits_b, *sums, overall, runs, caution, plan)
                options.append((caution, "trace", limits))
        if "counts" in plan.methods or not options:
            hits = hits_a, hits_b, totals(np.maximum(ranks_a, ranks_b))
            for caution in (_SAFE, _BOLD, _RASH):
                options.append((caution, "counts", _forecast_counts(*hits, runs, caution, plan)))
        for caution, method, (p, q) in options:
            forecasts = claim._loss_of_event(p, q)
            if not forecasts.any():
                forecasts = _tie_breakers(hits_a, hits_b, runs)
            size = order.size if forecasts[-1] == forecasts.max() else 1 + int(forecasts.argmax())
            yield _Option(caution, float(forecasts.max()), order, np.ones(size), method, claim)


def _orders(
    table: Tabulated, weights: np.ndarray | None, half: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield orders of the cells that are worth trying, each with the first run to judge it on."""
    hits_a, hits_b = table.counts(table.on_a[:half]), table.counts(table.on_b[:half])
    seen = np.flatnonzero(hits_a + hits_b)
    if len(table.axes) == 1:
        rising = np.arange(1, len(table.cells) - 2)
        # A statistic with few fitted numbers cannot overfit much, so all runs can judge its tails.
        statistic = table.axes[0].statistic
        is_small = isinstance(statistic, Linear | Nearness) and 100 * statistic.rows.size < half
        first = 0 if isinstance(statistic, Entry | Feature) or is_small else half
        yield rising[::-1], first
        yield rising, first
    ratio = np.log((hits_a + 0.25) / (hits_b + 1)) - 0.5 / np.sqrt(hits_a + 0.25)
    yield seen[np.argsort(-ratio[seen], kind="stable")], half
    if table.replayed is not None and weights is not None:
        # A ranking of few cells cannot overfit much, so all runs can both rank and judge them.
        is_few = seen.size <= _FEW_CELLS and all(isinstance(a.statistic, Entry) for a in table.axes)
        is_few &= not _is_continuum(table.axes)
        runs = slice(None if is_few else half)
        cells, hits = table.on_b[runs], table.counts(table.on_b[runs]) + 1e-9
        kept = weights[runs] * (table.replayed[runs] == cells)
        mean = table.counts(cells, kept) / hits
        variance = np.maximum(table.counts(cells, kept**2) / hits - mean**2, 0)
        mean -= _BOLD * np.sqrt((variance + _SAFE * kept.var() / hits) / hits)
        yield seen[np.argsort(-mean[seen], kind="stable")], 0 if is_few else half


def _score_functions(table: Tabulated, half: int, plan: ConfirmationPlan) -> Iterator[_Option]:
    """Yield scores that are each cell's log ratio under various caps, since high ones cost runs."""
    learned_a, learned_b = table.counts(table.on_a[:half]), table.counts(table.on_b[:half])
    seen = np.flatnonzero(learned_a + learned_b)
    place = np.full(len(table.cells) + 1, seen.size)
    place[seen] = np.arange(seen.size)
    # If all the runs were learned from, they also choose the cap, which can hardly overfit.
    is_refit = half == table.on_a.size
    judged = slice(0 if is_refit else half, None)
    codes = place[table.on_a[judged]] * (seen.size + 1) + place[table.on_b[judged]]
    joint, hits = np.unique(codes, return_counts=True)
    (on_a, on_b), shares = np.divmod(joint, seen.size + 1), hits / codes.size
    errors = math.sqrt(2 * plan.margin_in_nats / plan.runs)
    if not is_refit:
        errors += _BOLD / math.sqrt(codes.size)
    unseen = plan.margin_in_nats / plan.runs
    highest = math.log(max(1 / unseen, 2.0))
    ratios = np.log((learned_a[seen] + 0.5) / (learned_b[seen] + 0.5))
    ratios[(learned_b[seen] == 0) & (learned_a[seen] >= 20)] = highest
    if _is_continuum(table.axes):
        ratios = _smoothed(ratios, table.axes[0].edges, seen, learned_a[seen], learned_b[seen])
    order = np.argsort(-ratios, kind="stable")
    # The ratios imply these shares of the runs, which in a tail are steadier than the counts.
    implied = (learned_a + learned_b)[seen] * expit([ratios, -ratios])
    implied /= implied.sum(axis=1, keepdims=True)

    def moments(f: np.ndarray, g: np.ndarray) -> tuple[tuple[float, float], tuple[float, float]]:
        if is_refit:
            return _moments(f[:-1], implied[0]), _moments(g[:-1], implied[1])
        return _moments(f[on_a], shares), _moments(g[on_b], shares)

    caps = highest * _CAPS
    limits = [*((-cap, cap) for cap in caps), *((-highest, cap) for cap in caps)]
    for (floor, cap), measure in itertools.product(limits, plan.claim._measures()):
        scores = np.append(ratios.clip(floor, cap), 0.0)
        f, g = measure._payoffs(scores)
        (mean_f, spread_f), (mean_g, spread_g) = moments(f, g)
        low, high = mean_f - errors * spread_f, mean_g + errors * spread_g + g.max() * unseen
        forecast = measure._loss_from_means(low, high, scores)
        if isinstance(measure, VariationalClaim):
            f, g = measure._gap_payoffs(scores)
            (mean_f, spread_f), (mean_g, spread_g) = moments(f, g)
            # No pairing of the runs gives less spread, though few runs may miss its rare causes.
            spread = max(_moments(f[on_a] - g[on_b], shares)[1], spread_g - spread_f)
            depth = mean_f - f.min() + g.max() - mean_g
            gap = mean_f - mean_g - errors * spread - 0.7 * unseen * depth
            forecast = max(forecast, measure._loss_from_gap(gap, scores))
        yield _Option(_SAFE, forecast, seen[order], scores[order], plan.methods[-1], measure)


def _smoothed(
    ratios: np.ndarray, edges: np.ndarray, bins: np.ndarray, hits_a: np.ndarray, hits_b: np.ndarray
) -> np.ndarray:
    """Replace the log ratios of a statistic's bins by a line or a parabola, if one fits them.

    The bins in a tail have few runs, and matter most to a Rényi divergence. A bin that clearly
    departs from the curve keeps its own ratio.
    """
    is_finite = (bins > 0) & (bins <= edges.size + 1)
    if is_finite.sum() < _LEAST_SMOOTHED or np.abs(edges).max() > 1e100:
        return ratios
    ends = np.concatenate([[2 * edges[0] - edges[1]], edges, [2 * edges[-1] - edges[-2]]])
    middles = (ends[:-1] / 2 + ends[1:] / 2)[bins[is_finite] - 1]
    places = (middles - middles.mean()) / np.ptp(middles)
    on_a, both = hits_a[is_finite], (hits_a + hits_b)[is_finite]
    for terms in (2, 3):
        powers, fitted = np.vander(places, terms), ratios[is_finite].clip(-3, 3)
        for _ in range(5):  # This is logistic regression, by reweighted least squares.
            chances = expit(fitted.clip(-15, 15))
            spread = np.sqrt(both * chances * (1 - chances))
            misfit = (on_a - both * chances) / spread
            solved = np.linalg.lstsq(powers * spread[:, None], spread * fitted + misfit)[0]
            fitted = powers @ solved
        expected = both * expit(fitted.clip(-15, 15))
        deviances = 2 * (rel_entr(on_a, expected) + rel_entr(both - on_a, both - expected))
        if deviances.mean() < _MOST_MISFIT:
            smoothed = ratios.copy()
            smoothed[is_finite] = np.where(deviances < _CLEAR_MISFIT, fitted, ratios[is_finite])
            return smoothed
    return ratios


def _moments(values: np.ndarray, shares: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation of values with these probabilities."""
    mean = float(values @ shares)
    return mean, math.sqrt((values - mean) ** 2 @ shares)


def _forecast_counts(
    hits_a: np.ndarray,
    hits_b: np.ndarray,
    hits_both: np.ndarray,
    runs: int,
    caution: float,
    plan: ConfirmationPlan,
) -> tuple[np.ndarray, np.ndarray]:
    """Forecast the limits on P_a and P_b that counting would give.

    The search's runs share their noise, so the ratio is known better than either count.
    """
    p, trials, only_b = _wilson(hits_a / runs, runs, -caution), hits_a + 1e-9, hits_b - hits_both
    q = p * _wilson(hits_both / trials, trials, caution) + (only_b + caution * only_b**0.5) / runs
    errors = math.sqrt(2 * plan.margin_in_nats)
    return _wilson(p, plan.runs, -errors), _wilson(np.minimum(q, 1), plan.runs, errors)


def _forecast_trace(
    hits_b: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
    overall: tuple[float, float],
    runs: int,
    caution: float,
    plan: ConfirmationPlan,
) -> tuple[np.ndarray, np.ndarray]:
    """Forecast the limits on P_a and P_b that the coupling's weights would give.

    A few weights can agree by luck. So `overall` holds, from all the runs, the share whose replay
    strays from its cell or has no weight, and the variance of the weights.
    """
    strays, variance = overall
    with np.errstate(all="ignore"):
        mean, later = total / hits_b, hits_b * plan.runs / runs
        spread = np.sqrt(
            np.maximum(squares / hits_b / mean**2 - 1, 0) + min(variance, 1) * caution / hits_b
        )
        errors = caution / np.sqrt(hits_b) + np.sqrt(2 * plan.margin_in_nats / later)
        unseen = min(1.0, 20 * strays) * caution / hits_b + plan.margin_in_nats / later
        q = _wilson(hits_b / runs, runs, -caution)
        return q * mean * np.maximum(1 - spread * errors, 0) / (1 + unseen), q


def _tie_breakers(hits_a: np.ndarray, hits_b: np.ndarray, runs: int) -> np.ndarray:
    """Rank events whose forecasts are all 0: by the clearest difference, then by frequency.

    The values are tiny, so that they do not compete with a real forecast.
    """
    share = (hits_a + hits_b + 1) / (2 * runs + 2)
    spread = np.sqrt(share * (1 - share))
    return 1e-9 * (np.maximum(hits_a - hits_b, 0) / runs / spread + 1e-3 * spread)


def _wilson(share: np.ndarray, runs: float | np.ndarray, errors: float) -> np.ndarray:
    """Return Wilson's limit on a probability, this many standard errors above it or below."""
    pull = errors**2 / runs
    width = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return ((share + pull / 2 + math.copysign(1, errors) * width) / (1 + pull)).clip(0, 1)

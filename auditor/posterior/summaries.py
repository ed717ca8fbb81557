"""Bounds the loss of a mean or a quantile of many posterior draws, from the law of one draw.

The post-processing function is called on trial draws, to find which entries of its result are a
mean or a quantile of some linear function of a draw. The law of a mean is then a convolution, and
that of a quantile is the law of an order statistic.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from scipy.special import betaincinv, ndtr

from auditor.backends.single import flattened
from auditor.core import releases
from auditor.errors import Inconclusive
from auditor.population import width_of
from auditor.posterior.channels import Channel
from auditor.posterior.nodes import NodeMasses
from auditor.spec.claims import Claim, KLPrivacy
from auditor.stats.divergences import log_total, normalised
from auditor.stats.intervals import Bounds, jackknife

Law = tuple[np.ndarray, np.ndarray]
_NOTHING: Law = np.zeros(1), np.zeros(1)

# The trial draws have each of these centres and spreads, so that a clip or a rounding shows.
_TRIALS = ((0.0, 1.0), (0.5, 0.1), (-3.0, 1e-3), (1e4, 1e3), (-1e6, 1e6), (0.0, 1e-6))
# Rounding a draw to bins this many standard deviations wide loses a share of their square over 6.
_QUICK_BIN, _CAREFUL_BIN, _WIDEST = 1 / 4, 1 / 12, 48
_LEAST_MASS = 1e-12
_MOST_CELLS, _NORMAL_SCORES = 64, np.linspace(-7, 7, 281)
# From this many draws on, one direction of several means holds nearly all that they show.
_NEARLY_NORMAL = 100
_CHECKS = 24

_TIES = (
    "the published quantile is of a value that has ties, whose law is not computed. Audit the "
    "draws themselves, which lose at least as much"
)
_PARTLY_READ = (
    "the bound is that of the means, or of one quantile, among the published numbers. All of them "
    "together may lose more"
)


class _Entries(NamedTuple):
    """Each entry is a statistic of `offset + draw @ slopes`, or is not understood."""

    offset: np.ndarray
    slopes: np.ndarray
    is_mean: np.ndarray
    # A quantile has this place among the sorted draws, from 0. Any other entry has NaN.
    rank: np.ndarray

    def of(self, draws: np.ndarray) -> np.ndarray:
        values = self.offset + draws @ self.slopes
        found = np.where(self.is_mean, values.mean(axis=0), np.nan)
        for entry in np.flatnonzero(self.rank >= 0):
            found[entry] = np.quantile(values[:, entry], self.rank[entry] / (len(draws) - 1))
        return found


def summary_of(function: Callable[[Any], Any], template: Any, draws: int) -> "Summary | None":
    """Return the channel of a function of so many draws, or None if no entry of it is understood.

    Assumes: an entry that is a mean or a quantile on every trial, and on draws from the posteriors
    that are compared, is one everywhere.
    """
    floats = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, float) if hasattr(x, "dtype") else x, template
    )
    width, rng = width_of(template), np.random.default_rng(0)

    def call(rows: np.ndarray) -> np.ndarray:
        return flattened(releases.split(_applied(function, floats, rows))[1])

    trials = [centre + spread * rng.normal(size=(draws, width)) for centre, spread in _TRIALS]
    try:
        with np.errstate(all="ignore"):
            corners = np.eye(width + 1, width, -1)
            offset, *units = (call(np.tile(row, (draws, 1))) for row in corners)
            results = np.array([call(trial) for trial in trials])
            example = _applied(function, template, np.ones((draws, width)))
    except Exception:  # The model is then run with every draw, which says what is wrong.
        return None
    slopes = np.nan_to_num(np.array(units) - offset, posinf=0, neginf=0)
    values, places = offset + trials[0] @ slopes, np.arange(draws)
    ordered = zip(results[0], np.sort(values.T), strict=True)
    rank = np.array([np.interp(result, own, places) for result, own in ordered])
    rank = np.where(np.isclose(rank, rank.round(), 0, 1e-6), rank.round(), rank)
    reads = (slopes != 0).any(axis=0)

    def holds(guess: _Entries) -> np.ndarray:
        each = (_agree(guess, *both) for both in zip(trials, results, strict=True))
        return reads & np.all(list(each), axis=0)

    is_mean = holds(_Entries(offset, slopes, reads, rank * np.nan))
    is_quantile = holds(_Entries(offset, slopes, reads & False, rank)) & ~is_mean
    if not (is_mean | is_quantile).any():
        return None
    entries = _Entries(offset, slopes, is_mean, np.where(is_quantile, rank, np.nan))
    return Summary(function, template, draws, entries, example)


def _applied(function: Callable[[Any], Any], template: Any, rows: np.ndarray) -> Any:
    leaves, tree = jax.tree.flatten(releases.rebuilt(template, rows))
    each = [leaf if isinstance(leaf, np.ndarray) else [leaf] * len(rows) for leaf in leaves]
    return function([jax.tree.unflatten(tree, draw) for draw in zip(*each, strict=True)])


def _agree(entries: _Entries, draws: np.ndarray, result: np.ndarray) -> np.ndarray:
    values = entries.offset + draws @ entries.slopes
    size = np.abs(entries.offset) + np.abs(draws).max(axis=0) @ np.abs(entries.slopes)
    return np.abs(entries.of(draws) - result) <= 1e-6 * values.std(axis=0) + 1e-11 * size


class Summary(Channel):
    """This applies a function, some of whose entries are understood, to independent draws."""

    name = "the published statistic of the draws"

    def __init__(
        self, function: Any, inner: Any, draws: int, entries: _Entries, example: Any
    ) -> None:
        self._function, self._inner, self.draws, self._entries = function, inner, draws, entries
        self.structure, self.template = releases.split(example)[0], releases.template_of(example)
        self._is_read = entries.is_mean | (entries.rank >= 0)
        self._is_whole = self._is_read.size == 1 or (
            entries.is_mean.all() and draws >= _NEARLY_NORMAL
        )
        self.notes = () if self._is_whole else (_PARTLY_READ,)
        self.cost = draws * (len(entries.slopes) + 4) * (1 if self._is_read.all() else 200)
        self.pair_work = 80_000 * (int(entries.is_mean.any()) + int((entries.rank >= 0).sum()))
        self._calls = 0

    def detectable_loss(self, claim: Claim, repeats: int, *, is_careful: bool) -> float:
        return math.inf

    def simulated(
        self, inputs: np.ndarray, log_mass: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        make = self._entries.of if self._is_read.all() else self._called
        return np.array([make(self._sample(inputs, log_mass, rng)) for _ in range(count)])

    def loss(
        self,
        laws: NodeMasses,
        inputs: np.ndarray,
        claim: Claim,
        repeats: int,
        error_rate: float | None,
        rng: np.random.Generator,
    ) -> Bounds:
        """Compute the law of the means, and of each quantile, and keep the highest loss.

        Guarantee: asymptotic in the number of nodes. The jackknife removes the bias of noisy ones.
        """
        self._check(laws, inputs)
        entries, width = self._entries, _CAREFUL_BIN if laws.are_careful else _QUICK_BIN
        values = np.nan_to_num(entries.offset + inputs @ entries.slopes).clip(-1e100, 1e100)
        least = 4 if inputs.shape[-1] == 1 and not laws.are_draws else 30
        # Each reading has a law, the values that it takes, and a share by which it may be off.
        readings: list[tuple[Callable[..., Law], np.ndarray, float]] = []
        has_atoms = np.array([_has_atoms(x, laws.log_p[0]) for x in np.moveaxis(values, -1, 0)])
        apart = np.flatnonzero(entries.is_mean & has_atoms)[:, None]
        for group in filter(len, (np.flatnonzero(entries.is_mean & ~has_atoms), *apart)):
            law: Callable[..., Law] = partial(_law_of_means, k=self.draws, width=width)
            readings.append((law, values[..., group], 0.0))
        for entry in np.flatnonzero(entries.rank >= 0):
            rank = float(entries.rank[entry])
            if not has_atoms[entry]:
                # A quantile between two draws is taken for one of fractional rank.
                doubt = 2 / self.draws if rank % 1 else 0.0
                law = partial(_law_of_quantile, k=self.draws, rank=rank, least=least)
                readings.append((law, values[..., [entry]], doubt))
        if not readings:
            raise Inconclusive(_TIES)
        rate, found = error_rate and error_rate / len(readings), []
        for law, own, doubt in readings:
            lower, estimate = _jackknifed(law, own, laws, claim, repeats, rate)
            found.append([(1 - doubt) * lower, estimate, (1 + doubt + width**2 / 3) * estimate])
        bounds = Bounds(*np.max(found, axis=0))
        is_known = self._is_whole and len(readings) == 1 and isinstance(claim, KLPrivacy)
        if is_known and not error_rate:
            return bounds
        return bounds._replace(upper=np.full(laws.offset.size, np.inf))

    def _called(self, rows: np.ndarray) -> np.ndarray:
        return flattened(releases.split(_applied(self._function, self._inner, rows))[1])

    def _sample(self, inputs: np.ndarray, log_mass: np.ndarray, rng: Any) -> np.ndarray:
        order = np.argsort(inputs[:, 0])  # Two posteriors with one seed then give close draws.
        totals = np.exp(log_mass[order]).cumsum()
        return inputs[order[np.searchsorted(totals, totals[-1] * rng.random(self.draws))]]

    def _check(self, laws: NodeMasses, inputs: np.ndarray) -> None:
        """Try the reading on draws from both posteriors, for a witness and for some others."""
        self._calls += 1
        if self._calls > _CHECKS and not laws.are_careful:
            return
        rng = np.random.default_rng(0)
        for side in laws[:2]:
            rows = self._sample(inputs.reshape(-1, inputs.shape[-1]), np.ravel(side[0]), rng)
            if not _agree(self._entries, rows, self._called(rows))[self._is_read].all():
                raise Inconclusive(
                    "the published function is a mean or a quantile of some draws, but not of this "
                    "posterior's. Publish the plain statistic, which loses at least as much"
                )


def _jackknifed(
    law: Callable[..., Law],
    values: np.ndarray,
    laws: NodeMasses,
    claim: Claim,
    repeats: int,
    error_rate: float | None,
) -> np.ndarray:
    """Return the lower limit and the estimate of each pair's loss, under one reading."""
    replicates = np.arange(len(values))

    def loss(row: int, kept: np.ndarray) -> float:
        log_p, log_q = (normalised(side[row, kept].ravel()) for side in (laws.log_p, laws.log_q))
        is_live = np.fmax(log_p, log_q) > -37
        own = values[kept].reshape(is_live.size, -1)[is_live]
        return float(claim._loss_of_draws(*law(own, *np.exp([log_p, log_q])[:, is_live]), repeats))

    found = []
    # Where the error itself is not wanted, two halves show the bias as well as more parts would.
    parts = replicates if error_rate else replicates * 2 // replicates.size
    for row in range(laws.offset.size):
        whole = unbiased = loss(row, replicates)
        width = 0.0
        if error_rate or laws.are_draws or values.shape[-1] > 1:
            others = [loss(row, replicates[parts != part]) for part in np.unique(parts)]
            unbiased, error = map(float, jackknife(np.array(whole), np.array(others)))
            width = error * laws.standard_errors(error_rate) if error_rate else 0.0
        estimate = unbiased if claim._is_smooth else whole
        found.append((min(estimate, whole) - width if error_rate else estimate, estimate))
    return np.transpose(found)


def _has_atoms(values: np.ndarray, log_mass: np.ndarray) -> bool:
    """Tell whether half of the replicates share a likely value, which a density would not give."""
    each = [np.unique(own[mass > -20]) for own, mass in zip(values, log_mass, strict=True)]
    return bool(np.unique(np.concatenate(each), return_counts=True)[1].max() > len(values) / 2)


def _law_of_means(values: np.ndarray, p: np.ndarray, q: np.ndarray, k: int, width: float) -> Law:
    """Return the laws of the sum of k draws, along the direction in which the means differ.

    The law on b is tilted to have the mean of that on a before it is convolved, so that its far
    tail keeps its precision (Cramér 1938).
    """
    offsets = values - p @ values
    spreads = np.sqrt(p @ offsets**2)
    standard = offsets[:, spreads > 0] / spreads[spreads > 0]
    covariance = standard.T * p @ standard + 1e-9 * np.eye(standard.shape[1])
    scores = standard @ np.linalg.solve(covariance, -q @ standard)
    if not (spread := math.sqrt(p @ scores**2)) > 0:
        return _NOTHING
    places = _aligned((scores / spread).clip(-_WIDEST, _WIDEST) / width)
    below = np.floor(places).astype(int)
    bins = np.arange(below.min(), below.max() + 2)
    on_a, on_b = (
        np.bincount(below - bins[0], mass * (1 + below - places), bins.size)
        + np.bincount(below - bins[0] + 1, mass * (places - below), bins.size)
        for mass in (p, q)
    )
    with np.errstate(divide="ignore"):
        log_b, tilt = np.log(on_b), 0.0
    for _ in range(30):
        tilted = np.exp(normalised(log_b + tilt * bins))
        mean = tilted @ bins
        variance = tilted @ (bins - mean) ** 2 + 1e-9
        move = (mean - on_a @ bins) / math.sqrt(variance)
        if abs(move) * math.sqrt(k) < 0.1:
            break
        tilt -= np.clip(move, -1, 1) / math.sqrt(max(variance, 0.25))
    total = float(log_total(log_b + tilt * bins))
    centre, deviation = (
        round(k * (on_a @ bins)),
        math.sqrt(k * (p @ (places - p @ places) ** 2 + 1)),
    )
    size = scipy.fft.next_fast_len(int(18 * deviation) + 2 * bins.size, real=True)
    wrapped = np.zeros((2, size))
    wrapped[:, bins] = on_a, np.exp(log_b + tilt * bins - total)
    waves = scipy.fft.rfft(wrapped)
    is_kept = np.abs(waves) > math.exp(-45 / k)
    powers = np.zeros(waves.shape, complex)
    powers[is_kept] = waves[is_kept] ** k
    sums = scipy.fft.irfft(powers, size)
    is_seen = (sums > _LEAST_MASS).all(axis=0)
    log_p, log_q = np.log(sums[:, is_seen])
    totals = centre + (np.flatnonzero(is_seen) - centre + size // 2) % size - size // 2
    return _with_rest(log_p, log_q + k * total - tilt * totals)


def _aligned(places: np.ndarray) -> np.ndarray:
    """Put equally spaced values on whole bins, where rounding them would show more than the sum."""
    distinct = np.unique(places.round(9))
    step = np.diff(distinct).min(initial=np.inf)
    steps = (places - distinct[np.abs(distinct).argmin()]) / step
    is_lattice = step > 0.1 and np.allclose(steps, steps.round(), 0, 1e-5)
    return steps.round() if is_lattice else places


def _law_of_quantile(
    values: np.ndarray, p: np.ndarray, q: np.ndarray, k: int, rank: float, least: int
) -> Law:
    """Return the laws of an order statistic of k draws, on the scale of its level under a.

    On that scale it has a beta distribution (David and Nagaraja 2003). The level under b is
    interpolated over cells of at least `least` nodes.
    """
    order = np.argsort(values[:, 0])
    step = max(least, order.size // _MOST_CELLS)
    cuts = np.arange(step, order.size - step + 1, step) - 1
    on_a, on_b = (np.concatenate([[0], mass[order].cumsum()[cuts], [1]]) for mass in (p, q))
    edges = betaincinv(rank + 1, k - rank, ndtr(_NORMAL_SCORES))
    log_p = np.log(np.diff(ndtr(_NORMAL_SCORES)))
    levels = [np.clip(x, 1e-300, 1 - 1e-16) for x in (edges, np.interp(edges, on_a, on_b))]
    middles = [(x[1:] + x[:-1]) / 2 for x in levels]
    heights = [
        rank * np.log(middle) + (k - 1 - rank) * np.log1p(-middle) + np.log(np.diff(x) + 1e-300)
        for middle, x in zip(middles, levels, strict=True)
    ]
    is_seen = (np.diff(levels) > 1e-13).all(axis=0)
    return _with_rest(log_p[is_seen], (log_p + heights[1] - heights[0])[is_seen])


def _with_rest(log_p: np.ndarray, log_q: np.ndarray) -> Law:
    """Add a cell for all other outputs, which shows no loss of its own."""
    with np.errstate(over="ignore"):
        rest_p, rest_q = (max(1 - np.exp(side).sum(), _LEAST_MASS) for side in (log_p, log_q))
    return np.append(log_p, math.log(rest_p)), np.append(log_q, math.log(max(rest_p, rest_q)))

"""Bounds on-average KL from above, and supplies a critic, where a program shows its noise's law."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit

from auditor.average.critics import LogRatioCritic, fresh_keys
from auditor.average.paired_runs import planned_runs
from auditor.backends.threads import parallel_map_after_first
from auditor.core.error_budget import ErrorBudget
from auditor.job import Job
from auditor.program.densities import Density, densities_of, log_ratios, log_ratios_at
from auditor.program.interpreter import NO_DERIVATIVE, compiled
from auditor.spec.datasets import Pair, columns
from auditor.stats.intervals import mean_interval

# By default, the upper limit takes at most so much arithmetic, and so many pairs. The lower one
# may take twice as many, since a finite-sample bound needs more.
_MOST_WORK, _MOST_PAIRS = 15_000_000_000, 100_000
_WORK_IN_A_BATCH, _PAIRS_DRAWN_AT_ONCE = 2**27, 8192
_SHARE_OF_RUNS, _LEAST_PAIRS, _FIRST_PAIRS = 0.3, 256, 2048
_SHARED_DRAWS = 4
# With no budget given, the upper limit is brought within this share of its estimate.
_WIDTH = 0.035
# The two means may be this share of the loss apart, and their middle still count as unbiased.
_MOST_MISSED = 0.15


class Ceiling(NamedTuple):
    """This is an upper limit on on-average KL, with the density that it comes from."""

    upper: float
    # This is the mean that is bounded.
    estimate: float
    density: Density
    # The release alone gives nearly the same log ratios, so the two limits close in on one mean.
    is_tight: bool


def bound_mean_kl_above(
    job: Job, draw: Callable[[int], Pair], errors: ErrorBudget
) -> Ceiling | None:
    """Bound the mean of KL(P_a‖P_b) from above, or return None if no density gives a finite limit.

    Each pair gives one term: the log ratio ℓ on a's run, plus 2·σ(−ℓ) on it and −2·σ(ℓ) on b's run.
    Those two have equal means, and on common noise they cancel ℓ to first order.

    Guarantee: asymptotic, as Student's interval on independent terms is.
    Assumes: trusted densities, and that `draw` gives independent pairs.
    Source: the data processing inequality, as in `log_ratios`.
    """
    program, allowed = job.runner.typical_program, int(_SHARE_OF_RUNS * planned_runs(job) / 2)
    if program is None or allowed < 4 * _LEAST_PAIRS:
        return None
    before = job.budget.used
    pilots: dict[Density, np.ndarray] = {}
    for density in densities_of(program):
        with suppress(*NO_DERIVATIVE):
            pilots[density] = _terms(job, density, draw, min(_FIRST_PAIRS, allowed // 3) // 4)
        if density.is_of_release:
            break
    finite = {density: terms for density, terms in pilots.items() if np.isfinite(terms).all()}
    if not finite:
        return None
    density = min(finite, key=lambda each: finite[each].mean())
    is_tight = density.reads_release and _is_read(job, density, draw, allowed // 8)
    allowed -= (job.budget.used - before) // 2
    rate = errors.take(1 / 2, "the upper limit").spend()
    if not job.budget.is_given:
        first = _terms(job, density, draw, min(_FIRST_PAIRS, _affordable(density) // 4))
        _, mean, top = mean_interval(first, error_rate=rate)
        wanted = first.size * ((top - mean) / (_WIDTH * mean)) ** 2 if mean > 0 else 0.0
        allowed = int(min(allowed, _affordable(density), max(np.nan_to_num(wanted), _FIRST_PAIRS)))
    terms = _terms(job, density, draw, min(allowed, 5 * _affordable(density)))
    if terms.size < _LEAST_PAIRS or not np.isfinite(terms).all():
        return None
    _, mean, upper = mean_interval(terms, error_rate=rate)
    return Ceiling(upper, mean, density, is_tight)


def _is_read(job: Job, density: Density, draw: Callable[[int], Pair], most: int) -> bool:
    """Tell whether the critic finds the log ratios. It misses about half its mean square error."""
    rng, size, known, guessed = np.random.default_rng(job.fresh_seed()), _batch(density), [], []
    for _ in range(max(min(_FIRST_PAIRS, _affordable(density) // 16, most) // size, 1)):
        job.spend(2 * size)
        a, b = map(columns, draw(size))
        ratios, entries = _ratios(density)(a, b, fresh_keys(rng, size))
        known.append(ratios)
        repeated = np.tile(
            entries, (1, _draws(density), 1)
        )  # This is the shape that it is used on.
        guessed.append(_critic(density)(a, b, repeated, fresh_keys(rng, size))[:, :2])
    errors = np.array(known) - np.nan_to_num(guessed)
    return bool(np.mean(errors**2) <= _MOST_MISSED * np.mean(np.square(known)))


def critics_of(job: Job, ceiling: Ceiling | None) -> list[LogRatioCritic]:
    """Make the critic that reads the noise back from the release, if a density allows that."""
    program = job.runner.typical_program
    densities = [ceiling.density] if ceiling else densities_of(program)[:1] if program else []
    rng = np.random.default_rng(job.fresh_seed())
    return [
        LogRatioCritic(
            _critic(density), rng, 4 * draws * _affordable(density), _batch(density), (draws,)
        )
        for density in densities
        if density.reads_release and (draws := _draws(density))
    ]


def _affordable(density: Density) -> int:
    """Count the pairs that fit the work. Each has two releases, and two densities at each."""
    return int(np.clip(_MOST_WORK // (4 * density.work), _LEAST_PAIRS, _MOST_PAIRS))


def _draws(density: Density) -> int:
    """Choose the runs on each dataset. Several pay where most of the work is the dataset's own."""
    return _SHARED_DRAWS if _SHARED_DRAWS * density.work_again < density.work else 1


def _batch(density: Density) -> int:
    return 2 ** int(np.clip(math.log2(_WORK_IN_A_BATCH / (4 * density.work)), 2, 8))


def _terms(job: Job, density: Density, draw: Callable[[int], Pair], count: int) -> np.ndarray:
    """Compute the terms of about `count` fresh pairs, or of fewer if the time runs short."""
    size = _batch(density)

    def batches() -> Any:
        whole = max(count // size, 1) * size
        for start in range(0, whole, _PAIRS_DRAWN_AT_ONCE):
            drawn = min(_PAIRS_DRAWN_AT_ONCE, whole - start)
            pairs, keys = draw(drawn), fresh_keys(np.random.default_rng(job.fresh_seed()), drawn)
            for at in range(0, drawn, size):
                if start + at and job.budget.is_late(0.4):
                    return
                job.pairs_tried += size
                job.spend(2 * size)
                yield (*map(columns, pairs.take(slice(at, at + size))), keys[at : at + size])

    def of_batch(*arguments: Any) -> np.ndarray:
        return np.asarray(_ratios(density)(*arguments)[0])

    on_a, on_b = np.concatenate([*parallel_map_after_first(of_batch, batches(), job.jobs)]).T
    return on_a + 2 * (expit(-on_a) - expit(on_b))


@lru_cache(maxsize=8)
def _ratios(density: Density) -> Callable[..., Any]:
    return compiled(jax.vmap(partial(log_ratios, density)), quick_compile=True)


@lru_cache(maxsize=8)
def _critic(density: Density) -> Callable[[Sequence[Any], Sequence[Any], Any, Any], Any]:
    return compiled(jax.vmap(partial(log_ratios_at, density)), quick_compile=True)

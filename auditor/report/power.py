"""Forecasts how large a leak a passing audit would have caught, or says why it cannot.

An audit sees only a share of a mechanism's loss. A forecast needs evidence that the share is large,
since a mechanism that shows a third of its loss passes at nearly three times its claim.
"""

import math
from dataclasses import replace
from decimal import ROUND_CEILING
from typing import NamedTuple

import numpy as np

from auditor.options import ONE_RUN, SCORES
from auditor.report.losses import format_bound, is_growing
from auditor.report.model import Result
from auditor.spec.claims import Scale
from auditor.spec.claims.base import claim_of, symbol_of

_SHOWS_LITTLE = "this pass shows little: "
RARE_LEAKS = "even on the worst pairs, a leak that shows in under"
_MORE_RUNS = "Raise --samples or --time"
_USE_SITES = (
    "Noise from numpyro.sample or jax.random, in a @mechanism, can often be measured in full"
)
# Past these multiples of the claim, a forecast needs more runs, or is of no use.
_WEAK, _USELESS = 1.2, 4.0
# A bound lies about 6 standard errors below its estimate. Half as much again covers the luck of
# this audit and of the next.
_ALLOWANCE = 1.5
# Runs find the best common event of a release with at most this many numbers.
_MOST_NUMBERS = 4
# A search needs this many hits to place an event well, and allows for this many standard errors.
_HITS_TO_PLACE, _SEARCH_ERRORS = 100, 2.5
# Gaussian noise is ruled out if it would have given this many times the bound that was found.
_RULED_OUT = 1.2


class Resolution(NamedTuple):
    """A resolution says how rare an event, and how large a loss, a sampled bound could detect."""

    # Each dataset of a pair had this many runs to choose the event, and to confirm it.
    search_runs: int
    confirming_runs: float
    # A bound needed this much log wealth, as in `stats.betting`.
    margin_in_nats: float
    # The release holds this many numbers.
    numbers: int
    # This is the highest log importance weight of a replayed run, if the weights level off.
    ceiling: float | None


class _Calibration(NamedTuple):
    """A calibration says how far a kind of search is trusted to find the worst pair and event."""

    # The audit must have seen at least this share of the claimed loss.
    least_share: float
    # Another audit is assumed to see at least share ** exponent / margin of the loss.
    exponent: int
    margin: float


_COMPUTED, _INTEGRATED = _Calibration(0.3, 1, 1.02), _Calibration(0.3, 1, 1.05)
_SAMPLED = _Calibration(0.75, 3, 1.05)


class _NoForecast(Exception):
    """No detectable loss can be forecast. The message says why, and what would help."""


def with_power(result: Result, resolution: Resolution | None, *, is_whole: bool) -> Result:
    """Give a pass its `detectable` loss, or else a note on why it shows little.

    `is_whole` says that an exact result is all of its pair's loss, and not just a bound on it.

    Guarantee: none, since it is a forecast. `auditor.audits.power` measures that a mechanism whose
    noise is cut until it has this loss is caught in at least 9 audits of 10.
    Assumes: the claim is about tight, so that what the audit did not see of it is loss that it
    cannot see, and a mechanism with less noise would show the same share of its loss.
    """
    try:
        return replace(result, detectable=_forecast(result, resolution, is_whole))
    except _NoForecast as reason:
        return replace(result, notes=[*result.notes, f"{_SHOWS_LITTLE}{reason}"])


def is_about_power(note: str) -> bool:
    return note.startswith(_SHOWS_LITTLE)


def describe_power(result: Result) -> str:
    if result.detectable is None:
        unknown = f"{_SHOWS_LITTLE}it is not known how large a leak would have been caught"
        return next(filter(is_about_power, result.notes), unknown)
    least = format_bound(result.detectable, result.claimed, ROUND_CEILING)
    text = (
        f"with the noise cut, a true {symbol_of(result.claim.notion)} of {least} or more would "
        "have been caught in at least 9 audits of 10"
    )
    error = (result.estimate or 0.0) - result.lower
    is_weak = result.detectable > _WEAK * result.claimed and error > 0.03 * result.claimed
    return f"{text}. {_MORE_RUNS} to catch less" if is_weak else text


def _forecast(result: Result, resolution: Resolution | None, is_whole: bool) -> float:
    if result.method == SCORES:
        raise _NoForecast("the scores are one attack, which can fail even where there is no noise")
    if result.method == ONE_RUN:
        raise _NoForecast(
            "one run tries one attack, which can fail even on a mechanism with no noise. If the "
            "mechanism can be run many times, leave out --method one-run"
        )
    if is_growing(result.notes):
        raise _NoForecast(
            "the loss was still growing where the audit stopped, and may have no bound"
        )
    if result.scope == "population":
        return _of_population(result)
    if result.guarantee == "exact":
        return _of_exact(result, is_whole)
    if result.guarantee == "asymptotic":
        return _of_posterior(result)
    return _of_runs(result, resolution)


def _of_exact(result: Result, is_whole: bool) -> float:
    if result.witness and "or_near" in result.witness.event:
        # Half the range of a posterior's log ratio is at least half of its loss.
        return max(_least_detectable(result, _INTEGRATED), 2 * _INTEGRATED.margin * result.claimed)
    if result.upper is not None and claim_of(result.claim)._is_refuted_by(result.upper):
        raise _NoForecast("rounding error leaves room for a loss above the claim")
    if not is_whole:
        raise _NoForecast(
            "only a lower bound on each pair's loss could be computed, and the loss itself may be "
            "far higher"
        )
    return _least_detectable(result, _COMPUTED)


def _of_posterior(result: Result) -> float:
    # Only an integral over all values, or the highest density ratio, has an upper limit.
    if not (result.witness and result.witness.get("interval")):
        raise _NoForecast(
            "the posteriors were compared only on their likely values, and a loss in their tails, "
            "or behind a hidden latent, may be far higher. A claim of KLPrivacy on a release of "
            "every latent is measured in full"
        )
    return _least_detectable(result, _INTEGRATED, most=result.witness.interval[1])


def _of_population(result: Result) -> float:
    if result.method in ("trace", "counts") or result.upper is None:
        raise _NoForecast(
            "each resampled pair's loss was only bounded from below, so much of it may be unseen"
        )
    if result.guarantee == "exact":
        raise _NoForecast("rounding error leaves room for a loss above the claim")
    if "failure_probability" in result.claim:
        raise _NoForecast(
            "a leak of any size is missed if it is on only a few more pairs than the claim exempts"
        )
    # Every pair is measured in full, so only the relative error of their mean matters.
    least = result.lower - (_ALLOWANCE - 1) * (_estimate(result) - result.lower)
    if least * _USELESS <= _estimate(result):
        raise _NoForecast(f"too few datasets were resampled to pin down the mean. {_MORE_RUNS}")
    return _INTEGRATED.margin * max(result.claimed * _estimate(result) / least, result.upper)


def _of_runs(result: Result, resolution: Resolution | None) -> float:
    claim, witness = claim_of(result.claim), result.witness
    distance, is_of_odds = claim._distance, claim._scale is Scale.LOG_ODDS
    if resolution and resolution.ceiling is not None and is_of_odds:
        return _least_detectable(result, _SAMPLED, most=resolution.ceiling)
    if resolution is None or witness is None or witness.keys() & {"tilt", "paved"}:
        raise _NoForecast(
            "its bound comes from one chosen event, and nothing shows how much more of the loss "
            "lies in others"
        )
    has_delta = distance._delta * resolution.search_runs >= _HITS_TO_PLACE
    counts_tails = not (distance._is_mean or has_delta)
    advice = f". {_USE_SITES}" if result.method == "counts" else ""
    # The tails of one number can level off while those of the others add to the loss.
    if resolution.numbers > (1 if counts_tails else _MOST_NUMBERS):
        raise _NoForecast(
            f"the release has {resolution.numbers:,} numbers, and these runs would miss a loss "
            f"that is spread thinly over them{advice}"
        )
    if counts_tails and not (is_of_odds and _levels_off(result, resolution)):
        raise _NoForecast(
            "the loss may go on rising in outputs too rare for these runs, as it does under "
            f"Gaussian or subsampled noise. More --samples see further{advice}"
        )
    if_gaussian = distance._of_gaussian(_gaussian_fit(result)[0]) if has_delta else 0.0
    return _least_detectable(result, _SAMPLED, most=if_gaussian)


def _gaussian_fit(result: Result) -> tuple[float, float]:
    """Return the Gaussian shift and threshold that give the witness's two probabilities."""
    from scipy.special import ndtri  # Importing it here keeps --help quick.

    assert result.witness is not None
    chances = [result.witness.get(f"probability_{side}", 0.5) for side in "ab"]
    on_a, on_b = ndtri(np.clip(chances, 1e-12, 1 - 1e-12))
    return max(float(on_a - on_b), 0.0), -float(on_b)


def _levels_off(result: Result, resolution: Resolution) -> bool:
    """Return whether Gaussian noise fitted to the witness would show more loss in a rarer event.

    The search would then have chosen that event, so the loss does not rise in the tails as it does
    under Gaussian noise. Subsampled noise rises faster still.
    """
    from scipy.special import ndtr

    shift, threshold = _gaussian_fit(result)
    thresholds = threshold + np.linspace(0, 5, 100)
    p, q = ndtr(shift - thresholds), ndtr(-thresholds)
    error_scale = max(
        _SEARCH_ERRORS / math.sqrt(resolution.search_runs),
        math.sqrt(2 * resolution.margin_in_nats / resolution.confirming_runs),
    )
    limits = p - error_scale * np.sqrt(p), q + error_scale * np.sqrt(q) + error_scale**2 / 2
    shown = claim_of(result.claim)._distance._loss_of_event(limits[0].clip(0), limits[1].clip(0, 1))
    return bool(shown.max() > _RULED_OUT * result.lower)


def _estimate(result: Result) -> float:
    return result.estimate or 0.0


def _least_detectable(result: Result, calibration: _Calibration, most: float = 0.0) -> float:
    """Return the least true loss whose lower bound should exceed the claim.

    `most` is how high the present mechanism's true loss may be.
    """
    claimed, scale = result.claimed, claim_of(result.claim)._scale
    if scale is None:
        raise _NoForecast("dpaudit has no forecast for this kind of claim")
    seen, error = min(_estimate(result), claimed), _estimate(result) - result.lower
    if claimed == 0:
        raise _NoForecast("a claim of 0 leaves no loss to measure the audit's reach by")
    share = seen / claimed
    if share < calibration.least_share:
        raise _NoForecast(
            f"the audit saw only {math.floor(100 * share)}% of the claimed loss. Either the "
            "mechanism has more noise than it needs, or the rest lies on pairs or outputs that "
            "were not reached. A claim near the measured loss would be tested better"
        )
    # These are the losses that another audit might see, and how much larger its error would be.
    later = claimed * np.geomspace(1, _USELESS, 2000)
    growth = np.ones(later.size)
    if scale is not Scale.LINEAR and result.guarantee == "finite_sample":
        # An event that is e times rarer on b has √e times the relative error. Weights and scores
        # spread out as well.
        is_counted = scale is Scale.LOG_ODDS and result.method == "counts"
        growth = np.exp(np.minimum(later - seen, 100) / (2 if is_counted else 1))
    if scale is Scale.SQUARE or result.guarantee == "asymptotic":
        growth *= later / seen
    enough = later[later - _ALLOWANCE * error * growth >= claimed]
    unseen = max(share**-calibration.exponent, most / _estimate(result))
    loss = calibration.margin * unseen * float(enough.min(initial=math.inf))
    loss = max(loss, calibration.margin * max(most, _estimate(result) + error))
    # Without any noise a loss is infinite, but a total variation is only 1.
    without_noise = claim_of(result.claim)._distance._loss_of_event(1.0, 0.0)
    if not loss < min(_USELESS * claimed, float(without_noise)):
        raise _NoForecast(f"the bound is too loose to catch any likely error. {_MORE_RUNS}")
    return loss

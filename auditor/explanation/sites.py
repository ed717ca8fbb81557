"""Names the sample sites that carry a violation's loss.

A violation is explained by a shift of the noise if there is one, and otherwise by biased coins.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import scipy
from scipy.special import expit, log_softmax, logit

from auditor.backends.compiled import CompiledRunner
from auditor.errors import NotApplicable
from auditor.explanation.moves import (
    Displacements,
    covering_factor,
    displacements,
    loss_of,
    moved_site,
    shares_of,
)
from auditor.explanation.remedies import Remedy, culprit, described, stated
from auditor.job import Finding, Job
from auditor.methods.enumerators import enumerator_for
from auditor.methods.obstacles import trace_obstacle
from auditor.program.affine import is_affine, standard_law
from auditor.program.enumeration import laws_of, outcomes_of
from auditor.program.flow import Flow, analyse, flows_of
from auditor.program.ir import Program, Site
from auditor.program.survey import cost_of
from auditor.report.model import Fields
from auditor.spec.claims import BaseClaim
from auditor.spec.datasets import Pair, stacked

# If the measured loss reaches this share of the draws' loss, the release hides none of it.
_TIGHT = 0.98

_LOGIT_STEP = 1e-4
# These changes of a coin's logit are tried in turn, to bracket the least that meets the claim.
_LOGIT_CHANGES = np.geomspace(0.01, 20, 16)

_LEAST_REPLAYS, _MOST_REPLAYS = 8, 256
_MOST_NUMBERS = 2**22
_SHARE_OF_RUNS = 0.01
_LEAST_SHARE = 0.001


def keeping_runs_back(job: Job) -> AbstractContextManager[None]:
    """Reserve runs for `sites_of`, since the user's cap covers its replays too."""
    budget = job.budget
    if not (isinstance(job.runner, CompiledRunner) and budget.is_given and budget.left < math.inf):
        return nullcontext()
    return budget.limited_to(
        int(budget.left - min(2 * _MOST_REPLAYS, _SHARE_OF_RUNS * budget.left))
    )


def sites_of(job: Job, claim: BaseClaim) -> list[Fields]:
    """Return the sites that explain a violation, by falling share. There may be none."""
    runner, finding = job.runner, job.best
    if not (finding and finding.pair and job.is_refuted and isinstance(runner, CompiledRunner)):
        return []
    pair, sites = finding.pair, []
    programs = runner.matching_programs(pair)
    if programs is None or trace_obstacle(job):
        return []
    replays = int(min(_MOST_REPLAYS, job.budget.left // 2 if job.budget.is_given else math.inf))
    if replays >= _LEAST_REPLAYS and runner.can_couple(pair):
        job.stage = "explaining"
        replays = min(replays, max(_LEAST_REPLAYS, _MOST_NUMBERS // cost_of(programs[1]).held))
        job.spend(2 * replays)
        replayed = displacements(programs, pair, job.fresh_seed(), replays)
        rounding = max(1e-6, runner.float_spacing**0.5)
        sites = _explain_by_shift(claim, finding, programs[1], replayed, rounding)
    if not sites and programs[0] == programs[1]:
        sites = _explain_by_coins(claim, finding, runner, programs[0], pair)
    least = _LEAST_SHARE * max((site.share for site in sites), default=0.0)
    return sorted((site for site in sites if site.share > least), key=lambda site: -site.share)


def _explain_by_shift(
    claim: BaseClaim, finding: Finding, program: Program, replays: Displacements, rounding: float
) -> list[Fields]:
    """Explain a violation by the shift of the noise under which a and b give the same release.

    Where such a coupling exists, the release reveals no more than the shifted draws do. Their laws
    are known, so their loss can be shared among the sites, and recomputed for more noise. The
    result is empty unless the replays reproduce the releases, at a cost that accounts for the loss.
    """
    by_site = replays.by_site
    moved = [
        moved_site(site, by_site[site.label]) for site in program.sites if site.label in by_site
    ]
    culprits = [each for each in moved if each]
    if not (culprits and _are_reproduced(replays, rounding)):
        return []
    is_seen_on_both = finding.estimate != math.inf
    if is_seen_on_both and any(each.leaves_support and not each.draws for each in culprits):
        return []  # The two datasets reach the same release by other traces than these.
    draws = [each.draws for each in culprits if each.draws]
    is_known, total, factor = len(draws) == len(culprits), None, None
    if is_known and all(each.is_bounded for each in culprits):
        together = sum(draws, Counter())
        total = loss_of(claim._distance, together)
        if total is not None and total < _TIGHT * finding.lower:
            return []  # Some other leak was too rare to be replayed.
        factor = covering_factor(claim._distance, together)
    if is_known:
        shares = shares_of(draws, finding.lower if total is None else total)
    else:
        shares = np.array([each.mean_square_ratio + 1e-300 for each in culprits])
    # An affine release hides little of its noise, so there an estimate is evidence enough.
    shown = (finding.estimate or 0.0) if is_affine(program) else finding.lower
    is_tight = total is not None and (shown >= _TIGHT * total or bool(standard_law(program)))
    if factor == math.inf and not _shows_its_noise(program):
        factor = None
    remedy = Remedy(stated(claim), factor, is_tight)
    pairs = zip(culprits, shares / shares.sum(), strict=True)
    return [described(each, share, remedy) for each, share in pairs]


def _shows_its_noise(program: Program) -> bool:
    """Return whether the release exposes its noise, so that an infinite loss carries over to it.

    Other noise, or an argmax, can give a finite loss to noise that has none by itself.
    """
    flows = analyse(program, lambda draw, _: Flow.LINEAR)
    is_linear = not any(Flow.NONLINEAR in flows[var] for var in program.release)
    is_one_draw = [site.size for site in program.sites] == [1]
    return standard_law(program) == "normal" or (is_linear and is_one_draw)


def _are_reproduced(replays: Displacements, rounding: float) -> bool:
    """Return whether nearly all replays gave b's release. Rounding may flip a few comparisons."""
    on_a, on_b = replays.releases_on_a, replays.releases_on_b
    sizes = np.where(np.isfinite(on_b), np.abs(on_b), 0.0).mean(axis=1, keepdims=True)
    is_close = np.isclose(on_a, on_b, rounding, rounding * sizes, equal_nan=True)
    return bool(is_close.all(axis=0).mean() > 0.99)


def _explain_by_coins(
    claim: BaseClaim, finding: Finding, runner: CompiledRunner, program: Program, pair: Pair
) -> list[Fields]:
    """Explain a violation by the bias of coins that ignore the data, as in randomized response.

    No shift of a coin makes two datasets agree. But where every trace can be enumerated, the loss
    under another bias follows by reweighting the traces. A coin's share is in proportion to its
    logit times the slope of the loss in that logit. Both datasets must have this one program.
    """
    flows = flows_of(program)
    coins = [
        draw.site
        for draw in program.draws
        if draw.site.outcomes == range(2) and not any(flows[var] for var in draw.params)
    ]
    if not coins or finding.method != "exact" or math.isinf(finding.lower):
        return []
    try:
        traces = enumerator_for(runner).listed(stacked(list(pair)))
    except NotApplicable:
        return []
    outcomes = outcomes_of(program, np.arange(traces.log_mass.shape[1])[:, None])

    def loss_with(heads: np.ndarray) -> Callable[[float], float]:
        def loss(change: float) -> float:
            masses = log_softmax(traces.log_mass + change * heads.sum(axis=1), axis=1)
            laws = laws_of([traces._replace(log_mass=masses)])
            return float(claim._distance._loss(*laws.log_mass))

        return loss

    found: list[tuple[Site, float, float, Callable[[float], float]]] = []
    for site in coins:
        heads = outcomes[site.label].reshape(traces.log_mass.shape[1], -1)
        chances = np.exp(traces.log_mass[0]) @ heads
        if np.ptp(chances) < 1e-9 and 0 < chances[0] < 1:
            loss = loss_with(heads)
            found.append(
                (
                    site,
                    float(chances[0]),
                    (loss(_LOGIT_STEP) - loss(-_LOGIT_STEP)) / _LOGIT_STEP,
                    loss,
                )
            )
    # A fair coin has no bias to blame, unless all are fair.
    weights = np.array([abs(slope) * (abs(logit(p)) + 1e-6) for _, p, slope, _ in found])
    if not weights.sum() > 1e-9:
        return []
    return [
        culprit(site, share, f"probability {p:.4g}", _coin_remedy(claim, p, slope, loss))
        for (site, p, slope, loss), share in zip(found, weights / weights.sum(), strict=True)
        if share > 1e-3
    ]


def _coin_remedy(
    claim: BaseClaim, chance: float, slope: float, loss: Callable[[float], float]
) -> str | None:
    """Say what probability of heads would meet the claim, or return None if none is found."""
    downhill = -math.copysign(1, slope)
    changes = np.sort(np.append(_LOGIT_CHANGES, abs(logit(chance))))
    enough = next((x for x in changes if loss(downhill * x) <= claim._claimed), None)
    if enough is None:
        return None
    least = scipy.optimize.brentq(
        lambda x: loss(downhill * x) - claim._claimed, 0, enough, xtol=1e-10
    )
    needed = float(expit(logit(chance) + downhill * least))
    # Rounded to four digits, away from the present value.
    unit = 10.0 ** (math.floor(math.log10(min(needed, 1 - needed))) - 3)
    shown = downhill * math.ceil(downhill * needed / unit - 1e-3) * unit
    return f"{stated(claim)} needs at {'least' if downhill > 0 else 'most'} {shown:.10g}"

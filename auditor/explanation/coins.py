"""Explains a violation by the bias of coins that do not read the data, as in randomized response.

No shift of a coin makes two datasets agree. But where every trace can be listed, the loss under
another bias follows by weighing the same traces again.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_softmax, logit

from auditor.backends.compiled import CompiledRunner
from auditor.errors import NotApplicable
from auditor.explanation.remedies import culprit, stated
from auditor.job import Finding
from auditor.methods.enumerators import enumerator_for
from auditor.program.enumeration import laws_of, outcomes_of
from auditor.program.flow import flows_of
from auditor.program.ir import Program, Site
from auditor.report.model import Fields
from auditor.spec.claims import Promise
from auditor.spec.datasets import Pair, stacked

_STEP = 1e-4
# Changes of a logit, among which the nearest that meets the claim is looked for.
_CHANGES = np.geomspace(0.01, 20, 16)


def explain_by_coins(
    claim: Promise, finding: Finding, runner: CompiledRunner, program: Program, pair: Pair
) -> list[Fields]:
    """Both datasets must have this one program. A coin's share is the slope of the loss in it."""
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
            found.append((site, float(chances[0]), (loss(_STEP) - loss(-_STEP)) / _STEP, loss))
    # A fair coin has no bias to blame, unless all are fair.
    weights = np.array([abs(slope) * (abs(logit(p)) + 1e-6) for _, p, slope, _ in found])
    if not weights.sum() > 1e-9:
        return []
    return [
        culprit(site, share, f"probability {p:.4g}", _remedy(claim, p, slope, loss))
        for (site, p, slope, loss), share in zip(found, weights / weights.sum(), strict=True)
        if share > 1e-3
    ]


def _remedy(
    claim: Promise, chance: float, slope: float, loss: Callable[[float], float]
) -> str | None:
    downhill = -math.copysign(1, slope)
    changes = np.sort(np.append(_CHANGES, abs(logit(chance))))
    enough = next((x for x in changes if loss(downhill * x) <= claim._claimed), None)
    if enough is None:
        return None
    least = brentq(lambda x: loss(downhill * x) - claim._claimed, 0, enough, xtol=1e-10)
    needed = float(expit(logit(chance) + downhill * least))
    # Rounded to four digits, away from the present value.
    unit = 10.0 ** (math.floor(math.log10(min(needed, 1 - needed))) - 3)
    shown = downhill * math.ceil(downhill * needed / unit - 1e-3) * unit
    return f"{stated(claim)} needs at {'least' if downhill > 0 else 'most'} {shown:.10g}"

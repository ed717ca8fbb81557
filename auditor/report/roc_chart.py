"""Charts the ROC curve of membership scores against the best that the claim allows."""

from typing import TYPE_CHECKING

import numpy as np

from auditor.report.charts import BLUE, FORBIDDEN, GREY, INK, Chart, add_legend, label_powers
from auditor.report.model import Result
from auditor.spec.claims.base import claim_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CAPTION = (
    "For each threshold, this shows the shares of members and of others that score above it. The "
    "lower panel enlarges the highest scores. Under the claim, no attack's true curve enters the "
    "tinted area. A measured one may do so by chance where it rests on few rows, and the verdict "
    "allows for that."
)


def roc_chart(result: Result) -> Chart:
    assert result.witness is not None
    false, true = np.array(result.witness.roc).T
    least = 0.7 / max(result.witness.members, result.witness.others)
    allowed = np.unique([space(least / 10, 1 - 1e-9, 300) for space in (np.geomspace, np.linspace)])
    curve = claim_of(result.claim)._distance._trade_off(result.claimed)
    cost = np.maximum.accumulate(list(map(curve, allowed.tolist())))

    def draw(figure: "Figure") -> None:
        whole, corner = figure.subplots(2)
        for axes, low in (whole, 0.0), (corner, least):
            axes.fill_betweenx(allowed, low, cost.clip(min=low), color=FORBIDDEN, linewidth=0)
            axes.plot([low, 1], [low, 1], ":", color=GREY, linewidth=1, label="chance")
            limit = np.append(cost, 1), np.append(allowed, 1)
            axes.plot(*limit, "--", color=INK, linewidth=1.3, label="most that the claim allows")
            axes.plot(false.clip(min=low), true.clip(min=low), color=BLUE, label="the scores")
            axes.set(xlabel="false positive rate", ylabel="true positive rate")
        whole.set(xlim=(-0.02, 1), ylim=(0, 1.02))
        corner.set(xscale="log", yscale="log", xlim=(least / 1.15, 1), ylim=(least / 1.15, 1.15))
        label_powers(corner.xaxis, least, 1)
        label_powers(corner.yaxis, least, 1)
        add_legend(figure, first=["the scores", "most that the claim allows"])

    summary = " ".join(
        f"At a false positive rate of {rate:g}, the scores find {np.interp(rate, false, true):.1%} "
        f"of the members, and the claim allows {np.interp(rate, cost, allowed):.1%}."
        for rate in (0.001, 0.01, 0.1)
        if rate * result.witness.others >= 1 or rate == 0.1
    )
    return Chart("The ROC curve against the claim", _CAPTION, summary, draw, 5.2)

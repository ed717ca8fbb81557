"""Tests the charts of privacy against risk, and against a swept parameter."""

import math
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from auditor import Integer, Records, compare, mechanism
from auditor.report.canvas import figure_of
from auditor.report.charts import Chart, NoChart
from auditor.report.model import Fields
from auditor.report.page import to_html
from auditor.report.sweep_charts import sweep_charts

pytestmark = pytest.mark.usefixtures("unoptimised")
FLIPS = 0.4, 0.1, 0.25
MISSING = Fields(unavailable="it needs a loss")


@pytest.fixture(scope="module")
def swept():
    @mechanism(
        data=Records(Integer(0, 1), 1),
        population=dist.Bernoulli(0.2),
        loss=lambda answer, record: abs(answer - record) * 1.0,
        sweep={"p": list(FLIPS)},
    )
    def flip(data, p=0.25):
        return data[0] ^ numpyro.sample("flip", dist.Bernoulli(p))

    return compare(flip, only=["pure_dp", "on_average_kl", "risk"])


def entry(lower, estimate=None, upper=None, scope="population", notes=()):
    return Fields(
        lower=lower,
        estimate=estimate,
        upper=upper,
        scope=scope,
        notes=notes,
        guarantee="asymptotic",
    )


def changed(column, risk=None, params=None, **variants):
    return replace(
        column,
        params=Fields(params or column.params),
        variants=Fields(column.variants | variants),
        generalization=Fields(column.generalization | ({"risk": risk} if risk else {})),
    )


def panels(chart):
    figure = figure_of(chart)
    figure.draw_without_rendering()
    return figure.axes


def marks(axes, shape="o"):
    """Each mark's position, with its height as a loss."""
    drawn = [x.get_xydata() for x in axes.lines if x.get_marker() == shape and len(x.get_xdata())]
    return np.array([(x, 10**y) for ((x, y),) in drawn])


def tick(axes, text):
    return next(x.get_position()[1] for x in axes.get_yticklabels() if x.get_text() == text)


def test_randomized_response_is_drawn_at_its_closed_forms(swept):
    p = np.sort(FLIPS)
    epsilon = np.log((1 - p) / p)
    # Two records differ with probability 2 · 0.2 · 0.8.
    kl, risk = 0.32 * (1 - 2 * p) * epsilon, 0.32 * (1 - p) + 0.68 * p
    against_risk, against_p = map(panels, sweep_charts(swept.results))
    for (worst, average, *_), across in ((against_risk, risk), (against_p, p)):
        assert marks(worst) == pytest.approx(np.column_stack([across, epsilon]))
        assert marks(average) == pytest.approx(np.column_stack([across, kl]))
    assert against_p[2].lines[0].get_ydata() == pytest.approx(risk)


def test_both_limits_are_drawn_but_not_the_limit_of_one_witness(swept):
    kl = Fields(entry(0.2, 0.3, 0.5), biased_low=True)
    limited = {"pure_dp": entry(1.0, 1.5, 2.0, "witness"), "on_average_kl": kl}
    columns = [changed(column, **limited) for column in swept.results]
    chart = sweep_charts(columns)[1]
    worst, average, _ = panels(chart)
    bars = [10 ** x.get_ydata() for x in average.lines if x.get_marker() == "_"]
    assert np.array(bars) == pytest.approx(np.array([[0.2, 0.5]] * 3))
    assert not any(line.get_marker() == "_" for line in worst.lines)
    assert "pure ε at least 1, on-average KL from 0.2 to 0.5" in chart.summary


def test_only_an_infinite_loss_is_drawn_at_infinity_and_a_missing_one_is_counted(swept):
    growing = entry(40.0, scope="witness", notes=["it keeps growing"])
    losses = MISSING, entry(math.inf, scope="witness"), growing
    columns = [changed(x, pure_dp=loss) for x, loss in zip(swept.results, losses, strict=True)]
    chart = sweep_charts(columns)[1]
    worst = panels(chart)[0]
    infinite, unbounded = np.log10(marks(worst)[:, 1])
    assert infinite == pytest.approx(tick(worst, "∞"))
    assert tick(worst, "10") < unbounded < infinite
    assert "1 could not be measured" in chart.caption
    assert "no measurement" in chart.caption


def test_without_a_loss_the_sweep_is_still_drawn(swept):
    no_risk, against_p = sweep_charts([changed(column, MISSING) for column in swept.results])
    assert no_risk == NoChart("Privacy against risk", "it needs a loss")
    assert [axes.get_ylabel() for axes in panels(against_p)] == ["pure ε", "on-average KL"]
    assert sweep_charts(swept.results[:1]) == []


def test_an_infinite_risk_is_left_out_and_said_to_be(swept):
    first, *others = swept.results
    chart = sweep_charts([changed(first, entry(math.inf, math.inf)), *others])[0]
    assert len(marks(panels(chart)[0])) == 2
    assert "leaves out 1" in chart.caption


def test_each_parameter_gets_a_chart_with_a_line_for_each_value_of_the_others(swept):
    columns = [
        changed(column, params={"p": column.params.p, "kind": kind, "n": 1})
        for column in swept.results
        for kind in ("plain", None)
    ]
    other = replace(changed(columns[0], params={"q": 1}), mechanism="other")
    _, against_p, against_kind = charts = sweep_charts([*columns, other])
    assert [chart.title.split()[-1] for chart in charts] == ["risk", "p", "kind"]
    assert [len(marks(panels(against_p)[0], shape)) for shape in "os^"] == [3, 3, 0]
    assert "leaves out 1" in against_p.caption
    labels = panels(against_kind)[-1].get_xticklabels()
    assert [label.get_text().strip("'") for label in labels] == ["plain", "None"]


@pytest.mark.parametrize(
    "values",
    [
        (0, -1, 10**400),
        (1e-300, 1, 1e99),
        (1.0, math.inf, math.nan),
        (True, (1, 2), np.ones(2)),
        (np.float32(1), np.int64(30), np.array(2.0)),
        (abs, lambda: 0, lambda: 1),
    ],
)
def test_any_values_can_be_swept(swept, values):
    columns = [changed(x, params={"p": p}) for x, p in zip(swept.results, values, strict=True)]
    chart = sweep_charts(columns)[1]
    assert isinstance(chart, Chart)
    assert len(marks(panels(chart)[0])) == 3


def test_the_users_names_and_values_stay_text(swept):
    odd = "_<img src=x>$\\frac{$\x00"
    columns = [changed(x, params={odd: f"{odd}{k}"}) for k, x in enumerate(swept.results)]
    page = to_html(replace(swept, results=[replace(x, mechanism=odd) for x in columns]))
    assert "<img" not in page
    assert "Privacy against _&lt;img" in page

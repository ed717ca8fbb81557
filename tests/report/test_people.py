"""Tests how a comparison shows its people, its unreliable entries and its wide tables."""

import io
import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from rich.cells import cell_len
from rich.console import Console

from auditor.engine.measures import GROUPS
from auditor.engine.reconciliation import reconciled
from auditor.report.canvas import svg_of
from auditor.report.charts import Chart
from auditor.report.columns import NOT_ASKED_FOR, sheet_of
from auditor.report.comparison_charts import comparison_charts
from auditor.report.files import schema_error
from auditor.report.gallery import in_brief
from auditor.report.junit import to_junit
from auditor.report.model import Column, Fields, status_of
from auditor.report.notebook import ShownReport
from auditor.report.page import to_html
from auditor.report.people_charts import people_charts
from auditor.report.terminal import print_comparison

GROWING = ["the loss keeps growing in the posterior's tails"]
FAILED = {"unavailable": "the chains diverged", "inconclusive": True, "unreliable": True}
ABOUT = {"method": "posterior", "guarantee": "asymptotic", "biased_low": False, "notes": []}
LEVELS = {"minimum": 0, "percentile_25": 0.25, "median": 0.5, "percentile_75": 0.75}
LEVELS |= {"percentile_95": 0.95, "maximum": 1}
LABEL = "each person's KL, left out"


def people(losses, **more):
    """Each person's limits are half and twice their loss, and their ε is ten times it."""
    rows = [
        Fields(row=row, lower=x / 2, estimate=x, upper=2 * x if x < math.inf else None)
        for row, x in enumerate(map(float, losses), 2)
    ]
    rows = [Fields(row, epsilon=10 * row.estimate, pareto_k=None) for row in rows]
    spread = {k: float(np.quantile(losses, q, method="inverted_cdf")) for k, q in LEVELS.items()}
    own = {"maximum_lower": max(losses) / 2, "people": len(rows), "source": "dataset"}
    return Fields(spread | own | ABOUT | {"delta": 1e-5, "rows": rows} | more)


def mean(lower, estimate, upper, **more):
    limits = {"lower": lower, "estimate": estimate, "upper": upper, "scope": "population"}
    return Fields(limits | ABOUT | more)


def column(params=(), **entries):
    groups = {
        group: Fields({x: entries.get(x, Fields(unavailable=NOT_ASKED_FOR)) for x in names})
        for group, names in GROUPS.items()
    }
    about = {"mechanism": "model", "file": "model.py", "params": Fields(params)}
    return Column(**about, **groups, neighbours="replace", samples=1, seconds=1.0, notes=[])


def report_of(*columns):
    report = ShownReport("1", 0, 0.99, list(columns), [])
    assert schema_error(json.loads(report.to_json())) is None
    return report


def cells(report):
    return {label.strip(): cell for label, cell, *_ in sheet_of(report).grids[0].rows}


def test_the_most_exposed_rows_lead_with_their_kl_and_epsilon():
    found = people([0.25, 4.0, 0.5, 0.5, 0.125])
    shown = cells(report_of(column(leave_one_out=found, worst_replacement=found)))
    assert next(iter(shown)) == LABEL
    assert shown["most exposed, δ = 1e-05"] == "row 3: KL ≈ 4 (2 to 8), ε ≈ 40"
    assert shown["2nd"] == "2 rows tie (4, 5): KL ≈ 0.5 (0.25 to 1), ε ≈ 5"
    assert shown["highest in rows"] == "3; 4, 5 (a tie); 2; 6"
    assert "5th" not in shown


def test_a_kl_that_is_biased_low_is_not_called_an_estimate():
    shown = cells(report_of(column(leave_one_out=people([1.0, 4.0], biased_low=True))))
    assert shown["most exposed, δ = 1e-05"] == "row 3: KL ≥ 2, ≤ 8, ε ≥ 40"


@pytest.mark.parametrize("name", ["leave_one_out", "worst_replacement"])
@pytest.mark.parametrize(
    ("losses", "notes", "words"),
    [
        ([math.inf] * 3, [], "infinite for everyone"),
        ([8e3, 3.5e155, math.inf], GROWING, "looks unbounded for everyone [1]"),
    ],
)
def test_a_loss_without_bound_for_everyone_takes_one_line(name, losses, notes, words):
    report = report_of(column(**{name: people(losses, notes=notes)}))
    assert list(cells(report).values()) == [words, "1.0"]
    assert report.plot() == []
    for text in in_brief(report), to_junit(report).decode():
        assert "for everyone" in text
        assert "e+155" not in text


def test_people_without_a_bound_tie_and_the_others_are_ranked():
    found = people([1e20, 0.5, 3.5e155, 2.0, 1e9, 0.25, 0.125], notes=GROWING)
    shown = cells(report_of(column(leave_one_out=found, worst_replacement=found)))
    assert shown["most exposed, δ = 1e-05"] == "3 rows tie (2, 4, 6): KL looks unbounded"
    assert shown["2nd"].startswith("row 5: KL ")
    assert shown["highest in rows"] == "2, 4, 6 (looks unbounded for 3, who tie); then 5, 3, 7, 8"


def test_a_few_resampled_people_who_lose_nothing_do_not_bring_the_quantiles_back():
    found = people([0.0] + [1e30] * 9, notes=GROWING, source="population")
    del found["rows"]
    words, _ = cells(report_of(column(random_replacement=found))).values()
    assert words == "looks unbounded for at least 75% of 10 resampled people [1]"


@pytest.mark.parametrize(
    ("name", "more"), [("leave_one_out", {}), ("worst_replacement", FAILED)], ids=["KL", "failed"]
)
def test_neither_a_persons_kl_nor_an_unreliable_spread_raises_pure_epsilon(name, more):
    def raised(name, **more):
        entries = {"pure_dp": mean(1.0, 1.0, None, scope="witness"), "kl": mean(0.1, 0.1, None)}
        entries[name] = people([8.0], source="population", diagnostics=None, **more)
        found = reconciled(entries, dict.fromkeys(entries, "replace"), 1e-5)
        return found.pure_dp.lower, found.kl.lower

    assert raised(name, **more) == (1.0, 0.1)
    assert raised("worst_replacement") == pytest.approx((4.0, 0.1))


def test_an_unreliable_estimate_is_shown_as_such_and_never_drawn():
    spread = {k: v for k, v in people([0.25, 4.0]).items() if k in (*LEVELS, "people", "source")}
    rows = [Fields(row=2, estimate=0.25), Fields(row=3, estimate=4.0)]
    report = report_of(
        column(
            on_average_kl=Fields(FAILED, estimate=0.039),
            gap=Fields(FAILED, estimate=math.nan),
            leave_one_out=Fields(spread | FAILED, rows=rows),
            random_replacement=Fields(spread | FAILED),
        )
    )
    shown = cells(report)
    assert (shown["on-average KL"], shown["gap"]) == ("unreliable: 0.039 [1]", "inconclusive [1]")
    assert (shown[LABEL], shown["maximum"]) == ("unreliable: 2 rows [1]", "unreliable: 4")
    assert shown["most exposed"] == "row 3, unreliable: KL 4"
    assert sheet_of(report).footnotes == [("[1]", "the chains diverged")]
    assert status_of(report) == 3
    assert report.plot() == []
    for text in to_html(report), report._repr_html_(), in_brief(report), to_junit(report).decode():
        assert "unreliable: 0.039" in text
    swept = [replace(report.results[0], params=Fields(gamma=gamma)) for gamma in (1, 2)]
    assert not any(isinstance(chart, Chart) for chart in comparison_charts(swept))


def test_the_chains_row_counts_divergences_and_a_given_fit_has_its_own():
    nuts = Fields(integrator="nuts", r_hat=1.004, ess=812.0, divergences=3)
    given = Fields(integrator="given", r_hat=math.nan, ess=4000.0, divergences=0)
    found = column(
        gap=mean(1, 2, 3, diagnostics=nuts), leave_one_out=people([1.0], diagnostics=given)
    )
    shown = cells(report_of(found))
    assert shown["NUTS"] == "R-hat ≤ 1.004, ESS ≥ 812, 3 divergences"
    assert shown["the given fit"] == "ESS ≥ 4,000"


def test_a_result_without_the_entry_for_each_persons_kl_still_renders():
    old = column(gap=mean(1, 2, 3))
    del old.per_instance["leave_one_out"]
    page = to_html(report_of(old))
    assert "≈ 2 (1 to 3)" in page
    assert "exposed" not in page


def test_people_are_drawn_in_order_and_the_first_are_labelled():
    (figure,) = report_of(column(leave_one_out=people([0.01, math.inf, 0, 10, 0.1]))).plot()
    (axes,) = figure.axes
    ticks = {label.get_text(): label.get_position()[1] for label in axes.get_yticklabels()}
    assert axes.lines[0].get_ydata() == pytest.approx([ticks["∞"], 1, -1, -2, ticks["≈0"]])
    assert [(x.get_text(), x.xy[0]) for x in axes.texts] == [
        (f"row {row}", rank) for rank, row in enumerate((3, 5, 6, 2), 1)
    ]
    (_, low), (_, high) = axes.collections[0].get_segments()[2]
    assert (10**low, 10**high) == pytest.approx((0.05, 0.2))


def test_ten_thousand_people_make_a_small_picture():
    (chart,) = people_charts([column(leave_one_out=people(np.geomspace(1e-7, 1, 10_000)))])
    svg = svg_of(chart, "figure")
    assert "row 10001" in svg
    assert len(svg) < 60_000


@pytest.mark.parametrize("width", [40, 60, 80])
@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_table_fits_the_terminal_with_every_word_whole(width, count):
    chains = Fields(integrator="nuts", r_hat=1.004, ess=1812.0, divergences=3)
    entries = {
        "on_average_kl": mean(0.001597, 0.001699, 0.001801, notes=["one", "a/long/path" * 9]),
        "gap": mean(-1.234e-5, -1.111e-5, -1.012e-5, notes=["two"], diagnostics=chains),
        "leave_one_out": people([0.001699, 1.234e-5]),
        "random_replacement": Fields(unavailable="it needs a population"),
    }
    values = [{"a_rather_long_parameter": 0.123456 + at} for at in range(count)]
    report = report_of(*(column(params, **entries) for params in values))

    def printed(width):
        console = Console(file=io.StringIO(), width=width)
        print_comparison(report, console)
        return console.file.getvalue()

    def numbers(text):
        return sorted(re.findall(r"-?\d[\d.,]*(?:e-\d+)?", text.replace("1e-05", "")))

    narrow, whole = printed(width), printed(10_000)
    assert max(map(cell_len, narrow.splitlines())) <= width
    assert set(numbers(narrow)) == set(numbers(whole))
    assert narrow.count("0.001802)") == count
    assert "a/long/path" * 9 in "".join(narrow.split())
    assert "…" not in narrow

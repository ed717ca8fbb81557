"""Tests the HTML page as a browser shows it, and the report in a notebook."""

import math
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import escape

import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.patches import StepPatch
from playwright.sync_api import sync_playwright
from scipy import stats
from support import normal

from auditor import ApproxDP, Integer, Pairs, Records, Table, check, compare, mechanism
from auditor.report import page as page_module
from auditor.report.gallery import charts_of
from auditor.report.model import Fields
from auditor.report.page import to_html

pytestmark = pytest.mark.usefixtures("unoptimised")
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
ODD = "</script><img src=x onerror=alert(1)>$\\frac{$\"'&漢\x00\ud800" + "w" * 300
# These are the text as the page spells it, and as much of it as fits in a figure.
SPELLED = ODD.replace("\x00", "\\x00").replace("\ud800", "\\ud800")
START = "</script><img src=x"


@pytest.fixture(scope="module")
def gaussian():
    @mechanism(claim=ApproxDP(1, 0.01), data=Pairs(([0.0], [1.0])))
    def noisy(data):
        """Adds too little noise."""
        return data[0] + normal()

    return check(noisy)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    table = tmp_path_factory.mktemp("people") / "people.csv"
    table.write_text("x\n731\n731\n732\n")

    @mechanism(
        data=Records(Integer(731, 732), 3),
        population=dist.DiscreteUniform(731, 732),
        dataset=Table(str(table)),
        loss=lambda guess, record: abs(guess + 731 - record) * 1.0,
    )
    def gibbs(data, gamma=2.0):
        guess = numpyro.sample("guess", dist.Bernoulli(0.5))
        numpyro.factor("fit", -gamma * abs(guess + 731 - data).sum())
        return guess

    return compare(gibbs, only=["pure_dp", "on_average_kl", "gap", "worst_replacement"])


def hostile(report):
    """Put awkward text wherever the user's own can appear, in each kind of result."""
    (result,) = report.results
    about = {"mechanism": ODD, "file": ODD, "params": Fields({ODD: ODD}), "description": ODD}
    outcome = Fields(label=ODD, a=1e-9, b=0.0, in_event=True)
    site = Fields(name=ODD, file=ODD, line=1, distribution=ODD, share=0.25, scale=1.0)
    site.update(shift=None, needed_scale=None, description=ODD)
    violated = replace(
        result,
        **about,
        notes=[ODD],
        witness=Fields(result.witness, a=[ODD], difference=ODD, event=Fields(description=ODD)),
        distributions=Fields(result.distributions, axis=ODD, outcomes=[outcome]),
        guarantee="finite_sample",
        progress=[Fields(samples=n, lower=n / 100) for n in (50, 200)],
        sites=[site, Fields(site, share=0.75)],
    )
    step = Fields(result.accounting.steps[0], name=ODD, file=ODD, distribution=ODD)
    accounting = Fields(result.accounting, reason=ODD, pair=Fields(difference=ODD), steps=[step])
    stopped = replace(
        result, verdict="inconclusive", estimate=None, notes=["interrupted"], accounting=accounting
    )
    passed = replace(
        result, verdict="not_refuted", scope="population", lower=0.5, witness=None, accounting=None
    )
    change = Fields(
        about, claim=result.claim, change="rose", before=[0, 1], now=[2, 3], notes=[ODD]
    )
    errors = [Fields(mechanism=ODD, message=ODD)]
    return replace(report, results=[passed, stopped, violated], errors=errors, baseline=[change])


def test_pages_in_a_browser(gaussian, compared, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    odd = replace(compared.results[0], mechanism=ODD, description=ODD, notes=[ODD])
    reports = hostile(gaussian), replace(compared, results=[odd, *compared.results])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 360, "height": 640}, offline=True)
        requests, complaints, texts = [], [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        path = tmp_path / "report.html"
        for report, figures in zip(reports, (4, 3), strict=True):
            path.write_bytes(to_html(report).encode())
            page.goto(path.as_uri())
            texts.append(page.text_content("main"))
            assert SPELLED in texts[-1]
            assert page.locator("script, img, [onerror]").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            assert (
                page.locator("figure:has(svg[role=img][aria-label] + figcaption)").count()
                == figures
            )
            assert page.locator("svg text", has_text=START).count() >= 2
            ids = page.eval_on_selector_all("[id]", "all => all.map(each => each.id)")
            assert len(ids) == len(set(ids))
            assert set(re.findall(r'(?:href="|url\()#([\w-]+)', page.content())) <= set(ids)
            if report is reports[0]:
                badges = page.locator(".verdicts .badge").all_text_contents()
                assert badges == ["violated", "inconclusive", "not refuted"]
                bars = [bar.bounding_box()["width"] for bar in page.locator(".shares div").all()]
                assert bars[1] == pytest.approx(3 * bars[0], abs=1)
        browser.close()
    assert (set(requests), complaints) == ({path.as_uri()}, [])
    headline = "1 violated, 1 inconclusive, 1 not refuted, 1 rose above the baseline, 1 could not"
    assert headline in texts[0][:200]
    assert "not a proof" in texts[0]
    assert not re.search(r"(?<![\d.])73[12]\b", texts[1])


def test_the_drawn_densities_are_the_gaussians_and_the_shade_starts_at_the_edge(gaussian):
    witness, (outputs, curve) = gaussian.results[0].witness, gaussian.plot()
    (axes,) = outputs.axes
    steps = [patch.get_data() for patch in axes.patches if isinstance(patch, StepPatch)]
    for (heights, edges, _), dataset in zip(steps, (witness.a, witness.b), strict=True):
        masses = np.diff(stats.norm(dataset[0]).cdf(edges))
        assert heights * np.diff(edges) == pytest.approx(masses, rel=1e-4)
    (shade,) = (patch for patch in axes.patches if not isinstance(patch, StepPatch))
    ends = shade.get_path().transformed(shade.get_patch_transform()).vertices[:, 0]
    assert np.abs(ends - witness.event.axes[0]["edges"][0]).min() < 1e-9
    assert (ends.mean() > 0.5) == (witness.a > witness.b)

    claim, measured = (dict(line.get_xydata().tolist()) for line in curve.axes[0].lines)
    assert claim[0.01] == pytest.approx(1)
    assert measured[0.01] == gaussian.results[0].lower
    assert math.isnan(claim[0.001])


def test_a_gibbs_posterior_is_drawn_at_gamma_times_its_gap(compared):
    _, spread, against = compared.plot()
    ((gap, kl),) = next(x for x in against.axes[0].lines if "gibbs" in x.get_label()).get_xydata()
    assert kl == pytest.approx(2 * gap)
    losses = [row.estimate for row in compared.results[0].per_instance.worst_replacement.rows]
    assert list(spread.axes[0].lines[0].get_xdata()) == pytest.approx([min(losses), max(losses)])


def test_one_exposed_person_does_not_squeeze_the_others_off_the_chart(compared):
    (column,) = compared.results
    spread = {"minimum": 0.0, "percentile_25": 0.1, "median": 0.2, "percentile_75": 0.4}
    entry = Fields(column.per_instance.worst_replacement | spread | {"maximum": 5000.0})
    column = replace(column, per_instance=Fields(worst_replacement=entry))
    (axes,) = replace(compared, results=[column]).plot()[1].axes
    left, median, right = (
        axes.transAxes.inverted().transform(axes.transData.transform((x, 0)))[0]
        for x in (min(axes.lines[0].get_xdata()), 0.2, 5000.0)
    )
    assert "log scale" in axes.get_xlabel()
    assert left == pytest.approx(0, abs=1e-9)
    assert 0.2 < median < right < 1


def test_figures_neither_read_nor_change_the_callers_settings(gaussian):
    report = replace(gaussian, results=hostile(gaussian).results[2:])
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        before = dict.copy(matplotlib.rcParams)
        figure = report.plot()[0]
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert dict.copy(matplotlib.rcParams) == before
    assert figure.get_facecolor() == (1, 1, 1, 1)
    assert figure.canvas.manager is None


def test_a_notebook_gets_an_escaped_table(gaussian, compared):
    assert "<b>violated</b>" in gaussian._repr_html_()
    odd = replace(compared, results=[replace(compared.results[0], mechanism=ODD)])
    for table in hostile(gaussian)._repr_html_(), odd._repr_html_():
        assert escape(START) in table
        assert b"<img" not in table.encode()
    assert '<th scope="row">on-average KL</th>' in compared._repr_html_()


def test_a_long_sweep_draws_its_gravest_results(gaussian, monkeypatch):
    monkeypatch.setattr(page_module, "_MOST_DRAWN", 1)
    (violated,) = gaussian.results
    passed = replace(violated, verdict="not_refuted")
    page = to_html(replace(gaussian, results=[passed] * 40 + [violated]))
    first, *others = page.split('<section id="result-')[1:]
    assert ("badge violated" in first, first.count("<svg"), len(others)) == (True, 2, 40)
    assert all("<svg" not in each and "not drawn" in each for each in others)


def test_without_a_picture_the_event_is_still_shown_or_the_reason_given(gaussian):
    (result,) = gaussian.results
    outputs, _, progress = charts_of(replace(result, distributions=None))
    assert f"{result.witness.probability_a:.3g} on dataset a" in outputs.summary
    assert "computed" in progress.reason


def test_the_command_writes_the_page_quietly_also_after_ctrl_c(
    dpaudit, write, tmp_path, monkeypatch
):
    write("""
        @mechanism(claim=PureDP(1), data=Records(Integer(0, 1), 1), sweep={"stop": [0, 1]})
        def copy(data, stop=0):
            "Hides <nothing>."
            if stop:
                raise KeyboardInterrupt
            return data[0]
    """)
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "mechanism.py" / "no folder"))
    done = dpaudit("check", "mechanism.py", "--html", "report.html")
    assert (done.returncode, done.stderr) == (130, "")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h1>1 violated, 1 inconclusive</h1>" in page
    assert ("Hides &lt;nothing&gt;." in page, page.count("<svg")) == (True, 2)


def test_figures_cost_nothing_until_they_are_asked_for():
    code = "import sys, auditor.cli; print({'matplotlib', 'jinja2', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

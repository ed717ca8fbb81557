"""Tests the order in which a comparison measures its entries, and how it shows them meanwhile."""

import json
import re

import pytest

from auditor import AuditError, Integer, PureDP, Records, mechanism
from auditor.engine.comparison import Comparison
from auditor.engine.measures import Planner, Task, unavailable
from auditor.options import Options
from auditor.spec.cases import case_of, settings_of
from auditor.spec.mechanism import mechanism_of

OPTIONS = Options(0, 0.99, None, None, "auto", 1)


@pytest.fixture
def settings():
    model = mechanism(data=Records(Integer(0, 1), 1))(lambda data: data[0])
    return settings_of([mechanism_of(model)], {})


def test_rows_are_noted_as_they_finish_and_stdout_holds_only_the_report(dpaudit, write):
    write("""
        @mechanism(data=Records(Integer(0, 1), 1), sweep={"p": [0.25, 0.1]})
        def flip(data, p=0.25):
            return data[0] ^ numpyro.sample("flip", dist.Bernoulli(p))
    """)
    done = dpaudit("compare", "mechanism.py", "--only", "tv", "--json", "-")
    assert len(json.loads(done.stdout)["results"]) == 2
    # The last row needs no note, since the report follows it at once.
    assert re.fullmatch(r"note: after \d+ s, flip p=0.25: TV = 0.5\n", done.stderr)


@pytest.mark.parametrize(
    ("only", "fit", "order"),
    [
        ([], None, ["leave_one_out", "tv", "gap"]),
        ([], {}, ["leave_one_out"]),
        (["gap", "per_instance"], {}, ["leave_one_out", "gap"]),
    ],
)
def test_each_persons_kl_is_measured_first_or_alone(settings, monkeypatch, only, fit, order):
    measured = []

    def tasks(planner, *_):
        assert planner.posterior is fit
        for name in ("gap", "tv", "leave_one_out"):

            def measure(job, name=name):
                measured.append(name)
                return [unavailable("it is only a stand-in")]

            yield Task((name,), case_of(planner.setting, PureDP(0)), 1.0, measure, name == "tv")

    monkeypatch.setattr(Planner, "tasks", tasks)
    Comparison(settings, OPTIONS, 1e-5, 0.05, only, fit).run(keep_going=False)
    assert measured == order


def test_a_fit_that_no_entry_would_read_is_refused(settings):
    with pytest.raises(AuditError, match="the fit would not be used"):
        Comparison(settings, OPTIONS, 1e-5, 0.05, ["gap"], {})

"""Writes reports, and runs them against other code, without the cost of a new process."""

import json
from dataclasses import replace
from functools import partial

import jax

from auditor.engine.comparison import Comparison
from auditor.engine.series import Audit
from auditor.options import Options
from auditor.regression.baseline import AgainstBaseline
from auditor.regression.replay import ReportReplay
from auditor.regression.stored import StoredReport
from auditor.report.files import schema_error
from auditor.spec.cases import expand, settings_of
from auditor.spec.loading import load

# The sum's sensitivity is 1, so its true epsilon is 1 / scale.
SUM = """
@mechanism(claim={claim}, data=Records(Real(0, 1), n=3))
def total(data, scale={scale}):
    return data.sum() + scale * numpyro.sample("noise", dist.Laplace(0.0, 1.0))
"""


def summed(scale, claim="PureDP(1)"):
    return SUM.format(scale=scale, claim=claim)


def finished(make, overrides=None, seed=0, confidence=0.999999, samples=None, method="auto"):
    """The report of a run, which is checked against the schema."""
    options = Options.checked(seed, confidence, samples, None, method, 1)
    with jax.enable_x64(True):
        series = make(overrides or {}, replace(options, overridden=tuple(overrides or ())))
    series.run(keep_going=True)
    report = series.report()
    assert schema_error(json.loads(report.to_json())) is None
    return report


def audit_of(path, overrides, options):
    return Audit(expand(load(str(path)), overrides), options)


def comparison_of(path, overrides, options):
    return Comparison(settings_of(load(str(path)), overrides), options, 0.01, 0.05)


def saved(path, plan=audit_of, **how):
    """Audits a file, and writes the report beside it."""
    report = finished(partial(plan, path), **how)
    path.with_suffix(".json").write_text(report.to_json())
    return report


def replayed(path, **how):
    return finished(partial(ReportReplay, StoredReport(str(path.with_suffix(".json")))), **how)


def against_baseline(path, plan=audit_of, **how):
    stored = StoredReport(str(path.with_suffix(".json")))

    def make(overrides, options):
        return AgainstBaseline(partial(plan, path, overrides), stored, options)

    return finished(make, **how)

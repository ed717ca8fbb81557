"""Turns what a job found into a result."""

from auditor.core.counts import DELTAS
from auditor.errors import display_path
from auditor.job import Finding, Job
from auditor.methods.integration import is_whole, with_growth_noted
from auditor.methods.reading import as_read
from auditor.report.model import Fields, Result
from auditor.report.power import with_power
from auditor.spec.cases import Case
from auditor.spec.datasets import pair_as_data
from auditor.spec.relaxations import PopulationClaim

_MOST_LOOKS = 24


def result_of(case: Case, job: Job | None, *, is_finished: bool) -> Result:
    """Give a job's verdict and its figures, as far as they are known."""
    setting, finding = case.setting, job.best if job else None
    if job and finding and is_finished:
        finding = with_growth_noted(as_read(job), finding)
    verdict = _verdict(case, finding, is_finished)
    notes = [*job.runner.notes] if job else []
    if not is_finished:
        notes.insert(0, "interrupted" + ("" if finding else " before any bound was confirmed"))
    elif finding is None:
        notes.append("the budget ran out before any bound was confirmed: raise --samples or --time")
    notes += finding.notes if finding else ()
    if job and job.budget.has_time_limit and job.budget.seconds_to_cutoff < 0:
        notes.append("this took longer than --time: compiling and a batch cannot be cut short")
    result = Result(
        mechanism=setting.mechanism.name,
        file=display_path(setting.mechanism.file),
        params=Fields(setting.params),
        claim=Fields(case.claim._as_data()),
        neighbours=case.domain._relation,
        verdict=verdict,
        method=finding.method if finding else "counts",
        guarantee=finding.guarantee if finding else "finite_sample",
        claimed=case.claim._claimed,
        lower=finding.lower if finding else 0.0,
        estimate=finding.estimate if finding else None,
        upper=finding.upper if finding else None,
        scope=scope_of(case, finding),
        samples=job.budget.used if job else 0,
        seconds=round(job.budget.elapsed, 3) if job else 0.0,
        pairs=job.pairs_tried if job else 0,
        sizes=sorted(job.sizes_tried) if job else [],
        witness=witness_of(case, finding),
        curve=[Fields(delta=d, lower=e) for d, e in zip(DELTAS, finding.curve(), strict=True)]
        if finding and finding.evidence
        else [],
        diagnostics=Fields(finding.diagnostics) if finding and finding.diagnostics else None,
        notes=notes,
        distributions=finding.distributions() if finding else None,
        progress=_progress(finding) if finding else [],
        biased_low=scope_of(case, finding) == "witness" or bool(finding and finding.is_biased_low),
    )
    if not (job and finding and verdict == "not_refuted" and finding.estimate is not None):
        return result
    return with_power(result, finding.resolution, is_whole=is_whole(as_read(job), finding))


def _verdict(case: Case, finding: Finding | None, is_finished: bool) -> str:
    if finding and case.claim._is_refuted_by(finding.lower):
        return "violated"
    if not (finding and finding.could_refute and is_finished):
        return "inconclusive"
    holds = finding.upper is not None and not case.claim._is_refuted_by(finding.upper)
    return "verified" if finding.is_complete and holds else "not_refuted"


def _progress(finding: Finding) -> list[Fields]:
    """Return the bound at a few numbers of runs, which always include the last."""
    looks = [Fields(samples=runs, lower=lower) for runs, lower in finding.progress().items()]
    return looks[::-1][:: len(looks) // _MOST_LOOKS + 1][::-1]


def scope_of(case: Case, finding: Finding | None) -> str:
    """Name what the upper bound holds for: the population, the domain or only the witness."""
    if isinstance(case.claim, PopulationClaim):
        return "population"
    return "domain" if finding and finding.is_complete else "witness"


def witness_of(case: Case, finding: Finding | None) -> Fields | None:
    """Return the witness as a report holds it, after checking that its pair are neighbours."""
    if finding is None or not finding.evidence:
        return None
    domain, pair = case.domain, finding.pair
    evidence = finding.evidence | {"event": Fields(finding.evidence["event"])}
    if pair is None:
        return Fields(a=None, b=None, **evidence)
    evidence["interval"] = finding.interval
    if not domain._are_neighbours(pair):
        raise RuntimeError("the search gave a witness that is no pair of neighbours in the domain")
    return Fields(pair_as_data(pair), difference=domain._difference(pair), **evidence)

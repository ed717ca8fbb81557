"""Turns the membership scores of a job that was run elsewhere into a report."""

import math
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import bdtr

from auditor.core.counts import DELTAS
from auditor.core.error_budget import ErrorBudget
from auditor.errors import AuditError, display_path
from auditor.methods.scores import attacks_on, best_of, loss_shown
from auditor.options import SCORES, Options
from auditor.report.model import Fields, Report, Result
from auditor.report.power import with_power
from auditor.spec.claims import ABSOLUTE_SLACK, RELATIVE_SLACK, ApproxDP, Claim
from auditor.spec.record_types import Columns, Integer, Real
from auditor.spec.table import Table
from auditor.version import __version__

_INDEPENDENT = (
    "each row is from a run of its own, with the members' on one dataset and the others' on one "
    "neighbour of it, and all are scored alike"
)
_ONE_RUN = (
    "a fair coin of its own made each row a member or not, and the scores depend on the coins "
    "through the release alone"
)
# Fair coins are taken to be ruled out if they split so unevenly less often than this.
_UNFAIR = 1e-4
# A table's errors may advise arguments of `Table`, which the command does not have.
_OF_TABLE = re.compile(r"\bTable\b|mechanism|columns=|decimal=")
_FORM = "Give a CSV file with a column member, of 1 or 0, and a column score, of finite numbers."
_CONFIDENCES = (0.99, 0.95, 0.9)
_ROC_POINTS = 60


def read_scores(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the members' scores and the others', from the columns `member` and `score`."""
    fields = Columns({"member": Integer(0, 1), "score": Real(-math.inf, math.inf)})
    try:
        rows: Any = Table(path)._read(fields, Path()).records
    except AuditError as error:
        said = [x for x in re.split(r"(?<=\.) (?=[A-Z])", error.message) if not _OF_TABLE.search(x)]
        raise AuditError(" ".join([*said, _FORM]), error.location) from None
    return rows["score"][rows["member"] == 1], rows["score"][rows["member"] == 0]


def report_on_scores(
    members: Any, others: Any, claim: Any, is_one_run: Any, options: Options, path: str = ""
) -> Report[Result]:
    """Test a claim on two sets of scores. `methods.scores.attacks_on` states the guarantee."""
    started = time.monotonic()
    if not isinstance(claim, Claim):
        raise AuditError(
            f"claim must be about all neighbours, as ApproxDP(1, 1e-5) is, but is {claim!r}."
        )
    if not isinstance(is_one_run, bool):
        raise AuditError(f"one_run must be True or False, but is {is_one_run!r}.")
    sides = _checked("members", members, path), _checked("others", others, path)
    counts = [side.size for side in sides]
    if is_one_run and 2 * bdtr(min(counts), sum(counts), 0.5) < _UNFAIR:
        raise AuditError(
            f"fair coins would not give {counts[0]:,} members and {counts[1]:,} others, and one "
            "run is audited only if they chose the members. List every canary that had a coin, "
            "and no other record.",
            path or None,
        )
    scores = np.concatenate(sides)
    ties = np.random.default_rng(options.seed).random(scores.size)
    ranked = np.lexsort([ties, -scores]) < counts[0]

    distance, errors = claim._distance, ErrorBudget(1 - options.confidence)
    lower, best = best_of(attacks_on(ranked, errors, is_one_run=is_one_run), distance)
    is_refuted = claim._is_refuted_by(lower)
    why_not = None if is_refuted else _shortfall(distance, ranked, is_one_run, errors.rate)
    if not why_not and not is_refuted and np.ptp(np.arctan(scores)) == 0:
        why_not = "all the scores are equal, so they say nothing about the claim"
    curve = [Fields(delta=d, lower=loss_shown(best, ApproxDP(0, d)._distance)) for d in DELTAS]
    result = Result(
        mechanism=Path(path).stem or SCORES,
        file=path and display_path(path),
        params=Fields(),
        claim=Fields(claim._as_data()),
        neighbours="add_remove",
        verdict="violated" if is_refuted else "inconclusive" if why_not else "not_refuted",
        method=SCORES,
        guarantee="finite_sample",
        claimed=claim._claimed,
        lower=lower,
        estimate=max(lower, float(distance._loss_of_event(*best.frequencies))),
        upper=None,
        scope="witness",
        samples=1 if is_one_run else scores.size,
        seconds=round(time.monotonic() - started, 3),
        pairs=scores.size if is_one_run else 1,
        sizes=[],
        witness=Fields(
            a=None,
            b=None,
            difference=_ONE_RUN if is_one_run else _INDEPENDENT,
            event=Fields(description=best.description),
            one_run=is_one_run,
            members=counts[0],
            others=counts[1],
            roc=_roc(ranked),
        ),
        curve=curve,
        diagnostics=None,
        notes=[why_not] if why_not else [],
        biased_low=True,
    )
    if result.verdict == "not_refuted":
        result = with_power(result, None, is_whole=False)
    return Report(__version__, options.seed, options.confidence, [result], [])


def _checked(name: str, given: Any, path: str) -> np.ndarray:
    try:
        scores = np.asarray(given, float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AuditError(f"{name} must be a list or an array of numbers: {error}.") from None
    if scores.ndim != 1:
        raise AuditError(f"{name} must hold one score for each row, but has shape {scores.shape}.")
    if scores.size == 0:
        raise AuditError(f"there are no {name}. Give scores of both kinds.", path or None)
    if (missing := np.flatnonzero(np.isnan(scores))).size:
        raise AuditError(
            f"{name}[{missing[0]}] is NaN. Give every row a score: dropping rows biases the bound."
        )
    return scores


def _shortfall(claim: Claim, ranked: np.ndarray, is_one_run: bool, rate: float) -> str | None:
    """Explain why no scores could refute the claim, and what would. Return None if some could."""
    loss = claim._claimed * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK

    def can_refute(rate: float) -> bool:
        perfect = attacks_on(np.sort(ranked)[::-1], ErrorBudget(rate), is_one_run=is_one_run)
        return any(attack.exceeds(claim, loss) for attack in perfect)

    if can_refute(rate):
        return None
    confidence = next((each for each in _CONFIDENCES if can_refute(1 - each)), None)
    return (
        f"even if every member outscored every other, {ranked.size:,} rows could not refute the "
        "claim at this confidence. "
        + (f"--confidence {confidence} would do" if confidence else "Score more rows")
    )


def _roc(ranked: np.ndarray) -> list[list[float]]:
    """Give points of the ROC curve, as false and true positive rates, closest at both corners."""
    rows = np.geomspace(1, ranked.size, _ROC_POINTS).round().astype(int)
    evenly = np.linspace(0, ranked.size, _ROC_POINTS).astype(int)
    counts = np.vstack([[0, 0], np.column_stack([~ranked, ranked]).cumsum(axis=0)])
    return (counts / counts[-1])[np.unique([rows, ranked.size - rows, evenly])].tolist()

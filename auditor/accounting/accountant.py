"""Accounts for one job's noise beside its audit, and writes the result's `accounting` field."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from auditor.accounting.accounts import Step
from auditor.accounting.calls import Answer
from auditor.accounting.composition import needed_growth
from auditor.accounting.draws import Place
from auditor.accounting.runs import Obstacle, OutOfCalls
from auditor.accounting.search import Search
from auditor.backends.remote import NoAnswer
from auditor.cutoff import CutOff
from auditor.errors import AuditError, own_fault
from auditor.job import Job
from auditor.options import ONE_RUN
from auditor.program.survey import cost_of
from auditor.program.tracing import NotTraceable
from auditor.report.model import COVERED, PROVED, UNAVAILABLE, UNCOVERED, Fields
from auditor.spec.datasets import Pair, pair_as_data

_ONE_RUN = "--method one-run makes too few calls for it. Leave that option out"
_FEW_CALLS = "the budget leaves too few calls for one pair. Raise --samples"
_UNFINISHED = "the audit stopped before a pair was accounted. Raise --time"
_TOO_LARGE = "one run holds too many numbers to replay. Audit a smaller instance"
# A replay keeps several copies of what a model's run holds, which for so many is near 2 GB.
_MOST_HELD = 64_000_000
_NO_PAIR = "the model can be run on no pair that was tried"


class Accountant:
    """An accountant never sets a bound of the job's. It only points the search at a pair."""

    def __init__(self, job: Job, seed: int) -> None:
        self._job, self._seed = job, seed
        self._search: Search | None = None
        self._reason: str | None = None
        self._is_started = False
        self.stored_loss: float | None = None

    def explore(self, stored: tuple[Pair, int, bool] | None) -> None:
        """Search for the dearest pair, before the audit does.

        A `stored` pair is accounted first, on its seed and its path, and gives `stored_loss`.
        """
        job = self._job

        def work() -> None:
            if job.method == ONE_RUN:
                raise Obstacle(_ONE_RUN)
            if (program := job.runner.typical_program) and cost_of(program).held > _MOST_HELD:
                raise Obstacle(_TOO_LARGE)
            job.stage = "accounting"
            self._search = Search(job, self._seed)
            if stored:
                self.stored_loss = self._search.loss_of(*stored)
            self._search.explore()
            if job.runner.setting.mechanism.is_black_box:
                job.runner.noise_shifts = self._search.noise_shifts()

        self._unless_obstructed(work)
        self._is_started = True
        if (worst := self.worst) and not worst.is_covered:
            job.leads.add(worst.subject.pair)
            job.leads.is_uncovered = True

    def revisit(self) -> None:
        """Account for the audit's own worst pair too, if the claim is covered so far."""
        best, search, worst = self._job.best, self._search, self.worst
        if best and best.pair and search and worst and worst.is_covered and not best.is_complete:
            self._unless_obstructed(partial(search.revisit, best.pair))

    def _unless_obstructed(self, work: Callable[[], None]) -> None:
        try:
            work()
        except OutOfCalls:
            self._reason = None if self.worst else _FEW_CALLS
        except (Obstacle, NoAnswer) as obstacle:
            # A pair that is not covered stays so, whatever happens on another.
            if not (self.worst and not self.worst.is_covered):
                self._reason = str(obstacle)
        except (AuditError, CutOff, NotTraceable):
            raise
        except Exception as error:  # The verdict does not rest on accounting, so the audit goes on.
            if os.environ.get("DPAUDIT_DEBUG"):
                raise
            self._reason = own_fault("accounting", error)

    @property
    def seconds_per_call(self) -> float:
        return self._search.seconds / max(self._search.calls, 1) if self._search else 0.0

    @property
    def worst(self) -> Answer | None:
        return self._search.worst if self._search and not self._reason else None

    def fields(self, *, is_verified: bool) -> Fields:
        job, worst, search = self._job, self.worst, self._search
        found = Fields(
            status=UNAVAILABLE, loss=None, scope="runs", reason=None, pair=None, steps=[]
        )
        found |= {"pairs": len(search.pairs) if search else 0}
        if is_verified:
            assert job.best is not None
            return Fields(found, status=PROVED, loss=job.best.upper, scope="domain")
        if worst is None:
            return Fields(
                found, reason=self._reason or (_NO_PAIR if self._is_started else _UNFINISHED)
            )
        account, pair = worst.account, worst.subject.pair
        if worst.is_covered and job.best and job.best.lower > account.loss * 1.001 + 1e-6:
            reason = (
                f"the runs that were replayed account for {account.loss:.4g}, and the search shows "
                "more, so they missed a rare path or a leak in floating point. Go by the search"
            )
            return Fields(found, reason=reason)
        is_short = not replace(account, fault=None).is_within(job.claim)
        growth = needed_growth(account.charges, job.claim) if is_short and account.charges else None
        return Fields(
            found,
            status=COVERED if worst.is_covered else UNCOVERED,
            loss=account.loss,
            reason=worst.cause,
            pair=Fields(pair_as_data(pair), difference=job.domain._difference(pair)),
            steps=_listed(account.steps, growth),
            seed=worst.subject.seed,
            opens_gates=worst.subject.opens_gates,
        )


def _listed(steps: Iterable[Step], growth: float | None) -> list[Fields]:
    """Give each place one entry, with the figures of its dearest step. The dearest comes first."""
    by_place: dict[Place, list[Step]] = defaultdict(list)
    for step in steps:
        by_place[step.place._replace(path=0)].append(step)

    def size(step: Step) -> float:
        return step.sensitivity / (step.scale or 1)

    listed: list[tuple[float, Fields]] = []
    for place, own in by_place.items():
        top = max(own, key=size)
        entry: dict[str, Any] = {
            "name": place.name,
            "file": place.file,
            "line": place.line,
            "within": place.within,
            "distribution": top.distribution,
            "scale": top.scale,
            "sensitivity": top.sensitivity,
            "count": len(own),
            "sampling_rate": top.rate,
            "needed_scale": top.scale * growth
            if top.scale and growth and growth < math.inf
            else None,
        }
        listed.append((-sum(map(size, own)), Fields(entry)))
    return [entry for _, entry in sorted(listed, key=lambda each: each[0])]

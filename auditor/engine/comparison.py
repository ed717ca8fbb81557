"""Measures the seven variants of privacy, generalization and stability, for each setting."""

import difflib
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from auditor.backends.budget import Budget
from auditor.core.counts import DELTAS
from auditor.core.error_budget import ErrorBudget
from auditor.cutoff import cut_off_after
from auditor.engine import measures
from auditor.engine.measures import GROUPS, Planner, Task, obstacle
from auditor.engine.proving import reconciled_with_search
from auditor.engine.reconciliation import raised_by_curves, raised_by_witnesses, reconciled
from auditor.engine.series import Series
from auditor.errors import AuditError, Inconclusive, display_path
from auditor.job import Finding, Job, Leads
from auditor.options import ONE_RUN, Options
from auditor.proof.prover import Proof
from auditor.report.columns import LEAVE_ONE_OUT, NOT_ASKED_FOR
from auditor.report.losses import is_growing
from auditor.report.model import Column, Fields
from auditor.spec.cases import Case, Setting
from auditor.spec.datasets import Pair
from auditor.spec.domain import Domain
from auditor.spec.pairs import ChosenPairs

# Of a given budget, a second try gets this much for each part that the first search got.
_SECOND_TRY = 0.25


class _Measured(NamedTuple):
    """This is one task's entry, with the pairs that it speaks of and its witness's pair."""

    entry: Fields
    domain: Domain
    pair: Pair | None
    # The witness shows at least this ε at the comparison's δ.
    approximate: float


class Comparison(Series[Column]):
    """A comparison runs the tasks of `compare`, each with randomness and an error share of its own.

    The worst-case variants pool their pairs. Each starts from the best of those before it, and then
    has a second try on the best of those after it. Each person's KL comes before all of them, since
    it is quick and is often what the user is waiting for.
    """

    def __init__(
        self,
        settings: Sequence[Setting],
        options: Options,
        delta: float,
        failure_probability: float,
        only: Sequence[str] = (),
        posterior: Any = None,
    ) -> None:
        if options.method == ONE_RUN:
            raise AuditError(
                "the one-run method tests a claim, and compare measures many variants on many "
                "runs. Use it with check, or leave the method out."
            )
        super().__init__(settings, options)
        self._held, self._posterior = (delta, failure_probability), posterior
        self._wanted = _entries_named(only or ([] if posterior is None else [LEAVE_ONE_OUT]))
        if posterior is not None and LEAVE_ONE_OUT not in self._wanted:
            raise AuditError(
                f"the fit would not be used: only {LEAVE_ONE_OUT} reads a given posterior, and it "
                f"was not asked for. Add {LEAVE_ONE_OUT} to the entries, or leave the fit out."
            )
        self._found: list[dict[str, dict[int, _Measured]]] = [{} for _ in settings]
        self._notes: list[dict[str, None]] = [{} for _ in settings]
        self._spent = np.zeros((len(settings), 2))

    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None:
        planned = enumerate(Planner(self.settings[number], self._posterior).tasks(*self._held))
        tasks = {place: task for place, task in planned if self._wanted.intersection(task.names)}
        searches = [place for place, task in tasks.items() if task.is_worst_case]
        # A step is a task's place, and then a 1 for a second try, which the last search lacks.
        weights: dict[tuple[int, ...], float] = {(place,): tasks[place].weight for place in tasks}
        weights |= {(place, 1): _SECOND_TRY * tasks[place].weight for place in searches[:-1]}
        leading = [place for place, task in tasks.items() if LEAVE_ONE_OUT in task.names]
        order = sorted(weights, key=lambda x: (x[0] not in leading, x[0] not in searches, len(x)))
        # An entry is announced after the last of its first tries, unless the report follows.
        lasts = {name: (place,) for place, task in tasks.items() for name in task.names}
        shares = {step: errors.take(1 / len(order), tasks[step[0]].names[0]) for step in order}
        jobs, leads, started = dict[int, Job](), Leads(), time.monotonic()
        self._try_population(self.settings[number])
        for done, step in enumerate(order):
            place, task = step[0], tasks[step[0]]
            case = _second_try(task.case, jobs.pop(place)) if place in jobs else task.case
            if case is None:
                continue
            share = weights[step] / sum(weights[later] for later in order[done:])
            runs, elapsed = self._spent[number]
            samples = self._options.samples
            budget = Budget(
                None if samples is None else int(share * (samples - runs)),
                None if seconds is None else share * (seconds - elapsed),
                part=task.weight / sum(each.weight for each in tasks.values()),
            )
            job, found = self._runners.run(
                case,
                partial(self._work, number, task, leads),
                budget,
                stream=(number, *step),
                errors=shares[step],
                on_progress=partial(self._progress, number),
            )
            if task.is_worst_case:
                jobs[place] = job
            witness = self._shown_by(job.best) if job.best and task.is_worst_case else (None, 0.0)
            for name, entry in zip(task.names, found, strict=True):
                self._keep(number, name, place, _Measured(entry, task.case.domain, *witness))
            self._spent[number] = runs + budget.used, time.monotonic() - started
            is_end = step == order[-1] and number == len(self.settings) - 1
            for name in task.names:
                if name in self._wanted and lasts[name] == step and not is_end:
                    self._announce(number, name)

    def _announce(self, number: int, name: str) -> None:
        own = [each.entry for each in self._found[number][name].values()]
        self.on_entry(number, name, measures.of_people(own) if name == "personal_dp" else own[0])

    def _shown_by(self, best: Finding) -> tuple[Pair | None, float]:
        """Return a witness's pair, and the ε that its curve shows at our δ or a larger one."""
        with jax.enable_x64(True):
            curve = best.curve() if best.evidence and "approx_dp" in self._wanted else ()
        shown = (lower for at, lower in zip(DELTAS, curve, strict=False) if at >= self._held[0])
        return best.pair, max(shown, default=0.0)

    def _keep(self, number: int, name: str, place: int, new: _Measured) -> None:
        """Keep a task's first entry, or that of its second try if this shows more."""
        found = self._found[number]
        old = found.get(name, {}).get(place)
        if old is None or new.entry.get("lower", 0.0) > old.entry.get("lower", 0.0):
            # After Ctrl-C another thread may be reading the old ones.
            self._found[number] = found | {name: found.get(name, {}) | {place: new}}

    def _try_population(self, setting: Setting) -> None:
        """Refuse a population that leaves the domain before the long searches, and not after."""
        bare = replace(setting, population=None)
        if any(obstacle(bare, name) != obstacle(setting, name) for name in self._wanted):
            with jax.enable_x64(True):
                self._runners.population(setting).try_records()

    def _work(self, number: int, task: Task, leads: Leads, job: Job) -> tuple[Job, list[Fields]]:
        if task.is_worst_case:
            job.leads = leads
        proof = Proof()
        if task.names[0] in GROUPS["variants"]:
            with cut_off_after(job.budget.seconds_to_cutoff):
                proof = self._runners.proof(job, task.case.domain)
        try:
            found = task.measure(job)
            measured = job.best
            proof = reconciled_with_search(job, proof) if task.is_worst_case else proof
            found = found if job.best is measured else [measures.of_finding(task.case, job.best)]
        except Inconclusive as reason:
            found = measures.of_failure(reason, len(task.names))
        if proof.loss is not None:
            found[0] = measures.with_proof(found[0], proof)
        self._notes[number] |= job.runner.notes
        self._keep_for_saving(number, job)
        if task.is_worst_case and job.best and job.best.pair and job.best.lower > 0:
            leads.add(job.best.pair)
        return job, found

    def _result(self, number: int) -> Column:
        setting, found, delta = self.settings[number], self._found[number], self._held[0]
        firsts = {name: next(iter(each.values())) for name, each in found.items()}

        def of_person(own: _Measured) -> Fields:
            theirs = {
                name: other.entry
                for name, other in firsts.items()
                if name != "personal_dp" and other.pair and own.domain._are_neighbours(other.pair)
            }
            return raised_by_witnesses(own.entry, theirs, delta)

        def entry(name: str) -> Fields:
            if name not in self._wanted:
                return measures.unavailable(NOT_ASKED_FOR)
            if name not in found:
                return measures.unavailable(obstacle(setting, name) or "the run was interrupted")
            if name == "personal_dp":
                return measures.of_people([of_person(own) for own in found[name].values()])
            if name == "approx_dp":
                every = ((key, x) for key, each in found.items() for x in each.values())
                curves = [(key, x.entry, x.approximate) for key, x in every if key != name]
                return raised_by_curves(firsts[name].entry, [x for x in curves if x[2] > 0])
            return firsts[name].entry

        measured = {name: entry(name) for name in itertools.chain(*GROUPS.values())}
        neighbours = {name: first.domain._relation for name, first in firsts.items()}
        entries = reconciled(measured, neighbours, delta)
        groups: dict[str, Any] = {
            key: Fields({name: entries[name] for name in GROUPS[key]}) for key in GROUPS
        }
        return Column(
            mechanism=setting.mechanism.name,
            file=display_path(setting.mechanism.file),
            params=Fields(setting.params),
            neighbours=setting.domain._relation,
            samples=int(self._spent[number, 0]),
            seconds=round(float(self._spent[number, 1]), 3),
            notes=list(self._notes[number]),
            **groups,
        )


def _second_try(case: Case, first: Job) -> Case | None:
    """Narrow a case to the other variants' best pairs that its search did not judge, if any."""
    best = first.best
    if best is None or best.is_complete or best.lower == math.inf or is_growing(best.notes):
        return None
    missed = [pair for pair in first.leads.within(case.domain) if not first.has_judged(pair)]
    return replace(case, domain=ChosenPairs(case.domain, missed)) if missed else None


def _entries_named(names: Sequence[str]) -> set[str]:
    """Return the entries that these names ask for. A group names its entries, and no name all."""
    known = {name: (name,) for name in itertools.chain(*GROUPS.values())} | GROUPS
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {close[0]}? " if close else ""
            raise AuditError(
                f"compare has no entry {name}. {advice}Choose from: {', '.join(known)}."
            )
    return {entry for name in names or known for entry in known[name]}

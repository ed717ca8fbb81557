"""Chooses the methods for a job, runs them in turn, and keeps the best bound that they give."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar

from auditor.average.typical import TypicalPairs
from auditor.backends.decoded import ENCLOSED, RECOVERED, PeeledRunner
from auditor.backends.remote import NoAnswer
from auditor.backends.threads import single_threaded_blas
from auditor.core.error_budget import ErrorBudget
from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods.base import Method, refusal
from auditor.methods.enclosed import EnclosedTail
from auditor.methods.enumeration import Enumeration
from auditor.methods.gaussian_null import GaussianNull
from auditor.methods.impossible import ImpossibleOutputs
from auditor.methods.integration import Integration
from auditor.methods.obstacles import note_on_obstacle
from auditor.methods.one_run import OneRun
from auditor.methods.posterior import Posterior
from auditor.methods.reading import reader_for, survives_floats
from auditor.methods.retrial import CANNOT_BE_MEASURED, Retrial
from auditor.methods.sampling import QuickCounts, Sampling


class Reading(Method[PeeledRunner]):
    """This method lets others audit the noisy values behind the release, in its place.

    Guarantee: that of those methods, since what they read is computed from the release.
    """

    reads: ClassVar[str]

    @abstractmethod
    def _methods(self) -> list[type[Method[Any]]]: ...

    def applies(self) -> bool:
        self._reader, self._has_ended = reader_for(self.job, self.reads), False
        return self._reader is not None

    def search(self, error_rate: float) -> Sequence[PeeledRunner]:
        return [self._reader] if self._reader else []

    def confirm(self, witnesses: Sequence[PeeledRunner], errors: ErrorBudget) -> Iterator[Finding]:
        job, earlier, inner = self.job, self.job.best, self._job_on(witnesses[0])
        has_ended = _try_in_turn(inner, errors, self._methods()) is None
        found, job.best, job.pairs_tried = inner.best, earlier, inner.pairs_tried
        if found and (found.pair is None or survives_floats(job, witnesses[0], found.pair)):
            self._has_ended = has_ended and not witnesses[0].has_skipped
            yield found
        if not self.ends_audit():
            job.budget.plan(job.runner)

    def _job_on(self, reader: PeeledRunner) -> Job:
        """Copy the job for a reader. The job shows the copy's progress, in case of Ctrl-C."""
        job = self.job

        def on_progress(inner: Job) -> None:
            job.best, job.stage = inner.best or job.best, inner.stage
            job.on_progress(job)

        return replace(job, runner=reader, best=None, on_progress=on_progress)

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        if retrial.witness.event_data.get("reads") != self.reads:
            return None
        if (reader := reader_for(self.job, self.reads)) is None:
            raise NotApplicable(CANNOT_BE_MEASURED)
        job, retrial.job = self.job, self._job_on(reader)
        try:
            _reconfirm_by(retrial, self._methods())
            found = retrial.job.best
        finally:
            job.best, retrial.job = None, job
        if found is None:
            raise NotApplicable(CANNOT_BE_MEASURED)
        return [found]


class Recovered(Reading):
    """Values that the release determines have its very loss, so any method may audit them."""

    chosen_by = ("auto", "exact", "trace", "counts")
    # The rest is for the release itself, in case floating point or some dataset spoils the reading.
    share = 0.8
    reads = RECOVERED

    def _methods(self) -> list[type[Method[Any]]]:
        return [kind for kind in METHODS if not issubclass(kind, Reading)]

    def ends_audit(self) -> bool:
        return self._has_ended or self.job.is_refuted


class Enclosed(Reading):
    """Values that the release only encloses serve the methods for rare events."""

    chosen_by = ("auto", "trace")
    share = 0.25
    reads = ENCLOSED

    def _methods(self) -> list[type[Method[Any]]]:
        return [EnclosedTail, GaussianNull]

    def ends_audit(self) -> bool:
        """Against a claim of 0 the loss is being measured, and a common event may show more."""
        job = self.job
        return job.is_refuted and job.claim._claimed > 0 and not job.budget.is_given


# In the order in which they are tried: the tightest first, and last the one that always applies.
METHODS: list[type[Method[Any]]] = [
    OneRun,
    TypicalPairs,
    Posterior,
    Recovered,
    Enumeration,
    Integration,
    ImpossibleOutputs,
    Enclosed,
    GaussianNull,
    QuickCounts,
    Sampling,
]


def bound_loss(job: Job, errors: ErrorBudget) -> None:
    """Try each method that the job allows until one ends the audit, and keep the bound in the job.

    Guarantee: every bound that is found holds, except with the probability of `errors` in all.
    """
    if obstacles := _try_in_turn(job, errors, METHODS):
        raise refusal(job, obstacles[0]) from obstacles[0]


def _try_in_turn(
    job: Job, errors: ErrorBudget, methods: Sequence[type[Method[Any]]]
) -> list[NotApplicable] | None:
    """Return None once a method ends the audit, or else the reasons why some did not apply."""
    obstacles: list[NotApplicable] = []
    # A mechanism that cannot use our threads may be using BLAS's.
    with single_threaded_blas() if job.runner.is_thread_safe else nullcontext():
        for method in (kind(job) for kind in methods if job.method in kind.chosen_by):
            try:
                if not method.applies():
                    continue
                share = method.share * errors.share_left
                _apply(method, errors.take(share, type(method).__name__))
            except NotApplicable as obstacle:
                obstacles.append(obstacle)
                continue
            except NoAnswer:  # The runner's notes say why. A violation that was shown stands.
                found = job.best or Finding.of_nothing("counts")
                job.best = replace(found, could_refute=False, notes=())
                return None
            if method.ends_audit():
                _note_obstacle(job, obstacles)
                return None
    return obstacles


def reconfirm(retrial: Retrial) -> None:
    """Let the first method that takes a stored witness bound it, and keep the bound in the job."""
    _reconfirm_by(retrial, sorted(METHODS, key=lambda kind: not issubclass(kind, Reading)))


def _reconfirm_by(retrial: Retrial, methods: Sequence[type[Method[Any]]]) -> None:
    job = retrial.job
    for method in (kind(job) for kind in methods if not kind.is_screen):
        if (findings := method.reconfirm(retrial)) is not None:
            return _keep(job, findings)
    return None


def _apply(method: Method[Any], errors: ErrorBudget) -> None:
    """Let one method search, and then confirm what it found."""
    job = method.job
    with method.planned():
        job.stage = "searching"
        witnesses = method.search(errors.rate)
        job.stage = "confirming"
        findings = method.confirm(witnesses, errors) if witnesses else ()
        if method.is_screen:
            findings = (each for each in findings if job.claim._is_refuted_by(each.lower))
        _keep(job, findings)


def _keep(job: Job, findings: Iterable[Finding]) -> None:
    """Hold each of a method's bounds in turn as the job's, unless an earlier method's is higher."""
    earlier = job.best
    for found in findings:
        if earlier is None or found.lower > earlier.lower:
            job.best = found
        elif (
            found.resolution and found.could_refute and not job.claim._is_refuted_by(earlier.lower)
        ):
            # These runs do not show another sampler's reach, but mark an exact result as a bound.
            resolution = found.resolution if earlier.guarantee == "exact" else None
            job.best = replace(earlier, notes=(*earlier.notes, *found.notes), resolution=resolution)
        else:
            job.best = earlier


def _note_obstacle(job: Job, obstacles: list[NotApplicable]) -> None:
    """Tell the user why the tightest method that was tried did not apply."""
    # A violation or a proof needs no tighter bound. Against a claim of 0, the loss is measured.
    is_settled = (job.is_refuted and job.claim._claimed) or job.budget.is_short
    note = note_on_obstacle(job, str(obstacles[0])) if obstacles and not is_settled else None
    if note and job.best:
        job.best = replace(job.best, notes=(*job.best.notes, note))

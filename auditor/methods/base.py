"""Defines the interface that every way of bounding a privacy loss has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import ClassVar, Generic, TypeVar

from auditor.core.error_budget import ErrorBudget
from auditor.errors import AuditError, NotApplicable
from auditor.job import Finding, Job
from auditor.methods.retrial import Kind, Retrial, Shown

Witness = TypeVar("Witness")


class Method(ABC, Generic[Witness]):
    """A method searches for witnesses, and bounds the loss that they show, for one job.

    The search may be as greedy as it likes, since the bound must hold for any witness that was
    frozen before it. Each step may raise NotApplicable with the reason why, and the next method is
    then tried. To add a method, list its class in `engine.pipeline.METHODS`.
    """

    # The values of --method under which it is tried.
    chosen_by: ClassVar[tuple[str, ...]]
    # Its share of the error budget that the earlier methods left.
    share: ClassVar[float] = 1.0
    # A screen looks for one kind of violation ahead of the others, and keeps no lesser bound.
    is_screen: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def applies(self) -> bool:
        """Return False to be passed over silently, or raise NotApplicable to tell the user why."""

    def planned(self) -> AbstractContextManager[None]:
        """Plan the runs and the time of a search and its confirmation, which happen inside this."""
        return nullcontext()

    @abstractmethod
    def search(self, error_rate: float) -> Sequence[Witness]:
        """Choose the witnesses. The rate that their bounds will share is only for planning."""

    @abstractmethod
    def confirm(self, witnesses: Sequence[Witness], errors: ErrorBudget) -> Iterator[Finding]:
        """Yield bounds as the work goes on. Each replaces the one before it."""

    def ends_audit(self) -> bool:
        """Say whether, now that it has run, the later methods have nothing to add."""
        return self.job.is_refuted or not self.is_screen

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        """Bound a stored witness's loss with no search, or return None to leave it to the others.

        Raising NotApplicable, at any point, starts a new search on the stored pair.
        """
        return None


class ExactMethod(Method[Finding]):
    """An exact bound holds however its pair was chosen, so the search's own figure is final."""

    share = 0.0

    def confirm(self, witnesses: Sequence[Finding], errors: ErrorBudget) -> Iterator[Finding]:
        yield from witnesses

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        """Compute the stored pair's whole loss, which a computed witness's event attains."""
        found: Sequence[Finding] = ()
        if retrial.witness.kind is Kind.COMPUTED:
            with suppress(NotApplicable):
                found = self.search(0.0)
        if found and retrial.witness.event_data.get("axes"):
            retrial.shown = Shown(found[0].interval)
        return found or None


def refusal(job: Job, reason: NotApplicable) -> AuditError:
    """Make the error for a mechanism that none of the methods asked for can audit."""
    mechanism = job.runner.setting.mechanism
    if job.method == "auto":
        return AuditError(
            f"{mechanism.name} cannot be audited, because {reason}.", mechanism.location
        )
    return AuditError(
        f"the {job.method} method cannot audit {mechanism.name}, because {reason}. "
        "Leave the method out, and one is chosen for you.",
        mechanism.location,
    )

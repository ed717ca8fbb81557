"""Defines what the search asks of the process that runs the mechanism, and what it gets back.

Worker processes import this module, so it must not import JAX.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from auditor.accounting import black_boxes
from auditor.accounting.accounts import Account
from auditor.accounting.causes import cause_of
from auditor.accounting.pairs import PairAccounts, Strategy
from auditor.accounting.runs import Execute, NoEnd, Obstacle, OutOfCalls, Subject, Survey
from auditor.accounting.tape import Closing, Tape
from auditor.backends.black_box import Caller
from auditor.cutoff import require_time
from auditor.spec.claims import Claim
from auditor.spec.datasets import Dataset


class Question(NamedTuple):
    """This asks for the cheapest account of one pair."""

    subject: Subject
    survey: Survey
    claim: Claim
    # This strategy did best so far.
    first: Strategy | None
    # Any account that is no dearer than this will do, since another pair already costs as much.
    bar: float
    # The path is an extra one, and is dropped if the two runs cannot be matched on it.
    is_extra: bool = False


class Answer(NamedTuple):
    subject: Subject
    account: Account
    strategy: Strategy
    is_covered: bool
    # This says why the claim is not covered, if there is more to it than a small scale.
    cause: str | None
    # Another seed may give another loss.
    is_adaptive: bool


def answer(execute: Execute, question: Question) -> Answer | None:
    """Account for one pair. This may raise Obstacle."""
    accounts = PairAccounts(execute, question.subject, question.survey, question.claim)
    try:
        attempt = accounts.cheapest(question.first, question.bar)
        account, cause = attempt.account, None
        if question.is_extra and account.fault:
            return None
        is_covered = account.is_within(question.claim)
        if not is_covered and (account.fault or account.loss > question.bar):
            account, cause = cause_of(accounts, attempt)
    except Obstacle as obstacle:
        if question.is_extra:
            return None
        if isinstance(obstacle, NoEnd) and question.subject.is_steered:
            return answer(
                execute, question._replace(subject=question.subject._replace(is_steered=False))
            )
        raise
    is_adaptive = attempt.strategy.plan.closing is Closing.LAST or len(account.steps) > 1
    is_adaptive &= math.isfinite(account.loss)
    return Answer(question.subject, account, attempt.strategy, is_covered, cause, is_adaptive)


def counted(
    execute: Execute, most: float, function: Callable[..., Any], *arguments: Any
) -> tuple[Any, int]:
    """Return `function(execute, *arguments)`, or what stopped it, and the runs that it made."""
    calls = 0

    def limited(dataset: Dataset, tape: Tape) -> None:
        nonlocal calls
        if calls + 1 > most:
            raise OutOfCalls
        require_time()
        calls += 1
        execute(dataset, tape)

    try:
        return function(limited, *arguments), calls
    except (Obstacle, OutOfCalls) as stop:
        return stop.with_traceback(None), calls


def in_worker(caller: Caller, typical: Dataset, most: float, *call: Any) -> tuple[Any, int]:
    """Do as `counted` does, for a black box."""
    extra = black_boxes.warm_up(caller, typical) if most >= 1 else 0
    found, calls = counted(partial(black_boxes.execute, caller), most - extra, *call)
    return found, calls + extra

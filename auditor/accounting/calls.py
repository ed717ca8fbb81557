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
from auditor.accounting.runs import Execute, Obstacle, Subject, Survey, survey_of
from auditor.accounting.tape import Closing
from auditor.backends.black_box import Caller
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


def surveyed(execute: Execute, dataset: Dataset, seed: int) -> tuple[Survey | Obstacle, int]:
    try:
        return survey_of(execute, dataset, seed)
    except Obstacle as obstacle:
        return obstacle, 3


def answer(execute: Execute, question: Question) -> tuple[Answer | Obstacle | None, int]:
    """Return the answer, or the obstacle to one, with the number of runs that it took."""
    accounts = PairAccounts(execute, question.subject, question.survey, question.claim)
    try:
        attempt = accounts.cheapest(question.first, question.bar)
        account, cause = attempt.account, None
        if question.is_extra and account.fault:
            return None, accounts.runs.count
        is_covered = account.is_within(question.claim)
        if not is_covered and (account.fault or account.loss > question.bar):
            account, cause = cause_of(accounts, attempt)
    except Obstacle as obstacle:
        return None if question.is_extra else obstacle, accounts.runs.count
    is_adaptive = attempt.strategy.plan.closing is Closing.LAST or len(account.steps) > 1
    is_adaptive &= math.isfinite(account.loss)
    found = Answer(question.subject, account, attempt.strategy, is_covered, cause, is_adaptive)
    return found, accounts.runs.count


def in_worker(
    caller: Caller, typical: Dataset, function: Callable[..., tuple[Any, int]], *arguments: Any
) -> tuple[Any, int]:
    """Call `function` on a black box, and count the calls of the black box that it made."""
    extra = black_boxes.warm_up(caller, typical)
    found, calls = function(partial(black_boxes.execute, caller), *arguments)
    return found, calls + extra

"""Says why the noise does not cover a claim, after making sure that accounting is not to blame.

Worker processes import this module, so it must not import JAX.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from auditor.accounting.accounts import Account, norm_of
from auditor.accounting.composition import NORMAL, needed_growth
from auditor.accounting.draws import NOISE_LAWS, UNIFORM, UNTAKEN, Place
from auditor.accounting.pairs import Attempt, PairAccounts
from auditor.accounting.runs import UNSEEN, Obstacle, differing, fault_of, size_of, unpaired_place
from auditor.accounting.tape import Fault, Tape, draws_in
from auditor.spec.datasets import Dataset, split_public, take, with_public

_BY_SIZE = "depends on the number of records"
_FAULTS = {
    "release": "data reach {detail} with no noise on them",
    "form": "the form of the release depends on the data: {detail}",
    "steps": "the two datasets do not take the same noisy steps at {place}",
    "shape": "the noisy values of {place} have shapes {detail} on the two datasets",
    "scale": "the noise of {place} has scales {detail} on the two datasets, so its scale is taken "
    "from the data. Fix the scale, and any clip behind it, beforehand",
    "factor": "the noise is scaled at {place} by a factor that is taken from the data, as a clip "
    "or a batch's size may be: it is {detail} in two runs. Fix that factor beforehand",
    "rate": "the sampling rate of {place} is taken from the data: it is {detail} on the two "
    "datasets",
    "factor_by_size": f"the noise is scaled at {{place}} by a factor that {_BY_SIZE}: it is "
    "{detail} on the two datasets. Use a public size there",
    "rate_by_size": f"the sampling rate of {{place}} {_BY_SIZE}: it is {{detail}} on the two "
    "datasets. Fix the rate beforehand",
    "steps_by_size": f"the number of noisy steps at {{place}} {_BY_SIZE}. Fix it beforehand",
    "reused": "the noise of {place} is used more than once, or it or its key is released, so it "
    "can be subtracted. Draw fresh noise, with a new key, for each value",
    "one_sided": "the noise of {place} is one-sided, and cannot absorb a move in both directions",
    "unmet": "no shift of the noise of {place} makes up for the change in the data",
    "infinite": "a value that gets the noise of {place} is infinite or NaN on one dataset only",
    "constant": "the noise of {place} is the same in every run, since its key or seed is a "
    "constant. Pass it the mechanism's own key or rng",
}
_REFUSALS = {
    "shuffle": "the batches come from a shuffle, {place}, which earns none of the credit that "
    "Poisson sampling does. Give each record its own coin in each step",
    "coins_released": "the sampling coins of {place} show in the release, so the sampling earns no "
    "credit. Release nothing about a batch, not even its size, without noise",
    "coins_constant": "the draws of {place} are the same in every run, since their key or seed is "
    "a constant, so any batches that they pick earn no credit",
    "coins_reused": "the sampling coins of {place} repeat from step to step, so the sampling earns "
    "no credit. Draw them with a new key in each step",
    "factor": "the noise is scaled at {place} by a factor that depends on the batch that was "
    "drawn, such as its size: it is {detail} in two runs. Divide by the expected size",
    "scale": "the scale of {place} depends on the batch that was drawn: it is {detail} in two runs",
    "steps": "the noisy steps at {place} depend on the batch that was drawn. Add noise even to an "
    "empty batch",
    "gate": "a key that only one dataset has passes the threshold on {place} with probability "
    "{detail}, which δ must cover. Raise the threshold",
}
_REDRAWS, _REPEATS = 4, 32


def cause_of(accounts: PairAccounts, attempt: Attempt) -> tuple[Account, str | None]:
    """Explain an account that is over the claim, or raise Obstacle if it cannot be relied on.

    The explanation is None where the noise is simply too small.
    """
    account, plan, runs = attempt.account, attempt.strategy.plan, accounts.runs
    (a, b), refusal = accounts.subject.pair, account.refusal
    if plan.opens_gates and not account.fault:
        return account, _text(_REFUSALS, refusal) if refusal else None
    record = runs.run(a, plan)
    is_leak = account.fault is not None and account.fault.kind in ("release", "form")
    if is_leak and record.has_unseen_draws:
        raise Obstacle(UNSEEN)
    # A coarse release may repeat by luck, even where a library's own sampler randomises it.
    is_coarse = (
        is_leak
        and not record.observations
        and np.array_equal(record.release, record.release.round())
    )
    runs.require_repeatable(a, record, _REPEATS if is_coarse else 1)
    replay = runs.run(b, plan, record)
    _require_one_noise_a_line(accounts, account.fault)
    if account.fault and account.fault.kind.endswith("_by_size"):
        if refusal and refusal.kind == "factor":
            return replace(account, loss=math.inf), _text(_REFUSALS, refusal)
        is_shuffled = refusal and refusal.kind == "shuffle"
        also = f". Also, {_text(_REFUSALS, refusal)}" if refusal and is_shuffled else ""
        return account, _text(_FAULTS, account.fault) + also
    _require_known_draws(accounts, attempt, replay)
    is_of_data = account.fault and accounts.twin_fault(plan)
    if refusal and refusal.kind in _REFUSALS and not is_of_data:
        return account, _text(_REFUSALS, refusal)
    if account.fault:
        return account, _text(_FAULTS, _root_of(accounts, attempt, record, replay))
    if place := accounts.survey.constant_selector:
        return account, _text(_REFUSALS, Fault("coins_constant", place))
    return account, _misplaced_clip(accounts, account, replay)


def _text(texts: dict[str, str], fault: Fault) -> str:
    return texts[fault.kind].format(place=fault.place, detail=fault.detail)


def _require_one_noise_a_line(accounts: PairAccounts, fault: Fault | None) -> None:
    """Raise if a line has a site for each size of batch, of which the model then picks one."""
    if fault and fault.place and fault.kind.startswith("steps") and accounts.selectors:
        places = {draw.place for draw in accounts.runs.register.draws}
        if any(each[1:] == fault.place[1:] for each in places - {fault.place}):
            raise Obstacle(
                f"{fault.place} is one of several sites that the batch chooses among, so the runs "
                "cannot share its noise. Mask the records, and add the noise once"
            )


def _require_known_draws(accounts: PairAccounts, attempt: Attempt, replay: Tape) -> None:
    fault, refusal = attempt.account.fault, attempt.account.refusal
    if fault and fault.kind == "vast":
        raise Obstacle(f"the noise of {fault.place} is mixed too widely. Audit a smaller instance")
    if refusal and refusal.kind == "tangled" and not fault:
        raise Obstacle(
            f"the claim needs credit for the sampling at {refusal.place}, and accounting gives "
            "that only where each selection feeds one step with noise of its own"
        )
    if accounts.survey.selectors and not accounts.selectors and not fault:
        raise Obstacle(
            f"the claim may need credit for the sampling at {accounts.survey.selectors[0].place}, "
            "and accounting gives that only where neighbours differ in one record"
        )
    if accounts.survey.ranked and not (fault and fault.kind in ("release", "form", "reused")):
        raise Obstacle(
            f"the values with the noise of {accounts.survey.ranked} are put in order, and "
            "accounting cannot tell how much of that order is released. Select with argmax"
        )
    charged = {step.place for step in attempt.account.steps}
    if charged and all(charge.masses for charge in attempt.account.charges):
        drawn = list(replay.draws.counts)
        later = drawn[max(drawn.index(place) for place in charged if place in drawn) + 1 :]
        # A model's draws that have no site of their own get their key first, wherever they are.
        later += [x.place for x in accounts.runs.register.draws[:1] if x.law == "other"]
        if place := next((each for each in later if each != UNTAKEN), None):
            raise Obstacle(
                f"the claim may rest on {place} hiding an earlier random choice, and accounting "
                "has no rule for that"
            )
    _require_fixed_scale(
        accounts, replay, charged | {fault.noise} if fault and fault.noise else charged
    )
    has_paths = accounts.survey.compared or accounts.survey.has_gate
    if not (fault or refusal or attempt.strategy.selector or has_paths):
        _require_no_other_sampling(accounts, replay)
    if not (fault and fault.place) and (place := unpaired_place(replay)):
        raise Obstacle(
            f"the law of {place} differs between the datasets, and accounting has no rule for it"
        )


def _require_fixed_scale(accounts: PairAccounts, replay: Tape, noises: set[Place]) -> None:
    """Raise if the scale of this noise is itself drawn, since the mixture may hide more."""
    record, selectors = replay.record, {each.place for each in accounts.selectors}
    assert record is not None
    steps = {draw.place for draw in accounts.runs.register.draws if draw.has_met}
    others = frozenset(record.draws.counts) - noises - selectors - steps - record.plan.shared
    a, plan = accounts.subject.pair.a, replace(record.plan, shared=record.plan.shared | others)
    first, attempts = accounts.runs.run(a, plan), (1, 2, 3) if others - {UNTAKEN} else ()
    replays = (accounts.runs.run(a, plan, first, redrawn=others, attempt=k) for k in attempts)
    for fault in (fault for again in replays for fault in again.faults):
        if fault.kind in ("scale", "factor") and fault.noise in noises:
            raise Obstacle(
                f"the scale of {fault.noise} is itself random, and accounting has no rule for such "
                "a mixture. It knows noise whose scale is fixed, or set by earlier noisy values"
            )


def _require_no_other_sampling(accounts: PairAccounts, replay: Tape) -> None:
    """Raise if a draw that is no known selector decides whether the record counts at all."""
    (a, b), record, draws = accounts.subject.pair, replay.record, accounts.runs.register.draws
    assert record is not None
    selectors = {each.place for each in accounts.selectors}
    places = {x.place for x in draws if x.law in (UNIFORM, "picks", "order", "categorical")}
    places -= selectors | {choice.place for choice in replay.choices}
    for attempt in range(1, 2 * _REDRAWS) if places and replay.moves else ():
        other = accounts.runs.run(a, record.plan, redrawn=frozenset(places), attempt=attempt)
        if len(accounts.runs.run(b, record.plan, other).moves) != len(replay.moves):
            raise Obstacle(
                f"{min(places, key=str)} decides whether the record is used, and accounting gives "
                "credit only for a coin on each record, or a uniform sample of the records"
            )


def _root_of(accounts: PairAccounts, attempt: Attempt, record: Tape, replay: Tape) -> Fault:
    """Look behind a difference in the release, for noise that is constant or has no rule."""
    fault = attempt.account.fault
    assert fault is not None
    if fault.kind not in ("release", "form"):
        return fault
    if accounts.survey.constant:
        fresh = accounts.with_fresh_noise().cheapest(None, math.inf).account
        steps = (step for step in fresh.steps if step.place in accounts.survey.constant)
        if not fresh.fault and (step := next(steps, None)):
            return Fault("constant", step.place)
    _require_no_other_noise(accounts, record, replay, attempt.account.refusal)
    return fault


def _require_no_other_noise(
    accounts: PairAccounts, record: Tape, replay: Tape, refusal: Fault | None
) -> None:
    """Raise if what differs is random, and only through draws that absorbed none of the change."""
    working = {
        record.place_of(draw)
        for number in replay.moves
        for draw in draws_in(record.observations[number].columns)
    } | {choice.place for choice in replay.choices}
    a, differs = accounts.subject.pair.a, differing(record, replay)
    is_switch = refusal and refusal.kind == "coins_released"
    switches = tuple(
        x for x in accounts.selectors if is_switch and refusal and x.place == refusal.place
    )

    def varies_with(places: set[Place], end: bool = True) -> bool:
        run = partial(accounts.runs.run, a, record.plan, selectors=switches, ends=(end,))
        first = run()
        for attempt in range(1, _REDRAWS + 1):
            changed = differing(first, run(redrawn=frozenset(places), attempt=attempt))
            if changed is None or differs is None or changed.shape != differs.shape:
                if changed is None or changed.any():
                    return True
            elif (changed & differs).any():
                return True
        return False

    working |= {each.place for each in switches}
    if working and varies_with(working):
        return
    idle = [place for place in record.draws.counts if place not in working]
    for end in (True, False) if switches else (True,):
        if idle and varies_with(set(idle), end):
            place = next((each for each in idle[::-1] if varies_with({each}, end)), idle[-1])
            raise Obstacle(_no_rule(record, place))


def _no_rule(record: Tape, place: Place) -> str:
    laws = {draw.law for draw in record.draws.register.draws if draw.place == place}
    if laws & NOISE_LAWS:
        return (
            f"accounting could not follow the noise of {place} to the data that it may hide. Add "
            "it to the value directly, scaled by a constant at most"
        )
    return (
        f"the release is randomised by {place}, for which accounting has no rule. It knows "
        "additive noise such as Gaussian or Laplace, and choices whose probabilities read the data"
    )


def _misplaced_clip(accounts: PairAccounts, account: Account, replay: Tape) -> str | None:
    """Recognise two ways to clip wrongly, by how the values move."""
    record = replay.record
    assert record is not None
    growth = needed_growth(account.charges, accounts.claim)
    if not any(charge.law == NORMAL for charge in account.charges) or fault_of(replay):
        return None
    if math.isinf(growth) and math.isinf(account.loss):
        return "Gaussian noise gives no finite loss in this notion. Claim a δ above 0"
    sizes = {number: norm_of(move) for number, move in replay.moves.items()}
    if not sizes or growth < 1.2:
        return None
    largest, seen = max(sizes.values()), record.observations
    tops = [seen[number] for number, size in sizes.items() if size > 0.999 * largest]
    arrays = len({(record.place_of(each.source), each.shape) for each in tops})
    if _saturates(accounts, record, largest):
        return (
            "all the records together move the noisy value no further than this one does, as when "
            "a batch's mean or sum is clipped. Clip each record's part before adding them up"
        )
    if arrays > 1:
        return (
            f"each of several arrays moves by the same {largest:.4g}, as when each layer is "
            "clipped by itself. Clip the whole gradient, or raise the noise"
        )
    return None


def _saturates(accounts: PairAccounts, record: Tape, largest: float) -> bool:
    """Tell whether changing every record moves the values little more than changing one."""
    (a, b), row, count = accounts.subject.pair, accounts.subject.row, accounts.survey.size
    if row is None or count < 4:
        return False

    def copies(dataset: Dataset, times: int) -> Dataset:
        private, public = split_public(dataset)
        return with_public(take(private, np.full(times, row)), public)

    other = copies(b, count) if size_of(a) == size_of(b) else copies(a, 1)
    # The first attempt puts every record in every batch.
    coins = frozenset(each.place for each in accounts.selectors if each.kind == "coins")
    first = accounts.runs.run(copies(a, count), record.plan, redrawn=coins, attempt=1)
    second = accounts.runs.run(other, record.plan, first)
    furthest = max(map(norm_of, second.moves.values()), default=0.0)
    return not fault_of(second) and furthest < 2.1 * largest

"""Describes a result's accounting in words."""

import math
from decimal import ROUND_CEILING

from auditor.report.losses import format_bound, format_figure, format_proved
from auditor.report.model import COVERED, PROVED, UNAVAILABLE, UNCOVERED, Fields, Result
from auditor.spec.claims.base import symbol_of

_MOST_STEPS = 4
_ASSUMED = "real arithmetic, ideal samplers and the declared domain"


def heading_of(result: Result) -> str:
    """Return the word that heads a result: the verdict, unless a pass is proved or uncovered."""
    status = result.accounting.status if result.accounting else None
    is_pass = result.verdict == "not_refuted"
    return status if is_pass and status in (PROVED, UNCOVERED) else result.verdict


def shortfall_of(result: Result, required: str) -> str:
    assert result.accounting is not None
    found, why = result.accounting, ""
    if required == PROVED and (rows := _unproved_rows(result)):
        why = f". The proof gives {rows[0][1]}"
    return f"the claim of {result.mechanism} is {found.status}, and {required} is required{why}"


def proof_rows(result: Result) -> list[tuple[str, str]]:
    """Return the rows on a proved claim: the bound, its steps and what it assumes."""
    found = result.accounting
    if not (found and found.status == PROVED and "assumptions" in found):
        return []
    bound = f"{symbol_of(result.claim.notion)} ≤ {format_proved(float(found.loss), result.claimed)}"
    lines = [f"{bound} on every pair of neighbours in the domain", *_steps(found, result)]
    rows = [("" if at else "proved", line) for at, line in enumerate(lines)]
    return [*rows, ("assumes", "; ".join([_ASSUMED, *found.assumptions]))]


def _unproved_rows(result: Result) -> list[tuple[str, str]]:
    found = result.accounting or Fields()
    if (loss := found.get("proved_loss")) is not None:
        figure = format_bound(float(loss) * (1 - 1e-8), result.claimed, ROUND_CEILING)
        only = "" if result.verdict == "violated" else "only "
        assumed = "".join(f", if {each}" for each in found.assumptions)
        return [
            (
                "proof",
                f"{only}{symbol_of(result.claim.notion)} ≤ {figure} on the whole domain{assumed}",
            )
        ]
    reason = found.get("proof_reason")
    return [("proof", f"none. {reason}")] if reason and result.verdict != "violated" else []


def accounting_rows(result: Result) -> list[tuple[str, str]]:
    """Return the rows on what the noise accounts for, short of a proof of the claim."""
    return [*_replay_rows(result), *_unproved_rows(result)]


def _replay_rows(result: Result) -> list[tuple[str, str]]:
    """Return what replay found. A violation gets only what explains it."""
    found = result.accounting
    if found is None or found.status == PROVED:
        return []
    if result.verdict == "violated" and (found.status != UNCOVERED or result.sites):
        return []
    if found.status == UNAVAILABLE:
        return [("accounted", f"unavailable, because {found.reason}")]
    symbol, loss = symbol_of(result.claim.notion), float(found.loss)
    figure = format_bound(loss * (1 - 1e-6), result.claimed, ROUND_CEILING)
    if found.status == COVERED:
        pairs = "1 pair" if found.pairs == 1 else f"{found.pairs:,} pairs"
        shown = f"{loss:.4g}"
        lines = [f"covered: the noise accounts for {symbol} ≤ {shown} on the {pairs} replayed"]
    else:
        lines = [f"uncovered: {_shortage(found, symbol, figure, loss > result.claimed * 1.002)}"]
        lines += [found.reason] if found.reason else []
        lines.append(f"on this pair: {found.pair.difference}")
    steps = [] if math.isinf(loss) else _steps(found, result)
    if found.status == UNCOVERED and result.verdict != "violated":
        steps.append("this refutes nothing, since later steps may hide the rest")
    return [("" if at else "accounted", line) for at, line in enumerate([*lines, *steps])]


def _shortage(found: Fields, symbol: str, figure: str, is_over: bool) -> str:
    if math.isinf(float(found.loss)):
        return f"the noise accounts for no finite {symbol}"
    if is_over or not found.reason:
        return f"the noise accounts only for {symbol} ≤ {figure}"
    return f"but for what follows, the noise would account for {symbol} ≤ {float(found.loss):.4g}"


def _steps(found: Fields, result: Result) -> list[str]:
    others = len(found.steps) - _MOST_STEPS
    lines = [_step(each, result) for each in found.steps[:_MOST_STEPS]]
    return [*lines, f"and {others:,} more"] if others > 0 else lines


def _step(step: Fields, result: Result) -> str:
    where = [f"`{step.name}`"]
    if step.file is not None:
        where.append(
            f"line {step.line}" if step.file == result.file else f"{step.file}:{step.line}"
        )
    if step.scale is None:
        text = f"a {step.distribution} draw whose log probabilities move by {step.sensitivity:.4g}"
    else:
        text = f"{step.distribution} noise of scale {step.scale:.4g}"
        text += f" on a value that moves by {step.sensitivity:.4g}"
    if step["count"] > 1:
        text += f", in {step['count']:,} steps"
    if step.sampling_rate is not None:
        text += f", sampled at a rate of {step.sampling_rate:.4g}"
    if step.get("needed_scale") is not None:
        needed = format_figure(step.needed_scale * (1 - 1e-5), 0.0, ROUND_CEILING)
        text += f"; a scale of {needed} would cover it"
    return f"{', '.join(where)}: {text}"

"""Describes a result's accounting in words."""

import math
from decimal import ROUND_CEILING

from auditor.report.losses import format_bound, format_figure
from auditor.report.model import COVERED, PROVED, UNAVAILABLE, UNCOVERED, Fields, Result
from auditor.spec.claims.base import symbol_of

_MOST_STEPS = 4


def heading_of(result: Result) -> str:
    """Return the word that heads a result. It is the verdict, unless a pass is uncovered."""
    is_uncovered = result.accounting is not None and result.accounting.status == UNCOVERED
    return UNCOVERED if is_uncovered and result.verdict == "not_refuted" else result.verdict


def shortfall_of(result: Result, required: str) -> str:
    assert result.accounting is not None
    return (
        f"the claim of {result.mechanism} is {result.accounting.status}, and {required} is required"
    )


def accounting_rows(result: Result) -> list[tuple[str, str]]:
    """Return the rows on what the noise accounts for. A violation gets only what explains it."""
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
    steps = [] if math.isinf(loss) else [_step(each, result) for each in found.steps[:_MOST_STEPS]]
    if steps and (others := len(found.steps) - _MOST_STEPS) > 0:
        steps.append(f"and {others:,} more")
    if found.status == UNCOVERED and result.verdict != "violated":
        steps.append("this refutes nothing, since later steps may hide the rest")
    return [("" if at else "accounted", line) for at, line in enumerate([*lines, *steps])]


def _shortage(found: Fields, symbol: str, figure: str, is_over: bool) -> str:
    if math.isinf(float(found.loss)):
        return f"the noise accounts for no finite {symbol}"
    if is_over or not found.reason:
        return f"the noise accounts only for {symbol} ≤ {figure}"
    return f"but for what follows, the noise would account for {symbol} ≤ {float(found.loss):.4g}"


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
    if step.needed_scale is not None:
        needed = format_figure(step.needed_scale * (1 - 1e-5), 0.0, ROUND_CEILING)
        text += f"; a scale of {needed} would cover it"
    return f"{', '.join(where)}: {text}"

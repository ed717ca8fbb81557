"""Describes a result in labelled rows of text, for a terminal or for HTML."""

import math
from decimal import ROUND_CEILING

from rich.console import Console, RenderableType
from rich.text import Text

from auditor.options import ONE_RUN, SCORES
from auditor.report.accounting import accounting_rows, proof_rows
from auditor.report.losses import at_least, format_bound, in_words, notes_on_pairs
from auditor.report.model import Fields, Result
from auditor.report.power import RARE_LEAKS, describe_power, is_about_power
from auditor.spec.claims.base import claim_of, describe_claim, symbol_of
from auditor.spec.datasets import format_value
from auditor.spec.domain import describe_neighbours

_MOST_SITES = 5


def print_trimmed(block: RenderableType, console: Console) -> None:
    """Print a table without the spaces that pad its lines."""
    for line in console.render_lines(block, pad=False):
        shown = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        shown.rstrip()
        console.print(shown, soft_wrap=True)


def describe_setting(name: str, params: Fields) -> str:
    listed = ", ".join(f"{key}={format_parameter(value)}" for key, value in params.items())
    return f"{name}({listed})" if listed else name


def format_parameter(value: object) -> str:
    text = getattr(value, "__name__", None) or " ".join(format_value(value).split())
    return text if len(text) <= 40 else f"{text[:39]}…"


def details_of(result: Result, confidence: float) -> list[tuple[str, str]]:
    """Return all rows shown under a verdict. A row without a label continues the one before."""
    rows = rows_of(result, confidence)
    notes = [note for note in result.notes if not is_about_power(note)]
    if proved := proof_rows(result):
        rows[1:1] = proved
        notes = [note for note in notes if not note.startswith(RARE_LEAKS)]
    elif result.verdict == "not_refuted":
        rows.append(("power", describe_power(result)))
    rows += accounting_rows(result)
    rows += [("note", note) for note in notes]
    return [*rows, *_float_rows(result)]


def rows_of(result: Result, confidence: float) -> list[tuple[str, str]]:
    """Return the rows that give a result's claim, measured loss, witness and coverage."""
    claim, neighbours = describe_claim(result.claim), describe_neighbours(result.neighbours)
    rows = [("claim", f"{claim}; neighbours: {neighbours}")]
    witness = result.witness
    if witness and result.method == SCORES:
        return [
            ("claim", claim),
            ("measured", _measured(result, confidence)),
            ("attack", witness.event.description),
            ("assumes", witness.difference),
        ]
    if result.estimate is not None:
        rows.append(("measured", _measured(result, confidence)))
    if witness and result.method == ONE_RUN:
        rows += [("canaries", witness.difference), ("guesses", witness.event.description)]
    elif witness:
        label = "witness" if result.verdict == "violated" else "worst pair"
        rows += [(label, witness.difference), ("event", witness.event.description)]
        if "probability_a" in witness:
            a, b = (_probability(witness[f"probability_{side}"], result) for side in "ab")
            kind = "probability" if result.method in ("exact", "posterior") else "frequency"
            rows.append(("", f"{kind} {a} on a, {b} on b"))
    rows += _site_rows(result)
    if result.method == ONE_RUN:
        rows += [("checked", _checked_in_one_run(result))] if result.pairs else []
    elif result.samples:
        rows.append(("checked", _checked(result)))
    if result.diagnostics:
        rows.append(("posterior", _describe_diagnostics(result.diagnostics)))
    return rows


def notes_on(result: Result) -> list[str]:
    """Return the notes that decide whether the result's lower bound is shown in words."""
    if result.scope == "population":
        return notes_on_pairs(result.lower, result.notes)
    return result.notes


def _site_rows(result: Result) -> list[tuple[str, str]]:
    lines = []
    for site in result.sites[:_MOST_SITES]:
        where = [f"`{site.name}`"]
        if site.file == result.file:
            where.append(f"line {site.line}")
        elif site.file is not None:
            where.append(f"{site.file}:{site.line}")
        if len(result.sites) > 1:
            where.append(f"{site.share:.0%} of the loss")
        lines.append(f"{', '.join(where)}: {site.description}")
    if others := result.sites[_MOST_SITES:]:
        share = sum(site.share for site in others)
        lines.append(f"and {len(others):,} more, with {share:.0%} of the loss")
    if sum(site.needed_scale not in (None, math.inf) for site in result.sites) > 1:
        lines.append("these amounts hold together: all the sites' noise grows by one factor")
    return _labelled("sites" if len(result.sites) > 1 else "site", lines)


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _describe_diagnostics(found: Fields) -> str:
    if found.integrator == "quadrature":
        return f"by quadrature, with a relative error of about {found.normaliser_error:.1g}"
    return (
        f"by NUTS; at worst R-hat {found.r_hat:.3f} and effective sample size {found.ess:,.0f}; "
        f"{found.divergences:,} divergences"
    )


def _probability(value: float, result: Result) -> str:
    is_underflow = value < 1e-300 and result.method == "exact" and math.isfinite(result.lower)
    return "under 1e-300" if is_underflow else f"{value:.4g}"


def _measured(result: Result, confidence: float) -> str:
    symbol = symbol_of(result.claim.notion)
    lower = at_least(result.lower, notes_on(result), result.claimed)
    has_figure = not in_words(result.lower, notes_on(result), result.claimed)
    if result.guarantee == "exact":
        is_whole = result.scope != "witness" and math.isclose(
            result.upper or 0, result.lower, rel_tol=1e-6, abs_tol=1e-9
        )
        if math.isinf(result.lower) or not has_figure:
            return f"{symbol} {lower} (exact)"
        return f"{symbol} {'=' if is_whole else '≥'} {round(result.lower, 12):.7g} (exact)"
    how = f"{result.method}, asymptotic" if result.guarantee == "asymptotic" else result.method
    if not has_figure:  # The confidence applies to a number, and not to the words that replace it.
        return f"{symbol} {lower} ({how})"
    text = f"{symbol} {lower} with {100 * confidence:.12g}% confidence ({how})"
    if result.method == ONE_RUN and (result.estimate or 0) > result.lower:
        is_pure = math.isinf(claim_of(result.claim)._distance._of_gaussian(1.0))
        shape = "" if is_pure else ", if the noise is Gaussian"
        text += f"; estimate {result.estimate:.4g}{shape}"
    if result.scope == "population" and result.estimate is not None and math.isfinite(result.lower):
        if result.verdict == "inconclusive":
            return f"{text}; unreliable estimate {result.estimate:.4g}"
        if not result.biased_low:
            text += f"; estimate {in_words(result.estimate) or f'{result.estimate:.4g}'}"
        if result.upper is not None and not in_words(result.upper):
            upper = format_bound(result.upper, result.claimed, ROUND_CEILING)
            text += f", and about {upper} at most"
    return text


def _checked_in_one_run(result: Result) -> str:
    text = f"one run with {result.pairs:,} canaries"
    if result.samples > 1:
        text += f", and {result.samples - 1} more to prepare the guesses"
    text += f", in {result.seconds:.1f} s"
    is_unproved = result.verdict == "not_refuted" and not proof_rows(result)
    return f"{text}. This is one attack, not a proof" if is_unproved else text


def _checked(result: Result) -> str:
    pairs = "1 pair" if result.pairs == 1 else f"{result.pairs:,} pairs"
    if len(result.sizes) > 1:
        first, last = result.sizes[0], result.sizes[-1]
        is_range = len(result.sizes) == last - first + 1 > 3
        sizes = f"{first} to {last}" if is_range else ", ".join(map(str, result.sizes))
        pairs += f" (sizes {sizes})"
    if result.scope == "domain":
        return f"the whole domain: {pairs}, in {result.seconds:.1f} s"
    if result.scope == "population":
        which = "the whole population: " if result.guarantee == "exact" else "resampled datasets: "
        text = f"{which}{pairs}, in {result.seconds:.1f} s"
        if result.verdict == "not_refuted" and result.guarantee != "exact":
            text += ". This is a sample, not a proof"
        return text
    work = "each computed exactly" if result.method == "exact" else f"{result.samples:,} runs"
    text = f"{pairs}, {work}, in {result.seconds:.1f} s"
    if result.verdict != "not_refuted" or proof_rows(result):
        return text
    if result.method != "exact" and result.upper is not None and math.isfinite(result.upper):
        upper = format_bound(result.upper, result.claimed, ROUND_CEILING)
        text += f". On this pair and event, {symbol_of(result.claim.notion)} ≤ {upper}"
    return f"{text}. This is a search, not a proof"


def _float_rows(result: Result) -> list[tuple[str, str]]:
    """Return the rows on leaks in floats. They stand apart, since the verdict is about reals."""
    found = result.floats
    if found is None:
        return []
    lower = at_least(found.lower, claimed=result.claimed)
    verdict, symbol = found.verdict.replace("_", " ").upper(), symbol_of(result.claim.notion)
    lines = [f"{verdict} in the low bits: {symbol} {lower}, from {found.samples:,} runs"]
    if found.witness and found.verdict == "violated":
        lines += [found.witness["difference"], found.witness["event"]["description"]]
    return _labelled("floats", [*lines, *found.notes])

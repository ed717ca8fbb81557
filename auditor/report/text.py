"""The numbers and settings of a report, in words."""

import math
from decimal import ROUND_CEILING

from rich.console import Console, RenderableType
from rich.text import Text

from auditor.options import ONE_RUN
from auditor.report.losses import at_least, format_bound, in_words, notes_on_pairs
from auditor.report.model import Fields, Result
from auditor.report.power import describe_power, is_about_power
from auditor.spec.claims.base import claim_of, describe_claim, symbol_of
from auditor.spec.datasets import format_value
from auditor.spec.domain import describe_neighbours

_MOST_SITES = 5


def print_trimmed(block: RenderableType, console: Console) -> None:
    """Without the spaces that pad a table's lines."""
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
    """All that is shown under a verdict. A row without a label continues the one before."""
    rows = rows_of(result, confidence)
    rows += [("power", describe_power(result))] if result.verdict == "not_refuted" else []
    rows += [("note", note) for note in result.notes if not is_about_power(note)]
    return [*rows, *_float_rows(result)]


def rows_of(result: Result, confidence: float) -> list[tuple[str, str]]:
    rows = [
        (
            "claim",
            f"{describe_claim(result.claim)}; neighbours: {describe_neighbours(result.neighbours)}",
        )
    ]
    witness = result.witness
    if result.estimate is not None:
        rows.append(("measured", _measured(result, confidence)))
    if witness and result.method == ONE_RUN:
        rows += [("canaries", witness.difference), ("guesses", witness.event.description)]
    elif witness:
        rows.append(
            ("witness" if result.verdict == "violated" else "worst pair", witness.difference)
        )
        rows.append(("event", witness.event.description))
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
        rows.append(("posterior", describe_diagnostics(result.diagnostics)))
    return rows


def _site_rows(result: Result) -> list[tuple[str, str]]:
    lines = []
    for site in result.sites[:_MOST_SITES]:
        where = [f"`{site.name}`"]
        where += [f"line {site.line}"] if site.file == result.file else []
        where += [f"{site.file}:{site.line}"] if site.file not in (None, result.file) else []
        where += [f"{site.share:.0%} of the loss"] * (len(result.sites) > 1)
        lines.append(f"{', '.join(where)}: {site.description}")
    if others := result.sites[_MOST_SITES:]:
        share = sum(site.share for site in others)
        lines.append(f"and {len(others):,} more, with {share:.0%} of the loss")
    if sum(site.needed_scale not in (None, math.inf) for site in result.sites) > 1:
        lines.append("these amounts hold together: all the sites' noise grows by one factor")
    label = "site" + "s" * (len(result.sites) > 1)
    return [(label * (not k), line) for k, line in enumerate(lines)]


def describe_diagnostics(found: Fields) -> str:
    if found.integrator == "quadrature":
        return f"by quadrature, with a relative error of about {found.normaliser_error:.1g}"
    return (
        f"by NUTS; at worst R-hat {found.r_hat:.3f} and effective sample size {found.ess:,.0f}; "
        f"{found.divergences:,} divergences"
    )


def _probability(value: float, result: Result) -> str:
    is_underflow = value < 1e-300 and result.method == "exact" and math.isfinite(result.lower)
    return "under 1e-300" if is_underflow else f"{value:.4g}"


def notes_on(result: Result) -> list[str]:
    """The notes that bear on how its `lower` reads."""
    if result.scope == "population":
        return notes_on_pairs(result.lower, result.notes)
    return result.notes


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
    how = result.method + ", asymptotic" * (result.guarantee == "asymptotic")
    if not has_figure:  # The confidence is that of a figure, and not of a guess beyond it.
        return f"{symbol} {lower} ({how})"
    text = f"{symbol} {lower} with {100 * confidence:.12g}% confidence ({how})"
    if result.method == ONE_RUN and (result.estimate or 0) > result.lower:
        is_pure = math.isinf(claim_of(result.claim)._distance._of_gaussian(1.0))
        shape = "" if is_pure else ", if the noise is Gaussian"
        text += f"; estimate {result.estimate:.4g}{shape}"
    if result.scope == "population" and result.estimate is not None and math.isfinite(result.lower):
        text += f"; estimate {in_words(result.estimate) or f'{result.estimate:.4g}'}"
        if result.upper is not None and not in_words(result.upper):
            text += (
                f", and about {format_bound(result.upper, result.claimed, ROUND_CEILING)} at most"
            )
    return text


def _checked_in_one_run(result: Result) -> str:
    text = f"one run with {result.pairs:,} canaries"
    if result.samples > 1:
        text += f", and {result.samples - 1} more to prepare the guesses"
    text += f", in {result.seconds:.1f} s"
    return text + ". This is one attack, not a proof" * (result.verdict == "not_refuted")


def _checked(result: Result) -> str:
    pairs = f"{result.pairs:,} pair{'s' * (result.pairs != 1)}"
    if len(result.sizes) > 1:
        is_range = len(result.sizes) == result.sizes[-1] - result.sizes[0] + 1 > 3
        sizes = (
            f"{result.sizes[0]} to {result.sizes[-1]}"
            if is_range
            else ", ".join(map(str, result.sizes))
        )
        pairs += f" (sizes {sizes})"
    if result.scope == "domain":
        return f"the whole domain: {pairs}, in {result.seconds:.1f} s"
    if result.scope == "population":
        which = "the whole population: " if result.guarantee == "exact" else "resampled datasets: "
        text = f"{which}{pairs}, in {result.seconds:.1f} s"
        return text + ". This is a sample, not a proof" * (
            result.verdict == "not_refuted" and result.guarantee != "exact"
        )
    work = "each computed exactly" if result.method == "exact" else f"{result.samples:,} runs"
    text = f"{pairs}, {work}, in {result.seconds:.1f} s"
    if result.verdict != "not_refuted":
        return text
    if result.method != "exact" and result.upper is not None and math.isfinite(result.upper):
        upper = format_bound(result.upper, result.claimed, ROUND_CEILING)
        text += f". On this pair and event, {symbol_of(result.claim.notion)} ≤ {upper}"
    return f"{text}. This is a search, not a proof"


def _float_rows(result: Result) -> list[tuple[str, str]]:
    """Apart from the verdict, which is about real numbers."""
    found = result.floats
    if found is None:
        return []
    lower = at_least(found.lower, claimed=result.claimed)
    verdict, symbol = found.verdict.replace("_", " ").upper(), symbol_of(result.claim.notion)
    lines = [f"{verdict} in the low bits: {symbol} {lower}, from {found.samples:,} runs"]
    if found.witness and found.verdict == "violated":
        lines += [found.witness["difference"], found.witness["event"]["description"]]
    return [("floats" * (not k), line) for k, line in enumerate([*lines, *found.notes])]

"""Lays out a comparison as text, with a column for each mechanism and setting."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from auditor.report.charts import number
from auditor.report.losses import format_figure, in_words, is_growing, notes_on_pairs
from auditor.report.model import Column, Fields, Report
from auditor.report.text import format_parameter, print_trimmed
from auditor.spec.datasets import format_value
from auditor.spec.domain import describe_neighbours

NOT_ASKED_FOR = "it was not asked for"
LEAVE_ONE_OUT = "leave_one_out"
# Each entry has a label and a meaning.
_ROWS = {
    "pure_dp": (
        "pure ε",
        "the most that any record, in any dataset, can change the odds of any output",
    ),
    "approx_dp": ("approximate ε", "the same, setting aside outputs of probability δ"),
    "personal_dp": (
        "personal ε",
        "the same for one given record, whatever the others are; the worst record tried",
    ),
    "kl": ("KL", "the log odds averaged over outputs, for the worst dataset and record"),
    "tv": ("TV", "the most that any record can change the probability of any event"),
    "random_dp": (
        "random ε",
        "the pure ε of all but a few pairs that are drawn from the population",
    ),
    "on_average_kl": (
        "on-average KL",
        "KL averaged over such pairs; γ times the gap for a Gibbs posterior",
    ),
    LEAVE_ONE_OUT: (
        "each person's KL, left out",
        "KL between the releases with and without one person of the dataset at hand",
    ),
    "random_replacement": (
        "per-instance ε, random change",
        "one person's ε in a typical dataset, against another person from the population",
    ),
    "worst_replacement": (
        "per-instance ε, worst change",
        "each person's ε in the dataset at hand, against the worst record tried in their place",
    ),
    "risk": ("risk", "the mean loss of the release on fresh records"),
    "empirical_risk": ("empirical risk", "its mean loss on the records that it came from"),
    "gap": ("gap", "risk less empirical risk: how much it overfits"),
    "stability": (
        "stability",
        "the most that any record can change the expected loss on any other",
    ),
    "excess_empirical_risk": (
        "excess empirical risk",
        "empirical risk less the least possible; it tends to 0 for an asymptotic ERM",
    ),
    "mutual_information": ("mutual information", "between the dataset and the release, in nats"),
    "max_information": (
        "max-information",
        "the most that a dataset raises the log probability of any output",
    ),
}
_SPREAD = {"median": "median", "percentile_95": "95th percentile", "maximum": "maximum"}
_MOST_ROWS_NAMED = 5


class _Footnotes(dict[str, int]):
    """This numbers each distinct note in the order of its first use."""

    def marks(self, *texts: str) -> str:
        numbers = sorted({self.setdefault(text, len(self) + 1) for text in texts})
        return f" [{','.join(map(str, numbers))}]" if numbers else ""


class TextTable(NamedTuple):
    headings: list[str]
    # Each row has a label, and then a cell for each heading.
    rows: list[list[str]]


class ComparisonText(NamedTuple):
    """This holds a comparison's tables and notes as strings, for a terminal or for HTML."""

    grids: list[TextTable]
    meanings: list[tuple[str, str]]
    footnotes: list[tuple[str, str]]
    key: str


def sheet_of(report: Report[Column], width: int = 6) -> ComparisonText:
    """Lay out a comparison in tables of at most `width` columns."""
    columns, footnotes = report.results, _Footnotes()
    starts = range(0, len(columns), width)
    grids = [_grid(columns, columns[start : start + width], footnotes) for start in starts]
    key = (
        "= is exact, ≥ and ≤ are bounds, and ≈ is an estimate that is not biased low. Bounds and "
        f"(intervals) hold together with {100 * report.confidence:.12g}% confidence; upper limits, "
        "intervals and integration are asymptotic."
    )
    notes = [(f"[{mark}]", text) for text, mark in footnotes.items()]
    return ComparisonText(grids, list(_rows_of(columns).values()), notes, key)


def print_comparison(report: Report[Column], console: Console) -> None:
    sheet = sheet_of(report, max(1, (console.width - 32) // 22))
    for headings, rows in sheet.grids:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        table.add_column(no_wrap=True)
        for heading in headings:
            table.add_column(Text(heading), overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        print_trimmed(table, console)
        console.print()
    for lines in (sheet.meanings, sheet.footnotes):
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        for label, text in lines:
            grid.add_row(Text(label), Text(text))
        print_trimmed(Padding.indent(grid, 1), console)
        if lines:
            console.print()
    console.print(Text(sheet.key))


def heading_of(column: Column, columns: list[Column]) -> str:
    """Name a column by the parameters that set it apart, or by all of them if it is alone."""
    alike = [
        other
        for other in columns
        if (other.mechanism, other.file) == (column.mechanism, column.file)
    ]
    shown = {name: format_parameter(value) for name, value in column.params.items()}
    if len(alike) > 1:
        shown = {
            k: v for k, v in shown.items() if any(format_parameter(o.params[k]) != v for o in alike)
        }
    is_ambiguous = any(o.mechanism == column.mechanism and o.file != column.file for o in columns)
    params = ", ".join(f"{k}={v}" for k, v in shown.items())
    lines = column.file if is_ambiguous else "", column.mechanism, params
    return "\n".join(filter(None, lines))


def label_of(name: str) -> str:
    return _ROWS[name][0]


def describe_entry(entry: Fields) -> str:
    if words := words_for(entry):
        return words
    if is_exact(entry):
        return "= ∞" if entry.lower == math.inf else f"= {round(entry.estimate, 12) + 0.0:.7g}"
    lower = format_figure(entry.lower, math.inf, ROUND_FLOOR)
    is_bounded = upper_limit(entry) < math.inf and not is_growing(entry.notes)
    upper = format_figure(upper_limit(entry), math.inf, ROUND_CEILING)
    if is_lower_figure(entry):
        return f"≥ {lower}, ≤ {upper}" if is_bounded else f"≥ {lower}"
    limits = f"{lower} to {upper}" if is_bounded else f"≥ {lower}"
    return f"≈ {number(entry.estimate)} ({limits})"


def upper_limit(entry: Fields) -> float:
    """Return the upper limit on an entry's quantity. One on its witness alone is no such limit."""
    return math.inf if entry.upper is None or entry.scope == "witness" else entry.upper


def is_lower_figure(entry: Fields) -> bool:
    """Return whether an entry's estimate, or its spread over people, may lie far under the truth.

    Such an entry is shown by its bounds, and never as "about" its estimate.
    """
    if is_growing(entry.notes) or entry.get("scope", "population") != "population":
        return True
    # An older report does not say. Its sampled spreads, and its means with no upper limit, were.
    was_low = entry.get("upper") is None and entry.get("method") in ("trace", "counts")
    return entry.get("biased_low", was_low)


def is_exact(entry: Fields) -> bool:
    """Return whether the loss itself is known, and not just a bound on it."""
    if entry.lower == math.inf:
        return True
    is_known = entry.guarantee == "exact" and entry.upper is not None and entry.scope != "witness"
    return is_known and math.isclose(entry.lower, entry.upper, rel_tol=1e-6, abs_tol=1e-9)


def words_for(entry: Fields) -> str | None:
    """Return the words that replace an entry's number if it is huge or still growing."""
    if is_exact(entry):
        return None
    if entry.scope == "population":
        # A huge mean is still a measurement, and a risk is in the user's own units.
        notes = notes_on_pairs(entry.lower, entry.notes)
        return in_words(entry.lower, notes) if is_growing(notes) else None
    return in_words(entry.lower, entry.notes)


def words_for_part(spread: Fields, field: str) -> str | None:
    """Return the words that replace a quantile over people, if it is huge or still growing."""
    value, notes = spread[field], spread.notes  # If anyone's loss is growing, the maximum is.
    return in_words(value, notes if field == "maximum" else notes_on_pairs(value, notes))


def _rows_of(columns: list[Column]) -> dict[str, tuple[str, str]]:
    asked = {k for k, v in columns[0]._entries.items() if v.get("unavailable") != NOT_ASKED_FOR}
    return {name: row for name, row in _ROWS.items() if name in asked}


def _grid(everything: list[Column], columns: list[Column], footnotes: _Footnotes) -> TextTable:
    grid = TextTable([heading_of(c, everything) + footnotes.marks(*c.notes) for c in columns], [])

    def add(label: str, cells: list[str]) -> None:
        grid.rows.append([label, *cells])

    for name, (label, _) in _rows_of(columns).items():
        found = [column._entries[name] for column in columns]
        if name in columns[0].per_instance:
            add(label, [_people_cell(entry, footnotes) for entry in found])
        else:
            add(label + _held_parameter(found), [_cell(entry, footnotes) for entry in found])
        if any("median" in entry for entry in found):
            for field, part in _SPREAD.items():
                add(f"  {part}", [_spread_cell(entry, field) for entry in found])
        if name == "personal_dp" and any("lower" in entry for entry in found):
            add("  record", [format_value(x.record, 4, 3) if "lower" in x else "" for x in found])
        if any("rows" in entry for entry in found):
            add("  highest in rows", [_highest_rows(entry) for entry in found])
    if len({column.neighbours for column in everything}) > 1 or columns[0].neighbours != "replace":
        add("neighbours", [describe_neighbours(column.neighbours) for column in columns])
    if any(map(_nuts_diagnostics, columns)):
        add("NUTS", [_nuts_diagnostics(column) for column in columns])
    add("seconds", [f"{column.seconds:.1f}" for column in columns])
    return grid


def _held_parameter(found: list[Fields]) -> str:
    held = {
        name: entry[name]
        for entry in found
        for name in ("delta", "failure_probability")
        if name in entry
    }
    if "delta" in held:
        return f", δ = {held['delta']:g}"
    return f", {100 * (1 - held['failure_probability']):g}% of pairs" if held else ""


def _nuts_diagnostics(column: Column) -> str:
    every = (entry.get("diagnostics") for entry in column._entries.values())
    found = [each for each in every if each and each.integrator == "nuts"]
    if not found:
        return ""
    r_hat, ess = max(each.r_hat for each in found), min(each.ess for each in found)
    return f"R-hat ≤ {r_hat:.3f}, ESS ≥ {ess:,.0f}"


def _missing_cell(entry: Fields, footnotes: _Footnotes) -> str:
    word = "inconclusive" if "inconclusive" in entry else "unavailable"
    return word + footnotes.marks(entry.unavailable)


def _cell(entry: Fields, footnotes: _Footnotes) -> str:
    if "unavailable" in entry:
        return _missing_cell(entry, footnotes)
    return describe_entry(entry) + footnotes.marks(*entry.notes)


def _people_cell(entry: Fields, footnotes: _Footnotes) -> str:
    if "unavailable" in entry:
        return _missing_cell(entry, footnotes)
    kind = "rows" if entry.source == "dataset" else "resampled people"
    who = "the whole population" if entry.people is None else f"{entry.people:,} {kind}"
    return who + footnotes.marks(*entry.notes)


def _spread_cell(entry: Fields, field: str) -> str:
    if field not in entry:
        return ""
    sign = "≥" if is_lower_figure(entry) else "≈"
    return words_for_part(entry, field) or f"{sign} {number(entry[field])}"


def _highest_rows(entry: Fields) -> str:
    rows = sorted(entry.get("rows", []), key=lambda row: -row.estimate)
    return ", ".join(str(row.row) for row in rows[:_MOST_ROWS_NAMED])

"""Lays out a comparison as text, with a column for each mechanism and setting."""

import itertools
import math
from decimal import ROUND_CEILING, ROUND_FLOOR
from typing import NamedTuple

from auditor.report.charts import number
from auditor.report.losses import format_figure, format_proved, in_words, is_growing, notes_on_pairs
from auditor.report.model import Column, Fields, Report
from auditor.report.people import Tie, ranking, who_is_measured, without_spread, words_for_part
from auditor.report.text import format_parameter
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
        "KL between the releases with and without that person; beside it, their ε at δ",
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
_LATER_PLACES = "2nd", "3rd", "4th", "5th"
_MOST_ROWS_NAMED = 1 + len(_LATER_PLACES)
# Each integrator that has chains gives its label to a row of their diagnostics.
_SAMPLERS = {"nuts": "NUTS", "given": "the given fit"}
_UNRELIABLE = "unreliable"
# These are not privacy losses, so a huge one keeps its number.
_IN_OWN_UNITS = "risk", "empirical_risk", "gap", "stability", "excess_empirical_risk"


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
    if any("unreliable" in entry for column in columns for entry in column._entries.values()):
        key += " An unreliable figure is an estimate that failed its diagnostics, and is no bound."
    notes = [(f"[{mark}]", text) for text, mark in footnotes.items()]
    return ComparisonText(grids, list(_rows_of(columns).values()), notes, key)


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
    if is_lower_figure(entry) and proved_limit(entry) < upper_limit(entry):
        return f"≥ {lower}, ≤ {format_proved(proved_limit(entry))} proved"
    if is_lower_figure(entry):
        return f"≥ {lower}, ≤ {upper}" if is_bounded else f"≥ {lower}"
    limits = f"{lower} to {upper}" if is_bounded else f"≥ {lower}"
    return f"≈ {number(entry.estimate)} ({limits})"


def upper_limit(entry: Fields) -> float:
    """Return the upper limit on an entry's quantity. One on its witness alone is no such limit."""
    return math.inf if entry.upper is None or entry.scope == "witness" else entry.upper


def proved_limit(entry: Fields) -> float:
    return float(entry["accounted"]["loss"]) if "accounted" in entry else math.inf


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
    if is_exact(entry) or (proved_limit(entry) < math.inf and not in_words(entry.lower)):
        return None
    if entry.scope == "population":
        # A huge mean is still a measurement, and a risk is in the user's own units.
        notes = notes_on_pairs(entry.lower, entry.notes)
        return in_words(entry.lower, notes) if is_growing(notes) else None
    return in_words(entry.lower, entry.notes)


def describe_briefly(name: str, entry: Fields) -> str:
    """Describe any entry on one line, without its notes."""
    if "median" not in entry:
        return _figure(name, entry)
    mark = _doubt(entry)
    if words := without_spread(entry):
        return mark + words
    parts = [f"{part} {_quantile(entry, part)}" for part in ("median", "maximum")]
    highest = _highest_rows(entry)
    return mark + ", ".join(parts) + (f"; highest in rows: {highest}" if highest else "")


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
            add(label, [_people_cell(name, entry, footnotes) for entry in found])
            grid.rows.extend(_parts(name, found))
        else:
            add(label + _held_parameter(found), [_cell(name, x, footnotes) for x in found])
        if name == "personal_dp" and any("lower" in entry for entry in found):
            add("  record", [format_value(x.record, 4, 3) if "lower" in x else "" for x in found])
    if len({column.neighbours for column in everything}) > 1 or columns[0].neighbours != "replace":
        add("neighbours", [describe_neighbours(column.neighbours) for column in columns])
    for integrator, label in _SAMPLERS.items():
        if any(cells := [_diagnostics(column, integrator) for column in columns]):
            add(label, cells)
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


def _diagnostics(column: Column, integrator: str) -> str:
    """Give the worst diagnostics of a column's chains. A user's own draws may lack some."""
    every = (entry.get("diagnostics") for entry in column._entries.values())
    found = [each for each in every if each and each["integrator"] == integrator]
    r_hat, ess, divergences = (
        [each[name] for each in found if each.get(name) is not None and not math.isnan(each[name])]
        for name in ("r_hat", "ess", "divergences")
    )
    parts = [f"R-hat ≤ {max(r_hat):.3f}"] if r_hat else []
    parts += [f"ESS ≥ {min(ess):,.0f}"] if ess else []
    if most := max(divergences, default=0):
        parts.append(f"{most:,.0f} divergence{'' if most == 1 else 's'}")
    return ", ".join(parts)


def _figure(name: str, entry: Fields) -> str:
    """Return an entry's figure, its estimate marked as unreliable, or the word for neither."""
    if "unavailable" not in entry:
        return describe_entry(entry)
    estimate = entry.get("estimate") if "unreliable" in entry else None
    if estimate is None or math.isnan(estimate):
        return "inconclusive" if "inconclusive" in entry else "unavailable"
    words = None if name in _IN_OWN_UNITS else in_words(estimate)
    return f"{_UNRELIABLE}: {words or number(estimate)}"


def _marks(entry: Fields, footnotes: _Footnotes) -> str:
    return footnotes.marks(*([entry.unavailable] if "unavailable" in entry else entry.notes))


def _cell(name: str, entry: Fields, footnotes: _Footnotes) -> str:
    return _figure(name, entry) + _marks(entry, footnotes)


def _people_cell(name: str, entry: Fields, footnotes: _Footnotes) -> str:
    if "median" not in entry:
        return _cell(name, entry, footnotes)
    return (
        _doubt(entry) + (without_spread(entry) or who_is_measured(entry)) + _marks(entry, footnotes)
    )


def _parts(name: str, found: list[Fields]) -> list[list[str]]:
    """Return the rows under a per-person entry: its quantiles, and then the most exposed people."""
    labels = [*_SPREAD.values()]
    if name == LEAVE_ONE_OUT:
        labels += [f"most exposed{_held_parameter(found)}", *_LATER_PLACES]
    else:
        labels.append("highest in rows")

    def cells(entry: Fields) -> list[str]:
        if "median" not in entry or without_spread(entry):
            return []
        mark = _doubt(entry)
        own = [mark + _quantile(entry, field) for field in _SPREAD]
        if name == LEAVE_ONE_OUT:
            return own + [_exposed(entry, tie) for tie in ranking(entry)[:_MOST_ROWS_NAMED]]
        return [*own, mark + rows] if (rows := _highest_rows(entry)) else own

    rows = itertools.zip_longest(labels, *map(cells, found), fillvalue="")
    return [[f"  {label}", *own] for label, *own in rows if any(own)]


def _doubt(entry: Fields) -> str:
    return f"{_UNRELIABLE}: " if "unreliable" in entry else ""


def _sign(entry: Fields) -> str:
    """Return what stands before an estimate over people. An unreliable one earns no sign."""
    return "" if "unreliable" in entry else "≥ " if is_lower_figure(entry) else "≈ "


def _quantile(entry: Fields, field: str) -> str:
    return words_for_part(entry, field) or _sign(entry) + number(entry[field])


def _exposed(entry: Fields, tie: Tie) -> str:
    """Describe a place in the ranking by leave-one-out KL: who has it, their KL and their ε."""
    row, count = tie.rows[0], len(tie.rows)
    who = f"row {row.row}" if count == 1 else f"{count:,} rows tie ({tie.numbers(3)})"
    who += f", {_UNRELIABLE}" if "unreliable" in entry else ""
    if tie.words:
        return f"{who}: KL {tie.words}"
    if "unreliable" in entry:
        figure = number(row.estimate)
    else:
        uppers = [each.upper for each in tie.rows]
        limits = Fields(
            lower=min(each.lower for each in tie.rows),
            estimate=row.estimate,
            upper=None if None in uppers else max(uppers),
        )
        about = {"guarantee": entry.guarantee, "biased_low": is_lower_figure(entry)}
        figure = describe_entry(Fields(limits, **about, scope="population", notes=[]))
    epsilons = [each.epsilon for each in tie.rows if each.get("epsilon") is not None]
    if not epsilons or math.isnan(epsilon := max(epsilons)):
        return f"{who}: KL {figure}"
    words = "= ∞" if epsilon == math.inf and _sign(entry) else in_words(epsilon)
    return f"{who}: KL {figure}, ε {words or _sign(entry) + number(epsilon)}"


def _highest_rows(entry: Fields) -> str:
    """List the rows with the highest losses. A tie that is not listed in full is counted."""
    ties = ranking(entry)
    if len(ties) == 1 and ties[0].rows[1:]:
        return "all tie"
    if ties and ties[0].words:
        first, rest = ties[0], _listed(ties[1:])
        count = f" for {len(first.rows):,}, who tie" if first.rows[1:] else ""
        return f"{first.numbers()} ({first.words}{count})" + (f"; then {rest}" if rest else "")
    return _listed(ties)


def _listed(ties: list[Tie]) -> str:
    parts, room = [], _MOST_ROWS_NAMED
    for tie in ties:
        if room <= 0:
            break
        parts.append(tie.numbers(room) + (" (a tie)" if tie.rows[1:] else ""))
        room -= len(tie.rows)
    return ("; " if any(" " in part for part in parts) else ", ").join(parts)

"""Find the table in a CSV file: its delimiter, its header, and the columns of each field."""

import re
import statistics
from collections.abc import Sequence
from itertools import islice, pairwise

from auditor.errors import did_you_mean
from auditor.spec.csv_cells import (
    Field,
    Layout,
    Row,
    TableError,
    counted,
    folded,
    is_value,
    listed,
    split_rows,
)

_HEAD_ROWS = 100
# With no limit on the separators, a long run of them would take quadratic time.
_NUMBERED = re.compile(r"(.*?)[\s_.-]{0,20}+[\[(]?(\d{1,9})[\])]?")
_SEPARATORS = "Columns are separated by commas, semicolons, tabs or pipes."


def find_layout(text: str, fields: Sequence[Field], decimal: str | None) -> Layout:
    """Locate the records in a file's text, in rows that line up with the header."""
    if declared := re.match(r'"?sep=([^"\r\n])"?[,; \t]*(?=[\r\n])', text, re.I):
        text, delimiter = text[declared.end() :], declared[1]
    else:  # Commas lose a tie, since they also occur inside numbers.
        delimiter = max("\t;|,", key=lambda each: _merit(text, each, fields))
    rows = list(split_rows(text, delimiter))
    if not rows:
        raise TableError("this file is empty. Export the table again, or pass another file.")
    head = rows[:_HEAD_ROWS]
    start = _below_names(head, fields) if fields[0].headers else _first_record(head, fields[0])
    header, rows = rows[start - 1] if start else None, rows[start:]
    if header and not fields[0].headers and rows and len(header.filled) < fields[0].size:
        header = header if _touch(header, rows[0]) else None  # It is a title.
    if delimiter == "," and not declared and _is_one_column(header, rows, fields[0].size, decimal):
        whole = [row for row in split_rows(text, "\x1f") if row.number >= rows[0].number]
        if not any(row.has_stray_quote for row in whole):
            delimiter, rows = "", whole
    everything = [header, *rows] if header else rows
    _refuse_stray_quotes(everything)
    columns = _named_columns(header, fields) if header and fields[0].headers else None
    rows = _without_repeats(header, rows, fields) if header else rows
    if not rows:
        raise TableError("there are no records below the header. Export the table again.")
    filled = _align(everything)
    if len(filled) == 1:
        _refuse_gaps(everything)
    return Layout(delimiter, header, rows, columns or _only_columns(header, filled, fields[0]))


def _merit(text: str, delimiter: str, fields: Sequence[Field]) -> tuple[int, int]:
    """Rank a delimiter by the wanted names that it reveals, and then by its rows of one width."""
    head = list(islice(split_rows(text, delimiter), _HEAD_ROWS))
    widths = [len(row.cells) for row in head]
    usual = max(statistics.multimode(widths), default=1)
    return max(_name_counts(head, fields), default=0), widths.count(usual) if usual > 1 else 0


def _key(name: str) -> str:
    return re.sub(r"^# |[ _‐–-]", "", folded(name))  # numpy.savetxt puts "# " before the header.


def _numbered(cell: str) -> tuple[str, int]:
    """Split a name such as `x_1` into its stem and its number. Other names have an empty stem."""
    match = _NUMBERED.fullmatch(cell)
    return (match[1], int(match[2])) if match else ("", 0)


def _name_counts(head: Sequence[Row], fields: Sequence[Field]) -> list[int]:
    """Count the wanted names that each row holds, plain or numbered."""
    names = {_key(name) for field in fields for name in field.headers}
    stems = {_key(name) for field in fields if field.example.ndim for name in field.headers}
    counts = []
    for row in head:
        plain = names.intersection(map(_key, row.cells))
        numbered = stems.intersection(_key(_numbered(cell)[0]) for cell in row.cells)
        counts.append(len(plain | numbered))
    return counts


def _touch(above: Row, below: Row) -> bool:
    return above.number + 1 == below.number


def _below_names(head: Sequence[Row], fields: Sequence[Field]) -> int:
    """Return the index after the header, which is the first row with the most wanted names."""
    counts = _name_counts(head, fields)
    at = counts.index(max(counts))
    if not any(counts):  # The likeliest header, for the message to list.
        return 1 + max(range(len(head)), key=lambda at: len(head[at].cells))
    # A title may be the very name of a column.
    if len(head[at].filled) == 1 and counts[at] in counts[at + 1 : at + 2]:
        at += not any(is_value(cell, fields) for cell in head[at + 1].filled)
    header, above = head[at], head[at - 1]
    is_apart = not _touch(above, header) and sum(is_value(c, fields) for c in above.filled) < 2
    if at and not is_apart and len(above.cells) == len(header.cells):
        cells = [above.cells[i] for each in _named_columns(header, fields).values() for i in each]
        if all(cell and is_value(cell, fields) for cell in cells):
            raise TableError(
                f"this row looks like a record, but is above the header in row {header.number}. "
                "Move the header up, or delete this row if it is no record.",
                above.number,
            )
    return at + 1


def _first_record(head: Sequence[Row], field: Field) -> int:
    """Return where the records start, with no names to go by. A row in doubt counts as a record."""
    numbers = [str(at) for at in range(field.size)]  # pandas gives these to unnamed columns.
    if head[0].cells == ["", *numbers] and head[1:] and head[1].cells[0]:
        return 1
    if head[0].cells == numbers and head[1:] and all("." in c for r in head[1:] for c in r.cells):
        raise TableError(
            "this row may be a record, or the column numbers that pandas writes as a header. "
            f"Pass columns={numbers} if it is the header, or else add a header above it.",
            head[0].number,
        )
    values = [sum(is_value(cell, [field]) for cell in row.filled) for row in head]
    whole = (
        at
        for at, row in enumerate(head)
        if values[at] == len(row.filled) >= field.size
        # A title may start with a number, as "2024 survey" does.
        and (field.labels or not re.search(r"\d [^\W\d]", row.filled[0]))
    )
    start = next(whole, next((at for at, count in enumerate(values) if count), len(head)))
    while start and (values[start - 1] or not head[start - 1].filled):
        start -= 1
    # Only an empty row, a # or a smaller width tells a title from a header above a bad record.
    for above, below in reversed(list(pairwise(head[:start]))):
        is_alike = len(above.cells) == len(below.cells) and len(above.filled) >= len(below.filled)
        if not (is_alike and _touch(above, below)) or above.cells[0].startswith("#"):
            break
        start -= 1
    return start


def _is_one_column(header: Row | None, rows: Sequence[Row], size: int, decimal: str | None) -> bool:
    """Tell whether the rows have commas that lie inside the values of a single column."""
    if all(len(row.filled) < 2 for row in rows):
        return False
    if header:
        return len(header.cells) == 1
    return size == 1 and (decimal is not None or any(len(row.cells) == 1 for row in rows))


def _named_columns(header: Row, fields: Sequence[Field]) -> dict[Field, list[int]]:
    """Give each field the columns of its names, and no column to two of them."""
    wanted = [(field, name.strip()) for field in fields for name in field.headers]
    columns: dict[Field, list[int]] = {field: [] for field in fields}
    owners: dict[int, str] = {}
    for field, name in wanted:
        for at in _columns_of(name, field, header, {other for _, other in wanted} - {name}):
            if at in owners:
                raise TableError(
                    f"the column {header.cells[at]!r} matches both {owners[at]!r} and {name!r}. "
                    f"Give each its own, with {field.usage}.",
                    header.number,
                )
            owners[at] = name
            columns[field].append(at)
    return columns


def _columns_of(name: str, field: Field, header: Row, others: set[str]) -> list[int]:
    """Find the column of a name, or its numbered columns. One spelt as in `others` is theirs."""
    size = field.size // len(field.headers)
    free = {at: cell for at, cell in enumerate(header.cells) if cell and cell not in others}

    def matches(names: dict[int, str]) -> list[int]:
        loose = [at for at, each in names.items() if _key(each) == _key(name)]
        exact = [at for at in loose if names[at] == name]
        return exact if len(exact) >= size else loose

    fix = f"Correct the header, or pass {field.usage}."
    if size == 1 and (found := matches(free)):
        if len(found) == 1:
            return found
        copies = " and ".join(f"{free[at]!r} (column {at + 1})" for at in found)
        raise TableError(f"{name!r} matches {copies}. Rename all but one of them.", header.number)
    stems = {at: _numbered(cell)[0] for at, cell in free.items()}
    if field.example.ndim and len(field.headers) == 1 and (found := matches(stems)):
        numbers, places = zip(*sorted((_numbered(free[at])[1], at) for at in found), strict=True)
        if numbers in (tuple(range(size)), tuple(range(1, size + 1))):
            return list(places)
        raise TableError(
            f"{name!r} takes {size} columns, numbered in turn from 0 or 1, but the header has "
            f"{listed([free[at] for at in places])}. {fix}",
            header.number,
        )
    lack = f"is no column {name!r}" if size == 1 else f"are no columns '{name}1' to '{name}{size}'"
    if all(is_value(cell, []) for cell in header.filled):
        message = f"there {lack}, since the file has no header. Add a first row that names them."
        raise TableError(message, header.number)
    hint = did_you_mean(repr(name), map(repr, free.values()), 0.7) if size == 1 else ""
    hint += f" {_SEPARATORS}" if len(header.cells) == 1 else ""
    message = f"there {lack}. The header has {listed(header.filled)}.{hint} {fix}"
    raise TableError(message, header.number)


def _only_columns(header: Row | None, filled: list[int], field: Field) -> dict[Field, list[int]]:
    """Give a record without names all columns but an unnamed index, with x9 before x10."""
    if header and header.cells[0] in ("", "Unnamed: 0"):
        filled = [at for at in filled if at]
    names = [header.cells[at] for at in filled] if header else []
    if len(filled) != field.size:
        has = counted(len(filled), "column") + (f" ({listed(names)})" if header else "")
        fix = f"{'Pass' if header else 'Add a header, and pass'} {field.usage} to choose."
        if len(filled) < field.size:
            fix = f"Add the missing columns, or an empty row below any title. {_SEPARATORS}"
        elif not header and field.size == 1:
            fix += " A row like 1,500 may be one number or several columns: for one, pass decimal=."
        message = f"the file has {has}, but {field.domain} takes {field.size}. {fix}"
        raise TableError(message, header.number if header else None)
    stems = {_key(_numbered(name)[0]) for name in names}
    if header and len(stems) == 1 and all(map(_NUMBERED.fullmatch, names)):
        filled.sort(key=lambda at: _numbered(header.cells[at])[1])
    return {field: filled}


def _without_repeats(header: Row, rows: list[Row], fields: Sequence[Field]) -> list[Row]:
    """Drop the copies of the header in joined files. Under "smoker", "smoker" may be a label."""
    if all(any(folded(cell) in field.spellings for field in fields) for cell in header.filled):
        return rows
    copy = next((row for row in rows if row.cells == header.cells), None)
    if copy and all(cell and is_value(cell, fields) for cell in header.cells):
        message = "this row may be a record, or the header again. Give the columns names in words."
        raise TableError(message, copy.number)
    return [row for row in rows if row.cells != header.cells]


def _refuse_stray_quotes(rows: Sequence[Row]) -> None:
    if stray := next((row for row in rows if row.has_stray_quote), None):
        raise TableError(
            'a cell here has text after its closing quote, as in "1"5, or opens a quote (") '
            "that it does not close. Put quotes around the whole cell and double those inside "
            "it, or remove them.",
            stray.number,
        )


def _align(rows: Sequence[Row]) -> list[int]:
    """Pad rows that only lack trailing delimiters, and return the columns that hold anything."""
    first, width = rows[0], len(rows[0].cells)
    least = max((at + 1 for at, cell in enumerate(first.cells) if cell), default=1)
    uneven = [row for row in rows if len(row.cells) != width]
    # Where the last cell may be empty, one more delimiter may have shifted a value into it.
    spare = width - 1 if any(row.cells[width - 1 :] == [""] for row in rows) else width
    if ragged := [row for row in uneven if len(row.cells) < least or any(row.cells[spare:])]:
        row, more = ragged[0], f" The same goes for {counted(len(ragged) - 1, 'more row')}."
        fix = "Fill it in, or delete it if it is a note or a footer."
        if len(row.cells) > width:
            fix = "Put quotes around a value that holds the delimiter, such as a decimal comma, "
            fix += "or give every column a name."
        raise TableError(
            f"this row has {counted(len(row.cells), 'cell')} ({listed(row.cells)}), but row "
            f"{first.number} has {width}. {fix}{more if ragged[1:] else ''}",
            row.number,
        )
    for row in uneven:
        row.cells.extend([""] * (width - len(row.cells)))
    return [at for at in range(width) if any(row.cells[at] for row in rows)]


def _refuse_gaps(rows: Sequence[Row]) -> None:
    """Raise at an empty row in a single column, unless the whole file is double-spaced."""
    steps = [below.number - above.number for above, below in pairwise(rows)]
    gaps = [row.number + 1 for row, step in zip(rows, steps, strict=False) if step > 1]
    if gaps and not (len(steps) > 1 and set(steps) == {2}):
        raise TableError(
            "this row is empty, and in a file of one column that may be a missing value. "
            "Fill it in, or delete the row.",
            gaps[0],
        )

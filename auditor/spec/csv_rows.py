"""Read a CSV file as rows of cells, whatever they mean."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import chardet

from auditor.errors import did_you_mean
from auditor.spec.datasets import format_value

_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ENCODINGS = ("utf-8", "utf-8-sig", *_WIDE_ENCODINGS, "cp1252")
# Joined files keep such marks, and one before the first number would make it pass for a header.
_HIDDEN = re.compile("\ufeff|ï»¿|\u200b|\x1a")


class TableError(Exception):
    """What is wrong with a table, for `Table` to restate with the file's name."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class Row(NamedTuple):
    number: int  # As a spreadsheet numbers it.
    cells: list[str]
    has_stray_quote: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the file's text, and the encoding that it was read in."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        hint = did_you_mean(repr(path.name), [repr(p.name) for p in path.parent.glob("*")], 0.75)
        raise TableError(
            f"there is no such file. A table's path is relative to the mechanism's file.{hint}"
        ) from None
    except OSError as error:
        cause = "is a folder" if path.is_dir() else f"file cannot be read ({error.strerror})"
        raise TableError(f"this {cause}. Give Table the path of a readable CSV file.") from None
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    encoding = encoding or found["encoding"]
    # Text in a given encoding may look binary, so then only a known format is refused.
    is_other_format = not found["encoding"] and found["mime_type"] != "application/octet-stream"
    if encoding is None or is_other_format:
        raise TableError(
            "this file holds binary data, as a workbook or an archive does, not CSV text. "
            "Save the table as CSV in UTF-8, and pass that file."
        )
    try:
        return _HIDDEN.sub("", data.decode(encoding)), encoding
    except UnicodeError as error:
        raise TableError(
            f"this text is not valid {encoding}. Save the table as CSV in UTF-8, or pass its "
            'encoding, as in Table(..., encoding="cp1251").',
            data.count(b"\n", 0, getattr(error, "start", 0)) + 1,
        ) from None


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not empty. Quoting follows RFC 4180, with spaces allowed around it.

    The csv module does not serve: its limit on a cell's length holds for the whole process, and
    it either reads `"1"5` as 15 or refuses a space after a closing quote.
    """
    mark = re.escape(delimiter)
    spaces = rf"[^\S\r\n{mark}]*+"
    quoted, bare = rf'("(?:[^"]++|"")*+"){spaces}', rf"([^\r\n{mark}]*+)"
    number, cells, is_stray = 1, [], False
    for match in re.finditer(rf"{spaces}(?:{quoted}|{bare})(\r\n?|\n|\Z|{mark})", text):
        in_quotes, plain, end = match.groups("")
        cells.append((plain or in_quotes[1:-1].replace('""', '"')).strip())
        is_stray |= plain.startswith('"')
        if end != delimiter:
            # pandas writes "" for a missing value in a single column.
            if any(cells) or (in_quotes and len(cells) == 1):
                yield Row(number, cells, is_stray)
            number, cells, is_stray = number + 1, [], False


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def listed(cells: Sequence[str]) -> str:
    return format_value([shortened(cell) for cell in cells], most=20)[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""From a table's file to its text."""

import codecs
import difflib
import re
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook (.xlsx, .ods) or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
    b"%PDF-": "a PDF",
    b"SQLite format 3\0": "an SQLite database",
}
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19]")
_SAVE_AS_CSV = "Save the table as CSV, and pass that file."


class TableError(Exception):
    """What is wrong with a table, for `Table` to restate with the file's name."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


def read_text(path: Path, encoding: str | None) -> tuple[str, bool]:
    """The text, and whether Windows-1252 was assumed because nothing else fits."""
    data = _read_bytes(path)
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise TableError(f"this file is {kind}, not CSV text. {_SAVE_AS_CSV}")
    encoding = encoding or _evident_encoding(data)
    try:
        text, assumed = data.decode(encoding or "utf-8"), False
    except UnicodeError as error:
        if encoding:
            before = data[: getattr(error, "start", 0)].decode("latin-1")
            raise TableError(
                f"this text is not valid {encoding}. Save the file as UTF-8, or pass its encoding, "
                'as in Table(..., encoding="cp1252").',
                before.count("\n") + 1,
            ) from None
        # A wrong guess changes no digit, and a garbled name or label fails to match.
        text, assumed = data.decode("cp1252", errors="replace"), True
    if len(_CONTROL.findall(text[:4096])) > len(text[:4096]) / 100:
        raise TableError(f"this file holds binary data, not CSV text. {_SAVE_AS_CSV}")
    if "\0" in text:  # Fixed-width exports pad their cells with it.
        text = re.sub(r'(?<!\0)\0++(?=[,;|"\s]|$)', "", text)
    return text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a"), assumed


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise TableError("this is a folder. Give Table the path of a CSV file.")
        if path.is_file():
            return path.read_bytes()
        names = [each.name for each in path.parent.glob("*") if each.is_file()]
    except OSError as error:
        raise TableError(
            f"this file cannot be read ({error.strerror}). Check its path and permissions."
        ) from None
    close = difflib.get_close_matches(path.name, names, 1, cutoff=0.7)
    raise TableError(
        "there is no such file. A table's path is relative to the mechanism's file."
        + (f" Did you mean {close[0]!r}?" if close else "")
    )


def _evident_encoding(data: bytes) -> str | None:
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            return encoding
    # In UTF-16, every other byte of a digit or a delimiter is zero.
    start = data[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > len(start) / 5 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None

"""Splits a CSV file, as people save it, into a header and rows of text."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .cells import inert, is_value

SEPARATORS = ",;\t|"
# The lines that decide which separator a file uses.
SAMPLE_LINES = 200
# The share of those that must be as wide as the header. Others may be notes or lack their last cells.
MIN_ALIGNED = 0.5


class DataError(ValueError):
    """The data cannot be used, for the reason given."""


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    path: Path
    names: list[str]
    """Only the first can be empty, as pandas and R leave it above their row numbers."""
    rows: list[Row]
    separator: str
    byte_order_mark: str

    def find(self, name: str) -> str:
        """The column called `name`, or else the one that differs from it only in case, spaces or Unicode form."""
        alike = [name] if name in self.names else [own for own in self.names if _folded(own) == _folded(name)]
        if len(alike) != 1:
            raise DataError(f"{self.path} has no column {name!r}. Its columns are: {', '.join(map(repr, self.names))}.")
        return alike[0]

    def column(self, name: str) -> list[str]:
        index = self.names.index(name)
        return [row.cells[index].strip() for row in self.rows]

    def as_text(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.separator, lineterminator="\n")
        writer.writerows(map(inert, cells) for cells in [self.names, *(row.cells for row in self.rows)])
        return self.byte_order_mark + text.getvalue()


def read_table(path: Path, encoding: str) -> Table:
    text = _read_text(path, encoding)
    lines = list(io.StringIO(text.removeprefix("\ufeff").replace("\0", ""), newline=None))
    lines = ["\n" if re.fullmatch(r"```\w*\s*", line) else line for line in lines]  # Copied from Markdown.
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', lines[0] if lines else "", re.IGNORECASE):  # Excel's.
        separator, lines[0] = declared[1], "\n"
    else:
        separator = max(SEPARATORS, key=lambda candidate: _plausibility(path, lines[:SAMPLE_LINES], candidate))
    rows = _from_header(list(_split(path, lines, separator)))
    if not rows:
        raise DataError(f"Cannot read {path} as a table: it is empty.")

    header, *rows = rows
    width = _filled_width(header)
    names = [name.strip() for name in header.cells[:width]]
    overlong = [row for row in rows if _filled_width(row) > width]
    if overlong and len(overlong) < len(rows):
        raise DataError(
            f"In {path}, line {overlong[0].line} has {_filled_width(overlong[0])} cells, but the header on line "
            f"{header.line} names {width}. Name each column, and put quotes around cells that contain {separator!r}."
        )
    for row in rows:
        row.cells[width:] = [""] * (width - len(row.cells))
    kept = [index for index, name in enumerate(names) if name or any(row.cells[index].strip() for row in rows)]
    if len(kept) < width:
        names = [names[index] for index in kept]
        rows = [Row(row.line, [row.cells[index] for index in kept]) for row in rows]
    if overlong or len(set(names)) < len(names) or "" in names[1:] or all(map(is_value, filter(None, names))):
        raise DataError(
            f"Line {header.line} of {path} must give each column its own name, but reads: "
            f"{separator.join(header.cells)[:200]!r}. Start the table with one row of names."
        )
    return Table(path, names, rows, separator, "\ufeff" * text.startswith("\ufeff"))


def _read_text(path: Path, encoding: str) -> str:
    from pandas.io.common import get_handle  # A third of a second, which jobs without a table are spared.

    try:
        with get_handle(path, "r", encoding=encoding, compression="infer") as handles:
            return handles.handle.read()
    except UnicodeError as failure:
        raise DataError(
            f"{path} is not {encoding} text ({failure}). Save it as CSV in UTF-8, or give --encoding or data.encoding."
        ) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, LookupError, ImportError) as failure:
        raise DataError(f"Cannot read {path}: {failure}") from None
    except Exception as failure:  # Each decompressor has errors of its own.
        raise DataError(f"Cannot unpack {path}, which is cut short, damaged or misnamed: {failure}") from None


def _split(path: Path, lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that hold anything."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:
                # A stray quote swallows the rows below it, so a cell of several lines must be properly closed.
                next(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            if any(map(str.strip, cells)):
                yield Row(start + 1, cells)
            start = reader.line_num
    except csv.Error as failure:
        raise DataError(f"Line {start + 1} of {path} opens a quote that is not closed ({failure}).") from None


def _from_header(rows: list[Row]) -> list[Row]:
    """Drops titles and comments. The row just above the first values is neither."""
    one_column = all(_filled_width(row) == 1 for row in rows[:SAMPLE_LINES])
    for index, (row, below) in enumerate(itertools.pairwise(rows)):
        is_title = below.line > row.line + 1 if one_column else _filled_width(row) == 1
        is_remark = is_title or row.cells[0].startswith("#")
        if not is_remark or any(is_value(cell.strip()) for cell in below.cells):
            return rows[index:]
    return rows[-1:]


def _plausibility(path: Path, lines: list[str], separator: str) -> tuple[bool, bool, float, float]:
    """The right separator gives rows as wide as the header, and cells that are values."""
    rows: list[Row] = []
    with suppress(DataError):  # The sample may end within a cell.
        rows.extend(_split(path, lines, separator))
    header, *rows = _from_header(rows) or [Row(0, [""])]
    width, cells = _filled_width(header), [cell.strip() for row in rows for cell in row.cells if cell]
    aligned = sum(_filled_width(row) <= width <= len(row.cells) for row in rows) / max(1, len(rows))
    values = sum(map(is_value, cells)) / max(1, len(cells))
    return aligned >= MIN_ALIGNED and values > 0, width > 1, values, aligned


def _filled_width(row: Row) -> int:
    width = len(row.cells)
    while width and not row.cells[width - 1].strip():
        width -= 1
    return width


def _folded(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).casefold().split()

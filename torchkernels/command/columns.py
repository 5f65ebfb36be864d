"""Turns a table's columns into numbers, or says why it cannot."""

import math
from typing import NamedTuple, NoReturn

import numpy as np

from .cells import MARKS, days, is_value, moment, number, numbers
from .tables import DataError, Table
from .totals import labelled_totals, refuse_unlabelled_total

NUMBERS, DATES, ZONED_DATES = "numbers", "ISO dates without a time zone", "ISO dates with a time zone"


class Columns(NamedTuple):
    values: np.ndarray
    """A row for each of the table's, but for its totals. Dates are in days since 1970."""
    kinds: list[str]
    total_lines: list[int]
    mark: str
    """The decimal mark that suits the table."""


def read_columns(table: Table, names: list[str], decimal: str | None = None) -> Columns:
    totals = {table.rows[index].line for index in labelled_totals(table, names)}
    table = table._replace(rows=[row for row in table.rows if row.line not in totals])
    kinds, readings = [], []
    for name in names:
        cells = table.column(name)
        first = moment(next(filter(is_value, cells), ""))
        kinds.append(NUMBERS if first is None else ZONED_DATES if first.tzinfo else DATES)
        if first is None:
            readings.append(_numbers(table, name, cells, decimal or MARKS))
        else:
            readings.append(dict.fromkeys(MARKS, _dates(table, name, cells, kinds[-1])))

    # 1.250 is either 1¼ or 1250. Columns that can be read in one way only tell which.
    proven = {mark for reading in readings if len(reading) == 1 for mark in reading}
    chosen = [_choose(table, name, reading, proven) for name, reading in zip(names, readings, strict=True)]
    values = np.stack(chosen, 1)
    refuse_unlabelled_total(table, values)
    mark = min(proven) if len(proven) == 1 else "," if table.separator == ";" else "."
    return Columns(values, kinds, sorted(totals), mark)


def _numbers(table: Table, name: str, cells: list[str], marks: str) -> dict[str, np.ndarray]:
    """The column's values under each decimal mark that suits all its cells."""
    readings = {mark: values for mark in marks if (values := numbers(cells, mark)) is not None}
    if readings:
        return readings
    faults = {mark: [i for i, cell in enumerate(cells) if not math.isfinite(number(cell, mark))] for mark in marks}
    mark = min(marks, key=lambda mark: len(faults[mark]))
    if any(math.isfinite(number(cells[faults[mark][0]], other)) for other in MARKS):
        _refuse(table, name, faults[mark], f"a number with the decimal mark {mark!r}")
    _refuse(
        table,
        name,
        faults[mark],
        "a number or an ISO date" if len(faults[mark]) == len(cells) else "a plain, finite number",
    )


def _dates(table: Table, name: str, cells: list[str], kind: str) -> np.ndarray:
    moments = [moment(cell) for cell in cells]
    faults = [i for i, when in enumerate(moments) if when is None or bool(when.tzinfo) != (kind == ZONED_DATES)]
    if faults:
        _refuse(table, name, faults, f"one of the column's {kind}")
    return np.array([days(when) for when in moments if when])


def _choose(table: Table, name: str, readings: dict[str, np.ndarray], proven: set[str]) -> np.ndarray:
    first, *others = readings.values()
    if not others or np.array_equal(first, others[0]):
        return first
    index = int((first != others[0]).argmax())
    cell = table.column(name)[index]
    marks = proven | {"."} if table.separator == "," and "." in cell else proven
    if len(marks) == 1:
        return readings[min(marks)]
    raise DataError(
        f"Line {table.rows[index].line} of {table.path}: column {name!r} holds {cell!r}, which could be "
        f"{first[index]:g} or {others[0][index]:g}. Name the decimal mark, '.' or ',', with --decimal or data.decimal."
    )


def _refuse(table: Table, name: str, faults: list[int], expected: str) -> NoReturn:
    cell = table.column(name)[faults[0]]
    what = f"holds {cell[:60]!r}, which is not {expected}" if cell else "is empty"
    if len(faults) == len(table.rows):
        advice = "Write numbers without units and dates as 2024-01-31, or fit other columns with --target and --inputs."
    elif faults == [0]:
        advice = "Mend that row, or remove it if it holds units or more headings."
    else:
        advice = "Mend or remove those rows, or fit without the column by --inputs or data.inputs."
    count = f" ({len(faults)} such cells)" if len(faults) > 1 else ""
    raise DataError(f"Line {table.rows[faults[0]].line} of {table.path}: column {name!r} {what}{count}. {advice}")

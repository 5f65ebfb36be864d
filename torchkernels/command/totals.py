"""Finds the rows that sum up other rows, and so are not data."""

import re
from collections import Counter

import numpy as np

from .cells import MARKS, number
from .tables import DataError, Table

# "Total", "Total 2024" and "North total", but "Average" only by itself.
_TOTAL = r"((sub)?total(s|e|es)?|totaal|sum|summe|summa|suma|somme|gesamt\w*|итого|合计|合計)"
_LABEL = re.compile(rf"\W*({_TOTAL}\b.{{0,30}}|\w.{{0,30}}\b{_TOTAL}|mean|average)\W*", re.IGNORECASE)
_NUMERALS = "0123456789.,+-eE"  # A cell of these alone is spared the pattern, which is slow.
# Sums are taken before the cells are rounded for display.
TOLERANCE = 1e-3
# With fewer rows above it, the last row of a plain series such as 0, 1, 2, 3 is their sum by chance.
MIN_SUMMED_ROWS = 4


def labelled_totals(table: Table, names: list[str]) -> list[int]:
    """The rows called "Total" or the like whose cells in the columns `names` are indeed sums."""
    labels = {
        index: cell.strip()
        for index, row in enumerate(table.rows)
        for cell in row.cells
        if cell.strip(_NUMERALS) and _LABEL.fullmatch(cell)
    }
    if not labels:
        return []
    columns = [table.column(name) for name in names]
    readings = np.array([[[number(cell, mark) for cell in column] for column in columns] for mark in MARKS])
    plain = np.nan_to_num(readings)
    plain[..., list(labels)] = 0
    everything, totals, start = plain.sum(-1), [], 0
    for index in labels:
        sums = [everything, plain[..., start:index].sum(-1)] if index - start > 1 else [everything]
        if len(table.rows) - len(labels) > 1 and any(_matches(readings[..., index], part) for part in sums):
            totals.append(index)
        start = index + 1

    # A label that recurs, or stands among the data, may be the name of a firm or a grade.
    counts, index = Counter(labels.values()), len(table.rows) - 1
    while index in labels and index > 0:
        if index not in totals and counts[labels[index]] == 1:
            raise DataError(
                f"Line {table.rows[index].line} of {table.path} is labelled {labels[index]!r}, like a summary of the "
                "rows above. Delete it, or change the label if it is data."
            )
        index -= 1
    return totals


def refuse_unlabelled_total(table: Table, values: np.ndarray) -> None:
    above, last = values[:-1], values[-1:]
    if len(above) < MIN_SUMMED_ROWS or values.shape[1] < 2:
        return
    if np.isclose(last, above.sum(0), TOLERANCE, 0).all() and (abs(last) > abs(above)).all():
        raise DataError(
            f"Line {table.rows[-1].line} of {table.path} is the total of the rows above it. "
            "Delete it, or move it up if it is data."
        )


def _matches(row: np.ndarray, sums: np.ndarray) -> bool:
    """Whether, under some decimal mark, the row holds numbers and each is its column's sum."""
    given = ~np.isnan(row)
    complete = given.sum(-1) == given.any(0).sum()
    return bool(given.any() and (complete & (np.isclose(row, sums, TOLERANCE, 0) | ~given).all(-1)).any())

"""What the text of one cell means: a number under either decimal mark, a date, or a label."""

import itertools
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

MARKS = ".,"
_SPACES = " \u00a0\u2009\u202f'’"
_THOUSANDS = {".": "," + _SPACES, ",": "." + _SPACES}
_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+−]?\d+)?"
        rf"|[-+−]?[1-9]\d{{0,2}}(?P<gap>[{gaps}])\d{{3}}((?P=gap)\d{{3}})*([{mark}]\d*)?"
    )
    for mark, gaps in _THOUSANDS.items()
}
_PLAIN = {mark: str.maketrans(mark + "−", ".-", gaps) for mark, gaps in _THOUSANDS.items()}
_TRUTHS = {"true": 1.0, "false": 0.0}
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ].+)?)?")
_LABEL = re.compile(r"[^\W\d_]\D*\d*")
_FORMULA = re.compile(r"\s*[-+=@＝＋－＠].", re.DOTALL)


def number(cell: str, mark: str) -> float:
    """The value where `mark` is the decimal mark, or NaN."""
    if _NUMBER[mark].fullmatch(cell):
        return float(cell.translate(_PLAIN[mark]))
    return _TRUTHS.get(cell.lower(), math.nan)


def numbers(cells: list[str], mark: str) -> np.ndarray | None:
    """The values where `mark` is the decimal mark, if all are finite numbers."""
    values: Iterable[float] = (number(cell, mark) for cell in cells)
    if re.fullmatch(f"[-+0-9eE{mark}]*", "".join(cells)):  # On these characters `float` agrees, and is far quicker.
        values = (float(cell.replace(",", ".")) for cell in cells)
    with suppress(ValueError):
        return np.fromiter(itertools.takewhile(math.isfinite, values), float, len(cells))
    return None


def moment(cell: str) -> datetime | None:
    """An ISO 8601 month, day or time."""
    try:
        return datetime.fromisoformat(cell + "-01" * (len(cell) == 7)) if _ISO_DATE.fullmatch(cell) else None
    except ValueError:
        return None


def days(when: datetime) -> float:
    """Since 1970. The machine's own time zone plays no part."""
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp() / 86_400


def is_value(cell: str) -> bool:
    return any(not math.isnan(number(cell, mark)) for mark in MARKS) or moment(cell) is not None


def are_labels(cells: list[str]) -> bool:
    """Like "north" or "S017", and unlike "12 kg", "$1.50" or "5 Jan 2024", which are values that cannot be read."""
    filled = [cell for cell in cells if cell]
    return not any(map(is_value, filled)) and 2 * sum(bool(_LABEL.fullmatch(cell)) for cell in filled) >= len(filled)


def inert(cell: str) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    return "'" + cell if _FORMULA.match(cell) and not is_value(cell.strip()) else cell

"""Regression data for the scripts: terrain, a synthetic field, or a user's CSV file."""

import io
from pathlib import Path
from typing import NamedTuple

import matplotlib.cbook
import numpy as np
import pandas as pd
import torch
from pandas.io.common import get_handle
from torch import Tensor

SEPARATORS = ",;\t|"


class DataError(ValueError):
    """The data cannot be used, for the reason given."""


class Dataset(NamedTuple):
    inputs: Tensor
    targets: Tensor
    input_names: list[str]
    target_name: str
    grid: tuple[int, int] | None = None
    """The shape of the grid that the rows fill in order, if they do."""


def terrain() -> Dataset:
    """The Jacksboro fault in Tennessee: 344 × 403 elevations in metres, from matplotlib's sample data."""
    heights = torch.tensor(
        matplotlib.cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"], dtype=torch.float64
    )
    cells = torch.cartesian_prod(*(torch.arange(size, dtype=torch.float64) for size in heights.shape))
    return Dataset(cells, heights.flatten(), ["row", "column"], "elevation (m)", tuple(heights.shape))


def synthetic(count: int, seed: int, lengthscale: float = 0.1, noise: float = 0.01, features: int = 2048) -> Dataset:
    """A draw from a Matérn-5/2 process on the unit cube, by random Fourier features, plus noise of variance `noise`."""
    random = np.random.default_rng(seed)
    rates = torch.tensor(
        random.normal(size=(3, features)) / np.sqrt(random.gamma(2.5, 1 / 2.5, features)) / lengthscale
    ).float()
    phases = torch.tensor(random.uniform(0, 2 * np.pi, features)).float()
    inputs = torch.tensor(random.uniform(size=(count, 3)))
    field = (
        torch.cat([(block.float() @ rates + phases).cos_().sum(1) for block in inputs.split(4096)])
        * (2 / features) ** 0.5
    )
    return Dataset(
        inputs, field + torch.tensor(random.normal(0, noise**0.5, count)), ["x", "y", "z"], "synthetic field"
    )


def read_csv(
    path: Path, target: str | None = None, inputs: list[str] | None = None, encoding: str = "utf-8-sig"
) -> Dataset:
    """A table with a header row. The target defaults to the last column, and the inputs to all the others."""
    table = _read_table(path, encoding)
    target = target or table.columns[-1]
    names = inputs or [name for name in table.columns if name != target]
    for name in [*names, target]:
        if name not in table.columns:
            raise DataError(f"{path} has no column {name!r}. Its columns are: {', '.join(table.columns)}.")
    if target in names:
        raise DataError(f"The target {target!r} cannot also be an input.")
    values = torch.tensor(np.stack([_numbers(path, table[name]) for name in [*names, target]], 1))
    if len(values) < 3:
        raise DataError(f"{path} has {len(values)} rows of data, and a fit needs at least 3.")
    varies = (values != values[0]).any(0).tolist()
    if not varies[-1] or not any(varies[:-1]):
        raise DataError(f"In {path}, {'every input' if varies[-1] else f'the target {target!r}'} is constant.")
    # A constant input says nothing about the target, and cannot be standardised.
    return Dataset(
        values[:, :-1][:, varies[:-1]],
        values[:, -1],
        [name for name, kept in zip(names, varies, strict=False) if kept],
        target,
    )


def _read_table(path: Path, encoding: str) -> pd.DataFrame:
    """The cells as text, indexed by line number."""
    try:
        with get_handle(path, "r", encoding=encoding, compression="infer") as handles:
            text = handles.handle.read().replace("\r\n", "\n").replace("\r", "\n")
        blank_lines = len(text) - len(text.lstrip("\n"))
        separator = max(SEPARATORS, key=text.lstrip().partition("\n")[0].count)
        table = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skiprows=blank_lines,
            skipinitialspace=True,
        )
    except UnicodeError as failure:
        raise DataError(f"{path} is not {encoding} text ({failure}). Save it as UTF-8, or set data.encoding.") from None
    except (OSError, LookupError, pd.errors.ParserError, pd.errors.EmptyDataError) as failure:
        raise DataError(
            f"Cannot read {path} as a table that starts with its header row: {str(failure).strip()}"
        ) from None
    table = table.fillna("").map(str.strip)
    table.index += 1 + blank_lines
    table = table.loc[(table != "").any(axis=1), (table != "").any(axis=0)]
    if table.shape[1] < 2:
        raise DataError(f"{path} needs at least two columns, separated by commas, semicolons, tabs or bars.")
    header = table.iloc[0]
    if (
        header.duplicated().any()
        or (header == "").any()
        or pd.to_numeric(header.str.replace(",", "."), errors="coerce").notna().all()
    ):
        raise DataError(
            f"Line {header.name} of {path} must give each column its own name, but reads: {', '.join(header)}."
        )
    return table.iloc[1:].set_axis(header.tolist(), axis=1)


def _numbers(path: Path, cells: pd.Series) -> np.ndarray:
    # 1,5 can only be a decimal comma, but 1,500 could also be a thousand and a half.
    with_comma = cells[cells.str.contains(",", regex=False)]
    if (
        not cells.str.contains(".", regex=False).any()
        and not with_comma.str.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+").all()
    ):
        cells = cells.str.replace(",", ".", regex=False)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64)
    bad = cells[~np.isfinite(numbers)]
    if len(bad):
        what = "is empty" if bad.iloc[0] == "" else f"holds {bad.iloc[0]!r}, which is not a plain, finite number"
        raise DataError(
            f"Line {bad.index[0]} of {path}: column {cells.name!r} {what} ({len(bad)} such cells). "
            "Mend or remove those rows, or list the columns to use in data.inputs."
        )
    return numbers


def standardised(values: Tensor, reference: Tensor) -> Tensor:
    spread = reference.std(0)
    return (values - reference.mean(0)) / torch.where(spread > 0, spread, 1)

"""Regression data: terrain, a synthetic field, or a user's table."""

from pathlib import Path
from typing import NamedTuple

import matplotlib.cbook
import numpy as np
import torch
from torch import Tensor

from .cells import are_labels, is_value
from .columns import NUMBERS, read_columns
from .tables import DataError, read_table

MIN_ROWS = 3  # Two give a standard deviation, and one is held out.


class Dataset(NamedTuple):
    inputs: Tensor
    targets: Tensor
    input_names: list[str]
    target_name: str
    grid: tuple[int, int] | None = None
    """The shape of the grid that the rows fill in order, if they do."""
    dates: tuple[tuple[str, str], ...] = ()
    """The name and kind of each input that holds dates."""
    left_out: tuple[str, ...] = ()
    """The table's columns and rows that are not used, with the reasons."""


def terrain() -> Dataset:
    """The Jacksboro fault in Tennessee: 344 × 403 elevations in metres, from matplotlib's sample data."""
    with np.load(str(matplotlib.cbook.get_sample_data("jacksboro_fault_dem.npz", asfileobj=False))) as sample:
        heights = torch.tensor(sample["elevation"], dtype=torch.float64)
    cells = torch.cartesian_prod(*(torch.arange(size, dtype=torch.float64) for size in heights.shape))
    return Dataset(cells, heights.flatten(), ["row", "column"], "elevation (m)", (len(heights), heights.shape[1]))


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
    path: Path,
    target: str | None = None,
    inputs: list[str] | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
) -> Dataset:
    """The target defaults to the last column, and the inputs to all the others but labels."""
    table = read_table(path, encoding)
    if len(table.names) < 2:
        raise DataError(f"{path} needs at least two columns, separated by commas, semicolons, tabs or bars.")
    if len(table.rows) < MIN_ROWS:
        raise DataError(f"{path} has {len(table.rows)} rows of data, and a fit needs at least {MIN_ROWS}.")
    named = target or inputs
    target = table.find(target) if target else table.names[-1]
    if are_labels(table.column(target)):
        raise DataError(
            f"In {path}, the target {target!r} holds no numbers. Name another with --target or data.target."
        )
    if inputs:
        names, labels = [table.find(name) for name in inputs], []
    else:
        others = [name for name in table.names if name != target]
        labels = [name for name in others if not name or are_labels(table.column(name))]
        names = [name for name in others if name not in labels]
    if target in names:
        raise DataError(f"The target {target!r} cannot also be an input.")
    if not names:
        raise DataError(f"{path} has no column of numbers or dates to predict {target!r} from.")
    if not named and all(map(is_value, [*names, target])):
        raise DataError(
            f"The first row of {path} looks like data: {', '.join(table.names)}. "
            "Add a row of names, or if these are the names, choose the target with --target or data.target."
        )

    columns = read_columns(table, [*names, target], decimal)
    if columns.kinds[-1] != NUMBERS:
        raise DataError(f"In {path}, the target {target!r} holds dates. Name another with --target or data.target.")
    values = torch.tensor(columns.values)
    *varies, target_varies = (values != values[0]).any(0).tolist()
    if not target_varies or not any(varies):
        raise DataError(f"In {path}, {'every input' if target_varies else f'the target {target!r}'} is constant.")
    # A constant input says nothing about the target, and cannot be standardised.
    constant = [name for name, kept in zip(names, varies, strict=True) if not kept]
    return Dataset(
        values[:, :-1][:, varies],
        values[:, -1],
        [name for name in names if name not in constant],
        target,
        dates=tuple((name, kind) for name, kind in zip(names, columns.kinds, strict=False) if kind != NUMBERS),
        left_out=(
            *(f"column {name!r} (no numbers)" if name else "the first column (no name)" for name in labels),
            *(f"column {name!r} (constant)" for name in constant),
            *(f"line {line} (a total)" for line in columns.total_lines),
        ),
    )

"""The observations and test points of a cell's model."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from torchkernels.command.datasets import read_csv, terrain

from .cells import Cell

TEST_POINTS, NOISE = 1000, 0.01
_FEATURES = 1024


class Data(NamedTuple):
    x: Tensor
    y: Tensor
    test_x: Tensor
    test_y: Tensor


def _field(x: Tensor) -> Tensor:
    """A Matérn-5/2 field of lengthscale 0.1, by random features."""
    rates = torch.randn(x.shape[1], _FEATURES) / torch.distributions.Gamma(2.5, 2.5).sample([_FEATURES]).sqrt() / 0.1
    phases = 2 * torch.pi * torch.rand(_FEATURES)
    return torch.cat([(part @ rates + phases).cos_().sum(1) for part in x.split(4096)]) * (2 / _FEATURES) ** 0.5


def _synthetic(cell: Cell, count: int) -> tuple[Tensor, Tensor]:
    x = (torch.randn if cell.data == "normal" else torch.rand)(count, cell.d)
    if cell.data == "stamps":
        x = cell.n * x  # The mean gap is 1.
        y = 2**0.5 * (x[:, 0] / cell.lengthscale).sin()
    elif cell.model == "gradients":
        y = torch.cat([(3 * x).sin().sum(1, keepdim=True), 3 * (3 * x).cos()], 1) / 3
        y[:, 0] -= y[:, 0].mean()
    else:
        y = _field(x) if cell.data == "field" else (3 * x).sin().sum(1) / cell.d**0.5
    return x, y + NOISE**0.5 * torch.randn_like(y)


def _satellite(folder: Path) -> tuple[Tensor, Tensor, int]:
    """Land temperatures, and how many were observed. Those under clouds come last."""
    table = pd.read_csv(folder / "satellite.csv.gz").dropna(subset="TrueTemp").sample(frac=1, random_state=0)
    table = table.sort_values("MaskTemp", key=pd.isna, kind="stable")
    x, y = torch.tensor(table[["Lon", "Lat"]].to_numpy()), torch.tensor(table["TrueTemp"].to_numpy())
    return x - x.mean(0), y, int(table["MaskTemp"].count())


def load_data(cell: Cell, folder: Path, device: torch.device) -> Data:
    """A table gives nine tenths of its rows, or the first `n` of those. Each member of a batch has its own points."""
    torch.manual_seed(0)
    count, tests = cell.n * max(1, cell.batch * (cell.work != "acquisition")), cell.m or TEST_POINTS
    if cell.data in ("normal", "uniform", "field", "stamps"):
        x, y = _synthetic(cell, count + tests)
    elif cell.data == "satellite":
        x, y, seen = _satellite(folder)
        count, tests = count or seen, cell.m or len(x) - seen
    else:
        x, y, *_ = terrain() if cell.data == "terrain" else read_csv(folder / f"{cell.data}.csv.gz")
        order, count = torch.randperm(len(x)), count or len(x) * 9 // 10
        x, y = (_standardised(part)[order] for part in (x, y))
    x, y = (part.to(device, getattr(torch, cell.dtype)) for part in (x, y))
    training = [part[:count] for part in (x, y)]
    if cell.batch and cell.work != "acquisition":
        training = [part.unflatten(0, (cell.batch, cell.n)) for part in training]
    return Data(*training, x[-tests:], y[-tests:])


def _standardised(values: Tensor) -> Tensor:
    spread = values.std(0)
    return (values - values.mean(0)) / torch.where(spread > 0, spread, 1)

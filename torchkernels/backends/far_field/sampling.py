"""Estimates the size of a matrix's entries from a few thousand of them."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...formula import slopes
from .. import ranges
from ..interface import TILE
from ..spatial import Tree
from . import interpolation

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 64, 32
_OUTLIERS = 3
_MAX_CUT = 30  # Times the tolerance. Even if the sample misleads, skipping then keeps to the contract.
_TILE_SLACK = 4  # Whole tiles are kept, and with them most of the entries just under the cut.


class Sample(NamedTuple):
    """Pairs of (axes, count) points, mostly close ones, and the share of all pairs that each stands for."""

    x: Tensor
    y: Tensor
    shares: Tensor

    def magnitudes(self, functions: slopes.Functions, parameters: Tensor) -> Tensor:
        return ranges.values(functions, parameters, self.x, self.y).nan_to_num_(0, 0, 0).abs_()

    def typical(self, values: Tensor) -> Tensor:
        """The root mean square of each function's `values` over all pairs."""
        return torch.linalg.vector_norm(values * self.shares.sqrt(), dim=1)

    def peaks(self, magnitudes: Tensor) -> Tensor:
        """The largest, but for a few that an outlier may have caused."""
        return (magnitudes * (self.shares > 0)).topk(_OUTLIERS + 1).values[:, -1]

    def cuts(self, magnitudes: Tensor, allowed: Tensor) -> Tensor:
        """The largest entry to leave out, for an `allowed` root mean square error. Few in a steep tail are near it."""
        highest = allowed * _MAX_CUT
        return highest.where(
            self.typical(magnitudes * (magnitudes <= highest[:, None])) <= _TILE_SLACK * allowed, allowed
        )


def sample(rows: Tree, columns: Tree, scales: Tensor) -> Sample:
    chosen, steps, shares = _pattern(rows.size, columns.size, rows.order.device)
    x, home = rows.points[chosen].mT.double(), chosen
    if rows is not columns:
        centres = columns.corners[..., columns.boxes(0)].mean(0)
        here, there = ((side - centres[:, :1]).mT * scales for side in (x, centres))
        home = torch.cdist(here, there).argmin(1) * TILE + TILE // 2
    index = home[:, None] + steps
    inside = index.clamp(0, columns.size - 1)
    y = columns.points[inside.flatten()].mT.double().contiguous()
    return Sample(x.repeat_interleave(_SAMPLED_COLUMNS, 1), y, (shares * (index == inside)).flatten())


@lru_cache(maxsize=16)
def _pattern(num_rows: int, size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, and steps along the columns' order with their shares. Their logarithms are evenly spread."""
    host = torch.device("cpu")  # Copies from it are complete at once, so any stream may read them.
    chosen = (torch.arange(_SAMPLED_ROWS, device=host) * 2 + 1) * num_rows // (2 * _SAMPLED_ROWS)
    fractions, signs = interpolation.scattered(_SAMPLED_ROWS * _SAMPLED_COLUMNS, 2, host).view(2, _SAMPLED_ROWS, -1)
    steps = ((size + 1) ** fractions).floor()
    shares = 2 * math.log(size + 1) / (1 / steps).log1p() / (_SAMPLED_COLUMNS - 1)
    steps[:, 0], shares[:, 0] = 0, 1
    steps, shares = steps.where(signs < 0.5, -steps).long(), shares / (_SAMPLED_ROWS * size)
    return chosen.to(device), steps.to(device), shares.to(device)

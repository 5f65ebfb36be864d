"""The gradient of a symmetric matrix in its parameters, from half of its tiles.

A pair and its mirror image have the same derivatives, so the tiles above the diagonal can take W + Wᵀ for W.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .interface import TILE, Cotangent, LowRank, Runs, Tiles

MIN_PAIRS = {"cpu": 2**21, "cuda": 2**31}
"""Fewer do not repay a second call. On an H100 these take 4 ms, and a triangle of them still fills the device."""


def pays(tiles: Tiles, cotangent: Cotangent, wants_rows: bool) -> bool:
    if wants_rows or not (isinstance(cotangent, LowRank) and tiles.rows is tiles.columns and tiles.formula.symmetric):
        return False
    batch, n, _ = tiles.shape
    # A GPU's batch of small matrices needs its columns split, to be busy.
    pairs = n * n * (batch if tiles.rows.is_cpu and n >= 4 * TILE else 1)
    return pairs >= MIN_PAIRS[tiles.rows.device.type]


def gradient(
    visit: Callable[[Runs, LowRank], Tensor], cotangent: Cotangent, rows: Tensor | slice = slice(None)
) -> Tensor:
    """The share of these `rows`, which are whole tiles. `visit` gives their gradient over some runs of columns."""
    left, _ = cotangent.tensors()
    size = left.shape[1]
    starts = torch.arange(size, device=left.device)[rows][::TILE]
    stops, offsets = (starts + TILE).clamp_max(size), torch.arange(len(starts) + 1, device=left.device)

    def over(bounds: list[Tensor], weights: Cotangent) -> Tensor:
        left, right = weights.tensors()
        return visit(Runs(offsets, torch.stack(bounds, 1)), LowRank(left[:, rows], right))

    return over([starts, stops], cotangent) + over([stops, torch.full_like(stops, size)], cotangent.plus_transpose())

"""Squared Euclidean distances in plain torch, by differences or by a Gram matrix, and their first derivatives."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batching import as_dtype
from ..private import is_symbolic

# Up to this many differences, taking them all is quicker than the several steps of a Gram matrix.
_DIRECT_DIFFERENCES = {"cpu": 2**15, "cuda": 2**24}
_LONG_ROW = 40  # From here on, torch is quicker with the columns innermost than with the axes.
_GRAM_TOLERANCE = {torch.float32: 1e-7, torch.float64: 5e-13}


class Distances(NamedTuple):
    """All squared distances (..., n, m), and what their gradient needs."""

    squared: Tensor
    scaled: Any
    """The weighted differences of all pairs, or with a Gram matrix those of the `near` ones. The axes come last."""
    left: Any = None
    right: Any = None
    """The Gram matrix's factors, if there is one."""
    near: Tensor | None = None
    """The indices of the pairs that are too near for it, as `nonzero` gives them."""


class Wanted(NamedTuple):
    """The gradients that are asked for."""

    rows: bool
    columns: bool
    weight: bool


def squared_distances(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """Point by point."""
    return _of_differences(x - y, weight).squared


def _of_differences(differences: Tensor, weight: Tensor) -> Distances:
    scaled = differences * weight
    squares = scaled * scaled
    return Distances(squares.squeeze(-1) if scaled.shape[-1] == 1 else squares.sum(-1), scaled)


def all_distances(x: Tensor, y: Tensor, weight: Tensor, smooth: bool) -> Distances:
    """Differentiable to any order. `weight` is (..., 1, axes), or (axes,) without a batch."""
    size, most = x.shape[-1], _DIRECT_DIFFERENCES.get(x.device.type, math.inf)
    is_large = size > 1 and x.numel() * y.shape[-2] > most and not is_symbolic()
    if is_large and (found := _by_gram_matrix(x, y, weight, smooth)):
        return found
    if size > 1 and y.shape[-2] >= _LONG_ROW:
        # Results take the layout of their operands.
        x, y = [y.mT.contiguous().mT] * 2 if x is y else [side.mT.contiguous().mT for side in (x, y)]
    return _of_differences(x.unsqueeze(-2) - y.unsqueeze(-3), weight.unsqueeze(-2) if weight.dim() > 1 else weight)


def centred(rows: Tensor, columns: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both sets of points in float64, moved to the columns' mean and scaled. No `columns` means the rows."""
    wide = (rows if columns is None else columns).double()
    centre = (wide.detach() if wide.requires_grad else wide).mean(-2, keepdim=True)
    right = (wide - centre) * weight
    return right if columns is None else (rows - centre) * weight, right


def add_product(total: Tensor, a: Tensor, b: Tensor, factor: float) -> Tensor:
    """total + factor · a @ b, in the memory of `total`."""
    return total.addmm_(a, b, alpha=factor) if total.dim() == 2 else total.add_(a @ b, alpha=factor)


def _by_gram_matrix(x: Tensor, y: Tensor, weight: Tensor, smooth: bool) -> Distances | None:
    """‖x‖² + ‖y‖² − 2xᵀy in float64, with differences for the pairs that need them. None unless all is finite."""
    left, right = centred(x, None if y is x else y, weight)
    left_norms = (left * left).sum(-1, keepdim=True)
    right_norms = left_norms if y is x else (right * right).sum(-1, keepdim=True)
    reach = left_norms.max().item() * 2 if y is x else left_norms.max().item() + right_norms.max().item()
    if not math.isfinite(reach):
        return None
    error, tolerance = (3 + x.shape[-1] ** 0.5 / 2) * 2.0**-52 * reach, _GRAM_TOLERANCE[x.dtype]
    squared = as_dtype(add_product(left_norms + right_norms.mT, left, right.mT, -2), x.dtype)
    # Out of autograd's sight, so that coincident points keep their curvature.
    values = torch.threshold_(squared.detach() if squared.requires_grad else squared, error, 0.0)
    if smooth and error < tolerance:
        return Distances(squared, None, left, right)
    near = (values <= error / tolerance).nonzero()
    *batch, row, column = index = near.unbind(-1)
    exact = _of_differences(x[*batch, row] - y[*batch, column], weight[*batch, 0] if batch else weight)
    return Distances(squared.index_put_(index, exact.squared), exact.scaled, left, right, near)


def pulls(found: Distances, cotangent: Tensor, wanted: Wanted, symmetric: bool) -> list[Any]:
    """Σ cotangent · scaled for each row, its negative for each column, and Σ cotangent · scaled² for each axis.

    These are half the gradients in the weighted points and in the weights' logarithms. Those that are not `wanted`
    may be None. If the distances are `symmetric`, the rows also get their share as columns.
    """
    if found.left is None:
        return _pulls_by_differences(found.scaled, cotangent, wanted, symmetric)
    if found.near is None:
        return _pulls_by_gram_matrix(found, cotangent.double(), wanted, symmetric)
    *batch, row, column = index = found.near.unbind(-1)
    far = cotangent.to(torch.float64, copy=True)
    shares = far[index].unsqueeze(-1) * found.scaled
    rows, columns, spread = _pulls_by_gram_matrix(found, far.index_put_(index, far.new_zeros(())), wanted, symmetric)
    for total, points, share in ((rows, row, shares), (rows if symmetric else columns, column, -shares)):
        if total is not None:
            total.index_put_((*batch, points), share, accumulate=True)
    if spread is not None:
        shares *= found.scaled
        spread = spread.index_put_(batch, shares, accumulate=True) if batch else spread + shares.sum(0)
    return [rows, columns, spread]


def _pulls_by_differences(scaled: Tensor, cotangent: Tensor, wanted: Wanted, symmetric: bool) -> list[Any]:
    shares = cotangent.unsqueeze(-1) * scaled
    rows = shares.sum(-2) if wanted.rows else None
    if rows is not None and symmetric:
        rows -= shares.sum(-3)
    columns = shares.sum(-3).neg_() if wanted.columns else None
    return [rows, columns, shares.mul_(scaled).sum((-3, -2)) if wanted.weight else None]


def _pulls_by_gram_matrix(found: Distances, cotangent: Tensor, wanted: Wanted, symmetric: bool) -> list[Any]:
    def pull(own: Tensor, other: Tensor, weights: Tensor) -> Tensor:
        return add_product(own * weights.sum(-1, keepdim=True), weights, other, -1)

    rows = columns = spread = None
    if wanted.rows or wanted.weight:
        rows = pull(found.left, found.right, cotangent + cotangent.mT if symmetric else cotangent)
    if not symmetric and (wanted.columns or wanted.weight):
        columns = pull(found.right, found.left, cotangent.mT)
    if wanted.weight:
        spread = (found.left * rows).sum(-2)
        spread = spread if symmetric else spread.add_((found.right * columns).sum(-2))
    return [rows, columns, spread]

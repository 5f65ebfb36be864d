"""Squared Euclidean distances in plain torch, by differences or by a Gram matrix, and their first derivatives."""

import math
from typing import NamedTuple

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
    scaled: Tensor | None
    """The weighted differences of all pairs, or with a Gram matrix those of the `near` ones. The axes come last."""
    left: Tensor | None = None
    right: Tensor | None = None
    """The Gram matrix's factors."""
    near: Tensor | None = None
    """The indices of the pairs that are too near for it, as `nonzero` gives them."""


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


def _add_product(total: Tensor, a: Tensor, b: Tensor, factor: float) -> Tensor:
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
    squared = as_dtype(_add_product(left_norms + right_norms.mT, left, right.mT, -2), x.dtype)
    # Out of autograd's sight, so that coincident points keep their curvature.
    values = torch.threshold_(squared.detach() if squared.requires_grad else squared, error, 0.0)
    if smooth and error < tolerance:
        return Distances(squared, None, left, right)
    near = (values <= error / tolerance).nonzero()
    *batch, row, column = index = near.unbind(-1)
    exact = _of_differences(x[*batch, row] - y[*batch, column], weight[*batch, 0] if batch else weight)
    return Distances(squared.index_put_(index, exact.squared), exact.scaled, left, right, near)


def pulls(found: Distances, cotangent: Tensor, wanted: tuple[bool, bool, bool], symmetric: bool) -> list[Tensor | None]:
    """Σ cotangent · scaled for each row, its negative for each column, and Σ cotangent · scaled² for each axis.

    These are half the gradients in the weighted points and in the weights' logarithms. Only the `wanted` ones are
    sure to be given. If the distances are `symmetric`, the rows also get their share as columns.
    """
    wants_rows, wants_columns, wants_weight = wanted
    if found.left is None or found.right is None:
        assert found.scaled is not None
        pull = cotangent.unsqueeze(-1) * found.scaled
        rows = pull.sum(-2) if wants_rows else None
        columns = pull.sum(-3).neg_() if (wants_rows if symmetric else wants_columns) else None
        spread = pull.mul_(found.scaled).sum((-3, -2)) if wants_weight else None
        return [rows.add_(columns), None, spread] if symmetric and rows is not None else [rows, columns, spread]

    weights = cotangent.double()
    if found.near is not None:
        index = found.near.unbind(-1)
        near_pull, weights = (
            (weights[index].unsqueeze(-1) * found.scaled),
            weights.index_put(index, weights.new_zeros(())),
        )
    sides = [(found.left, found.right, weights + weights.mT if symmetric else weights, wants_rows)]
    if not symmetric:
        sides.append((found.right, found.left, weights.mT, wants_columns))
    results: list[Tensor | None] = [None, None, None]
    for place, (own, other, matrix, wants_side) in enumerate(sides):
        if wants_side or wants_weight:
            results[place] = pull = _add_product(own * matrix.sum(-1, keepdim=True), matrix, other, -1)
        if wants_weight:
            spread = (own * pull).sum(-2)
            results[2] = spread if results[2] is None else spread.add_(results[2])
    if found.near is not None:
        *batch, row, column = index
        for total, points, share in ((results[0], row, near_pull), (results[not symmetric], column, -near_pull)):
            if total is not None:
                total.index_put_((*batch, points), share, accumulate=True)
        if results[2] is not None:
            shares = near_pull * found.scaled
            results[2] = results[2].index_put_(batch, shares, accumulate=True) if batch else results[2] + shares.sum(0)
    return results

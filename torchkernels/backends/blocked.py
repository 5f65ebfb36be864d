"""The torch backend: plain torch on blocks small enough to keep memory linear."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..formula.terms import Formula
from .interface import TILE, Cotangent, LowRank, Tiles, ceil_div
from .pairwise import entries, exact_matmul, matrix


def block_elements(device: torch.device) -> int:
    """How many pairs times axes one block may hold."""
    return 2**21 if device.type == "cpu" else 2**25


def _part(tensor: Tensor, *runs: slice) -> Tensor:
    """tensor[runs], which a vectorised Jacobian cannot take where that is the whole."""
    for dim, run in enumerate(runs):
        tensor = tensor.narrow(dim, run.start, min(run.stop, tensor.shape[dim]) - run.start)
    return tensor


def block_tangents(formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor, rhs: Tensor) -> Tensor:
    """`Tiles.tangents` in one block, for any batch shape. Each row has its own copy of the parameters."""
    copies = parameters.detach()[..., None, None, :].expand(*rows.shape[:-1], 1, -1).requires_grad_()
    with torch.enable_grad():
        block = entries(formula, copies, rows.detach().unsqueeze(-2), columns.detach().unsqueeze(-3))
    if not block.requires_grad:
        return torch.zeros_like(copies).squeeze(-2)
    return torch.autograd.grad(block, copies, rhs.mT.expand_as(block), materialize_grads=True)[0].squeeze(-2)


class BlockedTiles(Tiles):
    """While autograd is recording, the results are differentiable, and hold on to every block."""

    skips_tiles = False

    def _stored_per_pair(self) -> int:
        return self.formula.num_axes

    def _blocks(self) -> Iterator[tuple[slice, slice, slice]]:
        batch, n, m = self.shape
        pairs = max(1, block_elements(self.rows.device) // max(4, self._stored_per_pair()))
        if self.runs is not None:
            offsets, bounds, width = self.runs.offsets.tolist(), self.runs.bounds.tolist(), ceil_div(pairs, TILE)
            for tile, (first, last) in enumerate(pairwise(offsets)):
                for start, stop in bounds[first:last]:
                    for j in range(start, stop, width):
                        yield slice(0, 1), slice(tile * TILE, (tile + 1) * TILE), slice(j, min(j + width, stop))
            return
        width = min(m, max(math.isqrt(pairs), pairs // n))
        height = min(n, max(1, pairs // width))
        depth = max(1, pairs // (height * width))
        for b in range(0, batch, depth):
            for i in range(0, n, height):
                for j in range(0, m, width):
                    yield slice(b, b + depth), slice(i, i + height), slice(j, j + width)

    def _block(self, b: slice, i: slice, j: slice) -> Tensor:
        return matrix(self.formula, self.parameters[b], self.rows[b, i], self.columns[b, j])

    def matmul(self, rhs: Tensor) -> Tensor:
        result = rhs.new_zeros(*self.shape[:2], rhs.shape[-1])
        for b, i, j in self._blocks():
            _part(result, b, i).add_(exact_matmul(self._block(b, i, j), _part(rhs, b, j)))
        return result

    def dense(self) -> Tensor:
        result = self.rows.new_empty(self.shape)
        for b, i, j in self._blocks():
            result[b, i, j] = self._block(b, i, j)
        return result

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> tuple[Tensor, Tensor | None]:
        # Made from the cotangent, so that they are vectorised if it is.
        origin = sum(tensor.new_zeros(()) for tensor in cotangent.tensors())
        totals = [torch.zeros_like(tensor) + origin for tensor in (self.parameters, self.rows)]
        for b, i, j in self._blocks():
            if isinstance(cotangent, LowRank):
                weights = exact_matmul(_part(cotangent.left, b, i), _part(cotangent.right, b, j).mT)
            else:
                weights = _part(cotangent.matrix, b, i, j)
                weights = weights + _part(cotangent.matrix, b, j, i).mT if cotangent.symmetrised else weights
            slopes = self._block_gradient(b, i, j, weights, wants_rows)
            for total, where, slope in zip(totals, [(b,), (b, i)], slopes, strict=True):
                if slope is not None:
                    _part(total, *where).add_(slope)
        return totals[0], totals[1] if wants_rows else None

    def tangents(self, rhs: Tensor) -> Tensor:
        result = rhs.new_zeros(*self.shape[:2], self.formula.num_parameters)
        for b, i, j in self._blocks():
            result[b, i] += block_tangents(
                self.formula, self.parameters[b], self.rows[b, i], self.columns[b, j], rhs[b, j]
            )
        return result

    def _block_gradient(
        self, b: slice, i: slice, j: slice, weights: Tensor, wants_rows: bool
    ) -> tuple[Tensor, Tensor | None]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            inputs = [self.parameters[b], self.rows[b, i]]
            inputs = [
                part if higher_order and part.requires_grad else part.detach().requires_grad_() for part in inputs
            ]
            block = matrix(self.formula, inputs[0], inputs[1], self.columns[b, j])
            slopes = torch.autograd.grad(
                block, inputs[: 1 + wants_rows], weights, create_graph=higher_order, materialize_grads=True
            )
        return slopes[0], slopes[1] if wants_rows else None

"""The covariance of values and partial derivatives: d + 1 adjacent rows for each point. It is never formed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..backends import pairwise, selection, spatial
from ..backends.elementwise import slopes_through
from ..backends.engine import MAX_POINT_ROUNDING
from ..backends.interface import LowRank
from ..batching import as_columns, point_slice, with_batch
from ..formula.directional import directional
from ..formula.terms import Formula
from ..private import is_symbolic
from .checks import check_vectors
from .eager import eager
from .exact import EVERYTHING, ExactOperator
from .kernel import KernelOperator
from .structured import StructuredOperator
from .wide import WideOperator

_POINT_ENTRIES = 2**22  # A product takes as many columns at once as give this many coordinates.
_PAIR_WORK = 30  # A pair's share of a product with 16 columns, in entries of a plain product, as timed on two cores.


class GradientOperator(WideOperator, StructuredOperator):
    """`base` is the float64 matrix of the values, and `dtype` that of the results.

    Its formula may see features of the inputs. `lifts` then holds diag(1, their Jacobian) for the rows and for the
    columns, shaped (..., n, 1 + axes, 1 + d).
    """

    def __init__(self, base: KernelOperator, *lifts: Tensor, dtype: torch.dtype) -> None:
        self.base = base
        self.lifts = [with_batch(lift, base.batch_shape, 3) for lift in lifts]
        self.outputs = lifts[0].shape[-1] if lifts else base.formula.num_axes + 1
        super().__init__(base, *self.lifts, dtype=dtype)

    def _size(self) -> torch.Size:
        return torch.Size([*self.base.batch_shape, *(size * self.outputs for size in self.base.matrix_shape)])

    def _transpose_nonbatch(self) -> GradientOperator:
        return self._like(self.base.mT, *self.lifts[::-1])

    def _expand_batch(self, batch_shape: Sequence[int]) -> GradientOperator:
        return self._like(self.base._expand_batch(batch_shape), *self.lifts)

    def _mul_constant(self, other: Tensor) -> GradientOperator:
        return self._like(self.base._mul_constant(other), *self.lifts)

    def _of_members(self, batch_indices: tuple[Any, ...]) -> GradientOperator:
        base = self.base._getitem(EVERYTHING, EVERYTHING, *batch_indices)
        return self._like(base, *[lift[batch_indices] for lift in self.lifts])

    def _aligned(self, rows: slice, columns: slice) -> ExactOperator | None:
        points = [point_slice(index, self.size(dim), self.outputs) for index, dim in ((rows, -2), (columns, -1))]
        if None in points:
            return None
        lifts = [lift[..., own, :, :] for lift, own in zip(self.lifts, points, strict=False)]
        return self._like(self.base._getitem(*points, *[EVERYTHING] * len(self.batch_shape)), *lifts)

    @cached_property
    def _arithmetic(self) -> torch.dtype:
        """float32 where that keeps its digits, and saves more time than it takes to find out."""
        base = self.base
        if self.dtype == torch.float64 or directional(base.formula).needs_float64 or self._is_small():
            return torch.float64
        with torch.no_grad():
            scales = spatial.axis_scales(
                base.formula, base.parameters.abs().reshape(-1, base.formula.num_parameters).amax(0)
            )
            moved = any(((side - side.float()).abs() * scales > MAX_POINT_ROUNDING).any() for side in base.points)
        return torch.float64 if moved else torch.float32

    def _observations(self, side: int, index: Tensor) -> Tensor:
        """The longer points of these rows (`side` 0) or columns (−1)."""
        point, output, points = index // self.outputs, index % self.outputs, self.base.points[side]
        if self.lifts:
            directions = self.lifts[side].mT[..., point, output, :]
        else:
            directions = torch.eye(self.outputs, dtype=points.dtype, device=points.device)[output]
        own = points.to(self._arithmetic)[..., point, :]
        return torch.cat([own, directions.to(own.dtype).expand(*own.shape[:-1], -1)], -1)

    def _entries(self, rows: Tensor | None = None, columns: Tensor | None = None) -> KernelOperator:
        """These rows and columns, or all, as one formula. Each entry then takes time linear in d."""
        sides = [
            self._observations(side, torch.arange(size, device=self.device) if index is None else index)
            for side, index, size in zip((0, -1), (rows, columns), self.matrix_shape, strict=True)
        ]
        return KernelOperator(
            self.base.parameters.to(self._arithmetic), *sides, formula=directional(self.base.formula).both
        )

    def _dense(self) -> Tensor:
        if not self._is_small():
            return self._entries().to_dense().to(self.dtype)
        base, dtype = self.base, self._arithmetic
        rows, columns = base.points[0].to(dtype), base.points[-1].to(dtype)
        left, right = [lift.mT.to(dtype) for lift in self.lifts] or [torch.eye(self.outputs).to(rows)[None]] * 2
        # Laid out as (row's point, its output, column's point, its output), so that a pair is evaluated once.
        blocks = pairwise.entries(
            directional(base.formula).both,
            base.parameters.to(dtype)[..., None, None, None, None, :],
            (rows[..., :, None, None, None, :], left[..., None, None, :]),
            (columns[..., None, None, :, None, :], right[..., None, None, :, :, :]),
        )
        blocks = blocks.expand(*self.batch_shape, base.size(-2), self.outputs, base.size(-1), self.outputs)
        return blocks.flatten(-4, -3).flatten(-2).to(self.dtype).contiguous()

    def _is_small(self) -> bool:
        return is_symbolic() or selection.is_small(self.base.formula, self.shape.numel(), self.device)

    def dense_block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._entries(rows, columns).to_dense().to(self.dtype)

    def submatrices(self, index: Tensor) -> Tensor:
        return self.dense_block(index, index)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        return self._entries()._get_indices(row_index, col_index, *batch_indices).to(self.dtype)

    def _diagonal(self) -> Tensor:
        return self._entries()._diagonal().to(self.dtype)

    @eager
    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self.matmul(rhs)
        check_vectors(self, rhs)
        base = self.base
        if is_symbolic(rhs) or not rhs.numel() or self._is_small():
            return pairwise.exact_matmul(self.to_dense(), rhs)

        def flat(tensor: Tensor) -> Tensor:
            return tensor.reshape(math.prod(self.batch_shape), *tensor.shape[len(self.batch_shape) :])

        columns, restore = as_columns(rhs, self.batch_shape)
        vectors = columns.unflatten(1, (-1, self.outputs))
        if self.lifts:
            vectors = flat(self.lifts[1]) @ vectors.double()
        operands = (vectors, *map(flat, (base.parameters, base.points[0], base.points[-1])))
        product = _Product.apply(base.formula, *[tensor.to(self._arithmetic) for tensor in operands])
        if self.lifts:
            product = flat(self.lifts[0]).mT @ product.double()
        return restore(product.flatten(1, 2).to(self.dtype))

    def check_definite(self) -> None:
        self.base.check_definite()

    def positions(self) -> Tensor:
        return self.base.positions().repeat_interleave(self.outputs, 0)

    def density(self) -> float:
        return _PAIR_WORK / self.outputs**2

    def num_axes(self) -> int:
        return self.base.num_axes()


def _gradients(
    formula: Formula, parameters: Tensor, sides: Sequence[tuple[Tensor, Tensor]], wants_rows: bool
) -> Iterator[tuple[Any, ...]]:
    """The gradients of the sum of all entries, for each run of columns. Each column is a member of a batch.

    The `sides` hold points (batch, n, axes), and their observations (batch, n, 1 + axes, columns). No skipping or
    interpolation applies, since directions are no places: so this calls the tile loops themselves.
    """
    backend, batch = selection.choose(formula, parameters.device), len(parameters)
    step = max(1, _POINT_ENTRIES // (formula.num_axes * sum(points.shape[:2].numel() for points, _ in sides)))
    for run in zip(*[vectors.movedim(-1, 0).split(step) for _, vectors in sides], strict=True):
        count = len(run[0])
        rows, columns = (
            torch.cat([points.expand(count, -1, -1, -1), vectors], -1).flatten(0, 1)
            for (points, _), vectors in zip(sides, run, strict=True)
        )
        ones = LowRank(*[side.new_ones(*side.shape[:2], 1) for side in (rows, columns)])
        slopes = backend(formula, parameters.repeat(count, 1), rows, columns).gradient(ones, wants_rows)
        yield tuple(slope if slope is None else slope.unflatten(0, (count, batch)) for slope in slopes)


class _Product(torch.autograd.Function):
    """For `vectors` (batch, m, 1 + axes, columns), in the formula's own axes. A pair takes time linear in those."""

    @staticmethod
    def forward(ctx: Any, base: Formula, vectors: Tensor, parameters: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        ctx.base, axes = base, base.num_axes
        ctx.save_for_backward(vectors, parameters, rows, columns)
        values = torch.eye(axes + 1, 1).to(rows).expand(*rows.shape[:2], -1, vectors.shape[-1])
        runs = _gradients(directional(base).one, parameters, [(rows, values), (columns, vectors)], True)
        return torch.cat([slopes[..., : axes + 1].roll(1, -1) for _, slopes in runs]).movedim(0, -1)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or is_symbolic(cotangent):
            return None, *slopes_through(partial(_dense_product, ctx.base), ctx.saved_tensors, cotangent)
        (vectors, parameters, rows, columns), base = ctx.saved_tensors, ctx.base
        _, wants_vectors, wants_parameters, wants_rows, wants_columns = ctx.needs_input_grad
        sides, parameter_slopes, point_slopes = [(rows, cotangent), (columns, vectors)], None, []
        for formula, order, wanted in ((base.transposed, -1, wants_columns), (base, 1, wants_rows)):
            total = None
            if wanted or (order == 1 and wants_parameters and parameter_slopes is None):
                parameter_slopes, total = torch.zeros_like(parameters), torch.zeros_like(sides[::order][0][0])
                for slopes in _gradients(directional(formula).both, parameters, sides[::order], wanted):
                    parameter_slopes += slopes[0].sum(0)
                    total += slopes[1][..., : base.num_axes].sum(0) if wanted else 0
            point_slopes.append(total if wanted else None)
        vector_slopes = _Product.apply(base.transposed, cotangent, parameters, columns, rows) if wants_vectors else None
        return None, vector_slopes, parameter_slopes, *point_slopes[::-1]


def _dense_product(base: Formula, vectors: Tensor, *arguments: Tensor) -> Tensor:
    matrix = GradientOperator(KernelOperator(*arguments, formula=base).type(torch.float64), dtype=vectors.dtype)
    return pairwise.exact_matmul(matrix.to_dense(), vectors.flatten(1, 2)).unflatten(1, (-1, matrix.outputs))

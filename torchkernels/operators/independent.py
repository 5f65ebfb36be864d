"""Independent tasks at the same points, as `MultitaskMultivariateNormal.from_batch_mvn` builds them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from linear_operator import operators as stock
from torch import Tensor

from ..batching import point_slice
from ..solvers.covariance import Features
from .exact import ExactOperator, NoisyOperator, adopt, counterpart
from .structured import StructuredOperator


class IndependentOperator(StructuredOperator):
    """The block-diagonal matrix of a batch (..., tasks, n, m), with the tasks of one point adjacent."""

    def __init__(self, tasks: ExactOperator) -> None:
        self.tasks, self.count = tasks, tasks.size(-3)
        super().__init__(tasks)

    def _size(self) -> torch.Size:
        return torch.Size([*self.tasks.shape[:-3], *(size * self.count for size in self.tasks.matrix_shape)])

    def _transpose_nonbatch(self) -> IndependentOperator:
        return IndependentOperator(self.tasks.mT)

    def _expand_batch(self, batch_shape: Sequence[int]) -> IndependentOperator:
        return IndependentOperator(self.tasks._expand_batch(torch.Size([*batch_shape, self.count])))

    def _permute_batch(self, *dims: int) -> IndependentOperator:
        return IndependentOperator(self.tasks._permute_batch(*dims, len(dims)))

    def _mul_constant(self, other: Tensor) -> IndependentOperator:
        return IndependentOperator(self.tasks.mul(other[..., None, None, None]))

    def _add_operator(self, other: ExactOperator) -> ExactOperator:
        if isinstance(other, IndependentOperator) and other.count == self.count:
            return _interleaved(self.tasks + other.tasks)
        return super()._add_operator(other)

    def _by_task(self, vectors: Tensor) -> Tensor:
        return vectors.unflatten(-2, (-1, self.count)).transpose(-3, -2)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self.matmul(rhs)
        return self.tasks._matmul(self._by_task(rhs)).transpose(-3, -2).flatten(-3, -2)

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Any, ...]:
        return self.tasks._bilinear_derivative(self._by_task(left_vecs), self._by_task(right_vecs))

    def _diagonal(self) -> Tensor:
        return self.tasks._diagonal().mT.flatten(-2)

    def _spread(self, matrices: Tensor) -> Tensor:
        return torch.diag_embed(matrices.movedim(-3, -1), dim1=-3, dim2=-1).flatten(-4, -3).flatten(-2)

    def _dense(self) -> Tensor:
        return self._spread(self.tasks.to_dense())

    def dense_block(self, rows: Tensor, columns: Tensor) -> Tensor:
        block = torch.zeros(*self.batch_shape, len(rows), len(columns), dtype=self.dtype, device=self.device)
        for number, task in enumerate(self.tasks.members(len(self.batch_shape))):
            own_rows, own_columns = ((index % self.count == number).nonzero()[:, 0] for index in (rows, columns))
            part = task.block(rows[own_rows] // self.count, columns[own_columns] // self.count)
            block[..., own_rows[:, None], own_columns] = part.to_dense()
        return block

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        task = row_index % self.count
        entries = self.tasks._get_indices(row_index // self.count, col_index // self.count, *batch_indices, task)
        return entries * (task == col_index % self.count)

    def _aligned(self, rows: slice, columns: slice) -> ExactOperator | None:
        points = [point_slice(index, self.size(dim), self.count) for index, dim in ((rows, -2), (columns, -1))]
        return None if None in points else _interleaved(adopt(self.tasks.block(*points)))

    def check_definite(self) -> None:
        self.tasks.check_definite()

    def can_iterate(self) -> bool:
        return self.tasks.can_iterate()

    def independent_tasks(self) -> ExactOperator:
        return self.tasks

    def features(self) -> Features | None:
        found = self.tasks.features()
        if found is None:
            return None
        return Features(self._spread(found.rows), found.scales.movedim(-3, -1).flatten(-2), self._spread(found.columns))

    def positions(self) -> Tensor | None:
        found = self.tasks[0].positions()
        return None if found is None else found.repeat_interleave(self.count, 0)

    def density(self) -> float:
        return 1 / self.count

    def num_axes(self) -> int:
        return self.tasks.num_axes()


def _interleaved(tasks: ExactOperator) -> ExactOperator:
    if not isinstance(tasks, NoisyOperator):
        return IndependentOperator(tasks)
    covariance, noise = tasks.parts()
    return IndependentOperator(covariance) + stock.DiagLinearOperator(noise.mT.flatten(-2))


def transposed_layout(operator: ExactOperator, width: int) -> ExactOperator:
    """The rows and columns reordered, from a layout in which an index of `width` values varies fastest to the other."""
    order = torch.arange(operator.size(-1), device=operator.device).view(-1, width).mT.flatten()
    return adopt(operator.block(order, order))


@counterpart.register(stock.BlockInterleavedLinearOperator)
def _(operator: Any) -> ExactOperator:
    return _interleaved(adopt(operator.base_linear_op))


@counterpart.register(stock.BlockDiagLinearOperator)
def _(operator: Any) -> ExactOperator:
    return transposed_layout(_interleaved(adopt(operator.base_linear_op)), operator.num_blocks)

"""The covariance of a posterior, which does no work until something is read from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .. import memory
from ..batching import same_index, takes_all
from ..solvers.signal import widened
from ..solvers.system import System
from .eager import eager
from .exact import ExactOperator, differentiable_solve

_BLOCK_ENTRIES = {"cpu": 2**22, "cuda": 2**26}  # test × train is formed this many entries at a time.
_EFFICIENT_COLUMNS = 128  # With fewer, a product spends more on evaluating the kernel than on multiplying.
_BYTES_PER_ENTRY = 96  # An iterative solve holds a dozen float64 vectors for each column.


class Conditioning(NamedTuple):
    """The training covariance with its noise, and the solver that all posteriors from it share."""

    operator: LinearOperator
    system: System
    residual_tolerance: float


class PosteriorOperator(ExactOperator):
    """prior − left A⁻¹ rightᵀ, where `left` and `right` are covariances of test and training points.

    The subtraction cancels most of the prior, so it is done in float64.
    """

    def __init__(
        self, prior: LinearOperator, left: LinearOperator, right: LinearOperator | None = None, *, given: Conditioning
    ) -> None:
        self.prior, self.sides, self.given = prior, [left] if right is None else [left, right], given
        super().__init__(prior, *self.sides, given=given)

    def _size(self) -> torch.Size:
        return self.prior.shape

    def can_iterate(self) -> bool:
        return False

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad or self.given.operator.requires_grad

    def _transpose_nonbatch(self) -> PosteriorOperator:
        return PosteriorOperator(self.prior.mT, *self.sides[::-1], given=self.given)

    def _expand_batch(self, batch_shape: Sequence[int]) -> PosteriorOperator:
        return PosteriorOperator(*[part._expand_batch(batch_shape) for part in self._args], given=self.given)

    def _solve_for(self, rhs: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        operator, system, tolerance = self.given
        return differentiable_solve(operator, system, rhs, tolerance, dtype)

    def _tracks_training_data(self) -> bool:
        return torch.is_grad_enabled() and self.given.operator.requires_grad

    def _blocks(self, side: LinearOperator) -> list[tuple[slice, LinearOperator]]:
        size, side = side.size(-2), widened(side)
        per_point = max(1, side.shape.numel() // max(1, size))
        affordable = memory.budget(self.device) // (_BYTES_PER_ENTRY * per_point)
        step = max(1, _BLOCK_ENTRIES.get(self.device.type, 0) // per_point, min(_EFFICIENT_COLUMNS, affordable))
        if step >= size:
            return [(slice(None), side)]
        return [(slice(first, first + step), side[..., first : first + step, :]) for first in range(0, size, step)]

    @eager
    def _diagonal(self) -> Tensor:
        prior, system = widened(self.prior)._diagonal(), self.given.system
        blocks = [self._blocks(side) for side in self.sides]

        def explained(part: slice, left: LinearOperator, right: LinearOperator) -> Tensor:
            columns, upcoming = left.to_dense().mT, prior[..., part.start :].numel()
            iterated_gradient = columns.requires_grad and not system.is_direct
            if left is not right or iterated_gradient or self._tracks_training_data():
                system.expect(upcoming)
                return (right.to_dense().mT * self._solve_for(columns)).sum(-2)
            return system.explained(columns, prior[..., part].detach(), self.given.residual_tolerance, upcoming)

        pieces = [explained(part, left, right) for (part, left), (_, right) in zip(blocks[0], blocks[-1], strict=True)]
        return (prior - torch.cat(pieces, -1)).to(self.dtype)

    @eager
    def to_dense(self) -> Tensor:
        alternative = "Variances need no dense matrix. Take the covariance or samples at fewer points at a time."
        memory.require(self.shape, torch.float64, self.device, 3, "A posterior covariance matrix", alternative)
        self.given.system.expect(self.shape[:-1].numel())
        blocks, prior = self._blocks(self.sides[-1]), widened(self.prior).to_dense()
        if len(blocks) == len(self.sides) == 1 and not self._tracks_training_data():
            half = self.given.system.half_solve(blocks[0][1].to_dense().mT)
            if half is not None:
                return (prior - half.mT @ half).to(self.dtype)
        left = widened(self.sides[0])
        explained = torch.cat([left @ self._solve_for(block.to_dense().mT, torch.float64) for _, block in blocks], -1)
        return (prior - (explained if len(self.sides) > 1 else (explained + explained.mT) / 2)).to(self.dtype)

    def matmul(self, other: Any) -> Any:
        return super().matmul(other) if isinstance(other, LinearOperator) else self._matmul(other)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self._matmul(rhs.unsqueeze(-1)).squeeze(-1)
        prior, left, right = (widened(part) for part in (self.prior, self.sides[0], self.sides[-1]))
        wide = rhs.double()
        return (prior @ wide - left @ self._solve_for(right.mT @ wide, torch.float64)).to(self.dtype)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        everything = slice(None)
        if self.given.operator.batch_shape and not takes_all(batch_indices):
            # The solver is shared by the whole batch, and cannot be indexed.
            rest = self._getitem(row_index, col_index, *[everything] * len(batch_indices))
            return DenseLinearOperator(rest.to_dense()[batch_indices])
        indices = [row_index] if len(self.sides) == 1 and same_index(row_index, col_index) else [row_index, col_index]
        sides = [
            side._getitem(index, everything, *batch_indices)
            for side, index in zip((self.sides[0], self.sides[-1]), indices, strict=False)
        ]
        return PosteriorOperator(self.prior._getitem(row_index, col_index, *batch_indices), *sides, given=self.given)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        (rows, row_index), (columns, col_index) = (
            index.unique(return_inverse=True) for index in (row_index, col_index)
        )
        block = self._getitem(rows, columns, *[slice(None)] * len(batch_indices))
        return block.to_dense()[*batch_indices, row_index, col_index]

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return DenseLinearOperator(self.to_dense())._permute_batch(*dims)

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return DenseLinearOperator(self.to_dense().unsqueeze(dim))

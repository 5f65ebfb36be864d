"""The covariance of several tasks observed at the same points: a Kronecker product, never formed or diagonalised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import (
    ConstantDiagLinearOperator,
    DiagLinearOperator,
    KroneckerProductLinearOperator,
    SumLinearOperator,
)
from torch import Tensor

from ..backends.pairwise import exact_matmul
from ..batching import common_shape, with_batch
from ..solvers.direct import Terms, cholesky, cholesky_terms, half_solve
from ..solvers.system import System
from .exact import ExactOperator
from .kernel import KernelOperator, fuse, outer_product

_DENSE_SIZE = 400  # Up to here, one Cholesky factorisation of the whole takes fewer steps.


def _by_task(vectors: Tensor, tasks: int) -> Tensor:
    """(..., n · tasks, columns) as (..., n, tasks, columns)."""
    return vectors.unflatten(-2, (-1, tasks))


def _point_slice(index: Any, tasks: int) -> slice | None:
    """The points whose tasks `index` selects, or None if it splits a point."""
    if (
        not isinstance(index, slice)
        or index.step is not None
        or any((end or 0) % tasks for end in (index.start, index.stop))
    ):
        return None
    return slice(*(end and end // tasks for end in (index.start, index.stop)))


def _mix(matrix: Tensor, by_task: Tensor) -> Tensor:
    return exact_matmul(by_task.transpose(-1, -2), matrix.mT.unsqueeze(-3)).transpose(-1, -2)


class TaskOperator(ExactOperator):
    """data ⊗ tasks, with the tasks of one point adjacent."""

    def __init__(self, data: KernelOperator, tasks: Tensor) -> None:
        batch_shape = common_shape(data.batch_shape, tasks.shape[:-2])
        self.data = data if data.batch_shape == batch_shape else data._expand_batch(batch_shape)
        self.tasks, self.count = with_batch(tasks, batch_shape, 2), tasks.shape[-1]
        super().__init__(self.data, self.tasks)

    def _size(self) -> torch.Size:
        return torch.Size([*self.data.batch_shape, *(size * self.count for size in self.data.matrix_shape)])

    def _transpose_nonbatch(self) -> TaskOperator:
        return TaskOperator(self.data.mT, self.tasks.mT)

    def _expand_batch(self, batch_shape: Sequence[int]) -> TaskOperator:
        return TaskOperator(self.data._expand_batch(batch_shape), self.tasks)

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self._matmul(rhs.unsqueeze(-1)).squeeze(-1)
        mixed = _mix(self.tasks, _by_task(rhs, self.count))
        return self.data._matmul(mixed.flatten(-2)).unflatten(-1, mixed.shape[-2:]).flatten(-3, -2)

    def matmul(self, other: Any) -> Any:
        return super().matmul(other) if isinstance(other, LinearOperator) else self._matmul(other)

    def _diagonal(self) -> Tensor:
        return (self.data._diagonal().unsqueeze(-1) * self.tasks.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)).flatten(-2)

    def to_dense(self) -> Tensor:
        return (self.data.to_dense()[..., :, None, :, None] * self.tasks[..., None, :, None, :]).reshape(self.shape)

    def _per_entry(self) -> KernelOperator:
        """The same matrix with one point per row, which can be indexed and fused freely."""
        data = self.data._like(
            self.data.parameters, *[side.repeat_interleave(self.count, -2) for side in self.data.points]
        )
        identity = torch.eye(self.count, dtype=self.dtype, device=self.device)
        rows, columns = self.data.matrix_shape
        return fuse([data, outer_product(self.tasks.tile(rows, 1), identity.tile(columns, 1))], product=True)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        rows, columns = (_point_slice(index, self.count) for index in (row_index, col_index))
        if rows is None or columns is None:
            return self._per_entry()._getitem(row_index, col_index, *batch_indices)
        return TaskOperator(self.data._getitem(rows, columns, *batch_indices), self.tasks[batch_indices])

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        return self._per_entry()._get_indices(row_index, col_index, *batch_indices)

    def _mul_constant(self, other: Tensor) -> TaskOperator:
        return TaskOperator(self.data, self.tasks * other[..., None, None])

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        return self._per_entry()._mul_matrix(other)

    def check_definite(self) -> None:
        self.data.check_definite()

    def __add__(self, other: Any) -> LinearOperator:
        noise = self._task_noise(other)
        return super().__add__(other) if noise is None else NoisyTasks(self, noise)

    def _task_noise(self, noise: Any) -> Tensor | None:
        """Σ, if `noise` is I ⊗ Σ."""
        if isinstance(noise, ConstantDiagLinearOperator):
            return torch.diag_embed(noise.diag_values.expand(*noise.batch_shape, self.count))
        if isinstance(noise, KroneckerProductLinearOperator) and len(noise.linear_ops) == 2:
            points, tasks = noise.linear_ops
            if isinstance(points, ConstantDiagLinearOperator) and tasks.size(-1) == self.count:
                return tasks.to_dense() * points.diag_values.unsqueeze(-1)
        return None


class NoisyTasks(ExactOperator):
    """data ⊗ tasks + I ⊗ noise. In the basis that diagonalises both small matrices, each task is a GP of its own."""

    def __init__(self, signal: TaskOperator, noise: Tensor) -> None:
        batch_shape = common_shape(signal.batch_shape, noise.shape[:-2])
        self.signal, self.noise = signal._expand_batch(batch_shape), with_batch(noise, batch_shape, 2)
        super().__init__(self.signal, self.noise)

    def _as_sum(self) -> LinearOperator:
        ones = self.noise.new_ones(*self.batch_shape, 1)
        identity = ConstantDiagLinearOperator(ones, self.signal.data.size(-1))
        return SumLinearOperator(self.signal, KroneckerProductLinearOperator(identity, self.noise * 1))

    def _size(self) -> torch.Size:
        return self.signal.shape

    def _transpose_nonbatch(self) -> NoisyTasks:
        return self

    def _expand_batch(self, batch_shape: Sequence[int]) -> NoisyTasks:
        return NoisyTasks(self.signal._expand_batch(batch_shape), self.noise)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.signal._matmul(rhs) + _mix(self.noise, _by_task(rhs, self.signal.count)).flatten(-3, -2)

    def _diagonal(self) -> Tensor:
        return self.signal._diagonal() + self.noise.diagonal(dim1=-2, dim2=-1).tile(self.signal.data.size(-1))

    def to_dense(self) -> Tensor:
        return self._as_sum().to_dense()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        return self._as_sum()._getitem(row_index, col_index, *batch_indices)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        return self._as_sum()._get_indices(row_index, col_index, *batch_indices)

    def check_definite(self) -> None:
        self.signal.check_definite()

    def _basis(self) -> Tensor:
        """Q, with Q noise Qᵀ = I and Q tasks Qᵀ diagonal. A constant to autograd: eigenvectors can be unstable."""
        noise, tasks = self.noise.detach().double(), self.signal.tasks.detach().double()
        identity = torch.eye(self.signal.count, dtype=noise.dtype, device=noise.device)
        whitening = half_solve(cholesky(noise, noise.new_zeros(noise.shape[:-1])), identity)
        return torch.linalg.eigh(whitening @ tasks @ whitening.mT).eigenvectors.mT @ whitening

    def _separated(self, scales: Tensor, variances: Tensor) -> ExactOperator:
        data = self.signal.data._unsqueeze_batch(len(self.batch_shape))
        noise = variances.to(self.dtype).unsqueeze(-1).expand(*variances.shape, data.size(-1))
        return data._mul_constant(scales) + DiagLinearOperator(noise)

    def system(self) -> System:
        basis = self._basis()
        scales = (basis @ self.signal.tasks.double() * basis).sum(-1)
        return _RotatedSystem(self._separated(scales, torch.ones_like(scales)), basis)

    def _terms(self, rhs: Tensor) -> Terms:
        if self.size(-1) <= _DENSE_SIZE:
            matrix = self.type(torch.float64).to_dense()
            return cholesky_terms(matrix, matrix.new_zeros(matrix.shape[:-1]), rhs.double())
        basis, data = self._basis(), self.signal.data
        tasks, noise = (
            _FirstOrder.apply(basis @ matrix.double() @ basis.mT) for matrix in (self.signal.tasks, self.noise)
        )
        separated = self._separated(*(matrix.diagonal(dim1=-2, dim2=-1) for matrix in (tasks, noise)))
        quadratic, logdet, solution = separated._terms(_rotate(basis, rhs))
        # Off their diagonals `tasks` and `noise` are 0, but their gradients are not.
        solution, off_diagonal = solution.double(), 1 - torch.eye(self.signal.count, device=self.device)
        with torch.no_grad():
            smoothed = data._unsqueeze_batch(len(self.batch_shape))._matmul(solution.to(self.dtype)).double()
        coupling = sum(
            torch.einsum("...st,...snc,...tnc->...c", matrix * off_diagonal, solution, other)
            for matrix, other in ((tasks, smoothed), (noise, solution))
        )
        logdet = logdet.sum(-1) - 2 * data.size(-1) * torch.linalg.slogdet(basis).logabsdet
        return Terms(quadratic.sum(-2) - coupling, logdet, _rotate_back(basis, solution))


class _FirstOrder(torch.autograd.Function):
    """The identity, on a path along which only first derivatives are right."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"Above {_DENSE_SIZE} observations, a multitask log density has no second derivative "
                "in the task covariance or the noise."
            )
        return cotangent


def _rotate(basis: Tensor, vectors: Tensor) -> Tensor:
    """(..., n · tasks, columns) as (..., tasks, n, columns) in the new basis."""
    return _mix(basis, _by_task(vectors.double(), basis.shape[-1])).transpose(-3, -2)


def _rotate_back(basis: Tensor, vectors: Tensor) -> Tensor:
    return _mix(basis.mT, vectors.transpose(-3, -2)).flatten(-3, -2)


class _RotatedSystem(System):
    def __init__(self, separated: ExactOperator, basis: Tensor) -> None:
        super().__init__(*separated.parts())
        self.basis = basis

    def solve(self, rhs: Tensor, residual_tolerance: float, dtype: torch.dtype | None = None) -> Tensor:
        return _rotate_back(self.basis, super().solve(_rotate(self.basis, rhs), residual_tolerance, dtype))

    def half_solve(self, rhs: Tensor) -> Tensor | None:
        half = super().half_solve(_rotate(self.basis, rhs)) if self.factor is not None else None
        return None if half is None else half.flatten(-3, -2)

    def explained(self, rhs: Tensor, prior: Tensor, residual_tolerance: float, upcoming: int) -> Tensor:
        self.expect(upcoming)
        half = self.half_solve(rhs)
        return (rhs * self.solve(rhs, residual_tolerance)).sum(-2) if half is None else half.square().sum(-2)

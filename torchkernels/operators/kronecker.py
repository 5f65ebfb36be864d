"""Kronecker products, such as that of tasks observed at the same points. They are never formed."""

from __future__ import annotations

import math
import operator as operators
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from linear_operator import operators as stock
from torch import Tensor

from ..batching import common_shape, point_slice
from ..solvers.covariance import Features, KroneckerTerms, widened
from ..solvers.kronecker import kronecker_product
from .exact import ExactOperator, ForeignOperator, adopt, counterpart
from .kernel import MAX_FUSED_RANK, fuse, outer_product
from .structured import StructuredOperator


def kron(left: Tensor, right: Tensor) -> Tensor:
    """Of two batches of matrices."""
    return (left[..., :, None, :, None] * right[..., None, :, None, :]).flatten(-4, -3).flatten(-2)


class KroneckerOperator(StructuredOperator):
    """The last factor's index varies fastest. `linear_ops` is the name under which BoTorch reads the factors."""

    def __init__(self, *factors: ExactOperator) -> None:
        batch_shape = common_shape(*[factor.batch_shape for factor in factors])
        self.linear_ops = tuple(factor.expanded(batch_shape) for factor in factors)
        self._shape = torch.Size([*batch_shape, *(math.prod(part.size(dim) for part in factors) for dim in (-2, -1))])
        super().__init__(*self.linear_ops)

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> KroneckerOperator:
        return KroneckerOperator(*[factor.mT for factor in self.linear_ops])

    def _expand_batch(self, batch_shape: Sequence[int]) -> KroneckerOperator:
        return KroneckerOperator(*[factor._expand_batch(batch_shape) for factor in self.linear_ops])

    def _mul_constant(self, other: Tensor) -> KroneckerOperator:
        return KroneckerOperator(*self.linear_ops[:-1], self.linear_ops[-1]._mul_constant(other))

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self.matmul(rhs)
        factors = self.linear_ops
        return kronecker_product([factor._matmul for factor in factors], [factor.size(-1) for factor in factors], rhs)

    def _diagonal(self) -> Tensor:
        if not all(factor.is_square for factor in self.linear_ops):
            return super()._diagonal()
        return reduce(kron, [factor._diagonal().unsqueeze(-1) for factor in self.linear_ops]).squeeze(-1)

    def _dense(self) -> Tensor:
        return reduce(kron, [factor.to_dense() for factor in self.linear_ops])

    def _split(self, index: Tensor, dim: int) -> list[Tensor]:
        """The index within each factor."""
        sizes = [factor.size(dim) for factor in self.linear_ops]
        return [index // math.prod(sizes[place + 1 :]) % size for place, size in enumerate(sizes)]

    def _by_factor(self, rows: Tensor, columns: Tensor) -> Any:
        own_rows = self._split(rows, -2)
        own_columns = own_rows if rows is columns and self.is_square else self._split(columns, -1)
        return zip(self.linear_ops, own_rows, own_columns, strict=True)

    def dense_block(self, rows: Tensor, columns: Tensor) -> Tensor:
        return reduce(operators.mul, [part.block(*index).to_dense() for part, *index in self._by_factor(rows, columns)])

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        factors = self._by_factor(row_index, col_index)
        return reduce(operators.mul, [part._get_indices(*index, *batch_indices) for part, *index in factors])

    def _aligned(self, rows: slice, columns: slice) -> ExactOperator | None:
        first, *rest = self.linear_ops
        points = [
            point_slice(index, self.size(dim), math.prod(factor.size(dim) for factor in rest))
            for index, dim in ((rows, -2), (columns, -1))
        ]
        return None if None in points else KroneckerOperator(adopt(first.block(*points)), *rest)

    def pointwise(self) -> ExactOperator | None:
        rows = torch.arange(self.size(-2), device=self.device)
        forms = []
        for factor, *index in self._by_factor(rows, rows if self.is_square else torch.arange(self.size(-1)).to(rows)):
            form = factor.pointwise()
            if form is None and factor.size(-1) <= MAX_FUSED_RANK:
                matrix = factor.to_dense()
                form = outer_product(matrix, torch.eye(factor.size(-1)).to(matrix))
            if form is None:
                return None
            forms.append(form.block(*index))
        return fuse(forms, product=True)

    def check_definite(self) -> None:
        for factor in self.linear_ops:
            factor.check_definite()

    def can_iterate(self) -> bool:
        return all(factor.can_iterate() for factor in self.linear_ops)

    def kronecker_terms(self) -> KroneckerTerms:
        return KroneckerTerms(self.linear_ops, torch.zeros(*self.batch_shape, 1, 1, device=self.device))

    def features(self) -> Features | None:
        found = [self.linear_ops[0].features()]
        for factor in self.linear_ops[1:] if found[0] else ():
            found.append(factor.features() or _square_root(factor))
        return None if None in found else Features(*[reduce(kron, parts) for parts in zip(*found, strict=True)])

    def positions(self) -> Tensor | None:
        found: list[Any] = [factor.positions() for factor in self.linear_ops]
        if any(part is None for part in found):
            return None
        indices = self._split(torch.arange(self.size(-1), device=self.device), -1)
        return torch.cat([part[index] for part, index in zip(found, indices, strict=True)], 1)

    def submatrices(self, index: Tensor) -> Tensor:
        return reduce(operators.mul, [part.submatrices(own) for part, own, _ in self._by_factor(index, index)])

    def density(self) -> float:
        return sum(factor.density() * factor.size(-2) for factor in self.linear_ops) / max(1, self.size(-2))

    def num_axes(self) -> int:
        return max(factor.num_axes() for factor in self.linear_ops)


def _square_root(factor: ExactOperator) -> Features | None:
    if not (isinstance(factor, ForeignOperator) and factor.is_square and factor.size(-1) <= MAX_FUSED_RANK):
        return None
    matrix = widened(factor).to_dense()
    root, failed = torch.linalg.cholesky_ex(matrix)
    usable = not failed.any() and torch.allclose(matrix, matrix.mT)
    return Features(root, torch.ones_like(root[..., :1, :]), root) if usable else None


def as_factor(operator: Any) -> ExactOperator:
    """A small stock matrix, such as a task covariance, is formed once, in float64 so that it keeps its rank."""
    factor = adopt(operator)
    parts = getattr(factor, "linear_ops", [factor])
    is_stock = all(isinstance(part, ForeignOperator | stock.DiagLinearOperator) for part in parts)
    if is_stock and max(factor.matrix_shape) <= MAX_FUSED_RANK and not isinstance(operator, stock.DiagLinearOperator):
        return ForeignOperator(stock.DenseLinearOperator(widened(factor).to_dense()), factor.dtype)
    return factor


@counterpart.register(stock.KroneckerProductLinearOperator)
def _(operator: Any) -> ExactOperator:
    first, *rest = factors = [as_factor(factor) for factor in operator.linear_ops]
    if not (isinstance(operator.linear_ops[0], stock.ConstantDiagLinearOperator) and len(rest) == 1):
        return KroneckerOperator(*factors) if rest else first
    # Noise that is correlated between tasks. The solvers need to see its diagonal part, which is its least eigenvalue.
    tasks = widened(rest[0]).to_dense()
    floor = torch.linalg.eigvalsh(tasks.detach())[..., :1].clamp_min(0).to(first.dtype)
    excess = stock.DenseLinearOperator(tasks - floor.unsqueeze(-1) * torch.eye(tasks.shape[-1]).to(tasks))
    noise = stock.ConstantDiagLinearOperator(floor * operator.linear_ops[0].diag_values, operator.size(-1))
    return KroneckerOperator(first, ForeignOperator(excess, first.dtype)) + noise

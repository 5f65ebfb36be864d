"""Keeps an operator on our solver through sums, products, scales and indexing, and brings stock operators onto it."""

from __future__ import annotations

import operator as operators
from collections.abc import Sequence
from functools import reduce, singledispatch
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from linear_operator.utils.broadcasting import _matmul_broadcast_shape
from torch import Tensor

from .. import memory
from ..backends.elementwise import recording
from ..backends.pairwise import exact_matmul
from ..batching import common_shape, from_the_front, same_index, takes_all, with_batch
from ..hardware import has_float64
from ..solvers.covariance import Covariance, Features, KroneckerTerms
from .eager import eager
from .solved import SolvedOperator

EVERYTHING = slice(None)
_SPARSE_ENTRY_COST = 100  # A weight of an interpolation takes about as long as this many fused entries.


def adopt(operator: Any) -> ExactOperator:
    """The same matrix as one of ours."""
    if isinstance(operator, ExactOperator):
        return operator
    if has_float64(operator.device):
        return counterpart(operator)
    from .hosted import hosted

    return hosted(operator.device, counterpart, operator)


@singledispatch
def counterpart(operator: Any) -> ExactOperator:
    """What `adopt` gives. Stock structures that have a counterpart here register it."""
    # Evaluating replaces the lazy kernels inside, whose parameters are no part of their arguments.
    return ForeignOperator(operator.evaluate_kernel())


class ExactOperator(SolvedOperator):
    """Subclasses write `_matmul` for matrices of vectors, differentiably."""

    def evaluate_kernel(self) -> LinearOperator:
        return self

    @property
    def tensor(self) -> Tensor:
        """Stock kernels evaluate to a DenseLinearOperator, and BoTorch reads this from it."""
        return self.to_dense()

    def pointwise(self) -> ExactOperator | None:
        """The same matrix as one formula of two points, which can be fused, if it has such a form."""
        return None

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(from_the_front(index, self.shape))

    def block(self, rows: Any, columns: Any) -> ExactOperator:
        """These rows and columns of every member."""
        return self._getitem(rows, columns, *[EVERYTHING] * len(self.batch_shape))

    def expanded(self, batch_shape: torch.Size) -> ExactOperator:
        return self if batch_shape == self.batch_shape else self._expand_batch(batch_shape)

    def matmul(self, other: Any) -> Any:
        if isinstance(other, LinearOperator):
            return super().matmul(other)
        if other.shape[max(-2, -other.dim())] != self.size(-1):
            _matmul_broadcast_shape(self.shape, other.shape)
        return self._matmul(other.unsqueeze(-1)).squeeze(-1) if other.dim() == 1 else self._matmul(other)

    @eager
    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        from ..sampling.draws import draw

        normals = torch.randn(*self.shape[:-1], num_samples, dtype=self.dtype, device=self.device)
        return draw(self, normals).movedim(-1, 0).contiguous()

    def type(self, dtype: torch.dtype) -> ExactOperator:
        # The default clones every tensor first, and may round indices.
        return _rebuilt(self, dtype)

    def _set_requires_grad(self, val: bool) -> None:
        # A stock Kronecker product sets this to what it is, which would reach the user's inputs.
        if val != self.requires_grad:
            super()._set_requires_grad(val)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self + LinearOperator.add_diagonal(self, diag)._diag_tensor

    def __add__(self, other: Any) -> ExactOperator:
        if isinstance(other, stock.ZeroLinearOperator) or (isinstance(other, int | float) and other == 0):
            return self
        if not isinstance(other, LinearOperator):
            other = torch.as_tensor(other, dtype=self.dtype, device=self.device)
            other = other.expand(common_shape(self.shape, other.shape))
        other = other if isinstance(other, stock.DiagLinearOperator) else adopt(other)
        if isinstance(other, NoisyOperator):
            return self + other.covariance + other.noise
        if (noise := _as_diagonal(other)) is not None:
            return self._add_noise(noise)
        return other + self if _as_diagonal(self) is not None else self._add_operator(other)

    def _add_noise(self, noise: stock.DiagLinearOperator) -> ExactOperator:
        return NoisyOperator(self, noise)

    def _add_operator(self, other: ExactOperator) -> ExactOperator:
        return SumOperator(*[part for side in (self, other) for part in summands(side)])

    def mul(self, other: Any) -> LinearOperator:
        if isinstance(other, int | float):
            return self._mul_constant(torch.tensor(other, dtype=self.dtype, device=self.device))
        if torch.is_tensor(other) and all(size == 1 for size in other.shape[-2:]):
            scale = other.reshape(other.shape[:-2])
            return self.expanded(common_shape(self.batch_shape, scale.shape))._mul_constant(scale)
        return super().mul(other)

    def _mul_constant(self, other: Tensor) -> ExactOperator:
        return ForeignOperator(stock.ConstantMulLinearOperator(self, other))

    def _mul_matrix(self, other: LinearOperator) -> ExactOperator:
        other = adopt(other)
        for one, another in ((self, other), (other, self)):
            if (form := one.pointwise()) is not None:
                return form._mul_matrix(another)
        return self._dense_product(other)

    def _dense_product(self, other: ExactOperator) -> ExactOperator:
        # A stock factor may hold more digits than it shows, and the product keeps them.
        held = [side.inner if isinstance(side, ForeignOperator) else side for side in (self, other)]
        finest = torch.promote_types(held[0].dtype, held[1].dtype)
        product = stock.DenseLinearOperator(self.type(finest).to_dense() * other.type(finest).to_dense())
        return ForeignOperator(product, torch.promote_types(self.dtype, other.dtype))

    def members(self, dim: int) -> list[ExactOperator]:
        """Its entries along one batch dimension."""
        before, after = [EVERYTHING] * dim, [EVERYTHING] * (len(self.batch_shape) - dim - 1)
        return [self._getitem(EVERYTHING, EVERYTHING, *before, index, *after) for index in range(self.size(dim))]

    def _sum_batch(self, dim: int) -> ExactOperator:
        return ForeignOperator(stock.SumBatchLinearOperator(self, dim))

    def _prod_batch(self, dim: int) -> ExactOperator:
        return reduce(operators.mul, self.members(dim))


def _rebuilt(operator: LinearOperator, dtype: torch.dtype) -> Any:
    def converted(argument: Any) -> Any:
        if isinstance(argument, ExactOperator):
            return argument.type(dtype)
        if isinstance(argument, LinearOperator):
            return _rebuilt(argument, dtype)
        if isinstance(argument, torch.dtype):
            return dtype
        return argument.to(dtype) if torch.is_tensor(argument) and argument.is_floating_point() else argument

    keywords = {name: converted(value) for name, value in operator._kwargs.items()}
    return type(operator)(*map(converted, operator._args), **keywords)


def _as_diagonal(operator: LinearOperator) -> stock.DiagLinearOperator | None:
    inner = operator.inner if isinstance(operator, ForeignOperator) else operator
    if not isinstance(inner, stock.DiagLinearOperator):
        return None
    return inner if inner.dtype == operator.dtype else _rebuilt(inner, operator.dtype)


def summands(operator: ExactOperator) -> Sequence[ExactOperator]:
    return operator.linear_ops if isinstance(operator, SumOperator) else [operator]


def parts_of(operator: LinearOperator) -> list[ExactOperator]:
    """The outermost operators of ours in a stock one, or in itself."""
    if isinstance(operator, ExactOperator):
        return [operator]
    return [part for argument in operator._args if isinstance(argument, LinearOperator) for part in parts_of(argument)]


class ForeignOperator(ExactOperator):
    """A stock operator of any structure, on our solver. It may hold float64 under a `dtype` of float32."""

    def __init__(self, inner: LinearOperator, dtype: torch.dtype | None = None) -> None:
        self.inner, self._dtype = inner, dtype or inner.dtype
        super().__init__(inner, dtype=self._dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def type(self, dtype: torch.dtype) -> ExactOperator:
        keeps_digits = dtype.itemsize <= self.inner.dtype.itemsize and not parts_of(self.inner)
        return ForeignOperator(self.inner if keeps_digits else _rebuilt(self.inner, dtype), dtype)

    def to(self, *args: Any, **kwargs: Any) -> ExactOperator:
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return ForeignOperator(self.inner.to(target.device), self.dtype).type(target.dtype)

    def __getattr__(self, name: str) -> Any:
        # Strategies and models that were written for the stock operator read its parts.
        if name == "inner" or name.startswith("__") or (name.startswith("_") and not hasattr(type(self.inner), name)):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def _like(self, inner: LinearOperator) -> ExactOperator:
        adopted = adopt(inner)
        return adopted if adopted.dtype == self.dtype else adopted.type(self.dtype)

    def _size(self) -> torch.Size:
        return self.inner.shape

    def _transpose_nonbatch(self) -> ExactOperator:
        return ForeignOperator(self.inner.mT, self.dtype)

    def _expand_batch(self, batch_shape: Sequence[int]) -> ExactOperator:
        return ForeignOperator(self.inner._expand_batch(torch.Size(batch_shape)), self.dtype)

    def _mul_constant(self, other: Tensor) -> ExactOperator:
        if isinstance(self.inner, stock.DiagLinearOperator):
            return ForeignOperator(self.inner._mul_constant(other), self.dtype)
        return ForeignOperator(stock.ConstantMulLinearOperator(self.inner, other.to(self.inner.dtype)), self.dtype)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> ExactOperator:
        inner = self.inner if takes_all(batch_indices) else self.inner._getitem(EVERYTHING, EVERYTHING, *batch_indices)
        # One at a time, since a dense matrix would pair two tensors of indices.
        for indices in ((row_index, EVERYTHING), (EVERYTHING, col_index)):
            inner = inner if takes_all(indices) else inner._getitem(*indices, *[EVERYTHING] * len(inner.batch_shape))
        return self._like(inner)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        return self.inner._get_indices(row_index, col_index, *batch_indices).to(self.dtype)

    def _diagonal(self) -> Tensor:
        return self.inner._diagonal().to(self.dtype)

    def _unscaled(self) -> tuple[LinearOperator, Tensor | None]:
        inner, scale = self.inner, None
        while isinstance(inner, stock.ConstantMulLinearOperator):
            inner, scale = inner.base_linear_op, inner.expanded_constant * (1 if scale is None else scale)
        return inner, scale

    def _matmul(self, rhs: Tensor) -> Tensor:
        (inner, scale), rhs = self._unscaled(), rhs.to(self.inner.dtype)
        if isinstance(inner, stock.DenseLinearOperator):
            product = exact_matmul(inner.tensor, rhs)
        elif rhs.dim() == 1:
            return self.matmul(rhs)
        else:
            rhs = with_batch(rhs, common_shape(inner.batch_shape, rhs.shape[:-2]), 2).contiguous()
            # A stock `_matmul` need not be differentiable, and the public one rebuilds the operator.
            product = (
                LinearOperator.matmul(inner, rhs) if recording(rhs, *inner.representation()) else inner._matmul(rhs)
            )
        return (product if scale is None else product * scale).to(self.dtype)

    def to_dense(self) -> Tensor:
        inner, scale = self._unscaled()
        memory.require(self.shape, inner.dtype, self.device, 1, "A dense matrix", "Products and solves need none.")
        if isinstance(inner, stock.InterpolatedLinearOperator) and self.shape.numel():
            # Its own way stores a matrix for each weight.
            tall = self if self.size(-2) >= self.size(-1) else self.mT
            matrix = tall._matmul(torch.eye(tall.size(-1), dtype=inner.dtype, device=self.device))
            return matrix if tall is self else matrix.mT.contiguous()
        matrix = inner.to_dense()
        return matrix.to(self.dtype, copy=True) if scale is None else (matrix * scale).to(self.dtype)

    def check_definite(self) -> None:
        if isinstance(self.inner, stock.SumBatchLinearOperator | stock.CatLinearOperator):
            return
        for part in parts_of(self.inner):
            part.check_definite()

    def can_iterate(self) -> bool:
        return all(part.can_iterate() for part in parts_of(self.inner))

    def features(self) -> Features | None:
        inner, scale = self._unscaled()
        if type(inner) in (stock.RootLinearOperator, stock.LowRankRootLinearOperator):
            rows = columns = inner.root.to_dense().double()
        elif isinstance(inner, stock.MatmulLinearOperator) and not parts_of(inner):
            rows, columns = inner.left_linear_op.to_dense().double(), inner.right_linear_op.to_dense().mT.double()
        else:
            return None
        return Features(rows, torch.ones_like(rows[..., :1, :]) * (1 if scale is None else scale), columns)

    def positions(self) -> Tensor | None:
        cheap = isinstance(self._unscaled()[0], stock.DenseLinearOperator | stock.DiagLinearOperator)
        return torch.empty(self.size(-1), 0, dtype=torch.float64, device=self.device) if cheap else None

    def density(self) -> float:
        inner = self._unscaled()[0]
        if not isinstance(inner, stock.InterpolatedLinearOperator):
            return 1.0
        work = inner.left_interp_values.numel() + inner.base_linear_op.size(-1)
        return min(1.0, _SPARSE_ENTRY_COST * work / self.shape.numel())


class SumOperator(ExactOperator, stock.SumLinearOperator):
    """A sum of ours that could not be fused."""

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> ExactOperator:
        parts = [part._getitem(row_index, col_index, *batch_indices) for part in self.linear_ops]
        return SumOperator(*map(adopt, parts))

    def _mul_constant(self, other: Tensor) -> ExactOperator:
        return SumOperator(*[part._mul_constant(other) for part in self.linear_ops])

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Any, ...]:
        return stock.SumLinearOperator._bilinear_derivative(self, left_vecs, right_vecs)

    def to_dense(self) -> Tensor:
        return reduce(operators.add, [part.to_dense() for part in self.linear_ops])

    def pointwise(self) -> ExactOperator | None:
        forms = [part.pointwise() for part in self.linear_ops]
        return None if any(form is None for form in forms) else reduce(operators.add, forms)

    def features(self) -> Features | None:
        found = [part.features() for part in self.linear_ops]
        if any(part is None for part in found):
            return None
        return Features(*[torch.cat(tensors, -1) for tensors in zip(*found, strict=True)])

    def positions(self) -> Tensor | None:
        """Those of the part with the shortest lengthscales, which is what a low-rank factor leaves."""
        found = [part.positions() for part in self.linear_ops]
        return None if any(part is None for part in found) else max(found, key=lambda part: float(part.square().sum()))

    def submatrices(self, index: Tensor) -> Tensor:
        return reduce(operators.add, [part.submatrices(index) for part in self.linear_ops])

    def joint_positions(self) -> Tensor | None:
        found = [part.joint_positions() for part in self.linear_ops]
        return None if any(part is None for part in found) else max(found, key=lambda part: float(part.square().sum()))

    def blocks(self, rows: Tensor, columns: Tensor) -> Tensor:
        return reduce(operators.add, [part.blocks(rows, columns) for part in self.linear_ops])

    def density(self) -> float:
        return sum(part.density() for part in self.linear_ops)

    def num_axes(self) -> int:
        return max(part.num_axes() for part in self.linear_ops)

    def can_iterate(self) -> bool:
        return all(part.can_iterate() for part in self.linear_ops)

    def can_replay(self) -> bool:
        return all(part.can_replay() for part in self.linear_ops)


class NoisyOperator(ExactOperator, stock.AddedDiagLinearOperator):
    """A covariance plus diagonal noise: what a Gaussian likelihood makes of a prior."""

    @property
    def covariance(self) -> ExactOperator:
        return self.linear_ops[0]

    linear_op = covariance  # BoTorch's HigherOrderGP reads it by the name that GPyTorch's Kronecker sum has.

    @property
    def noise(self) -> stock.DiagLinearOperator:
        return self.linear_ops[1]

    def parts(self) -> tuple[Covariance, Tensor]:
        return self.covariance, with_batch(self.noise._diagonal(), self.batch_shape, 1)

    def check_definite(self) -> None:
        self.covariance.check_definite()

    def can_iterate(self) -> bool:
        return self.covariance.can_iterate()

    def kronecker_terms(self) -> KroneckerTerms | None:
        terms: list[Any] = [part.kronecker_terms() for part in summands(self.covariance)]
        product, *others = terms
        if product is None or len(others) > 1 or None in terms:
            return None
        size = product.factors[-1].size(-1)
        noise = _repeated_block([self.noise], size)
        if noise is not None and others:
            correlated = _repeated_block(others[0].factors, size)
            noise = noise * torch.eye(size).to(noise) if noise.shape[-1] == 1 else noise
            noise = None if correlated is None else noise + correlated
        return None if noise is None else KroneckerTerms(product.factors, with_batch(noise, self.batch_shape, 2))

    def _size(self) -> torch.Size:
        return self.covariance.shape

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.matmul(rhs) if rhs.dim() == 1 else super()._matmul(rhs)

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Any, ...]:
        noise = ForeignOperator(self.noise) if len(self.noise._args) > 1 else self.noise
        return *self.covariance._bilinear_derivative(left_vecs, right_vecs), *noise._bilinear_derivative(
            left_vecs, right_vecs
        )

    def to_dense(self) -> Tensor:
        covariance, noise = self.parts()
        matrix = covariance.to_dense()
        return matrix.diagonal_scatter(matrix.diagonal(dim1=-2, dim2=-1) + noise, dim1=-2, dim2=-1)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> ExactOperator:
        block, noise = adopt(self.covariance._getitem(row_index, col_index, *batch_indices)), self.parts()[1]
        if same_index(row_index, col_index) and (
            isinstance(row_index, slice) or len(row_index.unique()) == len(row_index)
        ):
            return block + stock.DiagLinearOperator(noise[batch_indices][..., row_index])
        return SumOperator(block, adopt(stock.DiagLinearOperator(noise[batch_indices])).block(row_index, col_index))

    def _mul_constant(self, other: Tensor) -> ExactOperator:
        return self.covariance._mul_constant(other) + self.noise._mul_constant(other)

    def _add_noise(self, noise: stock.DiagLinearOperator) -> ExactOperator:
        return NoisyOperator(self.covariance, stock.DiagLinearOperator(self.noise._diagonal() + noise._diagonal()))

    def _add_operator(self, other: ExactOperator) -> ExactOperator:
        return self.covariance + other + self.noise


def _repeated_block(factors: Sequence[LinearOperator], size: int) -> Tensor | None:
    """Σ in float64, if the Kronecker product of `factors` is I ⊗ Σ, with Σ of this size or 1 × 1."""
    if isinstance(factors[0], stock.KroneckerProductDiagLinearOperator):
        factors = factors[0].linear_ops
    first = _as_diagonal(factors[0])
    if not isinstance(first, stock.ConstantDiagLinearOperator) or [part.size(-1) for part in factors[1:]] not in (
        [],
        [size],
    ):
        return None
    scale = first.diag_values.double().unsqueeze(-1)
    return scale * adopt(factors[1]).type(torch.float64).to_dense() if factors[1:] else scale


@counterpart.register
def _(operator: ExactOperator) -> ExactOperator:
    return operator


@counterpart.register
def _(matrix: Tensor) -> ExactOperator:
    return ForeignOperator(stock.DenseLinearOperator(matrix))


@counterpart.register(stock.DenseLinearOperator)
@counterpart.register(stock.DiagLinearOperator)
def _(operator: LinearOperator) -> ExactOperator:
    return ForeignOperator(operator)

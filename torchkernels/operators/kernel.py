"""The matrix of a formula on two sets of points. It stores only the points and the parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from linear_operator.utils.broadcasting import _matmul_broadcast_shape
from linear_operator.utils.interpolation import left_interp
from torch import Tensor

from .. import memory, settings
from ..backends import pairwise, selection, spatial
from ..backends.blocked import BlockedTiles, block_tangents
from ..backends.engine import Engine
from ..backends.interface import LowRank
from ..batching import as_columns, as_dtype, common_shape, same_index, takes_all, with_batch
from ..formula.graph import quantity
from ..formula.terms import CONSTANT, PRODUCT, Formula, Term, combine, formula
from ..private import is_symbolic
from ..solvers.covariance import Features
from .autograd import Dense, Product, gradients
from .checks import check_vectors
from .eager import eager
from .exact import ExactOperator, ForeignOperator, adopt

MAX_FUSED_RANK = 256  # Beyond it, a dot product for each pair takes longer than reading the pair from memory.
_MAX_FUSED_MEMBERS = 64  # Each is a term of the compiled code. A sum of more runs as a batch.


class KernelOperator(ExactOperator):
    """k(rows, columns), where no `columns` means the rows themselves.

    `parameters` is (..., num_parameters), and sets the dtype. Points are (..., n, num_axes), and may be float64 under
    float32 parameters. `refuse` raises if the kernel is known to be indefinite.
    """

    _is_block = False  # Whether this was cut from the diagonal of a larger matrix.

    def __init__(
        self,
        parameters: Tensor,
        rows: Tensor,
        columns: Tensor | None = None,
        *,
        formula: Formula,
        refuse: Callable[[], None] | None = None,
    ) -> None:
        if columns is None and not formula.symmetric:
            columns = rows
        points = [rows] if columns is None else [rows, columns]
        self.parameters, self.points, batch_shape = parameters, points, torch.Size()
        if parameters.dim() > 1 or rows.dim() > 2 or points[-1].dim() > 2:
            batch_shape = common_shape(parameters.shape[:-1], *[side.shape[:-2] for side in points])
            self.parameters = with_batch(parameters, batch_shape, 1)
            self.points = [with_batch(side, batch_shape, 2) for side in points]
        super().__init__(self.parameters, *self.points, formula=formula, refuse=refuse)
        self.formula, self.refuse, self.symmetric = formula, refuse, columns is None
        self._shape = torch.Size([*batch_shape, rows.shape[-2], points[-1].shape[-2]])
        self._prepared: tuple[Any, Engine] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None}

    def _like(self, parameters: Tensor, *points: Tensor) -> KernelOperator:
        return KernelOperator(parameters, *points, formula=self.formula, refuse=self.refuse)

    def with_columns(self, columns: Tensor) -> KernelOperator:
        return self._like(self.parameters, self.points[0], columns)

    def type(self, dtype: torch.dtype) -> KernelOperator:
        return self._like(*[as_dtype(tensor, dtype) for tensor in self._args])

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> KernelOperator:
        if self.symmetric:
            return self
        return KernelOperator(self.parameters, *self.points[::-1], formula=self.formula.transposed, refuse=self.refuse)

    def _expand_batch(self, batch_shape: Sequence[int]) -> KernelOperator:
        return self._like(self.parameters.expand(*batch_shape, -1), *self.points)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> KernelOperator:
        if takes_all(batch_indices):
            parameters, points = self.parameters, self.points
        else:
            parameters, points = self.parameters[batch_indices], [side[batch_indices] for side in self.points]
        rows = points[0][..., row_index, :]
        if self.symmetric and same_index(row_index, col_index):
            block = self._like(parameters, rows)
            block._is_block = True
            return block
        return self._like(parameters, rows, points[-1][..., col_index, :])

    def _wide_parameters(self) -> Tensor:
        return as_dtype(self.parameters, self.points[0].dtype)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        rows, columns = self.points[0][*batch_indices, row_index], self.points[-1][*batch_indices, col_index]
        return pairwise.entries(self.formula, self._wide_parameters()[batch_indices], rows, columns).to(self.dtype)

    @eager
    def _diagonal(self) -> Tensor:
        parameters, rows, columns = self._wide_parameters().unsqueeze(-2), self.points[0], self.points[-1]
        if self.symmetric and all(term.distance for term in self.formula.terms):
            # One value serves every point, except one that is not finite.
            return (pairwise.at_zero(self.formula, parameters) + (rows * 0).sum(-1)).to(self.dtype)
        return pairwise.entries(self.formula, parameters, rows, columns).to(self.dtype)

    def _is_small(self) -> bool:
        return is_symbolic() or selection.is_small(self.formula, self._shape.numel(), self.device)

    def _flat(self) -> tuple[Tensor, Tensor, Tensor | None]:
        count = math.prod(self._shape[:-2])
        rows, *columns = (side.reshape(count, *side.shape[-2:]) for side in self.points)
        return self.parameters.reshape(count, -1), rows, columns[0] if columns else None

    def _engine(self, flat: tuple[Tensor, Tensor, Tensor | None]) -> Engine:
        key = settings.current(), [tensor._version for tensor in self._args if not tensor.is_inference()]
        prepared = self._prepared
        if prepared is None or prepared[0] != key:
            with torch.no_grad():
                engine = Engine(
                    selection.choose(self.formula, self.device), settings.process_group.value(), self.formula, *flat
                )
            prepared = self._prepared = key, engine
        return prepared[1]

    @eager
    def to_dense(self) -> Tensor:
        alternative = "Products (operator @ v), solves, diagonals and slices need no dense matrix."
        memory.require(self._shape, self.dtype, self.device, 1, "A dense kernel matrix", alternative)
        if self._is_small():
            return self._in_one_block().contiguous()
        flat = self._flat()
        return Dense.apply(self._engine(flat), self._shape, *flat)

    def _in_one_block(self) -> Tensor:
        matrix = pairwise.matrix(self.formula, self._wide_parameters(), self.points[0], self.points[-1])
        return as_dtype(matrix, self.parameters.dtype)

    @eager
    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self.matmul(rhs)
        if rhs.shape[-2] != self._shape[-1]:
            _matmul_broadcast_shape(self._shape, rhs.shape)
        if rhs.dtype.itemsize == 2 and rhs.is_floating_point():
            rhs = rhs.to(self.dtype)
        check_vectors(self, rhs)
        if self.formula.low_rank and settings.backend.value() == "auto":
            rows, scales, columns = pairwise.low_rank_factors(self.formula, self.parameters, self.points)
            return (rows @ (scales.mT * (columns.mT @ rhs.double()))).to(self.dtype)
        if not (rhs.numel() and self._shape.numel()):
            return pairwise.exact_matmul(self[..., :0].to_dense(), rhs[..., :0, :])
        if is_symbolic(rhs):
            return pairwise.exact_matmul(self.to_dense(), rhs)
        if selection.is_small(self.formula, self._shape.numel(), rhs.device) and settings.process_group.value() is None:
            return pairwise.exact_matmul(self._in_one_block(), rhs)
        columns, restore = as_columns(rhs, self._shape[:-2])
        flat = self._flat()
        return restore(Product.apply(self._engine(flat), columns, *flat))

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Tensor | None, ...]:
        sides = [side.unsqueeze(-1) if side.dim() == 1 else side for side in (left_vecs, right_vecs)]
        batch_shape = common_shape(*[side.shape[:-2] for side in sides])
        if tuple(side.shape[-2] for side in sides) != self._shape[-2:] or sides[0].shape[-1] != sides[1].shape[-1]:
            raise RuntimeError(f"Vectors of shapes {[tuple(side.shape) for side in sides]} do not fit {self._shape}.")
        cotangent = LowRank(*[as_columns(with_batch(side, batch_shape, 2), self._shape[:-2])[0] for side in sides])
        if not (self._shape.numel() and cotangent.left.numel()):
            return tuple(map(torch.zeros_like, self._args))
        with torch.enable_grad():
            flat = self._flat()
        slopes = gradients(self._engine(flat), cotangent, *flat)
        return tuple(
            None if slope is None else slope.reshape(argument.shape).to(argument.dtype)
            for slope, argument in zip(slopes, self._args, strict=False)
        )

    @eager
    @torch.no_grad()
    def tangents(self, rhs: Tensor) -> Tensor:
        """(..., n, num_parameters), where column j is (∂K/∂parameters[j]) @ rhs, for `rhs` shaped (..., m)."""
        rhs = rhs.detach().to(self.points[0].dtype).expand(*self._shape[:-2], self._shape[-1]).unsqueeze(-1)
        if self._is_small():
            rows, columns = self.points[0], self.points[-1]
            return block_tangents(self.formula, self._wide_parameters(), rows, columns, rhs).to(self.dtype)
        found = self._engine(self._flat()).tangents(rhs.reshape(-1, *rhs.shape[-2:]))
        return found.reshape(*self._shape[:-1], -1)

    def check_definite(self) -> None:
        if self.refuse is not None:
            self.refuse()

    def add_jitter(self, jitter_val: float = 1e-3) -> LinearOperator:
        # Variational strategies do this to the inducing points' block, and then factorise it out of our sight.
        if self._is_block:
            self.check_definite()
        return super().add_jitter(jitter_val)

    def features(self) -> Features | None:
        low_rank = self.formula.low_rank
        return Features(*pairwise.low_rank_factors(self.formula, self.parameters, self.points)) if low_rank else None

    def positions(self) -> Tensor:
        rows = self.points[0].detach().double()
        return (rows - rows.mean(0)) * spatial.axis_scales(self.formula, self.parameters.detach())

    def submatrices(self, index: Tensor) -> Tensor:
        return self._like(self.parameters, *[side[index] for side in self.points]).to_dense()

    def joint_positions(self) -> Tensor:
        points = torch.cat([self.points[0], self.points[-1]]).detach().double()
        return (points - points.mean(0)) * spatial.axis_scales(self.formula, self.parameters.detach())

    def blocks(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self._like(self.parameters, self.points[0][rows], self.points[-1][columns]).to_dense()

    def density(self) -> float:
        return 1.0 if self._is_small() else self._engine(self._flat()).density

    def num_axes(self) -> int:
        return sum(term.size for term in self.formula.terms)

    def can_replay(self) -> bool:
        if self._is_small() or not self.formula.fusable or settings.process_group.value() is not None:
            return False
        return selection.choose(self.formula, self.device) is not BlockedTiles

    def pointwise(self) -> KernelOperator:
        return self

    def _mul_constant(self, other: Tensor) -> KernelOperator:
        parameters = concatenate([self.parameters, as_dtype(other, self.dtype).unsqueeze(-1)], 1)
        return KernelOperator(
            parameters, *self.points, formula=combine((self.formula, CONSTANT), (0, 0), True), refuse=self.refuse
        )

    def _mul_matrix(self, other: LinearOperator) -> ExactOperator:
        other = adopt(other)
        factor = fusable_form(other) if isinstance(other, ForeignOperator) else other.pointwise()
        return (
            fuse([self, factor], product=True)
            if factor is not None and factor.matrix_shape == self.matrix_shape
            else self._dense_product(other)
        )

    def _add_operator(self, other: ExactOperator) -> ExactOperator:
        term = fusable_form(other) if other.matrix_shape == self.matrix_shape else None
        return super()._add_operator(other) if term is None else fuse([self, term], product=False)

    def _sum_batch(self, dim: int) -> ExactOperator:
        return (
            fuse(self.members(dim), product=False) if self.size(dim) <= _MAX_FUSED_MEMBERS else super()._sum_batch(dim)
        )

    def _prod_batch(self, dim: int) -> ExactOperator:
        return fuse(self.members(dim), product=True)


def concatenate(tensors: Sequence[Tensor], event_dims: int) -> Tensor:
    """Joins along the last dimension, after broadcasting the batch shapes."""
    if len(tensors) == 1:
        return tensors[0]
    if max(map(Tensor.dim, tensors)) > event_dims:
        batch_shape = common_shape(*[tensor.shape[:-event_dims] for tensor in tensors])
        tensors = [with_batch(tensor, batch_shape, event_dims) for tensor in tensors]
    return torch.cat(list(tensors), -1)


def fuse(operators: Sequence[KernelOperator], product: bool) -> KernelOperator:
    """One operator for the elementwise sum or product. Operators on the same points share their axes."""
    if len(operators) == 1:
        return operators[0]
    distinct: dict[tuple[int, ...], tuple[int, list[Tensor]]] = {}
    first_axes, num_axes = [], 0
    for operator in operators:
        key = tuple(map(id, operator.points))
        if key not in distinct:
            distinct[key] = num_axes, operator.points
            num_axes += operator.formula.num_axes
        first_axes.append(distinct[key][0])
    sides = (0,) if all(operator.symmetric for operator in operators) else (0, -1)
    return KernelOperator(
        concatenate([operator.parameters for operator in operators], 1),
        *[concatenate([points[side] for _, points in distinct.values()], 2) for side in sides],
        formula=combine(tuple(operator.formula for operator in operators), tuple(first_axes), product),
    )


def outer_product(left: Tensor, right: Tensor | None = None, dtype: torch.dtype | None = None) -> KernelOperator:
    """left @ rightᵀ, as an operator that can be fused."""
    rank = int(left.shape[-1])
    dot = formula(quantity(0), (Term(PRODUCT, 0, 0, rank, fixed_weight=True),), rank, rank, True, False)
    return KernelOperator(left.new_ones(rank, dtype=dtype), left, right, formula=dot)


def fusable_form(operator: LinearOperator) -> KernelOperator | None:
    """`operator` as one of ours, if it is one, or constant, or of low rank as LinearKernel and IndexKernel give."""
    if isinstance(operator, KernelOperator):
        return operator
    if isinstance(operator, ForeignOperator):
        form = fusable_form(operator.inner)
        if form is None or form.dtype == operator.dtype:
            return form
        return form._like(form.parameters.to(operator.dtype), *form.points)
    if isinstance(operator, stock.ConstantMulLinearOperator):
        form = fusable_form(operator.base_linear_op)
        return None if form is None else form._mul_constant(operator._constant)
    if (
        isinstance(operator, stock.DenseLinearOperator)
        and operator.tensor.stride()[-2:] == (0, 0)
        and operator.shape.numel()
    ):
        points = [operator.tensor.new_empty(size, 0) for size in dict.fromkeys(operator.matrix_shape)]
        return KernelOperator(operator.tensor[..., 0, :1], *points, formula=CONSTANT)
    if (
        type(operator) in (stock.RootLinearOperator, stock.LowRankRootLinearOperator)
        and operator.root.size(-1) <= MAX_FUSED_RANK
    ):
        return outer_product(operator.root.to_dense())
    if isinstance(operator, stock.MatmulLinearOperator) and operator.left_linear_op.size(-1) <= MAX_FUSED_RANK:
        return outer_product(operator.left_linear_op.to_dense(), operator.right_linear_op.to_dense().mT)
    if isinstance(operator, stock.InterpolatedLinearOperator) and operator.base_linear_op.size(-1) <= MAX_FUSED_RANK:
        base = operator.base_linear_op.to_dense()
        identity = torch.eye(base.shape[-1], dtype=base.dtype, device=base.device)
        return outer_product(
            left_interp(operator.left_interp_indices, operator.left_interp_values, base),
            left_interp(operator.right_interp_indices, operator.right_interp_values, identity),
        )
    return None

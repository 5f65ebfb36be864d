"""Operators whose solves, log-determinants and roots are accurate at every size, and whose sums stay so."""

from __future__ import annotations

from typing import Any

import torch
from linear_operator import LinearOperator, to_linear_operator
from linear_operator import settings as linear_settings
from linear_operator.operators import (
    AddedDiagLinearOperator,
    CholLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
    ZeroLinearOperator,
)
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.memoize import cached
from torch import Tensor

from .. import memory
from ..batching import as_columns, common_shape, from_the_front, same_index, with_batch
from ..solvers import direct
from ..solvers.signal import Signal, widened
from ..solvers.system import System, inv_quad_logdet
from .eager import eager


class Solve(torch.autograd.Function):
    """operator⁻¹ rhs by `system`, differentiable to any order in the right-hand side and the operator."""

    @staticmethod
    def forward(
        ctx: Any, operator: LinearOperator, system: System, accuracy: tuple[Any, ...], rhs: Tensor, *tensors: Tensor
    ) -> Tensor:
        solution = system.solve(rhs, *accuracy)
        ctx.arguments = operator, system, accuracy
        ctx.save_for_backward(solution, *tensors)
        return solution

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        solution, *tensors = ctx.saved_tensors
        rhs_slope = Solve.apply(*ctx.arguments, cotangent, *tensors)
        if not any(ctx.needs_input_grad[4:]):
            return None, None, None, rhs_slope, *[None] * len(tensors)
        return None, None, None, rhs_slope, *ctx.arguments[0]._bilinear_derivative(-rhs_slope, solution)


def differentiable_solve(operator: LinearOperator, system: System, rhs: Tensor, *accuracy: Any) -> Tensor:
    """The float64 solution. Its gradient is taken in float64 too, as it cancels many digits."""
    if torch.is_grad_enabled() and operator.requires_grad:
        wide = widened(operator)
        return Solve.apply(wide, system, accuracy, rhs, *wide.representation())
    return system.solve(rhs, *accuracy) if system.is_direct else Solve.apply(None, system, accuracy, rhs)


class ExactOperator(Signal):
    """Replaces every default of LinearOperator that approximates silently above `max_cholesky_size`."""

    def parts(self) -> tuple[Signal, Tensor]:
        """This operator as a signal plus diagonal noise."""
        return self, torch.zeros(self.shape[:-1], dtype=self.dtype, device=self.device)

    def system(self) -> System:
        return System(*self.parts())

    def _terms(self, rhs: Tensor) -> direct.Terms:
        return inv_quad_logdet(*self.parts(), rhs)

    def evaluate_kernel(self) -> LinearOperator:
        return self

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(from_the_front(index, self.shape))

    def _require_square(self, name: str, rhs: Tensor | None) -> None:
        if not self.is_square:
            raise RuntimeError(f"{name} needs a square operator, not one of shape {tuple(self.shape)}.")
        if rhs is not None and rhs.shape[max(-2, -rhs.dim())] != self.size(-1):
            raise RuntimeError(
                f"{name} got an operator of shape {tuple(self.shape)} and a right-hand side of {tuple(rhs.shape)}."
            )

    @eager
    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        self._require_square("solve", right_tensor)
        rhs = right_tensor.unsqueeze(-1) if right_tensor.dim() == 1 else right_tensor
        solution = differentiable_solve(self, self.system(), rhs, linear_settings.cg_tolerance.value())
        solution = (solution if left_tensor is None else left_tensor.double() @ solution).to(self.dtype)
        return solution.squeeze(-1) if right_tensor.dim() == 1 else solution

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        rhs = inv_quad_rhs.unsqueeze(-1) if inv_quad_rhs.dim() == 1 else inv_quad_rhs
        return (rhs * self.solve(rhs)).sum((-2, -1) if reduce_inv_quad else -2)

    @eager
    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor, Tensor]:
        self._require_square("inv_quad_logdet", inv_quad_rhs)
        if not logdet:
            if inv_quad_rhs is None:
                raise RuntimeError("Either `inv_quad_rhs` or `logdet` must be given.")
            return self.inv_quad(inv_quad_rhs, reduce_inv_quad), inv_quad_rhs.new_zeros(())
        rhs = (
            torch.empty(self.size(-1), 0, dtype=self.dtype, device=self.device)
            if inv_quad_rhs is None
            else inv_quad_rhs
        )
        rhs = rhs.unsqueeze(-1) if rhs.dim() == 1 else rhs
        if rhs.shape[:-2] == self.batch_shape:
            quadratic, log_determinant, _ = self._terms(rhs)
        else:
            columns, restore = as_columns(rhs, self.batch_shape)
            quadratic, log_determinant, _ = self._terms(columns.reshape(*self.batch_shape, *columns.shape[1:]))
            quadratic = restore(quadratic.reshape(len(columns), 1, columns.shape[-1])).squeeze(-2)
        if reduce_inv_quad and inv_quad_rhs is not None:
            quadratic = quadratic.sum(-1)
        return quadratic.to(self.dtype), log_determinant.to(self.dtype)

    @cached(name="cholesky")
    @eager
    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        signal, noise = self.parts()
        signal.check_definite()
        dtype = direct.safe_dtype(signal, noise)
        memory.require(
            self.shape,
            dtype,
            self.device,
            3,
            "A Cholesky factor",
            "Solves and log-determinants need none. If BoTorch is imported, which asks for one at any size, train "
            "inside gpytorch.settings.fast_computations(True, True, True). Draw samples at fewer points at a time.",
        )
        matrix = (self if dtype == self.dtype else self.type(dtype)).to_dense()
        jitter = linear_settings.cholesky_jitter.value(torch.float64)
        # A float32 operator's parts may be rounded, so it may take as much jitter as GPyTorch would give it.
        tries = linear_settings.cholesky_max_tries.value() + (2 if self.dtype == torch.float32 else 0)
        factor = psd_safe_cholesky(matrix, upper=upper, jitter=jitter, max_tries=tries)
        return TriangularLinearOperator(factor.to(self.dtype), upper=upper)

    def _choose_root_method(self) -> str:
        return "cholesky"

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return (
            super().root_decomposition(method) if method or not self.is_square else CholLinearOperator(self.cholesky())
        )

    def diagonalization(self, method: str | None = None) -> tuple[Tensor, LinearOperator]:
        return super().diagonalization(method or "symeig")

    def type(self, dtype: torch.dtype) -> LinearOperator:
        # The default clones every tensor first.
        converted = [
            argument.type(dtype) if argument.dtype.is_floating_point else argument for argument in self.representation()
        ]
        return self.representation_tree()(*converted)

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self + LinearOperator.add_diagonal(self, diag)._diag_tensor

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, ZeroLinearOperator) or (isinstance(other, int | float) and other == 0):
            return self
        other = to_linear_operator(
            other.expand(common_shape(self.shape, other.shape)) if torch.is_tensor(other) else other
        )
        other = other.evaluate_kernel() if hasattr(other, "kernel") else other
        return NoisyOperator(self, other) if isinstance(other, DiagLinearOperator) else self._add_operator(other)

    def _add_operator(self, other: LinearOperator) -> LinearOperator:
        return SumOperator(self, other)

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        return stored(self.to_dense() * other.to_dense())


class SumOperator(ExactOperator, SumLinearOperator):
    """A sum that could not be fused, because a term is not one of our kernels."""

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        return SumOperator(*super()._getitem(row_index, col_index, *batch_indices).linear_ops)

    def can_iterate(self) -> bool:
        return all(not isinstance(term, Signal) or term.can_iterate() for term in self.linear_ops)


def stored(matrix: Tensor) -> SumOperator:
    """A dense matrix that keeps our solver."""
    return SumOperator(DenseLinearOperator(matrix))


class NoisyOperator(ExactOperator, AddedDiagLinearOperator):
    """A covariance plus diagonal noise: what a Gaussian likelihood makes of a prior."""

    def parts(self) -> tuple[Signal, Tensor]:
        signal = self.linear_ops[0]
        return signal if isinstance(signal, Signal) else SumOperator(signal), with_batch(
            self._diag_tensor._diagonal(), self.batch_shape, 1
        )

    def check_definite(self) -> None:
        self.parts()[0].check_definite()

    def _size(self) -> torch.Size:
        return self.linear_ops[0].shape

    def to_dense(self) -> Tensor:
        signal, noise = self.parts()
        matrix = signal.to_dense().clone(memory_format=torch.contiguous_format)
        matrix.diagonal(dim1=-2, dim2=-1).add_(noise)
        return matrix

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        signal, noise = self.parts()
        if same_index(row_index, col_index) and (
            isinstance(row_index, slice) or len(row_index.unique()) == len(row_index)
        ):
            return signal._getitem(row_index, col_index, *batch_indices) + DiagLinearOperator(
                noise[batch_indices][..., row_index]
            )
        return super()._getitem(row_index, col_index, *batch_indices)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return NoisyOperator(
                self.linear_ops[0], DiagLinearOperator(self._diag_tensor._diagonal() + other._diagonal())
            )
        return self.linear_ops[0] + other + self._diag_tensor

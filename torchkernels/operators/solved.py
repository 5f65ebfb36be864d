"""Operators whose solves, log-determinants and roots are accurate at every size."""

from __future__ import annotations

from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import settings as linear_settings
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.memoize import cached
from torch import Tensor

from .. import memory, settings
from ..backends import sharing
from ..solvers import derivatives
from ..solvers.accuracy import Goal
from ..solvers.choice import STOCK_CHOLESKY_SIZE, Purpose, choose
from ..solvers.cholesky import safe_dtype
from ..solvers.covariance import Covariance
from ..solvers.interface import LogDensity, Solver
from .eager import eager

_FACTOR_MATRICES = 3  # The matrix, its copy with jitter, and the factor.


def factor_fits(operator: LinearOperator) -> bool:
    return _FACTOR_MATRICES * torch.float64.itemsize * operator.shape.numel() <= memory.budget(operator.device)


def is_iteration_asked_for() -> bool:
    return linear_settings.max_cholesky_size.value() < STOCK_CHOLESKY_SIZE


def is_always_factorised(operator: LinearOperator) -> bool:
    """Whether `max_cholesky_size` asks for its matrix, within the budget."""
    size = operator.size(-1)
    return size <= linear_settings.max_cholesky_size.value() and (size <= STOCK_CHOLESKY_SIZE or factor_fits(operator))


class SolvedOperator(Covariance):
    """Replaces every default of LinearOperator that approximates silently above `max_cholesky_size`."""

    def solver(self, missing: Tensor | None = None) -> Solver:
        """For any number of solves with today's values, as constants."""
        self._check_ranks()
        return choose(self.detach(), Purpose.SOLVING, missing)

    @eager
    def log_density(self, rhs: Tensor, missing: Tensor | None = None) -> LogDensity:
        self._require_square("A log density", rhs)
        self.check_definite()
        self._check_ranks(rhs)
        return choose(self, Purpose.TRAINING, missing).log_density(rhs)

    def _check_ranks(self, rhs: Tensor | None = None) -> None:
        if (group := settings.process_group.value()) is not None:
            sharing.require_agreement(group, noise=self.parts()[1], targets=rhs)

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
        rhs = right_tensor.unsqueeze(-1) if right_tensor.dim() == 1 else right_tensor.to_dense()
        solution = derivatives.solve(self.solver(), self, rhs, Goal.for_solve(self.dtype))
        solution = (solution if left_tensor is None else left_tensor.double() @ solution).to(self.dtype)
        return solution.squeeze(-1) if right_tensor.dim() == 1 else solution

    @eager
    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        self._require_square("inv_quad", inv_quad_rhs)
        rhs = inv_quad_rhs.unsqueeze(-1) if inv_quad_rhs.dim() == 1 else inv_quad_rhs
        energy = derivatives.explained(self.solver(), self, rhs, Goal.for_solve(self.dtype), self.dtype)
        return (energy.sum(-1) if reduce_inv_quad else energy).to(self.dtype)

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor, Tensor]:
        if not logdet:
            if inv_quad_rhs is None:
                raise RuntimeError("Either `inv_quad_rhs` or `logdet` must be given.")
            return self.inv_quad(inv_quad_rhs, reduce_inv_quad), inv_quad_rhs.new_zeros(())
        rhs = (
            torch.empty(self.size(-1), 0, dtype=self.dtype, device=self.device)
            if inv_quad_rhs is None
            else inv_quad_rhs
        )
        quadratic, log_determinant, _ = self.log_density(rhs.unsqueeze(-1) if rhs.dim() == 1 else rhs)
        if reduce_inv_quad and inv_quad_rhs is not None:
            quadratic = quadratic.sum(-1)
        return quadratic.to(self.dtype), log_determinant.to(self.dtype)

    @cached(name="cholesky")
    @eager
    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        factor = self.jittered_factor(safe_dtype(*self.parts()), self.dtype).to(self.dtype)
        return TriangularLinearOperator(factor.mT if upper else factor, upper=upper)

    def jittered_factor(self, dtype: torch.dtype, model_dtype: torch.dtype) -> Tensor:
        """The lower Cholesky factor, computed in `dtype`."""
        self.check_definite()
        alternative = "Solves, log densities and samples need none."
        memory.require(self.shape, dtype, self.device, _FACTOR_MATRICES, "A Cholesky factor", alternative)
        matrix = (self if dtype == self.dtype else self.type(dtype)).to_dense()
        jitter = linear_settings.cholesky_jitter.value(torch.float64)
        # A float32 operator's parts may be rounded, so it may take as much jitter as GPyTorch would give it.
        tries = linear_settings.cholesky_max_tries.value() + (2 if model_dtype == torch.float32 else 0)
        return psd_safe_cholesky(matrix, jitter=jitter, max_tries=tries)

    def _choose_root_method(self) -> str:
        # `cat_rows` needs a root and an inverse root of one kind, so both follow a diagonalisation that was asked for.
        method = super()._choose_root_method()
        return "cholesky" if method == "lanczos" else method

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        # The default would answer a failed factorisation by clamping eigenvalues.
        if method is None and self.is_square and self._choose_root_method() == "cholesky":
            return CholLinearOperator(self.cholesky())
        return super().root_decomposition(method)

    def diagonalization(self, method: str | None = None) -> tuple[Tensor, LinearOperator]:
        return super().diagonalization(method or "symeig")

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Any, ...]:
        """By autograd through a product. Unlike the default, the result is differentiable in turn."""
        higher_order, given = torch.is_grad_enabled(), self.representation()
        with torch.enable_grad():
            # Aliases, since one tensor may stand in two places, or be computed from another.
            tensors = [tensor.view_as(tensor) for tensor in given]
            wanted = [tensor for tensor in tensors if tensor.requires_grad]
            product = self.representation_tree()(*tensors)._matmul(right_vecs)
            if product.shape != left_vecs.shape:
                product, left_vecs = torch.broadcast_tensors(product, left_vecs)
        slopes = iter(
            torch.autograd.grad(product, wanted, left_vecs, create_graph=higher_order, allow_unused=True)
            if wanted
            else ()
        )
        return tuple(next(slopes) if tensor.requires_grad else None for tensor in tensors)

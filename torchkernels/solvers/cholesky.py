"""Factorises the dense matrix."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import memory
from ..backends.pairwise import exact_matmul
from ..private import as_constants, is_symbolic
from .accuracy import (
    LOSS_ROUNDING,
    LOSS_TOLERANCE,
    Goal,
    ill_conditioned,
    indefinite,
    loss_resolution,
    loss_rounding,
    require_finite,
)
from .covariance import Covariance, widened
from .interface import Answer, LogDensity, Solver

_ALWAYS_WIDE = 128  # Below this size float64 costs less than finding out whether it is needed.
_WIDE_ENTRIES = 2**19  # A training step on a batch of such matrices, with more entries than this, repays it.
_HUGE_PAGE_BYTES = 2**22  # From here on NumPy asks for huge pages, which fill in a fraction of the time.
_MIN_NOISE = 3e-5  # Times the covariance's variance and √n: rounding to float32 then moves no eigenvalue by 1%.


class Cholesky(Solver):
    """A = covariance + diag(noise). `recompute` factorises again in the backward pass, and so keeps no matrix."""

    def __init__(self, covariance: Covariance, noise: Tensor, recompute: bool = False) -> None:
        self.covariance, self.noise, self.recompute = covariance, noise, recompute
        self.batch_shape = covariance.batch_shape

    @cached_property
    @torch.no_grad()
    def factor(self) -> Tensor:
        alternative = "Outside torch.func, traces and vectorised Jacobians, solves need none."
        memory.require(self.covariance.shape, torch.float64, self.noise.device, 1, "A Cholesky factor", alternative)
        with as_constants(self.noise, *self.covariance.representation()):
            return factorise(widened(self.covariance).to_dense(), self.noise.double(), overwrite=not is_symbolic())

    def make_direct(self) -> None:
        _ = self.factor

    def _whitened(self, rhs: Tensor) -> Tensor:
        return half_solve(self.factor, rhs)

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        half = half_solve(self.factor, rhs)
        return Answer(torch.linalg.solve_triangular(self.factor.mT, half, upper=True), half.square().sum(-2))

    def _log_density(self, rhs: Tensor) -> LogDensity:
        if is_symbolic():
            return _from_factor(factorise(widened(self.covariance).to_dense(), self.noise.double()), rhs)
        for dtype in dict.fromkeys([safe_dtype(self.covariance, self.noise, _WIDE_ENTRIES), torch.float64]):
            *found, rounding = (
                checkpoint(self._attempt, rhs, dtype, use_reentrant=False)
                if self.recompute
                else self._attempt(rhs, dtype)
            )
            # A failed factorisation gives NaN here.
            if rounding.item() <= (LOSS_ROUNDING if dtype == torch.float32 else LOSS_TOLERANCE):
                return LogDensity(*[part.double() for part in found])
        with torch.no_grad():
            require_finite(covariance=self.covariance.to_dense(), noise=self.noise, **{"right-hand side": rhs})
        raise ill_conditioned("the loss") if rounding.isfinite() else indefinite("its Cholesky factorisation failed")

    def _attempt(self, rhs: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        matrix = (self.covariance if self.covariance.dtype == dtype else self.covariance.type(dtype)).to_dense()
        return _CholeskyDensity.apply(matrix, self.noise.to(dtype), rhs.to(dtype))


def safe_dtype(covariance: Covariance, noise: Tensor, wide_entries: float = math.inf) -> torch.dtype:
    """float32 only where rounding the matrix cannot change its factorisation."""
    size = covariance.size(-1)
    small = size <= _ALWAYS_WIDE and covariance.shape.numel() <= wide_entries
    if covariance.dtype == torch.float64 or small or is_symbolic():
        return torch.float64
    with torch.no_grad():
        safe = (noise.amin(-1) >= covariance.diagonal().amax(-1) * (_MIN_NOISE * size**0.5)).all()
    return torch.float32 if safe else torch.float64


def _room_for(matrix: Tensor) -> Tensor:
    """Uninitialised, contiguous memory of its shape."""
    if matrix.is_cpu and matrix.nbytes >= _HUGE_PAGE_BYTES:
        return memory.empty_on_cpu(matrix.shape, matrix.dtype)
    return matrix.new_empty(matrix.shape)


def _try_to_factorise(matrix: Tensor, variances: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    """The lower factor of `matrix` with `variances` on its diagonal, and its own diagonal, with NaN if it failed."""
    if overwrite:
        matrix = matrix.contiguous()
        matrix.diagonal(dim1=-2, dim2=-1).copy_(variances)
        info = torch.empty(matrix.shape[:-2], dtype=torch.int32, device=matrix.device)
        # The transpose is in LAPACK's layout, and so is factorised where it lies.
        factor, info = torch.linalg.cholesky_ex(matrix.mT, out=(matrix.mT, info))
    else:
        factor, info = torch.linalg.cholesky_ex(matrix.diagonal_scatter(variances, dim1=-2, dim2=-1))
    return factor, factor.detach().diagonal(dim1=-2, dim2=-1).masked_fill(info.unsqueeze(-1) != 0, torch.nan)


def factorise(matrix: Tensor, noise: Tensor, overwrite: bool = False) -> Tensor:
    """The lower factor of matrix + diag(noise). `overwrite` reuses the matrix's memory, and bypasses autograd."""
    variances = matrix.diagonal(dim1=-2, dim2=-1) + noise
    factor, pivots = _try_to_factorise(matrix, variances, overwrite)
    if not is_symbolic() and not pivots.isfinite().all():
        require_finite(covariance=variances)
        raise indefinite("its Cholesky factorisation failed")
    return factor


def half_solve(factor: Tensor, rhs: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, rhs, upper=False)


def solve(factor: Tensor, rhs: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor.mT, half_solve(factor, rhs), upper=True)


def _inverse(factor: Tensor) -> Tensor:
    """Of factor @ factorᵀ. It may take the memory of the `factor`."""
    if factor.is_cpu or factor.shape[:-2].numel() == 1:
        return torch.cholesky_inverse(factor, out=factor).mT
    # cuSOLVER inverts one member after another, where cuBLAS takes the batch at once.
    root = half_solve(factor, torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device))
    return exact_matmul(root.mT, root)


def _from_factor(factor: Tensor, rhs: Tensor) -> LogDensity:
    solution = solve(factor, rhs)
    logdet = 2 * factor.diagonal(dim1=-2, dim2=-1).double().log().sum(-1)
    return LogDensity((rhs * solution).sum(-2), logdet, solution.detach())


class _CholeskyDensity(torch.autograd.Function):
    """The terms of `LogDensity`, and the largest error that rounding may have left in the loss.

    Its gradient takes one inverse, a third of the work of differentiating through the factorisation.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, noise: Tensor, rhs: Tensor) -> tuple[Tensor, ...]:
        variances = matrix.diagonal(dim1=-2, dim2=-1) + noise
        factor, pivots = _try_to_factorise(_room_for(matrix).copy_(matrix), variances, True)
        found = _from_factor(factor, rhs)
        # A pivot's inverse stands to the log-determinant as a solution does to the quadratic term.
        rounding = loss_rounding(variances, torch.cat([found.solution, pivots.reciprocal()[..., None]], -1), rhs.dtype)
        rounding[..., :-1].sub_(loss_resolution(found.quadratic, rhs.shape[-2]))
        worst = rounding.max() if pivots.numel() else rounding.new_zeros(())
        ctx.mark_non_differentiable(found.solution, worst)
        ctx.has_factor = True
        ctx.save_for_backward(matrix, noise, rhs, factor, found.solution)
        return *found, worst

    @staticmethod
    def backward(ctx: Any, by_quadratic: Tensor, by_logdet: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        matrix, noise, rhs, factor, solution = ctx.saved_tensors
        if torch.is_grad_enabled() or not ctx.has_factor:
            factor = factorise(matrix, noise)
            solution = solve(factor, rhs)
        weighted = solution * by_quadratic.unsqueeze(-2)
        by_logdet = by_logdet.to(factor.dtype)[..., None, None]
        if rhs.shape[-1] != 1 or torch.is_grad_enabled() or is_symbolic(by_quadratic, by_logdet):
            add = torch.addcmul if is_symbolic(by_quadratic, by_logdet) else Tensor.addcmul_
            matrix_slope = add(exact_matmul(-weighted, solution.mT), torch.cholesky_inverse(factor).mT, by_logdet)
        else:
            # The factor becomes the inverse and then the gradient, where it lies. A further pass factorises again.
            ctx.has_factor = False
            matrix_slope = _inverse(factor.data).mul_(by_logdet).addcmul_(weighted, solution.mT, value=-1)
        return matrix_slope, matrix_slope.diagonal(dim1=-2, dim2=-1), 2 * weighted

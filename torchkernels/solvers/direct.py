"""Exact methods: Cholesky on the dense matrix, and Woodbury's identity for low rank."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.elementwise import transforms_active
from ..backends.pairwise import exact_matmul
from ..errors import SolverError
from .signal import Signal

_ALWAYS_WIDE = 128  # Below this size float64 costs less than finding out whether it is needed.
_MIN_NOISE = 3e-5  # Times the signal's variance and √n: rounding to float32 then moves no eigenvalue by 1%.


def indefinite(cause: str) -> SolverError:
    return SolverError(
        f"The covariance plus its noise is not positive definite: {cause}. Either the kernel is "
        "indefinite (see kernel.is_positive_definite), or the noise is too small for near-duplicate points: "
        "use a valid kernel, or raise the lower bound of the noise."
    )


def require_finite(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(
                f"The {name} contains NaN or infinity. Check the inputs, the targets and the hyperparameters."
            )


def safe_dtype(signal: Signal, noise: Tensor) -> torch.dtype:
    """float32 only where rounding the matrix cannot change its factorisation."""
    size = signal.size(-1)
    if signal.dtype == torch.float64 or size <= _ALWAYS_WIDE or transforms_active():
        return torch.float64
    with torch.no_grad():
        safe = (noise.amin(-1) >= signal.diagonal().amax(-1) * (_MIN_NOISE * size**0.5)).all()
    return torch.float32 if safe else torch.float64


def cholesky(matrix: Tensor, noise: Tensor, overwrite: bool = False) -> Tensor:
    """The lower factor of matrix + diag(noise). `overwrite` reuses the matrix's memory, and bypasses autograd."""
    variances = matrix.diagonal(dim1=-2, dim2=-1) + noise
    if overwrite:
        matrix.diagonal(dim1=-2, dim2=-1).copy_(variances)
        info = torch.empty(matrix.shape[:-2], dtype=torch.int32, device=matrix.device)
        # The transpose is in LAPACK's layout, and so is factorised where it lies.
        factor, info = torch.linalg.cholesky_ex(matrix.mT, out=(matrix.mT, info))
    else:
        factor, info = torch.linalg.cholesky_ex(matrix.diagonal_scatter(variances, dim1=-2, dim2=-1))
    # Not every library reports NaN as a failure.
    if not transforms_active() and (info + (factor.diagonal(dim1=-2, dim2=-1) * 0).sum(-1)).any():
        require_finite(covariance=variances)
        raise indefinite("its Cholesky factorisation failed")
    return factor


def half_solve(factor: Tensor, rhs: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, rhs, upper=False)


def solve(factor: Tensor, rhs: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor.mT, half_solve(factor, rhs), upper=True)


class Terms(NamedTuple):
    """What a Gaussian log density needs of A and a right-hand side b."""

    quadratic: Tensor
    """diag(bᵀ A⁻¹ b)."""
    logdet: Tensor
    solution: Tensor
    """A⁻¹ b, a constant to autograd."""


def _terms(factor: Tensor, rhs: Tensor) -> Terms:
    solution = solve(factor, rhs)
    return Terms((rhs * solution).sum(-2), 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1), solution.detach())


def cholesky_terms(matrix: Tensor, noise: Tensor, rhs: Tensor) -> Terms:
    """The terms for A = matrix + diag(noise)."""
    if transforms_active():
        return _terms(cholesky(matrix, noise), rhs)
    return Terms(*_CholeskyTerms.apply(matrix, noise, rhs))


class _CholeskyTerms(torch.autograd.Function):
    """Its gradient takes one inverse, a third of the work of differentiating through the factorisation."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, noise: Tensor, rhs: Tensor) -> tuple[Tensor, ...]:
        factor = cholesky(matrix.clone(memory_format=torch.contiguous_format), noise, overwrite=True)
        terms = _terms(factor, rhs)
        ctx.mark_non_differentiable(terms.solution)
        ctx.save_for_backward(matrix, noise, rhs, factor, terms.solution)
        return tuple(terms)

    @staticmethod
    def backward(ctx: Any, in_quadratic: Tensor, in_logdet: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        matrix, noise, rhs, factor, solution = ctx.saved_tensors
        if torch.is_grad_enabled():
            factor = cholesky(matrix, noise)
            solution = solve(factor, rhs)
        weighted = solution * in_quadratic.unsqueeze(-2)
        outer = -weighted * solution.mT if rhs.shape[-1] == 1 else exact_matmul(-weighted, solution.mT)
        in_matrix = outer.addcmul_(torch.cholesky_inverse(factor).mT, in_logdet[..., None, None])
        return in_matrix, in_matrix.diagonal(dim1=-2, dim2=-1), 2 * weighted


class Woodbury:
    """(features · scales) @ featuresᵀ + diag(noise), in time linear in the number of points. Differentiable."""

    def __init__(self, features: Tensor, scales: Tensor, noise: Tensor) -> None:
        self.noise, self.scales = noise.double().unsqueeze(-1), scales.mT
        self.weighted = features / self.noise
        identity = torch.eye(features.shape[-1], dtype=features.dtype, device=features.device)
        # Not symmetrised, since the root of a scale that is 0 has no gradient.
        self.core = identity + self.scales * (features.mT @ self.weighted)

    def solve(self, rhs: Tensor) -> Tensor:
        return rhs / self.noise - self.weighted @ torch.linalg.solve(self.core, self.scales * (self.weighted.mT @ rhs))

    def posterior_scales(self) -> Tensor:
        """The matrix that takes the place of diag(scales) once the observations are known."""
        return torch.linalg.solve(self.core, torch.diag_embed(self.scales.squeeze(-1)))

    def terms(self, rhs: Tensor) -> Terms:
        solution = self.solve(rhs.double())
        return Terms((rhs * solution).sum(-2), self.noise.log().sum((-2, -1)) + self.core.logdet(), solution.detach())

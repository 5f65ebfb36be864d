"""Woodbury's identity, for a covariance of few features, in time linear in the number of points."""

import torch
from torch import Tensor

from ..private import is_symbolic
from .accuracy import EPSILON, MEAN_TOLERANCE, Goal, ill_conditioned, indefinite, require_finite
from .covariance import Features
from .interface import Answer, FeaturePosterior, LogDensity, Solver


class LowRank(Solver):
    """A = (features · scales) @ featuresᵀ + diag(noise). Differentiable to any order, also where a scale is 0.

    Raw features, such as calendar years beside a constant, are nearly parallel, and their Gram matrix loses twice the
    digits that they do. So they are first made nearly orthonormal by a `basis`, which is a constant to autograd: every
    result is the same in any basis. With U and V the whitened features with and without their scales,
    A⁻¹ is the whitened I − U (I + VᵀU)⁻¹ Vᵀ, and `core` is I + VᵀU in that basis.
    """

    def __init__(self, features: Features, noise: Tensor) -> None:
        self.batch_shape, self.whitening = noise.shape[:-1], noise.double().rsqrt().unsqueeze(-1)
        whitened, scales = features.rows * self.whitening, features.scales
        units, self.basis = _orthonormal_basis(whitened.detach(), scales.detach())
        self.ratios = (scales / units.square()).mT
        self.to_right = units.mT * self.basis
        self.to_left = self.ratios * self.to_right
        self.left, self.right = whitened @ self.to_left, whitened @ self.to_right
        self.core = self.basis.mT @ self.basis + self.right.mT @ self.left
        if not is_symbolic():
            self._check(whitened.detach())

    @torch.no_grad()
    def _check(self, whitened: Tensor) -> None:
        # Changing the basis cancels this many digits of the features, which then reach every result.
        cancellation = (torch.linalg.vector_norm(whitened, dim=-2, keepdim=True) @ self.to_right.abs()).amax(-1)
        definite = torch.linalg.slogdet(self.core).sign > 0
        if not (definite & (cancellation[..., 0] * EPSILON < MEAN_TOLERANCE / 10)).all():
            require_finite(covariance=self.core)
            raise ill_conditioned("its features' weights") if definite.all() else indefinite("a scale is negative")

    def _project(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened residual of the features' best fit to `rhs`, and that fit's coefficients."""
        residual = rhs * self.whitening
        coefficients = torch.linalg.solve(self.core, self.right.mT @ residual)
        return residual - self.left @ coefficients, coefficients

    def _answer(self, rhs: Tensor, goal: Goal | None = None) -> Answer:
        residual, coefficients = self._project(rhs)
        # As a sum of squares, the energy cancels nothing.
        energy = residual.square().sum(-2) + (self.ratios * (self.basis @ coefficients).square()).sum(-2)
        # Rounding leaves some of the features in the residual, which the covariance would magnify.
        excess = self.right.mT @ residual - self.basis.mT @ (self.basis @ coefficients)
        return Answer((residual - self.left @ torch.linalg.solve(self.core, excess)) * self.whitening, energy)

    def _log_density(self, rhs: Tensor) -> LogDensity:
        solution, energy = self._answer(rhs)
        volumes = self.basis.diagonal(dim1=-2, dim2=-1).log().sum(-1) + self.whitening.log().sum((-2, -1))
        return LogDensity(energy, self.core.logdet() - 2 * volumes, solution.detach())

    def feature_posterior(self, residuals: Tensor) -> FeaturePosterior:
        left = torch.linalg.solve(self.core, self.to_left, left=False)
        return FeaturePosterior(self.to_left @ self._project(residuals.double())[1], left, self.to_right)


def _orthonormal_basis(whitened: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's unit, √|scale| unless that is 0, and R⁻¹, where RᵀR ≈ I + the Gram matrix in those units."""
    gram = whitened.mT @ whitened
    norms = gram.diagonal(dim1=-2, dim2=-1).unsqueeze(-2)
    units = torch.where(scales != 0, scales.abs(), 1 / (1 + norms)).sqrt()
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    # The shift covers the Gram matrix's rounding (Fukaya et al., 2020: shifted Cholesky QR).
    shift = EPSILON * gram.shape[-1] * whitened.shape[-2] ** 0.5 * norms * units.square()
    root = torch.linalg.cholesky_ex(units.mT * gram * units + identity * (1 + shift), upper=True).L
    return units, torch.linalg.solve_triangular(root, identity, upper=True)

"""Solves with Φ Φᵀ + diag(noise) by Woodbury's identity, where the features Φ = K L⁻ᵀ are never stored."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..private import as_constants, is_symbolic
from . import cholesky
from .accuracy import Goal, require_finite
from .interface import Answer, FeaturePosterior, LogDensity, Solver
from .streaming import solve_root


class Inducing(Solver):
    """`covariance` is an `InducedOperator`. With W the noise's inverse, the core is I + ΦᵀWΦ."""

    def __init__(self, covariance: Any, noise: Tensor) -> None:
        self.covariance, self.noise, self.batch_shape = covariance, noise, covariance.batch_shape
        self.precisions = noise.double().reciprocal().unsqueeze(-1)

    def _core(self) -> tuple[Tensor, Tensor]:
        """As a matrix plus a diagonal."""
        gram = self.covariance.gram(self.noise)
        return gram, gram.new_ones(gram.shape[:-1])

    @cached_property
    def factor(self) -> Tensor:
        with as_constants(self.noise, *self.covariance.representation()):
            return cholesky.factorise(*self._core())

    def make_direct(self) -> None:
        _ = self.factor

    def _solution(self, rhs: Tensor, coefficients: Tensor) -> Tensor:
        return self.precisions * (rhs - self.covariance.combined(coefficients))

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        coefficients = cholesky.solve(self.factor, self.covariance.projected(self.precisions * rhs))
        solution = self._solution(rhs, coefficients)
        # As a sum of squares, the energy cancels nothing.
        return Answer(solution, (solution.square() / self.precisions).sum(-2) + coefficients.square().sum(-2))

    def _log_density(self, rhs: Tensor) -> LogDensity:
        if not is_symbolic():
            require_finite(**{"right-hand side": rhs})
        weighted = self.precisions * rhs
        explained, logdet, coefficients = self.covariance.core_density(
            *self._core(), self.covariance.projected(weighted)
        )
        with torch.no_grad():
            solution = self._solution(rhs, coefficients)
        return LogDensity((weighted * rhs).sum(-2) - explained, logdet - self.precisions.log().sum((-2, -1)), solution)

    @cached_property
    def posterior_root(self) -> Tensor:
        """With it in L's place, Φ Φᵀ is the posterior's covariance."""
        return self.covariance.root @ self.factor

    def feature_posterior(self, residuals: Tensor) -> FeaturePosterior:
        """Its features are covariances with the inducing points."""
        root = self.posterior_root
        half = solve_root(self.factor, self.covariance.projected(self.precisions * residuals))
        inverse = solve_root(root, torch.eye(root.shape[-1]).to(root), transposed=True)
        return FeaturePosterior(solve_root(root, half, transposed=True), inverse, inverse)

"""Serves the observed part of a matrix with a solver that knows nothing of missing targets."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .accuracy import Goal
from .covariance import Covariance
from .interface import Answer, FeaturePosterior, LogDensity, Solver

UNOBSERVED = 2.0**100
"""The noise of a missing target. It changes no result in float64, and float32 can hold it."""


class Observed(Solver):
    """Solves with the rows and columns of covariance + diag(noise) that are not `missing`. Solutions are 0 elsewhere.

    Rows that every member misses are dropped. The others, and those of independent tasks, get an `UNOBSERVED` noise,
    which keeps the batch's shape.
    """

    def __init__(
        self, covariance: Covariance, noise: Tensor, missing: Tensor, make: Callable[[Covariance, Tensor], Solver]
    ) -> None:
        self.size, self.kept = noise.shape[-1], None
        everywhere = missing.reshape(-1, self.size).all(0)
        if everywhere.any() and not everywhere.all() and covariance.independent_tasks() is None:
            self.kept = kept = (~everywhere).nonzero()[:, 0]
            covariance = covariance._getitem(kept, kept, *[slice(None)] * len(covariance.batch_shape))
            noise, missing = noise[..., kept], missing[..., kept]
        if missing.any():
            noise = noise.where(~missing, UNOBSERVED)
            if noise.shape[:-1] != covariance.batch_shape:
                covariance = covariance._expand_batch(noise.shape[:-1])
        else:
            missing = missing.reshape(-1, missing.shape[-1])[0]
        self.missing, self.inner = missing.unsqueeze(-1), make(covariance, noise)
        self.batch_shape = self.inner.batch_shape

    @property
    def is_direct(self) -> bool:  # type: ignore[override]
        return self.inner.is_direct

    def make_direct(self) -> None:
        self.inner.make_direct()

    def _observed(self, rhs: Tensor) -> Tensor:
        return (rhs if self.kept is None else rhs[..., self.kept, :]).where(~self.missing, 0)

    def _in_place(self, solution: Tensor) -> Tensor:
        solution = solution.where(~self.missing, 0)
        if self.kept is None:
            return solution
        return solution.new_zeros(*solution.shape[:-2], self.size, solution.shape[-1]).index_copy(
            -2, self.kept, solution
        )

    def _log_density(self, rhs: Tensor) -> LogDensity:
        quadratic, logdet, solution = self.inner.log_density(self._observed(rhs))
        unobserved = self.missing.sum((-2, -1), dtype=torch.float64) * math.log(UNOBSERVED)
        return LogDensity(quadratic, logdet - unobserved, self._in_place(solution))

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        solution, energy = self.inner.answer(self._observed(rhs), goal)
        return Answer(self._in_place(solution), energy)

    def _explained(self, rhs: Tensor, goal: Goal) -> Tensor:
        return self.inner.explained(self._observed(rhs), goal)

    def _whitened(self, rhs: Tensor) -> Tensor | None:
        return self.inner.whitened(self._observed(rhs))

    def explained_nearby(self, cross: Covariance | None, goal: Goal) -> Tensor | None:
        if self.kept is not None and cross is not None:
            cross = cross._getitem(slice(None), self.kept, *[slice(None)] * len(cross.batch_shape))
        found = self.inner.explained_nearby(cross, goal)
        return found if found is None or cross is not None else self._in_place(found.unsqueeze(-1)).squeeze(-1)

    def feature_posterior(self, residuals: Tensor) -> FeaturePosterior | None:
        return self.inner.feature_posterior(self._observed(residuals))

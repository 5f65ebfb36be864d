"""What every method of solving offers."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..batching import as_columns
from .accuracy import Goal
from .covariance import Covariance


class LogDensity(NamedTuple):
    """What a Gaussian log density needs of A and a right-hand side b."""

    quadratic: Tensor
    """diag(bᵀA⁻¹b)."""
    logdet: Tensor
    solution: Tensor
    """A⁻¹b, a constant to autograd."""


class Answer(NamedTuple):
    solution: Tensor
    energy: Tensor
    """diag(bᵀA⁻¹b). Its error is of second order in the solution's."""


class FeaturePosterior(NamedTuple):
    """At test features Φ, the mean is Φ @ weights and the covariance (Φ @ left) @ (Φ @ right)ᵀ."""

    weights: Tensor
    left: Tensor
    right: Tensor


class Solver:
    """Solves with a batch of positive definite matrices A.

    The public methods take right-hand sides (..., n, columns) that broadcast against the batch. Subclasses write the
    private ones, which get float64 of the solver's own batch shape. Only `log_density` is differentiable in A:
    `derivatives` adds that to the others.
    """

    batch_shape: torch.Size
    is_direct: bool = True
    """Whether its answers are plain torch operations on the right-hand side."""

    def log_density(self, rhs: Tensor) -> LogDensity:
        columns, restore = self._fold(rhs)
        quadratic, logdet, solution = self._log_density(columns)
        if restore is _unchanged:
            return LogDensity(quadratic, logdet, solution)
        return LogDensity(_per_column(restore, quadratic), logdet, restore(solution))

    def answer(self, rhs: Tensor, goal: Goal) -> Answer:
        columns, restore = self._fold(rhs)
        solution, energy = self._answer(columns, self._fold_goal(goal, rhs))
        return Answer(restore(solution), _per_column(restore, energy))

    def explained(self, rhs: Tensor, goal: Goal) -> Tensor:
        """The energies alone: the variances that the observations explain."""
        columns, restore = self._fold(rhs)
        return _per_column(restore, self._explained(columns, self._fold_goal(goal, rhs)))

    def whitened(self, rhs: Tensor) -> Tensor | None:
        """H with HᵀH = rhsᵀA⁻¹rhs, if the method has a root of A."""
        columns, restore = self._fold(rhs)
        half = self._whitened(columns)
        return None if half is None else restore(half)

    def explained_nearby(self, cross: Covariance | None, goal: Goal) -> Tensor | None:
        """The energies of the rows of `cross`, or of the identity, as far as they can be had without forming those.

        The others are NaN. Without a `goal.prior`, `goal.tolerance` bounds what a basis leaves of an energy.
        """
        return None

    def feature_posterior(self, residuals: Tensor) -> FeaturePosterior | None:
        """For a covariance of low rank, the posterior of its features' weights, which loses no digits."""
        return None

    def make_direct(self) -> None:
        """Switches to a method that is direct, whatever that costs."""

    def _log_density(self, rhs: Tensor) -> LogDensity:
        raise NotImplementedError

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        raise NotImplementedError

    def _explained(self, rhs: Tensor, goal: Goal) -> Tensor:
        half = self._whitened(rhs)
        return self._answer(rhs, goal).energy if half is None else half.square().sum(-2)

    def _whitened(self, rhs: Tensor) -> Tensor | None:
        return None

    def _fold(self, rhs: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        if rhs.shape[:-2] == self.batch_shape:
            return rhs.double(), _unchanged
        columns, restore = as_columns(rhs.double(), self.batch_shape)
        return (
            columns.reshape(*self.batch_shape, *columns.shape[1:]),
            lambda result: restore(result.reshape(len(columns), *result.shape[-2:])),
        )

    def _fold_goal(self, goal: Goal, rhs: Tensor) -> Goal:
        if goal.prior is None or self.is_direct:
            return goal
        prior = torch.broadcast_tensors(goal.prior.unsqueeze(-2), rhs[..., :1, :])[0]
        return replace(goal, prior=self._fold(prior)[0].squeeze(-2))


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _per_column(restore: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    return values if restore is _unchanged else restore(values.unsqueeze(-2)).squeeze(-2)

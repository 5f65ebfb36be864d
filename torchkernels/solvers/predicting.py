"""The iterative solver for predictions, which takes variances from near observations where that is quicker."""

from functools import cached_property

import torch
from torch import Tensor

from . import maps
from .accuracy import Goal
from .conjugate_gradients import Unconverged
from .covariance import Covariance
from .iterative import MISJUDGEMENT, Iterative
from .local import LocalVariances


class Predicting(Iterative):
    """For one matrix, not a batch."""

    rebuilt = (*Iterative.rebuilt, "draws", "_local")

    @cached_property
    def draws(self) -> maps.Draws:
        return maps.draw(self)

    @cached_property
    def _local(self) -> LocalVariances:
        return LocalVariances(self.wide_covariance, self.noise, self.preconditioner.rank)

    @torch.no_grad()
    def explained_nearby(self, cross: Covariance | None, goal: Goal) -> Tensor | None:
        if cross is not None and cross.batch_shape:
            return None
        count = self.size if cross is None else cross.size(-2)
        if "draws" not in vars(self) and self._quickest_seconds(count) < maps.SOLVES * self.seconds(maps.DRAWS):
            return None
        if (positions := maps.spatial_positions(self.covariance, cross)) is None:
            return None
        try:
            draws = self.draws
        except Unconverged:  # Solves need fewer iterations.
            return None
        return maps.explained_nearby(self, draws, cross, positions, goal, self._quickest_seconds)

    def _quickest_seconds(self, count: int) -> float:
        """Of a full solve for so many columns, by iterating or by Cholesky."""
        return min(self._time_left(count), self.seconds(count))

    @torch.no_grad()
    def _explained(self, rhs: Tensor, goal: Goal) -> Tensor:
        count = rhs.shape[-1]
        if goal.prior is None or not count:
            return self._answer(rhs, goal).energy

        def check(columns: Tensor, solution: Tensor, residual: Tensor) -> Tensor:
            own = goal.of_columns(columns)
            energy, error, residual_excess = self._judge(rhs[..., columns], solution, residual, own)
            return energy.where((error <= own.allowed(energy)) & (residual_excess <= 1), torch.nan)

        upcoming = count * goal.repeats
        otherwise = min(self._time_left(upcoming) / upcoming, self.seconds(count) / count)
        explained = self._local.explained(rhs, check, otherwise / MISJUDGEMENT)
        rest = explained.isnan().nonzero()[:, 0]
        if len(rest) == count:
            return self._answer(rhs, goal).energy
        if len(rest):
            explained[rest] = self._answer(rhs[..., rest], goal.of_columns(rest)).energy
        return explained

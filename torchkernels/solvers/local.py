"""Finds a predictive variance from the observations that covary most with its point, and checks it against them all.

On spatial data a few hundred observations screen off the rest. The check then visits n entries for each of them,
where every step of an iterative solve visits n².
"""

import torch
from torch import Tensor

from . import direct
from .costs import costs
from .iterative import Iterative

VARIANCE_TOLERANCE = 2e-3
_FIRST_COUNT = 128
_TRIAL_COLUMNS = 4


def variance_goal(prior: Tensor, explained: Tensor) -> Tensor:
    """The error allowed in the variance that is left of `prior`."""
    return VARIANCE_TOLERANCE * (prior - explained).maximum(1e-10 * prior)


class LocalVariances:
    """`count` is the fewest observations that have not failed most points, and `proven` says that they served most."""

    def __init__(self, solver: Iterative, most: int) -> None:
        self.solver, self.most, self.count, self.proven = solver, most, _FIRST_COUNT, False

    def explained(self, rhs: Tensor, prior: Tensor, residual_tolerance: float, affordable: float) -> Tensor:
        """diag(rhsᵀ A⁻¹ rhs), and NaN for the columns that would take over `affordable` seconds each."""
        explained, count = rhs.new_full(rhs.shape[1:], torch.nan), self.count
        while count <= self.most and self._seconds(count, rhs.shape[1]) <= affordable:
            pending = explained.isnan().nonzero()[: None if self.proven else _TRIAL_COLUMNS, 0]
            if not len(pending):
                break
            found = explained[pending] = self._attempt(rhs[:, pending], prior[pending], residual_tolerance, count)
            if count == self.count:
                was_trial, self.proven = not self.proven, 2 * int(found.isnan().sum()) <= len(pending)
                if not self.proven:
                    self.count *= 2
                elif was_trial:
                    continue
            count *= 2
        return explained

    def _seconds(self, count: int, columns: int) -> float:
        solver, cost = self.solver, costs(self.solver.noise.device)
        checking = cost.vector_seconds(solver.size, len(solver.preconditioner.factor), columns) / columns
        entries = count * (solver.size + count) * cost.entry_seconds(solver.wide_signal, 1)
        return 3 * cost.iteration + cost.cholesky_seconds(count) + entries + checking

    def _attempt(self, rhs: Tensor, prior: Tensor, residual_tolerance: float, count: int) -> Tensor:
        signal, noise = self.solver.wide_signal, self.solver.noise
        solutions, residuals = rhs.new_zeros(rhs.shape[::-1]), rhs.mT.clone(memory_format=torch.contiguous_format)
        for solution, residual in zip(solutions, residuals, strict=True):
            near = residual.abs().topk(count, sorted=False).indices
            matrix = signal._getitem(near, near).to_dense() + torch.diag(noise[near])
            # A factorisation that fails gives weights that fail the check.
            weights = direct.solve(torch.linalg.cholesky_ex(matrix).L, residual[near, None])
            solution[near] = weights[:, 0]
            residual -= signal._getitem(slice(None), near)._matmul(weights)[:, 0].addcmul_(noise, solution)
        energy, error, plain_excess = self.solver.judge(rhs, solutions.mT, residuals.mT, residual_tolerance)
        return energy.where((error <= variance_goal(prior, energy)) & (plain_excess <= 1), torch.nan)

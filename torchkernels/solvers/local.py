"""Finds a predictive variance from the observations that covary most with its point, and checks it against them all.

On spatial data a few hundred observations screen off the rest. The check then visits n entries for each of them,
where every step of an iterative solve visits n².
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import memory
from . import cholesky
from .costs import costs
from .covariance import Covariance

_FIRST_COUNT = 128  # The fewest observations that served most points on the terrain.
_TRIAL_COLUMNS = 4
_BYTES_PER_ENTRY = 32  # A neighbourhood's matrix, its sum with the noise, and its factor.

Check = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(columns, solutions, residuals) -> their energies, or NaN for those that miss the goal."""


class LocalVariances:
    """`count` is the fewest observations that have not failed most points, and `proven` says that they served most."""

    def __init__(self, covariance: Covariance, noise: Tensor, rank: int) -> None:
        self.covariance, self.noise, self.rank = covariance, noise, rank
        self.count, self.proven = _FIRST_COUNT, False
        self.most = min(len(noise) // 4, math.isqrt(memory.budget(noise.device) // _BYTES_PER_ENTRY))
        if covariance.positions() is None:
            self.most = 0

    def explained(self, rhs: Tensor, check: Check, affordable: float) -> Tensor:
        """diag(rhsᵀ A⁻¹ rhs), and NaN for the columns that would take over `affordable` seconds each."""
        explained, count = rhs.new_full(rhs.shape[1:], torch.nan), self.count
        if self.most:
            explained[~rhs.any(0)] = 0
        while count <= self.most and self._seconds(count, rhs.shape[1]) <= affordable:
            pending = explained.isnan().nonzero()[: None if self.proven else _TRIAL_COLUMNS, 0]
            if not len(pending):
                break
            found = explained[pending] = check(pending, *self._attempt(rhs[:, pending], count))
            if count == self.count:
                was_trial, self.proven = not self.proven, 2 * int(found.isnan().sum()) <= len(pending)
                if not self.proven:
                    self.count *= 2
                elif was_trial:
                    continue
            count *= 2
        return explained

    def _seconds(self, count: int, columns: int) -> float:
        size, cost = len(self.noise), costs(self.noise.device)
        checking = cost.vector_seconds(size, self.rank, columns) / columns
        entries = count * (size + count) * cost.entry_seconds(self.covariance, 1)
        return 3 * cost.iteration + cost.cholesky_seconds(count) + entries + checking

    def _attempt(self, rhs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        covariance, noise = self.covariance, self.noise
        solutions, residuals = rhs.new_zeros(rhs.shape[::-1]), rhs.mT.clone(memory_format=torch.contiguous_format)
        for solution, residual in zip(solutions, residuals, strict=True):
            near = residual.abs().topk(count, sorted=False).indices
            matrix = covariance._getitem(near, near).to_dense() + torch.diag(noise[near])
            # A factorisation that fails gives weights that fail the check.
            weights = cholesky.solve(torch.linalg.cholesky_ex(matrix).L, residual[near, None])
            solution[near] = weights[:, 0]
            residual -= covariance._getitem(slice(None), near)._matmul(weights)[:, 0].addcmul_(noise, solution)
        return solutions.mT, residuals.mT

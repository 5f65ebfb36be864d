"""Serves several tasks at the same points with a solver for a batch, in which each task is a GP of its own."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .accuracy import SOLVE_TOLERANCE, Goal
from .cholesky import factorise, half_solve
from .covariance import Covariance, KroneckerTerms, widened
from .derivatives import first_order
from .interface import Answer, LogDensity, Solver

Make = Callable[[Covariance, Tensor], Solver]

_FIRST_TOLERANCE = 1e-4  # Its square meets the goal of a variance down to 5e-6 of the prior, as nearly all are.
_WHAT = "A log density that was separated by task"


class IndependentTasks(Solver):
    """Interleaves the members of `inner` along its last batch dimension."""

    def __init__(self, inner: Solver) -> None:
        self.inner, self.batch_shape, self.count = inner, inner.batch_shape[:-1], inner.batch_shape[-1]

    @property
    def is_direct(self) -> bool:  # type: ignore[override]
        return self.inner.is_direct

    def make_direct(self) -> None:
        self.inner.make_direct()

    def _separate(self, vectors: Tensor) -> Tensor:
        """(..., n · tasks, columns) as (..., tasks, n, columns)."""
        return vectors.unflatten(-2, (-1, self.count)).transpose(-3, -2)

    def _join(self, vectors: Tensor) -> Tensor:
        return vectors.transpose(-3, -2).flatten(-3, -2)

    def _log_density(self, rhs: Tensor) -> LogDensity:
        quadratic, logdet, solution = self.inner.log_density(self._separate(rhs))
        return LogDensity(quadratic.sum(-2), logdet.sum(-1), self._join(solution))

    def _whitened(self, rhs: Tensor) -> Tensor | None:
        half = self.inner.whitened(self._separate(rhs))
        return None if half is None else half.flatten(-3, -2)

    def _explained(self, rhs: Tensor, goal: Goal) -> Tensor:
        parts = self._separate(rhs)
        if own := self._goal_of_each(parts, goal):
            return self.inner.explained(parts, own).sum(-2)
        return self._answer(rhs, goal).energy

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        parts = self._separate(rhs)
        own = self._goal_of_each(parts, goal)
        # What is left of a variance shows only in the sum over tasks, so each aims at a fraction of its own energy.
        trial = own or replace(goal, tolerance=goal.tolerance or _FIRST_TOLERANCE, prior=None)
        solution, energy = self.inner.answer(parts, trial)
        if not (own or self.is_direct or (trial.allowed(energy).sum(-2) <= goal.allowed(energy.sum(-2))).all()):
            solution, energy = self.inner.answer(parts, replace(trial, tolerance=SOLVE_TOLERANCE[torch.float64]))
        return Answer(self._join(solution), energy.sum(-2))

    def _goal_of_each(self, parts: Tensor, goal: Goal) -> Goal | None:
        """The goal that the tasks can pursue apart, if there is one."""
        if goal.prior is None or self.is_direct:
            return goal
        one_task_each = (parts.any(-2).sum(-2) <= 1).all()
        return replace(goal, prior=goal.prior.unsqueeze(-2)) if one_task_each else None


class CorrelatedTasks(IndependentTasks):
    """data ⊗ tasks + I ⊗ noise, whose tasks are independent in the basis that diagonalises both small matrices."""

    def __init__(self, terms: KroneckerTerms, make: Make) -> None:
        data, tasks = terms.factors[0], widened(terms.factors[1]).to_dense()
        noise, identity = terms.noise.double(), torch.eye(tasks.shape[-1], dtype=tasks.dtype, device=tasks.device)
        noise = noise * identity if noise.shape[-1] == 1 else noise
        self.basis = _diagonalising_basis(tasks.detach(), noise.detach(), data.dtype)
        self.tasks, self.noise = (first_order(self.basis @ matrix @ self.basis.mT, _WHAT) for matrix in (tasks, noise))
        scales, variances = (matrix.diagonal(dim1=-2, dim2=-1) for matrix in (self.tasks, self.noise))
        self.data = data._unsqueeze_batch(len(data.batch_shape))
        separated = self.data.mul(scales.to(data.dtype)[..., None, None])
        super().__init__(make(separated, variances.unsqueeze(-1).expand(*separated.shape[:-1])))

    def _separate(self, vectors: Tensor) -> Tensor:
        return _mix(self.basis, super()._separate(vectors))

    def _join(self, vectors: Tensor) -> Tensor:
        return super()._join(_mix(self.basis.mT, vectors))

    def _log_density(self, rhs: Tensor) -> LogDensity:
        quadratic, logdet, solution = self.inner.log_density(self._separate(rhs))
        # Off their diagonals `tasks` and `noise` are 0, but their gradients are not.
        with torch.no_grad():
            # Each task's solution cancels in its product with the covariance, so that needs float64.
            smoothed = widened(self.data)._matmul(solution)
        off_diagonal = 1 - torch.eye(self.count, device=rhs.device)
        coupling = sum(
            (solution * _mix((matrix - matrix.detach()) * off_diagonal, other)).sum((-3, -2))
            for matrix, other in ((self.tasks, smoothed), (self.noise, solution))
        )
        logdet = logdet.sum(-1) - 2 * self.data.size(-1) * torch.linalg.slogdet(self.basis).logabsdet
        return LogDensity(quadratic.sum(-2) - coupling, logdet, self._join(solution))


def _mix(matrix: Tensor, by_task: Tensor) -> Tensor:
    return (matrix @ by_task.flatten(-2)).unflatten(-1, by_task.shape[-2:])


def _diagonalising_basis(tasks: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Q, for which Q noise Qᵀ and Q tasks Qᵀ are diagonal. A constant to autograd: eigenvectors can be unstable."""
    identity = torch.eye(tasks.shape[-1], dtype=tasks.dtype, device=tasks.device)
    whitening = half_solve(factorise(noise, noise.new_zeros(noise.shape[:-1])), identity)
    scales, vectors = torch.linalg.eigh(whitening @ tasks @ whitening.mT)
    # The scales become parameters in `dtype`. Rounding one would move the variances by as much of the prior, so the
    # basis is stretched until it needs none.
    stretch = (scales.to(dtype) / scales).nan_to_num(1).clamp(0.5, 2).sqrt()
    return stretch.unsqueeze(-1) * vectors.mT @ whitening

"""Solves by conjugate gradients, checks the answer, and moves to float64 when float32 cannot do."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from linear_operator import settings as linear_settings
from torch import Tensor
from torch.linalg import vecdot

from ..errors import SolverError
from .accuracy import Goal, ill_conditioned, indefinite, require_finite
from .conjugate_gradients import (
    TRIAL_ITERATIONS,
    Breakdown,
    Solution,
    Unconverged,
    conjugate_gradients,
)
from .costs import costs
from .covariance import Covariance, widened
from .interface import Answer, Solver
from .masks import UNOBSERVED
from .preconditioner.building import Preconditioner, entry_rounding
from .preconditioner.neighbourhoods import Neighbours
from .recurrence import Map

_SEED = 1_618_033  # Any will do. A fixed one makes answers repeatable, and the same on every rank.
MAX_ROUNDING = 0.1  # The relative residual that rounding in float32 products may leave in a training step.
_DEFAULT_ITERATIONS = 1000  # GPyTorch's `max_cg_iterations`.
_SUSPECT_ITERATIONS = 120  # Neighbours that need more, as for a sum over axes, may do more harm than good.
MISJUDGEMENT = 2  # The factor by which the estimates of time may be off.
_MAX_REPLAYED_WORK = 3  # Times an iteration's overhead. With more, the host keeps up, and a graph only holds memory.
_NEGLIGIBLE = 1e-250  # Columns whose squares are smaller count as 0: their errors would underflow.

Result = TypeVar("Result")


class TooSlow(Exception):
    """A Cholesky factorisation would finish sooner."""


class _Restart(Exception):
    """The preconditioner has been weighed against another, and may have changed."""


class Iterative(Solver):
    """A = covariance + diag(noise). Vectors are float64, and products are float32 while they can be.

    The members of a batch iterate together, and the hardest decides for all.

    `allowance` is the time in seconds that a factorisation would take, if there is one to fall back on. Times are the
    estimates of `costs`, which unlike a clock give every rank and every run the same decisions.
    """

    is_direct = False
    rebuilt: tuple[str, ...] = ("preconditioner",)
    """What a copy leaves behind."""

    def __init__(self, covariance: Covariance, noise: Tensor, allowance: float) -> None:
        self.covariance, self.given_noise, self.allowance = covariance, noise, allowance
        self.noise, self.size, self.cost = noise.detach().double(), noise.shape[-1], costs(noise.device)
        self.batch_shape, self.trusts_neighbours = covariance.batch_shape, False
        self.slack = 1.0
        """The factor by which the preconditioner has been seen to understate errors."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self.rebuilt}

    @cached_property
    def wide_covariance(self) -> Covariance:
        with torch.enable_grad():
            return widened(self.covariance)

    @cached_property
    def variances(self) -> Tensor:
        with torch.no_grad():
            variances = self.covariance.diagonal().double()
        require_finite(covariance=variances, noise=self.noise)
        return variances

    @cached_property
    def preconditioner(self) -> Preconditioner:
        if (self.noise < entry_rounding(self.variances, self.covariance.dtype)).any():
            self.covariance = self.wide_covariance
        return self.escalating(self._build)

    def _build(self, neighbours: bool = True, known: Neighbours | None = None) -> Preconditioner:
        return Preconditioner(self.covariance, self.variances, self.noise, self.generator(), neighbours, known)

    def generator(self, stream: int = 0) -> torch.Generator:
        return torch.Generator(self.noise.device).manual_seed(_SEED + stream)

    def escalating(self, attempt: Callable[[], Result]) -> Result:
        try:
            return attempt()
        except _Restart:
            pass
        except Breakdown:
            if self.covariance.dtype == torch.float64:
                require_finite(covariance=self.multiply(torch.ones_like(self.noise)[..., None], self.covariance))
                raise indefinite("even in float64, the iterative solver met negative curvature or stalled") from None
            self.covariance, self.slack, self.trusts_neighbours = self.wide_covariance, 1.0, False
            vars(self).pop("preconditioner", None)
        return self.escalating(attempt)

    def _reconsider_neighbours(self, needed: float) -> None:
        """Takes a preconditioner of higher rank without them, if that promises fewer iterations than are `needed`."""
        self.trusts_neighbours = True
        other = self._build(neighbours=False)
        if other.outlook.iterations < needed:
            self.preconditioner, self.slack = other, 1.0

    def _iteration_seconds(self, columns: float) -> float:
        return self.cost.iteration_seconds(self.covariance, self.preconditioner.rank, columns)

    def _check_iterations(self) -> float:
        """How many iterations take as long as the check in float64."""
        return 1 + (self.cost.float64 if self.covariance.dtype == torch.float32 else 1)

    def seconds(self, columns: float) -> float:
        """The expected time of a solve, with its check in float64."""
        return (self.preconditioner.outlook.iterations + self._check_iterations()) * self._iteration_seconds(columns)

    def _time_left(self, columns: float) -> float:
        """What solving for `columns` by Cholesky would take, less the time already spent on iterating."""
        return self.allowance + columns * self.covariance.shape.numel() * self.cost.large_flop

    def multiply(self, vectors: Tensor, covariance: Covariance) -> Tensor:
        return torch.addcmul(covariance._matmul(vectors.to(covariance.dtype)), self.noise.unsqueeze(-1), vectors)

    def _is_worth_replaying(self, columns: int) -> bool:
        can_replay = self.noise.is_cuda and self.covariance.can_replay()
        return can_replay and self._iteration_seconds(columns) < _MAX_REPLAYED_WORK * self.cost.iteration

    def _whitened_multiply(self, vectors: Tensor) -> Tensor:
        whitening = self.preconditioner.whitening
        return whitening.apply(self.multiply(whitening.apply_transposed(vectors), self.covariance))

    def _iterate(self, whitened: Tensor, allowed: Map, seconds: float) -> Solution:
        cap, each = linear_settings.max_cg_iterations.value(), self._iteration_seconds(whitened.shape[-1])
        # A cap that the user lowered is an order, not a reason to switch methods.
        affordable = MISJUDGEMENT * seconds / each if cap >= _DEFAULT_ITERATIONS else math.inf
        if self.preconditioner.outlook.iterations > affordable:
            raise TooSlow
        limit, impatient = int(min(cap, TRIAL_ITERATIONS + affordable)), affordable < math.inf
        on_trial = (
            self.preconditioner.outlook.neighbourhood and not self.trusts_neighbours and limit > _SUSPECT_ITERATIONS
        )
        # Columns of any size then stay within float32's range.
        squares = vecdot(whitened, whitened, dim=-2).clamp_min(_NEGLIGIBLE**1.2)
        lengths = squares.sqrt().unsqueeze(-2)
        try:
            found = conjugate_gradients(
                self._whitened_multiply,
                self.preconditioner.solve,
                whitened / lengths,
                lambda energy: allowed(energy * squares) / squares,
                _SUSPECT_ITERATIONS if on_trial else limit,
                bool(on_trial) or impatient,
                self._is_worth_replaying(whitened.shape[-1]),
            )
        except Unconverged as failure:
            if on_trial:
                self._reconsider_neighbours(failure.needed)
                raise _Restart from None
            if impatient:
                raise TooSlow from None
            raise SolverError(
                f"Conjugate gradients did not converge in {cap} iterations on {self.size:,} points. Raise "
                "gpytorch.settings.max_cg_iterations, torchkernels.settings.memory_budget or the noise's lower bound."
            ) from None
        self.allowance -= (len(found.steps) + self._check_iterations()) * each
        self.slack = max(self.slack, found.longest_step)
        return found._replace(vectors=found.vectors.mul_(lengths), residuals=found.residuals.mul_(lengths))

    def error(self, whitened_residual: Tensor) -> Tensor:
        return vecdot(whitened_residual, self.preconditioner.solve(whitened_residual), dim=-2)

    def _judge(self, rhs: Tensor, solution: Tensor, residual: Tensor, goal: Goal) -> tuple[Tensor, Tensor, Tensor]:
        """The energy, a bound on its error, and the squared residual over what the goal allows."""
        error = self.slack * self.error(self.preconditioner.whitening.apply(residual))
        squares = ((self.noise < UNOBSERVED).double().unsqueeze(-2) @ residual.square()).squeeze(-2)
        excess = (squares / (rhs.square().sum(-2) * goal.residual**2)).nan_to_num(0)
        return vecdot(solution, rhs + residual, dim=-2), error, excess

    @torch.no_grad()
    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        require_finite(**{"right-hand side": rhs})
        counts = vecdot(rhs, rhs, dim=-2) > _NEGLIGIBLE
        if self.batch_shape:
            rhs, counts = rhs * counts.unsqueeze(-2), counts.flatten(0, -2).any(0)
        wanted = counts.nonzero()[:, 0]
        if 0 < len(wanted) == rhs.shape[-1]:
            return self._solve(rhs, goal)
        answer = _nothing(rhs)
        if len(wanted):
            found = self._solve(rhs[..., wanted], goal.of_columns(wanted))
            answer.solution[..., wanted], answer.energy[..., wanted] = found
        return answer

    def _solve(self, rhs: Tensor, goal: Goal) -> Answer:
        columns = rhs.shape[-1] * goal.repeats
        if self.allowance < math.inf and columns > 1 and self.seconds(columns) > self._time_left(columns):
            raise TooSlow
        return self.escalating(lambda: self._refine(rhs, goal, goal.allowed))

    def _refine(self, rhs: Tensor, goal: Goal, allowed: Map, start: Answer | None = None) -> Answer:
        """Iterates until a float64 product confirms that the error is `allowed`."""
        whitening = self.preconditioner.whitening
        (solution, energy), residual = _nothing(rhs), rhs
        if start is not None:
            solution, energy = start.solution.clone(), start.energy
            residual = rhs - self.multiply(solution, self.wide_covariance)
        is_loose = (goal.tolerance or 0) > MAX_ROUNDING
        previous, ceiling = math.inf, torch.full_like(energy, math.inf)

        def remaining(gain: Tensor) -> Tensor:
            # Half of the error is left to rounding.
            return allowed(energy + gain).minimum(ceiling) / 2

        while True:
            found = self._iterate(whitening.apply(residual), remaining, self._time_left(rhs.shape[-1]))
            solution += whitening.apply_transposed(found.vectors)
            residual = rhs - self.multiply(solution, self.covariance if is_loose else self.wide_covariance)
            energy, error, residual_excess = self._judge(rhs, solution, residual, goal)
            excess = float((error / allowed(energy).abs()).nan_to_num(0).maximum(residual_excess).max())
            if excess <= 1:
                return Answer(solution, energy)
            if not excess < previous / 2:
                if self.covariance.dtype == torch.float32:
                    raise Breakdown
                if ((error <= goal.tolerable(energy)) & (residual_excess <= 1)).all():
                    return Answer(solution, energy)
                raise ill_conditioned("a solution (see also gpytorch.settings.cg_tolerance)")
            previous, ceiling = excess, error / residual_excess.clamp_min(1) / 2


def _nothing(rhs: Tensor) -> Answer:
    return Answer(torch.zeros_like(rhs), rhs.new_zeros(*rhs.shape[:-2], rhs.shape[-1]))

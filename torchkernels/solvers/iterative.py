"""Solves with one matrix by conjugate gradients, checks the answer, and moves to float64 when float32 cannot do."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from linear_operator import settings as linear_settings
from torch import Tensor
from torch.linalg import vecdot

from .. import settings
from ..backends import sharing
from ..errors import SolverError
from .conjugate_gradients import Breakdown, Map, Solution, Unconverged, conjugate_gradients, log_quadratures
from .costs import costs
from .direct import indefinite, require_finite
from .preconditioner import Preconditioner
from .signal import Signal, widened

SOLVE_TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-8}
"""The error of a solution in the matrix's own norm, relative."""
TRAINING_TOLERANCE = 1e-2
LOGDET_TOLERANCE = 2.5e-3
"""The standard error of a log-determinant per point, to within a quarter. The loss has half of it."""
PROBES = 15
_MAX_EXPECTED_PROBES = 256
_MAX_ROUNDING = 0.1  # The relative residual that rounding in float32 products may leave in a training step.
_DEFAULT_ITERATIONS = 1000
_CHECK_ITERATIONS = 3  # A float64 product takes about as long as this many.

Result = TypeVar("Result")


class TooSlow(Exception):
    """A Cholesky factorisation would finish sooner."""


class Estimate(NamedTuple):
    """The gradient of `logdet` in the matrix A is about left @ rightᵀ, without bias."""

    solution: Tensor
    quadratic: Tensor
    logdet: Tensor
    left: Tensor
    right: Tensor


class Iterative:
    """A = signal + diag(noise), unbatched. Vectors are float64, and products take the signal's dtype while they can.

    `allowance` is the time in seconds that a direct method would take, if there is one to fall back on.
    """

    def __init__(self, signal: Signal, noise: Tensor) -> None:
        self.signal, self.noise, self.size = signal, noise.detach().double(), len(noise)
        self.seconds_spent = 0.0
        """By the estimates in `costs`, which unlike a clock give every rank and every run the same decisions."""
        self.generator = sharing.generator(settings.process_group.value(), noise.device)

    @cached_property
    def wide_signal(self) -> Signal:
        return widened(self.signal)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        return self._escalating(lambda: Preconditioner(self.signal, self.noise, self.generator))

    def seconds(self, columns: int) -> float:
        """The expected time of a solve, with its check in float64."""
        return (self.preconditioner.expected_iterations + _CHECK_ITERATIONS) * self._iteration_seconds(columns)

    def _iteration_seconds(self, columns: int) -> float:
        return costs(self.noise.device).iteration_seconds(self.signal, len(self.preconditioner.factor), columns)

    def _escalating(self, attempt: Callable[[], Result]) -> Result:
        try:
            return attempt()
        except Breakdown:
            if self.signal.dtype == torch.float64:
                raise indefinite("even in float64, the iterative solver met negative curvature or stalled") from None
        self.signal = self.wide_signal
        self.__dict__.pop("preconditioner", None)
        return self._escalating(attempt)

    def _multiply(self, vectors: Tensor, signal: Signal) -> Tensor:
        return torch.addcmul(signal._matmul(vectors.to(signal.dtype)), self.noise[:, None], vectors)

    def _whitened_multiply(self, vectors: Tensor) -> Tensor:
        whitening = self.preconditioner.whitening
        return whitening.apply(self._multiply(whitening.apply_transposed(vectors), self.signal))

    def _iterate(self, whitened: Tensor, goal: Map, allowance: float) -> Solution:
        cap = linear_settings.max_cg_iterations.value()
        # A cap that the user lowered is an order, not a reason to switch methods.
        affordable = allowance / self._iteration_seconds(whitened.shape[1]) if cap >= _DEFAULT_ITERATIONS else math.inf
        if self.preconditioner.expected_iterations > 2 * affordable:
            raise TooSlow
        limit, impatient = int(min(cap, 10 + 2 * affordable)), affordable < math.inf
        try:
            found = conjugate_gradients(
                self._whitened_multiply, self.preconditioner.solve, whitened, goal, limit, impatient
            )
        except Unconverged:
            if impatient:
                raise TooSlow from None
            raise SolverError(
                f"Conjugate gradients did not converge in {cap} iterations on {self.size:,} points. Raise "
                "gpytorch.settings.max_cg_iterations, torchkernels.settings.memory_budget or the noise's lower bound."
            ) from None
        self.seconds_spent += (len(found.steps) + _CHECK_ITERATIONS) * self._iteration_seconds(whitened.shape[1])
        return found

    def _error(self, whitened_residual: Tensor) -> Tensor:
        return vecdot(whitened_residual, self.preconditioner.solve(whitened_residual), dim=0)

    def judge(
        self, rhs: Tensor, solution: Tensor, residual: Tensor, residual_tolerance: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The estimate of diag(bᵀA⁻¹b), its error, and the squared residual over what the tolerance allows."""
        energy, error = (
            vecdot(solution, rhs + residual, dim=0),
            self._error(self.preconditioner.whitening.apply(residual)),
        )
        return energy, error, (residual.square().sum(0) / (rhs.square().sum(0) * residual_tolerance**2)).nan_to_num(0)

    def solve(self, rhs: Tensor, goal: Map, residual_tolerance: float, allowance: float) -> tuple[Tensor, Tensor]:
        """x and the estimate of diag(bᵀA⁻¹b), whose error is at most `goal` of it, as a float64 product confirms.

        The plain relative residual is also at most `residual_tolerance`.
        """
        require_finite(**{"right-hand side": rhs})
        return self._escalating(lambda: self._refine(rhs, goal, residual_tolerance, allowance))

    def _refine(self, rhs: Tensor, goal: Map, residual_tolerance: float, allowance: float) -> tuple[Tensor, Tensor]:
        whitening = self.preconditioner.whitening
        solution, residual, energy = torch.zeros_like(rhs), rhs, rhs.new_zeros(rhs.shape[1])
        previous, ceiling = math.inf, torch.full_like(energy, math.inf)

        def remaining_goal(gain: Tensor) -> Tensor:
            return goal(energy + gain).minimum(ceiling) / 2

        while True:
            found = self._iterate(whitening.apply(residual), remaining_goal, allowance)
            solution += whitening.apply_transposed(found.vectors)
            residual = rhs - self._multiply(solution, self.wide_signal)
            energy, error, plain_excess = self.judge(rhs, solution, residual, residual_tolerance)
            excess = float((error / goal(energy).abs()).nan_to_num(0).maximum(plain_excess).max())
            if excess <= 1:
                return solution, energy
            if not excess < previous / 2:
                if self.signal.dtype == torch.float32:
                    raise Breakdown
                # float64 has given all that it can. That is enough if it meets float32's tolerance, and the user's.
                if ((error <= SOLVE_TOLERANCE[torch.float32] ** 2 * energy) & (plain_excess <= 1)).all():
                    return solution, energy
                raise SolverError(
                    "The system is too ill-conditioned for the accuracy asked, even in float64. "
                    "Raise the lower bound of the noise, or loosen gpytorch.settings.cg_tolerance."
                )
            previous, ceiling = excess, error / plain_excess.clamp_min(1) / 2

    def estimate(self, rhs: Tensor, allowance: float) -> Estimate:
        """What a training step needs, with as many random probes as the log-determinant's tolerance takes."""
        require_finite(**{"right-hand side": rhs})
        return self._escalating(lambda: self._estimate(rhs, allowance))

    def _estimate(self, rhs: Tensor, allowance: float) -> Estimate:
        preconditioner, given = self.preconditioner, rhs.shape[1]
        whitening, asked = preconditioner.whitening, linear_settings.cg_tolerance.value()
        tolerance = min(TRAINING_TOLERANCE, asked)

        def goal(energy: Tensor) -> Tensor:
            return tolerance**2 * energy.clamp_max(10 * self.size)

        # More columns in one solve cost less than a second solve. They come in sixteens, as tensor cores take them.
        expected = min(2 * preconditioner.expected_spread**2 / (self.size * LOGDET_TOLERANCE**2), _MAX_EXPECTED_PROBES)
        probes = preconditioner.sample(
            max(PROBES, 16 * round(expected / 16) - 1, linear_settings.num_trace_samples.value())
        )
        whitened = torch.cat([whitening.apply(rhs), probes], 1) if given else probes
        found = self._iterate(whitened, goal, allowance)
        residual = whitened - self._whitened_multiply(found.vectors)
        energy = vecdot(found.vectors, whitened + residual, dim=0)
        if not (self._error(residual) <= min(_MAX_ROUNDING, 10 * tolerance) ** 2 * energy).all():
            raise Breakdown
        samples, solved = log_quadratures(found, slice(given, None)), found.vectors[:, given:]

        missing = math.ceil(float(samples.var()) / LOGDET_TOLERANCE**2) - len(samples)
        if missing > len(samples) // 2:
            extra = preconditioner.sample(max(missing, PROBES + 1))
            more = self._iterate(extra, goal, allowance)
            samples = torch.cat([samples, log_quadratures(more, slice(None))])
            probes, solved = torch.cat([probes, extra], 1), torch.cat([solved, more.vectors], 1)

        solution, quadratic = whitening.apply_transposed(found.vectors)[:, :given], energy[:given]
        if given and asked <= TRAINING_TOLERANCE:
            solution, quadratic = self._refine(rhs, goal, asked, allowance)
        left, right = (
            whitening.apply_transposed(side) for side in (solved / len(samples), preconditioner.solve(probes))
        )
        return Estimate(solution, quadratic, preconditioner.logdet + self.size * float(samples.mean()), left, right)

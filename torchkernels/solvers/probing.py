"""Estimates a log density from random probes, with the log-determinant by Lanczos quadrature."""

import math
from typing import NamedTuple

import numpy as np
import torch
from linear_operator import settings as linear_settings
from torch import Tensor
from torch.linalg import vecdot

from .accuracy import (
    LOGDET_TOLERANCE,
    LOSS_ROUNDING,
    LOSS_TOLERANCE,
    TRAINING_TOLERANCE,
    Goal,
    ill_conditioned,
    loss_resolution,
    loss_rounding,
    require_finite,
)
from .conjugate_gradients import Breakdown, log_quadratures
from .covariance import Covariance
from .estimate import Estimate, with_gradients
from .figures import Figures, on_device
from .interface import Answer, LogDensity
from .iterative import MAX_ROUNDING, Iterative

PROBES = 15  # With the targets, they fill the 16 columns that tensor cores take at once.
_MAX_EXPECTED_PROBES = 256  # Beyond this many, the probes' own spread is asked first.
_MAX_ENERGY = LOSS_ROUNDING * 2 / TRAINING_TOLERANCE**2  # Per point. Beyond it, the loss needs a tighter solve.


class Probed(NamedTuple):
    estimate: Estimate
    solutions: Tensor
    """Those of the targets, and then of the probes."""
    products: Tensor
    """A @ solutions."""
    samples: Figures
    """Each probe's log-determinant per point."""


class Probing(Iterative):
    """Its estimate is a function of the matrix alone."""

    max_rounding = LOSS_ROUNDING

    def __init__(self, covariance: Covariance, noise: Tensor, allowance: float) -> None:
        super().__init__(covariance, noise, allowance)
        self.tolerance = min(TRAINING_TOLERANCE, linear_settings.cg_tolerance.value())

    def _log_density(self, rhs: Tensor) -> LogDensity:
        require_finite(**{"right-hand side": rhs})
        with torch.no_grad():
            estimate = self._estimate(rhs.detach().clone())
        return with_gradients(estimate, self._fine_enough(self.covariance, estimate.solution), self.given_noise, rhs)

    def _estimate(self, rhs: Tensor) -> Estimate:
        return self.escalating(lambda: self._probed(rhs, PROBES)).estimate

    def _fine_enough(self, covariance: Covariance, solution: Tensor) -> Covariance:
        """In float64 where rounding would show in the loss."""
        shows = (loss_rounding(self.variances, solution, covariance.dtype) > self.max_rounding).any()
        return self.wide_covariance if shows else covariance

    def _products(self, vectors: Tensor, given: int, covariance: Covariance) -> Tensor:
        """The first `given` columns are the targets' solutions."""
        return self.multiply(vectors, self._fine_enough(covariance, vectors[..., :given]))

    def _allowed(self, energy: Tensor) -> Tensor:
        resolution = self.size * loss_resolution(energy, self.size)
        return self.tolerance**2 * energy.clamp_max(_MAX_ENERGY * self.size) + resolution

    def _probed(self, rhs: Tensor, least: int, with_right: bool = False) -> Probed:
        """Takes as many probes as the log-determinant's tolerance needs. `with_right` adds A @ estimate.right."""
        preconditioner, given, seconds = self.preconditioner, rhs.shape[-1], self.allowance
        whitening = preconditioner.whitening
        # More columns in one solve cost less than a second solve.
        expected = 2 * preconditioner.outlook.spread**2 / (self.size * LOGDET_TOLERANCE**2)
        blocks = round(min(expected, _MAX_EXPECTED_PROBES) / (PROBES + 1))
        probes = preconditioner.sample(max(least, (PROBES + 1) * blocks - 1, linear_settings.num_trace_samples.value()))
        whitened = torch.cat([whitening.apply(rhs), probes], -1) if given else probes
        found = self._iterate(whitened, self._allowed, seconds)
        samples, solved = log_quadratures(found, slice(given, None)), found.vectors
        missing = math.ceil(samples.var(-1, ddof=1).max() / LOGDET_TOLERANCE**2) - samples.shape[-1]
        # With two thirds of the probes, the standard error is within a quarter of its goal.
        if missing > samples.shape[-1] // 2:
            extra = preconditioner.sample(max(missing, PROBES + 1))
            more = self._iterate(extra, self._allowed, seconds)
            samples = np.concatenate([samples, log_quadratures(more, slice(None))], -1)
            whitened, solved = torch.cat([whitened, extra], -1), torch.cat([solved, more.vectors], -1)

        both = whitening.apply_transposed(torch.cat([solved, preconditioner.solve(whitened[..., given:])], -1))
        count = solved.shape[-1]
        solutions, right = both.tensor_split([count], -1)
        products = self._products(both if with_right else solutions, given, self.covariance)
        residual = whitened - whitening.apply(products[..., :count])
        energy, error = vecdot(solved, whitened + residual, dim=-2), self.error(residual)
        if not (error <= min(MAX_ROUNDING, 10 * self.tolerance) ** 2 * energy).all():
            raise Breakdown
        answer = self._confirmed(rhs, Answer(solutions[..., :given], energy[..., :given]), error[..., :given])
        logdet = preconditioner.logdet + on_device(self.size * samples.mean(-1), rhs)
        estimate = Estimate(*answer, logdet, solutions[..., given:] / samples.shape[-1], right)
        return Probed(estimate, solutions, products, samples)

    def _confirmed(self, rhs: Tensor, answer: Answer, error: Tensor | None = None) -> Answer:
        """`answer`, or a better one if its `error` is too large or the user has asked for a small residual."""
        asked, (solution, quadratic) = linear_settings.cg_tolerance.value(), answer
        if self.covariance.dtype == torch.float64:
            rounding = loss_rounding(self.variances, solution, torch.float64) - loss_resolution(quadratic, self.size)
            if (rounding > LOSS_TOLERANCE).any():
                raise ill_conditioned("the loss")
        is_coarse = error is not None and (error > 2 * self._allowed(quadratic)).any()
        if rhs.shape[-1] and (asked <= TRAINING_TOLERANCE or is_coarse):
            return self._refine(rhs, Goal(self.tolerance, asked if asked < 1 else math.inf), self._allowed, answer)
        return answer

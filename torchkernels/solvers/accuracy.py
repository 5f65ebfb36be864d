"""The accuracy that each operation must reach, whichever method serves it. docs/solver.md promises the results."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from linear_operator import settings as linear_settings
from torch import Tensor

from ..errors import NotFiniteError, SolverError

LOSS_TOLERANCE = 5e-3
"""The contract, in nats a point."""
LOGDET_TOLERANCE = LOSS_TOLERANCE / 2
"""The standard error of a log-determinant per point, to within a quarter. The loss's is half of it."""
LOSS_ROUNDING = LOSS_TOLERANCE / 10
"""What float32 may add to the loss."""
TRAINING_TOLERANCE = 1e-2
"""A training step's solves, in the matrix's norm. The quadratic term's error is the square of this."""
MEAN_TOLERANCE = 1e-3
"""The contract, relative."""
SOLVE_TOLERANCE = {torch.float32: MEAN_TOLERANCE / 50, torch.float64: 1e-8}
"""A solution's error in the matrix's norm, which is about √n where a mean is about 1. Its square is float64's limit."""
RESIDUAL_TOLERANCE = MEAN_TOLERANCE / 5
"""A solution's relative residual. It bounds the mean's error at the observations, whatever the kernel's scale."""
WORST_VARIANCE_TOLERANCE = 5e-2
MEDIAN_VARIANCE_TOLERANCE = 1e-2
"""The contract, relative."""
VARIANCE_TOLERANCE = MEDIAN_VARIANCE_TOLERANCE / 5
"""The bound on each variance's error. The bound is itself an estimate, hence the margin."""
EPSILON = torch.finfo(torch.float64).eps


@dataclass(frozen=True)
class Goal:
    """How well to solve Ax = b in each column. Errors are those of the energy bᵀA⁻¹b, or ‖x − A⁻¹b‖² in A's norm."""

    tolerance: float | None
    """Bounds the solution's error in A's norm, relative."""
    residual: float
    """Bounds ‖b − Ax‖ / ‖b‖."""
    prior: Tensor | None = None
    """Variances that the energies will be taken from. What is left of them must then be accurate too."""
    repeats: float = 1
    """How many times as many columns will be asked for in all. It may make a factorisation worth while."""

    @classmethod
    def for_solve(cls, dtype: torch.dtype, repeats: float = 1) -> Goal:
        residual = min(RESIDUAL_TOLERANCE, linear_settings.cg_tolerance.value())
        return cls(SOLVE_TOLERANCE[dtype], residual, repeats=repeats)

    def of_columns(self, columns: Tensor) -> Goal:
        return self if self.prior is None else replace(self, prior=self.prior[..., columns])

    def allowed(self, energy: Tensor) -> Tensor:
        """The largest error, given an estimate of the energy."""
        if self.prior is None:
            return (self.tolerance or 0) ** 2 * energy
        in_variance = VARIANCE_TOLERANCE * (self.prior - energy).clamp_min(0)
        if self.tolerance is not None:
            # The solution itself is wanted, for gradients. Its error enters those to first order, times √prior.
            in_variance = (in_variance.square() / self.prior).nan_to_num(0).minimum(self.tolerance**2 * energy)
        return in_variance.maximum(EPSILON * energy)

    def tolerable(self, energy: Tensor) -> Tensor:
        """The error that will do when float64 can give no more: float32's goal, and the contract's variance."""
        allowed = SOLVE_TOLERANCE[torch.float32] ** 2 * energy
        if self.prior is None:
            return allowed
        return MEDIAN_VARIANCE_TOLERANCE * (self.prior - energy).maximum(100 * EPSILON * self.prior)


def loss_rounding(variances: Tensor, solution: Tensor, dtype: torch.dtype) -> Tensor:
    """What rounding each entry of A at random does to bᵀA⁻¹b, per point and column. `variances` is A's diagonal."""
    return torch.finfo(dtype).eps * (variances.unsqueeze(-1) * solution.square()).mean(-2)


def loss_resolution(quadratic: Tensor, size: int) -> Tensor:
    """The spacing of float32 numbers at the loss: no accuracy beyond it could be seen."""
    return torch.finfo(torch.float32).eps * quadratic.detach() / size


def require_finite(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        # The sum takes one launch where the full test takes five, but may overflow.
        if not (math.isfinite(tensor.detach().sum()) or tensor.isfinite().all()):
            raise NotFiniteError(
                f"The {name} contains NaN or infinity. Check the inputs, the targets and the hyperparameters. "
                "For missing targets, use gpytorch.settings.observation_nan_policy."
            )


def indefinite(cause: str) -> SolverError:
    return SolverError(
        f"The covariance plus its noise is not positive definite: {cause}. Either the kernel is "
        "indefinite (see kernel.is_positive_definite), or the noise is too small beside the kernel's variance: "
        "use a valid kernel, standardise the inputs, or raise the lower bound of the noise."
    )


def ill_conditioned(result: str) -> SolverError:
    return SolverError(
        f"The noise is so small beside the kernel's variance that even float64 cannot give {result} accurately. "
        "Standardise the inputs and the targets, or raise the lower bound of the noise."
    )

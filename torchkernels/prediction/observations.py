"""What all predictions from the same observations share: the solver, and the weights of the mean."""

from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..operators.exact import ExactOperator
from ..private import as_constants, is_symbolic
from ..solvers.accuracy import EPSILON, MEAN_TOLERANCE, Goal, ill_conditioned, require_finite
from ..solvers.interface import FeaturePosterior


class Observations:
    def __init__(self, covariance: ExactOperator, missing: Tensor | None) -> None:
        covariance.check_definite()
        # A copy, since the user may change the training inputs in place.
        self.covariance, self.missing = covariance.detach().clone(), missing
        self.solver, self.in_inference_mode = self.covariance.solver(missing), torch.is_inference_mode_enabled()
        self.residuals: Any = None
        self.feature_posterior: FeaturePosterior | None = None
        self._weights: tuple[Goal, Tensor] | None = None

    def are_of(self, covariance: ExactOperator, missing: Tensor | None) -> bool:
        # Autograd cannot use what was computed in inference mode.
        usable = torch.is_inference_mode_enabled() or not self.in_inference_mode
        return usable and _same((self.covariance, self.missing), (covariance, missing))

    def set_residuals(self, residuals: Tensor) -> None:
        residuals = (
            residuals.detach() if self.missing is None else residuals.detach().where(~self.missing[..., None], 0)
        )
        if not _same(self.residuals, residuals):
            if not is_symbolic():
                require_finite(**{"difference of the targets and the prior mean": residuals})
            self.residuals, self._weights = residuals, None
            self.feature_posterior = self.solver.feature_posterior(residuals)

    def weights(self, goal: Goal) -> Tensor:
        if self._weights is None or self._weights[0].residual > goal.residual:
            with as_constants(self.residuals, *self.covariance.representation()):
                if is_symbolic():
                    self.solver.make_direct()
                weights = self.solver.answer(self.residuals, goal).solution
                self.require_resolved(weights)
            self._weights = goal, weights
        return self._weights[1]

    @torch.no_grad()
    def require_resolved(self, weights: Tensor) -> None:
        """A mean is a sum of covariances times `weights`. Raises if float64's rounding of those would show in it."""
        if is_symbolic() or not weights.numel():
            return
        variances = self.covariance.parts()[0]._diagonal().double().unsqueeze(-1)
        rounding = EPSILON**2 * variances.amax(-2) * (variances * weights.square()).sum(-2)
        if (rounding > MEAN_TOLERANCE**2 * self.residuals.double().square().mean(-2)).any():
            raise ill_conditioned("the posterior's mean")


def _same(a: Any, b: Any) -> bool:
    """Whether two operators, or parts of them, have the same structure and values."""
    if type(a) is not type(b) and not (torch.is_tensor(a) and torch.is_tensor(b)):
        return False
    if isinstance(a, LinearOperator):
        return _same((a._args, tuple(a._kwargs.values())), (b._args, tuple(b._kwargs.values())))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if torch.is_tensor(a):
        return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    # An operator's callbacks only report errors.
    return callable(a) or a == b

"""Brings a model's Gaussian distributions onto our solver, and leaves missing targets out of their densities."""

import math

import torch
from gpytorch import settings as gpytorch_settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from .operators.exact import ExactOperator, adopt
from .operators.hosted import hosted
from .operators.independent import transposed_layout


def is_by_task(distribution: MultivariateNormal) -> bool:
    """Whether its covariance has all points of one task adjacent, rather than all tasks of one point."""
    return isinstance(distribution, MultitaskMultivariateNormal) and not distribution._interleaved


def adopted(distribution: MultivariateNormal) -> MultivariateNormal:
    """With one of our operators, and its tasks interleaved, as ExactGP takes for granted when it cuts a joint prior."""
    covariance = adopt(distribution.lazy_covariance_matrix)
    if is_by_task(distribution):
        covariance = transposed_layout(covariance, distribution.event_shape[0])
    elif covariance is distribution.lazy_covariance_matrix:
        return distribution
    return type(distribution)(distribution.mean, covariance)


def missing_entries(targets: Tensor) -> Tensor | None:
    """Which of the flat `targets` to leave out. Under "mask", a batch shares them, as in GPyTorch."""
    policy = gpytorch_settings.observation_nan_policy.value()
    if policy == "ignore" or not (missing := targets.isnan()).any():
        return None
    return missing.reshape(-1, missing.shape[-1]).any(0) if policy == "mask" else missing


def log_prob(distribution: MultivariateNormal, value: Tensor, missing: Tensor | None = None) -> Tensor:
    """The log density at a flat `value`, or that of its entries that are not `missing`."""
    covariance = adopt(distribution.lazy_covariance_matrix)
    return hosted(value.device, _log_density, covariance, value - distribution.loc, missing)


def _log_density(covariance: ExactOperator, residuals: Tensor, missing: Tensor | None) -> Tensor:
    return density_and_solution(covariance, residuals, missing)[0].to(covariance.dtype)


def density_and_solution(covariance: ExactOperator, residuals: Tensor, missing: Tensor | None) -> tuple[Tensor, Tensor]:
    """The log density of flat `residuals`, and the inverse covariance times them, both in float64."""
    quadratic, logdet, solution = covariance.log_density(residuals.unsqueeze(-1), missing)
    count = covariance.size(-1) if missing is None else (~missing).sum(-1, dtype=torch.float64)
    return (quadratic.squeeze(-1) + logdet + count * math.log(2 * math.pi)) * -0.5, solution[..., 0]

"""A log density that was estimated from random probes, and its gradient in one pass over the matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import settings
from .covariance import Covariance
from .derivatives import no_second_derivative
from .interface import LogDensity


class Estimate(NamedTuple):
    """The gradient of `logdet` in the matrix A is about left @ rightᵀ, without bias."""

    solution: Tensor
    quadratic: Tensor
    logdet: Tensor
    left: Tensor
    right: Tensor


def with_gradients(estimate: Estimate, covariance: Covariance, noise: Tensor, rhs: Tensor) -> LogDensity:
    quadratic, logdet = _Estimated.apply(covariance, estimate, noise, rhs, *covariance.representation())
    return LogDensity(quadratic, logdet, estimate.solution)


class _Estimated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariance: Covariance, estimate: Estimate, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.covariance, ctx.estimate, ctx.settings = covariance, estimate, settings.current()
        ctx.save_for_backward(*tensors)
        return estimate.quadratic.clone(), estimate.logdet.clone()

    @staticmethod
    def backward(ctx: Any, by_quadratic: Tensor, by_logdet: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise no_second_derivative("A log-determinant that was estimated iteratively")
        estimate, covariance, (_, _, *representation) = ctx.estimate, ctx.covariance, ctx.saved_tensors
        weighted = estimate.solution * by_quadratic.unsqueeze(-2)
        left = torch.cat([-weighted, estimate.left * by_logdet[..., None, None]], -1)
        right = torch.cat([estimate.solution, estimate.right], -1)
        slopes = [None] * len(representation)
        if any(ctx.needs_input_grad[4:]):
            with settings.restored(ctx.settings):
                slopes = covariance._bilinear_derivative(left.to(covariance.dtype), right.to(covariance.dtype))
        return None, None, (left * right).sum(-1), 2 * weighted, *slopes

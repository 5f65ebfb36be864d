"""What a composite asks of its parts, which may be ours, GPyTorch's or a user's."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.kernels import Kernel as AnyKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from torch import Tensor

from ..hardware import has_float64
from ..operators.exact import ExactOperator, counterpart
from .base import Kernel
from .lazy import operator_of, result_dtype
from .namesakes import as_ours
from .precision import in_float64


def child_operator(
    kernel: AnyKernel, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, select: bool = True, **params: Any
) -> ExactOperator:
    kernel = as_ours(kernel)
    if select:
        x1, x2 = Kernel.select(kernel, x1, x2)
    # A solve magnifies the rounding of a stored matrix, which unlike a formula cannot be evaluated again.
    widens = not isinstance(kernel, Kernel) and x1.dtype == x2.dtype in (torch.float32, torch.float64)
    if widens and has_float64(x1.device) and (wide := in_float64(kernel)) is not None:
        wide_x1 = x1.double()
        found = operator_of(wide, wide_x1, wide_x1 if x1 is x2 else x2.double(), last_dim_is_batch, **params)
        return found.type(result_dtype(x1, x2, kernel.parameters()))
    return operator_of(kernel, x1, x2, last_dim_is_batch, **params)


@counterpart.register(LazyEvaluatedKernelTensor)
def _(matrix: Any) -> ExactOperator:
    with torch.set_grad_enabled(matrix._is_grad_enabled):
        return child_operator(matrix.kernel, matrix.x1, matrix.x2, matrix.last_dim_is_batch, False, **matrix.params)


def outputs_of(kernel: AnyKernel, x1: Tensor, x2: Tensor) -> int:
    """A part's rows for each point. With gradients among them, they depend on its active dimensions."""
    return kernel.num_outputs_per_input(*Kernel.select(kernel, x1, x2))


def validity(kernel: AnyKernel, num_dims: int) -> bool | None:
    kernel = as_ours(kernel)
    return kernel.is_positive_definite(num_dims) if isinstance(kernel, Kernel) else None


def joint_validity(parts: Iterable[AnyKernel], num_dims: int) -> bool | None:
    answers = [validity(part, num_dims) for part in parts]
    # An indefinite part does not settle it: the other parts may make up for it.
    return answers[0] if len(answers) == 1 else True if all(answers) else None


def widened_for(kernel: AnyKernel, points: Tensor) -> Tensor:
    """In float64 if the kernel can take that, so that its features and tables have all their digits."""
    return points.double() if has_float64(points.device) and takes_float64(kernel) else points


def takes_float64(kernel: AnyKernel) -> bool:
    """Whether it is known to accept float64 points under float32 parameters. A user's `forward` may not."""
    kernel = as_ours(kernel)
    if not isinstance(kernel, Kernel):
        return in_float64(kernel) is not None
    return not kernel.overrides("forward") and all(map(takes_float64, kernel.child_kernels()))

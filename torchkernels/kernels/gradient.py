"""Covariances of a function's values and its partial derivatives, derived from any kernel's formula."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..backends import pairwise
from ..backends.elementwise import recording
from ..batching import common_shape, with_batch
from ..formula.directional import directional, has_directions
from ..formula.graph import ordered
from ..formula.lowering import lower
from ..formula.terms import Formula
from ..operators.exact import ExactOperator
from ..operators.gradient import GradientOperator
from ..operators.hosted import hosted, to_host
from ..operators.kernel import KernelOperator
from ..private import as_constants, is_symbolic
from .base import Kernel, distinct
from .children import child_operator, validity, widened_for
from .dot_product import PolynomialKernel
from .lazy import result_dtype
from .matern import MaternKernel
from .namesakes import drop_in
from .radial import RBFKernel


class _WithGradients(Kernel):
    """Each point has d + 1 adjacent rows: its value, and then its derivative along each dimension."""

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return x1.shape[-1] + 1

    def value_operator(self, x1: Tensor, x2: Tensor, **params: Any) -> ExactOperator:
        return super().operator(x1, x2, False, **params)

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        self.refuse_batch_of_dims(last_dim_is_batch)
        self.check_inputs(x1, x2)
        dtype, batch_shape = (
            result_dtype(x1, x2, self.parameters()),
            common_shape(x1.shape[:-2], x2.shape[:-2], self.batch_shape),
        )
        points = [with_batch(widened_for(self, x), batch_shape, 2) for x in distinct(x1, x2)]

        def values(*points: Tensor) -> KernelOperator:
            found = to_host(self.value_operator(points[0], points[-1], **params))
            if not isinstance(found, KernelOperator):
                raise TypeError(
                    f"{type(self).__name__} differentiates a formula, and {self} has none: it, or a part of it, "
                    "stores its matrix or has several outputs. Use torchkernels' kernels, or declare your own."
                )
            return found

        base = values(*points)
        sees_inputs = base.points[0] is points[0] and base.points[-1] is points[-1]
        base = base.type(torch.float64)
        self._require_smooth(base)
        lifts = [] if sees_inputs else _lifts(values, points, recording(*base.points))
        return hosted(x1.device, GradientOperator, base, *lifts, dtype=dtype)

    def _require_smooth(self, base: KernelOperator) -> None:
        if not has_directions(base.formula):
            cause = "it counts mismatches, or measures distance under another norm than the Euclidean"
        elif (check := _smoothness_check(base.formula)) is None or is_symbolic() or not base.shape.numel():
            return
        else:
            point = base.points[0].detach()[..., 0, :].nan_to_num(1, 1, 1)
            parameters = base.parameters.detach()
            # Parameters that are not finite are for the solver to report.
            if (pairwise.entries(check, parameters, point, point).bool() | ~parameters.isfinite().all(-1)).all():
                return
            cause = "its curvature at zero distance is infinite, or hidden by a branch or by a root of dot products"
        raise ValueError(
            f"{self} is too rough to have derivatives: {cause}. Use a smooth kernel, such as RBFKernel or "
            "MaternKernel with nu > 1. A learnable exponent must be fixed at 2."
        )


@lru_cache(maxsize=256)
def _smoothness_check(base: Formula) -> Formula | None:
    """None where the derivatives exist whatever the parameters and the points, as for Matérn-5/2."""
    check = directional(base).is_smooth
    if check is None or not all(term.is_euclidean for term in check.terms):
        return check
    if any(
        found.op in ("parameter", "lookup", "call") for found in ordered([lower(check.profile, "torch", torch.float64)])
    ):
        return check
    with as_constants():
        return (
            None
            if pairwise.at_zero(check, torch.ones(check.num_parameters, dtype=torch.float64, device="cpu"))
            else check
        )


def _lifts(values: Callable[..., KernelOperator], points: list[Tensor], differentiable: bool) -> list[Tensor]:
    """diag(1, the Jacobian of a point's features), for the rows and the columns.

    One shift moves all points. Its gradient is linear in the features' cotangent, with the Jacobian as coefficients.
    """
    with torch.inference_mode(False), torch.enable_grad():
        shift = torch.zeros(
            points[0].shape[-1],
            dtype=result_dtype(points[0], points[-1], ()),
            device=points[0].device,
            requires_grad=True,
        )
        sides = values(*[x + shift for x in points]).points
        seeds = [torch.zeros_like(side, requires_grad=True) for side in sides]
        total = sum(((side * seed).sum() for side, seed in zip(sides, seeds, strict=True)), to_host(shift).sum() * 0)
        (slopes,) = torch.autograd.grad(total, shift, create_graph=True)
        # Features that do not depend on the points, such as those of tasks, leave the seeds out of the graph.
        slopes = to_host(slopes) + seeds[0][..., :0].sum()
        options: dict[str, Any] = {"create_graph": differentiable, "retain_graph": True, "materialize_grads": True}
        columns = [torch.autograd.grad(slope, seeds, **options) for slope in slopes]
    lifts = [
        torch.nn.functional.pad(torch.stack(side, -1).double(), (1, 0, 1, 0)) for side in zip(*columns, strict=True)
    ]
    for lift in lifts:
        lift[..., 0, 0] = 1
    return [lifts[0], lifts[-1]]


class GradientKernel(_WithGradients):
    """The covariance of f and its d partial derivatives, where `base_kernel` is that of f.

    Each point has d + 1 adjacent rows, the value first, as in GPyTorch's `RBFKernelGrad`. A product takes time
    N²d and linear memory. The base kernel may be a composite or your own formula. One that is too rough to have
    derivatives, such as Matérn with ν ≤ 1, raises `ValueError` when it is evaluated.
    """

    def __init__(self, base_kernel: gpytorch.kernels.Kernel, **options: Any) -> None:
        if not isinstance(base_kernel, gpytorch.kernels.Kernel):
            raise TypeError(f"base_kernel must be a kernel, not {base_kernel!r}.")
        self._set_up(**options)
        self.base_kernel = base_kernel

    def value_operator(self, x1: Tensor, x2: Tensor, **params: Any) -> ExactOperator:
        found = child_operator(self.base_kernel, x1, x2, False, **params)
        return found.expanded(common_shape(found.batch_shape, x1.shape[:-2]))

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return validity(self.base_kernel, self.active_count(num_dims))


@drop_in
class RBFKernelGrad(_WithGradients, RBFKernel, gpytorch.kernels.RBFKernelGrad):
    """`GradientKernel(RBFKernel(...))`. A drop-in for GPyTorch's."""


@drop_in
class Matern52KernelGrad(_WithGradients, MaternKernel, gpytorch.kernels.Matern52KernelGrad):
    """`GradientKernel(MaternKernel(2.5, ...))`. A drop-in for GPyTorch's, which also ignores `nu`."""

    def __init__(self, **options: Any) -> None:
        options.pop("nu", None)
        super().__init__(2.5, **options)


@drop_in
class PolynomialKernelGrad(_WithGradients, PolynomialKernel, gpytorch.kernels.PolynomialKernelGrad):
    """`GradientKernel(PolynomialKernel(...))`. A drop-in for GPyTorch's."""

"""Makes a covariance of a kernel that grows with distance."""

from functools import partial
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..formula.graph import quantity
from ..formula.terms import SUM, Term, formula
from ..hardware import has_float64
from ..operators.exact import ExactOperator
from ..operators.hosted import hosted
from ..operators.kernel import KernelOperator, fuse
from .base import Kernel, distinct
from .children import child_operator, validity
from .hyperparameters import Value
from .lazy import result_dtype

_SUM_OF_SIDES = formula(quantity(0), (Term(SUM, 0, 0, 1, fixed_weight=True),), 1, 1, True, False)


class AnchoredKernel(Kernel):
    """(ψ(x, a) + ψ(y, a) − ψ(x, y))/2: the covariance that `PowerKernel` or `LogKernel` ψ gives with variance 0 at a.

    On `PowerKernel` this is fractional Brownian motion, with Hurst index γ/2.

    Args:
        base_kernel: ψ.
        anchor: a, as one number or one for each of this kernel's input dimensions.
    """

    anchor: Tensor

    def __init__(self, base_kernel: gpytorch.kernels.Kernel, anchor: Value = 0.0, **options: Any) -> None:
        self._set_up(**options)
        self.base_kernel = base_kernel
        self.register_buffer("anchor", torch.as_tensor(anchor, dtype=torch.float64).detach().flatten().clone())

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        size = x1.shape[-1]
        if len(self.anchor) not in (1, size):
            raise ValueError(f"anchor has {len(self.anchor)} dimensions, but the input has {size}.")
        # Integers are subtracted in float64.
        dtype = result_dtype(x1, x2, self.parameters()) if x1.is_floating_point() else self.anchor.dtype
        anchor = self.anchor.to(dtype).to(x1.device).expand(1, size)
        variogram = child_operator(self.base_kernel, x1, x2, last_dim_is_batch, **params)
        sides = [
            child_operator(self.base_kernel, x, anchor, last_dim_is_batch, **params).to_dense()
            for x in distinct(x1, x2)
        ]
        return hosted(x1.device, self._anchored, variogram, sides, size, last_dim_is_batch)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if not has_float64(fn(torch.empty(0, device=self.anchor.device)).device):
            self.anchor = self.anchor.float()
        return super()._apply(fn, recurse)

    def _anchored(self, variogram: Any, sides: list[Tensor], size: int, last_dim_is_batch: bool) -> ExactOperator:
        if not isinstance(variogram, KernelOperator):
            raise TypeError(
                f"AnchoredKernel needs one of torchkernels' kernels, not {type(self.base_kernel).__name__}."
            )
        to_anchor = KernelOperator(sides[0].new_ones(1), *sides, formula=_SUM_OF_SIDES)
        result = fuse([to_anchor, variogram.mul(-1)], product=False).mul(0.5)
        result = KernelOperator(
            *result._args,
            formula=result.formula,
            refuse=partial(self.refuse_if_indefinite, 1 if last_dim_is_batch else size),
        )
        return result._expand_batch(
            torch.broadcast_shapes(result.batch_shape, self._batch_shape + (1,) * last_dim_is_batch)
        )

    def _variogram(self) -> Any:
        kernel = self.base_kernel
        while isinstance(kernel, gpytorch.kernels.ScaleKernel):
            kernel = kernel.base_kernel
        return kernel

    def flaw(self, num_dims: int) -> str | None:
        variogram = self._variogram()
        if hasattr(variogram, "anchored_flaw"):
            return variogram.anchored_flaw(variogram.active_count(num_dims))
        if validity(variogram, num_dims) and variogram.is_stationary:
            return "Its base kernel is a covariance already, and anchoring negates it. Use the base kernel alone."
        return None

    def is_positive_definite(self, num_dims: int) -> bool | None:
        if self.flaw(self.active_count(num_dims)):
            return False
        return True if hasattr(self._variogram(), "anchored_flaw") else None

    def settings_repr(self) -> dict[str, Any]:
        return {"anchor": self.anchor}

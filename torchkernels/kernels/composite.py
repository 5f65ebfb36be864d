"""Scales, sums, products and tasks. Any nesting of our kernels becomes one fused operator."""

from __future__ import annotations

from functools import reduce
from typing import Any, ClassVar, Self

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel as AnyKernel
from gpytorch.priors import Prior
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import DenseLinearOperator, KroneckerProductLinearOperator
from torch import Tensor

from ..operators.exact import SumOperator, stored
from ..operators.kernel import KernelOperator, fusable_form, fuse
from ..operators.tasks import TaskOperator
from .base import Kernel
from .dot_product import LinearKernel, PolynomialKernel
from .hyperparameters import Hyperparameter, Value
from .matern import MaternKernel
from .oscillating import PeriodicKernel
from .radial import RBFKernel, RQKernel


def _as_ours(kernel: AnyKernel) -> AnyKernel:
    """A stock namesake, seen as our class of the same name. The view shares the kernel's state, and is not kept."""
    namesake = _NAMESAKES.get(type(kernel))
    if namesake is None or (namesake is PolynomialKernel and not float(kernel.power).is_integer()):
        return kernel
    view = object.__new__(namesake)
    view.__dict__ = kernel.__dict__
    return view


def child_operator(
    kernel: AnyKernel, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, select: bool = True, **params: Any
) -> LinearOperator:
    kernel = _as_ours(kernel)
    if select:
        x1, x2 = Kernel.select(kernel, x1, x2)
    return to_linear_operator(kernel.forward(x1, x2, last_dim_is_batch=last_dim_is_batch, **params))


def _diagonal(kernel: AnyKernel, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> Tensor:
    return _as_ours(kernel)(x1, x2, diag=True, last_dim_is_batch=last_dim_is_batch, **params)


def validity(kernel: AnyKernel, num_dims: int) -> bool | None:
    kernel = _as_ours(kernel)
    if isinstance(kernel, Kernel):
        return kernel.is_positive_definite(num_dims)
    return True if type(kernel) in (gpytorch.kernels.IndexKernel, gpytorch.kernels.ConstantKernel) else None


class _Scale(Hyperparameter):
    def event_shape(self, kernel: Any) -> tuple[int, ...]:
        return ()


class ScaleKernel(Kernel, gpytorch.kernels.ScaleKernel):
    """outputscale · base_kernel. A drop-in for GPyTorch's."""

    outputscale = _Scale(None)

    def __init__(
        self,
        base_kernel: AnyKernel,
        outputscale_prior: Prior | None = None,
        outputscale_constraint: Interval | None = None,
        *,
        outputscale: Value | None = None,
        **options: Any,
    ) -> None:
        if base_kernel.active_dims is not None:
            options["active_dims"] = base_kernel.active_dims
        options["batch_shape"] = torch.broadcast_shapes(options.get("batch_shape") or (), base_kernel.batch_shape)
        options |= {"outputscale_prior": outputscale_prior, "outputscale_constraint": outputscale_constraint}
        self._set_up(outputscale=outputscale, **options)
        self.base_kernel = base_kernel

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if not diag:
            return self.operator(x1, x2, last_dim_is_batch, **params)
        diagonal = _as_ours(self.base_kernel).forward(x1, x2, diag=True, last_dim_is_batch=last_dim_is_batch, **params)
        return diagonal.to_dense() * self._scale(last_dim_is_batch).unsqueeze(-1)

    def _scale(self, last_dim_is_batch: bool) -> Tensor:
        return self.outputscale.unsqueeze(-1) if last_dim_is_batch else self.outputscale

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> LinearOperator:
        base, scale = (
            child_operator(self.base_kernel, x1, x2, last_dim_is_batch, select=False, **params),
            self._scale(last_dim_is_batch),
        )
        if isinstance(base, DenseLinearOperator):
            return stored(base.tensor * scale[..., None, None])
        if scale.dtype == torch.float64 != base.dtype:
            base = base.double()
        return (
            base._mul_constant(scale)
            if isinstance(base, KernelOperator | TaskOperator)
            else base.mul(scale[..., None, None])
        )

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return validity(self.base_kernel, self.active_count(num_dims))

    def prediction_strategy(self, *args: Any, **kwargs: Any) -> Any:
        return _as_ours(self.base_kernel).prediction_strategy(*args, **kwargs)


class _Combination(Kernel):
    product: ClassVar[bool]

    def __init__(self, *kernels: AnyKernel) -> None:
        if not kernels or not all(isinstance(kernel, AnyKernel) for kernel in kernels):
            raise TypeError(
                f"{type(self).__name__} takes one or more kernels, not {kernels!r}. To scale a kernel, use ScaleKernel."
            )
        self._set_up()
        self.kernels = torch.nn.ModuleList(kernels)

    @classmethod
    def joining(cls, *kernels: AnyKernel) -> Self:
        """Flattens operands of the same kind, as GPyTorch does, so that state_dicts agree."""
        stock = gpytorch.kernels.ProductKernel if cls.product else gpytorch.kernels.AdditiveKernel
        return cls(
            *[part for kernel in kernels for part in (kernel.kernels if isinstance(kernel, stock) else [kernel])]
        )

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if not diag:
            return self.operator(x1, x2, last_dim_is_batch, **params)
        diagonals = [_diagonal(kernel, x1, x2, last_dim_is_batch, **params) for kernel in self.kernels]
        return reduce(torch.mul if self.product else torch.add, diagonals)

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> LinearOperator:
        operators = [child_operator(kernel, x1, x2, last_dim_is_batch, **params) for kernel in self.kernels]
        forms = [fusable_form(operator) for operator in operators]
        parts = [operator for operator, form in zip(operators, forms, strict=True) if form is None]
        if fusable := [form for form in forms if form is not None]:
            parts.insert(0, fuse(fusable, self.product))
        if len(parts) == 1:
            return parts[0]
        if self.product:
            return stored(reduce(torch.mul, [part.to_dense() for part in parts]))
        return SumOperator(*parts)

    def is_positive_definite(self, num_dims: int) -> bool | None:
        answers = [validity(kernel, self.active_count(num_dims)) for kernel in self.kernels]
        # An indefinite part does not settle it: the other parts may make up for it.
        return answers[0] if len(answers) == 1 else True if all(answers) else None


class AdditiveKernel(_Combination, gpytorch.kernels.AdditiveKernel):
    """The sum of `kernels`, as `+` builds it. A drop-in for GPyTorch's."""

    product = False


class ProductKernel(_Combination, gpytorch.kernels.ProductKernel):
    """The product of `kernels`, as `*` builds it. A drop-in for GPyTorch's, and exact at every size."""

    product = True


class MultitaskKernel(Kernel, gpytorch.kernels.MultitaskKernel):
    """data_covar_module ⊗ a learnt covariance of `num_tasks` tasks. A drop-in for GPyTorch's, in linear memory."""

    def __init__(
        self,
        data_covar_module: AnyKernel,
        num_tasks: int,
        rank: int = 1,
        task_covar_prior: Prior | None = None,
        **options: Any,
    ) -> None:
        self._set_up(**options)
        self.task_covar_module = gpytorch.kernels.IndexKernel(
            num_tasks, rank, prior=task_covar_prior, batch_shape=self.batch_shape
        )
        self.data_covar_module, self.num_tasks = data_covar_module, num_tasks

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> LinearOperator:
        if last_dim_is_batch:
            raise ValueError("MultitaskKernel does not accept last_dim_is_batch.")
        data = child_operator(self.data_covar_module, x1, x2, False, **params)
        tasks = self.task_covar_module._eval_covar_matrix().to(data.dtype)
        return (
            TaskOperator(data, tasks)
            if isinstance(data, KernelOperator)
            else KroneckerProductLinearOperator(data, tasks)
        )

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return validity(self.data_covar_module, self.active_count(num_dims))

    def child_kernels(self) -> list[AnyKernel]:
        return [self.data_covar_module]

    def settings_repr(self) -> dict[str, Any]:
        return {"num_tasks": self.num_tasks}


_NAMESAKES: dict[type, type[Kernel]] = {
    getattr(gpytorch.kernels, ours.__name__): ours
    for ours in (
        RBFKernel,
        MaternKernel,
        RQKernel,
        PeriodicKernel,
        LinearKernel,
        PolynomialKernel,
        ScaleKernel,
        AdditiveKernel,
        ProductKernel,
    )
}

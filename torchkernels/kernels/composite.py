"""Scales, sums, products and tasks. Any nesting of our kernels becomes one fused operator."""

from __future__ import annotations

import operator as operators
from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar, Self

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel as AnyKernel
from gpytorch.priors import Prior
from torch import Tensor

from ..batching import common_shape
from ..operators.exact import ExactOperator, adopt
from ..operators.hosted import hosted
from ..operators.kernel import fusable_form, fuse
from ..operators.kronecker import KroneckerOperator
from .base import Kernel
from .children import child_operator, joint_validity, outputs_of, validity
from .discrete import IndexKernel
from .hyperparameters import Hyperparameter, Value
from .lazy import diagonal_of
from .namesakes import as_ours, drop_in


class _Scale(Hyperparameter):
    def event_shape(self, kernel: Any) -> tuple[int, ...]:
        return ()


@drop_in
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

    def diagonal(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> Tensor:
        diagonal = diagonal_of(as_ours(self.base_kernel), x1, x2, last_dim_is_batch, **params)
        return diagonal * self._scale(last_dim_is_batch).unsqueeze(-1)

    def _scale(self, last_dim_is_batch: bool) -> Tensor:
        return self.outputscale.unsqueeze(-1) if last_dim_is_batch else self.outputscale

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        base = child_operator(self.base_kernel, x1, x2, last_dim_is_batch, select=False, **params)
        scale = self._scale(last_dim_is_batch)
        if scale.dtype == torch.float64 != base.dtype:
            base = base.double()
        return base.expanded(common_shape(base.batch_shape, scale.shape))._mul_constant(scale)

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return validity(self.base_kernel, self.active_count(num_dims))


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

    def diagonal(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> Tensor:
        diagonals = [
            as_ours(kernel)(x1, x2, diag=True, last_dim_is_batch=last_dim_is_batch, **params) for kernel in self.kernels
        ]
        return reduce(torch.mul if self.product else torch.add, diagonals)

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        children = [child_operator(kernel, x1, x2, last_dim_is_batch, **params) for kernel in self.kernels]
        forms = [fusable_form(child) for child in children]
        parts = [child for child, form in zip(children, forms, strict=True) if form is None]
        if fusable := [form for form in forms if form is not None]:
            parts.insert(0, fuse(fusable, self.product))
        return reduce(operators.mul if self.product else operators.add, parts)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return outputs_of(self.kernels[0], x1, x2)

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return joint_validity(self.kernels, self.active_count(num_dims))


@drop_in
class AdditiveKernel(_Combination, gpytorch.kernels.AdditiveKernel):
    """The sum of `kernels`, as `+` builds it. A drop-in for GPyTorch's."""

    product = False


@drop_in
class ProductKernel(_Combination, gpytorch.kernels.ProductKernel):
    """The product of `kernels`, as `*` builds it. A drop-in for GPyTorch's, and exact at every size."""

    product = True


@drop_in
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
        self.task_covar_module = IndexKernel(num_tasks, rank, prior=task_covar_prior, batch_shape=self.batch_shape)
        self.data_covar_module, self.num_tasks = data_covar_module, num_tasks

    @staticmethod
    def can_stand_for(stock: Any) -> bool:
        # GPyTorch's ignores these, and ours obeys them.
        return stock.data_covar_module.active_dims is None

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        self.refuse_batch_of_dims(last_dim_is_batch)
        data = child_operator(self.data_covar_module, x1, x2, False, **params)
        return hosted(
            x1.device, KroneckerOperator, data, adopt(self.task_covar_module._eval_covar_matrix().to(data.dtype))
        )

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return validity(self.data_covar_module, self.active_count(num_dims))

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.num_tasks * outputs_of(self.data_covar_module, x1, x2)

    def child_kernels(self) -> list[AnyKernel]:
        return [self.data_covar_module]

    def settings_repr(self) -> dict[str, Any]:
        return {"num_tasks": self.num_tasks}


@drop_in
class LCMKernel(Kernel, gpytorch.kernels.LCMKernel):
    """A sum of `MultitaskKernel`s, one for each of the `base_kernels`. A drop-in for GPyTorch's, in linear memory.

    Args:
        rank: That of every task covariance, or a list with one for each.
    """

    def __init__(
        self,
        base_kernels: Sequence[AnyKernel],
        num_tasks: int,
        rank: int | Sequence[int] = 1,
        task_covar_prior: Prior | None = None,
        **options: Any,
    ) -> None:
        if not len(base_kernels) or not all(isinstance(kernel, AnyKernel) for kernel in base_kernels):
            raise ValueError(f"base_kernels must be one or more kernels, not {base_kernels!r}.")
        ranks = rank if isinstance(rank, Sequence) else [rank] * len(base_kernels)
        if len(ranks) != len(base_kernels):
            raise ValueError(f"rank has {len(ranks)} entries, and base_kernels has {len(base_kernels)}.")
        self._set_up(**options)
        self.covar_module_list = torch.nn.ModuleList(
            MultitaskKernel(kernel, num_tasks, own, task_covar_prior, batch_shape=self._batch_shape)
            for kernel, own in zip(base_kernels, ranks, strict=True)
        )

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        parts = [child_operator(part, x1, x2, last_dim_is_batch, **params) for part in self.covar_module_list]
        return reduce(operators.add, parts)

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return joint_validity(self.covar_module_list, self.active_count(num_dims))

"""What calling a kernel returns: GPyTorch's lazy wrapper, with every operation passed on to the real operator.

Slicing it first spares a dense kernel the test × test block, and ExactGP asks it for the prediction strategy.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.utils.memoize import cached
from torch import Tensor

from ..batching import common_shape, from_the_front, same_index, takes_all
from ..operators.eager import eager
from ..operators.exact import ExactOperator, adopt, counterpart

_UNCHANGED = nullcontext()


def result_dtype(x1: Tensor, x2: Tensor, parameters: Any) -> torch.dtype:
    """float64 if an input or a parameter is, and otherwise float32."""
    wide = x1.dtype is torch.float64 or torch.float64 in [tensor.dtype for tensor in (x2, *parameters)]
    return torch.float64 if wide else torch.float32


@eager
def operator_of(kernel: Any, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
    """What any kernel's `forward` gives, as one of our operators."""
    if hasattr(type(kernel), "stays_lazy") and not kernel.overrides("forward"):
        return kernel.operator(x1, x2, last_dim_is_batch, **params)
    return adopt(kernel.forward(x1, x2, diag=False, last_dim_is_batch=last_dim_is_batch, **params))


def diagonal_of(kernel: Any, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> Tensor:
    """From `forward`, which in a user's subclass may ignore `diag`."""
    found = kernel.forward(x1, x2, diag=True, last_dim_is_batch=last_dim_is_batch, **params)
    dims = max(x1.dim(), x2.dim(), len(kernel.batch_shape) + 2) - 1 + last_dim_is_batch
    return adopt(found)._diagonal() if found.dim() > dims else found.to_dense()


class LazyKernelMatrix(LazyEvaluatedKernelTensor):
    """`kernel` is ours, or a stock kernel around one of ours."""

    @cached_property
    @eager
    def _operator(self) -> ExactOperator:
        with self._grad_mode():
            operator = operator_of(self.kernel, self.x1, self.x2, self.last_dim_is_batch, **self.params)
        return operator.detach() if not self._is_grad_enabled and operator.requires_grad else operator

    def _grad_mode(self) -> AbstractContextManager[Any]:
        """That in which the kernel was called."""
        return (
            _UNCHANGED
            if torch.is_grad_enabled() == self._is_grad_enabled
            else torch.set_grad_enabled(self._is_grad_enabled)
        )

    def evaluate_kernel(self) -> ExactOperator:
        return self._operator

    @property
    def dtype(self) -> torch.dtype:
        return result_dtype(self.x1, self.x2, self.kernel.parameters())

    def _size(self) -> torch.Size:
        return self._shape

    @cached_property
    def _shape(self) -> torch.Size:
        # GPyTorch's way broadcasts in Python, which takes as long as evaluating a small matrix.
        x1, x2, kernel = self.x1, self.x2, self.kernel
        if self.last_dim_is_batch or kernel.num_outputs_per_input(x1, x2) != 1 or torch.jit.is_tracing():
            return super()._size()
        return torch.Size([*common_shape(x1.shape[:-2], x2.shape[:-2], kernel.batch_shape), x1.shape[-2], x2.shape[-2]])

    @cached(name="kernel_diag")
    @eager
    def _diagonal(self) -> Tensor:
        with self._grad_mode():
            return diagonal_of(self.kernel, self.x1, self.x2, self.last_dim_is_batch, **self.params).contiguous()

    @cached_property
    def _stays_lazy(self) -> bool:
        return hasattr(type(self.kernel), "stays_lazy") and self.kernel.stays_lazy()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        # A stock part is dense, and is best evaluated after slicing. But GPyTorch indexes a batch by copying the
        # kernel, which would cut its parameters off from the gradient.
        if self._stays_lazy or not takes_all(batch_indices):
            with self._grad_mode():
                return self._operator._getitem(row_index, col_index, *batch_indices)
        block = super()._getitem(row_index, col_index, *batch_indices)
        if isinstance(block, LazyKernelMatrix) and self.x1 is self.x2 and same_index(row_index, col_index):
            block.x2 = block.x1
        return block

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(from_the_front(index, self.shape))

    def __radd__(self, other: Any) -> LinearOperator:
        # Python tries this before a stock wrapper's __add__.
        return self._operator + other


def _passed_on(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._operator, name)(*args, **kwargs)


for _name in (
    *("matmul", "_matmul", "_t_matmul", "_bilinear_derivative", "_get_indices", "to_dense"),
    *("__add__", "add_diagonal", "add_jitter", "mul", "_mul_constant", "_mul_matrix", "_sum_batch", "_prod_batch"),
    *("_expand_batch", "_permute_batch", "_unsqueeze_batch", "detach", "to", "type", "cpu", "cuda"),
    *("solve", "inv_quad", "inv_quad_logdet", "_cholesky", "root_decomposition", "root_inv_decomposition"),
    *("diagonalization", "zero_mean_mvn_samples"),
):
    setattr(LazyKernelMatrix, _name, _passed_on(_name))

counterpart.register(LazyKernelMatrix, LazyKernelMatrix.evaluate_kernel)

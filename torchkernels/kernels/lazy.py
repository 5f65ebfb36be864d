"""What calling a kernel returns: GPyTorch's lazy wrapper, with every operation passed on to the real operator.

ExactGP looks for this wrapper to find the kernel's prediction strategy.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.utils.memoize import cached
from torch import Tensor

from ..batching import from_the_front, takes_all
from ..operators.eager import eager


class LazyKernelMatrix(LazyEvaluatedKernelTensor):
    @cached_property
    def _operator(self) -> LinearOperator:
        return self._evaluate(diag=False)

    @eager
    def _evaluate(self, diag: bool) -> Any:
        with torch.set_grad_enabled(self._is_grad_enabled):
            result = self.kernel.forward(
                self.x1, self.x2, diag=diag, last_dim_is_batch=self.last_dim_is_batch, **self.params
            )
        return result if diag else to_linear_operator(result)

    def evaluate_kernel(self) -> LinearOperator:
        return self._operator

    @property
    def dtype(self) -> torch.dtype:
        return self.kernel.result_dtype(self.x1, self.x2)

    def _size(self) -> torch.Size:
        return self._shape

    @cached_property
    def _shape(self) -> torch.Size:
        # GPyTorch's way broadcasts in Python, which takes as long as evaluating a small matrix.
        x1, x2, kernel = self.x1, self.x2, self.kernel
        batches = {x1.shape[:-2], x2.shape[:-2], kernel.batch_shape} - {()}
        if len(batches) > 1 or self.last_dim_is_batch or kernel.num_outputs_per_input(x1, x2) != 1:
            return super()._size()
        return torch.Size([*next(iter(batches), ()), x1.shape[-2], x2.shape[-2]])

    @cached(name="kernel_diag")
    def _diagonal(self) -> Tensor:
        return self._evaluate(diag=True).contiguous()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        # A stock part is dense, and is best evaluated after slicing. But GPyTorch indexes a batch by copying the
        # kernel, which would cut its parameters off from the gradient.
        if not self.kernel.stays_lazy() and takes_all(batch_indices):
            return super()._getitem(row_index, col_index, *batch_indices)
        with torch.set_grad_enabled(self._is_grad_enabled):
            return self._operator._getitem(row_index, col_index, *batch_indices)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(from_the_front(index, self.shape))

    def __rmul__(self, other: Any) -> LinearOperator:
        # Python tries this before a stock wrapper's __mul__, which would take low-rank roots of both factors.
        return self._operator.mul(other)


def _passed_on(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._operator, name)(*args, **kwargs)


for _name in (
    *("matmul", "_matmul", "_t_matmul", "_bilinear_derivative", "_get_indices", "to_dense"),
    *("__add__", "add_diagonal", "add_jitter", "mul", "_mul_constant", "_mul_matrix"),
    *("_expand_batch", "_permute_batch", "_unsqueeze_batch", "detach", "to", "type", "cpu", "cuda"),
    *("solve", "inv_quad", "inv_quad_logdet", "_cholesky", "root_decomposition", "root_inv_decomposition"),
):
    setattr(LazyKernelMatrix, _name, _passed_on(_name))

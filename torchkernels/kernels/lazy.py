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

from ..batching import from_the_front, same_index
from ..operators.eager import eager
from ..solvers.signal import Signal

_EVERYTHING = slice(None)


class LazyKernelMatrix(LazyEvaluatedKernelTensor):
    is_block = False
    """Whether this is a diagonal block that was cut from a larger covariance."""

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

    @cached(name="kernel_diag")
    def _diagonal(self) -> Tensor:
        return self._evaluate(diag=True).contiguous()

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        outputs = self.kernel.num_outputs_per_input(self.x1, self.x2)
        indices = [_point_index(index, outputs) for index in (row_index, col_index)]
        if any(index is None for index in indices) or not all(
            same_index(index, _EVERYTHING) for index in batch_indices
        ):
            # Indexing the kernel would copy it, and cut its parameters off from the gradient.
            return self._operator._getitem(row_index, col_index, *batch_indices)
        with torch.set_grad_enabled(self._is_grad_enabled):
            symmetric = self.x1 is self.x2 and same_index(*indices)
            x1 = self.x1[..., indices[0], :]
            block = LazyKernelMatrix(x1, x1 if symmetric else self.x2[..., indices[1], :], **self._kwargs)
        block.is_block = symmetric
        return block

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(from_the_front(index, self.shape))

    def add_jitter(self, jitter_val: float = 1e-3) -> LinearOperator:
        # Variational strategies do this to the inducing points' block, and then factorise it out of our sight.
        if self.is_block and isinstance(self._operator, Signal):
            self._operator.check_definite()
        return self._operator.add_jitter(jitter_val)

    def __rmul__(self, other: Any) -> LinearOperator:
        # Python tries this before a stock wrapper's __mul__, which would take low-rank roots of both factors.
        return self._operator.mul(other)


def _point_index(index: Any, outputs: int) -> Any:
    """The points whose outputs `index` selects, or None if it splits a point."""
    if outputs == 1:
        return index
    if (
        not isinstance(index, slice)
        or index.step is not None
        or any((end or 0) % outputs for end in (index.start, index.stop))
    ):
        return None
    return slice(*(end and end // outputs for end in (index.start, index.stop)))


def _passed_on(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._operator, name)(*args, **kwargs)


for _name in (
    *("matmul", "_matmul", "_t_matmul", "_bilinear_derivative", "_get_indices", "to_dense"),
    *("__add__", "add_diagonal", "mul", "_mul_constant", "_mul_matrix"),
    *("_expand_batch", "_permute_batch", "_unsqueeze_batch", "detach", "to", "type", "cpu", "cuda"),
    *("solve", "inv_quad", "inv_quad_logdet", "_cholesky", "root_decomposition", "root_inv_decomposition"),
):
    setattr(LazyKernelMatrix, _name, _passed_on(_name))

"""A small posterior covariance as BoTorch uses it: scaled on both sides, factorised, and multiplied by normals.

LinearOperator's lazy forms of these steps take longer to set up than the steps take to compute.
"""

import contextlib
from typing import Any

from linear_operator import LinearOperator
from linear_operator import operators as stock
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.memoize import cached
from torch import Tensor

from .solved import is_always_factorised


class FormedOperator(stock.DenseLinearOperator):
    def matmul(self, other: Any) -> Any:
        if isinstance(other, stock.DiagLinearOperator) and other.size(-1) == self.size(-1):
            return FormedOperator(self.tensor * other._diagonal().unsqueeze(-2))
        return super().matmul(other)

    @cached(name="root_decomposition")
    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        if method is None and self.is_square and is_always_factorised(self):
            # The default knows what to do about a matrix that has no factor.
            with contextlib.suppress(RuntimeError):
                root = self.tensor.sqrt() if self.size(-1) == 1 else psd_safe_cholesky(self.tensor)
                return stock.CholLinearOperator(_Factor(root))
        return super().root_decomposition(method)


class _Factor(stock.TriangularLinearOperator):
    def matmul(self, other: Any) -> Any:
        return self.to_dense() @ other if isinstance(other, Tensor) else super().matmul(other)

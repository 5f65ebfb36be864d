"""A small posterior covariance, formed for BoTorch's outcome transform, which scales it on both sides."""

from typing import Any

from linear_operator.operators import DenseLinearOperator, DiagLinearOperator


class FormedOperator(DenseLinearOperator):
    """Stays dense when its columns are scaled. A lazy product would cost more to set up than this does to compute."""

    def matmul(self, other: Any) -> Any:
        if isinstance(other, DiagLinearOperator) and other.size(-1) == self.size(-1):
            return DenseLinearOperator(self.tensor * other._diagonal().unsqueeze(-2))
        return super().matmul(other)

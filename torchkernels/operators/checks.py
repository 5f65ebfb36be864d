"""Errors that several operators share."""

from linear_operator import LinearOperator
from torch import Tensor


def check_vectors(operator: LinearOperator, rhs: Tensor) -> None:
    if rhs.dtype != operator.dtype or rhs.device != operator.device:
        raise TypeError(
            f"The right-hand side is {rhs.dtype} on {rhs.device}, and the matrix {operator.dtype} on {operator.device}."
        )

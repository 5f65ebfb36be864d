"""What the solvers may ask of a covariance, beyond the methods of any LinearOperator."""

import torch
from linear_operator import LinearOperator
from torch import Tensor


def widened(operator: LinearOperator) -> LinearOperator:
    return operator if operator.dtype == torch.float64 else operator.type(torch.float64)


class Signal(LinearOperator):
    """The defaults describe an operator with no known structure."""

    def check_definite(self) -> None:
        """Raises if theory says that this is not a covariance."""

    def low_rank(self) -> tuple[Tensor, Tensor] | None:
        """float64 `features` (..., n, rank) and `scales` (..., 1, rank), if this is (features · scales) @ featuresᵀ."""
        return None

    def positions(self) -> Tensor | None:
        """Coordinates in which the nearest points covary most."""
        return None

    def submatrices(self, index: Tensor) -> Tensor:
        """self[index[b]][:, index[b]] for each b. Asked only of an operator that has `positions`."""
        raise NotImplementedError

    def density(self) -> float:
        """The fraction of the entries that a product visits."""
        return 1.0

    def num_axes(self) -> int:
        """How many coordinates an entry takes to evaluate."""
        return 0

    def can_iterate(self) -> bool:
        """Whether products are cheap enough for conjugate gradients."""
        return True

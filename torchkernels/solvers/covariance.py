"""What the solvers may ask of a covariance, beyond the methods of any LinearOperator."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from linear_operator import LinearOperator
from torch import Tensor
from torch.nn.functional import pad


def widened(operator: LinearOperator) -> LinearOperator:
    return operator if operator.dtype == torch.float64 else operator.type(torch.float64)


def each_member(covariance: Covariance) -> list[Covariance]:
    return [covariance[place] if place else covariance for place in np.ndindex(covariance.batch_shape)]


def stacked(values: list[Tensor], batch_shape: torch.Size) -> Tensor:
    """A batch of the `values` of each member."""
    return torch.stack(values).unflatten(0, batch_shape) if batch_shape else values[0]


def member_positions(covariance: Covariance) -> Tensor | None:
    """`positions` for a batch. In a sum each member takes those of its own part, so some may have fewer axes."""
    found = [own for member in each_member(covariance) if (own := member.positions()) is not None]
    if len(found) > 1:
        axes = max(own.shape[1] for own in found)
        found = [pad(own, (0, axes - own.shape[1])) for own in found]
    return stacked(found, covariance.batch_shape) if found else None


class Features(NamedTuple):
    """The matrix (rows · scales) @ columnsᵀ, in float64. `scales` is (..., 1, rank)."""

    rows: Tensor
    scales: Tensor
    columns: Tensor


class KroneckerTerms(NamedTuple):
    """The Kronecker product of `factors`, plus I ⊗ `noise`, which is as large as the last factor or else 1 × 1."""

    factors: tuple[Covariance, ...]
    noise: Tensor


class Covariance(LinearOperator):
    """The defaults describe an operator with no known structure. `to_dense` gives memory that may be overwritten."""

    def parts(self) -> tuple[Covariance, Tensor]:
        """This operator as a covariance plus diagonal noise."""
        return self, torch.zeros(self.shape[:-1], dtype=self.dtype, device=self.device)

    def check_definite(self) -> None:
        """Raises if theory says that this is not a covariance."""

    def features(self) -> Features | None:
        """Its factors, if it has low rank."""
        return None

    def kronecker_terms(self) -> KroneckerTerms | None:
        return None

    def independent_tasks(self) -> Covariance | None:
        """The batch (..., tasks, n, n), if this interleaves independent tasks."""
        return None

    def positions(self) -> Tensor | None:
        """(n, axes) coordinates in which the nearest points covary most. None if single entries are dear."""
        return None

    def submatrices(self, index: Tensor) -> Tensor:
        """self[index[b]][:, index[b]] for each b. Asked only of an operator that has `positions`."""
        return self._get_indices(*torch.broadcast_tensors(index.unsqueeze(-1), index.unsqueeze(-2)))

    def joint_positions(self) -> Tensor | None:
        """`positions` of the rows and then of the columns, in one frame."""
        return None

    def blocks(self, rows: Tensor, columns: Tensor) -> Tensor:
        """self[rows[b]][:, columns[b]] for each b. Asked only of an operator that has `joint_positions`."""
        raise NotImplementedError

    def density(self) -> float:
        """The work of a product, as a fraction of that of visiting every entry."""
        return 1.0

    def num_axes(self) -> int:
        """How many coordinates an entry takes to evaluate."""
        return 0

    def can_replay(self) -> bool:
        """Whether a product, after the first, is the same launches of ours each time, on this device alone."""
        return False

    def can_iterate(self) -> bool:
        """Whether products are cheap enough for conjugate gradients."""
        return True

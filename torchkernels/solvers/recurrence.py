"""One iteration of conjugate gradients. It works in place, so that a CUDA graph can replay it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

from ..backends import selection
from ..backends.blocked import BlockedTiles
from ..backends.compiled import CompilerFailure, give_way
from ..formula.terms import CONSTANT

Map = Callable[[Tensor], Tensor]

_EXHAUSTED = 1e-32  # Of the first error: float64's resolution, squared. A column stops there.


class Recurrence:
    """Vectors are (..., n, columns), and each of the `numbers` is (..., columns)."""

    def __init__(self, multiply: Map, precondition: Map, rhs: Tensor) -> None:
        self.multiply, self.precondition = multiply, precondition
        self.solution, self.residual = torch.zeros_like(rhs), rhs.clone()
        self.direction = precondition(self.residual)
        self.numbers = rhs.new_zeros(6, *rhs.shape[:-2], rhs.shape[-1])
        self.step, self.ratio, self.error, self.previous, self.energy, self.exhausted = self.numbers
        self.coefficients = self.numbers[:2]
        torch.mul(self.error.copy_(vecdot(self.residual, self.direction, dim=-2)), _EXHAUSTED, out=self.exhausted)

    def advance(self) -> None:
        self._descend(self.multiply(self.direction))
        self._turn(self.precondition(self.residual))

    def _descend(self, product: Tensor) -> None:
        """Steps along the direction, whose `product` with the matrix is given."""
        curvature = vecdot(self.direction, product, dim=-2)
        step = torch.div(self.error, curvature, out=self.step).masked_fill_(self.error <= self.exhausted, 0)
        self.solution.addcmul_(self.direction, step.unsqueeze(-2))
        self.residual.addcmul_(product, step.unsqueeze(-2), value=-1)
        self.energy.addcmul_(self.previous.copy_(self.error), step)

    def _turn(self, preconditioned: Tensor) -> None:
        """Finds the next direction, from the `preconditioned` residual."""
        torch.sum(self.residual * preconditioned, -2, out=self.error)
        torch.div(self.error, self.previous, out=self.ratio).masked_fill_(self.previous <= self.exhausted, 0)
        torch.addcmul(preconditioned, self.direction, self.ratio.unsqueeze(-2), out=self.direction)


class FusedRecurrence(Recurrence):
    """Each half of an iteration is two Triton kernels. The first changes nothing, so torch can take over."""

    is_broken = False

    def __init__(self, multiply: Map, precondition: Map, rhs: Tensor) -> None:
        super().__init__(multiply, lambda vectors: precondition(vectors).contiguous(), rhs.contiguous())

    def _descend(self, product: Tensor) -> None:
        if not self._fused("descend", self.direction, product.double().contiguous()):
            super()._descend(product)

    def _turn(self, preconditioned: Tensor) -> None:
        if not self._fused("turn", self.residual, preconditioned):
            super()._turn(preconditioned)

    def _fused(self, name: str, left: Tensor, right: Tensor) -> bool:
        from ..backends.cuda import updates

        if not FusedRecurrence.is_broken:
            try:
                updates.update(name, left, right, self.solution, self.residual, self.direction, self.numbers)
            except CompilerFailure as failure:
                give_way("triton", failure)
                FusedRecurrence.is_broken = True
        return not FusedRecurrence.is_broken


def recurrence(multiply: Map, precondition: Map, rhs: Tensor) -> Recurrence:
    fusable = rhs.is_cuda and rhs.dtype == torch.float64 and selection.choose(CONSTANT, rhs.device) is not BlockedTiles
    return (FusedRecurrence if fusable else Recurrence)(multiply, precondition, rhs)

"""Constraints with a closed end. Its raw value is finite and has a gradient, so training can leave it."""

import math

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.utils.transforms import inv_softplus
from torch import Tensor
from torch.nn.functional import softplus


def _fold(raw: Tensor) -> Tensor:
    """|raw|, with slope 1 at 0."""
    return torch.where(raw < 0, -raw, raw)


class UpTo(Interval):
    """(0, upper_bound]. A raw value that passes the closed end is reflected."""

    def __init__(self, upper_bound: float) -> None:
        super().__init__(0.0, upper_bound)

    def _top(self) -> tuple[Tensor, Tensor]:
        # A state_dict brings its own bound, so one that is infinite must be served by the same class.
        unbounded = self.upper_bound == math.inf
        return unbounded, self.upper_bound.masked_fill(unbounded, 1.0)

    def transform(self, tensor: Tensor) -> Tensor:
        unbounded, top = self._top()
        return top * torch.where(unbounded, -tensor, -_fold(tensor)).exp()

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        return (self._top()[1] / transformed_tensor).log()


class NonNegative(GreaterThan):
    """[0, ∞). Positive values are stored as by GPyTorch's `Positive`.

    0 lies on a second branch, a reflection around a raw value so low that softplus gives 0 there too.
    """

    _ZERO, _BRANCH = -128.0, -100.0

    def __init__(self) -> None:
        super().__init__(0.0)

    def transform(self, tensor: Tensor) -> Tensor:
        return torch.where(tensor > self._BRANCH, softplus(tensor), _fold(self._ZERO - tensor))

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        raw = inv_softplus(transformed_tensor)
        return torch.where(raw > self._BRANCH, raw, self._ZERO - transformed_tensor)

    def as_stock(self, raw: Tensor) -> Tensor:
        """The raw value that has the same meaning under `Positive`."""
        if (raw > self._BRANCH).all():
            return raw
        return torch.where(raw > self._BRANCH, raw, self.inverse_transform(self.transform(raw)))


class Unconstrained(Interval):
    def __init__(self) -> None:
        super().__init__(-math.inf, math.inf, transform=None, inv_transform=None)

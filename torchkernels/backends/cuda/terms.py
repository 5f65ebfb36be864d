"""Squared distances and dot products on tensor cores: their operands, and their gradients by way of moments."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...formula.terms import Term
from ..distances import centred
from ..interface import Tiles
from . import operands
from .operands import Distances, Factors, Packed
from .variant import moment_width

_MAX_CANCELLATION = {torch.float32: 100, torch.float64: 1e4}  # What leaves a tenth of the contract for gradients.


class TermOperands:
    """One term of a batch of matrices. Each operand is made once."""

    def __init__(self, term: Term, tiles: Tiles) -> None:
        self.term, self.formula, self.dtype = term, tiles.formula, tiles.rows.dtype
        self.weight = tiles.parameters[:, None, term.weight : term.weight + term.size]
        y = tiles.columns.narrow(-1, term.axis, term.size)
        x = y if tiles.rows is tiles.columns else tiles.rows.narrow(-1, term.axis, term.size)
        self.x, self.y = (x, y) if term.is_dot else centred(x, None if x is y else y, self.weight)
        """The points, in the coordinates in which gradients are summed."""

    @cached_property
    def distances(self) -> Distances | None:
        if self.term.is_dot:
            return None
        return operands.squared_distances(self.x, self.y, self.dtype, self.formula.smooth)

    @cached_property
    def factors(self) -> Factors | None:
        """None for distances between points that are not finite."""
        if self.term.is_dot:
            return operands.inner_products(self.x * self.weight, self.y)
        return self.distances.factors if self.distances else None

    @property
    def arguments(self) -> dict[str, Any]:
        assert self.factors
        return self.factors._asdict() | ({"cuts": self.distances.cuts} if self.distances else {})

    @property
    def num_powers(self) -> int:
        return self.term.size * (1 + self.term.distance)

    @cached_property
    def powers(self) -> Packed:
        """The columns' coordinates and, for a distance, their squares. The adjoints times these are the moments."""
        powers = torch.cat([self.y, self.y.square()], -1) if self.term.distance else self.y
        return operands.pack(powers.to(self.dtype), moment_width(self.num_powers))

    def add_gradient(self, sums: Tensor, moments: Tensor) -> bool:
        """Adds it to each row's `sums`, from Σⱼ adjointᵢⱼ · (1, yⱼ, yⱼ²). Says whether enough digits were left."""
        term, x, weight, learnable = self.term, self.x, self.weight, self.formula.learnable
        zeroth, first, second = moments[..., :1], moments[..., 1 : 1 + term.size], moments[..., 1 + term.size :]
        if term.distance:
            offsets = x * zeroth - first
            spreads = x * (offsets - first) + second
            summed, left = (
                torch.linalg.vector_norm(part, dim=(1, 2))
                for part in (x.square() * zeroth.abs() + second.abs(), spreads)
            )
            if ((summed > _MAX_CANCELLATION[self.dtype] * left) | (weight == 0).any(-1)[:, 0]).any():
                return False
            weight_slope, point_slope = 2 / weight * spreads, 2 * weight * offsets
        else:
            weight_slope, point_slope = x * first, weight * first
        if not term.fixed_weight:
            sums.narrow(-1, learnable.index(term.weight), term.size).add_(weight_slope)
        if sums.shape[-1] > len(learnable):
            sums.narrow(-1, len(learnable) + term.axis, term.size).add_(point_slope)
        return True

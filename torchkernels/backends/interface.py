"""What every backend supplies, and the data that it is given. Tensors here have exactly one batch dimension."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..formula.terms import Formula

TILE = 64
"""Points per tile: the unit in which work is sorted, skipped and shared."""


@dataclass(frozen=True, eq=False)
class Runs:
    """The columns to visit. Group g covers each [start, stop) in `bounds[offsets[g]:offsets[g + 1]]`.

    A group is a tile of rows when tiles are skipped, and otherwise one of the parts into which the columns are split.
    """

    offsets: Tensor
    bounds: Tensor

    @cached_property
    def pairs(self) -> int:
        """How many are visited, where a group is a tile of rows."""
        return int(self.bounds.diff().sum()) * TILE


class LowRank(NamedTuple):
    """The matrix left @ rightᵀ."""

    left: Tensor
    right: Tensor

    def to(self, dtype: torch.dtype) -> "LowRank":
        return LowRank(self.left.to(dtype), self.right.to(dtype))

    def tensors(self) -> tuple[Tensor, ...]:
        return self

    def transposed(self) -> "LowRank":
        return LowRank(self.right, self.left)

    def plus_transpose(self) -> "LowRank":
        return LowRank(torch.cat([self.left, self.right], -1), torch.cat([self.right, self.left], -1))


class Stored(NamedTuple):
    """A dense matrix, plus its transpose if `symmetrised`."""

    matrix: Tensor
    symmetrised: bool = False

    def to(self, dtype: torch.dtype) -> "Stored":
        return Stored(self.matrix.to(dtype), self.symmetrised)

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.matrix,)

    def transposed(self) -> "Stored":
        return Stored(self.matrix.mT, self.symmetrised)

    def plus_transpose(self) -> "Stored":
        return Stored(self.matrix, symmetrised=True)


Cotangent = LowRank | Stored
Gradient = tuple[Tensor, Tensor | None]
"""In the parameters and, if asked for, in the rows."""


@dataclass(eq=False)
class Tiles:
    """The matrices k(rows, columns), shaped (batch, n, m)."""

    formula: Formula
    parameters: Tensor
    rows: Tensor
    columns: Tensor
    runs: Runs | None = None
    """The columns that matter to each tile of rows, or None for all."""
    skips_tiles: ClassVar[bool] = True

    def __post_init__(self) -> None:
        """Checks the tensors, where that is left to the backend."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), self.rows.shape[1], self.columns.shape[1]

    @property
    def density(self) -> float:
        """The work of a product, as a fraction of that of visiting every pair."""
        return 1.0 if self.runs is None else self.runs.pairs / (self.shape[1] * self.shape[2])

    @property
    def transposed(self) -> Self:
        """Of tiles that skip nothing."""
        return self if self.rows is self.columns and self.formula.symmetric else self._swapped

    @cached_property
    def _swapped(self) -> Self:
        return replace(self, formula=self.formula.transposed, rows=self.columns, columns=self.rows)

    def matmul(self, rhs: Tensor) -> Tensor:
        raise NotImplementedError

    def dense(self) -> Tensor:
        raise NotImplementedError

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        """Of Σ cotangent ∘ K."""
        raise NotImplementedError

    def tangents(self, rhs: Tensor) -> Tensor:
        """(∂K/∂parameter) @ rhs for each parameter, shaped (batch, n, parameters). `rhs` has one column."""
        raise NotImplementedError


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)

"""Runs a long formula as the sum or the product of its pieces, each on a compiled backend."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import accumulate

import torch
from torch import Tensor

from ..formula.splitting import Piece, split
from ..formula.terms import Formula
from .blocked import BlockedTiles
from .compiled import CompiledTiles
from .elementwise import indices_on
from .interface import Cotangent, Gradient, Runs, Stored, Tiles


def make_tiles(
    backend: type[Tiles], formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor, runs: Runs | None = None
) -> Tiles:
    found = split(formula) if issubclass(backend, CompiledTiles) else None
    if found is None:
        return backend(formula, parameters, rows, columns, runs)
    kind = _Product if found.product else Sum
    return kind(
        formula,
        parameters,
        rows,
        columns,
        runs,
        make=partial(make_tiles, backend, runs=None if found.product else runs),
    )


@dataclass(eq=False)
class _Pieces(Tiles):
    make: Callable[[Formula, Tensor, Tensor, Tensor], Tiles] = field(kw_only=True)

    @property
    def pieces(self) -> tuple[Piece, ...]:
        found = split(self.formula)
        assert found is not None
        return found.pieces

    def _tiles(self, parameters: Tensor, rows: Tensor, columns: Tensor) -> list[Tiles]:
        def select(tensor: Tensor, entries: tuple[int, ...]) -> Tensor:
            return tensor.index_select(-1, indices_on(entries, tensor.device))

        found = []
        for formula, entries, axes in self.pieces:
            own = select(rows, axes)
            others = own if columns is rows else select(columns, axes)
            found.append(self.make(formula, select(parameters, entries), own, others))
        return found

    def _gathered(self, parameters: Tensor, rows: Tensor, gradients: Iterable[Gradient], wants_rows: bool) -> Gradient:
        totals = torch.zeros_like(parameters), torch.zeros_like(rows)
        for piece, slopes in zip(self.pieces, gradients, strict=True):
            for total, entries, slope in zip(totals, piece[1:], slopes, strict=True):
                if slope is not None:
                    total.index_add_(-1, indices_on(entries, total.device), slope)
        return totals[0], totals[1] if wants_rows else None


class Sum(_Pieces):
    @cached_property
    def _summands(self) -> list[Tiles]:
        return self._tiles(self.parameters, self.rows, self.columns)

    @property
    def density(self) -> float:
        return sum(tiles.density for tiles in self._summands) / len(self._summands)

    def matmul(self, rhs: Tensor) -> Tensor:
        return reduce(Tensor.add_, (tiles.matmul(rhs) for tiles in self._summands))

    def dense(self) -> Tensor:
        return reduce(Tensor.add_, (tiles.dense() for tiles in self._summands))

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        gradients = (tiles.gradient(cotangent, wants_rows) for tiles in self._summands)
        return self._gathered(self.parameters, self.rows, gradients, wants_rows)

    def tangents(self, rhs: Tensor) -> Tensor:
        total = rhs.new_zeros(*self.shape[:2], self.formula.num_parameters)
        for piece, tiles in zip(self.pieces, self._summands, strict=True):
            total.index_add_(-1, indices_on(piece.parameters, total.device), tiles.tangents(rhs))
        return total


class _Product(_Pieces, BlockedTiles):
    """The pieces' dense blocks, multiplied."""

    def _stored_per_pair(self) -> int:
        return len(self.pieces)

    def _factors(self, b: slice, i: slice, j: slice) -> list[Tiles]:
        return self._tiles(self.parameters[b], self.rows[b, i], self.columns[b, j])

    def _block(self, b: slice, i: slice, j: slice) -> Tensor:
        return reduce(Tensor.mul_, (tiles.dense() for tiles in self._factors(b, i, j)))

    def tangents(self, rhs: Tensor) -> Tensor:
        return BlockedTiles(self.formula, self.parameters, self.rows, self.columns, self.runs).tangents(rhs)

    def _block_gradient(self, b: slice, i: slice, j: slice, weights: Tensor, wants_rows: bool) -> Gradient:
        factors = self._factors(b, i, j)
        blocks = [tiles.dense() for tiles in factors]
        # Each factor's cotangent is the product of all the others, which dividing would lose at a zero.
        before = accumulate(blocks[:-1], operator.mul, initial=weights)
        after = [*accumulate(blocks[:0:-1], operator.mul, initial=torch.ones_like(weights))][::-1]
        gradients = (
            tiles.gradient(Stored(left * right), wants_rows)
            for tiles, left, right in zip(factors, before, after, strict=True)
        )
        return self._gathered(self.parameters[b], self.rows[b, i], gradients, wants_rows)

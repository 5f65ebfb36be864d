"""One batch of kernel matrices, prepared once for any number of products and gradients."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.terms import Formula
from . import sharing, spatial
from .interface import Cotangent, LowRank, Stored, Tiles
from .pieces import make_tiles

_MAX_ROUNDING = 1e-6  # In lengthscales.


class Slopes(NamedTuple):
    parameters: Tensor
    rows: Tensor | None
    columns: Tensor | None


class _Layout(NamedTuple):
    tiles: Tiles
    rows: Tensor | None
    """Which rows the tiles hold, or None for all in order."""
    columns: Tensor | None


def slopes(
    gradient: Callable[[bool, Cotangent, bool], tuple[Tensor, Tensor | None]],
    cotangent: Cotangent,
    symmetric: bool,
    wants_rows: bool,
    wants_columns: bool,
) -> Slopes:
    """All gradients, from `gradient(transposed, cotangent, wants_rows)`, which knows only those of the rows."""
    if symmetric and wants_rows:
        # A point is both a row and a column. One pass over W + Wᵀ serves both, and counts the parameters twice.
        parameter_slopes, point_slopes = gradient(False, cotangent.plus_transpose(), True)
        return Slopes(parameter_slopes / 2, point_slopes, None)
    row_slopes = column_slopes = None
    if wants_columns:
        parameter_slopes, column_slopes = gradient(True, cotangent.transposed(), True)
    if wants_rows or not wants_columns:
        parameter_slopes, row_slopes = gradient(False, cotangent, wants_rows)
    return Slopes(parameter_slopes, row_slopes, column_slopes)


class Engine:
    """k(rows, columns) for (batch, n, axes) points, where `columns=None` stands for the rows. Call it without autograd.

    Points may be float64 under float32 parameters. They are rounded if that moves them by a negligible distance.
    """

    def __init__(
        self,
        backend: type[Tiles],
        group: Any,
        formula: Formula,
        parameters: Tensor,
        rows: Tensor,
        columns: Tensor | None,
    ) -> None:
        self.backend, self.group, self.formula, self.symmetric = backend, group, formula, columns is None
        self.dtype = parameters.dtype
        points = [rows] if columns is None else [rows, columns]
        if rows.dtype != self.dtype and all(self._survives_rounding(parameters, side) for side in points):
            points = [side.to(self.dtype) for side in points]
        points = [side.detach().contiguous() for side in points]
        self.tiles = make_tiles(
            backend, formula, parameters.detach().to(points[0].dtype).contiguous(), points[0], points[-1]
        )

    def _survives_rounding(self, parameters: Tensor, points: Tensor) -> bool:
        errors = (points - points.to(self.dtype)).abs().amax(1)
        moves = [
            errors.narrow(1, term.axis, term.size) * parameters.narrow(1, term.weight, term.size)
            for term in self.formula.terms
        ]
        return not moves or bool(torch.cat(moves, 1).abs().max() <= _MAX_ROUNDING)

    @property
    def transposed(self) -> "Engine":
        return self if self.symmetric else self._swapped

    @cached_property
    def _swapped(self) -> "Engine":
        engine = copy(self)
        engine.formula, engine.tiles = self.formula.transposed, self.tiles.transposed
        for name in ("_layout", "density"):
            vars(engine).pop(name, None)
        return engine

    @cached_property
    def _layout(self) -> _Layout:
        tiles = self.tiles
        batch, n, _ = tiles.shape
        sorting = None
        if self.symmetric and batch == 1 and self.backend.skips_tiles:
            sorting = spatial.sort_if_sparse(self.formula, tiles.parameters[0], tiles.rows[0])
        own = None if self.group is None else sharing.own_rows(n, self.group, tiles.rows.device)
        if sorting is None:
            return _Layout(
                tiles
                if own is None
                else make_tiles(self.backend, self.formula, tiles.parameters, tiles.rows[:, own], tiles.columns),
                own,
                None,
            )
        rows = sorting.points if own is None else sorting.points[own]
        runs = spatial.near_runs(self.formula, tiles.parameters[0], rows, sorting) if len(rows) else None
        columns = sorting.points[None]
        sparse = make_tiles(
            self.backend, self.formula, tiles.parameters, columns if own is None else rows[None], columns, runs
        )
        return _Layout(sparse, sorting.order if own is None else sorting.order[own], sorting.order)

    @cached_property
    def density(self) -> float:
        """The fraction of pairs that a product visits."""
        tiles = self._layout.tiles
        visited = (
            tiles.shape[1] * tiles.shape[2] if tiles.runs is None else tiles.runs.bounds.diff().sum() * spatial.TILE
        )
        visited = sharing.total(torch.as_tensor(visited, device=tiles.rows.device), self.group)
        return min(1.0, int(visited) / (self.tiles.shape[1] * self.tiles.shape[2]))

    def dense(self) -> Tensor:
        return self.tiles.dense().to(self.dtype)

    def matmul(self, rhs: Tensor) -> Tensor:
        tiles = self._check_ranks(rhs).tiles
        rhs = self._select(rhs, self._layout.columns)
        result = tiles.matmul(rhs) if tiles.shape[1] else rhs[:, :0]
        if tiles.runs is not None:
            # NaN in a column of `rhs` reaches every row, skipped or not.
            result += (rhs * 0).sum(1, keepdim=True)
        return self._all_rows(result.to(self.dtype))

    def tangents(self, rhs: Tensor) -> Tensor:
        tiles = self._check_ranks(rhs).tiles
        rhs = self._select(rhs, self._layout.columns)
        result = tiles.tangents(rhs) if tiles.shape[1] else rhs.new_zeros(len(rhs), 0, self.formula.num_parameters)
        return self._all_rows(result.to(self.dtype))

    def slopes(self, cotangent: Cotangent, wants_rows: bool, wants_columns: bool) -> Slopes:
        return slopes(
            lambda transposed, *args: (self.transposed if transposed else self)._gradient(*args),
            cotangent,
            self.symmetric,
            wants_rows,
            wants_columns,
        )

    def _gradient(self, cotangent: Cotangent, wants_rows: bool) -> tuple[Tensor, Tensor | None]:
        if isinstance(cotangent, Stored):
            return self.tiles.gradient(cotangent.to(self.tiles.rows.dtype), wants_rows)
        tiles, rows, columns = self._check_ranks(cotangent.left)
        cotangent = LowRank(self._select(cotangent.left, rows), self._select(cotangent.right, columns))
        if tiles.shape[1]:
            parameter_slopes, point_slopes = tiles.gradient(cotangent, wants_rows)
        else:
            parameter_slopes, point_slopes = torch.zeros_like(tiles.parameters), tiles.rows
        parameter_slopes = sharing.total(parameter_slopes, self.group)
        if point_slopes is None or not wants_rows:
            return parameter_slopes, None
        if tiles.runs is not None:
            point_slopes = point_slopes + (cotangent.right * 0).sum()
        return parameter_slopes, self._all_rows(point_slopes)

    def _check_ranks(self, vectors: Tensor) -> _Layout:
        if self.group is not None:
            tiles = self.tiles
            sharing.require_agreement(
                self.group, parameters=tiles.parameters, x1=tiles.rows, x2=tiles.columns, vectors=vectors
            )
        return self._layout

    def _select(self, vectors: Tensor, index: Tensor | None) -> Tensor:
        vectors = vectors.to(self.tiles.rows.dtype)
        return vectors if index is None else vectors.index_select(1, index)

    def _all_rows(self, values: Tensor) -> Tensor:
        """Puts this rank's sorted rows back in place, and adds the other ranks'."""
        rows = self._layout.rows
        if rows is None:
            return values
        placed = values.new_zeros(len(values), self.tiles.shape[1], values.shape[2]).index_copy_(1, rows, values)
        return sharing.total(placed, self.group)

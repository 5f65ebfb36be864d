"""One batch of kernel matrices, prepared once for any number of products and gradients."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.terms import Formula
from .interface import Cotangent, Gradient, Stored, Tiles
from .layouts import arranged
from .pieces import make_tiles

MAX_POINT_ROUNDING = 1e-6  # In lengthscales: what float32 may move a point.


class Slopes(NamedTuple):
    parameters: Tensor
    rows: Tensor | None
    columns: Tensor | None


def slopes(
    gradient: Callable[[bool, Cotangent, bool], Gradient],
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
        return not moves or bool(torch.cat(moves, 1).abs().max() <= MAX_POINT_ROUNDING)

    @property
    def transposed(self) -> "Engine":
        return self if self.symmetric else self._swapped

    @cached_property
    def _swapped(self) -> "Engine":
        engine = copy(self)
        engine.formula, engine.tiles = self.formula.transposed, self.tiles.transposed
        vars(engine).pop("_layout", None)
        return engine

    @cached_property
    def _layout(self) -> Tiles:
        return arranged(self.backend, self.group, self.dtype, self.tiles)

    @property
    def density(self) -> float:
        """The work of a product, as a fraction of that of visiting every pair."""
        return self._layout.density

    def dense(self) -> Tensor:
        return self.tiles.dense().to(self.dtype)

    def matmul(self, rhs: Tensor) -> Tensor:
        return self._layout.matmul(rhs.to(self.tiles.rows.dtype)).to(self.dtype)

    def tangents(self, rhs: Tensor) -> Tensor:
        return self._layout.tangents(rhs.to(self.tiles.rows.dtype)).to(self.dtype)

    def slopes(self, cotangent: Cotangent, wants_rows: bool, wants_columns: bool) -> Slopes:
        return slopes(
            lambda transposed, *args: (self.transposed if transposed else self)._gradient(*args),
            cotangent.to(self.tiles.rows.dtype),
            self.symmetric,
            wants_rows,
            wants_columns,
        )

    def _gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        # A stored cotangent is that of a dense matrix, which is neither approximated nor shared among ranks.
        return (self.tiles if isinstance(cotangent, Stored) else self._layout).gradient(cotangent, wants_rows)

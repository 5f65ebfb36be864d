"""Operators whose structure a choice of rows would break, and such choices of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import memory
from ..backends.pairwise import exact_matmul
from ..batching import same_index, takes_all
from ..solvers.covariance import Features
from .exact import EVERYTHING, ExactOperator, adopt

_MAX_GATHERED_ENTRIES = 2**22  # A submatrix this small is formed, which costs less than a product with the whole.


class Selection(NamedTuple):
    """Indices that all members of a batch share. As a keyword they escape LinearOperator's batch logic."""

    rows: Tensor
    columns: Tensor


class StructuredOperator(ExactOperator):
    """An operator whose products need all of it, so that indexing gives a `Submatrix`."""

    def dense_block(self, rows: Tensor, columns: Tensor) -> Tensor:
        raise NotImplementedError

    def _aligned(self, rows: slice, columns: slice) -> ExactOperator | None:
        """These rows and columns with the structure kept, if it can be."""
        return None

    def _of_members(self, batch_indices: tuple[Any, ...]) -> StructuredOperator:
        parts = [
            adopt(part._getitem(EVERYTHING, EVERYTHING, *batch_indices, *[EVERYTHING] * (part.dim() - self.dim())))
            for part in self._args
        ]
        return type(self)(*parts, **self._kwargs)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> ExactOperator:
        whole = self if takes_all(batch_indices) else self._of_members(batch_indices)
        if takes_all((row_index, col_index)):
            return whole
        sliced = isinstance(row_index, slice) and isinstance(col_index, slice)
        if sliced and (aligned := whole._aligned(row_index, col_index)) is not None:
            return aligned
        rows = torch.arange(self.size(-2), device=self.device)[row_index]
        same = same_index(row_index, col_index) and self.is_square
        return whole._selected(rows, rows if same else torch.arange(self.size(-1), device=self.device)[col_index])

    def _selected(self, rows: Tensor, columns: Tensor) -> ExactOperator:
        in_order = all(
            torch.equal(index, torch.arange(size, device=index.device))
            for index, size in zip((rows, columns), self.matrix_shape, strict=True)
        )
        return self if in_order else Submatrix(self, selection=Selection(rows, columns))

    def to_dense(self) -> Tensor:
        memory.require(self.shape, self.dtype, self.device, 2, "A dense matrix", "Products and solves need none.")
        return self._dense()

    def _dense(self) -> Tensor:
        raise NotImplementedError


class Submatrix(StructuredOperator):
    """Some rows and columns of `whole`, whose structure its products keep."""

    def __init__(self, whole: StructuredOperator, *, selection: Selection) -> None:
        self.whole, self.selection = whole, selection
        self.rows, self.columns = (index.to(whole.device) for index in selection)
        super().__init__(whole, selection=selection)

    def _size(self) -> torch.Size:
        return torch.Size([*self.whole.batch_shape, len(self.rows), len(self.columns)])

    def _transpose_nonbatch(self) -> ExactOperator:
        return Submatrix(self.whole.mT, selection=Selection(self.columns, self.rows))

    def _expand_batch(self, batch_shape: Sequence[int]) -> ExactOperator:
        return Submatrix(self.whole._expand_batch(batch_shape), selection=self.selection)

    def _mul_constant(self, other: Tensor) -> ExactOperator:
        return Submatrix(self.whole._mul_constant(other), selection=self.selection)

    def _selected(self, rows: Tensor, columns: Tensor) -> ExactOperator:
        own = self.rows[rows]
        return self.whole._selected(
            own, own if rows is columns and self.rows is self.columns else self.columns[columns]
        )

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self.matmul(rhs)
        if self.shape.numel() <= _MAX_GATHERED_ENTRIES and self.density() > 1:
            return exact_matmul(self.to_dense(), rhs)
        spread = rhs.new_zeros(*rhs.shape[:-2], self.whole.size(-1), rhs.shape[-1]).index_add(-2, self.columns, rhs)
        return self.whole._matmul(spread).index_select(-2, self.rows)

    def _dense(self) -> Tensor:
        return self.whole.dense_block(self.rows, self.columns)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        return self.whole._get_indices(self.rows[row_index], self.columns[col_index], *batch_indices)

    def _diagonal(self) -> Tensor:
        return self.whole._diagonal()[..., self.rows] if self.rows is self.columns else super()._diagonal()

    def pointwise(self) -> ExactOperator | None:
        form = self.whole.pointwise()
        return None if form is None else form.block(self.rows, self.columns)

    def check_definite(self) -> None:
        self.whole.check_definite()

    def can_iterate(self) -> bool:
        return self.whole.can_iterate()

    def features(self) -> Features | None:
        found = self.whole.features()
        return found and Features(found.rows[..., self.rows, :], found.scales, found.columns[..., self.columns, :])

    def positions(self) -> Tensor | None:
        found = self.whole.positions() if self.rows is self.columns else None
        return None if found is None else found[self.rows]

    def submatrices(self, index: Tensor) -> Tensor:
        return self.whole.submatrices(self.rows[index])

    def density(self) -> float:
        return self.whole.density() * self.whole.shape.numel() / max(1, self.shape.numel())

    def num_axes(self) -> int:
        return self.whole.num_axes()

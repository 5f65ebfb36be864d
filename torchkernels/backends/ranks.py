"""One matrix among the ranks of a process group: a rank's share of its pairs, and the sum of the shares."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from . import halves, sharing
from .interface import Cotangent, Gradient, LowRank, Runs, Tiles
from .pieces import make_tiles


@dataclass(eq=False)
class OwnRows(Tiles):
    """All pairs in this rank's rows, and zeros in the others."""

    backend: type[Tiles] = field(kw_only=True)
    group: Any = field(kw_only=True)

    @cached_property
    def _index(self) -> Tensor:
        return sharing.own_rows(self.shape[1], self.group, self.rows.device)

    @cached_property
    def _own(self) -> Tiles:
        return make_tiles(self.backend, self.formula, self.parameters, self.rows[:, self._index], self.columns)

    def _placed(self, values: Tensor | None, width: int) -> Tensor:
        placed = self.rows.new_zeros(*self.shape[:2], width)
        return placed if values is None else placed.index_copy_(1, self._index, values)

    def matmul(self, rhs: Tensor) -> Tensor:
        return self._placed(self._own.matmul(rhs) if len(self._index) else None, rhs.shape[-1])

    def tangents(self, rhs: Tensor) -> Tensor:
        return self._placed(self._own.tangents(rhs) if len(self._index) else None, self.formula.num_parameters)

    def _gradient_over(self, runs: Runs, cotangent: LowRank) -> Tensor:
        tiles = make_tiles(self.backend, self.formula, self.parameters, self._own.rows, self.columns, runs)
        return tiles.gradient(cotangent, False)[0]

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        if len(self._index) and self.shape[0] == 1 and halves.pays(self, cotangent, wants_rows):
            return halves.gradient(self._gradient_over, cotangent, self._index), None
        left, right = cotangent.tensors()
        parameter_slopes, point_slopes = torch.zeros_like(self.parameters), None
        if len(self._index):
            parameter_slopes, point_slopes = self._own.gradient(LowRank(left[:, self._index], right), wants_rows)
        return parameter_slopes, self._placed(point_slopes, self.formula.num_axes) if wants_rows else None


@dataclass(eq=False)
class AllRanks(Tiles):
    """Adds up the ranks' `share`s, once it has seen that they were given the same."""

    share: Tiles = field(kw_only=True)
    group: Any = field(kw_only=True)

    @property
    def density(self) -> float:
        return self.share.density

    def _require_agreement(self, vectors: Tensor) -> None:
        sharing.require_agreement(
            self.group, parameters=self.parameters, x1=self.rows, x2=self.columns, vectors=vectors
        )

    def matmul(self, rhs: Tensor) -> Tensor:
        self._require_agreement(rhs)
        return sharing.total(self.share.matmul(rhs), self.group)

    def tangents(self, rhs: Tensor) -> Tensor:
        self._require_agreement(rhs)
        return sharing.total(self.share.tangents(rhs), self.group)

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        self._require_agreement(cotangent.tensors()[0])
        parameter_slopes, point_slopes = self.share.gradient(cotangent, wants_rows)
        parameter_slopes = sharing.total(parameter_slopes, self.group)
        return parameter_slopes, None if point_slopes is None else sharing.total(point_slopes, self.group)

"""Chooses how products and gradients visit a batch of matrices. Among ranks, a layout gives its shares of the sums."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..formula.splitting import Piece, split_by_axes
from ..formula.terms import Formula
from . import sharing
from .far_field.planning import MAX_DENSITY, Planner, is_large, is_very_large
from .far_field.tiles import PlannedTiles
from .interface import Cotangent, LowRank, Tiles
from .pieces import Gradient, Sum, make_tiles


def arranged(backend: type[Tiles], group: Any, precision: torch.dtype, tiles: Tiles) -> Tiles:
    """`tiles` visits all pairs. `precision` is the dtype that results will have."""

    def one(*operands: Any) -> Tiles:
        planner = Planner(backend, make_tiles(backend, *operands), precision)
        if planner.product:
            return PlannedTiles(*operands, planner=planner, group=group)
        return _all_pairs(backend, group, planner.matrix)

    def member(formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor) -> Tiles:
        if is_very_large(tiles) and (pieces := split_by_axes(formula)):
            summed = _ByAxes(formula, parameters, rows, columns, make=one)
            if summed.density * len(pieces) < MAX_DENSITY:
                return summed
        return one(formula, parameters, rows, columns)

    if backend.skips_tiles and is_large(tiles):
        members = []
        for parameters, rows, columns in zip(*(part.split(1) for part in _operands(tiles)), strict=True):
            members.append(member(tiles.formula, parameters, rows, rows if tiles.rows is tiles.columns else columns))
            if members[0].density == 1:
                break
        else:
            return members[0] if len(members) == 1 else _Members(tiles.formula, *_operands(tiles), members=members)
    return _all_pairs(backend, group, tiles)


def _operands(tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
    return tiles.parameters, tiles.rows, tiles.columns


def _all_pairs(backend: type[Tiles], group: Any, tiles: Tiles) -> Tiles:
    return tiles if group is None else _OwnRows(tiles.formula, *_operands(tiles), backend=backend, group=group)


class _ByAxes(Sum):
    """Each summand has a tree of its own, on its own axes."""

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return split_by_axes(self.formula)


@dataclass(eq=False)
class _Members(Tiles):
    """A batch, one matrix after another."""

    members: list[Tiles] = field(kw_only=True)

    @property
    def density(self) -> float:
        return sum(member.density for member in self.members) / len(self.members)

    def matmul(self, rhs: Tensor) -> Tensor:
        return torch.cat([member.matmul(own) for member, own in zip(self.members, rhs.split(1), strict=True)])

    def tangents(self, rhs: Tensor) -> Tensor:
        return torch.cat([member.tangents(own) for member, own in zip(self.members, rhs.split(1), strict=True)])

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        sides = zip(self.members, *(side.split(1) for side in cotangent.tensors()), strict=True)
        found: Any = [member.gradient(LowRank(left, right), wants_rows) for member, left, right in sides]
        parameter_slopes, point_slopes = zip(*found, strict=True)
        return torch.cat(parameter_slopes), torch.cat(point_slopes) if wants_rows else None


@dataclass(eq=False)
class _OwnRows(Tiles):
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

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        left, right = cotangent.tensors()
        parameter_slopes, point_slopes = torch.zeros_like(self.parameters), None
        if len(self._index):
            parameter_slopes, point_slopes = self._own.gradient(LowRank(left[:, self._index], right), wants_rows)
        return parameter_slopes, self._placed(point_slopes, self.formula.num_axes) if wants_rows else None

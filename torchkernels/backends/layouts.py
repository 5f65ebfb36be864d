"""Chooses how products and gradients visit a batch of matrices."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..formula.splitting import Piece, split_by_axes
from ..formula.terms import Formula
from .far_field.planning import MAX_DENSITY, Planner, is_large, is_very_large
from .far_field.tiles import PlannedTiles
from .interface import Cotangent, Gradient, LowRank, Tiles
from .pieces import Sum, make_tiles
from .ranks import AllRanks, OwnRows


def arranged(backend: type[Tiles], group: Any, precision: torch.dtype, tiles: Tiles) -> Tiles:
    """`tiles` visits all pairs. `precision` is the dtype that results will have."""
    share = _share(backend, group, precision, tiles)
    return share if group is None else AllRanks(tiles.formula, *_operands(tiles), share=share, group=group)


def _share(backend: type[Tiles], group: Any, precision: torch.dtype, tiles: Tiles) -> Tiles:
    """This rank's, or the whole if there is no `group`."""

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
    return tiles if group is None else OwnRows(tiles.formula, *_operands(tiles), backend=backend, group=group)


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

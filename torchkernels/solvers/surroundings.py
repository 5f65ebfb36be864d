"""Groups near points, and gives each group a small basis: the observations around it, the far ones averaged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.blocked import block_elements
from ..backends.spatial import Tree, split_into_tiles
from .costs import costs
from .covariance import Covariance
from .preconditioner.neighbourhoods import nearest_boxes

_AVERAGED = (1, 4, 16)
_TILE = _AVERAGED[-1]
_SEARCHED_TOGETHER = 1024  # Groups, whose lists of tiles are held at once.


class Design(NamedTuple):
    leaf: int
    """How many points a group's box holds, observations included."""
    tiles: tuple[int, int, int]
    """How many of the nearest tiles enter as single observations, as averages of 4, and as averages of 16."""


# In the order of their cost. Rough kernels need near observations singly, and noisy data need many.
DESIGNS = (
    Design(64, (16, 0, 0)),
    Design(128, (24, 24, 16)),
    Design(512, (32, 96, 128)),
    Design(1024, (16, 240, 256)),
    Design(256, (128, 32, 32)),
    Design(2048, (0, 256, 768)),
)


@dataclass(frozen=True)
class Patches:
    """Groups of rows, each padded with its last, with the boxes around their points."""

    rows: Tensor
    sizes: Tensor
    corners: Tensor
    tiles: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> Patches:
        return Patches(self.rows[index], self.sizes[index], self.corners[:, index], self.tiles)

    def seconds(self, covariance: Covariance) -> float:
        cost, covered = costs(covariance.device), _TILE * sum(self.tiles)
        size = sum(_TILE * tiles // averaged for tiles, averaged in zip(self.tiles, _AVERAGED, strict=True))
        entry = cost.entry_seconds(covariance, 0) + 24 * cost.byte
        each = covered**2 * entry / 2 + cost.cholesky_seconds(size)
        return len(self) * each + int(self.sizes.sum()) * (covered * entry + size**2 * cost.flop)


class Basis(NamedTuple):
    """For each of a batch of groups, B: weighted sums of consecutive `observed` points."""

    observed: Tensor
    weights: Tensor
    rings: list[tuple[slice, int]]
    """Parts of `observed`, each with how many observations go into a sum."""

    def reduce(self, values: Tensor) -> Tensor:
        """Bᵀ values, for (batch, observations, columns)."""
        parts = [self._sums(values[:, ring], ring, averaged) for ring, averaged in self.rings]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _sums(self, values: Tensor, ring: slice, averaged: int) -> Tensor:
        weights = self.weights[:, ring]
        if averaged == 1:
            return values * weights.unsqueeze(-1)
        return (weights.unflatten(1, (-1, 1, averaged)) @ values.unflatten(1, (-1, averaged))).squeeze(2)

    def project(self, covariance: Covariance, noise: Tensor) -> Tensor:
        """The lower triangle of Bᵀ(covariance + diag(noise))B, with 1 on the diagonal for a sum of nothing."""
        step = max(1, block_elements(noise.device) // (_TILE * self.observed.numel())) * _TILE
        parts = []
        for ring, averaged in self.rings:
            for first in range(ring.start, ring.stop, step):
                run = slice(first, min(first + step, ring.stop))
                sums = self._sums(covariance.blocks(self.observed[:, run], self.observed[:, : run.stop]), run, averaged)
                parts.append(torch.nn.functional.pad(sums, (0, self.observed.shape[1] - run.stop)))
        gram = self.reduce(torch.cat(parts, 1).mT).mT
        variances, totals = self.reduce(torch.stack([self.weights * noise[self.observed], self.weights], -1)).unbind(-1)
        gram.diagonal(dim1=-2, dim2=-1).add_(variances + (totals == 0))
        return gram


class Surroundings:
    def __init__(self, positions: Tensor, noise: Tensor) -> None:
        self.positions, order = positions, Tree(positions, leaf=_AVERAGED[1]).order
        self.index = split_into_tiles(order, _TILE)
        self.corners = torch.stack(positions[self.index].aminmax(dim=1))
        precision = 1 / noise[order].clamp_min(torch.finfo(torch.float32).tiny)
        self.precisions = torch.nn.functional.pad(precision, (0, -len(order) % _TILE)).view_as(self.index)

    def patches(self, points: Tensor, rows: Tensor, design: Design) -> Patches:
        """Groups the `rows`, which lie at `points`, by the boxes of a tree that holds the observations too."""
        order = Tree(torch.cat([points, self.positions]), leaf=design.leaf).order
        places = (order < len(points)).nonzero()[:, 0]
        sizes = (places // design.leaf).unique_consecutive(return_counts=True)[1]
        within = torch.arange(int(sizes.max()), device=rows.device).minimum(sizes[:, None] - 1)
        members = order[places[(sizes.cumsum(0) - sizes)[:, None] + within]]
        left, tiles = len(self.index), []
        for wanted in design.tiles:
            tiles.append(min(wanted, left))
            left -= tiles[-1]
        return Patches(rows[members], sizes, torch.stack(points[members].aminmax(dim=1)), tuple(tiles))

    def bases(self, patches: Patches) -> Iterator[tuple[Tensor, Basis]]:
        """Batches of groups' rows, with their bases."""
        edges = [_TILE * sum(patches.tiles[:place]) for place in range(len(_AVERAGED) + 1)]
        rings = [
            (slice(*ends), size) for *ends, size in zip(edges, edges[1:], _AVERAGED, strict=False) if ends[0] < ends[1]
        ]
        step = max(1, block_elements(self.index.device) // (2 * edges[-1] ** 2))
        together = max(_SEARCHED_TOGETHER, step)
        for first in range(0, len(patches), together):
            part = patches[first : first + together]
            near = nearest_boxes(part.corners, self.corners, sum(patches.tiles))
            for rows, sizes, tiles in zip(part.rows.split(step), part.sizes.split(step), near.split(step), strict=True):
                precisions = self.precisions[tiles].flatten(1)
                sums = [precisions[:, ring].unflatten(1, (-1, averaged)) for ring, averaged in rings]
                weights = [(own / own.sum(-1, keepdim=True)).nan_to_num(0).flatten(1) for own in sums]
                yield rows[:, : int(sizes.max())], Basis(self.index[tiles].flatten(1), torch.cat(weights, 1), rings)

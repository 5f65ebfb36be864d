"""Finds each point's nearest neighbours among the points before it, on the points' device."""

import math

import torch
from torch import Tensor

from ...backends.blocked import block_elements
from ...backends.interface import TILE
from ...backends.spatial import Tree, split_into_tiles

_NEAR_TILES = (5, 9, 20)  # Searched around each tile, in one, two, and more dimensions.
_LEVEL_RATIO = 4


def earlier_neighbours(points: Tensor, count: int) -> Tensor:
    """(n, count) indices, nearly the nearest. The first points, which have too few, name themselves in the gaps.

    Points in a random order grow denser as they come, so each fourfold longer prefix is sorted and searched anew.
    """
    found = torch.empty(len(points), count, dtype=torch.long, device=points.device)
    near_tiles = _NEAR_TILES[min(points.shape[1], len(_NEAR_TILES)) - 1]
    stop = len(points)
    while stop:
        start = stop // _LEVEL_RATIO if stop > near_tiles * TILE else 0
        order = Tree(points[:stop]).order
        found[order] = _search(points, order, count, near_tiles)
        stop = start
    return found


def _search(points: Tensor, order: Tensor, count: int, near_tiles: int) -> Tensor:
    index = split_into_tiles(order)
    tiles = points[index]
    centres = tiles.mean(1)
    # The repeats that fill the last tile are nobody's neighbours.
    candidate_index = (
        index.flatten()
        .index_fill(0, torch.arange(len(order), index.numel(), device=index.device), len(points))
        .view_as(index)
    )
    step = max(1, 2 * block_elements(points.device) // max(len(index), near_tiles * TILE * TILE))
    found = []
    for first in range(0, len(index), step):
        part = slice(first, first + step)
        near = torch.cdist(centres[part], centres).topk(min(near_tiles, len(index)), largest=False).indices
        origin, own = centres[part, None], index[part, :, None]
        candidates = candidate_index[near].flatten(1).unsqueeze(1)
        here, there = (tiles[part] - origin).float(), (tiles[near].flatten(1, 2) - origin).float()
        # ‖y‖² − 2xᵀy ranks the candidates y of a point x as the distance does.
        scores = torch.baddbmm(there.square().sum(-1).unsqueeze(1), here, there.mT, alpha=-2)
        scores, places = scores.masked_fill_(candidates >= own, math.inf).topk(count, largest=False, sorted=False)
        found.append(torch.where(scores < math.inf, candidates.expand(-1, TILE, -1).gather(-1, places), own))
    return torch.cat(found).flatten(0, 1)[: len(order)]

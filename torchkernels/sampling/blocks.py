"""Whitens a covariance by conditioning blocks of nearby points on hundreds of points before them.

Without noise, a smooth kernel defeats the few neighbours of the solver's preconditioner. Sharing one neighbourhood
among a block makes wide ones affordable. In few dimensions blocks run from coarse to fine: each level is a random
subset of the points, as large as all earlier levels together.
"""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from ..backends.blocked import block_elements
from ..backends.pairwise import exact_matmul
from ..solvers.conjugate_gradients import Breakdown, Map
from ..solvers.covariance import Covariance

BLOCKS_PER_WIDTH = 4  # A block's own points are a quarter of those that it factorises.
_TILES_PER_BLOCK = 4
_SEARCHED_WIDTHS = 6  # In few dimensions, the nearest tiles that hold this many widths of points are searched.
_MAX_TILED_AXES = 3  # In more, tiles tell little of distances, and all earlier points are searched.
_SCOUTS = 15  # So many of a block's points look for those tiles.
_SHARES = 4  # A spacing is then about the distance of the eighth nearest point.
_BLUR = 1e-5  # Of a block's squared extent. Rounding in float32 changes squared distances by less.
_EXCLUDED = 1e20  # A squared distance beyond all others.
_MAX_LEVELLED_AXES = 4  # In more, one level of compact blocks leaves a fifth fewer iterations.


class BlockWhitening:
    """U, for which U A Uᵀ is near the identity, where A = covariance + diag(noise). It takes n × `width` numbers.

    `index` holds each block's neighbours and then its own points, with n in the gaps.
    """

    def __init__(self, covariance: Covariance, noise: Tensor, index: Tensor) -> None:
        (count, width), self.size, self.index = index.shape, len(noise), index
        own = width // BLOCKS_PER_WIDTH
        last = torch.eye(width, dtype=noise.dtype, device=noise.device)[:, -own:]
        self.weights = noise.new_empty(count, own, width)
        step, failures = max(1, block_elements(noise.device) // width**2), []
        for group, weights in zip(index.split(step), self.weights.split(step), strict=True):
            real, group = group < self.size, group.clamp_max(self.size - 1)
            matrices = covariance.submatrices(group).contiguous()
            if not real.all():
                matrices.masked_fill_(~real.unsqueeze(-1), 0).masked_fill_(~real.unsqueeze(-2), 0)
            matrices.diagonal(dim1=-2, dim2=-1).add_(noise[group].where(real, 1))
            # The transpose is in LAPACK's layout, and so is factorised where it lies.
            root, failed = torch.linalg.cholesky_ex(matrices.mT, out=(matrices.mT, group.new_empty(len(group)).int()))
            weights.copy_(torch.linalg.solve_triangular(root.mT, last, upper=True).mT)
            failures.append(failed)
        if torch.cat(failures).any():
            raise Breakdown
        self.places = index[:, -own:].flatten().argsort(stable=True)[: self.size]
        points, self.uses = index.flatten().sort(stable=True)
        self.starts = torch.searchsorted(points, torch.arange(self.size + 1, device=index.device))

    def narrowed(self) -> BlockWhitening:
        """One that takes half of the time, in float32."""
        narrow = copy.copy(self)
        narrow.weights = self.weights.float()
        return narrow

    def _gathered(self, vectors: Tensor, index: Tensor) -> Tensor:
        return embedding(index, pad(vectors.to(self.weights.dtype), (0, 0, 0, 1)))

    def apply(self, vectors: Tensor) -> Tensor:
        whitened = exact_matmul(self.weights, self._gathered(vectors, self.index))
        return whitened.flatten(0, 1).index_select(0, self.places).double()

    def apply_transposed(self, vectors: Tensor) -> Tensor:
        own = self._gathered(vectors, self.index[:, -self.weights.shape[1] :])
        spread = exact_matmul(own.mT, self.weights).mT.flatten(0, 1)
        # Unlike `index_add`, this adds in a fixed order on a GPU.
        return embedding_bag(self.uses, spread, self.starts, mode="sum")[:-1].double()

    def around(self, multiply: Map) -> Map:
        """The product with U A Uᵀ, from that with A."""
        return lambda vectors: self.apply(multiply(self.apply_transposed(vectors)))


def neighbourhoods(positions: Tensor, width: int) -> Tensor:
    """The `index` of a `BlockWhitening`. It depends on nothing but its arguments."""
    size, own, device = len(positions), width // BLOCKS_PER_WIDTH, positions.device
    generator, tile = torch.Generator().manual_seed(0), own // _TILES_PER_BLOCK
    shuffled, count = torch.randperm(size, generator=generator).to(device), math.ceil(size / own)
    deepest = ((count - 1) // BLOCKS_PER_WIDTH).bit_length() if positions.shape[1] <= _MAX_LEVELLED_AXES else 0
    ends = [min(size, own * math.ceil(count / 2**times)) for times in range(deepest, -1, -1)]
    levels = []
    for level in shuffled.tensor_split(ends[:-1]):
        blocks = _filled(level[_tree_order(positions[level], own)], own, size)
        levels.append(blocks[torch.randperm(len(blocks), generator=generator).to(device)])
    blocks = torch.cat(levels)
    turns = torch.empty(size + 1, dtype=torch.long, device=device)
    turns[blocks] = torch.arange(count, device=device).unsqueeze(-1)
    turns[size] = count
    found = [
        _nearest_earlier(positions, level, _filled(known[_tree_order(positions[known], tile)], tile, size), turns)
        for level, known in zip(levels, (shuffled[:end] for end in ends), strict=True)
    ]
    return torch.cat([torch.cat(found), blocks], 1)


def _filled(index: Tensor, length: int, gap: int) -> Tensor:
    return pad(index, (0, -len(index) % length), value=gap).view(-1, length)


def _tree_order(points: Tensor, leaf: int) -> Tensor:
    """An order in which every `leaf` consecutive points are a leaf of a k-d tree."""
    order = places = torch.arange(len(points), device=points.device)
    leaves = math.ceil(len(points) / leaf)
    for depth in range((leaves - 1).bit_length()):
        nodes, sorted_points = ((places // leaf) << depth) // leaves, points[order]
        low, high = (
            points.new_zeros(1 << depth, points.shape[1]).scatter_reduce(
                0, nodes.unsqueeze(-1).expand_as(points), sorted_points, extreme, include_self=False
            )
            for extreme in ("amin", "amax")
        )
        extents, axes = (high - low).max(1)
        axes = axes[nodes]
        fractions = (sorted_points[places, axes] - low[nodes, axes]) / extents[nodes]
        order = order[(2 * nodes + fractions.nan_to_num(0)).argsort(stable=True)]
    return order


def _nearest_earlier(positions: Tensor, blocks: Tensor, tiles: Tensor, turns: Tensor) -> Tensor:
    """For each block, the points of earlier blocks that come nearest to any of its own."""
    size, own = len(positions), blocks.shape[1]
    wanted, searched = own * (BLOCKS_PER_WIDTH - 1), _SEARCHED_WIDTHS * BLOCKS_PER_WIDTH * _TILES_PER_BLOCK
    tiled = positions.shape[1] <= _MAX_TILED_AXES and len(tiles) > searched

    def located(index: Tensor) -> Tensor:
        return positions[index.where(index < size, index[:, :1])]

    centres, found = located(tiles).mean(1), []
    pairs = max(own * searched * tiles.shape[1], _SCOUTS * len(tiles)) if tiled else own * tiles.numel()
    for group in blocks.split(max(1, block_elements(positions.device) // pairs)):
        here, candidates = located(group), tiles.flatten().expand(len(group), -1)
        if tiled:
            scores = _scores(here[:, :: own // _SCOUTS], centres.unsqueeze(0), None)
            candidates = tiles[scores.topk(searched, largest=False).indices].flatten(1)
        candidates = pad(candidates, (0, max(0, wanted - candidates.shape[1])), value=size)
        later = turns[candidates] >= turns[group[:, :1]]
        places = _scores(here, located(candidates), later).topk(wanted, largest=False, sorted=False)[1]
        found.append(candidates.masked_fill(later, size).gather(1, places))
    return torch.cat(found)


def _scores(groups: Tensor, points: Tensor, excluded: Tensor | None) -> Tensor:
    """How near each point comes to a member of its group, in units of the spacing around that member.

    Plain distances would let one dense cluster take the neighbours of all. A member's spacing is the farthest of its
    nearest points in a few shares of them.
    """
    here, there = ((side - groups[:, :1]).float() for side in (groups, points))
    near, far = (side.square().sum(-1, keepdim=True) for side in (here, there))
    near = near + _BLUR * near.amax(1, keepdim=True) + torch.finfo(here.dtype).eps ** 2
    far = far if excluded is None else far.masked_fill(excluded.unsqueeze(-1), _EXCLUDED)
    # Their products are the squared distances.
    here, there = torch.cat([-2 * here, near, near**0], -1), torch.cat([there, far**0, far], -1).mT
    shares, found = [there[..., first::_SHARES].contiguous() for first in range(_SHARES)], []
    for part in here.split(max(1, block_elements(here.device) // far.numel()), 1):
        spacings = torch.stack([exact_matmul(part, share).amin(-1, keepdim=True) for share in shares]).amax(0)
        found.append(exact_matmul(part / spacings, there).amin(1))
    scores = torch.stack(found).amin(0)
    return scores if excluded is None else scores.masked_fill_(excluded, math.inf)

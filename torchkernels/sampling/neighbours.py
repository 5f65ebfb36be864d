"""Groups the points into blocks, and finds for each the hundreds of earlier points that it conditions on.

Without noise, a smooth kernel defeats the few neighbours of the solver's preconditioner. Sharing one neighbourhood
among a block makes wide ones affordable. In few dimensions blocks run from coarse to fine: each level is a random
subset of the points, as large as all earlier levels together.

The solver's own search is tuned to small groups and noisy data. At these widths it leaves a draw two to ten times the
iterations.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backends.blocked import block_elements
from ..backends.pairwise import exact_matmul
from ..backends.spatial import Tree

BLOCKS_PER_WIDTH = 4  # A block's own points are a quarter of those that it factorises.
_TILES_PER_BLOCK = 4
_SEARCHED_WIDTHS = 6  # In few dimensions, the nearest tiles that hold this many widths of points are searched.
_MAX_TILED_AXES = 3  # In more, tiles tell little of distances, and all earlier points are searched.
_SCOUTS = 15  # So many of a block's points look for those tiles.
_SHARES = 4  # A spacing is then about the distance of the eighth nearest point.
_BLUR = 1e-5  # Of a block's squared extent. Rounding in float32 changes squared distances by less.
_EXCLUDED = 1e20  # A squared distance beyond all others.
_MAX_LEVELLED_AXES = 4  # In more, one level of compact blocks leaves a fifth fewer iterations.
_CUTS_PER_TREE = (
    4  # A `Tree` cuts along four axes. In eight, new trees within its boxes save a third of the iterations.
)


def block_neighbours(positions: Tensor, width: int) -> Tensor:
    """(blocks, width): each block's neighbours and then its own points, with -1 in the gaps. The result repeats."""
    size, own, device = len(positions), width // BLOCKS_PER_WIDTH, positions.device
    generator = torch.Generator().manual_seed(0)
    shuffled, count = torch.randperm(size, generator=generator).to(device), math.ceil(size / own)
    deepest = ((count - 1) // BLOCKS_PER_WIDTH).bit_length() if positions.shape[1] <= _MAX_LEVELLED_AXES else 0
    ends = [min(size, own * math.ceil(count / 2**times)) for times in range(deepest, -1, -1)]
    levels = []
    for level in shuffled.tensor_split(ends[:-1]):
        blocks = _filled(_in_boxes(positions, level, own), own, size)
        levels.append(blocks[torch.randperm(len(blocks), generator=generator).to(device)])
    blocks = torch.cat(levels)
    turns = torch.empty(size + 1, dtype=torch.long, device=device)
    turns[blocks] = torch.arange(count, device=device).unsqueeze(-1)
    turns[size] = count
    found = [_nearest_earlier(positions, level, shuffled[:end], turns) for level, end in zip(levels, ends, strict=True)]
    index = torch.cat([torch.cat(found), blocks], 1)
    return index.where(index < size, -1)


def _filled(index: Tensor, length: int, gap: int) -> Tensor:
    return pad(index, (0, -len(index) % length), value=gap).view(-1, length)


def _in_boxes(positions: Tensor, index: Tensor, leaf: int) -> Tensor:
    """`index`, in an order in which every `leaf` consecutive points fill a compact box."""
    cuts, few_axes = ((len(index) - 1) // leaf).bit_length(), positions.shape[1] <= _MAX_LEVELLED_AXES
    later_cuts = 0 if few_axes else max(0, cuts - _CUTS_PER_TREE)
    tree = Tree(positions[index], leaf=leaf << later_cuts)
    if not later_cuts:
        return index[tree.order]
    return torch.cat([_in_boxes(positions, index[box], leaf) for box in tree.groups()])


def _nearest_earlier(positions: Tensor, blocks: Tensor, known: Tensor, turns: Tensor) -> Tensor:
    """For each block, the `known` points of earlier blocks that come nearest to any of its own."""
    size, own = len(positions), blocks.shape[1]
    wanted, searched = own * (BLOCKS_PER_WIDTH - 1), _SEARCHED_WIDTHS * BLOCKS_PER_WIDTH * _TILES_PER_BLOCK
    tile = own // _TILES_PER_BLOCK
    tiled = positions.shape[1] <= _MAX_TILED_AXES and len(known) > searched * tile
    tiles = _filled(_in_boxes(positions, known, tile) if tiled else known, tile, size)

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

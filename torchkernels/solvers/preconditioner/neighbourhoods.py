"""Which points each point conditions on, and whether those of an earlier step still serve."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends.blocked import block_elements
from ...backends.spatial import Tree, split_into_tiles
from ..covariance import stacked
from .neighbours import earlier_neighbours

_NEAR_BOXES = (7, 14, 24)  # Searched around each group, in one, two, and more dimensions.
_SHORTLIST = 3  # Times as many are first taken by the whole box, and then chosen by its members.
_SPACING_PARTS = 8
_SEARCHED_TOGETHER = 128  # Boxes, which share one pass over all centres.
_MAX_STRETCH = 1.3  # Of one axis against another. Nine in ten of a point's nearest neighbours then stay so.
_MAX_SHIFT = 1e-5  # In standard deviations: what rounding does to the same points.


class Neighbourhood(NamedTuple):
    size: int
    members: int
    """How many points share these neighbours, and one factorisation. Each also conditions on those before it."""
    ridge: float
    """Shrinks the weights: in many dimensions the best ones feed back on each other, and leave U nearly singular.

    It is relative to the variance that the neighbours leave, so a duplicate keeps its weight of nearly 1.
    """


SPATIAL = Neighbourhood(48, members=8, ridge=0.0)  # Larger groups take more iterations, and smaller ones more time.
SCATTERED = Neighbourhood(7, members=1, ridge=1.0)


class Neighbours(NamedTuple):
    groups: Tensor
    """Each group's neighbours, and then its members. -1 fills the gaps."""
    positions: Tensor

    def serve(self, positions: Tensor, neighbourhood: Neighbourhood) -> bool:
        """Whether these are the same points, under lengthscales of nearly the same proportions."""
        if (
            positions.shape != self.positions.shape
            or self.groups.shape[-1] != neighbourhood.size + neighbourhood.members
        ):
            return False
        now, then = positions.std(-2, keepdim=True), self.positions.std(-2, keepdim=True)
        shift, stretch = (positions / now - self.positions / then).abs().max(), now / then
        return bool((shift <= _MAX_SHIFT) & (stretch.amax(-1) <= _MAX_STRETCH * stretch.amin(-1)).all())


def find_neighbours(positions: Tensor, neighbourhood: Neighbourhood, generator: torch.Generator) -> Neighbours:
    """Members of a batch that have the same points share a search."""
    search, found = _coarse_to_fine if neighbourhood.members > 1 else _in_random_order, list[Neighbours]()
    for own in positions.reshape(-1, *positions.shape[-2:]):
        shared = found and found[-1].serve(own, neighbourhood)
        found.append(found[-1] if shared else Neighbours(search(own, neighbourhood, generator), own))
    return Neighbours(stacked([own.groups for own in found], positions.shape[:-2]), positions)


def _in_random_order(positions: Tensor, neighbourhood: Neighbourhood, generator: torch.Generator) -> Tensor:
    order = torch.randperm(len(positions), generator=generator, device=positions.device)
    # The search sorts along a few axes, which should hold as much of the spread as they can.
    turned = positions @ torch.linalg.eigh((positions.mT @ positions).cpu()).eigenvectors.to(positions.device)
    near, own = order[earlier_neighbours(turned[order], neighbourhood.size)], order[:, None]
    groups = order.new_empty(len(order), neighbourhood.size + 1)
    groups[order] = torch.cat([near.where(near != own, -1), own], 1)
    return groups


def _coarse_to_fine(positions: Tensor, neighbourhood: Neighbourhood, generator: torch.Generator) -> Tensor:
    """Every other point of a tree comes last, every other of the rest before them, and so on: each scale is even."""
    count, members, _ = neighbourhood
    order, levels, device = Tree(positions, leaf=2).order, [], positions.device
    searched, is_coarser = (
        _NEAR_BOXES[min(positions.shape[1], 3) - 1],
        torch.arange(2 * members, device=device) % 2 == 0,
    )
    while len(order) > 1:
        index = pad(order, (0, -len(order) % (2 * members)), value=-1).view(-1, 2 * members)
        boxes, turn = (
            split_into_tiles(positions[order], 2 * members),
            torch.randperm(len(index), generator=generator, device=device),
        )
        corners = torch.stack(boxes.aminmax(dim=1))
        around = nearest_boxes(corners, corners, _SHORTLIST * searched)
        step = max(1, block_elements(device) // (8 * members**2 * searched))
        for part in (slice(first, first + step) for first in range(0, len(index), step)):
            own = boxes[part, 1::2]
            gaps = _gaps(own.unsqueeze(2).expand(2, -1, -1, -1, -1), corners[:, around[part]].unsqueeze(2))
            near = around[part].gather(1, _nearest_to_any(gaps, searched).indices)
            candidates = index[near]
            earlier = (is_coarser | (turn[near] < turn[part, None])[..., None]) & (candidates >= 0)
            here, there = own - own[:, :1], boxes[near].flatten(1, 2) - own[:, :1]
            norms = there.square().sum(-1).masked_fill_(~earlier.flatten(1), math.inf).unsqueeze(1)
            gaps = torch.baddbmm(norms, here, there.mT, alpha=-2).add_(here.square().sum(-1, keepdim=True))
            scores, places = _nearest_to_any(gaps, count)
            chosen = candidates.flatten(1).gather(1, places).where(scores < math.inf, -1)
            levels.append(pad(torch.cat([chosen, index[part, 1::2]], 1), (count - places.shape[1], 0), value=-1))
        order = order[::2]
    return torch.cat([*levels, pad(order[None], (count + members - 1, 0), value=-1)])


def _nearest_to_any(gaps: Tensor, count: int) -> torch.return_types.topk:
    """Of (groups, members, candidates). Each member measures in its own spacing, so lone ones are served too."""
    # The nearest of each of several interleaved parts give about the distance to as many neighbours.
    parts = gaps.unfold(2, size := min(_SPACING_PARTS, gaps.shape[2]), size).amin(2)
    spacing = parts.nan_to_num(posinf=0).mean(2, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return gaps.div_(spacing).amin(1).topk(min(count, gaps.shape[2]), largest=False, sorted=False)


def _gaps(corners: Tensor, others: Tensor) -> Tensor:
    """The squared distances between boxes, each given as (2, ..., axes)."""
    total = corners.new_zeros(())
    for (low, high), (other_low, other_high) in zip(corners.unbind(-1), others.unbind(-1), strict=True):
        total = total + torch.maximum(low - other_high, other_low - high).clamp_min_(0).square_()
    return total


def nearest_boxes(corners: Tensor, among: Tensor, count: int) -> Tensor:
    """For each of the (2, boxes, axes) `corners` of a tree, the `count` nearest of `among`, nearest first."""
    found, count = [], min(count, among.shape[1])
    for part in corners.split(_SEARCHED_TOGETHER, 1):
        low, high = part[0].amin(0), part[1].amax(0)
        distances = _gaps(((low + high) / 2).expand(2, -1), among).sqrt()
        reach = distances.topk(count, largest=False, sorted=False).values.max() + (high - low).norm()
        candidates = (distances <= reach).nonzero()[:, 0]
        found.append(candidates[_gaps(part.unsqueeze(2), among[:, candidates]).topk(count, largest=False).indices])
    return torch.cat(found)

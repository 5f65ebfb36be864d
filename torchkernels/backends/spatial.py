"""The k-d tree that serves the far field, skipped tiles and the search for neighbours."""

from functools import cached_property

import torch
from torch import Tensor

from ..formula.terms import Formula
from .interface import TILE, ceil_div

MIN_SORTED_POINTS = {"cpu": 2048, "cuda": 32768}
"""With fewer points, sorting takes longer than the work that it could save."""
_SORTED_AXES = 4  # The widest. Boxes that are cut along more stay nearly as wide as the data.


def axis_scales(formula: Formula, parameters: Tensor) -> Tensor:
    """The inverse of the shortest lengthscale along each axis, and 0 where no distance is measured."""
    scales = parameters.new_zeros(formula.num_axes)
    for term in formula.terms:
        if term.distance:
            scales.narrow(0, term.axis, term.size).clamp_(min=parameters.narrow(0, term.weight, term.size).abs())
    return scales


def split_into_tiles(values: Tensor, size: int = TILE) -> Tensor:
    """(tiles, size, ...), with the last entry repeated to fill the last tile."""
    spare = values[-1:].expand(-len(values) % size, *values.shape[1:])
    return torch.cat([values, spare]).unflatten(0, (-1, size))


class Tree:
    """Finite (n, axes) points, in an `order` in which every `leaf << height` consecutive ones fill a compact box.

    Each box is halved along its widest axis, as measured by `scales`. Only the last box of a height can be short of
    points. Boxes are numbered as in a heap: the root is 1, and the halves of b are 2b and 2b + 1.
    """

    def __init__(self, points: Tensor, scales: Tensor | None = None, leaf: int = TILE) -> None:
        self.size, self.leaf = len(points), leaf
        self.height = (ceil_div(self.size, leaf) - 1).bit_length()
        """That of the root. Leaves have height 0."""
        coordinates = points.mT.contiguous()
        scales = points.new_ones(len(coordinates)) if scales is None else scales
        widths = (coordinates.amax(1) - coordinates.amin(1)) * scales
        self.num_split_axes = max(1, min(_SORTED_AXES, int(widths.count_nonzero())))
        axes = widths.topk(self.num_split_axes).indices
        self.order = _order(coordinates[axes], scales[axes, None], leaf, self.height)
        self.points = points.index_select(0, self.order)
        """The points in that order."""

    @cached_property
    def places(self) -> Tensor:
        """Where each point comes in the order."""
        return torch.empty_like(self.order).scatter_(0, self.order, torch.arange(self.size, device=self.order.device))

    def groups(self, height: int = 0) -> tuple[Tensor, ...]:
        """The indices of the points in each box of this height."""
        return self.order.split(self.leaf << height)

    def boxes(self, height: int) -> slice:
        """The numbers of the boxes of this height."""
        first = 1 << (self.height - height)
        return slice(first, first + ceil_div(self.size, self.leaf << height))

    @cached_property
    def corners(self) -> Tensor:
        """(2, axes, boxes): the lowest and the highest coordinates, in float64."""
        tiles = split_into_tiles(self.points, self.leaf).permute(2, 0, 1).contiguous()
        # Negated, the highest coordinate is a minimum too.
        levels = [torch.stack([tiles.amin(2), -tiles.amax(2)]).double()]
        levels[0] = torch.nn.functional.pad(levels[0], (0, 2**self.height - tiles.shape[1]), value=torch.inf)
        for _ in range(self.height):
            levels.append(torch.minimum(levels[-1][..., ::2], levels[-1][..., 1::2]))
        corners = torch.cat([levels[-1], *levels[::-1]], -1)
        corners[1].neg_()
        return corners

    @cached_property
    def heights(self) -> Tensor:
        """Of each box."""
        return (
            self.height + 1 - torch.arange(2 << self.height, device=self.order.device).double().frexp().exponent.long()
        )

    @cached_property
    def spans(self) -> Tensor:
        """(2, boxes): where each box starts and stops in the order. A number that no box has spans nothing."""
        numbers = torch.arange(2 << self.height, device=self.order.device)
        starts = (torch.stack([numbers, numbers + 1]) << self.heights) - (1 << self.height)
        return (starts * self.leaf).clamp_(0, self.size)


def _order(coordinates: Tensor, scales: Tensor, leaf: int, root: int) -> Tensor:
    size, device = coordinates.shape[1], coordinates.device
    if len(coordinates) == 1:
        keys = coordinates[0]
        return torch.from_numpy(keys.numpy().argsort()) if keys.is_cpu else keys.argsort(stable=True)
    order = torch.arange(size, device=device)
    for height in range(root, 0, -1):
        width = leaf << height
        boxes = torch.nn.functional.pad(coordinates, (0, -size % width), "replicate").unflatten(1, (-1, width))
        widest = ((boxes.amax(2) - boxes.amin(2)) * scales).argmax(0)
        keys = boxes[widest, torch.arange(len(widest), device=device)]
        keys.view(-1)[size:] = torch.inf
        ranks = _halves(keys).add_(torch.arange(0, size, width, device=device)[:, None]).flatten()
        if size % width:
            last = ranks[-width:]
            ranks[-width:size] = last[last < size]
        order = order.gather(0, ranks[:size])
        coordinates = coordinates.gather(1, ranks[:size].expand(len(coordinates), -1))
    return order


def _halves(keys: Tensor) -> Tensor:
    """For each row, an order that puts the lower half first."""
    # On the CPU, NumPy takes a thirtieth of the time of torch's sort.
    return torch.from_numpy(keys.numpy().argpartition(keys.shape[1] // 2)) if keys.is_cpu else keys.argsort(stable=True)

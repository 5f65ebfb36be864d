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

    With `slabs`, the leaves are as compact, but larger boxes may be thin. That takes a third of the sorts on a GPU.
    """

    def __init__(self, points: Tensor, scales: Tensor | None = None, leaf: int = TILE, slabs: bool = False) -> None:
        self.size, self.leaf = len(points), leaf
        self.height = (ceil_div(self.size, leaf) - 1).bit_length()
        """That of the root. Leaves have height 0."""
        coordinates = points.mT.contiguous()
        scales = points.new_ones(len(coordinates)) if scales is None else scales
        widths = _widths(coordinates) * scales
        self.num_split_axes = max(1, min(_SORTED_AXES, int(widths.count_nonzero())))
        axes = widths.topk(self.num_split_axes).indices
        self.order = _order(coordinates[axes], scales[axes, None], leaf, self.height, slabs and not points.is_cpu)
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


def _widths(values: Tensor) -> Tensor:
    return values.amax(-1) - values.amin(-1)


def _order(coordinates: Tensor, scales: Tensor, leaf: int, height: int, slabs: bool) -> Tensor:
    (axes, size), device = coordinates.shape, coordinates.device
    if axes == 1:
        keys = coordinates[0]
        return torch.from_numpy(keys.numpy().argsort()) if keys.is_cpu else keys.argsort(stable=True)
    order = positions = torch.arange(size, device=device)
    while height:
        width = leaf << height
        boxes = torch.nn.functional.pad(coordinates, (0, -size % width), "replicate").unflatten(1, (-1, width))
        widest = (_widths(boxes) * scales).argmax(0)
        keys = boxes.gather(0, widest[None, :, None].expand(1, -1, width))[0]
        keys.view(-1)[size:] = torch.inf
        ranks = _lower_halves_first(keys, size).add_(positions[::width, None]).flatten()[:size]
        order, coordinates = order.gather(0, ranks), coordinates.gather(1, ranks.expand(axes, -1))
        # The widest axis would take at least this many of the halvings that are left. One full sort makes them all.
        height -= ceil_div(height, axes) if slabs else 1
    return order


def _lower_halves_first(keys: Tensor, size: int) -> Tensor:
    """An order for each row. Only the first `size` keys count, and the others stay last. On a GPU it is a full sort."""
    if not keys.is_cpu:
        return keys.argsort(stable=True)
    # NumPy takes a thirtieth of the time of torch's sort.
    ranks, real = keys.numpy().argpartition(keys.shape[1] // 2), size % keys.shape[1]
    if real:
        ranks[-1, :real] = ranks[-1, ranks[-1] < real]
    return torch.from_numpy(ranks)

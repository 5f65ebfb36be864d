"""Chebyshev grids in the boxes of a tree. A box's grid points stand in for all the points that it holds."""

import math
from collections.abc import Iterator
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocked import block_elements
from ..interface import TILE, ceil_div
from ..pairwise import exact_matmul
from ..spatial import Tree, split_into_tiles
from .circles import Circles, nodes_and_weights


def lagrange(nodes: Tensor, weights: Tensor, x: Tensor, dim: int) -> Tensor:
    """Each node's polynomial at x, by the barycentric formula. The nodes lie along `dim`."""
    terms = weights / (x - nodes)
    # On a node, its own term is infinity over infinity.
    return terms.div_(terms.sum(dim, keepdim=True)).nan_to_num_(1.0)


def padded_count(orders: tuple[int, ...]) -> int:
    """The points of a grid, filled up to whole tiles."""
    return ceil_div(math.prod(orders), TILE) * TILE


class Grids:
    """`orders[axis]` nodes along each axis, in every box that holds more points than that makes."""

    def __init__(self, tree: Tree, orders: tuple[int, ...], circles: Circles) -> None:
        self.tree, self.orders, self.circles, self.count = tree, orders, circles, padded_count(orders)
        self.lowest = (self.count // TILE).bit_length()
        """The least height that has grids."""
        self.corners = circles.around(tree.corners)
        """These, and the nodes, are in unrolled coordinates."""
        low, high = self.corners[..., : 1 << max(0, tree.height - self.lowest + 1)].nan_to_num(0, 0, 0)
        # Nodes are rounded as the points are. The margin keeps them apart, however narrow or far out the box.
        eps, magnitude = torch.finfo(tree.points.dtype).eps, torch.maximum(low.abs(), high.abs())
        margins = magnitude.maximum(eps * magnitude[:, :1]) * (eps * max(orders) ** 2 / 4)
        centres, halves = (low + high) / 2, (high - low).abs() / 2 + margins
        self.nodes, self.weights = [], []
        """For each axis, (order, boxes) in float64."""
        for order, centre, half in zip(orders, centres, halves, strict=True):
            angles = (torch.arange(order, dtype=low.dtype, device=low.device) + 0.5) * (math.pi / order)
            nodes = (centre + half * angles.cos()[:, None]).to(tree.points.dtype).double()
            differences = (nodes[:, None] - nodes) * (2 / half)
            differences.diagonal().fill_(1)
            self.nodes.append(nodes)
            self.weights.append(differences.prod(1).reciprocal_())
        for axis in circles.axes:
            own = (part[:, None].expand_as(self.nodes[axis]) for part in nodes_and_weights(orders[axis], low.device))
            self.nodes[axis], self.weights[axis] = own

    def polynomials(self, axis: int, boxes: Tensor | slice, x: Tensor) -> Tensor:
        """(boxes, order, count), at (boxes, count) coordinates."""
        nodes, weights = (table[axis][:, boxes].mT[..., None].to(x.dtype) for table in (self.nodes, self.weights))
        return lagrange(nodes.contiguous(), weights.contiguous(), x[:, None], 1)


class Proxies:
    """A tree's points, followed by the grid points of its boxes of the given `heights`.

    With E the matrix of `gather`, a kernel matrix is about Eᵀ S E, where S holds some tiles of the longer list's.
    """

    def __init__(self, grids: Grids, heights: range) -> None:
        self.grids, self.tree, self.heights = grids, grids.tree, heights
        self.first = ceil_div(self.tree.size, TILE) * TILE
        """Where the grid points start."""
        self._axes = [axis for axis, order in enumerate(grids.orders) if order > 1] or [0]
        self.levels = [self.tree.boxes(height) for height in heights]
        self.numbers = torch.cat(
            [torch.arange(level.start, level.stop, device=self.tree.order.device) for level in self.levels]
        )

    def starts(self, boxes: Tensor) -> Tensor:
        """Where the grid points of these boxes start."""
        places = self.numbers.new_empty(self.levels[0].stop)
        places[self.numbers] = torch.arange(len(self.numbers), device=places.device)
        return self.first + places[boxes] * self.grids.count

    @cached_property
    def points(self) -> Tensor:
        grids, own = self.grids, self.tree.points
        index = torch.arange(grids.count, device=own.device).clamp_max(math.prod(grids.orders) - 1)
        strides = [math.prod(grids.orders[axis + 1 :]) for axis in range(len(grids.orders))]
        axes = [
            nodes.mT[self.numbers][:, index // stride % len(nodes)]
            for nodes, stride in zip(grids.nodes, strides, strict=True)
        ]
        return torch.cat(
            [split_into_tiles(own).flatten(0, 1), grids.circles.rolled(torch.stack(axes)).flatten(1).mT.to(own.dtype)]
        )

    @cached_property
    def _bases(self) -> list[Tensor]:
        """For each axis, the polynomials of the lowest boxes at their own points."""
        coordinates = split_into_tiles(self.tree.points, TILE << self.heights[0]).permute(2, 0, 1).contiguous()
        coordinates = self.grids.circles.unrolled(coordinates)
        return [self.grids.polynomials(axis, self.levels[0], coordinates[axis]) for axis in self._axes]

    @cached_property
    def _transfers(self) -> list[list[Tensor]]:
        """For each height but the top and each axis, the polynomials of each box's parent at its own nodes."""
        sizes = [level.stop - level.start for level in self.levels[:-1]]
        boxes = self.numbers[: sum(sizes)]
        by_axis = [
            self.grids.polynomials(axis, boxes // 2, self.grids.nodes[axis].mT[boxes]).to(self.tree.points).split(sizes)
            for axis in self._axes
        ]
        return [list(factors) for factors in zip(*by_axis, strict=True)]

    def _blocks(self, columns: int) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Runs of the lowest boxes with the products of their polynomials. Under few columns, one axis is left over."""
        bases = self._bases
        kept = len(bases) - (len(bases) > 1 and 2 * columns * len(bases[-1][0]) < math.prod(self.grids.orders))
        step = max(1, block_elements(bases[0].device) // 4 // (self.grids.count * bases[0].shape[-1]))
        for start in range(0, len(bases[0]), step):
            run = slice(start, start + step)
            products = reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1, 2), [b[run] for b in bases[:kept]])
            yield run, products, bases[-1][run] if kept < len(bases) else None

    def _transfer(self, values: Tensor, factors: list[Tensor]) -> Tensor:
        """Applies one (boxes, order, order) matrix along each axis of (boxes, grid, columns)."""
        shape, before = values.shape, 1
        for factor in factors:
            values = exact_matmul(factor[:, None], values.reshape(len(values), before, factor.shape[-1], -1))
            before *= factor.shape[-1]
        return values.view(shape)

    def gather(self, vectors: Tensor) -> Tensor:
        """From (n, columns) in the points' first order, weights for all `points`."""
        columns, count, size = vectors.shape[1], math.prod(self.grids.orders), TILE << self.heights[0]
        result = vectors.new_empty(max(len(self.points), ceil_div(len(vectors), size) * size), columns)
        torch.index_select(vectors, 0, self.tree.order, out=result[: len(vectors)])
        result[len(vectors) :] = 0
        own = result[: ceil_div(len(vectors), size) * size].view(-1, size, columns)
        weights = vectors.new_empty(len(own), count, columns)
        for run, products, last in self._blocks(columns):
            if last is None:
                weights[run] = exact_matmul(products, own[run])
            else:
                spread = (last[:, :, None] * own[run].mT[:, None]).flatten(1, 2)
                weights[run] = exact_matmul(products, spread.mT).view(-1, count, columns)
        levels = self._by_level(result[self.first : len(self.points)])
        levels[0].copy_(weights)
        for level, factors in zip(levels[1:], self._transfers, strict=True):
            weights = pad(self._transfer(weights, factors), (0, 0, 0, 0, 0, len(weights) % 2))
            weights = level.copy_(weights[::2] + weights[1::2])
        return result[: len(self.points)]

    def scatter(self, values: Tensor) -> Tensor:
        """Interpolates (grid points, columns) to (n, columns) in the tree's order."""
        *levels, total = self._by_level(values)
        for level, factors in zip(levels[::-1], self._transfers[::-1], strict=True):
            parents = total.repeat_interleave(2, 0)[: len(level)]
            total = self._transfer(parents, [factor.mT for factor in factors]).add_(level)
        columns = values.shape[1]
        result = values.new_empty(len(total), TILE << self.heights[0], columns)
        for run, products, last in self._blocks(columns):
            if last is None:
                result[run] = exact_matmul(products.mT, total[run])
            else:
                spread = exact_matmul(total[run].reshape(*products.shape[:2], -1).mT, products)
                result[run] = (spread.unflatten(1, (-1, columns)) * last[:, :, None]).sum(1).mT
        return result.flatten(0, 1)[: self.tree.size]

    def _by_level(self, values: Tensor) -> tuple[Tensor, ...]:
        boxes = values.unflatten(0, (-1, self.grids.count))[:, : math.prod(self.grids.orders)]
        return boxes.split([level.stop - level.start for level in self.levels])

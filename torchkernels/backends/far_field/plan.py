"""A matrix as tiles of a longer one, between the sorted points and the grid points that follow them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import TILE, Runs, Tiles
from ..pieces import make_tiles
from ..spatial import Tree
from .proxies import Grids, Proxies
from .walk import Interactions, as_runs


class Side(NamedTuple):
    """The rows or the columns of a plan. Tensors have a batch of one, as the tiles' do."""

    tree: Tree
    proxies: Proxies | None = None

    @classmethod
    def of(cls, grids: Grids, far: Tensor) -> "Side":
        heights = grids.tree.heights[far]
        heights = heights[heights >= grids.lowest]
        if not len(heights):
            return cls(grids.tree)
        return cls(grids.tree, Proxies(grids, range(int(heights.min()), int(heights.max()) + 1)))

    @property
    def points(self) -> Tensor:
        return (self.proxies or self.tree).points[None]

    def gather(self, vectors: Tensor) -> Tensor:
        """From vectors in the caller's order, weights for all `points`."""
        if self.proxies:
            return self.proxies.gather(vectors[0])[None]
        return vectors[0].index_select(0, self.tree.order)[None]

    def scatter(self, values: Tensor) -> Tensor:
        """The transpose of `gather`."""
        own = values[0, : self.tree.size]
        return self.unsorted(self.proxies.scatter(values[0, self.proxies.first :]).add_(own) if self.proxies else own)

    def unsorted(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.tree.places)[None]

    def serving(self, places: Tensor) -> Tensor:
        """Which `points` the values at these places of the tree's order come from."""
        if not self.proxies:
            return places
        boxes = [self.tree.boxes(height).start + (places // TILE >> height) for height in self.proxies.heights]
        grid = torch.arange(self.proxies.grids.count, device=places.device)
        return torch.cat([places, (self.proxies.starts(torch.cat(boxes).unique())[:, None] + grid).flatten()])

    def spans(self, near: Tensor, far: Tensor) -> Tensor:
        """Where these boxes start and stop among the `points`."""
        spans = self.tree.spans[:, torch.cat([near, far])]
        if self.proxies:
            through_grid = self.tree.heights[far] >= self.proxies.grids.lowest
            starts = self.proxies.starts(far[through_grid])
            stops = starts + math.prod(self.proxies.grids.orders)
            spans[:, len(near) :][:, through_grid] = torch.stack([starts, stops])
        return spans


class Plan(NamedTuple):
    rows: Side
    columns: Side
    runs: Runs

    @classmethod
    def of(cls, rows: Side, columns: Side, found: Interactions) -> "Plan":
        spans = [side.spans(near, far) for side, near, far in zip((rows, columns), *found, strict=True)]
        return cls(rows, columns, as_runs(spans[0], spans[1], rows.points.shape[1], columns.points.shape[1]))

    @property
    def interpolates(self) -> bool:
        return bool(self.rows.proxies or self.columns.proxies)

    @property
    def work(self) -> int:
        """Of a product, in entries."""
        grids = sum(side.proxies.grids.count * side.tree.size for side in self[:2] if side.proxies)
        return self.runs.pairs + grids

    def only(self, rows: Tensor) -> "Plan":
        """For the tiles that hold these of the rows' `points`."""
        counts = self.runs.offsets.diff()
        kept = torch.zeros_like(counts, dtype=torch.bool).index_fill_(0, rows // TILE, True)
        offsets = torch.nn.functional.pad((counts * kept).cumsum(0), (1, 0))
        return self._replace(runs=Runs(offsets, self.runs.bounds[kept.repeat_interleave(counts)]))

    def tiles(self, backend: type[Tiles], matrix: Tiles) -> Tiles:
        rows = self.rows.points
        columns = rows if self.rows is self.columns else self.columns.points
        return make_tiles(backend, matrix.formula, matrix.parameters, rows, columns, self.runs)

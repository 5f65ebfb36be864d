"""Walks down two trees, and sorts their pairs of boxes into those that are skipped, far and near."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formula import slopes
from ...formula.terms import Formula
from .. import ranges
from ..blocked import block_elements
from ..interface import TILE, Runs, ceil_div
from ..spatial import Tree
from .interpolation import Trial
from .proxies import Grids

_MAX_PAIRS = 2**22  # Of boxes, at one step. So many are small enough.
_FIRST_HEIGHTS = {"cpu": 6, "cuda": 11}  # How far below the roots a walk without grids starts. A GPU wants few steps.
_STRIDE = 2  # Heights per step, without grids.
_EASY_SIZE = (
    4  # In points per grid point. Larger boxes are held to a smaller error, which costs little, as they are few.
)
_STRICTEST = 1 / 30  # Beyond this, the rounding of float32 is the larger.
_TEST_COST = 10_000  # Of a pair of boxes that fails, in entries of a product.
_HOPELESS = 0.75  # Of all pairs, still unsettled.
_WASTED_SHARE = 0.05  # Of a product over all pairs: what tests may take while that lasts.


class Limits(NamedTuple):
    """The error that each function is allowed."""

    functions: slopes.Functions
    allowed: Tensor


class Interactions(NamedTuple):
    """Each is (2, count): the numbers of the rows' and the columns' boxes."""

    near: Tensor
    far: Tensor
    """A box here acts through its grid if it has one."""


class Walk(NamedTuple):
    formula: Formula
    parameters: Tensor
    trees: tuple[Tree, Tree]
    """The same one twice for a symmetric matrix, of which the upper half is walked and then mirrored."""
    negligible: Limits

    def skipping(self) -> Interactions:
        depth = _FIRST_HEIGHTS[self.parameters.device.type]
        pairs, height = self._without_negligible(self._start([depth] * 2)), max(t.height for t in self.trees) - depth
        for _ in range(ceil_div(height, _STRIDE)):
            if pairs.shape[1] << 2 * _STRIDE > _MAX_PAIRS:
                break
            pairs = self._without_negligible(self._split(pairs, self._heights(pairs).clamp_max(_STRIDE), _STRIDE))
        return Interactions(self._mirrored(pairs), pairs[:, :0])

    def interpolating(self, grids: tuple[Grids, Grids], trial: Trial) -> Interactions | None:
        """None if the interpolants fail too widely to pay."""
        everything = self.trees[0].size * self.trees[1].size
        # Higher up, so few pairs of grids are saved that a step costs more.
        pairs = self._start([max(0, (own.tree.size * 64 // own.count**2).bit_length() // 2) for own in grids])
        lowest = pairs.new_tensor([[own.lowest] for own in grids])
        near, far = [pairs[:, :0]], [pairs[:, :0]]
        while pairs.shape[1]:
            pairs = self._without_negligible(pairs)
            has_grid = self._heights(pairs) >= lowest
            settled = ~has_grid.any(0) | (pairs.shape[1] > _MAX_PAIRS)
            near.append(pairs[:, settled])
            pairs, has_grid = pairs[:, ~settled], has_grid[:, ~settled]
            fails = self._failures(pairs, has_grid, grids, trial)
            settled = ~fails.any(0)
            far.append(pairs[:, settled])
            pairs = self._split(pairs[:, ~settled], fails[:, ~settled].long(), 1)
            tested = int((self._heights(pairs) >= lowest).any(0).sum())
            if tested * _TEST_COST > _WASTED_SHARE * everything and self._area(pairs) > _HOPELESS * everything:
                return None
        return Interactions(*(self._mirrored(torch.cat(pairs, 1)) for pairs in (near, far)))

    @property
    def _symmetric(self) -> bool:
        return self.trees[0] is self.trees[1]

    def _heights(self, pairs: Tensor) -> Tensor:
        return torch.stack([tree.heights[boxes] for tree, boxes in zip(self.trees, pairs, strict=True)])

    def _corners(self, pairs: Tensor) -> list[ranges.Interval]:
        corners = [
            tree.corners.gather(2, boxes.expand(*tree.corners.shape[:2], -1))
            for tree, boxes in zip(self.trees, pairs, strict=True)
        ]
        return [(low, high) for low, high in corners]

    def _area(self, pairs: Tensor) -> int:
        rows, columns = (tree.spans[:, boxes].diff(dim=0) for tree, boxes in zip(self.trees, pairs, strict=True))
        return int((rows * columns * (1 + (pairs[0] != pairs[1]) * self._symmetric)).sum())

    def _start(self, depths: list[int]) -> Tensor:
        levels = [tree.boxes(max(0, tree.height - depth)) for tree, depth in zip(self.trees, depths, strict=True)]
        if self._symmetric:
            count = levels[0].stop - levels[0].start
            return torch.triu_indices(count, count, device=self.parameters.device) + levels[0].start
        numbers = [torch.arange(level.start, level.stop, device=self.parameters.device) for level in levels]
        return torch.stack(torch.meshgrid(*numbers, indexing="ij")).flatten(1)

    def _split(self, pairs: Tensor, steps: Tensor, most: int) -> Tensor:
        """The pairs of the boxes' parts, `steps` heights further down."""
        parts = torch.arange(1 << most, device=pairs.device)
        children = (pairs << steps)[..., None] + parts
        wanted = parts < (1 << steps)[..., None]
        rows, columns = (
            own & (tree.spans[0].take(boxes * own) < tree.size)
            for tree, boxes, own in zip(self.trees, children, wanted, strict=True)
        )
        kept = rows[:, :, None] & columns[:, None]
        if self._symmetric:
            kept &= (pairs[0] != pairs[1])[:, None, None] | (parts[:, None] <= parts)
        pair, row, column = kept.nonzero().unbind(1)
        return torch.stack([children[0, :, 0].take(pair) + row, children[1, :, 0].take(pair) + column])

    def _without_negligible(self, pairs: Tensor) -> Tensor:
        functions, allowed = self.negligible
        step = max(1, block_elements(pairs.device) // 4 // self.formula.num_axes)
        skipped = [
            (ranges.largest(functions, self.parameters, *self._corners(run)) <= allowed[:, None]).all(0)
            for run in (pairs.split(step, 1) if pairs.shape[1] else ())
        ]
        return pairs[:, ~torch.cat(skipped)] if skipped else pairs

    def _failures(self, pairs: Tensor, has_grid: Tensor, grids: tuple[Grids, Grids], trial: Trial) -> Tensor:
        """Which box of each pair must be split."""
        smooth = ~ranges.kinked(self.formula, self.parameters, *self._corners(pairs))
        # An interpolant's errors are smooth, so in the matrix's norm, which a solver sees, they grow with the boxes.
        sizes = (TILE << self._heights(pairs)).double().prod(0).sqrt()
        shares = (_EASY_SIZE * grids[0].count / sizes).clamp(_STRICTEST, 1)
        tested, fails = has_grid & smooth, has_grid.clone()
        # A symmetric matrix takes both sides in one go.
        for sides in [slice(0, 2)] if self._symmetric else [slice(0, 1), slice(1, 2)]:
            own, side = tested[sides], sides.start
            if own.any():
                others = grids[1 - side].corners[..., pairs.flip(0)[sides][own]]
                own_shares = shares.expand_as(own)[own]
                fails[sides][own] = ~trial.passes(grids[side], pairs[sides][own], others, own_shares, as_rows=not side)
        return fails | (fails.flip(0) & (pairs[0] == pairs[1])) if self._symmetric else fails

    def _mirrored(self, pairs: Tensor) -> Tensor:
        return torch.cat([pairs, pairs[:, pairs[0] != pairs[1]].flip(0)], 1) if self._symmetric else pairs


def as_runs(rows: Tensor, columns: Tensor, num_rows: int, num_columns: int) -> Runs:
    """From disjoint blocks, given as (2, count) starts and stops. Starts are multiples of TILE."""
    first, counts = rows[0] // TILE, (rows[1] - rows[0] + TILE - 1) // TILE
    block = torch.repeat_interleave(counts)
    tiles = torch.arange(len(block), device=rows.device) + (first - counts.cumsum(0) + counts).take(block)
    # Disjoint runs are in the same order by their starts as by their stops.
    edges = columns.gather(1, block.expand(2, -1)) + tiles * (num_columns + 1)
    starts, stops = torch.from_numpy(np.sort(edges.numpy())) if edges.is_cpu else edges.sort().values
    opens = (starts != stops.roll(1)).nonzero()[:, 0]
    bounds = torch.stack([starts[opens], stops[opens.roll(-1) - 1]], 1)
    firsts = torch.arange(ceil_div(num_rows, TILE) + 1, device=rows.device) * (num_columns + 1)
    return Runs(torch.searchsorted(bounds[:, 0].contiguous(), firsts), bounds % (num_columns + 1))

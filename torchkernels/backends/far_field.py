"""Products and gradients on sorted points: negligible tiles are skipped, and far boxes act through their grids.

The grid points are appended to the points, so the backends' tile loops do all of the kernel's work.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import slopes
from . import interpolation, ranges, sharing, spatial
from .interactions import Interactions, Limits, Sample, Walk, as_runs, sample
from .interface import TILE, Cotangent, LowRank, Runs, Tiles
from .pieces import make_tiles
from .proxies import Grids, Proxies, padded_count
from .spatial import Tree

MIN_FAR_PAIRS = {"cpu": 2e8, "cuda": 1e11}
"""What it takes to set up a far field, however small, in entries of a product."""
_FAR_PAIRS = 8
"""What a point costs in a far field, in entries of a product for each point of a grid."""
_MIN_BOUNDED = 3  # Times the least points that are sorted, for a formula that takes interval arithmetic to bound.
_TOLERANCE = {torch.float32: (2e-7, 1e-6), torch.float64: (2e-14, 1e-12)}
"""In a product and in a gradient, relative to the root mean square entry. float32's is that of its own rounding."""
_ORDERS = {torch.float32: (6, 8, 8), torch.float64: (14, 16, 12)}
"""The quickest, where boxes are split along one, two and three axes. Any order gives the same accuracy."""
_WHOLE_AXIS = {torch.float32: 12, torch.float64: 24}  # An axis that so many nodes resolve is not split.
_MAX_AXES = 8
_ANCHORS = 16
_TYPICAL_SHARE = 0.05  # Of the peak: a guess at the root mean square entry, for the survey that comes before the tree.
_CHECKED_ROWS = 64
_CHECK_MARGIN = 15  # Times the tolerance, which leaves room for rounding, and is under a third of the contract.
_MAX_DENSITY = 0.9  # Above it, sorting the vectors takes what skipping saves.


def is_large(tiles: Tiles) -> bool:
    """Whether sorting the points could pay."""
    _, n, m = tiles.shape
    least = spatial.MIN_SORTED_POINTS[tiles.rows.device.type] * (1 if tiles.formula.decays else _MIN_BOUNDED)
    # A point's part in a tree costs about as much as a row of so many entries.
    return bool(tiles.formula.terms) and n * m >= least * (n if tiles.rows is tiles.columns else 2 * (n + m))


class _Side(NamedTuple):
    """The rows or the columns of a plan."""

    tree: Tree
    proxies: Proxies | None

    @property
    def points(self) -> Tensor:
        return (self.proxies or self.tree).points[None]

    def gather(self, vectors: Tensor) -> Tensor:
        vectors = vectors[0].index_select(0, self.tree.order)
        return (self.proxies.gather(vectors) if self.proxies else vectors)[None]

    def scatter(self, values: Tensor) -> Tensor:
        """The transpose of `gather`."""
        own = values[0, : self.tree.size]
        return self.unsorted(self.proxies.scatter(values[0, self.proxies.first :]).add_(own) if self.proxies else own)

    def unsorted(self, values: Tensor) -> Tensor:
        return torch.empty_like(values).index_copy_(0, self.tree.order, values)[None]

    def spans(self, near: Tensor, far: Tensor) -> Tensor:
        spans = self.tree.spans[:, torch.cat([near, far])]
        if self.proxies:
            through_grid = self.tree.heights[far] >= self.proxies.grids.lowest
            starts = self.proxies.starts(far[through_grid])
            spans[:, len(near) :][:, through_grid] = torch.stack(
                [starts, starts + math.prod(self.proxies.grids.orders)]
            )
        return spans


def _side(tree: Tree, grids: Grids | None, far: Tensor) -> _Side:
    heights = tree.heights[far]
    if grids is None or not len(heights := heights[heights >= grids.lowest]):
        return _Side(tree, None)
    return _Side(tree, Proxies(grids, range(int(heights.min()), int(heights.max()) + 1)))


class _Plan(NamedTuple):
    rows: _Side
    columns: _Side
    runs: Runs

    @property
    def entries(self) -> int:
        return int(self.runs.bounds.diff().sum()) * TILE


@dataclass(eq=False)
class SortedTiles(Tiles):
    """One matrix. With a `group` of ranks, results are this rank's shares of a sum.

    Products and gradients have plans of their own, which are made when they are first needed.
    """

    backend: type[Tiles] = field(kw_only=True)
    group: Any = field(kw_only=True)
    precision: torch.dtype = field(kw_only=True)
    """The dtype that the results will have."""

    def __post_init__(self) -> None:
        self._wide = self.parameters[0].double()
        self._tiles_by_task: dict[slopes.Task, tuple[_Plan, Tiles]] = {}
        self._sides = (self.rows,) if self.rows is self.columns else (self.rows, self.columns)

    def pays(self) -> bool:
        if not is_large(self) or not math.isfinite(self._extent.sum() + self._wide.sum()):
            return False
        return (self._may_interpolate or self._dies_out()) and self.density < _MAX_DENSITY

    @cached_property
    def density(self) -> float:
        """The work of a product, as a fraction of that of visiting every pair."""
        plan = self._product_plan
        grids = sum(side.proxies.grids.count * side.tree.size for side in plan[:2] if side.proxies)
        return min(1.0, (plan.entries + grids) / (self.shape[1] * self.shape[2]))

    def matmul(self, rhs: Tensor) -> Tensor:
        plan, tiles = self._tiles("product")
        return _with_nans(plan.rows.scatter(tiles.matmul(plan.columns.gather(rhs))), rhs)

    def tangents(self, rhs: Tensor) -> Tensor:
        plan, tiles = self._tiles("parameters")
        return plan.rows.scatter(tiles.tangents(plan.columns.gather(rhs)))

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> tuple[Tensor, Tensor | None]:
        assert isinstance(cotangent, LowRank)
        plan, tiles = self._tiles("rows" if wants_rows else "parameters")
        right = plan.columns.gather(cotangent.right)
        parameter_slopes, point_slopes = tiles.gradient(LowRank(plan.rows.gather(cotangent.left), right), wants_rows)
        if point_slopes is None:
            return parameter_slopes, None
        point_slopes = plan.rows.unsorted(point_slopes[0, : self.shape[1]])
        if proxies := plan.rows.proxies:
            # The kernel's derivative is interpolated. The interpolant's derivative would lose digits in a narrow box.
            assert tiles.runs is not None
            runs = tiles.runs._replace(offsets=tiles.runs.offsets[proxies.first // TILE :])
            operands = self.parameters, tiles.rows[:, proxies.first :], tiles.columns, runs
            for axis in range(self.formula.num_axes):
                at_grids = make_tiles(self.backend, slopes.row_slope(self.formula, axis), *operands).matmul(right)
                point_slopes[..., axis] += torch.linalg.vecdot(
                    plan.rows.unsorted(proxies.scatter(at_grids[0])), cotangent.left
                )
        return parameter_slopes, point_slopes + (cotangent.right * 0).sum()

    def _tiles(self, task: slopes.Task) -> tuple[_Plan, Tiles]:
        if task not in self._tiles_by_task:
            plan = self._product_plan
            if task != "product":
                plan = self._plan(task, bool(plan.rows.proxies or plan.columns.proxies))
            runs = plan.runs
            if self.group is not None:
                orders = torch.cat([tree.order for tree in self._trees])
                sharing.require_agreement(self.group, orders=orders, tiles=runs.bounds)
                runs = _own_runs(runs, self.group)
            self._tiles_by_task[task] = plan, self._on(plan, runs)
        return self._tiles_by_task[task]

    def _on(self, plan: _Plan, runs: Runs) -> Tiles:
        rows = plan.rows.points
        columns = rows if plan.rows is plan.columns else plan.columns.points
        return make_tiles(self.backend, self.formula, self.parameters, rows, columns, runs)

    @cached_property
    def _extent(self) -> Tensor:
        """(2, axes): the corners of all the points. Not finite if a point is not."""
        coordinates = torch.cat([side[0].mT for side in self._sides], 1).contiguous()
        return torch.stack([coordinates.amin(1), coordinates.amax(1)]).double()

    @cached_property
    def _anchors(self) -> Tensor:
        chosen = interpolation.scattered(_ANCHORS, 1, self.rows.device)[0] * self.shape[1]
        return self.rows[0, chosen.long()].mT.double()

    @cached_property
    def _peak(self) -> Tensor:
        product = slopes.summed(self.formula, "product")
        return ranges.values(product, self._wide, self._anchors, self._anchors).abs().amax(1)

    def _tolerance(self, task: slopes.Task) -> float:
        return _TOLERANCE[self.precision][task != "product"]

    def _dies_out(self) -> bool:
        """Whether the kernel is negligible across a third of the extent."""
        low, high = self._extent[..., None]
        widths = (high - low) * self._lengthscales[:, None]
        thirds = (high - low) / 3 * (widths == widths.max())
        product = slopes.envelopes(self.formula, "product")
        far = ranges.largest(product, self._wide, (low, high - 2 * thirds), (low + 2 * thirds, high))
        return bool(far < self._tolerance("product") * _TYPICAL_SHARE * self._peak)

    @cached_property
    def _lengthscales(self) -> Tensor:
        """Their inverses. An axis that has none counts as one lengthscale wide."""
        scales = spatial.axis_scales(self.formula, self._wide)
        return scales.where(scales > 0, self._extent.diff(dim=0)[0].reciprocal().nan_to_num(0, 0))

    def _far_cost(self, orders: tuple[int, ...]) -> float:
        return MIN_FAR_PAIRS[self.rows.device.type] + sum(self.shape[1:]) * _FAR_PAIRS * padded_count(orders)

    @cached_property
    def _surveyed(self) -> list[int]:
        allowed = self._peak * self._tolerance("product") * _TYPICAL_SHARE
        limits = Limits(slopes.summed(self.formula, "product"), allowed)
        return self._survey(limits)

    def _survey(self, limits: Limits) -> list[int]:
        return interpolation.survey(limits.functions, self._wide, self._extent, self._anchors, limits.allowed)

    @cached_property
    def _split_axes(self) -> list[bool]:
        """If few nodes resolve every axis, boxes may still need splitting."""
        split = [order > _WHOLE_AXIS[self.precision] for order in self._surveyed]
        return split if any(split) else [order > _ORDERS[self.precision][0] for order in self._surveyed]

    def _orders(self, surveyed: list[int]) -> tuple[int, ...]:
        split = self._split_axes
        usual = _ORDERS[self.precision][max(1, sum(split)) - 1]

        def orders(order: int) -> tuple[int, ...]:
            return tuple(
                min(order, needed) if is_split else needed for needed, is_split in zip(surveyed, split, strict=True)
            )

        # Grids fill whole tiles, so some more nodes may be free.
        free = range(usual, 3 * usual)
        return orders(max(order for order in free if padded_count(orders(order)) == padded_count(orders(usual))))

    @cached_property
    def _may_interpolate(self) -> bool:
        pairs = self.shape[1] * self.shape[2]
        if self.formula.num_axes > _MAX_AXES or pairs < self._far_cost((1,)):
            return False
        few = sum(self._split_axes) <= len(_ORDERS[self.precision])
        return few and pairs > self._far_cost(self._orders(self._surveyed))

    @cached_property
    def _trees(self) -> tuple[Tree, Tree]:
        scales = self._lengthscales
        if self._may_interpolate:
            scales = scales * scales.new_tensor(self._split_axes)
        trees = [Tree(side[0], scales) for side in self._sides]
        return trees[0], trees[-1]

    @cached_property
    def _sample(self) -> Sample:
        return sample(*self._trees, self._lengthscales)

    def _limits(self, functions: slopes.Functions, task: slopes.Task) -> Limits:
        typical = self._sample.typical(self._sample.values(functions, self._wide))
        return Limits(functions, (typical * self._tolerance(task)).clamp_min(torch.finfo(self.precision).tiny))

    @cached_property
    def _product_plan(self) -> _Plan:
        plan = self._plan("product", self._may_interpolate)
        interpolates = plan.rows.proxies or plan.columns.proxies
        return self._plan("product", False) if interpolates and not self._agrees(plan) else plan

    def _plan(self, task: slopes.Task, may_interpolate: bool) -> _Plan:
        rows, columns = self._trees
        walk = Walk(self.formula, self._wide, self._trees, self._limits(slopes.envelopes(self.formula, task), task))
        if may_interpolate:
            tolerated = self._limits(slopes.summed(self.formula, task), task)
            orders = self._orders(self._survey(tolerated))
            functions, allowed = walk.negligible
            reach = (
                self._sample.shares
                @ (self._sample.values(functions, self._wide).abs() > allowed[:, None]).any(0).double()
            )
            if reach * rows.size * columns.size > self._far_cost(orders):
                grids = [Grids(tree, orders) for tree in self._trees[: len(self._sides)]]
                if found := walk.interpolating((grids[0], grids[-1]), tolerated):
                    return self._laid_out(found, grids[0], grids[-1])
        return self._laid_out(walk.skipping(), None, None)

    def _laid_out(self, found: Interactions, *grids: Grids | None) -> _Plan:
        sides = [_side(*own) for own in zip(self._trees[: len(self._sides)], grids, found.far, strict=False)]
        rows, columns = sides[0], sides[-1]
        spans = [side.spans(near, far) for side, near, far in zip((rows, columns), *found, strict=True)]
        return _Plan(rows, columns, as_runs(spans[0], spans[1], rows.points.shape[1], columns.points.shape[1]))

    def _agrees(self, plan: _Plan) -> bool:
        """Checks some rows of a product pair by pair. This finds a feature so narrow that the lines missed it."""
        _, n, m = self.shape
        rhs = torch.randn(1, m, 1, generator=torch.Generator().manual_seed(0), device="cpu").to(self.rows)
        chosen = plan.rows.tree.order[:: max(1, n // _CHECKED_ROWS)]
        found = plan.rows.scatter(self._on(plan, plan.runs).matmul(plan.columns.gather(rhs)))
        exact = make_tiles(self.backend, self.formula, self.parameters, self.rows[:, chosen], self.columns).matmul(rhs)
        error, size = (part.double().square().mean().sqrt() for part in (found[:, chosen] - exact, found))
        return bool(error <= _CHECK_MARGIN * self._tolerance("product") * size < math.inf)


def _with_nans(result: Tensor, rhs: Tensor) -> Tensor:
    """NaN in a column of `rhs` reaches every row, skipped or not."""
    return result.add_((rhs * 0).sum(1, keepdim=True))


def _own_runs(runs: Runs, group: Any) -> Runs:
    counts = runs.offsets.diff()
    own = torch.zeros_like(counts, dtype=torch.bool)
    own[sharing.own_rows(len(counts) * TILE, group, counts.device)[::TILE] // TILE] = True
    offsets = torch.nn.functional.pad((counts * own).cumsum(0), (1, 0))
    return Runs(offsets, runs.bounds[own.repeat_interleave(counts)])

"""Runs the plans. Grid points are appended to the points, so the backends' tile loops do all of the kernel's work."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...formula import slopes
from .. import sharing
from ..interface import TILE, Cotangent, Gradient, LowRank, Runs, Tiles
from ..pieces import make_tiles
from .plan import Plan
from .planning import Planner


@dataclass(eq=False)
class PlannedTiles(Tiles):
    """One matrix that has a plan for products. Among a `group` of ranks, results are this rank's shares of a sum."""

    planner: Planner = field(kw_only=True)
    group: Any = field(kw_only=True)
    _by_task: dict[slopes.Task, tuple[Plan, Tiles]] = field(default_factory=dict, init=False)

    @property
    def density(self) -> float:
        assert self.planner.product
        return self.planner.product.work / (self.shape[1] * self.shape[2])

    def matmul(self, rhs: Tensor) -> Tensor:
        plan, tiles = self._planned("product")
        # NaN in a column of `rhs` reaches every row, skipped or not.
        return plan.rows.scatter(tiles.matmul(plan.columns.gather(rhs))).add_((rhs * 0).sum(1, keepdim=True))

    def tangents(self, rhs: Tensor) -> Tensor:
        plan, tiles = self._planned("parameters")
        return plan.rows.scatter(tiles.tangents(plan.columns.gather(rhs)))

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        left, right = cotangent.tensors()
        plan, tiles = self._planned("rows" if wants_rows else "parameters")
        weights = plan.columns.gather(right)
        parameter_slopes, point_slopes = tiles.gradient(LowRank(plan.rows.gather(left), weights), wants_rows)
        if point_slopes is None:
            return parameter_slopes, None
        point_slopes = plan.rows.unsorted(point_slopes[0, : self.shape[1]]) + (right * 0).sum()
        if proxies := plan.rows.proxies:
            # The kernel's derivative is interpolated. The interpolant's derivative would lose digits in a narrow box.
            runs = Runs(plan.runs.offsets[proxies.first // TILE :], plan.runs.bounds)
            operands = self.parameters, tiles.rows[:, proxies.first :], tiles.columns, runs
            for axis in range(self.formula.num_axes):
                slope = make_tiles(self.planner.backend, slopes.row_slope(self.formula, axis), *operands)
                products = plan.rows.unsorted(proxies.scatter(slope.matmul(weights)[0]))
                point_slopes[..., axis] += (products * left).sum(-1)
        return parameter_slopes, point_slopes

    def _planned(self, task: slopes.Task) -> tuple[Plan, Tiles]:
        if task not in self._by_task:
            plan = self.planner.product if task == "product" else self.planner.gradient(task)
            assert plan
            if self.group is not None:
                orders = torch.cat([plan.rows.tree.order, plan.columns.tree.order])
                sharing.require_agreement(self.group, orders=orders, tiles=plan.runs.bounds)
                plan = plan.only(sharing.own_rows(plan.rows.points.shape[1], self.group, self.rows.device))
            self._by_task[task] = plan, plan.tiles(self.planner.backend, self)
        return self._by_task[task]

"""Decides whether a matrix is worth sorting, chooses its trees and grids, and lays its tiles out."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...formula import slopes
from .. import ranges, spatial
from ..interface import TILE, Runs, Tiles
from ..pieces import make_tiles
from ..spatial import Tree
from . import interpolation
from .circles import Circles
from .proxies import Grids, Proxies, padded_count
from .sampling import Sample, sample
from .walk import Interactions, Limits, Walk, as_runs

_TOLERANCE = {torch.float32: 2e-7, torch.float64: 2e-14}
"""Of a product, relative to the root mean square entry. In float32 this is the rounding of one over all pairs."""
_GRADIENT_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-12}  # A hundredth of the contract.
_WIDENED_TABLE = 3e-8  # A table that was made in float32 steps by so much from piece to piece, in float64 too.
_CHECK_MARGIN = 15  # Times the tolerance. It leaves room for rounding, and is under a third of the contract.
_CHECKED_ROWS = 64
_STRICTNESSES = (1, 10)  # A plan that fails the check is made once more, with the tolerance divided by this.
_TYPICAL_SHARE = 0.05  # Of the peak: a guess at the root mean square entry, for what is decided before the tree.
_ANCHORS = 16

# These affect speed alone, and were timed on two cores. Tuples are for boxes that are split along 1, 2 and 3 axes.
_ORDERS = {torch.float32: (6, 8, 8), torch.float64: (14, 16, 14)}
_WHOLE_AXIS = {torch.float32: 12, torch.float64: 24}  # An axis that so many nodes resolve is not split.
_MAX_AXES = 8
SET_UP_COST = {"cpu": 6e7, "cuda": 5e10}
"""Of a far field however small, for each axis that is split, in entries of a product."""
POINT_COSTS = (2, 12, 30)
"""Of a row or a column in a far field, for each point of a grid, in entries of a product."""
_LIKELY_SHARE = 0.75  # Under 1, so that no tree is built for a far field that would barely pay.
MAX_DENSITY = 0.9  # Above it, sorting the vectors takes what skipping saves.
_DEARER = 3  # Times the fewest points that are sorted: for a batch, or a formula that takes interval arithmetic.


def is_large(tiles: Tiles) -> bool:
    """Whether sorting the points could pay."""
    batch, n, m = tiles.shape
    least = spatial.MIN_SORTED_POINTS[tiles.rows.device.type] * (1 if tiles.formula.decays and batch == 1 else _DEARER)
    # A point's part in a tree costs about as much as a row of so many entries.
    return bool(tiles.formula.terms) and n * m >= least * (n if tiles.rows is tiles.columns else 2 * (n + m))


def is_very_large(tiles: Tiles) -> bool:
    """Whether grids could pay."""
    return tiles.shape[1] * tiles.shape[2] >= 2 * SET_UP_COST[tiles.rows.device.type]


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
        return int(self.runs.bounds.diff().sum()) * TILE + grids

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


class Planner:
    """For a batch of one `matrix`, whose results will have the dtype `precision`."""

    def __init__(self, backend: type[Tiles], matrix: Tiles, precision: torch.dtype) -> None:
        self.backend, self.matrix, self.precision = backend, matrix, precision
        self.formula, self.parameters = matrix.formula, matrix.parameters[0].double()
        # Before there is a tree, a GPU would take longer to launch each step than the host takes to do it.
        self._on_host = self.parameters.cpu()
        self.tolerance = _TOLERANCE[precision]
        is_widened = precision == torch.float64 and self._on_host.equal(self._on_host.float().double())
        if is_widened and self.formula.has_tables:
            self.precision, self.tolerance = torch.float32, _WIDENED_TABLE
        self._strictness = _STRICTNESSES[0]
        self._points = [matrix.rows[0]] if matrix.rows is matrix.columns else [matrix.rows[0], matrix.columns[0]]

    @cached_property
    def product(self) -> Plan | None:
        """None if all pairs had better be visited as they are."""
        if not (is_large(self.matrix) and math.isfinite(self._extent.sum() + self._on_host.sum())):
            return None
        for strictness in _STRICTNESSES if self._may_interpolate else ():
            self._strictness = strictness
            if not (plan := self._if_quicker(self._interpolating("product"))):
                break
            if self._agrees(plan):
                return plan
        return self._if_quicker(self._skipping(self._skipped_by)) if self._dies_out() else None

    def gradient(self, task: slopes.Task) -> Plan:
        """For a matrix that has a plan for products."""
        assert self.product
        if self.product.interpolates:
            return self._interpolating(task) or self._skipping(task)
        return self.product if self._skipped_by != "product" else self._skipping(task)

    def _if_quicker(self, plan: Plan | None) -> Plan | None:
        return plan if plan and plan.work < MAX_DENSITY * math.prod(self.matrix.shape) else None

    @property
    def _skipped_by(self) -> slopes.Task:
        """The derivatives of a kernel that decays die out with it, so one plan may as well serve both."""
        return "parameters" if self.formula.decays else "product"

    @cached_property
    def _coordinates(self) -> Tensor:
        return torch.cat([side.mT for side in self._points], 1).contiguous()

    @cached_property
    def _extent(self) -> Tensor:
        """(2, axes): the corners of all the points. Not finite if a point is not."""
        return torch.stack([self._coordinates.amin(1), self._coordinates.amax(1)]).cpu().double()

    @cached_property
    def _scales(self) -> Tensor:
        """Inverse lengthscales. An axis that has none counts as one lengthscale wide."""
        scales = spatial.axis_scales(self.formula, self._on_host)
        return scales.where(scales > 0, self._extent.diff(dim=0)[0].reciprocal().nan_to_num(0, 0))

    @cached_property
    def _anchors(self) -> Tensor:
        chosen = interpolation.scattered(_ANCHORS, 1, self._on_host.device)[0] * self._coordinates.shape[1]
        return self._coordinates[:, chosen.long()].cpu().double()

    @cached_property
    def _guessed(self) -> Limits:
        product = slopes.envelopes(self.formula, "product")
        peak = ranges.values(product, self._on_host, self._anchors, self._anchors).abs().amax(1)
        return Limits(product, peak * (_TYPICAL_SHARE * self.tolerance))

    def _dies_out(self) -> bool:
        """Whether the kernel is negligible across a third of the extent."""
        low, high = self._extent[..., None]
        widths = (high - low) * self._scales[:, None]
        shift = (high - low) * (2 / 3) * (widths == widths.max())
        far = ranges.largest(self._guessed.functions, self._on_host, (low, high - shift), (low + shift, high))
        return bool(far < self._guessed.allowed)

    @cached_property
    def _survey(self) -> tuple[Circles, list[int]]:
        """The circles, if their phases can be resolved, and the order that each whole axis needs."""
        tolerance = 4 * torch.finfo(self.precision).eps
        circles = Circles.among(self._anchors, tolerance)
        if circles.axes and circles == Circles.among(self._coordinates, tolerance):
            needed = self._needed(self._guessed, circles)
            if all(needed[axis] < interpolation.UNRESOLVED_PHASE for axis in circles.axes):
                return circles, needed
        return Circles(), self._needed(self._guessed, Circles())

    def _needed(self, limits: Limits, circles: Circles) -> list[int]:
        functions, allowed = limits
        return interpolation.survey(functions, self._on_host, circles, self._extent, self._anchors, allowed.cpu())

    @cached_property
    def _split_axes(self) -> list[bool]:
        circles, needed = self._survey
        needed = [0 if axis in circles.axes else order for axis, order in enumerate(needed)]
        # Where one box may do for all the points, the hardest axes are split in case it does not.
        most = _WHOLE_AXIS[self.precision]
        return [order > (most if max(needed) > most else _ORDERS[self.precision][0]) for order in needed]

    @property
    def _dimension(self) -> int:
        return max(1, sum(self._split_axes))

    def _orders(self, needed: list[int]) -> tuple[int, ...]:
        def orders(most: int) -> tuple[int, ...]:
            return tuple(min(most, own) if split else own for own, split in zip(needed, self._split_axes, strict=True))

        # Grids fill whole tiles, so some more nodes may be free.
        usual = _ORDERS[self.precision][self._dimension - 1]
        count = padded_count(orders(usual))
        return orders(max(most for most in range(usual, 3 * usual) if padded_count(orders(most)) == count))

    def _pays(self, share: float) -> bool:
        """Whether a far field beats visiting this share of all pairs."""
        _, n, m = self.matrix.shape
        per_point = POINT_COSTS[self._dimension - 1] * padded_count(self._orders(self._survey[1]))
        return share * n * m > SET_UP_COST[self.parameters.device.type] * self._dimension + (n + m) * per_point

    @cached_property
    def _may_interpolate(self) -> bool:
        if self.formula.num_axes > _MAX_AXES or not is_very_large(self.matrix):
            return False
        return self._dimension <= len(POINT_COSTS) and self._pays(_LIKELY_SHARE)

    @cached_property
    def _trees(self) -> list[Tree]:
        scales = self._scales * self._scales.new_tensor(self._split_axes) if self._may_interpolate else self._scales
        return [Tree(side, scales.to(side.device)) for side in self._points]

    @cached_property
    def _sample(self) -> Sample:
        return sample(self._trees[0], self._trees[-1], self._scales.to(self.parameters.device))

    def _limits(self, functions: slopes.Functions, task: slopes.Task) -> tuple[Limits, Tensor]:
        """With the functions' magnitudes in the sample."""
        magnitudes = self._sample.magnitudes(functions, self.parameters)
        tolerance = self.tolerance if task == "product" else _GRADIENT_TOLERANCE[self.precision]
        allowed = (self._sample.typical(magnitudes) * tolerance).clamp_min(torch.finfo(self.precision).tiny)
        return Limits(functions, allowed), magnitudes

    def _walk(self, task: slopes.Task) -> tuple[Walk, float]:
        """With the share of all pairs that are not negligible."""
        (functions, allowed), magnitudes = self._limits(slopes.envelopes(self.formula, task), task)
        if task != "product":
            # The first is k itself, so the plan serves products too.
            allowed[0] *= self.tolerance / _GRADIENT_TOLERANCE[self.precision]
        cuts = self._sample.cuts(magnitudes, allowed)
        walk = Walk(self.formula, self.parameters, (self._trees[0], self._trees[-1]), Limits(functions, cuts))
        return walk, float(self._sample.shares @ (magnitudes > cuts[:, None]).any(0).double())

    def _skipping(self, task: slopes.Task) -> Plan:
        sides = [Side(tree) for tree in self._trees]
        return Plan.of(sides[0], sides[-1], self._walk(task)[0].skipping())

    def _interpolating(self, task: slopes.Task) -> Plan | None:
        walk, share = self._walk(task)
        if not self._pays(share):
            return None
        (functions, allowed), magnitudes = self._limits(slopes.summed(self.formula, task), task)
        stationary = all(term.distance for term in self.formula.terms)
        trial = interpolation.Trial(
            functions, self.parameters, allowed / self._strictness, self._sample.peaks(magnitudes), stationary
        )
        circles = self._survey[0]
        orders = self._orders(self._needed(Limits(functions, trial.allowed), circles))
        grids = [Grids(tree, orders, circles) for tree in self._trees]
        if not (found := walk.interpolating((grids[0], grids[-1]), trial)):
            return None
        sides = [Side.of(own, far) for own, far in zip(grids, found.far, strict=False)]
        return Plan.of(sides[0], sides[-1], found) if any(side.proxies for side in sides) else None

    def _agrees(self, plan: Plan) -> bool:
        """Checks some rows of a product pair by pair. This finds a feature so narrow that the lines missed it."""
        matrix, (_, n, m) = self.matrix, self.matrix.shape
        rhs = torch.randn(1, m, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        places = (interpolation.scattered(_CHECKED_ROWS, 1, matrix.rows.device)[0] * n).long()
        rhs, chosen, plan = rhs.to(matrix.rows), plan.rows.tree.order[places], plan.only(plan.rows.serving(places))
        found = plan.rows.scatter(plan.tiles(self.backend, matrix).matmul(plan.columns.gather(rhs)))
        rows = make_tiles(self.backend, self.formula, matrix.parameters, matrix.rows[:, chosen], matrix.columns)
        exact = rows.matmul(rhs).double()
        error, size = (part.square().mean().sqrt() for part in (found[:, chosen] - exact, exact))
        # Under a long lengthscale all rows are alike, and may by chance be small.
        kernel = slopes.Functions(self.formula.terms, (self.formula.profile,))
        size = size.maximum(self._sample.typical(self._sample.magnitudes(kernel, self.parameters)) * math.sqrt(m))
        return bool(error <= _CHECK_MARGIN * self.tolerance * size < math.inf)

"""Decides whether a matrix is worth sorting, and makes and checks the plans for its products and gradients."""

import math
from functools import cached_property

import torch
from torch import Tensor

from ...formula import slopes
from .. import spatial
from ..interface import Tiles
from ..pieces import make_tiles
from ..spatial import Tree
from . import interpolation
from .plan import Plan, Side
from .proxies import Grids, padded_count
from .sampling import Sample, sample
from .survey import Survey
from .walk import Limits, Walk

_TOLERANCE = {torch.float32: 2e-7, torch.float64: 2e-14}
"""Of a product, relative to the root mean square entry. In float32 this is the rounding of one over all pairs."""
_GRADIENT_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-12}  # A hundredth of the contract.
_WIDENED_TABLE = 3e-8  # A table that was made in float32 steps by so much from piece to piece, in float64 too.
_CHECK_MARGIN = 15  # Times the tolerance. It leaves room for rounding, and is under a third of the contract.
_CHECKED_ROWS = 64
_STRICTNESSES = (1, 10)  # A plan that fails the check is made once more, with the tolerance divided by this.

# These affect speed alone, and were timed on two cores. Tuples are for boxes that are split along 1, 2 and 3 axes.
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


class Planner:
    """For a batch of one `matrix`, whose results will have the dtype `precision`."""

    def __init__(self, backend: type[Tiles], matrix: Tiles, precision: torch.dtype) -> None:
        self.backend, self.matrix, self.precision = backend, matrix, precision
        self.formula, self.parameters = matrix.formula, matrix.parameters[0].double()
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
        if not (is_large(self.matrix) and self._survey.is_finite):
            return None
        for strictness in _STRICTNESSES if self._may_interpolate else ():
            self._strictness = strictness
            if not (plan := self._if_quicker(self._interpolating("product"))):
                break
            if self._agrees(plan):
                return plan
        return self._if_quicker(self._skipping(self._skipped_by)) if self._survey.dies_out() else None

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
    def _survey(self) -> Survey:
        return Survey(self.formula, self._on_host, self._points, self.precision, self.tolerance)

    def _pays(self, share: float) -> bool:
        """Whether a far field beats visiting this share of all pairs."""
        _, n, m = self.matrix.shape
        per_point = POINT_COSTS[self._survey.dimension - 1] * padded_count(
            self._survey.orders(self._survey.whole_axes[1])
        )
        return share * n * m > SET_UP_COST[self.parameters.device.type] * self._survey.dimension + (n + m) * per_point

    @cached_property
    def _may_interpolate(self) -> bool:
        if self.formula.num_axes > _MAX_AXES or not is_very_large(self.matrix):
            return False
        return self._survey.dimension <= len(POINT_COSTS) and self._pays(_LIKELY_SHARE)

    @cached_property
    def _trees(self) -> list[Tree]:
        scales = self._survey.scales
        if self._may_interpolate:
            scales = scales * scales.new_tensor(self._survey.split_axes)
        return [Tree(side, scales.to(side.device), slabs=not self._may_interpolate) for side in self._points]

    @cached_property
    def _sample(self) -> Sample:
        return sample(self._trees[0], self._trees[-1], self._survey.scales.to(self.parameters.device))

    def _limits(self, functions: slopes.Functions, task: slopes.Task) -> tuple[Limits, Tensor]:
        """With the functions' magnitudes in the sample."""
        magnitudes = self._sample.magnitudes(functions, self.parameters)
        tolerance = self.tolerance if task == "product" else _GRADIENT_TOLERANCE[self.precision]
        allowed = (self._sample.typical(magnitudes) * tolerance).clamp_min(torch.finfo(self.precision).tiny)
        return Limits(functions, allowed), magnitudes

    def _walk(self, task: slopes.Task) -> tuple[Walk, Tensor]:
        """With the magnitudes in the sample of what must be negligible."""
        (functions, allowed), magnitudes = self._limits(slopes.envelopes(self.formula, task), task)
        if task != "product":
            # The first is k itself, so the plan serves products too.
            allowed[0] *= self.tolerance / _GRADIENT_TOLERANCE[self.precision]
        cuts = self._sample.cuts(magnitudes, allowed)
        walk = Walk(self.formula, self.parameters, (self._trees[0], self._trees[-1]), Limits(functions, cuts))
        return walk, magnitudes

    def _skipping(self, task: slopes.Task) -> Plan:
        sides = [Side(tree) for tree in self._trees]
        return Plan.of(sides[0], sides[-1], self._walk(task)[0].skipping())

    def _interpolating(self, task: slopes.Task) -> Plan | None:
        walk, envelopes = self._walk(task)
        matters = (envelopes > walk.negligible.allowed[:, None]).any(0)
        if not self._pays(float(self._sample.shares @ matters.double())):
            return None
        (functions, allowed), magnitudes = self._limits(slopes.summed(self.formula, task), task)
        stationary = all(term.distance for term in self.formula.terms)
        trial = interpolation.Trial(
            functions, self.parameters, allowed / self._strictness, self._sample.peaks(magnitudes), stationary
        )
        circles = self._survey.whole_axes[0]
        orders = self._survey.orders(self._survey.needed(Limits(functions, trial.allowed), circles))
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

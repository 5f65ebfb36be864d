"""What can be said of a matrix before there is a tree: whether it dies out, and which grids it would need.

This takes a few points to the host, which does each step sooner than a GPU could launch it.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from ...formula import slopes
from ...formula.terms import Formula
from .. import ranges, spatial
from . import interpolation
from .circles import Circles
from .proxies import padded_count
from .walk import Limits

_TYPICAL_SHARE = 0.05  # Of the peak: a guess at the root mean square entry.
_ANCHORS = 16

# These affect speed alone, and were timed on two cores. Tuples are for boxes that are split along 1, 2 and 3 axes.
_ORDERS = {torch.float32: (6, 8, 8), torch.float64: (14, 16, 14)}
_WHOLE_AXIS = {torch.float32: 12, torch.float64: 24}  # An axis that so many nodes resolve is not split.


class Survey:
    """Of the `points` of one or two sides. `parameters` are float64, and on the host."""

    def __init__(
        self, formula: Formula, parameters: Tensor, points: list[Tensor], precision: torch.dtype, tolerance: float
    ) -> None:
        self.formula, self.parameters, self.precision, self.tolerance = formula, parameters, precision, tolerance
        self._coordinates = torch.cat([side.mT for side in points], 1).contiguous()
        chosen = interpolation.scattered(_ANCHORS, 1, parameters.device)[0] * self._coordinates.shape[1]
        corners = [bound(self._coordinates, 1, keepdim=True) for bound in (torch.amin, torch.amax)]
        found = torch.cat([*corners, self._coordinates[:, chosen.long()]], 1).cpu().double()
        self._extent, self._anchors = found[:, :2].mT, found[:, 2:]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._extent.sum() + self.parameters.sum())

    @cached_property
    def scales(self) -> Tensor:
        """Inverse lengthscales. An axis that has none counts as one lengthscale wide."""
        scales = spatial.axis_scales(self.formula, self.parameters)
        return scales.where(scales > 0, self._extent.diff(dim=0)[0].reciprocal().nan_to_num(0, 0))

    @cached_property
    def _guessed(self) -> Limits:
        product = slopes.envelopes(self.formula, "product")
        peak = ranges.values(product, self.parameters, self._anchors, self._anchors).abs().amax(1)
        return Limits(product, peak * (_TYPICAL_SHARE * self.tolerance))

    def dies_out(self) -> bool:
        """Whether the kernel is negligible across a third of the extent."""
        low, high = self._extent[..., None]
        widths = (high - low) * self.scales[:, None]
        shift = (high - low) * (2 / 3) * (widths == widths.max())
        far = ranges.largest(self._guessed.functions, self.parameters, (low, high - shift), (low + shift, high))
        return bool(far < self._guessed.allowed)

    @cached_property
    def whole_axes(self) -> tuple[Circles, list[int]]:
        """The circles, if their phases can be resolved, and the order that each whole axis needs."""
        tolerance = 4 * torch.finfo(self.precision).eps
        circles = Circles.among(self._anchors, tolerance)
        if circles.axes and circles == Circles.among(self._coordinates, tolerance):
            needed = self.needed(self._guessed, circles)
            if all(needed[axis] < interpolation.UNRESOLVED_PHASE for axis in circles.axes):
                return circles, needed
        return Circles(), self.needed(self._guessed, Circles())

    def needed(self, limits: Limits, circles: Circles) -> list[int]:
        """For each axis, the order that serves across all of the points."""
        functions, allowed = limits
        return interpolation.survey(functions, self.parameters, circles, self._extent, self._anchors, allowed.cpu())

    @cached_property
    def split_axes(self) -> list[bool]:
        circles, needed = self.whole_axes
        needed = [0 if axis in circles.axes else order for axis, order in enumerate(needed)]
        # Where one box may do for all the points, the hardest axes are split in case it does not.
        most = _WHOLE_AXIS[self.precision]
        return [order > (most if max(needed) > most else _ORDERS[self.precision][0]) for order in needed]

    @property
    def dimension(self) -> int:
        return max(1, sum(self.split_axes))

    def orders(self, needed: list[int]) -> tuple[int, ...]:
        def orders(most: int) -> tuple[int, ...]:
            return tuple(min(most, own) if split else own for own, split in zip(needed, self.split_axes, strict=True))

        # Grids fill whole tiles, so some more nodes may be free.
        usual = _ORDERS[self.precision][self.dimension - 1]
        count = padded_count(orders(usual))
        return orders(max(most for most in range(usual, 3 * usual) if padded_count(orders(most)) == count))

"""Pairs of axes that hold the cosine and the sine of a phase, as periodic kernels' do.

In the coordinate u = tan(phase/2), trigonometric interpolation is a barycentric formula like any other. It takes a
seventh of the nodes that the square around the circle would.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Circles(NamedTuple):
    axes: tuple[int, ...] = ()
    """The first of each pair."""

    @classmethod
    def among(cls, points: Tensor, tolerance: float) -> "Circles":
        """Of (axes, count) points."""
        squares = points.square()
        on_circle = ((squares[:-1] + squares[1:] - 1).abs().amax(1) <= tolerance).tolist()
        axes: list[int] = []
        for axis, found in enumerate(on_circle):
            if found and axis - 1 not in axes:
                axes.append(axis)
        return cls(tuple(axes))

    def unrolled(self, points: Tensor) -> Tensor:
        """(axes, ...) points with (u, 0) in place of each pair."""
        coordinates = points.clone() if self.axes else points
        for axis in self.axes:
            cosine, sine = points[axis : axis + 2].double()
            coordinates[axis], coordinates[axis + 1] = (sine.atan2(cosine) / 2).tan(), 0
        return coordinates

    def rolled(self, coordinates: Tensor) -> Tensor:
        """The inverse of `unrolled`."""
        points = coordinates.clone() if self.axes else coordinates
        for axis in self.axes:
            phases = 2 * coordinates[axis].double().atan()
            points[axis], points[axis + 1] = phases.cos(), phases.sin()
        return points

    def around(self, corners: Tensor) -> Tensor:
        """(2, axes, ...) corners in unrolled coordinates, of which a box spans most of each circle."""
        corners = corners.clone() if self.axes else corners
        for axis in self.axes:
            corners[0, axis], corners[1, axis], corners[:, axis + 1] = -math.e, math.pi, 0
        return corners


def nodes_and_weights(order: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For an odd `order`."""
    places = torch.arange(order, dtype=torch.float64, device=device)
    halves = (places - order // 2) * (math.pi / order)
    return halves.tan(), (1 - places % 2 * 2) / halves.cos()

"""Tests interpolants against the formula itself, along lines through the boxes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...formula.slopes import Functions
from .. import ranges
from ..blocked import block_elements
from .circles import Circles
from .proxies import Grids, lagrange

_SURVEYED = 64  # Angles on a circle. Their cosines are the Chebyshev nodes of a line.
UNRESOLVED_PHASE = _SURVEYED - 4
_ROUNDING = 16 * torch.finfo(torch.float64).eps  # The tests' own, relative to the values on a line.
_CHECKS = (
    3  # On a line: both ends, where a smooth function's error peaks, and the point that the line was drawn through.
)
_LINE_ERROR = 10  # How many times the root mean square error in a pair of boxes the largest on any line may be.
_PEAK_ERRORS = (10, 20, 400)
"""The same where the boxes are closest, in one, two and three dimensions. Measured on Matérn and Gaussian kernels."""
_MAX_GROWTH = 10  # Beyond this many times the peak, as towards an outlier, a grid's rounding would swamp its box.
_INWARD = 0.3  # Of the way to the centre of a box.
_OFF_CENTRE = 0.4  # At the centre of a box, half of a symmetric function's coefficients would vanish.


def scattered(count: int, axes: int, device: torch.device) -> Tensor:
    """(axes, count) fractions that fill the unit cube evenly, and take no random numbers."""
    steps = torch.tensor([math.sqrt(2 + axis + math.pi) for axis in range(axes)], dtype=torch.float64, device=device)
    return (steps[:, None] * torch.arange(1, count + 1, device=device)).frac_()


def _on_lines(through: Tensor, lines: list[Tensor]) -> Tensor:
    """(axes, samples, count): the points `through`, with each axis in turn moved to its (samples, count) `lines`."""
    points = through[:, None].repeat(1, sum(map(len, lines)), 1)
    for axis, (part, line) in enumerate(zip(points.split([len(line) for line in lines], 1), lines, strict=True)):
        part[axis] = line
    return points


def survey(
    functions: Functions, parameters: Tensor, circles: Circles, corners: Tensor, anchors: Tensor, allowed: Tensor
) -> list[int]:
    """For each axis, the order that serves across all of the (2, axes) `corners`, as seen from (axes, count) points."""
    partners = torch.cat([anchors, anchors.roll(1, 1)], 1)
    anchors, corners = circles.unrolled(anchors).repeat(1, 2), circles.around(corners)
    centres, halves = corners.mean(0)[:, None], corners.diff(dim=0).mT / 2
    steps = torch.arange(_SURVEYED, dtype=torch.float64, device=anchors.device)
    angles = steps * (2 * math.pi / _SURVEYED)
    lines, places = centres + halves * angles.cos(), ((anchors - centres) / halves).nan_to_num(0).clamp(-1, 1).acos()
    for axis in circles.axes:
        lines[axis], places[axis] = (angles / 2).tan(), 2 * anchors[axis].atan()
    lines = torch.cat([lines[..., None].expand(-1, -1, anchors.shape[1]), anchors[:, None]], 1)
    points = circles.rolled(_on_lines(anchors, list(lines)))
    found = ranges.values(functions, parameters, points, partners[:, None]).unflatten(1, (len(anchors), -1))
    degrees = steps[: _SURVEYED // 2, None]
    multiples = angles[(degrees * steps).long() % _SURVEYED]
    cosines, sines = (
        wave(multiples) * ((1 + degrees.sign()) / _SURVEYED) @ found[:, :, :-1] for wave in (torch.cos, torch.sin)
    )
    # A peak at the anchor may be too narrow for any node to meet.
    phases = degrees * places[:, None]
    missed = (cosines * phases.cos() + sines * phases.sin()).sum(2, keepdim=True) - found[:, :, -1:]
    errors = 2 * cosines.hypot(sines).flip(2).cummax(2).values + missed.abs()
    limits = torch.maximum(_LINE_ERROR * allowed.view(-1, 1, 1, 1), 4 * _ROUNDING * found.abs().amax(2, keepdim=True))
    needed = (~(errors <= limits)).sum(2).amax((0, 2)).clamp_min(1).tolist()
    return [2 * order - 1 if axis in circles.axes else order for axis, order in enumerate(needed)]


class Trial(NamedTuple):
    """What grids must match."""

    functions: Functions
    parameters: Tensor
    allowed: Tensor
    """Each function's root mean square error."""
    peaks: Tensor
    """Each function's largest magnitude among the points, as far as a sample shows."""
    stationary: bool

    def passes(self, grids: Grids, boxes: Tensor, others: Tensor, shares: Tensor, as_rows: bool) -> Tensor:
        """Whether `boxes` keep to these `shares` of the error, towards the (2, axes, pairs) corners `others`."""
        corners = grids.corners[..., boxes]
        # Kernels are roughest where the points are closest.
        meeting = torch.maximum(corners[0], others[0]).lerp(torch.minimum(corners[1], others[1]), _OFF_CENTRE)
        closest = meeting.clamp(*corners), meeting.clamp(*others)
        # Along a line through both, a distance may be a polynomial, as it is on no other line.
        inward = closest[0].lerp(corners.mean(0), _INWARD), closest[1]
        fractions = scattered(len(boxes), 2 * len(meeting), boxes.device).chunk(2)
        elsewhere = [fractions]
        if not self.stationary:
            # A function of the points themselves may be worst in any corner.
            elsewhere += [tuple(part.round() for part in fractions), tuple(1 - part.round() for part in fractions)]
        anywhere = [(corners[0].lerp(corners[1], own), others[0].lerp(others[1], theirs)) for own, theirs in elsewhere]
        samples = sum(grids.orders) + _CHECKS * len(grids.orders)
        step = max(1, block_elements(boxes.device) // 8 // (samples * len(grids.orders)))
        worst = _PEAK_ERRORS[min(grids.tree.num_split_axes, len(_PEAK_ERRORS)) - 1]
        waiting = torch.arange(len(boxes), device=boxes.device)
        for (here, there), factor in zip(
            [inward, closest, *anywhere], (worst, worst, _LINE_ERROR, worst, worst), strict=False
        ):
            errors = [
                self._errors(grids, boxes[run], here[:, run], there[:, run], as_rows) for run in waiting.split(step)
            ]
            waiting = waiting[(torch.cat(errors, 1) <= self.allowed[:, None] * (factor * shares[waiting])).all(0)]
            if not len(waiting):
                break
        return torch.zeros_like(boxes, dtype=torch.bool).index_fill_(0, waiting, True)

    def _errors(self, grids: Grids, boxes: Tensor, here: Tensor, there: Tensor, as_rows: bool) -> Tensor:
        """(functions, pairs): the largest on the lines through `here`."""
        checks = torch.cat([grids.corners[..., boxes], here[None]])
        lines = [torch.cat([checks[:, axis], nodes[:, boxes]]) for axis, nodes in enumerate(grids.nodes)]
        points = grids.circles.rolled(_on_lines(here, lines)), grids.circles.rolled(there[:, None])
        found = ranges.values(self.functions, self.parameters, *(points if as_rows else points[::-1]))
        errors = []
        for line, weights, own in zip(lines, grids.weights, found.split(list(map(len, lines)), 1), strict=True):
            basis = lagrange(line[_CHECKS:], weights[:, boxes], line[:_CHECKS, None], 1)
            errors.append((basis * own[:, None, _CHECKS:]).sum(2).sub_(own[:, :_CHECKS]))
        largest = found.abs_().amax(1)
        excess = torch.cat(errors, 1).abs_().amax(1) - _ROUNDING * largest
        return excess.where(largest <= _MAX_GROWTH * self.peaks[:, None], torch.inf)

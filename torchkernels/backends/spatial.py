"""Sorts points into compact tiles, and finds the pairs of tiles whose kernel values are provably negligible."""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..formula.terms import Formula
from .elementwise import indices_on
from .interface import TILE, Runs, ceil_div
from .pairwise import entries

MIN_SORTED_POINTS = {"cpu": 2048, "cuda": 32768}
"""With fewer points, sorting takes longer than the work that it could save."""
_SORTED_AXES = 3
_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-13}
_BOUNDS_PER_BLOCK = {"cpu": 2**19, "cuda": 2**25}


class Sorting(NamedTuple):
    order: Tensor
    points: Tensor
    """The points in that order."""
    negligible: list[Tensor]
    """For each of the formula's envelopes: leaving out entries up to this changes no result by over the tolerance."""


def axis_scales(formula: Formula, parameters: Tensor) -> Tensor:
    """The inverse of the shortest lengthscale along each axis, and 0 where no distance is measured."""
    scales = parameters.new_zeros(formula.num_axes)
    for term in formula.terms:
        if term.distance:
            scales.narrow(0, term.axis, term.size).clamp_(min=parameters.narrow(0, term.weight, term.size).abs())
    return scales


def tile_order(points: Tensor, scales: Tensor) -> Tensor:
    """An order in which every TILE consecutive points fill a box: slabs along the widest axis, and so on in each."""
    low, high = torch.aminmax(points, dim=0)
    widths = ((high - low) * scales).tolist()
    axes = sorted(range(len(widths)), key=lambda axis: -widths[axis])[:_SORTED_AXES]
    tiles = ceil_div(len(points), TILE)

    def side() -> float:
        return (math.prod(widths[axis] for axis in axes) / tiles) ** (1 / len(axes))

    while len(axes) > 1 and widths[axes[-1]] <= side():
        axes.pop()
    order = points[:, axes[0]].argsort(stable=True)
    counts = [max(1, round(widths[axis] / side())) for axis in axes[:-1]]
    tile = torch.arange(len(points), device=points.device) // TILE
    for place, axis in enumerate(axes[1:]):
        # Slabs differ by at most one tile. A thin one left over would hold long tiles, far from their neighbours.
        slab = tile * math.prod(counts[: place + 1]) // tiles
        fraction = (points[order, axis] - low[axis]) / (high[axis] - low[axis])
        order = order[(2 * slab + fraction.double()).argsort(stable=True)]
    return order


def split_into_tiles(values: Tensor) -> Tensor:
    """(tiles, TILE, ...), with the last entry repeated to fill the last tile."""
    spare = values[-1:].expand(-len(values) % TILE, *values.shape[1:])
    return torch.cat([values, spare]).unflatten(0, (-1, TILE))


def largest_value(formula: Formula, parameters: Tensor, gaps: Tensor) -> Tensor:
    """The largest |k| between points that are at least `gaps` apart along each axis."""
    if formula.has_tables:
        scalars = indices_on(formula.scalars, parameters.device)
        parameters = parameters.index_copy(-1, scalars, parameters[..., scalars].abs())
    else:
        parameters = parameters.abs()
    return entries(formula, parameters, gaps, gaps.new_zeros(gaps.shape[-1])).abs()


def sort_if_sparse(formula: Formula, parameters: Tensor, points: Tensor) -> Sorting | None:
    """Sorts `points` if the kernel dies out within a third of their extent."""
    if not formula.envelopes or len(points) < MIN_SORTED_POINTS.get(points.device.type, math.inf):
        return None
    # A GPU would take longer to launch each of these few steps than the host takes to do it.
    low, high, on_host = (
        torch.cat([*torch.aminmax(points, dim=0), parameters])
        .cpu()
        .tensor_split([points.shape[1], 2 * points.shape[1]])
    )
    scales, tolerance = axis_scales(formula, on_host), _TOLERANCE[points.dtype] / math.sqrt(len(points))
    widths = (high - low) * scales
    # Points that are not finite make these NaN, and are then never sorted or skipped.
    gap = (high - low) / 3 * (widths == widths.max())
    peak, far = largest_value(formula.envelopes[0], on_host, torch.stack([gap * 0, gap])).tolist()
    if not far < tolerance * peak:
        return None
    order = tile_order(points, scales.to(points.device))
    points = points[order]
    # Measured against neighbours rather than the diagonal, which has no part in most gradients.
    stride = ceil_div(len(points), 4096)
    here, there = points[:-1:stride], points[1::stride]
    apart = (here != there).any(-1)
    neighbours = [entries(envelope, parameters, here, there).where(apart, 0) for envelope in formula.envelopes]
    return Sorting(order, points, [values.square().mean().sqrt() * tolerance for values in neighbours])


def near_runs(formula: Formula, parameters: Tensor, rows: Tensor, sorting: Sorting) -> Runs:
    """For each tile of `rows`, the runs of sorted points that are not negligible."""
    low, high = torch.aminmax(split_into_tiles(sorting.points), dim=1)
    row_low, row_high = (low, high) if rows is sorting.points else torch.aminmax(split_into_tiles(rows), dim=1)

    def near(box_low: Tensor, box_high: Tensor, tiles: Tensor | slice) -> Tensor:
        gaps = torch.maximum(box_low[:, None] - high[tiles], low[tiles] - box_high[:, None]).clamp_min_(0)
        bounds = zip(formula.envelopes, sorting.negligible, strict=True)
        return ~reduce(torch.logical_and, [largest_value(part, parameters, gaps) <= least for part, least in bounds])

    step = max(TILE, _BOUNDS_PER_BLOCK.get(rows.device.type, 0) // low.numel())
    edges = []
    for first in range(0, len(row_low), step):
        box_low, box_high = row_low[first : first + step], row_high[first : first + step]
        candidates: Tensor | slice = slice(None)
        if step < len(row_low):
            candidates = near(box_low.amin(0, True), box_high.amax(0, True), candidates)[0].nonzero()[:, 0]
        kept = torch.zeros(len(box_low), len(low) + 2, dtype=torch.bool, device=rows.device)
        kept[:, 1:-1][:, candidates] = near(box_low, box_high, candidates)
        changes = (kept[:, 1:] != kept[:, :-1]).nonzero()
        changes[:, 0] += first
        edges.append(changes)
    tile, column = torch.cat(edges).unbind(1)
    offsets = torch.searchsorted(tile[::2].contiguous(), torch.arange(len(row_low) + 1, device=rows.device))
    return Runs(offsets, (column * TILE).clamp_max(len(sorting.points)).view(-1, 2))

"""Rewrites points and vectors as operands that low-precision tensor cores multiply to full precision."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..interface import ceil_div
from . import device
from .cache import with_working_cache

PADDING = 256
"""Operands have a multiple of this many rows, so that tile loops load them without masks."""
LOOP_CHUNK = 64
_MAX_UNROLLED = 192
_GRID = 2000  # float16 holds integers to 2048, and float32 the squared distances between such points.


class Factors(NamedTuple):
    """A matrix as units · left @ rightᵀ, with one unit per row.

    The columns are multiplied in `chunks`, in order, or by a loop if there are none.
    """

    left: Tensor
    right: Tensor
    units: Tensor
    chunks: tuple[int, ...]


class Distances(NamedTuple):
    """Squared distances as `factors`. In row i, those under `cuts[i]` have lost too many digits."""

    factors: Factors
    cuts: Tensor
    needs_cuts: bool
    """Whether the loss can matter even to a smooth kernel."""


class Packed(NamedTuple):
    """The right-hand side of `device.tile_product`."""

    blocks: Tensor
    largest: Tensor


def padded(size: int) -> int:
    return ceil_div(size, PADDING) * PADDING


def pad_rows(tensor: Tensor) -> Tensor:
    """Repeats the last row, which keeps the spare entries of a tile as finite as the real ones."""
    batch, size, width = tensor.shape
    if size == padded(size):
        return tensor.contiguous()
    return torch.cat([tensor, tensor[:, -1:].expand(batch, padded(size) - size, width)], 1)


def pack(vectors: Tensor, width: int) -> Packed:
    batch, rows, columns = vectors.shape
    blocks, wide = ceil_div(columns, width), vectors.dtype == torch.float64
    largest = torch.linalg.vector_norm(vectors, math.inf, 1).contiguous()
    target = vectors.new_empty(
        batch, blocks, padded(rows), width if wide else 2 * width, dtype=torch.float64 if wide else torch.float16
    )
    grid = (batch * blocks * padded(rows) // 64,)
    arguments = vectors.contiguous(), largest, target, rows, padded(rows), columns, blocks, 64, width
    with_working_cache(lambda: device.pack[grid](*arguments))
    return Packed(target, largest)


def _factors(*groups: tuple[list[Tensor], list[Tensor]], units: Tensor) -> Factors:
    """Concatenates groups of columns. No chunk mixes two groups."""
    sizes = [sum(part.shape[-1] for part in left) for left, _ in groups]
    looped = sum(sizes) * groups[0][0][0].dtype.itemsize > 2 * _MAX_UNROLLED
    multiple = LOOP_CHUNK if looped else 16
    widths = [ceil_div(size, multiple) * multiple for size in sizes]
    sides = []
    for side in (0, 1):
        first = groups[0][side][0]
        zeros = first.new_zeros(1).expand(*first.shape[:2], multiple)
        gaps = [zeros[..., : width - size] for size, width in zip(sizes, widths, strict=True)]
        sides.append(
            torch.cat([part for group, gap in zip(groups, gaps, strict=True) for part in (*group[side], gap)], -1)
        )
    chunks = () if looped else tuple(chunk for width in widths for chunk in (128, 64, 32, 16) if width & chunk)
    return Factors(pad_rows(sides[0]), pad_rows(sides[1]), pad_rows(units), chunks)


def inner_products(left: Tensor, right: Tensor) -> Factors:
    """left @ rightᵀ. float32 is scaled into float16's range, and split into two halves."""
    if left.dtype == torch.float64:
        return _factors(([left], [right]), units=torch.ones_like(left[..., :1]))

    def unit(tensor: Tensor, dim: int) -> Tensor:
        return torch.linalg.vector_norm(tensor, math.inf, dim, keepdim=True).nan_to_num(1, 1).clamp_min(1e-30) / 4096

    column_units = unit(right, 1)
    left = left * column_units
    row_units = unit(left, 2)
    (left_high, left_low), (right_high, right_low) = (
        _expansion(side).chunk(2, -1) for side in (left / row_units, right / column_units)
    )
    return _factors(([left_low, left_high, left_high], [right_high, right_low, right_high]), units=row_units)


def squared_distances(left: Tensor, right: Tensor, dtype: torch.dtype) -> Distances | None:
    """‖x‖² + ‖y‖² − 2xᵀy for centred points, or None if some are not finite.

    In float32 each point is an integer vector plus a fraction. The integers' part of the distance is then exact, and
    only the far smaller rest is rounded: the error is about 2⁻³⁴ of the squared radius, where it would be 2⁻²².
    """
    padded_left = pad_rows(left)
    left, right = padded_left, padded_left if right is left else pad_rows(right)
    lengths = torch.linalg.vector_norm(left, dim=-1)
    radii = lengths.amax(1)
    if right is not left:
        radii = radii.maximum(torch.linalg.vector_norm(right, dim=-1).amax(1))
    radius, size = radii.max().item(), left.shape[-1]
    if not radius < 1e15 or size > _GRID**2 / 4:
        return None
    if dtype == torch.float64:
        left_norms, right_norms = (side.square().sum(-1, keepdim=True) for side in (left, right))
        groups = (
            [left, left_norms, torch.ones_like(left_norms)],
            [right * -2, torch.ones_like(right_norms), right_norms],
        )
        return Distances(
            _factors(groups, units=torch.ones_like(left_norms)), pad_rows(left_norms * 1e-3), radius**2 > 200
        )

    step = (radii.clamp_min(1e-15) / (_GRID - size**0.5))[:, None, None]
    x = _Digits.of(left / step)
    y = x if right is left else _Digits.of(right / step)
    whole, fraction = y.whole * -2, y.fraction * -2
    exact = [x.whole, x.whole_norm, x.units[..., :2]], [whole, y.units[..., :2], y.whole_norm]
    rest = (
        [x.fraction, x.whole, x.whole, x.fraction[..., :size], x.rest_norm, x.units],
        [whole, whole, fraction, fraction[..., :size], y.units, y.rest_norm],
    )
    cuts = (lengths[..., None] + step * size**0.5) * step / 16
    return Distances(
        _factors(exact, rest, units=step.square().float().expand_as(cuts)), pad_rows(cuts.float()), radius > 64
    )


class _Digits(NamedTuple):
    """Points and their squared norms as sums of float16 numbers."""

    whole: Tensor
    fraction: Tensor
    whole_norm: Tensor
    rest_norm: Tensor
    units: Tensor

    @classmethod
    def of(cls, points: Tensor) -> "_Digits":
        whole = points.round()
        norm = whole.square().sum(-1, keepdim=True)
        high = (norm / 2048).floor()
        units = pad(torch.full_like(high, 2048, dtype=torch.float16), (0, 2), value=1.0)
        rest = points.square().sum(-1, keepdim=True) - norm
        # `rest` can pass float16's range, so its first digit counts in units of 2048 too.
        rest_high = (rest / 2048).half()
        rest_norm = torch.cat([rest_high, _expansion(rest - rest_high.double() * 2048)], -1)
        return cls(
            whole.half(), _expansion(points - whole), torch.cat([high, norm - high * 2048], -1).half(), rest_norm, units
        )


def _expansion(values: Tensor) -> Tensor:
    high = values.half()
    return torch.cat([high, (values - high).half()], -1)

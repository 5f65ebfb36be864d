"""Rewrites points and vectors as operands that low-precision tensor cores multiply to full precision."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..interface import ceil_div
from . import conversions
from .jit import run
from .variant import LOOP_CHUNK, PADDING, Chunk, Sums

_MAX_UNROLLED = 192
_GRID = 2000  # float16 holds integers to 2048, and float32 the squared distances between such points.
_MAX_COARSE_RADIUS = 2  # Within it, one float16 digit of fraction loses about as much as float32 arithmetic would.
_MAX_UNGUARDED_RADIUS = 64  # Its square times 2⁻³⁴ is under a thirtieth of the contract for an entry.


class Factors(NamedTuple):
    """A matrix as units · left @ rightᵀ, with one unit per row.

    The columns from `used` on are zeros.
    """

    left: Tensor
    right: Tensor
    units: Tensor
    sums: Sums
    used: int


class Distances(NamedTuple):
    """Squared distances as `factors`. In row i, those under `cuts[i]` have lost too many digits."""

    factors: Factors
    cuts: Tensor
    needs_cuts: bool
    """Whether the loss can matter even to a smooth kernel."""
    unrolled: Sums = ()
    """What may stand for the factors' loop, where shared memory holds all of a tile's left operand."""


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


def by_column(vectors: Tensor, multiple: int = 1) -> Tensor:
    """(batch, columns, rows) for loops without tensor cores, with zeros up to a `multiple` of columns."""
    _, rows, columns = vectors.shape
    return pad(vectors.mT, (0, padded(rows) - rows, 0, -columns % multiple)).contiguous()


def pack(vectors: Tensor, width: int) -> Packed:
    batch, rows, columns = vectors.shape
    blocks, wide = ceil_div(columns, width), vectors.dtype == torch.float64
    largest = torch.linalg.vector_norm(vectors, math.inf, 1).contiguous()
    target = vectors.new_empty(
        batch, blocks, padded(rows), width if wide else 2 * width, dtype=torch.float64 if wide else torch.float16
    )
    _convert(
        conversions.pack, target, vectors.contiguous(), largest, target, rows, padded(rows), columns, blocks, width
    )
    return Packed(target, largest)


def _convert(kernel: Any, target: Tensor, *arguments: Any) -> None:
    run(kernel, target.shape[:-1].numel() // conversions.ROWS, *arguments)


def _layout(dtype: torch.dtype, *sizes: int) -> tuple[list[int], Sums]:
    """The padded widths of groups of columns, and their chunks. No chunk mixes two groups."""
    looped = sum(sizes) * dtype.itemsize > 2 * _MAX_UNROLLED
    multiple = LOOP_CHUNK if looped else 16
    widths = [ceil_div(size, multiple) * multiple for size in sizes]
    groups = zip(accumulate(widths, initial=0), widths, strict=False)
    return widths, () if looped else (
        tuple(chunk for start, width in groups for chunk in _chunks(start, start, width)),
    )


def _chunks(left: int, right: int, width: int) -> tuple[Chunk, ...]:
    """Triton multiplies only powers of two. `width` is a multiple of 16."""
    sizes = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    return tuple(
        Chunk(left + at, right + at, size) for at, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    )


def _zeros(points: Tensor, depth: int) -> Tensor:
    return points.new_zeros(len(points), padded(points.shape[1]), depth, dtype=torch.float16)


def inner_products(left: Tensor, right: Tensor) -> Factors:
    """left @ rightᵀ. float32 is scaled into float16's range, and split into two halves."""
    size = left.shape[-1]
    if left.dtype == torch.float64:
        (depth,), sums = _layout(left.dtype, size)
        left, right = (pad_rows(pad(side, (0, depth - size))) for side in (left, right))
        return Factors(left, right, left.new_ones(left.shape[:2]), sums, depth)
    (depth,), sums = _layout(torch.float16, 3 * size)
    targets, largest = [_zeros(side, depth) for side in (left, right)], torch.linalg.vector_norm(right, math.inf, 1)
    units = left.new_empty(targets[0].shape[:2])
    for side, (source, target) in enumerate(zip((left, right), targets, strict=True)):
        sizes = source.shape[1], target.shape[1], size, depth, side
        _convert(conversions.split, target, source.contiguous(), largest.contiguous(), target, units, *sizes)
    return Factors(targets[0], targets[1], units, sums, depth)


def squared_distances(left: Tensor, right: Tensor, dtype: torch.dtype, smooth: bool) -> Distances | None:
    """‖x‖² + ‖y‖² − 2xᵀy for centred points, or None if some are not finite.

    In float32 each point is an integer vector plus a fraction. The integers' part of the distance is then exact, and
    only the far smaller rest is rounded: the error is about 2⁻³⁴ of the squared radius, where it would be 2⁻²².
    A smooth kernel on compact data with many axes needs only half of the columns, for an error of 2⁻²³.
    """
    radii = torch.linalg.vector_norm(left, dim=-1).amax(1)
    if right is not left:
        radii = radii.maximum(torch.linalg.vector_norm(right, dim=-1).amax(1))
    radius, size = radii.max().item(), left.shape[-1]
    if not radius < 1e15 or size > _GRID**2 / 4:
        return None
    if dtype == torch.float64:
        left_norms, right_norms = (side.square().sum(-1, keepdim=True) for side in (left, right))
        factors = inner_products(
            torch.cat([left, left_norms, torch.ones_like(left_norms)], -1),
            torch.cat([right * -2, torch.ones_like(right_norms), right_norms], -1),
        )
        return Distances(factors, pad_rows(left_norms * 1e-3), radius**2 > 200)

    (exact, rest), sums = _layout(torch.float16, 4 + size, 6 + 5 * size)
    # Shallow operands are compiled whole, so they stay precise and never need compiling again.
    precise = bool(sums) or not smooth or radius > _MAX_COARSE_RADIUS
    block, used = size, exact + rest
    unrolled: Sums = ()
    if not precise:
        block, last = (ceil_div(width, 16) * 16 for width in (conversions.DIGITS + size, size))
        exact, rest = (ceil_div(width, LOOP_CHUNK) * LOOP_CHUNK for width in (block, block + last))
        used = exact + block + size
        # The right operand's second block repeats its first, so a tile need only hold that.
        unrolled = _chunks(0, 0, block), _chunks(exact, 0, block) + _chunks(exact + block, exact + block, last)
    targets = [_zeros(side, exact + rest) for side in (left, right)]
    units, cuts = (left.new_empty(targets[0].shape[:2], dtype=dtype) for _ in range(2))
    for points, sides in [(left, 3)] if right is left else [(left, 1), (right, 2)]:
        target = targets[sides // 2]
        sizes = points.shape[1], target.shape[1], size, exact + rest, exact, block, sides, int(precise)
        outputs = *targets, units, cuts
        _convert(conversions.distance_operands, target, points.contiguous(), radii, *outputs, _GRID - size**0.5, *sizes)
    return Distances(Factors(targets[0], targets[1], units, sums, used), cuts, radius > _MAX_UNGUARDED_RADIUS, unrolled)

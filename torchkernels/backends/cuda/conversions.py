# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels that write the operands described in `operands`. In torch, each would take dozens of launches.

A program takes ROWS rows of one batch entry. Targets have `padded_rows` rows, and start as zeros unless said otherwise.
"""

import triton
import triton.language as tl

from .device import float16_scales, halves

ROWS = 32
DIGITS = 10
"""The columns that the norms' digits take: 4 for the integers' part, and 6 for the rest."""
_ROWS, _DIGITS, _AXES = tl.constexpr(ROWS), tl.constexpr(DIGITS), tl.constexpr(16)


@triton.jit
def _own_rows(padded_rows):
    """The batch entry, the rows within it, and the same rows counted across the batch."""
    first = tl.program_id(0).to(tl.int64) * _ROWS
    return first // padded_rows, first % padded_rows + tl.arange(0, _ROWS), first + tl.arange(0, _ROWS)


@triton.jit(
    do_not_specialize=["rows", "padded_rows", "columns", "blocks"], do_not_specialize_on_alignment=["source", "largest"]
)
def pack(source, largest, target, rows, padded_rows, columns, blocks, WIDTH: tl.constexpr):
    """Fills `target` with zero-padded blocks of WIDTH columns, as `device.tile_product` reads them."""
    part, row, target_row = _own_rows(padded_rows)
    batch, place = part // blocks, tl.arange(0, WIDTH)[None, :]
    column = part % blocks * WIDTH + place
    inside = (row[:, None] < rows) & (column < columns)
    values = tl.load(source + (batch * rows + row[:, None]) * columns + column, inside, 0.0)
    if values.dtype == tl.float64:
        tl.store(target + target_row[:, None] * WIDTH + place, values)
    else:
        high, low = halves(
            values * float16_scales(tl.load(largest + batch * columns + column, column < columns, 1.0))[0]
        )
        tl.store(target + target_row[:, None] * (2 * WIDTH) + place, high)
        tl.store(target + target_row[:, None] * (2 * WIDTH) + WIDTH + place, low)


@triton.jit
def _finite_scales(largest):
    return float16_scales(tl.where(largest < float("inf"), largest, 1.0))


@triton.jit
def _balanced(source, largest, axis, size, is_left):
    """Each axis of the right factor fills float16's range, and the left factor makes up for it."""
    scale, unit = _finite_scales(tl.load(largest + axis, axis < size, 1.0))
    return tl.load(source + axis, axis < size, 0.0) * tl.where(is_left, unit, scale)


@triton.jit(
    do_not_specialize=["rows", "padded_rows", "size", "depth", "side"],
    do_not_specialize_on_alignment=["source", "largest"],
)
def split(source, largest, target, units, rows, padded_rows, size, depth, side):
    """One factor of an inner product: (low, high, high) on side 0, the left, and (high, low, high) on side 1."""
    batch, row, target_row = _own_rows(padded_rows)
    source += (batch * rows + tl.minimum(row, rows - 1)[:, None]) * size
    largest += batch * size
    is_left, row_largest = side == 0, tl.zeros((_ROWS, _AXES), tl.float32)
    for first in range(0, size, _AXES):
        values = _balanced(source, largest, first + tl.arange(0, _AXES)[None, :], size, is_left)
        row_largest = tl.maximum(row_largest, tl.abs(values))
    scale, unit = _finite_scales(tl.max(row_largest, 1))
    if is_left:
        tl.store(units + target_row, unit * 2.0**-28)
    for first in range(0, size, _AXES):
        axis = first + tl.arange(0, _AXES)[None, :]
        high, low = halves(_balanced(source, largest, axis, size, is_left) * tl.where(is_left, scale, 1.0)[:, None])
        place = target + target_row[:, None] * depth + axis
        tl.store(place + side * size, low, axis < size)
        tl.store(place + (1 - side) * size, high, axis < size)
        tl.store(place + 2 * size, high, axis < size)


@triton.jit
def _half(x):
    return x.to(tl.float32).to(tl.float16)


@triton.jit
def _rounded(x):
    return _half(x).to(tl.float32).to(tl.float64)


@triton.jit
def _product(left, right, place, a, b, on_left, on_right):
    """Makes the column at `place` contribute a · b."""
    tl.store(left + place, _half(a), on_left)
    tl.store(right + place, _half(b), on_right)


@triton.jit
def _sum(left, right, place, digit, unit: tl.constexpr, on_left, on_right):
    """Makes the two columns at `place` contribute unit · (the row's digit + the column's)."""
    units = tl.full(digit.shape, unit, tl.float64)
    _product(left, right, place, digit, units, on_left, on_right)
    _product(left, right, place + 1, units, digit, on_left, on_right)


@triton.jit
def _norm_rest(left, right, place, rest, on_left, on_right):
    """Six columns. What fractions add to a norm can pass float16's range, so its first digit counts in 2048s."""
    digit = _rounded(rest / 2048)
    remainder = rest - 2048 * digit
    _sum(left, right, place, digit, 2048, on_left, on_right)
    _sum(left, right, place + 2, remainder, 1, on_left, on_right)
    _sum(left, right, place + 4, remainder - _rounded(remainder), 1, on_left, on_right)


@triton.jit(
    do_not_specialize=["rows", "padded_rows", "size", "depth", "rest_start", "block", "sides", "precise"],
    do_not_specialize_on_alignment=["points", "radii"],
)
def distance_operands(
    points, radii, left, right, units, cuts, reach, rows, padded_rows, size, depth, rest_start, block, sides, precise
):
    """Squared distances from float64 points. Bit 0 of `sides` writes the rows' operands, and bit 1 the columns'.

    The furthest point is scaled to `reach`. Two groups of columns, from 0 and from `rest_start`, each hold the
    digits of norms and then blocks of `size`. Unless `precise`, both start with room for all the digits, the last block
    lies at `rest_start + block`, and the right operand's first group also serves the left one's second.
    """
    batch, row, target_row = _own_rows(padded_rows)
    points += (batch * rows + tl.minimum(row, rows - 1)[:, None]) * size
    step = tl.maximum(tl.load(radii + batch), 1e-15) / reach
    row_sides = sides + tl.zeros((_ROWS,), tl.int32)
    start, is_left, is_right = target_row * depth, row_sides != 2, row_sides != 1
    shift = tl.where(precise != 0, 0, _DIGITS - 6)
    norm, whole_norm = tl.zeros((_ROWS,), tl.float64), tl.zeros((_ROWS,), tl.float64)
    for first in range(0, size, _AXES):
        axis = first + tl.arange(0, _AXES)[None, :]
        x = tl.load(points + axis, axis < size, 0.0) / step
        whole = tl.floor(x + 0.5)
        high = _rounded(x - whole)
        low = x - whole - high
        x = tl.where(precise != 0, x, whole + high)
        norm += tl.sum(x * x, 1)
        whole_norm += tl.sum(whole * whole, 1)

        on_left, on_right = (axis < size) & is_left[:, None], (axis < size) & is_right[:, None]
        rest = start[:, None] + rest_start + shift + 6 + axis
        _product(
            left,
            right,
            start[:, None] + tl.where(precise != 0, 4, _DIGITS) + axis,
            whole,
            -2 * whole,
            on_left,
            on_right,
        )
        _product(left, right, rest, high, -2 * whole, on_left, on_right)
        if precise != 0:
            _product(left, right, rest + size, whole, -2 * high, on_left, on_right)
            _product(left, right, rest + 2 * size, low, -2 * whole, on_left, on_right)
            _product(left, right, rest + 3 * size, whole, -2 * low, on_left, on_right)
            _product(left, right, rest + 4 * size, high, -2 * high, on_left, on_right)
        else:
            _product(left, right, start[:, None] + rest_start + block + axis, x, -2 * high, on_left, on_right)

    digit = tl.floor(whole_norm / 2048)
    _sum(left, right, start, digit, 2048, is_left, is_right)
    _sum(left, right, start + 2, whole_norm - 2048 * digit, 1, is_left, is_right)
    _norm_rest(left, right, start + rest_start + shift, norm - whole_norm, is_left, is_right)
    if precise == 0:
        _norm_rest(left, right, start + shift, norm - whole_norm, row_sides == 0, is_right)
    area = tl.zeros((_ROWS,), tl.float64) + step * step
    tl.store(units + target_row, area.to(tl.float32), is_left)
    tl.store(cuts + target_row, ((tl.sqrt(norm) + tl.sqrt(size.to(tl.float64))) * area / 16).to(tl.float32), is_left)

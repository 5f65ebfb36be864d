# mypy: disable-error-code="no-untyped-def"
"""The vector updates of conjugate gradients in float64, as `solvers.recurrence` states them.

A program takes one part of the rows of one member, for WIDTH columns. A first kernel leaves each part's share of the
inner products, and the second adds those up in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import ceil_div
from .jit import run

ROWS, WIDTH = 64, 16
MAX_PARTS = 256  # About two programs for each of an H100's processors.
_ROWS, _WIDTH = tl.constexpr(ROWS), tl.constexpr(WIDTH)
_STEP, _RATIO, _ERROR, _PREVIOUS, _ENERGY, _EXHAUSTED = map(tl.constexpr, range(6))
_SIZES = ["rows", "columns", "parts", "count"]


@triton.jit
def _own(columns, parts):
    """The program's part, member and columns."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(columns, _WIDTH)
    return program % parts, program // parts // blocks, program // parts % blocks * _WIDTH + tl.arange(0, _WIDTH)


@triton.jit
def _block(first, member, column, rows, columns):
    """The places of ROWS rows in a (members, rows, columns) array, and which of them exist."""
    row = first + tl.arange(0, _ROWS)[:, None]
    return (member * rows + row) * columns + column[None, :], (row < rows) & (column[None, :] < columns)


@triton.jit
def _total(shares, member, column, columns, parts):
    total, first = tl.zeros((_ROWS, _WIDTH), tl.float64), 0
    while first < parts:
        place, inside = _block(first, member, column, parts, columns)
        total += tl.load(shares + place, inside, 0.0)
        first += _ROWS
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=_SIZES[:3], do_not_specialize_on_alignment=["left", "right"])
def inner_products(left, right, shares, rows, columns, parts):
    part, member, column = _own(columns, parts)
    total, first = tl.zeros((_ROWS, _WIDTH), tl.float64), part * _ROWS
    while first < rows:
        place, inside = _block(first, member, column, rows, columns)
        total += tl.load(left + place, inside, 0.0) * tl.load(right + place, inside, 0.0)
        first += parts * _ROWS
    tl.store(shares + (member * parts + part) * columns + column, tl.sum(total, 0), column < columns)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["product"])
def descend(product, solution, residual, direction, numbers, shares, rows, columns, parts, count):
    part, member, column = _own(columns, parts)
    own, real = numbers + member * columns + column, column < columns
    error = tl.load(own + _ERROR * count, real, 0.0)
    finished = error <= tl.load(own + _EXHAUSTED * count, real, 0.0)
    step = tl.where(finished, 0.0, error / tl.where(finished, 1.0, _total(shares, member, column, columns, parts)))
    first = part * _ROWS
    while first < rows:
        place, inside = _block(first, member, column, rows, columns)
        moved = tl.load(solution + place, inside) + step[None, :] * tl.load(direction + place, inside)
        tl.store(solution + place, moved, inside)
        left = tl.load(residual + place, inside) - step[None, :] * tl.load(product + place, inside)
        tl.store(residual + place, left, inside)
        first += parts * _ROWS
    if part == 0:
        # No other program reads these.
        tl.store(own + _STEP * count, step, real)
        tl.store(own + _PREVIOUS * count, error, real)
        energy = tl.load(own + _ENERGY * count, real) + error * step
        tl.debug_barrier()  # Several warps hold a copy of each number.
        tl.store(own + _ENERGY * count, energy, real)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["preconditioned"])
def turn(preconditioned, solution, residual, direction, numbers, shares, rows, columns, parts, count):
    part, member, column = _own(columns, parts)
    own, real = numbers + member * columns + column, column < columns
    error, previous = _total(shares, member, column, columns, parts), tl.load(own + _PREVIOUS * count, real, 0.0)
    finished = previous <= tl.load(own + _EXHAUSTED * count, real, 0.0)
    ratio = tl.where(finished, 0.0, error / tl.where(finished, 1.0, previous))
    first = part * _ROWS
    while first < rows:
        place, inside = _block(first, member, column, rows, columns)
        turned = tl.load(preconditioned + place, inside) + ratio[None, :] * tl.load(direction + place, inside)
        tl.store(direction + place, turned, inside)
        first += parts * _ROWS
    if part == 0:
        tl.store(own + _RATIO * count, ratio, real)
        tl.store(own + _ERROR * count, error, real)


def update(name: str, left: Tensor, right: Tensor, *state: Tensor) -> None:
    """Runs `descend` or `turn` on `right`, with its inner products with `left`. Every tensor is contiguous."""
    members, (rows, columns) = left.shape[:-2].numel(), left.shape[-2:]
    blocks = members * ceil_div(columns, WIDTH)
    parts = min(ceil_div(rows, ROWS), MAX_PARTS)
    shares = left.new_empty(members, parts, columns)
    with torch.cuda.device_of(left):
        run(inner_products, blocks * parts, left, right, shares, rows, columns, parts)
        kernel = descend if name == "descend" else turn
        run(kernel, blocks * parts, right, *state, shares, rows, columns, parts, members * columns)

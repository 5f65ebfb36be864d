"""The ways to run a tile loop on a GPU, from the quickest to the one that needs least."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from ...formula.terms import Formula
from ...hardware import GPU
from ..interface import TILE
from .variant import MAX_UNROLLED_AXES, GPUVariant, Shape, Sums, moment_width, right_depth

_WARP = 32
_PLAIN_TILES = ((4, 8), (4, 4), (2, 8), (2, 4), (1, 4), (1, 2), (1, 1))  # The rows of a thread, and the columns.
_PLAIN_REGISTERS = 176  # Of a thread's 255. With this, scripts/compile_sweep.py finds no spills.
_TABLE_LINES = 4  # A table's coefficients and their addresses.
_TENSOR_MEMORY = 10  # On this major capability, Triton 3.6 fails on float64 products of 64 rows or more.
_READS_SHARED_ROWS = 9  # On this one, tensor cores take the left operand from shared memory, and not from registers.
_MAX_MIRRORED_AXES = 4
MIRRORED_SHAPE = Shape(256, 8, 1, rows_last=True)


class Plan(NamedTuple):
    """Limits on the shape that suits an H100."""

    max_rows: int = 256
    max_columns: int = 128
    max_stages: int = 3
    max_width: int = 128
    """Of the float32 right-hand columns that one program takes."""
    terms_on_tensor_cores: bool = True
    uses_dot: bool = True

    def width(self, columns: int, dtype: torch.dtype) -> int:
        width = min(self.max_width * 4 // dtype.itemsize, 1 << (columns - 1).bit_length())
        return max(width, 16) if self.uses_dot else width


PLAIN = Plan(max_width=16, terms_on_tensor_cores=False, uses_dot=False)
# None has a single stage: with one, a gradient kernel from Triton 3.6 made an illegal memory access.
_WITH_TENSOR_CORES = (
    Plan(),
    Plan(max_stages=2),
    Plan(64, 32, 2, 64),
    Plan(32, 16, 2, 32),
    Plan(64, 32, 2, 32, terms_on_tensor_cores=False),
    PLAIN,
)


def plans(gpu: GPU, dtype: torch.dtype) -> tuple[Plan, ...]:
    if not gpu.has_tensor_cores:
        return (PLAIN,)
    if dtype == torch.float64 and gpu.capability[0] == _TENSOR_MEMORY:
        return Plan(32, 16, 2, 32), PLAIN
    return _WITH_TENSOR_CORES


@cache
def _is_heavy(formula: Formula) -> bool:
    """Whether it needs many registers."""
    return len(formula.terms) > 2 or formula.has_tables


def tile_shape(plan: Plan, variant: GPUVariant, n: int, sparse: bool) -> Shape:
    if not plan.uses_dot:
        return _plain_shape(variant, TILE if sparse else n)
    tuned = _tuned_shape(variant, n, sparse)
    rows = min(tuned.rows, plan.max_rows)
    warps = tuned.warps if rows == tuned.rows or tuned.rows_last else rows // 16
    return Shape(rows, min(tuned.columns, plan.max_columns), warps, min(tuned.stages, plan.max_stages), tuned.rows_last)


def _tuned_shape(variant: GPUVariant, n: int, sparse: bool) -> Shape:
    """As timed on an H100."""
    task, width, depth = variant.task, variant.width, sum(term.depth for term in variant.on_tensor_cores)
    narrow = variant.dtype == torch.float64 or _is_heavy(variant.formula)
    if n <= 16:
        return Shape(16, 32 if narrow else 64, 2)
    if depth and task == "matmul" and not (narrow or sparse) and width <= 64:
        if depth > 128:
            return Shape(128, 128 if depth > 256 else 64, 8)
        if width != 16:
            return Shape(64, 128, 4, 2) if width == 1 else Shape(128, 64, 4, 2)
    if depth or width > 1 or task == "low_rank_gradient":
        return Shape(64, 32 if narrow else 64, 4)
    return Shape(TILE if sparse or narrow or n <= TILE else 128, 8, 1, rows_last=True)


def mirrored_shape(variant: GPUVariant) -> Shape:
    """Each column's sum crosses the threads, so a tile takes as many rows as the registers hold."""
    if variant.formula.num_axes > _MAX_MIRRORED_AXES:
        return variant.shape
    if variant.dtype == torch.float32:
        return MIRRORED_SHAPE
    return variant.shape if _is_heavy(variant.formula) else MIRRORED_SHAPE._replace(rows=128)


def with_resident_rows(variant: GPUVariant, unrolled: Sums, gpu: GPU) -> GPUVariant:
    """With its one term's loop unrolled, if a tile's left operand can then stay in shared memory.

    The loop reads that operand again for every tile. At 128 axes it takes 16 bytes a pair from L2, and this 4.3.
    """
    if not (unrolled and variant.shape.warps == 8 and gpu.capability[0] == _READS_SHARED_ROWS):
        return variant
    (term,), shape = variant.on_tensor_cores, variant.shape
    left = shape.rows * sum(chunk.size for chunks in unrolled for chunk in chunks) * 2
    for columns in (64, 32):
        if left + shape.stages * columns * (right_depth(unrolled) * 2 + variant.width * 4) <= gpu.shared_memory:
            return replace(
                variant, shape=shape._replace(columns=columns), on_tensor_cores=(term._replace(sums=unrolled),)
            )
    return variant


def _plain_shape(variant: GPUVariant, most_rows: int) -> Shape:
    """One warp, with the largest tile that its registers hold."""
    shapes = [
        Shape(_WARP * rows, columns, 1, 2, rows_last=True, unrolled=unrolled)
        for unrolled in (True, False)
        for rows, columns in _PLAIN_TILES
        if rows == 1 or _WARP * rows <= most_rows
    ]
    return next((shape for shape in shapes if _registers(variant, shape) <= _PLAIN_REGISTERS), shapes[-1])


def _registers(variant: GPUVariant, shape: Shape) -> int:
    """What a thread holds, apart from the formula's intermediate values."""
    formula, passes = variant.formula, 1 + variant.is_gradient
    axes = sum(term.size for term in formula.terms if term.size <= MAX_UNROLLED_AXES) * shape.unrolled
    terms = variant.terms
    # A gradient also keeps many of the axes' differences, and in float64 the terms of several polynomials.
    lines = (len(terms) + 1 + _TABLE_LINES * formula.has_tables) * passes
    lines += (passes - 1) * (axes // 2 + len(terms) * (variant.dtype == torch.float64))
    per_row = axes * (passes + variant.wants_rows) + variant.width + shape.columns * lines
    # Each axis has a weight, an address, and half of a line of the tile in flight.
    words, shared = variant.dtype.itemsize // 4, len(formula.scalars) + (axes + variant.width) * shape.columns // 2
    return words * (shape.rows // _WARP * per_row + shared + axes) + 2 * (axes + variant.width)


def least_shared_memory(variant: GPUVariant) -> int:
    """The operands of one tile's products. A plan that cannot hold even these is not worth compiling."""
    shape, size = variant.shape, 2 if variant.dtype == torch.float32 else 8
    if shape.rows_last:
        return 0
    depths = [right_depth(term.sums) for term in variant.on_tensor_cores]
    depths += [right_depth(variant.cotangent_sums)] if variant.task == "low_rank_gradient" else []
    widths = [variant.width, *(moment_width(term.moments) for term in variant.on_tensor_cores if term.moments)]
    return (shape.stages - 1) * shape.columns * (sum(depths) * size + sum(widths) * variant.dtype.itemsize)

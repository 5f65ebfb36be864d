"""What the Triton tile loops are compiled for."""

from dataclasses import dataclass
from typing import NamedTuple

from ..variant import Variant

PADDING = 256
"""Operands have a multiple of this many rows, so that tile loops load them without masks."""
LOOP_CHUNK = 64
"""The columns of a deep operand that one step of its loop multiplies."""
MAX_UNROLLED_AXES = 12
FRACTION_UNIT = 2.0**-32
"""Of the second word of a fixed-point sum, which float64 needs. It can take 2³¹ fractions."""


class Chunk(NamedTuple):
    """One product on tensor cores: `size` columns of each operand, from `left` and from `right` on."""

    left: int
    right: int
    size: int


Sums = tuple[tuple[Chunk, ...], ...]
"""Tensor cores add up the chunks of each sum, and the sums are added outside them. None at all stands for a loop."""


def right_depth(sums: Sums) -> int:
    """How many of the right operand's columns are held at a time."""
    return sum(size for _, size in {chunk[1:] for chunks in sums for chunk in chunks}) or LOOP_CHUNK


class TensorCoreTerm(NamedTuple):
    """A term that tensor cores compute."""

    term: int
    sums: Sums
    depth: int
    guarded: bool
    """Whether tiles with a near pair are recomputed from differences."""
    moments: int
    """The columns of the operand through which its gradient is summed, or 0 to sum it axis by axis."""


class Shape(NamedTuple):
    """A tile, and how Triton runs it."""

    rows: int
    columns: int
    warps: int
    stages: int = 3
    rows_last: bool = False
    """Whether rows lie along the threads, which suits tiles that no tensor core touches."""
    unrolled: bool = True
    """Whether a term of few axes keeps them in registers."""


@dataclass(frozen=True, kw_only=True)
class GPUVariant(Variant):
    shape: Shape
    on_tensor_cores: tuple[TensorCoreTerm, ...] = ()
    width: int = 0
    """The right-hand columns of one product."""
    looped_width: bool = False
    """Whether one program takes all right-hand columns in turn, rather than one block of them."""
    cotangent_sums: Sums = ()
    symmetrised: bool = False
    """Whether a stored cotangent is added to its transpose."""
    peaks_on_diagonal: bool = False
    """Whether the largest entry of every row is the one at zero distance."""
    mirrored: bool = False
    """Whether each tile of a symmetric matrix also stands for its transpose. For one right-hand column."""


def moment_width(columns: int) -> int:
    return min(64, max(16, 1 << (columns - 1).bit_length()))

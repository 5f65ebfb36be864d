"""What the CPU's tile loops are compiled for, and what they are given."""

from dataclasses import dataclass
from typing import NamedTuple

from ..interface import TILE
from ..variant import Variant

POINTERS = ("parameters", "rows", "columns", "out", "left", "right", "offsets", "bounds")
_ARGUMENTS = ("parameters", "rows", "columns", "out", "offsets", "bounds", "n", "m", "splits", "sparse")
_TASK_ARGUMENTS = {
    "matmul": ("right", "width"),
    "dense": (),
    "low_rank_gradient": ("left", "right", "width"),
    "stored_gradient": ("left", "batch_stride", "row_stride", "column_stride", "symmetrised"),
}


@dataclass(frozen=True, kw_only=True)
class CPUVariant(Variant):
    lanes: int
    """The rows of a block."""
    register_lanes: int

    @property
    def arguments(self) -> tuple[str, ...]:
        """All that the code can read, in order."""
        return _ARGUMENTS + _TASK_ARGUMENTS[self.task]

    @property
    def chunk(self) -> int:
        """The columns whose intermediate results are buffered together."""
        return TILE if len(self.terms) < 3 else TILE // 4

    def scratch_vectors(self, width: int) -> int:
        return self.formula.num_axes + (2 * len(self.terms) + 1) * self.chunk + width + self.num_sums


class Team(NamedTuple):
    """What the threads of one call share. An item is a block of rows and its columns."""

    arguments: int
    scratch: int
    scratch_bytes: int
    seats: int
    seats_taken: int
    next_item: int
    last_item: int
    step: int

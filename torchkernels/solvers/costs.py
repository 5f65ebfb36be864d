"""Rough timings that decide between methods. They affect speed, never accuracy."""

from typing import NamedTuple

import torch


class Costs(NamedTuple):
    pair: float
    """Seconds per entry of a fused product with a few columns."""
    column: float
    """Seconds per entry for each further column."""
    flop: float
    """Seconds per float64 operation in dense linear algebra."""
    byte: float
    iteration: float
    """Seconds of overhead per iteration of conjugate gradients."""
    neighbours: float
    """Seconds per point to find its neighbours and condition on them."""
    direct_size: int
    """Up to this many points, a training step is quicker by Cholesky however fast the iterations converge."""
    rank: float
    """A preconditioner's largest rank, over the square root of the number of points."""


_CPU = Costs(
    pair=2e-10, column=4e-12, flop=1e-11, byte=5e-11, iteration=2e-4, neighbours=2e-5, direct_size=1500, rank=6
)
_CUDA = Costs(
    pair=1e-12, column=2e-14, flop=4e-14, byte=5e-13, iteration=4e-4, neighbours=1e-6, direct_size=4096, rank=10
)


def costs(device: torch.device) -> Costs:
    return _CPU if device.type == "cpu" else _CUDA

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
    direct_size: int
    """Up to this many points, a training step is quicker by Cholesky however fast the iterations converge."""
    pivots: int
    """The smallest block of pivots that is worth its overhead."""

    def iteration_seconds(self, size: int, density: float, rank: int, columns: int) -> float:
        product = size * density * (self.pair + columns * self.column)
        vectors = (16 * rank + 400 * columns) * self.byte + 4 * rank * columns * self.flop
        return self.iteration + size * (product + vectors)

    def conditioning_seconds(self, size: int, rank: int, neighbours: int) -> float:
        """The time to take a low-rank factor out of every neighbourhood's covariance."""
        return size * neighbours * rank * (48 * self.byte + 4 * neighbours * self.flop)


_CPU = Costs(pair=1.5e-10, column=4e-12, flop=1e-11, byte=5e-11, iteration=2e-4, direct_size=1400, pivots=96)
_CUDA = Costs(pair=7e-13, column=1.2e-14, flop=4e-14, byte=5e-13, iteration=4e-4, direct_size=4096, pivots=256)


def costs(device: torch.device) -> Costs:
    return _CPU if device.type == "cpu" else _CUDA

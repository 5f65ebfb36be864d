"""Rough timings that decide between methods. They affect speed, never accuracy."""

from typing import NamedTuple

import torch

from .covariance import Covariance


class Costs(NamedTuple):
    pair: float
    """Seconds per entry of a fused float32 product."""
    axis: float
    """Seconds per entry for each axis of the points."""
    column: float
    """Seconds per entry for each column of the right-hand side."""
    flop: float
    """Seconds per float64 operation in dense linear algebra."""
    large_flop: float
    """The same in a large factorisation, which comes closer to the hardware's limit."""
    byte: float
    iteration: float
    """Seconds of overhead per iteration of conjugate gradients."""
    search: float
    """Seconds per point to find neighbours, and to factorise their covariances."""
    direct_size: int
    """Up to this many points, a training step is quicker by Cholesky however fast the iterations converge."""
    pivots: int
    """The smallest block of pivots that is worth its overhead."""

    def entry_seconds(self, covariance: Covariance, columns: float) -> float:
        return (self.pair + covariance.num_axes() * self.axis + columns * self.column) * covariance.dtype.itemsize / 4

    def vector_seconds(self, size: int, rank: int, columns: float) -> float:
        """An iteration's work besides its product."""
        return self.iteration + size * ((16 * rank + 400 * columns) * self.byte + 4 * rank * columns * self.flop)

    def iteration_seconds(self, covariance: Covariance, rank: int, columns: float) -> float:
        size = covariance.size(-1)
        return size**2 * covariance.density() * self.entry_seconds(covariance, columns) + self.vector_seconds(
            size, rank, columns
        )

    def cholesky_seconds(self, size: int) -> float:
        return size**2 * (size / 3 * self.large_flop + 20 * self.byte)

    def training_seconds(self, size: int) -> float:
        """A training step by Cholesky: the factor, the inverse, and a dozen passes over float64 matrices."""
        return size**2 * (size * self.flop + 100 * self.byte)

    def search_seconds(self, size: int) -> float:
        return 10 * self.iteration + size * self.search

    def conditioning_seconds(self, size: int, rank: int, neighbours: int) -> float:
        """The time to take a low-rank factor out of every neighbourhood's covariance."""
        return size * neighbours * rank * (48 * self.byte + 4 * neighbours * self.flop)


# From two cores with AVX-512, and from an H100.
_CPU = Costs(
    pair=9e-11,
    axis=7.5e-12,
    column=4e-12,
    flop=1e-11,
    large_flop=1e-11,
    byte=5e-11,
    iteration=2e-4,
    search=9e-6,
    direct_size=1400,
    pivots=96,
)
_CUDA = Costs(
    pair=5.5e-13,
    axis=3.5e-14,
    column=1.2e-14,
    flop=4e-14,
    large_flop=2.4e-14,
    byte=5e-13,
    iteration=6e-4,
    search=1e-7,
    direct_size=7000,
    pivots=256,
)


def costs(device: torch.device) -> Costs:
    return _CPU if device.type == "cpu" else _CUDA

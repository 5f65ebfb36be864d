"""Rough timings that decide between methods. They affect speed, never accuracy.

They were measured on two machines, and are scaled to others by what those say of themselves. None is read off a clock,
so every run decides alike.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch

from .. import hardware, settings
from ..backends import sharing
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
    float64: float = 2
    """How many times as long float64 arithmetic takes as float32."""

    def _in(self, dtype: torch.dtype) -> float:
        return self.float64 if dtype == torch.float64 else 1

    def direct_size_in(self, dtype: torch.dtype) -> float:
        """`direct_size` is for float32, and holds for float64 where that takes twice as long."""
        return self.direct_size * min(1, 2 / self._in(dtype)) ** (1 / 3)

    def entry_seconds(self, covariance: Covariance, columns: float) -> float:
        return (self.pair + covariance.num_axes() * self.axis + columns * self.column) * self._in(covariance.dtype)

    def vector_seconds(self, size: int, rank: int, columns: float) -> float:
        """An iteration's work besides its product."""
        return self.iteration + size * ((16 * rank + 400 * columns) * self.byte + 4 * rank * columns * self.flop)

    def iteration_seconds(self, covariance: Covariance, rank: int, columns: float) -> float:
        entries = covariance.shape.numel() * covariance.density()
        points = covariance.shape[:-1].numel()
        return entries * self.entry_seconds(covariance, columns) + self.vector_seconds(points, rank, columns)

    def cholesky_seconds(self, size: int) -> float:
        return size**2 * (size / 3 * self.large_flop + 20 * self.byte)

    def training_seconds(self, size: int, dtype: torch.dtype) -> float:
        """A training step by Cholesky: the factor, the inverse, and a dozen passes over float64 matrices."""
        return size**2 * (size * self.flop * max(2, self._in(dtype)) / self.float64 + 100 * self.byte)

    def search_seconds(self, size: int) -> float:
        return 10 * self.iteration + size * self.search

    def conditioning_seconds(self, size: int, rank: int, neighbours: int) -> float:
        """The time to take a low-rank factor out of every neighbourhood's covariance."""
        return size * neighbours * rank * (48 * self.byte + 4 * neighbours * self.flop)


# From two cores with AVX-512, and from an H100.
_TWO_CORES = Costs(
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
_H100 = Costs(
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


_PLAIN_COLUMN = 6e-14  # On an H100 without its tensor cores: one multiply-add at half of its float32 rate.


def _scaled(base: Costs, arithmetic: float, memory: float, float64: float = 2) -> Costs:
    """For a machine with this many times the arithmetic and the bandwidth."""
    wide = float64 / base.float64
    return base._replace(
        **{name: getattr(base, name) / arithmetic for name in ("pair", "axis", "column")},
        **{name: getattr(base, name) * wide / arithmetic for name in ("flop", "large_flop")},
        byte=base.byte / memory,
        search=base.search * math.sqrt(wide) / memory,
        # Where a factorisation takes as long as the overhead of iterating.
        direct_size=round(base.direct_size * arithmetic ** (1 / 3)),
        float64=float64,
    )


@cache
def _of_cpu(threads: int) -> Costs:
    # Cores share their memory, so bandwidth grows more slowly than arithmetic.
    return _scaled(_TWO_CORES, max(1, threads / 2), math.sqrt(max(1, threads / 2)))


@cache
def _of_gpu(gpu: hardware.GPU) -> Costs:
    base = _H100 if gpu.has_tensor_cores else _H100._replace(column=_PLAIN_COLUMN, axis=2 * _PLAIN_COLUMN)
    share = gpu.lanes / hardware.H100.lanes
    return _scaled(base, share, share, gpu.float64_cost)


def _own(device: torch.device) -> Costs:
    return _of_gpu(hardware.gpu(device)) if device.type == "cuda" else _of_cpu(torch.get_num_threads())


@cache
def _agreed(group: Any, device: torch.device) -> Costs:
    found = Costs._make(sharing.from_first_rank(_own(device), group, device))
    return found._replace(pivots=int(found.pivots))


def costs(device: torch.device) -> Costs:
    group = settings.process_group.value()
    return _own(device) if group is None else _agreed(group, device)

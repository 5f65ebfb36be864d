"""Decides the preconditioner's rank and neighbourhood, from what the pivots so far leave of the covariance.

The figures are fits to the iterations counted on the sets of docs/solver.md and on synthetic data. They affect speed,
never accuracy.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import memory
from ..costs import costs
from ..covariance import Covariance, member_positions
from .neighbourhoods import SCATTERED, SPATIAL, Neighbourhood

MAX_SPATIAL_AXES = 4
_MAX_SEARCHED_AXES = 64
_NEGLIGIBLE_SPREAD = 0.05  # Of an axis, relative to the widest.

TYPICAL_COLUMNS = 16  # The targets and the probes of a training step.
_FEWEST_ITERATIONS = 5  # No rank saves these.
_ITERATIONS_PER_ROOT = 10  # Without neighbours, for each unit of √remainder. With them, at most the next.
_ITERATIONS_PER_ROOT_CONDITIONED = 4
_ITERATIONS_PER_CROWD = 1.8  # With neighbours, for each point that is still correlated with another.
_SPREAD_PER_LOG_REMAINDER, _SPREAD_PER_LOG_CROWD, _MAX_SPREAD = 0.55, 0.3, 1.4
_SPATIAL_ITERATIONS, _SPATIAL_SPREAD = 8, 0.2

_BUILDING_SHARE = 0.5  # The rank grows until building takes this share of the time that the iterations are expected to.
_BUILDING_FLOPS = 3  # Times n · rank²: the pivots' updates, the whitening and the core.
_PLANAR_BENEFIT = 0.5  # In the plane, neighbours leave little for a higher rank to save.
_STEEP_FALL = 3  # While a block divides the remainder by this, the next is worth this many times as much.
SMALL_REMAINDER = 0.25  # Relative to the noise.
_ROUGH_REMAINDER = 100  # In the plane, neighbours alone do best if a first block leaves this much.


class Progress(NamedTuple):
    """How far the pivots have come, at worst among the members. Variances are relative to the noise."""

    rank: int
    remainder: float
    """The mean variance that is left."""
    previous: float
    """The same before the last block."""
    crowd: float = math.inf
    """With how many others a point is still correlated."""
    conditioned: float = math.inf
    """The iterations, beyond the fewest, that a few neighbours would leave."""

    def after(self, count: int, members: list[list[float]]) -> "Progress":
        """Each member gives its remainder, and the total variance that one of the latest pivots took."""
        remainders, crowds = [left for left, _ in members], [gain / (1 + left) for left, gain in members]
        conditioned = [
            min(_ITERATIONS_PER_CROWD * crowd - 1, _ITERATIONS_PER_ROOT_CONDITIONED * math.sqrt(left))
            for left, crowd in zip(remainders, crowds, strict=True)
        ]
        return Progress(self.rank + count, max(remainders), self.remainder, max(crowds), max(conditioned))


class Outlook(NamedTuple):
    """How to whiten what the pivots leave, and what to expect then."""

    neighbourhood: Neighbourhood | None
    iterations: float
    spread: float
    """Roughly, the standard deviation of the logarithms of the preconditioned matrix's eigenvalues."""


class Planner:
    def __init__(self, covariance: Covariance, neighbours: bool) -> None:
        self.covariance, self.size, self.cost = covariance, covariance.shape[:-1].numel(), costs(covariance.device)
        positions = member_positions(covariance) if neighbours else None
        axes = None if positions is None else spread_axes(positions)
        self.positions = None if positions is None or axes is None else positions[..., axes]
        self.axes = 0 if self.positions is None else self.positions.shape[-1]
        self.max_rank = min(affordable_rank(self.size, covariance.device), covariance.size(-1))

    def _iteration_seconds(self, rank: int) -> float:
        return self.cost.iteration_seconds(self.covariance, rank, TYPICAL_COLUMNS)

    def outlook(self, progress: Progress) -> Outlook:
        rank, remainder, _, crowd, conditioned = progress
        plain = Outlook(
            None,
            _FEWEST_ITERATIONS + _ITERATIONS_PER_ROOT * math.sqrt(remainder),
            min(_MAX_SPREAD, _SPREAD_PER_LOG_REMAINDER * math.log1p(remainder)),
        )
        if not self.axes or remainder <= SMALL_REMAINDER:
            return plain
        if self.axes <= MAX_SPATIAL_AXES:
            return Outlook(SPATIAL, _SPATIAL_ITERATIONS, _SPATIAL_SPREAD)
        iterations = _FEWEST_ITERATIONS + min(conditioned, _ITERATIONS_PER_ROOT_CONDITIONED * math.sqrt(remainder))
        setup = self.cost.search_seconds(self.size) + self.cost.conditioning_seconds(self.size, rank, SCATTERED.size)
        # Where the noise outweighs the remainder, neighbours have little to tell.
        if remainder < 1 or setup > (plain.iterations - iterations) * self._iteration_seconds(rank):
            return plain
        return Outlook(SCATTERED, iterations, min(_SPREAD_PER_LOG_CROWD * math.log1p(crowd), plain.spread))

    def building_seconds(self, rank: int, neighbourhood: Neighbourhood | None) -> float:
        """The part of the time to build that grows with the rank."""
        conditioning = (
            self.cost.conditioning_seconds(self.size // neighbourhood.members, rank, neighbourhood.size)
            if neighbourhood
            else 0
        )
        return _BUILDING_FLOPS * self.size * rank**2 * self.cost.flop + conditioning

    def next_block(self, progress: Progress) -> int:
        """How many more pivots to take, or 0 to stop."""
        rank, outlook = progress.rank, self.outlook(progress)
        count = min(max(self.cost.pivots, rank // 2), self.max_rank - rank)
        building, avoidable = self.building_seconds(rank + count, outlook.neighbourhood), outlook.iterations
        if not outlook.neighbourhood:
            avoidable -= _FEWEST_ITERATIONS
        if outlook.neighbourhood is SPATIAL and self.axes <= 2:
            avoidable *= _PLANAR_BENEFIT
        if outlook.neighbourhood is SPATIAL and progress.remainder < progress.previous / _STEEP_FALL:
            avoidable *= _STEEP_FALL
        costly = building > _BUILDING_SHARE * avoidable * self._iteration_seconds(rank)
        # Only the first block can tell a smooth kernel under much noise, for which neighbours do little.
        if (costly and rank) or progress.remainder <= SMALL_REMAINDER:
            return 0
        return count

    def prefers_neighbours_alone(self, first_block: Progress) -> bool:
        return 0 < self.axes <= 2 and first_block.remainder > _ROUGH_REMAINDER


def affordable_rank(points: int, device: torch.device) -> int:
    # The factor is copied once as it grows.
    return memory.budget(device) // (2 * torch.float64.itemsize * points)


def spread_axes(positions: Tensor) -> Tensor | None:
    """The axes along which the points of any member spread."""
    size, count = positions.shape[-2:]
    if size <= SPATIAL.size or not count:
        return None
    spreads = positions.std(-2).reshape(-1, count)
    shares, axes = (spreads / spreads.amax(1, keepdim=True)).nan_to_num(0).amax(0).topk(min(count, _MAX_SEARCHED_AXES))
    count = int((shares > _NEGLIGIBLE_SPREAD).sum())
    return axes[:count].sort().values if count else None

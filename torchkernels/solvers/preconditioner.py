"""Approximates a covariance plus noise as U⁻¹(I + GᵀG)U⁻ᵀ.

G comes from a randomly pivoted Cholesky factorisation, and captures the long range. U whitens what is left: it is
diagonal, or a Vecchia factor in which each point conditions on a few neighbours. The solver works on U A Uᵀ, so U is
never inverted. Everything is float64, since Woodbury's formula cancels as many digits as the condition number has.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import memory
from .conjugate_gradients import Breakdown
from .costs import costs
from .direct import require_finite
from .signal import Signal
from .whitening import Diagonal, Neighbourhood, Vecchia, vecchia

_SPATIAL, _SCATTERED = Neighbourhood(31, 0.0), Neighbourhood(7, 1.0)
_TYPICAL_COLUMNS = 16
_FEWEST_ITERATIONS = 5  # No rank saves these.
_BUILDING_SHARE = 0.5  # The rank grows until building takes this share of the time that the iterations are expected to.
_SMALL_REMAINDER = 0.25  # Relative to the noise.
_ROUGH = 100  # In one or two dimensions, neighbours alone do best if a first block leaves this remainder.
_MAX_SPATIAL_AXES = 4
_MAX_SEARCHED_AXES = 64


class _Plan(NamedTuple):
    """How to whiten what a low-rank factor leaves. The figures are fits to real and synthetic data sets."""

    neighbourhood: Neighbourhood | None
    iterations: float
    spread: float
    """Roughly, the standard deviation of the logarithms of the preconditioned matrix's eigenvalues."""


class Preconditioner:
    def __init__(self, signal: Signal, noise: Tensor, generator: torch.Generator | None) -> None:
        self.generator, self.size, self.cost = generator, len(noise), costs(noise.device)
        variances = signal.diagonal().double()
        require_finite(covariance=variances, noise=noise)
        # Rounding in the signal's entries acts as noise of about this size.
        jitter = variances.abs() * max(30 * torch.finfo(signal.dtype).eps, 1e-12) + 1e-100
        noise = noise.maximum(jitter)
        positions = _spread_axes(signal.positions())
        factor, plan = self._low_rank(signal, variances, noise, jitter, 0 if positions is None else positions.shape[1])

        self.expected_iterations, self.expected_spread = plan.iterations, plan.spread
        self.whitening: Diagonal | Vecchia = Diagonal(noise)
        if positions is not None and plan.neighbourhood:
            positions = positions if plan.neighbourhood is _SPATIAL else _principal_components(positions)
            order = torch.randperm(self.size, generator=generator, device=noise.device)
            self.whitening = vecchia(signal, factor, noise + jitter, positions, order, plan.neighbourhood)
        self.whitening.whiten_rows(factor)
        self.factor = factor
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        # Cholesky reads only the lower triangle.
        gram, half = identity.clone(), len(factor) // 2
        gram[:half, :half] += factor[:half] @ factor[:half].mT
        gram[half:] += factor[half:] @ factor.mT
        core = torch.linalg.cholesky_ex(gram).L
        self.inverse_core = torch.linalg.solve_triangular(core, identity, upper=False)
        self.logdet = 2 * (core.diagonal().log().sum() - self.whitening.diagonal.log().sum())

    def solve(self, vectors: Tensor) -> Tensor:
        """(I + GᵀG)⁻¹ vectors."""
        # With the few vectors as rows, BLAS is twice as fast.
        projected = vectors.mT @ self.factor.mT @ self.inverse_core.mT @ self.inverse_core
        return vectors - (projected @ self.factor).mT

    def sample(self, count: int) -> Tensor:
        """Columns with covariance I + GᵀG. Random signs estimate traces with less variance than normal numbers."""
        signs = self.factor.new_empty(self.size + len(self.factor), count).bernoulli_(generator=self.generator) * 2 - 1
        return signs[: self.size] + (signs[self.size :].mT @ self.factor).mT

    def _plan(self, rank: int, remainder: float, gain: float, axes: int, iteration_seconds: float) -> _Plan:
        """`remainder` is the mean variance that is left and `gain` the total that a pivot takes, relative to noise."""
        plain = _Plan(None, _FEWEST_ITERATIONS + 10 * math.sqrt(remainder), min(1.4, 0.55 * math.log1p(remainder)))
        if not axes or remainder <= _SMALL_REMAINDER:
            return plain
        if axes <= _MAX_SPATIAL_AXES:
            return _Plan(_SPATIAL, 15, 0.2)
        # About this many points are still correlated with each.
        crowd = gain / (1 + remainder)
        iterations = min(4 + 1.8 * crowd, _FEWEST_ITERATIONS + 4 * math.sqrt(remainder))
        setup = self.cost.search_seconds(self.size) + self.cost.conditioning_seconds(self.size, rank, _SCATTERED.size)
        # Where the noise outweighs the remainder, neighbours have little to tell.
        if remainder < 1 or setup > (plain.iterations - iterations) * iteration_seconds:
            return plain
        return _Plan(_SCATTERED, iterations, min(0.3 * math.log1p(crowd), plain.spread))

    def _low_rank(
        self, signal: Signal, variances: Tensor, noise: Tensor, jitter: Tensor, axes: int
    ) -> tuple[Tensor, _Plan]:
        """F with FᵀF ≈ signal, and the plan for the rest."""
        cost, size = self.cost, self.size
        limit = min(memory.budget(noise.device) // 2 // (8 * size), size)
        factor, residual = noise.new_empty(0, size), variances.clamp_min(0)
        remainder, gain = float((residual / noise).mean()), math.inf
        previous = remainder
        while True:
            rank = len(factor)
            iteration_seconds = cost.iteration_seconds(signal, rank, _TYPICAL_COLUMNS)
            plan = self._plan(rank, remainder, gain, axes, iteration_seconds)
            count = min(max(cost.pivots, rank // 2), limit - rank)
            building, iterating = 3 * size * (rank + count) ** 2 * cost.flop, plan.iterations * iteration_seconds
            if plan.neighbourhood:
                building += cost.conditioning_seconds(size, rank + count, plan.neighbourhood.size)
            else:
                iterating -= _FEWEST_ITERATIONS * iteration_seconds
            if plan.neighbourhood is _SPATIAL:
                # What a higher rank could save: little in the plane, and much while the remainder falls steeply.
                iterating *= (1 / 2 if axes <= 2 else 1) * (3 if remainder < previous / 3 else 1)
            costly = (rank or plan.neighbourhood is _SPATIAL) and building > _BUILDING_SHARE * iterating
            if not count or costly or remainder <= _SMALL_REMAINDER:
                return factor, plan
            # Sampling without replacement, in proportion to the variance that is left.
            pivots = (
                (residual / noise / torch.empty_like(noise).exponential_(generator=self.generator)).topk(count).indices
            )
            block = torch.addmm(signal[pivots].to_dense().double(), factor[:, pivots].mT, factor, alpha=-1)
            corner = block[:, pivots]
            root, failed = torch.linalg.cholesky_ex(corner + torch.diag(jitter[pivots]))
            if failed:
                if torch.linalg.cholesky_ex(corner + torch.diag(noise[pivots])).info:
                    require_finite(covariance=block)
                    raise Breakdown
                return factor, plan
            block = torch.linalg.solve_triangular(root.mT, block.mT, upper=True, left=False).mT
            factor = torch.cat([factor, block])
            residual = (residual - torch.linalg.vector_norm(block, dim=0).square()).clamp_min(0)
            latest = block[-max(1, count // 4) :].square().mean(0)
            previous = remainder
            remainder, share = (torch.stack([residual, latest]) / noise).mean(1).tolist()
            gain = share * size
            if 0 < axes <= 2 and not rank and remainder > _ROUGH:
                return factor[:0].clone(), plan


def _spread_axes(positions: Tensor | None) -> Tensor | None:
    """The axes along which the points spread."""
    if positions is None or len(positions) <= 2 * _SPATIAL.size or not positions.shape[1]:
        return None
    spreads, axes = positions.std(0).topk(min(positions.shape[1], _MAX_SEARCHED_AXES))
    count = int((spreads > 0.05 * spreads[0]).sum())
    return positions[:, axes[:count]] if count else None


def _principal_components(positions: Tensor) -> Tensor:
    """The search for neighbours sorts along three axes, which should hold as much of the spread as three can."""
    return positions @ torch.linalg.eigh((positions.mT @ positions).cpu()).eigenvectors.to(positions.device)

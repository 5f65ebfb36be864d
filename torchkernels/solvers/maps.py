"""Finds kᵀA⁻¹k for any number of columns k, as a map of variances needs, for the price of a few solves.

Weights w from a small basis give 2kᵀw − wᵀAw, which falls short by exactly rᵀA⁻¹r, where r = k − Aw. For s with
covariance A⁻¹, that is the mean of (sᵀk − (As)ᵀw)². So one set of draws measures the shortfall of every column, and
makes up for it. Columns that fall short by too much get a larger basis.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.blocked import block_elements
from .accuracy import Goal
from .cholesky import half_solve
from .conjugate_gradients import Breakdown
from .covariance import Covariance, widened
from .iterative import Iterative
from .preconditioner.building import Preconditioner
from .preconditioner.planning import MAX_SPATIAL_AXES, spread_axes
from .roots import attempt_draws
from .surroundings import DESIGNS, Patches, Surroundings

DRAWS = 32
SPREAD = math.sqrt(2 / DRAWS)  # Of a shortfall as they measure it. Once in 100,000 they find under a quarter.
MAX_SHORTFALL = 0.015  # As measured. One in those 100,000 is then off by the contract's 5%, and the median by 0.25%.
_DIRECTION_TOLERANCE = 0.2  # A draw's whole error, in standard deviations of a single direction.
_MAX_ROUNDING = 0.02  # Of a draw. Unlike what the iterations leave, it is spread over all directions.
SOLVES = 2  # The draws take as long as this many solves with as many columns.
_TRIAL_GROUPS = 6
_WORTHWHILE = 1 / 3  # The share of its trial that a design must serve. The next costs about three times as much.
_NEAR_DESIGNS = 3  # Where these serve nothing, every observation may matter, so the basis of the whole is tried.
_LEAST_WEIGHT = 1e-4  # A direction of that basis with less variance than this, over the noise, explains nothing.


class Draws(NamedTuple):
    vectors: Tensor
    products: Tensor


def draw(solver: Iterative) -> Draws:
    normals = solver.noise.new_empty(solver.size, DRAWS).normal_(generator=solver.generator(stream=1))

    def attempt() -> Draws:
        vectors = attempt_draws(solver, normals, _DIRECTION_TOLERANCE / math.sqrt(solver.size), checked=False)
        products = solver.multiply(vectors, solver.wide_covariance)
        difference = products - solver.multiply(vectors, solver.covariance)
        rounding = solver.error(solver.preconditioner.whitening.apply(difference))
        if not (rounding <= _MAX_ROUNDING**2 * solver.size).all():
            raise Breakdown
        return Draws(vectors, products)

    return solver.escalating(attempt)


def spatial_positions(covariance: Covariance, cross: Covariance | None) -> Tensor | None:
    """Those of the rows of `cross` and then of the observations, if they spread along few enough axes for a map."""
    # Blocks are asked of both. Correlated noise, for one, leaves the observations' covariance without any.
    if (positions := covariance.joint_positions()) is not None and cross is not None:
        positions = cross.joint_positions()
    axes = None if positions is None else spread_axes(positions[-covariance.size(-1) :])
    if positions is None or axes is None or len(axes) > MAX_SPATIAL_AXES or not positions.isfinite().all():
        return None
    return positions[:, axes]


def explained_nearby(
    solver: Iterative,
    draws: Draws,
    cross: Covariance | None,
    positions: Tensor,
    goal: Goal,
    seconds: Callable[[int], float],
) -> Tensor:
    """For the rows of `cross`, or of the identity. NaN where other means, which take `seconds`, are quicker."""
    surroundings = Surroundings(positions[-solver.size :], solver.noise)
    found = _Map(solver, draws, None if cross is None else widened(cross), goal, surroundings)
    served = 0.0
    for place, design in enumerate(DESIGNS):
        if (
            place == _NEAR_DESIGNS
            and cross is not None
            and not served
            and 2 * len(found.pending()) > len(found.energies)
        ):
            found.try_whole()
        if not len(pending := found.pending()):
            break
        patches = found.surroundings.patches(positions[pending], pending, design)
        if patches.seconds(solver.wide_covariance) > seconds(len(pending)):
            continue
        trial = torch.randperm(len(patches), generator=solver.generator(), device=pending.device)[:_TRIAL_GROUPS]
        if (served := found.try_patches(patches[trial])) > _WORTHWHILE:
            found.try_patches(patches[torch.ones_like(patches.sizes, dtype=torch.bool).index_fill_(0, trial, False)])
    return found.energies


class _Map:
    def __init__(
        self, solver: Iterative, draws: Draws, cross: Covariance | None, goal: Goal, surroundings: Surroundings
    ) -> None:
        self.solver, self.cross, self.goal, self.surroundings = solver, cross, goal, surroundings
        self.products = draws.products
        self.projected = draws.vectors if cross is None else cross._matmul(draws.vectors)
        self.energies = torch.full_like(self.projected[:, 0], torch.nan)

    def pending(self) -> Tensor:
        return self.energies.isnan().nonzero()[:, 0]

    def _accept(self, rows: Tensor, columns: Tensor, products: Tensor) -> Tensor:
        """Which `rows` meet the goal, given their `columns` and the draws' `products` in a basis where A is I."""
        shortfall = (self.projected[rows] - columns.mT @ products).square().mean(-1)
        energy = columns.square().sum(-2) + shortfall
        if self.goal.prior is None:
            accepted = shortfall <= min(MAX_SHORTFALL, self.goal.tolerance or 0) * energy
        else:
            accepted = shortfall <= MAX_SHORTFALL * (self.goal.prior[rows] - energy)
        self.energies[rows[accepted]] = energy[accepted]
        return accepted

    def try_patches(self, patches: Patches) -> float:
        """Gives the share of their rows that they served."""
        solver, served, tried = self.solver, 0.0, 0
        for rows, basis in self.surroundings.bases(patches):
            gram = basis.project(solver.wide_covariance, solver.noise)
            if self.cross is None:
                columns = (basis.observed.unsqueeze(-1) == rows.unsqueeze(-2)).double()
            else:
                columns = self.cross.blocks(rows, basis.observed).mT
            # A factorisation that fails gives NaN, which meets no goal.
            factor, failed = torch.linalg.cholesky_ex(gram)
            both = half_solve(factor, basis.reduce(torch.cat([columns, self.products[basis.observed]], -1)))
            both[failed != 0] = torch.nan
            accepted = self._accept(rows, *both.tensor_split([rows.shape[1]], -1))
            served, tried = served + float(accepted.double().mean(1).sum()), tried + len(rows)
        return served / max(1, tried)

    def try_whole(self) -> None:
        """In the span of a low-rank factor of the covariance, which serves where the kernel is smooth."""
        solver, cross = self.solver, self.cross
        assert cross is not None
        plain = Preconditioner(solver.wide_covariance, solver.variances, solver.noise, solver.generator(), False, None)
        weights, directions = torch.linalg.eigh(plain.factor @ plain.factor.mT)
        kept = weights > _LEAST_WEIGHT
        if not kept.any():
            return
        basis = plain.whitening.apply_transposed(
            plain.factor.mT @ (directions * (weights * (1 + weights)).rsqrt())[:, kept]
        )
        del plain
        gram = torch.cat(
            [basis.mT @ solver.multiply(part, solver.wide_covariance) for part in basis.split(DRAWS, 1)], 1
        )
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            return
        products = half_solve(factor, basis.mT @ self.products)
        for rows in self.pending().split(max(solver.size, block_elements(basis.device) // len(gram))):
            block = cross._getitem(rows, slice(None))
            columns = torch.cat([block._matmul(part) for part in basis.split(DRAWS, 1)], 1)
            self._accept(rows, half_solve(factor, columns.mT), products)

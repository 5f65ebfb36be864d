"""Approximates a covariance plus noise as U⁻¹(I + GᵀG)U⁻ᵀ.

G comes from a randomly pivoted Cholesky factorisation, and captures the long range. U whitens what is left: it is
diagonal, or a Vecchia factor in which each point conditions on a few neighbours. The solver works on U A Uᵀ, so U is
never inverted. Everything is float64, since Woodbury's formula cancels as many digits as the condition number has.
"""

import torch
from torch import Tensor

from ..accuracy import require_finite
from ..conjugate_gradients import Breakdown
from ..covariance import Covariance
from .neighbourhoods import Neighbours, find_neighbours
from .planning import Planner, Progress
from .whitening import Diagonal, Whitening, vecchia

_ROUNDING = {torch.float32: 30 * torch.finfo(torch.float32).eps, torch.float64: 1e-12}
"""The errors of a block of entries act as noise of about this share of the variance."""
_LEAST_NOISE = 1e-10  # As a share of the variance. Woodbury's formula then keeps six digits.


def entry_rounding(variances: Tensor, dtype: torch.dtype) -> Tensor:
    return variances.abs() * _ROUNDING[dtype] + 1e-100


class Preconditioner:
    def __init__(
        self,
        covariance: Covariance,
        variances: Tensor,
        noise: Tensor,
        generator: torch.Generator,
        neighbours: bool,
        known: Neighbours | None,
    ) -> None:
        """`known` are the neighbours of an earlier step, which may still serve."""
        self.generator, self.size = generator, len(noise)
        jitter = entry_rounding(variances, covariance.dtype)
        noise, planner = noise.maximum(jitter).maximum(variances * _LEAST_NOISE), Planner(covariance, neighbours)
        factor, progress = self._pivoted_cholesky(covariance, variances, noise, jitter, planner)
        self.outlook = planner.outlook(progress)
        self.whitening: Whitening = Diagonal(noise)
        self.neighbours, self.seconds = None, planner.building_seconds(progress.rank, self.outlook.neighbourhood)
        if neighbourhood := self.outlook.neighbourhood:
            assert planner.positions is not None
            serves = known is not None and known.serve(planner.positions, neighbourhood)
            self.neighbours = (
                known if known and serves else find_neighbours(planner.positions, neighbourhood, generator)
            )
            self.whitening = vecchia(covariance, factor, noise + jitter, self.neighbours.groups, neighbourhood)
            self.seconds += planner.cost.search_seconds(self.size)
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

    def _pivoted_cholesky(
        self, covariance: Covariance, variances: Tensor, noise: Tensor, jitter: Tensor, planner: Planner
    ) -> tuple[Tensor, Progress]:
        """F with FᵀF ≈ covariance, of the rank that the `planner` asks for."""
        factor, residual = noise.new_empty(0, self.size), variances.clamp_min(0)
        remainder = float((residual / noise).mean())
        progress = Progress(0, remainder, remainder)
        while count := planner.next_block(progress):
            # Sampling without replacement, in proportion to the variance that is left.
            chances = residual / noise / torch.empty_like(noise).exponential_(generator=self.generator)
            pivots = chances.topk(count).indices
            rows = covariance._getitem(pivots, slice(None)).to_dense().double()
            block = torch.addmm(rows, factor[:, pivots].mT, factor, alpha=-1)
            corner = block[:, pivots]
            root, failed = torch.linalg.cholesky_ex(corner + torch.diag(jitter[pivots]))
            if failed:
                if torch.linalg.cholesky_ex(corner + torch.diag(noise[pivots])).info:
                    require_finite(covariance=block)
                    raise Breakdown
                break
            block = torch.linalg.solve_triangular(root.mT, block.mT, upper=True, left=False).mT
            residual = (residual - torch.linalg.vector_norm(block, dim=0).square()).clamp_min(0)
            latest = block[-max(1, count // 4) :].square().mean(0)
            remainder, share = (torch.stack([residual, latest]) / noise).mean(1).tolist()
            advanced = Progress(progress.rank + count, remainder, progress.remainder, share * self.size)
            if not progress.rank and planner.prefers_neighbours_alone(advanced):
                break
            factor, progress = torch.cat([factor, block]), advanced
        return factor, progress

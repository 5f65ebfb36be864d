"""Approximates a covariance plus noise as U⁻¹(I + GᵀG)U⁻ᵀ.

G comes from a randomly pivoted Cholesky factorisation, and captures the long range. U whitens what is left: it is
diagonal, or a Vecchia factor in which each point conditions on a few neighbours. The solver works on U A Uᵀ, so U is
never inverted. Everything is float64, since Woodbury's formula cancels as many digits as the condition number has.
"""

import torch
from torch import Tensor

from ...backends.distances import add_product
from ..accuracy import require_finite
from ..conjugate_gradients import Breakdown
from ..covariance import Covariance
from .neighbourhoods import Neighbours, find_neighbours
from .planning import SMALL_REMAINDER, Planner, Progress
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
        self.generator, self.size = generator, noise.shape[-1]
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
            self.seconds += planner.cost.search_seconds(planner.size)
        self.whitening.whiten_rows(factor)
        self.factor, self.rank = factor, factor.shape[-2]
        identity = torch.eye(self.rank, dtype=factor.dtype, device=factor.device)
        # Cholesky reads only the lower triangle.
        gram, half = identity.repeat(*noise.shape[:-1], 1, 1), self.rank // 2
        gram[..., :half, :half] += factor[..., :half, :] @ factor[..., :half, :].mT
        gram[..., half:, :] += factor[..., half:, :] @ factor.mT
        core = torch.linalg.cholesky_ex(gram).L
        self.inverse_core = torch.linalg.solve_triangular(core, identity, upper=False)
        self.logdet = 2 * (core.diagonal(dim1=-2, dim2=-1).log().sum(-1) - self.whitening.diagonal.log().sum(-1))

    def solve(self, vectors: Tensor) -> Tensor:
        """(I + GᵀG)⁻¹ vectors."""
        # With the few vectors as rows, BLAS is twice as fast.
        projected = vectors.mT @ self.factor.mT @ self.inverse_core.mT @ self.inverse_core
        return vectors - (projected @ self.factor).mT

    def sample(self, count: int) -> Tensor:
        """Columns with covariance I + GᵀG. Random signs estimate traces with less variance than normal numbers."""
        signs = self.factor.new_empty(*self.factor.shape[:-2], self.size + self.rank, count)
        own, shared = (signs.bernoulli_(generator=self.generator) * 2 - 1).tensor_split([self.size], -2)
        return own + (shared.mT @ self.factor).mT

    def _pivoted_cholesky(
        self, covariance: Covariance, variances: Tensor, noise: Tensor, jitter: Tensor, planner: Planner
    ) -> tuple[Tensor, Progress]:
        """F with FᵀF ≈ covariance, of the rank that the `planner` asks for. The members of a batch share pivots."""
        batch_shape, everything = covariance.batch_shape, slice(None)
        factor, residual = noise.new_empty(*batch_shape, 0, self.size), variances.clamp_min(0)
        remainder = float((residual / noise).mean(-1).max())
        progress = Progress(0, remainder, remainder)
        while count := planner.next_block(progress):
            # Sampling without replacement, in proportion to the variance that is left.
            left = residual / noise
            chances = left.sum_to_size(self.size) / noise.new_empty(self.size).exponential_(generator=self.generator)
            pivots = chances.topk(count).indices
            rows = covariance._getitem(pivots, everything, *[everything] * len(batch_shape)).to_dense().double()
            block = add_product(rows, factor[..., pivots].mT, factor, -1)
            corner = block[..., pivots]
            root, failed = torch.linalg.cholesky_ex(corner + jitter[..., pivots].diag_embed())
            failures = int(failed.count_nonzero())
            if failures and torch.linalg.cholesky_ex(corner + noise[..., pivots].diag_embed()).info.any():
                require_finite(covariance=block)
                raise Breakdown
            if failures == batch_shape.numel():
                break
            block = torch.linalg.solve_triangular(root.mT, block.mT, upper=True, left=False).mT
            if batch_shape:
                # A member that has little left would go on to factorise its rounding.
                block.masked_fill_(((failed != 0) | (left.mean(-1) <= SMALL_REMAINDER))[..., None, None], 0)
            residual = (residual - torch.linalg.vector_norm(block, dim=-2).square()).clamp_min(0)
            gain = block[..., -max(1, count // 4) :, :].square().mean(-2) * self.size
            members = (torch.stack([residual, gain], -2) / noise.unsqueeze(-2)).mean(-1)
            advanced = progress.after(count, members.view(-1, 2).tolist())
            if not progress.rank and planner.prefers_neighbours_alone(advanced):
                break
            factor, progress = torch.cat([factor, block], -2), advanced
        return factor, progress

"""Approximates a covariance plus noise as U⁻¹(I + GᵀG)U⁻ᵀ.

G comes from a randomly pivoted Cholesky factorisation, and captures the long range. U whitens what is left: it is
diagonal, or a Vecchia factor in which each point conditions on a few neighbours. The solver works on U A Uᵀ, so U is
never inverted. Everything is float64, since Woodbury's formula cancels as many digits as the condition number has.
"""

import math
import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .. import memory
from ..backends.blocked import block_elements
from .conjugate_gradients import Breakdown
from .costs import costs
from .direct import require_finite
from .neighbours import earlier_neighbours
from .signal import Signal

NEIGHBOURS = 31
_TYPICAL_COLUMNS = 16
_BUILDING_SHARE = 0.5  # The rank grows until building takes this share of the time that the iterations are expected to.
_SMALL_REMAINDER = 0.25  # Relative to the noise.
_ROUGH = 100  # In one or two dimensions, neighbours alone do best if a first block leaves this remainder.
_MAX_SPATIAL_AXES = 4
_SPATIAL_ITERATIONS = 15


class _Diagonal:
    def __init__(self, variances: Tensor) -> None:
        self.diagonal = variances.rsqrt()

    def apply(self, vectors: Tensor) -> Tensor:
        return vectors * self.diagonal[:, None]

    apply_transposed = apply

    def whiten_rows(self, factor: Tensor) -> None:
        factor.mul_(self.diagonal)


class _Sparse:
    """A square matrix whose row i holds `values` in `columns`, from `starts[i]` to `starts[i + 1]`."""

    def __init__(self, starts: Tensor, columns: Tensor, values: Tensor) -> None:
        self.parts, self.size = (starts.int(), columns.int(), values), len(starts) - 1

    def __call__(self, vectors: Tensor) -> Tensor:
        starts, columns, values = self.parts
        if vectors.is_cuda:
            # Unlike cuSPARSE's product, this adds in a fixed order.
            return embedding_bag(columns, vectors.contiguous(), starts[:-1], mode="sum", per_sample_weights=values)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR support is in beta"
            return (
                torch.sparse_csr_tensor(*self.parts, (self.size, self.size), check_invariants=False)
                @ vectors.contiguous()
            )


class _Vecchia:
    """Row i of U holds `weights[i]` in columns `index[i]`, the last of which is i."""

    def __init__(self, index: Tensor, weights: Tensor) -> None:
        (size, width), self.diagonal = index.shape, weights[:, -1]
        points = torch.arange(size + 1, dtype=torch.int32, device=index.device)
        self.apply = _Sparse(points * width, index.flatten(), weights.flatten())
        columns, order = index.flatten().int().sort(stable=True)
        self.apply_transposed = _Sparse(torch.searchsorted(columns, points), order // width, weights.flatten()[order])

    def whiten_rows(self, factor: Tensor) -> None:
        for block in factor.split(64) if len(factor) else ():
            block.copy_(self.apply(block.mT).mT)


class Preconditioner:
    def __init__(self, signal: Signal, noise: Tensor, generator: torch.Generator | None) -> None:
        self.generator, self.size = generator, len(noise)
        variances = signal.diagonal().double()
        require_finite(covariance=variances, noise=noise)
        # Rounding in the signal's entries acts as noise of about this size.
        jitter = variances.abs() * max(30 * torch.finfo(signal.dtype).eps, 1e-12) + 1e-100
        noise = noise.maximum(jitter)
        positions = _spatial(signal.positions())
        factor, remainder = self._low_rank(
            signal, variances, noise, jitter, 0 if positions is None else positions.shape[1]
        )

        self.expected_iterations = _iterations(remainder)
        self.expected_spread = min(1.4, 0.55 * math.log1p(remainder))
        """Roughly, the standard deviation of the logarithms of the preconditioned matrix's eigenvalues."""
        self.whitening: _Diagonal | _Vecchia = _Diagonal(noise)
        if positions is not None and remainder > _SMALL_REMAINDER:
            self.whitening = self._vecchia(signal, positions, factor, noise + jitter)
            self.expected_iterations, self.expected_spread = _SPATIAL_ITERATIONS, 0.2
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

    def _low_rank(
        self, signal: Signal, variances: Tensor, noise: Tensor, jitter: Tensor, spatial_axes: int
    ) -> tuple[Tensor, float]:
        """F with FᵀF ≈ signal, and the mean variance that it leaves, relative to the noise."""
        cost, size = costs(noise.device), self.size
        limit = min(memory.budget(noise.device) // 2 // (8 * size), size)
        factor, residual = noise.new_empty(0, size), variances.clamp_min(0)
        total = remainder = float((residual / noise).mean())
        while (rank := len(factor)) < limit and remainder > _SMALL_REMAINDER:
            count = min(max(cost.pivots, rank // 2), limit - rank)
            building, iterations = 3 * size * (rank + count) ** 2 * cost.flop, _iterations(remainder)
            if spatial_axes:
                building += cost.conditioning_seconds(size, rank + count, NEIGHBOURS)
                iterations = _SPATIAL_ITERATIONS / 2  # What a higher rank could save at best.
            iterating = iterations * cost.iteration_seconds(size, signal.density(), rank, _TYPICAL_COLUMNS)
            if (rank or spatial_axes) and building > _BUILDING_SHARE * iterating:
                break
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
                break
            block = torch.linalg.solve_triangular(root.mT, block.mT, upper=True, left=False).mT
            factor, residual = (
                torch.cat([factor, block]),
                (residual - torch.linalg.vector_norm(block, dim=0).square()).clamp_min(0),
            )
            remainder = float((residual / noise).mean())
            if 0 < spatial_axes <= 2 and not rank and remainder > _ROUGH:
                return factor[:0].clone(), total
        return factor, remainder

    def _vecchia(self, signal: Signal, positions: Tensor, factor: Tensor, noise: Tensor) -> _Vecchia:
        order = torch.randperm(self.size, generator=self.generator, device=noise.device)
        index = torch.empty(self.size, NEIGHBOURS + 1, dtype=torch.long, device=noise.device)
        index[order] = torch.cat([order[earlier_neighbours(positions[order], NEIGHBOURS)], order[:, None]], 1)
        last = noise.new_zeros(NEIGHBOURS + 1, 1)
        last[-1] = 1
        features = factor.mT.contiguous()
        weights, failures = [], []
        for group in index.split(
            2 * block_elements(noise.device) // ((NEIGHBOURS + 1) * (NEIGHBOURS + 1 + len(factor)))
        ):
            local = features[group]
            matrices = torch.baddbmm(signal.submatrices(group).double(), local, local.mT, alpha=-1)
            # A point that fills a gap among its own neighbours is cut loose, and gets weight 0.
            real = group != group[:, -1:]
            real[:, -1] = True
            matrices *= real.unsqueeze(-1) & real.unsqueeze(-2)
            matrices.diagonal(dim1=-2, dim2=-1).add_(noise[group])
            root, failed = torch.linalg.cholesky_ex(matrices)
            weights.append(torch.linalg.solve_triangular(root.mT, last, upper=True).squeeze(-1))
            failures.append(failed)
        if torch.cat(failures).any():
            raise Breakdown
        return _Vecchia(index, torch.cat(weights))


def _iterations(remainder: float) -> float:
    """A fit to the iterations that real data sets take."""
    return 5 + 10 * math.sqrt(remainder)


def _spatial(positions: Tensor | None) -> Tensor | None:
    """The axes along which the points spread, if they are few enough for near neighbours to tell much."""
    if positions is None or len(positions) <= 2 * NEIGHBOURS:
        return None
    spreads = positions.std(0)
    positions = positions[:, spreads > 0.05 * spreads.max()]
    return positions if 0 < positions.shape[1] <= _MAX_SPATIAL_AXES else None

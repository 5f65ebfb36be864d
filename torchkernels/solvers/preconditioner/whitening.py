"""The sparse factor U of the preconditioner, which whitens what its low-rank part leaves of a covariance."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...backends.blocked import block_elements
from ..conjugate_gradients import Breakdown
from ..covariance import Covariance


class Diagonal:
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


class Vecchia:
    """Row i of U holds `weights[i]` in columns `index[i]`, the last of which is i."""

    def __init__(self, index: Tensor, weights: Tensor) -> None:
        (size, width), self.diagonal = index.shape, weights[:, -1]
        points = torch.arange(size + 1, dtype=torch.int32, device=index.device)
        self.apply = _Sparse(points * width, index.flatten(), weights.flatten())
        columns, order = index.flatten().int().sort(stable=True)
        self.apply_transposed = _Sparse(torch.searchsorted(columns, points), order // width, weights.flatten()[order])

    def whiten_rows(self, factor: Tensor) -> None:
        step = max(64, block_elements(factor.device) // factor.shape[1])
        for block in factor.split(step) if len(factor) else ():
            block.copy_(self.apply(block.mT).mT)


def vecchia(covariance: Covariance, factor: Tensor, noise: Tensor, index: Tensor, ridge: float) -> Vecchia:
    """Whitens covariance − factorᵀ factor + diag(noise). Each row of `index` is a point's neighbours, then itself."""
    count = index.shape[1] - 1
    last = noise.new_zeros(count + 1, 1)
    last[-1] = 1
    features = factor.mT.contiguous()
    weights, failures = [], []
    for group in index.split(max(1, 2 * block_elements(noise.device) // ((count + 1) * (count + 1 + len(factor))))):
        local = features[group]
        matrices = torch.baddbmm(covariance.submatrices(group).double(), local, local.mT, alpha=-1)
        # A point that fills a gap among its own neighbours is cut loose, and gets weight 0.
        real = group != group[:, -1:]
        real[:, -1] = True
        matrices *= real.unsqueeze(-1) & real.unsqueeze(-2)
        variances = matrices.diagonal(dim1=-2, dim2=-1).add_(noise[group])
        root, failed = torch.linalg.cholesky_ex(matrices)
        penalty = ridge * root[:, -1, -1:].square()
        if ridge:
            variances[:, :-1] += penalty
            root = torch.linalg.cholesky_ex(matrices).L
        found = torch.linalg.solve_triangular(root.mT, last, upper=True).squeeze(-1)
        # Scaled to variance 1 under the covariance without the ridge.
        weights.append(found * (1 - penalty * found[:, :-1].square().sum(1, keepdim=True)).rsqrt())
        failures.append(failed)
    if torch.cat(failures).any():
        raise Breakdown
    return Vecchia(index, torch.cat(weights))

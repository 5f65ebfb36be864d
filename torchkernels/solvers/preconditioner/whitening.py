"""The sparse factor U of the preconditioner, which whitens what its low-rank part leaves of a covariance."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...backends.blocked import block_elements
from ..conjugate_gradients import Breakdown
from ..covariance import Covariance, each_member
from .neighbourhoods import Neighbourhood

_CACHED_SHARE = 8  # A batch that is this many times smaller than a block stays in the processor's cache.


class Whitening:
    diagonal: Tensor
    """That of U, in any order."""

    def apply(self, vectors: Tensor) -> Tensor:
        raise NotImplementedError

    def apply_transposed(self, vectors: Tensor) -> Tensor:
        raise NotImplementedError

    def whiten_rows(self, factor: Tensor) -> None:
        step = max(32, block_elements(factor.device) // self.diagonal.numel())
        for block in factor.split(step, -2) if factor.numel() else ():
            block.copy_(self.apply(block.mT).mT)


class Diagonal(Whitening):
    def __init__(self, variances: Tensor) -> None:
        self.diagonal = variances.rsqrt()

    def apply(self, vectors: Tensor) -> Tensor:
        return vectors * self.diagonal.unsqueeze(-1)

    apply_transposed = apply

    def whiten_rows(self, factor: Tensor) -> None:
        factor.mul_(self.diagonal.unsqueeze(-2))


class _Sparse:
    """A matrix of `width` columns whose row i holds `values` in `columns`, from `starts[i]` to `starts[i + 1]`."""

    def __init__(self, starts: Tensor, columns: Tensor, values: Tensor, width: int) -> None:
        self.parts, self.shape = (starts.int(), columns.int(), values), (len(starts) - 1, width)

    def __call__(self, vectors: Tensor) -> Tensor:
        starts, columns, values = self.parts
        if vectors.is_cuda:
            # Unlike cuSPARSE's product, this adds in a fixed order.
            return embedding_bag(columns, vectors.contiguous(), starts[:-1], mode="sum", per_sample_weights=values)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "CSR support is in beta"
            return torch.sparse_csr_tensor(*self.parts, self.shape, check_invariants=False) @ vectors.contiguous()


def _by_point(index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Where each point's run starts among the sorted entries of `index`, and those entries' places."""
    points, places = index.flatten().int().sort(stable=True)
    return torch.searchsorted(points, torch.arange(size + 1, dtype=torch.int32, device=index.device)), places


class _Pointwise(Whitening):
    """Row i of U holds `weights[i]` in columns `index[i]`, the last of which is i."""

    def __init__(self, index: Tensor, weights: Tensor) -> None:
        (size, width), self.diagonal = index.shape, weights[:, -1]
        starts, places = _by_point(index, size)
        self.rows = _Sparse(
            torch.arange(size + 1, device=index.device) * width, index.flatten(), weights.flatten(), size
        )
        self.columns = _Sparse(starts, places // width, weights.flatten()[places], size)

    def apply(self, vectors: Tensor) -> Tensor:
        return self.rows(vectors)

    def apply_transposed(self, vectors: Tensor) -> Tensor:
        return self.columns(vectors)


class Grouped(Whitening):
    """Each group's `weights` are the rows of U for its members, in the columns `index`. Rows follow the groups."""

    def __init__(self, index: Tensor, weights: Tensor) -> None:
        members, self.index, self.weights = weights.shape[1], index.clamp_min(0), weights
        self.real = (index[:, -members:].flatten() >= 0).nonzero()[:, 0]
        self.diagonal = weights[..., -members:].diagonal(dim1=1, dim2=2).flatten()[self.real]
        if index.is_cuda:  # There, `index_add_` adds in any order.
            starts, places = _by_point(self.index, len(self.real))
            self.gather = _Sparse(starts, places, weights.new_ones(len(places)), len(places))

    def _parts(self, columns: int) -> list[slice]:
        step = max(1, block_elements(self.index.device) // (_CACHED_SHARE * self.index.shape[1] * max(1, columns)))
        step = len(self.index) if self.index.is_cuda else step
        return [slice(first, first + step) for first in range(0, len(self.index), step)]

    def apply(self, vectors: Tensor) -> Tensor:
        vectors, columns = vectors.contiguous(), vectors.shape[1]
        rows = vectors.new_empty(*self.weights.shape[:2], columns)
        for part in self._parts(columns):
            near = vectors.index_select(0, self.index[part].flatten()).unflatten(0, self.index[part].shape)
            torch.bmm(self.weights[part], near, out=rows[part])
        return rows.flatten(0, 1).index_select(0, self.real)

    def apply_transposed(self, vectors: Tensor) -> Tensor:
        rows = vectors.new_zeros(*self.weights.shape[:2], vectors.shape[1])
        rows.flatten(0, 1).index_copy_(0, self.real, vectors)
        if vectors.is_cuda:
            return self.gather((self.weights.mT @ rows).flatten(0, 1))
        total = vectors.new_zeros(vectors.shape)
        for part in self._parts(vectors.shape[1]):
            total.index_add_(0, self.index[part].flatten(), (self.weights[part].mT @ rows[part]).flatten(0, 1))
        return total


class _Batch(Whitening):
    """The members as the blocks on the diagonal of a `whole`."""

    def __init__(self, whole: Whitening, shape: torch.Size) -> None:
        self.whole, self.diagonal = whole, whole.diagonal.view(shape)

    def apply(self, vectors: Tensor) -> Tensor:
        return self.whole.apply(vectors.flatten(0, -2)).reshape(vectors.shape)

    def apply_transposed(self, vectors: Tensor) -> Tensor:
        return self.whole.apply_transposed(vectors.flatten(0, -2)).reshape(vectors.shape)


def vecchia(
    covariance: Covariance, factor: Tensor, noise: Tensor, index: Tensor, neighbourhood: Neighbourhood
) -> Whitening:
    """Whitens covariance − factorᵀ factor + diag(noise). `index` lists each group's neighbours, then its members."""
    if not covariance.batch_shape:
        return _whitening(index, _weights(covariance, factor, noise, index, neighbourhood))
    parts = zip(each_member(covariance), factor.flatten(0, -3), noise.flatten(0, -2), index.flatten(0, -3), strict=True)
    weights = torch.cat([_weights(*part, neighbourhood) for part in parts])
    firsts = torch.arange(0, noise.numel(), noise.shape[-1], device=index.device).view(*noise.shape[:-1], 1, 1)
    return _Batch(_whitening(index.where(index < 0, index + firsts).flatten(0, -2), weights), noise.shape)


def _whitening(index: Tensor, weights: Tensor) -> Whitening:
    return Grouped(index, weights) if weights.shape[1] > 1 else _Pointwise(index.clamp_min(0), weights[:, 0])


def _weights(
    covariance: Covariance, factor: Tensor, noise: Tensor, index: Tensor, neighbourhood: Neighbourhood
) -> Tensor:
    (count, members, ridge), width = neighbourhood, index.shape[1]
    own = torch.eye(width, dtype=noise.dtype, device=noise.device)[count:]
    features, weights, failures = factor.mT.contiguous(), noise.new_empty(len(index), members, width), []
    step = max(1, block_elements(noise.device) // (width * (width + len(factor)) * (2 if noise.is_cpu else 1)))
    for group, found in zip(index.split(step), weights.split(step), strict=True):
        real, group = group >= 0, group.clamp_min(0)
        matrices = covariance.submatrices(group).double()
        if len(factor):
            matrices.baddbmm_(local := features[group], local.mT, alpha=-1)
        if noise.is_cuda or not real.all():
            matrices.masked_fill_(~(real.unsqueeze(-1) & real.unsqueeze(-2)), 0)
        variances = matrices.diagonal(dim1=-2, dim2=-1).add_(noise[group])
        root, failed = torch.linalg.cholesky_ex(matrices.mT)
        penalty = ridge * root[:, -1:, -1:].square()
        if ridge:
            variances[:, :count] += penalty[:, 0]
            root = torch.linalg.cholesky_ex(matrices.mT).L
        torch.mul(torch.linalg.solve_triangular(root, own, upper=False, left=False), real.unsqueeze(1), out=found)
        if ridge:
            # Scaled to variance 1 under the covariance without the ridge.
            found *= (1 - penalty * found[..., :count].square().sum(-1, keepdim=True)).rsqrt()
        failures.append(failed)
    if torch.cat(failures).any():
        raise Breakdown
    return weights

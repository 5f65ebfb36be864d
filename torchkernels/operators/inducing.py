"""The Nyström covariance K_xz K_zz⁻¹ K_zy. It stores a factor of K_zz, and nothing of size N × M."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from linear_operator import operators as stock
from torch import Tensor

from .. import memory
from ..batching import common_shape, side_indices, with_batch
from ..private import is_symbolic
from ..solvers import streaming
from ..solvers.accuracy import EPSILON, MEDIAN_VARIANCE_TOLERANCE
from ..solvers.cholesky import Cholesky
from ..solvers.inducing import Inducing
from ..solvers.interface import LogDensity, Solver
from ..solvers.masks import Observed
from ..solvers.streaming import solve_root
from .checks import check_vectors
from .eager import eager
from .exact import EVERYTHING, ExactOperator, NoisyOperator, adopt
from .wide import WideOperator

_CORE_ROUNDING = {torch.float32: 1e-3, torch.float64: 1e-8}
"""The bound under which I + ΦᵀWΦ is whitened last. It is then that of a variance's error, and of the loss's in nats."""


class _Gram(NamedTuple):
    noise: Tensor | None
    """None for a unit noise."""
    recorded: bool
    matrix: Tensor


class InducedOperator(WideOperator):
    """Φ_left Φ_rightᵀ, where Φ = side · root⁻ᵀ. A side is K_xz, and no `right` means the left."""

    _gram: _Gram | None = None

    def __init__(
        self, root: Tensor, left: ExactOperator, right: ExactOperator | None = None, *, dtype: torch.dtype
    ) -> None:
        sides = [left] if right is None else [left, right]
        batch_shape = common_shape(root.shape[:-2], *[side.batch_shape for side in sides])
        self.root, self.sides = with_batch(root, batch_shape, 2), [side.expanded(batch_shape) for side in sides]
        super().__init__(self.root, *self.sides, dtype=dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gram": None}

    def _size(self) -> torch.Size:
        return torch.Size([*self.root.shape[:-2], self.sides[0].size(-2), self.sides[-1].size(-2)])

    def _transpose_nonbatch(self) -> InducedOperator:
        return self._like(self.root, *self.sides[::-1])

    def _expand_batch(self, batch_shape: Sequence[int]) -> InducedOperator:
        return self._like(self.root.expand(*batch_shape, -1, -1), *self.sides)

    def _mul_constant(self, other: Tensor) -> ExactOperator:
        if is_symbolic() or not (other > 0).all():
            return super()._mul_constant(other)
        return self._like(self.root * other.double().rsqrt()[..., None, None], *self.sides)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> InducedOperator:
        pairs = side_indices(self.sides, row_index, col_index)
        sides = [adopt(side._getitem(index, EVERYTHING, *batch_indices)) for side, index in pairs]
        return self._like(self.root[batch_indices], *sides)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        row_index, col_index, *members = torch.broadcast_tensors(row_index, col_index, *batch_indices)
        entries = self.block(row_index.flatten(), col_index.flatten())._diagonal()
        return entries[*members, torch.arange(row_index.numel(), device=self.device).view(row_index.shape)]

    @eager
    def _diagonal(self) -> Tensor:
        return streaming.by_runs(InducedOperator._diagonal_run, self, self.sides[0]).to(self.dtype)

    def _diagonal_run(self, run: slice) -> Tensor:
        found = [streaming.features(self.root, side.block(run, EVERYTHING).to_dense()) for side in self.sides]
        return torch.linalg.vecdot(found[0], found[-1])

    def projected(self, vectors: Tensor) -> Tensor:
        """Φ_rightᵀ vectors, in float64."""
        return solve_root(self.root, self.sides[-1].mT @ vectors)

    def combined(self, coefficients: Tensor) -> Tensor:
        """Φ_left coefficients, in float64."""
        return self.sides[0] @ solve_root(self.root, coefficients, transposed=True)

    @eager
    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self.matmul(rhs)
        check_vectors(self, rhs)
        return self.combined(self.projected(rhs.double())).to(self.dtype)

    @eager
    def to_dense(self) -> Tensor:
        memory.require(self.shape, torch.float64, self.device, 2, "A dense matrix", "Products and solves need none.")
        if self.size(-2) < self.size(-1):
            return self.mT.to_dense().mT.contiguous()
        right = streaming.features(self.root, self.sides[-1].to_dense())
        return (right @ right.mT if len(self.sides) == 1 else self.combined(right.mT)).to(self.dtype)

    def density(self) -> float:
        return 2 * self.root.shape[-1] / max(1, self.size(-1))

    def num_axes(self) -> int:
        return self.sides[0].num_axes()

    def _add_noise(self, noise: stock.DiagLinearOperator) -> ExactOperator:
        return NoisyInducedOperator(self, noise)

    def gram(self, noise: Tensor) -> Tensor:
        """Φᵀ diag(noise)⁻¹ Φ. The density and SGPR's trace term share one pass for it, where their noises agree."""
        is_uniform, recorded, known = not noise.stride(-1), torch.is_grad_enabled(), self._gram
        own = None if is_uniform else noise
        if known is None or known.recorded != recorded or not _interchangeable(known.noise, own):
            weights = None if own is None else with_batch(own, self.batch_shape, 1).double().reciprocal()
            matrix = streaming.gram(self.root, self.sides[0], weights, self._must_whiten_first(noise))
            known = _Gram(own, recorded, matrix)
            self._gram = None if is_symbolic() else known
        # A division's backward pass would visit the matrix twice as often.
        return known.matrix * noise[..., :1, None].double().reciprocal() if is_uniform else known.matrix

    @torch.no_grad()
    def core_rounding(self, noise: Tensor) -> Tensor:
        """About what float64 leaves in ΦᵀWΦ, if no variance is far above the largest at an inducing point."""
        return EPSILON * self.root.square().sum(-1).amax(-1) * noise.double().reciprocal().sum(-1)

    @torch.no_grad()
    def _must_whiten_first(self, noise: Tensor) -> bool:
        if is_symbolic() or self.sides[0].shape.numel() <= streaming.WHOLE_ENTRIES:
            return True
        # Σⱼ Kⱼⱼ · (K⁻¹)ⱼⱼ of the inducing points.
        scales = torch.linalg.vector_norm(self.root, dim=-1).diag_embed()
        magnification = solve_root(self.root, scales).square().sum((-2, -1))
        return not (magnification * self.core_rounding(noise) <= _CORE_ROUNDING[self.dtype]).all()

    @staticmethod
    def core_density(gram: Tensor, ones: Tensor, rhs: Tensor) -> LogDensity:
        return Cholesky(adopt(gram), ones).log_density(rhs)


def _interchangeable(a: Tensor | None, b: Tensor | None) -> bool:
    """Equal values may still be functions of different parameters."""
    if a is None or b is None:
        return a is b
    return not (a.requires_grad or b.requires_grad) and a.shape == b.shape and torch.equal(a, b)


class NoisyInducedOperator(NoisyOperator):
    """Brings the solver that needs no iterations."""

    def _add_noise(self, noise: stock.DiagLinearOperator) -> ExactOperator:
        return NoisyInducedOperator(*super()._add_noise(noise).linear_ops)

    def own_solver(self, missing: Tensor | None) -> Solver | None:
        """Differentiable. None where the noise is too small for Woodbury's identity."""
        covariance, noise = self.parts()
        if len(covariance.sides) > 1 or not covariance.shape.numel():
            return None
        if not (
            is_symbolic() or ((noise > 0).all() and (covariance.core_rounding(noise) < MEDIAN_VARIANCE_TOLERANCE).all())
        ):
            return None
        return Inducing(covariance, noise) if missing is None else Observed(covariance, noise, missing, Inducing)

    def solver(self, missing: Tensor | None = None) -> Solver:
        return self.detach().own_solver(missing) or super().solver(missing)

    @eager
    def log_density(self, rhs: Tensor, missing: Tensor | None = None) -> LogDensity:
        self._require_square("A log density", rhs)
        solver = self.own_solver(missing)
        return super().log_density(rhs, missing) if solver is None else solver.log_density(rhs)

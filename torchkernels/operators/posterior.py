"""The covariance of a posterior, which does no work until something is read from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import methodcaller
from typing import Any, NamedTuple

import gpytorch
import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import memory
from ..batching import side_indices, takes_all
from ..private import is_symbolic
from ..solvers import derivatives
from ..solvers.accuracy import EPSILON, SOLVE_TOLERANCE, WORST_VARIANCE_TOLERANCE, Goal, ill_conditioned
from ..solvers.covariance import widened
from ..solvers.interface import Solver
from .eager import eager
from .exact import EVERYTHING, ExactOperator, adopt
from .hosted import to_host
from .solved import is_always_factorised

_BLOCK_ENTRIES = {"cpu": 2**22, "cuda": 2**26}  # test × train is formed this many entries at a time.
_EFFICIENT_COLUMNS = 128  # With fewer, a product spends more on evaluating the kernel than on multiplying.
_BYTES_PER_ENTRY = 96  # An iterative solve holds a dozen float64 vectors for each column.
_SLIGHT_WORK = 2**23  # Multiplications that take about as long as setting up a lazy product.
_SLIGHT_SIZE = 32  # Far below the sizes at which a stock operator's roots are approximate.
_CANCELLATION = 10 * EPSILON  # What rounding leaves in a posterior variance, as a share of the prior.


Change = Callable[[Any], Any]


class JointPrior(NamedTuple):
    """The covariance of the observations and the test points together. Only draws need it, so it is cut only then."""

    covariance: LinearOperator
    changes: tuple[Change, ...] = ()

    def evaluate(self) -> ExactOperator:
        return reduce(lambda operator, change: adopt(change(operator)), self.changes, to_host(adopt(self.covariance)))


class Conditioning(NamedTuple):
    """What a posterior knows of its observations."""

    solver: Solver
    operator: LinearOperator | None
    """The solver's matrix, if gradients are to reach it."""
    residual_tolerance: float
    covariance: ExactOperator
    """The same matrix, as a constant."""
    missing: Tensor | None
    joint: JointPrior | None

    def with_joint(self, change: Change) -> Conditioning:
        return self._replace(joint=self.joint and self.joint._replace(changes=(*self.joint.changes, change)))

    def rebatched(self, batch_shape: torch.Size, change: Change) -> Conditioning:
        """After a `change` to the batch of posteriors. A solver of a batch cannot follow it, and is made anew."""
        if not self.solver.batch_shape:
            return self.with_joint(change)

        def changed(operator: Any) -> Any:
            return None if operator is None else adopt(change(adopt(operator).expanded(batch_shape)))

        covariance, missing = changed(self.covariance), self.missing
        if missing is not None:
            missing = changed(missing.unsqueeze(-1).double()).to_dense().squeeze(-1).bool()
        return self.with_joint(change)._replace(
            solver=covariance.solver(missing), operator=changed(self.operator), covariance=covariance, missing=missing
        )


def _with_test_points(observed: int, index: Any, joint: ExactOperator) -> ExactOperator:
    rows = torch.arange(joint.size(-1), device=joint.device)
    rows = torch.cat([rows[:observed], rows[observed:][index]])
    return joint.block(rows, rows)


class PosteriorOperator(ExactOperator):
    """prior − left A⁻¹ rightᵀ, where `left` and `right` are covariances of test and training points.

    The subtraction cancels most of the prior, so it is done in float64.
    """

    def __init__(
        self, prior: ExactOperator, left: ExactOperator, right: ExactOperator | None = None, *, given: Conditioning
    ) -> None:
        self.prior, self.sides, self.given = prior, [left] if right is None else [left, right], given
        super().__init__(prior, *self.sides, given=given)

    def _size(self) -> torch.Size:
        return self.prior.shape

    def can_iterate(self) -> bool:
        return False

    def is_slight(self) -> bool:
        """Whether forming the matrix takes next to no time, and loses no digits."""
        cross = self.sides[0]
        work = cross.shape.numel() * (cross.size(-1) + self.size(-1))
        small = work <= _SLIGHT_WORK and max(self.shape[-2:]) <= _SLIGHT_SIZE and is_always_factorised(self)
        return small and self.dtype == torch.float64 and self.given.solver.is_direct

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad or derivatives.is_followed(self.given.operator)

    def detach(self) -> PosteriorOperator:
        given = self.given.with_joint(methodcaller("detach"))._replace(operator=None)
        return PosteriorOperator(*[part.detach() for part in self._args], given=given)

    def _transpose_nonbatch(self) -> PosteriorOperator:
        return PosteriorOperator(self.prior.mT, *self.sides[::-1], given=self.given)

    def _expand_batch(self, batch_shape: Sequence[int]) -> PosteriorOperator:
        given = self.given.with_joint(methodcaller("expanded", torch.Size(batch_shape)))
        return PosteriorOperator(*[part._expand_batch(batch_shape) for part in self._args], given=given)

    def _solve_for(self, rhs: Tensor, repeats: float = 1) -> Tensor:
        """As well as float64 can, since errors in the solution reach a covariance to first order."""
        solver, operator, tolerance, *_ = self.given
        return derivatives.solve(solver, operator, rhs, Goal(SOLVE_TOLERANCE[torch.float64], tolerance, None, repeats))

    def _blocks(self, side: ExactOperator) -> list[tuple[slice, float, ExactOperator]]:
        """Runs of test points, each with the number of such runs that are left."""
        size, side = side.size(-2), widened(side)
        per_point = max(1, side.shape.numel() // max(1, size))
        affordable = memory.budget(self.device) // (_BYTES_PER_ENTRY * per_point)
        step = max(1, _BLOCK_ENTRIES.get(self.device.type, 0) // per_point, min(_EFFICIENT_COLUMNS, affordable))
        if step >= size or torch.jit.is_tracing():
            return [(EVERYTHING, 1, side)]
        runs = [slice(first, first + step) for first in range(0, size, step)]
        return [(run, max(1, (size - run.start) / step), side.block(run, EVERYTHING)) for run in runs]

    def _require_resolved(self, prior: Tensor, variances: Tensor) -> None:
        if len(self.sides) == 1 and not is_symbolic():
            # GPyTorch raises smaller variances to this floor.
            least = variances.detach().clamp_min(gpytorch.settings.min_variance.value(self.dtype))
            if (prior * (_CANCELLATION / WORST_VARIANCE_TOLERANCE) > least).any():
                raise ill_conditioned("the posterior's variances")

    @eager
    def _diagonal(self) -> Tensor:
        prior, explained = widened(self.prior)._diagonal(), None
        if len(self.sides) == 1 and not (is_symbolic() or (torch.is_grad_enabled() and self.requires_grad)):
            explained = self.given.solver.explained_nearby(self.sides[0], Goal(None, math.inf, prior))
        if explained is None:
            explained = self._explained(self.sides, prior)
        elif len(rest := explained.isnan().reshape(-1, self.size(-1)).any(0).nonzero()[:, 0]):
            explained[..., rest] = self._explained([self.sides[0].block(rest, EVERYTHING)], prior[..., rest])
        variances = prior - explained
        self._require_resolved(prior, variances)
        return variances.to(self.dtype)

    def _explained(self, sides: list[ExactOperator], prior: Tensor) -> Tensor:
        solver, operator, tolerance, *_ = self.given
        blocks, goal, pieces = [self._blocks(side) for side in sides], Goal(None, tolerance), []
        for (run, repeats, left), (_, _, right) in zip(blocks[0], blocks[-1], strict=True):
            columns = left.to_dense().mT
            if left is right:
                goal = replace(goal, prior=prior[..., run].detach(), repeats=repeats)
                pieces.append(derivatives.explained(solver, operator, columns, goal, self.dtype))
            else:
                pieces.append((right.to_dense().mT * self._solve_for(columns, repeats)).sum(-2))
        return torch.cat(pieces, -1)

    @eager
    def to_dense(self) -> Tensor:
        alternative = "Variances, samples and products need no dense matrix."
        memory.require(self.shape, torch.float64, self.device, 3, "A posterior covariance matrix", alternative)
        prior = widened(self.prior).to_dense()
        covariance = prior - self._explained_matrix()
        self._require_resolved(*[matrix.diagonal(dim1=-2, dim2=-1) for matrix in (prior, covariance)])
        return covariance.to(self.dtype)

    def _explained_matrix(self) -> Tensor:
        blocks, solver = self._blocks(self.sides[-1]), self.given.solver
        plain = len(blocks) == len(self.sides) == 1 and not derivatives.is_followed(self.given.operator)
        if plain and solver.is_direct and (half := solver.whitened(blocks[0][2].to_dense().mT)) is not None:
            return half.mT @ half
        left = widened(self.sides[0])
        pieces = [left @ self._solve_for(block.to_dense().mT, repeats) for _, repeats, block in blocks]
        explained = torch.cat(pieces, -1)
        return explained if len(self.sides) > 1 else (explained + explained.mT) / 2

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.dim() == 1:
            return self.matmul(rhs)
        prior, left, right = (widened(part) for part in (self.prior, self.sides[0], self.sides[-1]))
        wide = rhs.double()
        return (prior @ wide - left @ self._solve_for(right.mT @ wide)).to(self.dtype)

    def _rebatched(self, change: Change) -> ExactOperator:
        parts = [adopt(change(part)) for part in self._args]
        return PosteriorOperator(*parts, given=self.given.rebatched(self.batch_shape, change))

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> ExactOperator:
        if not takes_all(batch_indices):
            block = self.block(row_index, col_index)
            if self.given.solver.batch_shape and is_always_factorised(block):
                return adopt(block.to_dense()[batch_indices])
            return block._rebatched(methodcaller("_getitem", EVERYTHING, EVERYTHING, *batch_indices))
        if takes_all((row_index, col_index)):
            return self
        sides = [side.block(index, EVERYTHING) for side, index in side_indices(self.sides, row_index, col_index)]
        given = self.given.with_joint(partial(_with_test_points, self.sides[0].size(-1), row_index))
        return PosteriorOperator(self.prior.block(row_index, col_index), *sides, given=given)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        (rows, row_index), (columns, col_index) = (
            index.unique(return_inverse=True) for index in (row_index, col_index)
        )
        return self.block(rows, columns).to_dense()[*batch_indices, row_index, col_index]

    def _permute_batch(self, *dims: int) -> ExactOperator:
        if is_always_factorised(self):
            return adopt(self.to_dense())._permute_batch(*dims)
        return self._rebatched(methodcaller("_permute_batch", *dims))

    def _unsqueeze_batch(self, dim: int) -> ExactOperator:
        if is_always_factorised(self):
            return adopt(self.to_dense().unsqueeze(dim))
        return self._rebatched(methodcaller("_unsqueeze_batch", dim))

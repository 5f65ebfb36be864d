"""Draws from one covariance by products alone: x with covariance A⁻¹ by the Lanczos method, and then A x."""

from __future__ import annotations

import contextlib
import math
import warnings
from functools import partial
from typing import Any, cast

import torch
from linear_operator import settings as linear_settings
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .. import memory
from ..backends.elementwise import recording
from ..errors import SolverError
from ..operators.exact import ExactOperator, SumOperator
from ..operators.kernel import KernelOperator, outer_product
from ..operators.solved import is_iteration_asked_for
from ..solvers.accuracy import EPSILON, require_finite
from ..solvers.cholesky import factorise
from ..solvers.conjugate_gradients import Breakdown, Unconverged
from ..solvers.costs import costs
from ..solvers.covariance import widened
from ..solvers.derivatives import first_order
from ..solvers.iterative import Iterative
from ..solvers.preconditioner.neighbourhoods import Neighbourhood
from ..solvers.preconditioner.whitening import Grouped, vecchia
from ..solvers.roots import inverse_draws, inverse_square_root
from .neighbours import BLOCKS_PER_WIDTH, block_neighbours

WORST_ERROR = 0.2
"""No linear function of a draw is off by more than this many of its standard deviations."""
TYPICAL_ERROR = 5e-3
"""The same in the mean square, over all directions."""

_NARROWEST = 240  # Matrices whose size is a power of two collide in the CPU's caches, and take twice as long.
_TYPICAL_ITERATIONS = 10  # With the check and the last product.
_FIRST_BUILDING = 6  # The first neighbourhoods may take as long to build as this many iterations.
_LEAST_ITERATIONS = 48  # Wider ones save too few of these to be worth trying.
_PATIENCE = 250  # A draw that needs more iterations under the widest takes more jitter.
_ENTRY_COST = 12  # A stored entry takes as long as this many in a product.
_SAFE_MARGIN = 100  # Rounding that is expected to be this far below the tolerance needs no check.
_VECTOR_ENTRIES = {"cpu": 2**22, "cuda": 2**26}  # Draws are made this many entries at a time.
_LEAST_COLUMNS = 16  # A product with fewer takes nearly as long.
_JITTER_GROWTH = 10  # As in GPyTorch. After slow iterations, which cost far more than a breakdown, it is taken twice.


def tolerance(size: int) -> float:
    return min(TYPICAL_ERROR, WORST_ERROR / math.sqrt(size))


def expected_seconds(covariance: ExactOperator, count: int) -> float:
    """For one member of the batch."""
    return _building_seconds(covariance, _NARROWEST) + _TYPICAL_ITERATIONS * _iteration_seconds(
        covariance, _NARROWEST, count
    )


def _building_seconds(covariance: ExactOperator, width: int) -> float:
    cost = costs(covariance.device)
    # The factorisation, and the solve for a block's rows of its inverse.
    flops = width * (1 / 3 + 1 / BLOCKS_PER_WIDTH)
    entry = flops * cost.flop + _ENTRY_COST * cost.entry_seconds(covariance, 0)
    return cost.search_seconds(covariance.size(-1)) + BLOCKS_PER_WIDTH * covariance.size(-1) * width * entry


def _iteration_seconds(covariance: ExactOperator, width: int, count: int) -> float:
    return costs(covariance.device).iteration_seconds(covariance, width, count)


def iterated(covariance: ExactOperator, noise: Tensor, normals: Tensor, jitter: float, dtype: torch.dtype) -> Tensor:
    """Draws with covariance + diag(noise), whose noise is raised to at least `jitter` · min(1, the variance).

    Where that is too little, it grows with a warning, as far as GPyTorch's would in `dtype`.
    """
    wide, noise = widened(covariance), noise.double()
    is_followed = recording(noise, *wide.representation())
    # An operator keeps the plan of its products, and detaching it makes a new one.
    constant = wide.detach() if is_followed else wide
    with torch.no_grad():
        variances = wide._diagonal()
        require_finite(covariance=variances, noise=noise)
        if not (variances.any() or noise.any()):
            return normals * 0
        # Never 0, from which it could not grow.
        least = max(jitter, EPSILON) * min(1.0, float((variances + noise).abs().mean()))
        retries = linear_settings.cholesky_max_tries.value() - 1
        most = linear_settings.cholesky_jitter.value(dtype) * _JITTER_GROWTH**retries
        inverse, floor = _Inverse(covariance.detach(), constant, normals).with_jitter(noise, least, most)
    if floor > least:
        warnings.warn(f"A not p.d., added jitter of {floor:.1e} to the diagonal", NumericalWarning, stacklevel=2)
    diagonal = (noise + (floor - noise.detach()).clamp_min(0)).unsqueeze(-1)
    if not is_followed:
        return torch.addcmul(wide._matmul(inverse), diagonal, inverse)
    draws = torch.addcmul(_one_sided(wide)._matmul(inverse), _halved(diagonal), inverse)
    return first_order(draws, "A draw that was made by iteration")


class _Inverse:
    """Turns `normals` into draws with the inverse of a covariance plus noise. `wide` is the covariance in float64.

    It widens the neighbourhoods while that costs less than the iterations that they leave, and factorises in place
    once that is quicker.
    """

    def __init__(self, given: ExactOperator, wide: ExactOperator, normals: Tensor) -> None:
        (self.size, self.count), self.given, self.wide, self.entries = normals.shape, given, wide, _with_entries(wide)
        self.normals, self.positions = normals, self.entries.positions()
        room = memory.budget(normals.device) / (torch.float64.itemsize * self.size)
        may_factorise = self.size <= room and not is_iteration_asked_for()
        self.allowance = costs(normals.device).cholesky_seconds(self.size) if may_factorise else math.inf
        self.width, self.widest = _NARROWEST, min(self.size / 2, room)
        affordable = _FIRST_BUILDING * _iteration_seconds(wide, 0, self.count)
        while 2 * self.width <= self.widest and _building_seconds(wide, 2 * self.width) < affordable:
            self.width *= 2

    def with_jitter(self, noise: Tensor, floor: float, most: float) -> tuple[Tensor, float]:
        """The draws, and the least noise that they have."""
        cap = linear_settings.max_cg_iterations.value()
        while True:
            is_last = floor >= most * (1 - EPSILON**0.5)
            try:
                return self._draws(noise.clamp_min(floor), cap if is_last else min(cap, _PATIENCE)), floor
            except Breakdown:
                if is_last:
                    raise SolverError(
                        f"The covariance at {self.size:,} points is not positive definite, even with a jitter of "
                        f"{floor:.0e}. Either the kernel is indefinite, or its variance is too large beside the "
                        "jitter: standardise the targets, or raise gpytorch.settings.cholesky_jitter."
                    ) from None
                floor = min(most, floor * _JITTER_GROWTH)
            except Unconverged:
                if is_last:
                    raise SolverError(
                        f"Draws at {self.size:,} points did not converge in {cap} iterations. Use "
                        "torchkernels.sample_paths, or raise gpytorch.settings.max_cg_iterations, "
                        "gpytorch.settings.cholesky_jitter or torchkernels.settings.memory_budget."
                    ) from None
                floor = min(most, floor * _JITTER_GROWTH**2)

    def _draws(self, noise: Tensor, cap: int) -> Tensor:
        pieces = self.normals.split(max(_LEAST_COLUMNS, _VECTOR_ENTRIES.get(noise.device.type, 0) // self.size), 1)
        if self.positions is None or not self.positions.any():
            if self.allowance < math.inf and self.wide.features() is None:
                return self._factorised(noise)
            solver = Iterative(self.given, noise, math.inf)
            return torch.cat([inverse_draws(solver, piece, tolerance(self.size)) for piece in pieces], 1)
        positions = self.positions[:, self.positions.any(0)]
        while True:
            each, can_widen = _iteration_seconds(self.wide, self.width, self.count), 2 * self.width <= self.widest
            self.allowance -= _building_seconds(self.wide, self.width)
            if self.allowance < _TYPICAL_ITERATIONS * each:
                return self._factorised(noise)
            worthwhile = max(_LEAST_ITERATIONS, 2 * _building_seconds(self.wide, 2 * self.width) / each)
            limit = int(min(cap, worthwhile if can_widen else cap, self.allowance / each))
            has_fallback = can_widen or self.allowance < math.inf
            try:
                whitening = self._whitening(positions, noise)
                return torch.cat([self._lanczos(whitening, noise, piece, limit, has_fallback) for piece in pieces], 1)
            except Unconverged as failure:
                if not has_fallback:
                    raise
                is_far = failure.needed > _PATIENCE and 4 * self.width <= self.widest
            del whitening
            if not can_widen:
                return self._factorised(noise)
            self.allowance, self.width = self.allowance - limit * each, self.width * (4 if is_far else 2)

    def _factorised(self, noise: Tensor) -> Tensor:
        try:
            factor = factorise(self.wide.to_dense(), noise, overwrite=True)
        except SolverError:
            raise Breakdown from None
        return torch.linalg.solve_triangular(factor.mT, self.normals, upper=True)

    def _whitening(self, positions: Tensor, noise: Tensor) -> Grouped:
        """U, for which U A Uᵀ is near the identity. It takes `width` numbers for each point."""
        own, index = self.width // BLOCKS_PER_WIDTH, block_neighbours(positions, self.width)
        no_factor, blocks = noise.new_empty(0, self.size), Neighbourhood(self.width - own, members=own, ridge=0.0)
        return cast(Grouped, vecchia(self.entries, no_factor, noise, index, blocks))

    def _lanczos(self, whitening: Grouped, noise: Tensor, normals: Tensor, limit: int, hasty: bool) -> Tensor:
        def whitened_product(matrix: ExactOperator, vectors: Tensor) -> Tensor:
            x = whitening.apply_transposed(vectors)
            return whitening.apply(torch.addcmul(matrix._matmul(x.to(matrix.dtype)), noise[:, None], x))

        def attempt(matrix: ExactOperator) -> Tensor:
            multiply, check = (partial(whitened_product, each) for each in (matrix, self.wide))
            is_safe = _SAFE_MARGIN * gain * torch.finfo(matrix.dtype).eps < allowed
            found = inverse_square_root(multiply, None if is_safe else check, normals, allowed, limit, hasty)
            return whitening.apply_transposed(found)

        # The whitening multiplies the rounding of each entry by about this.
        gain = self.wide._diagonal().max() * whitening.weights.norm() ** 2 / math.sqrt(self.size)
        allowed = tolerance(self.size)
        if self.given.dtype == torch.float32 and gain * torch.finfo(torch.float32).eps < allowed:
            with contextlib.suppress(Breakdown):
                return attempt(self.given)
        return attempt(self.wide)


def _with_entries(covariance: ExactOperator) -> ExactOperator:
    """With its stock parts of low rank, such as a variational posterior's, in a form whose entries are cheap."""
    if isinstance(covariance, SumOperator):
        return SumOperator(*map(_with_entries, covariance.linear_ops))
    features = covariance.features() if covariance.positions() is None else None
    return covariance if features is None else outer_product(features.rows * features.scales, features.columns)


def _halved(tensor: Tensor) -> Tensor:
    return (tensor + tensor.detach()) / 2 if tensor.requires_grad else tensor


def _one_sided(covariance: ExactOperator) -> Any:
    """The same matrix, with a derivative D for which D + Dᵀ is the true one.

    With x held fixed, the draw A x then moves as its law does. Half of the derivative would always do. But a point
    that moves only its own row gets the slope of the surface that was drawn, which varies far less.
    """
    if isinstance(covariance, SumOperator):
        return SumOperator(*map(_one_sided, covariance.linear_ops))
    if isinstance(covariance, KernelOperator) and covariance.symmetric and covariance.points[0].requires_grad:
        return covariance._like(_halved(covariance.parameters), covariance.points[0], covariance.points[0].detach())
    return covariance.representation_tree()(*map(_halved, covariance.representation()))

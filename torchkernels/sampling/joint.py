"""What Matheron's rule needs: the prior of the observations and the test points together, and a goal for its solve."""

from __future__ import annotations

import math
import operator as operators
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from linear_operator import operators as stock
from torch import Tensor

from ..operators.exact import EVERYTHING, ExactOperator, summands
from ..operators.posterior import PosteriorOperator
from ..solvers.accuracy import SOLVE_TOLERANCE, Goal
from ..solvers.costs import costs
from ..solvers.covariance import widened
from .iterated import TYPICAL_ERROR, expected_seconds

_SOLVE_ITERATIONS = 20  # What a solve by conjugate gradients typically takes.
_AGREEMENT = {torch.float32: 1e-5, torch.float64: 1e-9}  # How far two evaluations of an entry may differ, at worst.


class Joint(NamedTuple):
    covariance: ExactOperator
    """The observations come first."""
    noise: Tensor
    """The observations' independent noise, with any that the prior has of its own."""
    correlated: Sequence[ExactOperator]
    """The terms of their other noise."""

    def with_noise(self, test_noise: Tensor) -> ExactOperator:
        covariance, own = self.covariance.parts()
        noise = torch.cat([self.noise, own[..., self.noise.shape[-1] :] + test_noise], -1)
        return covariance + stock.DiagLinearOperator(noise)


def split_noise(prior: ExactOperator, observations: ExactOperator) -> Joint | None:
    """None unless the likelihood added terms of their own to the first rows and columns of `prior`."""
    (covariance, noise), latent = observations.parts(), prior.parts()[0]
    seen, correlated = slice(noise.shape[-1]), summands(covariance)[len(summands(latent)) :]
    agrees = _agree(covariance, [latent.block(seen, seen), *correlated])
    return Joint(prior, noise, correlated) if agrees else None


def joint_of(posterior: PosteriorOperator) -> Joint | None:
    """None if the posterior is not of the joint prior that it remembers, as when a model cuts blocks in its own way."""
    given, size = posterior.given, posterior.sides[0].size(-1)
    prior = given.joint.evaluate() if given.joint is not None and len(posterior.sides) == 1 else None
    if prior is None or prior.shape != (*posterior.batch_shape, *[size + posterior.size(-1)] * 2):
        return None
    seen, new = slice(size), slice(size, None)
    if not (_agree(posterior.prior, [prior.block(new, new)]) and _agree(posterior.sides[0], [prior.block(new, seen)])):
        return None
    observations = given.covariance if given.operator is None else given.operator
    return split_noise(prior, observations.expanded(posterior.batch_shape))


@torch.no_grad()
def _agree(whole: ExactOperator, parts: Sequence[ExactOperator]) -> bool:
    """Whether the first, the middle and the last row of `whole` are the sums of the parts'."""
    rows = torch.tensor([0, whole.size(-2) // 2, whole.size(-2) - 1], device=whole.device)
    expected, *found = (widened(part).block(rows, EVERYTHING).to_dense() for part in (whole, *parts))
    rounding = max(_AGREEMENT[part.dtype] for part in (whole, *parts))
    return bool((reduce(operators.add, found) - expected).abs().max() <= rounding * expected.abs().max())


def goal_for_draws(noise: Tensor, observed: Tensor) -> Goal:
    """A solve's residual, in units of the noise's standard deviation, bounds the draw's error in its own."""
    relative = float((noise.detach().amin(-1) / observed.detach().square().mean(-2).amax(-1)).min())
    residual = min(TYPICAL_ERROR, max(TYPICAL_ERROR * math.sqrt(relative), SOLVE_TOLERANCE[torch.float64]))
    return Goal(TYPICAL_ERROR, residual)


def may_be_quicker(posterior: PosteriorOperator, count: int, allowance: float) -> bool:
    """Whether Matheron's rule may beat forming the posterior's matrix, which takes a solve for each test point."""
    if allowance == math.inf:
        return True
    cross, cost = widened(posterior.sides[0]), costs(posterior.device)
    size, observed = cross.matrix_shape
    if posterior.given.solver.is_direct:
        solve = observed**2 * cost.large_flop
    else:
        solve = _SOLVE_ITERATIONS * (cost.vector_seconds(observed, 0, 1) + observed**2 * cost.column)
    forming = size * (solve + 2 * size * observed * cost.large_flop)
    prior = expected_seconds(widened(posterior.prior), count) * (1 + observed / size) ** 2
    return count * solve + min(prior, cost.cholesky_seconds(size + observed)) < allowance + forming

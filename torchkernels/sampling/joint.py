"""The prior of a posterior's observations and test points together, and the observations' noise."""

from __future__ import annotations

import operator as operators
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from linear_operator import operators as stock
from torch import Tensor

from ..operators.exact import EVERYTHING, ExactOperator, summands
from ..operators.posterior import PosteriorOperator
from ..solvers.covariance import widened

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

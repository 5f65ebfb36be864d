"""Turns standard normal numbers into draws from any covariance, by its structure and the quickest method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from linear_operator import settings as linear_settings
from torch import Tensor

from ..backends.elementwise import recording
from ..backends.pairwise import exact_matmul
from ..batching import as_columns
from ..operators.exact import ExactOperator, ForeignOperator, adopt, summands
from ..operators.hosted import hosted
from ..operators.kronecker import KroneckerOperator
from ..operators.posterior import PosteriorOperator
from ..operators.solved import factor_fits, is_always_factorised, is_iteration_asked_for
from ..operators.structured import Submatrix
from ..private import is_symbolic
from ..solvers import derivatives
from ..solvers.costs import costs
from ..solvers.covariance import widened
from ..solvers.kronecker import kronecker_product
from .iterated import expected_seconds, iterated
from .joint import Joint, goal_for_draws, joint_of, may_be_quicker
from .normals import reseeded, shared, white
from .structure import is_cut_from_whole, is_drawn_in_parts, unscaled

_JITTER_PER_NOISE = 1e-2  # Jitter that reaches the observations changes no posterior variance by more than this share.


@dataclass(frozen=True)
class Request:
    dtype: torch.dtype
    """The model's, which sets how much jitter GPyTorch would add."""
    jitter: float
    prefers_factor: bool
    cancels: bool = False
    """Whether most of the draw will be subtracted, so that it needs float64's digits."""


def rsample(distribution: Any, sample_shape: Sequence[int] = (), base_samples: Tensor | None = None) -> Tensor:
    """`MultivariateNormal.rsample`."""
    mean, covariance = distribution.loc, distribution.lazy_covariance_matrix
    shape = (*distribution.batch_shape, covariance.size(-1))
    if base_samples is None:
        normals = torch.randn(*shape, math.prod(sample_shape), dtype=covariance.dtype, device=covariance.device)
    elif base_samples.shape[-len(shape) :] == shape:
        sample_shape = base_samples.shape[: -len(shape)]
        normals = base_samples.reshape(math.prod(sample_shape), *shape).movedim(0, -1)
    else:
        raise RuntimeError(f"base_samples must end in the shape {shape}, and has {tuple(base_samples.shape)}.")
    draws = draw(covariance, normals, repeatable=base_samples is not None).movedim(-1, 0) + mean
    return draws.contiguous().view(*sample_shape, *shape)


def draw(covariance: LinearOperator, normals: Tensor, repeatable: bool = False) -> Tensor:
    """Columns with this covariance, from `normals` (..., n, count) that broadcast against its batch.

    `repeatable` says that the numbers are the caller's, who may use them again with nearby points. A Cholesky factor
    then serves wherever it fits, since the other roots jump as the points move.
    """
    operator = adopt(covariance)
    return hosted(operator.device, _as_asked, operator, normals, repeatable)


def _as_asked(operator: ExactOperator, normals: Tensor, repeatable: bool) -> Tensor:
    jitter = linear_settings.cholesky_jitter.value(torch.float64)
    request = Request(
        operator.dtype, jitter, repeatable or linear_settings.fast_computations.covar_root_decomposition.off()
    )
    if not normals.numel():
        return normals
    if not (repeatable or is_symbolic(normals)):
        normals = shared(normals)
    if is_symbolic(normals) or recording(normals) or is_always_factorised(operator):
        return operator.root_decomposition().root.matmul(normals.to(operator.dtype))
    columns, restore = as_columns(normals.double(), operator.batch_shape)
    found = _draw(operator, columns.reshape(*operator.shape[:-1], -1), request)
    return restore(found.reshape(columns.shape)).to(operator.dtype)


def _allowance(operator: ExactOperator, count: int, request: Request) -> float:
    """The seconds that factorising one member would take: 0 if that is asked for, and infinite if it is ruled out."""
    size, cost = operator.size(-1), costs(operator.device)
    if is_always_factorised(operator) or size == 1:
        return 0.0
    if is_iteration_asked_for() or not factor_fits(operator):
        return math.inf
    return 0.0 if request.prefers_factor else cost.cholesky_seconds(size) + size**2 * count * cost.flop


def _draw(operator: ExactOperator, normals: Tensor, request: Request) -> Tensor:
    """`normals` and the result are float64, and have the operator's batch shape."""
    if isinstance(operator, ForeignOperator) and isinstance(operator.inner, stock.DiagLinearOperator):
        return white(operator._diagonal(), normals)
    if (scaled := unscaled(operator)) is not None:
        return scaled[1].unsqueeze(-1) * _draw(scaled[0], normals, request)
    allowance, (covariance, noise) = _allowance(operator, normals.shape[-1], request), operator.parts()
    if not allowance:
        return _factorised(operator, normals, request)
    if (tasks := covariance.independent_tasks()) is not None:
        count = tasks.size(-3)
        if operator is not covariance:
            tasks = tasks + stock.DiagLinearOperator(noise.unflatten(-1, (-1, count)).mT)
        by_task = normals.unflatten(-2, (-1, count)).transpose(-3, -2)
        return _draw(tasks, by_task, request).transpose(-3, -2).flatten(-3, -2)
    if isinstance(covariance, PosteriorOperator):
        return _posterior(operator, normals, request, allowance)
    if isinstance(operator, KroneckerOperator):
        return _kronecker(operator, normals, request)
    if isinstance(operator, Submatrix) and is_cut_from_whole(operator):
        size = operator.whole.size(-1)
        if size != operator.size(-1) or len(operator.rows.unique()) < size:
            return _draw(operator.whole, reseeded(normals, [size])[0], request)[..., operator.rows, :]
        return _draw(operator.whole, normals[..., operator.rows.argsort(), :], request)[..., operator.rows, :]
    if is_drawn_in_parts(operator, allowance < math.inf):
        parts = summands(covariance)
        request = replace(request, jitter=request.jitter / len(parts))
        for_noise, *others = reseeded(normals, [operator.size(-1)] * (len(parts) + 1))
        return sum(map(partial(_draw, request=request), parts, others), white(noise, for_noise))
    if operator.batch_shape:
        return torch.stack([_draw(part, own, request) for part, own in zip(operator.members(0), normals, strict=True)])
    if operator.can_iterate() and expected_seconds(covariance, normals.shape[-1]) < allowance:
        operator.check_definite()
        return iterated(covariance, noise, normals, request.jitter, request.dtype)
    return _factorised(operator, normals, request)


def _factorised(operator: ExactOperator, normals: Tensor, request: Request) -> Tensor:
    if request.cancels:
        return operator.jittered_factor(torch.float64, request.dtype) @ normals
    # The operator keeps this one for later draws.
    return exact_matmul(operator.cholesky().to_dense(), normals.to(operator.dtype)).double()


def _kronecker(operator: KroneckerOperator, normals: Tensor, request: Request) -> Tensor:
    """Independent draws from the largest factor, mixed by the Cholesky factors of the others."""
    factors, sizes = list(operator.linear_ops), [factor.size(-1) for factor in operator.linear_ops]
    largest = sizes.index(max(sizes))
    others = [factor for place, factor in enumerate(factors) if place != largest]
    # They multiply its jitter.
    variance = math.prod(float(factor._diagonal().detach().max()) for factor in others)
    own = replace(request, jitter=request.jitter / max(1.0, variance))

    def first(place: int, vectors: Tensor) -> Tensor:
        return _draw(factors[place], vectors, own) if place == largest else vectors

    def second(place: int, vectors: Tensor) -> Tensor:
        return vectors if place == largest else _factorised(factors[place], vectors, request)

    for step in (first, second):
        normals = kronecker_product([partial(step, place) for place in range(len(sizes))], sizes, normals)
    return normals


def _posterior(operator: ExactOperator, normals: Tensor, request: Request, allowance: float) -> Tensor:
    """Matheron's rule: a joint draw of the observations and the test points, less what the former predict."""
    posterior, noise = operator.parts()
    assert isinstance(posterior, PosteriorOperator)
    joint = joint_of(posterior) if may_be_quicker(posterior, normals.shape[-1], allowance) else None
    if joint is None:
        return _factorised(operator, normals, request)
    sizes = [joint.covariance.size(-1)] + [joint.noise.shape[-1]] * len(joint.correlated)
    for_joint, *others = reseeded(normals, sizes)
    least = float(joint.noise.detach().where(joint.noise > 0, math.inf).min())
    request = replace(request, jitter=min(request.jitter, _JITTER_PER_NOISE * least), cancels=True)
    observed, latent = _draw(joint.with_noise(noise), for_joint, request).split(
        [joint.noise.shape[-1], operator.size(-1)], -2
    )
    observed = sum(map(partial(_draw, request=request), joint.correlated, others), observed)
    given = posterior.given
    weights = derivatives.solve(given.solver, given.operator, observed, goal_for_draws(joint.noise, observed))
    return latent - widened(posterior.sides[0]) @ weights


def observation_noise(joint: Joint, count: int) -> Tensor:
    """(..., n, count) draws of the noise alone."""
    shape = (*joint.noise.shape, count)
    own = white(joint.noise, shared(torch.randn(shape, dtype=torch.float64, device=joint.noise.device)))
    return sum((draw(part, torch.randn_like(own)) for part in joint.correlated), own)

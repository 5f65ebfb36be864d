"""Turns standard normal numbers into draws from any covariance, by its structure and the quickest method."""

from __future__ import annotations

import hashlib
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

from .. import settings
from ..backends.elementwise import recording
from ..backends.pairwise import exact_matmul
from ..batching import as_columns
from ..operators.exact import ExactOperator, ForeignOperator, NoisyOperator, adopt, summands
from ..operators.hosted import hosted
from ..operators.kernel import KernelOperator
from ..operators.kronecker import KroneckerOperator
from ..operators.posterior import PosteriorOperator
from ..operators.solved import factor_fits, is_always_factorised, is_iteration_asked_for
from ..operators.structured import Submatrix
from ..private import is_symbolic
from ..solvers import derivatives
from ..solvers.accuracy import SOLVE_TOLERANCE, Goal
from ..solvers.costs import costs
from ..solvers.covariance import widened
from ..solvers.kronecker import kronecker_product
from .iterated import TYPICAL_ERROR, expected_seconds, iterated
from .joint import Joint, joint_of

_JITTER_PER_NOISE = 1e-2  # Jitter that reaches the observations changes no posterior variance by more than this share.
_SOLVE_ITERATIONS = 20  # What a solve by conjugate gradients typically takes.
_MAX_DISCARDED = 4  # A part of a structure is cut from draws of the whole, unless that is this many times as large.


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

    `repeatable` says that the caller may use the numbers again with nearby points. A Cholesky factor then serves
    wherever it fits, since the other roots jump as the points move.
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
    if is_symbolic(normals) or recording(normals) or is_always_factorised(operator):
        return operator.root_decomposition().root.matmul(normals.to(operator.dtype))
    if (group := settings.process_group.value()) is not None:
        normals = normals.clone(memory_format=torch.contiguous_format)
        torch.distributed.broadcast(normals, group_src=0, group=group)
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
        return _white(operator._diagonal(), normals)
    if (scaled := _unscaled(operator)) is not None:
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
    if isinstance(operator, Submatrix) and _is_cut_from_whole(operator):
        size = operator.whole.size(-1)
        if size != operator.size(-1) or len(operator.rows.unique()) < size:
            return _draw(operator.whole, _reseeded(normals, [size])[0], request)[..., operator.rows, :]
        return _draw(operator.whole, normals[..., operator.rows.argsort(), :], request)[..., operator.rows, :]
    if _is_drawn_in_parts(operator, allowance):
        parts = summands(covariance)
        request = replace(request, jitter=request.jitter / len(parts))
        for_noise, *others = _reseeded(normals, [operator.size(-1)] * (len(parts) + 1))
        return sum(map(partial(_draw, request=request), parts, others), _white(noise, for_noise))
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


def _white(variances: Tensor, normals: Tensor) -> Tensor:
    # The root has no derivative at 0.
    return (variances.double().where(variances != 0, 1).sqrt() * (variances != 0)).unsqueeze(-1) * normals


def _reseeded(normals: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Normal numbers with these `sizes` of rows, where `normals` has too few. Each of its columns seeds one of theirs.

    A column of zeros still gives zeros, and its negative their negatives.
    """
    columns = normals.mT.flatten(0, -2)
    signs = columns.sum(-1, keepdim=True).sign()
    signs = signs.where(signs != 0, columns.any(-1, keepdim=True))
    found, generator = columns.new_empty(len(columns), sum(sizes)), torch.Generator(columns.device)
    for column, numbers in zip((columns * signs + 0).cpu().numpy(), found, strict=True):
        numbers.normal_(generator=generator.manual_seed(int.from_bytes(hashlib.sha256(column.tobytes()).digest()[:7])))
    return (found * signs).view(*normals.shape[:-2], normals.shape[-1], -1).mT.split(list(sizes), -2)


def _unscaled(operator: ExactOperator) -> tuple[ExactOperator, Tensor] | None:
    """C and s, if `operator` is diag(s) C diag(s), as BoTorch makes of a standardised posterior."""
    inner = operator.inner if isinstance(operator, ForeignOperator) else None
    if isinstance(inner, stock.ConstantMulLinearOperator):
        scale = inner.expanded_constant[..., 0].double()
        return (adopt(inner.base_linear_op), scale.sqrt()) if (scale > 0).all() else None
    factors = _factors(inner)
    if len(factors) != 3 or not all(isinstance(side, stock.DiagLinearOperator) for side in factors[::2]):
        return None
    left, right = (side._diagonal() for side in factors[::2])
    return (adopt(factors[1]), left.double()) if torch.equal(left, right) else None


def _factors(operator: LinearOperator | None) -> list[LinearOperator]:
    if isinstance(operator, stock.MatmulLinearOperator):
        return _factors(operator.left_linear_op) + _factors(operator.right_linear_op)
    return [operator]


def _is_cut_from_whole(operator: Submatrix) -> bool:
    worthwhile = operator.whole.size(-1) <= _MAX_DISCARDED * operator.size(-1) or not operator.can_iterate()
    return worthwhile and operator.whole.is_square and torch.equal(operator.rows, operator.columns)


def _is_drawn_in_parts(operator: ExactOperator, allowance: float) -> bool:
    """Whether it is a sum of covariances, some of which have a structure that products with the whole would lose."""
    parts = summands(operator.parts()[0])
    if len(parts) == 1 and not isinstance(operator, NoisyOperator):
        return False
    structured = [
        isinstance(part, KroneckerOperator) or (isinstance(part, Submatrix) and _is_cut_from_whole(part))
        for part in parts
    ]
    if operator.can_iterate():
        return all(structured)
    return (allowance == math.inf or len(parts) == 1) and all(map(_is_covariance, parts))


def _is_covariance(part: ExactOperator) -> bool:
    """Whether this term of a sum is one itself, unlike a cross-covariance or a term that is subtracted."""
    if (scaled := _unscaled(part)) is not None:
        return _is_covariance(scaled[0])
    if isinstance(part, PosteriorOperator):
        return len(part.sides) == 1
    if isinstance(part, Submatrix):
        return _is_cut_from_whole(part)
    symmetric = isinstance(part, KernelOperator) and part.symmetric
    return symmetric or isinstance(part, KroneckerOperator | NoisyOperator) or part.independent_tasks() is not None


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
    joint = joint_of(posterior) if _may_be_quicker(posterior, normals.shape[-1], allowance) else None
    if joint is None:
        return _factorised(operator, normals, request)
    sizes = [joint.covariance.size(-1)] + [joint.noise.shape[-1]] * len(joint.correlated)
    for_joint, *others = _reseeded(normals, sizes)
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
    white = _white(joint.noise, torch.randn(shape, dtype=torch.float64, device=joint.noise.device))
    return sum((draw(part, torch.randn_like(white)) for part in joint.correlated), white)


def goal_for_draws(noise: Tensor, observed: Tensor) -> Goal:
    """A solve's residual, in units of the noise's standard deviation, bounds the draw's error in its own."""
    relative = float((noise.detach().amin(-1) / observed.detach().square().mean(-2).amax(-1)).min())
    residual = min(TYPICAL_ERROR, max(TYPICAL_ERROR * math.sqrt(relative), SOLVE_TOLERANCE[torch.float64]))
    return Goal(TYPICAL_ERROR, residual)


def _may_be_quicker(posterior: PosteriorOperator, count: int, allowance: float) -> bool:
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

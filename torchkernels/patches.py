"""Wraps the upstream methods at which a right answer has no hook.

They are wrapped when the first of our kernels is made. Each calls the original unless one of our kernels takes part.
tests/test_patches.py fails when upstream changes any of them.
"""

import contextlib
from typing import Any

import gpytorch
import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from . import likelihood
from .errors import SolverError
from .installation import ON_INSTALL, Method, wrapping
from .kernels.base import Kernel
from .kernels.lazy import LazyKernelMatrix
from .kernels.namesakes import as_ours
from .kernels.result import ForwardResult
from .operators.exact import ExactOperator, NoisyOperator, adopt
from .operators.formed import FormedOperator
from .operators.hosted import to_host
from .operators.posterior import PosteriorOperator
from .operators.solved import is_always_factorised
from .prediction.freshness import fresh_caches
from .prediction.grids import one_grid
from .prediction.strategy import brings_strategy, note_prior, noting_priors
from .private import is_symbolic
from .sampling.botorch import guard_pathwise_sampling
from .sampling.draws import rsample
from .solvers import plan

ON_INSTALL.append(guard_pathwise_sampling)


def _has_our_kernel(module: Any, skipped: Any = ()) -> bool:
    if module is None or isinstance(module, skipped):
        return False
    return isinstance(module, Kernel) or any(_has_our_kernel(child, skipped) for child in module._modules.values())


def _has_our_operator(operator: Any) -> bool:
    if isinstance(operator, ExactOperator | LazyKernelMatrix | ForwardResult):
        return True
    return isinstance(operator, LinearOperator) and any(map(_has_our_operator, operator._args))


def _is_ours(distribution: Any) -> bool:
    lazy = isinstance(distribution, MultivariateNormal) and distribution.islazy
    return lazy and _has_our_operator(distribution.lazy_covariance_matrix)


def _predicts(model: Any, *_: Any, **__: Any) -> bool:
    has_data = getattr(model, "train_inputs", ()) is not None and getattr(model, "train_targets", ()) is not None
    return not model.training and has_data and settings.prior_mode.off() and _has_our_kernel(model)


# SGPR is an approximation with a direct solver of its own.
@wrapping(
    gpytorch.kernels.Kernel,
    "__call__",
    lambda kernel, *_, **__: _has_our_kernel(kernel, gpytorch.kernels.InducingPointKernel),
)
def _call_kernel(original: Method, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """A stock kernel around ours gives our lazy matrix: its own would take rank-100 roots, and solve loosely."""
    lazily = settings.lazily_evaluate_kernels.on()
    with settings.lazily_evaluate_kernels(True):
        found = original(kernel, *args, **kwargs)
    if type(found) is not LazyEvaluatedKernelTensor:
        return found
    matrix = LazyKernelMatrix(found.x1, found.x2, as_ours(kernel), found.last_dim_is_batch, **found.params)
    return matrix if lazily else matrix.evaluate_kernel()


@wrapping(LinearOperator, "_mul_matrix", lambda a, other: _has_our_operator(a) or _has_our_operator(other))
def _multiply(_: Method, operator: LinearOperator, other: LinearOperator) -> LinearOperator:
    """The stock product of two operators is one of rank-100 roots."""
    return adopt(operator)._mul_matrix(other)


@wrapping(DiagLinearOperator, "matmul", lambda _, other: isinstance(other, PosteriorOperator) and other.is_slight())
def _scale_rows(original: Method, diagonal: DiagLinearOperator, other: LinearOperator) -> LinearOperator:
    """BoTorch's outcome transform scales every posterior. Forming a small one is quicker than two lazy products."""
    # A caller who reads only the mean is not to be refused for the variances.
    with contextlib.suppress(SolverError):
        return FormedOperator(original(diagonal, other.to_dense()))
    return original(diagonal, other)


@wrapping(LinearOperator, "solve", lambda operator, *_, **__: _has_our_operator(operator))
def _solve(_: Method, operator: LinearOperator, *args: Any, **kwargs: Any) -> Tensor:
    """BoTorch's structured models put stock operators around ours, and solve with them directly."""
    return adopt(operator).solve(*args, **kwargs)


@wrapping(gpytorch.models.GP, "__call__", lambda model, *_, **__: isinstance(model, gpytorch.models.ExactGP))
def _call_prior(original: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Every prior of an ExactGP passes here, before noise is added to it or blocks are cut from it."""
    prior = original(model, *args, **kwargs)
    if not isinstance(prior, MultivariateNormal) or not (_is_ours(prior) or _has_our_kernel(model)):
        return prior
    covariance = prior.lazy_covariance_matrix
    stays = isinstance(covariance, LazyKernelMatrix) and not likelihood.is_by_task(prior)
    prior = prior if stays or brings_strategy(covariance) else likelihood.adopted(prior)
    note_prior(prior.lazy_covariance_matrix)
    return prior


@wrapping(gpytorch.models.ExactGP, "__call__", _predicts)
def _predict_exactly(original: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """GPyTorch keeps its caches until `train` is called, and chooses the strategy by the outermost kernel."""
    plan.release(model)
    modules = list(model.modules())
    with one_grid(model, modules, args, kwargs), fresh_caches(model, modules, kwargs), noting_priors():
        return original(model, *args, **kwargs)


@wrapping(gpytorch.models.ApproximateGP, "__call__", _predicts)
def _predict_variationally(original: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A variational strategy keeps its Cholesky factor likewise."""
    with fresh_caches(model, list(model.modules()), {}):
        return original(model, *args, **kwargs)


def _is_large(distribution: Any, *_: Any, **__: Any) -> bool:
    return _is_ours(distribution) and not is_always_factorised(distribution.lazy_covariance_matrix)


@wrapping(MultivariateNormal, "rsample", _is_large)
def _rsample(_: Method, distribution: MultivariateNormal, *args: Any, **kwargs: Any) -> Tensor:
    """The original needs a root as an operator, and takes one of rank 100 for a stock operator around ours."""
    return rsample(distribution, *args, **kwargs)


@wrapping(MultivariateNormal, "log_prob", lambda distribution, value: _is_ours(distribution))
def _log_prob(original: Method, distribution: MultivariateNormal, value: Tensor) -> Tensor:
    """Under BoTorch's settings the original forms the matrix at any size. Without noise, that brings the jitter."""
    if settings.fast_computations.log_prob.off() and not isinstance(
        to_host(adopt(distribution.lazy_covariance_matrix)), NoisyOperator
    ):
        return original(distribution, value)
    return likelihood.log_prob(distribution, value)


@wrapping(
    gpytorch.mlls.ExactMarginalLogLikelihood, "forward", lambda _, function_dist, *__, **___: _is_ours(function_dist)
)
def _loss(original: Method, mll: Any, function_dist: Any, target: Tensor, *params: Any, **kwargs: Any) -> Any:
    """Only here is it known which model a density belongs to. The original also refuses "fill"."""
    with plan.planned(mll.model):
        if settings.observation_nan_policy.value() == "ignore":
            density = original(mll, function_dist, target, *params, **kwargs)
        else:
            output = likelihood.adopted(mll.likelihood(function_dist, *params, **kwargs))
            flat = torch.flatten(target, -len(output.event_shape))
            density = likelihood.log_prob(output, flat, likelihood.missing_entries(flat))
            density = mll._add_other_terms(density, params) / output.event_shape.numel()
    if not is_symbolic():
        plan.record(mll.model, density)
    return density

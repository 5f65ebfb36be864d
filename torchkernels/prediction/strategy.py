"""ExactGP's strategy: accurate with or without `fast_pred_var`, and with no variance until it is read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import methodcaller
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, ZeroLinearOperator
from torch import Tensor

from ..batching import common_shape
from ..likelihood import adopted, missing_entries
from ..operators.eager import eager
from ..operators.exact import ExactOperator, ForeignOperator, adopt
from ..operators.hosted import hosted, to_host
from ..operators.kernel import KernelOperator, outer_product
from ..operators.posterior import Conditioning, JointPrior, PosteriorOperator
from ..private import as_constants, is_symbolic, rejoined
from ..solvers import derivatives
from ..solvers.accuracy import Goal
from ..solvers.choice import Purpose, choose
from ..solvers.covariance import widened
from .observations import Observations

_SHARED_BLOCK_ENTRIES = 2**20  # A test × train matrix this small is evaluated once, for the mean and the variance.
_FEW_POINTS = 16  # Acquisition functions ask for about this many jointly, and the call's overhead then dominates.

_priors: ContextVar[list[LinearOperator]] = ContextVar("priors")


@contextmanager
def noting_priors() -> Iterator[None]:
    """For one prediction. Draws need the model's joint prior, of which ExactGP hands a strategy only two blocks."""
    token = _priors.set([])
    try:
        yield
    finally:
        _priors.reset(token)


def note_prior(covariance: LinearOperator) -> None:
    _priors.get([]).append(covariance)


def prediction_strategy(
    train_inputs: Any, train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Any
) -> ExactPredictionStrategy:
    return ExactPredictionStrategy(train_inputs, adopted(train_prior_dist), train_labels, likelihood)


def brings_strategy(covariance: Any) -> bool:
    """Whether its kernel is an approximation with algebra of its own, as SGPR is, or has a user's strategy."""
    if not isinstance(covariance, LazyEvaluatedKernelTensor):
        return False
    kernel = covariance.kernel
    while type(kernel) is gpytorch.kernels.ScaleKernel:
        kernel = kernel.base_kernel
    owner = type(kernel).prediction_strategy.__module__.partition(".")[0]
    return isinstance(kernel, gpytorch.kernels.InducingPointKernel) or owner not in ("gpytorch", "torchkernels")


def tracks_training_data() -> bool:
    return gpytorch.settings.detach_test_caches.off() and torch.is_grad_enabled()


def _formed(prior: ExactOperator, cross: ExactOperator) -> tuple[ExactOperator, ExactOperator]:
    """`cross` as a float64 matrix. For a few points, one evaluation of the kernel gives `prior` with it."""
    kernels = isinstance(prior, KernelOperator) and isinstance(cross, KernelOperator)
    if kernels and prior.parameters is cross.parameters and prior.size(-1) <= _FEW_POINTS and not is_symbolic():
        joint = cross.with_columns(rejoined(cross.points[-1], prior.points[-1]))
        left, right = widened(joint).to_dense().split([cross.size(-1), prior.size(-1)], -1)
        return ForeignOperator(DenseLinearOperator(right), prior.dtype), adopt(left)
    return prior, adopt(widened(cross).to_dense())


class ExactPredictionStrategy(DefaultPredictionStrategy):
    observations: Observations | None = None
    """May be handed on from an earlier strategy, and is kept as far as it still holds."""
    _policy: str | None = None

    def _residuals(self) -> Tensor:
        return to_host(self.train_labels - self.train_prior_dist.loc).unsqueeze(-1)

    def _covariance(self) -> ExactOperator:
        return to_host(adopt(self.lik_train_train_covar))

    def _current(self) -> Observations:
        policy = gpytorch.settings.observation_nan_policy.value()
        if self.observations is None or policy != self._policy:
            covariance = self._covariance()
            with as_constants(self.train_labels, self.train_prior_dist.loc, *covariance.representation()):
                missing = missing_entries(to_host(self.train_labels))
                if self.observations is None or not self.observations.are_of(covariance, missing):
                    self.observations = Observations(covariance, missing)
                self.observations.set_residuals(self._residuals())
            self._policy = policy
        return self.observations

    @eager
    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        prior = adopt(test_test_covar)
        mean, covariance = hosted(prior.device, self._posterior, test_mean, prior, adopt(test_train_covar))
        if gpytorch.settings.skip_posterior_variances.on():
            covariance = ZeroLinearOperator(*prior.shape, dtype=prior.dtype, device=prior.device)
        return mean, covariance

    def _posterior(
        self, test_mean: Tensor, prior: ExactOperator, cross: ExactOperator
    ) -> tuple[Tensor, LinearOperator]:
        mean, covariance = self._by_features(prior, cross) or self._by_observations(prior, cross)
        return (mean.squeeze(-1) + test_mean).to(prior.dtype), covariance

    def _by_features(self, prior: ExactOperator, cross: ExactOperator) -> tuple[Tensor, LinearOperator] | None:
        observations = self._current()
        posterior = observations.feature_posterior
        if posterior is None or (features := prior.features()) is None:
            return None
        if features.scales.shape[-1] != posterior.weights.shape[-2] or cross.features() is None:
            return None
        if tracks_training_data():
            solver = choose(self._covariance(), Purpose.SOLVING, observations.missing)
            posterior = solver.feature_posterior(self._residuals()) or posterior
        left, right = features.rows @ posterior.left, features.columns @ posterior.right
        return features.rows @ posterior.weights, outer_product(left, right, prior.dtype)

    def _by_observations(self, prior: ExactOperator, cross: ExactOperator) -> tuple[Tensor, LinearOperator]:
        observations, goal = self._current(), Goal.for_solve(prior.dtype)
        tracked = self._covariance() if tracks_training_data() else None
        if tracked is None:
            weights = observations.weights(goal)
        else:
            weights = derivatives.solve(observations.solver, tracked, self._residuals(), goal)
            observations.require_resolved(weights)
        # The weights are large and cancel, so their product needs float64 even when the model does not.
        prior, cross = (
            _formed(prior, cross) if cross.shape.numel() <= _SHARED_BLOCK_ENTRIES else (prior, widened(cross))
        )
        batch_shape = common_shape(prior.batch_shape, observations.solver.batch_shape)
        priors = _priors.get([])
        given = Conditioning(
            observations.solver,
            tracked,
            gpytorch.settings.cg_tolerance.value(),
            observations.covariance,
            observations.missing,
            JointPrior(priors[-1], (methodcaller("expanded", batch_shape),)) if priors else None,
        )
        return cross @ weights, PosteriorOperator(prior.expanded(batch_shape), cross.expanded(batch_shape), given=given)

    def get_fantasy_strategy(
        self,
        inputs: Any,
        targets: Tensor,
        full_inputs: Any,
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> ExactPredictionStrategy:
        """Fantasies at the same points share one covariance, and so one factorisation."""
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        return type(self)(full_inputs, adopted(full_output), full_targets, likelihood)

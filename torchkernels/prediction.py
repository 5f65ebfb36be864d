"""ExactGP's predictions: accurate with or without `fast_pred_var`, and with no variance until it is read."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from gpytorch import settings as gpytorch_settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import ZeroLinearOperator
from torch import Tensor

from .batching import common_shape
from .operators.eager import eager
from .operators.exact import ExactOperator, differentiable_solve
from .operators.kernel import outer_product
from .operators.posterior import Conditioning, PosteriorOperator
from .solvers.signal import widened

_SHARED_BLOCK_ENTRIES = 2**20  # A test × train matrix this small is evaluated once, for the mean and the variance.


def prediction_strategy(
    train_inputs: Any, train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Any
) -> DefaultPredictionStrategy:
    """Ours, unless the covariance turns out to be a stock operator with its own structure."""
    covariance = train_prior_dist.lazy_covariance_matrix.evaluate_kernel()
    strategy = ExactPredictionStrategy if isinstance(covariance, ExactOperator) else DefaultPredictionStrategy
    return strategy(train_inputs, _with_covariance(train_prior_dist, covariance), train_labels, likelihood)


def _with_covariance(distribution: MultivariateNormal, covariance: LinearOperator) -> MultivariateNormal:
    return type(distribution)(distribution.mean, covariance)


class _Cache:
    """What all predictions from the same observations share."""

    def __init__(self, covariance: ExactOperator, residuals: Tensor, observed: Tensor | None) -> None:
        if observed is not None:
            covariance, residuals = _observed_part(covariance, observed), residuals[..., observed]
        self.covariance, self.residuals, self.observed = covariance, residuals.unsqueeze(-1), observed
        covariance.check_definite()
        self.system = covariance.system()
        self.weights: tuple[float, Tensor] | None = None

    @cached_property
    def constant_covariance(self) -> LinearOperator:
        return self.covariance.detach()


def _observed_part(covariance: ExactOperator, observed: Tensor) -> ExactOperator:
    return covariance._getitem(observed, observed, *[slice(None)] * len(covariance.batch_shape))


class ExactPredictionStrategy(DefaultPredictionStrategy):
    @cached_property
    def _caches(self) -> dict[str, _Cache]:
        return {}

    def _cache(self) -> _Cache:
        policy = gpytorch_settings.observation_nan_policy.value()
        if policy not in self._caches:
            residuals, observed = self.train_labels - self.train_prior_dist.loc, None
            if policy != "ignore" and residuals.isnan().any():
                observed = (~residuals.isnan().reshape(-1, residuals.shape[-1]).any(0)).nonzero().squeeze(-1)
            self._caches[policy] = _Cache(self.lik_train_train_covar, residuals, observed)
        return self._caches[policy]

    @eager
    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        cache, tolerance = self._cache(), gpytorch_settings.cg_tolerance.value()
        tracked = gpytorch_settings.detach_test_caches.off()
        given = Conditioning(cache.covariance if tracked else cache.constant_covariance, cache.system, tolerance)
        if tracked:
            weights = differentiable_solve(cache.covariance, cache.system, cache.residuals, tolerance)
        else:
            if cache.weights is None or cache.weights[0] > tolerance:
                cache.weights = tolerance, cache.system.solve(cache.residuals.detach(), tolerance)
            weights = cache.weights[1]

        prior, cross = to_linear_operator(test_test_covar), to_linear_operator(test_train_covar)
        if cache.observed is not None:
            cross = cross[..., cache.observed]
        # The weights are large and cancel, so this product needs float64 even when the model does not.
        cross = widened(cross)
        matrix = cross.to_dense() if cross.shape.numel() <= _SHARED_BLOCK_ENTRIES else cross
        cross = to_linear_operator(matrix)
        mean = ((matrix @ weights).squeeze(-1) + test_mean).to(prior.dtype)
        if gpytorch_settings.skip_posterior_variances.on():
            return mean, ZeroLinearOperator(*prior.shape, dtype=prior.dtype, device=prior.device)
        if cache.system.woodbury and not tracked and (factors := prior.low_rank()):
            return mean, outer_product(factors[0] @ cache.system.woodbury.posterior_scales(), factors[0], prior.dtype)
        batch_shape = common_shape(prior.batch_shape, cache.covariance.batch_shape)
        prior, cross = (
            part if part.batch_shape == batch_shape else part._expand_batch(batch_shape) for part in (prior, cross)
        )
        return mean, PosteriorOperator(prior, cross, given=given)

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
        prior = _with_covariance(full_output, full_output.lazy_covariance_matrix.evaluate_kernel())
        return type(self)(full_inputs, prior, full_targets, self.likelihood.get_fantasy_likelihood(**kwargs))

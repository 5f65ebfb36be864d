"""SGPR's predictions, which need only the test points' covariances with the inducing points."""

from linear_operator import LinearOperator
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..operators.exact import ExactOperator, NoisyOperator
from ..operators.inducing import InducedOperator
from ..solvers.inducing import Inducing
from .strategy import ExactPredictionStrategy, tracks_training_data


class InducingStrategy(ExactPredictionStrategy):
    def _by_features(self, prior: ExactOperator, cross: ExactOperator) -> tuple[Tensor, LinearOperator] | None:
        observations, (induced, correction) = self._current(), prior.parts()
        solver, posterior = observations.solver, observations.feature_posterior
        if not (isinstance(induced, InducedOperator) and isinstance(getattr(solver, "inner", solver), Inducing)):
            return None
        if tracks_training_data():
            solver = self._covariance().own_solver(observations.missing)
            posterior = solver.feature_posterior(self._residuals())
        assert posterior is not None
        root = getattr(solver, "inner", solver).posterior_root  # type: ignore[union-attr]
        covariance = InducedOperator(root, *induced.sides, dtype=prior.dtype)
        if isinstance(prior, NoisyOperator):
            covariance = covariance + DiagLinearOperator(correction.expand(covariance.shape[:-1]))
        return induced.sides[0] @ posterior.weights, covariance

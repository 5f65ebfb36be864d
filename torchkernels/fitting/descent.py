"""Methods that need only gradients, for parameters that are too many for a matrix of curvatures."""

from typing import Any

import numpy as np
import torch

from .coordinates import Array
from .objective import Evaluation
from .search import Search

MAX_EVALUATIONS = 1000
_TOLERANCE = 5e-3  # In nats a point, over the following number of evaluations. A network gains a little for ever.
_WINDOW = 25
_ROUNDING = 1e-5  # In nats a point. A loss that differs by more between two evaluations is random.
_LEARNING_RATE = 0.02  # Between what GPyTorch's examples use for networks, 0.01, and for hyperparameters, 0.1.


class _Done(Exception):
    pass


def descend(search: Search, at: Evaluation) -> str | None:
    """Gives the cause if it does not converge."""
    # A line search cannot work where the loss is random, as under dropout.
    is_random = abs(search.evaluate(at.point).loss - at.loss).max() > _ROUNDING
    converged = (_adam if is_random else _quasi_newton)(search, at)
    return None if converged else f"the loss was still falling after {MAX_EVALUATIONS} evaluations"


def _quasi_newton(search: Search, at: Evaluation) -> bool:
    from scipy.optimize import Bounds, minimize  # Importing it takes longer than a small fit.

    lowest: list[float] = []

    def loss_and_gradient(point: Array) -> tuple[float, Array]:
        if len(lowest) >= MAX_EVALUATIONS or (len(lowest) > _WINDOW and lowest[-_WINDOW] - lowest[-1] < _TOLERANCE):
            raise _Done
        found = search.attempt(point[None].copy())
        lowest.append(search.loss[0])
        if found is None or found.loss[0] == np.inf:
            return at.loss[0] + 1, np.zeros_like(point)
        return found.loss[0], found.gradient[0]

    bounds, before = Bounds(search.coordinates.lower[0], search.coordinates.upper[0]), np.inf
    try:
        # One poor line search ends a run, so runs go on for as long as they gain.
        while search.best is not None and search.loss[0] < before - _TOLERANCE:
            before = search.loss[0]
            minimize(loss_and_gradient, search.best[0], jac=True, method="L-BFGS-B", bounds=bounds)
    except _Done:
        pass
    return len(lowest) < MAX_EVALUATIONS


def _adam(search: Search, at: Evaluation) -> bool:
    point: Any = torch.tensor(at.point)
    optimiser, losses = torch.optim.Adam([point], _LEARNING_RATE), []
    for _ in range(MAX_EVALUATIONS):
        point.grad = torch.from_numpy(at.gradient)
        optimiser.step()
        point.copy_(torch.from_numpy(search.coordinates.clipped(point.numpy())))
        at = search.evaluate(point.numpy().copy())
        losses.append(at.loss[0])
        if (
            len(losses) >= 2 * _WINDOW
            and np.mean(losses[-2 * _WINDOW : -_WINDOW]) - np.mean(losses[-_WINDOW:]) < _TOLERANCE
        ):
            return True
    return False

"""Chooses the method and the start of a fit, and reports on it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ConvergenceWarning, NotFiniteError
from .coordinates import Array, Coordinates
from .descent import descend
from .objective import Evaluation, Objective, Problem, gradient_of, require_data, training
from .scoring import Outcome, score
from .search import Search
from .standard_errors import standard_errors
from .subsets import start_on, subsets

MAX_SCORED = 128  # Each parameter is a column of a solve. This many take as long as the gradients that they save.
_TOLERANCE = 1e-4  # In nats a point: the gain at which a fit stops.
# Where a subset pays, evaluations are dear, and a fit stops within this many nats in all, or these limits a point.
_LARGE_NATS, _LARGE_LIMITS = 3, (1e-5, 3e-4)
_SURELY_BETTER = 0.3  # In nats a point. A subset that gains less may only have lost a start that was fitted already.
_PROBED_POINTS = 8  # A few entries show which parameters a covariance depends on.


@dataclass
class FitResult:
    """What `fit` found."""

    loss: float
    """Minus the log marginal likelihood and the log priors, in nats a point, summed over a batch."""
    evaluations: int
    """How often the loss and its gradient were computed on all points."""
    converged: bool
    _errors: Callable[[], dict[str, Tensor]] = field(repr=False, compare=False)

    @cached_property
    def standard_errors(self) -> dict[str, Tensor]:
        """By the names of `model.named_parameters()`, in the units of the constrained values.

        They are computed when first read, in two evaluations for each parameter. A value on its bound has NaN.
        """
        return self._errors()


def fit(model: Any, callback: Callable[[float], None] | None = None) -> FitResult:
    """Maximises the marginal likelihood of an `ExactGP` with its priors, in every parameter that requires a gradient.

    The model ends with the best parameters seen, also if this is interrupted, and in the mode that it was in.
    `callback` gets the loss after each improvement, while the model holds the parameters that gave it.
    """
    require_data(model, "fit")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("The model has no parameter that requires a gradient, so there is nothing to fit.")
    with training(model), torch.enable_grad():
        objective = Objective(model)
        problem = objective.problem()
        search = Search(objective, _coordinates(objective, problem), callback)
        given = [parameter.detach().clone() for parameter in search.coordinates.parameters]
        try:
            outcome = _minimise(search, problem)
        finally:
            search.finish()
            if search.best is None:
                _put_back(search.coordinates.parameters, given)
    if outcome.cause is not None:
        warnings.warn(f"The fit did not converge: {outcome.cause}.", ConvergenceWarning, stacklevel=2)
    state = [tensor.detach().clone() for tensor in _state(model)]
    return FitResult(
        float(search.loss.sum()), search.evaluations, outcome.cause is None, lambda: _errors(search, outcome, state)
    )


def _state(model: Any) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@torch.no_grad()
def _put_back(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _coordinates(objective: Objective, problem: Problem) -> Coordinates:
    """With a group for each member of a batch, if no parameter is shared among them."""
    model, batch_shape = objective.model, problem.residuals.shape[:-1]
    shapes = [parameter.shape for parameter in model.parameters() if parameter.requires_grad]
    members = batch_shape.numel()
    if members == 1 or not objective.is_plain or any(shape[: len(batch_shape)] != batch_shape for shape in shapes):
        return Coordinates(model)
    apart = Coordinates(model, members)
    if apart.size > MAX_SCORED:
        return Coordinates(model)
    # A shape may match by chance. The first member's density then depends on parameters in the others' places.
    few = slice(_PROBED_POINTS)
    first = problem.covariance.block(few, few).to_dense().square().sum((-2, -1)) + problem.residuals.nansum(-1).sin()
    return Coordinates(model) if gradient_of(first.flatten()[0], apart)[1:].any() else apart


def _minimise(search: Search, problem: Problem) -> Outcome:
    objective, coordinates = search.objective, search.coordinates
    scored = objective.is_plain and coordinates.size <= MAX_SCORED
    stages = subsets(problem) if scored else []
    start, gained, curvature = start_on(search, stages)
    search.turn_to(objective)
    search.evaluations = 0
    if gained < _SURELY_BETTER * problem.residuals.shape[:-1].numel():
        at = search.evaluate(coordinates.start)
    if gained:
        at = _best_with(search, start)
    if not np.isfinite(at.loss).all():
        raise NotFiniteError(
            "The loss or its gradient is not finite at the model's parameters. Check them, and the priors."
        )
    if not scored:
        return Outcome(None, descend(search, at))
    tolerance = float(np.clip(_LARGE_NATS / objective.size, *_LARGE_LIMITS)) if stages else _TOLERANCE
    return score(search, at, tolerance, curvature)


def _best_with(search: Search, start: Array) -> Evaluation:
    """Tries `start`, and evaluates the model at each group's best point."""
    if (found := search.attempt(start)) is not None and (found.loss == search.loss).all():
        return found
    best = search.best if np.isfinite(search.loss).all() else None
    return search.evaluate(search.coordinates.start if best is None else best)


def _errors(search: Search, outcome: Outcome, state: list[Tensor]) -> dict[str, Tensor]:
    coordinates, objective, model = search.coordinates, search.objective, search.objective.model
    sizes = np.diff(coordinates.edges)
    # Where parameters are too many, those with constraints are the hyperparameters.
    chosen = [outcome.curvature is not None or rule is not None for rule in coordinates.constraints]
    index = np.flatnonzero(np.repeat(chosen, sizes))
    if not len(index) or search.best is None:
        return {}
    curvature = np.eye(len(index))[None] if outcome.curvature is None else outcome.curvature
    current, objective.wide = [tensor.detach().clone() for tensor in _state(model)], True
    try:
        _put_back(_state(model), state)
        with training(model), torch.enable_grad():
            found = standard_errors(objective, coordinates, search.best, search.loss, curvature, index)
    finally:
        _put_back(_state(model), current)
    return {
        name: errors for (name, errors), kept in zip(coordinates.by_name(found).items(), chosen, strict=True) if kept
    }

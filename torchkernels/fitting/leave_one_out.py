"""Predicts each observation from all the others (Rasmussen and Williams, 2006, section 5.4.2)."""

import math
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from ..backends.blocked import block_elements
from ..solvers.accuracy import MEAN_TOLERANCE, Goal
from ..solvers.interface import Solver
from ..solvers.maps import SPREAD
from .objective import Objective, require_data, training

_EFFICIENT_COLUMNS = 64


class LeaveOneOut(NamedTuple):
    """Shaped like the model's targets, and NaN where one is missing."""

    mean: Tensor
    variance: Tensor
    """That of the observation, with its noise."""


def leave_one_out(model: Any) -> LeaveOneOut:
    """Each observation's predictive mean and variance from all the others, at the parameters of an `ExactGP`."""
    require_data(model, "leave_one_out")
    with training(model), torch.no_grad():
        # BoTorch's models hold their raw inputs only while they train.
        _put_networks_in_eval_mode(model)
        covariance, residuals, missing = Objective(model).problem()
    with torch.no_grad():
        covariance.check_definite()
        solver, targets = covariance.solver(missing), model.train_targets
        residuals = residuals.double() if missing is None else residuals.double().where(~missing, 0)
        weights = solver.answer(residuals.unsqueeze(-1), Goal.for_solve(covariance.dtype)).solution.squeeze(-1)
        # A precision's error reaches the mean in proportion to the residual that is left out.
        precisions = _precisions(solver, residuals, MEAN_TOLERANCE / (2 * SPREAD))
        if missing is not None:
            precisions = precisions.where(~missing, torch.nan)
        errors, variance = (
            part.to(targets.dtype).to(targets.device) for part in (weights / precisions, 1 / precisions)
        )
        event = targets.shape[targets.dim() - (1 if targets.shape[-1] == errors.shape[-1] else 2) :]
        mean = targets - errors.unflatten(-1, event)
        return LeaveOneOut(mean, variance.unflatten(-1, event).expand_as(mean))


def _put_networks_in_eval_mode(module: torch.nn.Module) -> None:
    """Dropout and batch norms must act as they do in a prediction."""
    for name, child in module.named_children():
        if name != "input_transform":
            child.training = isinstance(child, gpytorch.Module)
            _put_networks_in_eval_mode(child)


def _precisions(solver: Solver, like: Tensor, shortfall: float) -> Tensor:
    """The diagonal of A⁻¹."""
    size, found = like.shape[-1], solver.explained_nearby(None, Goal(shortfall, math.inf))
    found = like.new_full((*solver.batch_shape, size), torch.nan) if found is None else found
    pending = found.isnan().reshape(-1, size).any(0).nonzero()[:, 0]
    step = max(_EFFICIENT_COLUMNS, 2 * block_elements(like.device) // found.numel())
    for first in range(0, len(pending), step):
        part = pending[first : first + step]
        columns = (torch.arange(size, device=like.device)[:, None] == part).double()
        goal = Goal(math.sqrt(MEAN_TOLERANCE) / 2, math.inf, repeats=(len(pending) - first) / len(part))
        found[..., part] = solver.explained(columns, goal)
    return found

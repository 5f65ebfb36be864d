"""Chooses the subsets of the data on which a large fit finds its start."""

import math

import torch
from torch import Tensor

from ..solvers.costs import costs
from .objective import Problem

_GROWTH = 8  # A stage then takes under an eighth of the next one's time.
_LEAST_SAVING = 2  # A subset must be this many times smaller than the data.
_CLUSTERS = 40
_MAX_CLUSTERED_AXES = 3
_MIN_EXPLAINED = 0.05  # In nats a point, against white noise.


def subsets(problem: Problem) -> list[Tensor]:
    """Indices of the flat targets, in growing numbers."""
    covariance = problem.covariance.parts()[0]
    total, size = covariance.size(-1), int(costs(covariance.device).direct_size)
    # A subset would lose the structure that makes these quick.
    if total < _LEAST_SAVING * size or covariance.features() or covariance.kronecker_terms():
        return []
    if covariance.independent_tasks() is not None:
        return []
    found: list[Tensor] = []
    order = torch.randperm(total, generator=torch.Generator().manual_seed(0)).to(covariance.device)
    positions = None if covariance.batch_shape else covariance.positions()
    while size * (_LEAST_SAVING if not found else _GROWTH / 2) <= total:
        chosen = order[:size]
        if positions is not None and 0 < positions.shape[1] <= _MAX_CLUSTERED_AXES:
            # Random points lie too far apart to tell noise from short-range variation, and one patch is not typical.
            distances = (torch.linalg.vector_norm(positions - positions[centre], dim=1) for centre in order[:_CLUSTERS])
            near = [row.topk(size // _CLUSTERS * 3 // 4, largest=False).indices for row in distances]
            chosen = torch.cat([*near, order[-(size // 4) :]])
        found.append(chosen.unique())
        size *= _GROWTH
    return found


def explains_something(problem: Problem, loss: float) -> bool:
    """Too few points can make any data look like noise, and from there a fit would find no way back."""
    residuals = problem.residuals.detach().double()
    variances = (residuals - residuals.nanmean(-1, keepdim=True)).square().nanmean(-1)
    observed = 1 - residuals.isnan().double().mean(-1)
    white = (observed * (1 + (2 * math.pi * variances).log()) / 2).sum()
    return loss < float(white) - _MIN_EXPLAINED * variances.numel()

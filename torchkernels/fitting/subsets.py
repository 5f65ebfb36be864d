"""Finds the start of a large fit on subsets of the data."""

import math

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..solvers.costs import costs
from .coordinates import Array
from .objective import Objective, Problem
from .scoring import score
from .search import Search

_GROWTH = 8  # A stage then takes under an eighth of the next one's time.
_LEAST_SAVING = 2  # A subset must be this many times smaller than the data.
_CLUSTERS, _SCATTERED_SHARE = 40, 1 / 4  # Patches of near points, and the share of a subset that lies outside them.
_MAX_CLUSTERED_AXES = 3  # In more, even the nearest points are far apart.
_MIN_EXPLAINED = 0.05  # In nats a point, against white noise.
_TOLERANCE = 3e-3  # A subset's optimum is further than this from that of all points.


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
            patch, scattered = int(size // _CLUSTERS * (1 - _SCATTERED_SHARE)), int(size * _SCATTERED_SHARE)
            chosen = torch.cat([*(row.topk(patch, largest=False).indices for row in distances), order[-scattered:]])
        found.append(chosen.unique())
        size *= _GROWTH
    return found


def start_on(search: Search, stages: list[Tensor]) -> tuple[Array, float, Array | None]:
    """A start from subsets of the data, what it gained on them, and the curvature there."""
    coordinates, model = search.coordinates, search.objective.model
    point, gained, curvature = coordinates.start, 0.0, None
    for subset in stages:
        search.turn_to(objective := Objective(model, subset))
        try:
            at = search.evaluate(point)
            found = score(search, at, _TOLERANCE, curvature).curvature
        except (NotPSDError, ValueError):  # If all the data fail likewise, that is the error to raise.
            continue
        assert at.problem is not None and search.best is not None
        priors = float(objective.prior_loss().sum().detach())
        if _explains_something(at.problem, float(search.loss.sum()) - priors):
            point, gained, curvature = search.best, gained + float((at.loss - search.loss).sum()), found
    return point, gained, curvature


def _explains_something(problem: Problem, loss: float) -> bool:
    """Too few points can make any data look like noise, and from there a fit would find no way back."""
    residuals = problem.residuals.detach().double()
    variances = (residuals - residuals.nanmean(-1, keepdim=True)).square().nanmean(-1)
    observed = 1 - residuals.isnan().double().mean(-1)
    white = (observed * (1 + (2 * math.pi * variances).log()) / 2).sum()
    return loss < float(white) - _MIN_EXPLAINED * variances.numel()

"""The loss's curvature, from the average of the observed and the expected information (Gilmour et al., 1995).

With α = A⁻¹(y − μ), u = (∂A/∂θ) α and m = ∂μ/∂θ, it is uᵀA⁻¹u / 2 + mᵀA⁻¹m: one solve, and no trace.
"""

import numpy as np
import torch
from torch import Tensor

from ..operators.kernel import KernelOperator
from ..solvers import plan
from ..solvers.accuracy import Goal
from ..solvers.choice import Purpose, choose
from ..solvers.covariance import widened
from .coordinates import Array, Coordinates
from .objective import Evaluation, Objective, Problem, gradient_of

_GOAL = Goal(tolerance=0.2, residual=np.inf)  # The curvature is then off by a few percent.
_DIFFERENCE = 3e-3  # In units. Truncation and float32's rounding then leave about as much of a slope.
_MAX_ROUNDING = 1e-5  # What float32 products may add to the curvature: a tenth of the least damping.
_COUPLING = 0.1  # Priors are tied together if another direction changes a curvature by this share.


def information(
    objective: Objective, coordinates: Coordinates, at: Evaluation, previous: Array | None
) -> tuple[Array, Array]:
    """The curvature (groups, size, size), and which coordinates move only the mean. The model must hold `at`."""
    assert at.problem is not None and at.solution is not None
    covariance, _, missing = at.problem
    found = _by_autograd(at.problem, at.solution, coordinates, at.raw_slopes)
    by_covariance, by_mean = found or _by_differences(objective, coordinates, at)
    moves_mean, moves_covariance = (part.flatten(0, -2).any(0).cpu().numpy() for part in (by_mean, by_covariance))

    # Each column is solved to a share of its own size, so flat directions need columns of their own.
    turn = np.eye(coordinates.size) if previous is None else np.linalg.eigh(previous.sum(0)).eigenvectors
    means = np.flatnonzero(moves_mean)
    columns = torch.cat([by_covariance @ torch.from_numpy(turn).to(by_covariance), by_mean[..., means]], -1)
    with torch.no_grad(), plan.planned(objective.model):
        solved = choose(covariance.detach(), Purpose.TRAINING, missing).answer(columns, _GOAL).solution
    gram = (columns.mT @ solved).cpu().numpy() / covariance.size(-1)
    gram, size = gram.reshape(coordinates.groups, -1, *gram.shape[-2:]).sum(1), coordinates.size
    curvature = turn @ gram[:, :size, :size] @ turn.T / 2
    curvature[:, means[:, None], means] += gram[:, size:, size:]
    if objective.has_priors:
        curvature += _prior_curvature(objective, coordinates, at)
    return (curvature + curvature.mT) / 2, moves_mean & ~moves_covariance


def _by_autograd(
    problem: Problem, solution: Tensor, coordinates: Coordinates, raw_slopes: Array
) -> tuple[Tensor, Tensor] | None:
    """Every u and m, (..., n, size), in one fused pass. That serves one formula on fixed points, plus noise."""
    kernel, noise = problem.covariance.parts()
    if not isinstance(kernel, KernelOperator) or kernel.features() or any(x.requires_grad for x in kernel.points):
        return None
    kernel = kernel.expanded(solution.shape[:-1])
    if (slopes := _jacobians([kernel.parameters, noise, problem.residuals], coordinates, raw_slopes)) is None:
        return None
    with torch.no_grad():
        rounding = (torch.finfo(kernel.dtype).eps * kernel._diagonal() * solution).square().sum(-1) / noise.amin(-1)
        exact = kernel if rounding.max() <= _MAX_ROUNDING else widened(kernel)
        tangents = exact.tangents(solution.to(exact.dtype))
    return tangents.double() @ slopes[0] + solution.unsqueeze(-1) * slopes[1], slopes[2]


def _jacobians(outputs: list[Tensor], coordinates: Coordinates, raw_slopes: Array) -> list[Tensor] | None:
    """Each output's derivatives along a new last dimension, by differentiating a gradient in its cotangent."""
    followed = [output for output in outputs if output.requires_grad]
    cotangents = [torch.zeros_like(output, requires_grad=True) for output in followed]
    try:
        gradients = torch.autograd.grad(
            followed, coordinates.parameters, cotangents, create_graph=True, materialize_grads=True
        )
        flat = torch.cat([gradient.reshape(coordinates.groups, -1) for gradient in gradients], 1)
        directions = torch.from_numpy(np.eye(coordinates.size)[:, None] * raw_slopes).to(flat.dtype).to(flat.device)
        found = iter(torch.autograd.grad(flat, cotangents, directions, is_grads_batched=True))
    except RuntimeError:  # A user's own autograd function need have no second derivative.
        return None
    return [
        next(found).movedim(0, -1).double()
        if output.requires_grad
        else output.new_zeros(*output.shape, coordinates.size, dtype=torch.float64)
        for output in outputs
    ]


def _nudges(coordinates: Coordinates, point: Array) -> Array:
    nudges = _DIFFERENCE * coordinates.units(point)
    return coordinates.clipped(point + np.where(point + nudges > coordinates.upper, -nudges, nudges)) - point


@torch.no_grad()
def _by_differences(objective: Objective, coordinates: Coordinates, at: Evaluation) -> tuple[Tensor, Tensor]:
    """The same for any model, in one product for each coordinate."""
    assert at.solution is not None
    solution, nudges = at.solution, _nudges(coordinates, at.point)

    def results(point: Array) -> Tensor:
        coordinates.write(point)
        covariance, residuals, _ = objective.problem()
        product = widened(covariance)._matmul(solution.unsqueeze(-1)).squeeze(-1)
        return torch.stack([product, residuals.nan_to_num(0).double()])

    moved = torch.stack([results(at.point + nudges * axis) for axis in np.eye(coordinates.size)], -1)
    changes = (moved - results(at.point).unsqueeze(-1)).reshape(2, coordinates.groups, -1, coordinates.size)
    slopes = (changes / torch.from_numpy(nudges).to(changes).unsqueeze(1)).view_as(moved)
    return slopes[0], slopes[1]


def _prior_curvature(objective: Objective, coordinates: Coordinates, at: Evaluation) -> Array:
    """From differences of gradients: one for all coordinates, unless a prior ties several together."""
    nudges, identity = _nudges(coordinates, at.point), np.eye(coordinates.size)

    def gradient(step: Array) -> Array:
        return coordinates.write(at.point + step) * gradient_of(objective.prior_loss().sum(), coordinates)

    try:
        here = gradient(0 * nudges)
        if not objective.priors_couple:
            diagonal = (gradient(nudges) - here) / nudges
        if objective.priors_couple is None:
            uneven = nudges * np.linspace(0.1, 1, coordinates.size)
            objective.priors_couple = not np.allclose(
                (gradient(uneven) - here) / uneven, diagonal, _COUPLING, _MAX_ROUNDING
            )
        if not objective.priors_couple:
            return np.nan_to_num(diagonal, posinf=0).clip(0)[:, None] * identity
        hessian = np.stack([gradient(nudges * axis) - here for axis in identity], 2) / nudges[:, None]
    except ValueError:  # The edge of a prior's support.
        return 0 * identity
    finally:
        coordinates.write(at.point)
    values, vectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.mT, posinf=0, neginf=0) / 2)
    return vectors * values.clip(0)[:, None] @ vectors.mT

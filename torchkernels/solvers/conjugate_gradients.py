"""Preconditioned conjugate gradients on many columns at once.

linear_operator's routine cannot serve: it stops on the mean of the columns' plain residuals, stalls near 3e-6, reads
the device every iteration, and returns what it has when it runs out of iterations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]

TRIAL_ITERATIONS = 8  # It takes this many to tell the rate of convergence.


class Breakdown(Exception):
    """The matrix, as its products are rounded, has a direction of non-positive curvature."""


class Unconverged(Exception):
    """The iterations allowed are too few."""

    def __init__(self, needed: float) -> None:
        self.needed = needed
        """How many the rate of convergence promises."""


class Solution(NamedTuple):
    vectors: Tensor
    residuals: Tensor
    steps: Tensor
    """(iterations, columns), as is `ratios`. They are the Lanczos coefficients in another form."""
    ratios: Tensor
    longest_step: float


def conjugate_gradients(
    multiply: Map, precondition: Map, rhs: Tensor, goal: Map, limit: int, impatient: bool = False
) -> Solution:
    """Iterates until rᵀP⁻¹r ≤ goal(xᵀb) in every column, where r is the residual of Ax = b.

    The left side bounds the error of xᵀb, as an estimate of bᵀA⁻¹b, whenever P ⪯ A. Where it is not, step
    lengths above 1 show by how much, and the left side is multiplied by the longest.
    `impatient` gives up as soon as the rate of convergence says that `limit` iterations will not do.
    """
    solution, residual = torch.zeros_like(rhs), rhs.clone()
    direction = precondition(residual)
    error = torch.linalg.vecdot(residual, direction, dim=0)
    exhausted, energy = error * 1e-32, torch.zeros_like(error)
    first_error, steps, ratios, next_check = error, [], [], 1
    for iteration in range(1, max(1, limit) + 1):
        product = multiply(direction)
        finished = error <= exhausted
        step = (error / torch.linalg.vecdot(direction, product, dim=0)).masked_fill_(finished, 0)
        solution.addcmul_(direction, step)
        residual.addcmul_(product, step, value=-1)
        energy = energy.addcmul(error, step)
        preconditioned = precondition(residual)
        error, previous = torch.linalg.vecdot(residual, preconditioned, dim=0), error
        steps.append(step)
        ratios.append((error / previous).masked_fill_(finished, 0))
        direction = preconditioned.addcmul_(direction, ratios[-1])
        if iteration < min(next_check, limit):
            continue

        # The only read of the device. The next comes after about half of the iterations that seem to be left.
        taken = torch.stack(steps)
        excess = (error * taken.amax(0).clamp_min(1) / goal(energy)).masked_fill_(error <= exhausted, 0)
        progress = (error / first_error).masked_fill_(finished, 0)
        worst, reduction, smallest_step, longest_step = torch.stack(
            [excess.max(), progress.max(), *taken.aminmax()]
        ).tolist()
        if not (smallest_step >= 0 and reduction < math.inf):
            raise Breakdown
        if worst <= 1:
            return Solution(solution, residual, taken, torch.stack(ratios), longest_step)
        remaining = iteration * math.log(worst) / -math.log(reduction) if 0 < reduction < 1 else math.inf
        if impatient and iteration >= TRIAL_ITERATIONS and iteration + remaining / 2 > limit:
            break
        next_check = iteration + (1 if rhs.is_cpu else max(1, int(min(remaining / 2, iteration + 2))))
    raise Unconverged(iteration + remaining)


def log_quadratures(solution: Solution, columns: slice) -> Tensor:
    """zᵀ log(P⁻¹A) z / zᵀz for each of the right-hand sides z in `columns`, by Gauss quadrature. On the CPU."""
    steps, ratios = (part[:, columns].mT.cpu() for part in (solution.steps, solution.ratios))
    # A column that has finished continues with a block of the identity, which adds nothing.
    inverse = torch.where(steps > 0, 1 / steps, 1)
    coupling = ratios[:, :-1] * (steps[:, 1:] > 0)
    diagonal = inverse + torch.nn.functional.pad(coupling * inverse[:, :-1], (1, 0))
    values, vectors = torch.linalg.eigh(
        torch.diag_embed(diagonal) + torch.diag_embed(coupling.sqrt() * inverse[:, :-1], -1)
    )
    return (vectors[:, 0].square() * values.log()).sum(-1)

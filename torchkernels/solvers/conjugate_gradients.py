"""Preconditioned conjugate gradients on many columns at once.

linear_operator's routine cannot serve: it stops on the mean of the columns' plain residuals, stalls near 3e-6, reads
the device every iteration, and returns what it has when it runs out of iterations.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .figures import Figures, on_host
from .recurrence import Map, recurrence
from .replay import Replay

TRIAL_ITERATIONS = 8  # It takes this many to tell the rate of convergence.
_WORTH_RECORDING = 6  # Iterations that seem to be left. Recording takes the host about as long as two or three.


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
    """(iterations, ..., columns), as is `ratios`. They are the Lanczos coefficients in another form."""
    ratios: Tensor
    longest_step: float


def conjugate_gradients(
    multiply: Map,
    precondition: Map,
    rhs: Tensor,
    goal: Map,
    limit: int,
    impatient: bool = False,
    replayable: bool = False,
) -> Solution:
    """Iterates until rᵀP⁻¹r ≤ goal(xᵀb) in every column of (..., n, columns), where r is the residual of Ax = b.

    The left side bounds the error of xᵀb, as an estimate of bᵀA⁻¹b, whenever P ⪯ A. Where it is not, step
    lengths above 1 show by how much, and the left side is multiplied by the longest.
    `impatient` gives up as soon as the rate of convergence says that `limit` iterations will not do.
    `replayable` says that `multiply` and `precondition` may be recorded as a CUDA graph.
    """
    state = recurrence(multiply, precondition, rhs)
    first_error, history, next_check, remaining = state.error.clone(), [], 1, 0.0
    with Replay(state.advance, rhs.device) as advance:
        for iteration in range(1, max(1, limit) + 1):
            advance(record=replayable and min(remaining, limit - iteration) >= _WORTH_RECORDING)
            history.append(state.coefficients.clone())
            if iteration < min(next_check, limit):
                continue

            # The only read of the device. The next comes after about half of the iterations that seem to be left.
            (steps, ratios), finished = torch.stack(history, 1), state.error <= state.exhausted
            excess = state.error * steps.amax(0).clamp_min(1) / goal(state.energy)
            largest = torch.stack([excess, state.error / first_error]).masked_fill_(finished, 0).flatten(1).amax(1)
            worst, reduction, smallest_step, longest_step = torch.stack([*largest, *steps.aminmax()]).tolist()
            if not (smallest_step >= 0 and reduction < math.inf):
                raise Breakdown
            if worst <= 1:
                return Solution(state.solution, state.residual, steps, ratios, longest_step)
            remaining = iteration * math.log(worst) / -math.log(reduction) if 0 < reduction < 1 else math.inf
            if impatient and iteration >= TRIAL_ITERATIONS and iteration + remaining / 2 > limit:
                break
            next_check = iteration + (1 if rhs.is_cpu else max(1, int(min(remaining / 2, iteration + 2))))
    raise Unconverged(iteration + remaining)


def lanczos_spectra(solution: Solution, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
    """For each column, the Lanczos matrix's eigenvalues and eigenvectors, and each residual's growth. On the CPU."""
    steps, ratios = torch.stack([solution.steps, solution.ratios])[..., columns].cpu().movedim(1, -1)
    # The Lanczos matrix is B Bᵀ. A column that has finished continues with a block of the identity.
    diagonal, growth = torch.where(steps > 0, steps, 1).rsqrt(), (ratios[..., :-1] * (steps[..., 1:] > 0)).sqrt()
    bidiagonal = torch.diag_embed(diagonal) - torch.diag_embed(growth * diagonal[..., :-1], -1)
    return *torch.linalg.eigh(bidiagonal @ bidiagonal.mT), growth


def log_quadratures(solution: Solution, columns: slice) -> Figures:
    """zᵀ log(P⁻¹A) z / zᵀz for each of the right-hand sides z in `columns`, by Gauss quadrature."""
    values, vectors, _ = lanczos_spectra(solution, columns)
    return on_host((vectors[..., 0, :].square() * values.log()).sum(-1))

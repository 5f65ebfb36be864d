"""Chooses the solver, for training and for prediction alike."""

import math
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import torch
from linear_operator import settings as linear_settings
from torch import Tensor

from .. import memory
from ..private import is_symbolic
from .batches import Members
from .cholesky import Cholesky, safe_dtype
from .continuing import Continuing
from .costs import costs
from .covariance import Covariance, KroneckerTerms
from .handover import Handover
from .interface import Solver
from .iterative import Iterative
from .kronecker import Diagonalised
from .low_rank import LowRank
from .masks import Observed
from .plan import next_plan
from .preconditioner.planning import TYPICAL_COLUMNS, affordable_rank
from .predicting import Predicting
from .probing import Probing
from .tasks import CorrelatedTasks, IndependentTasks

STOCK_CHOLESKY_SIZE = 800  # GPyTorch's default. Any other value is the user's choice.
_UNSEPARATED_SIZE = 400  # Up to here, one factorisation of all tasks takes fewer steps than separating them.
_MAX_SEPARATED_TASKS = 16  # An eigendecomposition takes about as long as a training step on this many tasks.
_EIGEN_MATRICES = 5  # A factor, its eigenvectors, LAPACK's workspace of twice that, and its gradient.
_WORK_PER_OVERHEAD = 8  # Once an iteration has this much, more members save less than waiting for the hardest costs.
_TYPICAL_RANK = 500  # About the middle of those of the regression sets in docs/solver.md.


class Purpose(Enum):
    """Its value counts the dense matrices that a factorisation then holds."""

    SOLVING = 1
    TRAINING = 4  # The matrix, its factor, its inverse and its gradient.


def choose(operator: Covariance, purpose: Purpose, missing: Tensor | None = None) -> Solver:
    """The solver of `operator`, without the rows and columns that are `missing`."""
    make = partial(_choose, purpose)
    if missing is not None:
        return Observed(*operator.parts(), missing, make)
    terms = operator.kronecker_terms() if _may_separate(operator) else None
    if terms is not None and _is_quicker_diagonalised(terms):
        return Diagonalised(terms)
    if terms is not None and len(terms.factors) == 2 and terms.factors[1].size(-1) <= _UNSEPARATED_SIZE:
        return _low_rank(*operator.parts()) or CorrelatedTasks(terms, make)
    return make(*operator.parts())


def _may_separate(operator: Covariance) -> bool:
    """Separated tasks have no second derivative, so a factorisation that the user asked for is of the whole."""
    size, asked = operator.size(-1), linear_settings.max_cholesky_size.value()
    whole = STOCK_CHOLESKY_SIZE < size <= asked and linear_settings.fast_computations.log_prob.on()
    whole = whole and _fits(operator, Purpose.TRAINING.value)
    return size > min(asked, _UNSEPARATED_SIZE) and not whole and not is_symbolic()


def _is_quicker_diagonalised(terms: KroneckerTerms) -> bool:
    return (
        terms.noise.shape[-1] == 1
        and (len(terms.factors) > 2 or terms.factors[-1].size(-1) > _MAX_SEPARATED_TASKS)
        and all(_fits(factor, _EIGEN_MATRICES) for factor in terms.factors)
    )


def _fits(covariance: Covariance, matrices: int) -> bool:
    return torch.float64.itemsize * matrices * covariance.shape.numel() <= memory.budget(covariance.device)


def _low_rank(covariance: Covariance, noise: Tensor) -> LowRank | None:
    features = covariance.features()
    if features is None or features.scales.shape[-1] >= covariance.size(-1):
        return None
    symmetric = features.rows is features.columns or (not is_symbolic() and torch.equal(*features[::2]))
    return LowRank(features, noise) if symmetric and (is_symbolic() or (noise > 0).all()) else None


def _wants_cholesky(covariance: Covariance, dtype: torch.dtype, purpose: Purpose) -> bool | None:
    """What GPyTorch's settings and the size alone decide. None leaves it to the rate of convergence."""
    size, asked, training = covariance.size(-1), linear_settings.max_cholesky_size.value(), purpose is Purpose.TRAINING
    iteration = linear_settings.fast_computations.log_prob if training else linear_settings.fast_computations.solves
    if iteration.off() or size <= asked:
        return True
    if asked < STOCK_CHOLESKY_SIZE:
        return False
    # Solving takes a third of a training step's work, and its factor is then used many times.
    return True if size <= costs(covariance.device).direct_size_in(dtype) * (1 if training else 2) else None


def _choose(purpose: Purpose, covariance: Covariance, noise: Tensor, peers: int = 1) -> Solver:
    """`peers` counts the solvers of this size that share the budget."""
    if low_rank := _low_rank(covariance, noise):
        return low_rank
    if (tasks := covariance.independent_tasks()) is not None:
        return IndependentTasks(_choose(purpose, tasks, noise.unflatten(-1, (-1, tasks.size(-3))).mT, peers))
    if not covariance.can_iterate() or is_symbolic() or not covariance.shape.numel():
        return Cholesky(covariance, noise)

    cost, size, training = costs(covariance.device), covariance.size(-1), purpose is Purpose.TRAINING
    # Finding out whether float32 will do reads the device, which pays only where float64 is slow.
    dtype = safe_dtype(covariance, noise) if training and cost.float64 > 2 else torch.float64
    wanted = _wants_cholesky(covariance, dtype, purpose)
    cholesky = _factorised(purpose, covariance, noise, peers)
    if wanted and cholesky:
        return cholesky
    members = covariance.batch_shape.numel()
    # Maps and near observations serve one member at a time.
    together = _iterating_together(covariance) if training and members > 1 else 1
    if covariance.batch_shape and not 1 < members <= together:
        return _in_runs(partial(_choose, purpose), covariance, noise, peers, together, keep=not training)
    seconds = members * (cost.training_seconds(size, dtype) if training else cost.cholesky_seconds(size))
    allowance = seconds if wanted is None and cholesky else math.inf
    if not training:
        iterative: Iterative = Predicting(covariance, noise, allowance)
    elif plan := next_plan(noise, covariance.dtype):
        iterative = Continuing(covariance, noise, allowance, plan)
    else:
        iterative = Probing(covariance, noise, allowance)
    return Handover(iterative, cholesky or Cholesky(covariance, noise))


def _factorised(purpose: Purpose, covariance: Covariance, noise: Tensor, peers: int) -> Solver | None:
    """None if the budget is too small. Training can factorise a run at a time, and again in its backward pass."""
    if _fits(covariance, purpose.value * peers):
        return Cholesky(covariance, noise)
    together = memory.budget(covariance.device) // (torch.float64.itemsize * purpose.value * covariance.size(-1) ** 2)
    if purpose is not Purpose.TRAINING or not together:
        return None
    if covariance.batch_shape.numel() <= together:
        return Cholesky(covariance, noise, recompute=True)
    return _in_runs(partial(_factorised, purpose), covariance, noise, peers, together, keep=False)


def _iterating_together(covariance: Covariance) -> int:
    """How many members share the launches of a training step."""
    cost, size = costs(covariance.device), covariance.size(-1)
    rank = min(size, _TYPICAL_RANK)
    work = size**2 * cost.entry_seconds(covariance, TYPICAL_COLUMNS)
    work += cost.vector_seconds(size, rank, TYPICAL_COLUMNS) - cost.iteration
    return min(int(_WORK_PER_OVERHEAD * cost.iteration / work), affordable_rank(size, covariance.device) // rank)


def _in_runs(
    make: Callable[..., Any], covariance: Covariance, noise: Tensor, peers: int, together: int, keep: bool
) -> Members:
    """Cuts the first batch dimension into runs of at most `together` members, or else into single entries."""
    count, step = len(noise), together // covariance.batch_shape[1:].numel()
    parts = [slice(first, first + step) for first in range(0, count, step)] if min(step, count) > 1 else range(count)
    return Members(
        covariance.batch_shape, parts, lambda part: make(covariance[part], noise[part], peers * len(parts)), keep
    )

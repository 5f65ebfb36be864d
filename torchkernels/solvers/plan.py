"""What the iterative solver keeps of a model from one training step to the next.

The solver measures how far the matrix has moved before it uses any of it, so a plan needs no notice of a change.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from linear_operator import settings as linear_settings
from torch import Tensor

from .. import memory, settings
from .estimate import Estimate
from .figures import Figures, on_device
from .preconditioner.building import Preconditioner
from .preconditioner.neighbourhoods import Neighbours

_LONGEST_SEARCH = 25  # Evaluations. SciPy's line search takes up to 20, and torch's up to 25.


class Anchor(NamedTuple):
    """An evaluation at a matrix A, from which one at a nearby matrix can be continued."""

    estimate: Estimate
    rhs: Tensor
    """The targets, and then probes z for which the mean of z @ estimate.rightᵀ is the identity."""
    solutions: Tensor
    products: Tensor
    """A @ [solutions, estimate.right]."""
    samples: Figures
    """Each probe's log-determinant per point."""
    noise: Tensor
    dtype: torch.dtype
    fresh_error: Figures = 0.0
    """The bound on the log-determinant's error per point at the last fresh estimate."""
    scale: Figures = 1.0
    """The factor by which the matrix has grown since that estimate."""
    drift: Figures = 0.0
    """A measure of the error per point that integrating over the steps since has added to the `samples`."""
    offset: Figures = 0.0
    """What the log-determinant holds beyond what the `samples` give, so that the loss makes no jump."""
    step: Figures = 0.0
    """The length of the step that led here, its change of scale included."""

    def with_offset(self, offset: Figures) -> Anchor:
        logdet = self.estimate.logdet + on_device(offset - self.offset, self.noise)
        return self._replace(estimate=self.estimate._replace(logdet=logdet), offset=offset)


@dataclass
class Kept:
    """A preconditioner, and what it has cost to keep it while the matrix moved on."""

    preconditioner: Preconditioner
    probes: Tensor
    """The `estimate.right` of the anchors that it is near to."""
    scale: Figures
    """Their `scale` when it was built."""
    best_pace: float = math.inf
    """The fewest iterations that it has taken to divide an error by e."""
    wasted_seconds: float = 0.0


@dataclass
class Plan:
    """Of one solver: a model has one for each run of members of its batch."""

    key: Any = None
    latest: Anchor | None = None
    best: Anchor | None = None
    """That of the model's lowest recent loss, to which a line search will return."""
    kept: Kept | None = None
    neighbours: Neighbours | None = None
    too_slow_at: Tensor | None = None
    """The `difficulty` at which iterating last gave way to a factorisation."""


@dataclass
class _History:
    plans: defaultdict[int, Plan] = field(default_factory=lambda: defaultdict(Plan))
    lowest: float = math.inf
    age: int = 0
    is_recorded: bool = True


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()
_active: ContextVar[tuple[Any, Iterator[int]] | None] = ContextVar("planned", default=None)


@contextmanager
def planned(model: Any) -> Iterator[None]:
    """Gives the training solvers that are made inside the plans of `model`, in the order in which they are made."""
    token = _active.set((model, itertools.count()))
    try:
        yield
    finally:
        _active.reset(token)


def next_plan(noise: Tensor, dtype: torch.dtype) -> Plan | None:
    if (active := _active.get()) is None:
        return None
    history, index = _histories.setdefault(active[0], _History()), next(active[1])
    plans, history.is_recorded = history.plans, False
    options = linear_settings.cg_tolerance, linear_settings.num_trace_samples, linear_settings.max_cholesky_size
    modes = settings.current(), torch.is_inference_mode_enabled(), [option.value() for option in options]
    key = noise.shape, noise.device, dtype, modes
    if plans[index].key != key:
        plans[index], history.lowest = Plan(key), math.inf
    # Runs are solved one by one to save memory, so together they keep no more than one may take.
    earlier = [plan.kept for place, plan in plans.items() if place < index and plan.kept]
    if sum(kept.preconditioner.factor.nbytes for kept in earlier) > memory.budget(noise.device) // 2:
        plans[index - 1].kept = None
    return plans[index]


def record(model: Any, density: Tensor) -> None:
    """Takes note of the whole log `density`, priors included, that the latest estimates went into."""
    # A loss that needed no plan, as on a few held-out points, is not one of the same function.
    if (history := _histories.get(model)) is None or history.is_recorded:
        return
    history.is_recorded = True
    loss, history.age = -float(density.detach().sum()), history.age + 1
    if loss <= history.lowest or history.age > _LONGEST_SEARCH:
        history.lowest, history.age = loss, 0
        for plan in history.plans.values():
            plan.best = plan.latest


def release(model: Any) -> None:
    """Frees the preconditioners of `model`, which are most of its plans' memory."""
    for plan in _histories[model].plans.values() if model in _histories else ():
        plan.kept = None


def forget(model: Any) -> None:
    """Makes the next loss of `model` a function of its parameters and data alone."""
    _histories.pop(model, None)

"""Counts a fit's evaluations, shows them on a terminal, and remembers the best."""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch.distributed as dist
from linear_operator.utils.errors import NotPSDError

from .coordinates import Array, Coordinates
from .objective import Evaluation, Objective

_QUIET_SECONDS = 2  # A fit that is quicker shows nothing.
_NOT_FINITE = "the loss is not finite, as outside a prior's support"


def leads() -> bool:
    """Whether this process reports: it is alone, or the first rank."""
    return not dist.is_available() or not dist.is_initialized() or dist.get_rank() == 0


class Search:
    def __init__(
        self, objective: Objective, coordinates: Coordinates, callback: Callable[[float], None] | None
    ) -> None:
        self.objective, self.coordinates, self.callback = objective, coordinates, callback
        self.evaluations, self.started, self.shown = 0, time.monotonic(), False
        self.best: Array | None = None
        self.loss = np.full(coordinates.groups, np.inf)
        self.failure: str | None = None
        """Why the latest trial had no loss."""

    def turn_to(self, objective: Objective) -> None:
        """Losses on other data cannot be compared with those so far."""
        self.objective, self.loss = objective, np.full_like(self.loss, np.inf)

    def evaluate(self, point: Array) -> Evaluation:
        self.evaluations += 1
        found = self.objective(self.coordinates, point)
        usable = np.isfinite(found.loss) & np.isfinite(found.gradient).all(1)
        found = found._replace(loss=np.where(usable, found.loss, np.inf))
        if (better := found.loss < self.loss).any():
            self.best = found.point if self.best is None else np.where(better[:, None], found.point, self.best)
            self.loss = np.minimum(self.loss, found.loss)
            if self.callback is not None and better.all() and self.objective.subset is None:
                self.callback(float(self.loss.sum()))
        self._show()
        return found

    def attempt(self, point: Array) -> Evaluation | None:
        """None where the model has no loss, as where a step has gone too far."""
        try:
            found = self.evaluate(point)
            self.failure = None if np.isfinite(found.loss).all() else _NOT_FINITE
        except (NotPSDError, ValueError) as failure:
            found, self.failure = None, str(failure)
        return found

    def _show(self) -> None:
        if leads() and time.monotonic() - self.started > _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            subset, self.shown = self.objective.subset, True
            points = self.objective.size if subset is None else len(subset)
            text = f"Fitting {points:,} points: loss {self.loss.sum():.4f} after {self.evaluations} evaluations"
            print(f"\r{text:<72}", end="", file=sys.stderr, flush=True)

    def finish(self) -> None:
        if self.best is not None:
            self.coordinates.write(self.best)
            self.objective.refresh_buffers()
        if self.shown:
            print(file=sys.stderr)

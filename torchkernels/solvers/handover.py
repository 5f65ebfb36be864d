"""Iterates until a factorisation would finish sooner, and then factorises."""

from typing import Any

from torch import Tensor

from .accuracy import Goal
from .covariance import Covariance
from .interface import Answer, LogDensity, Solver
from .iterative import Iterative, TooSlow


class Handover(Solver):
    def __init__(self, iterative: Iterative, cholesky: Solver) -> None:
        self.current: Solver = iterative
        self.cholesky, self.batch_shape = cholesky, cholesky.batch_shape

    @property
    def is_direct(self) -> bool:  # type: ignore[override]
        return self.current.is_direct

    def make_direct(self) -> None:
        self.cholesky.make_direct()
        self.current = self.cholesky

    def _ask(self, operation: str, *arguments: Any) -> Any:
        try:
            return getattr(self.current, operation)(*arguments)
        except TooSlow:
            self.current = self.cholesky
        # Outside the handler, whose traceback would keep the preconditioner's memory.
        return getattr(self.current, operation)(*arguments)

    def explained_nearby(self, cross: Covariance | None, goal: Goal) -> Tensor | None:
        return self.current.explained_nearby(cross, goal)

    def _log_density(self, rhs: Tensor) -> LogDensity:
        return self._ask("_log_density", rhs)

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        return self._ask("_answer", rhs, goal)

    def _explained(self, rhs: Tensor, goal: Goal) -> Tensor:
        return self._ask("_explained", rhs, goal)

    def _whitened(self, rhs: Tensor) -> Tensor | None:
        return self.current._whitened(rhs)

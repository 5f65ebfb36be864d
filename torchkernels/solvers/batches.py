"""Serves a batch with one solver for each member, or for each run of members."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .accuracy import Goal
from .covariance import Covariance
from .interface import Answer, LogDensity, Solver


class Members(Solver):
    """`make(part)` gives the solver of each of the `parts`, which are integers or slices of the first batch dimension.

    Unless `keep`, each solver lives for one call, so that only one holds memory at a time.
    """

    def __init__(
        self, batch_shape: torch.Size, parts: Sequence[int | slice], make: Callable[[int | slice], Solver], keep: bool
    ) -> None:
        self.batch_shape, self.parts = batch_shape, parts
        self.kept, self.make = [make(part) for part in parts if keep], None if keep else make

    @property
    def is_direct(self) -> bool:  # type: ignore[override]
        return self.make is None and all(solver.is_direct for solver in self.kept)

    def make_direct(self) -> None:
        for solver in self.kept:
            solver.make_direct()

    def _each(self) -> Iterator[tuple[int | slice, Solver]]:
        return zip(self.parts, self.kept if self.make is None else map(self.make, self.parts), strict=True)

    def _join(self, results: Sequence[Tensor]) -> Tensor:
        return (torch.cat if isinstance(self.parts[0], slice) else torch.stack)(list(results))

    def _own(self, goal: Goal, part: int | slice) -> Goal:
        return goal if goal.prior is None or self.is_direct else replace(goal, prior=goal.prior[part])

    def explained_nearby(self, cross: Covariance | None, goal: Goal) -> Tensor | None:
        if self.is_direct or (cross is not None and cross.batch_shape != self.batch_shape):
            return None
        found = [
            solver.explained_nearby(None if cross is None else cross[part], self._own(goal, part))
            for part, solver in self._each()
        ]
        served = next((part for part in found if part is not None), None)
        return None if served is None else self._join([served * torch.nan if part is None else part for part in found])

    def _log_density(self, rhs: Tensor) -> LogDensity:
        found = [solver.log_density(rhs[part]) for part, solver in self._each()]
        return LogDensity(*map(self._join, zip(*found, strict=True)))

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        found = [solver.answer(rhs[part], self._own(goal, part)) for part, solver in self._each()]
        return Answer(*map(self._join, zip(*found, strict=True)))

    def _explained(self, rhs: Tensor, goal: Goal) -> Tensor:
        return self._join([solver.explained(rhs[part], self._own(goal, part)) for part, solver in self._each()])

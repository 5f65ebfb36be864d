"""What the CPU's and the GPU's generators of tile loops both go by."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from ..formula.graph import X, Y, square
from ..formula.terms import Formula, Term, TermGradient

Task = Literal["matmul", "dense", "low_rank_gradient", "stored_gradient"]


@dataclass(frozen=True)
class Variant:
    """Everything that the generated code depends on. Each backend adds its own choices."""

    formula: Formula
    task: Task
    dtype: torch.dtype
    wants_rows: bool = False

    @property
    def is_gradient(self) -> bool:
        return self.task.endswith("gradient")

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.formula.gradient.terms if self.is_gradient else self.formula.terms

    @property
    def passing(self) -> list[TermGradient]:
        """The terms that have a gradient to pass on."""
        return self.formula.gradient.passing(self.wants_rows)

    @property
    def num_sums(self) -> int:
        """Of a row's gradient: the learnable parameters, and then its axes."""
        return len(self.formula.learnable) + self.wants_rows * self.formula.num_axes

    @property
    def may_fuse_rounding(self) -> bool:
        """Whether a multiplication and an addition may become one instruction."""
        return not self.is_gradient or self.formula.gradient.may_fuse_rounding


def without_shared_weight(term: Term) -> Term | None:
    """The plain sum of squares, if all axes have one weight. Its square can then wait until after the sum."""
    return replace(term, element=square(X - Y)) if term.is_euclidean and term.fixed_weight and term.size > 1 else None

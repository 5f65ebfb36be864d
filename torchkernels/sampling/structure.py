"""Recognises the covariances that are scales, parts or sums of others, and so are drawn from through those."""

import torch
from linear_operator import LinearOperator
from linear_operator import operators as stock
from torch import Tensor

from ..operators.exact import ExactOperator, ForeignOperator, NoisyOperator, adopt, summands
from ..operators.kernel import KernelOperator
from ..operators.kronecker import KroneckerOperator
from ..operators.posterior import PosteriorOperator
from ..operators.structured import Submatrix

_MAX_DISCARDED = 4  # A part of a structure is cut from draws of the whole, unless that is this many times as large.


def unscaled(operator: ExactOperator) -> tuple[ExactOperator, Tensor] | None:
    """C and s, if `operator` is diag(s) C diag(s), as BoTorch makes of a standardised posterior."""
    inner = operator.inner if isinstance(operator, ForeignOperator) else None
    if isinstance(inner, stock.ConstantMulLinearOperator):
        scale = inner.expanded_constant[..., 0].double()
        return (adopt(inner.base_linear_op), scale.sqrt()) if (scale > 0).all() else None
    factors = _factors(inner)
    if len(factors) != 3 or not all(isinstance(side, stock.DiagLinearOperator) for side in factors[::2]):
        return None
    left, right = (side._diagonal() for side in factors[::2])
    return (adopt(factors[1]), left.double()) if torch.equal(left, right) else None


def _factors(operator: LinearOperator | None) -> list[LinearOperator]:
    if isinstance(operator, stock.MatmulLinearOperator):
        return _factors(operator.left_linear_op) + _factors(operator.right_linear_op)
    return [operator]


def is_cut_from_whole(operator: Submatrix) -> bool:
    worthwhile = operator.whole.size(-1) <= _MAX_DISCARDED * operator.size(-1) or not operator.can_iterate()
    return worthwhile and operator.whole.is_square and torch.equal(operator.rows, operator.columns)


def is_drawn_in_parts(operator: ExactOperator, may_factorise: bool) -> bool:
    """Whether it is a sum of covariances, some of which have a structure that products with the whole would lose."""
    parts = summands(operator.parts()[0])
    if len(parts) == 1 and not isinstance(operator, NoisyOperator):
        return False
    structured = [
        isinstance(part, KroneckerOperator) or (isinstance(part, Submatrix) and is_cut_from_whole(part))
        for part in parts
    ]
    if operator.can_iterate():
        return all(structured)
    return (not may_factorise or len(parts) == 1) and all(map(_is_covariance, parts))


def _is_covariance(part: ExactOperator) -> bool:
    """Whether this term of a sum is one itself, unlike a cross-covariance or a term that is subtracted."""
    if (scaled := unscaled(part)) is not None:
        return _is_covariance(scaled[0])
    if isinstance(part, PosteriorOperator):
        return len(part.sides) == 1
    if isinstance(part, Submatrix):
        return is_cut_from_whole(part)
    symmetric = isinstance(part, KernelOperator) and part.symmetric
    return symmetric or isinstance(part, KroneckerOperator | NoisyOperator) or part.independent_tasks() is not None

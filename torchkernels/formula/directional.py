"""A formula's derivatives along directions that travel with its points, as formulas on longer points.

A point x of A axes becomes (x, c, u) of 2A + 1, and stands for the observation c · f(x) + uᵀ∇f(x). Each term gains
terms for its own derivatives, so a pair still costs time linear in A.
"""

import math
from dataclasses import replace
from functools import lru_cache, reduce
from typing import NamedTuple

from .graph import ONE, ZERO, Expr, X, Y, absolute, if_less, multiply, node, quantity, rewrite
from .limits import continued, is_smooth_on_axis, one_sided
from .primitives import PRIMITIVES, derivative, differential
from .strides import beside
from .terms import Formula, Term, formula


class Directional(NamedTuple):
    both: Formula
    """The covariance of two observations."""
    one: Formula
    """c · the covariance of the row's value and the column's observation. Its gradient in the row's (c, x) gives the
    covariances with the row's value and all its partial derivatives at once. Its parameters are constants."""
    is_smooth: Formula | None
    """On the plain points: 1 between a point and itself if the derivatives exist, and 0 if not. None if they do."""
    needs_float64: bool


def has_directions(base: Formula) -> bool:
    """Other distances than the Euclidean have no curvature at 0, whatever is made of them."""
    return all(term.is_euclidean or not term.distance for term in base.terms)


def _as_sums(base: Formula) -> tuple[Expr, list[Term], list[Expr]]:
    """The profile and terms with a term for each factor of a product, which may be 0, and the factors' conditions."""
    terms: list[Term] = []
    values, conditions = [], []
    for term in base.terms:
        own = [term]
        if term.reduction == "product":
            factor = replace(term, element=one_sided(term.element), reduction="sum", size=1)
            own = [replace(factor, axis=term.axis + axis, weight=term.weight + axis) for axis in range(term.size)]
            conditions.append(is_smooth_on_axis(factor.element))
        values.append(reduce(multiply, map(quantity, range(len(terms), len(terms) + len(own)))))
        terms += own
    profile = rewrite(base.profile, lambda found: values[found.data] if found.op == "quantity" else found)
    return profile, terms, conditions


def _observed(profile: Expr, terms: list[Term], side: Expr, num_axes: int) -> Expr:
    """c · profile + uᵀ∇profile, for the (c, u) of one `side`. Appends the terms that it needs."""
    tangents = {}
    for index, term in enumerate(list(terms)):
        slope = derivative(term.element, side, again=True) if term.axis < num_axes else ZERO
        if slope is not ZERO:
            tangents[quantity(index)] = quantity(len(terms))
            terms.append(replace(term, element=slope * beside(side, num_axes + 1), distance=False))
    return _coefficient(terms, side, num_axes) * profile + differential(profile, tangents, again=True)


def _coefficient(terms: list[Term], side: Expr, num_axes: int) -> Expr:
    terms.append(Term(side, num_axes, 0, 1, fixed_weight=True))
    return quantity(len(terms) - 1)


def _constant_parameters(root: Expr, weights: bool = False) -> Expr:
    kinds = ("parameter", "weight") if weights else ("parameter",)
    return rewrite(root, lambda found: node("detach", found) if found.op in kinds else found)


@lru_cache(maxsize=256)
def directional(base: Formula) -> Directional:
    profile, terms, conditions = _as_sums(base)
    squared = tuple(quantity(index) for index, term in enumerate(terms) if term.is_euclidean)
    profile, is_smooth, needs_float64 = continued(profile, squared)

    def built(root: Expr, terms: list[Term], num_axes: int = 2 * base.num_axes + 1) -> Formula:
        return formula(node("whole", root), tuple(terms), num_axes, base.num_parameters, False, False)

    if any(PRIMITIVES[found.op].singular for found in base.nodes if found.args):
        slopes = [derivative(profile, quantity(index)) for index in range(len(terms))]
        conditions += [if_less(absolute(slope), math.inf, 1, 0) for slope in slopes]
    verdict = reduce(multiply, conditions, is_smooth)
    check = None if verdict is ONE else built(verdict, terms, base.num_axes)

    with_column = _observed(profile, terms, Y, base.num_axes)
    fixed = [replace(term, element=_constant_parameters(term.element, not term.fixed_weight)) for term in terms]
    one = built(_coefficient(fixed, X, base.num_axes) * _constant_parameters(with_column), fixed)
    return Directional(built(_observed(with_column, terms, X, base.num_axes), terms), one, check, needs_float64)

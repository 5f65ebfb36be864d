"""The functions of a pair of points that a product or a gradient sums. An approximation must serve them all."""

from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

from .graph import ONE, ZERO, Expr, factors, ordered, quantity, substitute
from .primitives import derivative
from .terms import ADJOINT, Formula, Term, formula

Task = Literal["product", "parameters", "rows"]
"""A product, a gradient in the parameters, or one in the rows as well."""


class Functions(NamedTuple):
    terms: tuple[Term, ...]
    roots: tuple[Expr, ...]
    falling: tuple[Expr, ...] = ()
    """The parts of them whose value across a gap bounds their magnitude beyond it."""


def _slopes(whole: Formula, slots: range) -> Functions:
    """The derivatives in the learnable parameters and then the row's axes, which `slots` numbers in that order."""
    terms, roots = list(whole.gradient.terms), dict.fromkeys(slots, ZERO)
    for index, slope in whole.gradient.parameter_slopes.items():
        if (slot := whole.learnable.index(index)) in slots:
            roots[slot] = slope
    for through in whole.gradient.through_terms:
        term = through.term
        for first, per_axis, slope in whole.axis_sums(through, True):
            summed = replace(term, element=substitute(slope, {ADJOINT: ONE}), reduction="sum", distance=False)
            for axis in range(term.size if per_axis else 1):
                if first + axis in slots:
                    own = replace(summed, axis=term.axis + axis, weight=term.weight + axis, size=1)
                    terms.append(own if per_axis else summed)
                    roots[first + axis] += through.adjoint * quantity(len(terms) - 1)
    return Functions(tuple(terms), tuple(roots.values()))


@lru_cache(maxsize=1024)
def row_slope(whole: Formula, axis: int) -> Formula:
    """The formula of the derivative in one axis of the row."""
    slot = len(whole.learnable) + axis
    terms, (root,), _ = _slopes(whole, range(slot, slot + 1))
    return formula(root, terms, whole.num_axes, whole.num_parameters, False, False)


def _shapes(roots: list[Expr]) -> tuple[Expr, ...]:
    """Without their uniform factors: a term whose scale is 0 adds nothing to k, but has a gradient."""
    return tuple(dict.fromkeys(factors(root)[1] for root in roots if root is not ZERO))


@lru_cache(maxsize=1024)
def summed(whole: Formula, task: Task) -> Functions:
    """What an interpolant must match, up to factors."""
    if task == "product":
        return Functions(whole.terms, (factors(whole.profile)[1],))
    terms, roots, _ = _slopes(whole, range(len(whole.learnable) + (task == "rows") * whole.num_axes))
    return Functions(terms, _shapes([whole.profile, *roots]))


@lru_cache(maxsize=1024)
def envelopes(whole: Formula, task: Task) -> Functions:
    """What must all have died out before a pair of boxes is skipped. They are far fewer than `summed` on many axes."""
    if task == "product":
        return summed(whole, task)._replace(falling=whole.falling)
    weights = {found.args[0] for found in whole.nodes if found.op == "unit"}
    scalars = [found for found in ordered([whole.profile]) if found.op == "parameter" and found not in weights]
    quantities = list(map(quantity, range(len(whole.terms))))
    roots = [whole.profile, *(derivative(whole.profile, scalar) for scalar in scalars)]
    for symbol, term in zip(quantities, whole.terms, strict=True):
        # A distance's derivatives in its weights and its points grow no faster than the distance.
        slope = derivative(whole.profile, symbol)
        roots.append(slope * symbol if term.distance else slope)
    # These may rise before they fall, but not once the part that they belong to has died out.
    tails = [derivative(part, symbol) for part in whole.falling for symbol in (*scalars, *quantities)]
    return Functions(whole.terms, _shapes(roots), _shapes([*whole.falling, *tails]))

"""A kernel's whole formula: reductions over the axes of two points, and a profile that combines them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache, partial, reduce
from typing import Any, Literal, NamedTuple

from .graph import (
    ONE,
    TINY,
    WEIGHT,
    ZERO,
    Expr,
    X,
    Y,
    add,
    factors,
    if_equal,
    if_less,
    multiply,
    node,
    ordered,
    parameter,
    quantity,
    rewrite,
    square,
    substitute,
)
from .primitives import derivative

DIFFERENCE = (X - Y) * WEIGHT  # Subtracting first keeps the digits of points far from the origin.
SQUARED_DIFFERENCE = square(DIFFERENCE)
PRODUCT = node("mul", X, node("mul", WEIGHT, Y))
SUM = node("add", X, Y)
ADJOINT = node("adjoint")  # The derivative of a loss in a term's value, for one pair.
TOTAL = node("total")  # A term's running value during its reduction.


@dataclass(frozen=True)
class Term:
    """Reduces `element` over `size` axes, which start at column `axis` of the points and entry `weight` of the
    parameters. An element may use parameters and earlier terms."""

    element: Expr
    axis: int
    weight: int
    size: int
    reduction: Literal["sum", "product", "max"] = "sum"
    distance: bool = False
    """Whether the element is non-negative and grows with |x − y|."""
    fixed_weight: bool = False
    """Whether all axes have the same weight, which takes no gradient through this term."""

    @property
    def initial(self) -> float:
        return 1.0 if self.reduction == "product" else 0.0

    @property
    def step(self) -> Expr:
        """The running total after one more axis."""
        if self.reduction == "max":
            return if_equal(TOTAL, TOTAL, if_less(self.element, TOTAL, TOTAL, self.element), TOTAL)
        return node("add" if self.reduction == "sum" else "mul", TOTAL, self.element)

    @property
    def symmetric(self) -> bool:
        return self.distance or self.element in (PRODUCT, SUM)

    @property
    def is_euclidean(self) -> bool:
        return self.element is SQUARED_DIFFERENCE and self.reduction == "sum"

    @property
    def is_dot(self) -> bool:
        return self.element is PRODUCT and self.reduction == "sum"


class TermGradient(NamedTuple):
    """How one term passes a gradient on. The last three are expressions for one axis, linear in `ADJOINT`."""

    term: Term
    adjoint: Expr
    """∂profile/∂term."""
    weight_slope: Expr
    point_slope: Expr
    parameter_slopes: dict[int, Expr]


class Gradient(NamedTuple):
    """What a tile loop needs for the gradient in the parameters and the row points."""

    terms: tuple[Term, ...]
    """The formula's terms, then the helpers that its products and maxima need."""
    parameter_slopes: dict[int, Expr]
    through_terms: tuple[TermGradient, ...]

    def passing(self, wants_rows: bool) -> list[TermGradient]:
        """The terms that have a gradient to pass on."""
        return [
            through
            for through in self.through_terms
            if wants_rows or through.parameter_slopes or through.weight_slope is not ZERO
        ]

    @property
    def may_fuse_rounding(self) -> bool:
        """A product's gradient divides by a recomputed element, which near 0 must round exactly as it did before."""
        return all(term.reduction != "product" for term in self.terms)


@dataclass(frozen=True, eq=False)
class Formula:
    """k(x, y) for points of `num_axes` columns. Build it with `formula`, so that equal ones are one object."""

    profile: Expr
    terms: tuple[Term, ...]
    num_axes: int
    num_parameters: int
    smooth: bool
    """Whether the profile's slope in each squared distance is of order 1, also at 0."""
    decays: bool
    """Whether k is non-negative and never grows with any distance, so that a gap between points bounds it."""
    falling: tuple[Expr, ...]
    """The parts of the profile of which that is true, up to a factor."""

    def __reduce__(self) -> tuple[Any, ...]:
        return formula, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def nodes(self) -> list[Expr]:
        return ordered([self.profile, *(term.element for term in self.terms)])

    @cached_property
    def fusable(self) -> bool:
        return all(found.op != "call" for found in self.nodes)

    @cached_property
    def symmetric(self) -> bool:
        """Whether k(x, y) = k(y, x) by construction."""
        return all(term.symmetric for term in self.terms)

    @cached_property
    def transposed(self) -> Formula:
        """The formula of k(y, x)."""
        terms = tuple(
            term if term.symmetric else replace(term, element=substitute(term.element, {X: Y, Y: X}))
            for term in self.terms
        )
        return formula(self.profile, terms, self.num_axes, self.num_parameters, self.smooth, self.decays, self.falling)

    @cached_property
    def low_rank(self) -> bool:
        """Whether k is a constant plus multiples of dot products."""
        return all(
            term.is_dot and derivative(self.profile, quantity(index)).uniform for index, term in enumerate(self.terms)
        ) and not any(found.op in ("if_less", "if_equal", "floor") for found in self.nodes)

    @cached_property
    def learnable(self) -> tuple[int, ...]:
        """The parameters that can have a gradient: all but fixed weights and the entries of tables."""
        weights = {term.weight + axis for term in self.terms if not term.fixed_weight for axis in range(term.size)}
        return tuple(sorted(weights | set(self.scalars)))

    @cached_property
    def scalars(self) -> tuple[int, ...]:
        """The parameters that are neither weights nor the entries of tables."""
        return tuple(found.data for found in self.nodes if found.op == "parameter")

    @cached_property
    def has_tables(self) -> bool:
        return any(found.op == "lookup" for found in self.nodes)

    @cached_property
    def gradient(self) -> Gradient:
        terms, through = list(self.terms), []
        for index, term in enumerate(self.terms):
            adjoint = derivative(self.profile, quantity(index))
            if adjoint is ZERO:
                continue
            if term.distance:
                # Coincident points add nothing: exactly so for a smooth kernel, by convention at a kink.
                adjoint = if_less(quantity(index), TINY, 0, adjoint)
            share = ADJOINT * _share(term, quantity(index), terms)
            slopes = {slot: share * slope for slot, slope in _slopes_by_parameter(term.element).items()}
            weight_slope, point_slope = (share * derivative(term.element, symbol) for symbol in (WEIGHT, X))
            through.append(
                TermGradient(term, adjoint, ZERO if term.fixed_weight else weight_slope, point_slope, slopes)
            )
        return Gradient(tuple(terms), _slopes_by_parameter(self.profile), tuple(through))

    def axis_sums(self, through: TermGradient, wants_rows: bool) -> list[tuple[int, bool, Expr]]:
        """What each axis of a term adds to a row's sums: the slot, whether each axis has its own, and the slope.

        The sums are those of the learnable parameters, and then of the row's axes.
        """
        term, learnable = through.term, self.learnable
        sums = [(learnable.index(index), False, slope) for index, slope in through.parameter_slopes.items()]
        if not term.fixed_weight:
            sums.append((learnable.index(term.weight), True, through.weight_slope))
        if wants_rows:
            sums.append((len(learnable) + term.axis, True, through.point_slope))
        return [(slot, per_axis, slope) for slot, per_axis, slope in sums if slope is not ZERO]


_interned = lru_cache(maxsize=4096)(Formula)


def formula(
    profile: Expr,
    terms: tuple[Term, ...],
    num_axes: int,
    num_parameters: int,
    smooth: bool,
    decays: bool,
    falling: tuple[Expr, ...] = (),
) -> Formula:
    if decays and not (falling or profile.uniform):
        falling = (factors(profile)[1],)
    return _interned(profile, terms, num_axes, num_parameters, smooth, decays, falling)


def _slopes_by_parameter(root: Expr) -> dict[int, Expr]:
    slopes = {found.data: derivative(root, found) for found in ordered([root]) if found.op == "parameter"}
    return {index: slope for index, slope in slopes.items() if slope is not ZERO}


def _share(term: Term, total: Expr, terms: list[Term]) -> Expr:
    """∂total/∂element. Appends the helper terms that it needs to `terms`."""

    def helper(element: Expr, reduction: Literal["sum", "product"]) -> Expr:
        terms.append(replace(term, element=element, reduction=reduction, distance=False))
        return quantity(len(terms) - 1)

    if term.reduction == "max":
        is_largest = if_equal(term.element, total, 1, 0)
        return is_largest / helper(is_largest, "sum")
    if term.reduction == "product":
        # The product of the other axes, also where this one is 0.
        is_zero, nonzero = if_equal(term.element, 0, 1, 0), if_equal(term.element, 0, 1, term.element)
        return if_equal(helper(is_zero, "sum"), is_zero, helper(nonzero, "product") / nonzero, 0)
    return ONE


def norm_terms(
    order: float, axis: int, weight: int, size: int, index: int, fixed_weight: bool
) -> tuple[tuple[Term, ...], Expr]:
    """The terms of ‖x − y‖ under a p-norm, numbered from `index`, and the norm in terms of them."""
    magnitude = node("abs", DIFFERENCE)
    largest = Term(magnitude, axis, weight, size, "max", distance=True, fixed_weight=fixed_weight)
    if order == math.inf:
        return (largest,), quantity(index)
    if order <= 3:
        element = SQUARED_DIFFERENCE if order == 2 else magnitude**order
        return (replace(largest, element=element, reduction="sum"),), quantity(index) ** (1 / order)
    # High powers would overflow, so they are taken relative to the largest difference.
    unit = node("detach", if_less(quantity(index), TINY, 1, quantity(index)))
    powers = replace(largest, element=(magnitude / unit) ** order, reduction="sum")
    return (largest, powers), unit * quantity(index + 1) ** (1 / order)


CONSTANT = formula(parameter(0), (), 0, 1, True, True)


@lru_cache(maxsize=4096)
def combine(parts: tuple[Formula, ...], first_axes: tuple[int, ...], product: bool) -> Formula:
    """The sum or product of `parts`, whose parameters are concatenated and whose axes start at `first_axes`."""
    profiles: list[Expr] = []
    terms: list[Term] = []
    falling: list[Expr] = []
    num_parameters = 0
    for part, first_axis in zip(parts, first_axes, strict=True):
        shifted = partial(renumbered, of_parameter=num_parameters.__add__, of_term=len(terms).__add__)
        profiles.append(shifted(part.profile))
        falling += map(shifted, part.falling)
        terms += [
            replace(
                term, element=shifted(term.element), axis=term.axis + first_axis, weight=term.weight + num_parameters
            )
            for term in part.terms
        ]
        num_parameters += part.num_parameters
    return formula(
        reduce(multiply if product else add, profiles),
        tuple(terms),
        max(first_axis + part.num_axes for part, first_axis in zip(parts, first_axes, strict=True)),
        num_parameters,
        all(part.smooth for part in parts),
        all(part.decays for part in parts),
        tuple(falling),
    )


def renumbered(root: Expr, of_parameter: Callable[[int], int], of_term: Callable[[int], int]) -> Expr:
    """`root` for a formula whose parameters and terms lie elsewhere."""

    def moved(found: Expr) -> Expr:
        if found.op == "lookup":
            return node("lookup", *found.args, data=(of_parameter(found.data[0]), *found.data[1:]))
        if found.op == "parameter":
            return parameter(of_parameter(found.data))
        return quantity(of_term(found.data)) if found.op == "quantity" else found

    return rewrite(root, moved)

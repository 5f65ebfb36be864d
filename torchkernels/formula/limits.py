"""What a formula's derivatives are at zero distance, where evaluating them would give 0/0 or ∞·0."""

import math
from functools import cache, reduce
from typing import NamedTuple

from .graph import ONE, TINY, WEIGHT, ZERO, Expr, X, Y, absolute, if_equal, if_less, node, ordered, rewrite, substitute
from .primitives import PRIMITIVES, derivative

_RADIUS = node("radius")
_KINK = 1e-6  # Of the curvature. A slope at 0 that is smaller is what rounding left of terms that cancel.
_ROUNDING = 1e-12  # What float64 may leave of a sum that is 0, relative to its terms.
_UNDEFINED_AT_ZERO = ("log", "log2", "finite_log2", "abs", "if_less", "if_equal")
# Squared distances under which the limit stands in for the formula.
_OVERFLOW_IN_FLOAT32, _OVERFLOW_IN_FLOAT64 = 1e-20, 1e-80  # Three derivatives of a root, or of a logarithm.
_CANCELLATION = 1e-16  # For a profile in r, the limit errs by r and the formula by float64's ε/r.


class _Series(NamedTuple):
    """f = value + kink · r + slope · r² + o(r²)."""

    value: Expr
    kink: Expr
    slope: Expr

    @property
    def is_smooth(self) -> Expr:
        """1 or 0."""
        return _all(_is_finite(self.slope), if_less(_KINK * absolute(self.slope), absolute(self.kink), 0, 1))


def _is_finite(value: Expr) -> Expr:
    return if_less(absolute(value), math.inf, 1, 0)


def _all(*conditions: Expr) -> Expr:
    return reduce(lambda rest, condition: if_equal(condition, 1, rest, 0), conditions, ONE)


def _at_zero(root: Expr, *symbols: Expr) -> Expr:
    """Products with 0 are dropped, so that no later derivative multiplies them by an infinite slope."""

    def rule(found: Expr) -> Expr:
        zeros = [arg is ZERO for arg in found.args]
        vanishes = {"add": all(zeros), "sub": all(zeros), "div": zeros == [True, False]}.get(
            found.op, found.op in ("mul", "square", "sqrt", "abs") and any(zeros)
        )
        return ZERO if vanishes or found in symbols else found

    return rewrite(root, rule)


def _vanishes(argument: Expr, squared: Expr) -> bool:
    return not argument.uniform and _at_zero(argument, squared) is ZERO


def one_sided(root: Expr) -> Expr:
    """With the slope of |a| at 0 taken from the right. A smooth function of |a| then has its true curvature there."""
    return rewrite(root, lambda found: if_less(a := found.args[0], 0, -a, a) if found.op == "abs" else found)


def _series(root: Expr, squared: Expr) -> _Series:
    """Each root of the `squared` distance becomes a multiple of r, which is then a variable of its own."""

    def in_radius(found: Expr) -> Expr:
        if found.op != "sqrt" or not _vanishes(found.args[0], squared):
            return found
        rate = _at_zero(derivative(found.args[0], squared), squared)
        return _RADIUS if rate is ONE else node("sqrt", rate) * _RADIUS

    split = one_sided(rewrite(root, in_radius))
    kink = derivative(split, _RADIUS, again=True)
    slope = derivative(split, squared, again=True) + derivative(kink, _RADIUS, again=True) / 2
    return _Series(*[_at_zero(part, squared, _RADIUS) for part in (split, kink, slope)])


def slope_with_limits(
    root: Expr, target: Expr, distances: tuple[Expr, ...], squared: tuple[Expr, ...], higher_order: bool
) -> Expr:
    """∂root/∂target, with its limit where one of the `distances` is 0 if that is finite, and 0 if not.

    Args:
        squared: Those of the distances that are squared and Euclidean.
        higher_order: Whether more than a first derivative is taken. That one needs no limit: 0 multiplies it.
    """
    slope = derivative(root, target, again=higher_order)
    if slope is ZERO:
        return slope
    if not higher_order:
        return if_less(target, TINY, 0, slope) if target in distances else slope
    limit = ZERO
    if target in squared:
        series = _series(root, target)
        limit = node("detach", if_equal(series.is_smooth, 1, series.slope, 0))
    singular = reduce(lambda rest, distance: if_less(distance, TINY, limit, rest), distances, slope)
    return if_less(absolute(slope), math.inf, slope, singular)


class Continued(NamedTuple):
    profile: Expr
    """Equal to the one given, with derivatives that are right at zero distance too."""
    is_smooth: Expr
    """1 or 0: whether it has a curvature there."""
    needs_float64: bool
    """Whether its derivatives lose digits between near points."""


def _singularities(profile: Expr, squared: Expr) -> set[str]:
    """The operations whose derivatives may fail where the `squared` distance is 0."""

    def critical(found: Expr) -> tuple[Expr, ...]:
        if found.op == "div":
            return found.args[1:]
        return found.args[:2] if found.op in _UNDEFINED_AT_ZERO or PRIMITIVES[found.op].singular else ()

    calls = [found for found in ordered([profile]) if found.args]
    return {found.op for found in calls if any(_vanishes(arg, squared) for arg in critical(found))}


def _has_no_plateau(limit: Expr, near: Expr, far: Expr) -> Expr:
    """A formula that guards its own 0/0 with a branch is flat at 0, although its slope does not tend to 0."""
    return if_equal(limit, 0, if_less(absolute(far) / 2, absolute(near), 0, 1), 1)


def _keeps_clear(call: Expr, squared: tuple[Expr, ...]) -> Expr:
    """Whether no dot product takes `call` to its singularity, as in acos(xᵀy). It has no series in a distance there."""
    argument = call.args[0]
    others = [found for found in ordered([argument]) if found.op == "quantity" and found not in squared]
    if not others or _at_zero(argument, *squared) is ZERO:
        return ONE
    gap = 1 - absolute(argument) if call.op in ("asin", "acos") else absolute(argument)
    reach = sum((absolute(derivative(argument, found) * found) for found in others), ZERO)
    return if_less(_ROUNDING * reach, gap, 1, 0)


def continued(profile: Expr, squared: tuple[Expr, ...]) -> Continued:
    """Gives each largest part of `profile` that is singular in just one `squared` distance a branch for near pairs."""
    singular = {symbol: kinds for symbol in squared if (kinds := _singularities(profile, symbol))}
    under: dict[Expr, set[Expr]] = {}
    for found in ordered([profile]):
        under[found] = {found} if found in singular else set().union(*[under[arg] for arg in found.args])
    conditions = [_keeps_clear(found, squared) for found in under if found.op in ("sqrt", "pow", "asin", "acos")]
    conditions = [condition for condition in conditions if condition is not ONE]

    @cache
    def mended(part: Expr) -> Expr:
        if len(under[part]) != 1:
            return node(part.op, *map(mended, part.args), data=part.data) if under[part] else part
        (symbol,) = under[part]
        series, slope = _series(part, symbol), derivative(part, symbol)
        probes = [substitute(slope, {symbol: ZERO + distance}) for distance in (1e-10, 1e-6)]
        conditions.extend([series.is_smooth, _has_no_plateau(series.slope, *probes)])
        cutoff = ZERO + (_OVERFLOW_IN_FLOAT32 if singular[symbol] == {"matern"} else _OVERFLOW_IN_FLOAT64)
        if "sqrt" in singular[symbol]:
            # The distance may not be in lengthscales, and the slope says what one is.
            own = _CANCELLATION * absolute(series.value / series.slope)
            cutoff = if_less(cutoff, own, if_less(own, _CANCELLATION, own, _CANCELLATION), cutoff)
        return if_less(symbol, cutoff, series.value + series.slope * symbol, part)

    result = mended(profile)
    return Continued(result, _all(*conditions), any(kinds != {"matern"} for kinds in singular.values()))


def is_smooth_on_axis(element: Expr) -> Expr:
    """1 or 0: whether a `one_sided` function of one axis's difference has a curvature where that is 0."""
    slope = derivative(element, X, again=True)
    curvature = derivative(slope, X, again=True)

    def at(root: Expr, difference: float) -> Expr:
        return substitute(root, {X: ZERO + difference, Y: ZERO, WEIGHT: ONE})

    series = _Series(ZERO, at(slope, 1e-100) - at(slope, -1e-100), at(curvature, 0))
    return _all(series.is_smooth, _has_no_plateau(series.slope, at(curvature, 1e-4), at(curvature, 1e-2)))

"""Elementary and special functions as branch-free arithmetic, for backends that lack them or have slow ones."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from .graph import Expr, absolute, clamp, if_equal, if_less, node, polynomial, sqrt, square

LN2 = math.log(2)


@cache
def _economised(taylor: Callable[[int], float], low: float, high: float, dtype: torch.dtype) -> tuple[float, ...]:
    """The shortest polynomial that equals a Taylor series on [low, high] to the dtype's precision."""
    series = np.polynomial.Polynomial([taylor(n) for n in range(32)])
    chebyshev = series.convert(kind=np.polynomial.Chebyshev, domain=[low, high])
    return tuple(chebyshev.trim(torch.finfo(dtype).eps / 4).convert(kind=np.polynomial.Polynomial).coef)


def _exp2_tail(n: int) -> float:
    return LN2 ** (n + 1) / math.factorial(n + 1)


def _expm1_tail(n: int) -> float:
    return 1 / math.factorial(n + 2)


def _atanh_series(n: int) -> float:
    return 2 / LN2 / (2 * n + 1)


def _log1p_tail(n: int) -> float:
    return (-1) ** (n + 1) / (n + 2)


def _sine_tail(n: int) -> float:
    return (-1) ** (n + 1) / math.factorial(2 * n + 3)


def _atan_tail(n: int) -> float:
    return (-1) ** (n + 1) / (2 * n + 3)


def _erf_series(n: int) -> float:
    return 2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1)


@cache
def _scaled_erfc(dtype: torch.dtype) -> tuple[float, ...]:
    """exp(x²)·erfc(x) for x in [1, 6], as a polynomial in t = 5.6/(1 + x) − 1.8, which then fills [−1, 1]."""
    exact = np.vectorize(lambda t: math.exp((x := 5.6 / (t + 1.8) - 1) ** 2) * math.erfc(x))
    chebyshev = np.polynomial.Chebyshev.interpolate(exact, 6 if dtype == torch.float32 else 17)
    return tuple(chebyshev.convert(kind=np.polynomial.Polynomial).coef)


def exp2(x: Expr, dtype: torch.dtype) -> Expr:
    # At the clamp's ends the power of two is exactly 0 and infinity.
    top = math.frexp(torch.finfo(dtype).max)[1]
    x = clamp(x, 1 - top, top)
    whole = node("floor", x)
    return polynomial(x - whole, (1, *_economised(_exp2_tail, 0, 1, dtype))) * node("power_of_two", whole)


def finite_log2(x: Expr, dtype: torch.dtype) -> Expr:
    """Right for positive, normal numbers, and NaN. Infinity counts as the next power of two."""
    mantissa = node("mantissa", x)
    ratio = (mantissa - 1) / (mantissa + 1)
    return if_equal(
        x, x, node("exponent", x) + ratio * polynomial(square(ratio), _economised(_atanh_series, 0, 0.0295, dtype)), x
    )


def log2(x: Expr, dtype: torch.dtype) -> Expr:
    return if_less(x, math.inf, if_less(0, x, finite_log2(x, dtype), if_equal(x, 0, -math.inf, math.nan)), x)


def nearest_integer(x: Expr, dtype: torch.dtype) -> Expr:
    """For |x| under 1/(2·eps). On a GPU, two additions are quicker than a rounding instruction."""
    shift = 1.5 / torch.finfo(dtype).eps
    return x + shift - shift


def expm1(x: Expr, dtype: torch.dtype) -> Expr:
    near = x * polynomial(x, (1, *_economised(_expm1_tail, -0.5, 0.5, dtype)))
    return if_less(absolute(x), 0.5, near, node("exp", x) - 1)


def log1p(x: Expr, dtype: torch.dtype) -> Expr:
    near = x * polynomial(x, (1, *_economised(_log1p_tail, -0.25, 0.25, dtype)))
    return if_less(absolute(x), 0.25, near, node("log", x + 1))


def tanh(x: Expr, dtype: torch.dtype) -> Expr:
    grown = node("expm1", 2 * clamp(x, -20, 20))
    return grown / (grown + 2)


def sine(x: Expr, dtype: torch.dtype, shift: float = 0.0) -> Expr:
    """sin(x + shift·π), with π subtracted in two parts so that large arguments keep their phase."""
    half_turns = node("round", x / math.pi + shift)
    pi_high = torch.tensor(math.pi, dtype=dtype).item()
    multiple = half_turns - shift
    rest = clamp(x - multiple * pi_high - multiple * math.sin(pi_high), -1.6, 1.6)
    sign = 1 - 4 * absolute(half_turns / 2 - node("round", half_turns / 2))
    return sign * rest * polynomial(square(rest), (1, *_economised(_sine_tail, 0, 2.56, dtype)))


def atan2(y: Expr, x: Expr, dtype: torch.dtype) -> Expr:
    """Folded into an angle within π/8 of 0 or of π/4, which takes one division. The sign of a zero is ignored."""
    rise, run = absolute(y), absolute(x)
    low, high = if_less(run, rise, run, rise), if_less(run, rise, rise, run)
    edge = math.tan(math.pi / 8) * high
    ratio = if_less(edge, low, low - high, low) / if_less(edge, low, low + high, if_equal(high, 0, 1, high))
    angle = ratio * polynomial(square(ratio), (1, *_economised(_atan_tail, 0, 0.172, dtype)))
    angle = if_less(edge, low, angle + math.pi / 4, angle)
    angle = if_less(run, rise, math.pi / 2 - angle, angle)
    angle = if_less(x, 0, math.pi - angle, angle)
    return if_less(y, 0, -angle, angle)


def other_leg(x: Expr) -> Expr:
    """√(1 − x²), with all its digits near ±1."""
    return sqrt((1 - x) * (1 + x))


def erf(x: Expr, dtype: torch.dtype) -> Expr:
    size = clamp(absolute(x), high=6)  # Beyond it, erf is 1 in float64.
    near = x * polynomial(square(x), _economised(_erf_series, 0, 1, dtype))
    far = 1 - node("exp", -square(size)) * polynomial(5.6 / (1 + size) - 1.8, _scaled_erfc(dtype))
    return if_less(size, 1, near, if_less(x, 0, -far, far))


def spherical_bessel(s: Expr, order: int, dtype: torch.dtype) -> Expr:
    """j_n(r)/rⁿ at s = r². Order 0 is sin(r)/r, and each order's derivative in s is −½ times the next."""
    r = sqrt(s)
    previous, current = node("cos", r), node("sin", r) / r
    for n in range(order):
        previous, current = current, ((2 * n + 1) * current - previous) / s
    series = [
        (-0.5) ** k / math.factorial(k) / math.prod(range(1, 2 * (order + k) + 2, 2))
        for k in range(6 if dtype == torch.float32 else 10)
    ]
    return if_less(s, 1, polynomial(s, series), current)


def half_integer_matern(s: Expr, order: int, rate: float) -> Expr:
    """The Matérn profile with ν = order + ½, at z = rate·√s."""
    # Far away the exponential is 0, and a high-order polynomial must not overflow first.
    r = sqrt(s) if order < 3 else clamp(sqrt(s), high=1000 / rate)
    coefficients = [math.comb(order, i) * (2 * rate) ** i / math.perm(2 * order, i) for i in range(order + 1)]
    return polynomial(r, coefficients) * node("exp", -rate * r)

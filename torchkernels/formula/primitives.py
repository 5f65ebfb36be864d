"""The operations that formulas are made of: each one's derivative, and its spelling on every backend."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import elementary
from .elementary import LN2, other_leg
from .graph import ONE, ZERO, Expr, absolute, if_equal, if_less, node, ordered, square, wrap


@dataclass(frozen=True)
class Primitive:
    """An operation. A backend without a spelling for it evaluates its `expansion` into simpler ones."""

    slopes: Callable[..., Sequence[Expr | float]] | None = None
    """(result, *args) -> the partial derivative in each argument. None for a piecewise constant."""
    torch: Callable[..., Any] | None = None
    triton: str | None = None
    llvm: str | None = None
    """The method of `backends.cpu.vectors.Vectors` that emits it."""
    expansion: Callable[[Expr, Any], Expr] | None = None
    """(node, dtype) -> an equal expression."""
    singular: bool = False
    """Whether a slope can be infinite at 0."""


def _unary(function: Callable[..., Expr], **options: float) -> Callable[[Expr, Any], Expr]:
    return lambda call, dtype: function(call.args[0], dtype, **options)


def _matern_slope(result: Expr, s: Expr) -> list[Expr]:
    order, rate = result.data
    if order == 0:
        return [-rate / 2 * result / node("sqrt", s)]
    return [-(rate**2) / (4 * order - 2) * node("matern", s, data=(order - 1, rate))]


def _lookup_slopes(result: Expr, piece: Expr, knob: Expr) -> list[Expr]:
    start, size, stride, derivatives_left = result.data
    if not derivatives_left:
        raise NotImplementedError("Matérn kernels can be differentiated at most twice in their order nu.")
    return [ZERO, node("lookup", piece, knob, data=(start + stride, size, stride, derivatives_left - 1))]


def _pow_expansion(call: Expr, dtype: torch.dtype) -> Expr:
    base, exponent = call.args
    return if_equal(exponent, 0, 1, node("exp2", exponent * node("log2", base)))


@dataclass(frozen=True)
class Partial:
    """The partial derivative of an elementwise function that could not be traced, by autograd."""

    function: Callable[..., torch.Tensor]
    argument: int

    def __call__(self, *args: torch.Tensor) -> torch.Tensor:
        return torch.func.grad(lambda *inputs: self.function(*inputs).sum(), self.argument)(
            *torch.broadcast_tensors(*args)
        )


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(lambda _, a, b: (1, 1), torch.add, "{0} + {1}", "add"),
    "sub": Primitive(lambda _, a, b: (1, -1), torch.sub, "{0} - {1}", "sub"),
    "mul": Primitive(lambda _, a, b: (b, a), torch.mul, "{0} * {1}", "mul"),
    "div": Primitive(lambda result, a, b: (1 / b, -result / b), torch.div, "divide({0}, {1})", "div"),
    "square": Primitive(lambda _, a: [2 * a], lambda a: a * a, "{0} * {0}", "square"),
    "sqrt": Primitive(lambda result, a: [0.5 / result], torch.sqrt, "sqrt({0})", "sqrt", singular=True),
    "abs": Primitive(lambda _, a: [if_less(0, a, 1, if_less(a, 0, -1, 0))], torch.abs, "tl.abs({0})", "abs"),
    "floor": Primitive(None, torch.floor, "tl.floor({0})", "floor"),
    "round": Primitive(None, torch.round, llvm="round", expansion=_unary(elementary.nearest_integer)),
    "detach": Primitive(None, expansion=lambda call, _: call.args[0]),
    # The identity, through which a formula is not cut into pieces.
    "whole": Primitive(lambda _, a: [1], expansion=lambda call, _: call.args[0]),
    # A symbol, which a backend is given. See `strides`.
    "beside": Primitive(),
    # w/w₀, where w₀ is w's current value: 1, with a gradient. See `Pair.distance`.
    "unit": Primitive(lambda _, a: [1 / node("detach", a)], expansion=lambda call, _: ONE),
    "if_less": Primitive(
        None,
        lambda a, b, then, otherwise: torch.where(a < b, then, otherwise),
        "tl.where({0} < {1}, {2}, {3})",
        "if_less",
    ),
    "if_equal": Primitive(
        None,
        lambda a, b, then, otherwise: torch.where(a == b, then, otherwise),
        "tl.where({0} == {1}, {2}, {3})",
        "if_equal",
    ),
    "exp": Primitive(lambda result, a: [result], torch.exp, expansion=_unary(lambda a, _: node("exp2", a / LN2))),
    "exp2": Primitive(lambda result, a: [LN2 * result], torch.exp2, "tl.exp2({0})", expansion=_unary(elementary.exp2)),
    "expm1": Primitive(lambda _, a: [node("exp", a)], torch.expm1, expansion=_unary(elementary.expm1)),
    "log": Primitive(lambda _, a: [1 / a], torch.log, expansion=_unary(lambda a, _: LN2 * node("log2", a))),
    "log2": Primitive(lambda _, a: [1 / LN2 / a], torch.log2, "log2({0})", expansion=_unary(elementary.log2)),
    "finite_log2": Primitive(
        lambda _, a: [1 / LN2 / a], torch.log2, "log2({0})", expansion=_unary(elementary.finite_log2)
    ),
    "log1p": Primitive(lambda _, a: [1 / (1 + a)], torch.log1p, expansion=_unary(elementary.log1p)),
    "pow": Primitive(
        lambda result, a, b: (b * node("pow", a, b - 1), if_equal(a, 0, 0, result * node("log", a))),
        torch.pow,
        expansion=_pow_expansion,
        singular=True,
    ),
    "sin": Primitive(lambda _, a: [node("cos", a)], torch.sin, expansion=_unary(elementary.sine)),
    "cos": Primitive(lambda _, a: [-node("sin", a)], torch.cos, expansion=_unary(elementary.sine, shift=0.5)),
    "tanh": Primitive(lambda result, a: [1 - square(result)], torch.tanh, expansion=_unary(elementary.tanh)),
    "atan2": Primitive(
        lambda _, y, x: (x / (square(x) + square(y)), -y / (square(x) + square(y))),
        torch.atan2,
        expansion=lambda call, dtype: elementary.atan2(call.args[0], call.args[1], dtype),
    ),
    "asin": Primitive(
        lambda _, a: [1 / other_leg(a)],
        torch.asin,
        expansion=_unary(lambda a, _: node("atan2", a, other_leg(a))),
        singular=True,
    ),
    "acos": Primitive(
        lambda _, a: [-1 / other_leg(a)],
        torch.acos,
        expansion=_unary(lambda a, _: node("atan2", other_leg(a), a)),
        singular=True,
    ),
    "erf": Primitive(
        lambda _, a: [2 / math.sqrt(math.pi) * node("exp", -square(a))], torch.erf, expansion=_unary(elementary.erf)
    ),
    # These two take a squared distance, in which their derivatives at 0 are finite and free of cancellation.
    "matern": Primitive(
        _matern_slope, expansion=lambda call, _: elementary.half_integer_matern(call.args[0], *call.data), singular=True
    ),
    "bessel": Primitive(
        lambda result, s: [-0.5 * node("bessel", s, data=result.data + 1)],
        expansion=lambda call, dtype: elementary.spherical_bessel(call.args[0], call.data, dtype),
    ),
    # parameters[start + piece], whose derivative in the second argument lies `stride` entries further on.
    "lookup": Primitive(_lookup_slopes),
    # An untraced torch function, which only the torch backend can call.
    "call": Primitive(
        lambda result, *args: [node("call", *args, data=Partial(result.data, i)) for i in range(len(args))],
        singular=True,
    ),
    # a + b · c, which only lowering makes.
    "add_product": Primitive(torch=torch.addcmul),
    # The parts of a float, with the mantissa in [√½, √2).
    "power_of_two": Primitive(triton="power_of_two({0})", llvm="power_of_two"),
    "exponent": Primitive(llvm="exponent"),
    "mantissa": Primitive(llvm="mantissa"),
}


def derivative(root: Expr, symbol: Expr, again: bool = False) -> Expr:
    """∂root/∂symbol. `again` says that it will be differentiated in turn."""
    return differential(root, {symbol: ONE}, again)


def differential(root: Expr, moves: Mapping[Expr, Expr], again: bool = False) -> Expr:
    """Σ ∂root/∂symbol · moves[symbol]."""
    tangents: dict[Expr, Expr] = {}
    for current in ordered([root]):
        inner = [tangents[arg] for arg in current.args]
        if current in moves or all(tangent is ZERO for tangent in inner):
            tangents[current] = moves.get(current, ZERO)
        elif current.op in ("if_less", "if_equal"):
            tangents[current] = (if_less if current.op == "if_less" else if_equal)(*current.args[:2], *inner[2:])
        elif current.op == "lookup" and inner[1] is ZERO:
            tangents[current] = ZERO
        else:
            tangents[current] = _chain(current, inner, again)
    return tangents[root]


def _may_be_steep(call: Expr) -> bool:
    """Whether its first derivative can be infinite. Beyond ν = ½, only a later one of Matérn's is."""
    return PRIMITIVES[call.op].singular and not (call.op == "matern" and call.data[0])


def _chain(current: Expr, inner: list[Expr], again: bool) -> Expr:
    primitive, total = PRIMITIVES[current.op], ZERO
    if primitive.slopes is not None:
        for slope, tangent in zip(primitive.slopes(current, *current.args), inner, strict=True):
            change = slope * tangent
            if _may_be_steep(current) and not tangent.uniform:
                # Where an argument stands still, as α·r does in α at r = 0, an infinite slope contributes nothing.
                guarded = if_equal(tangent, 0, 0, change)
                # That branch has no derivative, so a finite slope must not take it.
                change = if_less(absolute(wrap(slope)), math.inf, change, guarded) if again else guarded
            total += change
    return total

"""Turns a function written in ordinary torch operations into an expression."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from types import FunctionType
from typing import Any, NoReturn

import torch

from . import graph
from .graph import ONE, ZERO, Expr, if_equal, if_less, node

_OURS = "torchkernels.kernels"


class UntraceableFormulaWarning(UserWarning):
    """A formula uses something that cannot be compiled, and runs on blocked torch."""


def _where(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if condition.op in ("if_less", "if_equal") and condition.args[2:] == (ONE, ZERO):
        return node(condition.op, *condition.args[:2], then, otherwise)
    return if_equal(condition, 0, otherwise, then)


def _extreme(a: Expr, b: Expr, largest: bool) -> Expr:
    chosen = if_less(a, b, b, a) if largest else if_less(b, a, b, a)
    return if_equal(b, b, chosen, b)


def _applying(op: str) -> Callable[..., Expr]:
    return lambda *args: node(op, *args)


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **{op: _applying(op) for op in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "floor")},
    **{name: _applying(op) for op in ("asin", "acos", "atan2") for name in (op, f"arc{op[1:]}")},
    **dict.fromkeys(("atan", "arctan"), lambda a: node("atan2", a, ONE)),
    "erf": _applying("erf"),
    "add": graph.add,
    "sub": graph.subtract,
    "mul": graph.multiply,
    "div": graph.divide,
    "truediv": graph.divide,
    "pow": graph.power,
    "neg": lambda a: -a,
    "abs": graph.absolute,
    "square": lambda a: a * a,
    "sqrt": graph.sqrt,
    "rsqrt": lambda a: 1 / graph.sqrt(a),
    "reciprocal": lambda a: 1 / a,
    "sign": lambda a: if_less(0, a, 1, if_less(a, 0, -1, 0)),
    "tan": lambda a: node("sin", a) / node("cos", a),
    "sinh": lambda a: (node("expm1", a) - node("expm1", -a)) / 2,
    "cosh": lambda a: (node("exp", a) + node("exp", -a)) / 2,
    "sigmoid": lambda a: node("exp", -_softplus(-a)),
    "softplus": lambda a: _softplus(a),
    "sinc": lambda a: node("bessel", (math.pi * a) ** 2, data=0),
    "relu": lambda a: if_less(0, a, a, if_equal(a, a, 0, a)),
    "clamp": lambda a, min=None, max=None: graph.clamp(a, min, max),
    "clamp_min": lambda a, min: graph.clamp(a, min),
    "clamp_max": lambda a, max: graph.clamp(a, high=max),
    "maximum": lambda a, b: _extreme(a, b, largest=True),
    "minimum": lambda a, b: _extreme(a, b, largest=False),
    "lt": lambda a, b: if_less(a, b, 1, 0),
    "gt": lambda a, b: if_less(b, a, 1, 0),
    "le": lambda a, b: if_equal(a, b, 1, if_less(a, b, 1, 0)),
    "ge": lambda a, b: if_equal(a, b, 1, if_less(b, a, 1, 0)),
    "eq": lambda a, b: if_equal(a, b, 1, 0),
    "ne": lambda a, b: if_equal(a, b, 0, 1),
    "and": graph.multiply,
    "or": lambda a, b: _where(a, ONE, b),
    "invert": lambda a: 1 - a,
    "where": _where,
    "ones_like": lambda a: ONE,
    "zeros_like": lambda a: ZERO,
}
_COMPARISONS = ("lt", "gt", "le", "ge", "eq", "ne")
_KEEP_MASKS = ("add", "mul", "and", "or", "invert")


def _softplus(a: Expr) -> Expr:
    return if_less(a, 0, node("log1p", node("exp", a)), a + node("log1p", node("exp", -a)))


def _operand(value: Any) -> Expr | None:
    if isinstance(value, Traced):
        return value.expr
    if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1 and not value.requires_grad):
        return graph.wrap(float(value))
    if value is None:
        return None
    raise TypeError(f"a {type(value).__name__} is not a number or a declared parameter")


def _apply(name: str, *args: Any, **kwargs: Any) -> Traced:
    """A `name` that ends in an underscore changes its first argument, as in torch."""
    plain = name.removesuffix("_")
    if plain not in _OPERATIONS:
        raise TypeError(f"torch.{name} has no fused form")
    on_masks = plain in _KEEP_MASKS and all(isinstance(arg, Traced) and arg.is_mask for arg in args)
    # Masks stay masks, so their sum is their union.
    operation = _OPERATIONS["or" if on_masks and plain == "add" else plain]
    expr = operation(*map(_operand, args), **{key: _operand(arg) for key, arg in kwargs.items()})
    if name != plain and isinstance(args[0], Traced):
        args[0].expr = expr
        return args[0]
    return Traced(expr, on_masks or plain in _COMPARISONS)


class Traced:
    """Stands in for a tensor, and records what is done to it."""

    __slots__ = ("expr", "is_mask")
    __array_ufunc__ = None  # Makes NumPy's scalars defer to our reflected operators.

    def __init__(self, expr: Expr, is_mask: bool = False) -> None:
        self.expr, self.is_mask = expr, is_mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Traced:
        name = func.__name__.strip("_") if func.__name__.startswith("_") else func.__name__
        return _apply(name.removeprefix("special_"), *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name == "where":
            return lambda condition, other: _apply(name, condition, self, other)
        if name.removesuffix("_") not in _OPERATIONS:
            raise AttributeError(f"Tensor.{name} has no fused form")
        return lambda *args, **kwargs: _apply(name, self, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError("it branches on a tensor's value (use torch.where)")


def _operator(name: str, reflected: bool) -> Callable[..., Traced]:
    return lambda *args: _apply(name, *(args[::-1] if reflected else args))


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or"):
    setattr(Traced, f"__i{_name}__", _operator(f"{_name}_", reflected=False))
    setattr(Traced, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Traced, f"__{_name}__", _operator(_name, reflected=False))
for _name in ("neg", "abs", "invert", *_COMPARISONS):
    setattr(Traced, f"__{_name}__", _operator(_name, reflected=False))


@dataclass(frozen=True)
class _Untraced:
    """A formula, called with its parameters in order."""

    function: Callable[..., torch.Tensor]
    names: tuple[str, ...]

    def __call__(self, argument: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
        return self.function(argument, **dict(zip(self.names, values, strict=True)))


def trace(function: Callable[..., Any], argument: Expr, parameters: Mapping[str, Expr]) -> Expr:
    """The expression for `function(argument, **parameters)`, or a node that calls it on tensors."""
    # A user's function may read anything, so it runs anew each time. Our own plain ones read only their arguments.
    is_pure = (
        type(function) is FunctionType and not function.__closure__ and function.__globals__.get("__package__") == _OURS
    )
    return (_trace_once if is_pure else _trace)(function, argument, *parameters.items())


def _trace(function: Callable[..., Any], argument: Expr, *named: tuple[str, Expr]) -> Expr:
    parameters = dict(named)
    try:
        result = _operand(function(Traced(argument), **{name: Traced(value) for name, value in parameters.items()}))
    except (TypeError, AttributeError, ValueError, RuntimeError) as failure:
        reason = str(failure)
    else:
        if result is not None:
            return result
        reason = "it returns None"
    untraced = _Untraced(function, tuple(parameters))
    _check_and_warn(untraced, reason)
    return node("call", argument, *parameters.values(), data=untraced)


_trace_once = lru_cache(maxsize=1024)(_trace)


def _check_and_warn(untraced: _Untraced, reason: str) -> None:
    name = getattr(untraced.function, "__qualname__", type(untraced.function).__name__)
    with torch.enable_grad():
        sample = untraced(torch.tensor([[0.5, 1.5], [1.0, 2.0]]), *[torch.ones(1, 1) for _ in untraced.names])
    if not torch.is_tensor(sample) or sample.shape != (2, 2):
        raise TypeError(f"{name} must be elementwise: it must return a tensor of its argument's shape.")
    if sample.requires_grad:
        raise TypeError(f"{name} uses a learnable tensor that would get no gradient. Declare it as a Hyperparameter.")
    _warn_once(f"{name} cannot be fused, because {reason}. It runs on blocked torch: right, in linear memory, slower.")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, UntraceableFormulaWarning, stacklevel=2)

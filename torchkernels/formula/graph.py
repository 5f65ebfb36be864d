"""Immutable expression nodes, and the arithmetic that keeps them simplified.

Equal expressions are the same object, so a node is its own cache key and common subexpressions are shared.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

_UNIFORM_LEAVES = ("constant", "parameter", "weight", "tiny")
_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
# A kernel builds its expression anew on every call, as it may depend on any attribute. This makes that cheap.
_remembered = lru_cache(maxsize=4096)


class Expr:
    """One operation. `uniform` says that its value is the same for every pair of points."""

    __slots__ = ("__weakref__", "args", "data", "op", "uniform")
    op: str
    args: tuple[Expr, ...]
    data: Any
    uniform: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.op, self.args, self.data)

    def __add__(self, other: Operand) -> Expr:
        return add(self, wrap(other))

    def __sub__(self, other: Operand) -> Expr:
        return subtract(self, wrap(other))

    def __rsub__(self, other: Operand) -> Expr:
        return subtract(wrap(other), self)

    def __mul__(self, other: Operand) -> Expr:
        return multiply(self, wrap(other))

    def __truediv__(self, other: Operand) -> Expr:
        return divide(self, wrap(other))

    def __rtruediv__(self, other: Operand) -> Expr:
        return divide(wrap(other), self)

    def __pow__(self, other: Operand) -> Expr:
        return power(self, wrap(other))

    def __neg__(self) -> Expr:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Expr | float


@_remembered
def _intern(op: str, args: tuple[Expr, ...], data: Any) -> Expr:
    key = (op, data, *map(id, args))
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.args, found.data = op, args, data
            found.uniform = all(arg.uniform for arg in args) if args else op in _UNIFORM_LEAVES
    return found


def node(op: str, *args: Operand, data: Hashable = None) -> Expr:
    return _intern(op, tuple(map(wrap, args)), data)


def wrap(value: Operand) -> Expr:
    return value if isinstance(value, Expr) else _intern("constant", (), float(value))


def parameter(index: int) -> Expr:
    """An entry of the parameter vector."""
    return _intern("parameter", (), index)


def quantity(index: int) -> Expr:
    """The value of a term: a reduction over axes, such as a squared distance."""
    return _intern("quantity", (), index)


ZERO, ONE = wrap(0), wrap(1)
TINY = node("tiny")  # The dtype's smallest normal number.
X, Y, WEIGHT = node("x"), node("y"), node("weight")  # One axis of the row point, the column point and a term.


def add(a: Expr, b: Expr) -> Expr:
    if a.op == b.op == "constant":
        return wrap(a.data + b.data)
    return b if a is ZERO else a if b is ZERO else node("add", a, b)


def subtract(a: Expr, b: Expr) -> Expr:
    if b.op == "constant" or a is ZERO:
        return a + -b
    return node("sub", a, b)


def factors(a: Expr) -> tuple[Expr, Expr]:
    """`a` as a uniform factor times a varying one. Tile loops apply the first outside their sums."""
    if a.uniform:
        return a, ONE
    return (a.args[0], a.args[1]) if a.op == "mul" and a.args[0].uniform else (ONE, a)


def _product(a: Expr, b: Expr) -> Expr:
    if a.op == b.op == "constant":
        return wrap(a.data * b.data)
    if a is ONE or b is ONE:
        return b if a is ONE else a
    return square(a) if a is b else node("mul", a, b)


@_remembered
def multiply(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ZERO:
        return ZERO
    (a_uniform, a_varying), (b_uniform, b_varying) = factors(a), factors(b)
    return _product(_product(a_uniform, b_uniform), _product(a_varying, b_varying))


@_remembered
def divide(a: Expr, b: Expr) -> Expr:
    if a is ZERO:
        return ZERO
    if b.op == "constant" and b.data:
        return a * (1 / b.data)
    if b.uniform and not a.uniform:
        return a * node("div", ONE, b)
    uniform, varying = factors(a)
    return node("div", a, b) if a.uniform else uniform * node("div", varying, b)


def square(a: Expr) -> Expr:
    return a.args[0] if a.op == "sqrt" else node("square", a)


def sqrt(a: Expr) -> Expr:
    uniform, varying = factors(a)
    if uniform.op == "square" and varying is not ONE:
        return absolute(uniform.args[0]) * sqrt(varying)
    return absolute(a.args[0]) if a.op == "square" else node("sqrt", a)


def absolute(a: Expr) -> Expr:
    return a if a.op in ("abs", "sqrt", "square") else node("abs", a)


@_remembered
def power(base: Expr, exponent: Expr) -> Expr:
    if exponent.op == "constant" and exponent.data.is_integer():
        count = int(exponent.data)
        if count < 0:
            return 1 / base**-count
        if count < 2:
            return base if count else ONE
        half = base ** (count // 2)
        return half * half * base ** (count % 2)
    if base.op == "sqrt":
        return base.args[0] ** (exponent / 2)
    uniform, varying = factors(base)
    if uniform.op == "unit" and varying is not ONE:
        return uniform**exponent * varying**exponent
    return sqrt(base) if exponent is wrap(0.5) else node("pow", base, exponent)


def if_less(a: Operand, b: Operand, then: Operand, otherwise: Operand) -> Expr:
    return wrap(then) if wrap(then) is wrap(otherwise) else node("if_less", a, b, then, otherwise)


def if_equal(a: Operand, b: Operand, then: Operand, otherwise: Operand) -> Expr:
    return wrap(then) if wrap(then) is wrap(otherwise) else node("if_equal", a, b, then, otherwise)


def clamp(a: Expr, low: Operand | None = None, high: Operand | None = None) -> Expr:
    """NaN in `a` passes through."""
    a = a if low is None else if_less(a, low, low, a)
    return a if high is None else if_less(high, a, high, a)


def polynomial(x: Expr, coefficients: Iterable[Operand]) -> Expr:
    """Horner's rule, constant term first."""
    total, *rest = map(wrap, reversed(list(coefficients)))
    for coefficient in rest:
        total = node("mul", x, total) + coefficient
    return total


def ordered(roots: Iterable[Expr]) -> list[Expr]:
    """Every node under `roots` once, each after its arguments."""
    done: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Rebuild `root` from the leaves up, passing each node through `rule`."""
    new: dict[Expr, Expr] = {}
    for old in ordered([root]):
        new[old] = rule(_intern(old.op, tuple(new[arg] for arg in old.args), old.data))
    return new[root]


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, lambda found: replacements.get(found, found))

"""Functions of a pair of points: their values, and by interval arithmetic their range over a pair of boxes.

Axes come first here. An interval is a pair of tensors, and a number is one whose ends are the same tensor.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..formula.graph import WEIGHT, Expr, X, Y, node, ordered, quantity
from ..formula.primitives import PRIMITIVES
from ..formula.slopes import Functions
from ..formula.terms import Formula, Term
from .elementwise import Program, run

Interval = tuple[Tensor, Tensor]

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "product": torch.prod, "max": torch.amax}
_RISING = (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "finite_log2", "log1p"),
    *("tanh", "asin", "erf", "floor", "round", "detach"),
)
_FALLING = ("matern", "acos")
_PARTIAL = ("sqrt", "log", "log2", "log1p", "pow", "asin", "acos")  # A box may reach beyond their domains.
_SWITCHES = ("if_less", "if_equal", "abs", "floor", "round", "atan2", *_PARTIAL)

_program = lru_cache(maxsize=4096)(Program)


def _axes(term: Term, coordinates: Tensor) -> Tensor:
    return coordinates[term.axis : term.axis + term.size]


def _weights(term: Term, parameters: Tensor, like: Tensor) -> Tensor:
    return parameters[term.weight : term.weight + term.size].view(-1, *[1] * (like.dim() - 1))


def values(functions: Functions, parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """(roots, ...), for (axes, ...) points that broadcast."""
    symbols = tuple(map(quantity, range(len(functions.terms))))
    totals: list[Tensor] = []
    for term in functions.terms:
        program = _program((term.element,), (X, Y, WEIGHT, *symbols[: len(totals)]))
        (elements,) = run(program, parameters, _axes(term, x), _axes(term, y), _weights(term, parameters, x), *totals)
        elements = elements.expand(term.size, *elements.shape[1:]) if elements.dim() else elements.expand(term.size)
        totals.append(elements[0] if term.size == 1 else _REDUCTIONS[term.reduction](elements, 0))
    shape = [max(sizes) for sizes in zip(x.shape[1:], y.shape[1:], strict=True)]
    return torch.stack([root.expand(shape) for root in run(_program(functions.roots, symbols), parameters, *totals)])


def largest(functions: Functions, parameters: Tensor, x: Interval, y: Interval) -> Tensor:
    """(roots, pairs): bounds on their magnitude between the boxes. NaN or infinity where there is none."""
    ranges = _Ranges(functions.terms, parameters, x, y)
    if functions.falling:
        gaps = torch.maximum(x[0] - y[1], y[0] - x[1]).clamp_min_(0)
        peaks = values(
            functions._replace(roots=functions.falling), parameters, gaps, gaps.new_zeros(len(gaps), 1)
        ).abs_()
        if functions.roots == functions.falling:
            return peaks
        ranges.known |= {part: (-peak, peak) for part, peak in zip(functions.falling, peaks, strict=True)}
    found = ranges.of(functions.roots, functions.falling)
    return torch.stack([torch.maximum(-low, high).expand(x[0].shape[1]) for low, high in found])


def kinked(formula: Formula, parameters: Tensor, x: Interval, y: Interval) -> Tensor:
    """Whether the formula may change its branch, or leave its domain, between the boxes. Samples could miss that."""
    ranges = _Ranges(formula.terms, parameters, x, y, _switches(formula))
    if ranges.switches or any(term.reduction == "max" for term in formula.terms):
        ranges.of(_outer_switches(formula))
    return ranges.kinked


@lru_cache(maxsize=1024)
def _switches(formula: Formula) -> frozenset[Expr]:
    """Those that choose a piece of a table are left out: the pieces join smoothly."""
    lookups = [found.args[0] for found in formula.nodes if found.op == "lookup"]
    logarithms = [found for found in ordered(lookups) if found.op == "finite_log2"]
    choosing = set(ordered(lookups)) - set(ordered(logarithms))
    return frozenset(found for found in formula.nodes if found.op in _SWITCHES and not found.uniform) - choosing


@lru_cache(maxsize=1024)
def _outer_switches(formula: Formula) -> tuple[Expr, ...]:
    """The profile's, and the terms, which may hold more."""
    own = [found for found in ordered([formula.profile]) if found in _switches(formula)]
    return *own, *map(quantity, range(len(formula.terms)))


@lru_cache(maxsize=4096)
def _steps(roots: tuple[Expr, ...], leaves: tuple[Expr, ...]) -> list[Expr]:
    """As `ordered`, without what lies only under `leaves`."""
    nodes, needed = ordered(roots), set(roots)
    for found in reversed(nodes):
        if found in needed and found not in leaves:
            needed.update(found.args)
    return [found for found in nodes if found in needed]


class _Ranges:
    def __init__(
        self,
        terms: tuple[Term, ...],
        parameters: Tensor,
        x: Interval,
        y: Interval,
        switches: frozenset[Expr] = frozenset(),
    ) -> None:
        self.terms, self.parameters, self.x, self.y, self.switches = terms, parameters, x, y, switches
        self.known: dict[Expr, Interval] = {}
        self.kinked = torch.zeros(x[0].shape[1], dtype=torch.bool, device=parameters.device)

    def of(
        self, roots: tuple[Expr, ...], leaves: tuple[Expr, ...] = (), known: dict[Expr, Interval] | None = None
    ) -> list[Interval]:
        known = self.known if known is None else known
        for found in _steps(roots, leaves):
            if found.op == "quantity":
                known[found] = self.known[found] = self.known.get(found) or self._total(self.terms[found.data])
            elif found not in known:
                known[found] = self._apply(found, [known[arg] for arg in found.args])
        return [known[root] for root in roots]

    def _total(self, term: Term) -> Interval:
        x, y = ((_axes(term, low), _axes(term, high)) for low, high in (self.x, self.y))
        weights = _weights(term, self.parameters, x[0])
        (ends,) = self.of((term.element,), known={X: x, Y: y, WEIGHT: (weights, weights)})
        low, high = (end.expand_as(x[0]) for end in ends)
        if term.reduction == "product":
            return reduce(_product, zip(low, high, strict=True))
        if term.reduction == "max":
            self.kinked |= (high > low.amax(0)).sum(0) > 1
        return _REDUCTIONS[term.reduction](low, 0), _REDUCTIONS[term.reduction](high, 0)

    def _apply(self, found: Expr, args: list[Interval]) -> Interval:
        exact = partial(_exactly, found, self.parameters)
        if all(low is high for low, high in args):
            value = exact(*[low for low, _ in args])
            return value, value
        if found in self.switches:
            undecided = ~_is_decided(found.op, exact, *args[:2])
            self.kinked |= undecided.any(0) if undecided.dim() > 1 else undecided
        if found.op in _RISING:
            return exact(args[0][0]), exact(args[0][1])
        if found.op in _FALLING:
            return exact(args[0][1]), exact(args[0][0])
        if found.op in _RULES:
            return _RULES[found.op](*args)
        limit = self.parameters.new_full((), 1.0 if found.op == "bessel" else math.inf)
        return -limit, limit


def _exactly(found: Expr, parameters: Tensor, *args: Tensor) -> Tensor:
    if found.op in PRIMITIVES and (function := PRIMITIVES[found.op].torch):
        return function(*args)
    symbols = tuple(map(quantity, range(len(args))))
    return run(_program((node(found.op, *symbols, data=found.data),), symbols), parameters, *args)[0]


def _is_decided(op: str, exact: Callable[..., Tensor], a: Interval, *rest: Interval) -> Tensor:
    if op in ("floor", "round"):
        return exact(a[0]) == exact(a[1])
    if op in _PARTIAL:
        return ~(exact(a[0], *[b[0] for b in rest]).isnan() | exact(a[1], *[b[1] for b in rest]).isnan())
    if op == "atan2":
        return (a[0] > 0) | (a[1] < 0) | (rest[0][0] > 0)
    if op == "abs":
        return (a[0] >= 0) | (a[1] <= 0)
    return torch.logical_or(*_outcomes(op, a, rest[0]))


def _outcomes(op: str, a: Interval, b: Interval) -> tuple[Tensor, Tensor]:
    """Where a comparison holds throughout, and where it fails throughout."""
    if op == "if_less":
        return a[1] < b[0], a[0] >= b[1]
    return (a[0] == b[1]) & (a[1] == b[0]), (a[1] < b[0]) | (a[0] > b[1])


def _branch(op: str, a: Interval, b: Interval, then: Interval, otherwise: Interval) -> Interval:
    always, never = _outcomes(op, a, b)
    low, high = (
        torch.where(always, yes, torch.where(never, no, either(yes, no)))
        for yes, no, either in zip(then, otherwise, (torch.minimum, torch.maximum), strict=True)
    )
    return low, high


def _at_corners(function: Callable[[Tensor, Tensor], Tensor], a: Interval, b: Interval) -> Interval:
    """The range of a function that is monotone in each argument."""
    corners = [function(s, t) for s in a[a[0] is a[1] :] for t in b[b[0] is b[1] :]]
    return reduce(torch.minimum, corners), reduce(torch.maximum, corners)


_product = partial(_at_corners, torch.mul)


def _only_where(valid: Tensor, a: Interval) -> Interval:
    return a[0].where(valid, -math.inf), a[1].where(valid, math.inf)


def _magnitude(a: Interval) -> Interval:
    return torch.maximum(a[0], -a[1]).clamp_min(0), torch.maximum(-a[0], a[1])


def _square(a: Interval) -> Interval:
    low, high = _magnitude(a)
    return low * low, high * high


def _wave(a: Interval) -> Interval:
    return torch.full_like(a[0], -1), torch.ones_like(a[0])


_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": _product,
    "div": lambda a, b: _only_where((b[0] > 0) | (b[1] < 0), _at_corners(torch.div, a, b)),
    "pow": lambda a, b: _only_where(a[0] >= 0, _at_corners(torch.pow, a, b)),
    "abs": _magnitude,
    "square": _square,
    "sin": _wave,
    "cos": _wave,
    "if_less": partial(_branch, "if_less"),
    "if_equal": partial(_branch, "if_equal"),
}

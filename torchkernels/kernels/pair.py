"""What a kernel's declaration builds its formula from."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..batching import as_dtype
from ..formula import graph
from ..formula.graph import WEIGHT, Expr, X, Y
from ..formula.terms import PRODUCT, SUM, Term, formula, norm_terms
from ..formula.tracing import trace
from ..operators.kernel import KernelOperator, concatenate

Features = Callable[[Tensor], Tensor]

_norm_terms = lru_cache(maxsize=1024)(norm_terms)
_GAP = graph.absolute(X - Y)
_MISMATCH = graph.if_less(0, _GAP, WEIGHT, _GAP)  # The gap is otherwise 0 or NaN.


def _width(tensor: Tensor) -> int:
    """Under torch.jit.trace a size is a tensor, and formulas are made of numbers."""
    return int(tensor.shape[-1])


class Pair:
    """A symbolic pair of points x and y, from which `FormulaKernel.express` builds k(x, y).

    Its methods return expressions, which take arithmetic, and torch's functions through `apply`. Weights are shaped
    (..., axes), or (..., 1) for all axes. `features` maps float64 points (..., n, d) to (..., n, axes), each point on
    its own, in any torch operations. It runs once for each point, and the method then sees its result as the point.
    """

    def __init__(self, points: list[Tensor], dtype: torch.dtype) -> None:
        self.points, self.dtype, self.num_dims = points, dtype, _width(points[0])
        self._parameters: list[Tensor] = []
        self._num_parameters = self._num_axes = 0
        self._terms: list[Term] = []
        self._axes: dict[Features | None, tuple[int, list[Tensor]]] = {}

    def table(self, values: Tensor) -> int:
        """Appends (..., count) values to the parameters, and says where they start."""
        self._parameters.append(values)
        self._num_parameters += _width(values)
        return self._num_parameters - _width(values)

    def scalar(self, value: Tensor) -> Expr:
        """A parameter, shaped (..., 1)."""
        return graph.parameter(self.table(value))

    def scalars(self, values: Tensor) -> list[Expr]:
        """Several parameters, shaped (..., count)."""
        start = self.table(values)
        return [graph.parameter(start + index) for index in range(_width(values))]

    def apply(self, function: Callable[..., Any], argument: Expr, **values: Expr | Tensor | float) -> Expr:
        """An elementwise `function` in torch operations, of expressions, parameters shaped (..., 1) and numbers."""
        for name, value in values.items():
            if torch.is_tensor(value) and value.shape[-1:] != (1,):
                raise ValueError(f"{name} must have shape (..., 1) to be used in a formula, not {tuple(value.shape)}.")
        symbols = {
            name: self.scalar(value) if torch.is_tensor(value) else graph.wrap(value) for name, value in values.items()
        }
        return trace(function, argument, symbols)

    def distance(self, weights: Tensor | None = None, norm: float = 2.0, features: Features | None = None) -> Expr:
        """‖weights · (x − y)‖."""
        axis, size = self._place(features)
        weight, fixed, factor = self._homogeneous_weights(weights, size)
        terms, value = _norm_terms(norm if size > 1 else 2.0, axis, weight, size, len(self._terms), fixed)
        self._terms += terms
        return factor * value

    def sum(self, features: Features | None = None) -> Expr:
        """Σ (x + y)."""
        axis, size = self._place(features)
        return self._term(Term(SUM, axis, self._weights(None, size), size, fixed_weight=True))

    def mismatches(self, weights: Tensor | None = None, features: Features | None = None) -> Expr:
        """Σ weights · [x ≠ y], for positive weights."""
        axis, size = self._place(features)
        weight = self._weights(weights, size)
        return self._term(Term(_MISMATCH, axis, weight, size, distance=True, fixed_weight=weights is None))

    def dot(self, weights: Tensor | None = None, features: Features | None = None) -> Expr:
        """Σ weights · x · y."""
        axis, size = self._place(features)
        if weights is not None and weights.shape[-1] == size:
            return self._term(Term(PRODUCT, axis, self.table(weights), size))
        # A shared weight stands outside the sum, where it keeps its gradient at 0.
        factor = graph.ONE if weights is None else self.scalar(weights)
        return factor * self._term(Term(PRODUCT, axis, self._weights(None, size), size, fixed_weight=True))

    def _homogeneous_weights(self, weights: Tensor | None, size: int) -> tuple[int, bool, Expr]:
        """Where the weights lie, whether they take no gradient there, and a factor for the term.

        A weight that all axes share could stand outside the term, and gets its gradient there with no pass over axes.
        """
        if weights is None or weights.shape[-1] == size:
            return self._weights(weights, size), weights is None, graph.ONE
        return self._weights(weights.detach(), size), True, graph.node("unit", self.scalar(weights))

    def axis_product(self, element: Expr, weights: Tensor) -> Expr:
        """The product over axes of an expression in `terms.DIFFERENCE`."""
        axis, size = self._place(None)
        return self._term(Term(element, axis, self._weights(weights, size), size, "product"))

    def cosines(self, phases: Features) -> list[Expr]:
        """cos(φ(x) − φ(y)) for each of the `phases` φ, by the angle-sum identity: no pair takes a cosine."""
        first, size = self._place(circle(phases))
        ones = self._weights(None, 2)
        return [self._term(Term(PRODUCT, axis, ones, 2, fixed_weight=True)) for axis in range(first, first + size, 2)]

    def offset(self, points: Tensor) -> Tensor:
        """`points` from an origin near the data, for the features of a stationary kernel. It keeps their digits."""
        origin = self.points[0].detach()[..., :1, :].nan_to_num(0, 0, 0)
        return points - origin if origin.shape[-2] else points

    def operator(self, profile: Expr, smooth: bool, decays: bool, refuse: Callable[[], None] | None) -> KernelOperator:
        if not self._axes:
            self._place(lambda points: points.detach()[..., :0])
        parameters = as_dtype(concatenate(self._parameters, 1), self.dtype)
        sides = [
            concatenate([features[side] for _, features in self._axes.values()], 2) for side in range(len(self.points))
        ]
        built = formula(profile, tuple(self._terms), self._num_axes, self._num_parameters, smooth, decays)
        return KernelOperator(parameters, *sides, formula=built, refuse=refuse)

    def _term(self, term: Term) -> Expr:
        self._terms.append(term)
        return graph.quantity(len(self._terms) - 1)

    def _place(self, features: Features | None) -> tuple[int, int]:
        """The first axis and the number of axes of the `features`."""
        if features not in self._axes:
            mapped = self.points if features is None else [_mapped(features, side) for side in self.points]
            self._axes[features] = self._num_axes, mapped
            self._num_axes += _width(mapped[0])
        first, mapped = self._axes[features]
        return first, _width(mapped[0])

    def _weights(self, weights: Tensor | None, size: int) -> int:
        if weights is None:
            return self.table(self.points[0].new_ones(size, dtype=self.dtype))
        if weights.shape[-1] not in (1, size):
            raise ValueError(f"{weights.shape[-1]} weights do not fit {size} axes. Give one, or one for each.")
        return self.table(weights if weights.shape[-1] == size else weights.expand(*weights.shape[:-1], size))


def _mapped(features: Features, points: Tensor) -> Tensor:
    mapped = features(points.double())
    if mapped.dim() < 2 or mapped.shape[-2] != points.shape[-2]:
        raise ValueError(
            f"features must give a row for each point, but made {tuple(mapped.shape)} of {tuple(points.shape)}."
        )
    return mapped.double()


def circle(phases: Features) -> Features:
    """The cosine and the sine of each phase, side by side."""

    def features(points: Tensor) -> Tensor:
        angles = phases(points)
        return torch.stack([angles.cos(), angles.sin()], -1).flatten(-2)

    return features


def squared_sines(pair: Pair, rates: Tensor, weights: Tensor) -> Expr:
    """Σ (weights · sin(rates · τ))², as a squared distance between points on circles."""
    halves = weights / 2 if weights.shape[-1] == 1 else (weights / 2).repeat_interleave(2, -1)
    return pair.distance(halves, features=circle(lambda x: pair.offset(x) * (2 * rates.unsqueeze(-2)))) ** 2

"""Reads a covariance's formula as sums and products of parts that have a spectrum, and draws features' numbers from it.

A product of covariances adds their frequencies, and a sum gives each feature to one of its terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..backends.elementwise import Program, run
from ..formula.graph import WEIGHT, Expr, X, Y, ordered, quantity
from ..formula.terms import DIFFERENCE, Formula, Term
from . import spectra
from .spectra import Array

_CATEGORY_RATE = 1e5  # Under such frequencies, codes that differ by 1e-4 or more have unrelated phases.
LINEAR_RESIDUAL = 1e-5  # Relative. What rounding leaves where one side of a dot product is linear in the other.
_SHIFT = 0.37  # No period of a user's function is likely to divide it.


class NoSpectrum(NotImplementedError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"sample_paths finds no spectrum for this kernel: {cause}. It serves stationary covariances and "
            "polynomials, with their scales, sums and products. To draw at given points, use model(x).rsample()."
        )


class Draws(NamedTuple):
    importance: Array
    """(features,): the squares of their amplitudes."""
    frequencies: Array
    """(features, ...): along each axis, and then for each circle its turns and the power of its radius."""
    projections: list[tuple[Term, Array]]
    """For each dot product, (features, its axes and then a constant)."""


_Sampler = Callable[[int, float, Generator], Draws]


class Reading:
    """Of one member of a batch. Its `sampler` takes a count of features, their eagerness and a generator."""

    def __init__(self, formula: Formula, circles: list[Term], parameters: Tensor, rows: Tensor, points: Tensor) -> None:
        self.circles, self.width = circles, formula.num_axes + 2 * len(circles)
        self.formula, self.parameters, self.rows, self.points = formula, parameters, rows, points
        self.map = np.eye(formula.num_axes)
        """Gives the row points from the column points. They differ where a dot product holds a task covariance."""
        self.sampler = self._read(formula.profile)

    def _evaluate(self, root: Expr, values: dict[Expr, Array]) -> Array:
        tensors = [torch.from_numpy(np.asarray(value, float)) for value in values.values()]
        return run(_program(root, tuple(values)), self.parameters.unsqueeze(0), *tensors)[0].numpy()

    def _read(self, root: Expr) -> _Sampler:
        used = sorted(found.data for found in ordered([root]) if found.op == "quantity")
        terms = [self.formula.terms[index] for index in used]
        if not terms:
            return self._constant(float(self._evaluate(root, {})[0]))
        if len(terms) == 1 and norm_order(terms[0]) == 0:
            return self._categorical(root, quantity(used[0]), terms[0])
        if all(term.distance for term in terms) and (len(terms) == 1 or _is_relative_norm(terms, used[0])):
            return self._radial(root, used, terms)
        if root.op == "quantity" and terms[0].is_dot:
            return partial(self._circle, terms[0]) if terms[0] in self.circles else self._dot(terms[0])
        if root.op == "quantity" and terms[0].reduction == "product":
            return self._axis_product(terms[0])
        if root.op in ("add", "mul", "square"):
            parts = [self._read(part) for part in _operands(root, root.op == "add")]
            return partial(_sum if root.op == "add" else _product, parts)
        raise NoSpectrum("it is not stationary, or its formula mixes several distances")

    def _weights(self, term: Term) -> Array:
        return self.parameters.narrow(0, term.weight, term.size).numpy()

    def _on_axes(self, term: Term, frequencies: Array, importance: Array) -> Draws:
        padding = term.axis, self.width - term.axis - term.size
        return Draws(importance, np.pad(frequencies, ((0, 0), padding)), [])

    def _constant(self, value: float) -> _Sampler:
        if not value >= 0:
            raise NoSpectrum("it has a negative term or factor")
        return partial(_constant, value, self.width)

    def _extent(self, term: Term) -> float:
        points = self.points.narrow(1, term.axis, term.size) * self.parameters.narrow(0, term.weight, term.size)
        return float((points.amax(0) - points.amin(0)).norm())

    def _radial(self, root: Expr, used: list[int], terms: list[Term]) -> _Sampler:
        term, norm = terms[0], norm_order(terms[-1])
        if norm is None:
            raise NoSpectrum("its distance is no norm")

        def profile(distances: Array) -> Array:
            # Along one axis. A relative norm's terms are then the distance and 1.
            values = [distances**norm] if term.reduction == "sum" else [distances, np.sign(distances)]
            return self._evaluate(root, dict(zip(map(quantity, used), values, strict=False)))

        if norm > 2 and term.size > 2:
            raise NoSpectrum(f"under norm={norm:g}, no function of distance is a covariance")
        mixture = _checked(spectra.fit(profile, term.size, norm if norm <= 2 else 1, self._extent(term)))
        directions = spectra.planar_directions(norm) if norm > 2 else np.eye(term.size)

        def sample(count: int, eagerness: float, random: Generator) -> Draws:
            frequencies, importance = mixture.draw(count, len(directions), eagerness, random)
            return self._on_axes(term, frequencies @ directions * self._weights(term), importance)

        return sample

    def _axis_product(self, term: Term) -> _Sampler:
        def element(x: Array, y: float = 0) -> Array:
            return self._evaluate(term.element, {X: x, Y: np.full(1, y), WEIGHT: np.ones(1)})

        nodes, probes = ordered([term.element]), np.linspace(0, 5, 21)
        readers = {found for found in nodes if {X, Y, WEIGHT} & set(found.args)}
        if not readers <= set(ordered([DIFFERENCE])) and not np.allclose(
            element(probes + _SHIFT, _SHIFT), element(probes)
        ):
            raise NoSpectrum("it is not stationary")
        if not np.allclose(element(-probes), element(probes)):
            raise NoSpectrum("it is not symmetric")
        mixture = _checked(spectra.fit(element, 1, 2, self._extent(term)))

        def sample(count: int, eagerness: float, random: Generator) -> Draws:
            axes = [mixture.draw(count, 1, eagerness / term.size, random) for _ in range(term.size)]
            frequencies, importance = zip(*axes, strict=True)
            return self._on_axes(term, np.concatenate(frequencies, 1) * self._weights(term), np.prod(importance, 0))

        return sample

    def _categorical(self, root: Expr, mismatches: Expr, term: Term) -> _Sampler:
        mixture = _checked(spectra.fit(lambda counts: self._evaluate(root, {mismatches: counts}), term.size, 1, 1))

        def sample(count: int, eagerness: float, random: Generator) -> Draws:
            chosen, chances = spectra.choose(mixture.weights, count, eagerness, random)
            heeded = (
                random.exponential(size=(count, term.size)) < mixture.widths[chosen, None] * self._weights(term) / 2
            )
            frequencies = heeded * random.normal(0, _CATEGORY_RATE, heeded.shape)
            return self._on_axes(term, frequencies, mixture.weights[chosen] / chances)

        return sample

    def _circle(self, term: Term, count: int, eagerness: float, random: Generator) -> Draws:
        """A dot product in the plane is the radii times the cosine of the angle between, which joins the phase."""
        frequencies, place = np.zeros((count, self.width)), self.formula.num_axes + self.circles.index(term)
        frequencies[:, place], frequencies[:, place + len(self.circles)] = random.choice([-1, 1], count), 1
        return Draws(np.ones(count), frequencies, [])

    def _dot(self, term: Term) -> _Sampler:
        own = slice(term.axis, term.axis + term.size)
        rows, points = self.rows[:, own], self.points[:, own]
        if not torch.equal(rows, points):
            # Of the maps that agree with the points, the symmetric one of least rank.
            span = torch.linalg.pinv(points) @ points
            half = torch.linalg.lstsq(points, rows, driver="gelsd").solution
            self.map[own, own] = (half.mT @ torch.linalg.pinv(half @ span, 1e-12) @ half).numpy()
        metric = self.map[own, own] * self._weights(term)
        values, vectors = np.linalg.eigh(metric)
        if values[0] < -LINEAR_RESIDUAL * values[-1] or np.abs(metric - metric.T).max() > LINEAR_RESIDUAL * values[-1]:
            raise NoSpectrum("it has a dot product that is no covariance")
        root = vectors * np.sqrt(values.clip(0))

        def sample(count: int, eagerness: float, random: Generator) -> Draws:
            projections = np.pad(random.choice([-1.0, 1.0], (count, term.size)) @ root.T, ((0, 0), (0, 1)))
            return Draws(np.ones(count), np.zeros((count, self.width)), [(term, projections)])

        return sample


@cache
def _program(root: Expr, symbols: tuple[Expr, ...]) -> Program:
    return Program((root,), symbols)


def _checked(mixture: spectra.Mixture) -> spectra.Mixture:
    if not mixture.error <= spectra.TOLERANCE:
        raise NoSpectrum(f"the nearest covariance that was found differs from a part of it by {mixture.error:.1e}")
    return mixture


def _is_relative_norm(terms: list[Term], first: int) -> bool:
    """Whether these are the two terms of a high norm, which is taken relative to the largest difference."""
    return len(terms) == 2 and quantity(first) in ordered([terms[1].element])


@cache
def norm_order(term: Term) -> float | None:
    """p, if the term adds |x − y|ᵖ over its axes, as a norm does. It is 0 for a count of mismatches."""
    nodes = ordered([term.element])
    if not term.distance or any(found.op in ("parameter", "lookup") for found in nodes):
        return None
    if term.reduction == "max":
        return math.inf
    symbols, one = (X, Y, WEIGHT, *[found for found in nodes if found.op == "quantity"]), torch.ones(1).double()
    gaps = one.new_tensor([1, 2, 4])
    (values,) = run(_program(term.element, symbols), one[None], gaps, 0 * one, *[one] * (len(symbols) - 2))
    unit, order, twice = values.log2().tolist()
    return round(order, 12) if abs(unit) < 1e-9 and math.isclose(twice, 2 * order) else None


def _operands(root: Expr, is_sum: bool) -> list[Expr]:
    """The terms of a sum or the factors of a product. A function of one distance stays whole."""
    if root.op not in (("add",) if is_sum else ("mul", "square")):
        return [root]
    operands = root.args * 2 if root.op == "square" else root.args
    return [
        part for operand in operands for part in (_operands(operand, is_sum) if _quantities(operand) > 1 else [operand])
    ]


def _quantities(root: Expr) -> int:
    return sum(found.op == "quantity" for found in ordered([root]))


def _constant(value: float, axes: int, count: int, eagerness: float, random: Generator) -> Draws:
    return Draws(np.full(count, value), np.zeros((count, axes)), [])


def _product(parts: list[_Sampler], count: int, eagerness: float, random: Generator) -> Draws:
    varying = sum(getattr(part, "func", None) is not _constant for part in parts)
    importance, frequencies, projections = zip(
        *[part(count, eagerness / varying, random) for part in parts], strict=True
    )
    return Draws(np.prod(importance, 0), np.sum(frequencies, 0), [pair for own in projections for pair in own])


def _sum(parts: list[_Sampler], count: int, eagerness: float, random: Generator) -> Draws:
    found, features = [part(count, eagerness, random) for part in parts], np.arange(count)
    sizes = np.array([draws.importance.mean() for draws in found])
    chosen, chances = spectra.choose(sizes, count, eagerness, random)
    unit = [
        (term, np.where((chosen == place)[:, None], vectors, np.arange(term.size + 1) == term.size))
        for place, draws in enumerate(found)
        for term, vectors in draws.projections
    ]
    return Draws(
        np.array([draws.importance for draws in found])[chosen, features] / chances,
        np.array([draws.frequencies for draws in found])[chosen, features],
        unit,
    )

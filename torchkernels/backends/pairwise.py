"""A formula's values in plain, differentiable torch: on any device, for any formula, to any order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..formula.graph import WEIGHT, ZERO, X, Y, ordered, quantity, substitute
from ..formula.primitives import derivative
from ..formula.strides import strided
from ..formula.terms import Formula, Term
from .distances import squared_distances
from .elementwise import Program, run
from .profiles import profile_matrix, profile_program, run_of, weights_of, widened_by

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "product": torch.prod, "max": torch.amax}

Points = Tensor | tuple[Tensor, ...]
"""A tuple holds runs of axes, which broadcast against each other. Each term then takes only the size that it needs."""


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b at full precision, whatever autocast and the TF32 flags say."""
    if a.dtype == torch.float32 and (a.is_cpu or a.is_cuda):
        flags = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
        if flags.matmul.fp32_precision not in ("none", "ieee") or torch.is_autocast_enabled(a.device.type):
            return (a.double() @ b.double()).float()
    return a @ b


@lru_cache(maxsize=1024)
def _element_program(term: Term) -> Program:
    earlier = [found for found in ordered([term.element]) if found.op == "quantity"]
    return Program((term.element,), (X, Y, WEIGHT, *strided(term), *earlier))


def matrix(formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """k(rows[i], columns[j]), shaped (..., n, m). All three have the same batch shape."""
    given: list[Any] = []
    for term, count in _runs(formula):
        if term.is_euclidean:
            given.append(None)
        elif term.is_dot:
            given += _all_dots(term, count, widened_by(parameters, 1), rows, columns)
        else:
            given.append(_reduce(term, widened_by(parameters, 2), rows.unsqueeze(-2), columns.unsqueeze(-3), given))
    result = profile_matrix(formula, parameters, rows, columns, given)
    return result.expand(*rows.shape[:-1], columns.shape[-2]) if formula.profile.uniform else result


def entries(formula: Formula, parameters: Tensor, rows: Any, columns: Any) -> Tensor:
    """k(rows, columns) point by point: (..., parameters), (..., axes) and (..., axes) broadcast to (...).

    Either side may be `Points`.
    """
    quantities: list[Tensor] = []
    for term in formula.terms:
        quantities.append(_reduce(term, parameters, rows, columns, quantities))
    (result,) = run(profile_program(formula), parameters, *quantities)
    return result.expand(torch.broadcast_shapes(rows.shape, columns.shape)[:-1]) if formula.profile.uniform else result


def at_zero(formula: Formula, parameters: Tensor) -> Tensor:
    """k where every term is 0: k(x, x), if all terms are distances."""
    return run(profile_program(formula), parameters, *[parameters.new_zeros(1)] * len(formula.terms))[0]


@lru_cache(maxsize=1024)
def _affine_program(formula: Formula) -> Program:
    quantities = list(map(quantity, range(len(formula.terms))))
    constant = substitute(formula.profile, dict.fromkeys(quantities, ZERO))
    return Program((constant, *[derivative(formula.profile, symbol) for symbol in quantities]), ())


def low_rank_factors(formula: Formula, parameters: Tensor, points: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """float64 `rows`, `scales` and `columns`, where a formula of low rank is (rows · scales) @ columnsᵀ."""
    parameters = parameters.double().unsqueeze(-2)
    offset, *slopes = (value.unsqueeze(-1) for value in run(_affine_program(formula), parameters))
    scales = [slope * weights_of(term, parameters) for slope, term in zip(slopes, formula.terms, strict=True)]
    sides = [
        torch.cat(
            [*[_axes(side, term.axis, term.size) for term in formula.terms], side.new_ones(*side.shape[:-1], 1)], -1
        ).double()
        for side in points
    ]
    return sides[0], torch.cat([*scales, offset], -1), sides[-1]


def _axes(tensor: Points, start: int, size: int) -> Tensor:
    if isinstance(tensor, tuple):
        first = tensor[0].shape[-1]
        return _axes(tensor[0], start, size) if start < first else _axes(tensor[1:], start - first, size)
    return run_of(tensor, start, size)


def _reduce(term: Term, parameters: Tensor, rows: Points, columns: Points, earlier: list[Tensor]) -> Tensor:
    x, y, weight = _axes(rows, term.axis, term.size), _axes(columns, term.axis, term.size), weights_of(term, parameters)
    if term.is_euclidean:
        return squared_distances(x, y, weight)
    if term.is_dot:
        return (x * weight * y).sum(-1)
    program, further = _element_program(term), []
    for symbol in program.symbols[3:]:
        if symbol.op == "quantity":
            further.append(earlier[symbol.data].unsqueeze(-1))
        else:
            further.append(_axes(rows if symbol.args[0] is X else columns, term.axis + symbol.data, term.size))
    (values,) = run(program, widened_by(parameters, 1), x, y, weight, *further)
    return _REDUCTIONS[term.reduction](values, -1)


@lru_cache(maxsize=1024)
def _runs(formula: Formula) -> list[tuple[Term, int]]:
    """The first term of each run, and its length. Dot products of adjacent axes under one weight are one run."""

    def kind(index: int) -> Any:
        term = formula.terms[index]
        return replace(term, axis=term.axis - index * term.size) if term.is_dot else index

    runs = [list(run) for _, run in groupby(range(len(formula.terms)), kind)]
    return [(formula.terms[run[0]], len(run)) for run in runs]


def _all_dots(first: Term, count: int, parameters: Tensor, rows: Tensor, columns: Tensor) -> Sequence[Tensor]:
    """The matrices of a run, in one product."""

    def factor(side: Tensor) -> Tensor:
        side = run_of(side, first.axis, count * first.size)
        return side if count == 1 else side.unflatten(-1, (count, first.size)).movedim(-2, 0)

    left = factor(rows)
    dots = exact_matmul(left * weights_of(first, parameters), (left if columns is rows else factor(columns)).mT)
    return [dots] if count == 1 else dots.unbind()

"""A formula's values in plain, differentiable torch: on any device, for any formula, to any order."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..formula.graph import WEIGHT, ZERO, X, Y, quantity, substitute
from ..formula.primitives import derivative
from ..formula.strides import strided
from ..formula.terms import Formula, Term
from ..private import is_symbolic
from .elementwise import Program, recording, run

# Up to this many differences, taking them all is quicker than the several steps of a Gram matrix.
_DIRECT_DIFFERENCES = {"cpu": 2**16, "cuda": 2**24}
_LONG_ROW = 40  # From here on, torch is quicker with the columns innermost than with the axes.
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "product": torch.prod, "max": torch.amax}
_GRAM_TOLERANCE = {torch.float32: 1e-7, torch.float64: 5e-13}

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
def _programs(formula: Formula) -> tuple[list[Program], Program]:
    quantities = tuple(map(quantity, range(len(formula.terms))))
    elements = [
        Program((term.element,), (X, Y, WEIGHT, *strided(term), *quantities[:index]))
        for index, term in enumerate(formula.terms)
    ]
    distances = tuple(symbol for symbol, term in zip(quantities, formula.terms, strict=True) if term.distance)
    squared = tuple(symbol for symbol, term in zip(quantities, formula.terms, strict=True) if term.is_euclidean)
    return elements, Program((formula.profile,), quantities, distances, squared)


def matrix(formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """k(rows[i], columns[j]), shaped (..., n, m). All three have the same batch shape."""
    return _evaluate(formula, parameters, rows, columns, outer=True)


def entries(formula: Formula, parameters: Tensor, rows: Points, columns: Points) -> Tensor:
    """k(rows, columns) point by point: (..., parameters), (..., axes) and (..., axes) broadcast to (...)."""
    return _evaluate(formula, parameters, rows, columns, outer=False)


def at_zero(formula: Formula, parameters: Tensor) -> Tensor:
    """k where every term is 0: k(x, x), if all terms are distances."""
    return run(_programs(formula)[1], parameters, *[parameters.new_zeros(1)] * len(formula.terms))[0]


@lru_cache(maxsize=1024)
def _affine_program(formula: Formula) -> Program:
    quantities = list(map(quantity, range(len(formula.terms))))
    constant = substitute(formula.profile, dict.fromkeys(quantities, ZERO))
    return Program((constant, *[derivative(formula.profile, symbol) for symbol in quantities]), ())


def low_rank_factors(formula: Formula, parameters: Tensor, points: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """float64 `rows`, `scales` and `columns`, where a formula of low rank is (rows · scales) @ columnsᵀ."""
    parameters = parameters.double().unsqueeze(-2)
    offset, *slopes = (value.unsqueeze(-1) for value in run(_affine_program(formula), parameters))
    scales = [slope * _weights(term, parameters) for slope, term in zip(slopes, formula.terms, strict=True)]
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
    return tensor if size == tensor.shape[-1] else tensor.narrow(-1, start, size)


def _weights(term: Term, parameters: Tensor) -> Tensor:
    return _axes(parameters.detach() if term.fixed_weight else parameters, term.weight, term.size)


def _evaluate(formula: Formula, parameters: Tensor, rows: Any, columns: Any, outer: bool) -> Tensor:
    elements, profile = _programs(formula)
    parameters = parameters.unsqueeze(-2) if outer else parameters
    per_pair = parameters.unsqueeze(-2) if outer else parameters
    quantities: list[Tensor] = []
    for term, element in zip(formula.terms, elements, strict=True):
        x = _axes(rows, term.axis, term.size)
        y = x if columns is rows else _axes(columns, term.axis, term.size)
        weight = _weights(term, parameters)
        if term.is_dot:
            quantities.append(exact_matmul(x * weight, y.mT) if outer else (x * weight * y).sum(-1))
            continue
        if outer and term.is_euclidean:
            quantities.append(_all_squared_distances(x, y, weight, formula.smooth))
            continue
        leaves = [x, y, weight]
        leaves += [
            _axes(rows if symbol.args[0] is X else columns, term.axis + symbol.data, term.size)
            for symbol in strided(term)
        ]
        if outer:
            sides = (X, Y, WEIGHT, *(symbol.args[0] for symbol in strided(term)))
            leaves = [leaf.unsqueeze(-3 if side is Y else -2) for leaf, side in zip(leaves, sides, strict=True)]
        quantities.append(_reduce(term, element, per_pair, leaves, quantities))
    (result,) = run(profile, per_pair, *quantities)
    if formula.profile.uniform:
        shape = (
            (*rows.shape[:-1], columns.shape[-2]) if outer else torch.broadcast_shapes(rows.shape, columns.shape)[:-1]
        )
        return result.expand(shape)
    return result


def _squared_distances(x: Tensor, y: Tensor, weight: Tensor, axis: int = -1) -> Tensor:
    scaled = (x - y) * weight
    return (scaled * scaled).sum(axis)


def _all_squared_distances(x: Tensor, y: Tensor, weight: Tensor, smooth: bool) -> Tensor:
    if (squared := _gram_distances(x, y, weight, smooth)) is not None:
        return squared
    if y.shape[-2] < _LONG_ROW:
        return _squared_distances(x.unsqueeze(-2), y.unsqueeze(-3), weight.unsqueeze(-2))
    return _squared_distances(x.mT.unsqueeze(-1), y.mT.contiguous().unsqueeze(-2), weight.mT.unsqueeze(-1), -3)


def _reduce(term: Term, element: Program, parameters: Tensor, leaves: list[Tensor], earlier: list[Tensor]) -> Tensor:
    if term.is_euclidean:
        return _squared_distances(leaves[0], leaves[1], leaves[2])
    (values,) = run(element, parameters.unsqueeze(-2), *leaves, *[value.unsqueeze(-1) for value in earlier])
    return _REDUCTIONS[term.reduction](values, -1)


def _gram_distances(x: Tensor, y: Tensor, weight: Tensor, smooth: bool) -> Tensor | None:
    """Squared distances as ‖x‖² + ‖y‖² − 2xᵀy in float64, or None where differences are the better way."""
    size = x.shape[-1]
    if size == 1 or x.numel() * y.shape[-2] <= _DIRECT_DIFFERENCES.get(x.device.type, math.inf) or is_symbolic():
        return None
    with torch.no_grad():
        left, right = centred(x, None if y is x else y, weight)
    left_norms = torch.linalg.vecdot(left, left)
    right_norms = left_norms if y is x else torch.linalg.vecdot(right, right)
    reach = left_norms.max().item() * 2 if y is x else left_norms.max().item() + right_norms.max().item()
    if not math.isfinite(reach):
        return None
    error, tolerance = (3 + size**0.5 / 2) * 2.0**-52 * reach, _GRAM_TOLERANCE[x.dtype]
    squared = (left @ right.mT).sub_(right_norms.unsqueeze(-2), alpha=0.5)
    squared = torch.add(left_norms.unsqueeze(-1), squared, alpha=-2, out=squared).to(x.dtype)
    torch.threshold_(squared, error, 0.0)
    if recording(x, y, weight):
        squared = _GramGradient.apply([squared, left, right], x, y, weight)
    if smooth and error < tolerance:
        return squared
    near = (squared.detach() <= error / tolerance).nonzero(as_tuple=True)
    batch, row, column = near[:-2], near[-2], near[-1]
    return squared.index_put_(near, _squared_distances(x[*batch, row], y[*batch, column], weight[*batch, 0]))


def centred(rows: Tensor, columns: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Both sets of points in float64, moved to the columns' mean and scaled. No `columns` means the rows."""
    wide = (rows if columns is None else columns).double()
    centre = wide.mean(-2, keepdim=True)
    right = (wide - centre) * weight
    return right if columns is None else (rows - centre) * weight, right


class _GramGradient(torch.autograd.Function):
    """Gives squared distances their gradients, of any order, in two matrix products."""

    @staticmethod
    def forward(ctx: Any, computed: list[Tensor], x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, y, weight)
        squared, *ctx.sides = computed
        return squared

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight = ctx.saved_tensors
        left, right = centred(x, y, weight) if torch.is_grad_enabled() else ctx.sides
        cotangent = cotangent.double()
        from_rows = left * cotangent.sum(-1, keepdim=True) - cotangent @ right
        from_columns = right * cotangent.sum(-2).unsqueeze(-1) - cotangent.mT @ left
        spreads = (left * from_rows).sum(-2, keepdim=True) + (right * from_columns).sum(-2, keepdim=True)
        x_slope, y_slope = (
            2 * weight * side if needed else None
            for side, needed in zip((from_rows, from_columns), ctx.needs_input_grad[1:], strict=False)
        )
        return None, x_slope, y_slope, 2 * spreads / weight.where(weight != 0, 1)

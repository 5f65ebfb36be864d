"""A formula's Euclidean distances and its profile in plain torch, as one node of autograd.

On small matrices each operation and each node of autograd costs more than its arithmetic, so there are few of both.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.graph import ZERO, Expr, node, ordered, quantity
from ..formula.limits import slope_with_limits
from ..formula.lowering import lower
from ..formula.terms import Formula, Term
from ..private import is_symbolic
from .distances import Distances, Wanted, all_distances, pulls
from .elementwise import Program, recording, run, slopes_through

_COTANGENT = node("cotangent")
_FIELDS = len(Distances._fields)


def run_of(tensor: Tensor, start: int, size: int) -> Tensor:
    """These entries of the last dimension."""
    return tensor if size == tensor.shape[-1] else tensor.narrow(-1, start, size)


def weights_of(term: Term, parameters: Tensor) -> Tensor:
    return run_of(parameters.detach() if term.fixed_weight else parameters, term.weight, term.size)


def widened_by(parameters: Tensor, dims: int) -> Tensor:
    """(..., parameters), to broadcast against `dims` dimensions of points. Without a batch it does so as it is."""
    return parameters if parameters.dim() == 1 else parameters[..., *[None] * dims, :]


@lru_cache(maxsize=1024)
def profile_program(formula: Formula) -> Program:
    quantities = tuple(map(quantity, range(len(formula.terms))))
    distances = tuple(symbol for symbol, term in zip(quantities, formula.terms, strict=True) if term.distance)
    squared = tuple(symbol for symbol, term in zip(quantities, formula.terms, strict=True) if term.is_euclidean)
    return Program((formula.profile,), quantities, distances, squared)


def profile_matrix(
    formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor, given: Sequence[Tensor | None]
) -> Tensor:
    """`given` holds each term's matrix, and None for the Euclidean ones."""
    arguments: tuple[Any, ...] = parameters, rows, None if columns is rows else columns, *given
    has_distances = profile_program(formula).squared and formula.fusable and not formula.profile.uniform
    if has_distances and recording(parameters, rows, columns) and not is_symbolic():
        return _Matrix.apply(formula, *arguments)
    return _step_by_step(formula, *arguments)


def _quantities(
    formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor | None, given: Sequence[Any]
) -> tuple[list[Tensor], list[Distances]]:
    quantities, distances, per_point = list(given), [], widened_by(parameters, 1)
    for index, term in enumerate(formula.terms):
        if given[index] is None:
            x = run_of(rows, term.axis, term.size)
            y = x if columns is None else run_of(columns, term.axis, term.size)
            distances.append(all_distances(x, y, weights_of(term, per_point), formula.smooth))
            quantities[index] = distances[-1].squared
    return quantities, distances


def _step_by_step(formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor | None, *given: Any) -> Tensor:
    quantities = _quantities(formula, parameters, rows, columns, given)[0]
    return run(profile_program(formula), widened_by(parameters, 2), *quantities)[0]


class _Passes(NamedTuple):
    forward: Program
    """The profile, and then those of its parts that the backward pass needs."""
    backward: Program
    """Takes the quantities, those parts and the cotangent."""
    targets: tuple[Expr, ...]
    """The quantity or parameter that each of its results is the gradient in. That in a Euclidean term is doubled."""


@lru_cache(maxsize=1024)
def _passes(formula: Formula, dtype: torch.dtype, wants_parameters: bool) -> _Passes:
    program = profile_program(formula)
    parameters = [found for found in ordered(program.roots) if found.op == "parameter" and wants_parameters]
    slopes = {
        target: slope_with_limits(
            formula.profile * (2 if target in program.squared else 1), target, program.distances, program.squared, False
        )
        for target in (*program.symbols, *parameters)
    }
    roots = {target: lower(_COTANGENT * slope, "torch", dtype) for target, slope in slopes.items() if slope is not ZERO}
    profile = lower(formula.profile, "torch", dtype)
    # Not the profile itself, since the caller may overwrite the matrix.
    parts = [found for found in ordered([profile])[:-1] if found.args and not found.uniform]
    symbols = {part: node("kept", data=index) for index, part in enumerate(parts)}
    shortened: dict[Expr, Expr] = {}
    for found in ordered(roots.values()):
        shortened[found] = symbols.get(found) or node(
            found.op, *map(shortened.__getitem__, found.args), data=found.data
        )
    backward = tuple(shortened[root] for root in roots.values())
    kept = [found for found in ordered(backward) if found.op == "kept"]
    return _Passes(
        Program((profile, *(parts[symbol.data] for symbol in kept)), program.symbols),
        Program(backward, (*program.symbols, *kept, _COTANGENT)),
        tuple(roots),
    )


class _Matrix(torch.autograd.Function):
    """`_step_by_step`, with a first derivative of its own. No `columns` means the rows."""

    @staticmethod
    def forward(
        ctx: Any, formula: Formula, parameters: Tensor, rows: Tensor, columns: Tensor | None, *given: Any
    ) -> Tensor:
        ctx.formula, ctx.passes = formula, _passes(formula, parameters.dtype, ctx.needs_input_grad[1])
        quantities, distances = _quantities(formula, parameters, rows, columns, given)
        matrix, *kept = run(ctx.passes.forward, widened_by(parameters, 2), *quantities)
        ctx.save_for_backward(parameters, rows, columns, *given, *[part for own in distances for part in own], *kept)
        return matrix

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        formula, (_, backward, targets), saved = ctx.formula, ctx.passes, ctx.saved_tensors
        count = 3 + len(formula.terms)
        if torch.is_grad_enabled() or is_symbolic(cotangent):
            return None, *slopes_through(partial(_step_by_step, formula), saved[:count], cotangent)
        parameters, rows, columns, *quantities = saved[:count]
        distances = {}
        for index, given in enumerate(quantities):
            if given is None:
                distances[index], count = Distances(*saved[count : count + _FIELDS]), count + _FIELDS
                quantities[index] = distances[index].squared
        slopes = run(backward, widened_by(parameters, 2), *quantities, *saved[count:], cotangent) if targets else ()

        _, wants_parameters, wants_rows, wants_columns, *_ = ctx.needs_input_grad
        by_target = dict(zip(targets, slopes, strict=True))
        in_parameters: Any = torch.zeros_like(parameters) if wants_parameters else None
        for target in targets:
            if target.op == "parameter":
                torch.sum(by_target[target], (-2, -1), out=in_parameters.select(-1, target.data))
        in_rows = in_columns = None
        for index, found in distances.items():
            term, slope = formula.terms[index], by_target.pop(quantity(index), None)
            wanted = Wanted(wants_rows, wants_columns, wants_parameters and not term.fixed_weight)
            if slope is None or not any(wanted):
                continue
            weight = run_of(parameters, term.weight, term.size)
            row_pull, column_pull, spread = pulls(found, slope, wanted, columns is None)
            if wanted.rows:
                in_rows = _added(in_rows, rows, term.axis, row_pull * widened_by(weight, 1))
            if wanted.columns:
                in_columns = _added(in_columns, columns, term.axis, column_pull * widened_by(weight, 1))
            if wanted.weight:
                # Where a weight is 0, so is its spread.
                run_of(in_parameters, term.weight, term.size).add_(spread / (weight + weight.logical_not()))
        return None, in_parameters, in_rows, in_columns, *map(by_target.get, profile_program(formula).symbols)


def _added(total: Tensor | None, like: Tensor, start: int, share: Tensor) -> Tensor:
    """`total`, which starts at zero, plus a `share` in the axes from `start` on."""
    if total is None and share.shape[-1] == like.shape[-1]:
        return share
    total = torch.zeros_like(like) if total is None else total
    run_of(total, start, share.shape[-1]).add_(share)
    return total

"""Evaluates expressions on torch tensors, differentiably to any order, by the derivatives that the tile loops use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..formula.graph import ZERO, Expr, add, node, ordered
from ..formula.limits import slope_with_limits
from ..formula.lowering import lower
from ..formula.primitives import PRIMITIVES
from ..private import as_constants, forward_mode_active, transforms_active


@dataclass(frozen=True, eq=False)
class Program:
    """Expressions in `symbols` and the parameters. Compiled forms are cached by its identity."""

    roots: tuple[Expr, ...]
    symbols: tuple[Expr, ...]
    distances: tuple[Expr, ...] = ()
    """The symbols at whose zeros a derivative may be singular."""
    squared: tuple[Expr, ...] = ()
    """Those of them that are squared Euclidean distances, until the first derivative is taken."""
    depth: int = 0


def recording(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def slopes_through(function: Callable[..., Tensor], inputs: Sequence[Any], cotangent: Tensor) -> list[Tensor | None]:
    """A backward pass by autograd through `function`, for gradients that must be differentiated or vectorised."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, since one tensor may stand in two places, or be computed from another.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        result = function(*inputs)
    followed = [tensor is not None and tensor.requires_grad for tensor in inputs]
    wanted = list(compress(inputs, followed))
    slopes = iter(torch.autograd.grad(result, wanted, cotangent, create_graph=higher_order, allow_unused=True))
    return [next(slopes) if flag else None for flag in followed]


def run(program: Program, parameters: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
    """The roots' values. `parameters[..., i]` broadcasts against each of `values`."""
    if transforms_active():
        return _Transformable.apply(program, parameters, *values)
    differentiated = recording(parameters, *values) or forward_mode_active()
    return (_Elementwise.apply if differentiated else _compute)(program, parameters, *values)


def _lookup(start: int, size: int, parameters: Tensor, piece: Tensor) -> Tensor:
    table = parameters[..., start : start + size].expand(*piece.shape, size)
    return table.gather(-1, piece.long().unsqueeze(-1)).squeeze(-1)


@lru_cache(maxsize=1024)
def _compile(
    program: Program, dtype: torch.dtype, device: torch.device
) -> tuple[list[Any], list[tuple[Callable[..., Tensor], list[int], list[int]]], list[int]]:
    """Straight-line code over a list of values: the constants, the steps, and where the results lie."""
    roots = [lower(root, "torch", dtype) for root in program.roots]
    nodes = [found for found in ordered(roots) if found not in program.symbols]
    constants = [found for found in nodes if found.op == "constant"]
    computed = [found for found in nodes if found.op != "constant"]
    slot = {found: index for index, found in enumerate([*constants, None, *program.symbols, *computed])}
    last_use = {arg: found for found in computed for arg in found.args if arg not in roots}
    steps = []
    for found in computed:
        function: Any
        inputs = [slot[arg] for arg in found.args]
        if found.op == "parameter":
            function, inputs = partial(torch.select, dim=-1, index=found.data), [slot[None]]
        elif found.op == "lookup":
            function, inputs = partial(_lookup, *found.data[:2]), [slot[None], inputs[0]]
        else:
            function = found.data if found.op == "call" else PRIMITIVES[found.op].torch
        steps.append((function, inputs, [slot[arg] for arg in found.args if last_use.get(arg) is found]))
    with torch.inference_mode(False), as_constants():
        tensors = [torch.tensor(found.data, dtype=dtype, device=device) for found in constants]
    return tensors, steps, [slot[root] for root in roots]


def _compute(program: Program, parameters: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    constants, steps, results = _compile(program, parameters.dtype, parameters.device)
    values = [*constants, parameters, *inputs]
    given = len(values)
    for function, arguments, finished in steps:
        values.append(function(*[values[index] for index in arguments]))
        for index in finished:
            values[index] = None
    outputs = [
        values[index].expand(parameters.shape[:-1]) if root.uniform else values[index]
        for index, root in zip(results, program.roots, strict=True)
    ]
    # Autograd wants fresh outputs, not inputs, views of them or repeats.
    return tuple(
        output.clone() if index < given or index in results[:place] or root.uniform else output
        for place, (output, index, root) in enumerate(zip(outputs, results, program.roots, strict=True))
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    ctx.program = inputs[0]
    ctx.save_for_backward(*inputs[1:])
    ctx.save_for_forward(*inputs[1:])


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        _save(ctx, inputs)
        return _compute(*inputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        parameters, *inputs = ctx.saved_tensors
        program, targets = _pullback(ctx.program, ctx.needs_input_grad[1:], torch.is_grad_enabled())
        slopes = dict(zip(targets, run(program, parameters, *inputs, *cotangents) if targets else (), strict=True))
        input_slopes = [
            _sum_to(slopes.pop(symbol), value.shape) if symbol in slopes else None
            for symbol, value in zip(ctx.program.symbols, inputs, strict=True)
        ]
        parameter_slopes = None
        if slopes:
            sums = torch.stack([_sum_to(slope, parameters.shape[:-1]) for slope in slopes.values()], -1)
            index = indices_on(tuple(target.data for target in slopes), sums.device)
            parameter_slopes = sums.new_zeros(parameters.shape).index_add(-1, index, sums)
        return None, parameter_slopes, *input_slopes

    @staticmethod
    def jvp(ctx: Any, _: None, parameter_slopes: Tensor, *input_slopes: Tensor) -> tuple[Tensor, ...]:
        parameters, *inputs = ctx.saved_tensors
        program, targets = _pushforward(ctx.program)
        given = dict(zip(ctx.program.symbols, input_slopes, strict=True))
        tangents = [given[target] if target in given else parameter_slopes[..., target.data] for target in targets]
        return run(program, parameters, *inputs, *tangents)


class _Transformable(_Elementwise):
    """The same in the form that `torch.func` needs, which takes twice as long to call."""

    generate_vmap_rule = True
    forward = staticmethod(_compute)  # type: ignore[assignment]
    setup_context = staticmethod(_save)


@lru_cache(maxsize=1024)
def indices_on(indices: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False), as_constants():
        return torch.tensor(indices, dtype=torch.long, device=device)


def _sum_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    if tensor.dim() < len(shape) or any(a == 1 != b for a, b in zip(tensor.shape[::-1], shape[::-1], strict=False)):
        tensor = tensor.expand(torch.broadcast_shapes(tensor.shape, shape))
    return tensor.sum_to_size(shape)


def _parameters_in(program: Program) -> list[Expr]:
    return [found for found in ordered(program.roots) if found.op == "parameter"]


def _new_symbols(program: Program, count: int) -> tuple[Expr, ...]:
    return tuple(node("seed", data=len(program.symbols) + index) for index in range(count))


@lru_cache(maxsize=1024)
def _pullback(program: Program, needed: tuple[bool, ...], higher_order: bool) -> tuple[Program, list[Expr]]:
    seeds = _new_symbols(program, len(program.roots))
    targets = [symbol for symbol, need in zip(program.symbols, needed[1:], strict=True) if need]
    sums = {
        target: reduce(
            add,
            [
                seed * _slope(program, root, target, higher_order)
                for seed, root in zip(seeds, program.roots, strict=True)
            ],
        )
        for target in targets + (_parameters_in(program) if needed[0] else [])
    }
    sums = {target: total for target, total in sums.items() if total is not ZERO}
    return Program(tuple(sums.values()), program.symbols + seeds, program.distances, (), program.depth + 1), list(sums)


@lru_cache(maxsize=1024)
def _pushforward(program: Program) -> tuple[Program, list[Expr]]:
    targets = [*program.symbols, *_parameters_in(program)]
    seeds = _new_symbols(program, len(targets))
    roots = tuple(
        reduce(add, [seed * _slope(program, root, target, True) for seed, target in zip(seeds, targets, strict=True)])
        for root in program.roots
    )
    return Program(roots, program.symbols + seeds, program.distances, (), program.depth + 1), targets


def _slope(program: Program, root: Expr, target: Expr, higher_order: bool) -> Expr:
    return slope_with_limits(root, target, program.distances, program.squared, higher_order or program.depth > 0)

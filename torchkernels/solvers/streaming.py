"""Sums over the features Φ = K L⁻ᵀ of a tall float64 matrix K, a block of rows at a time. None is kept for autograd."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .. import settings
from ..backends.blocked import block_elements
from ..backends.elementwise import slopes_through
from ..batching import as_columns
from ..private import is_symbolic

WHOLE_ENTRIES = 2**16  # Evaluating so few again would take longer than autograd's extra products do.
_STRIP = 192  # Columns of a symmetric product at a time: narrow enough to skip most of one half, wide enough for BLAS.


def solve_root(root: Tensor, rhs: Tensor, transposed: bool = False) -> Tensor:
    """L⁻¹ rhs or L⁻ᵀ rhs. A root that a batch shares is not copied for each member."""
    if root.dim() == rhs.dim() == 2:
        return torch.linalg.solve_triangular(root.mT if transposed else root, rhs, upper=transposed)
    rhs = rhs.expand(*torch.broadcast_shapes(root.shape[:-2], rhs.shape[:-2]), -1, -1)
    root = root[tuple(slice(None if stride else 1) for stride in root.stride()[:-2])]
    columns, restore = as_columns(rhs, root.shape[:-2])
    flat = root.reshape(-1, *root.shape[-2:])
    return restore(torch.linalg.solve_triangular(flat.mT if transposed else flat, columns, upper=transposed))


def features(root: Tensor, block: Tensor) -> Tensor:
    return solve_root(root, block.mT).mT


def _runs(tall: LinearOperator) -> list[slice]:
    step = max(_STRIP, block_elements(tall.device) // 2 // max(1, tall.batch_shape.numel() * tall.size(-1)))
    return [slice(first, first + step) for first in range(0, tall.size(-2), step)]


def _block(tall: LinearOperator, run: slice) -> Tensor:
    return tall._getitem(run, slice(None), *[slice(None)] * len(tall.batch_shape)).to_dense()


def by_runs(function: Callable[[Any, slice], Tensor], operator: LinearOperator, tall: LinearOperator) -> Tensor:
    """A value for each row, from `function(operator, run)` on runs of `tall`'s rows. Backward passes repeat them."""
    runs = _runs(tall)
    if len(runs) < 2 or is_symbolic():
        return function(operator, slice(None))
    return _ByRuns.apply(function, operator.representation_tree(), runs, *operator.representation())


def _leaves(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [tensor.detach().requires_grad_(flag) for tensor, flag in zip(tensors, wanted, strict=True)]


class _ByRuns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, tree: Any, runs: list[slice], *tensors: Tensor) -> Tensor:
        ctx.function, ctx.tree, ctx.runs, ctx.settings = function, tree, runs, settings.current()
        ctx.save_for_backward(*tensors)
        operator = tree(*tensors)
        # Filled in place: small results that stayed between the blocks would keep their memory from being reused.
        result = tensors[0].new_empty(operator.shape[:-1])
        for run in runs:
            result[..., run] = function(operator, run)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        def again(run: slice, *tensors: Tensor) -> Tensor:
            return ctx.function(ctx.tree(*tensors), run)

        with settings.restored(ctx.settings):
            if torch.is_grad_enabled() or is_symbolic(cotangent):
                return None, None, None, *slopes_through(partial(again, slice(None)), ctx.saved_tensors, cotangent)
            leaves = _leaves(ctx.saved_tensors, ctx.needs_input_grad[3:])
            for run in ctx.runs:
                with torch.enable_grad():
                    again(run, *leaves).backward(cotangent[..., run])
        return None, None, None, *[leaf.grad for leaf in leaves]


def gram(root: Tensor, tall: LinearOperator, weights: Tensor | None, whiten_first: bool) -> Tensor:
    """Φᵀ diag(weights) Φ.

    Args:
        whiten_first: Whether to form each block of Φ. Whitening the sum instead is half of the work, but magnifies
            its rounding by the condition number of L Lᵀ.
    """
    if tall.shape.numel() <= WHOLE_ENTRIES or is_symbolic():
        return _whole_gram(root, tall, weights)
    return _Gram.apply(tall.representation_tree(), whiten_first, root, weights, *tall.representation())


def _whole_gram(root: Tensor, tall: LinearOperator, weights: Tensor | None) -> Tensor:
    whitened = features(root, tall.to_dense())
    return whitened.mT @ (whitened if weights is None else whitened * weights.unsqueeze(-1))


def _strips(size: int) -> Iterator[tuple[int, int]]:
    count = -(-size // _STRIP)
    return ((size * place // count, size * (place + 1) // count) for place in range(count))


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: Any, whiten_first: bool, root: Tensor, weights: Any, *tensors: Tensor) -> Tensor:
        tall, lower = tree(*tensors), root.new_zeros(root.shape)
        for run in _runs(tall):
            block = features(root, _block(tall, run)) if whiten_first else _block(tall, run)
            weighted = block if weights is None else block * weights[..., run, None]
            for start, stop in _strips(tall.size(-1)):
                lower[..., start:stop, :stop] += weighted[..., start:stop].mT @ block[..., :stop]
        total = lower.tril() + lower.tril(-1).mT
        total = total if whiten_first else features(root, solve_root(root, total))
        ctx.tree, ctx.whiten_first, ctx.settings = tree, whiten_first, settings.current()
        ctx.save_for_backward(total, root, weights, *tensors)
        return total

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        with settings.restored(ctx.settings):
            slopes = _of_whole if torch.is_grad_enabled() or is_symbolic(cotangent) else _by_blocks
            return None, None, *slopes(ctx, cotangent)


def _by_blocks(ctx: Any, cotangent: Tensor) -> list[Tensor | None]:
    total, root, weights, *tensors = ctx.saved_tensors
    _, _, wants_root, wants_weights, *wanted = ctx.needs_input_grad
    pull = solve_root(root, cotangent + cotangent.mT, transposed=True)
    root_slope = -(pull @ total).tril() if wants_root else None
    pull = pull.mT if ctx.whiten_first else solve_root(root, pull.mT, transposed=True)
    leaves, weight_slopes = _leaves(tensors, wanted), torch.empty_like(weights) if wants_weights else None
    for run in _runs(ctx.tree(*tensors)) if wants_weights or any(wanted) else ():
        with torch.enable_grad():
            block = _block(ctx.tree(*leaves), run)
        slope = (features(root, block) if ctx.whiten_first else block) @ pull
        if weight_slopes is not None:
            weight_slopes[..., run] = torch.linalg.vecdot(slope, block) / 2
        if block.requires_grad:
            block.backward(slope if weights is None else slope.mul_(weights[..., run, None]))
    return [root_slope, weight_slopes, *[leaf.grad for leaf in leaves]]


def _of_whole(ctx: Any, cotangent: Tensor) -> list[Tensor | None]:
    """Through the stored matrix, where the result must be differentiated or vectorised."""
    inputs = ctx.saved_tensors[1:]
    return slopes_through(lambda root, weights, *rest: _whole_gram(root, ctx.tree(*rest), weights), inputs, cotangent)

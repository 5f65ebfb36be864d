"""Products and dense matrices of an Engine, for autograd. Backward passes recompute the tiles."""

from typing import Any

import torch
from torch import Tensor

from ..backends.blocked import BlockedTiles
from ..backends.engine import Engine, Slopes, slopes
from ..backends.interface import Cotangent, LowRank, Stored
from ..private import is_symbolic


def _blocked(engine: Engine, parameters: Tensor, rows: Tensor, columns: Tensor | None) -> BlockedTiles:
    return BlockedTiles(engine.formula, parameters.to(rows.dtype), rows, rows if columns is None else columns)


def gradients(engine: Engine, cotangent: Cotangent, parameters: Tensor, rows: Tensor, columns: Tensor | None) -> Slopes:
    """The gradients of Σ cotangent ∘ K. Blocked torch serves where they must be differentiated or vectorised."""
    wanted = rows.requires_grad, columns is not None and columns.requires_grad
    if not (torch.is_grad_enabled() or is_symbolic(*cotangent.tensors())):
        return engine.slopes(cotangent, *wanted)
    tiles = _blocked(engine, parameters, rows, columns)
    return slopes(
        lambda transposed, *args: (tiles.transposed if transposed else tiles).gradient(*args),
        cotangent.to(rows.dtype),
        columns is None,
        *wanted,
    )


class Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, engine: Engine, rhs: Tensor, parameters: Tensor, rows: Tensor, columns: Tensor | None
    ) -> Tensor:
        ctx.engine = engine
        ctx.save_for_backward(rhs, parameters, rows, columns)
        return engine.matmul(rhs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rhs, parameters, rows, columns = ctx.saved_tensors
        rhs_slope = None
        if ctx.needs_input_grad[1]:
            points = (rows, None) if columns is None else (columns, rows)
            engine = ctx.engine.transposed
            if is_symbolic(cotangent):
                rhs_slope = _blocked(engine, parameters, *points).matmul(cotangent.to(rows.dtype)).to(rhs.dtype)
            else:
                rhs_slope = Product.apply(engine, cotangent, parameters, *points)
        if any(ctx.needs_input_grad[2:]):
            return None, rhs_slope, *gradients(ctx.engine, LowRank(cotangent, rhs), parameters, rows, columns)
        return None, rhs_slope, None, None, None


class Dense(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, engine: Engine, shape: torch.Size, parameters: Tensor, rows: Tensor, columns: Tensor | None
    ) -> Tensor:
        ctx.engine = engine
        ctx.save_for_backward(parameters, rows, columns)
        # Detached, so that autograd does not take it for a view and forbid changing it in place.
        return engine.dense().view(shape).detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx.engine, Stored(cotangent.reshape(ctx.engine.tiles.shape)), *ctx.saved_tensors)

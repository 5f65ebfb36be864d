"""What `adopt` makes of the stock operators that only wrap another: it applies them to ours."""

import operator as operators
from functools import reduce
from typing import Any

import torch
from linear_operator import operators as stock

from .exact import EVERYTHING, ExactOperator, ForeignOperator, adopt, counterpart

_MAX_DENSE_AXIS = 256  # Up to this many grid points on an axis, a dense product is quicker than three FFTs.


@counterpart.register(stock.ZeroLinearOperator)
def _(operator: Any) -> ExactOperator:
    return adopt(torch.zeros((), dtype=operator.dtype, device=operator.device).expand(operator.shape))


@counterpart.register(stock.SumLinearOperator)
def _(operator: Any) -> ExactOperator:
    return reduce(operators.add, map(adopt, operator.linear_ops))


@counterpart.register(stock.ConstantMulLinearOperator)
def _(operator: Any) -> ExactOperator:
    return adopt(operator.base_linear_op).mul(operator.expanded_constant)


@counterpart.register(stock.SumBatchLinearOperator)
def _(operator: Any) -> ExactOperator:
    return adopt(operator.base_linear_op)._sum_batch(len(operator.batch_shape))


@counterpart.register(stock.BatchRepeatLinearOperator)
def _(operator: Any) -> ExactOperator:
    repeated = adopt(operator.base_linear_op)
    for dim, count in enumerate(operator.batch_repeat):
        if count > 1 < repeated.size(dim):
            index = torch.arange(repeated.size(dim), device=repeated.device).repeat(count)
            repeated = repeated[(*[EVERYTHING] * dim, index)]
    return adopt(repeated).expanded(operator.batch_shape)


@counterpart.register(stock.MaskedLinearOperator)
def _(operator: Any) -> ExactOperator:
    rows = operator.row_mask.nonzero()[:, 0]
    return adopt(
        adopt(operator.base).block(rows, rows if operator.row_eq_col_mask else operator.col_mask.nonzero()[:, 0])
    )


@counterpart.register(stock.InterpolatedLinearOperator)
def _(operator: Any) -> ExactOperator:
    grid, *weights = operator.evaluate_kernel()._args
    return ForeignOperator(type(operator)(_with_dense_axes(grid), *weights))


def _with_dense_axes(grid: Any) -> Any:
    """SKI's grid covariance, with its short Toeplitz factors as matrices."""
    if type(grid) is stock.KroneckerProductLinearOperator:
        return stock.KroneckerProductLinearOperator(*map(_with_dense_axes, grid.linear_ops))
    if type(grid) is not stock.ToeplitzLinearOperator or grid.size(-1) > _MAX_DENSE_AXIS:
        return grid
    places = torch.arange(grid.size(-1), device=grid.device)
    return stock.DenseLinearOperator(grid.column[..., (places[:, None] - places).abs()])

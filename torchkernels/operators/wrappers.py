"""What `adopt` makes of the stock operators that only wrap another: it applies them to ours."""

import operator as operators
from functools import reduce
from typing import Any

import torch
from linear_operator import operators as stock

from .exact import EVERYTHING, ExactOperator, adopt, counterpart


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

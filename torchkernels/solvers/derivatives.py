"""Gives the answers of any solver their derivatives, in the right-hand side and in the matrix.

`operator` is the solver's matrix as autograd knows it, or None to treat that as a constant.
"""

from dataclasses import replace
from typing import Any

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..private import is_symbolic, is_wrapped
from .accuracy import SOLVE_TOLERANCE, Goal
from .covariance import widened
from .interface import Solver


def solve(solver: Solver, operator: LinearOperator | None, rhs: Tensor, goal: Goal) -> Tensor:
    """A⁻¹ rhs in float64, differentiable to any order."""
    operator = _prepare(solver, operator, rhs)
    if operator is None and (solver.is_direct or not _recording(rhs)):
        return solver.answer(rhs, goal).solution
    if operator is not None and is_symbolic():
        return torch.linalg.solve(operator.to_dense(), rhs.double())
    return _Solve.apply(solver, operator, goal, rhs, *(operator.representation() if operator is not None else ()))


def explained(solver: Solver, operator: LinearOperator | None, rhs: Tensor, goal: Goal, dtype: torch.dtype) -> Tensor:
    """diag(rhsᵀA⁻¹rhs), which meets `goal` with gradients on or off. `dtype` sets the gradients' accuracy."""
    operator = _prepare(solver, operator, rhs)
    if operator is None and (solver.is_direct or not _recording(rhs)):
        return solver.explained(rhs, goal)
    if is_symbolic():
        return (rhs * solve(solver, operator, rhs, goal)).sum(-2)
    goal = replace(goal, tolerance=SOLVE_TOLERANCE[dtype])
    return _Explained.apply(solver, operator, goal, rhs, *(operator.representation() if operator is not None else ()))


def _recording(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def is_followed(operator: LinearOperator | None) -> bool:
    """Whether autograd or a transform wants derivatives in `operator`."""
    if operator is None:
        return False
    return (torch.is_grad_enabled() and operator.requires_grad) or (
        is_symbolic() and any(map(is_wrapped, operator.representation()))
    )


def _prepare(solver: Solver, operator: LinearOperator | None, rhs: Tensor) -> LinearOperator | None:
    followed = is_followed(operator)
    if is_symbolic(rhs) and not (followed and is_symbolic()):
        solver.make_direct()
    # Gradients in the matrix cancel many digits, and so are taken in float64.
    return widened(operator) if followed else None


def _matrix_slopes(ctx: Any, left: Tensor, right: Tensor) -> tuple[Tensor | None, ...]:
    if not any(ctx.needs_input_grad[4:]):
        return (None,) * (len(ctx.needs_input_grad) - 4)
    return ctx.operator._bilinear_derivative(left, right)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, solver: Solver, operator: Any, goal: Goal, rhs: Tensor, *tensors: Tensor) -> Tensor:
        solution = solver.answer(rhs, goal).solution
        ctx.solver, ctx.operator, ctx.goal = solver, operator, goal
        ctx.save_for_backward(solution, *tensors)
        return solution

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rhs_slope = solve(ctx.solver, ctx.operator, cotangent, ctx.goal)
        return None, None, None, rhs_slope, *_matrix_slopes(ctx, -rhs_slope, ctx.saved_tensors[0])


class _Explained(torch.autograd.Function):
    """Its first derivatives need no further solve."""

    @staticmethod
    def forward(ctx: Any, solver: Solver, operator: Any, goal: Goal, rhs: Tensor, *tensors: Tensor) -> Tensor:
        solution, energy = solver.answer(rhs, goal)
        ctx.solver, ctx.operator, ctx.goal = solver, operator, goal
        ctx.save_for_backward(rhs, solution, *tensors)
        return energy

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rhs, solution, *_ = ctx.saved_tensors
        if torch.is_grad_enabled():
            solution = solve(ctx.solver, ctx.operator, rhs, Goal(SOLVE_TOLERANCE[torch.float64], ctx.goal.residual))
        weighted = solution * cotangent.unsqueeze(-2)
        return None, None, None, 2 * weighted, *_matrix_slopes(ctx, -weighted, solution)


def first_order(tensor: Tensor, what: str) -> Tensor:
    """`tensor`, on a path along which only first derivatives are right. Others raise, and name `what`."""
    return _FirstOrder.apply(tensor, what)


def no_second_derivative(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} has no second derivative. To factorise instead, use gpytorch.settings.max_cholesky_size(n) with n "
        "above 800 and the number of observations, within torchkernels.settings.memory_budget."
    )


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, what: str) -> Tensor:
        ctx.what = what
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise no_second_derivative(ctx.what)
        return cotangent, None

"""Kernels of the dot product t = Σ variance · x · y, and the constant."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..formula.graph import Expr
from .base import positive_integer
from .constraints import NonNegative
from .declared import DotProductKernel, FormulaKernel
from .hyperparameters import Default, Hyperparameter, Value
from .namesakes import drop_in
from .pair import Pair

SIGMOID_FLAW = "tanh of a dot product is indefinite for all parameters. Use PolynomialKernel or ExponentiatedKernel."


@drop_in
class ConstantKernel(FormulaKernel, gpytorch.kernels.ConstantKernel):
    """The same `constant` for all pairs. A drop-in for GPyTorch's."""

    constant = Hyperparameter(None)
    positive_definite = smooth = decays = True

    def __init__(
        self,
        batch_shape: Sequence[int] | None = None,
        constant_prior: Prior | None = None,
        constant_constraint: Interval | None = None,
        active_dims: Sequence[int] | None = None,
        *,
        constant: Value | None = None,
        **options: Any,
    ) -> None:
        options |= {"constant_prior": constant_prior, "constant_constraint": constant_constraint}
        super().__init__(batch_shape=batch_shape, active_dims=active_dims, constant=constant, **options)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        return pair.scalar(values["constant"])


@drop_in
class LinearKernel(DotProductKernel, gpytorch.kernels.LinearKernel):
    """v·xᵀy + c, with an `offset` c ≥ 0 only if one is asked for. A drop-in for GPyTorch's.

    Its matrix has low rank, so products and solves take time linear in the number of points.
    """

    variance = Hyperparameter(None, per_axis=True)
    offset = Hyperparameter(constraint=NonNegative(), optional=True)
    positive_definite = smooth = True

    def __init__(
        self,
        ard_num_dims: int | None = None,
        variance_prior: Prior | None = None,
        variance_constraint: Interval | None = None,
        *,
        variance: Value | None = None,
        offset: Value | None = None,
        **options: Any,
    ) -> None:
        options |= {"variance_prior": variance_prior, "variance_constraint": variance_constraint}
        super().__init__(ard_num_dims=ard_num_dims, variance=variance, offset=offset, **options)

    @staticmethod
    def formula(t: Tensor, offset: Any = 0) -> Tensor:
        return t + offset


@drop_in
class PolynomialKernel(DotProductKernel, gpytorch.kernels.PolynomialKernel):
    """(v·xᵀy + c)^power, with c ≥ 0, and a `variance` v only if one is asked for. A drop-in for GPyTorch's."""

    variance = Hyperparameter(per_axis=True, optional=True)
    offset = Hyperparameter(None, NonNegative())
    positive_definite = smooth = True

    def __init__(
        self,
        power: int = 3,
        offset_prior: Prior | None = None,
        offset_constraint: Interval | None = None,
        *,
        offset: Value | None = None,
        variance: Value | None = None,
        **options: Any,
    ) -> None:
        options |= {"offset_prior": offset_prior, "offset_constraint": offset_constraint}
        super().__init__(offset=offset, variance=variance, **options)
        self.power = positive_integer("power", power)

    @staticmethod
    def can_stand_for(stock: Any) -> bool:
        return float(stock.power).is_integer()

    def formula(self, t: Tensor, offset: Tensor) -> Tensor:
        return LinearKernel.formula(t, offset) ** self.power

    def settings_repr(self) -> dict[str, Any]:
        return {"power": self.power}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.raw_offset_constraint, NonNegative) and not keep_vars:
            destination[prefix + "raw_offset"] = self.raw_offset_constraint.as_stock(destination[prefix + "raw_offset"])


class ExponentiatedKernel(DotProductKernel):
    """exp(v·xᵀy)."""

    positive_definite = smooth = True

    def __init__(self, *, variance: Value = Default(1), **options: Any) -> None:
        super().__init__(variance=variance, **options)

    @staticmethod
    def formula(t: Tensor) -> Tensor:
        return torch.exp(t)


class SigmoidKernel(DotProductKernel):
    """tanh(v·xᵀy + c), with c ≥ 0. Never a covariance."""

    offset = Hyperparameter(constraint=NonNegative())

    def __init__(self, *, variance: Value = Default(1), offset: Value = Default(1), **options: Any) -> None:
        super().__init__(variance=variance, offset=offset, **options)

    @staticmethod
    def formula(t: Tensor, offset: Tensor) -> Tensor:
        return torch.tanh(t + offset)

    def flaw(self, num_dims: int) -> str:
        return SIGMOID_FLAW

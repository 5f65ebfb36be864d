"""The Matérn kernel of any order."""

from functools import lru_cache
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..formula import matern
from ..formula.graph import Expr
from ..private import as_constants
from .constraints import UpTo
from .declared import largest_exponent
from .hyperparameters import Default, Hyperparameter, Value
from .namesakes import drop_in
from .pair import Pair
from .radial import MonotoneKernel


def matern_profile(pair: Pair, r: Expr, nu: float | Tensor) -> Expr:
    """`nu` is a fixed order, or a tensor of learnable ones shaped (..., 1)."""
    if torch.is_tensor(nu):
        table = matern.table(nu.squeeze(-1), pair.dtype)
    elif closed := matern.closed_form(r**2, nu):
        return closed
    else:
        nu, table = _fixed_order(nu, pair.dtype, pair.points[0].device)
    return matern.tabulated(r**2, pair.scalar(nu), pair.table(table), pair.dtype)


@lru_cache(maxsize=64)
def _fixed_order(nu: float, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False), as_constants():
        order = torch.tensor([min(nu, matern.LARGEST_ORDER)], dtype=dtype, device=device)
        return order, matern.table(order[0], dtype)


class _Order(Hyperparameter):
    """A float as in GPyTorch, or with `learn_nu` a tensor of the batch shape."""

    def event_shape(self, kernel: Any) -> tuple[int, ...]:
        return ()

    def flat(self, value: Tensor) -> Tensor:
        return value.unsqueeze(-1)

    def __get__(self, kernel: Any, owner: type | None = None) -> Any:
        learnt = super().__get__(kernel, owner)
        return vars(kernel)["nu"] if learnt is None else learnt

    def __set__(self, kernel: Any, value: Any) -> None:
        if hasattr(kernel, self.raw_name):
            super().__set__(kernel, value)
        elif torch.as_tensor(value).numel() != 1:
            raise ValueError("A fixed nu is one number. For an order per batch, use learn_nu=True.")
        elif not value > 0:
            raise ValueError(f"nu must be in (0, inf], not {value}.")
        else:
            vars(kernel)["nu"] = float(value)


@drop_in
class MaternKernel(MonotoneKernel, gpytorch.kernels.MaternKernel):
    """2^(1−ν)/Γ(ν) · z^ν K_ν(z), with z = √(2ν)·r. A drop-in for GPyTorch's, for any order.

    Args:
        nu: The order, in (0, inf]. Infinity gives the Gaussian kernel.
        learn_nu: Whether to learn the order, one per batch. It then also takes `nu_prior` and `nu_constraint`.
    """

    lengthscale = Hyperparameter(None, per_axis=True)
    nu = _Order(optional=True)
    positive_definite = decays = True

    def __init__(
        self,
        nu: Value = Default(2.5),
        *,
        learn_nu: bool = False,
        lengthscale: Value | None = None,
        norm: float = 2.0,
        **options: Any,
    ) -> None:
        if learn_nu:
            options["nu"] = nu
            if norm != 2 and norm >= 1 and options.get("nu_constraint") is None:
                options["nu_constraint"] = UpTo(largest_exponent(norm, 2) / 2)
        elif options.get("nu_prior") is not None or options.get("nu_constraint") is not None:
            raise TypeError("nu_prior and nu_constraint need learn_nu=True.")
        super().__init__(lengthscale=lengthscale, norm=norm, **options)
        if not learn_nu:
            self.nu = nu

    @property
    def learn_nu(self) -> bool:
        return "raw_nu" in self._parameters

    @property
    def smooth(self) -> bool:  # type: ignore[override]
        return not self.learn_nu and self.nu >= 1.5

    def namesake(self) -> Any:
        return super().namesake() if not self.learn_nu and self.nu in (0.5, 1.5, 2.5) else None

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        r = pair.distance(values["lengthscale"].reciprocal(), self.norm)
        return matern_profile(pair, r, values.get("nu", self.nu))

    def roughness(self) -> float:
        # A learnt order is read only where it matters, since that waits for the device.
        return 2.0 if self.norm == 2 else min(2.0, 2 * float(torch.as_tensor(self.nu).detach().max()))

"""Kernels with a phase along each axis. Phases are taken once per point, in float64, so pairs need no sines."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..formula.graph import Expr, node
from ..formula.terms import DIFFERENCE
from .constraints import Unconstrained
from .declared import FormulaKernel
from .hyperparameters import Default, Hyperparameter, Value
from .namesakes import drop_in
from .pair import Pair, squared_sines
from .radial import RBFKernel

Mother = Callable[[Tensor], Tensor]
_MORLET_RATE = 1.75
_MAX_MORLET_TERMS = 24  # Each axis is a term of its own, and compilation grows with their number.


@drop_in
class PeriodicKernel(FormulaKernel, gpytorch.kernels.PeriodicKernel):
    """exp(−2 Σᵢ sin²(πτᵢ/pᵢ)/ℓᵢ), with τ = x − y. The lengthscale is not squared. A drop-in for GPyTorch's."""

    lengthscale = Hyperparameter(None, per_axis=True)
    period_length = Hyperparameter(None, per_axis=True)
    positive_definite = smooth = decays = True

    def __init__(
        self,
        period_length_prior: Prior | None = None,
        period_length_constraint: Interval | None = None,
        *,
        period_length: Value | None = None,
        lengthscale: Value | None = None,
        **options: Any,
    ) -> None:
        options |= {"period_length_prior": period_length_prior, "period_length_constraint": period_length_constraint}
        super().__init__(period_length=period_length, lengthscale=lengthscale, **options)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        return periodic(pair, math.pi / values["period_length"].double(), 2 / values["lengthscale"])


def periodic(pair: Pair, rates: Tensor, sharpness: Tensor) -> Expr:
    """exp(−Σ sharpness · sin²(rates · τ))."""
    return node("exp", -squared_sines(pair, rates, sharpness.sqrt()))


class _SharedByAxes(Hyperparameter):
    def event_shape(self, kernel: Any) -> tuple[int, ...]:
        return 1, 1


@drop_in
class CosineKernel(FormulaKernel, gpytorch.kernels.CosineKernel):
    """cos(π‖x − y‖/p), whose period is 2p. A covariance in one dimension only. A drop-in for GPyTorch's."""

    period_length = _SharedByAxes(None, per_axis=True)
    positive_definite = smooth = True

    def __init__(
        self,
        period_length_prior: Prior | None = None,
        period_length_constraint: Interval | None = None,
        *,
        period_length: Value | None = None,
        **options: Any,
    ) -> None:
        options |= {"period_length_prior": period_length_prior, "period_length_constraint": period_length_constraint}
        super().__init__(period_length=period_length, **options)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        if pair.num_dims > 1:
            return node("cos", pair.distance(math.pi / values["period_length"]))
        return pair.cosines(lambda x: pair.offset(x) * (math.pi / values["period_length"].double().unsqueeze(-2)))[0]

    def flaw(self, num_dims: int) -> str | None:
        if num_dims == 1:
            return None
        return "The cosine of a distance is valid only in one dimension. Use GaussianSpectralKernel, or active_dims."


class GaussianSpectralKernel(FormulaKernel):
    """cos(2π μᵀτ) · exp(−2π² Σᵢ σᵢ²τᵢ²), with τ = x − y, any `frequency` μ and `bandwidth` σ > 0.

    Above one dimension it needs `ard_num_dims`, since the frequency is a vector.
    """

    frequency = Hyperparameter(constraint=Unconstrained(), per_axis=True)
    bandwidth = Hyperparameter(per_axis=True)
    positive_definite = smooth = True

    def __init__(self, *, frequency: Value = Default(1), bandwidth: Value = Default(1), **options: Any) -> None:
        super().__init__(frequency=frequency, bandwidth=bandwidth, **options)

    def check_inputs(self, x1: Tensor, x2: Tensor) -> None:
        super().check_inputs(x1, x2)
        if self.ard_num_dims is None and x1.shape[-1] > 1:
            raise ValueError(
                f"GaussianSpectralKernel's frequency is a vector: pass ard_num_dims={x1.shape[-1]} for this input."
            )

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        envelope = pair.apply(RBFKernel.formula, pair.distance(2 * math.pi * values["bandwidth"]))
        rates = 2 * math.pi * values["frequency"].double().unsqueeze(-2)
        return envelope * pair.cosines(lambda x: (pair.offset(x) * rates).sum(-1, keepdim=True))[0]


def morlet(u: Tensor) -> Tensor:
    """cos(1.75u) · exp(−u²/2)."""
    return torch.cos(_MORLET_RATE * u) * RBFKernel.formula(u)


class MotherKernel(FormulaKernel):
    """A product over axes of a `mother` function."""

    def __init__(self, mother: Mother, **options: Any) -> None:
        if not callable(mother):
            raise TypeError(f"mother must be an elementwise function of a tensor, not {mother!r}.")
        super().__init__(**options)
        self.mother = mother

    def wavelet(self, pair: Pair, lengthscale: Tensor) -> Expr:
        weights = lengthscale.reciprocal()
        if self.mother is not morlet or pair.num_dims > _MAX_MORLET_TERMS:
            return pair.axis_product(pair.apply(self.mother, DIFFERENCE), weights)
        envelope = pair.apply(RBFKernel.formula, pair.distance(weights))
        return reduce(
            operator.mul,
            pair.cosines(lambda x: pair.offset(x) * (_MORLET_RATE / lengthscale.double().unsqueeze(-2))),
            envelope,
        )

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return True if self.mother is morlet else None

    def settings_repr(self) -> dict[str, Any]:
        return {"mother": self.mother}


class WaveletKernel(MotherKernel):
    """Πᵢ h(τᵢ/ℓᵢ), with τ = x − y. A covariance whenever the `mother` h is one in one dimension, as the default is."""

    lengthscale = Hyperparameter(per_axis=True)
    smooth = True

    def __init__(self, mother: Mother = morlet, *, lengthscale: Value = Default(1), **options: Any) -> None:
        super().__init__(mother, lengthscale=lengthscale, **options)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        return self.wavelet(pair, values["lengthscale"])

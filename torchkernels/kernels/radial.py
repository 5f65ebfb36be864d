"""Kernels of the distance r = ‖(x − y)/lengthscale‖."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from .constraints import UpTo
from .declared import DistanceKernel, largest_exponent
from .hyperparameters import Default, Hyperparameter, Value
from .namesakes import drop_in


def exponent_flaw(exponent: float, norm: float, num_dims: int) -> str | None:
    """The flaw of a monotone profile that starts as 1 − c·r^exponent, if it has one."""
    limit = largest_exponent(norm, num_dims)
    if exponent <= limit * (1 + 1e-6):
        return None
    if exponent > 2:
        return f"Near 0 it varies as r^{exponent:.3g}, and no covariance is flatter than r². Keep it at most 2."
    allowed = f"at most r^{limit:g} is valid" if limit > 0 else "no profile is valid"
    return f"Near 0 it varies as r^{exponent:.3g}, and under norm={norm:g} {allowed}. Use norm=2, or LaplacianKernel."


class MonotoneKernel(DistanceKernel):
    """A profile whose validity depends only on the norm, and on the power of r that it starts with."""

    def roughness(self) -> float:
        return 2.0

    def flaw(self, num_dims: int) -> str | None:
        return exponent_flaw(self.roughness(), self.norm, num_dims) if self.positive_definite else None


class ExponentKernel(MonotoneKernel):
    """A profile of r^exponent, in which the exponent is learnt, by default within the range that the norm allows."""

    exponent_name = "gamma"

    def __init__(self, *, norm: float = 2.0, **options: Any) -> None:
        if options.get(f"{self.exponent_name}_constraint") is None and norm >= 1:
            options[f"{self.exponent_name}_constraint"] = UpTo(largest_exponent(norm, 2))
        super().__init__(norm=norm, **options)

    def roughness(self) -> float:
        return getattr(self, self.exponent_name).max().item()


@drop_in
class RBFKernel(MonotoneKernel, gpytorch.kernels.RBFKernel):
    """The Gaussian kernel, exp(−r²/2). A drop-in for GPyTorch's."""

    lengthscale = Hyperparameter(None, per_axis=True)
    positive_definite = smooth = decays = True

    def __init__(
        self,
        ard_num_dims: int | None = None,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | None = None,
        lengthscale_prior: Prior | None = None,
        lengthscale_constraint: Interval | None = None,
        *,
        lengthscale: Value | None = None,
        norm: float = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(
            ard_num_dims=ard_num_dims,
            batch_shape=batch_shape,
            active_dims=active_dims,
            lengthscale_prior=lengthscale_prior,
            lengthscale_constraint=lengthscale_constraint,
            lengthscale=lengthscale,
            norm=norm,
            **options,
        )

    @staticmethod
    def formula(r: Tensor) -> Tensor:
        return torch.exp(-(r**2) / 2)


@drop_in
class RQKernel(MonotoneKernel, gpytorch.kernels.RQKernel):
    """The rational quadratic kernel, (1 + r²/2α)^−α, with α > 0. A drop-in for GPyTorch's."""

    lengthscale = Hyperparameter(None, per_axis=True)
    alpha = Hyperparameter(None)
    positive_definite = smooth = decays = True

    def __init__(
        self,
        alpha_constraint: Interval | None = None,
        *,
        alpha: Value | None = None,
        lengthscale: Value | None = None,
        **options: Any,
    ) -> None:
        super().__init__(alpha_constraint=alpha_constraint, alpha=alpha, lengthscale=lengthscale, **options)

    @staticmethod
    def formula(r: Tensor, alpha: Tensor) -> Tensor:
        return torch.exp(-alpha * torch.log1p(r**2 / (2 * alpha)))


class ExponentialKernel(MonotoneKernel):
    """exp(−r)."""

    positive_definite = decays = True

    def __init__(self, *, lengthscale: Value = Default(1), norm: float = 2.0, **options: Any) -> None:
        super().__init__(lengthscale=lengthscale, norm=norm, **options)

    @staticmethod
    def formula(r: Tensor) -> Tensor:
        return torch.exp(-r)

    def roughness(self) -> float:
        return 1.0


class LaplacianKernel(ExponentialKernel):
    """exp(−‖(x − y)/lengthscale‖₁). A covariance in every dimension."""

    def __init__(self, *, lengthscale: Value = Default(1), **options: Any) -> None:
        super().__init__(lengthscale=lengthscale, norm=1.0, **options)


class GammaExponentialKernel(ExponentKernel):
    """exp(−r^γ), with γ in (0, 2]."""

    gamma = Hyperparameter()
    positive_definite = decays = True

    def __init__(
        self, *, gamma: Value = Default(1), lengthscale: Value = Default(1), norm: float = 2.0, **options: Any
    ) -> None:
        super().__init__(gamma=gamma, lengthscale=lengthscale, norm=norm, **options)

    @staticmethod
    def formula(r: Tensor, gamma: Tensor, rate: Any = 1) -> Tensor:
        return torch.exp(-rate * r**gamma)


class GammaRationalKernel(ExponentKernel):
    """(1 + r^γ)^−β, with β > 0 and γ in (0, 2]."""

    beta = Hyperparameter()
    gamma = Hyperparameter()
    positive_definite = decays = True

    def __init__(
        self,
        *,
        beta: Value = Default(1),
        gamma: Value = Default(1),
        lengthscale: Value = Default(1),
        norm: float = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(beta=beta, gamma=gamma, lengthscale=lengthscale, norm=norm, **options)

    @staticmethod
    def formula(r: Tensor, beta: Tensor, gamma: Any, rate: Any = 1) -> Tensor:
        return torch.exp(-beta * LogKernel.formula(r, gamma, rate))


class CauchyKernel(MonotoneKernel):
    """1/(1 + r²)."""

    positive_definite = smooth = decays = True

    def __init__(self, *, lengthscale: Value = Default(1), norm: float = 2.0, **options: Any) -> None:
        super().__init__(lengthscale=lengthscale, norm=norm, **options)

    @staticmethod
    def formula(r: Tensor) -> Tensor:
        return StudentTKernel.formula(r, 2)


class StudentTKernel(ExponentKernel):
    """1/(1 + r^degree), with the degree in (0, 2]."""

    degree = Hyperparameter()
    exponent_name = "degree"
    positive_definite = decays = True

    def __init__(
        self, *, degree: Value = Default(1), lengthscale: Value = Default(1), norm: float = 2.0, **options: Any
    ) -> None:
        super().__init__(degree=degree, lengthscale=lengthscale, norm=norm, **options)

    @staticmethod
    def formula(r: Tensor, degree: Any) -> Tensor:
        return 1 / (1 + r**degree)


class WaveKernel(DistanceKernel):
    """sin(r)/r. A covariance in up to three dimensions, under the Euclidean norm."""

    positive_definite = smooth = True

    def __init__(self, *, lengthscale: Value = Default(1), norm: float = 2.0, **options: Any) -> None:
        super().__init__(lengthscale=lengthscale, norm=norm, **options)

    @staticmethod
    def formula(r: Tensor) -> Tensor:
        return torch.sinc(r / torch.pi)

    def flaw(self, num_dims: int) -> str | None:
        if num_dims > 3:
            return "sin(r)/r is valid only in up to three dimensions. Use GaussianSpectralKernel, or active_dims."
        return exponent_flaw(2, self.norm, num_dims)


class VariogramKernel(ExponentKernel):
    """Grows with distance: conditionally negative definite, and never a covariance itself."""

    gamma = Hyperparameter()

    def __init__(
        self, *, gamma: Value = Default(1), lengthscale: Value = Default(1), norm: float = 2.0, **options: Any
    ) -> None:
        super().__init__(gamma=gamma, lengthscale=lengthscale, norm=norm, **options)

    def flaw(self, num_dims: int) -> str:
        return VARIOGRAM_FLAW

    def anchored_flaw(self, num_dims: int) -> str | None:
        """The flaw of `AnchoredKernel(self)`."""
        return exponent_flaw(self.roughness(), self.norm, num_dims)


VARIOGRAM_FLAW = (
    "It is 0 on the diagonal and grows with distance. Wrap it in AnchoredKernel, which makes a covariance of it."
)


class PowerKernel(VariogramKernel):
    """r^γ, with γ in (0, 2]. Not a covariance: see `AnchoredKernel`."""

    @staticmethod
    def formula(r: Tensor, gamma: Any) -> Tensor:
        return r**gamma


class LogKernel(VariogramKernel):
    """log(1 + r^γ), with γ in (0, 2]. Not a covariance: see `AnchoredKernel`."""

    @staticmethod
    def formula(r: Tensor, gamma: Any, rate: Any = 1) -> Tensor:
        return torch.log1p(rate * r**gamma)

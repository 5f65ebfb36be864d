"""The kernels of DynaML's manual, exactly as printed and with its own parameters. Here ρ = ‖x − y‖₂.

Each also takes `batch_shape`, `active_dims`, and `NAME_prior` and `NAME_constraint` for each parameter.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .formula.graph import Expr
from .kernels import radial
from .kernels.constraints import UpTo
from .kernels.declared import FormulaKernel
from .kernels.hyperparameters import Default, Hyperparameter, Value
from .kernels.matern import matern_profile
from .kernels.oscillating import Mother, MotherKernel, morlet, periodic
from .kernels.pair import Pair

__all__ = [
    "CauchyKernel",
    "GaussianSpectralKernel",
    "GenericMaternKernel",
    "LaplacianKernel",
    "MahalanobisKernel",
    "PeriodicKernel",
    "RBFKernel",
    "RationalQuadraticKernel",
    "SEKernel",
    "TStudentKernel",
    "WaveKernel",
    "WaveletKernel",
]


class RBFKernel(FormulaKernel):
    """exp(−ρ²/2σ²)."""

    sigma = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, sigma: Value = Default(1), **options: Any) -> None:
        super().__init__(sigma=sigma, **options)

    def express(self, pair: Pair, sigma: Tensor) -> Expr:
        return pair.apply(radial.RBFKernel.formula, pair.distance(1 / sigma))


class SEKernel(FormulaKernel):
    """amplitude · exp(−ρ²/(2 length²))."""

    length = Hyperparameter()
    amplitude = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, length: Value = Default(1), amplitude: Value = Default(1), **options: Any) -> None:
        super().__init__(length=length, amplitude=amplitude, **options)

    def express(self, pair: Pair, length: Tensor, amplitude: Tensor) -> Expr:
        return pair.scalar(amplitude) * pair.apply(radial.RBFKernel.formula, pair.distance(1 / length))


class MahalanobisKernel(FormulaKernel):
    """amplitude · exp(−½ Σᵢ (xᵢ − yᵢ)²/bᵢ²), with one of the `bandwidths` b for each dimension."""

    bandwidths = Hyperparameter(per_axis=True)
    amplitude = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, bandwidths: Value, amplitude: Value = Default(1), **options: Any) -> None:
        options.setdefault("ard_num_dims", torch.atleast_1d(torch.as_tensor(bandwidths)).shape[-1])
        super().__init__(bandwidths=bandwidths, amplitude=amplitude, **options)

    def express(self, pair: Pair, bandwidths: Tensor, amplitude: Tensor) -> Expr:
        return pair.scalar(amplitude) * pair.apply(radial.RBFKernel.formula, pair.distance(1 / bandwidths))


class TStudentKernel(FormulaKernel):
    """1/(1 + ρ^degree). A degree that starts at or below 2 stays there. One above 2 is accepted, and is indefinite."""

    degree = Hyperparameter()
    positive_definite = decays = True

    def __init__(self, degree: Value = Default(1), **options: Any) -> None:
        if options.get("degree_constraint") is None:
            options["degree_constraint"] = UpTo(2 if torch.as_tensor(degree).max() <= 2 else math.inf)
        super().__init__(degree=degree, **options)

    def express(self, pair: Pair, degree: Tensor) -> Expr:
        return pair.apply(radial.StudentTKernel.formula, pair.distance(), degree=degree)

    def flaw(self, num_dims: int) -> str | None:
        return radial.exponent_flaw(self.degree.max().item(), 2, num_dims)


class RationalQuadraticKernel(FormulaKernel):
    """(1 + ρ²/(2μl²))^(−(d + μ)/2), with `shape` μ and `length` l, in d dimensions."""

    shape = Hyperparameter()
    length = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, shape: Value = Default(1), length: Value = Default(1), **options: Any) -> None:
        super().__init__(shape=shape, length=length, **options)

    def express(self, pair: Pair, shape: Tensor, length: Tensor) -> Expr:
        alpha = (pair.num_dims + shape) / 2
        return pair.apply(radial.RQKernel.formula, pair.distance((alpha / shape).sqrt() / length), alpha=alpha)


class CauchyKernel(FormulaKernel):
    """1/(1 + ρ²/σ²)."""

    sigma = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, sigma: Value = Default(1), **options: Any) -> None:
        super().__init__(sigma=sigma, **options)

    def express(self, pair: Pair, sigma: Tensor) -> Expr:
        return pair.apply(radial.CauchyKernel.formula, pair.distance(1 / sigma))


class GaussianSpectralKernel(FormulaKernel):
    """cos(2πμρ) · exp(−2π²σ²ρ²). Above one dimension, a covariance only while μ/σ is small."""

    mu = Hyperparameter()
    sigma = Hyperparameter()
    positive_definite = True

    def __init__(self, mu: Value = Default(1), sigma: Value = Default(1), **options: Any) -> None:
        super().__init__(mu=mu, sigma=sigma, **options)

    def express(self, pair: Pair, mu: Tensor, sigma: Tensor) -> Expr:
        r = pair.distance(2 * math.pi * sigma)
        return pair.apply(torch.cos, pair.scalar(mu / sigma) * r) * pair.apply(radial.RBFKernel.formula, r)

    def _ratio(self) -> float:
        return (self.mu / self.sigma).max().item()

    def flaw(self, num_dims: int) -> str | None:
        if num_dims == 1 or self._ratio() <= (limit := _largest_spectral_ratio(num_dims)) * (1 + 1e-6):
            return None
        return (
            f"A radial cosine needs mu/sigma at most {limit:.3f}, and it is {self._ratio():.3g}. "
            "Use torchkernels.GaussianSpectralKernel, whose frequency is a vector."
        )

    def is_positive_definite(self, num_dims: int) -> bool | None:
        # The bound is necessary in every dimension, and proved sufficient in up to three at mu/sigma <= 1.
        answer, count = super().is_positive_definite(num_dims), self.active_count(num_dims)
        return answer if not answer or count == 1 or (count <= 3 and self._ratio() <= 1 + 1e-6) else None


@cache
def _largest_spectral_ratio(num_dims: int) -> float:
    """The first root b of the spectral density at frequency 0, which is proportional to ₁F₁(d/2; ½; −b²/2)."""
    # Not at the top, since importing scipy.special changes the program's warning filters.
    from scipy.optimize import brentq
    from scipy.special import hyp1f1

    # The first root lies under this bound in every dimension, and the second above it.
    return brentq(lambda ratio: hyp1f1(num_dims / 2, 0.5, -(ratio**2) / 2), 0, 2.5 / math.sqrt(num_dims))


class GenericMaternKernel(FormulaKernel):
    """The Matérn kernel of order ν = p + ½, for a fixed integer p ≥ 0."""

    length = Hyperparameter()
    positive_definite = decays = True

    def __init__(self, length: Value = Default(1), p: int = 2, **options: Any) -> None:
        if not (float(p).is_integer() and p >= 0):
            raise ValueError(f"p must be an integer in [0, inf), not {p}.")
        super().__init__(length=length, **options)
        self.p, self.smooth = int(p), p > 0

    def express(self, pair: Pair, length: Tensor) -> Expr:
        return matern_profile(pair, pair.distance(1 / length), self.p + 0.5)

    def settings_repr(self) -> dict[str, Any]:
        return {"p": self.p}


class WaveletKernel(MotherKernel):
    """Πᵢ h((xᵢ − yᵢ)/scale), for a `mother` h that defaults to cos(1.75u)·exp(−u²/2)."""

    scale = Hyperparameter()
    smooth = True

    def __init__(self, mother: Mother = morlet, scale: Value = Default(1), **options: Any) -> None:
        super().__init__(mother, scale=scale, **options)

    def express(self, pair: Pair, scale: Tensor) -> Expr:
        return self.wavelet(pair, scale)


class PeriodicKernel(FormulaKernel):
    """exp(−2 sin²(πωρ/l²)), with `length` l and `freq` ω. A covariance in one dimension only."""

    length = Hyperparameter()
    freq = Hyperparameter()
    positive_definite = True

    def __init__(self, length: Value = Default(1), freq: Value = Default(1), **options: Any) -> None:
        super().__init__(length=length, freq=freq, **options)

    def express(self, pair: Pair, length: Tensor, freq: Tensor) -> Expr:
        if pair.num_dims == 1:
            return periodic(pair, math.pi * freq.double() / length.double() ** 2, torch.full_like(freq, 2))
        return pair.apply(lambda r: torch.exp(-2 * torch.sin(r) ** 2), pair.distance(math.pi * freq / length**2))

    def flaw(self, num_dims: int) -> str | None:
        reason = (
            "The sine of a norm returns to 0 on whole spheres. Use torchkernels.PeriodicKernel, which sums over axes."
        )
        return reason if num_dims > 1 else None


class WaveKernel(FormulaKernel):
    """(θ/ρ²) · sin(ρ²/θ). Never a covariance."""

    theta = Hyperparameter()

    def __init__(self, theta: Value = Default(1), **options: Any) -> None:
        super().__init__(theta=theta, **options)

    def express(self, pair: Pair, theta: Tensor) -> Expr:
        return pair.apply(radial.WaveKernel.formula, pair.distance(theta.rsqrt()) ** 2)

    def flaw(self, num_dims: int) -> str:
        return "Near 0 it is flatter than r², which no covariance is. Use torchkernels.WaveKernel, sin(r)/r."


class LaplacianKernel(FormulaKernel):
    """exp(−‖x − y‖₁/2β)."""

    beta = Hyperparameter()
    positive_definite = decays = True

    def __init__(self, beta: Value = Default(1), **options: Any) -> None:
        super().__init__(beta=beta, **options)

    def express(self, pair: Pair, beta: Tensor) -> Expr:
        return pair.apply(radial.ExponentialKernel.formula, pair.distance(0.5 / beta, norm=1))

"""The kernels of MLKernels.jl's manual, exactly as printed and with its own parameters. Here ρ = ‖x − y‖₂.

Each also takes `batch_shape`, `active_dims`, and `NAME_prior` and `NAME_constraint` for each parameter.
"""

import math
from typing import Any

from torch import Tensor

from .formula.graph import Expr
from .kernels import dot_product, radial
from .kernels.base import positive_integer
from .kernels.constraints import NonNegative, UpTo
from .kernels.declared import FormulaKernel
from .kernels.hyperparameters import Default, Hyperparameter, Value
from .kernels.matern import matern_profile
from .kernels.oscillating import periodic
from .kernels.pair import Pair

__all__ = [
    "ExponentialKernel",
    "ExponentiatedKernel",
    "GammaExponentialKernel",
    "GammaRationalKernel",
    "GaussianKernel",
    "LaplacianKernel",
    "LinearKernel",
    "LogKernel",
    "MaternKernel",
    "PeriodicKernel",
    "PolynomialKernel",
    "PowerKernel",
    "RadialBasisKernel",
    "RationalQuadraticKernel",
    "SigmoidKernel",
    "SquaredExponentialKernel",
]


class ExponentialKernel(FormulaKernel):
    """exp(−αρ). Also named `LaplacianKernel`."""

    alpha = Hyperparameter()
    positive_definite = decays = True

    def __init__(self, alpha: Value = Default(1), **options: Any) -> None:
        super().__init__(alpha=alpha, **options)

    def express(self, pair: Pair, alpha: Tensor) -> Expr:
        return pair.apply(radial.ExponentialKernel.formula, pair.distance(alpha))


class SquaredExponentialKernel(FormulaKernel):
    """exp(−αρ²). Also named `GaussianKernel` and `RadialBasisKernel`."""

    alpha = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, alpha: Value = Default(1), **options: Any) -> None:
        super().__init__(alpha=alpha, **options)

    def express(self, pair: Pair, alpha: Tensor) -> Expr:
        return pair.apply(radial.RBFKernel.formula, pair.distance((2 * alpha).sqrt()))


LaplacianKernel = ExponentialKernel
GaussianKernel = RadialBasisKernel = SquaredExponentialKernel


class _GammaKernel(FormulaKernel):
    gamma = Hyperparameter(constraint=UpTo(1))

    def flaw(self, num_dims: int) -> str | None:
        return radial.exponent_flaw(self.gamma.max().item(), 2, num_dims)


class GammaExponentialKernel(_GammaKernel):
    """exp(−αρ^γ), with γ in (0, 1]."""

    alpha = Hyperparameter()
    positive_definite = decays = True

    def __init__(self, alpha: Value = Default(1), gamma: Value = Default(1), **options: Any) -> None:
        super().__init__(alpha=alpha, gamma=gamma, **options)

    def express(self, pair: Pair, alpha: Tensor, gamma: Tensor) -> Expr:
        return pair.apply(radial.GammaExponentialKernel.formula, pair.distance(), gamma=gamma, rate=alpha)


class RationalQuadraticKernel(FormulaKernel):
    """(1 + αρ²)^−β."""

    alpha = Hyperparameter()
    beta = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, alpha: Value = Default(1), beta: Value = Default(1), **options: Any) -> None:
        super().__init__(alpha=alpha, beta=beta, **options)

    def express(self, pair: Pair, alpha: Tensor, beta: Tensor) -> Expr:
        return pair.apply(radial.RQKernel.formula, pair.distance((2 * alpha * beta).sqrt()), alpha=beta)


class GammaRationalKernel(_GammaKernel):
    """(1 + αρ^γ)^−β, with γ in (0, 1]."""

    alpha = Hyperparameter()
    beta = Hyperparameter()
    positive_definite = decays = True

    def __init__(
        self, alpha: Value = Default(1), beta: Value = Default(1), gamma: Value = Default(1), **options: Any
    ) -> None:
        super().__init__(alpha=alpha, beta=beta, gamma=gamma, **options)

    def express(self, pair: Pair, alpha: Tensor, beta: Tensor, gamma: Tensor) -> Expr:
        return pair.apply(radial.GammaRationalKernel.formula, pair.distance(), beta=beta, gamma=gamma, rate=alpha)


class MaternKernel(FormulaKernel):
    """The Matérn kernel of order `nu` and lengthscale `theta`, both learnable."""

    nu = Hyperparameter()
    theta = Hyperparameter()
    positive_definite = decays = True

    def __init__(self, nu: Value = Default(1), theta: Value = Default(1), **options: Any) -> None:
        super().__init__(nu=nu, theta=theta, **options)

    def express(self, pair: Pair, nu: Tensor, theta: Tensor) -> Expr:
        return matern_profile(pair, pair.distance(1 / theta), nu)


class _AffineKernel(FormulaKernel):
    a = Hyperparameter()
    c = Hyperparameter(constraint=NonNegative())
    stationary = False

    def __init__(self, a: Value = Default(1), c: Value = Default(1), **options: Any) -> None:
        super().__init__(a=a, c=c, **options)


class LinearKernel(_AffineKernel):
    """a·xᵀy + c, with c ≥ 0."""

    positive_definite = smooth = True

    def express(self, pair: Pair, a: Tensor, c: Tensor) -> Expr:
        return pair.apply(dot_product.LinearKernel.formula, pair.dot(a), offset=c)


class PolynomialKernel(_AffineKernel):
    """(a·xᵀy + c)^d, with c ≥ 0 and a fixed positive integer d."""

    positive_definite = smooth = True

    def __init__(self, a: Value = Default(1), c: Value = Default(1), d: int = 3, **options: Any) -> None:
        super().__init__(a, c, **options)
        self.d = positive_integer("d", d)

    def express(self, pair: Pair, a: Tensor, c: Tensor) -> Expr:
        return pair.apply(dot_product.LinearKernel.formula, pair.dot(a), offset=c) ** self.d

    def settings_repr(self) -> dict[str, Any]:
        return {"d": self.d}


class SigmoidKernel(_AffineKernel):
    """tanh(a·xᵀy + c), with c ≥ 0. Never a covariance."""

    def express(self, pair: Pair, a: Tensor, c: Tensor) -> Expr:
        return pair.apply(dot_product.SigmoidKernel.formula, pair.dot(a), offset=c)

    def flaw(self, num_dims: int) -> str:
        return dot_product.SIGMOID_FLAW


class ExponentiatedKernel(FormulaKernel):
    """exp(a·xᵀy)."""

    a = Hyperparameter()
    stationary = False
    positive_definite = smooth = True

    def __init__(self, a: Value = Default(1), **options: Any) -> None:
        super().__init__(a=a, **options)

    def express(self, pair: Pair, a: Tensor) -> Expr:
        return pair.apply(dot_product.ExponentiatedKernel.formula, pair.dot(a))


class PeriodicKernel(FormulaKernel):
    """exp(−α Σᵢ sin²(p(xᵢ − yᵢ)))."""

    alpha = Hyperparameter()
    p = Hyperparameter()
    positive_definite = smooth = decays = True

    def __init__(self, alpha: Value = Default(1), p: Value = Default(math.pi), **options: Any) -> None:
        super().__init__(alpha=alpha, p=p, **options)

    def express(self, pair: Pair, alpha: Tensor, p: Tensor) -> Expr:
        return periodic(pair, p.double(), alpha)


class _VariogramKernel(FormulaKernel):
    gamma = Hyperparameter(constraint=UpTo(1))

    def flaw(self, num_dims: int) -> str:
        return radial.VARIOGRAM_FLAW

    def anchored_flaw(self, num_dims: int) -> str | None:
        return radial.exponent_flaw(2 * self.gamma.max().item(), 2, num_dims)


class PowerKernel(_VariogramKernel):
    """ρ^2γ, with γ in (0, 1]. Not a covariance: see `torchkernels.AnchoredKernel`."""

    def __init__(self, gamma: Value = Default(1), **options: Any) -> None:
        super().__init__(gamma=gamma, **options)

    def express(self, pair: Pair, gamma: Tensor) -> Expr:
        return pair.apply(radial.PowerKernel.formula, pair.distance() ** 2, gamma=gamma)


class LogKernel(_VariogramKernel):
    """log(1 + αρ^2γ), with γ in (0, 1]. Not a covariance: see `torchkernels.AnchoredKernel`."""

    alpha = Hyperparameter()

    def __init__(self, alpha: Value = Default(1), gamma: Value = Default(1), **options: Any) -> None:
        super().__init__(alpha=alpha, gamma=gamma, **options)

    def express(self, pair: Pair, alpha: Tensor, gamma: Tensor) -> Expr:
        return pair.apply(radial.LogKernel.formula, pair.distance() ** 2, gamma=gamma, rate=alpha)

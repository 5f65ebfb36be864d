"""Fused, matrix-free covariance kernels for GPyTorch."""

from . import dynaml, mlkernels, patches, settings  # noqa: F401  `patches` declares what the first kernel installs.
from .errors import ConvergenceWarning, IndefiniteKernelError, SolverError
from .fitting import FitResult, fit
from .fitting.leave_one_out import leave_one_out
from .formula.tracing import UntraceableFormulaWarning
from .kernels.anchored import AnchoredKernel
from .kernels.compact import PiecewisePolynomialKernel
from .kernels.composite import AdditiveKernel, LCMKernel, MultitaskKernel, ProductKernel, ScaleKernel
from .kernels.constraints import NonNegative, Unconstrained, UpTo
from .kernels.declared import AxisProductKernel, DistanceKernel, DotProductKernel, FormulaKernel
from .kernels.discrete import CategoricalKernel, HammingIMQKernel, IndexKernel
from .kernels.dot_product import ConstantKernel, ExponentiatedKernel, LinearKernel, PolynomialKernel, SigmoidKernel
from .kernels.gradient import GradientKernel, Matern52KernelGrad, PolynomialKernelGrad, RBFKernelGrad
from .kernels.hyperparameters import Hyperparameter
from .kernels.inducing import InducingPointKernel
from .kernels.mahalanobis import MahalanobisKernel
from .kernels.matern import MaternKernel
from .kernels.oscillating import CosineKernel, GaussianSpectralKernel, PeriodicKernel, WaveletKernel
from .kernels.pair import Pair
from .kernels.radial import (
    CauchyKernel,
    ExponentialKernel,
    GammaExponentialKernel,
    GammaRationalKernel,
    LaplacianKernel,
    LogKernel,
    PowerKernel,
    RBFKernel,
    RQKernel,
    StudentTKernel,
    WaveKernel,
)
from .kernels.spectral_mixture import SpectralMixtureKernel
from .kernels.spherical import SphericalKernel
from .sampling import sample_paths

__all__ = [
    "AdditiveKernel",
    "AnchoredKernel",
    "AxisProductKernel",
    "CategoricalKernel",
    "CauchyKernel",
    "ConstantKernel",
    "ConvergenceWarning",
    "CosineKernel",
    "DistanceKernel",
    "DotProductKernel",
    "ExponentialKernel",
    "ExponentiatedKernel",
    "FitResult",
    "FormulaKernel",
    "GammaExponentialKernel",
    "GammaRationalKernel",
    "GaussianSpectralKernel",
    "GradientKernel",
    "HammingIMQKernel",
    "Hyperparameter",
    "IndefiniteKernelError",
    "IndexKernel",
    "InducingPointKernel",
    "LCMKernel",
    "LaplacianKernel",
    "LinearKernel",
    "LogKernel",
    "MahalanobisKernel",
    "Matern52KernelGrad",
    "MaternKernel",
    "MultitaskKernel",
    "NonNegative",
    "Pair",
    "PeriodicKernel",
    "PiecewisePolynomialKernel",
    "PolynomialKernel",
    "PolynomialKernelGrad",
    "PowerKernel",
    "ProductKernel",
    "RBFKernel",
    "RBFKernelGrad",
    "RQKernel",
    "ScaleKernel",
    "SigmoidKernel",
    "SolverError",
    "SpectralMixtureKernel",
    "SphericalKernel",
    "StudentTKernel",
    "Unconstrained",
    "UntraceableFormulaWarning",
    "UpTo",
    "WaveKernel",
    "WaveletKernel",
    "dynaml",
    "fit",
    "leave_one_out",
    "mlkernels",
    "sample_paths",
    "settings",
]

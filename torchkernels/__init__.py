"""Fused, matrix-free covariance kernels for GPyTorch."""

from . import dynaml, mlkernels, settings
from .errors import IndefiniteKernelError, SolverError
from .formula.tracing import UntraceableFormulaWarning
from .kernels.anchored import AnchoredKernel
from .kernels.composite import AdditiveKernel, MultitaskKernel, ProductKernel, ScaleKernel
from .kernels.constraints import NonNegative, Unconstrained, UpTo
from .kernels.declared import AxisProductKernel, DistanceKernel, DotProductKernel
from .kernels.dot_product import ExponentiatedKernel, LinearKernel, PolynomialKernel, SigmoidKernel
from .kernels.hyperparameters import Hyperparameter
from .kernels.mahalanobis import MahalanobisKernel
from .kernels.matern import MaternKernel
from .kernels.oscillating import GaussianSpectralKernel, PeriodicKernel, WaveletKernel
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

__all__ = [
    "AdditiveKernel",
    "AnchoredKernel",
    "AxisProductKernel",
    "CauchyKernel",
    "DistanceKernel",
    "DotProductKernel",
    "ExponentialKernel",
    "ExponentiatedKernel",
    "GammaExponentialKernel",
    "GammaRationalKernel",
    "GaussianSpectralKernel",
    "Hyperparameter",
    "IndefiniteKernelError",
    "LaplacianKernel",
    "LinearKernel",
    "LogKernel",
    "MahalanobisKernel",
    "MaternKernel",
    "MultitaskKernel",
    "NonNegative",
    "PeriodicKernel",
    "PolynomialKernel",
    "PowerKernel",
    "ProductKernel",
    "RBFKernel",
    "RQKernel",
    "ScaleKernel",
    "SigmoidKernel",
    "SolverError",
    "StudentTKernel",
    "Unconstrained",
    "UntraceableFormulaWarning",
    "UpTo",
    "WaveKernel",
    "WaveletKernel",
    "dynaml",
    "mlkernels",
    "settings",
]

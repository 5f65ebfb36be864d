"""Every kernel at parameters other than its defaults, beside a formula written independently from the manuals."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.special
import torch

import torchkernels as tk
from torchkernels import dynaml, mlkernels

BACKENDS = ["torch", "numba", "triton"]


def device_of(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def scalar(value):
    return value[..., None]


def safe(function, r, at_zero):
    """function(r), with a gradient of 0 at r = 0."""
    return torch.where(r == 0, at_zero, function(torch.where(r == 0, 1.0, r)))


def norm(t, p=2.0):
    return t.abs().amax(-1) if p == math.inf else safe(lambda s: s ** (1 / p), (t.abs() ** p).sum(-1), 0.0)


def scaled(k, x, y):
    return (x - y) / k.lengthscale.unsqueeze(-2)


def radius(k, x, y):
    return norm(scaled(k, x, y), k.norm)


def power(r, exponent):
    return safe(lambda r: r**exponent, r, 0.0)


def dot(x, y, weights=None):
    return (x * y * (1 if weights is None else weights.unsqueeze(-2))).sum(-1)


def _scipy_matern(r, nu):
    z = np.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / scipy.special.gamma(nu) * z**nu * scipy.special.kv(nu, z)


class ScipyMatern(torch.autograd.Function):
    @staticmethod
    def forward(ctx, r, nu):
        ctx.arrays = r.detach().cpu().numpy(), nu.detach().cpu().numpy()
        return r.new_tensor(_scipy_matern(*ctx.arrays))

    @staticmethod
    def backward(ctx, grad):
        r, nu = ctx.arrays
        z, h = np.sqrt(2 * nu) * r, 1e-3 * nu
        in_r = -np.sqrt(2 * nu) * 2 ** (1 - nu) / scipy.special.gamma(nu) * z**nu * scipy.special.kv(nu - 1, z)
        in_nu = sum(c * _scipy_matern(r, nu + i * h) for i, c in ((-2, 1), (-1, -8), (1, 8), (2, -1))) / (12 * h)
        return grad * grad.new_tensor(in_r), grad * grad.new_tensor(in_nu)


def matern(r, nu):
    return safe(
        lambda r: ScipyMatern.apply(*torch.broadcast_tensors(r, torch.as_tensor(nu, dtype=r.dtype, device=r.device))),
        r,
        1.0,
    )


def matern_reference(k, x, y):
    return matern(radius(k, x, y), k.nu[..., None, None] if k.learn_nu else k.nu)


def morlet(u):
    return (torch.cos(1.75 * u) * torch.exp(-(u**2) / 2)).prod(-1)


def mexican_hat(u):
    return (1 - u**2) * torch.exp(-(u**2) / 2)


def lopsided(u):
    return torch.where(u < 0, 1 + u, 1 - u / 2).clamp(min=0)


def rbf(k, x, y):
    return torch.exp(-(radius(k, x, y) ** 2) / 2)


def periodic(k, x, y):
    sines = torch.sin(math.pi * (x - y) / k.period_length.unsqueeze(-2))
    return torch.exp(-2 * (sines**2 / k.lengthscale.unsqueeze(-2)).sum(-1))


def mahalanobis(k, x, y):
    return torch.exp(-torch.einsum("...nmi,...ij,...nmj->...nm", x - y, k.covariance.inverse(), x - y) / 2)


def anchored(k, x, y):
    def psi(a, b):
        return power(radius(k.base_kernel, a, b), scalar(k.base_kernel.gamma))

    return (psi(x, k.anchor) + psi(y, k.anchor) - psi(x, y)) / 2


def composite(k, x, y):
    first, second, third = k.kernels
    seasonal = periodic(first.base_kernel.kernels[0], x[..., :1], y[..., :1]) * rbf(first.base_kernel.kernels[1], x, y)
    rough = matern_reference(second, x[..., 1:], y[..., 1:])
    return first.outputscale[..., None, None] * seasonal + rough + dot(x, y, third.variance)


def spectral_mixture(k, x, y):
    phases = 2 * math.pi * (x - y).unsqueeze(-2)
    means, scales = (value[..., None, None, :, 0, :] for value in (k.mixture_means, k.mixture_scales))
    components = torch.exp(-((phases * scales) ** 2) / 2) * torch.cos(phases * means)
    return (k.mixture_weights[..., None, None, :, None] * components).sum(-2).prod(-1)


def wendland(k, x, y):
    r, j = norm(scaled(k, x, y)), x.shape[-1] // 2 + 4
    cubic = 15 + 15 * (j + 3) * r + (6 * j * j + 36 * j + 45) * r**2 + (j + 1) * (j + 3) * (j + 5) * r**3
    return (1 - r).clamp(min=0) ** (j + 3) * cubic / 15


def task_matrix(k):
    return k.covar_factor @ k.covar_factor.mT + k.var.diag_embed()


def index(k, x, y):
    rows, columns = (torch.nn.functional.one_hot(side[..., 0].long(), k.var.shape[-1]).to(x) for side in (x, y))
    return rows[..., 0, :] @ task_matrix(k) @ columns[..., 0, :, :].mT


def coregionalised(k, x, y):
    blocks = sum(
        reference(part.data_covar_module, x, y)[..., :, None, :, None]
        * task_matrix(part.task_covar_module)[..., None, :, None, :]
        for part, reference in zip(k.covar_module_list, (rbf, matern_reference), strict=True)
    )
    return blocks.flatten(-4, -3).flatten(-2)


def chord(x, y):
    """By the haversine formula."""
    half = torch.deg2rad(x - y) / 2
    ring = torch.deg2rad(x[..., 1]).cos() * torch.deg2rad(y[..., 1]).cos()
    return 2 * power(half[..., 1].sin() ** 2 + ring * half[..., 0].sin() ** 2, 0.5)


def one_hot(points):
    return torch.nn.functional.one_hot(points.unflatten(-1, (-1, 3)).argmax(-1), 3).flatten(-2).to(points)


class Gibbs(tk.FormulaKernel):
    """The Gaussian kernel, under a lengthscale exp(slopeᵀx)."""

    slope = tk.Hyperparameter(0.3, tk.Unconstrained(), per_axis=True)
    stationary = False

    def express(self, pair, slope):
        def length(x):
            return (x * slope.unsqueeze(-2)).sum(-1, keepdim=True).exp()

        def profile(r, product, squares):
            return (2 * product / squares) ** (pair.num_dims / 2) * torch.exp(-(r**2) / squares)

        squares = pair.sum(lambda x: length(x) ** 2)
        return pair.apply(profile, pair.distance(), product=pair.dot(features=length), squares=squares)


def gibbs(k, x, y):
    a, b = (dot(side, 1, k.slope).exp() for side in (x, y))
    return (2 * a * b / (a * a + b * b)) ** (x.shape[-1] / 2) * torch.exp(-dot(x - y, x - y) / (a * a + b * b))


class Bump(tk.DistanceKernel):
    sharpness = tk.Hyperparameter(2.5)

    def formula(self, r, sharpness):
        return (1 - r / 2).clamp(min=0) ** sharpness * (1 + sharpness * r / 2)


class Damped(tk.AxisProductKernel):
    rate = tk.Hyperparameter(1.3)

    def formula(self, u, rate):
        return torch.cos(rate * u) / torch.cosh(u)


def with_gradients(reference, x, y, nudge=0.0):
    """Values and mixed derivatives of `reference(x, y)` by autograd, for points (..., n, 1, d) and (..., 1, m, d)."""
    with torch.enable_grad():
        x, y = (side.expand(*reference(x, y).shape, -1) + torch.zeros(()).requires_grad_() for side in (x, y))
        x = x + nudge * (x == y).all(-1, keepdim=True)

        def extended(values, side):
            (slopes,) = torch.autograd.grad(values.sum(), side, create_graph=True, materialize_grads=True)
            return torch.cat([values.unsqueeze(-1), slopes], -1)

        rows = extended(reference(x, y), x)
        blocks = torch.stack([extended(row, y) for row in rows.unbind(-1)], -3)
    return blocks.flatten(-4, -3).flatten(-2)


def gaussian(k, x, y):
    return torch.exp(-scaled(k, x, y).square().sum(-1) / 2)


def gradient_of(reference):
    return lambda k, x, y: with_gradients(partial(reference, k), x, y)


class Case(NamedTuple):
    make: object
    reference: object
    tabulated: bool = False
    domain: dict | None = None
    """What `check_kernel` needs to make its inputs."""


def ard(d):
    return {"ard_num_dims": d, "lengthscale": torch.linspace(0.7, 1.6, d)}


def spread(d):
    return torch.eye(d) + 0.3 * torch.ones(d, d)


CASES = {
    "RBF": Case(lambda d, **o: tk.RBFKernel(**ard(d), **o), rbf),
    "Matern-1/2": Case(lambda d, **o: tk.MaternKernel(0.5, **ard(d), **o), matern_reference),
    "Matern-3/2": Case(lambda d, **o: tk.MaternKernel(1.5, **ard(d), **o), matern_reference),
    "Matern-5/2": Case(lambda d, **o: tk.MaternKernel(2.5, **ard(d), **o), matern_reference),
    "Matern-inf": Case(lambda d, **o: tk.MaternKernel(math.inf, **ard(d), **o), rbf),
    "Matern-0.8": Case(lambda d, **o: tk.MaternKernel(0.8, **ard(d), **o), matern_reference, True),
    "Matern-learnt": Case(lambda d, **o: tk.MaternKernel(2.0, learn_nu=True, **ard(d), **o), matern_reference, True),
    "RQ": Case(
        lambda d, **o: tk.RQKernel(alpha=1.7, **ard(d), **o),
        lambda k, x, y: (1 + radius(k, x, y) ** 2 / (2 * scalar(k.alpha))) ** -scalar(k.alpha),
    ),
    "Mahalanobis": Case(lambda d, **o: tk.MahalanobisKernel(d, spread(d), **o), mahalanobis),
    "Exponential": Case(
        lambda d, **o: tk.ExponentialKernel(lengthscale=0.8, **o), lambda k, x, y: (-radius(k, x, y)).exp()
    ),
    "Exponential-L1.5": Case(
        lambda d, **o: tk.ExponentialKernel(norm=1.5, **ard(d), **o), lambda k, x, y: (-radius(k, x, y)).exp()
    ),
    "Exponential-L7": Case(
        lambda d, **o: tk.ExponentialKernel(norm=7, **ard(d), **o), lambda k, x, y: (-radius(k, x, y)).exp()
    ),
    "RBF-Linf": Case(lambda d, **o: tk.RBFKernel(norm=math.inf, **ard(d), **o), rbf),
    "Laplacian": Case(
        lambda d, **o: tk.LaplacianKernel(**ard(d), **o), lambda k, x, y: (-scaled(k, x, y).abs().sum(-1)).exp()
    ),
    "GammaExponential": Case(
        lambda d, **o: tk.GammaExponentialKernel(gamma=0.7, **ard(d), **o),
        lambda k, x, y: (-power(radius(k, x, y), scalar(k.gamma))).exp(),
    ),
    "GammaRational": Case(
        lambda d, **o: tk.GammaRationalKernel(beta=1.4, gamma=1.6, **ard(d), **o),
        lambda k, x, y: (1 + power(radius(k, x, y), scalar(k.gamma))) ** -scalar(k.beta),
    ),
    "Cauchy": Case(lambda d, **o: tk.CauchyKernel(**ard(d), **o), lambda k, x, y: 1 / (1 + radius(k, x, y) ** 2)),
    "StudentT": Case(
        lambda d, **o: tk.StudentTKernel(degree=2, **ard(d), **o),
        lambda k, x, y: 1 / (1 + power(radius(k, x, y), scalar(k.degree))),
    ),
    "Wave": Case(
        lambda d, **o: tk.WaveKernel(lengthscale=0.4, **o),
        lambda k, x, y: safe(lambda r: r.sin() / r, radius(k, x, y), 1.0),
    ),
    "Periodic": Case(
        lambda d, **o: tk.PeriodicKernel(period_length=torch.linspace(1.1, 2.3, d), **ard(d), **o), periodic
    ),
    "GaussianSpectral": Case(
        lambda d, **o: tk.GaussianSpectralKernel(
            ard_num_dims=d, frequency=torch.linspace(-0.6, 0.9, d), bandwidth=0.2, **o
        ),
        lambda k, x, y: (
            torch.cos(2 * math.pi * dot(x - y, 1, k.frequency))
            * torch.exp(-2 * math.pi**2 * dot(x - y, x - y, k.bandwidth**2))
        ),
    ),
    "Wavelet": Case(lambda d, **o: tk.WaveletKernel(**ard(d), **o), lambda k, x, y: morlet(scaled(k, x, y))),
    "Wavelet-hat": Case(
        lambda d, **o: tk.WaveletKernel(mexican_hat, **ard(d), **o),
        lambda k, x, y: mexican_hat(scaled(k, x, y)).prod(-1),
    ),
    "Wavelet-lopsided": Case(
        lambda d, **o: tk.WaveletKernel(lopsided, **ard(d), **o), lambda k, x, y: lopsided(scaled(k, x, y)).prod(-1)
    ),
    "Linear": Case(
        lambda d, **o: tk.LinearKernel(d, variance=torch.linspace(0.5, 2, d), offset=0.3, **o),
        lambda k, x, y: dot(x, y, k.variance) + scalar(k.offset),
    ),
    "Polynomial": Case(
        lambda d, **o: tk.PolynomialKernel(4, variance=0.6, **o),
        lambda k, x, y: (dot(x, y, k.variance) + scalar(k.offset)) ** 4,
    ),
    "Exponentiated": Case(
        lambda d, **o: tk.ExponentiatedKernel(variance=0.7, **o), lambda k, x, y: dot(x, y, k.variance).exp()
    ),
    "Sigmoid": Case(
        lambda d, **o: tk.SigmoidKernel(variance=1.3, offset=0, **o),
        lambda k, x, y: (dot(x, y, k.variance) + scalar(k.offset)).tanh(),
    ),
    "Power": Case(
        lambda d, **o: tk.PowerKernel(gamma=1.3, **ard(d), **o), lambda k, x, y: power(radius(k, x, y), scalar(k.gamma))
    ),
    "Log": Case(
        lambda d, **o: tk.LogKernel(gamma=0.9, **ard(d), **o),
        lambda k, x, y: power(radius(k, x, y), scalar(k.gamma)).log1p(),
    ),
    "Anchored": Case(lambda d, **o: tk.AnchoredKernel(tk.PowerKernel(gamma=1.2, **o), anchor=0.25), anchored),
    "Composite": Case(
        lambda d, **o: (
            tk.ScaleKernel(tk.PeriodicKernel(active_dims=[0], **o) * tk.RBFKernel(**ard(d)), outputscale=2.0)
            + tk.MaternKernel(1.2, active_dims=range(1, d))
            + tk.LinearKernel(**o)
        ),
        composite,
        True,
    ),
    "user-distance": Case(
        lambda d, **o: Bump(**ard(d), **o),
        lambda k, x, y: (
            power((1 - radius(k, x, y) / 2).clamp(min=0), scalar(k.sharpness))
            * (1 + scalar(k.sharpness) * radius(k, x, y) / 2)
        ),
    ),
    "user-axes": Case(
        lambda d, **o: Damped(**ard(d), **o),
        lambda k, x, y: (torch.cos(k.rate[..., None, None] * scaled(k, x, y)) / scaled(k, x, y).cosh()).prod(-1),
    ),
    "user-general": Case(lambda d, **o: Gibbs(ard_num_dims=d, **o), gibbs),
    "PiecewisePolynomial": Case(
        lambda d, **o: tk.PiecewisePolynomialKernel(3, ard_num_dims=d, lengthscale=torch.linspace(2, 3, d), **o),
        wendland,
    ),
    "Cosine": Case(
        lambda d, **o: tk.CosineKernel(period_length=1.7, **o),
        lambda k, x, y: torch.cos(math.pi * norm(x - y) / k.period_length),
    ),
    "dynaml.RBF": Case(
        lambda d, **o: dynaml.RBFKernel(1.3, **o),
        lambda k, x, y: (-(norm(x - y) ** 2) / (2 * scalar(k.sigma) ** 2)).exp(),
    ),
    "dynaml.SE": Case(
        lambda d, **o: dynaml.SEKernel(0.8, 2.0, **o),
        lambda k, x, y: scalar(k.amplitude) * (-(norm(x - y) ** 2) / (2 * scalar(k.length) ** 2)).exp(),
    ),
    "dynaml.Mahalanobis": Case(
        lambda d, **o: dynaml.MahalanobisKernel(torch.linspace(0.7, 2, d), 1.5, **o),
        lambda k, x, y: scalar(k.amplitude) * (-dot(x - y, x - y, k.bandwidths**-2) / 2).exp(),
    ),
    "dynaml.TStudent": Case(
        lambda d, **o: dynaml.TStudentKernel(2.6, **o), lambda k, x, y: 1 / (1 + power(norm(x - y), scalar(k.degree)))
    ),
    "dynaml.RationalQuadratic": Case(
        lambda d, **o: dynaml.RationalQuadraticKernel(1.5, 1.2, **o),
        lambda k, x, y: (
            (1 + norm(x - y) ** 2 / scalar(2 * k.shape * k.length**2)) ** scalar(-(x.shape[-1] + k.shape) / 2)
        ),
    ),
    "dynaml.Cauchy": Case(
        lambda d, **o: dynaml.CauchyKernel(2.5, **o), lambda k, x, y: 1 / (1 + norm(x - y) ** 2 / scalar(k.sigma) ** 2)
    ),
    "dynaml.GaussianSpectral": Case(
        lambda d, **o: dynaml.GaussianSpectralKernel(0.7, 0.2, **o),
        lambda k, x, y: (
            torch.cos(2 * math.pi * scalar(k.mu) * norm(x - y))
            * torch.exp(-2 * (math.pi * scalar(k.sigma) * norm(x - y)) ** 2)
        ),
    ),
    "dynaml.GenericMatern": Case(
        lambda d, **o: dynaml.GenericMaternKernel(1.5, 11, **o),
        lambda k, x, y: matern(norm(x - y) / scalar(k.length), 11.5),
    ),
    "dynaml.Wavelet": Case(
        lambda d, **o: dynaml.WaveletKernel(scale=1.5, **o), lambda k, x, y: morlet((x - y) / k.scale[..., None, None])
    ),
    "dynaml.Periodic": Case(
        lambda d, **o: dynaml.PeriodicKernel(1.5, 2.5, **o),
        lambda k, x, y: torch.exp(-2 * torch.sin(math.pi * scalar(k.freq / k.length**2) * norm(x - y)) ** 2),
    ),
    "dynaml.Wave": Case(
        lambda d, **o: dynaml.WaveKernel(1.4, **o),
        lambda k, x, y: safe(lambda s: s.sin() / s, norm(x - y) ** 2 / scalar(k.theta), 1.0),
    ),
    "dynaml.Laplacian": Case(
        lambda d, **o: dynaml.LaplacianKernel(0.8, **o),
        lambda k, x, y: (-(x - y).abs().sum(-1) / (2 * scalar(k.beta))).exp(),
    ),
    "mlkernels.Exponential": Case(
        lambda d, **o: mlkernels.ExponentialKernel(2.0, **o), lambda k, x, y: (-scalar(k.alpha) * norm(x - y)).exp()
    ),
    "mlkernels.SquaredExponential": Case(
        lambda d, **o: mlkernels.GaussianKernel(0.6, **o), lambda k, x, y: (-scalar(k.alpha) * norm(x - y) ** 2).exp()
    ),
    "mlkernels.GammaExponential": Case(
        lambda d, **o: mlkernels.GammaExponentialKernel(2.0, 0.5, **o),
        lambda k, x, y: (-scalar(k.alpha) * power(norm(x - y), scalar(k.gamma))).exp(),
    ),
    "mlkernels.RationalQuadratic": Case(
        lambda d, **o: mlkernels.RationalQuadraticKernel(2.0, 0.7, **o),
        lambda k, x, y: (1 + scalar(k.alpha) * norm(x - y) ** 2) ** -scalar(k.beta),
    ),
    "mlkernels.GammaRational": Case(
        lambda d, **o: mlkernels.GammaRationalKernel(2.0, 0.7, 0.5, **o),
        lambda k, x, y: (1 + scalar(k.alpha) * power(norm(x - y), scalar(k.gamma))) ** -scalar(k.beta),
    ),
    "mlkernels.Matern": Case(
        lambda d, **o: mlkernels.MaternKernel(0.4, 2.0, **o),
        lambda k, x, y: matern(norm(x - y) / scalar(k.theta), scalar(k.nu)),
        True,
    ),
    "mlkernels.Linear": Case(
        lambda d, **o: mlkernels.LinearKernel(2.0, 0.0, **o), lambda k, x, y: scalar(k.a) * dot(x, y) + scalar(k.c)
    ),
    "mlkernels.Polynomial": Case(
        lambda d, **o: mlkernels.PolynomialKernel(2.0, 0.5, 2, **o),
        lambda k, x, y: (scalar(k.a) * dot(x, y) + scalar(k.c)) ** 2,
    ),
    "mlkernels.Exponentiated": Case(
        lambda d, **o: mlkernels.ExponentiatedKernel(0.4, **o), lambda k, x, y: (scalar(k.a) * dot(x, y)).exp()
    ),
    "mlkernels.Periodic": Case(
        lambda d, **o: mlkernels.PeriodicKernel(0.6, 2.0, **o),
        lambda k, x, y: (-scalar(k.alpha) * (torch.sin(k.p[..., None, None] * (x - y)) ** 2).sum(-1)).exp(),
    ),
    "mlkernels.Power": Case(
        lambda d, **o: mlkernels.PowerKernel(0.4, **o), lambda k, x, y: power(norm(x - y), 2 * scalar(k.gamma))
    ),
    "mlkernels.Log": Case(
        lambda d, **o: mlkernels.LogKernel(2.0, 0.8, **o),
        lambda k, x, y: (scalar(k.alpha) * power(norm(x - y), 2 * scalar(k.gamma))).log1p(),
    ),
    "mlkernels.Sigmoid": Case(
        lambda d, **o: mlkernels.SigmoidKernel(0.5, 0.3, **o),
        lambda k, x, y: (scalar(k.a) * dot(x, y) + scalar(k.c)).tanh(),
    ),
}

# Kernels with inputs of their own kind, several outputs, or a k(x, x) that is learnt.
OTHER_CASES = {
    "SpectralMixture": Case(
        lambda d, **o: tk.SpectralMixtureKernel(
            2,
            d,
            mixture_weights=[0.7, 0.4],
            mixture_means=torch.linspace(0.1, 0.6, 2 * d).view(2, 1, d),
            mixture_scales=torch.linspace(0.25, 0.1, 2 * d).view(2, 1, d),
            **o,
        ),
        spectral_mixture,
    ),
    "Constant": Case(
        lambda d, **o: tk.ConstantKernel(constant=1.7, **o), lambda k, x, y: scalar(k.constant) + 0 * dot(x, y)
    ),
    "Index": Case(
        lambda d, **o: tk.IndexKernel(4, 2, **o), index, domain={"num_dims": 1, "inputs": lambda x: (9 * x).floor() % 4}
    ),
    "Index-many": Case(
        lambda d, **o: tk.IndexKernel(40, 2, **o),
        index,
        domain={"num_dims": 1, "inputs": lambda x: (30 * x).floor() % 40},
    ),
    "Categorical": Case(
        lambda d, **o: tk.CategoricalKernel(**ard(d), **o),
        lambda k, x, y: torch.exp(-((x != y) / k.lengthscale.unsqueeze(-2)).mean(-1)),
        domain={"inputs": lambda x: (2 * x).round()},
    ),
    "HammingIMQ": Case(
        lambda d, **o: tk.HammingIMQKernel(3, alpha=0.8, beta=1.4, **o),
        lambda k, x, y: (scalar(1 + k.alpha) / (scalar(k.alpha) + 4 - dot(x, y))) ** scalar(k.beta),
        domain={"num_dims": 12, "inputs": one_hot},
    ),
    "LCM": Case(
        lambda d, **o: tk.LCMKernel([tk.RBFKernel(**ard(d), **o), tk.MaternKernel(1.5)], 2, [1, 2], **o), coregionalised
    ),
    "Gradient": Case(
        lambda d, **o: tk.GradientKernel(tk.PeriodicKernel(period_length=2.3, **o) * tk.RBFKernel(**ard(d))),
        gradient_of(
            lambda k, x, y: periodic(k.base_kernel.kernels[0], x, y) * gaussian(k.base_kernel.kernels[1], x, y)
        ),
        domain={"num_dims": 2},
    ),
    "Spherical": Case(
        lambda d, **o: tk.SphericalKernel(tk.MaternKernel(1.5, lengthscale=3000, **o), 6371),
        lambda k, x, y: matern(6371 * chord(x, y) / k.base_kernel.lengthscale, 1.5),
        domain={"num_dims": 2, "inputs": lambda x: x.tanh() * x.new_tensor([300, 90])},
    ),
}

"""Posterior draws as functions, against the posterior's own moments."""

import math

import gps
import gpytorch
import numpy as np
import pytest
import torch
from catalogue import CASES, OTHER_CASES
from test_samples import MODELS, dense_posterior, model

import torchkernels as tk
from torchkernels import dynaml
from torchkernels.sampling.features import Features
from torchkernels.testing import relative_error

# They are not stationary, or no covariance although nothing says so.
NO_SPECTRUM = ("Exponentiated", "Anchored", "user-general", "lopsided", "user-distance")


def feature_covariance(kernel, x, count=40_000):
    operator = kernel(x).evaluate_kernel()
    features = Features(operator, 1, count, np.random.default_rng(0))
    with tk.settings.backend("torch"):
        values = features(operator.points[0], operator.points[-1]).to_dense()[0] * features.amplitudes
    return values @ values.mT


def assert_moments(paths, gp, test_x, tolerance=0.2):
    """In the posterior's own metric, so that a difference between near points counts as much as a value."""
    with torch.no_grad():
        posterior = gp(test_x)
        draws = (paths(test_x) - posterior.mean).reshape(-1, *posterior.loc.shape).movedim(0, -1)
        factor = torch.linalg.cholesky(dense_posterior(gp, test_x))
    white = torch.linalg.solve_triangular(factor, draws.double(), upper=False)
    moments = white @ white.mT / white.shape[-1]
    assert (moments - torch.eye(moments.shape[-1])).abs().max() < tolerance
    assert abs(white.square().mean() - 1) < tolerance / 3 and white.mean(-1).abs().max() < tolerance


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_features_give_every_stationary_covariance_of_the_catalogue(name):
    for axes in (3, 2, 1):
        kernel, x = CASES[name].make(axes).double(), 2 * torch.rand(8, axes).double()
        if kernel.is_positive_definite(axes) is not False:
            break
    else:
        return
    expected = kernel(x).to_dense()
    if any(word in name for word in NO_SPECTRUM):
        with pytest.raises(NotImplementedError, match="no spectrum"):
            feature_covariance(kernel, x)
    else:
        assert (feature_covariance(kernel, x) - expected).abs().max() < (
            0.15 if name == "Polynomial" else 0.05
        ) * expected.max()


@pytest.mark.parametrize("name", ["SpectralMixture", "Constant", "Index", "Categorical", "Spherical"])
@torch.no_grad()
def test_features_of_the_other_kernels(name):
    domain = OTHER_CASES[name].domain or {}
    axes = domain.get("num_dims", 5)
    kernel, x = OTHER_CASES[name].make(axes).double(), domain.get("inputs", torch.clone)(torch.rand(8, axes).double())
    expected = kernel(x).to_dense()
    assert (feature_covariance(kernel, x) - expected).abs().max() < 0.05 * expected.max()


EXTREMES = {
    "spherical support": (3, lambda: tk.PiecewisePolynomialKernel(0, lengthscale=2)),
    "triangle": (1, lambda: tk.PiecewisePolynomialKernel(0)),
    "compact": (2, lambda: tk.PiecewisePolynomialKernel(1, lengthscale=2)),
    "compact on many axes": (10, lambda: tk.PiecewisePolynomialKernel(3, lengthscale=9)),
    "very rough": (2, lambda: tk.GammaExponentialKernel(gamma=0.1)),
    "long tail": (2, lambda: tk.RQKernel(alpha=0.01)),
    "nearly Gaussian": (3, lambda: tk.MaternKernel(300.0)),
    "short": (2, lambda: tk.MaternKernel(lengthscale=1e-4)),
    "long": (2, lambda: tk.RBFKernel(lengthscale=1e4)),
    "many axes": (20, lambda: tk.MaternKernel(1.5, lengthscale=3)),
    "largest difference": (2, lambda: tk.ExponentialKernel(norm=math.inf)),
    "radial cosine": (3, lambda: dynaml.GaussianSpectralKernel(0.2, 0.4)),
    "quick cosine": (1, lambda: dynaml.GaussianSpectralKernel(10, 0.3)),
    "wave in the plane": (2, lambda: tk.WaveKernel(lengthscale=0.2)),
}


@pytest.mark.parametrize("name", EXTREMES)
@torch.no_grad()
def test_spectra_at_extreme_parameters(name):
    axes, make = EXTREMES[name]
    kernel, x = make().double(), 2 * torch.rand(8, axes).double()
    assert (feature_covariance(kernel, x) - kernel(x).to_dense()).abs().max() < 0.05


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: tk.RBFKernel(lengthscale=0.3),
        lambda: tk.MaternKernel(2.5, lengthscale=0.5),
        lambda: tk.LaplacianKernel(),
        lambda: tk.PiecewisePolynomialKernel(3, lengthscale=1.5),
        lambda: tk.RQKernel() + tk.ScaleKernel(tk.MaternKernel(0.5, lengthscale=0.05), outputscale=1e-4),
    ],
)
def test_paths_among_dense_observations_have_the_posteriors_covariance(kernel):
    gp, test_x = model(*gps.data(150), kernel(), 2e-4), 0.45 + 0.2 * torch.rand(5, 2).double()
    assert_moments(tk.sample_paths(gp, 2400, 1024), gp, test_x)


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize("name", MODELS)
def test_paths_of_any_model(name):
    gp, test_x = MODELS[name](*gps.data(30)), torch.rand(2 if name == "linear" else 4, 2).double()
    assert_moments(tk.sample_paths(gp, 2400, 256), gp, test_x)


def test_paths_are_one_differentiable_function_whatever_happens_to_the_model():
    x, y = gps.data(40)
    gp = model(x, y, tk.GaussianSpectralKernel(ard_num_dims=2) * tk.PeriodicKernel() + tk.MahalanobisKernel(2)).train()
    paths, test_x = tk.sample_paths(gp, 20), torch.rand(3, 50, 2).double()
    values = paths(test_x)
    assert values.shape == (20, 3, 50) and gp.training and not values.requires_grad
    gp.kernel.kernels[1].covariance = 5.0
    x.add_(1)
    assert torch.allclose(paths(test_x[1, 7:9]), values[:, 1, 7:9], atol=1e-8)
    assert paths(test_x[0, :0]).shape == (20, 0)
    direction, points = torch.randn_like(test_x), test_x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(paths(points).sum(), points)
    change = (paths(test_x + 1e-6 * direction) - paths(test_x - 1e-6 * direction)).sum() / 2e-6
    assert relative_error((slope * direction).sum(), change) < 1e-4


def test_a_seed_repeats_paths_of_a_float32_model_with_missing_targets(device):
    x, y = gps.data(400, dtype=torch.float32, device=device)
    gp = model(x, y.where(x[:, 0] > 0.2, math.nan), tk.MaternKernel(lengthscale=0.3)).to(device)
    with gps.iterative(), gpytorch.settings.observation_nan_policy("mask"):
        first, second = ((torch.manual_seed(1), tk.sample_paths(gp, 64)(x[:20] + 0.01))[1] for _ in range(2))
        mean, variance = gps.predict(gp, x[:20] + 0.01)
    assert first.dtype == torch.float32 and torch.equal(first, second)
    assert abs(((first - mean).square() / variance).mean() - 1) < 0.25


class Interpolated(gpytorch.kernels.IndexKernel):
    """A subclass keeps GPyTorch's operator, whose two sides differ."""


def test_bad_arguments_name_their_cause():
    x, y = gps.data(20)
    gp = model(x, y, tk.MaternKernel())
    one_task = MODELS["hadamard"](x / 2, y)
    one_task.index = Interpolated(2).double()
    for call, error, words in [
        (lambda: tk.sample_paths(gp.kernel, 2), TypeError, "takes an ExactGP"),
        (lambda: tk.sample_paths(gp, 0), ValueError, "count must be"),
        (lambda: tk.sample_paths(gp, 2)(x[:, :1]), ValueError, "1 dimensions"),
        (lambda: tk.sample_paths(model(x, y, tk.SigmoidKernel()), 2), ValueError, "not positive definite"),
        (lambda: tk.sample_paths(model(x, y, tk.ExponentiatedKernel()), 2), NotImplementedError, "not stationary"),
        (lambda: tk.sample_paths(one_task, 2)(x), ValueError, "tasks or categories"),
    ]:
        with pytest.raises(error, match=words):
            call()

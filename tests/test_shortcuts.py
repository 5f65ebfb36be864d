"""A shortcut that leaves out something of no weight must keep its gradient."""

import gps
import numpy as np
import pytest
import torch
from catalogue import BACKENDS, device_of

import torchkernels as tk
from torchkernels.testing import relative_error


def scaled(kernel, scale):
    return tk.ScaleKernel(kernel, outputscale=scale, outputscale_constraint=tk.NonNegative())


class Mixture(tk.DistanceKernel):
    weight = tk.Hyperparameter(constraint=tk.NonNegative())
    decays = True

    def formula(self, r, weight):
        return torch.exp(-r) + weight * torch.exp(-r / 100)


def distances(x):
    return torch.cdist(x.double(), x.double())


@pytest.mark.parametrize("scale", [0, 1e-20])
@pytest.mark.parametrize("kind", ["sum", "product in a sum", "formula", "alone"])
def test_skipped_tiles_keep_the_gradient_of_a_vanishing_term(kind, scale):
    x, v = torch.rand(2500, 2) * 300, torch.ones(2500)
    near, far = tk.ExponentialKernel(), scaled(tk.ExponentialKernel(lengthscale=100), scale)
    kernel, raw, rate = {
        "sum": (near + far, far.raw_outputscale, 0.01),
        "product in a sum": (near + far * tk.ExponentialKernel(lengthscale=50), far.raw_outputscale, 0.03),
        "formula": (mixture := Mixture(weight=scale), mixture.raw_weight, 0.01),
        "alone": (alone := scaled(near, scale), alone.raw_outputscale, 1.0),
    }[kind]
    (chain,) = torch.autograd.grad(tk.NonNegative().transform(raw).sum(), raw)
    (found,) = torch.autograd.grad(v @ (kernel(x) @ v), raw)
    assert relative_error(found / chain, (-rate * distances(x)).exp().sum().view_as(found)) < 1e-4


def test_tiles_are_still_skipped_where_every_term_dies_out():
    kernel = scaled(tk.MaternKernel(1.2, learn_nu=True), 0) + tk.ScaleKernel(tk.RBFKernel())
    assert kernel(torch.rand(4000, 2) * 300).evaluate_kernel().density() < 0.2


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
@pytest.mark.parametrize("ard", [None, 3])
def test_a_dot_product_of_weight_zero(ard, backend):
    x = torch.randn(70, 3, device=device_of(backend))
    kernel = tk.ExponentiatedKernel(variance=0, variance_constraint=tk.NonNegative(), ard_num_dims=ard).to(x.device)
    expected = (1 + (x * kernel.variance) @ x.mT).sum()
    with tk.settings.backend(backend):
        found = (kernel(x) @ torch.ones_like(x[:, 0])).sum()
    assert relative_error(gps.gradient(found, kernel), gps.gradient(expected, kernel)) < 1e-4


def test_the_low_rank_solver_at_a_scale_of_zero():
    x, y = gps.data(100)
    model = gps.ExactGP(x, y, scaled(tk.LinearKernel(), 0) + tk.LinearKernel(offset=0.0, active_dims=[0])).double()
    matrix = model.kernel(x).to_dense() + model.likelihood.noise * torch.eye(100)
    expected = -torch.distributions.MultivariateNormal(model.mean(x), matrix).log_prob(y) / 100
    assert relative_error(gps.gradient(gps.loss(model), model), gps.gradient(expected, model)) < 1e-9


def test_separated_tasks_at_a_task_covariance_of_rank_one():
    x, y = gps.data(300)
    kernel, likelihood = tk.MultitaskKernel(tk.RBFKernel(), 2), gps.gpytorch.likelihoods.MultitaskGaussianLikelihood(2)
    model = gps.MultitaskGP(x, torch.stack([y, -y], -1), kernel, likelihood).double()
    kernel.task_covar_module.raw_var.data.fill_(-800)
    with gps.cholesky(), gps.gpytorch.settings.fast_computations(True, True, True):
        matrix = likelihood(model(x)).covariance_matrix
    expected = (
        -torch.distributions.MultivariateNormal(model(x).loc, matrix).log_prob(model.train_targets.flatten()) / 600
    )
    assert relative_error(gps.gradient(gps.loss(model), model), gps.gradient(expected, model)) < 1e-8


@pytest.mark.parametrize(("d", "size"), [(1, 20000), (2, 24000)])
def test_a_far_field_in_float64_keeps_the_digits_of_a_sum_that_cancels(d, size):
    x, v = torch.rand(size, d, dtype=torch.float64), torch.randn(size, 1, dtype=torch.float64)
    x[1::2], v[1::2] = x[::2] + 1e-6 * torch.randn(size // 2, d), -v[::2]
    kernel, wide = tk.MaternKernel(1.5, lengthscale=0.3).double().requires_grad_(False), x.numpy().astype(np.longdouble)
    r = np.sqrt(3 * ((wide[:60, None] - wide) ** 2).sum(-1)) / kernel.lengthscale.item()
    expected, operator = ((1 + r) * np.exp(-r)) @ v.numpy(), kernel(x).evaluate_kernel()
    far, dense = (
        np.linalg.norm(found.numpy() - expected) for found in ((operator @ v)[:60], operator[:60].to_dense() @ v)
    )
    assert operator.density() < 0.6 and far < 4 * dense

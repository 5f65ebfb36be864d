"""Matrices that plain torch evaluates in one block, by each of its ways to distances and their gradients."""

import gps
import gpytorch
import pytest
import torch
from linear_operator.operators import DiagLinearOperator

import torchkernels as tk
from torchkernels.private import rejoined
from torchkernels.testing import relative_error


def reference(kernel, x, y):
    rough, smooth, linear = kernel.base_kernel.kernels
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    squared = (differences / rough.lengthscale.unsqueeze(-2)).square().sum(-1)
    r = squared.where(squared > 0, 1).sqrt() * (squared > 0)
    gaussian = (-(differences[..., 1:3] / smooth.lengthscale.unsqueeze(-2)).square().sum(-1) / 2).exp()
    return kernel.outputscale[..., None, None] * ((-r).exp() + gaussian + linear.variance * x[..., :1] @ y[..., :1].mT)


@pytest.mark.parametrize("followed", ["kernel", "x", "y", "kernel x y"])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(("n", "m"), [(9, 7), (9, 45), (110, 95), (9, 0), (50, 0), (130, 0)])
def test_gradients_with_coincident_near_and_far_points(n, m, batch, followed):
    torch.manual_seed(0)
    parts = (
        tk.ExponentialKernel(ard_num_dims=4, batch_shape=batch, lengthscale=0.5 + torch.rand(*batch, 1, 4)),
        tk.RBFKernel(active_dims=[1, 2], batch_shape=batch),
        tk.LinearKernel(active_dims=[0], batch_shape=batch),
    )
    kernel = tk.ScaleKernel(tk.AdditiveKernel(*parts)).double().requires_grad_("kernel" in followed)
    x, y = torch.randn(*batch, n, 4, dtype=torch.float64), torch.randn(*batch, m or n, 4, dtype=torch.float64)
    x[..., :4, 1:] += 1e4
    x[..., 1, :] = y[..., 0, :] = x[..., 0, :]
    x[..., 2, :] = y[..., 1, :] = x[..., 0, :] + 1e-7
    x.requires_grad_("x" in followed or (not m and "y" in followed))
    y = y.requires_grad_("y" in followed) if m else x
    inputs = [tensor for tensor in (x, y, *kernel.parameters()) if tensor.requires_grad]

    found, expected = kernel(x, y).to_dense(), reference(kernel, x, y)
    assert relative_error(found, expected) < 1e-12
    cotangent = torch.randn_like(found)
    for ours, theirs in zip(*[torch.autograd.grad(side, inputs, cotangent) for side in (found, expected)], strict=True):
        assert relative_error(ours, theirs) < 1e-10


def test_the_matrix_may_be_overwritten_before_the_backward_pass():
    kernel, x = tk.RBFKernel().double(), torch.randn(20, 2, dtype=torch.float64)
    expected = (-torch.cdist(x, x).square() / (2 * kernel.lengthscale**2)).exp()
    losses = kernel(x).to_dense().mul_(3).sum(), 3 * expected.sum()
    torch.testing.assert_close(*[gps.gradient(loss, kernel) for loss in losses])


def test_a_small_posterior_is_scaled_on_both_sides():
    data, x, scales = gps.data(30), torch.rand(4, 2, dtype=torch.float64), torch.rand(2, 4, dtype=torch.float64)
    ours, stock = (gps.ExactGP(*data, k.MaternKernel()).double().eval()(x) for k in (tk, gpytorch.kernels))
    scaled = DiagLinearOperator(scales[0]) @ ours.lazy_covariance_matrix @ DiagLinearOperator(scales[1])
    torch.testing.assert_close(scaled.tensor, scales[0].outer(scales[1]) * stock.covariance_matrix)


def test_only_the_two_ends_of_a_tensor_are_rejoined_without_a_copy():
    x = torch.randn(2, 7, 3)
    assert rejoined(x[:, :4], x[:, 4:]) is x
    for parts in [(x[:, 4:], x[:, :4]), (x[:, :3], x[:, 4:]), (x[:, :4], x[:, 4:6]), (x[:, :4, 1:], x[:, 4:, 1:])]:
        assert torch.equal(rejoined(*parts), torch.cat(parts, -2))


def test_a_prediction_keeps_the_backward_pass_of_features_that_are_a_view():
    class Reversal(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.view_as(x)), staticmethod(lambda _, slope: -slope)

    data, x = gps.data(30), torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    models = [gps.ExactGP(*data, k.MaternKernel(), features=Reversal.apply) for k in (tk, gpytorch.kernels)]
    posteriors = [model.double().eval()(x) for model in models]
    torch.testing.assert_close(*[torch.autograd.grad((own.mean + own.variance).sum(), x) for own in posteriors])

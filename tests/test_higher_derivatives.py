import math

import gps
import gpytorch
import pytest
import torch
from catalogue import BACKENDS, CASES, device_of
from torch.func import functional_call

import torchkernels as tk
from torchkernels import dynaml, mlkernels
from torchkernels.testing import relative_error


class ByHand(tk.DistanceKernel):
    def formula(self, r):
        return (1 + 3**0.5 * r) * torch.exp(-(3**0.5) * r)


CURVATURES = [
    (lambda: tk.RBFKernel(lengthscale=1), 1),
    (lambda: tk.MaternKernel(1.5, lengthscale=1), 3),
    (lambda: tk.ScaleKernel(tk.MaternKernel(2.5, lengthscale=1), outputscale=3), 5),
    (lambda: tk.MaternKernel(1.2, lengthscale=1), 6),
    (lambda: mlkernels.MaternKernel(3, 2), 3 / 8),
    (ByHand, 3),
    (lambda: ByHand() * tk.CauchyKernel() + tk.RQKernel(lengthscale=1), 6),
    (lambda: tk.GammaExponentialKernel(gamma=2), 2),
    (lambda: mlkernels.LogKernel(2, 1), -4),
    (tk.WaveKernel, 1 / 3),
    (dynaml.WaveKernel, 0),
    (tk.WaveletKernel, 4.0625),
    (lambda: mlkernels.PeriodicKernel(2, 3), 36),
    (lambda: dynaml.PeriodicKernel(2, 3), 4 * math.pi**2 * 9 / 16),
    (lambda: dynaml.GaussianSpectralKernel(1, 2), 20 * math.pi**2),
    (tk.ExponentialKernel, 0),  # Infinite, and 0 by convention.
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("through_product", [False, True])
@pytest.mark.parametrize(("make", "expected"), CURVATURES)
def test_curvature_at_zero_distance(make, expected, through_product, backend):
    kernel = make().to(device_of(backend), torch.float64)
    x, y = (
        torch.full((1, 2), 0.3, dtype=torch.float64, device=device_of(backend), requires_grad=True) for _ in range(2)
    )
    with tk.settings.backend(backend):
        value = kernel(x, y) @ x.new_ones(1) if through_product else kernel(x, y).to_dense()
        (x_slope,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        assert torch.autograd.grad(x_slope[0, 0], y)[0][0, 0].item() == pytest.approx(expected, rel=1e-5, abs=1e-12)


class Using(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x, v):
        return self.kernel(x).to_dense() if v is None else self.kernel(x) @ v


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize("through_product", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "RBF",
        "Matern-3/2",
        "Matern-learnt",
        "RQ",
        "GammaRational",
        "Exponential-L7",
        "Mahalanobis",
        "Wave",
        "Composite",
        "Polynomial",
        "user-axes",
        "Anchored",
    ],
)
def test_second_derivatives_in_points_and_parameters(name, through_product, backend):
    module = Using(CASES[name].make(2)).double()
    names, parameters = zip(*module.named_parameters(), strict=True)
    x, v = (
        torch.randn(8, 2, dtype=torch.float64, requires_grad=True),
        torch.randn(8, 1, dtype=torch.float64, requires_grad=True),
    )

    def function(x, v, *parameters):
        return functional_call(module, dict(zip(names, parameters, strict=True)), (x, v if through_product else None))

    with tk.settings.backend(backend):
        assert torch.autograd.gradgradcheck(function, (x, v, *parameters), fast_mode=True)


def test_second_derivatives_through_the_gram_matrix():
    kernel, x = tk.MaternKernel(1.5).double(), torch.randn(70, 6, dtype=torch.float64)
    x[1] = x[0]
    direction, weights = torch.randn_like(x), torch.randn(70, 70, dtype=torch.float64)

    def slope(x):
        return torch.autograd.grad((kernel(x.requires_grad_()).to_dense() * weights).sum(), x, create_graph=True)[0]

    expected = (slope(x + 1e-7 * direction) - slope(x - 1e-7 * direction)) / 2e-7
    assert relative_error(torch.autograd.grad(slope(x), x, direction)[0], expected) < 1e-5


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("moment", ["mean", "variance"])
@pytest.mark.parametrize("n", [10, 40])
def test_hessian_of_the_posterior_at_a_training_point(n, moment, solver):
    x = torch.linspace(0, 1, n, dtype=torch.float64)
    model = gps.ExactGP(x, (6 * x).sin(), tk.MaternKernel(lengthscale=0.3)).double().eval()
    model.likelihood.noise = 0.01

    def function(point):
        return getattr(model(point), moment).sum()

    point, step = x[n // 4, None], 1e-5
    with solver():
        actual = torch.autograd.functional.hessian(function, point).item()
        slopes = [torch.autograd.functional.jacobian(function, point + shift).item() for shift in (step, -step)]
    assert actual == pytest.approx((slopes[0] - slopes[1]) / (2 * step), rel=1e-3)
    assert (n, moment) != (40, "mean") or actual == pytest.approx(-35.7, abs=0.1)


def test_hessian_of_the_log_likelihood_by_cholesky():
    def hessian(k):
        model = gps.ExactGP(x, y, k.ScaleKernel(k.RBFKernel(ard_num_dims=2))).double()
        slopes = torch.cat(
            [
                part.flatten()
                for part in torch.autograd.grad(gps.loss(model), list(model.parameters()), create_graph=True)
            ]
        )
        return torch.stack(
            [
                torch.cat(
                    [
                        part.flatten()
                        for part in torch.autograd.grad(
                            slope, list(model.parameters()), retain_graph=True, materialize_grads=True
                        )
                    ]
                )
                for slope in slopes
            ]
        )

    x, y = gps.data(300)
    assert relative_error(hessian(tk), hessian(gpytorch.kernels)) < 1e-7


@pytest.mark.parametrize(
    "name", ["RBF", "Matern-5/2", "Matern-learnt", "Laplacian", "Periodic", "Composite", "Wavelet-hat"]
)
def test_torch_func(name):
    kernel, x = CASES[name].make(2).double(), torch.randn(3, 5, 2, dtype=torch.float64)

    def dense(points):
        return kernel(points).to_dense()

    assert relative_error(torch.func.vmap(dense)(x), torch.stack([dense(points) for points in x])) < 1e-12
    jacobian = torch.autograd.functional.jacobian(dense, x[0])
    assert relative_error(torch.func.jacrev(dense)(x[0]), jacobian) < 1e-12
    assert relative_error(torch.func.jacfwd(dense)(x[0]), jacobian) < 1e-12
    hessian = torch.autograd.functional.hessian(lambda points: dense(points).sum(), x[0])
    assert (
        relative_error(
            torch.func.hessian(lambda points: (kernel(points) @ torch.ones(5).double()).sum())(x[0]), hessian
        )
        < 1e-10
    )

"""Known values, identities between families, validity, and recovering the truth from samples."""

import itertools
import math

import gps
import gpytorch
import mpmath
import pytest
import torch
from catalogue import BACKENDS, CASES, device_of, matern

import torchkernels as tk
from torchkernels import dynaml, mlkernels
from torchkernels.testing import relative_error


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def value(kernel, x, y):
    return kernel(torch.tensor(x).double().view(1, -1), torch.tensor(y).double().view(1, -1)).to_dense().squeeze()


def exact_matern(r, nu):
    z = mpmath.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / mpmath.gamma(nu) * z**nu * mpmath.besselk(nu, z)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "tolerance", "in_order"), [(torch.float32, 1e-5, 1e-4), (torch.float64, 1e-9, 1e-6)], ids=str
)
def test_matern_agrees_with_mpmath_at_every_order(dtype, tolerance, in_order, backend):
    orders = torch.tensor([0.01, 0.1, 1 / 3, 0.5, 1, 1.5, 2, 7.3, 20, 50, 200])
    kernel = tk.MaternKernel(orders, learn_nu=True, lengthscale=1, batch_shape=orders.shape).to(
        device_of(backend), dtype
    )
    r = torch.tensor([0, 1e-15, 1e-6, 0.03, 1, 4, 30]).to(kernel.raw_nu)
    with tk.settings.backend(backend):
        values = kernel(r, r[:1]).to_dense().squeeze(-1)
        slopes = torch.autograd.grad(values.sum(), kernel.raw_nu)[0] / kernel.raw_nu.sigmoid()
    assert (values[:, 0] == 1).all()
    with mpmath.workdps(30):
        for nu, row, slope in zip(map(mpmath.mpf, kernel.nu.tolist()), values.tolist(), slopes.tolist(), strict=True):
            above, below = (
                [exact_matern(x, nu * (1 + step)) for x in r[1:].tolist()] for step in mpmath.matrix([1e-9, -1e-9])
            )
            assert row[1:] == pytest.approx(
                [float(a + b) / 2 for a, b in zip(above, below, strict=True)], abs=tolerance
            )
            assert slope == pytest.approx(float((sum(above) - sum(below)) / (2e-9 * nu)), rel=in_order)


def test_published_matern_values():
    for nu, expected in (
        (1 / 3, 0.3201521112),
        (1, 0.4443425236),
        (200, 0.6053932408),
        (1e9, math.exp(-0.5)),
        (1e30, math.exp(-0.5)),
    ):
        assert value(tk.MaternKernel(nu, lengthscale=1), 0, 1).item() == pytest.approx(expected, abs=1e-9)
    kernel = tk.MaternKernel(1.5, learn_nu=True, lengthscale=1)
    slope = torch.autograd.grad(value(kernel, 0, 1), kernel.raw_nu)[0] / kernel.raw_nu.sigmoid()
    assert slope.item() == pytest.approx(0.0596047023, abs=1e-9)


@pytest.mark.parametrize(
    ("make", "x", "y", "expected"),
    [
        (lambda: dynaml.SEKernel(1, 1), 1, 0, 0.6065306597126334),
        (lambda: dynaml.CauchyKernel(1), 1, 1.5, 0.8),
        (lambda: tk.PolynomialKernel(2, offset=1), 1, 1.5, 6.25),
        (lambda: dynaml.SEKernel(1, 1) + tk.PolynomialKernel(2, offset=1), 1, 1.5, 7.132496902584595),
        (lambda: dynaml.SEKernel(1, 1), [1, 0], [0, 1], math.exp(-1)),
        # DynaML's code leaves out the manual's factor 2.
        (lambda: dynaml.LaplacianKernel(0.5) * tk.PolynomialKernel(2, offset=1), 1, 1.5, 3.790816623203959),
        (lambda: mlkernels.ExponentialKernel(2), [1, 0], [0, 1], 0.0591057465619562),
        (lambda: mlkernels.RationalQuadraticKernel(2, 2), [1, 0], [0, 1], 0.04),
        (lambda: mlkernels.MaternKernel(2, 2), [1, 0], [0, 1], 0.683484734358317),
        (lambda: mlkernels.LogKernel(2, 0.5), [1, 0], [0, 1], 1.34245404645353),
        (lambda: mlkernels.SigmoidKernel(2, 2), 1, 2, 0.999987711650796),
        (lambda: tk.MahalanobisKernel(2, torch.tensor([[2.0, 1], [1, 2]]).inverse()), [1, 1], [0, 0], math.exp(-3)),
        (lambda: tk.MahalanobisKernel(2, torch.tensor([[2.0, 1], [1, 2]]).inverse()), [1, -1], [0, 0], math.exp(-1)),
    ],
)
def test_known_values(make, x, y, expected):
    assert value(make(), x, y).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (tk.MaternKernel(0.5, lengthscale=1), tk.ExponentialKernel()),
        lambda: (tk.MaternKernel(3.5, learn_nu=True, lengthscale=2), dynaml.GenericMaternKernel(2, 3)),
        lambda: (tk.GammaExponentialKernel(gamma=2, lengthscale=2**0.5), tk.RBFKernel(lengthscale=1)),
        lambda: (tk.GammaRationalKernel(beta=1, gamma=2), tk.CauchyKernel()),
        lambda: (tk.StudentTKernel(degree=1.3), tk.GammaRationalKernel(gamma=1.3)),
        lambda: (mlkernels.RationalQuadraticKernel(2, 3), tk.RQKernel(alpha=3, lengthscale=12**-0.5)),
        lambda: (
            dynaml.RationalQuadraticKernel(2, 1.5),
            tk.RQKernel(alpha=2.5, lengthscale=(2 * 2 * 1.5**2 / 5) ** 0.5),
        ),
        lambda: (mlkernels.PeriodicKernel(3, 2), tk.PeriodicKernel(period_length=math.pi / 2, lengthscale=2 / 3)),
        lambda: (tk.AnchoredKernel(tk.PowerKernel(gamma=2)), tk.LinearKernel(variance=1)),
        lambda: (
            tk.MahalanobisKernel(covariance=torch.diag(torch.tensor([1.0, 4, 9]))),
            dynaml.MahalanobisKernel([1, 2, 3]),
        ),
        lambda: (tk.WaveletKernel(), tk.WaveletKernel(lambda u: torch.cos(1.75 * u) * torch.exp(-(u**2) / 2))),
        lambda: (
            tk.LaplacianKernel(),
            tk.ProductKernel(*[tk.ExponentialKernel(active_dims=[axis]) for axis in range(3)]),
        ),
    ],
)
def test_identities(pair):
    x = torch.randn(30, 3)
    assert relative_error(*[kernel(x).to_dense() for kernel in pair()]) < 1e-10


def grid(count, step, num_dims):
    return step * torch.tensor(list(itertools.product(range(count), repeat=num_dims))).double()


@pytest.mark.parametrize(
    ("make", "points", "eigenvalue"),
    [
        (dynaml.WaveKernel, grid(3, 1, 1), -0.288374),
        (tk.WaveKernel, torch.cat([torch.zeros(1, 4), 2 * torch.eye(4), -2 * torch.eye(4)]), -0.0745702),
        (lambda: dynaml.TStudentKernel(3), grid(3, 0.5, 1), -0.0316969),
        (
            lambda: tk.GammaExponentialKernel(gamma=3, gamma_constraint=gpytorch.constraints.Positive()),
            grid(3, 0.5, 1),
            -0.0775813,
        ),
        (lambda: dynaml.PeriodicKernel(1.5, 2.5), torch.tensor([[0, 0], [0.45, 0], [0.225, 0.759375**0.5]]), -0.348164),
        (lambda: dynaml.GaussianSpectralKernel(3.5, 2), grid(3, 0.1, 2), -0.174089),
        (lambda: dynaml.GaussianSpectralKernel(1.1 / (2 * math.pi), 1 / (2 * math.pi)), grid(8, 1.5, 3), -0.253662),
        (lambda: tk.RBFKernel(lengthscale=1, norm=1), grid(2, 0.5, 2), -0.158463),
        (lambda: tk.CauchyKernel(norm=1), grid(2, 0.5, 2), -0.1),
        (lambda: tk.MaternKernel(1.5, lengthscale=1, norm=1), grid(2, 0.5, 2), -0.0864176),
        (lambda: tk.ExponentialKernel(norm=math.inf), grid(3, 0.2, 3), -0.177026),
        (lambda: tk.ExponentialKernel(norm=4), grid(4, 0.2, 3), -0.0610467),
        (lambda: tk.ExponentialKernel(norm=3), grid(5, 0.2, 3), -0.0330439),
        (tk.SigmoidKernel, torch.tensor([[1.0], [3.0]]), -0.0174774),
    ],
)
def test_counterexamples_are_known_to_be_indefinite(make, points, eigenvalue):
    kernel = make()
    assert torch.linalg.eigvalsh(kernel(points).to_dense())[0].item() == pytest.approx(eigenvalue, abs=2e-6)
    assert kernel.is_positive_definite(points.shape[1]) is False


@pytest.mark.parametrize(
    ("make", "num_dims", "expected"),
    [
        (tk.WaveKernel, 3, True),
        (lambda: tk.WaveKernel(active_dims=[0, 1]), 9, True),
        (lambda: tk.RBFKernel(norm=1), 1, True),
        (tk.LaplacianKernel, 9, True),
        (lambda: tk.ExponentialKernel(norm=math.inf), 2, True),
        (lambda: tk.MaternKernel(0.75, norm=1.5), 4, True),
        (lambda: tk.MaternKernel(0.9, norm=1.5), 4, False),
        (lambda: tk.MaternKernel(learn_nu=True, norm=1), 4, True),
        (dynaml.PeriodicKernel, 1, True),
        (lambda: dynaml.GaussianSpectralKernel(0.9, 1), 3, True),
        (lambda: dynaml.GaussianSpectralKernel(1.30, 1), 2, None),
        (lambda: dynaml.GaussianSpectralKernel(1.31, 1), 2, False),
        (lambda: dynaml.GaussianSpectralKernel(0.50, 1), 10, None),
        (lambda: dynaml.GaussianSpectralKernel(0.52, 1), 10, False),
        (lambda: tk.WaveletKernel(torch.cos), 2, None),
        (lambda: CASES["user-distance"].make(2), 2, None),
        (lambda: tk.AnchoredKernel(mlkernels.LogKernel()), 5, True),
        (lambda: tk.AnchoredKernel(tk.PowerKernel(norm=3)), 3, False),
        (lambda: tk.ScaleKernel(tk.PowerKernel()), 1, False),
        (lambda: tk.ScaleKernel(tk.RBFKernel()) * gpytorch.kernels.RQKernel() + tk.LinearKernel(), 4, True),
        (lambda: tk.RBFKernel() + tk.SigmoidKernel(), 4, None),
    ],
)
def test_validity(make, num_dims, expected):
    assert make().is_positive_definite(num_dims) is expected


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, tk.ScaleKernel, gpytorch.kernels.ScaleKernel])
def test_an_indefinite_kernel_serves_kernel_machines_and_is_refused_as_a_covariance(wrap):
    kernel, (x, y) = wrap(tk.PowerKernel()), gps.data(20)
    assert torch.allclose(kernel(x).add_jitter(50.0) @ y, kernel(x).to_dense() @ y + 50 * y)
    uses = [
        lambda: gps.loss(gps.ExactGP(x, y, kernel)),
        lambda: gps.predict(gps.ExactGP(x, y, kernel), x + 1),
    ]
    if type(kernel) is not gpytorch.kernels.ScaleKernel:
        uses += [
            lambda: kernel(x).cholesky(),
            lambda: kernel(x).logdet(),
            lambda: gps.VariationalGP(x[:5], kernel, None)(x),
            lambda: kernel(x).add_jitter(50.0).cholesky(),
        ]
    for use in uses:
        with pytest.raises(tk.IndefiniteKernelError, match=r"PowerKernel.*grows with distance.*AnchoredKernel"):
            use()


def test_kernel_ridge_regression_can_solve_with_an_indefinite_kernel():
    x, y = gps.data(50)
    operator = tk.SigmoidKernel()(x).add_jitter(3.0)
    assert relative_error(operator.solve(y), torch.linalg.solve(operator.to_dense(), y)) < 1e-10


def fitted(kernel, x, covariance, draws=16):
    samples = torch.linalg.cholesky(covariance + 1e-4 * torch.eye(len(x))) @ torch.randn(len(x), draws)
    optimiser = torch.optim.LBFGS(kernel.parameters(), max_iter=40, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        quadratic, logdet = kernel(x).add_jitter(1e-4).inv_quad_logdet(samples, logdet=True)
        loss = (quadratic / draws + logdet) / len(x)
        loss.backward()
        return loss

    optimiser.step(closure)
    return kernel


@pytest.mark.parametrize("nu", [0.8, 2.2])
def test_the_order_is_recovered(nu):
    x = torch.rand(400, 2)
    kernel = fitted(tk.MaternKernel(1.5, learn_nu=True), x, matern(torch.cdist(x, x).fill_diagonal_(0) / 0.2, nu))
    assert kernel.nu.item() == pytest.approx(nu, rel=0.06)
    assert kernel.lengthscale.item() == pytest.approx(0.2, rel=0.1)


def test_a_rotated_metric_is_recovered():
    x, truth = 4 * torch.rand(300, 2), torch.tensor([[0.5, 0.35], [0.35, 0.3]])
    white = x @ torch.linalg.cholesky(truth.inverse())
    kernel = fitted(tk.MahalanobisKernel(2), x, (-torch.cdist(white, white).square() / 2).exp())
    assert relative_error(kernel.covariance, truth) < 0.03

"""Covariances of values and derivatives, against autograd's of the catalogue's independent formulas."""

import math

import catalogue
import gps
import gpytorch
import pytest
import torch
from catalogue import CASES, OTHER_CASES, gaussian, gradient_of, with_gradients
from gpytorch import kernels as stock
from narrow_device import narrow_device

import torchkernels as tk
from torchkernels.operators.gradient import GradientOperator
from torchkernels.testing import relative_error

ROUGH = {
    *("Matern-1/2", "Matern-0.8", "Exponential", "Exponential-L1.5", "Exponential-L7", "RBF-Linf", "Laplacian"),
    *("GammaExponential", "GammaRational", "Wavelet-lopsided", "Power", "Log", "Anchored", "dynaml.Laplacian"),
    *(f"mlkernels.{name}" for name in ("Exponential", "GammaExponential", "GammaRational", "Matern", "Power", "Log")),
    "Categorical",
}
BASES = CASES | {name: OTHER_CASES[name] for name in ("SpectralMixture", "Constant", "Spherical", "Categorical")}


@pytest.fixture(autouse=True)
def matern_of_any_derivative(monkeypatch):
    """As a mixture of Gaussians, by the trapezoid rule. The catalogue's Bessel function has only one derivative."""

    def mixture(r, nu):
        w, nu = torch.linspace(-45, 6, 400, dtype=r.dtype), torch.as_tensor(nu, dtype=r.dtype).unsqueeze(-1)
        return ((nu * (w - w.exp())).softmax(-1) * (-(r.unsqueeze(-1) ** 2) / 2 / w.exp()).exp()).sum(-1)

    monkeypatch.setattr(catalogue, "matern", mixture)


def expected(case, base, x, y, nudge=0.0):
    return with_gradients(lambda a, b: case.reference(base, a, b), x[:, None], y[None], nudge)


@pytest.mark.parametrize("name", [name for name in BASES if name not in ROUGH])
def test_every_smooth_kernel_has_autograds_mixed_derivatives(name):
    case, d = BASES[name], 2 if name == "Spherical" else 3
    kernel, x, y = tk.GradientKernel(case.make(d)).double(), torch.randn(6, d).double(), torch.randn(5, d).double()
    x, y = (side * (20 if name == "Spherical" else 0.5) for side in (x, y))
    found, wanted = kernel(x, y).to_dense(), expected(case, kernel.base_kernel, x, y)
    tolerance, weights = 1e-6 if case.tabulated else 1e-10, torch.randn_like(found)
    assert relative_error(found, wanted) < tolerance
    assert relative_error(*[gps.gradient((side * weights).sum(), kernel) for side in (found, wanted)]) < 100 * tolerance
    # Coincident points against the limit, which two of these kernels near only as r^0.4 and r^0.6.
    # sin(r)/r cancels too much to come as near.
    limit = expected(case, kernel.base_kernel, x, x, 3e-5 if name.endswith("Wave") else 1e-7)
    assert relative_error(kernel(x).to_dense(), limit) < (3e-3 if name in ("Composite", "dynaml.TStudent") else 1e-4)


class Written(tk.DistanceKernel):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula


class OfAngles(tk.FormulaKernel):
    def express(self, pair):
        cosine = pair.dot(features=lambda x: x / x.norm(dim=-1, keepdim=True))
        return pair.apply(lambda t: torch.exp(-(t.clamp(max=1).acos() ** 2)), cosine)


def matern_3_2(r):
    return (1 + 3**0.5 * r) * torch.exp(-(3**0.5) * r)


@pytest.mark.parametrize(
    ("make", "curvature"),
    [
        (lambda: tk.MaternKernel(1.5, lengthscale=1), 3),
        (lambda: tk.MaternKernel(1.2, lengthscale=1), 6),
        (lambda: tk.GammaExponentialKernel(gamma=2), 2),
        (lambda: tk.PiecewisePolynomialKernel(1, lengthscale=1), 20),
        (lambda: Written(matern_3_2) * tk.CauchyKernel() + Written(matern_3_2), 8),
        (lambda: Written(lambda r: (1 + (s := torch.sqrt(3 * r**2))) * torch.exp(-s)), 3),
        (lambda: Written(lambda r: matern_3_2(r) / torch.sqrt(1 + r**2)), 4),
        (lambda: tk.WaveletKernel(lambda u: matern_3_2(u.abs())), 3),
        (lambda: tk.WaveletKernel(lambda u: (1 + u**2) ** -0.3), 0.6),
    ],
)
@pytest.mark.parametrize("gap", [0, 1e-30])
def test_coincident_points_are_exact(make, curvature, gap):
    kernel, x = tk.GradientKernel(make()).double(), torch.zeros(1, 2).double()
    block = kernel(x, x + gap).to_dense()
    assert relative_error(block[1:, 1:], curvature * torch.eye(2).double()) < 1e-7
    assert block[0, 1:].abs().max() < 1e-20
    # The curvature falls as the square of a lengthscale.
    lengths = [part for part in kernel.modules() if getattr(part, "has_lengthscale", False)]
    slopes = torch.autograd.grad(block[1, 1], [part.raw_lengthscale for part in lengths])
    assert sum(slopes).item() == pytest.approx(-2 * curvature * (1 - 1 / math.e), rel=1e-6)


def test_near_points_keep_their_digits_in_float32():
    x = torch.logspace(-12, 0, 50)[:, None] * torch.tensor([0.6, 0.8])
    with tk.settings.backend("torch"):
        found, wanted = (
            tk.GradientKernel(base)(x).to_dense() for base in (Written(matern_3_2), tk.MaternKernel(1.5, lengthscale=1))
        )
    assert (found - wanted).abs().max() < 1e-5


@pytest.mark.parametrize(
    "make",
    [
        *[lambda name=name: BASES[name].make(3) for name in sorted(ROUGH)],
        lambda: tk.MaternKernel(1.0),
        OfAngles,
        lambda: tk.PiecewisePolynomialKernel(0),
        lambda: tk.RBFKernel() * tk.ScaleKernel(tk.MaternKernel(0.5)),
        lambda: Written(lambda r: torch.where(r == 0, 1, r.sin() / r)),
        lambda: Written(lambda r: torch.exp(-r.sin().abs())),
        lambda: tk.WaveletKernel(lambda u: torch.exp(-u.abs())),
        lambda: tk.WaveletKernel(lambda u: torch.exp(-(u.abs() ** 1.5))),
    ],
)
def test_a_rough_kernel_is_refused(make):
    with pytest.raises(ValueError, match="too rough to have derivatives"):
        tk.GradientKernel(make())(torch.rand(4, 3)).to_dense()


def test_a_kernel_without_a_formula_and_an_indefinite_one_are_refused():
    with pytest.raises(TypeError, match="has none"):
        tk.GradientKernel(stock.RFFKernel(5, 3))(torch.rand(4, 3)).to_dense()
    with pytest.raises(tk.IndefiniteKernelError):
        tk.GradientKernel(tk.CosineKernel())(torch.rand(4, 2)).add_jitter(1).logdet()


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_a_product_on_many_axes_with_a_singular_profile(backend):
    def reference(k, x, y):
        # In the squared distance, and by its series at 0, so that autograd is right there.
        s = 5 * ((x - y) / k.lengthscale).square().sum(-1)
        z = torch.where(s == 0, 1, s).sqrt()
        return torch.where(s == 0, 1 - s / 6, (1 + z + s / 3) * torch.exp(-z))

    kernel, x = tk.Matern52KernelGrad(**catalogue.ard(13)).to(catalogue.device_of(backend)), torch.randn(9, 13) / 4
    x, v = x.to(kernel.device).requires_grad_(), torch.randn(9 * 14, 2, device=kernel.device)
    with tk.settings.backend(backend):
        found = kernel(x) @ v
        slopes = torch.autograd.grad(found.square().sum(), [x, kernel.raw_lengthscale])
    wanted = gradient_of(reference)(kernel, x.double()[:, None], x.double()[None]) @ v.double()
    assert relative_error(found, wanted) < 1e-5
    assert (
        max(map(relative_error, slopes, torch.autograd.grad(wanted.square().sum(), [x, kernel.raw_lengthscale]))) < 1e-4
    )


def test_triton_gives_a_dense_matrix_its_gradients_through_features():
    kernel, device = tk.GradientKernel(tk.PeriodicKernel()), catalogue.device_of("triton")
    x, weights = torch.randn(7, 2, device=device, requires_grad=True), torch.randn(21, 21, device=device)
    with tk.settings.backend("triton"):
        found = kernel.to(device)(x).to_dense()
        slopes = torch.autograd.grad(found, [x, *kernel.parameters()], weights)
    wanted = expected(CASES["Periodic"], kernel.base_kernel, x.double(), x.double())
    assert relative_error(found, wanted) < 1e-5
    assert (
        max(map(relative_error, slopes, torch.autograd.grad(wanted, [x, *kernel.parameters()], weights.double())))
        < 1e-4
    )


def test_a_product_far_from_the_origin_stores_no_matrix(monkeypatch):
    kernel, x = tk.RBFKernelGrad(lengthscale=0.5), torch.randn(300, 2) + 1e4 * torch.randint(2, (300, 1))
    v = torch.randn(900, 5)
    wanted = gradient_of(gaussian)(kernel, x.double()[:, None], x.double()[None]) @ v.double()
    monkeypatch.setattr(GradientOperator, "_entries", lambda *_: pytest.fail("a dense matrix"))
    monkeypatch.setattr("torchkernels.operators.gradient._POINT_ENTRIES", 6000)
    found = kernel(x) @ v
    assert relative_error(found, wanted) < 1e-5
    assert relative_error(*[gps.gradient(side.square().sum(), kernel) for side in (found, wanted)]) < 1e-4


def test_second_derivatives_transforms_and_inference_mode():
    kernel, v = tk.GradientKernel(tk.MahalanobisKernel(2)).double(), torch.randn(15).double()
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    with tk.settings.backend("torch"):
        assert torch.autograd.gradgradcheck(lambda x: kernel(x) @ v, x, fast_mode=True)
        jacobian = torch.autograd.functional.jacobian(lambda x: kernel(x) @ v, x, vectorize=True)
    assert relative_error(torch.func.jacrev(lambda x: kernel(x) @ v)(x), jacobian) < 1e-12
    with torch.inference_mode():
        found = kernel(x.clone()).to_dense()
    assert torch.equal(found, kernel(x).to_dense())


def test_each_task_has_its_gradients():
    kernel, x = tk.MultitaskKernel(tk.RBFKernelGrad(), 2), torch.rand(4, 2)
    wanted = torch.kron(stock.RBFKernelGrad()(x).to_dense(), kernel.task_covar_module._eval_covar_matrix())
    assert kernel(x).shape == wanted.shape
    assert relative_error(kernel(x).to_dense(), wanted) < 1e-6


def test_on_a_device_without_float64():
    kernel, x = tk.GradientKernel(tk.PeriodicKernel() + tk.MaternKernel()), torch.rand(7, 2)
    wanted = kernel(x).to_dense()
    with narrow_device() as device:
        found = kernel.to(device)(x.to(device)).to_dense()
        assert found.device == device
        assert relative_error(found.cpu(), wanted) < 1e-5


def observed_model(k, x, y):
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(y.shape[-1])
    model = gps.MultitaskGP(x, y, k.ScaleKernel(k.Matern52KernelGrad(ard_num_dims=x.shape[-1])), likelihood)
    likelihood.noise, likelihood.task_noises = 1e-3, torch.full(y.shape[-1:], 1e-3)
    return model


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("partly", [False, True])
def test_a_model_of_values_and_gradients_equals_gpytorchs_on_cholesky(partly, solver):
    x, new = torch.rand(200, 2), torch.rand(7, 2)
    y = torch.cat([(3 * x).sin().sum(-1, keepdim=True), 3 * (3 * x).cos()], -1) + 0.03 * torch.randn(200, 3)
    if partly:
        y[:, 1:][torch.rand(200, 2) < 0.6] = torch.nan
    ours, theirs = observed_model(tk, x, y), observed_model(stock, x, y).double()
    with gpytorch.settings.observation_nan_policy("mask"), solver():
        loss = gps.loss(ours)
        slopes, (mean, variance) = gps.gradient(loss, ours), gps.predict(ours, new)

    seen, joint = ~y.isnan().flatten(), theirs.kernel(torch.cat([x, new]).double()).to_dense()
    noise = (theirs.likelihood.noise + theirs.likelihood.task_noises).repeat(200)
    noisy, cross = (joint[:600, :600] + noise.diag())[seen][:, seen], joint[600:, :600][:, seen]
    residuals = y.flatten()[seen] - theirs.mean.constant
    wanted = -torch.distributions.MultivariateNormal(0 * residuals.double(), noisy).log_prob(residuals) / 600
    assert abs(loss - wanted) < 5e-3
    assert relative_error(slopes, gps.gradient(wanted, theirs)) < (1e-3 if solver is gps.cholesky else 0.2)
    weights = torch.linalg.solve(noisy, cross.mT)
    assert relative_error(mean.flatten(), residuals.double() @ weights) < 1e-3
    assert (variance.flatten() / (joint[600:, 600:] - cross @ weights).diagonal() - 1).abs().max() < 0.01

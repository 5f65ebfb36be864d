"""Kernels of tasks, categories and places, compact support, and the spectral mixture's starts."""

import math

import gps
import gpytorch
import numpy
import processes
import pytest
import torch
from catalogue import chord, matern
from gpytorch import kernels as stock
from gpytorch.likelihoods import GaussianLikelihood

import torchkernels as tk
from torchkernels.testing import relative_error


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.IndexKernel(3)(torch.tensor([0, 3])), "tasks 0 to 2, but the input runs from 0.0 to 3.0"),
        (lambda: tk.IndexKernel(30)(torch.tensor([-1, 3])), "tasks 0 to 29"),
        (lambda: tk.IndexKernel(3)(torch.tensor([math.nan])), "tasks 0 to 2"),
        (lambda: tk.HammingIMQKernel(4)(torch.eye(6)), "no multiple of vocab_size=4"),
        (lambda: tk.SpectralMixtureKernel(2)(torch.eye(3)), "expects 1 dimensions"),
        (lambda: tk.SpectralMixtureKernel(0), "num_mixtures must be a positive integer"),
        (lambda: tk.PiecewisePolynomialKernel(4), "q must be"),
        (lambda: tk.LCMKernel([tk.RBFKernel()], 2, [1, 1]), "rank has 2 entries"),
        (lambda: tk.SphericalKernel(tk.RBFKernel())(torch.tensor([[10, 120.0]])), r"latitude .* not 120"),
        (lambda: tk.SphericalKernel(tk.RBFKernel())(torch.eye(3)), "longitude and latitude, not 3"),
        (lambda: tk.SphericalKernel(tk.ScaleKernel(tk.RBFKernel(ard_num_dims=2))), "isotropic"),
        (lambda: tk.SphericalKernel(tk.LaplacianKernel()), "isotropic"),
        (lambda: tk.SphericalKernel(tk.RBFKernel(), 0), "radius"),
        (lambda: tk.CosineKernel()(torch.rand(5, 2)).add_jitter(1).cholesky(), "only in one dimension"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call().to_dense()


@pytest.mark.parametrize("start", ["initialize_from_data", "initialize_from_data_empspect"])
def test_a_spectral_mixture_starts_where_gpytorchs_does(start):
    (x, y), states = gps.data(200, dtype=torch.float32), []
    for k in (tk, stock):
        torch.manual_seed(1)
        numpy.random.seed(1)
        kernel = k.SpectralMixtureKernel(3, 2)
        getattr(kernel, start)(x, y)
        states.append(kernel.state_dict())
    torch.testing.assert_close(*states)


def test_a_spectral_mixture_keeps_its_phase_far_from_the_origin():
    kernel, steps = tk.SpectralMixtureKernel(2, mixture_scales=0.05), torch.arange(300.0) / 4
    assert (kernel(2**21 + steps).to_dense() - kernel(steps).to_dense()).abs().max() < 1e-6


@pytest.mark.parametrize("lengthscale", [0.002, 0.05])
def test_tiles_beyond_a_compact_support_are_skipped_and_nothing_is_lost(lengthscale):
    kernel, x, v = tk.PiecewisePolynomialKernel(lengthscale=lengthscale), torch.rand(4000, 2), torch.randn(4000)
    matrix = kernel(x).evaluate_kernel()
    assert matrix.density() < 0.25
    assert relative_error(matrix @ v, matrix.to_dense().double() @ v.double()) < 1e-6


@pytest.mark.parametrize("tasks", [3, 300])
def test_tasks_and_categories_in_a_large_product(tasks):
    x = torch.cat([torch.rand(9000, 1), torch.randint(tasks, (9000, 1))], 1)
    v, index = torch.randn(9000, 2), tk.IndexKernel(tasks, active_dims=[1])
    kernel = tk.MaternKernel(active_dims=[0]) * index + tk.CategoricalKernel(active_dims=[1])
    same, task = x[:200, 1:] == x[:, 1], x[:, 1].long()
    expected = stock.MaternKernel()(x[:200, :1], x[:, :1]).to_dense() * index._eval_covar_matrix()[task[:200]][:, task]
    expected += torch.where(same, 1, math.exp(-1 / math.log(2)))
    assert relative_error((kernel(x) @ v)[:200], expected.double() @ v.double()) < 1e-5


def test_an_index_kernel_with_a_matrix_of_its_own():
    class Own(tk.IndexKernel):
        def _eval_covar_matrix(self):
            return super()._eval_covar_matrix() ** 2

    kernel, tasks = Own(3), torch.tensor([2, 0, 1, 2])
    assert torch.allclose(kernel(tasks).to_dense(), kernel._eval_covar_matrix()[tasks][:, tasks])


def test_botorchs_categorical_kernel_exchanges_state_and_fuses():
    processes.run("""
        import gps, torch, torchkernels as tk
        from botorch.models.kernels import CategoricalKernel
        from torchkernels.testing import relative_error
        theirs, ours = CategoricalKernel(ard_num_dims=3).double(), tk.CategoricalKernel(3).double()
        theirs.raw_lengthscale.data.normal_()
        ours.load_state_dict(theirs.state_dict())
        x = torch.randint(3, (300, 3)).double()
        found = [kernel(x).to_dense() for kernel in (ours, theirs)]
        assert relative_error(*found) < 1e-12
        assert relative_error(gps.gradient(found[0].sum(), ours), gps.gradient(found[1].sum(), theirs)) < 1e-10
        assert (tk.RBFKernel() * theirs)(x).evaluate_kernel().formula.fusable
    """)


def test_all_names_of_one_place_coincide():
    kernel = tk.SphericalKernel(tk.GammaExponentialKernel(gamma=0.1))
    x = torch.tensor([[180, 12], [-10, -40], [0, 90], [5, -90]])
    y = torch.tensor([[-180, 12], [350, -40], [77, 90], [-120, -90]])
    assert (kernel(x, y, diag=True) == 1).all()


@pytest.mark.parametrize("nu", [0.5, 1.2])
def test_places_a_few_metres_apart_keep_their_distance_in_float32(nu):
    x = torch.tensor([13.4, 52.5]) + 1e-3 * torch.rand(400, 2)
    found = tk.SphericalKernel(tk.MaternKernel(nu, lengthscale=0.02), 6371)(x).to_dense()
    assert found.dtype == torch.float32
    assert (found - matern(6371 * chord(x.double()[:, None], x.double()) / 0.02, nu)).abs().max() < 1e-5


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
def test_a_model_on_the_globe_equals_one_on_its_chords(solver):
    x = (2 * torch.rand(520, 2).double() - 1) * torch.tensor([180, 90])
    east, north = x.deg2rad().unbind(-1)
    places = torch.stack([north.cos() * east.cos(), north.cos() * east.sin(), north.sin()], -1)
    y = (3 * places[20:]).sin().sum(-1)
    ours = gps.ExactGP(x[20:], y, tk.ScaleKernel(tk.SphericalKernel(tk.MaternKernel()))).double()
    theirs = gps.ExactGP(places[20:], y, stock.ScaleKernel(stock.MaternKernel())).double()
    with solver():
        loss, moments = gps.loss(ours), gps.predict(ours, x[:20])
    assert abs(loss - gps.loss(theirs)) < 5e-3
    assert max(map(relative_error, moments, gps.predict(theirs, places[:20]))) < 2e-3


def test_priors_count_in_the_loss():
    prior = gpytorch.priors.GammaPrior(2.0, 3.0)
    x, y = gps.data(20, 1, torch.float32)
    plain, informed = (tk.SpectralMixtureKernel(2, mixture_means_prior=given) for given in (None, prior))
    difference = gps.loss(gps.ExactGP(x, y, plain)) - gps.loss(gps.ExactGP(x, y, informed))
    assert (20 * difference).item() == pytest.approx(prior.log_prob(informed.mixture_means).sum().item(), rel=1e-4)


@pytest.mark.parametrize(("points", "parameters"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_an_anchor_keeps_the_digits_of_the_result(points, parameters):
    kernel, x = tk.AnchoredKernel(tk.PowerKernel(), anchor=100.3), torch.arange(5, dtype=points)
    kernel.base_kernel.to(parameters)
    kernel.base_kernel.lengthscale = kernel.base_kernel.gamma = 1
    expected = 100.3 - torch.maximum(x[:, None], x).to(parameters)
    torch.testing.assert_close(kernel(x).to_dense(), expected, rtol=30 * torch.finfo(parameters).eps, atol=0)


@pytest.mark.parametrize("make", [tk.RBFKernel, tk.RQKernel])
def test_the_diagonal_at_the_largest_finite_points(make):
    assert make()(torch.full((2, 4), 3e38), diag=True).tolist() == [1, 1]


def test_each_dimension_of_a_batch_is_judged_alone():
    x = torch.rand(6, 3, dtype=torch.float64)
    kernel = tk.CosineKernel(active_dims=[0, 2], period_length=1).double()
    columns = x[:, ::2].mT.unsqueeze(-1)
    expected = ((torch.pi * (columns - columns.mT)).cos() + torch.eye(6)).logdet()
    torch.testing.assert_close(kernel(x, last_dim_is_batch=True).add_jitter(1).logdet(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tk.RBFKernelGrad(active_dims=[0]) + tk.RBFKernelGrad(active_dims=[1]),
        lambda: tk.MultitaskKernel(tk.RBFKernelGrad(active_dims=[0]), 1),
        lambda: tk.InducingPointKernel(tk.RBFKernelGrad(active_dims=[0]), torch.rand(2, 2), GaussianLikelihood()),
        lambda: tk.SphericalKernel(tk.MultitaskKernel(tk.RBFKernel(), 2)),
    ],
)
def test_a_lazy_matrix_counts_the_outputs_of_its_parts(make):
    matrix = make().eval()(torch.rand(5, 2))
    assert matrix.shape == matrix.to_dense().shape == (10, 10)

"""Inputs on which other libraries go wrong."""

import math
import random
from copy import deepcopy

import gps
import gpytorch
import pytest
import torch
from catalogue import BACKENDS, CASES, device_of
from gpytorch import kernels as stock

import torchkernels as tk
from torchkernels.backends import spatial
from torchkernels.testing import TOLERANCES, relative_error

STATIONARY = [name for name, case in CASES.items() if case.make(3).is_stationary]


@pytest.fixture(params=BACKENDS)
def on(request):
    """Forces a backend, and gives the device that it runs on."""
    with tk.settings.backend(request.param):
        yield device_of(request.param)


def reference(name, kernel, x1, x2):
    return CASES[name].reference(deepcopy(kernel).double(), x1.double().unsqueeze(-2), x2.double().unsqueeze(-3))


def compare_product(name, kernel, x1, x2, columns=3):
    """The product, and its gradients in the parameters and the points."""
    values, gradients = TOLERANCES[x1.dtype]
    wide, symmetric = deepcopy(kernel).double(), x1 is x2
    x1, wide_x1 = x1.detach().requires_grad_(), x1.detach().double().requires_grad_()
    v = torch.randn(x2.shape[-2], columns).to(x1)
    actual = kernel(x1, x1 if symmetric else x2) @ v
    expected = (
        CASES[name].reference(wide, wide_x1.unsqueeze(-2), (wide_x1 if symmetric else x2.double()).unsqueeze(-3))
        @ v.double()
    )
    assert relative_error(actual, expected) < values
    weights = torch.randn_like(actual)
    ours = torch.autograd.grad(actual, [x1, *kernel.parameters()], weights)
    theirs = torch.autograd.grad(expected, [wide_x1, *wide.parameters()], weights.double())
    assert relative_error(ours[0], theirs[0]) < gradients
    assert relative_error(*[torch.cat([part.flatten() for part in side[1:]]) for side in (ours, theirs)]) < gradients


def test_spread_out_data(on):
    x = torch.cat([0.25 * torch.arange(50), 10_000 + 0.25 * torch.arange(50)]).to(on)[:, None]
    kernel = tk.RBFKernel(lengthscale=1).to(on)
    assert (kernel(x).to_dense() - reference("RBF", kernel, x, x)).abs().max() < 1e-5
    model = gps.ExactGP(x, x[:, 0].sin(), kernel).to(on)
    model.likelihood.noise = 0.01
    assert gps.loss(model) < 0
    assert relative_error(gps.predict(model, x + 0.125)[0], (x[:, 0] + 0.125).sin()) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["RBF", "Matern-1/2", "Mahalanobis"])
@pytest.mark.parametrize("distance", [30.0, 1e4])
def test_far_clusters_in_several_dimensions(name, distance, dtype, on, tensor_cores):
    x = torch.randn(150, 6, dtype=dtype, device=on) / 3
    x[::2] += distance
    if name == "Mahalanobis" and distance > 1e3 and dtype == torch.float64:
        x[::2] -= distance * 0.95  # A full metric maps each point before subtracting: see docs/accuracy.md.
    compare_product(name, CASES[name].make(6).to(on, dtype), x, x)


@pytest.mark.parametrize(
    "name", ["RBF", "Matern-5/2", "Periodic", "Mahalanobis", "Wavelet", "GaussianSpectral", "Laplacian"]
)
def test_a_large_offset_changes_nothing(name, on):
    steps = torch.arange(100.0, device=on)[:, None].expand(-1, 2) / 4
    kernel = CASES[name].make(2).to(on)
    assert (kernel(2**21 + steps).to_dense() - kernel(steps).to_dense()).abs().max() < 1e-6


def test_timestamps(on):
    kernel, steps = tk.RBFKernel(lengthscale=300).to(on), torch.arange(100, device=on)
    assert torch.equal(kernel((1.7e9 + 128 * steps).float()).to_dense(), kernel(128.0 * steps).to_dense())
    assert (kernel(1_700_000_001 + 77 * steps).to_dense() - kernel(77.0 * steps).to_dense()).abs().max() < 1e-6


@pytest.mark.parametrize("name", ["RBF", "Polynomial", "Linear", "Mahalanobis", "Matern-learnt"])
def test_autocast_and_tf32_change_nothing(name, on):
    kernel, x, v = CASES[name].make(3).to(on), 5 * torch.rand(100, 3, device=on), torch.randn(100, 4, device=on)

    def results():
        product = kernel(x) @ v
        return kernel(x).to_dense(), product, gps.gradient(product.square().sum(), kernel)

    expected = results()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(on, torch.bfloat16):
            actual = results()
    finally:
        torch.set_float32_matmul_precision("highest")
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == torch.float32
        assert relative_error(a, b) < 2e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_features_are_computed_in_float32(dtype, on):
    kernel, x = tk.MaternKernel().to(on), torch.randn(50, 4, device=on).to(dtype)
    assert torch.equal(kernel(x).to_dense(), kernel(x.float()).to_dense())


def test_mixed_dtypes_promote_or_name_the_argument():
    kernel, x = tk.ScaleKernel(tk.RBFKernel()), torch.randn(5, 2)
    assert kernel(x, x.double()).to_dense().dtype == kernel(x.double()).dtype == torch.float64
    with pytest.raises(TypeError, match=r"right-hand side is torch\.float64.*torch\.float32"):
        kernel(x) @ torch.ones(5).double()
    with pytest.raises(ValueError, match="x1 has 2 dimensions and x2 has 3"):
        kernel(x, torch.randn(4, 3))
    with pytest.raises(ValueError, match="x2 on meta"):
        kernel(x, x.to("meta"))
    with pytest.raises(ValueError, match="active_dims"):
        tk.RBFKernel(active_dims=[2])(x)


@pytest.mark.parametrize(
    "make", [tk.ExponentialKernel, lambda **o: tk.GammaExponentialKernel(gamma=0.1, **o), tk.RBFKernel]
)
@pytest.mark.parametrize("num_dims", [10, 20])
def test_coincident_points_give_exactly_one(make, num_dims, on, tensor_cores):
    x = torch.randn(100, num_dims, device=on).repeat(2, 1).requires_grad_()
    matrix = make(ard_num_dims=num_dims, lengthscale=0.1).to(on)(x).to_dense()
    assert (matrix.diagonal() == 1).all()
    assert (matrix.diagonal(100) == 1).all()


@pytest.mark.parametrize("name", STATIONARY)
def test_coincident_points_add_nothing_to_gradients(name):
    kernel, x = CASES[name].make(2), torch.tensor([[0.3, 0.7], [0.3, 0.7]], requires_grad=True)
    x_slope, *parameter_slopes = torch.autograd.grad(
        kernel(x).to_dense().sum(), [x, *kernel.parameters()], materialize_grads=True
    )
    assert x_slope.abs().max() < 1e-6
    for (parameter, _), slope in zip(kernel.named_parameters(), parameter_slopes, strict=True):
        assert "amplitude" in parameter or slope.abs().max() < 1e-6


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    "name",
    ["RBF", "Matern-5/2", "Matern-0.8", "GammaRational", "RBF-Linf", "Wave", "Periodic", "Sigmoid", "Wavelet-hat"],
)
def test_points_that_are_not_finite_spoil_their_own_rows_only(name, bad, on, tensor_cores):
    kernel, x, y = CASES[name].make(5).to(on), torch.randn(70, 5, device=on), torch.randn(80, 5, device=on)
    v = torch.randn(80, 2, device=on)
    clean = kernel(x, y) @ v
    x[0, 1] = bad
    result = kernel(x, y) @ v
    assert relative_error(result[1:], clean[1:]) < 1e-5
    if math.isnan(bad):
        assert result[0].isnan().all()
        assert kernel(x, diag=True)[0].isnan()
    elif name != "Sigmoid":
        assert (result[0].isnan() | (result[0].abs() < 1e-30)).all()


def test_columns_of_very_different_size_keep_their_accuracy(on):
    kernel, x = CASES["Matern-5/2"].make(3).to(on), torch.randn(130, 3, device=on)
    v = torch.randn(130, 5, device=on) * torch.tensor([1e-25, 1e-8, 1, 1e8, 1e25], device=on)
    for actual, expected in zip(
        (kernel(x) @ v).mT, (reference("Matern-5/2", kernel, x, x) @ v.double()).mT, strict=True
    ):
        assert relative_error(actual, expected) < 1e-5


def test_far_tails_and_huge_values_keep_their_accuracy(on, tensor_cores):
    x = torch.randn(90, 6, device=on) / 3
    compare_product("Matern-5/2", CASES["Matern-5/2"].make(6).to(on), x, x[:70] + 7)
    compare_product("Polynomial", CASES["Polynomial"].make(6).to(on), x * 300, x[:70] * 300)
    largest = tk.ExponentiatedKernel().to(on)(torch.tensor([88.5], device=on), torch.ones(1, device=on))
    assert (largest @ torch.ones(1, 2, device=on))[0, 0].item() == pytest.approx(math.exp(88.5), rel=2e-5)


@pytest.mark.parametrize("lengthscale", [1e-6, 1e6])
@pytest.mark.parametrize("name", ["RBF", "Matern-5/2", "Matern-0.8", "RQ", "Laplacian"])
def test_extreme_lengthscales(name, lengthscale, on, tensor_cores):
    kernel, x = CASES[name].make(5).to(on), torch.randn(80, 5, device=on)
    kernel.lengthscale = lengthscale
    assert (kernel(x).to_dense() - reference(name, kernel, x, x)).abs().max() < 1e-5
    compare_product(name, kernel, x * lengthscale / 2, x[:70] * lengthscale / 3)


@pytest.mark.parametrize("scale", [1e-24, 1e-3, 1e3, 1e24])
def test_a_shared_lengthscale_at_any_scale_of_the_data(scale, on):
    x = torch.randn(80, 6, device=on) * scale / 2
    kernel = tk.RBFKernel(lengthscale=scale).to(on)
    scaled = x.double() / kernel.lengthscale.double()
    assert (kernel(x).to_dense() - (-torch.cdist(scaled, scaled).square() / 2).exp()).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "numba") for name in ("Matern-5/2", "Polynomial", "Composite", "Wavelet-lopsided")), ("RBF", "triton")],
)
def test_gradients_in_the_parameters_from_half_of_the_tiles(name, backend, monkeypatch, tensor_cores):
    monkeypatch.setattr("torchkernels.backends.halves.MIN_PAIRS", {"cpu": 0, "cuda": 0})
    on, d = device_of(backend), 3 if backend == "numba" else 5
    kernel, x = CASES[name].make(d, batch_shape=torch.Size([2])).to(on).double(), torch.randn(301, d).to(on).double()
    left, right = torch.randn(2, 2, 301, 4).to(x)
    expected = CASES[name].reference(kernel, x.unsqueeze(-2), x.unsqueeze(-3))
    with tk.settings.backend(backend):
        actual = gps.gradient((left * (kernel(x) @ right)).sum(), kernel)
    assert relative_error(actual, gps.gradient((left * (expected @ right)).sum(), kernel)) < 1e-10


def test_gradients_survive_a_long_lengthscale(on, tensor_cores):
    kernel, x = CASES["Matern-5/2"].make(5).to(on), torch.randn(80, 5, device=on) * 1e-4
    compare_product("Matern-5/2", kernel, x, x)


@pytest.mark.parametrize("name", ["Matern-5/2", "Composite", "Linear", "Mahalanobis"])
@pytest.mark.parametrize(("n", "m"), [(0, 0), (0, 4), (4, 0), (1, 1), (1, 70), (70, 1)])
def test_few_points(name, n, m, on):
    kernel = CASES[name].make(3).to(on)
    x, y, v = torch.randn(n, 3, device=on), torch.randn(m, 3, device=on), torch.randn(m, 2, device=on)
    expected = reference(name, kernel, x, y)
    assert relative_error(kernel(x, y).to_dense(), expected) < 1e-5
    assert relative_error(kernel(x, y) @ v, expected @ v.double()) < 1e-5
    assert gps.gradient((kernel(x, y) @ v).sum(), kernel).isfinite().all()


def test_all_points_equal(on, tensor_cores):
    x, v = torch.full((100, 6), 0.3, device=on), torch.rand(100, 2, device=on)
    assert relative_error(tk.MaternKernel(0.5).to(on)(x) @ v, v.sum(0).expand(100, 2)) < 1e-6


def test_a_dense_matrix_that_cannot_fit_fails_at_once(device):
    with pytest.raises(MemoryError, match=r"14,901\.2 GiB.*operator @ v"):
        tk.RBFKernel().to(device)(torch.randn(2_000_000, 1, device=device)).to_dense()


def test_a_fused_product_is_as_good_as_a_dense_one_when_the_sum_cancels(on, tensor_cores):
    kernel, x = CASES["Matern-5/2"].make(6).to(on), torch.rand(400, 6, device=on)
    matrix = reference("Matern-5/2", kernel, x, x).detach()
    v = torch.linalg.solve(matrix + 1e-4 * torch.eye(400, device=on), torch.randn(400, 4, device=on).double()).float()
    assert relative_error(kernel(x) @ v, matrix @ v.double()) < 4 * relative_error(
        matrix.float() @ v, matrix @ v.double()
    )


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b, x: (tk.RBFKernel(lengthscale=0.03) * tk.RBFKernel(lengthscale=0.05))(x),
        lambda a, b, x: (a * b)(x),
        lambda a, b, x: (b * a)(x),
        lambda a, b, x: (stock.ScaleKernel(a).initialize(outputscale=1.0) * b)(x),
        lambda a, b, x: a(x) * b(x),
        lambda a, b, x: b(x) * a(x),
    ],
)
def test_products_of_kernels_are_exact_above_800_points(combine):
    x, v = torch.rand(900, 2).double(), torch.randn(900).double()
    ours, theirs = tk.RBFKernel(lengthscale=0.03), stock.RBFKernel().initialize(lengthscale=0.05)
    expected = (-torch.cdist(x, x).square() * (0.03**-2 + 0.05**-2) / 2).exp() @ v
    assert relative_error(combine(ours, theirs, x) @ v, expected) < 1e-5


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize(
    "other", [stock.LinearKernel, stock.ConstantKernel, stock.CosineKernel, lambda: stock.IndexKernel(4)]
)
@pytest.mark.parametrize("ours_first", [True, False])
def test_products_with_other_stock_kernels(other, ours_first):
    x, v = 4 * torch.rand(900, 1).double(), torch.randn(900).double()
    ours, theirs = tk.MaternKernel(lengthscale=0.02).double(), other().double()
    expected = (ours(x).to_dense() * theirs(x).to_dense()) @ v
    assert relative_error((ours * theirs if ours_first else theirs * ours)(x) @ v, expected) < 1e-6


@pytest.mark.parametrize("n", [799, 5001])
def test_every_gradient_reaches_the_fast_path(n, device):
    x = torch.randn(n, 2, device=device)
    compare_product("Composite", CASES["Composite"].make(2).to(device), x[:200], x)
    compare_product("RQ", CASES["RQ"].make(2).to(device), x, x[:200] + 0.1)


@pytest.mark.parametrize(("num_dims", "columns"), [(700, 3), (3, 512), (140, 130)])
def test_wide_problems(num_dims, columns, on, tensor_cores):
    x = torch.randn(70, num_dims, device=on) / num_dims**0.5
    compare_product("RBF", CASES["RBF"].make(num_dims).to(on), x, x, columns)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "num_dims", "columns"), [("RBF", 1, 1), ("Matern-5/2", 2, 3), ("Laplacian", 2, 1), ("RBF", 5, 2)]
)
def test_skipped_tiles_change_nothing(name, num_dims, columns, dtype, backend, monkeypatch, tensor_cores):
    monkeypatch.setattr(spatial, "MIN_SORTED_POINTS", {"cpu": 0, "cuda": 0})
    kernel, x = (
        CASES[name].make(num_dims).to(device_of(backend), dtype),
        torch.rand(701, num_dims).to(device_of(backend), dtype),
    )
    x[:, 0] *= 300
    x[:300, 0] = 5 * x[:300, 0] / 300
    with tk.settings.backend(backend):
        assert kernel(x).evaluate_kernel().density() < 0.7
        compare_product(name, kernel, x, x, columns)
        v = torch.ones_like(x[:, :1])
        v[3] = math.nan
        assert (kernel(x) @ v).isnan().all()
        x[5] = math.nan
        assert (kernel(x) @ torch.ones_like(v)).isnan().all()


def test_a_difference_of_kernels_is_not_skipped_where_it_happens_to_vanish():
    x, v = 400 * torch.rand(3000, 1).double(), torch.randn(3000).double()
    wide, narrow = tk.RBFKernel(lengthscale=3)(x), tk.RBFKernel(lengthscale=1)(x)
    assert relative_error((wide - narrow) @ v, wide.to_dense() @ v - narrow.to_dense() @ v) < 1e-12


def test_mirrored_tiles(monkeypatch):
    monkeypatch.setattr("torchkernels.backends.cuda.launch.MIN_MIRRORED_POINTS", 0)
    on = device_of("triton")
    kernel, x = CASES["Matern-5/2"].make(3, batch_shape=torch.Size([2])).to(on), torch.randn(601, 3, device=on)
    with tk.settings.backend("triton"):
        compare_product("Matern-5/2", kernel, x, x, columns=1)
        v = torch.randn(601, device=on)
        assert relative_error((kernel(x) @ (v * 1e-28)) * 1e28, kernel(x) @ v) < 1e-6
        faint = tk.AdditiveKernel(*[tk.ScaleKernel(tk.RBFKernel(), outputscale=1e-25) for _ in range(2)]).to(on)
        assert relative_error((faint(x[:300]) @ v[:300]) * 1e25, 2 * tk.RBFKernel().to(on)(x[:300]) @ v[:300]) < 1e-5
        x[0] = math.nan
        assert (kernel(x) @ torch.ones(601, device=on)).isnan().all()


@pytest.mark.parametrize("scale", [0, 1, 1e-300])
def test_mirrored_tiles_in_float64(scale, monkeypatch):
    monkeypatch.setattr("torchkernels.backends.cuda.launch.MIN_MIRRORED_POINTS", 0)
    x, v = torch.randn(2, 300, 2, dtype=torch.float64, device=device_of("triton"))
    # One entry sets the unit of the sums, and no other point feels it.
    x[0], v[0] = 100, 1e8
    expected = (-(x.unsqueeze(1) - x).square().sum(-1) / 2).exp() @ v[:, 0]
    with tk.settings.backend("triton"), torch.no_grad():
        found = tk.RBFKernel().to(x).initialize(lengthscale=1.0)(x) @ (v[:, 0] * scale)
    assert relative_error(found[1:] / scale, expected[1:]) < 1e-14 if scale else not found.any()


@pytest.mark.parametrize("seed", range(24))
def test_random_composites_shapes_and_scales(seed, on):
    choice = random.Random(seed)
    torch.manual_seed(seed)
    dtype, num_dims = choice.choice([torch.float32, torch.float64]), choice.choice([1, 2, 5])
    names = choice.sample([name for name, case in CASES.items() if not case.tabulated], choice.randint(1, 3))
    batches = [(), (), (2,), (3, 1), (1, 2)]
    parts = [CASES[name].make(num_dims, batch_shape=torch.Size(choice.choice(batches))).to(on, dtype) for name in names]
    product, scale, offset = choice.random() < 0.5, choice.choice([0.03, 0.3, 1]), choice.choice([0, 1])

    def strided(rows, columns):
        return torch.randn(*choice.choice(batches), columns, 2 * rows).to(on, dtype).mT[..., ::2, :]

    n, m = choice.choice([1, 17, 65]), choice.choice([2, 33, 70])
    x1, x2, v = (
        strided(n, num_dims).mul_(scale).add_(offset),
        strided(m, num_dims).mul_(scale).add_(offset),
        strided(m, choice.choice([1, 7])),
    )
    kernel, leaves = (
        (tk.ProductKernel if product else tk.AdditiveKernel)(*parts),
        [tensor.requires_grad_() for tensor in (x1, x2, v)],
    )
    matrices = [reference(name, part, x1, x2) for name, part in zip(names, parts, strict=True)]
    actual, expected = kernel(x1, x2) @ v, (math.prod(matrices) if product else sum(matrices)) @ v.double()
    assert relative_error(actual, expected) < TOLERANCES[dtype][0]
    weights = torch.randn_like(actual)
    for slopes in zip(
        torch.autograd.grad(actual, leaves, weights),
        torch.autograd.grad(expected, leaves, weights.double()),
        strict=True,
    ):
        assert relative_error(*slopes) < TOLERANCES[dtype][1]


def test_other_devices_run_on_blocked_torch():
    x = torch.empty(3000, 4, device="meta")
    assert (tk.MaternKernel().to("meta")(x) @ x).shape == (3000, 4)


def test_a_named_backend_that_cannot_run_says_why():
    x = torch.empty(5, 2, device="meta")
    with tk.settings.backend("numba"), pytest.raises(RuntimeError, match="needs tensors on the CPU"):
        tk.RBFKernel().to("meta")(x).to_dense()
    with pytest.raises(ValueError, match="backend must be one of"):
        tk.settings.backend("keops")


def test_rows_and_entries_need_no_pass_over_the_matrix():
    x, rows, columns = torch.randn(1_000_000, 2), torch.tensor([5, 999_999]), torch.tensor([7, 3])
    kernel = CASES["RBF"].make(2)
    with gpytorch.settings.debug(False):
        assert relative_error(kernel(x)[rows, columns], reference("RBF", kernel, x[rows], x[columns]).diagonal()) < 1e-6
        assert relative_error(kernel(x)[8], reference("RBF", kernel, x[8:9], x)[0]) < 1e-6
        assert relative_error(kernel(x)[-1], reference("RBF", kernel, x[-1:], x)[0]) < 1e-6

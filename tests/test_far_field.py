"""Products and gradients through grids and skipped tiles, against plain torch in float64."""

import math

import gps
import gpytorch
import pytest
import torch
from catalogue import BACKENDS, device_of
from test_overhead import counted

import torchkernels as tk
from torchkernels.backends import layouts, spatial
from torchkernels.backends.compiled import CompilerFailure
from torchkernels.backends.far_field import planning, walk
from torchkernels.testing import relative_error

CONTRACT = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-12, 1e-10)}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(spatial, "MIN_SORTED_POINTS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(planning, "SET_UP_COST", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(planning, "POINT_COSTS", (0, 0, 0))
    monkeypatch.setattr(planning, "MAX_DENSITY", 0.99)
    monkeypatch.setattr(walk, "_TEST_COST", 0)


class Hat(tk.DistanceKernel):
    def formula(self, r):
        return (1 - r).clamp_min(0) ** 2


class Steps(tk.DistanceKernel):
    def formula(self, r):
        return torch.exp(-r) * torch.where(r < 1.7, 1.0, 0.999)


class Ring(tk.DistanceKernel):
    def formula(self, r):
        return 1 / (1 + r**2) + torch.exp(-(((r - 0.37) / 1e-4) ** 2))


class Nugget(tk.DistanceKernel):
    def formula(self, r):
        return torch.exp(-(r**2)) + torch.exp(-r * 1e9)


def matern(lengthscale, nu=2.5, **options):
    return tk.ScaleKernel(tk.MaternKernel(nu, lengthscale=lengthscale, **options))


def clusters(n, d):
    return torch.rand(7, d)[torch.randint(7, (n,))] + torch.randn(n, d) * 10 ** (-1 - 6 * torch.rand(n, 1))


def check(kernel, x, y=None, density=0.9, columns=2, rows=300):
    """The cotangent lies in a few rows, which keeps the reference short."""
    kernel = kernel.to(x.device, x.dtype)
    points = [side.clone().requires_grad_() for side in ([x] if y is None else [x, y])]
    matrix = kernel(*points).evaluate_kernel()
    v = torch.randn(matrix.shape[-1], columns).to(x).requires_grad_()
    chosen = torch.randperm(len(x))[:rows]
    weights = torch.randn(len(chosen), columns).to(x)
    inputs = [v, *points, matrix.parameters]
    product = (matrix @ v)[..., chosen, :]
    found = torch.autograd.grad((product * weights).sum(), inputs, retain_graph=True)
    assert matrix.density() < density
    tangents = matrix.tangents(v[:, 0])[..., chosen, :]
    with tk.settings.backend("torch"):
        block = matrix[..., chosen, :].double()
        exact = block @ v.double()
        expected = torch.autograd.grad((exact * weights).sum(), inputs)
        exact_tangents = block.tangents(v[:, 0].double())
    assert relative_error(product, exact) < CONTRACT[x.dtype][0]
    assert max(map(relative_error, [tangents, *found], [exact_tangents, *expected])) < CONTRACT[x.dtype][1]


PLANE = {
    "Matérn-1/2": lambda: matern(0.3, 0.5),
    "Matérn of a learnt order": lambda: matern(0.3, 0.8, learn_nu=True),
    "unequal lengthscales": lambda: matern(torch.tensor([0.2, 5.0]), ard_num_dims=2),
    "a lengthscale far beyond the data": lambda: matern(300.0),
    "not stationary": lambda: matern(0.5) * tk.LinearKernel(offset=0.0),
    "anchored": lambda: tk.AnchoredKernel(tk.PowerKernel()),
    "a jump": lambda: Steps(lengthscale=0.5),
    "compact support": lambda: Hat(lengthscale=0.6),
    "the largest difference": lambda: tk.ExponentialKernel(norm=math.inf),
    "the sum of differences": lambda: tk.LaplacianKernel(),
}


@pytest.mark.parametrize("name", PLANE)
def test_formulas_in_the_plane(name):
    check(PLANE[name](), torch.rand(6001, 2) - 0.5)


LINE = {
    "RQ": lambda: tk.RQKernel(lengthscale=0.002),
    "times periodic": lambda: matern(0.05, 1.5) * tk.PeriodicKernel(period_length=0.013, lengthscale=1.0),
    "damped oscillation": lambda: tk.GaussianSpectralKernel(frequency=40.0, bandwidth=3.0),
    "oscillation": lambda: tk.WaveKernel(lengthscale=0.02),
    "a faint, fast oscillation": lambda: (
        matern(0.1) + tk.ScaleKernel(tk.WaveKernel(lengthscale=0.004), outputscale=1e-4)
    ),
    "a nugget": lambda: Nugget(),
    "a batch": lambda: matern(torch.tensor([0.003, 0.3]).view(2, 1, 1), batch_shape=torch.Size([2])),
}


@pytest.mark.parametrize("name", LINE)
def test_formulas_on_a_line(name):
    check(LINE[name](), torch.rand(6001, 1))


POINTS = {
    "clusters": lambda: clusters(6001, 2),
    "duplicates": lambda: torch.rand(40, 2)[torch.randint(40, (6001,))],
    "a lattice": lambda: torch.cartesian_prod(*[torch.linspace(0, 1, 80)] * 2),
    "an axis without extent": lambda: torch.rand(6001, 2) * torch.tensor([1, 0]),
    "an offset that leaves few digits": lambda: torch.rand(6001, 2) + 1000,
    "an outlier": lambda: torch.cat([torch.rand(6001, 2), torch.full((1, 2), 1e12)]),
}


@pytest.mark.parametrize("name", POINTS)
def test_points(name):
    check(matern(0.3, 0.5), POINTS[name]())


@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize(("n", "d"), [(3001, 1), (12001, 2)])
def test_float64(n, d, offset):
    check(matern(0.5, 1.5), torch.rand(n, d, dtype=torch.float64) + offset, rows=100)


def test_the_cube():
    check(matern(2.0), torch.rand(20001, 3), rows=100)


@pytest.mark.parametrize(("n", "m"), [(3000, 7001), (7001, 700)])
def test_cross_covariances(n, m):
    check(matern(0.3, 0.5), torch.rand(n, 2) * 0.6, torch.rand(m, 2) + 0.3, columns=1)


def test_sums_over_many_axes():
    kernel = tk.ScaleKernel(tk.AdditiveKernel(*[matern(0.3, active_dims=[axis]) for axis in range(5)]))
    check(kernel, torch.rand(3001, 5), density=0.1)


def test_an_outlier_does_not_swamp_the_other_rows():
    x, v = torch.rand(3001, 1), torch.randn(3001)
    x[0], v[0] = 300, 0
    matrix = tk.PolynomialKernel(power=3)(x).evaluate_kernel()
    errors = (matrix @ v - (exact := matrix.double().to_dense() @ v.double())).abs()
    assert errors[1:].max() < 1e-5 * exact[1:].abs().max()


def test_the_same_bits_on_any_number_of_threads():
    x, v, threads, products = torch.rand(20001, 2), torch.randn(20001, 3), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            products.append(torch.cat([matern(0.5)(x) @ v, matern(0.5)(x) @ v[:, :1]], 1))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*products)


def test_a_formula_that_is_undefined_in_the_corners_of_boxes():
    class Arc(tk.DistanceKernel):
        def formula(self, r):
            return torch.exp(-(r**2)) * (4.01 - r**2).sqrt()

    x = torch.randn(6001, 2)
    check(Arc(), x / x.norm(dim=1, keepdim=True) * torch.rand(6001, 1) ** 0.1)


def test_a_narrow_ring_is_not_missed():
    x, v = torch.rand(6001, 2, dtype=torch.float64), torch.randn(6001, dtype=torch.float64)
    matrix = Ring().double()(x).evaluate_kernel()
    assert relative_error((matrix @ v)[:300], matrix[:300].to_dense() @ v) < 1e-12


@pytest.mark.parametrize("make", [lambda: Hat(lengthscale=0.01), lambda: tk.WaveletKernel(lengthscale=0.002)])
def test_envelopes_skip_on_many_axes(make):
    check(make(), torch.rand(3001, 4) * torch.tensor([1, 0.01, 0.01, 0.01]), density=0.2)


def test_a_decaying_formula_may_have_a_negative_parameter():
    class Logarithmic(tk.DistanceKernel):
        rate = tk.Hyperparameter(constraint=tk.Unconstrained())
        decays = True

        def formula(self, r, rate):
            return torch.exp(-r * torch.exp(rate))

    check(Logarithmic(rate=-4.0), torch.rand(2001, 1) * 500)


def test_the_approximation_is_symmetric():
    x, v = torch.rand(12001, 2, dtype=torch.float64), torch.randn(12001, 4, dtype=torch.float64)
    matrix = matern(0.3, 0.5)(x).evaluate_kernel()
    # In float64 arithmetic with float32's tolerance, any asymmetry of the approximation would stand out.
    engine = matrix._engine(matrix._flat())
    coarse = layouts.arranged(engine.backend, None, torch.float32, engine.tiles)
    gram = v.mT @ coarse.matmul(v[None])[0]
    assert relative_error(gram, gram.mT) < 1e-13 < relative_error(gram, v.mT @ (matrix @ v))


def test_nan():
    x, v = torch.rand(3001, 1), torch.ones(3001, 2)
    v[3, 0] = math.nan
    assert (matern(0.3)(x) @ v).isnan().sum(0).tolist() == [3001, 0]
    x[5] = math.nan
    assert (matern(0.3)(x) @ v).isnan().all()


@pytest.mark.parametrize("noise", [1e-4, 1e-6])
def test_solves_at_little_noise(noise):
    x, test_x = torch.rand(4000, 2), torch.rand(2000, 2)
    y, kernel = (6 * x).sin().prod(1) + noise**0.5 * torch.randn(4000), matern(0.5, 1.5)
    with gpytorch.settings.min_fixed_noise(0):
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(y, noise))
    with gps.iterative(), gpytorch.settings.skip_posterior_variances():
        mean, _ = gps.predict(gps.ExactGP(x, y, kernel, likelihood), test_x)
    with torch.no_grad():
        assert kernel(x).evaluate_kernel().density() < 0.5
        matrix, cross = kernel(x.double()).to_dense(), kernel(test_x.double(), x.double()).to_dense()
    matrix.diagonal().add_(noise)
    assert (
        relative_error(mean, cross @ torch.cholesky_solve(y[:, None].double(), torch.linalg.cholesky(matrix))[:, 0])
        < 1e-3
    )


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name == "triton"])
def test_triton(backend):
    with tk.settings.backend(backend):
        check(matern(0.3, 1.5), torch.rand(700, 1, device=device_of(backend)))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    monkeypatch.setitem(walk._FIRST_HEIGHTS, "cpu", walk._FIRST_HEIGHTS["cuda"])
    monkeypatch.setitem(planning.SET_UP_COST, "cpu", math.inf)


@pytest.mark.parametrize(("d", "m", "lengthscale"), [(2, 0, 0.004), (3, 2500, 0.004)])
def test_slabs_skip_as_much_as_halved_boxes(d, m, lengthscale, request, monkeypatch):
    monkeypatch.setitem(planning.SET_UP_COST, "cpu", math.inf)
    kernel, points = matern(lengthscale), [torch.rand(n, d) for n in (4001, m) if n]
    halved = kernel(*points).evaluate_kernel().density()
    request.getfixturevalue("as_on_a_gpu")
    check(kernel, *points, density=1.2 * halved)


def test_the_operations_and_reads_of_a_first_product(as_on_a_gpu):
    kernel, x = tk.MaternKernel(lengthscale=0.005).requires_grad_(False), torch.rand(20000, 2)
    kernel(x) @ x
    operations, reads = counted(lambda: kernel(x) @ x)
    assert 0 < operations <= 330 and 0 < reads <= 10


def test_blocked_torch_takes_over_the_plan(monkeypatch):
    def fail(variant):
        raise CompilerFailure("no compiler")

    monkeypatch.setattr("torchkernels.backends.cpu.launch.compiled", fail)
    monkeypatch.setattr("torchkernels.backends.compiled._warned", {"numba"})
    check(matern(0.3, 1.5), torch.rand(1500, 1))


@pytest.mark.parametrize(("n", "leaf"), [(1, 64), (64, 64), (1000, 64), (1025, 16)])
def test_the_tree(n, leaf):
    points = torch.rand(n, 3)
    tree = spatial.Tree(points, leaf=leaf)
    assert tree.order.sort().values.tolist() == list(range(n))
    for height in range(tree.height + 1):
        corners = [torch.stack(points[group].aminmax(dim=0)) for group in tree.groups(height)]
        assert torch.equal(tree.corners[..., tree.boxes(height)], torch.stack(corners, -1).double())
        # Boxes that did not overlap would fill at most the unit cube.
        assert sum(box.diff(dim=0).prod() for box in corners) <= 1

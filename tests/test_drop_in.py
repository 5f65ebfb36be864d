"""Programs that were written for GPyTorch's kernels, with only the import changed."""

import io
import warnings

import gps
import gpytorch
import numpy
import pytest
import torch
from catalogue import BACKENDS, device_of
from gpytorch import kernels as stock
from gpytorch import settings

import torchkernels as tk
from torchkernels.backends.cpu.launch import NumbaTiles
from torchkernels.backends.interface import LowRank, Stored
from torchkernels.operators.kernel import KernelOperator
from torchkernels.testing import relative_error

NAMESAKES = ["RBFKernel", "MaternKernel", "RQKernel", "PeriodicKernel"]


def manhattan(self, a, b, diag=False, **_):
    return (a - b).abs().sum(-1) if diag else torch.cdist(a, b, p=1).clone()


def assert_alike(make, x):
    theirs, ours = (make(k).double() for k in (stock, tk))
    results = []
    for kernel in (ours, theirs):
        matrix = kernel(x).to_dense()
        results.append([matrix, kernel(x, x[:5]).to_dense(), kernel(x, diag=True), gps.gradient(matrix.sum(), kernel)])
    assert max(map(relative_error, *results)) < 1e-7


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", NAMESAKES)
def test_a_subclass_overrides_the_distance(name, scaled):
    def make(k):
        # GPyTorch's periodic kernel asks for a distance along each axis.
        stretched = lambda self, a, b, **options: stock.Kernel.covar_dist(self, 2 * a, 2 * b, **options)  # noqa: E731
        own = type("Own", (getattr(k, name),), {"covar_dist": stretched if name == "PeriodicKernel" else manhattan})
        return k.ScaleKernel(own(ard_num_dims=2)) if scaled else own(ard_num_dims=2)

    assert_alike(make, gps.data(12)[0])


def test_a_distance_overridden_where_gpytorch_has_no_namesake():
    x = gps.data(12)[0]
    for base, arguments in ((tk.MaternKernel, [0.3]), (tk.CauchyKernel, [])):
        own = type("Own", (base,), {"covar_dist": manhattan})(*arguments)
        assert relative_error(own(x).to_dense(), base(*arguments, norm=1)(x).to_dense()) < 1e-9
    with pytest.raises(TypeError, match="covar_dist"):
        type("Own", (tk.mlkernels.ExponentialKernel,), {"covar_dist": manhattan})()(x).to_dense()


def in_place(matrix):
    matrix = matrix * 1
    matrix.mul_(2)
    matrix[..., 0] = 3
    matrix += 1
    return matrix


USES = {
    "power": lambda k: k**2 + k.pow(3),
    "functions": lambda k: torch.exp(-k) * k.sqrt() + (2 * k).log1p(),
    "scalars": lambda k: (1 - k) / 2 + 1 / (k + 1) - 0.5,
    "where": lambda k: torch.where(k > 0.8, k, torch.zeros_like(k)),
    "tensors": lambda k: torch.ones(k.shape, dtype=k.dtype) * k + k * torch.full(k.shape[-1:], 2.0),
    "itself": lambda k: k * k + k,
    "stacked": lambda k: torch.stack([k, 2 * k]).sum(0),
    "reshaped": lambda k: k.unsqueeze(-1).expand(*k.shape, 2).mean(-1).clamp(max=0.9).view(k.size()),
    "in place": in_place,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["RBFKernel", "ScaleKernel"])
def test_a_subclass_treats_forward_as_a_tensor(name, use):
    def make(k):
        class Own(getattr(k, name)):
            def forward(self, a, b, **options):
                return USES[use](super().forward(a, b, **options))

        return Own(k.RQKernel()) if name == "ScaleKernel" else Own()

    assert_alike(make, gps.data(12)[0])


def test_a_subclass_that_ignores_diag_and_one_that_replaces_a_parameter():
    def make(k):
        class Own(k.RBFKernel):
            @property
            def lengthscale(self):
                return 2 + self.raw_lengthscale

            def forward(self, a, b, **_):
                return super().forward(a, b) * 2

        return Own()

    assert_alike(make, gps.data(12)[0])


def test_a_subclass_that_warps_and_scales_stays_lazy(monkeypatch):
    class Own(tk.RBFKernel):
        def forward(self, a, b, **options):
            return 2 * super().forward(a.sin(), b.sin(), **options)

    x = torch.rand(900, 2)
    expected = 2 * stock.RBFKernel()(x.sin()) @ x
    monkeypatch.setattr(KernelOperator, "to_dense", lambda _: pytest.fail("a dense matrix"))
    assert relative_error(Own()(x) @ x, expected) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"active_dims": 0},
        {"active_dims": numpy.int64(1)},
        {"active_dims": numpy.array([1, 0])},
        {"active_dims": range(2)},
        {"active_dims": torch.tensor(1)},
        {"ard_num_dims": numpy.int64(2)},
        {"ard_num_dims": torch.tensor(2)},
        {"batch_shape": torch.Size([])},
        {"eps": 1e-6, "dtype": torch.float32, "device": "cpu", "batch_size": 2},
        {"lengthscale_constraint": gpytorch.constraints.Positive()},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", [*NAMESAKES, "LinearKernel"])
def test_ordinary_arguments(name, options):
    assert_alike(lambda k: k.ScaleKernel(getattr(k, name)(**options), dtype=torch.float64), gps.data(12)[0])
    with pytest.raises(TypeError, match="lenghtscale"):
        getattr(tk, name)(**options, lenghtscale=1)


def test_ski_with_a_lengthscale_for_each_axis_of_a_structure_kernel():
    def make(k):
        on_grid = stock.GridInterpolationKernel(k.ScaleKernel(k.RBFKernel(ard_num_dims=2)), 20, grid_bounds=[(0, 1)])
        return stock.AdditiveStructureKernel(on_grid, 2)

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), settings.debug(False):
        x = gps.data(12)[0]
        assert relative_error(*[make(k).double()(x).to_dense() for k in (tk, stock)]) < 1e-7


def test_a_matrix_made_without_gradients_has_none():
    with torch.no_grad():
        matrix = tk.RBFKernel()(torch.rand(5, 2, requires_grad=True))
    assert not matrix.to_dense().requires_grad


def fitted(n, kernel=None):
    model = gps.ExactGP(*gps.data(n, dtype=torch.float32), kernel or tk.ScaleKernel(tk.MaternKernel(lengthscale=0.2)))
    model.likelihood.noise = 0.01
    return model.eval().requires_grad_(False)


class Moments(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        posterior = self.model(x)
        return torch.stack([posterior.mean, posterior.variance])


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("kernel", [None, tk.PeriodicKernel() + tk.MaternKernel(0.8), tk.LinearKernel()], ids=range(3))
def test_a_traced_model_serves_other_points_and_can_be_saved(kernel, solver, warm):
    moments, example, other, file = Moments(fitted(400, kernel)), torch.rand(300, 2), torch.rand(300, 2), io.BytesIO()
    with torch.no_grad(), solver(), settings.fast_pred_var(), settings.trace_mode():
        if warm:
            moments(example)
        torch.jit.save(torch.jit.trace(moments, example, check_trace=False), file)
    file.seek(0)
    traced = torch.jit.load(file)
    for x in (other, other[:70]):
        assert max(map(relative_error, traced(x), moments(x))) < 1e-3


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("n", [100, 1500])
@pytest.mark.parametrize("how", ["vectorised", "forward mode", "jacrev", "jacfwd"])
def test_jacobians_of_predictions(how, n, solver):
    moments, x, jacobian = Moments(fitted(n)), torch.rand(6, 2), torch.autograd.functional.jacobian
    with solver(), tk.settings.backend("numba" if how == "vectorised" else "auto"):
        found = {
            "vectorised": lambda: jacobian(moments, x, vectorize=True),
            "forward mode": lambda: jacobian(moments, x, vectorize=True, strategy="forward-mode"),
            "jacrev": lambda: torch.func.jacrev(moments)(x),
            "jacfwd": lambda: torch.func.jacfwd(moments)(x),
        }[how]()
        assert max(map(relative_error, found, jacobian(moments, x))) < 1e-3


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
def test_a_vectorised_jacobian_of_products_solves_and_losses(solver):
    x, v = torch.rand(300, 2).double(), torch.randn(300, 2).double()

    def results(x, v):
        torch.manual_seed(0)
        matrix = tk.MaternKernel()(x)
        noisy = matrix.add_jitter(0.1)
        quadratic, logdet = noisy.inv_quad_logdet(v, logdet=True)
        return torch.cat([(matrix @ v)[0], matrix.to_dense()[0, 1:3], noisy.solve(v)[0], (quadratic + logdet)[None]])

    with solver():
        found, expected = (
            torch.autograd.functional.jacobian(results, (x, v), vectorize=flag) for flag in (True, False)
        )
    assert max(map(relative_error, found, expected)) < 1e-6


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_penalty_meets_zeros_that_have_no_memory(backend):
    x = torch.rand(70, 2, dtype=torch.float64, device=device_of(backend), requires_grad=True)

    def penalty(matrix):
        (slope,) = torch.autograd.grad((matrix - 0.5).abs().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    with tk.settings.backend(backend):
        found = penalty(tk.RBFKernel(lengthscale=1).to(x)(x).to_dense())
    assert relative_error(found, penalty((-(x[:, None] - x).square().sum(-1) / 2).exp())) < 1e-6


def test_compiled_code_gets_only_operands_that_it_can_read():
    x, v = torch.rand(1, 70, 2), torch.randn(1, 70, 3)
    formula = tk.RBFKernel(ard_num_dims=2)(x).evaluate_kernel().formula
    tiles, freed = NumbaTiles(formula, torch.ones(1, 2), x, x), v.clone()
    freed.untyped_storage().resize_(0)
    assert torch.equal(tiles.matmul(torch._neg_view(v)), -tiles.matmul(v))
    for call in [
        lambda: tiles.matmul(v[:, :9]),
        lambda: tiles.matmul(v.double()),
        lambda: tiles.matmul(v.to("meta")),
        lambda: tiles.matmul(v.to_sparse()),
        lambda: tiles.matmul(freed),
        lambda: tiles.gradient(LowRank(v, v[..., :2]), False),
        lambda: tiles.gradient(Stored(v), False),
        lambda: NumbaTiles(formula, torch.ones(1, 1), x, x),
        lambda: NumbaTiles(formula, torch.ones(1, 2), x, x[..., :1]),
        lambda: NumbaTiles(formula, torch.ones(1, 2).half(), x.half(), x.half()),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=r"should be|no memory|float32 or float64"):
            call()
    with pytest.raises(KeyError, match="right"):
        tiles._row_sums(tiles._variant("matmul"), 3, width=3)

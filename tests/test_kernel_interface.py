"""Parameters, constructors, batches and saving."""

import copy
import inspect
import io
import math
import pickle

import gps
import gpytorch
import pytest
import torch
from catalogue import CASES, OTHER_CASES
from gpytorch import kernels as stock

import torchkernels as tk
from torchkernels import dynaml, mlkernels
from torchkernels.testing import relative_error

NAMESAKES = {
    "RBFKernel": {"ard_num_dims": 3},
    "MaternKernel": {"nu": 1.5, "ard_num_dims": 2, "active_dims": [0, 2]},
    "RQKernel": {"ard_num_dims": 3},
    "PeriodicKernel": {"ard_num_dims": 3},
    "LinearKernel": {"ard_num_dims": 3},
    "PolynomialKernel": {"power": 2},
    "SpectralMixtureKernel": {"num_mixtures": 2, "ard_num_dims": 3},
    **{f"PiecewisePolynomialKernel {q}": {"q": q, "ard_num_dims": 3} for q in range(4)},
    "CosineKernel": {},
    "ConstantKernel": {},
    "IndexKernel": {"num_tasks": 4, "rank": 2},
    "HammingIMQKernel": {"vocab_size": 3},
    "RBFKernelGrad": {"ard_num_dims": 3},
    "Matern52KernelGrad": {"ard_num_dims": 3},
    "PolynomialKernelGrad": {"power": 3},
    "LCMKernel": {"num_tasks": 2, "rank": [1, 2]},
}


def namesakes(name, batch=()):
    """GPyTorch's and ours from the same seed, and two sets of points for them."""
    made, kind, batch_shape = [], name.split()[0], {"batch_shape": torch.Size(batch)}
    for k in (stock, tk):
        torch.manual_seed(0)
        more = {"base_kernels": [k.RBFKernel(**batch_shape), k.RQKernel()]} if kind == "LCMKernel" else batch_shape
        made.append(getattr(k, kind)(**NAMESAKES[name], **more).double())
    domain = {"IndexKernel": OTHER_CASES["Index"], "HammingIMQKernel": OTHER_CASES["HammingIMQ"]}.get(kind)
    domain = domain.domain if domain else {"num_dims": 3, "inputs": lambda x: x / 2}
    # GPyTorch's derivative kernels take their batch from the points.
    shapes = [(*batch, n) for n in (80, 70)] if kind.endswith("Grad") else [(300,), (290,)]
    return *made, *[domain["inputs"](torch.randn(*shape, domain["num_dims"]).double()) for shape in shapes]


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("to_stock", [False, True])
@pytest.mark.parametrize("name", NAMESAKES)
def test_namesakes_exchange_state_with_gpytorch(name, to_stock, batch):
    # GPyTorch's Hamming kernel broadcasts a batch of parameters along the rows.
    theirs, ours, x, y = namesakes(name, () if name == "HammingIMQKernel" else batch)
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    source, target = (ours, theirs) if to_stock else (theirs, ours)
    for raw in source.parameters():
        raw.data.normal_()
    target.load_state_dict(source.state_dict())
    values = [kernel(x, y).to_dense() for kernel in (ours, theirs)]
    assert relative_error(*values) < 1e-12
    assert relative_error(gps.gradient(values[0].sum(), ours), gps.gradient(values[1].sum(), theirs)) < 1e-10


@pytest.mark.parametrize("name", NAMESAKES)
def test_stock_namesakes_store_no_matrix_inside_our_composites(name):
    theirs, _, x, y = namesakes(name)
    matrix = tk.ScaleKernel(theirs, outputscale=2).double()(x, y).evaluate_kernel()
    assert max(tensor.numel() for tensor in matrix.representation()) < 20 * len(x)
    assert relative_error(matrix.to_dense(), 2 * theirs(x, y).to_dense()) < 1e-6


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "RBFKernel",
        "MaternKernel",
        "RQKernel",
        "PeriodicKernel",
        "LinearKernel",
        "CosineKernel",
        "SpectralMixtureKernel",
    ],
)
def test_last_dim_is_batch(name, diag):
    options = {"num_mixtures": 2} if name == "SpectralMixtureKernel" else {}
    theirs, ours = (
        k.ScaleKernel(getattr(k, name)(**options, ard_num_dims=3, batch_shape=torch.Size([2]))).double()
        for k in (stock, tk)
    )
    for raw in theirs.parameters():
        raw.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 7, 3).double()
    expected = theirs(x, last_dim_is_batch=True).to_dense()
    expected = expected.diagonal(dim1=-2, dim2=-1) if diag else expected
    assert relative_error(ours(x, diag=diag, last_dim_is_batch=True).to_dense(), expected) < 1e-7


def test_constructor_applies_values_and_rejects_unknown_keywords():
    assert tk.RBFKernel(lengthscale=2).lengthscale.item() == pytest.approx(2)
    for make in (
        tk.RBFKernel,
        tk.MaternKernel,
        tk.LinearKernel,
        dynaml.SEKernel,
        lambda **o: tk.ScaleKernel(tk.RBFKernel(), **o),
    ):
        with pytest.raises(TypeError, match="lenghtscale"):
            make(lenghtscale=2)


def test_parameters_start_at_one():
    for kernel in (
        tk.GammaRationalKernel(),
        tk.SigmoidKernel(),
        tk.GaussianSpectralKernel(),
        dynaml.SEKernel(),
        mlkernels.LogKernel(),
    ):
        assert [getattr(kernel, name).item() for name in kernel.hyperparameters] == pytest.approx(
            [1] * len(kernel.hyperparameters)
        )
    assert mlkernels.PeriodicKernel().p.item() == pytest.approx(math.pi)
    assert torch.allclose(tk.MahalanobisKernel(3).covariance, torch.eye(3))
    assert tk.LinearKernel().offset is None
    assert tk.PolynomialKernel().variance is None


def test_a_default_gives_way_to_a_constraint():
    assert 1.2 < tk.GammaExponentialKernel(gamma_constraint=gpytorch.constraints.Interval(1.2, 1.8)).gamma < 1.8
    assert tk.CauchyKernel(
        lengthscale_constraint=gpytorch.constraints.Positive(initial_value=3.0)
    ).lengthscale.item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("make", "name", "end"),
    [
        (tk.GammaExponentialKernel, "gamma", 2.0),
        (mlkernels.PowerKernel, "gamma", 1.0),
        (dynaml.TStudentKernel, "degree", 2.0),
        (tk.PolynomialKernel, "offset", 0.0),
        (tk.LinearKernel, "offset", 0.0),
        (mlkernels.SigmoidKernel, "c", 0.0),
    ],
)
def test_a_closed_end_is_legal_and_training_can_leave_it(make, name, end):
    kernel = make(**{name: end})
    assert getattr(kernel, name).item() == end
    assert getattr(kernel, f"raw_{name}").isfinite().all()
    optimiser = torch.optim.Adam(kernel.parameters(), 0.05)
    for _ in range(100):
        optimiser.zero_grad()
        (getattr(kernel, name) - 0.5).square().sum().backward()
        optimiser.step()
    assert getattr(kernel, name).item() == pytest.approx(0.5, abs=0.05)


def test_an_offset_that_left_zero_still_loads_into_gpytorch():
    ours, theirs = tk.PolynomialKernel(offset=0), stock.PolynomialKernel(3)
    for expected in (0.0, 0.25):
        theirs.load_state_dict(ours.state_dict())
        assert theirs.offset.item() == pytest.approx(expected)
        ours.raw_offset.data -= 0.25


def test_an_indefinite_degree_survives_loading():
    kernel = dynaml.TStudentKernel()
    kernel.load_state_dict(dynaml.TStudentKernel(3.0).state_dict())
    assert kernel.degree.item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tk.GammaExponentialKernel(gamma=2.1), r"gamma must be in \(0, 2\]"),
        (lambda: tk.GammaExponentialKernel(gamma=1.5, norm=1), r"gamma must be in \(0, 1\]"),
        (lambda: tk.RBFKernel(lengthscale=0), r"lengthscale must be in \(0, inf\)"),
        (lambda: tk.RBFKernel(lengthscale=math.nan), "lengthscale"),
        (lambda: tk.RBFKernel(lengthscale=[1, 2]), "ard_num_dims"),
        (lambda: tk.SigmoidKernel(offset=-1), r"offset must be in \[0, inf\)"),
        (lambda: tk.MaternKernel(0), "nu must be"),
        (lambda: tk.MaternKernel(math.inf, learn_nu=True), "nu must be"),
        (lambda: tk.CauchyKernel(norm=0.5), "norm must be"),
        (lambda: tk.PolynomialKernel(2.5), "power must be a positive integer"),
        (lambda: tk.MahalanobisKernel(2, [[1, 2], [2, 1]]), "positive definite"),
        (lambda: dynaml.GenericMaternKernel(p=1.5), "p must be"),
    ],
)
def test_values_out_of_range(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_setting_a_parameter_that_a_kernel_lacks_raises():
    with pytest.raises(AttributeError, match="ScaleKernel has no lengthscale"):
        tk.ScaleKernel(tk.RBFKernel()).lengthscale = 2
    with pytest.raises(AttributeError, match="has no offset"):
        tk.LinearKernel().offset = 2


def test_a_rejected_value_changes_nothing():
    kernel = tk.GammaExponentialKernel(gamma=1.5)
    with pytest.raises(ValueError, match="gamma"):
        kernel.gamma = 3
    assert kernel.gamma.item() == pytest.approx(1.5)


def test_setting_a_float64_kernel_keeps_every_digit():
    kernel = tk.RBFKernel().double()
    kernel.lengthscale = 0.1
    assert kernel.lengthscale.item() == pytest.approx(0.1, rel=1e-15)


@pytest.mark.parametrize("make", [tk.RBFKernel, lambda **o: tk.ScaleKernel(tk.PeriodicKernel(**o)) + tk.RQKernel()])
def test_batch_indexing_with_active_dims(make):
    kernel, x = make(batch_shape=torch.Size([2]), active_dims=[0, 2]), torch.randn(5, 3)
    for raw in kernel.parameters():
        raw.data.normal_()
    whole = kernel(x).to_dense()
    assert torch.allclose(kernel[1](x).to_dense(), whole[1])
    assert torch.allclose(kernel.expand_batch(torch.Size([3, 2]))[2, 1](x).to_dense(), whole[1])
    assert (
        relative_error(gps.gradient(kernel(x)[1].to_dense().sum(), kernel), gps.gradient(whole[1].sum(), kernel)) < 1e-6
    )


def test_diagonal_keeps_a_batch_as_large_as_the_input():
    assert tk.RBFKernel(batch_shape=torch.Size([5]))(torch.randn(5, 3), diag=True).shape == (5, 5)


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, stock.ScaleKernel])
def test_ard_mismatch_names_both_sizes(wrap):
    with gpytorch.settings.debug(False), pytest.raises(ValueError, match=r"3 dimensions.*has 1"):
        wrap(tk.RBFKernel(ard_num_dims=3))(torch.randn(5, 1)).to_dense()


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("make", [tk.PeriodicKernel, tk.LinearKernel, tk.GammaRationalKernel, mlkernels.MaternKernel])
def test_models_with_priors_can_be_copied_and_pickled_after_predicting(make, solver):
    priors = {f"{name}_prior": gpytorch.priors.GammaPrior(20.0, 20.0) for name in make.hyperparameters}
    kernel = tk.ScaleKernel(make(**priors), outputscale_prior=gpytorch.priors.GammaPrior(2.0, 2.0))
    kernel.base_kernel.sample_from_prior(next(iter(priors)))
    model, test_x = gps.ExactGP(*gps.data(300), kernel).double(), torch.rand(9, 2).double()
    with solver():
        expected = torch.stack(gps.predict(model, test_x))
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert len(list(twin.named_priors())) == len(priors) + 1
            assert relative_error(torch.stack(gps.predict(twin, test_x)), expected) < 2e-3


@pytest.mark.parametrize("name", CASES | OTHER_CASES)
def test_state_dict_and_pickle_round_trip(name):
    case = (CASES | OTHER_CASES)[name]
    domain = {"num_dims": 3, "inputs": torch.clone} | (case.domain or {})
    source, target, file = case.make(domain["num_dims"]), case.make(domain["num_dims"]), io.BytesIO()
    for raw in source.parameters():
        raw.data += 0.1 * torch.rand_like(raw)
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    x = domain["inputs"](torch.rand(6, domain["num_dims"]))
    for twin in (target, pickle.loads(pickle.dumps(source))):
        assert torch.equal(twin(x).to_dense(), source(x).to_dense())


def test_stored_raw_values_keep_their_meaning():
    """state_dicts hold raw values, so these maps are part of the stored format."""
    one = math.log(math.e - 1)
    stored = [
        (tk.GammaExponentialKernel(), "gamma", [-math.log(4)], [0.5]),
        (dynaml.TStudentKernel(3), "degree", [-math.log(4)], [4.0]),
        (tk.SigmoidKernel(), "offset", [one], [1.0]),
        (tk.SigmoidKernel(), "offset", [-128.5], [0.5]),
        (tk.GaussianSpectralKernel(), "frequency", [[-2.0]], [[-2.0]]),
        (tk.MaternKernel(learn_nu=True), "nu", one, 1.0),
        (tk.MahalanobisKernel(2), "covariance", [[one, 0], [3, one]], [[1.0, 3], [3, 10]]),
    ]
    for kernel, name, raw, expected in stored:
        kernel.load_state_dict(kernel.state_dict() | {f"raw_{name}": torch.tensor(raw)})
        torch.testing.assert_close(getattr(kernel, name), torch.tensor(expected))


def test_printing_and_signatures():
    kernel = tk.ScaleKernel(tk.MaternKernel(0.8, ard_num_dims=2, lengthscale=[1, 2.5]), outputscale=3)
    assert repr(kernel) == "ScaleKernel(MaternKernel(lengthscale=[1, 2.5], nu=0.8), outputscale=3)"
    assert list(inspect.signature(mlkernels.GammaRationalKernel).parameters)[:3] == ["alpha", "beta", "gamma"]


def test_operators_build_our_composites():
    a, b = tk.RBFKernel(), stock.RQKernel()
    assert type(a + b + a) is tk.AdditiveKernel
    assert len((a + b + a).kernels) == 3
    assert type(tk.ScaleKernel(a) * b) is tk.ProductKernel

import warnings

import gps
import pytest
import torch
from catalogue import BACKENDS, device_of, radius

import torchkernels as tk
from torchkernels.testing import check_kernel, relative_error

OPERATIONS = {
    "trigonometry": lambda r, a: torch.sin(a * r) + r.cos() + torch.tan(r / 10) + torch.sinc(r),
    "hyperbolic": lambda r, a: torch.tanh(a * r) + torch.sinh(r) / torch.cosh(r) + torch.sigmoid(-a * r),
    "angles": lambda r, a: (
        torch.asin(r / 4) + (1 - r / 2).arccos() + torch.atan(a * r) + torch.atan2(r - 1, a - r) + torch.erf(a * r - 2)
    ),
    "logarithms": lambda r, a: torch.log(a + r) + torch.log2(1 + r) + torch.expm1(-r) + torch.exp2(-r) + 2**-r,
    "roots": lambda r, a: torch.sqrt(a * r) + (a + r).rsqrt() + torch.reciprocal(1 + r.square()) + (1 + r) ** -2,
    "branches": lambda r, a: (
        torch.where((r > 0.5) & ~(r >= a), r, -r) + torch.relu(1 - r) + (r <= 1) * r.clamp(0.2, 0.9)
    ),
    "extremes": lambda r, a: (
        torch.maximum(r, a)
        - torch.minimum(a, 2 * r)
        + abs(r - 1) * torch.sign(r - 1)
        + torch.nn.functional.softplus(r - a)
    ),
}


def declare(function):
    class Own(tk.DistanceKernel):
        a = tk.Hyperparameter(1.3)

        def formula(self, r, a):
            return function(r, a)

    return Own()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_traced_operations_agree_with_torch(name, dtype, backend):
    kernel, x = (
        declare(OPERATIONS[name]).to(device_of(backend), dtype),
        torch.rand(70, 2, dtype=dtype, device=device_of(backend)),
    )
    with tk.settings.backend(backend):
        actual = kernel(x, x[:30] + 0.3).to_dense()
    expected = OPERATIONS[name](radius(kernel, x[:, None], x[None, :30] + 0.3), kernel.a)
    tolerance = 100 * torch.finfo(dtype).eps
    assert relative_error(actual, expected) < tolerance
    assert (
        relative_error(gps.gradient(actual.square().sum(), kernel), gps.gradient(expected.square().sum(), kernel))
        < tolerance
    )


@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "function", [torch.asin, torch.acos, torch.atan, torch.special.erf, lambda u: torch.atan2(u, 1 - u.abs())]
)
def test_inverse_angles_and_erf_keep_every_digit_over_their_whole_range(function, dtype, backend):
    sizes = torch.cat([torch.logspace(-30, 18, 200), torch.linspace(0, 7, 701), 1 - torch.logspace(-7, -1, 30)])
    u = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).to(device_of(backend), dtype)
    with tk.settings.backend(backend):
        kernel = tk.WaveletKernel(function).to(u)
        kernel.raw_lengthscale.data.fill_(32)  # A power of two, and softplus leaves it as it is.
        actual = kernel(32 * u, u.new_zeros(1)).to_dense()[:, 0]
    torch.testing.assert_close(
        actual.double(), function(u.double()), rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True
    )


class Untraceable(tk.DistanceKernel):
    width = tk.Hyperparameter(0.8)

    def formula(self, r, width):
        return torch.erfc(r / width)


def test_a_formula_that_cannot_be_traced_runs_right_and_says_why_once():
    with pytest.warns(tk.UntraceableFormulaWarning, match="torch.erfc") as caught:
        check_kernel(
            Untraceable(batch_shape=torch.Size([2])), lambda k, x, y: torch.erfc(radius(k, x, y) / k.width[..., None])
        )
    assert len(caught) == 1
    kernel, x, v = Untraceable().double(), torch.randn(1500, 2).double(), torch.randn(1500).double()
    actual, expected = kernel(x) @ v, torch.erfc(radius(kernel, x[:, None], x[None]) / kernel.width) @ v
    assert relative_error(actual, expected) < 1e-12
    assert relative_error(gps.gradient(actual.sum(), kernel), gps.gradient(expected.sum(), kernel)) < 1e-10
    with tk.settings.backend("numba"), pytest.raises(RuntimeError, match="could not be traced"):
        kernel(x) @ v


@pytest.mark.filterwarnings("ignore::torchkernels.UntraceableFormulaWarning")
def test_an_untraceable_mother():
    check_kernel(tk.WaveletKernel(torch.erfc), lambda k, x, y: torch.erfc((x - y) / k.lengthscale).prod(-1))


def test_a_captured_constant_is_part_of_the_compiled_code():
    rate, x = [1.0], torch.randn(40, 1)
    kernel = tk.WaveletKernel(lambda u: torch.cos(rate[0] * u))
    for rate[0] in (1.0, 2.0, 2.0000002):
        with tk.settings.backend("numba"):
            assert (kernel(x).to_dense() - torch.cos(rate[0] * (x - x.mT))).abs().max() < 1e-5


def test_a_captured_learnable_tensor_is_refused():
    rate = torch.nn.Parameter(torch.tensor(2.0))
    with warnings.catch_warnings(action="ignore"), pytest.raises(TypeError, match="Declare it as a Hyperparameter"):
        tk.WaveletKernel(lambda u: torch.cos(rate * u))(torch.randn(4, 1)).to_dense()


def test_a_formula_that_is_not_elementwise_is_refused():
    with pytest.raises(TypeError, match="elementwise"):
        tk.WaveletKernel(lambda u: u.sum())(torch.randn(4, 1)).to_dense()


@pytest.mark.parametrize(
    ("express", "message"),
    [
        (lambda pair: pair.distance(torch.ones(3)), "3 weights do not fit 2 axes"),
        (lambda pair: pair.dot(features=lambda x: x.sum(-1)), "a row for each point"),
        (lambda pair: pair.apply(lambda r, a: a * r, pair.distance(), a=torch.ones(2)), r"a must have shape"),
    ],
)
def test_mistakes_in_a_general_kernel_are_named(express, message):
    with pytest.raises(ValueError, match=message):
        type("Own", (tk.FormulaKernel,), {"express": staticmethod(express)})()(torch.rand(5, 2)).to_dense()


def test_a_subclass_with_a_new_formula_inherits_no_promises():
    class Growing(tk.RBFKernel):
        def formula(self, r):
            return torch.exp(-((r - 50) ** 2))

    assert (Growing().decays, Growing().smooth, Growing().is_positive_definite(2)) == (False, False, None)


def changed_in_place(r):
    result = -r
    alias = result
    result *= 2
    torch.exp_(result)
    result.add_(1)
    return alias


def sum_of_masks(r):
    return ((r < 1) + (r < 2) * ~(r < 0.5)) * r + (r < 1) + (r < 2)


@pytest.mark.filterwarnings("error::torchkernels.UntraceableFormulaWarning")
@pytest.mark.parametrize("profile", [changed_in_place, sum_of_masks])
def test_a_traced_formula_means_what_it_does_on_tensors(profile):
    class Own(tk.DistanceKernel):
        formula = staticmethod(profile)

    x = torch.linspace(0, 3, 11).unsqueeze(-1)
    torch.testing.assert_close(Own()(x).to_dense(), profile((x - x.mT).abs()))

"""Counts torch's operations and reads of their results. On a GPU each operation is a launch, and each read a wait."""

from collections import Counter
from unittest import mock

import gps
import gpytorch
import pytest
import torch
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch.utils._python_dispatch import TorchDispatchMode

import torchkernels as tk
from torchkernels.backends.cpu.launch import NumbaTiles
from torchkernels.solvers.conjugate_gradients import Unconverged, conjugate_gradients
from torchkernels.solvers.recurrence import FusedRecurrence

READS = ("_local_scalar_dense", "equal", "nonzero", "_unique2", "masked_select", "_linalg_check_errors")


class Counting(TorchDispatchMode):
    """Views and allocations launch nothing. A call of the tile loops counts as one operation."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in READS:
            self.counts["reads"] += 1
        elif not (function.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts["operations"] += 1
        return function(*args, **(kwargs or {}))

    def watching(self, owner, name, kind):
        original = getattr(owner, name)

        def method(*args, **kwargs):
            self.counts[kind] += 1
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, method)


def counted(work):
    mode = Counting()
    with mode.watching(torch.Tensor, "tolist", "reads"), mode.watching(NumbaTiles, "_run", "operations"), mode:
        work()
    return mode.counts["operations"], mode.counts["reads"]


def model_of(size, batch=()):
    x, y = gps.data(size, 3, torch.float32)
    kernel = tk.ScaleKernel(tk.MaternKernel(ard_num_dims=3, batch_shape=batch))
    return gps.ExactGP(x, y.expand(*batch, -1), kernel, batch_shape=torch.Size(batch))


def step(model):
    gps.loss(model).backward()


def iterate(count):
    spectrum = torch.logspace(0, 6, 500, dtype=torch.float64).unsqueeze(-1)
    rhs = torch.randn(500, 4, dtype=torch.float64)

    def work():
        with pytest.raises(Unconverged):
            conjugate_gradients(spectrum.mul, torch.clone, rhs, lambda energy: 1e-20 * energy, count)

    return counted(work)


def test_an_iteration_with_its_check():
    operations, reads = (more - fewer for fewer, more in zip(iterate(10), iterate(11), strict=True))
    assert 0 < operations <= 31
    assert reads == 1


def test_iterations_between_checks_read_nothing(monkeypatch):
    # The CPU checks every iteration, since a read costs it nothing.
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    operations, reads = (more - fewer for fewer, more in zip(iterate(40), iterate(41), strict=True))
    assert 0 < operations <= 18
    assert reads == 0
    assert iterate(100)[1] <= 8


def test_a_fused_iteration_is_four_launches():
    pytest.importorskip("triton")
    state, launches = FusedRecurrence(lambda v: v, lambda v: v, torch.ones(9, 2, dtype=torch.float64)), []
    with mock.patch("torchkernels.backends.cuda.jit.with_working_cache", launches.append):
        assert counted(state.advance) == (0, 0)
    assert len(launches) == 4


@pytest.mark.parametrize(("size", "most_operations", "most_reads"), [(50, 115, 2), (400, 95, 3)])
def test_a_cholesky_step(size, most_operations, most_reads):
    step(model_of(size))  # Compiling has operations of its own.
    model = model_of(size)
    operations, reads = counted(lambda: step(model))
    assert 0 < operations <= most_operations
    assert 0 < reads <= most_reads


def test_members_add_no_operations():
    few, many = model_of(200, (2,)), model_of(200, (5,))
    step(few)
    few.zero_grad()
    assert counted(lambda: step(many)) == counted(lambda: step(few))


@pytest.mark.parametrize(("size", "batch", "first_operations"), [(1500, (), 380), (300, (16,), 560)])
def test_iterative_steps(size, batch, first_operations, monkeypatch):
    # As on a GPU, where launches outweigh the members' work.
    monkeypatch.setattr("torchkernels.solvers.choice._iterating_together", lambda _: 16)
    model = model_of(size, batch)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    with gps.iterative():
        step(model_of(size, batch))
        first = counted(lambda: step(model))
        optimiser.step()
        later = counted(lambda: step(model))
    assert first[0] <= first_operations and first[1] <= 22
    assert later[0] <= 280 and later[1] <= 18


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_large_batch_of_small_members_is_accurate(as_on_a_gpu, monkeypatch):
    model = model_of(64, (300,))
    model.kernel.base_kernel.lengthscale = 0.2 + torch.rand(300, 1, 3)
    loss = gps.loss(model)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", property(lambda _: not as_on_a_gpu), raising=False)
        found = gps.gradient(loss, model)

    model.double()
    x, y = model.train_inputs[0].double(), model.train_targets.double()
    scaled = x / model.kernel.base_kernel.lengthscale
    z = (5 * (scaled.unsqueeze(-2) - scaled.unsqueeze(-3)).square().sum(-1) + 1e-30).sqrt()
    matrix = model.kernel.outputscale[:, None, None] * (1 + z + z * z / 3) * (-z).exp()
    matrix = matrix + model.likelihood.noise.unsqueeze(-1) * torch.eye(64)
    expected = -torch.distributions.MultivariateNormal(model.mean(x), matrix).log_prob(y).sum() / 64
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(found.double(), gps.gradient(expected, model), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_loss_gives_its_gradient_again_after_its_factor_is_spent(batch):
    model = model_of(300, batch).double()
    loss, parameters = gps.loss(model), list(model.parameters())
    first, *later = (
        torch.autograd.grad(loss, parameters, retain_graph=True, create_graph=again) for again in (False, False, True)
    )
    for found in later:
        torch.testing.assert_close(found, first)


@pytest.mark.parametrize("make", [tk.RBFKernel, tk.MaternKernel])
def test_a_unit_diagonal_builds_no_formula(make):
    kernel, x = make(ard_num_dims=3, batch_shape=(2, 1)), torch.randn(4, 5, 3, dtype=torch.float64)
    x[0, 1, 2] = torch.inf
    expected = torch.ones(2, 4, 5, dtype=torch.float64)
    expected[:, 0, 1] = torch.nan
    diagonal = kernel(x, diag=True)
    torch.testing.assert_close(diagonal, expected, equal_nan=True)
    assert not gps.gradient(diagonal.sum(), kernel).any()
    assert counted(lambda: kernel(x, diag=True))[0] <= 7


def test_a_small_posterior_is_scaled_at_once():
    model = gps.ExactGP(*gps.data(30), tk.MaternKernel()).double().eval()
    x, scales = torch.rand(4, 2, dtype=torch.float64, requires_grad=True), torch.rand(4, dtype=torch.float64)
    scaled = DiagLinearOperator(scales) @ model(x).lazy_covariance_matrix
    assert isinstance(scaled, DenseLinearOperator)

    stock = gps.ExactGP(*model.train_inputs, model.train_targets, gpytorch.kernels.MaternKernel()).double().eval()
    matrices = scaled.to_dense(), scales.unsqueeze(-1) * stock(x).covariance_matrix
    torch.testing.assert_close(*matrices)
    torch.testing.assert_close(*[torch.autograd.grad(matrix.sum(), x) for matrix in matrices])

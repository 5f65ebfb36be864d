"""Members of a batch that iterate together, against float64 Cholesky."""

import copy

import gps
import gpytorch
import pytest
import torch

import torchkernels as tk
from torchkernels.solvers import choice
from torchkernels.solvers.accuracy import Goal
from torchkernels.solvers.iterative import Iterative


@pytest.fixture(autouse=True)
def shapes(monkeypatch):
    """The batch shapes of the iterative solvers that are made, with up to six members in each."""
    found, original = [], Iterative.__init__
    monkeypatch.setattr(choice, "_iterating_together", lambda _: 6)
    monkeypatch.setattr(Iterative, "__init__", lambda *args: found.append(args[1].batch_shape) or original(*args))
    with gps.iterative():
        yield found


def unlike_members(batch_shape, d, n=400, dtype=torch.float32, device="cpu"):
    """From rough to smooth, and from noisy to nearly exact, each on its own points."""
    batch = torch.Size(batch_shape)
    x, order = torch.rand(*batch, n, d, dtype=dtype), torch.linspace(0, 1, batch.numel()).view(batch)
    y = (6 * x).sin().sum(-1) + 0.1 * torch.randn(*batch, n)
    kernel = tk.ScaleKernel(tk.MaternKernel(ard_num_dims=d, batch_shape=batch), batch_shape=batch)
    gp = gps.ExactGP(x.to(device), y.to(device), kernel, batch_shape=batch)
    kernel.base_kernel.lengthscale = 0.03 * 100 ** order[..., None, None] * (0.5 + torch.rand(*batch, 1, d))
    kernel.outputscale, gp.likelihood.noise = 10**order, 0.003 * 300 ** torch.rand(*batch, 1)
    return gp.to(device, dtype)


def losses(gp):
    return -gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)(gp(*gp.train_inputs), gp.train_targets)


def exact(gp):
    twin = copy.deepcopy(gp).double()
    with gps.cholesky():
        return twin, losses(twin)


@pytest.mark.parametrize(
    ("batch_shape", "d", "dtype", "runs"),
    [
        ((4,), 2, torch.float32, [(4,)]),
        ((2, 3), 7, torch.float32, [(2, 3)]),
        ((7,), 1, torch.float64, [(6,), ()]),
        ((3, 3), 3, torch.float32, [(2, 3), (1, 3)]),
    ],
)
def test_each_member_gets_its_own_loss_and_gradient(batch_shape, d, dtype, runs, shapes, device):
    gp = unlike_members(batch_shape, d, dtype=dtype, device=device)
    weights = 1 + torch.rand(batch_shape, device=device)
    for _ in range(3):
        shapes.clear()
        found, (twin, expected) = losses(gp), exact(gp)
        assert shapes == runs
        assert (found - expected).abs().max() < 0.005
        slope, expected_slope = (
            gps.gradient((weights * found).sum(), gp),
            gps.gradient((weights * expected).sum(), twin),
        )
        assert (slope - expected_slope).norm() < 0.03 * expected_slope.norm()
        gp.likelihood.noise = gp.likelihood.noise * (1 + 0.1 * torch.rand_like(gp.likelihood.noise))


def test_a_member_with_gaps_zero_targets_or_one_repeated_point():
    gp = unlike_members((4,), 2)
    gp.train_targets[0, ::3], gp.train_targets[1], gp.train_inputs[0][2] = torch.nan, 0, 0.5
    with gpytorch.settings.observation_nan_policy("fill"):
        for _ in range(2):
            assert (losses(gp) - exact(gp)[1]).abs().max() < 0.005
            gp.kernel.outputscale = gp.kernel.outputscale * 1.05


def test_one_member_that_needs_float64():
    gp = unlike_members((3,), 2)
    gp.kernel.outputscale, gp.likelihood.noise = torch.tensor([1, 1, 1e4]), torch.tensor([[0.1], [0.1], [1e-3]])
    assert (losses(gp) - exact(gp)[1]).abs().max() < 0.005


def test_one_member_that_is_not_finite_is_named():
    gp = unlike_members((3,), 2)
    gp.train_inputs[0][1, 5] = torch.nan
    with gpytorch.settings.debug(False), pytest.raises(ValueError, match="NaN or infinity"):
        losses(gp)


def test_a_solve_meets_its_goal_in_every_member():
    covariance = tk.MaternKernel(batch_shape=(3,), lengthscale=0.2)(torch.rand(3, 300, 2)).evaluate_kernel().detach()
    noise, rhs = torch.tensor([[1e-3], [0.1], [1.0]]).expand(-1, 300), torch.randn(3, 300, 3, dtype=torch.float64)
    rhs[0, :, 0], rhs[..., 2] = 0, 0
    found = Iterative(covariance, noise, torch.inf).answer(rhs, Goal(1e-6, 1e-4))
    expected = torch.linalg.solve(covariance.type(torch.float64).to_dense() + noise.diag_embed(), rhs)
    assert ((found.solution - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("method", ["fit", "lbfgs"])
def test_every_member_reaches_its_optimum(method):
    gp = unlike_members((3,), 3, n=300, dtype=torch.float32 if method == "fit" else torch.float64)
    best = copy.deepcopy(gp).double()
    if method == "fit":
        tk.fit(gp)
    else:
        optimiser = torch.optim.LBFGS(gp.parameters(), max_iter=80, line_search_fn="strong_wolfe")

        def closure():
            optimiser.zero_grad()
            (loss := gps.loss(gp)).backward()
            return loss

        optimiser.step(closure)
    with gps.cholesky():
        tk.fit(best)
    assert (exact(gp.train())[1] - exact(best.train())[1]).max() < 0.003


def test_members_whose_shortest_lengthscales_lie_in_parts_with_unlike_axes():
    batch, x = torch.Size([2]), torch.rand(2, 100, 3)
    parts = [
        tk.MaternKernel(active_dims=dims, batch_shape=batch, lengthscale=torch.tensor(lengthscales).view(2, 1, 1))
        for dims, lengthscales in (([0], [0.02, 2]), ([1, 2], [2, 0.05]))
    ]
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(2)
    gp = gps.MultitaskGP(x, (6 * x[..., :2]).sin(), tk.LCMKernel(parts, 2), likelihood)
    for _ in range(2):
        assert (losses(gp) - exact(gp)[1]).abs().max() < 0.005
        likelihood.noise = likelihood.noise * 1.05

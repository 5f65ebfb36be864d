"""The iterative solver, with default accuracy in float32, against float64 Cholesky on GPyTorch's own kernels."""

import gps
import gpytorch
import pytest
import torch
from linear_operator.operators import DiagLinearOperator

import torchkernels as tk
from torchkernels.operators.kernel import KernelOperator
from torchkernels.solvers import plan
from torchkernels.solvers.interface import Solver
from torchkernels.solvers.iterative import Iterative
from torchkernels.solvers.local import LocalVariances
from torchkernels.solvers.preconditioner.neighbours import earlier_neighbours
from torchkernels.testing import relative_error

PROBLEMS = {
    "just past 800": (801, 2, 0.3, 1e-3),
    "spatial": (2500, 2, 0.02, 3e-3),
    "smooth": (2000, 8, 2.0, 1e-3),
    "scattered": (2600, 7, 0.6, 3e-3),
    "time series": (2200, 1, 0.002, 1e-2),
    "nearly singular": (1200, 3, 3.0, 1e-6),
}


def model(k, x, y, lengthscale, noise):
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
    result = gps.ExactGP(x, y, k.ScaleKernel(k.MaternKernel(2.5, ard_num_dims=x.shape[1])), likelihood).to(x.device)
    result.kernel.base_kernel.lengthscale, result.likelihood.noise = lengthscale, noise
    return result


def problem(name, device="cpu"):
    n, d, lengthscale, noise = PROBLEMS[name]
    x = torch.rand(n + 100, d, device=device)
    prior = model(gpytorch.kernels, x, x[:, 0], lengthscale, noise).double()
    with torch.no_grad():
        root = torch.linalg.cholesky(prior.kernel(x.double()).add_jitter(noise).to_dense())
        y = (root @ torch.randn(n + 100).to(root)).float()
    return (
        model(tk, x[:n], y[:n], lengthscale, noise),
        model(gpytorch.kernels, x[:n], y[:n], lengthscale, noise).double(),
        x[n:],
    )


@pytest.mark.parametrize("limit", [0, 800], ids=["iterative", "default"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_loss_and_predictions(name, limit, device):
    ours, exact, test_x = problem(name, device)
    with gps.cholesky():
        expected_loss, (expected_mean, expected_variance) = gps.loss(exact), gps.predict(exact, test_x.double())
    with gpytorch.settings.max_cholesky_size(limit), gpytorch.settings.fast_pred_var():
        assert abs(gps.loss(ours) - expected_loss) < 0.005
        mean, variance = gps.predict(ours, test_x)
    assert relative_error(mean, expected_mean) < 1e-3
    if name != "nearly singular":  # GPyTorch raises float32 variances under 1e-6 to that.
        assert (variance / expected_variance - 1).abs().max() < 0.01


@pytest.mark.parametrize("name", ["spatial", "smooth", "scattered"])
def test_gradients_are_unbiased(name, device, monkeypatch):
    ours, exact, _ = problem(name, device)
    with gps.cholesky():
        expected = gps.gradient(gps.loss(exact), exact)

    def draw(seed):
        monkeypatch.setattr("torchkernels.solvers.iterative._SEED", seed)
        plan.forget(ours)
        return gps.gradient(gps.loss(ours), ours)

    with gps.iterative():
        draws = torch.stack([draw(seed) for seed in range(32)])
    assert ((draws.mean(0) - expected).abs() < draws.std(0) + 1e-3 * expected.norm()).all()


def test_training_ends_where_cholesky_training_does():
    x, y = gps.data(1100, dtype=torch.float32)

    def held_out(solver):
        gp = model(tk, x[:900], y[:900], 0.7, 0.5)
        optimiser = torch.optim.Adam(gp.parameters(), 0.15)
        with solver():
            for _ in range(60):
                optimiser.zero_grad()
                gps.loss(gp).backward()
                optimiser.step()
            mean, variance = gps.predict(gp, x[900:])
        density = torch.distributions.Normal(mean, (variance + gp.likelihood.noise.detach()).sqrt()).log_prob(y[900:])
        return torch.stack([(mean - y[900:]).square().mean().sqrt(), density.mean()])

    assert relative_error(held_out(gps.iterative), held_out(gps.cholesky)) < 0.01


@pytest.fixture
def products(monkeypatch):
    """Gains an entry for each product that the iterative solver takes."""
    taken, multiply = [], Iterative._whitened_multiply
    monkeypatch.setattr(Iterative, "_whitened_multiply", lambda *args: taken.append(1) or multiply(*args))
    return taken


def test_spatial_data_takes_few_iterations(products):
    x = torch.rand(6000, 2)
    with gps.iterative():
        gps.loss(model(tk, x, torch.randn(6000), 0.03, 3e-3))
    assert 0 < len(products) < 40


@pytest.mark.parametrize(("num_dims", "lengthscale", "repeats"), [(2, 0.03, 1), (6, 0.4, 1), (6, 0.3, 2)])
def test_neighbours_cut_the_iterations(num_dims, lengthscale, repeats, products, monkeypatch):
    gp = model(tk, torch.rand(4000 // repeats, num_dims).repeat(repeats, 1), torch.randn(4000), lengthscale, 3e-3)

    def count():
        products.clear()
        plan.forget(gp)
        # This budget holds both preconditioners to the same rank.
        with gps.iterative(), tk.settings.memory_budget(2**24):
            gps.loss(gp)
        return len(products)

    with_neighbours = count()
    monkeypatch.setattr(KernelOperator, "positions", lambda _: None)
    assert 0 < with_neighbours < count() / 2


@pytest.mark.parametrize(("lengthscale", "all_local"), [(0.02, True), (0.15, False)])
def test_variances_from_near_observations(lengthscale, all_local, device, monkeypatch):
    # Test points lie among the data, in a hole in it, on top of an observation, and far outside.
    x = torch.rand(2600, 2, device=device)
    x = x[(x - 0.5).norm(dim=1) > 0.15]
    test_x = torch.cat([torch.rand(56, 2, device=device), x[:2], x[:2] + 50]).view(3, 20, 2)
    y = (9 * x).sin().sum(1)
    with gps.cholesky():
        _, expected = gps.predict(model(gpytorch.kernels, x, y, lengthscale, 1e-2).double(), test_x.double())
    found, explained = [], LocalVariances.explained
    monkeypatch.setattr(LocalVariances, "_seconds", lambda self, count, _: 0 if count == 128 else torch.inf)
    monkeypatch.setattr(LocalVariances, "explained", lambda *args: found.append(explained(*args)) or found[-1].clone())
    with gps.iterative():
        _, variance = gps.predict(model(tk, x, y, lengthscale, 1e-2), test_x)
    assert found[0].isfinite().any() and found[0].isfinite().all() == all_local
    assert (variance / expected - 1).abs().max() < 0.005


@pytest.mark.parametrize("num_dims", [1, 2, 3])
def test_neighbours_are_earlier_and_nearly_the_nearest(num_dims):
    points = torch.rand(3001, num_dims, dtype=torch.float64)
    found, own = earlier_neighbours(points, 8), torch.arange(3001)
    assert (found[8:] < own[8:, None]).all()
    distances = torch.cdist(points, points).masked_fill(own >= own[:, None], torch.inf)
    assert distances.gather(1, found)[8:].mean() < 1.02 * distances.topk(8, largest=False).values[8:].mean()


def noisy(n=900, lengthscale=0.2, noise=1e-2, dtype=torch.float32):
    x = torch.rand(n, 5, dtype=dtype)
    return tk.MaternKernel(lengthscale=lengthscale).to(dtype)(x).add_jitter(noise), torch.randn(n, 2, dtype=dtype)


def test_a_tighter_tolerance_is_obeyed():
    operator, rhs = noisy(lengthscale=1.0, dtype=torch.float64)
    with gps.iterative(), gpytorch.settings.cg_tolerance(1e-11):
        assert relative_error(operator.to_dense() @ operator.solve(rhs), rhs) < 1e-11


@pytest.mark.parametrize("call", [lambda operator, rhs: operator.solve(rhs), lambda operator, rhs: operator.logdet()])
def test_a_cap_that_prevents_convergence_raises(call):
    with gpytorch.settings.max_cg_iterations(2), pytest.raises(tk.SolverError, match="max_cg_iterations"):
        call(*noisy(n=3100, lengthscale=0.5))


class Secretly(tk.DistanceKernel):
    def formula(self, r):
        return torch.exp(-(r**3))


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("num_dims", [2, 6])
def test_the_solver_reports_an_indefinite_formula(solver, num_dims):
    gp = gps.ExactGP(*gps.data(900, num_dims, torch.float32), Secretly(lengthscale=0.5))
    gp.likelihood.noise = 0.01
    with solver(), pytest.raises(tk.SolverError, match="not positive definite"):
        gps.loss(gp)


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
def test_nan_inputs_raise(solver):
    x, y = gps.data(300, dtype=torch.float32)
    x[7, 1] = torch.nan
    with solver(), gpytorch.settings.debug(False), pytest.raises(ValueError, match="NaN"):
        gps.loss(gps.ExactGP(x, y, tk.RBFKernel()))


def test_an_estimated_log_determinant_refuses_a_second_derivative():
    gp = gps.ExactGP(*gps.data(200, dtype=torch.float32), tk.RBFKernel())
    with gps.iterative(), pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(gps.loss(gp), gp.kernel.raw_lengthscale, create_graph=True)


@pytest.mark.parametrize("budget", [2**21, 2**19], ids=["in parts", "iterated"])
def test_batches_beyond_the_budget(budget):
    x, y = gps.data(200)
    batch = torch.Size([2, 3])
    gp = gps.ExactGP(
        x,
        y * torch.rand(2, 3, 1),
        tk.RBFKernel(batch_shape=batch, lengthscale=0.2 + torch.rand(2, 3)),
        batch_shape=batch,
    ).double()
    expected = gps.loss(gp)
    with tk.settings.memory_budget(budget), gpytorch.settings.num_trace_samples(100):
        value = gps.loss(gp)
    assert abs(value - expected) < 0.01
    assert relative_error(gps.gradient(value, gp), gps.gradient(expected, gp)) < 0.03


def test_reading_the_mean_does_no_variance_work_and_later_calls_reuse_the_solve(monkeypatch):
    gp, calls, solve = gps.ExactGP(*gps.data(300), tk.RBFKernel()).double().eval(), [], Solver.answer
    monkeypatch.setattr(Solver, "answer", lambda *args: calls.append("solve") or solve(*args))
    monkeypatch.setattr(Solver, "explained", lambda *args: pytest.fail("variance work"))
    for _ in range(2):
        assert gp(torch.rand(50, 2, dtype=torch.float64)).mean.isfinite().all()
    assert calls == ["solve"]


def test_a_linear_kernel_is_never_quadratic(monkeypatch):
    monkeypatch.setattr(KernelOperator, "_engine", lambda *_: pytest.fail("a pass over all pairs"))
    x = torch.randn(200_000, 3)
    y = x @ torch.tensor([1.0, -2.0, 0.5]) + 3 + 0.1 * torch.randn(200_000)
    gp = gps.ExactGP(x, y, tk.LinearKernel(offset=1.0))
    assert gps.gradient(gps.loss(gp), gp).isfinite().all()
    assert relative_error(gps.predict(gp, torch.eye(3).repeat(3, 1))[0], torch.tensor([4.0, 1.0, 3.5]).repeat(3)) < 1e-3


def test_noise_per_point():
    x, rhs, noise = torch.rand(900, 2), torch.randn(900), torch.logspace(-3, 1, 900)
    operator = tk.MaternKernel(lengthscale=0.1)(x) + DiagLinearOperator(noise)
    matrix = operator.double().to_dense()
    with gps.iterative():
        assert abs(operator.logdet() - matrix.logdet()) < 0.01 * 900
        assert relative_error(operator.solve(rhs), torch.linalg.solve(matrix, rhs.double())) < 1e-3

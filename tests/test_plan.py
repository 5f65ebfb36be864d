"""What the iterative solver keeps between training steps, against float64 Cholesky."""

import copy
import gc
import weakref

import gps
import gpytorch
import processes
import pytest
import torch

import torchkernels as tk
from torchkernels.solvers import plan
from torchkernels.solvers.continuing import Continuing
from torchkernels.solvers.iterative import Iterative
from torchkernels.solvers.preconditioner import building


def model(n=500, d=2, dtype=torch.float32, device="cpu", batch_shape=()):
    x, y = gps.data(n, d, dtype, device)
    batch = torch.Size(batch_shape)
    kernel = tk.ScaleKernel(tk.MaternKernel(ard_num_dims=d, batch_shape=batch), batch_shape=batch)
    return gps.ExactGP(x, y * (1 + torch.rand(*batch, 1).to(y)), kernel, batch_shape=batch).to(x)


def exact_loss(gp):
    with gps.cholesky():
        return gps.loss(copy.deepcopy(gp).double())


@pytest.fixture(autouse=True)
def iterating():
    with gps.iterative():
        yield


def calls(monkeypatch, owner, name):
    found, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: found.append(1) or original(*args, **kwargs))
    return found


def test_a_loss_repeats_and_leaves_the_random_stream_alone(device):
    gp = model(device=device)
    twin, state = copy.deepcopy(gp), torch.get_rng_state()
    assert torch.equal(gps.loss(gp), gps.loss(twin))
    for change in (0.01, 2.0, 0.01):
        gp.kernel.base_kernel.raw_lengthscale.data += change
        first, second = gps.loss(gp), gps.loss(gp)
        assert torch.equal(first, second) and torch.equal(gps.gradient(first, gp), gps.gradient(second, gp))
    gps.predict(gp, gp.train_inputs[0][:3] / 2)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("d", [2, 6])
def test_nearby_losses_agree_with_their_gradients(d):
    gp = model(d=d, dtype=torch.float64)
    gp.likelihood.noise = 0.02
    start, before = torch.nn.utils.parameters_to_vector(gp.parameters()).detach(), gps.loss(gp)
    slope = gps.gradient(before, gp)
    for length in (1e-6, 1e-4, 1e-2):
        step = length * torch.randn_like(start)
        torch.nn.utils.vector_to_parameters(start + step, gp.parameters())
        after = gps.loss(gp)
        next_slope = gps.gradient(after, gp)
        assert abs(after - before - (slope + next_slope) @ step / 2) < 0.01 * slope.norm() * step.norm()


@pytest.mark.parametrize(("d", "batch_shape"), [(2, ()), (6, ()), (2, (2,))])
def test_a_training_loop_stays_accurate_and_takes_fewer_products(d, batch_shape, monkeypatch):
    # With the usual 15, the probes' own noise is as large as the gradient's bound, and would hide a drift.
    monkeypatch.setattr(gpytorch.settings.num_trace_samples, "_global_value", 47)
    gp, members = model(d=d, batch_shape=batch_shape), max(batch_shape, default=1)
    optimiser, products = torch.optim.Adam(gp.parameters(), 0.1), calls(monkeypatch, Iterative, "multiply")
    fresh = calls(monkeypatch, Continuing, "_renewed")
    for step in range(90):
        optimiser.zero_grad()
        loss = gps.loss(gp)
        loss.backward()
        assert step % 3 or abs(loss - exact_loss(gp)) < 0.005 * members
        optimiser.step()
    assert len(fresh) < 45
    with gps.cholesky():
        slope = gps.gradient(gps.loss(gp), gp)
    products.clear()
    assert (gps.gradient(gps.loss(gp), gp) - slope).norm() < 0.01
    continued = len(products)
    plan.forget(gp)
    gps.loss(gp)
    assert continued <= len(products) - continued


@pytest.mark.parametrize("change", ["inputs", "one input", "targets", "one target", "size", "kernel", "dtype"])
def test_a_changed_model_gets_its_own_loss(change):
    gp = model()
    gp.likelihood.noise = 0.01
    gps.loss(gp)
    x, y = gp.train_inputs[0].clone(), gp.train_targets.clone()
    if change in ("inputs", "targets", "size"):
        other = gps.data(400 if change == "size" else 500, dtype=torch.float32)
        x, y = (x if change == "targets" else other[0]), (y if change == "inputs" else other[1])
    x[7] += 3 * (change == "one input")
    y[7] += 3 * (change == "one target")
    gp.set_train_data(x, y, strict=False)
    gp.kernel = tk.RBFKernel(lengthscale=0.2) if change == "kernel" else gp.kernel
    gp = gp.double() if change == "dtype" else gp
    assert abs(gps.loss(gp) - exact_loss(gp)) < 0.005


def test_a_target_that_was_missing_counts_again(monkeypatch):
    gp, continued = model(batch_shape=(2,)), calls(monkeypatch, Continuing, "_continued")
    kept, gp.train_targets[0, 7] = gp.train_targets[0, 7].clone(), torch.nan
    with gpytorch.settings.observation_nan_policy("fill"):
        gps.loss(gp)
        gp.train_targets[0, 7] = kept
        assert abs(gps.loss(gp) - exact_loss(gp)) < 0.01 and not continued


def test_neighbours_are_searched_again_only_when_the_axes_stretch(monkeypatch):
    gp, searches = model(2000), calls(monkeypatch, building, "find_neighbours")
    gp.likelihood.noise = 1e-3
    for lengthscales, expected in [((0.02, 0.02), 1), ((0.04, 0.04), 1), ((0.04, 0.02), 2)]:
        gp.kernel.base_kernel.lengthscale = torch.tensor(lengthscales)
        gps.loss(gp)
        assert len(searches) == expected


def test_a_plan_dies_with_its_model():
    gp = model()
    gps.loss(gp).backward()
    alive = weakref.ref(plan._histories[gp].plans[0].kept.preconditioner)
    del gp
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lbfgs_reaches_the_optimum(dtype):
    def minimised(gp):
        optimiser = torch.optim.LBFGS(gp.parameters(), max_iter=60, line_search_fn="strong_wolfe")

        def closure():
            optimiser.zero_grad()
            loss = gps.loss(gp)
            loss.backward()
            return loss

        optimiser.step(closure)
        return exact_loss(gp)

    gp = model(d=3, dtype=dtype)
    with gps.cholesky():
        expected = minimised(copy.deepcopy(gp).double())
    assert minimised(gp) < expected + 0.002


def test_botorch_reaches_the_optimum():
    code = """
import gps, gpytorch, torch, torchkernels as tk
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from torchkernels.solvers import plan

torch.manual_seed(0)
x, y = gps.data(600, 3)
losses = []
for budget in (2**30, 2**22):
    gp = SingleTaskGP(x, y[:, None], covar_module=tk.ScaleKernel(tk.MaternKernel(ard_num_dims=3)))
    with tk.settings.memory_budget(budget):
        fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp), max_attempts=1)
    losses.append(gps.loss(gp))
assert gp in plan._histories and losses[1] < losses[0] + 0.002, losses
"""
    processes.finish(processes.start("-c", code))


def test_a_lengthscale_that_overflows_lets_a_line_search_step_back():
    gp = model(dtype=torch.float64)
    gp.kernel.base_kernel.raw_lengthscale.data[0, 0] = -400
    for size in (0, 800):
        with gpytorch.settings.max_cholesky_size(size), pytest.raises(ValueError, match="NaN or infinity"):
            gps.loss(gp)

"""Whatever is around our kernel, an exact GP meets docs/solver.md's accuracy."""

import contextlib
import math
import random
from fractions import Fraction

import gps
import gpytorch
import pytest
import structures
import torch
from gpytorch import kernels as stock
from gpytorch import settings
from linear_operator.operators import KroneckerProductLinearOperator

import torchkernels as tk
from torchkernels.operators.kernel import KernelOperator
from torchkernels.solvers.iterative import Iterative
from torchkernels.solvers.kronecker import Diagonalised
from torchkernels.testing import relative_error


def assert_accurate(model, new, gradients=False):
    shares = structures.errors(model, new, gradients)
    assert all(share < 1 for share in shares.values()), shares


@pytest.fixture(autouse=True)
def no_stock_solver(monkeypatch):
    for name in ("linear_cg", "lanczos.lanczos_tridiag"):
        monkeypatch.setattr(f"linear_operator.utils.{name}", lambda *_, **__: pytest.fail("GPyTorch's solver"))


@pytest.mark.parametrize("solver", [contextlib.nullcontext, gps.iterative])
@pytest.mark.parametrize("kind", structures.KINDS)
def test_loss_gradient_and_predictions(kind, solver):
    model, new = structures.build(kind, 840, noise=1e-3)
    expected, wide = structures.reference(model)
    with solver(), settings.num_trace_samples(100):
        assert_accurate(model, new)
        slopes = gps.gradient(structures.loss(model).sum(), model)
    assert relative_error(slopes, gps.gradient(expected.sum(), wide)) < 0.03


@pytest.mark.parametrize("kind", structures.MATRIX_FREE)
def test_no_matrix_is_formed_beyond_the_budget_even_under_botorchs_settings(kind, monkeypatch):
    to_dense, model, new = KernelOperator.to_dense, *structures.build(kind, 1600, noise=0.1)
    with torch.no_grad():
        mean = structures.reference(model, new)[0]

    def refuse_squares(operator):
        assert min(operator.matrix_shape) < 700
        return to_dense(operator)

    monkeypatch.setattr(KernelOperator, "to_dense", refuse_squares)
    with settings.fast_computations(False, False, False), tk.settings.memory_budget(2**22):
        structures.loss(model).sum().backward()
        assert relative_error(gps.predict(model, new)[0].flatten(), mean) < 1e-3


def drop_targets(model, shared):
    y = model.train_targets
    y[(torch.rand(y.shape[-1:] if shared else y.shape) < 0.2).expand_as(y)] = math.nan


@pytest.mark.parametrize("seed", range(120))
def test_random_models(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind, policy = draw.choice(structures.KINDS), draw.choice(["ignore", "ignore", "mask", "fill"])
    # A dense float64 reference cannot follow a dot product much further than calendar years.
    offset, spread = draw.choice([(0, 1), (0, 1e-3), (1960, 60), *[(-5e3, 1e4)] * ("line" not in kind != "trend")])
    model, new = structures.build(
        kind,
        n=draw.choice([50, 300, 600]),
        d=draw.choice([1, 2, 3]),
        noise=10 ** draw.uniform(-3.5, 0),
        length=10 ** draw.uniform(-1.3, 0),
        offset=offset,
        spread=spread,
        height=draw.choice([0.01, 1, 3]),
        noise_rank=draw.choice([0, 1]),
        dtype=draw.choice([torch.float32, torch.float64]),
    )
    if policy != "ignore":
        drop_targets(model, shared=kind == "batch" and policy == "mask")
    with draw.choice([contextlib.nullcontext, gps.iterative])(), settings.observation_nan_policy(policy):
        assert_accurate(model, new, gradients=draw.random() < 0.5)


@pytest.mark.parametrize("solver", [contextlib.nullcontext, gps.iterative])
@pytest.mark.parametrize("policy", ["mask", "fill"])
@pytest.mark.parametrize("kind", ["plain", "line", "batch", "multitask", "independent", "LCM"])
def test_missing_targets(kind, policy, solver):
    model, new = structures.build(kind, 500, noise=3e-3, noise_rank=kind == "multitask")
    drop_targets(model, shared=kind == "batch" and policy == "mask")
    expected, wide = structures.reference(model)
    with solver(), settings.observation_nan_policy(policy), settings.num_trace_samples(100):
        assert_accurate(model, new)
        slopes = gps.gradient(structures.loss(model).sum(), model)
    assert relative_error(slopes, gps.gradient(expected.sum(), wide)) < 0.03


def test_a_member_with_no_targets_keeps_its_prior():
    model, new = structures.build("batch", 50)
    model.train_targets[1] = math.nan
    with settings.observation_nan_policy("fill"):
        (mean, variance), loss = gps.predict(model, new), structures.loss(model)
    assert mean[0].all() and not mean[1].any() and abs(loss[1]) < 1e-6
    assert relative_error(variance[1], model.kernels[0](new, diag=True)[1]) < 1e-6


def test_missing_targets_without_a_policy_raise():
    model, new = structures.build("plain", 50)
    model.train_targets[3] = math.nan
    for call in (structures.loss, lambda model: gps.predict(model, new)):
        with pytest.raises(ValueError, match="observation_nan_policy"):
            call(model)


@pytest.mark.parametrize("kind", ["smooth", "multitask", "stock multitask", "independent", "batch"])
@pytest.mark.parametrize("gradients", [False, True])
def test_tiny_variances(kind, gradients):
    with gps.iterative():
        assert_accurate(*structures.build(kind, 2400, d=1, noise=2e-4), gradients)


@pytest.mark.parametrize("kind", ["smooth", "multitask"])
def test_the_gradient_of_a_tiny_variance(kind):
    model, new = structures.build(kind, 1200, d=1, noise=1e-3)
    new.requires_grad_()
    (expected,) = torch.autograd.grad(structures.reference(model, new)[1].log().sum(), new)
    with gps.iterative():
        (found,) = torch.autograd.grad(model.eval()(new).lazy_covariance_matrix.diagonal().log().sum(), new)
    assert relative_error(found, expected) < 0.01


@pytest.mark.parametrize(("offset", "spread"), [(1960, 60), (1.7e9, 1e4), (0, 1e-6)])
def test_a_line_on_raw_inputs_against_exact_fractions(offset, spread):
    unit = torch.rand(300, dtype=torch.float64)
    x, y, new = offset + spread * unit, unit + 0.1 * torch.randn_like(unit), offset + spread * unit[:3].add(0.5)
    model = gps.ExactGP(x, y, tk.LinearKernel(variance=spread**-2, offset=1.0)).double()
    model.likelihood.noise = 0.01
    v, c, noise = (
        Fraction(value.item()) for value in (model.kernel.variance, model.kernel.offset, model.likelihood.noise)
    )
    xs, ys = ([*map(Fraction, tensor.tolist())] for tensor in (x, y))
    # The precision of the slope and the intercept, and the data's pull on them.
    a, b, d = sum(t * t for t in xs) / noise + 1 / v, sum(xs) / noise, len(xs) / noise + 1 / c
    p, q, determinant = sum(s * t for s, t in zip(xs, ys, strict=True)) / noise, sum(ys) / noise, a * d - b * b
    slope, intercept = (d * p - b * q) / determinant, (a * q - b * p) / determinant
    quadratic = sum(t * t for t in ys) / noise - slope * p - intercept * q
    loss = (float(quadratic) + math.log(determinant * v * c)) / 600 + math.log(2 * math.pi * noise) / 2
    mean, variance = gps.predict(model, new)
    for point, found_mean, found_variance in zip(map(Fraction, new.tolist()), mean, variance, strict=True):
        assert found_mean.item() == pytest.approx(float(slope * point + intercept), rel=1e-6)
        assert found_variance.item() == pytest.approx(float((d * point**2 - 2 * b * point + a) / determinant), rel=1e-6)
    assert gps.loss(model).item() == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("solver", [contextlib.nullcontext, gps.iterative])
@pytest.mark.parametrize("offset", [3e6, 3e7, 1.7e9])
def test_what_float64_cannot_resolve_raises(offset, solver):
    model, new = structures.build("trend", 400, d=1, offset=offset, spread=1e3, dtype=torch.float64)
    for call in (structures.loss, lambda model: gps.predict(model, new)):
        with solver(), pytest.raises(tk.SolverError, match=r"(?i)standardise|did not converge"):
            call(model)


def test_a_loss_that_float32_would_round_is_computed_in_float64():
    for solver in (contextlib.nullcontext, gps.iterative):
        model, _ = structures.build("smooth", 900, noise=2e-3, length=0.5, height=10)
        with solver():
            assert abs(structures.loss(model) - structures.reference(model)[0]) < 0.005


def test_neighbours_that_mislead_are_given_up(monkeypatch):
    reconsidered, reconsider = [], Iterative._reconsider_neighbours
    monkeypatch.setattr(Iterative, "_reconsider_neighbours", lambda *args: reconsidered.append(reconsider(*args)))
    monkeypatch.setattr("torchkernels.solvers.iterative._SUSPECT_ITERATIONS", 10)
    with gps.iterative(), settings.max_cg_iterations(400):
        assert_accurate(*structures.build("additive structure", 700, noise=3e-4, length=0.055))
    assert reconsidered


class Grid(gps.ExactGP):
    """A Kronecker product of three kernels, each on an axis of its own."""

    def forward(self, x):
        factors = [part(torch.linspace(0, 1, size).to(x)) for part, size in zip(self.kernel, (9, 20, 5), strict=True)]
        return gpytorch.distributions.MultivariateNormal(x[:, 0] * 0, KroneckerProductLinearOperator(*factors))


def test_a_grid_is_diagonalised(monkeypatch):
    used, density = [], Diagonalised._log_density
    monkeypatch.setattr(Diagonalised, "_log_density", lambda *args: used.append(1) or density(*args))
    x, y = gps.data(900)
    theirs, ours = (
        Grid(x, y, torch.nn.ModuleList([k.RBFKernel(), k.MaternKernel(), k.RQKernel()])).double() for k in (stock, tk)
    )
    prior = theirs.likelihood(theirs(x)).covariance_matrix
    expected = -torch.distributions.MultivariateNormal(y * 0, prior).log_prob(y) / 900
    value = gps.loss(ours)
    assert used and relative_error(value, expected) < 1e-10
    assert relative_error(gps.gradient(value, ours), gps.gradient(expected, theirs)) < 1e-8
    assert relative_error(ours.likelihood(ours(x)).lazy_covariance_matrix.solve(y), torch.linalg.solve(prior, y)) < 1e-9


def test_stock_composites_outside_a_model_are_exact():
    x, v, batch = torch.rand(900, 2), torch.randn(900), torch.Size([2])
    a, b = (stock.ScaleKernel(tk.RBFKernel(lengthscale=length)) for length in (0.03, 0.05))
    theirs, axes = stock.RQKernel(), stock.ScaleKernel(tk.RBFKernel(lengthscale=0.005, batch_shape=batch))
    for found, expected in [
        ((a * b)(x), structures.dense(a * b, x)),
        (theirs(x).add_jitter(0.0).mul(a(x)), structures.dense(theirs * a, x)),
        (axes(structures.axes(x)).prod(-3), structures.dense(axes, structures.axes(x)).prod(0)),
    ]:
        assert relative_error(found @ v, expected @ v) < 1e-4


@pytest.mark.parametrize("kind", [kind for kind in structures.KINDS if "SKI" not in kind])
def test_joint_covariances_fantasies_and_gradients_through_the_observations(kind):
    model, new = structures.build(kind, 120, dtype=torch.float64)
    mean, variance = structures.reference(model, new)
    slopes = []
    for solver in (gps.cholesky, gps.iterative):
        with solver(), settings.detach_test_caches(False):
            posterior = model.train().eval()(new)
            assert relative_error(posterior.covariance_matrix.diagonal(dim1=-2, dim2=-1).flatten(), variance) < 1e-4
            slopes.append(gps.gradient(posterior.mean.sum() + posterior.variance.sum(), model))
    assert relative_error(*slopes) < 1e-4
    # Observing what was predicted leaves the mean where it is.
    assert relative_error(model.get_fantasy_model(new, posterior.mean.detach())(new).mean.flatten(), mean) < 1e-6

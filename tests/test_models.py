"""Each kind of model gives the loss, gradients and predictions of GPyTorch's own kernels on Cholesky."""

import gps
import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.likelihoods import (
    BernoulliLikelihood,
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    MultitaskGaussianLikelihood,
)
from structures import Unfused

import torchkernels as tk
from torchkernels.testing import relative_error

SIZES = [40, 900]
BATCH = torch.Size([2])


def matern(k, **options):
    return k.ScaleKernel(k.MaternKernel(2.5, ard_num_dims=2, **options), **options)


class Hadamard(gps.ExactGP):
    def __init__(self, x, y, kernel, task_first):
        super().__init__(x, y, kernel)
        self.tasks, self.task_first = stock.IndexKernel(3, rank=2), task_first

    def forward(self, x):
        data, tasks = self.kernel(x), self.tasks((3 * x[..., :1]).long())
        if isinstance(self.kernel, stock.ScaleKernel) and type(self.kernel) is stock.ScaleKernel:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), data.to_dense() * tasks.to_dense())
        return gpytorch.distributions.MultivariateNormal(
            self.mean(x), tasks * data if self.task_first else data.mul(tasks)
        )


def multitask(k, x, y, rank, kernel=None):
    targets = torch.stack([y, 1 - y, y * x[:, 0]], -1)
    kernel = kernel or k.MultitaskKernel(k.MaternKernel(), num_tasks=3)
    return gps.MultitaskGP(x[: len(x) // 3], targets[: len(x) // 3], kernel, MultitaskGaussianLikelihood(3, rank=rank))


def sparse(k, x, y):
    likelihood = GaussianLikelihood()
    return gps.ExactGP(x, y, stock.InducingPointKernel(matern(k), x[: len(x) // 8].clone(), likelihood), likelihood)


EXACT = {
    "plain": lambda k, x, y: gps.ExactGP(x, y, matern(k)),
    "stock scale": lambda k, x, y: gps.ExactGP(x, y, stock.ScaleKernel(k.RQKernel())),
    "batched": lambda k, x, y: gps.ExactGP(
        x, torch.stack([y, -2 * y]), matern(k, batch_shape=BATCH), batch_shape=BATCH
    ),
    "batched scale": lambda k, x, y: gps.ExactGP(
        x, torch.stack([y, -y]), stock.ScaleKernel(k.RBFKernel(), batch_shape=BATCH), batch_shape=BATCH
    ),
    "fixed noise": lambda k, x, y: gps.ExactGP(
        x, y, matern(k), FixedNoiseGaussianLikelihood(0.01 + x[:, 0], learn_additional_noise=True)
    ),
    "composite": lambda k, x, y: gps.ExactGP(
        x,
        y,
        k.ScaleKernel(k.PeriodicKernel(active_dims=[0]) * k.RBFKernel())
        + k.LinearKernel()
        + k.PolynomialKernel(2, active_dims=[1]),
    ),
    "with a stock term": lambda k, x, y: gps.ExactGP(x, y, k.RBFKernel() + Unfused() + stock.ConstantKernel()),
    "linear": lambda k, x, y: gps.ExactGP(x, y, k.ScaleKernel(k.LinearKernel(ard_num_dims=2))),
    "deep": lambda k, x, y: gps.ExactGP(
        x, y, matern(k), features=torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    ),
    "multitask": lambda k, x, y: multitask(k, x, y, rank=0),
    "multitask, correlated noise": lambda k, x, y: multitask(k, x, y, rank=2),
    "data times tasks": lambda k, x, y: Hadamard(x, y, matern(k), task_first=False),
    "tasks times data": lambda k, x, y: Hadamard(x, y, matern(k), task_first=True),
    "SGPR": sparse,
    "SKI": lambda k, x, y: gps.ExactGP(
        x, y, stock.GridInterpolationKernel(matern(k), 12, grid_bounds=[(-0.1, 1.1)] * 2)
    ),
}


def twins(make, *tensors):
    theirs, ours = (make(k, *tensors).to(tensors[0]) for k in (stock, tk))
    for raw in theirs.parameters():
        raw.data += 0.02 * torch.randn_like(raw)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def assert_close(actual, expected, tolerance=1e-7):
    for place, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert relative_error(a, b) < tolerance, place


def outcomes(model, test_x):
    value = gps.loss(model)
    return value, gps.gradient(value, model), *gps.predict(model, test_x)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("kind", EXACT)
def test_exact_models(kind, n, device):
    x, y = gps.data(n, device=device)
    theirs, ours = twins(EXACT[kind], x, y)
    test_x = gps.data(n // 2, device=device)[0]
    with gps.cholesky(), gpytorch.settings.fast_computations(log_prob=False):
        expected = outcomes(theirs, test_x)
    assert_close(outcomes(ours, test_x), expected)


@pytest.mark.parametrize("kind", [kind for kind in EXACT if kind != "SGPR"])
def test_exact_models_on_the_iterative_solver(kind, device):
    x, y = gps.data(600, device=device)
    theirs, ours = twins(EXACT[kind], x, y)
    test_x = gps.data(30, device=device)[0]
    with gps.cholesky():
        expected = outcomes(theirs, test_x)
    with gps.iterative(), gpytorch.settings.num_trace_samples(200):
        value, slopes, mean, variance = outcomes(ours.float(), test_x.float())
    assert abs(value - expected[0]) < 0.005
    assert relative_error(slopes, expected[1]) < 0.03
    assert relative_error(mean, expected[2]) < 1e-3
    assert (variance / expected[3] - 1).abs().max() < 0.01


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("likelihood", [GaussianLikelihood, BernoulliLikelihood])
def test_variational_models(likelihood, n, device):
    x, y = gps.data(n, device=device)
    y = y if likelihood is GaussianLikelihood else (y > 0).double()

    def run(model):
        value = -gpytorch.mlls.VariationalELBO(model.likelihood, model, n)(model(x), y)
        return value, gps.gradient(value, model), *gps.predict(model, x + 0.01)

    theirs, ours = twins(lambda k, x: gps.VariationalGP(x[: n // 8].clone(), matern(k), likelihood()), x)
    for model in (theirs, ours):
        model.variational_strategy.variational_params_initialized.fill_(1)
    assert_close(run(ours), run(theirs), 1e-6)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_fantasies(n, batch, device):
    x, y = gps.data(n, device=device)
    new_x, test_x = gps.data(5, device=device)[0], gps.data(7, device=device)[0]
    new_y = torch.randn(*batch, 5).to(x)

    def run(model):
        gps.predict(model, test_x)
        return gps.predict(model.get_fantasy_model(new_x, new_y), test_x)

    theirs, ours = twins(EXACT["plain"], x, y)
    with gps.cholesky():
        expected = run(theirs)
    assert_close(run(ours), expected)


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("detached", [True, False])
def test_gradients_of_predictions(solver, detached):
    x, y = gps.data(300)
    test_x = torch.rand(4, 3, 2, dtype=torch.float64, requires_grad=True)

    def run(model):
        with gpytorch.settings.detach_test_caches(detached):
            posterior = model.eval()(test_x)
            values = posterior.mean, posterior.variance, posterior.covariance_matrix
        wrt = [test_x] if detached else [test_x, *model.parameters()]
        slopes = [
            torch.autograd.grad(value.square().sum(), wrt, retain_graph=True, materialize_grads=True)
            for value in values
        ]
        return [torch.cat([part.flatten() for part in slope]) for slope in slopes]

    theirs, ours = twins(EXACT["plain"], x, y)
    expected = run(theirs)
    with solver():
        assert_close(run(ours), expected, 1e-5)


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_missing_targets_are_left_out_of_predictions(policy):
    x, y = gps.data(60)
    expected = gps.predict(EXACT["plain"](stock, x[10:], y[10:]).double(), x + 0.01)
    y[:10] = torch.nan
    with gpytorch.settings.observation_nan_policy(policy):
        assert_close(gps.predict(EXACT["plain"](tk, x, y).double(), x + 0.01), expected)


def test_posterior_can_be_indexed_multiplied_and_scored():
    x, y = gps.data(200)
    test_x, test_y = gps.data(900)

    def run(model):
        posterior = model.eval()(test_x)
        covariance, index = posterior.lazy_covariance_matrix, torch.tensor([5, 3, 3])
        return (
            covariance[2:9, 4:20].to_dense(),
            covariance[index, index.flip(0)],
            covariance @ test_y,
            model.likelihood(posterior).log_prob(test_y),
        )

    theirs, ours = twins(EXACT["plain"], x, y)
    with gps.cholesky():
        expected = run(theirs)
    assert_close(run(ours), expected)

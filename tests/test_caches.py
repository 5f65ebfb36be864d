"""A prediction is always that of the model as it is now."""

import copy
import pickle

import gps
import gpytorch
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import settings

import torchkernels as tk
from torchkernels.solvers.interface import Solver
from torchkernels.testing import relative_error


def step(model):
    for raw in model.parameters():
        raw.grad = torch.ones_like(raw)
    torch.optim.SGD(model.parameters(), 0.3).step()


def shorter(model):
    model.train_inputs, model.train_targets = (model.train_inputs[0][:50],), model.train_targets[:50]


CHANGES = {
    "setter": lambda model: setattr(model.kernel.base_kernel, "lengthscale", 0.2),
    "raw data": lambda model: model.kernel.raw_outputscale.data.add_(1),
    "optimiser": step,
    "noise": lambda model: setattr(model.likelihood, "noise", 0.01),
    "mean": lambda model: model.mean.initialize(constant=3.0),
    "plain attribute": lambda model: setattr(model.kernel.base_kernel, "nu", 0.5),
    "part of a state_dict": lambda model: model.kernel.load_state_dict(
        tk.ScaleKernel(tk.MaternKernel(), outputscale=9).state_dict()
    ),
    "another kernel": lambda model: setattr(model, "kernel", tk.RBFKernel().double().eval()),
    "another likelihood": lambda model: setattr(
        model, "likelihood", gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full((80,), 0.01).double())
    ),
    "network": lambda model: model.features.weight.data.mul_(3),
    "inputs in place": lambda model: model.train_inputs[0].mul_(2),
    "inputs through NumPy": lambda model: model.train_inputs[0].numpy().__imul__(2),
    "targets in place": lambda model: model.train_targets.neg_(),
    "assigned data": shorter,
}


def model_of(kernel=None):
    kernel = kernel or tk.ScaleKernel(tk.MaternKernel())
    return gps.ExactGP(*gps.data(80), kernel, features=torch.nn.Linear(2, 2)).double().eval()


def assert_fresh(model, x):
    with torch.no_grad():
        posterior = model(x)
        expected = gps.predict(copy.deepcopy(model).train(), x)
    assert relative_error(posterior.mean, expected[0]) < 1e-7
    assert relative_error(posterior.variance, expected[1]) < 3e-3


@pytest.mark.parametrize("solver", [gps.cholesky, gps.iterative])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_eval_mode(change, solver):
    model, x = model_of(), gps.data(9)[0]
    with solver():
        before = model(x).mean
        CHANGES[change](model)
        assert_fresh(model, x)
        assert relative_error(model(x).mean, before) > 1e-3


@pytest.mark.parametrize("kind", ["stock sum", "SKI", "SGPR", "SVGP", "fantasy", "unpickled"])
def test_other_models(kind):
    inner, x, likelihood = tk.MaternKernel(), gps.data(9)[0], gpytorch.likelihoods.GaussianLikelihood()
    model = {
        "stock sum": lambda: model_of(stock.RBFKernel() + inner),
        "SKI": lambda: model_of(stock.GridInterpolationKernel(inner, 12, grid_bounds=[(-3, 3)] * 2)),
        "SGPR": lambda: model_of(stock.InducingPointKernel(inner, x.clone(), likelihood)),
        "SVGP": lambda: gps.VariationalGP(x + 0.1, inner, likelihood).double().eval(),
    }.get(kind, lambda: model_of(inner))()
    with torch.no_grad():
        model(x)
        if kind == "SVGP":
            model.variational_strategy._variational_distribution.variational_mean.normal_()
        if kind == "fantasy":
            model = model.get_fantasy_model(x + 0.1, x[:, 0])
        if kind == "unpickled":
            model = pickle.loads(pickle.dumps(model))
    next(part for part in model.modules() if isinstance(part, tk.MaternKernel)).lengthscale = 0.2
    assert_fresh(model, x)


def test_only_what_changed_is_computed_again(monkeypatch):
    model, x, solves, answer = model_of(), gps.data(9)[0], [], Solver.answer
    monkeypatch.setattr(Solver, "answer", lambda *args: solves.append(args[0]) or answer(*args))
    model(x)
    model.note = "an attribute that the prior does not read"
    model(x)
    assert len(solves) == 1
    model.train_targets.neg_()
    model(x)
    assert len(solves) == 2 and solves[0] is solves[1]


@pytest.mark.parametrize("kernel", [tk.MaternKernel, tk.LinearKernel])
def test_training_through_predictions(kernel):
    model, x = model_of(kernel()), gps.data(9)[0]
    theirs, optimiser = model_of(getattr(stock, kernel.__name__)()), torch.optim.SGD(model.parameters(), 0.01)
    theirs.set_train_data(model.train_inputs, model.train_targets)
    gps.predict(model, x)
    for _ in range(3):
        theirs.load_state_dict(model.state_dict())
        with settings.detach_test_caches(False):
            posteriors = [each(x) for each in (model, theirs)]
            values = [posterior.mean.sum() + posterior.variance.sum() for posterior in posteriors]
        slopes = torch.autograd.grad(values[0], list(model.parameters()))
        assert relative_error(torch.cat([slope.flatten() for slope in slopes]), gps.gradient(values[1], theirs)) < 1e-6
        for raw, slope in zip(model.parameters(), slopes, strict=True):
            raw.grad = slope
        optimiser.step()


def test_a_cache_from_inference_mode_does_not_spoil_gradients():
    model, x = model_of(), gps.data(9)[0].requires_grad_()
    with torch.inference_mode():
        expected = model(x).variance
    found = model(x).variance
    assert relative_error(found, expected) < 1e-12 and torch.autograd.grad(found.sum(), x)[0].any()


def test_fantasies_at_the_same_points_share_one_factor():
    model, x = model_of(), gps.data(9)[0]
    gps.predict(model, x)
    fantasy = model.get_fantasy_model(x[:2], torch.randn(16, 2).double())
    assert gps.predict(fantasy, x)[0].shape == (16, 9)
    assert not fantasy.prediction_strategy.observations.solver.batch_shape

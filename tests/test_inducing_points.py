"""SGPR, against GPyTorch's in float64."""

import copy
import pickle

import gps
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods, settings
from narrow_device import narrow_device

import torchkernels as tk
from torchkernels.operators.inducing import InducedOperator
from torchkernels.operators.kernel import KernelOperator
from torchkernels.solvers.iterative import Iterative
from torchkernels.testing import relative_error

BATCH = {"batch_shape": torch.Size([2])}


@pytest.fixture(params=["whole", "whitened first", "whitened last"])
def streamed(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr("torchkernels.solvers.streaming.WHOLE_ENTRIES", 0)
        monkeypatch.setattr("torchkernels.solvers.streaming._STRIP", 7)
        monkeypatch.setattr("torchkernels.solvers.streaming.block_elements", lambda _: 2000)
        monkeypatch.setattr(InducedOperator, "_must_whiten_first", lambda *_: request.param == "whitened first")


def sparse(k, x, y, inducing=None, likelihood=None, base=None, wrap=lambda kernel: kernel, kind=gps.ExactGP, **options):
    likelihood = likelihood or likelihoods.GaussianLikelihood(**options)
    base = base or k.ScaleKernel(k.MaternKernel(ard_num_dims=x.shape[-1], **options), **options)
    inducing = x[:20] + 0.01 if inducing is None else inducing
    return kind(x, y, wrap(k.InducingPointKernel(base, inducing.clone(), likelihood)), likelihood, **options)


class Stored(stock.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **options):
        return 1 / (1 + 30 * self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **options))


def deep(k, x, y):
    model = sparse(k, x, y)
    model.features = torch.nn.Linear(2, 2)
    return model


def tasks(k, x, y):
    likelihood, wrap = likelihoods.MultitaskGaussianLikelihood(2), lambda kernel: k.MultitaskKernel(kernel, 2)
    return sparse(k, x, torch.stack([y, -y / 2], -1), likelihood=likelihood, wrap=wrap, kind=gps.MultitaskGP)


def fixed_noise(k, x, y, learnt):
    return sparse(k, x, y, likelihood=likelihoods.FixedNoiseGaussianLikelihood(0.05 + x[:, 0] / 5, learnt))


MODELS = {
    "plain": sparse,
    "batch": lambda k, x, y: sparse(k, x, torch.stack([y, -y]), **BATCH),
    "batch of inducing points": lambda k, x, y: sparse(
        k, x.expand(2, -1, -1), torch.stack([y, -y]), torch.rand(2, 15, 2).to(x), **BATCH
    ),
    "fixed noise": lambda k, x, y: fixed_noise(k, x, y, False),
    "fixed and learnt noise": lambda k, x, y: fixed_noise(k, x, y, True),
    "deep": deep,
    "tasks": tasks,
    "stock base": lambda k, x, y: sparse(k, x, y, base=Stored()),
    "under a stock scale": lambda k, x, y: sparse(k, x, y, wrap=stock.ScaleKernel),
    "stock, under our scale": lambda k, x, y: sparse(stock, x, y, wrap=k.ScaleKernel),
    "in a sum": lambda k, x, y: sparse(k, x, y, wrap=lambda kernel: kernel + k.RQKernel()),
}


def twins(make, x, y):
    made = []
    for k in (tk, stock):
        torch.manual_seed(1)
        made.append(make(k, x, y).to(x.dtype))
    made[1].load_state_dict(made[0].state_dict())
    return made[0], made[1].double()


def by_hand(model, new):
    """The posterior from the stock model's dense joint prior. Its own strategy takes few of these models."""
    model.eval()
    x, size = model.train_inputs[0], model.train_targets.shape[model.mean.constant.dim() :].numel()
    joint = model.forward(torch.cat([x, new.expand(*x.shape[:-2], -1, -1)], -2))
    noisy = model.likelihood(model.forward(x)).covariance_matrix
    cross = joint.covariance_matrix[..., size:, :size]
    weights = torch.linalg.solve(noisy, cross.mT).mT
    residuals = model.train_targets.reshape(joint.loc[..., :size].shape) - joint.loc[..., :size]
    mean = joint.loc[..., size:] + (weights @ residuals.unsqueeze(-1)).squeeze(-1)
    return mean, joint.covariance_matrix[..., size:, size:] - weights @ cross.mT


@pytest.mark.parametrize("kind", MODELS)
def test_loss_gradients_and_posterior_equal_gpytorchs(kind, streamed):
    (ours, theirs), new = twins(MODELS[kind], *gps.data(150)), gps.data(120)[0]
    losses = [gps.loss(model) for model in (ours, theirs)]
    assert relative_error(*losses) < 1e-9
    assert relative_error(gps.gradient(losses[0], ours), gps.gradient(losses[1], theirs)) < 1e-7
    posterior, (mean, covariance) = ours.eval()(new), by_hand(theirs, new)
    assert relative_error(posterior.loc, mean) < 1e-7
    assert relative_error(posterior.covariance_matrix, covariance) < 1e-7
    assert relative_error(posterior.variance.view_as(mean), covariance.diagonal(dim1=-2, dim2=-1)) < 1e-7


@pytest.mark.parametrize("corrected", [True, False])
def test_predictions_and_their_gradients_equal_gpytorchs(corrected, streamed):
    new, results = gps.data(120)[0].view(2, 60, 2).requires_grad_(), []
    for model in twins(sparse, *gps.data(150)):
        with settings.sgpr_diagonal_correction(corrected), settings.detach_test_caches(False):
            posterior = model.eval()(new)
            total = (posterior.mean + posterior.stddev).sum()
            slopes = torch.autograd.grad(total, [new, model.kernel.inducing_points, model.likelihood.raw_noise])
            results.append([posterior.mean, posterior.variance, *slopes])
    assert max(map(relative_error, *results)) < 1e-6


def test_the_operator_itself():
    ours, theirs = (model.kernel.eval() for model in twins(MODELS["batch"], *gps.data(30)))
    x, y, v = gps.data(40)[0], gps.data(50)[0], torch.randn(50, 3).double()
    matrix, wanted, index = ours(x, y).evaluate_kernel(), theirs(x, y).to_dense(), torch.tensor([3, 0, 3, 39])
    for use in (
        lambda a: a.to_dense(),
        lambda a: a @ v,
        lambda a: (-2 * a).mT[1, 5:, ::2].to_dense(),
        lambda a: a[index % 2, index, index.flip(0)],
    ):
        assert relative_error(use(matrix), use(wanted)) < 1e-8
    assert relative_error(ours(x, diag=True), theirs(x, diag=True)) < 1e-8
    noisy = ours(y).add_jitter(0.01)
    assert relative_error(noisy.solve(v), theirs(y).add_jitter(0.01).to_dense().inverse() @ v) < 1e-7


@pytest.mark.filterwarnings("ignore:A not p.d.")
def test_close_inducing_points_keep_their_accuracy_in_float32():
    (x, y), new = gps.data(3000, dtype=torch.float32), torch.rand(50, 2)
    inducing = torch.cat([x[:40], x[:40] + 1e-3])
    ours, exact = twins(lambda k, x, y: sparse(k, x, y, inducing), x, y)
    narrow, errors = sparse(stock, x, y, inducing), []
    for model in (ours, exact, narrow):
        model.likelihood.noise = 0.01
    loss = gps.loss(exact)
    wanted = [loss, gps.gradient(loss, exact), *gps.predict(exact, new.double())]
    for model in (ours, narrow):
        loss = gps.loss(model)
        errors.append(max(map(relative_error, [loss, gps.gradient(loss, model), *gps.predict(model, new)], wanted)))
    assert errors[0] < 1e-4 and errors[1] > 1e-2


@pytest.mark.parametrize("base", [tk.RBFKernel, tk.LinearKernel, lambda: tk.MaternKernel(3.3)])
def test_inducing_points_that_repeat_and_span_the_data_give_the_exact_gp(base):
    x, y = gps.data(300, dtype=torch.float32)
    model, exact = sparse(tk, x, y, torch.cat([x, x[:9], 0 * x[:1]]), base=base()), gps.ExactGP(x, y, base())
    losses = [gps.loss(side) for side in (model, exact)]
    assert abs(losses[0] - losses[1]) < 1e-5
    assert (
        relative_error(gps.gradient(losses[0], model.kernel.base_kernel), gps.gradient(losses[1], exact.kernel)) < 1e-4
    )
    assert max(map(relative_error, gps.predict(model, x[:20] + 0.01), gps.predict(exact, x[:20] + 0.01))) < 1e-3


def test_nothing_as_large_as_points_times_inducing_points_is_formed_or_kept(monkeypatch):
    formed, kept, dense = [], [], KernelOperator.to_dense
    monkeypatch.setattr(KernelOperator, "to_dense", lambda self: formed.append(self.shape.numel()) or dense(self))
    monkeypatch.setattr(Iterative, "__init__", lambda *_: pytest.fail("an iterative solve"))
    x, y = gps.data(60_000, dtype=torch.float32)
    model = sparse(tk, x, y, x[:100])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t):
        loss = gps.loss(model)
        assert sum(formed) < 1.1 * 60_000 * 100  # The density and the trace term share one pass.
        loss.backward()
        kept.clear()
        model.eval()(x + 0.01).variance.sum()
    assert max(formed) <= 2**20 and sum(kept) < 60_000 * 100 / 2


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_missing_targets_are_left_out_of_predictions(policy):
    (x, y), new = gps.data(200), gps.data(9)[0]
    fewer = sparse(stock, x[50:], y[50:], x[:20]).double()
    y[:50] = torch.nan
    with settings.observation_nan_policy(policy):
        model = sparse(tk, x, y, x[:20]).double()
        assert max(map(relative_error, gps.predict(model, new), gps.predict(fewer, new))) < 1e-7
        assert gps.loss(model).isfinite()


def test_copies_fantasies_and_changes_in_eval_mode():
    (x, y), new = gps.data(200), gps.data(9)[0]
    model, whole = sparse(tk, x[:150], y[:150], x[:20]).double(), sparse(stock, x, y, x[:20]).double()
    gps.loss(model).backward()
    twin = copy.deepcopy(model)
    assert twin.kernel.likelihood is twin.likelihood is not model.likelihood
    before = gps.predict(model, new)
    assert max(map(relative_error, gps.predict(pickle.loads(pickle.dumps(model)), new), before)) < 1e-12
    fantasy = model.get_fantasy_model(x[150:], y[150:])
    assert max(map(relative_error, gps.predict(fantasy, new), gps.predict(whole, new))) < 1e-7
    several = model.get_fantasy_model(x[150:], torch.stack([-y[150:], y[150:]]))
    assert max(map(relative_error, [part[1] for part in gps.predict(several, new)], gps.predict(whole, new))) < 1e-7
    with settings.debug(False):
        assert max(map(relative_error, gps.predict(model, x[:150]), gps.predict(model, x[:150] + 1e-10))) < 1e-7
    for changed in (model, twin):
        changed.kernel.inducing_points.data += 0.1
    assert max(map(relative_error, gps.predict(model, new), gps.predict(twin, new))) < 1e-12


def test_second_derivatives_and_transforms(streamed):
    ours, theirs = twins(sparse, *gps.data(150))
    penalties = []
    for model in (ours, theirs):
        slopes = torch.autograd.grad(gps.loss(model), list(model.parameters()), create_graph=True)
        penalties.append(gps.gradient(sum(slope.square().sum() for slope in slopes), model))
    assert relative_error(*penalties) < 1e-6
    new, variance = gps.data(4)[0], lambda x: ours.eval()(x).variance
    assert relative_error(torch.func.jacrev(variance)(new), torch.autograd.functional.jacobian(variance, new)) < 1e-8


def test_on_a_device_without_float64():
    (x, y), new = gps.data(100, dtype=torch.float32), torch.rand(9, 2)
    model = sparse(tk, x, y)
    wanted = [gps.loss(model), *gps.predict(model, new)]
    with narrow_device() as device:
        model = sparse(tk, x, y).to(device)
        found = [tensor.cpu() for tensor in (gps.loss(model), *gps.predict(model, new.to(device)))]
    assert max(map(relative_error, found, wanted)) < 1e-4


def test_bad_input_is_named():
    x, y = gps.data(30)
    with pytest.raises(tk.IndefiniteKernelError):
        gps.loss(sparse(tk, x, y, base=tk.SigmoidKernel()))
    with pytest.raises(ValueError, match="inducing points have 3 dimensions"):
        gps.loss(sparse(tk, x, y, torch.rand(5, 3)))
    with pytest.raises(ValueError, match="NaN"):
        gps.loss(sparse(tk, x, y, x[:5] * torch.nan))
    with settings.debug(False), pytest.raises(ValueError, match="NaN"):
        gps.loss(sparse(tk, x.index_fill(0, torch.tensor(29), torch.nan), y, x[:5]))
    with pytest.raises(RuntimeError, match="training mode"):
        sparse(tk, x, y).kernel(x, x + 1).to_dense()

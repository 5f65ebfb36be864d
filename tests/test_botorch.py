"""Importing BoTorch changes GPyTorch's settings for the whole process, so each of these runs in its own."""

import processes

SETUP = """
import gps, gpytorch, pytest, torch, torchkernels as tk
from botorch.acquisition import qKnowledgeGradient, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths
from torchkernels.testing import relative_error

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

def model(kernel, x, y):
    return SingleTaskGP(x, y[:, None], covar_module=kernel.double())
"""


def test_fitting_and_acquisition_match_gpytorchs_kernels():
    processes.run(
        SETUP
        + """
for n in (25, 300):
    x, y = gps.data(n, device=device)
    candidates, results = torch.rand(120, 3, 2).to(x).requires_grad_(), []
    for k in (tk, gpytorch.kernels):
        torch.manual_seed(1)
        gp = model(k.ScaleKernel(k.MaternKernel(ard_num_dims=2)), x, y)
        fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp))
        results.append([torch.cat([raw.flatten() for raw in gp.parameters()])])
        if k is tk:
            ours = gp
        gp.load_state_dict(ours.state_dict())
        for make in (lambda: qLogNoisyExpectedImprovement(gp, x[:20]), lambda: qKnowledgeGradient(gp, num_fantasies=2)):
            torch.manual_seed(2)
            values = make()(candidates)
            results[-1] += [values, torch.autograd.grad(values.sum(), candidates)[0]]
    errors = [relative_error(a, b) for a, b in zip(*results)]
    assert errors[0] < 2e-2 and max(errors[1:]) < 1e-5, errors
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]]).to(x)
    best, _ = optimize_acqf(qLogNoisyExpectedImprovement(ours, x[:20]), bounds, q=1, num_restarts=2, raw_samples=64)
    assert (6 * best).sin().sum() > 1.5
"""
    )


def test_pathwise_sampling_is_right_or_raises():
    processes.run(
        SETUP
        + """
(x, y), test_x = gps.data(15, device=device), gps.data(10, device=device)[0]
for base in (tk.RBFKernel(), tk.MaternKernel(), tk.MaternKernel(0.8), tk.MaternKernel(1.2, learn_nu=True)):
    base.lengthscale = 0.2
    gp = model(tk.ScaleKernel(base), x, y).eval()
    with torch.no_grad():
        draws, posterior = draw_matheron_paths(gp, torch.Size([3000]))(test_x), gp.posterior(test_x)
    assert relative_error(draws.mean(0), posterior.mean[:, 0]) < 0.05, base
    assert relative_error(draws.var(0), posterior.variance[:, 0]) < 0.2, base
for base in (tk.MaternKernel(0.5, norm=1), tk.MaternKernel(float("inf")), tk.RBFKernel(norm=1), tk.CauchyKernel()):
    with pytest.raises(NotImplementedError):
        draw_matheron_paths(model(tk.ScaleKernel(base), x, y).eval(), torch.Size([2]))
"""
    )


def test_draws_and_paths_of_botorchs_models():
    processes.run(
        """
import sys, torchkernels as tk
older_than_botorch = tk.MaternKernel(0.5, norm=1)
assert "botorch" not in sys.modules
"""
        + SETUP
        + """
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, MultiTaskGP
from botorch.models.transforms import Normalize
from botorch.sampling import IIDNormalSampler
from botorch.sampling.pathwise import gen_kernel_features
from test_samples import assert_law, matrix_free

with pytest.raises(NotImplementedError, match="sample_paths"):
    gen_kernel_features(older_than_botorch, num_inputs=2, num_outputs=8)

torch.set_grad_enabled(False)
(x, y), test_x = gps.data(60), 5 * gps.data(280)[0]
x, both = 5 * x, torch.stack([3 + y, y.cos() / 2], -1)

def single(targets, **options):
    return SingleTaskGP(x, targets, covar_module=tk.MaternKernel(1.5, **options), input_transform=Normalize(2))

def flat(values, distribution):
    return values.flatten(1) if getattr(distribution, "_interleaved", True) else values.mT.flatten(1)

labelled = torch.cat([x, (x[:, :1] > 2).to(x)], 1)
tasks = MultiTaskGP(labelled, y[:, None], -1, covar_module=tk.MaternKernel(1.5, active_dims=[0, 1]))
one, two = single(both[:, :1]), single(both, batch_shape=[2])
for gp in (one, two, ModelListGP(one, single(both[:, 1:])), tasks):
    for noise in (False, True):
        expected = gp.posterior(test_x, observation_noise=noise).distribution
        with matrix_free():
            posterior = gp.posterior(test_x, observation_noise=noise)
            draws = IIDNormalSampler(torch.Size([48]))(posterior) if noise else posterior.rsample(torch.Size([48]))
        assert_law(flat(draws - posterior.mean, expected), expected.covariance_matrix)
with matrix_free():
    assert (1.2 * MaxPosteriorSampling(one, replacement=False)(test_x, 3)).sin().sum(-1).min() > 1

for gp, points in ((one, test_x[:6].view(2, 3, 2)), (two, test_x[:6].view(2, 3, 2)), (tasks, labelled[:4])):
    posterior = gp.posterior(points)
    draws = tk.sample_paths(gp, 1600, 256)(points).view(-1, *posterior.mean.shape)
    scores = (draws - posterior.mean) / posterior.variance.sqrt()
    assert scores.mean(0).abs().max() < 0.15 and (scores.var(0) - 1).abs().max() < 0.25
"""
    )


def test_beyond_the_budget_predictions_iterate():
    processes.run(
        SETUP
        + """
x, y = gps.data(1500, device=device)
exact, iterated = (model(tk.MaternKernel(lengthscale=0.1), x, y).eval() for _ in range(2))
expected = exact.posterior(x[:9] + 0.01)
with tk.settings.memory_budget(2**22):
    actual = iterated.posterior(x[:9] + 0.01)
    assert relative_error(actual.mean, expected.mean) < 1e-6
    assert relative_error(actual.variance, expected.variance) < 1e-2
assert [gp.prediction_strategy.observations.solver.is_direct for gp in (exact, iterated)] == [True, False]
"""
    )


def test_structured_models_match_gpytorchs_kernels():
    processes.run(
        SETUP
        + """
from botorch.models import KroneckerMultiTaskGP, MultiTaskGP
from botorch.models.higher_order_gp import HigherOrderGP
from botorch.models.latent_kronecker_gp import LatentKroneckerGP

(x, y), test_x = gps.data(40, device=device), gps.data(4, device=device)[0]
times = torch.linspace(0, 1, 12).to(x)[:, None]
curves = y[:, None] * times.mT.cos()

def latent(k):
    observed = curves.where(x[:, :1] + times.mT < 1.6, torch.nan)
    kernels = {"covar_module_X": k.MaternKernel(), "covar_module_T": k.ScaleKernel(k.RBFKernel())}
    return LatentKroneckerGP(x, times, observed, **kernels)

def kronecker(k):
    gp = KroneckerMultiTaskGP(x, curves[:, ::4], data_covar_module=k.MaternKernel())
    gp.covar_module = k.MultitaskKernel(k.MaternKernel(), 3, rank=3).to(x)
    return gp

def tasks(k):
    labelled = torch.cat([x, (x[:, :1] > 0.5).to(x)], 1)
    return MultiTaskGP(labelled, y[:, None], -1, covar_module=k.MaternKernel(active_dims=[0, 1]))

def higher_order(k):
    return HigherOrderGP(x, curves.view(40, 3, 4), covar_modules=[k.MaternKernel() for _ in range(3)])

for make in (latent, kronecker, tasks, higher_order):
    results = []
    for k in (tk, gpytorch.kernels):
        torch.manual_seed(1)
        gp = make(k)
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
        loss = mll(gp(*gp.train_inputs), gp.train_targets, *gp.train_inputs)
        posterior = gp.eval().posterior(test_x)
        draws = posterior.rsample(torch.Size([2000]))
        results.append([loss, gps.gradient(loss, gp), posterior.mean, posterior.variance, draws.mean(0), draws.var(0)])
    errors = list(map(relative_error, *results))
    assert max(errors[:4]) < 1e-4 and max(errors[4:]) < 0.15, (make, errors)
"""
    )

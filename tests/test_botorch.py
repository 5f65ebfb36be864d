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

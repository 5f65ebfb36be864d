"""Minimises the Branin function with BoTorch, on our Matérn kernel."""

import matplotlib.pyplot as plt
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from botorch.utils.sampling import draw_sobol_samples
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import GammaPrior

import torchkernels as tk

torch.manual_seed(0)
branin = Branin()
x = draw_sobol_samples(branin.bounds, n=8, q=1, seed=0).squeeze(1)
y = branin(x)

for _ in range(22):
    kernel = tk.ScaleKernel(tk.MaternKernel(ard_num_dims=2, lengthscale_prior=GammaPrior(3.0, 6.0)))
    # BoTorch maximises, so the model sees the negated values.
    model = SingleTaskGP(x, -y[:, None], covar_module=kernel, input_transform=Normalize(2, bounds=branin.bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    acquisition = LogExpectedImprovement(model, best_f=-y.min())
    candidate, _ = optimize_acqf(acquisition, branin.bounds, q=1, num_restarts=4, raw_samples=128)
    x, y = torch.cat([x, candidate]), torch.cat([y, branin(candidate)])
print(f"Best of {len(y)} evaluations: {y.min():.3f} (the minimum is {branin.optimal_value:.3f})")

across, up = (torch.linspace(low, high, 100, dtype=x.dtype) for low, high in branin.bounds.mT)
plt.figure(figsize=(5.5, 4.5), layout="constrained")
plt.contourf(across, up, branin(torch.cartesian_prod(across, up)).view(100, 100).mT.log(), 20, cmap="Greys")
plt.colorbar(plt.scatter(*x.mT, c=range(len(x)), cmap="plasma", clip_on=False), label="evaluation")
plt.title("Where the Branin function was evaluated")
plt.savefig("bayesian_optimisation.png")

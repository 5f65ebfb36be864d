"""Simulates a terrain of 34,744 cells from 1,500 of them. Each simulation is as rough as the land, unlike the mean."""

import gpytorch
import matplotlib.pyplot as plt
import torch

import torchkernels as tk
from torchkernels.command.datasets import terrain


class Terrain(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = tk.ScaleKernel(tk.MaternKernel(1.5, lengthscale=0.1))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))


torch.manual_seed(0)
land = terrain()
metres = land[1].view(344, 403)[::2, ::2].float()
cells = torch.cartesian_prod(*map(torch.arange, metres.shape)) / max(metres.shape)
heights, seen = (metres.flatten() - metres.mean()) / metres.std(), torch.randperm(len(cells))[:1500]
model = Terrain(cells[seen], heights[seen])
tk.fit(model)

with torch.no_grad():
    posterior = model.likelihood(model.eval()(cells))
    simulations = posterior.sample(torch.Size([19]))
# The truth is as likely to take any rank among the simulations, so it should lie within 19 of them 90% of the time.
covered = (simulations.amin(0) < heights) & (heights < simulations.amax(0))
print(f"19 simulations cover {100 * covered.float().mean():.1f}% of the true heights")

panels = {"Truth": heights, "Posterior mean": posterior.mean, "A simulation": simulations[0], "Another": simulations[1]}
figure, axes = plt.subplots(1, 4, figsize=(12, 2.8), layout="constrained")
for axis, (title, values) in zip(axes, panels.items(), strict=True):
    shown = values.view_as(metres) * metres.std() + metres.mean()
    image = axis.imshow(shown.numpy(), cmap="terrain", vmin=metres.min(), vmax=metres.max())
    axis.set(title=title, xticks=[], yticks=[])
figure.colorbar(image, ax=axes, label="elevation (m)")
figure.savefig("terrain_simulations.png")

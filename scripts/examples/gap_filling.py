"""Fills the gaps that clouds would leave in a picture of real terrain, and maps the uncertainty."""

import gpytorch
import matplotlib.cbook
import matplotlib.pyplot as plt
import torch

import torchkernels as tk


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean().initialize(constant=y.mean())
        self.kernel = tk.ScaleKernel(tk.MaternKernel(nu=1.5, lengthscale=10), outputscale=y.var())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


torch.manual_seed(0)
heights = torch.tensor(matplotlib.cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"][:140, :180]).float()
cells = torch.cartesian_prod(*(torch.arange(size).float() for size in heights.shape))
clouds, radii = cells[torch.randint(len(cells), (60,))], 2 + 7 * torch.rand(60)
hidden = (torch.cdist(cells, clouds) < radii).any(1)

model = Model(cells[~hidden], heights.flatten()[~hidden])
tk.fit(model)
with torch.no_grad():
    filled = model.likelihood(model.eval()(cells[hidden]))
    errors, deviation = filled.mean - heights.flatten()[hidden], filled.stddev
print(f"{model.kernel}: RMSE {errors.square().mean().sqrt():.1f} m in {int(hidden.sum()):,} hidden cells")
print(f"95% intervals cover {(errors.abs() < 1.96 * deviation).float().mean():.1%}")

mask, colours = hidden.view_as(heights), {"cmap": "terrain", "vmin": heights.min(), "vmax": heights.max()}
figure, panels = plt.subplots(1, 3, figsize=(13, 3.1), layout="constrained")
panels[0].imshow(heights.masked_fill(mask, torch.nan).numpy(), **colours)
figure.colorbar(panels[1].imshow(heights.masked_scatter(mask, filled.mean).numpy(), **colours), label="m")
spread = torch.zeros_like(heights).masked_scatter(mask, deviation)
figure.colorbar(panels[2].imshow(spread.numpy(), cmap="magma"), label="m")
for panel, title in zip(panels, ["Observed", "Filled", "Standard deviation"], strict=True):
    panel.set(title=title, xticks=[], yticks=[])
figure.savefig("gap_filling.png", dpi=80)

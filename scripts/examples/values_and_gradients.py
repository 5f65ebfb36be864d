"""Fits a surface from 30 evaluations, once from their values alone and once with their gradients too."""

import gpytorch
import matplotlib.pyplot as plt
import torch

import torchkernels as tk


def surface(x):
    return torch.sin(6 * x[:, 0]) * torch.cos(5 * x[:, 1] + 2 * x[:, 0]) + 2 * torch.exp(
        -30 * (x - 0.7).square().sum(-1)
    )


class Model(gpytorch.models.ExactGP):
    """Its targets are (points, 3): the value, and the derivative along each axis."""

    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(3, has_global_noise=False))
        self.mean = gpytorch.means.ConstantMeanGrad()
        self.kernel = tk.GradientKernel(tk.ScaleKernel(tk.MaternKernel(3.5, lengthscale=0.3)))

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


torch.manual_seed(0)
x = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(30)
slopes = torch.func.grad(lambda points: surface(points).sum())(x)
both = torch.cat([surface(x)[:, None], slopes], -1) + 0.02 * torch.randn(len(x), 3)
# A target that is NaN was not observed. Any pattern of gaps will do.
values = both.index_fill(1, torch.tensor([1, 2]), torch.nan)

grid = torch.cartesian_prod(*[torch.linspace(0, 1, 60)] * 2)
fields = {"The surface": surface(grid)}
for name, targets in (("values", values), ("values and gradients", both)):
    model = Model(x, targets)
    with gpytorch.settings.observation_nan_policy("mask"):
        tk.fit(model)
        with torch.no_grad():
            mean = fields[f"From {name}"] = model.eval()(grid).mean[:, 0]
    print(f"RMSE from {name}: {(mean - surface(grid)).square().mean().sqrt():.3f}")

figure, panels = plt.subplots(1, 3, figsize=(10, 3.5), layout="constrained")
for panel, (title, field) in zip(panels, fields.items(), strict=True):
    panel.imshow(field.view(60, 60).T.numpy(), origin="lower", extent=(0, 1, 0, 1), vmin=-1.2, vmax=2.2)
    panel.set_title(title)
panels[1].scatter(*x.T.numpy(), s=10, color="white")
panels[2].quiver(*x.T.numpy(), *both[:, 1:].T.numpy(), color="white")
figure.savefig("values_and_gradients.png")

"""Maps a synthetic field on the globe from 1,500 stations, across the date line and the poles."""

import gpytorch
import matplotlib.pyplot as plt
import torch

import torchkernels as tk

EARTH_RADIUS = 6371  # In kilometres, which makes them the lengthscale's unit.


def field(places):
    """Warm at the equator, with waves and a hot spot on the date line."""
    east, north = places.deg2rad().unbind(-1)
    waves = 5 * north.cos() ** 2 * torch.sin(5 * east + 6 * north)
    return 30 * north.cos() ** 2 - 8 + waves + 12 * torch.exp(-20 * (1 + east.cos() * north.cos()))


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), tk.ScaleKernel(kernel, outputscale=50)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


torch.manual_seed(0)
stations = torch.stack([360 * torch.rand(1500) - 180, (2 * torch.rand(1500) - 1).asin().rad2deg()], -1)
stations = stations[(stations[:, 0] < 160) | (stations[:, 1].abs() > 30)]  # An ocean, west of the date line.
readings = field(stations) + 0.5 * torch.randn(len(stations))
grid = torch.cartesian_prod(torch.linspace(-180, 180, 121), torch.linspace(-90, 90, 61))

kernels = {
    "on the sphere": tk.SphericalKernel(tk.MaternKernel(lengthscale=3000), EARTH_RADIUS),
    "on the flat map": tk.MaternKernel(lengthscale=30),
}
maps = {}
for name, kernel in kernels.items():
    model = Model(stations, readings, kernel)
    tk.fit(model)
    with torch.no_grad():
        maps[name] = model.eval()(grid).mean
    print(f"RMSE {name}: {(maps[name] - field(grid)).square().mean().sqrt():.2f}, with {kernel}")

figure, panels = plt.subplots(1, 3, figsize=(13, 3.2), layout="constrained", subplot_kw={"projection": "mollweide"})
east, north = grid.deg2rad().T.reshape(2, 121, 61).numpy()
panels[0].pcolormesh(east, north, maps["on the sphere"].view(121, 61).numpy(), cmap="inferno")
panels[0].scatter(*stations.deg2rad().T.numpy(), s=0.5, color="white")
panels[0].set_title("The posterior mean, and the stations")
for panel, (name, mean) in zip(panels[1:], maps.items(), strict=True):
    errors = panel.pcolormesh(east, north, (mean - field(grid)).view(121, 61).numpy(), cmap="RdBu_r", vmin=-4, vmax=4)
    panel.set_title(f"The error {name}")
figure.colorbar(errors, shrink=0.7)
for panel in panels:
    panel.set(xticks=[], yticks=[])
figure.savefig("globe.png")

"""Forecasts CO2 at Mauna Loa with a composite kernel: a trend, a drifting season, and shorter irregularities.

The weekly record is by C. D. Keeling and T. P. Whorf, in the public domain, as statsmodels ships it.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import co2

import torchkernels as tk

torch.manual_seed(0)
record = co2.load_pandas().data.dropna()
years = torch.tensor((record.index.year + record.index.day_of_year / 365.25).to_numpy())
ppm = torch.tensor(record["co2"].to_numpy())
known = years < 1994
level, spread = ppm[known].mean(), ppm[known].std()


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        noise = gpytorch.constraints.GreaterThan(1e-6, initial_value=1e-3)
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=noise))
        season = tk.PeriodicKernel(period_length=1, lengthscale=2)
        season.raw_period_length.requires_grad_(False)
        # However they are nested, the five kernels are evaluated together in one pass.
        self.kernel = (
            tk.ScaleKernel(tk.RBFKernel(lengthscale=50), outputscale=10)
            + tk.ScaleKernel(season * tk.RBFKernel(lengthscale=90), outputscale=0.04)
            + tk.ScaleKernel(tk.RQKernel(lengthscale=1.2), outputscale=0.003)
            + tk.ScaleKernel(tk.MaternKernel(0.5, lengthscale=0.1), outputscale=0.0003)
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


model = Model(years[known], (ppm[known] - level) / spread).double()
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(30):
    optimiser.zero_grad()
    (-mll(model(*model.train_inputs), model.train_targets)).backward()
    optimiser.step()

future = torch.linspace(1994, 2012, 900, dtype=torch.float64)
with torch.no_grad():
    error = model.eval()(years[~known]).mean * spread + level - ppm[~known]
    forecast = model.likelihood(model(future))
    low, high = (bound * spread + level for bound in forecast.confidence_region())
print(model.kernel)
print(f"RMSE of the forecast for 1994-2001: {error.square().mean().sqrt():.2f} ppm")

plt.figure(figsize=(8, 4), layout="constrained")
plt.plot(years[known], ppm[known], "k.", markersize=1.5, label="fitted")
plt.plot(years[~known], ppm[~known], "r.", markersize=1.5, label="held out")
plt.fill_between(future, low, high, alpha=0.4, label="forecast ± 2σ")
plt.gca().set(xlabel="year", ylabel="CO2 (ppm)")
plt.legend(markerscale=5)
plt.savefig("co2_forecast.png")

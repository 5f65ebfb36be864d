"""Declares a kernel whose lengthscale depends on the input, and fits it to a signal that speeds up."""

import gpytorch
import matplotlib.pyplot as plt
import torch

import torchkernels as tk
from torchkernels.testing import check_kernel


class GibbsKernel(tk.FormulaKernel):
    """(2ab/(a² + b²))^(d/2) · exp(−‖x − y‖²/(a² + b²)), where a and b are the lengthscales at x and y."""

    scale = tk.Hyperparameter(0.2)
    positive_definite, stationary = True, False

    def __init__(self, num_dims, **options):
        super().__init__(**options)
        self.network = torch.nn.Sequential(torch.nn.Linear(num_dims, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1, False))

    def lengthscale_at(self, x):
        return self.scale.unsqueeze(-1) * self.network(x.to(self.scale.dtype)).exp()

    def express(self, pair, **_):
        def profile(r, product, squares):
            return (2 * product / squares) ** (pair.num_dims / 2) * torch.exp(-(r**2) / squares)

        # The network runs once for each point. A pair sees only these three numbers.
        product = pair.dot(features=self.lengthscale_at)
        squares = pair.sum(lambda x: self.lengthscale_at(x) ** 2)
        return pair.apply(profile, pair.distance(), product=product, squares=squares)


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = tk.ScaleKernel(kernel)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


def signal(x):
    return torch.sin(8 * torch.exp(2.2 * x[:, 0]))


torch.manual_seed(0)
check_kernel(GibbsKernel(2), num_dims=2, backend="numba")

x, grid = 2 * torch.rand(200, 1) - 1, torch.linspace(-1, 1, 600)[:, None]
y, gibbs = signal(x) + 0.15 * torch.randn(len(x)), GibbsKernel(1)
figure, panels = plt.subplots(3, figsize=(8, 6), layout="constrained", sharex=True)
for panel, name, kernel in zip(panels, ("one", "a varying"), (tk.RBFKernel(lengthscale=0.1), gibbs), strict=False):
    model = Model(x, y, kernel)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(200):
        optimiser.zero_grad()
        (-mll(model(x), y)).backward()
        optimiser.step()
    with torch.no_grad():
        posterior = model.eval()(grid)
        panel.fill_between(grid[:, 0].numpy(), *torch.stack(posterior.confidence_region()).numpy(), alpha=0.3)
        panel.plot(grid.numpy(), posterior.mean.numpy(), x.numpy(), y.numpy(), "k.", markersize=2)
        panel.set_title(f"With {name} lengthscale")
        print(f"RMSE with {name} lengthscale: {(posterior.mean - signal(grid)).square().mean().sqrt():.3f}")
panels[2].semilogy(grid.numpy(), gibbs.lengthscale_at(grid).detach().numpy())
panels[2].set_title("The learnt lengthscale")
figure.savefig("varying_lengthscale.png")

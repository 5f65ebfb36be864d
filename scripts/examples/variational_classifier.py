"""A sparse variational GP classifier, which also learns how smooth the boundary is."""

import gpytorch
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import make_moons

import torchkernels as tk

torch.manual_seed(0)
points, labels = (torch.tensor(part, dtype=torch.float32) for part in make_moons(3000, noise=0.25, random_state=0))
x, y = points[:2000], labels[:2000]


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, inducing_points):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing_points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing_points, distribution))
        self.kernel = tk.ScaleKernel(tk.MaternKernel(1.5, learn_nu=True))
        self.likelihood = gpytorch.likelihoods.BernoulliLikelihood()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


model = Model(x[:40].clone())
elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(y))
optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(200):
    optimiser.zero_grad()
    (-elbo(model(x), y)).backward()
    optimiser.step()

across, up = torch.linspace(-2, 3, 120), torch.linspace(-1.5, 2, 90)
with torch.no_grad():
    guesses = model.likelihood(model.eval()(points[2000:])).probs > 0.5
    probabilities = model.likelihood(model(torch.cartesian_prod(across, up))).probs.view(120, 90)
print(model.kernel)
print(f"Held-out accuracy: {(guesses == labels[2000:]).float().mean():.1%}")

plt.figure(figsize=(6.5, 4), layout="constrained")
contours = plt.contourf(across.numpy(), up.numpy(), probabilities.mT.numpy(), 20, cmap="RdBu_r")
plt.colorbar(contours, label="probability of red")
plt.scatter(*x[:400].mT.numpy(), c=y[:400].numpy(), cmap="bwr", s=12, edgecolors="white", linewidths=0.4)
plt.savefig("variational_classifier.png")

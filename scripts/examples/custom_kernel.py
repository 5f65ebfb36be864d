"""Declares a kernel that the package lacks, checks it, and fits it to a signal with a long memory."""

import gpytorch
import matplotlib.pyplot as plt
import torch

import torchkernels as tk
from torchkernels.testing import check_kernel


class DagumKernel(tk.DistanceKernel):
    """1 − (1 + r^−β)^−γ. β·γ sets the roughness, and β how slowly the correlation dies out."""

    beta = tk.Hyperparameter(0.5, tk.UpTo(1))
    gamma = tk.Hyperparameter(0.5, tk.UpTo(1))

    def formula(self, r, beta, gamma):
        return 1 - (r**beta / (1 + r**beta)) ** gamma


# The same battery that the built-in kernels pass: values, products, gradients and batches on the compiled path.
check_kernel(DagumKernel(), backend="numba")


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(y, 1e-3)))
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


torch.manual_seed(0)
x, truth = torch.linspace(0, 100, 1200), DagumKernel(beta=0.9, gamma=0.8)
with torch.no_grad():
    y = truth(x).add_jitter(1e-3).cholesky() @ torch.randn(len(x))

model = Model(x, y, DagumKernel())
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
for _ in range(80):
    optimiser.zero_grad()
    (-mll(model(x), y)).backward()
    optimiser.step()
print(f"True:   {truth}\nFitted: {model.kernel}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained", width_ratios=(2, 1))
left.plot(x.numpy(), y.numpy(), linewidth=0.5)
left.set_title("The signal")
with torch.no_grad():
    for label, kernel in (("true", truth), ("fitted", model.kernel)):
        right.plot(x[:150].numpy(), kernel(x[:150], x[:1]).to_dense().numpy(), label=label)
right.set(title="Its covariance", xlabel="distance")
right.legend()
figure.savefig("custom_kernel.png")

"""Deep kernel learning: a network maps handwritten digits to two features, and an exact GP predicts their value.

The digits are by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as scikit-learn ships them.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits

import torchkernels as tk

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
pixels, digits = (torch.tensor(part, dtype=torch.float32, device=device) for part in load_digits(return_X_y=True))
train, test = torch.randperm(len(digits)).split([1200, len(digits) - 1200])
x, y = pixels / 16, (digits - 4.5) / 3


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.network = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 2))
        self.kernel = tk.ScaleKernel(tk.MaternKernel())

    def forward(self, x):
        # The gradient flows through the kernel's inputs into the network.
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(self.network(x)))


model = Model(x[train], y[train]).to(device)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(120):
    optimiser.zero_grad()
    (-mll(model(*model.train_inputs), model.train_targets)).backward()
    optimiser.step()

with torch.no_grad():
    predicted, features = 3 * model.eval()(x[test]).mean + 4.5, model.network(x[test]).cpu()
error = (predicted - digits[test]).square().mean().sqrt()
print(f"Held-out RMSE: {error:.2f} (guessing the mean: {digits[test].std():.2f})")

plt.figure(figsize=(5.5, 4.5), layout="constrained")
plt.colorbar(plt.scatter(*features.mT, c=digits[test].cpu(), cmap="tab10", s=10, vmin=-0.5, vmax=9.5), label="digit")
plt.title("Held-out digits in the learnt features")
plt.savefig("deep_kernel.png")

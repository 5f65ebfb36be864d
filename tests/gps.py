"""Small models that are built alike from our kernels or from GPyTorch's."""

import contextlib

import gpytorch
import torch


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood=None, features=None, batch_shape=()):
        super().__init__(x, y, likelihood or gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch_shape))
        self.mean = gpytorch.means.ConstantMean(batch_shape=torch.Size(batch_shape))
        self.kernel, self.features = kernel, features or torch.nn.Identity()

    def forward(self, x):
        x = self.features(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class MultitaskGP(ExactGP):
    def forward(self, x):
        mean = self.mean(x).unsqueeze(-1).expand(*x.shape[:-1], self.likelihood.num_tasks)
        return gpytorch.distributions.MultitaskMultivariateNormal(mean, self.kernel(x))


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, kernel, likelihood):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing), mean_init_std=0)
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, distribution))
        self.kernel, self.likelihood = kernel, likelihood

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


def data(n, d=2, dtype=torch.float64, device="cpu"):
    x = torch.rand(n, d, dtype=dtype)
    return x.to(device), ((6 * x).sin().sum(-1) + 0.1 * torch.randn(n, dtype=dtype)).to(device)


def loss(model):
    model.train()
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return -mll(model(*model.train_inputs), model.train_targets).sum()


def gradient(value, model):
    return torch.cat(
        [slope.flatten() for slope in torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)]
    )


def predict(model, x):
    model.eval()
    with torch.no_grad():
        posterior = model(x)
        return posterior.mean, posterior.variance


@contextlib.contextmanager
def cholesky():
    with gpytorch.settings.max_cholesky_size(10**6):
        yield


def iterative():
    return gpytorch.settings.max_cholesky_size(0)

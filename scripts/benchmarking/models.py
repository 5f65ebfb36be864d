"""The models of the cells, in each library's kernels."""

import re
from itertools import pairwise
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from torch import Tensor, nn

from .cells import OURS, Cell, make_kernel, namespace

TASKS, MOST_INDUCING, GRID_SIZE = 3, 512, 32
ADAM_STEPS, ADAM_RATE, WEIGHTS_RATE = 100, 0.1, 0.001
# The widths after the input. "network" is that of Wilson et al. (2016), as in GPyTorch's tutorial.
WIDTHS = {"deep": (64, 4), "network": (1000, 500, 50, 2)}
_VARIATIONAL_JITTER = 1e-4  # GPyTorch's for float32. The float64 reference needs the same.


class Exact(gpytorch.models.ExactGP):
    def __init__(
        self, x: Tensor, y: Tensor, kernel: Any, likelihood: Any = None, mean: Any = None, features: Any = None
    ) -> None:
        super().__init__(x, y, likelihood or GaussianLikelihood())
        self.mean, self.kernel, self.features = mean or gpytorch.means.ZeroMean(), kernel, features or nn.Identity()

    def forward(self, x: Tensor) -> Any:
        covariance = self.kernel(self.features(x))
        if isinstance(self.likelihood, MultitaskGaussianLikelihood):
            return MultitaskMultivariateNormal(x.new_zeros(len(x), self.likelihood.num_tasks), covariance)
        return MultivariateNormal(self.mean(x), covariance)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Any, likelihood: Any, inducing: Tensor) -> None:
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        strategy = gpytorch.variational.VariationalStrategy(
            self, inducing, distribution, jitter_val=_VARIATIONAL_JITTER
        )
        super().__init__(strategy)
        self.train_inputs, self.train_targets, self.kernel, self.likelihood = (x,), y, kernel, likelihood
        # At GPyTorch's start, which is the prior, the loss would not show a wrong covariance.
        nn.init.normal_(distribution.variational_mean)
        strategy.variational_params_initialized.fill_(1)

    def forward(self, x: Tensor) -> Any:
        return MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def _network(model: str, inputs: int) -> nn.Module:
    layers = [part for widths in pairwise((inputs, *WIDTHS[model])) for part in (nn.Linear(*widths), nn.ReLU())][:-1]
    return nn.Sequential(*layers, *[gpytorch.utils.grid.ScaleToBounds(-1, 1)] * (model == "network"))


def make_model(cell: Cell, library: str, x: Tensor, y: Tensor) -> Any:
    """None if `library` has no such kernel."""
    k, d = namespace(OURS if library == OURS else "stock"), x.shape[-1]
    batch = {"batch_shape": x.shape[:-2]} if cell.batch else {}
    axes = WIDTHS.get(cell.model, [d])[-1]
    base = make_kernel(cell.kernel, library, d, None, **batch, ard_num_dims=axes if cell.ard else None)
    if base is None:
        return None
    kernel, likelihood = k.ScaleKernel(base, **batch), GaussianLikelihood(**batch)
    if cell.noise:
        first = next(part for part in base.modules() if getattr(part, "has_lengthscale", False))
        first.lengthscale, kernel.outputscale, likelihood.noise = cell.lengthscale, 1.0, cell.noise
    inducing = x[: cell.inducing or min(len(x) // 4, MOST_INDUCING)].clone()
    match cell.model:
        case "exact":
            model = Exact(x, y, kernel, likelihood, gpytorch.means.ConstantMean() if cell.work == "fit" else None)
        case "trend":
            model = Exact(x, y, kernel, likelihood, gpytorch.means.LinearMean(d))
        case "deep" | "network":
            model = Exact(x, y, kernel, likelihood, features=_network(cell.model, d))
        case "multitask":
            tasks = torch.stack([y, y.square(), -y], -1)
            model = Exact(x, tasks, k.MultitaskKernel(base, TASKS), MultitaskGaussianLikelihood(TASKS))
        case "gradients":
            model = Exact(x, y, kernel, MultitaskGaussianLikelihood(d + 1))
        case "SGPR":
            model = Exact(x, y, k.InducingPointKernel(kernel, inducing, likelihood), likelihood)
        case "SKI":
            model = Exact(x, y, gpytorch.kernels.GridInterpolationKernel(kernel, GRID_SIZE, d), likelihood)
        case "SVGP":
            model = Variational(x, y, kernel, likelihood, inducing)
        case "classifier":
            model = Variational(x, (y > 0).to(y), kernel, BernoulliLikelihood(), inducing)
    return model.to(x)


def losses(model: Any) -> Tensor:
    """In nats a point, for each member of a batch."""
    if isinstance(model, Variational):
        objective = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(model.train_targets))
    else:
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return -objective(model(*model.train_inputs), model.train_targets)


def step(model: Any) -> Tensor:
    model.zero_grad()
    found = losses(model)
    found.sum().backward()
    return found.detach()


def rate(parameter_name: str) -> float:
    return ADAM_RATE if re.search(r"raw_|^mean\.", parameter_name) else WEIGHTS_RATE


def adam(model: Any) -> None:
    """The loop of GPyTorch's tutorials."""
    optimiser = torch.optim.Adam([{"params": value, "lr": rate(name)} for name, value in model.named_parameters()])
    for _ in range(ADAM_STEPS):
        step(model)
        optimiser.step()

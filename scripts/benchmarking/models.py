"""Workloads on whole models: training steps, predictions and BoTorch's acquisition."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import gpytorch
import torch
from gpytorch import kernels as stock
from torch import Tensor

from torchkernels.command.datasets import read_csv, standardised, terrain
from torchkernels.testing import relative_error

from .cells import OURS, Cell, make_kernel, namespace
from .measure import Job

TASKS, TEST_POINTS, FITTING_STEPS = 3, 1000, 100
FITTING_POINTS = {"cpu": 2000, "cuda": 4000}


class Exact(gpytorch.models.ExactGP):
    def __init__(
        self, x: Tensor, y: Tensor, kernel: Any, likelihood: Any, features: torch.nn.Module | None = None
    ) -> None:
        super().__init__(x, y, likelihood)
        self.kernel, self.features = kernel, features or torch.nn.Identity()

    def forward(self, x: Tensor) -> Any:
        covariance = self.kernel(self.features(x))
        if isinstance(self.likelihood, gpytorch.likelihoods.MultitaskGaussianLikelihood):
            return gpytorch.distributions.MultitaskMultivariateNormal(x.new_zeros(len(x), TASKS), covariance)
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), covariance)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, inducing: Tensor, kernel: Any, likelihood: Any) -> None:
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, distribution))
        self.kernel, self.likelihood = kernel, likelihood

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


@cache
def load_data(name: str, n: int, d: int, folder: Path, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Training inputs and targets, and test inputs. A file gives nine tenths of its rows, or the first `n` of those."""
    generator = torch.Generator().manual_seed(0)
    if name in ("normal", "uniform"):
        x = (torch.randn if name == "normal" else torch.rand)(n + TEST_POINTS, d, generator=generator)
        y = (3 * x).sin().sum(1) / d**0.5 + 0.1 * torch.randn(len(x), generator=generator)
    else:
        x, y, *_ = terrain() if name == "terrain" else read_csv(folder / f"{name}.csv.gz")
        order, n = torch.randperm(len(x), generator=generator), n or len(x) * 9 // 10
        x, y = (standardised(part, part)[order].float() for part in (x, y))
    return x[:n].to(device), y[:n].to(device), x[-TEST_POINTS:].to(device)


def _model(cell: Cell, library: str, x: Tensor, y: Tensor) -> Any:
    k, d = namespace(OURS if library == OURS else "stock"), x.shape[-1]
    batch = {"batch_shape": torch.Size([cell.batch])} if cell.batch else {}
    base = make_kernel(cell.kernel, library, d, None, **batch, ard_num_dims=4 if cell.model == "deep" else d)
    if base is None:
        return None
    kernel, likelihood = k.ScaleKernel(base, **batch), gpytorch.likelihoods.GaussianLikelihood(**batch)
    inducing = x[: min(len(x) // 4, 512)].clone()
    builders = {
        "exact": lambda: Exact(x, y.expand(cell.batch, -1) if batch else y, kernel, likelihood),
        "deep": lambda: Exact(
            x,
            y,
            kernel,
            likelihood,
            torch.nn.Sequential(torch.nn.Linear(d, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)),
        ),
        "multitask": lambda: Exact(
            x,
            torch.stack([y, y.square(), -y], -1),
            k.MultitaskKernel(base, TASKS),
            gpytorch.likelihoods.MultitaskGaussianLikelihood(TASKS),
        ),
        "SGPR": lambda: Exact(x, y, stock.InducingPointKernel(kernel, inducing, likelihood), likelihood),
        "SKI": lambda: Exact(x, y, stock.GridInterpolationKernel(kernel, 32, d), likelihood),
        "SVGP": lambda: Variational(inducing, kernel, likelihood),
        "classifier": lambda: Variational(inducing, kernel, gpytorch.likelihoods.BernoulliLikelihood()),
    }
    model = builders[cell.model]().to(x.device, x.dtype)
    if cell.noise:
        base.lengthscale, kernel.outputscale, likelihood.noise = cell.lengthscale, 1.0, cell.noise
    return model


def _loss(model: Any, x: Tensor, y: Tensor) -> Tensor:
    if isinstance(model, Exact):
        return -gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets).sum()
    y = (y > 0).to(y) if isinstance(model.likelihood, gpytorch.likelihoods.BernoulliLikelihood) else y
    return -gpytorch.mlls.VariationalELBO(model.likelihood, model, len(y))(model(x), y)


@cache
def _state(name: str, n: int, d: int, fitted: bool, folder: Path, device: torch.device) -> dict[str, Tensor]:
    x, y, _ = load_data(name, n, d, folder, device)
    size = 10_000 if name == "terrain" else FITTING_POINTS[device.type]
    model = _model(Cell(group=""), OURS, x[:size], y[:size])
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(FITTING_STEPS * fitted):
        optimiser.zero_grad()
        _loss(model, x[:size], y[:size]).backward()
        optimiser.step()
    return model.state_dict()


@cache
@torch.no_grad()
def _exact(name: str, n: int, d: int, fitted: bool, folder: Path, device: torch.device) -> tuple[Tensor, ...]:
    """Loss, mean and variance by a float64 Cholesky factorisation of GPyTorch's own kernel."""
    x, y, test_x = (part.double() for part in load_data(name, n, d, folder, device))
    model = _model(Cell(group=""), "stock", x, y)
    model.load_state_dict(_state(name, n, d, fitted, folder, device))
    matrix = x.new_empty(len(x), len(x))
    for block, rows in zip(matrix.split(1024), x.split(1024), strict=True):
        block.copy_(model.kernel(rows, x).to_dense())
    matrix.diagonal().add_(model.likelihood.noise)
    factor = torch.linalg.cholesky(matrix)
    del matrix
    half = torch.linalg.solve_triangular(
        factor, torch.cat([y[:, None], model.kernel(x, test_x).to_dense()], 1), upper=False
    )
    loss = (half[:, 0].square().sum() / 2 + factor.diagonal().log().sum()) / len(x) + math.log(2 * math.pi) / 2
    return loss, half[:, 1:].mT @ half[:, 0], model.kernel(test_x, diag=True) - half[:, 1:].square().sum(0)


def model_job(cell: Cell, library: str, device: torch.device, folder: Path) -> Job | None:
    x, y, test_x = (
        part.to(getattr(torch, cell.dtype)) for part in load_data(cell.data, cell.n, cell.d, folder, device)
    )
    if cell.work == "acquisition":
        return _acquisition(cell, library, x, y)
    model = _model(cell, library, x, y)
    if model is None:
        return None
    key = cell.data, cell.n, cell.d, cell.fitted, folder, device
    judged = cell.model == "exact" and cell.kernel == "Matern52" and not (cell.batch or cell.noise) and len(x) <= 50_000
    if judged:
        model.load_state_dict(_state(*key))

    def step(_: None) -> Tensor:
        model.zero_grad()
        loss = _loss(model, x, y)
        loss.backward()
        return loss.detach()

    def predict(_: None) -> tuple[Tensor, Tensor]:
        model.train().eval()
        with torch.no_grad(), gpytorch.settings.fast_pred_var():
            posterior = model(test_x)
            return posterior.mean, posterior.variance

    def errors(result: Any) -> dict[str, float]:
        if not judged:
            return {}
        loss, mean, variance = _exact(*key)
        if cell.work == "step":
            return {"loss_error": abs(result - loss).item()}
        ratios = (result[1] / variance - 1).abs()
        return {
            "mean_error": relative_error(result[0], mean),
            "median_variance_error": ratios.median().item(),
            "worst_variance_error": ratios.max().item(),
        }

    return Job(step if cell.work == "step" else predict, errors)


def within_contract(cell: Cell, record: dict[str, Any]) -> bool:
    limits = {"loss_error": 0.005, "mean_error": 1e-3, "median_variance_error": 0.01, "worst_variance_error": 0.05}
    return all(record.get(name, 0) <= limit for name, limit in limits.items())


def too_large(cell: Cell, library: str, memory: int, device: torch.device, folder: Path) -> bool:
    stores = library == "stock" and cell.model in ("exact", "deep", "multitask")
    return (
        stores and 44 * max(1, cell.batch) * len(load_data(cell.data, cell.n, cell.d, folder, device)[0]) ** 2 > memory
    )


def _acquisition(cell: Cell, library: str, x: Tensor, y: Tensor) -> Job:
    # Importing BoTorch changes GPyTorch's settings for good, so these cells come last in a config.
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.models import SingleTaskGP

    k = namespace(library)
    model = SingleTaskGP(x, y[:, None], covar_module=k.ScaleKernel(k.MaternKernel(2.5, ard_num_dims=cell.d)))
    acquisition = qLogExpectedImprovement(model, y.max())
    candidates = torch.rand(cell.batch, cell.m, cell.d).to(x).requires_grad_()
    return Job(lambda _: torch.autograd.grad(acquisition(candidates).sum(), candidates), lambda _: {})

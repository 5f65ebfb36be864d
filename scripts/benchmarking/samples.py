"""Joint draws beside GPyTorch's two methods (`peers`), and beside a training step at 100,000 points (`large`).

Run it from scripts/ as `python -m benchmarking.samples [large | peers [METHOD ...]]`.
"""

import contextlib
import sys
import warnings
from functools import partial
from typing import Any

import gpytorch
import torch
from torch import Tensor

import torchkernels as tk

from .measure import Job, first_call

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DRAWS, NOISE, JITTER, SUBSET = 16, 0.01, 1e-8, 500


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernels: Any, nu: float, lengthscale: float) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = kernels.MaternKernel(nu)
        self.to(x)
        self.kernel.lengthscale, self.likelihood.noise = lengthscale, NOISE

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


def data(observations: int, points: int, axes: int) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.rand(observations + points, axes, device=DEVICE)
    y = (6 * x[:observations]).sin().sum(-1) / axes**0.5 + NOISE**0.5 * torch.randn(observations, device=DEVICE)
    return x[:observations], y, x[observations:]


@torch.no_grad()
def draw(model: Model, points: Tensor, count: int, prior: bool = False) -> Tensor:
    with gpytorch.settings.prior_mode(prior):
        return model.eval()(points).sample(torch.Size([count]))


@torch.no_grad()
def whitened(exact: Model, points: Tensor, prior: bool, size: int, draws: Tensor) -> dict[str, float]:
    """The mean square of draws that a float64 factor has whitened, on a scattered and a packed subset. 1 is right."""
    subsets = {"scattered": torch.arange(size), "packed": (points - points[0]).norm(dim=1).argsort()[:size]}
    found = {}
    for name, index in subsets.items():
        with gpytorch.settings.prior_mode(prior):
            law = exact.eval()(points[index].double())
        factor = torch.linalg.cholesky(law.covariance_matrix + JITTER * torch.eye(size, device=DEVICE).double())
        white = torch.linalg.solve_triangular(factor, (draws[:, index] - law.mean).mT, upper=False)
        found[name] = white.square().mean().item()
    return found


def show(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def peers() -> None:
    """At 10,000 points, with 500 observations, which GPyTorch solves exactly. Its quadrature makes one draw only."""
    methods = {
        "torchkernels": (tk, DRAWS, contextlib.nullcontext),
        "Lanczos": (gpytorch.kernels, DRAWS, contextlib.nullcontext),
        "ciq_samples": (gpytorch.kernels, 1, partial(gpytorch.settings.ciq_samples, True)),
    }
    show("d", "Law", "Method", "Draws", "Seconds", "Scattered", "Packed")
    for axes, *shape in ((2, 1.5, 0.1), (8, 2.5, 0.7)):
        x, y, points = data(500, 10_000, axes)
        exact = Model(x.double(), y.double(), gpytorch.kernels, *shape)
        for prior in (True, False):
            draw(Model(x, y, tk, *shape), points, DRAWS, prior)  # Compiles.
            for name, (kernels, count, setting) in methods.items():
                if sys.argv[2:] and name not in sys.argv[2:]:
                    continue
                job = Job(
                    partial(draw, points=points, count=count, prior=prior),
                    partial(whitened, exact, points, prior, SUBSET),
                    partial(Model, x, y, kernels, *shape),
                )
                with setting(), warnings.catch_warnings(action="ignore"):
                    found = first_call(job, DEVICE)
                law = "prior" if prior else "posterior"
                show(axes, law, name, count, found["ms"] / 1e3, found["scattered"], found["packed"])


def large() -> None:
    """100,000 points and as many observations, in the plane. Each job starts from a new model."""

    def step(model: Model) -> None:
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        mll(model(*model.train_inputs), model.train_targets).backward()

    def jobs(size: int) -> dict[str, Job]:
        x, y, points = data(size, size, 2)
        runs = {
            "A training step": step,
            f"{DRAWS} posterior draws": partial(draw, points=points, count=DRAWS),
            f"{DRAWS} paths, evaluated once": lambda model: tk.sample_paths(model, DRAWS)(points),
        }
        return {name: Job(run, lambda _: {}, partial(Model, x, y, tk, 1.5, 0.1)) for name, run in runs.items()}

    for job in jobs(15_000).values():
        first_call(job, DEVICE)  # Compiles.
    show("Job", "Seconds", "Added GiB")
    for name, job in jobs(100_000).items():
        found = first_call(job, DEVICE)
        show(name, found["ms"] / 1e3, found["peak_mib"] / 1024)


if __name__ == "__main__":
    for part in [{"peers": peers, "large": large}[sys.argv[1]]] if sys.argv[1:] else [peers, large]:
        part()

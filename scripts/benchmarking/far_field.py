"""Products in few dimensions beside all pairs (`products`), and steps on a time series beside celerite2 (`series`).

Run it from scripts/ as `python -m benchmarking.far_field [products | series]`.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gpytorch
import torch
from torch import Tensor

import torchkernels as tk
from torchkernels.testing import relative_error

from .measure import Job, first_call, timings
from .samples import DEVICE, show

COLUMNS = 16
ROWS = 2000  # So few rows visit all pairs, whatever the columns.
STAMPS, NOISE, PERIOD = 100_000, 0.01, 100.0


def uniform(size: int, axes: int) -> Tensor:
    return torch.rand(size, axes)


def clustered(size: int, axes: int) -> Tensor:
    spreads = 10 ** (-1 - 2 * torch.rand(size, 1))
    return torch.rand(40, axes)[torch.randint(40, (size,))] + torch.randn(size, axes) * spreads


def _milliseconds(run: Callable[[], Any], seconds: float = 0.5) -> float:
    return timings({"job": Job(lambda _: run(), lambda _: {})}, DEVICE, seconds)["job"]["ms"]


@torch.no_grad()
def product(points: Callable[[int, int], Tensor], size: int, axes: int, nu: float, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    x, v = points(size, axes).to(DEVICE, dtype), torch.randn(size, COLUMNS).to(DEVICE, dtype)
    kernel = tk.MaternKernel(nu, lengthscale=0.1).to(DEVICE, dtype)
    matrix, rows = kernel(x).evaluate_kernel(), kernel(x[:ROWS], x).evaluate_kernel()
    exact = rows[:200].double() @ v.double()
    rows @ v  # Compiles.
    assert rows.density() == 1
    first = first_call(Job(lambda _: matrix @ v, lambda found: {"error": relative_error(found[:200], exact)}), DEVICE)
    later, everything = _milliseconds(lambda: matrix @ v), _milliseconds(lambda: rows @ v) * size / ROWS
    times = [f"{value:,.0f}" for value in (first["ms"], later, everything, everything / later, first["peak_mib"])]
    show(points.__name__, f"{size:,}", axes, nu, str(dtype).removeprefix("torch."), *times, f"{first['error']:.0e}")


def products() -> None:
    """Matérn at a lengthscale of 0.1. The first product includes planning. All pairs are scaled up from `ROWS`."""
    tk.MaternKernel()(x := torch.rand(30_000, 2, device=DEVICE)) @ x  # Warms up.
    show("Points", "N", "d", "ν", "dtype", "First, ms", "Later, ms", "All pairs, ms", "Ratio", "MiB", "Error")
    for size, axes in ((100_000, 2), (131_072, 2), (1_000_000, 2), (100_000, 3), (1_000_000, 3), (1_000_000, 1)):
        product(uniform, size, axes, 2.5, torch.float32)
    product(uniform, 131_072, 2, 0.5, torch.float32)
    product(clustered, 131_072, 2, 2.5, torch.float32)
    product(uniform, 131_072, 2, 2.5, torch.float64)


class Series(gpytorch.models.ExactGP):
    def __init__(self, times: Tensor, y: Tensor, kernel: gpytorch.kernels.Kernel) -> None:
        super().__init__(times, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel, self.likelihood.noise = tk.ScaleKernel(kernel, outputscale=1.0), NOISE

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))

    def step(self) -> float:
        loss = -gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)(
            self(*self.train_inputs), self.train_targets
        )
        loss.backward()
        return loss.item()


def _celerite_loss(times: Tensor, y: Tensor, lengthscale: float) -> float:
    import celerite2

    process = celerite2.GaussianProcess(
        celerite2.terms.Matern32Term(sigma=1.0, rho=lengthscale, eps=1e-3 / lengthscale)
    )
    process.compute(times.double().cpu().numpy(), diag=NOISE)
    return -process.log_likelihood(y.double().cpu().numpy()) / len(y)


def series() -> None:
    """The mean gap is 1. Our step is a loss and its gradient. celerite2's NumPy interface gives the loss alone."""
    kernels = {
        "Matérn-3/2": lambda length: tk.MaternKernel(1.5, lengthscale=length),
        "RQ": lambda length: tk.RQKernel(lengthscale=length),
        "Matérn-3/2 × periodic": lambda length: (
            tk.MaternKernel(1.5, lengthscale=length) * tk.PeriodicKernel(period_length=PERIOD, lengthscale=1.0)
        ),
    }
    torch.manual_seed(0)
    times = (torch.rand(STAMPS, device=DEVICE) * STAMPS).sort().values
    show("Kernel", "Lengthscale", "Step, ms", "Loss", "celerite2, ms", "Its loss")
    for name, make in kernels.items():
        for length in (50.0, 500.0, 5000.0):
            y = math.sqrt(2) * (times / length).sin() + NOISE**0.5 * torch.randn_like(times)
            model, peer = Series(times, y, make(length)).to(DEVICE), ["–", "–"]
            if name == "Matérn-3/2":
                theirs = partial(_celerite_loss, times, y, length)
                peer = [f"{theirs():.4f}", f"{_milliseconds(theirs):.1f}"][::-1]
            loss = model.step()  # Compiles.
            show(name, f"{length:,.0f}", f"{_milliseconds(model.step):,.0f}", f"{loss:.4f}", *peer)


if __name__ == "__main__":
    for part in [{"products": products, "series": series}[sys.argv[1]]] if sys.argv[1:] else [products, series]:
        part()

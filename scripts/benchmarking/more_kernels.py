"""Times spectral mixtures, gradients, SGPR and more. From scripts/: python -m benchmarking.more_kernels PART"""

import argparse
import resource
import time
from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from gpytorch import kernels as stock
from torch import Tensor

import torchkernels as tk

from .measure import Job, timings

Make = Callable[[Any], Any]
PRODUCTS: list[tuple[str, Make, int, list[int]]] = [
    ("SpectralMixture, 4 components", lambda k: k.SpectralMixtureKernel(4), 1, [100, 4000]),
    ("SpectralMixture, 4 components", lambda k: k.SpectralMixtureKernel(4, 3), 3, [100, 2000]),
    ("SpectralMixture, 4 components", lambda k: k.SpectralMixtureKernel(4, 10), 10, [1000]),
    ("RBFKernelGrad", lambda k: k.RBFKernelGrad(), 10, [20, 500]),
    ("Matern52KernelGrad", lambda k: k.Matern52KernelGrad(ard_num_dims=3), 3, [20, 1000]),
    ("PiecewisePolynomial", lambda k: k.PiecewisePolynomialKernel(), 2, [100, 4000]),
    ("HammingIMQ, 10 letters of 4", lambda k: k.HammingIMQKernel(4), 40, [100, 1000]),
]
COLUMNS = 16


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Any, likelihood: Any) -> None:
        super().__init__(x, y, likelihood)
        self.kernel = kernel

    def forward(self, x: Tensor) -> Any:
        if self.train_targets.dim() == 1:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))
        return gpytorch.distributions.MultitaskMultivariateNormal(x.new_zeros(len(x), x.shape[1] + 1), self.kernel(x))

    def step(self) -> None:
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self.train())
        mll(self(*self.train_inputs), self.train_targets).backward()

    @torch.no_grad()
    def predict(self, x: Tensor, variances: bool = True) -> Tensor:
        """From a cold cache."""
        posterior = self.train().eval()(x)
        return posterior.variance if variances else posterior.mean


def _compare(label: str, work: Callable[[Any], Callable[[], Any]], options: argparse.Namespace) -> None:
    runs = {"ours": work(tk), "stock": work(stock)}
    for run in runs.values():
        run()
    jobs = {name: Job(lambda _, run=run: run(), dict) for name, run in runs.items()}
    ours, theirs = (found["ms"] for found in timings(jobs, torch.device("cpu"), options.seconds).values())
    print(f"| {label} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.1f}× |", flush=True)


def products(options: argparse.Namespace) -> None:
    """kernel(x) @ v, from the points on."""
    for name, make, d, sizes in PRODUCTS:
        for n in sizes:
            x = torch.rand(n, d) if "Hamming" not in name else torch.eye(4)[torch.randint(4, (n, 10))].flatten(1)
            v = torch.randn(make(tk)(x).size(-1), COLUMNS)

            def work(k: Any, make: Make = make, x: Tensor = x, v: Tensor = v) -> Callable[[], Tensor]:
                kernel = make(k).requires_grad_(False)
                return lambda: kernel(x) @ v

            _compare(f"{name}, d={d}, N={n:,}", work, options)


def _sparse(k: Any, n: int, m: int, d: int, base: str = "MaternKernel") -> Model:
    torch.manual_seed(0)
    x, likelihood = torch.randn(n, d), gpytorch.likelihoods.GaussianLikelihood()
    kernel = k.InducingPointKernel(k.ScaleKernel(getattr(k, base)(ard_num_dims=d)), x[:m].clone(), likelihood)
    return Model(x, x.sin().sum(-1) / d**0.5 + 0.1 * torch.randn(n), kernel, likelihood)


def sparse(options: argparse.Namespace) -> None:
    """The inducing points of the Gaussian kernel in the plane are so close that each block is whitened."""
    for shape in [(100, 20, 2), (3000, 200, 8), (30_000, 700, 8), (30_000, 700, 2, "RBFKernel")]:
        label = "N={:,}, M={}, d={}".format(*shape) + ", RBF" * (len(shape) > 3)
        _compare(f"step, {label}", lambda k, shape=shape: _sparse(k, *shape).step, options)
        if len(shape) == 3:
            new = torch.randn(1000, shape[2])

            def work(k: Any, shape: tuple = shape, new: Tensor = new) -> Callable[[], Tensor]:
                model = _sparse(k, *shape)
                return lambda: model.predict(new)

            _compare(f"predict, {label}", work, options)


def _report(label: str, work: Callable[[], Any]) -> None:
    start = time.perf_counter()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{label}: {time.perf_counter() - start:.1f} s, the process's peak so far {peak:.2f} GiB", flush=True)


def million(_: argparse.Namespace) -> None:
    model = _sparse(tk, 10**6, 1000, 8)
    _report("SGPR step, N=1,000,000, M=1,000", model.step)
    _report("1,000 means and variances", lambda: model.predict(torch.randn(1000, 8)))


def gradients(_: argparse.Namespace) -> None:
    x, likelihood = torch.rand(5000, 20), gpytorch.likelihoods.MultitaskGaussianLikelihood(21)
    y = torch.cat([(3 * x).sin().sum(-1, keepdim=True) - 13, 3 * (3 * x).cos()], -1) / 3 + 0.1 * torch.randn(5000, 21)
    model = Model(x, y, tk.ScaleKernel(tk.RBFKernelGrad(ard_num_dims=20)), likelihood)
    _report("Step on values and gradients, N=5,000, d=20", model.step)
    _report("1,000 means of both", lambda: model.predict(torch.rand(1000, 20), variances=False))


def main() -> None:
    parts = {part.__name__: part for part in (products, sparse, million, gradients)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to repeat each timing")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.part in ("products", "sparse"):
        print("| | ms | stock, ms | Ratio |\n|---|---|---|---|")
    parts[options.part](options)


if __name__ == "__main__":
    main()

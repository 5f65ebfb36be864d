"""Seeded fitting problems of several kinds, and the loss that L-BFGS on a float64 Cholesky factor reaches on them.

`python -m benchmarking.fit_problems`, run in scripts/, compares `fit` and its standard errors with these references.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gpytorch
import torch
from torch import Tensor

import torchkernels as tk

from .models import Exact, losses, step


def _draw(kernel: Any, x: Tensor, noise: float) -> Tensor:
    with torch.no_grad():
        return torch.linalg.cholesky(kernel.double()(x).add_jitter(noise).to_dense()) @ torch.randn_like(x[:, 0])


def _ard(x: Tensor) -> Any:
    return tk.ScaleKernel(tk.MaternKernel(ard_num_dims=x.shape[1]))


def _with_priors() -> Any:
    prior = gpytorch.priors.GammaPrior
    return tk.ScaleKernel(tk.RBFKernel(lengthscale_prior=prior(3.0, 6.0)), outputscale_prior=prior(2.0, 0.15))


Recipe = Callable[[Tensor], tuple[Tensor, Any]]
KINDS: dict[str, tuple[int, Recipe]] = {
    "Matérn": (3, lambda x: (_draw(tk.MaternKernel(lengthscale=0.3), x, 0.01), _ard(x))),
    "irrelevant inputs": (8, lambda x: (_draw(tk.MaternKernel(lengthscale=0.4), x[:, :2], 0.03), _ard(x))),
    "noise at its bound": (2, lambda x: ((4 * x).sin().sum(1), _ard(x))),
    "learnt order": (
        2,
        lambda x: (
            _draw(tk.MaternKernel(1.2, lengthscale=0.2), x, 0.01),
            tk.ScaleKernel(tk.MaternKernel(learn_nu=True)),
        ),
    ),
    "periodic": (
        1,
        lambda x: (
            _draw(tk.PeriodicKernel(period_length=0.3), x, 0.05),
            tk.ScaleKernel(tk.PeriodicKernel(period_length=0.31)),
        ),
    ),
    "season and trend": (
        1,
        lambda x: (
            (25 * x[:, 0]).sin() + 3 * x[:, 0] ** 2 + 0.2 * torch.randn_like(x[:, 0]),
            tk.ScaleKernel(tk.PeriodicKernel(period_length=0.26) * tk.RBFKernel()) + tk.ScaleKernel(tk.RBFKernel()),
        ),
    ),
    "rational quadratic": (2, lambda x: (_draw(tk.RQKernel(lengthscale=0.15), x, 0.02), tk.ScaleKernel(tk.RQKernel()))),
    "priors": (4, lambda x: (_draw(tk.RBFKernel(lengthscale=0.5), x, 0.05), _with_priors())),
    "raw targets": (2, lambda x: (500 + 40 * _draw(tk.MaternKernel(lengthscale=0.3), x, 0.02), _ard(x))),
    "a step, with outliers": (
        2,
        lambda x: ((x[:, 0] > 0.5) + 0.05 * torch.empty_like(x[:, 0]).cauchy_().clamp(-20, 20), _ard(x)),
    ),
}


def problem(kind: str, size: int, seed: int) -> Exact:
    torch.manual_seed(seed)
    axes, recipe = KINDS[kind]
    x = torch.rand(size, axes, dtype=torch.float64)
    return Exact(x, *recipe(x), mean=gpytorch.means.ConstantMean()).double()


def lbfgs(model: Exact) -> float:
    optimiser = torch.optim.LBFGS(
        model.parameters(), max_iter=300, tolerance_change=1e-8, line_search_fn="strong_wolfe"
    )
    seen = []

    def closure() -> Tensor:
        seen.append(step(model).sum())
        return seen[-1]

    # Its line search cannot step back from parameters that have no loss.
    with suppress(tk.SolverError, ValueError):
        optimiser.step(closure)
    return min(seen).item()


def dense_standard_errors(model: Exact) -> dict[str, Tensor]:
    """From autograd's Hessian in the raw parameters, which at an optimum carries over to the constrained ones."""
    names, parameters, constraints = zip(*model.named_parameters_and_constraints(), strict=True)

    def gradient(value: Tensor) -> Tensor:
        return torch.cat([part.flatten() for part in torch.autograd.grad(value, parameters, create_graph=True)])

    hessian = torch.stack([gradient(slope) for slope in gradient(losses(model) * len(model.train_targets))])
    values = [raw if rule is None else rule.transform(raw) for raw, rule in zip(parameters, constraints, strict=True)]
    errors = (hessian.inverse().diagonal().sqrt() * gradient(sum(value.sum() for value in values)).abs()).detach()
    parts = errors.split([raw.numel() for raw in parameters])
    return {name: part.view_as(raw) for name, part, raw in zip(names, parts, parameters, strict=True)}


def main() -> None:
    warnings.simplefilter("ignore")
    for kind in KINDS:
        for seed, size in enumerate((60, 150, 400)):
            result, best = tk.fit(model := problem(kind, size, seed)), lbfgs(problem(kind, size, seed))
            dense = dense_standard_errors(model)
            ratios = torch.cat([(errors / dense[name]).flatten() for name, errors in result.standard_errors.items()])
            print(
                f"{kind}, N={size}: {result.evaluations} evaluations, loss {result.loss - best:+.4f} against L-BFGS"
                f"{' UNCONVERGED' * (not result.converged)}, "
                f"standard errors over the Hessian's {[round(ratio, 2) for ratio in ratios.tolist()]}",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Workloads on whole models: steps, predictions, fits, samples and BoTorch's acquisition."""

import itertools
from functools import cache, partial
from typing import Any

import gpytorch
import torch
from torch import Tensor

import torchkernels as tk
from torchkernels.testing import relative_error

from . import models
from .cells import OURS, Cell, namespace
from .measure import Job
from .peers import OUTSIDE
from .problem import Problem

# The solver's contract, but for the last three: the draws' are in standard errors.
LIMITS = {
    "loss_error": 0.005,
    "mean_error": 1e-3,
    "median_variance_error": 0.01,
    "worst_variance_error": 0.05,
    "scattered_error": 5,
    "packed_error": 5,
    "slope_error": 1e-6,
}
_WHITENED_POINTS, _SAMPLING_JITTER = 500, 1e-8
_STOCK_BYTES_PER_ENTRY = 44  # Measured on a training step.


def _step(problem: Problem, library: str) -> Job:
    model, calls = problem.model(library), itertools.count()
    start = {name: value.detach().clone() for name, value in model.named_parameters()}

    @torch.no_grad()
    def move() -> Any:
        """To and fro by a step of Adam: at parameters that stood still, our solver would reuse its last answer."""
        away = next(calls) % 2
        for name, value in model.named_parameters():
            value.copy_(start[name] + away * models.rate(name) * torch.randn_like(value).sign())
        return model

    return Job(models.step, lambda found: {"loss_error": (found - problem.exact_losses).abs().max().item()}, move)


def _predict(problem: Problem, library: str) -> Job:
    def predict(model: Any) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad(), gpytorch.settings.fast_pred_var():
            posterior = model.eval()(problem.data.test_x)
            return posterior.mean, None if problem.cell.model == "gradients" else posterior.variance

    return Job(predict, problem.prediction_errors, partial(problem.model, library))


def _fit(problem: Problem, library: str) -> Job:
    """The peers "stock" and "keops" take Adam's steps, and so does "Adam", on our kernels."""
    if library == "botorch":
        from botorch.fit import fit_gpytorch_mll

    def fit(model: Any) -> tuple[Any, tk.FitResult | None]:
        if library == OURS:
            return model, tk.fit(model)
        if library == "botorch":
            model.transform_inputs = lambda X: X  # BoTorch's loss asks its own models for this.
            fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
        else:
            models.adam(model)
        return model, None

    def errors(fitted: tuple[Any, tk.FitResult | None]) -> dict[str, float]:
        model, result = fitted
        with problem.reference(model.state_dict()) as exact:
            loss = models.losses(exact).item()
        if result is None:
            return {"loss": loss}
        return {"loss": loss, "loss_error": abs(result.loss - loss), "converged": result.converged}

    return Job(fit, errors, partial(problem.model, OURS if library == "Adam" else library))


def _draws(problem: Problem, library: str) -> Job:
    """The peer "ciq" is GPyTorch's contour quadrature, which makes one draw only."""
    work, points = problem.cell.work, problem.data.test_x
    count, size = 1 if library == "ciq" else problem.cell.columns, min(_WHITENED_POINTS, problem.checked, len(points))
    prior_mode = partial(gpytorch.settings.prior_mode, work == "prior")
    subsets = {"scattered_error": torch.arange(size)}
    if work != "paths":  # Random features do not resolve the differences between near points.
        subsets["packed_error"] = (points - points[0]).norm(dim=1).argsort()[:size]

    @torch.no_grad()
    def draw(model: Any) -> Tensor:
        if work == "paths":
            return tk.sample_paths(model, count)(points)
        with prior_mode(), gpytorch.settings.ciq_samples(library == "ciq"):
            return model.eval()(points).sample(torch.Size([count]))

    def error(draws: Tensor, index: Tensor) -> float:
        """By how many standard errors the mean square of the whitened draws is not 1."""
        with problem.reference() as model, prior_mode():
            law = model.eval()(points[index].double())
            factor = torch.linalg.cholesky(law.covariance_matrix + _SAMPLING_JITTER * torch.eye(size).to(law.mean))
        white = torch.linalg.solve_triangular(factor, (draws[:, index] - law.mean).mT, upper=False)
        return abs(white.square().mean().item() - 1) * (white.numel() / 2) ** 0.5

    return Job(
        draw,
        lambda draws: {name: error(draws, index) for name, index in subsets.items()},
        partial(problem.model, library),
    )


def _acquisition(problem: Problem, library: str) -> Job:
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.models import SingleTaskGP
    from botorch.sampling import SobolQMCNormalSampler

    cell, (x, y, *_) = problem.cell, problem.data
    candidates = torch.rand(cell.batch, cell.m, cell.d).to(x).requires_grad_()

    @cache
    def acquisition(k: Any) -> Any:
        model = SingleTaskGP(x, y[:, None], covar_module=k.ScaleKernel(k.MaternKernel(2.5, ard_num_dims=cell.d)))
        return qLogExpectedImprovement(model, y.max(), SobolQMCNormalSampler(torch.Size([512]), seed=0))

    def slopes(k: Any) -> Tensor:
        return torch.autograd.grad(acquisition(k)(candidates).sum(), candidates)[0]

    return Job(
        slopes,
        lambda found: {"slope_error": relative_error(found, slopes(gpytorch.kernels))},
        partial(namespace, library),
    )


def model_job(problem: Problem, library: str) -> Job | None:
    """None if `library` has no such kernel."""
    if library in OUTSIDE:
        return OUTSIDE[library](problem)
    if library == "keops" and problem.model(library) is None:
        return None
    makers = {"step": _step, "predict": _predict, "fit": _fit, "acquisition": _acquisition}
    return makers.get(problem.cell.work, _draws)(problem, library)


def within_contract(cell: Cell, record: dict[str, Any]) -> bool:
    return record.get("converged", True) and all(record.get(name, 0) <= limit for name, limit in LIMITS.items())


def too_large(problem: Problem, library: str, memory: float) -> bool:
    x = problem.data.x
    stores = library == "stock" and problem.cell.model in ("exact", "trend", "deep", "network", "multitask")
    return stores and _STOCK_BYTES_PER_ENTRY * x.shape[:-1].numel() * x.shape[-2] > memory

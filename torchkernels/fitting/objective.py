"""The loss that a fit minimises: minus the log marginal likelihood and the log priors, in nats a point."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from .. import likelihood
from ..operators.exact import ExactOperator, adopt
from ..operators.hosted import to_host
from ..solvers import plan
from ..solvers.covariance import widened
from .coordinates import Array, Coordinates


class Problem(NamedTuple):
    """The Gaussian density that the model's current parameters give."""

    covariance: ExactOperator
    residuals: Tensor
    missing: Tensor | None


class Evaluation(NamedTuple):
    point: Array
    loss: Array
    """One for each group."""
    gradient: Array
    raw_slopes: Array
    problem: Problem | None
    solution: Tensor | None


def require_data(model: Any, function: str) -> None:
    if not isinstance(model, gpytorch.models.ExactGP):
        hint = " Call it on each of its `models`." if hasattr(model, "models") else ""
        raise TypeError(f"{function} needs an ExactGP, not a {type(model).__name__}.{hint}")
    if model.train_inputs is None or model.train_targets is None or not model.train_targets.numel():
        raise ValueError("The model has no training data. Give it some with set_train_data.")


@contextmanager
def training(model: Any) -> Iterator[None]:
    """In training mode, and with a plan of its own."""
    was_training = model.training
    model.train()
    plan.forget(model)
    try:
        yield
    finally:
        plan.forget(model)
        model.train(was_training)


class Objective:
    """Of the model's data, or of the `subset` of its flat targets."""

    def __init__(self, model: Any, subset: Tensor | None = None) -> None:
        self.model, self.subset, self.wide = model, subset, False
        self.inputs, self.targets = model.train_inputs, model.train_targets
        self.mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        self.has_priors = next(iter(model.named_priors()), None) is not None
        self.priors_couple: bool | None = None
        self.is_plain = True
        """Whether the loss is a Gaussian density and priors, without a term such as SGPR's."""
        self.size, self.batch_shape = 0, torch.Size()

    def _prior(self) -> tuple[Any, list[Tensor]]:
        # Its one check here compares the inputs with themselves.
        with gpytorch.settings.debug(False):
            prior = self.model(*self.inputs)
        self.size = prior.event_shape.numel()
        # BoTorch's likelihoods see the inputs as the kernel does.
        return prior, list(map(getattr(self.model, "transform_inputs", lambda x: x), self.inputs))

    @torch.no_grad()
    def refresh_buffers(self) -> None:
        """A module such as `ScaleToBounds` predicts by what it saw last, which may have been a failed trial."""
        self._prior()

    def problem(self) -> Problem:
        return self._problem(*self._prior())

    def _problem(self, prior: Any, inputs: list[Tensor]) -> Problem:
        noisy = likelihood.adopted(self.model.likelihood(prior, *inputs))
        targets = self.targets.flatten(-len(noisy.event_shape))
        covariance, residuals, missing = to_host(
            (adopt(noisy.lazy_covariance_matrix), targets - noisy.loc, likelihood.missing_entries(targets))
        )
        # Kernels register such terms as they are evaluated.
        self.is_plain = next(iter(self.model.added_loss_terms()), None) is None
        if (subset := self.subset) is not None:
            covariance, residuals = covariance.block(subset, subset), residuals[..., subset]
            missing = None if missing is None else missing[..., subset]
        return Problem(widened(covariance) if self.wide else covariance, residuals, missing)

    def prior_loss(self) -> Tensor:
        """The priors' part of each member's loss."""
        return -self.mll._add_other_terms(self.targets.new_zeros(self.batch_shape), ()) / self.size

    def losses(self) -> tuple[Tensor, Problem | None, Tensor | None]:
        """One for each member of the batch, with what the curvature needs."""
        prior, inputs = self._prior()
        if self.is_plain:
            problem = self._problem(prior, inputs)
        if not self.is_plain:
            losses = -self.mll(prior, self.targets, *inputs)
            self.batch_shape = losses.shape
            return losses, None, None
        with plan.planned(self.model):
            density, solution = likelihood.density_and_solution(*problem)
        losses = -density / problem.covariance.size(-1)
        self.batch_shape = losses.shape
        if self.has_priors:
            losses = losses + self.prior_loss().to(losses.device)
        plan.record(self.model, -losses)
        return losses, problem, solution

    def __call__(self, coordinates: Coordinates, point: Array) -> Evaluation:
        raw_slopes = coordinates.write(point)
        losses, problem, solution = self.losses()
        gradient = gradient_of(losses.sum(), coordinates) * raw_slopes
        loss = losses.detach().cpu().double().reshape(coordinates.groups, -1).sum(1).numpy()
        return Evaluation(point, loss, gradient, raw_slopes, problem, solution)


def gradient_of(loss: Tensor, coordinates: Coordinates) -> Array:
    """In the raw parameters."""
    loss = loss if loss.requires_grad else coordinates.parameters[0].sum() * 0
    return coordinates.joined(
        torch.autograd.grad(loss, coordinates.parameters, retain_graph=True, materialize_grads=True)
    )

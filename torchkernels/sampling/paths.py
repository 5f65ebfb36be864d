"""Posterior draws as functions: a draw from the prior in random features, corrected by the exact kernel."""

from __future__ import annotations

import math
from copy import deepcopy
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor

from ..batching import as_columns, common_shape
from ..likelihood import adopted, missing_entries
from ..operators.eager import eager
from ..operators.exact import ExactOperator, adopt
from ..operators.hosted import to_host
from ..operators.kernel import KernelOperator, fusable_form
from ..prediction.observations import Observations
from ..solvers.accuracy import Goal
from ..solvers.covariance import widened
from .draws import observation_noise
from .features import Features
from .joint import goal_for_draws, split_noise
from .normals import shared
from .samplers import NoSpectrum

_GROUP = 16  # So many paths share their features. A product with as many columns takes little longer than with one.


def sample_paths(model: gpytorch.models.ExactGP, count: int, features: int = 4096) -> Paths:
    """Draws `count` functions from the posterior of `model`, without its noise.

    Args:
        model: An `ExactGP`, or one of BoTorch's, on stationary kernels or polynomials. Later changes to it do not
            reach the paths.
        count: The number of paths.
        features: The number of random features in each path.

    Returns:
        One function, differentiable in its arguments. It takes what the model takes, with points shaped (..., m, d),
        and gives (count, ..., m), or (count, ..., m, tasks).

    Examples:
        >>> paths = sample_paths(model, 16)
        >>> best = candidates[paths(candidates).argmax(-1)]
    """
    if not isinstance(model, gpytorch.models.ExactGP):
        raise TypeError(f"sample_paths takes an ExactGP, not a {type(model).__name__}.")
    if model.train_inputs is None or model.train_targets is None:
        raise ValueError("sample_paths needs a model with training data.")
    for name, value in (("count", count), ("features", features)):
        if not (hasattr(value, "__index__") and value > 0):
            raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return Paths(model, int(count), int(features))


class Paths:
    """What `sample_paths` returns."""

    @eager
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, model: Any, count: int, features: int) -> None:
        self.model, self.count = _frozen(model), count
        inputs = self.model.train_inputs
        prior = adopted(self.model._get_train_prior_distribution(inputs))
        noisy = to_host(adopt(self.model.likelihood(prior, inputs).lazy_covariance_matrix))
        covariance = to_host(adopt(prior.lazy_covariance_matrix)).expanded(noisy.batch_shape)
        targets = to_host(self.model.train_targets.flatten(-len(prior.event_shape)))
        observations = Observations(noisy, missing_entries(targets))
        observations.set_residuals((targets - to_host(prior.loc)).unsqueeze(-1))
        self.batch_shape = common_shape(noisy.batch_shape, observations.residuals.shape[:-2])
        self.dtype, self.tasks = noisy.dtype, prior.event_shape[1:]
        covariance = covariance.expanded(self.batch_shape)
        if (joint := split_noise(covariance, noisy.expanded(self.batch_shape))) is None:
            raise NotImplementedError(f"sample_paths cannot tell what noise {type(model.likelihood).__name__} adds.")

        form, groups = _as_formula(covariance), math.ceil(count / _GROUP)
        random = np.random.default_rng(int(shared(torch.randint(2**62, ()).to(covariance.device))))
        self.features = Features(form, groups, features, random)
        amplitudes = self.features.amplitudes.unsqueeze(-1)
        normals = amplitudes.new_empty(*amplitudes.shape[:-1], math.ceil(count / groups)).normal_()
        self.weights = amplitudes * shared(normals)
        observed = self._prior_paths(covariance, 0) + observation_noise(joint, count)
        correction = observations.solver.answer(observed, goal_for_draws(joint.noise, observed)).solution
        self.corrections = observations.weights(Goal.for_solve(self.dtype)) - correction

    def _prior_paths(self, covariance: ExactOperator, start: int) -> Tensor:
        """(..., rows, count), at the rows of `covariance` from `start` on."""
        form, tasks = _as_formula(covariance), covariance.independent_tasks()
        if form.formula is not self.features.formula:
            raise ValueError("The model's kernel has another formula at these points than at its training points.")
        start = start if tasks is None else start // tasks.size(-3)
        sides = [side[..., start:, :] for side in (form.points[0], form.points[-1])]
        values = (self.features(*sides) @ self.weights).transpose(-3, -2).flatten(-2)[..., : self.count]
        return values if tasks is None else values.transpose(-3, -2).flatten(-3, -2)

    @eager
    def __call__(self, *inputs: Tensor) -> Tensor:
        model, seen = self.model, self.model.train_inputs
        if len(inputs) != len(seen):
            raise TypeError(f"The paths take {len(seen)} tensors, as the model does, not {len(inputs)}.")
        points = [x.unsqueeze(-1) if x.dim() == 1 else x for x in inputs]
        # BoTorch's models transform outside `forward`, and hold several outputs as their last batch dimension.
        outputs = getattr(model, "_num_outputs", 1) if hasattr(model, "_aug_batch_shape") else 1
        if hasattr(model, "transform_inputs"):
            points[0] = model.transform_inputs(points[0])
        values = self._at([x.unsqueeze(-3) for x in points] if outputs > 1 else points).to(inputs[0].device)
        values = values.mT if outputs > 1 else values
        if hasattr(model, "outcome_transform"):
            untransform = model.outcome_transform.untransform
            single = outputs == 1 and not self.tasks
            values = untransform(values.unsqueeze(-1) if single else values, X=points[0])[0]
            values = values.squeeze(-1) if single else values
        return values

    def _at(self, points: list[Tensor]) -> Tensor:
        joined, seen = [], self.model.train_inputs
        for old, new in zip(seen, points, strict=True):
            if new.shape[-1] != old.shape[-1]:
                raise ValueError(f"The points have {new.shape[-1]} dimensions, and the training data {old.shape[-1]}.")
            # Batch dimensions that the model lacks become more points.
            columns, restore = as_columns(new.mT, self.batch_shape)
            new = columns.reshape(*self.batch_shape, *columns.shape[1:]).mT
            joined.append(torch.cat([old.expand(*self.batch_shape, -1, -1), new], -2))
        prior, size = adopted(self.model._get_train_prior_distribution(joined)), self.corrections.shape[-2]
        covariance = widened(to_host(adopt(prior.lazy_covariance_matrix))).expanded(self.batch_shape)
        values = covariance.block(slice(size, None), slice(size)) @ self.corrections
        values = values + self._prior_paths(covariance, size) + to_host(prior.loc)[..., size:, None]
        tasks = self.tasks.numel()
        by_point = values.reshape(self.batch_shape.numel(), values.shape[-2] // tasks, tasks * self.count)
        values = restore(by_point.mT).mT.unflatten(-1, (*self.tasks, self.count))
        return values.movedim(-1, 0).to(self.dtype)


def _frozen(model: Any) -> Any:
    """A copy in eval mode, outside autograd."""
    held = [value for module in model.modules() for value in (*vars(module).values(), *module._buffers.values())]
    tensors = [value for value in (*held, *model.train_inputs) if torch.is_tensor(value)]
    return deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in tensors}).eval().requires_grad_(False)


def _as_formula(covariance: ExactOperator) -> KernelOperator:
    tasks = covariance.independent_tasks()
    whole = covariance if tasks is None else tasks
    form = whole.pointwise() or fusable_form(whole)
    if not isinstance(form, KernelOperator):
        raise NoSpectrum("it is not one formula of two points")
    return form

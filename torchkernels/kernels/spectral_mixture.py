"""A product over axes of Gaussian mixtures in the frequency domain."""

import math
from functools import reduce
from typing import Any

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..formula.graph import Expr, add, multiply, node
from .base import positive_integer
from .declared import FormulaKernel
from .hyperparameters import Hyperparameter
from .namesakes import drop_in
from .pair import Pair


class _PerComponent(Hyperparameter):
    """GPyTorch's shapes, which a formula sees as (*batch, axes, components)."""

    def event_shape(self, kernel: Any) -> tuple[int, ...]:
        return (kernel.num_mixtures, 1, kernel.ard_num_dims) if self.per_axis else (kernel.num_mixtures,)

    def flat(self, value: Tensor) -> Tensor:
        return value.squeeze(-2).mT if self.per_axis else value.unsqueeze(-2)


@drop_in
class SpectralMixtureKernel(FormulaKernel, gpytorch.kernels.SpectralMixtureKernel):
    """Πᵢ Σ_q w_q · exp(−2π²τᵢ²s_qᵢ²) · cos(2πτᵢμ_qᵢ), with τ = x − y. A drop-in for GPyTorch's.

    w, μ and s are the `mixture_weights`, `mixture_means` and `mixture_scales`. The loss has many minima in them, so
    start from `initialize_from_data` or `initialize_from_data_empspect`.

    Args:
        num_mixtures: The number of components.
        ard_num_dims: The number of input dimensions.
    """

    mixture_weights = _PerComponent(None)
    mixture_means = _PerComponent(None, per_axis=True)
    mixture_scales = _PerComponent(None, per_axis=True)
    positive_definite = smooth = True

    def __init__(
        self,
        num_mixtures: int | None = None,
        ard_num_dims: int = 1,
        batch_shape: torch.Size | None = None,
        mixture_scales_prior: Prior | None = None,
        mixture_scales_constraint: Interval | None = None,
        mixture_means_prior: Prior | None = None,
        mixture_means_constraint: Interval | None = None,
        mixture_weights_prior: Prior | None = None,
        mixture_weights_constraint: Interval | None = None,
        **options: Any,
    ) -> None:
        if num_mixtures is None:
            raise RuntimeError("SpectralMixtureKernel needs num_mixtures.")
        self.num_mixtures = positive_integer("num_mixtures", num_mixtures)
        super().__init__(
            ard_num_dims=1 if ard_num_dims is None else ard_num_dims,
            batch_shape=batch_shape,
            mixture_scales_prior=mixture_scales_prior,
            mixture_scales_constraint=mixture_scales_constraint,
            mixture_means_prior=mixture_means_prior,
            mixture_means_constraint=mixture_means_constraint,
            mixture_weights_prior=mixture_weights_prior,
            mixture_weights_constraint=mixture_weights_constraint,
            **options,
        )

    def values(self, dtype: torch.dtype, last_dim_is_batch: bool) -> dict[str, Tensor]:
        values = super().values(dtype, False)
        return {name: value.unsqueeze(-2) for name, value in values.items()} if last_dim_is_batch else values

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        scales, rates = values["mixture_scales"], 2 * math.pi * values["mixture_means"].double().unsqueeze(-3)
        # The components share each axis's distance, in units of the shortest lengthscale there.
        units = scales.detach().amax(-1, keepdim=True).clamp_min(torch.finfo(scales.dtype).tiny)
        weights = pair.scalars(values["mixture_weights"].squeeze(-2))
        decays = iter(pair.scalars((scales / units).square().flatten(-2)))
        cosines = iter(pair.cosines(lambda x: (pair.offset(x).unsqueeze(-1) * rates).flatten(-2)))

        def mixture(axis: int) -> Expr:
            exponent = -(pair.distance(2 * math.pi * units[..., axis, :], features=lambda x: x[..., axis, None]) ** 2)
            return reduce(add, [w * node("exp", next(decays) * exponent / 2) * next(cosines) for w in weights])

        return reduce(multiply, map(mixture, range(pair.num_dims)))

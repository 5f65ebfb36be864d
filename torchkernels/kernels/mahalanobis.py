"""The Gaussian kernel under a full, learnable metric."""

from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.utils.transforms import inv_softplus
from torch import Tensor
from torch.nn.functional import softplus

from ..formula.graph import Expr
from ..hardware import has_float64
from .declared import FormulaKernel
from .hyperparameters import Hyperparameter, Value
from .pair import Pair
from .radial import RBFKernel


def _wide(tensor: Tensor) -> Tensor:
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()


class PositiveDefinite(Interval):
    """Σ = L Lᵀ. The raw matrix holds the lengths on L's diagonal, and below it each row's entries in their units."""

    def __init__(self) -> None:
        super().__init__(-torch.inf, torch.inf)

    def root(self, raw: Tensor) -> Tensor:
        lengths = softplus(raw.diagonal(dim1=-2, dim2=-1)).unsqueeze(-1)
        return lengths * (raw.tril(-1) + torch.eye(raw.shape[-1], dtype=raw.dtype, device=raw.device))

    def transform(self, tensor: Tensor) -> Tensor:
        root = self.root(_wide(tensor))
        return (root @ root.mT).to(tensor.dtype).to(tensor.device)

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        root, failed = torch.linalg.cholesky_ex(_wide(transformed_tensor))
        lengths = root.diagonal(dim1=-2, dim2=-1)
        raw = (root / lengths.unsqueeze(-1)).diagonal_scatter(inv_softplus(lengths), dim1=-2, dim2=-1)
        scale = transformed_tensor.abs().max()
        valid = not failed.any() and (transformed_tensor - transformed_tensor.mT).abs().max() <= 1e-5 * scale
        return raw.to(transformed_tensor.dtype).to(transformed_tensor.device) * (1 if valid else torch.nan)


class _Covariance(Hyperparameter):
    def event_shape(self, kernel: Any) -> tuple[int, ...]:
        return kernel.ard_num_dims, kernel.ard_num_dims

    def _to_raw(self, kernel: Any, value: Value) -> Tensor | None:
        size, given = (
            kernel.ard_num_dims,
            _wide(value) if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float64),
        )
        matrix = given * torch.eye(size, device=given.device) if not given.dim() else given
        if matrix.shape[-2:] != (size, size):
            raise ValueError(f"covariance must have shape (..., {size}, {size}), not {tuple(matrix.shape)}.")
        return super()._to_raw(kernel, matrix)

    def describe_range(self, kernel: Any) -> str:
        return "symmetric and positive definite"


class MahalanobisKernel(FormulaKernel):
    """exp(−τᵀΣ⁻¹τ/2), with τ = x − y and Σ a full `covariance` that stays positive definite as it is learnt.

    Args:
        num_dims: The number of input dimensions. It may be left out when `covariance` is given.
        covariance: Starts at the identity.
    """

    covariance = _Covariance(constraint=PositiveDefinite())
    positive_definite = smooth = decays = True

    def __init__(self, num_dims: int | None = None, covariance: Value | None = None, **options: Any) -> None:
        num_dims = options.pop("ard_num_dims", None) or num_dims
        if num_dims is None and (covariance is None or not torch.as_tensor(covariance).dim()):
            raise TypeError("MahalanobisKernel needs num_dims, or a covariance matrix.")
        if not isinstance(options.get("covariance_constraint") or PositiveDefinite(), PositiveDefinite):
            raise TypeError(
                "covariance_constraint must be a PositiveDefinite: bounds on entries would not keep the matrix valid."
            )
        super().__init__(
            ard_num_dims=num_dims or torch.as_tensor(covariance).shape[-1], covariance=covariance, **options
        )

    @property
    def num_dims(self) -> int:
        return self.raw_covariance.shape[-1]

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        if values["covariance"].dim() > self.raw_covariance.dim():
            raise ValueError(
                "MahalanobisKernel couples its dimensions, so last_dim_is_batch (and so SKI) cannot split it."
            )
        root = self.raw_covariance_constraint.root(self.raw_covariance.to(pair.points[0].device).double())
        identity = torch.eye(self.num_dims, dtype=root.dtype, device=root.device)
        whitening = torch.linalg.solve_triangular(root, identity, upper=False).mT
        return pair.apply(RBFKernel.formula, pair.distance(features=lambda x: pair.offset(x) @ whitening))

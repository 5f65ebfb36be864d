"""The three ways to declare a kernel by one formula in ordinary torch operations."""

import math
from typing import Any, ClassVar

from torch import Tensor

from ..formula.graph import Expr
from ..formula.terms import DIFFERENCE
from ..operators.exact import ExactOperator, adopt
from .base import FormulaKernel
from .hyperparameters import Hyperparameter
from .lazy import result_dtype
from .pair import Pair


class _Traced(FormulaKernel):
    formula: Any

    def _trace(self, pair: Pair, argument: Expr, values: dict[str, Tensor]) -> Expr:
        for name in values:
            if self.hyperparameters[name].per_axis:
                raise TypeError(f"{type(self).__name__}.formula takes scalars, and {name} has one value per axis.")
        return pair.apply(self.formula, argument, **values)


class DistanceKernel(_Traced):
    """k = formula(r), where r = ‖(x − y)/lengthscale‖ under the p-norm `norm`.

    Define `formula(self, r, ...)`, which gets each further `Hyperparameter` by name.

    Examples:
        >>> class StretchedKernel(DistanceKernel):
        ...     beta = Hyperparameter(0.5, UpTo(2))
        ...     def formula(self, r, beta):
        ...         return torch.exp(-(r**beta))
    """

    lengthscale = Hyperparameter(per_axis=True)
    norm = 2.0

    def __init__(self, *, norm: float = 2.0, **options: Any) -> None:
        if not norm >= 1:
            raise ValueError(f"norm must be in [1, inf], not {norm}.")
        self._set_up(**options)
        self.norm = float(norm)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        return self._trace(pair, pair.distance(values.pop("lengthscale").reciprocal(), self.norm), values)

    def diagonal(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> Tensor:
        if x1 is not x2 or last_dim_is_batch or not self._has_unit_diagonal():
            return super().diagonal(x1, x2, last_dim_is_batch, **params)
        self.check_inputs(x1, x2)
        dtype = result_dtype(x1, x2, self._parameters.values())
        # The empty sum brings the batch shape and a gradient of 0. A point that is not finite gives NaN.
        return self.lengthscale[..., :0].sum(-1).add(x1.to(dtype).sum(-1) * 0).add(1).to(dtype)

    def _has_unit_diagonal(self) -> bool:
        """Known without building the formula, for the kernels in most use. A subclass may have changed anything."""
        own = type(self).__module__.startswith("torchkernels.kernels.") and "formula" not in vars(self)
        stock = self.namesake() if own and type(self).__name__ in ("RBFKernel", "MaternKernel") else None
        return stock is not None and not self.overrides("covar_dist")

    def on_own_distance(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        if self.namesake():
            return super().on_own_distance(x1, x2, last_dim_is_batch, **params)
        r = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, last_dim_is_batch=last_dim_is_batch, **params)
        # The profile at r is the kernel between r and 0, at lengthscale 1.
        values = self.values(r.dtype, last_dim_is_batch) | {"lengthscale": r.new_ones(1)}
        column = self.evaluate(Pair([r.flatten(-2).unsqueeze(-1), r.new_zeros(1, 1)], r.dtype), values).to_dense()
        return adopt(column.squeeze(-1).unflatten(-1, r.shape[-2:]))

    def settings_repr(self) -> dict[str, Any]:
        return {"norm": None if self.norm == 2 else self.norm}


class DotProductKernel(_Traced):
    """k = formula(t), where t = Σ variance · x · y. Define `formula(self, t, ...)` as for a `DistanceKernel`."""

    stationary: ClassVar[bool] = False
    variance = Hyperparameter(per_axis=True)

    def overrides(self, name: str) -> bool:
        # As in GPyTorch, a dot product asks for no distance.
        return name != "covar_dist" and super().overrides(name)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        return self._trace(pair, pair.dot(values.pop("variance", None)), values)


class AxisProductKernel(_Traced):
    """k = Πᵢ formula(uᵢ), where u = (x − y)/lengthscale. Define `formula(self, u, ...)` as for a `DistanceKernel`."""

    lengthscale = Hyperparameter(per_axis=True)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        weights = values.pop("lengthscale").reciprocal()
        return pair.axis_product(self._trace(pair, DIFFERENCE, values), weights)


def largest_exponent(norm: float, num_dims: int) -> float:
    """The largest s for which exp(−‖τ‖ˢ) is positive definite (Schoenberg; Koldobsky)."""
    if num_dims == 1:
        return 2.0
    return norm if norm <= 2 else 1.0 if num_dims == 2 else -math.inf

"""Declares a kernel by one formula: of a symbolic pair of points, or in torch operations of one quantity."""

import math
from functools import partial
from typing import Any, ClassVar

import gpytorch
import torch
from torch import Tensor

from ..batching import as_dtype
from ..formula.graph import Expr
from ..formula.terms import DIFFERENCE
from ..hardware import has_float64
from ..operators.exact import ExactOperator, adopt
from ..operators.hosted import hosted, to_host
from .base import Kernel, distinct
from .hyperparameters import Hyperparameter
from .lazy import result_dtype
from .pair import Pair


class FormulaKernel(Kernel):
    """A kernel that is declared by its `Hyperparameter`s and one formula, in `express`.

    Besides `ard_num_dims`, `batch_shape` and `active_dims`, it takes `NAME`, `NAME_prior` and `NAME_constraint` for
    each hyperparameter.
    """

    _is_composite = False
    positive_definite: ClassVar[bool | None] = None
    """What `is_positive_definite` answers wherever `flaw` finds none."""
    stationary: ClassVar[bool] = True
    smooth = False
    """Whether the slope in each squared distance is of order 1, also at 0. Near pairs then need no special care."""
    decays = False
    """Whether the kernel is non-negative and never grows with distance. Far tiles can then be skipped."""

    def __init__(self, **options: Any) -> None:
        self._set_up(**options)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # These promises were made for a formula, and do not pass to a class that replaces it.
        if "formula" in vars(cls) or "express" in vars(cls):
            for name in ("positive_definite", "smooth", "decays"):
                setattr(cls, name, vars(cls).get(name, vars(FormulaKernel)[name]))
        if not isinstance(cls.has_lengthscale, property):
            cls.has_lengthscale = "lengthscale" in cls.hyperparameters

    def express(self, pair: Pair, *args: Any, **values: Any) -> Expr:
        """k(x, y), built from the `pair` and each hyperparameter's value by name, shaped (*batch, count)."""
        raise NotImplementedError

    @property
    def is_stationary(self) -> bool:
        return self.stationary

    def is_positive_definite(self, num_dims: int) -> bool | None:
        if self.overrides("forward") or self.overrides("covar_dist"):
            return None
        return False if self.flaw(self.active_count(num_dims)) else self.positive_definite

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        if last_dim_is_batch and self.ard_num_dims and x1.shape[-1] == x2.shape[-1] == 1:
            # SKI inside a structure kernel gives all dimensions one grid.
            x1, x2 = (x.expand(*x.shape[:-1], self.ard_num_dims) for x in (x1, x2))
        self.check_inputs(x1, x2)
        if self.overrides("covar_dist"):
            return self.on_own_distance(x1, x2, last_dim_is_batch, **params)
        dtype = result_dtype(x1, x2, self._parameters.values())
        # Integers such as timestamps may not survive float32.
        point_dtype = dtype if x1.is_floating_point() and x2.is_floating_point() else torch.float64
        points = [
            as_dtype(side if has_float64(side.device) else to_host(side), point_dtype) for side in distinct(x1, x2)
        ]
        if last_dim_is_batch:
            points = [side.mT.unsqueeze(-1) for side in points]
        values = self.values(dtype, last_dim_is_batch)
        return hosted(x1.device, lambda points, values: self.evaluate(Pair(points, dtype), values), points, values)

    def values(self, dtype: torch.dtype, last_dim_is_batch: bool) -> dict[str, Tensor]:
        """The hyperparameters, as `express` takes them."""
        values = {
            name: hyperparameter.flat(as_dtype(value, dtype))
            for name, hyperparameter in self.hyperparameters.items()
            if isinstance(value := getattr(self, name), Tensor)
        }
        return {name: value.unsqueeze(-1) for name, value in values.items()} if last_dim_is_batch else values

    def namesake(self) -> Any:
        """GPyTorch's class, if it has one that computes the same with today's arguments."""
        found = next(owner for owner in type(self).__mro__ if owner.__module__.startswith("gpytorch."))
        return None if found is gpytorch.kernels.Kernel else found

    def on_own_distance(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        """The matrix of a subclass that overrides `covar_dist`. Its namesake calls that as its author expects."""
        if namesake := self.namesake():
            return adopt(namesake.forward(self, x1, x2, last_dim_is_batch=last_dim_is_batch, **params))
        raise TypeError(
            f"{type(self).__name__} overrides covar_dist, which its formula would ignore. "
            "Only a DistanceKernel, or a namesake of GPyTorch's, calls it."
        )

    def evaluate(self, pair: Pair, values: dict[str, Tensor]) -> ExactOperator:
        return pair.operator(
            self.express(pair, **values), self.smooth, self.decays, partial(self.refuse_if_indefinite, pair.num_dims)
        )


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
        ones = self.raw_lengthscale[..., :0].sum(-1).add(1)
        return as_dtype(ones + (as_dtype(x1, dtype) * 0).sum(-1), dtype)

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

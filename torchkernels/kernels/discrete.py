"""Kernels of tasks, categories and sequences."""

from collections.abc import Sequence
from typing import Any, ClassVar

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..batching import common_shape, with_batch
from ..formula.graph import Expr, node
from ..operators.exact import ExactOperator, adopt
from ..private import is_symbolic
from .base import positive_integer
from .declared import FormulaKernel
from .hyperparameters import Hyperparameter, Value
from .namesakes import drop_in
from .pair import Pair

_MAX_ONE_HOT_TASKS = 16  # Up to here an axis for each task costs a pair little, and shows the solver a low rank.


class _PerTask(Hyperparameter):
    def event_shape(self, kernel: Any) -> tuple[int, ...]:
        return (kernel.covar_factor.shape[-2],)

    def register(self, kernel: Any, options: dict[str, Any]) -> None:
        """After the factor, and at random, as in GPyTorch: the same seed gives the same start."""
        kernel.covar_factor = torch.nn.Parameter(torch.randn(*kernel._batch_shape, *options.pop("factor_shape")))
        given = options.get(self.name) is not None
        super().register(kernel, options)
        if not given and kernel.raw_var_constraint.initial_value is None:
            kernel.raw_var.data.normal_()


@drop_in
class IndexKernel(FormulaKernel, gpytorch.kernels.IndexKernel):
    """(B Bᵀ + diag(v))[i, j] for tasks i and j, with B the `covar_factor` and v the `var`. A drop-in for GPyTorch's.

    Args:
        rank: The number of columns of B.
        prior: On the whole matrix.
    """

    var = _PerTask(None)
    positive_definite = smooth = True
    stationary: ClassVar[bool] = False

    def __init__(
        self,
        num_tasks: int,
        rank: int = 1,
        prior: Prior | None = None,
        var_constraint: Interval | None = None,
        *,
        var: Value | None = None,
        **options: Any,
    ) -> None:
        if rank > positive_integer("num_tasks", num_tasks):
            raise RuntimeError(f"rank must be at most num_tasks, which is {num_tasks}, not {rank}.")
        if prior is not None and not isinstance(prior, Prior):
            raise TypeError(f"prior must be a GPyTorch Prior, not {type(prior).__name__}.")
        super().__init__(factor_shape=(num_tasks, rank), var=var, var_constraint=var_constraint, **options)
        if prior is not None:
            self.register_prior("IndexKernelPrior", prior, type(self)._eval_covar_matrix)

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        if type(self)._eval_covar_matrix is not IndexKernel._eval_covar_matrix:
            # A subclass's own matrix need not be of the form that `express` takes it for.
            return adopt(gpytorch.kernels.IndexKernel.forward(self, x1, x2))
        return super().operator(x1, x2, last_dim_is_batch, **params)

    def values(self, dtype: torch.dtype, last_dim_is_batch: bool) -> dict[str, Tensor]:
        self.refuse_batch_of_dims(last_dim_is_batch)
        return super().values(dtype, False) | {"factor": self.covar_factor}

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        variances, count = values["var"], values["var"].shape[-1]
        for side in () if is_symbolic() else pair.points:
            if not ((side > -1) & (side < count)).all():
                low, high = (bound.item() for bound in side.aminmax())
                raise ValueError(f"IndexKernel has tasks 0 to {count - 1}, but the input runs from {low} to {high}.")
        shared = pair.dot(features=lambda tasks: _rows(values["factor"], tasks)) if values["factor"].numel() else 0
        if count <= _MAX_ONE_HOT_TASKS or pair.num_dims > 1:
            identity = torch.eye(count, device=variances.device)
            return shared + pair.dot(variances, lambda tasks: _rows(identity, tasks))
        own = pair.sum(lambda tasks: _rows(variances.unsqueeze(-1), tasks)) / 2
        return shared + own * (1 - pair.mismatches(features=lambda tasks: tasks.detach().trunc()))

    def settings_repr(self) -> dict[str, Any]:
        return dict(zip(("num_tasks", "rank"), self.covar_factor.shape[-2:], strict=True))


def _rows(table: Tensor, tasks: Tensor) -> Tensor:
    """Each point's row of the `table`. A point that names several tasks gets their sum, as in GPyTorch."""
    batch_shape = common_shape(table.shape[:-2], tasks.shape[:-2])
    index = with_batch(tasks.long(), batch_shape, 2).flatten(-2).unsqueeze(-1)
    found = with_batch(table.double(), batch_shape, 2).gather(-2, index.expand(*index.shape[:-1], table.shape[-1]))
    return found.unflatten(-2, tasks.shape[-2:]).sum(-2)


@drop_in
class CategoricalKernel(FormulaKernel):
    """exp(−meanᵢ [xᵢ ≠ yᵢ]/ℓᵢ), where each dimension holds a category's code. It has BoTorch's `state_dict`."""

    lengthscale = Hyperparameter(None, per_axis=True)
    positive_definite = True

    def __init__(self, ard_num_dims: int | None = None, *, lengthscale: Value | None = None, **options: Any) -> None:
        super().__init__(ard_num_dims=ard_num_dims, lengthscale=lengthscale, **options)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        return node("exp", -pair.mismatches(1 / (pair.num_dims * values["lengthscale"])))


@drop_in
class HammingIMQKernel(FormulaKernel, gpytorch.kernels.HammingIMQKernel):
    """((1 + α)/(α + h))^β, with h the Hamming distance of two sequences. A drop-in for GPyTorch's.

    A point is a sequence whose letters are one-hot vectors of length `vocab_size`, laid end to end.
    """

    alpha = Hyperparameter(None)
    beta = Hyperparameter(None)
    positive_definite = True
    stationary: ClassVar[bool] = False

    def __init__(
        self,
        vocab_size: int,
        batch_shape: Sequence[int] | None = None,
        alpha_prior: Prior | None = None,
        alpha_constraint: Interval | None = None,
        beta_prior: Prior | None = None,
        beta_constraint: Interval | None = None,
        *,
        alpha: Value | None = None,
        beta: Value | None = None,
        **options: Any,
    ) -> None:
        options |= {"alpha_prior": alpha_prior, "alpha_constraint": alpha_constraint}
        options |= {"beta_prior": beta_prior, "beta_constraint": beta_constraint}
        super().__init__(batch_shape=batch_shape, alpha=alpha, beta=beta, **options)
        self.vocab_size = positive_integer("vocab_size", vocab_size)

    def express(self, pair: Pair, **values: Tensor) -> Expr:
        length, spare = divmod(pair.num_dims, self.vocab_size)
        if spare:
            raise ValueError(
                f"HammingIMQKernel takes flattened one-hot sequences, but {pair.num_dims} dimensions are no "
                f"multiple of vocab_size={self.vocab_size}."
            )
        return pair.apply(self.formula, length - pair.dot(), **values)

    @staticmethod
    def formula(distance: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        return ((1 + alpha) / (alpha + distance.clamp(min=0))) ** beta

    def settings_repr(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size}

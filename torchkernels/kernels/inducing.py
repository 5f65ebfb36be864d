"""Sparse Gaussian process regression (Titsias, 2009)."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.likelihoods import Likelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import AddedLossTerm
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ..batching import common_shape
from ..likelihood import adopted
from ..operators.exact import ExactOperator, adopt
from ..operators.hosted import hosted, to_host
from ..operators.inducing import InducedOperator
from ..prediction.inducing import InducingStrategy
from ..private import is_symbolic
from ..solvers import streaming
from ..solvers.accuracy import indefinite, require_finite
from ..solvers.covariance import widened
from .base import Kernel
from .children import child_operator, outputs_of, validity, widened_for
from .lazy import result_dtype
from .namesakes import as_ours, drop_in

_JITTERS = (1e-13, 1e-11, 1e-9, 1e-7, 1e-5)
"""Shares of each inducing point's variance. The first is always added, so that the loss is smooth as points merge.
The last covers a user's kernel that stores float32."""
_JOINT_ENTRIES = 2**15  # Up to here a kernel's call costs more than its entries, so K_zz and K_xz share one.
_LOSS_TERM = "inducing_point_loss_term"


def _root(matrix: Tensor) -> Tensor:
    variances = matrix.diagonal(dim1=-2, dim2=-1)
    # A point of variance 0, such as a linear kernel's origin, has no covariances either.
    scales = variances + variances.logical_not()
    for jitter in _JITTERS:
        root, failed = torch.linalg.cholesky_ex(matrix + (jitter * scales).diag_embed())
        if is_symbolic() or not failed.any():
            return root
    require_finite(**{"covariance of the inducing points": matrix})
    raise indefinite("that of the inducing points has no Cholesky factor")


class _TraceTerm(AddedLossTerm):
    """−½ Σ (k(x, x) − q(x, x))/noise: what the inducing points leave unexplained."""

    def __init__(self, variances: Tensor, induced: InducedOperator, likelihood: Likelihood, points: int) -> None:
        self.variances, self.induced, self.likelihood, self.points = variances, induced, likelihood, points

    def loss(self, *params: Any) -> Tensor:
        shape = self.induced.shape[:-1]
        if isinstance(self.likelihood, MultitaskGaussianLikelihood):
            shape = torch.Size([*shape[:-1], self.points, 1])
        given = self.likelihood._shaped_noise_covar(shape, *params).diagonal(dim1=-2, dim2=-1)
        noise = to_host(given)
        if noise.shape[-1] != self.induced.size(-1):
            # The tasks of a point share its covariance, and each has a noise of its own.
            noise = noise.unflatten(-1, (self.induced.size(-1), -1)).reciprocal().sum(-1).reciprocal()
        induced = self.induced.expanded(common_shape(self.induced.batch_shape, noise.shape[:-1]))
        explained = induced.gram(noise).diagonal(dim1=-2, dim2=-1).sum(-1)
        return ((explained - (self.variances / noise).sum(-1)) / 2).to(induced.dtype).to(given.device)


@drop_in
class InducingPointKernel(Kernel, gpytorch.kernels.InducingPointKernel):
    """K_xz K_zz⁻¹ K_zy, for M learnable `inducing_points` z: SGPR. A drop-in for GPyTorch's.

    In training it adds SGPR's trace term to the marginal likelihood. In eval mode each point has its full variance,
    unless `gpytorch.settings.sgpr_diagonal_correction` is off. Memory is linear in N, plus M². All its algebra is
    float64, so inducing points may come close.
    """

    # GPyTorch's would leave the copy with the original's likelihood.
    __deepcopy__ = None

    def __init__(
        self,
        base_kernel: gpytorch.kernels.Kernel,
        inducing_points: Tensor,
        likelihood: Likelihood,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        if not (torch.is_tensor(inducing_points) and inducing_points.dim() and inducing_points.numel()):
            raise ValueError(f"inducing_points must be a tensor of one or more points, not {inducing_points!r:.60}.")
        self._set_up(batch_shape=inducing_points.shape[:-2], active_dims=active_dims)
        self.base_kernel, self.likelihood = base_kernel, likelihood
        # A copy: as a view of the training inputs, as in x[:500], learning them would move the data.
        points = inducing_points.detach().clone()
        self.inducing_points = torch.nn.Parameter(points.unsqueeze(-1) if points.dim() == 1 else points)
        self.register_added_loss_term(_LOSS_TERM)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_added_loss_terms": type(self._added_loss_terms).fromkeys([_LOSS_TERM])}

    def stays_lazy(self) -> bool:
        """Its blocks are evaluated apart, since the variances of all training points would take N · M² each time."""
        return False

    def operator(self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool, **params: Any) -> ExactOperator:
        self.refuse_batch_of_dims(last_dim_is_batch)
        self.check_inputs(x1, x2)
        if x1.shape[-1] != self.inducing_points.shape[-1]:
            raise ValueError(
                f"The inducing points have {self.inducing_points.shape[-1]} dimensions, and the input {x1.shape[-1]}."
            )
        symmetric = x1 is x2 or (x1.shape == x2.shape and torch.equal(x1, x2))
        if self.training and not symmetric:
            raise RuntimeError("x1 should equal x2 in training mode. Call eval() for other covariances.")
        base, dtype = self.base_kernel, result_dtype(x1, x2, self.parameters())
        inducing, *points = (widened_for(base, x) for x in (self.inducing_points, x1, *[x2][symmetric:]))
        covariance = InducedOperator(*self._factors(inducing, points, **params), dtype=dtype)
        if symmetric and (self.training or gpytorch.settings.sgpr_diagonal_correction.on()):
            variances = to_host(as_ours(base)(points[0], diag=True, **params)).double()
            if self.training:
                self.update_added_loss_term(
                    _LOSS_TERM, _TraceTerm(variances, covariance, self.likelihood, x1.shape[-2])
                )
            else:
                covariance += DiagLinearOperator((variances - widened(covariance)._diagonal()).clamp_min(0).to(dtype))
        return hosted(x1.device, lambda: covariance)

    def _factors(self, inducing: Tensor, points: list[Tensor], **params: Any) -> tuple[Any, ...]:
        """The root of K_zz, and K_xz for each of the `points`."""
        base, x = as_ours(self.base_kernel), points[0]

        def against_inducing(rows: Tensor) -> ExactOperator:
            return widened(to_host(child_operator(base, rows, inducing, False, **params)))

        is_formula = isinstance(base, Kernel) and base.stays_lazy() and outputs_of(base, x, x) == 1
        is_small = x.shape[:-1].numel() * inducing.shape[-2] * base.batch_shape.numel() <= _JOINT_ENTRIES
        if is_formula and is_small and len(points) == 1 and x.shape[:-2] == inducing.shape[:-2]:
            joint = against_inducing(torch.cat([inducing, x], -2))
            joint.check_definite()
            inner, side = joint.to_dense().split([inducing.shape[-2], x.shape[-2]], -2)
            return _root(inner), adopt(side)
        inner, *sides = map(against_inducing, (inducing, *points))
        inner.check_definite()
        if len(sides) == 1 and sides[0].shape.numel() <= streaming.WHOLE_ENTRIES:
            sides = [adopt(sides[0].to_dense())]
        return _root(inner.to_dense()), *sides

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return outputs_of(self.base_kernel, x1, x2)

    def is_positive_definite(self, num_dims: int) -> bool | None:
        return validity(self.base_kernel, self.active_count(num_dims))

    def prediction_strategy(
        self, train_inputs: Any, train_prior_dist: Any, train_labels: Tensor, likelihood: Any
    ) -> Any:
        return InducingStrategy(train_inputs, adopted(train_prior_dist), train_labels, likelihood)

    def settings_repr(self) -> dict[str, Any]:
        return {"inducing_points": tuple(self.inducing_points.shape)}

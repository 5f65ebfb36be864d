"""Chooses the method for a batch of covariances plus noise, and keeps its work for later solves."""

import itertools
import math
from functools import cached_property, partial
from typing import Any

import torch
from linear_operator import settings as linear_settings
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import memory, settings
from ..backends import sharing
from ..batching import as_columns
from . import direct
from .conjugate_gradients import Map
from .costs import costs
from .iterative import SOLVE_TOLERANCE, Estimate, Iterative, TooSlow
from .local import LocalVariances, variance_goal
from .signal import Signal

_STOCK_CHOLESKY_SIZE = 800
_ITERATIVE_STATE = ("_solvers", "_local")
_TRAINING_COPIES = 4  # The matrix, its factor, its inverse and its gradient.


def _elements(signal: Signal, noise: Tensor) -> list[tuple[Signal, Tensor]]:
    return [
        (signal[index] if index else signal, noise[index])
        for index in itertools.product(*map(range, signal.batch_shape))
    ]


def _wants_cholesky(signal: Signal, iteration_allowed: bool, quicker_up_to: int) -> bool | None:
    """What GPyTorch's settings and the size alone decide. None leaves it to the rate of convergence."""
    size, asked = signal.size(-1), linear_settings.max_cholesky_size.value()
    if not iteration_allowed or size <= asked or not signal.can_iterate():
        return True
    if asked < _STOCK_CHOLESKY_SIZE:
        return False
    return True if size <= quicker_up_to else None


def _fits(signal: Signal, matrices: int) -> bool:
    return not signal.can_iterate() or 8 * matrices * signal.size(-1) ** 2 <= memory.budget(signal.device)


def _woodbury(signal: Signal, noise: Tensor) -> direct.Woodbury | None:
    factors = signal.low_rank()
    if factors is None or factors[0].shape[-1] >= signal.size(-1) or not (noise > 0).all():
        return None
    return direct.Woodbury(*factors, noise)


def _check_ranks(noise: Tensor, rhs: Tensor | None = None) -> None:
    if (group := settings.process_group.value()) is not None:
        sharing.require_agreement(group, noise=noise, targets=rhs)


def inv_quad_logdet(signal: Signal, noise: Tensor, rhs: Tensor) -> direct.Terms:
    """The differentiable terms for A = signal + diag(noise). All arguments have one batch shape."""
    signal.check_definite()
    _check_ranks(noise, rhs)
    if woodbury := _woodbury(signal, noise):
        return woodbury.terms(rhs)
    size, cost, count = signal.size(-1), costs(signal.device), math.prod(signal.batch_shape)
    wanted = _wants_cholesky(signal, linear_settings.fast_computations.log_prob.on(), cost.direct_size)
    if wanted and _fits(signal, _TRAINING_COPIES * count):
        return _by_cholesky(signal, noise, rhs)
    if signal.batch_shape:
        return _in_parts(signal, noise, rhs, recompute=bool(wanted) and _fits(signal, _TRAINING_COPIES))

    allowance = math.inf
    if wanted is None and _fits(signal, _TRAINING_COPIES):
        allowance = size**2 * (size * cost.flop + 100 * cost.byte)
    solver = Iterative(signal, noise)
    try:
        with torch.no_grad():
            estimate = solver.estimate(rhs.double(), allowance)
    except TooSlow:
        return _by_cholesky(signal, noise, rhs)
    working = signal if solver.signal is signal else signal.double()
    quadratic, logdet = _Estimated.apply(working, estimate, noise, rhs, *working.representation())
    return direct.Terms(quadratic, logdet, estimate.solution)


def _by_cholesky(signal: Signal, noise: Tensor, rhs: Tensor) -> direct.Terms:
    dtype = direct.safe_dtype(signal, noise)
    matrix = (signal if signal.dtype == dtype else signal.type(dtype)).to_dense()
    return direct.cholesky_terms(matrix, noise.to(dtype), rhs.to(dtype))


def _in_parts(signal: Signal, noise: Tensor, rhs: Tensor, recompute: bool) -> direct.Terms:
    """Splits the first batch dimension. `recompute` factorises again in the backward pass, to stay in the budget."""
    per_entry = 8 * _TRAINING_COPIES * math.prod(signal.shape[1:])
    step = memory.budget(signal.device) // per_entry if recompute else 0
    if step:
        parts = [slice(first, first + step) for first in range(0, len(noise), step)]
        results = [
            checkpoint(lambda part: _by_cholesky(signal[part], noise[part], rhs[part]), part, use_reentrant=False)
            for part in parts
        ]
    else:
        results = [inv_quad_logdet(signal[index], noise[index], rhs[index]) for index in range(len(noise))]
    join = torch.cat if step else torch.stack
    return direct.Terms(*[join([part.double() for part in term]) for term in zip(*results, strict=True)])


class _Estimated(torch.autograd.Function):
    """Gives an estimate its gradients, in one pass over the matrix."""

    @staticmethod
    def forward(ctx: Any, signal: Signal, estimate: Estimate, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.signal, ctx.estimate, ctx.settings = signal, estimate, settings.current()
        ctx.save_for_backward(*tensors)
        return estimate.quadratic.clone(), estimate.logdet.clone()

    @staticmethod
    def backward(ctx: Any, in_quadratic: Tensor, in_logdet: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A log-determinant that was estimated iteratively has no second derivative. To factorise instead, "
                "use gpytorch.settings.max_cholesky_size(n), within torchkernels.settings.memory_budget."
            )
        estimate, signal, (_, _, *representation) = ctx.estimate, ctx.signal, ctx.saved_tensors
        weighted = estimate.solution * in_quadratic
        left = torch.cat([-weighted, estimate.left * in_logdet], 1)
        right = torch.cat([estimate.solution, estimate.right], 1)
        in_signal = [None] * len(representation)
        if any(ctx.needs_input_grad[4:]):
            with settings.restored(ctx.settings):
                in_signal = signal._bilinear_derivative(left.to(signal.dtype), right.to(signal.dtype))
        return None, None, (left * right).sum(1), 2 * weighted, *in_signal


class System:
    """Solves with A = signal + diag(noise), in float64. Results depend on no parameter of A in autograd's eyes."""

    def __init__(self, signal: Signal, noise: Tensor) -> None:
        self.signal, self.noise, self.batch_shape = signal.detach(), noise.detach(), signal.batch_shape
        _check_ranks(self.noise)
        self.woodbury = _woodbury(self.signal, self.noise)
        self.factor: Tensor | None = None
        size, cost, count = signal.size(-1), costs(signal.device), math.prod(signal.batch_shape)
        # One factorisation is a third of a training step's work, and is then used many times.
        wanted = _wants_cholesky(signal, linear_settings.fast_computations.solves.on(), 2 * cost.direct_size)
        fits = _fits(signal, count)
        # Iterating goes on until it has taken as long as factorising would have.
        self.allowance = cost.cholesky_seconds(size) if fits and wanted is None else math.inf
        if wanted and fits and not self.woodbury:
            self._factorise()

    @property
    def is_direct(self) -> bool:
        """Whether results are differentiable in the right-hand side."""
        return self.factor is not None or self.woodbury is not None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _ITERATIVE_STATE}

    @cached_property
    def _solvers(self) -> list[Iterative]:
        return [Iterative(*element) for element in _elements(self.signal, self.noise)]

    @cached_property
    def _local(self) -> LocalVariances:
        # A neighbourhood's matrix, its sum with the noise and its factor take 32 bytes an entry.
        most = min(self.signal.size(-1) // 4, math.isqrt(memory.budget(self.signal.device) // 32))
        return LocalVariances(self._solvers[0], most)

    @torch.no_grad()
    def _factorise(self) -> None:
        for name in _ITERATIVE_STATE:
            self.__dict__.pop(name, None)
        size = self.signal.size(-1)
        matrix = (
            self.signal.type(torch.float64).to_dense().reshape(math.prod(self.batch_shape), size, size).contiguous()
        )
        self.factor = direct.cholesky(matrix, self.noise.reshape(matrix.shape[:2]), overwrite=True)

    @torch.no_grad()
    def _iterate(
        self, columns: Tensor, goals: list[Map], residual_tolerance: float
    ) -> list[tuple[Tensor, Tensor]] | None:
        """None if it factorised instead."""
        allowance = self._time_left(columns.shape[-1])
        try:
            return [
                solver.solve(rhs, goal, residual_tolerance, allowance)
                for solver, rhs, goal in zip(self._solvers, columns, goals, strict=True)
            ]
        except TooSlow:
            self._factorise()
            return None

    def _time_left(self, columns: int) -> float:
        """What solving for `columns` by Cholesky would take, less the time already spent on iterating."""
        substituting = columns * self.signal.size(-1) ** 2 * costs(self.signal.device).large_flop
        return self.allowance + substituting - self._solvers[0].seconds_spent

    def expect(self, columns: int) -> None:
        """Announces solves with this many columns in all, which may make it worth factorising first."""
        if not self.is_direct and self.allowance < math.inf:
            with torch.no_grad():
                if self._solvers[0].seconds(columns) > self._time_left(columns):
                    self._factorise()

    def solve(self, rhs: Tensor, residual_tolerance: float, dtype: torch.dtype | None = None) -> Tensor:
        """A⁻¹ rhs, to the accuracy that suits `dtype`, which defaults to the signal's."""
        if self.woodbury:
            return self.woodbury.solve(rhs.double())
        columns, restore = as_columns(rhs.double(), self.batch_shape)
        tolerance = SOLVE_TOLERANCE[dtype or self.signal.dtype]
        if self.factor is None and columns.numel():
            goals: list[Map] = [lambda energy: tolerance**2 * energy] * len(columns)
            if results := self._iterate(columns, goals, residual_tolerance):
                return restore(torch.stack([solution for solution, _ in results]))
        return restore(columns if self.factor is None else direct.solve(self.factor, columns))

    def half_solve(self, rhs: Tensor) -> Tensor | None:
        """H with HᵀH = rhsᵀ A⁻¹ rhs, if a Cholesky factor is at hand."""
        if self.factor is None:
            return None
        columns, restore = as_columns(rhs.double(), self.batch_shape)
        return restore(direct.half_solve(self.factor, columns))

    def explained(self, rhs: Tensor, prior: Tensor, residual_tolerance: float, upcoming: int) -> Tensor:
        """diag(rhsᵀ A⁻¹ rhs), accurate relative to what it leaves of the variances `prior`.

        `upcoming` counts these columns and those that later calls will bring.
        """
        if self.woodbury:
            return self.woodbury.terms(rhs).quadratic
        if self.factor is not None or self.batch_shape or not prior.numel():
            return self._explained_by_all(rhs, prior, residual_tolerance, upcoming)
        columns, priors = as_columns(rhs.double(), self.batch_shape)[0][0], prior.flatten()
        with torch.no_grad():
            otherwise = min(self._time_left(upcoming) / upcoming, self._solvers[0].seconds(len(priors)) / len(priors))
            explained = self._local.explained(columns, priors, residual_tolerance, otherwise / 2)
        rest = explained.isnan().nonzero()[:, 0]
        if len(rest) == len(priors):
            return self._explained_by_all(rhs, prior, residual_tolerance, upcoming)
        if len(rest):
            upcoming = upcoming * len(rest) // len(priors)
            explained[rest] = self._explained_by_all(columns[:, rest], priors[rest], residual_tolerance, upcoming)
        return explained.view_as(prior)

    def _explained_by_all(self, rhs: Tensor, prior: Tensor, residual_tolerance: float, upcoming: int) -> Tensor:
        self.expect(upcoming)
        if self.factor is None:
            columns, restore = as_columns(rhs.double(), self.batch_shape)
            priors = as_columns(prior.unsqueeze(-2).expand(*rhs.shape[:-2], 1, -1), self.batch_shape)[0]
            goals: list[Map] = [partial(variance_goal, row[0]) for row in priors]
            if results := self._iterate(columns, goals, residual_tolerance):
                return restore(torch.stack([energy for _, energy in results]).unsqueeze(1)).squeeze(-2)
        return self.half_solve(rhs).square().sum(-2)  # type: ignore[union-attr]

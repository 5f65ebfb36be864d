"""Estimates a log density by continuing from the last training step.

A continued estimate starts from the last solutions, and adds the integral of the estimated gradient to the last value.
So nearby losses agree with their gradients, as a line search needs, although each has an error that is far larger than
their difference.
"""

import math
from functools import cached_property, partial

import numpy as np
import torch
from linear_operator import settings as linear_settings
from torch import Tensor
from torch.linalg import vecdot

from .accuracy import LOGDET_TOLERANCE, LOSS_ROUNDING, LOSS_TOLERANCE, Goal
from .conjugate_gradients import TRIAL_ITERATIONS, Breakdown, Unconverged, conjugate_gradients
from .covariance import Covariance, member_positions
from .estimate import Estimate
from .figures import Figures, on_device, on_host
from .interface import Answer
from .iterative import TooSlow
from .plan import Anchor, Kept, Plan
from .preconditioner.building import Preconditioner
from .preconditioner.neighbourhoods import Neighbours
from .probing import PROBES, Probing

# A step's length is the variance, over the eigenvalues of A⁻¹A', of their logarithms. It is about four times the gain
# of a step that ends at the optimum. The trapezoid rule's error is below half of it, and about length^1.5 / 6.
_MAX_DRIFT = 1.3 * LOGDET_TOLERANCE  # Of the sum of length^1.5, so that the eigenvalues may be far more skewed.
_MAX_LENGTH = LOGDET_TOLERANCE ** (2 / 3)
_MAX_ERROR, _CONFIDENCE = 2 * LOSS_TOLERANCE, 3  # The contract, for an offset plus this many standard errors.
_SETTLING, _JUMP = 0.1, 0.4  # The shares of a step's length that go to closing an offset. No line search minds them.
_SHORT_STEP = 1e-4  # Such steps gain no more than new probes would move the optimum by, so the probes stay.
_HEADROOM = 1.15  # The factor by which errors may grow between one reason for a fresh estimate and the next.
_REDUCTION = 0.1  # Each step divides its solutions' squared errors by ten, or more where the tolerance asks.
_CATCHING_UP = 0.5  # The least for which errors cannot grow: it is √_REDUCTION times one more than itself.
_PATIENCE = 2  # An old preconditioner gets this many times the iterations that were expected of it when new.
_MAX_RESHAPING = 2  # Of one noise against another. The probes would hardly notice a few that change by far more.
_TINY = 1e-100
_NEW_DIFFICULTY = math.log(2)


class Continuing(Probing):
    """The members of a batch continue together, and start afresh together."""

    max_rounding = LOSS_ROUNDING / 10  # A line search stalls some ten times as far from the optimum.

    def __init__(self, covariance: Covariance, noise: Tensor, allowance: float, plan: Plan) -> None:
        super().__init__(covariance, noise, allowance)
        self.plan, self.is_borrowed = plan, False

    def _build(self, neighbours: bool = True, known: Neighbours | None = None) -> Preconditioner:
        self.plan.kept = None
        built = super()._build(neighbours, known or self.plan.neighbours)
        self.plan.neighbours = built.neighbours or self.plan.neighbours
        return built

    def _return_borrowed(self) -> None:
        """Leaves the next use of the preconditioner to build one for today's matrix, unless that has been done."""
        if self.is_borrowed:
            del self.preconditioner
            self.is_borrowed, self.slack = False, 1.0

    @cached_property
    def difficulty(self) -> Tensor:
        """The logarithms of what decides the number of iterations: signal over noise, and extent in lengthscales."""
        signal, positions = (self.variances / self.noise).mean(-1), member_positions(self.covariance)
        extent = torch.zeros_like(signal) if positions is None else positions.square().sum(-1).mean(-1).sqrt()
        return torch.stack([signal, extent]).log1p()

    def _require_new_hope(self) -> None:
        """Raises if iterating was too slow before, and the matrix is no easier now."""
        before = self.plan.too_slow_at
        if before is not None and self.allowance < math.inf and (before - self.difficulty).max() < _NEW_DIFFICULTY:
            raise TooSlow

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        self._require_new_hope()
        if self.plan.kept is not None:
            self.preconditioner = self.plan.kept.preconditioner
        return super()._answer(rhs, goal)

    def _estimate(self, rhs: Tensor) -> Estimate:
        self._require_new_hope()
        try:
            self.plan.latest = self._next_anchor(rhs)
        except TooSlow:
            self.plan.too_slow_at, self.plan.kept = self.difficulty, None
            raise
        return self.plan.latest.estimate

    def _next_anchor(self, rhs: Tensor) -> Anchor:
        plan, own, given = self.plan, self.covariance, rhs.shape[-1]
        anchors = [plan.latest] if plan.best is plan.latest else [plan.latest, plan.best]
        starts = []
        for anchor in filter(None, anchors):
            least, most = (self.noise.clamp_min(_TINY) / anchor.noise.clamp_min(_TINY)).aminmax(dim=-1)
            if anchor.estimate.solution.shape != rhs.shape or (most > _MAX_RESHAPING * least).any():
                continue
            covariance, count = own if anchor.dtype == own.dtype else self.wide_covariance, anchor.rhs.shape[-1]
            products = self._products(torch.cat([anchor.solutions, anchor.estimate.right], -1), given, covariance)
            same_matrix = torch.equal(products[..., count:], anchor.products[..., count:])
            if same_matrix and torch.equal(rhs, anchor.rhs[..., :given]):
                self.covariance = covariance
                return anchor
            starts.append((anchor, covariance, products))
        continued = None
        while starts and continued is None:
            anchor, self.covariance, products = starts.pop()
            continued = self._continued(anchor, rhs, products)
        if continued is not None and not self._is_worn(continued):
            return continued
        self._return_borrowed()
        self.covariance = self.covariance if "preconditioner" in vars(self) else own
        renewed = self._renewed(rhs, continued, _loss(anchor.estimate) if continued else 0)
        plan.kept = Kept(self.preconditioner, renewed.estimate.right, 1.0)
        return renewed

    def _is_worn(self, anchor: Anchor) -> bool:
        """Whether it is time for a fresh estimate. Short steps put that off for as long as the contract lets them."""
        early = np.clip(_HEADROOM * anchor.fresh_error / _MAX_ERROR, 1 / _HEADROOM**2, 1)
        share = np.where(anchor.step > _SHORT_STEP, early, 1)
        return bool(((anchor.drift > share * _MAX_DRIFT) | (self._error_bound(anchor) > share * _MAX_ERROR)).any())

    def _error_bound(self, anchor: Anchor) -> Figures:
        standard_error = anchor.samples.std(-1, ddof=1) / anchor.samples.shape[-1] ** 0.5
        return abs(anchor.offset) / self.size + _CONFIDENCE * standard_error

    def _renewed(self, rhs: Tensor, worn: Anchor | None, before: Figures) -> Anchor:
        """A fresh estimate that keeps the loss of a `worn` one, but for a part of its gain on the loss `before`."""
        fresh = self._fresh(rhs, PROBES)
        if worn is not None:
            kept = _loss(worn.estimate)
            free = _JUMP * np.maximum(worn.step * self.size, before - kept)
            for last in (False, True):
                jump = _shrunk(kept - _loss(fresh.estimate), free)
                room = np.maximum(0, _MAX_ERROR / _HEADROOM - self._error_bound(fresh)) * self.size
                offset = np.clip(jump, -room, room)
                # Only a loss that jumps up can end a line search. More probes leave room to keep it down.
                if last or np.sum(offset - jump) <= 0:
                    break
                fresh = self._fresh(rhs, 4 * fresh.samples.shape[-1] + 3)
            fresh = fresh.with_offset(offset)
        return fresh._replace(fresh_error=self._error_bound(fresh))

    def _fresh(self, rhs: Tensor, probes: int) -> Anchor:
        estimate, solutions, products, samples = self.escalating(partial(self._probed, rhs, probes, with_right=True))
        # Whitening cannot be undone, so the probes from here on are those that the solutions solve exactly.
        rhs = torch.cat([rhs, products[..., rhs.shape[-1] : solutions.shape[-1]]], -1)
        return Anchor(estimate, rhs, solutions, products, samples, self.noise.clone(), self.covariance.dtype)

    def _continued(self, anchor: Anchor, rhs: Tensor, products: Tensor) -> Anchor | None:
        """None if the matrix is too far from that of the `anchor`. `products` are the anchor's, with today's matrix."""
        before, given, count = anchor.estimate, rhs.shape[-1], anchor.rhs.shape[-1]
        now, then = products[..., count:], anchor.products[..., count:]

        def traces(solutions: Tensor) -> Figures:
            """With today's matrix, and with the anchor's."""
            return on_host(vecdot(torch.stack([now, then]), solutions[..., given:], dim=-2)) / self.size

        # A change of scale is integrated exactly, and leaves the step short.
        grown, norms = traces(anchor.solutions)
        with np.errstate(all="ignore"):
            scale = grown.sum(-1) / norms.sum(-1)
        if not np.all((scale > 0) & (scale < math.inf)):
            return None
        rhs, growth = torch.cat([rhs, anchor.rhs[..., given:]], -1), on_device(scale, rhs, 2)
        moved = anchor._replace(rhs=rhs, solutions=anchor.solutions / growth, scale=anchor.scale * scale)
        try:
            left_over = anchor.rhs - anchor.products[..., :count]
            if (corrected := self._corrected(moved, rhs - products[..., :count] / growth, left_over)) is None:
                return None
            solutions, residual = corrected
            energy = vecdot(solutions, rhs + residual, dim=-2)[..., :given]
            answer = self._confirmed(rhs[..., :given], Answer(solutions[..., :given], energy))
        except Breakdown:
            return None
        # The log-determinant is concave, so the slopes at the two ends of the step enclose its change.
        today, earlier = traces(solutions)
        first, last = grown / scale[..., None] - norms, today - earlier * scale[..., None]
        length = abs((first - last).mean(-1))
        if not np.all(length <= _MAX_LENGTH):
            return None
        changes = norms * np.log(scale)[..., None] + (first + last) / 2
        # This form of the quadratic term's change is 0 for no step, however inexact the solutions are.
        smooth = before.quadratic + (
            vecdot(rhs - anchor.rhs, solutions + anchor.solutions, dim=-2)
            - vecdot(solutions, (products - anchor.products)[..., :count], dim=-2)
        ).narrow(-1, 0, given)
        logdet = before.logdet + on_device(self.size * changes.mean(-1), rhs)
        offset, step = anchor.offset + _mean_of_targets(smooth - answer.energy), length + np.log(scale) ** 2
        return moved._replace(
            estimate=Estimate(*answer, logdet, solutions[..., given:] / changes.shape[-1], before.right),
            solutions=solutions,
            noise=self.noise.clone(),
            products=torch.cat([rhs - residual, now], -1),
            samples=anchor.samples + changes,
            drift=anchor.drift + length**1.5,
            step=step,
        ).with_offset(_shrunk(offset, _SETTLING * step * self.size))

    def _corrected(self, start: Anchor, residual: Tensor, left_over: Tensor) -> tuple[Tensor, Tensor] | None:
        """The solutions and their residuals, or None if those of `start` are too poor for a short step."""
        plan, energy = self.plan, vecdot(start.solutions, start.rhs, dim=-2).abs()
        kept, probes = plan.kept, start.estimate.right
        is_new = kept is None or kept.probes is not probes or kept.wasted_seconds > kept.preconditioner.seconds
        if is_new or kept is None:
            self._return_borrowed()
            kept = Kept(self.preconditioner, probes, start.scale)
        else:
            self.preconditioner, self.is_borrowed = kept.preconditioner, True
        whitening, growth = self.preconditioner.whitening, on_device(start.scale / kept.scale, energy, 2)

        def precondition(vectors: Tensor) -> Tensor:
            return whitening.apply_transposed(self.preconditioner.solve(whitening.apply(vectors))).div_(growth)

        # What the last solve left is made up for only as fast as the steps go, so that gradients do not jump either.
        both = torch.cat([residual - left_over, left_over], -1) / growth**0.5
        new, old = self.error(whitening.apply(both)).chunk(2, -1)
        share = (_CATCHING_UP * (new / old).sqrt()).nan_to_num(1).clamp_max(1)
        deferred, error = left_over * (1 - share).unsqueeze(-2), new + share.square() * old
        allowed = (_REDUCTION * error).maximum(torch.finfo(self.covariance.dtype).eps / 10 * energy)
        allowed = allowed.minimum(self._allowed(energy))
        # The first overstates the step's length by as much as the preconditioner understates the matrix.
        length, excess = on_host(torch.stack([new / energy, (error / allowed).nan_to_num(0)]).median(-1).values)
        if not np.max(length) <= _MAX_LENGTH * max(2, self.preconditioner.outlook.iterations / 4):
            return None
        expected = TRIAL_ITERATIONS + _PATIENCE * self.preconditioner.outlook.iterations
        try:
            found = conjugate_gradients(
                partial(self.multiply, covariance=self.covariance),
                precondition,
                residual - deferred,
                lambda _: allowed,
                int(min(linear_settings.max_cg_iterations.value(), math.inf if is_new else expected)),
                replayable=self._is_worth_replaying(energy.shape[-1]),
            )
        except Unconverged:
            plan.kept = None
            return None if is_new else self._corrected(start, residual, left_over)
        progress, seconds = math.log(max(np.max(excess), 1 / _REDUCTION)), self._iteration_seconds(energy.shape[-1])
        kept.best_pace = min(kept.best_pace, len(found.steps) / progress)
        kept.wasted_seconds += (len(found.steps) - kept.best_pace * progress) * seconds
        plan.kept = kept
        return start.solutions + found.vectors, found.residuals + deferred


def _shrunk(value: Figures, amount: Figures) -> Figures:
    return np.copysign(np.maximum(0, abs(value) - amount), value)


def _mean_of_targets(values: Tensor) -> Figures:
    return on_host(values).sum(-1) / max(1, values.shape[-1])


def _loss(estimate: Estimate) -> Figures:
    return on_host(estimate.logdet) + _mean_of_targets(estimate.quadratic)

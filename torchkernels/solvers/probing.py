"""Estimates a log density from random probes: afresh, or by continuing from the last training step.

A fresh estimate takes the log-determinant from Lanczos quadrature. A continued one starts from the last solutions, and
adds the integral of the estimated gradient to the last value. So nearby losses agree with their gradients, as a line
search needs, although each has an error that is far larger than their difference.
"""

import math
from functools import cached_property, partial

import torch
from linear_operator import settings as linear_settings
from torch import Tensor
from torch.linalg import vecdot

from .accuracy import (
    LOGDET_TOLERANCE,
    LOSS_ROUNDING,
    LOSS_TOLERANCE,
    TRAINING_TOLERANCE,
    Goal,
    ill_conditioned,
    loss_resolution,
    loss_rounding,
    require_finite,
)
from .conjugate_gradients import TRIAL_ITERATIONS, Breakdown, Unconverged, conjugate_gradients, log_quadratures
from .covariance import Covariance
from .estimate import Estimate, with_gradients
from .interface import Answer, LogDensity
from .iterative import MAX_ROUNDING, Iterative, TooSlow
from .plan import Anchor, Kept, Plan
from .preconditioner.building import Preconditioner
from .preconditioner.neighbourhoods import Neighbours

PROBES = 15  # With the targets, they fill the 16 columns that tensor cores take at once.
_MAX_EXPECTED_PROBES = 256  # Beyond this many, the probes' own spread is asked first.
_SMOOTH_ROUNDING = LOSS_ROUNDING / 10  # A line search stalls some ten times as far from the optimum.
_MAX_ENERGY = LOSS_ROUNDING * 2 / TRAINING_TOLERANCE**2  # Per point. Beyond it, the loss needs a tighter solve.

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


class Probing(Iterative):
    """Without a `plan`, every estimate is fresh, and a function of the matrix alone."""

    def __init__(self, covariance: Covariance, noise: Tensor, allowance: float, plan: Plan | None) -> None:
        super().__init__(covariance, noise, allowance)
        self.plan, self.continues = plan or Plan(), plan is not None
        self.is_borrowed = False
        self.tolerance = min(TRAINING_TOLERANCE, linear_settings.cg_tolerance.value())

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
        positions = self.covariance.positions()
        extent = self.noise.new_ones(()) if positions is None else 1 + positions.square().sum(1).mean().sqrt()
        return torch.stack([1 + (self.variances / self.noise).mean(), extent]).log()

    def _is_still_too_slow(self) -> bool:
        before = self.plan.too_slow_at
        if before is None or self.allowance == math.inf:
            return False
        return float((before - self.difficulty).max()) < _NEW_DIFFICULTY

    def _answer(self, rhs: Tensor, goal: Goal) -> Answer:
        if self._is_still_too_slow():
            raise TooSlow
        if self.plan.kept is not None:
            self.preconditioner = self.plan.kept.preconditioner
        return super()._answer(rhs, goal)

    def _log_density(self, rhs: Tensor) -> LogDensity:
        require_finite(**{"right-hand side": rhs})
        with torch.no_grad():
            if self._is_still_too_slow():
                raise TooSlow
            try:
                estimate = self._estimate(rhs.detach().clone())
            except TooSlow:
                self.plan.too_slow_at, self.plan.kept = self.difficulty, None
                raise
        return with_gradients(estimate, self._fine_enough(self.covariance, estimate.solution), self.given_noise, rhs)

    def _estimate(self, rhs: Tensor) -> Estimate:
        plan, given = self.plan, self.covariance
        anchors = [plan.latest] if plan.best is plan.latest else [plan.latest, plan.best]
        starts = []
        for anchor in filter(None, anchors):
            least, most = (self.noise.clamp_min(_TINY) / anchor.noise.clamp_min(_TINY)).aminmax()
            if anchor.estimate.solution.shape != rhs.shape or most > _MAX_RESHAPING * least:
                continue
            covariance, count = given if anchor.dtype == given.dtype else self.wide_covariance, anchor.rhs.shape[1]
            products = self._products(torch.cat([anchor.solutions, anchor.estimate.right], 1), rhs.shape[1], covariance)
            same_targets = torch.equal(rhs, anchor.rhs[:, : rhs.shape[1]])
            if same_targets and torch.equal(products[:, count:], anchor.products[:, count:]):
                self.covariance, plan.latest = covariance, anchor
                return anchor.estimate
            starts.append((anchor, covariance, products))
        continued = None
        while starts and continued is None:
            anchor, self.covariance, products = starts.pop()
            continued = self._continued(anchor, rhs, products)
        if continued is not None:
            continued = continued.with_offset(_shrunk(continued.offset, _SETTLING * continued.step * self.size))
        if continued is None or self._is_worn(continued):
            self._return_borrowed()
            self.covariance = self.covariance if "preconditioner" in vars(self) else given
            plan.latest = self._renewed(rhs, continued, _loss(anchor.estimate) if continued else 0)
            plan.kept = Kept(self.preconditioner, plan.latest.estimate.right, 1.0)
        else:
            plan.latest = continued
        return plan.latest.estimate

    def _fine_enough(self, covariance: Covariance, solution: Tensor) -> Covariance:
        """In float64 where rounding would show in the loss, or in a line search."""
        rounding = loss_rounding(self.variances, solution, covariance.dtype)
        shows = (rounding > (_SMOOTH_ROUNDING if self.continues else LOSS_ROUNDING)).any()
        return self.wide_covariance if shows else covariance

    def _products(self, vectors: Tensor, given: int, covariance: Covariance) -> Tensor:
        """The first `given` columns are the targets' solutions."""
        return self._multiply(vectors, self._fine_enough(covariance, vectors[:, :given]))

    def _is_worn(self, anchor: Anchor) -> bool:
        """Whether it is time for a fresh estimate. Short steps put that off for as long as the contract lets them."""
        error, share = self._error_bound(anchor), 1.0
        if anchor.step > _SHORT_STEP:
            share = min(1.0, max(1 / _HEADROOM**2, _HEADROOM * anchor.fresh_error / _MAX_ERROR))
        return anchor.drift > share * _MAX_DRIFT or error > share * _MAX_ERROR

    def _error_bound(self, anchor: Anchor) -> float:
        return abs(anchor.offset) / self.size + _CONFIDENCE * float(anchor.samples.std()) / len(anchor.samples) ** 0.5

    def _renewed(self, rhs: Tensor, worn: Anchor | None, before: float) -> Anchor:
        """A fresh estimate that keeps the loss of a `worn` one, but for a part of its gain on the loss `before`."""
        fresh = self._escalating(lambda: self._fresh(rhs, PROBES))
        if worn is not None:
            free = _JUMP * max(worn.step * self.size, before - _loss(worn.estimate))
            for last in (False, True):
                jump = _shrunk(_loss(worn.estimate) - _loss(fresh.estimate), free)
                room = max(0, _MAX_ERROR / _HEADROOM - self._error_bound(fresh)) * self.size
                # Only a loss that jumps up can end a line search. More probes leave room to keep it down.
                if last or jump >= -room:
                    break
                fresh = self._escalating(partial(self._fresh, rhs, 4 * len(fresh.samples) + 3))
            fresh = fresh.with_offset(min(max(jump, -room), room))
        return fresh._replace(fresh_error=self._error_bound(fresh))

    def _allowed(self, energy: Tensor) -> Tensor:
        resolution = self.size * loss_resolution(energy, self.size)
        return self.tolerance**2 * energy.clamp_max(_MAX_ENERGY * self.size) + resolution

    def _fresh(self, rhs: Tensor, least: int) -> Anchor:
        """Takes as many random probes as the log-determinant's tolerance needs."""
        preconditioner, given, seconds = self.preconditioner, rhs.shape[1], self.allowance
        whitening = preconditioner.whitening
        # More columns in one solve cost less than a second solve.
        expected = 2 * preconditioner.outlook.spread**2 / (self.size * LOGDET_TOLERANCE**2)
        blocks = round(min(expected, _MAX_EXPECTED_PROBES) / (PROBES + 1))
        probes = preconditioner.sample(max(least, (PROBES + 1) * blocks - 1, linear_settings.num_trace_samples.value()))
        whitened = torch.cat([whitening.apply(rhs), probes], 1) if given else probes
        found = self._iterate(whitened, self._allowed, seconds)
        samples, solved = log_quadratures(found, slice(given, None)), found.vectors
        missing = math.ceil(float(samples.var()) / LOGDET_TOLERANCE**2) - len(samples)
        # With two thirds of the probes, the standard error is within a quarter of its goal.
        if missing > len(samples) // 2:
            extra = preconditioner.sample(max(missing, PROBES + 1))
            more = self._iterate(extra, self._allowed, seconds)
            samples = torch.cat([samples, log_quadratures(more, slice(None))])
            whitened, solved = torch.cat([whitened, extra], 1), torch.cat([solved, more.vectors], 1)

        both = whitening.apply_transposed(torch.cat([solved, preconditioner.solve(whitened[:, given:])], 1))
        count = solved.shape[1]
        solutions, right = both.tensor_split([count], 1)
        products = self._products(both if self.continues else solutions, given, self.covariance)
        residual = whitened - whitening.apply(products[:, :count])
        energy, error = vecdot(solved, whitened + residual, dim=0), self._error(residual)
        if not (error <= min(MAX_ROUNDING, 10 * self.tolerance) ** 2 * energy).all():
            raise Breakdown
        answer = self._confirmed(rhs, Answer(solutions[:, :given], energy[:given]), error[:given])
        logdet = preconditioner.logdet + self.size * float(samples.mean())
        estimate = Estimate(*answer, logdet, solutions[:, given:] / len(samples), right)
        # Whitening cannot be undone, so the probes from here on are those that the solutions solve exactly.
        rhs = torch.cat([rhs, products[:, given:count]], 1)
        return Anchor(estimate, rhs, solutions, products, samples, self.noise.clone(), self.covariance.dtype)

    def _confirmed(self, rhs: Tensor, answer: Answer, error: Tensor) -> Answer:
        """`answer`, or a better one if its `error` is too large or the user has asked for a small residual."""
        asked, (solution, quadratic) = linear_settings.cg_tolerance.value(), answer
        rounding = loss_rounding(self.variances, solution, self.covariance.dtype)
        rounding -= loss_resolution(quadratic, self.size)
        if self.covariance.dtype == torch.float64 and (rounding > LOSS_TOLERANCE).any():
            raise ill_conditioned("the loss")
        coarse = error > 2 * self._allowed(quadratic)
        if rhs.shape[1] and (asked <= TRAINING_TOLERANCE or coarse.any()):
            return self._refine(rhs, Goal(self.tolerance, asked if asked < 1 else math.inf), self._allowed, answer)
        return answer

    def _continued(self, anchor: Anchor, rhs: Tensor, products: Tensor) -> Anchor | None:
        """None if the matrix is too far from that of the `anchor`. `products` are the anchor's, with today's matrix."""
        before, given, count = anchor.estimate, rhs.shape[1], anchor.rhs.shape[1]
        now, then = products[:, count:], anchor.products[:, count:]

        def traces(changed: Tensor, solutions: Tensor) -> Tensor:
            return vecdot(changed, solutions[:, given:], dim=0).cpu() / self.size

        # A change of scale is integrated exactly, and leaves the step short.
        norms = traces(then, anchor.solutions)
        scale = float(traces(now, anchor.solutions).sum() / norms.sum())
        if not 0 < scale < math.inf:
            return None
        rhs = torch.cat([rhs, anchor.rhs[:, given:]], 1)
        moved = anchor._replace(rhs=rhs, solutions=anchor.solutions / scale, scale=anchor.scale * scale)
        try:
            corrected = self._corrected(
                moved, rhs - products[:, :count] / scale, anchor.rhs - anchor.products[:, :count]
            )
            if corrected is None:
                return None
            solutions, residual = corrected
            energy = vecdot(solutions, rhs + residual, dim=0)[:given]
            answer = self._confirmed(rhs[:, :given], Answer(solutions[:, :given], energy), torch.zeros_like(energy))
        except Breakdown:
            return None
        # The log-determinant is concave, so the slopes at the two ends of the step enclose its change.
        first, last = (traces(now / scale - then, ends) for ends in (anchor.solutions, solutions * scale))
        length = abs(float((first - last).mean()))
        if not length <= _MAX_LENGTH:
            return None
        changes = norms * math.log(scale) + (first + last) / 2
        # This form of the quadratic term's change is 0 for no step, however inexact the solutions are.
        smooth = before.quadratic + (
            vecdot(rhs - anchor.rhs, solutions + anchor.solutions, dim=0)
            - vecdot(solutions, (products - anchor.products)[:, :count], dim=0)
        ).narrow(0, 0, given)
        estimate = Estimate(
            answer.solution,
            answer.energy,
            before.logdet + self.size * float(changes.mean()),
            solutions[:, given:] / len(changes),
            before.right,
        )
        return moved._replace(
            estimate=estimate,
            solutions=solutions,
            noise=self.noise.clone(),
            products=torch.cat([rhs - residual, now], 1),
            samples=anchor.samples + changes,
            drift=anchor.drift + length**1.5,
            step=length + math.log(scale) ** 2,
        ).with_offset(anchor.offset + float((smooth - answer.energy).mean().nan_to_num(0)))

    def _corrected(self, start: Anchor, residual: Tensor, left_over: Tensor) -> tuple[Tensor, Tensor] | None:
        """The solutions and their residuals, or None if those of `start` are too poor for a short step."""
        plan, energy = self.plan, vecdot(start.solutions, start.rhs, dim=0).abs()
        kept, probes = plan.kept, start.estimate.right
        is_new = kept is None or kept.probes is not probes or kept.wasted_seconds > kept.preconditioner.seconds
        if is_new or kept is None:
            self._return_borrowed()
            kept = Kept(self.preconditioner, probes, start.scale)
        else:
            self.preconditioner, self.is_borrowed = kept.preconditioner, True
        whitening, growth = self.preconditioner.whitening, start.scale / kept.scale

        def precondition(vectors: Tensor) -> Tensor:
            return whitening.apply_transposed(self.preconditioner.solve(whitening.apply(vectors))).div_(growth)

        # What the last solve left is made up for only as fast as the steps go, so that gradients do not jump either.
        new, old = (self._error(whitening.apply(torch.cat([residual - left_over, left_over], 1))) / growth).chunk(2)
        share = (_CATCHING_UP * (new / old).sqrt()).nan_to_num(1).clamp_max(1)
        deferred, error = left_over * (1 - share), new + share.square() * old
        # This overstates the step's length by as much as the preconditioner understates the matrix.
        if not (new / energy).median() <= _MAX_LENGTH * max(2, self.preconditioner.outlook.iterations / 4):
            return None
        allowed = (_REDUCTION * error).maximum(torch.finfo(self.covariance.dtype).eps / 10 * energy)
        allowed = allowed.minimum(self._allowed(energy))
        expected = TRIAL_ITERATIONS + _PATIENCE * self.preconditioner.outlook.iterations
        try:
            found = conjugate_gradients(
                lambda vectors: self._multiply(vectors, self.covariance),
                precondition,
                residual - deferred,
                lambda _: allowed,
                int(min(linear_settings.max_cg_iterations.value(), math.inf if is_new else expected)),
            )
        except Unconverged:
            plan.kept = None
            return None if is_new else self._corrected(start, residual, left_over)
        progress = math.log((error / allowed).nan_to_num(0).median().clamp_min(1 / _REDUCTION))
        kept.best_pace = min(kept.best_pace, len(found.steps) / progress)
        kept.wasted_seconds += (len(found.steps) - kept.best_pace * progress) * self._iteration_seconds(len(energy))
        plan.kept = kept
        return start.solutions + found.vectors, found.residuals + deferred


def _shrunk(value: float, amount: float) -> float:
    return math.copysign(max(0, abs(value) - amount), value)


def _loss(estimate: Estimate) -> float:
    return float(estimate.logdet + estimate.quadratic.mean().nan_to_num(0))

"""Damped Newton steps on the average information, within bounds. Each group has a trust region of its own."""

from typing import NamedTuple

import numpy as np

from .coordinates import Array, Coordinates
from .information import information
from .objective import Evaluation
from .search import Search

MAX_STEPS = 100
_RADIUS = 1.5  # In units: no step changes a positive parameter by over e^1.5, beyond which curvature says nothing.
_LEAST_RADIUS = 1e-4  # Rounding, and no longer the step, then decides whether the loss falls.
_MEAN_UNIT = 1e3  # In standard deviations of a point. The loss is quadratic in a linear mean, so its steps may be long.
_DAMPINGS = 1.5 ** np.arange(100)  # Times the least one. All are tried at once.
_BOUND_PASSES = 3  # Of choosing a step again for the coordinates that have met no bound.
_SHORT = 0.3  # In units. Such a step changes the curvature by less than the information is off anyway.
_NARROW = _SHORT / 10  # Only several failed steps in a row leave such a radius.
_MUCH = 2e-3  # In nats a point: the most by which a fit may fall short without a warning.
_POOR = 1 / 3  # A step that gains under this share of its promise narrows the region.
_SURPRISING = 1.3  # A step that gains this many times its promise has met less curvature than the information has.
_LOCAL_GAIN = 0.02  # In nats a point. Over a step that gains more, the curvature changes too much to be measured.
_LEAST_SHARE = 0.3  # Of the information. On the sets of docs/fit.md, lower ones overshoot.
_NEGLIGIBLE = 1e-200  # Keeps divisions finite.
_MAX_SURPRISE = 2  # The most that a step can gain over its promise where the loss is convex.


class Outcome(NamedTuple):
    curvature: Array | None
    cause: str | None
    """Why it did not converge."""


def score(search: Search, at: Evaluation, tolerance: float, curvature: Array | None) -> Outcome:
    """Steps from `at`, which the model holds, until no group can expect to gain `tolerance`."""
    region = _Region(search, at, tolerance, curvature)
    for _ in range(MAX_STEPS):
        proposal = region.propose()
        if not proposal.active.any():
            cause = f"its steps fail, although the gradient is not 0 ({search.failure or 'the loss does not fall'})"
            return Outcome(region.curvature, cause if region.is_stuck() else None)
        region.take(proposal, search.attempt(search.coordinates.clipped(region.point + proposal.step)))
    return Outcome(region.curvature, f"the loss was still falling after {MAX_STEPS} steps")


class _Proposal(NamedTuple):
    step: Array
    length: Array
    gain: Array
    active: Array


class _Region:
    """Each group's best point, and a quadratic model of its loss within a radius."""

    def __init__(self, search: Search, at: Evaluation, tolerance: float, previous: Array | None) -> None:
        self.search, self.coordinates, self.tolerance = search, search.coordinates, tolerance
        self.point, self.loss, self.gradient = at.point, at.loss, at.gradient
        self.curvature, self.only_mean = information(search.objective, self.coordinates, at, previous)
        self.radius, self.surprise = np.full_like(at.loss, _RADIUS), np.full_like(at.loss, _MAX_SURPRISE)
        self.secant, self.is_stale = (np.zeros_like(at.point), np.zeros_like(at.point)), False

    def _units(self) -> Array:
        spread = np.sqrt(np.einsum("gii->gi", self.curvature).clip(_NEGLIGIBLE))
        of_mean = _MEAN_UNIT ** (self.radius[:, None] / _RADIUS) / spread
        return np.where(self.only_mean & ~self.coordinates.logged, of_mean, self.coordinates.units(self.point))

    def propose(self) -> _Proposal:
        units, curvature = self._units(), _softened(self.curvature, *self.secant)
        # This least damping leaves flat directions, such as an irrelevant input's, until they matter.
        least = self.tolerance / _MAX_SURPRISE**2
        step, gain = _step(self.coordinates, self.point, self.gradient, curvature, units, self.radius, least)
        active = (gain * self.surprise**2 >= self.tolerance) & (self.radius >= _LEAST_RADIUS)
        return _Proposal(step * active[:, None], np.abs(step / units).max(1), gain, active)

    def is_stuck(self) -> bool:
        """Whether only failed steps have ended the search, and a long one would still promise much."""
        narrow, self.radius = self.radius < _NARROW, np.full_like(self.radius, _RADIUS)
        return bool((narrow & (self.propose().gain > _MUCH)).any())

    def take(self, proposal: _Proposal, trial: Evaluation | None) -> None:
        _, length, gain, active = proposal
        gained = np.full_like(self.loss, -np.inf) if trial is None else self.loss - trial.loss
        accepted, ratio = active & (gained > 0), gained / gain.clip(_NEGLIGIBLE)
        wider = np.where(ratio > _POOR, np.minimum(_RADIUS, 2 * self.radius), length / 2)
        self.radius = np.where(accepted, wider, np.where(active, length / 3, self.radius))
        self.surprise = np.where(active, ratio.clip(1, _MAX_SURPRISE), self.surprise)
        if trial is None or not accepted.any():
            if self.is_stale:
                self._measure(self.search.evaluate(self.point), active)
            return
        telling = (accepted & (ratio > _SURPRISING) & (gained < _LOCAL_GAIN))[:, None]
        self.secant = (
            np.where(telling, trial.point - self.point, 0),
            np.where(telling, trial.gradient - self.gradient, 0),
        )
        self.point = np.where(accepted[:, None], trial.point, self.point)
        self.gradient = np.where(accepted[:, None], trial.gradient, self.gradient)
        self.loss, self.is_stale = np.where(accepted, trial.loss, self.loss), True
        # A new curvature costs half an evaluation. The old one serves after a short step, and for stopping.
        outdated = (length > _SHORT) | (np.abs(ratio - 1) > 1 - _POOR) | ~accepted.all(where=active)
        if (accepted & ((length > 2 * _SHORT) | (outdated & self.propose().active))).any():
            self._measure(trial, accepted)

    def _measure(self, at: Evaluation, groups: Array) -> None:
        found, self.only_mean = information(self.search.objective, self.coordinates, at, self.curvature)
        self.curvature, self.is_stale = np.where(groups[:, None, None], found, self.curvature), False


def _softened(curvature: Array, step: Array, change: Array) -> Array:
    """The information overstates the curvature of a model that fits badly. The last step has measured by how much."""
    expected = _times(curvature, step)
    promised = (step * expected).sum(1).clip(_NEGLIGIBLE)
    share = ((step * change).sum(1) / promised).clip(_LEAST_SHARE, 1)
    return curvature - ((1 - share) / promised)[:, None, None] * expected[:, :, None] * expected[:, None]


def _free(coordinates: Coordinates, point: Array, gradient: Array) -> Array:
    return ~(((point <= coordinates.lower) & (gradient > 0)) | ((point >= coordinates.upper) & (gradient < 0)))


def _step(
    coordinates: Coordinates, point: Array, gradient: Array, curvature: Array, units: Array, radius: Array, least: float
) -> tuple[Array, Array]:
    """The least damped step that stays within `radius` units, and the gain that it promises."""
    free = _free(coordinates, point, gradient)
    low, high = (coordinates.lower - point) / units, (coordinates.upper - point) / units
    gradient, curvature = gradient * units, curvature * units[:, :, None] * units[:, None, :]
    held, groups = np.zeros_like(point), np.arange(len(point))
    for _ in range(_BOUND_PASSES):
        values, vectors = np.linalg.eigh(curvature * free[:, :, None] * free[:, None, :])
        turned = (free * (gradient + _times(curvature, held)))[:, None] @ vectors
        steps = (
            -(turned / (values.clip(0)[:, None] + least * _DAMPINGS[:, None])) @ vectors.mT * free[:, None]
            + held[:, None]
        )
        fits = np.abs(steps.clip(low[:, None], high[:, None])).max(2) <= radius[:, None]
        wanted = steps[groups, np.where(fits.any(1), fits.argmax(1), -1)]
        step = wanted.clip(low, high)
        if (step == wanted).all():
            break
        # Coordinates that hit a bound stay on it, and the others are chosen again.
        held, free = np.where(step != wanted, step, held), free & (step == wanted)
    gain = -((gradient + _times(curvature, step) / 2) * step).sum(1)
    return step * units, gain


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]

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
_DAMPINGS = 1.5 ** np.arange(100)
_BOUND_PASSES = 3
_SHORT = 0.3  # In units. Such a step changes the curvature by less than the information is off anyway.
_STEEP = 1e-2  # In nats a point and unit. At an optimum, rounding and the solver's probes leave less.
_SURPRISING = 1.3  # A step that gains this many times its promise has met less curvature than the information has.
_LOCAL_GAIN = 0.02  # In nats a point. Over a step that gains more, the curvature changes too much to be measured.
_LEAST_SHARE = 0.3  # Of the information. On the sets of docs/fit.md, lower ones overshoot.
_NEGLIGIBLE = 1e-200
_MAX_SURPRISE = 2  # The most that a step can gain over its promise where the loss is convex.


class Outcome(NamedTuple):
    curvature: Array | None
    cause: str | None
    """Why it did not converge."""


def score(search: Search, at: Evaluation, tolerance: float, curvature: Array | None) -> Outcome:
    """Steps from `at`, which the model holds, until no group can expect to gain `tolerance`."""
    coordinates, (point, loss, gradient, *_) = search.coordinates, at
    curvature, only_mean = information(search.objective, coordinates, at, curvature)
    radius, surprise, modelled = np.full(len(point), _RADIUS), np.full(len(point), _MAX_SURPRISE), curvature

    def propose() -> tuple[Array, Array, Array, Array]:
        spread = np.sqrt(np.einsum("gii->gi", modelled).clip(_NEGLIGIBLE))
        units = np.where(only_mean & ~coordinates.logged, _MEAN_UNIT / spread, coordinates.units(point))
        # This least damping leaves flat directions, such as an irrelevant input's, until they matter.
        step, gain = _step(coordinates, point, gradient, modelled, units, radius, tolerance / _MAX_SURPRISE**2)
        return step, units, gain, (gain * surprise**2 >= tolerance) & (radius >= _LEAST_RADIUS)

    step, units, gain, active = propose()
    for _ in range(MAX_STEPS):
        if not active.any():
            steepness = np.abs(_free(coordinates, point, gradient) * gradient * units).max(1)
            failed = (radius < _SHORT / 100) & (steepness > _STEEP)
            cause = f"its steps fail, although the gradient is not 0 ({search.failure or 'the loss does not fall'})"
            return Outcome(curvature, cause if failed.any() else None)
        trial = search.attempt(coordinates.clipped(point + step * active[:, None]))
        gained = np.full_like(loss, -np.inf) if trial is None else loss - trial.loss
        length, accepted = np.abs(step / units).max(1), active & (gained > 0)
        wider = np.where(gained > gain / 3, np.minimum(_RADIUS, 2 * radius), length / 2)
        radius = np.where(accepted, wider, np.where(active, length / 3, radius))
        surprise = np.where(active, (gained / gain.clip(_NEGLIGIBLE)).clip(1, _MAX_SURPRISE), surprise)
        if trial is not None and accepted.any():
            taken, change = (
                np.where(accepted[:, None], new - old, 0)
                for new, old in [(trial.point, point), (trial.gradient, gradient)]
            )
            point, gradient = np.where(accepted[:, None], trial.point, point), gradient + change
            taken *= ((surprise > _SURPRISING) & (gained < _LOCAL_GAIN))[:, None]
            loss, modelled = np.where(accepted, trial.loss, loss), _softened(curvature, taken, change)
            # A new curvature costs as much as an evaluation. The old one serves after a short step, and for stopping.
            if (length > _SHORT)[accepted & (propose()[3] | (length > 2 * _SHORT))].any():
                newer, only_mean = information(search.objective, coordinates, trial, curvature)
                curvature = np.where(accepted[:, None, None], newer, curvature)
                modelled = _softened(curvature, taken, change)
        step, units, gain, active = propose()
    return Outcome(curvature, f"the loss was still falling after {MAX_STEPS} steps")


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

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


class Outcome(NamedTuple):
    curvature: Array | None
    cause: str | None
    """Why it did not converge."""


def score(search: Search, at: Evaluation, tolerance: float, curvature: Array | None) -> Outcome:
    """Steps from `at`, which the model holds, until no group can expect to gain `tolerance`."""
    coordinates = search.coordinates
    point, loss, gradient = at.point, at.loss, at.gradient
    curvature, only_mean = information(search.objective, coordinates, at, curvature)
    radius, stuck = np.full(len(point), _RADIUS), np.zeros(len(point), bool)
    for _ in range(MAX_STEPS):
        spread = np.sqrt(np.einsum("gii->gi", curvature).clip(1e-300))
        units = np.where(only_mean & ~coordinates.logged, _MEAN_UNIT / spread, coordinates.units(point))
        # Damping as weak as the tolerance leaves flat directions, such as an irrelevant input's, until they matter.
        step, gain = _step(coordinates, point, gradient, curvature, units, radius, tolerance)
        stuck |= radius < _LEAST_RADIUS
        active = (gain >= tolerance) & ~stuck
        if not active.any():
            steep = np.abs(_free(coordinates, point, gradient) * gradient * units).max(1) * radius.clip(_LEAST_RADIUS)
            failed = (radius < _RADIUS / 100) & (steep > tolerance / 10)
            cause = f"its steps fail, although the gradient is not 0 ({search.failure or 'the loss does not fall'})"
            return Outcome(curvature, cause if failed.any() else None)

        trial = search.attempt(coordinates.clipped(point + step * active[:, None]))
        gained = np.full_like(loss, -np.inf) if trial is None else loss - trial.loss
        length, accepted = np.abs(step / units).max(1), active & (gained > 0)
        wider = np.where(gained > gain / 3, np.minimum(_RADIUS, 2 * radius), length / 2)
        radius = np.where(accepted, wider, np.where(active, length / 3, radius))
        if trial is not None and accepted.any():
            newer, only_mean = information(search.objective, coordinates, trial, curvature)
            point, gradient = (
                np.where(accepted[:, None], *pair) for pair in ((trial.point, point), (trial.gradient, gradient))
            )
            loss, curvature = np.where(accepted, trial.loss, loss), np.where(accepted[:, None, None], newer, curvature)
    return Outcome(curvature, f"the loss was still falling after {MAX_STEPS} steps")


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

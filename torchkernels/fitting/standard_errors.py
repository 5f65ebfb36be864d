"""Standard errors at an optimum, from the Hessian of the loss.

The average information would do for many points, but not for a lengthscale that only a few distances inform.
"""

import gpytorch
import numpy as np

from .coordinates import Array, Coordinates
from .objective import Objective

_RISE = 2e-5  # In nats a point, over a difference. Such steps keep the solver's probes, so its errors cancel.
_MAX_DIFFERENCE = 0.05  # In units.
_SOLVE_TOLERANCE = 1e-4  # A twentieth of what such a step does to a solution.
_NEGLIGIBLE = 1e-12
_MAX_CHANGE = 0.02  # In nats a point: several times the loss's own error.


def standard_errors(
    objective: Objective, coordinates: Coordinates, point: Array, loss: Array, curvature: Array, chosen: Array
) -> Array:
    """Of the `chosen` coordinates' constrained values, with the others held fixed. NaN for those on a bound.

    `curvature` is a rough Hessian in the chosen coordinates.
    """
    units = coordinates.units(point)[:, chosen]
    reach = np.minimum(_MAX_DIFFERENCE * units, np.sqrt(_RISE / np.einsum("gii->gi", curvature).clip(_NEGLIGIBLE)))
    free = np.minimum(point - coordinates.lower, coordinates.upper - point)[:, chosen] > reach
    scaled = curvature * (units * free)[:, :, None] * (units * free)[:, None, :]
    values, vectors = np.linalg.eigh(scaled + np.eye(len(chosen)) * ~free[:, None])
    # Along the information's own axes, a flat direction is not lost in the rounding of a steep one.
    steps = vectors * np.minimum(_MAX_DIFFERENCE, np.sqrt(_RISE / values.clip(_NEGLIGIBLE)))[:, None]
    steps = steps * units[:, :, None]

    def gradient(step: Array) -> Array:
        moved = point.copy()
        moved[:, chosen] += step * free
        return objective(coordinates, coordinates.clipped(moved)).gradient[:, chosen] * free

    with gpytorch.settings.cg_tolerance(_SOLVE_TOLERANCE):
        if not (np.abs(objective(coordinates, point).loss - loss) <= _MAX_CHANGE * objective.batch_shape.numel()).all():
            raise RuntimeError(
                "The standard errors are computed when first read, and the model no longer gives the loss of its fit. "
                "Read them before changing the model, and under the settings of the fit."
            )
        changes = np.stack([gradient(step) - gradient(-step) for step in np.moveaxis(steps, 2, 0)], 2) / 2
    hessian = steps.mT @ (changes + steps * ~free[:, :, None])
    values, vectors = np.linalg.eigh((hessian + hessian.mT) / 2)
    deviations, known = np.zeros((len(chosen), *point.shape)), np.zeros(point.shape, bool)
    roots = steps @ vectors / np.sqrt(objective.size * np.abs(values).clip(_NEGLIGIBLE * _RISE))[:, None]
    deviations[:, :, chosen], known[:, chosen] = np.moveaxis(roots * free[:, :, None], 2, 0), free
    return np.where(known, coordinates.value_errors(point, deviations), np.nan)

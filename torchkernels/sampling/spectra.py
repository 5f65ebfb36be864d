"""Finds the spectrum of a function of one distance from its values, and draws frequencies from it.

By Bochner's theorem a stationary covariance is the mean of cos(ωᵀτ) over its spectrum. The function is fitted, with
weights that are not negative, by a mixture of covariances whose spectra are easy to draw from. Gaussians of all widths
suffice for one that is valid in every dimension (Schoenberg). Others take shells of frequencies too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # It loads its parts when they are first used.
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[np.float64]
Profile = Callable[[Array], Array]

TOLERANCE = 2e-3
"""A fit's largest error, relative to how far the function has fallen from its value at 0."""
_FLOOR = 1e-7  # A smaller fall counts as this much.
_CLOSE_FIT = 1e-6  # Shells are not tried on a fit that is this good.
_NEAREST, _FARTHEST = 1e-8, 1e3  # The distances that are fitted, in lengthscales or the data's extent.
_WIDTHS_PER_DECADE, _DISTANCES_PER_DECADE = 16, 32
_FAIR_FIT = 1e-4  # Further sets of shells are not tried on this.
_SHELLS = ((300, 1, 1), (300, 0.25, 0.25), (900, 0.2, 1.5))  # How many, and the first and last spacing times the range.
_DIED_OUT = 1e-7
_RAREST = 1e-11  # Frequencies are drawn on purpose as far out as this share of the spectrum.
_FLATTENING = 0.1  # Under this power, a part of a millionth gets a quarter as many frequencies as the whole.
_PURE_SHARE = 0.8  # Below 1, so that a faint second part is still sought out.
_DIRECTIONS = 64  # Of the polygon that stands for the unit ball of a norm in the plane.


class Mixture(NamedTuple):
    """Σ weights · exp(−(widths · r)^order / 2) · (the mean of cos(ωᵀτ) over a sphere of `radii` in `spheres` axes)."""

    weights: Array
    widths: Array
    radii: Array
    spheres: Array
    order: float
    error: float

    def draw(self, count: int, axes: int, eagerness: float, random: Generator) -> tuple[Array, Array]:
        """(count, axes) frequencies, and importance weights whose mean is the function's value at 0."""
        # The rare frequencies of a single part lie in its tail, and those of a broad mixture in its rare parts.
        purity = self.weights.max() / (self.weights.sum() or 1)
        chosen, chances = choose(self.weights, count, eagerness * (1 - purity * _PURE_SHARE), random)
        importance, eagerness = self.weights[chosen] / chances, eagerness * purity
        if self.order < 2:
            tails, shares = np.stack([_tail_masses(count, eagerness / axes, random) for _ in range(axes)], -1)
            spread = _stable(self.order, tails, random) / 2 ** (1 / self.order)
            return self.widths[chosen, None] * spread, importance * shares.prod(1)
        tails, tail_importance = _tail_masses(count, eagerness, random)
        spread = np.sqrt(scipy.special.chdtri(axes, tails))[:, None] * _on_sphere(np.full(count, axes), axes, random)
        shells = self.radii[chosen, None] * _on_sphere(self.spheres[chosen], axes, random)
        return self.widths[chosen, None] * spread + shells, importance * tail_importance


def choose(weights: Array, count: int, eagerness: float, random: Generator) -> tuple[NDArray[np.intp], Array]:
    """Indices, drawn roughly in proportion to `weights`, and the chance that each had.

    Among dense observations, a posterior varies only by the rarest and finest parts of its prior. So a share
    `eagerness` of the choices hardly heeds the weights.
    """
    if not (total := weights.sum()):
        return np.zeros(count, int), np.ones(count)
    flattened = weights**_FLATTENING
    chances = (1 - eagerness) * weights / total + eagerness * flattened / flattened.sum()
    chosen = np.searchsorted(chances.cumsum()[:-1], _strata(count, random))
    return chosen, chances[chosen]


def _strata(count: int, random: Generator) -> Array:
    """Uniform numbers in (0, 1), each in an interval of its own."""
    return (random.permutation(count) + random.uniform(1e-9, 1, count)) / count


def _tail_masses(count: int, eagerness: float, random: Generator) -> tuple[Array, Array]:
    """Numbers that are uniform under their importance weights. A share `eagerness` is uniform in its logarithm."""
    uniform = _strata(count, random)
    masses = np.where(uniform < eagerness, _RAREST ** (uniform / eagerness), (uniform - eagerness) / (1 - eagerness))
    return masses, 1 / (1 - eagerness + eagerness * (masses > _RAREST) / (masses * -math.log(_RAREST)))


def _on_sphere(spheres: Array, axes: int, random: Generator) -> Array:
    """The first `axes` coordinates of a point on each unit sphere."""
    width = max(axes, int(spheres.max()))
    points = random.standard_normal((len(spheres), width)) * (np.arange(width) < spheres[:, None])
    return (points / np.linalg.norm(points, axis=1, keepdims=True))[:, :axes]


def _stable(order: float, tails: Array, random: Generator) -> Array:
    """Numbers whose characteristic function is exp(−|t|^order) (Chambers, Mallows and Stuck, 1976).

    `tails` are uniform in (0, 1), and the small ones give the large numbers.
    """
    angles = random.choice([-1, 1], tails.shape) * (1 - tails) * math.pi / 2
    waits = random.exponential(size=tails.shape)
    ratios = np.cos((1 - order) * angles) / waits
    return np.sin(order * angles) / np.cos(angles) ** (1 / order) * ratios ** (1 / order - 1)


def planar_directions(norm: float) -> Array:
    """Vectors v with Σ |vᵀτ| = ‖τ‖. Every norm in the plane is such a sum."""
    angles, step = np.linspace(0, math.pi, _DIRECTIONS, endpoint=False, retstep=True)
    lengths = np.linalg.norm([np.cos(angles), np.sin(angles)], norm, 0)
    bends = (np.roll(lengths, 1) + np.roll(lengths, -1) - 2 * math.cos(step) * lengths) / (2 * math.sin(step))
    return (np.stack([-np.sin(angles), np.cos(angles)], 1) * bends[:, None])[bends > _RAREST]


def fit(profile: Profile, axes: int, order: float, extent: float) -> Mixture:
    """The mixture nearest to `profile`, a function of the norm of this `order`, for data of this `extent`."""
    near, far = _NEAREST * min(1, extent or 1), _FARTHEST * max(1, extent)
    distances = np.concatenate([[0], _geometric(near, far, _DISTANCES_PER_DECADE)])
    values = profile(distances)
    if not values[0] > 0:
        nothing = np.zeros(1)
        return Mixture(nothing, nothing, nothing, nothing + axes, order, math.inf if values.any() else 0.0)
    # The widths that a pure Gaussian and a pure shell would have, and those near them.
    width, radii = _pure_scales(distances, values / values[0], order, axes, profile)
    widths = np.concatenate(
        [[0], _geometric(0.1 / far, 10 / near, _WIDTHS_PER_DECADE), width * np.exp(np.linspace(-0.1, 0.1, 21))]
    )
    atoms = np.stack([widths, 0 * widths, 0 * widths + axes])
    best = _fitted(profile, distances, atoms, order)
    if best.error <= _CLOSE_FIT or order != 2:
        return best
    atoms = np.concatenate([atoms, np.array([(0, radius, sphere) for sphere, radius in radii.items()]).T], 1)
    best = _fitted(profile, distances, atoms, order)
    alive = np.flatnonzero(np.abs(values - values[-1]) > _DIED_OUT * values[0])
    if best.error <= _CLOSE_FIT or not len(alive) or alive[-1] + 2 >= len(distances):
        return best
    reach = distances[alive[-1] + 1]
    for count, first, last in _SHELLS:
        # Each shell is blurred by its spacing, so that together they make a smooth spectrum.
        spacings = np.linspace(first, last, count) / reach
        shells = np.stack([spacings, spacings.cumsum(), np.full(count, axes)])
        # A shell shows out to six times its blur, and the quicker ones die out sooner.
        evenly = np.linspace(0, 1, 6 * count) ** 2 * 6 / spacings[0]
        found = _fitted(profile, np.concatenate([distances, evenly]), np.concatenate([atoms, shells], 1), order)
        if (best := min(best, found, key=lambda mixture: mixture.error)).error <= _FAIR_FIT:
            break
    return best


def _geometric(low: float, high: float, per_decade: int) -> Array:
    return np.geomspace(low, high, math.ceil(per_decade * math.log10(high / low)))


def _pure_scales(
    distances: Array, shares: Array, order: float, axes: int, profile: Profile
) -> tuple[float, dict[int, float]]:
    """Of the Gaussian, and of the shells by their spheres' axes, that fall to a half where `profile` first does."""
    below = np.flatnonzero(shares < 0.5)
    if not len(below):
        return 1.0, {axes: 1.0}
    half = profile(distances[:1])[0] / 2
    crossing = scipy.optimize.brentq(
        lambda r: profile(np.array([r]))[0] - half, *distances[below[0] - 1 :][:2], xtol=1e-300
    )
    radii = {
        sphere: scipy.optimize.brentq(lambda r, d=sphere: _shell(r, d) - 0.5, 0, 2 * math.sqrt(sphere), xtol=1e-300)
        / crossing
        for sphere in (axes, max(axes, 3))
    }
    return (2 * math.log(2)) ** (1 / order) / crossing, radii


def _shell(phases: Array, spheres: Array) -> Array:
    return scipy.special.hyp0f1(spheres / 2, -(phases**2) / 4)


def _fitted(profile: Profile, distances: Array, atoms: Array, order: float) -> Mixture:
    (widths, radii, spheres), values = atoms, profile(distances)
    basis = np.exp(-((widths * distances[:, None]) ** order) / 2)
    basis[:, radii > 0] *= _shell(radii[radii > 0] * distances[:, None], spheres[radii > 0])
    # A posterior depends on how the covariance falls from its top, so that is what is fitted.
    falls, ordering = 1 - values / values[0], distances.argsort()
    scales = np.empty_like(falls)
    scales[ordering] = np.maximum.accumulate(np.maximum(falls[ordering], _FLOOR))
    matrix, target = (1 - basis) / scales[:, None], falls / scales
    matrix[0] = target[0] = 1
    lengths = np.linalg.norm(matrix, axis=0)
    weights = scipy.optimize.nnls(matrix / lengths, target, maxiter=100 * len(lengths))[0] / lengths
    error, used = np.abs(matrix @ weights - target).max(), weights > _RAREST
    return Mixture(values[0] * weights[used], widths[used], radii[used], spheres[used], order, error)

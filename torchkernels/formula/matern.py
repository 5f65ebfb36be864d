"""The Matérn profile of any order.

One order serves a whole matrix, so g = log(−log k) is fitted once per call by piecewise polynomials in log r², and
tiles evaluate that fit. g is smooth and nearly linear at both ends, which keeps 1 − k accurate near 0 and k accurate
in the tail. The fit's first two derivatives in log ν are tabulated beside it.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .graph import TINY, Expr, absolute, clamp, if_less, node, polynomial

MAX_CLOSED_FORM = 12
LARGEST_ORDER = 1e12  # Beyond this, the profile is within 1e-12 of the Gaussian.
_STEP = 2e-3
_STENCILS = ((0, 0, 12, 0, 0), (1, -8, 0, 8, -1), (-1, 16, -30, 16, -1))
_SERIES_BELOW = -40.0
_NODES = 256


class _Grid(NamedTuple):
    """The pieces are equal in w/(|w| + knee), where w = log2(r²/centre) runs from `lowest` to `highest`."""

    pieces: int
    degree: int
    knee: float
    lowest: float
    highest: float

    def linear_map(self) -> tuple[float, float]:
        """Slope and intercept that put the middle of each piece at its number."""
        low, high = (w / (abs(w) + self.knee) for w in (self.lowest, self.highest))
        # The map has a kink at 0, which must fall between two pieces.
        below = round(self.pieces * low / (low - high))
        return below / -low, below - 0.5


# Sixteen float32 values fill one vector register, where a lookup is a single permutation.
_GRIDS = {torch.float32: _Grid(16, 6, 20, -134, 15), torch.float64: _Grid(64, 8, 36, -1010, 21)}


def closed_form(squared: Expr, nu: float) -> Expr | None:
    """The profile where it is elementary."""
    if nu == math.inf:
        return node("exp", -squared / 2)
    if (nu - 0.5).is_integer() and nu < MAX_CLOSED_FORM + 1:
        return node("matern", squared, data=(int(nu), math.sqrt(2 * nu)))
    return None


def tabulated(squared: Expr, nu: Expr, start: int, dtype: torch.dtype) -> Expr:
    """The profile, from a `table` that lies at entry `start` of the parameters."""
    grid = _GRIDS[dtype]
    centre = node("detach", node("log2", 2 + 1 / nu))
    offset = node("finite_log2", squared) - centre
    slope, intercept = grid.linear_map()
    position = clamp(offset / (absolute(offset) + grid.knee) * slope + intercept, high=grid.pieces - 0.501)
    piece = node("round", if_less(0, position, position, 0))
    stride = grid.pieces * (grid.degree + 1)
    coefficients = [
        node("lookup", piece, node("log", nu), data=(start + power * grid.pieces, grid.pieces, stride, 2))
        for power in range(grid.degree + 1)
    ]
    fitted = node("exp2", -node("exp2", polynomial(position - piece, coefficients)))
    # The first-order term at 0 gives autograd the curvature of coincident points.
    return if_less(squared, TINY, 1 - squared * if_less(1, nu, 0.5 + 0.5 / (nu - 1), 0), fitted)


def table(nu: Tensor, dtype: torch.dtype) -> Tensor:
    """The coefficients that `tabulated` reads, shaped (*nu.shape, entries)."""
    offsets, to_coefficients, stencils = _fitting_constants(dtype, nu.device)
    nu = nu.detach().double().clamp_max(LARGEST_ORDER)[..., None, None]
    orders = nu * (_STEP * torch.arange(-2, 3, device=nu.device, dtype=nu.dtype)[:, None]).exp()
    values = (-_log_profile(orders, offsets + (2 + 1 / nu).log()) / math.log(2)).log2()
    derivatives = (stencils @ values).unflatten(-1, (len(to_coefficients), -1))
    return (to_coefficients @ derivatives).flatten(-3).to(dtype)


@cache
def _fitting_constants(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    grid = _GRIDS[dtype]
    local = np.polynomial.chebyshev.chebpts1(grid.degree + 1) / 2
    slope, intercept = grid.linear_map()
    mapped = (local[:, None] + np.arange(grid.pieces) - intercept) / slope
    offsets = grid.knee * mapped / (1 - np.abs(mapped)) * math.log(2)
    stencils = np.array(_STENCILS) / 12 / _STEP ** np.arange(3)[:, None]
    arrays = offsets.ravel(), np.linalg.inv(np.vander(local, increasing=True)), stencils
    return tuple(torch.tensor(array, device=device) for array in arrays)


def _log_profile(nu: Tensor, log_squared: Tensor) -> Tensor:
    """log k, from k = E exp(−r²/(2t)) with t ~ Gamma(ν, ν), by the trapezoid rule in w = log t."""
    nu, log_half = nu[..., None], log_squared[..., None] - math.log(2)
    fractions = torch.linspace(0, 1, _NODES, dtype=nu.dtype, device=nu.device)

    def grid(left: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor]:
        width = left + 2 * (20 / curvature).sqrt().asinh()
        return fractions * width - left, width / (_NODES - 1)

    def reach(rate: Tensor) -> Tensor:
        return (80 / rate).sqrt() + 40 / rate

    # Near 0, 1 − k. The nodes left of the grid form a geometric series.
    w, step = grid(reach((nu - 1).clamp_min(0.1)).clamp_max(48), nu)
    density = (nu * (w - w.expm1())).exp()
    density[..., :1] /= -(-nu * step).expm1()
    mass = density.sum(-1, keepdim=True)
    complement = -(density * (-log_half.exp() * (-w).exp()).expm1()).sum(-1, keepdim=True) / mass
    complement = torch.where(log_half < _SERIES_BELOW, _complement_series(nu, log_half), complement)

    # In the tail, k itself, on a grid around the integrand's peak.
    half = log_half.exp()
    curvature = (nu * nu + 4 * nu * half).sqrt()
    excess = 2 * nu * half / (curvature + nu)
    w, tail_step = grid(torch.minimum(reach(nu + excess), (1 + 40 / excess).acosh()), curvature)
    w = w + (excess / nu).log1p()
    tail = (nu * (w - w.expm1()) - half * (-w).exp()).logsumexp(-1, keepdim=True) + (tail_step / step / mass).log()
    return torch.where(complement < 0.9, (-complement).log1p(), tail).squeeze(-1)


def _complement_series(nu: Tensor, log_half: Tensor) -> Tensor:
    """The two leading terms of 1 − k, written so that their poles at ν = 1 cancel."""
    log_y = log_half + nu.log()
    nu = torch.where((nu - 1).abs() < 1e-9, 1 + 1e-9, nu)
    capped = nu.clamp_max(1.95)
    exponent = (capped - 1) * log_y + (2 - capped).lgamma() - (1 + capped).lgamma()
    # In logarithms, since y underflows long before y^ν does.
    return (log_y + exponent.clamp_min(0)).exp() * -(-exponent.abs()).expm1() / (nu - 1).abs()

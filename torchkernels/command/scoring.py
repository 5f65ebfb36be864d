"""Scores predictions at held-out points."""

import math

from torch import Tensor

HALF_WIDTH = 1.96
"""Of a 95% interval, in standard deviations."""


def summary(truth: Tensor, mean: Tensor, deviation: Tensor, spread: Tensor) -> str:
    """All are in the target's units, and `spread` is its standard deviation."""
    errors = truth - mean
    rmse, scores = (errors / spread).square().mean().sqrt() * spread, errors / deviation
    density = (scores.square() / 2 + deviation.log()).mean() + math.log(2 * math.pi) / 2
    return (
        f"Held-out RMSE: {rmse:.4g} ({rmse / spread:.4f} standard deviations), on {len(truth):,} points\n"
        f"Negative log predictive density: {density:.4f}\n"
        f"95% coverage: {(scores.abs() <= HALF_WIDTH).double().mean():.1%}"
    )

"""The few numbers for each member of a batch that steer a solver. On the host, they launch nothing."""

from typing import Any

import numpy as np
from torch import Tensor

Figures = Any
"""A NumPy array whose shape starts with the batch's, or a number that stands for every member."""


def on_host(values: Tensor) -> Figures:
    return np.array(values.tolist())


def on_device(figures: Figures, like: Tensor, dims: int = 0) -> Tensor | float:
    """One figure for each member, to broadcast against `dims` further dimensions."""
    return like.new_tensor(figures).view(*figures.shape, *[1] * dims) if np.ndim(figures) else float(figures)

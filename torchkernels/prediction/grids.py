"""Holds SKI's grid still during a prediction."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def one_grid(model: Any, modules: list[torch.nn.Module], inputs: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """SKI without `grid_bounds` lays a new grid over every block. This keeps that of all points for one prediction."""
    moving = [module for module in modules if vars(module).get("grid_is_dynamic")]
    if moving:
        joint = []
        for seen, new in zip(model.train_inputs, inputs, strict=True):
            new = new.unsqueeze(-1) if new.dim() == 1 else new
            batch_shape = torch.broadcast_shapes(seen.shape[:-2], new.shape[:-2])
            joint.append(torch.cat([x.expand(*batch_shape, -1, -1) for x in (seen, new)], -2))
        with torch.no_grad():
            model._get_train_prior_distribution(joint, **arguments).lazy_covariance_matrix.evaluate_kernel()
    try:
        for module in moving:
            vars(module)["grid_is_dynamic"] = False
        yield
    finally:
        for module in moving:
            vars(module)["grid_is_dynamic"] = True

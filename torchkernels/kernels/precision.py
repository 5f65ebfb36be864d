"""Evaluates a stock kernel in float64, without changing it."""

from typing import Any

import gpytorch
import torch


def in_float64(module: torch.nn.Module) -> Any:
    """A view with float64 state. None unless GPyTorch or BoTorch wrote it all, since other code may need float32."""
    if not isinstance(module, gpytorch.kernels.Kernel | torch.nn.ModuleList):
        return None if next(module.parameters(), None) is not None else module
    state, library = vars(module), type(module).__module__.partition(".")[0] in ("gpytorch", "botorch", "torch")
    # A grid is laid anew during the call, and the view would keep it.
    if not library or "forward" in state or isinstance(module, gpytorch.kernels.GridKernel):
        return None
    children = {name: in_float64(child) for name, child in module.named_children()}
    if None in children.values() or any(map(torch.is_tensor, state.values())):
        return None
    view = object.__new__(type(module))
    vars(view).update(state, _modules=state["_modules"] | children)
    for kind in ("_parameters", "_buffers"):
        vars(view)[kind] = {name: _widened(tensor) for name, tensor in state[kind].items()}
    return view


def _widened(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.double() if tensor is not None and tensor.is_floating_point() else tensor

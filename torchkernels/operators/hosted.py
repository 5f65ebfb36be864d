"""On a device without float64, such as Apple's MPS, operators live on the CPU, and results return to the device.

Their products stay there too: the CPU's fused loops need no N × N blocks, as torch on the device would.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from torch import Tensor

from ..hardware import has_float64
from .exact import ExactOperator, counterpart

_CPU = torch.device("cpu")


def hosted(device: torch.device, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls `function`, on the CPU if `device` has no float64."""
    if has_float64(device):
        return function(*arguments, **options)
    return _moved(function(*to_host(arguments), **to_host(options)), _CPU, device)


def to_host(value: Any) -> Any:
    """`value`, with all that lies on a device without float64 moved to the CPU."""
    return _moved(value, None, _CPU)


def _moved(value: Any, source: torch.device | None, target: torch.device) -> Any:
    def moved(part: Any) -> Any:
        return _moved(part, source, target)

    if isinstance(value, dict):
        return {name: moved(part) for name, part in value.items()}
    if type(value) in (list, tuple):
        # One index for rows and columns says that a block is symmetric, so it must stay one.
        parts = {id(part): moved(part) for part in value}
        return type(value)(parts[id(part)] for part in value)
    device = value if isinstance(value, torch.device) else getattr(value, "device", None)
    if device is None or (has_float64(device) if source is None else device != source):
        return value
    if isinstance(value, torch.device):
        return target
    if isinstance(value, Tensor):
        return value.to(target)
    if isinstance(value, HostedOperator):
        return value.inner
    if isinstance(value, ExactOperator):
        return HostedOperator(value, device=target)
    if isinstance(value, LazyEvaluatedKernelTensor) or hasattr(value, "_operator"):
        return moved(counterpart(value))
    return type(value)(*moved(value._args), **moved(value._kwargs))


class HostedOperator(ExactOperator):
    """`inner` lies on the CPU, and passes for an operator on `device`."""

    def __init__(self, inner: ExactOperator, *, device: torch.device) -> None:
        self.inner, self._device = inner, device
        super().__init__(inner, device=device)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def linear_ops(self) -> Any:
        return _moved(self.inner.linear_ops, _CPU, self.device)

    def _size(self) -> torch.Size:
        return self.inner.shape

    def _bilinear_derivative(self, left_vecs: Tensor, right_vecs: Tensor) -> tuple[Any, ...]:
        return self.inner._bilinear_derivative(left_vecs.cpu(), right_vecs.cpu())

    def cpu(self) -> LinearOperator:
        return self.inner

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return self.type(target.dtype) if target.device == self.device else self.inner.to(target.device, target.dtype)


def _on_host(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: hosted(self.device, getattr(self.inner, name), *args, **kwargs)


for _name in (
    *("_matmul", "to_dense", "_diagonal", "_getitem", "_get_indices", "_transpose_nonbatch", "check_definite"),
    *("__add__", "add_jitter", "_mul_constant", "_mul_matrix", "_sum_batch", "_prod_batch"),
    *("_expand_batch", "_permute_batch", "_unsqueeze_batch", "detach"),
    *("solve", "inv_quad", "inv_quad_logdet", "_cholesky", "_symeig"),
):
    setattr(HostedOperator, _name, _on_host(_name))

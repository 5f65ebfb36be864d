"""Every use of an interface that torch keeps private. Each has a public way to fall back on, which is slower."""

import contextlib
import ctypes
import importlib
import operator
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor


def _find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


class _Untransformable(torch.autograd.Function):
    """Without `setup_context`, it raises under any transform."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_transforms() -> bool:
    try:
        _Untransformable.apply()
    except RuntimeError:
        return True
    return False


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


transforms_active = _find("torch._C", "_are_functorch_transforms_active") or _probe_transforms
"""Whether `torch.func` is wrapping tensors."""
is_efficient_zero = _find("torch", "Tensor._is_zerotensor") or (lambda tensor: not tensor.data_ptr())
"""Whether a tensor is one of autograd's zeros, which have no memory."""
_get_trace, _set_trace = (_find("torch._C", f"_{verb}_tracing_state") for verb in ("get", "set"))
_without_transforms = _find("torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack")


def forward_mode_active() -> bool:
    """If this cannot be known, torch's own error says that compiled code has no forward mode."""
    return getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0


def is_symbolic(*tensors: Tensor) -> bool:
    """Whether torch is following operations rather than values, so that compiled code and branches on data are unsafe.

    That is so under `torch.func`, `torch.jit.trace` and forward mode, and for the tensors of a vectorised Jacobian.
    """
    return transforms_active() or torch.jit.is_tracing() or forward_mode_active() or any(map(_has_no_storage, tensors))


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a transform is following this very tensor."""
    return _has_no_storage(tensor) or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def rejoined(first: Tensor, second: Tensor) -> Tensor:
    """torch.cat along the points. If both were cut from just that, it is neither copied nor differentiated again."""
    whole, other = (getattr(part, "_base", None) for part in (first, second))
    if whole is not None and id(whole) == id(other) and whole.dim() == first.dim():
        plain, count = whole.detach(), first.shape[-2]
        fills = first.is_set_to(plain[..., :count, :]) and second.is_set_to(plain[..., count:, :])
        if fills and _comes_straight_from(whole, first) and _comes_straight_from(whole, second):
            return whole
    return torch.cat([first, second], -2)


def _comes_straight_from(whole: Tensor, part: Tensor) -> bool:
    """A view between them may change the gradient, by a hook or by a backward pass of its own."""
    if part.grad_fn is None:
        return not (part.requires_grad or whole.requires_grad)
    return part.grad_fn.next_functions[0][0] is whole.grad_fn


@contextlib.contextmanager
def as_constants(*inputs: Tensor) -> Iterator[None]:
    """Hides a computation from transforms and traces, so that its results may be kept, unless they follow `inputs`."""
    if not is_symbolic() or any(map(is_wrapped, inputs)):
        yield
        return
    with contextlib.ExitStack() as stack:
        if _get_trace and _set_trace:
            stack.callback(_set_trace, _get_trace())
            _set_trace(None)
        if _without_transforms:
            stack.enter_context(_without_transforms())
        yield


@cache
def openmp_parallel() -> Any:
    """`GOMP_parallel` of the OpenMP that torch has loaded, if there is one."""
    try:
        return ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None

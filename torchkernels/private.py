"""Every use of an interface that torch keeps private."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


def transforms_active() -> bool:
    """Whether `torch.func` is wrapping tensors."""
    return torch._C._are_functorch_transforms_active()


def forward_mode_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_symbolic(*tensors: Tensor) -> bool:
    """Whether torch is following operations rather than values, so that compiled code and branches on data are unsafe.

    That is so under `torch.func`, `torch.jit.trace` and forward mode, and for the tensors of a vectorised Jacobian.
    """
    return (
        transforms_active()
        or torch.jit.is_tracing()
        or forward_mode_active()
        or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
    )


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a transform is following this very tensor."""
    return (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def is_efficient_zero(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


@contextmanager
def as_constants(*inputs: Tensor) -> Iterator[None]:
    """Hides a computation from transforms and traces, so that its results may be kept, unless they follow `inputs`."""
    if not is_symbolic() or any(map(is_wrapped, inputs)):
        yield
        return
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with temporarily_clear_interpreter_stack():
            yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]

"""Our classes that can take the place of GPyTorch's or BoTorch's of the same name."""

from typing import Any, TypeVar

import gpytorch

KernelClass = TypeVar("KernelClass", bound=type)
NAMESAKES: dict[str, Any] = {}


def drop_in(ours: KernelClass) -> KernelClass:
    """Lets `as_ours` put this class in the place of its namesake."""
    NAMESAKES[ours.__name__] = ours
    return ours


def as_ours(kernel: gpytorch.kernels.Kernel) -> gpytorch.kernels.Kernel:
    """A stock namesake, seen as our class of the same name. The view shares the kernel's state, and is not kept."""
    kind = type(kernel)
    ours = NAMESAKES.get(kind.__name__, kind)
    if ours is kind or "forward" in vars(kernel) or "covar_dist" in vars(kernel):
        return kernel
    is_stock = kind is getattr(gpytorch.kernels, kind.__name__, None) or kind.__module__.startswith("botorch.")
    if not (is_stock and ours.can_stand_for(kernel)):
        return kernel
    view = object.__new__(ours)
    view.__dict__ = kernel.__dict__
    return view

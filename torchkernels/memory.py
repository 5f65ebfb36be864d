"""How much memory quadratic storage may take."""

import math
from collections.abc import Sequence

import psutil
import torch

from . import settings

GIB = 2**30


def budget(device: torch.device) -> int:
    """The bytes that a factorisation or preconditioner may take without being asked for."""
    chosen = settings.memory_budget.value()
    if chosen is not None:
        return chosen
    if device.type != "cuda":
        return 2 * GIB
    return min(torch.cuda.get_device_properties(device).total_memory // 4, 20 * GIB)


def require(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, copies: int, purpose: str, alternative: str
) -> None:
    """Fails at once if dense matrices that were asked for cannot fit."""
    needed = math.prod(shape) * dtype.itemsize * copies
    if needed < GIB or device.type not in ("cpu", "cuda"):
        return
    # Asking CUDA what is free takes as long as filling a GiB, and torch itself fails at once if too little is.
    on_gpu = device.type == "cuda"
    free = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(
            f"{purpose} of shape {tuple(shape)} needs {needed / GIB:,.1f} GiB in {dtype}, "
            f"and {device} has {free / GIB:,.1f} GiB {'in all' if on_gpu else 'free'}. {alternative}"
        )

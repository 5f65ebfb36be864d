"""How much memory quadratic storage may take."""

import math
from collections.abc import Sequence

import psutil
import torch

from . import settings

GIB = 2**30
_SMALLEST_CHECKED = {"cpu": GIB, "cuda": 4 * GIB}  # A GPU fills a GiB in half a millisecond, so asking it would show.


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
    if needed < _SMALLEST_CHECKED.get(device.type, math.inf):
        return
    if device.type == "cuda":
        free = (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    else:
        free = psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(
            f"{purpose} of shape {tuple(shape)} needs {needed / GIB:,.1f} GiB in {dtype}, "
            f"and {device} has {free / GIB:,.1f} GiB free. {alternative}"
        )

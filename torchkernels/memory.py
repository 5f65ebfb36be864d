"""How much memory quadratic storage may take."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from . import settings
from .backends import sharing

GIB = 2**30
_SMALLEST_CHECKED = {"cpu": GIB // 16, "cuda": 4 * GIB}  # Filling less takes so little time that asking would show.
_MAX_BUDGET = {"cpu": 2 * GIB, "cuda": 20 * GIB}
_BUDGET_SHARE = 4  # A quarter leaves room for the user's data, and for the copies that a method makes on its way.
MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of the limit and of the use, and the statistic of what could be reclaimed, in cgroups 2 and 1.
_VERSION_2 = "memory.max", "memory.current", "inactive_file"
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def _cgroups() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's memory cgroup and those above it. A container sees its own as the root."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, own = CGROUPS / "memory" if controllers else CGROUPS, Path(path.lstrip("/"))
            yield from ((root / part, _VERSION_1 if controllers else _VERSION_2) for part in (own, *own.parents))


def host_memory() -> tuple[int, int]:
    """The bytes that this process may have in all, and those that are free. psutil alone knows of no container."""
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    for folder, (limit_file, use_file, reclaimable) in _cgroups():
        # A cgroup without a limit has no such file, or "max" in it.
        with contextlib.suppress(OSError, ValueError):
            limit = int((folder / limit_file).read_text())
            total, free = min(total, limit), min(free, limit)
            used = int((folder / use_file).read_text())
            with contextlib.suppress(OSError):
                used -= int(dict(map(str.split, (folder / "memory.stat").read_text().splitlines())).get(reclaimable, 0))
            free = min(free, limit - used)
    return total, free


@cache
def _default_budget(device: torch.device, group: Any) -> int:
    kind = "cuda" if device.type == "cuda" else "cpu"
    total = torch.cuda.get_device_properties(device).total_memory if kind == "cuda" else host_memory()[0]
    own = min(total // _BUDGET_SHARE, _MAX_BUDGET[kind])
    return own if group is None else int(sharing.from_first_rank([own], group, device)[0])


def budget(device: torch.device) -> int:
    """The bytes that a factorisation or preconditioner may take without being asked for."""
    chosen = settings.memory_budget.value()
    return _default_budget(device, settings.process_group.value()) if chosen is None else chosen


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
        free = host_memory()[1]
    if needed > free:
        raise MemoryError(
            f"{purpose} of shape {tuple(shape)} needs {needed / GIB:,.1f} GiB in {dtype}, "
            f"and {device} has {free / GIB:,.1f} GiB free. {alternative}"
        )


def empty_on_cpu(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    # NumPy asks for huge pages, which halves the time to fill a large, fresh matrix.
    return torch.from_numpy(np.empty(shape, f"float{8 * dtype.itemsize}"))

"""Time and peak memory of a call."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

_TURNS = 3
_ON_OPENBLAS = {"scikit-learn", "botorch"}
_SPINNING_SECONDS = 0.15  # OpenBLAS's idle threads hold their cores for a tenth of a second, and slow whoever is next.


class Job(NamedTuple):
    run: Callable[[Any], Any]
    errors: Callable[[Any], dict[str, float]]
    """Judges what `run` returned."""
    prepare: Callable[[], Any] = lambda: None
    """Runs before each repeat, outside the timing, and gives `run` its argument."""


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def timed(job: Job, device: torch.device) -> tuple[float, Any]:
    prepared = job.prepare()
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    result = job.run(prepared)
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, result


def first_call(job: Job, device: torch.device) -> dict[str, Any]:
    """The time and the errors of one call, and the most memory that it added to what was in use."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        # Freed memory that the allocator still holds could be used again without the process growing.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _resident("VmRSS")
    seconds, result = timed(job, device)
    peak = (torch.cuda.max_memory_allocated() if device.type == "cuda" else _resident("VmHWM")) - before
    return {"ms": 1e3 * seconds, "repeats": 0, "peak_mib": max(0, peak) / 2**20} | job.errors(result)


def timings(jobs: dict[str, Job], device: torch.device, seconds: float) -> dict[str, dict[str, Any]]:
    """Repeats each job for `seconds`. They take turns, so that none has the machine in a better state."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for turn in range(1, _TURNS + 1):
        for name, job in jobs.items():
            own = times[name]
            time.sleep(_SPINNING_SECONDS if jobs.keys() & _ON_OPENBLAS else 0)
            while sum(own) < seconds * turn / _TURNS or (len(own) < turn and sum(own) < 4 * seconds):
                own.append(timed(job, device)[0])
    return {
        name: {
            "ms": 1e3 * statistics.median(own),
            "fastest_ms": 1e3 * min(own),
            "slowest_ms": 1e3 * max(own),
            "repeats": len(own),
        }
        for name, own in times.items()
    }

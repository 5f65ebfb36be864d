"""Time and peak memory of a call."""

import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Job(NamedTuple):
    run: Callable[[Any], Any]
    errors: Callable[[Any], dict[str, float]]
    """Judges what `run` returned."""
    prepare: Callable[[], Any] = lambda: None
    """Runs before each repeat, outside the timing, and gives `run` its argument."""


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def _timed(job: Job, device: torch.device) -> tuple[float, Any]:
    prepared = job.prepare()
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    result = job.run(prepared)
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, result


def measure(job: Job, device: torch.device, seconds: float) -> dict[str, Any]:
    """The median over repeats that fill `seconds`, after one call that compiles."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _resident("VmRSS")
    _, result = _timed(job, device)
    peak = (torch.cuda.max_memory_allocated() if device.type == "cuda" else _resident("VmHWM")) - before
    errors, times = job.errors(result), []
    del result
    while len(times) < 200 and (sum(times) < seconds or (len(times) < 3 and sum(times) < 5 * seconds)):
        times.append(_timed(job, device)[0])
    return {
        "ms": 1e3 * statistics.median(times),
        "fastest_ms": 1e3 * min(times),
        "slowest_ms": 1e3 * max(times),
        "repeats": len(times),
        "peak_mib": peak / 2**20,
    } | errors

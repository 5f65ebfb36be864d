"""Workloads that need processes of their own: start-up time, a whole process's memory, and two ranks."""

import os
import subprocess
import sys
import tempfile
from typing import Any

import torch

from .cells import OURS, Cell

_SETUP = """
import statistics, sys, time, torch, torch.distributed as dist, torchkernels
torch.manual_seed(0)
x = torch.randn({n}, {d}) / {d} ** 0.5 if "{data}" == "normal" else torch.rand({n}, {d})
x = x.to("{device}")
v = torch.randn({n}, {columns}, device=x.device)
kernel = torchkernels.MaternKernel(lengthscale={lengthscale}).to(x.device)
(x @ x[0]).sum().item()

def product():
    start = time.perf_counter()
    (kernel(x) @ v).sum().item()
    return 1e3 * (time.perf_counter() - start)
"""
_RANKS = """
torch.set_num_threads(1)
size, rank, store = sys.argv[1:]
if size == "2":
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(rank))
with torchkernels.settings.process_group(dist.group.WORLD):
    print(statistics.median([product() for _ in range(7)]))
"""
_FOOTPRINT = """
x.requires_grad_(), v.requires_grad_()
start = time.perf_counter()
(kernel(x) @ v).square().sum().backward()
print(1e3 * (time.perf_counter() - start), int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
"""


def in_fresh_processes(cell: Cell, device: torch.device) -> dict[str, Any]:
    def start(code: str, *arguments: Any, **variables: str) -> subprocess.Popen:
        command = [sys.executable, "-c", _SETUP.format(device=device, **cell.model_dump()) + code, *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)

    def numbers(process: subprocess.Popen) -> list[float]:
        return [float(word) for word in process.communicate()[0].splitlines()[-1].split()]

    with tempfile.TemporaryDirectory() as folder:
        if cell.work == "startup":
            first, later = (
                numbers(start("print(product())", TORCHKERNELS_CACHE=folder, TRITON_CACHE_DIR=folder)) for _ in range(2)
            )
            return {OURS: {"ms": first[0], "later_ms": later[0]}}
        if cell.work == "footprint":
            return {OURS: dict(zip(("ms", "peak_mib"), numbers(start(_FOOTPRINT)), strict=True))}
        (alone,) = numbers(start(_RANKS, 1, 0, ""))
        ranks = [start(_RANKS, 2, rank, f"{folder}/store") for rank in (0, 1)]
        return {OURS: {"ms": max(numbers(rank)[0] for rank in ranks)}, "one rank": {"ms": alone}}

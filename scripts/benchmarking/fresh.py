"""Products that need processes of their own: start-up time, and two ranks."""

import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

import torchkernels as tk

from .cells import OURS, Cell
from .matrices import matrix_job, within_contract
from .measure import Job, timed

_RANKS, _RANK_REPEATS = 2, 9  # A count, as ranks that went by their clocks would make different calls.


def new_processes(count: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _both_passes(cell: Cell, device: torch.device) -> Job:
    torch.manual_seed(0)
    job = matrix_job(cell, OURS, device)
    return Job(lambda _: job.run(job.prepare()), job.errors)


def _first_product(cell: Cell, device: torch.device, cache: str) -> dict[str, float]:
    os.environ.update(TORCHKERNELS_CACHE=cache, TRITON_CACHE_DIR=cache)
    job, square = _both_passes(cell, device), torch.ones(8, 8, device=device)
    (square @ square).sum().item()  # The device's own start-up is not ours.
    seconds, result = timed(job, device)
    return {"ms": 1e3 * seconds} | job.errors(result)


def _rank(cell: Cell, device: torch.device, rank: int, store: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", world_size=_RANKS, rank=rank)
    job = _both_passes(cell, device)
    alone, shared = [], []
    for _ in range(1 + _RANK_REPEATS):  # The first turn compiles.
        if rank == 0:
            alone.append(timed(job, device)[0])
        dist.barrier()
        with tk.settings.process_group(dist.group.WORLD):
            seconds, result = timed(job, device)
        shared.append(seconds)
    dist.destroy_process_group()
    if rank:
        return {}
    ours, one = ({"ms": 1e3 * statistics.median(times[1:])} for times in (shared, alone))
    return {OURS: ours | job.errors(result), "one rank": one}


def in_fresh_processes(cell: Cell, device: torch.device) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:

        def first_product() -> dict[str, float]:
            with new_processes() as process:
                return process.submit(_first_product, cell, device, folder).result()

        if cell.work == "ranks":
            if device.type == "cuda" and torch.cuda.device_count() < _RANKS:
                return {OURS: "needs two GPUs"}
            with new_processes(_RANKS) as processes:
                ranks = [processes.submit(_rank, cell, device, rank, f"{folder}/store") for rank in range(_RANKS)]
                results, _ = (rank.result() for rank in ranks)
        else:
            first, later = first_product(), first_product()
            results = {OURS: first | {"later_ms": later["ms"]}}
    results[OURS]["accurate"] = within_contract(cell, results[OURS])
    return results

"""Times torchkernels beside its peers on the cells of a config, and checks its accuracy in each.

Example: python scripts/benchmark.py configs/benchmark_cpu.toml --out docs/records/cpu.json
"""

import argparse
import datetime
import gc
import os
import platform
import re
import sys
import tempfile
import time
import traceback
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from benchmarking import jobs, matrices
from benchmarking.cells import OURS, Cell, read_cells
from benchmarking.fresh import in_fresh_processes, new_processes
from benchmarking.measure import Job, first_call, timed, timings
from benchmarking.problem import Problem
from benchmarking.records import Record, Result, answer, describe, number, read_records, write_records

from torchkernels.memory import host_memory

KEOPS_REHEARSAL = 1001  # Its code serves any size, but GPyTorch leaves it out up to 800 points.
PEERS = ("pykeops", "botorch", "scikit-learn", "gpboost", "celerite2")


def machine(device: torch.device) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = torch.cuda.get_device_name() if device.type == "cuda" else processor[1] if processor else platform.machine()
    packages = ["torch", "gpytorch", "linear_operator", "triton" if device.type == "cuda" else "numba", *PEERS]
    versions = {package: found.version for package in packages for found in metadata.distributions(name=package)}
    return {"device": name, "threads": torch.get_num_threads(), "python": platform.python_version(), **versions}


class Workload:
    """Makes each library's job for a cell."""

    def __init__(self, cell: Cell, options: argparse.Namespace) -> None:
        self.cell, self.options, self.device = cell, options, options.device
        self.problem = Problem(cell, options.data, self.device) if cell.on_model else None

    def job(self, library: str) -> Job | None:
        torch.manual_seed(0)
        if self.problem:
            return jobs.model_job(self.problem, library)
        return matrices.matrix_job(self.cell, library, self.device)

    def too_large(self, library: str) -> bool:
        memory = torch.cuda.mem_get_info()[1] if self.device.type == "cuda" else 0.8 * host_memory()[0]
        if self.problem:
            return jobs.too_large(self.problem, library, memory)
        return matrices.too_large(self.cell, library, memory)

    def rehearse(self, library: str, points: int) -> float:
        """The milliseconds of a job that compiles and is thrown away: on `points` points, or on all if that is 0."""
        cell, twin = self.cell, self
        if points:
            smaller = {"n": min(cell.n or points, points), "m": min(cell.m, points), "fitted": False}
            twin = Workload(cell.model_copy(update=smaller), self.options)
        return 1e3 * timed(job, self.device)[0] if (job := twin.job(library)) else 0

    def start(self, library: str) -> tuple[Job | None, Result]:
        """A library's job, and the result of its first call after compiling."""
        if self.too_large(library):
            return None, "out of memory"
        if library == "keops":
            self.rehearse(library, KEOPS_REHEARSAL)
        cold = self.rehearse(library, self.cell.rehearsal) if library == OURS else 0
        if (job := self.job(library)) is None:
            return None, "no such kernel"
        result = first_call(job, self.device)
        if library == OURS:
            result["first_ms"] = result["ms"]
            result["accurate"] = (jobs if self.problem else matrices).within_contract(self.cell, result)
            if not self.cell.rehearsal:
                result["compile_ms"] = max(0, cold - result["ms"])
        return job, result


def run(cell: Cell, options: argparse.Namespace) -> dict[str, Result]:
    if cell.work in ("startup", "ranks"):
        return in_fresh_processes(cell, options.device)
    warnings.simplefilter("ignore")
    workload, results, repeated = Workload(cell, options), {}, {}
    for library in (OURS, *cell.peers):
        try:
            job, results[library] = workload.start(library)
        except (RuntimeError, ImportError) as failure:
            if library == OURS:
                raise
            job, full = None, isinstance(failure, torch.OutOfMemoryError)
            results[library] = "out of memory" if full else f"failed: {failure!s:.80}"
        if job and results[library]["ms"] < 1e3 * options.patience:
            repeated[library] = job
    for library, times in timings(repeated, options.device, options.seconds).items():
        results[library] |= times
    return results


def summary(record: Record) -> str:
    parts = [f"{record.cell.group}: {describe(record.cell)}"]
    for library, result in record.results.items():
        if isinstance(result, str):
            parts.append(f"{library} {result}")
            continue
        memory = f", {number(result['peak_mib'])} MiB" if "peak_mib" in result else ""
        compiling = f", compiling {result['compile_ms'] / 1e3:.1f} s" if "compile_ms" in result else ""
        parts.append(f"{library} {number(result['ms'])} ms{memory}{compiling} ({answer(result) or 'unchecked'})")
    return " | ".join(parts + [f"{record.ratio or 0:.3g}x"] * bool(record.ratio) + ["WRONG"] * record.failed)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--groups", nargs="+", help="the groups to run; by default, all that are not `on_request`")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of the NAME.csv.gz data sets")
    parser.add_argument("--seconds", type=float, default=0.25, help="the time to spend on each library's repeats")
    parser.add_argument("--patience", type=float, default=2, help="a call of this many seconds is not repeated")
    parser.add_argument("--out", type=Path, help="the JSON file of this config's records, updated after each cell")
    options = parser.parse_args(arguments)
    options.cells = read_cells(options.config)
    if unknown := set(options.groups or ()) - {cell.group for cell in options.cells}:
        parser.error(f"{options.config} has no group {', '.join(sorted(unknown))}")
    return options


def run_all(options: argparse.Namespace) -> list[Record]:
    """The records of the cells that failed."""
    cells = [
        cell for cell in options.cells if (cell.group in options.groups if options.groups else not cell.on_request)
    ]
    records = read_records(options.out, options.cells)[1] if options.out else {}
    described, day, began = machine(options.device), datetime.date.today().isoformat(), time.monotonic()
    with new_processes() as apart:
        for cell in cells:
            try:
                # Importing BoTorch changes GPyTorch's settings for good.
                with_botorch = cell.work == "acquisition" or "botorch" in cell.peers
                results = apart.submit(run, cell, options).result() if with_botorch else run(cell, options)
            except Exception as failure:
                traceback.print_exc()
                results = {OURS: f"failed: {failure!s:.80}"}
            records[cell] = Record(cell, results, day)
            print(f"{time.monotonic() - began:4.0f} s  {summary(records[cell])}", flush=True)
            if options.out:
                write_records(options.out, described, list(records.values()))
    return [records[cell] for cell in cells if records[cell].failed]


def main() -> None:
    options = parse_options(None)
    gc.freeze()  # Each measurement starts with a collection, which need not go through all that was imported.
    with tempfile.TemporaryDirectory() as cache:  # It starts empty, so that compiling is seen.
        os.environ.update(TORCHKERNELS_CACHE=cache, TRITON_CACHE_DIR=cache)
        failed = run_all(options)
    sys.exit("\n".join(["These cells failed:", *map(summary, failed)]) if failed else 0)


if __name__ == "__main__":
    main()

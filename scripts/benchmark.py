"""Times torchkernels beside its peers on the cells of a config, and checks its accuracy in each.

Example: python scripts/benchmark.py configs/benchmark_cpu.toml --out docs/records/cpu.json
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gpytorch
import psutil
import torch
from benchmarking import matrices, models
from benchmarking.cells import OURS, Cell, read_cells
from benchmarking.measure import measure

STARTUP = """
import time, torch, torchkernels
x = torch.randn({n}, {d}, device="{device}")
kernel, v = torchkernels.MaternKernel().to(x.device), torch.randn_like(x[:, :1].expand(-1, {columns}))
(x @ x[0]).sum().item()
start = time.perf_counter()
(kernel(x) @ v).sum().item()
print(1e3 * (time.perf_counter() - start))
"""


def describe(device: torch.device) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = torch.cuda.get_device_name() if device.type == "cuda" else processor[1] if processor else platform.machine()
    packages = ["torch", "gpytorch", "linear_operator", "triton" if device.type == "cuda" else "numba", "pykeops"]
    versions = {package: __import__(package).__version__ for package in packages}
    return {"device": name, "threads": torch.get_num_threads(), "python": platform.python_version(), **versions}


def startup(cell: Cell, device: torch.device) -> dict[str, Any]:
    """The first fused call with empty caches, and the same in a later process."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", STARTUP.format(device=device, **cell.model_dump())]
        environment = os.environ | {"TORCHKERNELS_CACHE": folder, "TRITON_CACHE_DIR": folder}
        first, later = (float(subprocess.check_output(command, env=environment).split()[-1]) for _ in range(2))
    return {"ms": first, "later_ms": later, "accurate": True}


def run(cell: Cell, library: str, device: torch.device, options: argparse.Namespace) -> dict[str, Any] | str:
    """A library's record for a cell, or why there is none."""
    if cell.work == "startup":
        return startup(cell, device)
    memory = torch.cuda.mem_get_info()[1] if device.type == "cuda" else psutil.virtual_memory().total * 0.8
    on_matrix = cell.work in ("product", "dense", "diagonal")
    if (
        matrices.too_large(cell, library, memory)
        if on_matrix
        else models.too_large(cell, library, memory, device, options.data)
    ):
        return "out of memory"
    torch.manual_seed(0)
    try:
        job = (
            matrices.matrix_job(cell, library, device)
            if on_matrix
            else models.model_job(cell, library, device, options.data)
        )
        record = measure(job, device, options.seconds) if job else None
    except torch.OutOfMemoryError:
        return "out of memory"
    except RuntimeError as failure:
        if library == OURS:
            raise
        return f"failed: {failure!s:.80}"
    if record is None:
        return "no such kernel"
    return record | {"accurate": (matrices if on_matrix else models).within_contract(cell, record)}


def summary(cell: dict[str, Any], results: dict[str, Any]) -> str:
    parts = [
        " ".join(
            str(value) if name in ("group", "work", "kernel", "model", "data") else f"{name}={value}"
            for name, value in cell.items()
        )
    ]
    for library, record in results.items():
        if isinstance(record, str):
            parts.append(f"{library}: {record}")
            continue
        errors = "/".join(f"{value:.0e}" for name, value in record.items() if name.endswith("error"))
        flag = "" if record["accurate"] or library != OURS else " INACCURATE"
        parts.append(f"{library} {record['ms']:.3g} ms {record.get('peak_mib', 0):.0f} MiB {errors}{flag}".rstrip())
    peers = [
        record["ms"]
        for library, record in results.items()
        if library in ("stock", "keops") and isinstance(record, dict)
    ]
    return " | ".join(parts + ([f"{min(peers) / results[OURS]['ms']:.2f}x"] if peers else []))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--groups", default="", help="a regular expression for the groups to run")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of NAME.csv.gz regression sets")
    parser.add_argument("--seconds", type=float, default=0.3, help="the time to spend on repeats of each measurement")
    parser.add_argument(
        "--out", type=Path, help="a JSON file of records, in which the groups that are run are replaced"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", gpytorch.utils.warnings.NumericalWarning)

    device = torch.device(options.device)
    cells = [cell for cell in read_cells(options.config) if re.search(options.groups, cell.group)]
    earlier = json.loads(options.out.read_text())["records"] if options.out and options.out.exists() else []
    records = [record for record in earlier if record["cell"]["group"] not in {cell.group for cell in cells}]
    accurate = True
    for cell in cells:
        results = {library: run(cell, library, device, options) for library in (OURS, *cell.peers)}
        records.append({"cell": cell.model_dump(exclude_defaults=True, exclude={"peers"}), "results": results})
        accurate &= results[OURS]["accurate"]
        print(summary(records[-1]["cell"], results), flush=True)
        if options.out:
            lines = ",\n".join(
                json.dumps(json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.4g}")))
                for record in records
            )
            options.out.write_text(f'{{"machine": {json.dumps(describe(device))},\n"records": [\n{lines}\n]}}\n')
    sys.exit(0 if accurate else "Some cells broke the accuracy contract.")


if __name__ == "__main__":
    main()

"""Times torchkernels beside its peers on the cells of a config, and checks its accuracy in each.

Example: python scripts/benchmark.py configs/benchmark_cpu.toml --out docs/records/cpu.json
"""

import argparse
import json
import platform
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import gpytorch
import psutil
import torch
from benchmarking import matrices, models
from benchmarking.cells import OURS, Cell, read_cells
from benchmarking.fresh import in_fresh_processes
from benchmarking.measure import Job, first_call, timings, warm_up


def describe(device: torch.device) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = torch.cuda.get_device_name() if device.type == "cuda" else processor[1] if processor else platform.machine()
    packages = ["torch", "gpytorch", "linear_operator", "triton" if device.type == "cuda" else "numba", "pykeops"]
    versions = {package: __import__(package).__version__ for package in packages}
    return {"device": name, "threads": torch.get_num_threads(), "python": platform.python_version(), **versions}


def start(cell: Cell, library: str, device: torch.device, data: Path) -> tuple[Job, dict[str, Any]] | str:
    """A library's job with the record of its first call, or why it has none. A twin of ours compiles beforehand."""
    memory = torch.cuda.mem_get_info()[1] if device.type == "cuda" else psutil.virtual_memory().total * 0.8
    on_matrix = cell.work in ("product", "dense", "diagonal")
    if (
        matrices.too_large(cell, library, memory)
        if on_matrix
        else models.too_large(cell, library, memory, device, data)
    ):
        return "out of memory"

    def make() -> Any:
        torch.manual_seed(0)
        return (
            matrices.matrix_job(cell, library, device) if on_matrix else models.model_job(cell, library, device, data)
        )

    try:
        cold = warm_up(make(), device) if library == OURS else None
        if (job := make()) is None:
            return "no such kernel"
        record = first_call(job, device)
        if cold is not None:
            record |= {"first_ms": record["ms"], "compile_ms": max(0, cold - record["ms"])}
    except RuntimeError as failure:
        if library == OURS:
            raise
        return "out of memory" if isinstance(failure, torch.OutOfMemoryError) else f"failed: {failure!s:.80}"
    return job, record | {"accurate": (matrices if on_matrix else models).within_contract(cell, record)}


def run(cell: Cell, device: torch.device, options: argparse.Namespace) -> dict[str, Any]:
    if cell.work in ("startup", "footprint", "ranks"):
        return in_fresh_processes(cell, device)
    started = {library: start(cell, library, device, options.data) for library in (OURS, *cell.peers)}
    results = {library: entry if isinstance(entry, str) else entry[1] for library, entry in started.items()}
    jobs = {
        library: entry[0]
        for library, entry in started.items()
        if not isinstance(entry, str) and (library == OURS or entry[1]["ms"] < 1e3 * options.patience)
    }
    for library, times in timings(jobs, device, options.seconds).items():
        results[library] |= times
    return results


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
        flag = "" if record.get("accurate", True) or library != OURS else " INACCURATE"
        memory = f" {record['peak_mib']:.1f} MiB" if "peak_mib" in record else ""
        compiling = f" (compiling {record['compile_ms'] / 1e3:.2f} s)" if "compile_ms" in record else ""
        parts.append(f"{library} {record['ms']:.3g} ms{compiling}{memory} {errors}{flag}".rstrip())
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
    parser.add_argument(
        "--patience", type=float, default=60, help="a peer whose first call takes this many seconds is not repeated"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", gpytorch.utils.warnings.NumericalWarning)

    device = torch.device(options.device)
    cells = [cell for cell in read_cells(options.config) if re.search(options.groups, cell.group)]
    earlier = json.loads(options.out.read_text())["records"] if options.out and options.out.exists() else []
    records = [record for record in earlier if record["cell"]["group"] not in {cell.group for cell in cells}]
    accurate = True
    for cell in cells:
        results = run(cell, device, options)
        records.append({"cell": cell.model_dump(exclude_defaults=True, exclude={"peers"}), "results": results})
        accurate &= results[OURS].get("accurate", True)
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

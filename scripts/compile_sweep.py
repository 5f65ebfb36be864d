"""Compiles, for GPUs that need not be present, the Triton kernels that calls launch, and checks that each call fits.

The calls go through the package's own launch code. Example: python scripts/compile_sweep.py --gpus sm_75 --sample 10
"""

import argparse
import contextlib
import itertools
import random
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import torchkernels as tk
from torchkernels import hardware
from torchkernels.backends import selection
from torchkernels.hardware import GPU, KIB

GPUS = {
    "sm_75": GPU((7, 5), 64 * KIB, 40),
    "sm_80": GPU((8, 0), 163 * KIB, 108),
    "sm_86": GPU((8, 6), 99 * KIB, 82),
    "sm_90": hardware.H100,
    "sm_100": GPU((10, 0), 227 * KIB, 148),
    "sm_120": GPU((12, 0), 99 * KIB, 170),
    "gfx90a": GPU((9, 0), 64 * KIB, 110, is_rocm=True),
}
KERNELS: dict[str, Callable[[int], Any]] = {
    "Matern": lambda d: tk.MaternKernel(ard_num_dims=d),
    "Matern+RBF": lambda d: tk.MaternKernel(ard_num_dims=d) + tk.RBFKernel(ard_num_dims=d),
    "Matern(learn_nu)": lambda d: tk.MaternKernel(1.2, learn_nu=True),
    "Polynomial": lambda d: tk.PolynomialKernel(),
    "Periodic*RBF+RQ": lambda d: tk.PeriodicKernel() * tk.RBFKernel() + tk.RQKernel(),
    "RBF(norm=inf)": lambda d: tk.RBFKernel(norm=float("inf")),
}
POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int64: "*i64"}
POINTS = 200


class Call(NamedTuple):
    kernel: str
    d: int
    dtype: str
    task: str
    columns: int

    def run(self) -> None:
        dtype = getattr(torch, self.dtype)
        x = torch.randn(POINTS, self.d, dtype=dtype, requires_grad=self.task != "parameters")
        kernel, v = KERNELS[self.kernel](self.d).to(dtype), torch.randn(POINTS, self.columns, dtype=dtype)
        if self.task == "dense":
            kernel(x).to_dense().sum().backward()
            kernel(x, x.detach()[1:]).to_dense().sum().backward()
        elif self.task == "few rows":
            kernel(x[:5], x) @ v
        elif self.task == "compact":
            kernel(x / (2 * self.d**0.5)) @ v
        else:
            (kernel(x) @ v).sum().backward()


def calls() -> list[Call]:
    tasks = [("parameters", 1), ("parameters", 16), ("parameters", 512), ("points", 64), ("dense", 1), ("few rows", 11)]
    sizes = {"Matern": (3, 10, 20, 30, 130, 700), "Matern+RBF": (10, 26, 130)}
    compact = [Call("Matern", d, "float32", "compact", columns) for d in (40, 128) for columns in (1, 11, 64)]
    return compact + [
        Call(kernel, d, dtype, *task)
        for kernel in KERNELS
        for d, dtype, task in itertools.product(sizes.get(kernel, [8]), ("float32", "float64"), tasks)
    ]


class Compiling:
    """Stands in for a kernel, and compiles it for the arguments that it is launched with."""

    def __init__(self, kernel: Any, name: str, binaries: list[Any]) -> None:
        self.kernel, self.name, self.binaries = kernel, name, binaries

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self.compile

    def compile(self, *arguments: Any, **options: Any) -> None:
        signature, constants, attributes = {}, {}, {}
        for place, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif torch.is_tensor(value):
                signature[parameter.name] = POINTERS[value.dtype]
                attributes[(place,)] = [["tt.divisibility", 16]]
            else:
                signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
        gpu = GPUS[self.name]
        target = GPUTarget("hip", self.name, 64) if gpu.is_rocm else GPUTarget("cuda", int(self.name[3:]), 32)
        binary = triton.compile(ASTSource(self.kernel, signature, constants, attributes), target, options)
        if binary.metadata.shared > gpu.shared_memory:
            raise triton.OutOfResources(binary.metadata.shared, gpu.shared_memory, "shared memory")
        self.binaries.append(binary)


@contextlib.contextmanager
def compiling_for(name: str) -> Iterator[list[Any]]:
    from torchkernels.backends.cuda import conversions, jit, launch

    binaries: list[Any] = []
    kernel, helpers = jit.kernel, ("pack", "split", "distance_operands")
    with (
        mock.patch.object(hardware, "gpu", lambda _: GPUS[name]),
        mock.patch.object(selection, "choose", lambda *_: launch.TritonTiles),
        mock.patch.multiple(launch, MIN_TENSOR_CORE_WORK=0, MIN_MIRRORED_POINTS=0),
        mock.patch.object(jit, "kernel", lambda variant: Compiling(kernel(variant), name, binaries)),
        mock.patch.multiple(
            conversions, **{part: Compiling(getattr(conversions, part), name, binaries) for part in helpers}
        ),
        # Under a named backend, a call that would need blocked torch raises.
        tk.settings.backend("triton"),
    ):
        yield binaries


def dumped(binary: Any, option: str) -> str:
    """What cuobjdump, which comes with Triton, says of it."""
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        # It looks for the disassembler, which lies beside it, on the path.
        command, environment = [str(tool), option, file.name], {"PATH": str(tool.parent)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def spilled_bytes(binary: Any) -> int:
    return max(map(int, re.findall(r"STACK:(\d+)", dumped(binary, "--dump-resource-usage"))))


def check(name: str, call: Call) -> bool:
    with compiling_for(name) as binaries:
        try:
            call.run()
        except RuntimeError as failure:
            print(name, *call, "FAILS:", failure, flush=True)
            return False
    gpu = GPUS[name]
    dots = sum("tt.dot" in binary.asm["ttir"] for binary in binaries)
    spills = 0 if gpu.is_rocm else max(map(spilled_bytes, binaries))
    assembly = gpu.is_rocm and any("inline_asm" in binary.asm["ttir"] for binary in binaries)
    good = gpu.has_tensor_cores or not (dots or spills or assembly)
    shared = max(binary.metadata.shared for binary in binaries) // KIB
    figures = f"{len(binaries)} kernels, {dots} with tl.dot, {shared} KiB shared, {spills} bytes spilled"
    print(name, *call, "fits:" if good else "FAILS:", figures, flush=True)
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", nargs="+", default=[name for name in GPUS if name.startswith("sm")], choices=GPUS)
    parser.add_argument("--calls", default="", help="a regular expression for the calls, as they are printed")
    parser.add_argument("--sample", type=int, help="take only this many calls for each GPU, the same in every run")
    options = parser.parse_args()
    if len({GPUS[name].is_rocm for name in options.gpus}) > 1:
        parser.error("One process cannot compile for both AMD and NVIDIA.")
    if GPUS[options.gpus[0]].is_rocm:
        torch.version.hip = "assumed"
    warnings.simplefilter("always", UserWarning)
    chosen, results = [call for call in calls() if re.search(options.calls, " ".join(map(str, call)))], []
    for name in options.gpus:
        torch.manual_seed(0)
        results += [check(name, call) for call in random.Random(name).sample(chosen, options.sample or len(chosen))]
    sys.exit(0 if results and all(results) else "Some calls have no plan that fits.")


if __name__ == "__main__":
    main()

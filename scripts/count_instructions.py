"""Counts the instructions of the tile loops of some products, as compiled for an H100. It needs no GPU."""

import re
from collections import Counter
from typing import Any
from unittest import mock

import torch
from compile_sweep import compiling_for, dumped

import torchkernels as tk
from torchkernels.backends.cuda import launch

KERNELS = {"RBF": tk.RBFKernel, "Matérn": tk.MaternKernel, "Periodic": tk.PeriodicKernel}
PRODUCTS = [
    *[("RBF", 3, columns, torch.float32) for columns in (1, 11)],
    *[("Matérn", d, 11, torch.float32) for d in (8, 128)],
    ("Periodic", 8, 11, torch.float32),
    *[("Matérn", d, columns, torch.float64) for d, columns in ((3, 1), (8, 11))],
]
KINDS = {"Special": "MUFU", "Tensor": "HGMMA|DMMA", "float64": "D(FMA|MUL|ADD|SETP)", "Loads": "LDG|LDGSTS"}
POINTS, WARP = 1000, 32


def tile_loop(binary: Any) -> Counter[str]:
    """The operations of the shortest loop that holds a special function."""
    lines = re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);", dumped(binary, "-sass"))
    places = {int(address, 16): place for place, (address, _, _) in enumerate(lines)}
    loops = [
        Counter(operation for _, operation, _ in lines[places[int(target[1], 16)] : place + 1])
        for place, (_, operation, rest) in enumerate(lines)
        if operation == "BRA" and (target := re.search(r"0x(\w+)", rest))
    ]
    return min((loop for loop in loops if loop["MUFU"]), key=Counter.total)


def row(name: str, d: int, columns: int, dtype: torch.dtype) -> list[object]:
    x, v = torch.randn(POINTS, d, dtype=dtype) / d**0.5, torch.randn(POINTS, columns, dtype=dtype)
    with compiling_for("sm_90") as binaries, mock.patch.object(launch, "launch", wraps=launch.launch) as launched:
        KERNELS[name](lengthscale=1.0).to(dtype)(x) @ v
    variant, loop = launched.call_args.args[1], tile_loop(binaries[-1])
    pairs = variant.shape.rows * variant.shape.columns * (1 + variant.mirrored) / (WARP * variant.shape.warps)
    kinds = [sum(count for own, count in loop.items() if re.fullmatch(kind, own)) for kind in KINDS.values()]
    registers = re.findall(r"REG:(\d+)", dumped(binaries[-1], "--dump-resource-usage"))[0]
    counts = [f"{count / pairs:.1f}" for count in (loop.total(), *kinds)]
    return [name, d, columns, str(dtype).removeprefix("torch."), *counts, registers, loop["LDL"] + loop["STL"]]


def main() -> None:
    torch.manual_seed(0)
    header = ["Kernel", "d", "Columns", "dtype", "All", *KINDS, "Registers", "Spills"]
    for cells in (header, ["---"] * len(header), *(row(*product) for product in PRODUCTS)):
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()

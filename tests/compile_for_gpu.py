"""Compiles, for GPUs that need not be present, the Triton kernels that some representative calls launch.

Run as a script, since Triton cannot both interpret and compile in one process.
"""

import sys
from unittest import mock

import torch
import triton
from catalogue import CASES
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchkernels.backends import selection
from torchkernels.backends.cuda import conversions, jit, launch

POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int64: "*i64"}
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
CALLS = [
    ("Matern-5/2", 8, 11, torch.float32),
    ("Matern-5/2", 8, 11, torch.float64),
    ("Matern-5/2", 3, 1, torch.float32),
    ("Matern-learnt", 8, 64, torch.float32),
    ("Composite", 3, 11, torch.float32),
    ("Polynomial", 130, 200, torch.float32),
    ("dynaml.RBF", 3, 1, torch.float32),
    ("RBF", 40, 11, torch.float32),
    ("RBF-Linf", 13, 2, torch.float32),
]


class Compiling:
    """Stands in for a kernel, and compiles it for the arguments that it is launched with."""

    def __init__(self, kernel, capability, compiled):
        self.kernel, self.capability, self.compiled = kernel, capability, compiled

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        signature, constants, attributes = {}, {}, {}
        for place, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
            if value is None or parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif torch.is_tensor(value):
                signature[parameter.name] = POINTERS[value.dtype]
                attributes[(place,)] = [["tt.divisibility", 16]]
            else:
                signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
        source = ASTSource(self.kernel, signature, constants, attributes)
        binary = triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY[self.capability]
        self.compiled.append(binary)


def compile_call(name, num_dims, columns, dtype, capability):
    compiled, kernel = [], jit.kernel
    with (
        mock.patch.object(selection, "choose", lambda *_: launch.TritonTiles),
        mock.patch.object(selection, "is_small", lambda *_: False),
        mock.patch.object(launch, "MIN_TENSOR_CORE_WORK", 0),
        mock.patch.object(launch, "MIN_MIRRORED_POINTS", 0),
        mock.patch.object(jit, "kernel", lambda variant: Compiling(kernel(variant), capability, compiled)),
        mock.patch.multiple(
            conversions,
            **{
                name: Compiling(getattr(conversions, name), capability, compiled)
                for name in ("pack", "split", "distance_operands")
            },
        ),
    ):
        x = torch.randn(200, num_dims, dtype=dtype, requires_grad=True)
        covariance = CASES[name].make(num_dims).to(dtype)
        (covariance(x) @ torch.randn(200, columns, dtype=dtype)).sum().backward()
        covariance(x).to_dense().sum().backward()
        covariance(x[:5], x) @ x.detach()
    return compiled


if __name__ == "__main__":
    for call in CALLS:
        binaries = compile_call(*call, int(sys.argv[1]))
        print(
            *call, len(binaries), "kernels,", sum("mma" in binary.asm["ptx"] for binary in binaries), "on tensor cores"
        )

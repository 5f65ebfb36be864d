"""Turns generated source into Triton kernels, and launches them."""

import hashlib
import linecache
from functools import cache
from typing import Any

import torch
import triton

from ...hardware import GPU
from ..compiled import CompilerFailure
from . import device
from .cache import with_working_cache
from .source import signature, write
from .variant import GPUVariant

_REGISTERS = 255  # The most that a thread can have.
_failures: dict[tuple[GPU, GPUVariant], CompilerFailure] = {}


@cache
def kernel(variant: GPUVariant) -> Any:
    source = write(variant)
    try:
        return _define(source)
    except Exception as failure:
        raise CompilerFailure.of(failure) from failure


@cache
def argument_names(variant: GPUVariant) -> list[str]:
    return signature(write(variant))


@cache
def _define(source: str) -> Any:
    # Triton reads a kernel's text through `inspect`, which looks in linecache. The text holds only our own
    # templates and numbers: nothing that a user wrote reaches it as text.
    name = f"<torchkernels {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = dict(vars(device))
    exec(compile(source, name, "exec"), scope)
    return scope["tiles"]


class DoesNotFit(CompilerFailure):
    """The device has too little shared memory, or too few registers."""


def require_viable(gpu: GPU, variant: GPUVariant) -> None:
    """Raises what launching it has raised before."""
    if (failure := _failures.get((gpu, variant))) is not None:
        raise type(failure)(*failure.args)


def launch(gpu: GPU, variant: GPUVariant, programs: int, arguments: list[Any]) -> None:
    require_viable(gpu, variant)
    shape = variant.shape
    options = {"num_warps": shape.warps, "num_stages": shape.stages, "enable_fp_fusion": variant.may_fuse_rounding}
    if not (gpu.has_tensor_cores or gpu.is_rocm):
        # Left to itself, the assembler spills a few values to fit one more warp.
        options["maxnreg"] = _REGISTERS
    try:
        run(kernel(variant), programs, *arguments, **options)
    except CompilerFailure as failure:
        _failures[gpu, variant] = type(failure)(*failure.args)
        raise


def run(function: Any, programs: int, *arguments: Any, **options: Any) -> None:
    try:
        with_working_cache(lambda: function[(programs,)](*arguments, **options))
    except triton.OutOfResources as failure:
        raise DoesNotFit.of(failure) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as failure:
        raise CompilerFailure.of(failure) from failure

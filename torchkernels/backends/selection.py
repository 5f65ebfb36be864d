"""Chooses the backend. The compilers are imported only once they are needed."""

from functools import cache

import torch

from .. import settings
from ..formula.terms import Formula
from . import cpu  # noqa: F401  It notes the process before any fork.
from .blocked import BlockedTiles
from .compiled import CompilerFailure, give_way
from .interface import Tiles

_SMALL_CPU_PAIRS = 2**16
_SMALL_DIFFERENCES = 2**23


def is_small(formula: Formula, pairs: int, device: torch.device) -> bool:
    """Whether one block of plain torch serves best: it needs no compilation, and has the least overhead."""
    if settings.backend.value() != "auto" and pairs:
        return False
    if device.type == "cpu" and pairs > _SMALL_CPU_PAIRS:
        return False
    return pairs * max(4, formula.num_axes) <= _SMALL_DIFFERENCES


def choose(formula: Formula, device: torch.device) -> type[Tiles]:
    name = settings.backend.value()
    if name == "auto":
        name = {"cpu": "numba", "cuda": "triton"}.get(device.type, "torch") if formula.fusable else "torch"
    if name == "torch":
        return BlockedTiles
    if not formula.fusable:
        raise RuntimeError(f"The {name} backend cannot run a formula that could not be traced. Use backend('torch').")
    found = _load(name, device.type)
    if isinstance(found, CompilerFailure):
        give_way(name, found)
        return BlockedTiles
    return found


@cache
def _load(name: str, device_type: str) -> type[Tiles] | CompilerFailure:
    # Both lean on interfaces that their makers may change, and each compiler has its own ways to be missing.
    try:
        return _numba(device_type) if name == "numba" else _triton(device_type)
    except CompilerFailure as failure:
        return failure
    except Exception as failure:
        return CompilerFailure.of(failure)


def _numba(device_type: str) -> type[Tiles]:
    if device_type != "cpu":
        raise CompilerFailure(f"it needs tensors on the CPU, not on {device_type}")
    from .cpu.jit import register_shape
    from .cpu.launch import NumbaTiles

    register_shape()
    return NumbaTiles


def _triton(device_type: str) -> type[Tiles]:
    import triton

    from .cuda.cache import with_working_cache
    from .cuda.launch import TritonTiles

    if not triton.knobs.runtime.interpret:
        if device_type != "cuda":
            raise CompilerFailure(f"it needs tensors on a CUDA device, not on {device_type} (or TRITON_INTERPRET=1)")
        # Builds Triton's launcher, which takes a C compiler, Python's headers and libcuda.
        with_working_cache(lambda: triton.runtime.driver.active.get_current_target())
    return TritonTiles

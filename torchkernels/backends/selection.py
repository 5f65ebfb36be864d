"""Chooses the backend. The compilers are imported only once they are needed."""

import subprocess
import warnings
from functools import cache

import torch

from .. import settings
from ..formula.terms import Formula
from . import cpu  # noqa: F401  It notes the process before any fork.
from .blocked import BlockedTiles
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
        if name == "triton" and _triton_obstacle(device.type):
            _warn_without_triton()
            name = "torch"
    if name == "torch":
        return BlockedTiles
    if not formula.fusable:
        raise RuntimeError(f"The {name} backend cannot run a formula that could not be traced. Use backend('torch').")
    if name == "numba":
        if device.type != "cpu":
            raise RuntimeError(f"The numba backend needs tensors on the CPU, not on {device}.")
        from .cpu.launch import NumbaTiles

        return NumbaTiles
    if obstacle := _triton_obstacle(device.type):
        raise RuntimeError(f"The triton backend cannot run: {obstacle}.")
    from .cuda.launch import TritonTiles

    return TritonTiles


@cache
def _triton_obstacle(device_type: str) -> str | None:
    try:
        import triton

        from .cuda.cache import with_working_cache

        if not triton.knobs.runtime.interpret:
            if device_type != "cuda":
                return f"it needs tensors on a CUDA device, not on {device_type} (or TRITON_INTERPRET=1)"
            # Builds Triton's launcher, which takes a C compiler and Python's headers.
            with_working_cache(lambda: triton.runtime.driver.active.get_current_target())
    except (ImportError, RuntimeError, OSError, subprocess.CalledProcessError) as failure:
        return str(failure).rstrip(".")
    return None


@cache
def _warn_without_triton() -> None:
    warnings.warn(
        f"Using blocked torch, which is slower, as Triton cannot run: {_triton_obstacle('cuda')}.", stacklevel=2
    )

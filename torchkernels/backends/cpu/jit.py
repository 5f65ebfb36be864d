"""Compiles tile loops for this processor, or loads them from the disk cache."""

import ctypes
import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import cache

import llvmlite.binding
import numba
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from ..cache import cached
from ..compiled import CompilerFailure
from .loops import emit
from .variant import CPUVariant

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes releases the GIL during a call.
_RUN_TIME_OPTIONS = ("THREAD", "CACHE", "CUDA")


@cache
def _codegen() -> JITCPUCodegen:
    return JITCPUCodegen("torchkernels")


@cache
def register_shape() -> tuple[int, int]:
    """The bytes in a vector register, and how many registers a block of rows should fill."""
    with global_compiler_lock:
        features = _codegen().magic_tuple()[2]
    return (64, 4) if "+avx512f" in features else (32, 2) if "+avx" in features else (16, 2)


@cache
def _attempt(variant: CPUVariant) -> Callable[[int], None] | CompilerFailure:
    try:
        with global_compiler_lock:
            return _SIGNATURE(_address(str(emit(variant))))
    except Exception as failure:
        return CompilerFailure.of(failure)


def compiled(variant: CPUVariant) -> Callable[[int], None]:
    found = _attempt(variant)
    if isinstance(found, CompilerFailure):
        raise CompilerFailure(*found.args)
    return found


def _compiler() -> tuple[object, ...]:
    """Everything besides the source that may change the code."""
    options = [
        (name, repr(value))
        for name, value in sorted(vars(numba.config).items())
        if name.isupper()
        and isinstance(value, int | str | None)
        and not any(word in name for word in _RUN_TIME_OPTIONS)
    ]
    versions = numba.__version__, llvmlite.__version__, llvmlite.binding.llvm_version_info, sys.version_info[:2]
    return _codegen().magic_tuple(), versions, options


@cache
def _address(source: str) -> int:
    key = repr((source, _compiler()))
    # Libraries share one execution engine, so each needs a symbol of its own.
    name = f"tiles_{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def build() -> bytes:
        library = JITCPUCodegen("torchkernels").create_library(name)
        library.enable_object_caching()
        library.add_llvm_module(llvmlite.binding.parse_assembly(source.replace('@"tiles"', f'@"{name}"')))
        library.get_pointer_to_function(name)
        return pickle.dumps(library.serialize_using_object_code())

    return _codegen().unserialize_library(pickle.loads(cached(key, build))).get_pointer_to_function(name)

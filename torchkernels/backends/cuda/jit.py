"""Turns generated source into Triton kernels, and launches them."""

import hashlib
import linecache
import tempfile
from collections.abc import Callable
from functools import cache
from typing import Any

import triton

from . import device
from .source import Variant, write


@cache
def kernel(variant: Variant) -> Any:
    return _define(write(variant))


@cache
def _define(source: str) -> Any:
    # Triton reads a kernel's text through `inspect`, which looks in linecache. The text holds only our own
    # templates and numbers: nothing that a user wrote reaches it as text.
    name = f"<torchkernels {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = dict(vars(device))
    exec(compile(source, name, "exec"), scope)
    return scope["tiles"]


def with_working_cache(launch: Callable[[], Any]) -> None:
    """Triton fails on a cache that is read-only or truncated. It then compiles in a temporary folder."""
    try:
        launch()
    except (OSError, ValueError, ImportError, RuntimeError):
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            launch()

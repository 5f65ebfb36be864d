"""Turns generated source into Triton kernels, and launches them."""

import hashlib
import linecache
from functools import cache
from typing import Any

import triton

from . import device
from .cache import with_working_cache
from .source import Variant, write

_stages_that_fit: dict[Variant, int] = {}


@cache
def kernel(variant: Variant) -> Any:
    return _define(write(variant))


@cache
def argument_names(variant: Variant) -> list[str]:
    return _define(write(variant)).arg_names


@cache
def _define(source: str) -> Any:
    # Triton reads a kernel's text through `inspect`, which looks in linecache. The text holds only our own
    # templates and numbers: nothing that a user wrote reaches it as text.
    name = f"<torchkernels {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = dict(vars(device))
    exec(compile(source, name, "exec"), scope)
    return scope["tiles"]


def launch(variant: Variant, programs: int, arguments: list[Any], **options: Any) -> None:
    """Shortens the pipeline of loads where a GPU has too little shared memory for it."""
    options |= {"num_warps": variant.shape.warps, "num_stages": _stages_that_fit.get(variant, variant.shape.stages)}
    try:
        with_working_cache(lambda: kernel(variant)[(programs,)](*arguments, **options))
    except triton.OutOfResources:
        # With one stage, a gradient kernel from Triton 3.6 made an illegal memory access.
        if options["num_stages"] <= 2:
            raise
        _stages_that_fit[variant] = options["num_stages"] - 1
        launch(variant, programs, arguments, **options)

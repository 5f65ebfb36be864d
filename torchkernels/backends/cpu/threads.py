"""Runs one compiled function on several threads at once."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

from ...private import openmp_parallel
from . import IMPORTED_IN


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "torchkernels")


def run_together(function: Any, argument: int, threads: int) -> None:
    """Calls `function(argument)` on at least this many threads, and returns when all have finished."""
    # torch's OpenMP threads spin for milliseconds after each of its operations. Beside them, threads of our own would
    # get half the processor, so we borrow them. A forked child has none of them, and would wait for ever.
    start_team = openmp_parallel() if threads > 1 and os.getpid() == IMPORTED_IN else None
    if start_team:
        # Always the whole team: libgomp ends the threads that a smaller one leaves out.
        start_team(function, ctypes.c_void_p(argument), torch.get_num_threads(), 0)
        return
    helpers = [_pool(os.getpid()).submit(function, argument) for _ in range(threads - 1)]
    try:
        function(argument)
    finally:
        # Also after Ctrl-C, since they still read the caller's memory.
        _finish(helpers)


def _finish(helpers: list[Any]) -> None:
    try:
        if helpers:
            wait(helpers)
    except KeyboardInterrupt:
        _finish(helpers)
        raise

"""Runs one function on several threads at once."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch

from . import IMPORTED_IN

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# torch's OpenMP threads spin for milliseconds after each of its operations. Beside them, threads of our own would get
# half the processor, so we borrow them where torch's build allows it.
_start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "torchkernels")


def run_together(work: Callable[[], None], threads: int) -> None:
    """Returns once every thread has finished, and then raises what any of them raised."""
    failures: list[BaseException] = []

    def task(_: object = None) -> None:
        try:
            work()
        except BaseException as failure:
            failures.append(failure)

    # A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
    if threads > 1 and _start_team and os.getpid() == IMPORTED_IN:
        _start_team(_Task(task), None, threads, 0)
    else:
        helpers = [_pool(os.getpid()).submit(task) for _ in range(threads - 1)]
        task()
        if helpers:
            wait(helpers)
    if failures:
        raise failures[0]

"""Repeats work on a GPU as a CUDA graph, which the host launches as one."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch


@dataclass
class _Recorder:
    stream: torch.cuda.Stream
    first: torch.cuda.CUDAGraph | None = None
    """It lives on so that later graphs share its memory. A pool of their own would stay reserved after each."""


@cache
def _recorder(device: torch.device) -> _Recorder:
    return _Recorder(torch.cuda.Stream(device))


def _may_record() -> bool:
    """A recording disturbs other threads' random numbers and synchronisations."""
    return not (
        any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate())
        or torch.cuda.get_sync_debug_mode()
        # The random generator would be left with inference tensors, which no later recording could write.
        or torch.is_inference_mode_enabled()
        or torch.cuda.is_current_stream_capturing()
        or torch.cuda.get_allocator_backend() != "native"
        or torch.version.hip
    )


def _synchronises(work: Callable[[], None]) -> bool:
    """Does the `work`, and tells whether it waited for the device. That would spoil a recording, and torch's state."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


class Replay:
    """`work` must do the same each time, and leave its results in tensors that exist already."""

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self.work, self.device = work, device
        self.graph: torch.cuda.CUDAGraph | None = None
        self.has_tried = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Freeing a graph frees its stream's cuBLAS workspace, so that must not be left to happen during a later one.
        if self.graph is not None and self.graph is not _recorder(self.device).first:
            self.graph.reset()

    def __call__(self, record: bool) -> None:
        """Does the work once."""
        if self.graph is not None:
            self.graph.replay()
        elif record and not self.has_tried and _may_record():
            self.has_tried = True
            self._work_and_record()
        else:
            self.work()

    def _work_and_record(self) -> None:
        recorder, own = _recorder(self.device), torch.cuda.current_stream(self.device)
        recorder.stream.wait_stream(own)
        try:
            with torch.cuda.stream(recorder.stream):
                # This also lets libraries set up their state for the stream, which a recording does not allow.
                if not _synchronises(self.work):
                    self.graph = self._recorded(recorder)
        finally:
            own.wait_stream(recorder.stream)

    def _recorded(self, recorder: _Recorder) -> torch.cuda.CUDAGraph | None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(None if recorder.first is None else recorder.first.pool(), "thread_local")
        try:
            self.work()
        except torch.OutOfMemoryError:  # While it records, the allocator cannot free its cache.
            return None
        finally:
            graph.capture_end()
        recorder.first = recorder.first or graph
        return graph

"""Under torchrun every rank computes, and the first alone reports and touches the output folder."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import settings
from ..fitting.search import leads
from .config import ConfigError

T = TypeVar("T")


def report(text: str) -> None:
    if leads():
        encoding = sys.stdout.encoding or "utf-8"  # A console may lack the letters of a column's name.
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def from_leader(work: Callable[[], T]) -> T:
    """Runs `work` on the first rank, and gives its result or its error to all."""
    if not dist.is_initialized():
        return work()
    outcome: list[Any] = [None]
    if leads():
        try:
            outcome[0] = work()
        except (ValueError, OSError) as failure:
            outcome[0] = failure
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def choose_device(wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f'GPU {index} is needed, and torch sees {torch.cuda.device_count()}. Use fewer ranks, or device = "cpu".'
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Shares the work with the other ranks, if there are any."""
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        with settings.process_group(dist.group.WORLD):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()

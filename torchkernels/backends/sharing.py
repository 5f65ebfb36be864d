"""Shares rows among the ranks of `settings.process_group`, and keeps the ranks in step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .interface import TILE


def own_rows(count: int, group: Any, device: torch.device) -> Tensor:
    """This rank's rows. Tiles are dealt out in turn, so neighbouring ones, which cost alike, go to different ranks."""
    rows = torch.arange(count, device=device)
    return rows[rows // TILE % dist.get_world_size(group) == dist.get_rank(group)]


def _fingerprint(tensor: Tensor) -> Tensor:
    bits = tensor.detach().contiguous().view(-1).view(torch.int32).long()
    return (bits * torch.arange(1, 2 * len(bits), 2, device=bits.device)).sum() + len(bits)


def require_agreement(group: Any, **tensors: Tensor | None) -> None:
    """Raises on every rank unless all hold the same `tensors`. Up to four are compared in a message of fixed size."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    prints = torch.stack([_fingerprint(tensor) for tensor in given.values()])
    prints = torch.nn.functional.pad(prints, (0, 4 - len(given)))
    extremes = torch.stack([prints, ~prints])
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    differs = (extremes[0] != ~extremes[1]).tolist()
    if any(differs):
        names = " and ".join(name for name, differing in zip(given, differs, strict=False) if differing)
        raise RuntimeError(
            f"The ranks of settings.process_group hold different {names or 'arguments'}. "
            "Every rank must make the same calls on the same data and parameters."
        )


def total(partial: Tensor, group: Any) -> Tensor:
    if group is not None:
        partial = partial.contiguous()
        dist.all_reduce(partial, group=group)
    return partial


def from_first_rank(numbers: Sequence[float], group: Any, device: torch.device) -> list[float]:
    """Ranks must take the same steps, also on machines that differ."""
    message = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.broadcast(message, group_src=0, group=group)
    return message.tolist()

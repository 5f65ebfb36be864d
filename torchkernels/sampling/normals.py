"""The standard normal numbers that draws are made of."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import settings


def shared(numbers: Tensor) -> Tensor:
    """The first rank's random numbers, under `settings.process_group`. Ranks need not be seeded alike."""
    if (group := settings.process_group.value()) is not None:
        numbers = numbers.clone(memory_format=torch.contiguous_format)
        torch.distributed.broadcast(numbers, group_src=0, group=group)
    return numbers


def white(variances: Tensor, normals: Tensor) -> Tensor:
    """Independent draws with these variances."""
    # The root has no derivative at 0.
    return (variances.double().where(variances != 0, 1).sqrt() * (variances != 0)).unsqueeze(-1) * normals


def reseeded(normals: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Normal numbers with these `sizes` of rows, where `normals` has too few. Each of its columns seeds one of theirs.

    A column of zeros still gives zeros, and its negative their negatives.
    """
    columns = normals.mT.flatten(0, -2)
    signs = columns.sum(-1, keepdim=True).sign()
    signs = signs.where(signs != 0, columns.any(-1, keepdim=True))
    found, generator = columns.new_empty(len(columns), sum(sizes)), torch.Generator(columns.device)
    for column, numbers in zip((columns * signs + 0).cpu().numpy(), found, strict=True):
        numbers.normal_(generator=generator.manual_seed(int.from_bytes(hashlib.sha256(column.tobytes()).digest()[:7])))
    return (found * signs).view(*normals.shape[:-2], normals.shape[-1], -1).mT.split(list(sizes), -2)

"""Indices and batch shapes, and their flattening to the one dimension that backends and solvers take."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Side = TypeVar("Side")


def common_shape(first: torch.Size, *others: torch.Size) -> torch.Size:
    """torch.broadcast_shapes, without its cost in the usual case."""
    shapes = {shape for shape in (first, *others) if shape}
    return torch.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop() if shapes else first


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensor.to, without its cost in the usual case."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def same_index(a: object, b: object) -> bool:
    return a is b or (isinstance(a, slice) and isinstance(b, slice) and a == b)


def side_indices(sides: Sequence[Side], rows: object, columns: object) -> list[tuple[Side, object]]:
    """The left and the right factor, each with its index. A symmetric block of a symmetric matrix has only the left."""
    return (
        [(sides[0], rows)]
        if len(sides) == 1 and same_index(rows, columns)
        else [(sides[0], rows), (sides[-1], columns)]
    )


def takes_all(indices: tuple[object, ...]) -> bool:
    return all(same_index(index, slice(None)) for index in indices)


def from_the_front(index: object, shape: torch.Size) -> tuple[object, ...]:
    """`index` without negative integers: LinearOperator reads a row of −1 as the empty slice −1:0."""
    parts = index if isinstance(index, tuple) else (index,)
    ellipsis = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    return tuple(
        range(shape[place if place < ellipsis else place - len(parts)])[part] if isinstance(part, int) else part
        for place, part in enumerate(parts)
    )


def point_slice(index: slice, size: int, tasks: int) -> slice | None:
    """The points whose `tasks` adjacent rows `index` selects, or None if it splits a point."""
    start, stop, step = index.indices(size)
    return None if step != 1 or start % tasks or stop % tasks else slice(start // tasks, stop // tasks)


def with_batch(tensor: Tensor, batch_shape: torch.Size, event_dims: int) -> Tensor:
    if tensor.shape[:-event_dims] == batch_shape:
        return tensor
    return tensor.expand(*batch_shape, *tensor.shape[-event_dims:])


def as_columns(vectors: Tensor, batch_shape: torch.Size) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`vectors` as (matrices, rows, columns) for matrices of `batch_shape`, and the function that undoes it.

    Batch dimensions along which the matrices repeat become further columns, so that each matrix is visited once.
    """
    full = common_shape(batch_shape, vectors.shape[:-2])
    count, (rows, columns) = math.prod(batch_shape), vectors.shape[-2:]
    vectors = with_batch(vectors, full, 2)
    if math.prod(full) == count:
        return vectors.reshape(count, rows, columns), lambda result: result.reshape(*full, *result.shape[1:])
    own = (1,) * (len(full) - len(batch_shape)) + tuple(batch_shape)
    repeated = [dim for dim, size in enumerate(own) if size != full[dim]]
    places = list(range(-len(repeated) - 1, -1))
    moved = vectors.movedim(repeated, places)
    before, after = moved.shape[: places[0] - 1], moved.shape[places[0] :]
    return (
        moved.reshape(count, rows, math.prod(after)),
        lambda result: result.reshape(*before, result.shape[1], *after).movedim(places, repeated),
    )

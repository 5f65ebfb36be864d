"""What every backend supplies, and the data that it is given. Tensors here have exactly one batch dimension."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..formula.terms import Formula
from ..private import is_efficient_zero
from .elementwise import indices_on

TILE = 64
"""Points per tile: the unit in which work is sorted, skipped and shared."""


class Runs(NamedTuple):
    """The columns to visit. Group g covers each [start, stop) in `bounds[offsets[g]:offsets[g + 1]]`.

    A group is a tile of rows when tiles are skipped, and otherwise one of the parts into which the columns are split.
    """

    offsets: Tensor
    bounds: Tensor


class LowRank(NamedTuple):
    """The matrix left @ rightᵀ."""

    left: Tensor
    right: Tensor

    def to(self, dtype: torch.dtype) -> "LowRank":
        return LowRank(self.left.to(dtype), self.right.to(dtype))

    def tensors(self) -> tuple[Tensor, ...]:
        return self

    def transposed(self) -> "LowRank":
        return LowRank(self.right, self.left)

    def plus_transpose(self) -> "LowRank":
        return LowRank(torch.cat([self.left, self.right], -1), torch.cat([self.right, self.left], -1))


class Stored(NamedTuple):
    """A dense matrix, plus its transpose if `symmetrised`."""

    matrix: Tensor
    symmetrised: bool = False

    def to(self, dtype: torch.dtype) -> "Stored":
        return Stored(self.matrix.to(dtype), self.symmetrised)

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.matrix,)

    def transposed(self) -> "Stored":
        return Stored(self.matrix.mT, self.symmetrised)

    def plus_transpose(self) -> "Stored":
        return Stored(self.matrix, symmetrised=True)


Cotangent = LowRank | Stored


@dataclass(eq=False)
class Tiles:
    """The matrices k(rows, columns), shaped (batch, n, m)."""

    formula: Formula
    parameters: Tensor
    rows: Tensor
    columns: Tensor
    runs: Runs | None = None
    """The columns that matter to each tile of rows, or None for all."""
    skips_tiles: ClassVar[bool] = True

    def __post_init__(self) -> None:
        """Checks the tensors, where that is left to the backend."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), self.rows.shape[1], self.columns.shape[1]

    @property
    def transposed(self) -> Self:
        """Of tiles that skip nothing."""
        return self if self.rows is self.columns and self.formula.symmetric else self._swapped

    @cached_property
    def _swapped(self) -> Self:
        return replace(self, formula=self.formula.transposed, rows=self.columns, columns=self.rows)

    def matmul(self, rhs: Tensor) -> Tensor:
        raise NotImplementedError

    def dense(self) -> Tensor:
        raise NotImplementedError

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> tuple[Tensor, Tensor | None]:
        """The gradient of Σ cotangent ∘ K in the parameters and, if asked for, in the rows."""
        raise NotImplementedError


class CompiledTiles(Tiles):
    """Tile loops that keep rows along the hardware's lanes, and so read and write dense matrices transposed."""

    def __post_init__(self) -> None:
        like, (batch, n, m), axes = self.parameters, self.shape, self.formula.num_axes
        if like.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"Kernel matrices are float32 or float64, not {like.dtype}.")
        symmetric = self.rows is self.columns
        self.parameters = operand("parameter vector", like, (batch, self.formula.num_parameters), like).contiguous()
        self.rows = operand("first input", self.rows, (batch, n, axes), like).contiguous()
        self.columns = (
            self.rows if symmetric else operand("second input", self.columns, (batch, m, axes), like).contiguous()
        )

    def matmul(self, rhs: Tensor) -> Tensor:
        batch, _, m = self.shape
        return self._product(operand("right-hand side", rhs, (batch, m, rhs.shape[-1]), self.rows))

    def _checked(self, cotangent: Cotangent) -> Cotangent:
        batch, n, m = self.shape
        if isinstance(cotangent, Stored):
            shape = (batch, n, n if cotangent.symmetrised else m)
            return cotangent._replace(matrix=operand("cotangent", cotangent.matrix, shape, self.rows))
        shapes = [(batch, size, cotangent.left.shape[-1]) for size in (n, m)]
        return LowRank(*[operand("cotangent", *pair, self.rows) for pair in zip(cotangent, shapes, strict=True)])

    def _product(self, rhs: Tensor) -> Tensor:
        raise NotImplementedError

    def _transposed_dense(self) -> Tensor:
        raise NotImplementedError

    def _row_gradients(self, cotangent: Cotangent, wants_rows: bool) -> Tensor:
        """Each row's share of the gradient, shaped (batch, n, learnable parameters [+ axes])."""
        raise NotImplementedError

    def dense(self) -> Tensor:
        _, n, m = self.shape
        if m < min(n, TILE // 4):
            return self._transposed_dense().mT.contiguous()
        return self.transposed._transposed_dense()

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> tuple[Tensor, Tensor | None]:
        if not (wants_rows or self.formula.learnable):
            return torch.zeros_like(self.parameters), None
        by_rows = isinstance(cotangent, Stored) and cotangent.matrix.stride(1) > cotangent.matrix.stride(2)
        if by_rows and not wants_rows and self.shape[2] >= TILE:
            return self.transposed.gradient(cotangent.transposed(), wants_rows)
        sums, learnable = self._row_gradients(self._checked(cotangent), wants_rows), self.formula.learnable
        parameter_slopes = sums[..., : len(learnable)].sum(1)
        if len(learnable) < self.formula.num_parameters:
            index = indices_on(learnable, sums.device)
            parameter_slopes = torch.zeros_like(self.parameters).index_copy_(1, index, parameter_slopes)
        return parameter_slopes, sums[..., len(learnable) :] if wants_rows else None

    def schedule(self, wanted_splits: int) -> tuple[Runs, int]:
        """The columns to visit, and into how many parts they are split to give parallel work."""
        if self.runs is not None:
            return self.runs, 1
        return _even_runs(self.shape[2], wanted_splits, self.rows.device)


@lru_cache(maxsize=64)
def _even_runs(size: int, wanted_splits: int, device: torch.device) -> tuple[Runs, int]:
    step = 2 * TILE * ceil_div(size, 2 * TILE * wanted_splits)
    bounds = [(start, min(start + step, size)) for start in range(0, size, step)]
    return Runs(*(torch.tensor(values, device=device) for values in (range(len(bounds) + 1), bounds))), len(bounds)


def operand(name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """`tensor` as plain memory of this `shape`, and of the dtype and device of `like`. Compiled code checks nothing."""
    if tensor.shape != shape or (tensor.dtype, tensor.device, tensor.layout) != (
        like.dtype,
        like.device,
        torch.strided,
    ):
        raise RuntimeError(
            f"The {name} should be dense {like.dtype} of shape {tuple(shape)} on {like.device}, "
            f"not {tensor.layout} {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
    # Autograd hands out zeros that have no memory, and negatives that are only flagged as such.
    tensor = like.new_zeros(shape) if is_efficient_zero(tensor) else tensor.resolve_neg()
    reach = tensor.storage_offset() + sum((size - 1) * step for size, step in zip(shape, tensor.stride(), strict=True))
    if tensor.numel() and (not tensor.data_ptr() or tensor.untyped_storage().nbytes() <= reach * tensor.itemsize):
        raise RuntimeError(f"The {name} has no memory of its own to read: it is a {type(tensor).__name__}.")
    return tensor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)

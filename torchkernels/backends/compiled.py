"""What the compiled backends share: checked operands, the schedule, and blocked torch when a compiler fails."""

import warnings
from collections.abc import Callable
from copy import copy
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import settings
from ..private import is_efficient_zero
from . import halves
from .blocked import BlockedTiles
from .elementwise import indices_on
from .interface import TILE, Cotangent, Gradient, LowRank, Runs, Stored, Tiles, ceil_div

_warned: set[str] = set()


class CompilerFailure(Exception):
    """Tile loops could not be compiled or launched. Its text is the cause."""

    @classmethod
    def of(cls, cause: BaseException) -> "CompilerFailure":
        return cls(f"{type(cause).__name__}: {' '.join(str(cause).split())[-300:].rstrip('.')}")


def warn_once(backend: str, slower: str, cause: object) -> None:
    if backend not in _warned:
        _warned.add(backend)
        warnings.warn(f"Using {slower}, which is slower, as the {backend} backend failed: {cause}.", stacklevel=2)


def give_way(backend: str, cause: object) -> None:
    """Lets blocked torch take over, unless the user named the backend."""
    if settings.backend.value() == backend:
        raise RuntimeError(f"The {backend} backend cannot run: {cause}.")
    warn_once(backend, "blocked torch", cause)


class CompiledTiles(Tiles):
    """Tile loops that keep rows along the hardware's lanes, and so read and write dense matrices transposed."""

    name: ClassVar[str]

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
        rhs = operand("right-hand side", rhs, (batch, m, rhs.shape[-1]), self.rows)
        return self._or_blocked(self._product, BlockedTiles.matmul, rhs)

    def dense(self) -> Tensor:
        return self._or_blocked(self._dense, BlockedTiles.dense)

    def gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        return self._or_blocked(self._gradient, BlockedTiles.gradient, self._checked(cotangent), wants_rows)

    def tangents(self, rhs: Tensor) -> Tensor:
        return self._or_blocked(self._tangents, BlockedTiles.tangents, rhs)

    def _or_blocked(self, compiled: Callable[..., Any], blocked: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except CompilerFailure as failure:
            give_way(self.name, failure)
        return blocked(BlockedTiles(self.formula, self.parameters, self.rows, self.columns, self.runs), *arguments)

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

    def _dense(self) -> Tensor:
        _, n, m = self.shape
        if m < min(n, TILE // 4):
            return self._transposed_dense().mT.contiguous()
        return self.transposed._transposed_dense()

    def _gradient(self, cotangent: Cotangent, wants_rows: bool) -> Gradient:
        if not (wants_rows or self.formula.learnable):
            return torch.zeros_like(self.parameters), None
        if self.runs is None and halves.pays(self, cotangent, wants_rows):
            return halves.gradient(self._gradient_over, cotangent), None
        by_rows = isinstance(cotangent, Stored) and cotangent.matrix.stride(1) > cotangent.matrix.stride(2)
        if by_rows and not wants_rows and self.shape[2] >= TILE:
            return self.transposed._gradient(cotangent.transposed(), wants_rows)
        sums, count = self._row_gradients(cotangent, wants_rows), len(self.formula.learnable)
        return self._in_all_parameters(sums[..., :count].sum(1)), sums[..., count:] if wants_rows else None

    def _gradient_over(self, runs: Runs, cotangent: LowRank) -> Tensor:
        part = copy(self)  # It shares the operands that have been prepared.
        part.runs = runs
        return part._gradient(cotangent, False)[0]

    def _tangents(self, rhs: Tensor) -> Tensor:
        ones = rhs.new_ones(*self.shape[:2], 1)
        sums = (
            self._row_gradients(self._checked(LowRank(ones, rhs)), False) if self.formula.learnable else ones[..., :0]
        )
        return self._in_all_parameters(sums)

    def _in_all_parameters(self, slopes: Tensor) -> Tensor:
        """From those in the learnable parameters."""
        learnable, count = self.formula.learnable, self.formula.num_parameters
        if len(learnable) == count:
            return slopes
        return slopes.new_zeros(*slopes.shape[:-1], count).index_copy_(-1, indices_on(learnable, slopes.device), slopes)

    def schedule(self, wanted_splits: int) -> tuple[Runs, int]:
        """The columns to visit, and into how many parts they are split to give parallel work."""
        if self.runs is not None:
            return self.runs, 1
        return _even_runs(self.shape[2], wanted_splits, self.rows.device)

    def loop_arguments(self, wanted_splits: int) -> dict[str, Any]:
        """What every tile loop reads besides the points, by the names that the generators use."""
        (_, n, m), (runs, splits) = self.shape, self.schedule(wanted_splits)
        sizes = {"n": n, "m": m, "splits": splits, "sparse": int(self.runs is not None)}
        return {"parameters": self.parameters, "offsets": runs.offsets, "bounds": runs.bounds, **sizes}


def stored_arguments(cotangent: Stored) -> dict[str, Any]:
    strides = zip(("batch_stride", "row_stride", "column_stride"), cotangent.matrix.stride(), strict=True)
    return {"left": cotangent.matrix, **dict(strides)}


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

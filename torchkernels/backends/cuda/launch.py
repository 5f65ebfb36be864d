"""Prepares operands for the Triton tile loops, and chooses their shapes."""

import contextlib
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formula.terms import Term
from ..interface import TILE, Cotangent, LowRank, Stored, Tiles, ceil_div
from . import operands
from .jit import kernel, with_working_cache
from .operands import PADDING, Distances, Factors, pad_rows, padded
from .source import SIZES, Lifted, Variant, moment_width

MIN_LIFTED_AXES = 5
MIN_LIFTED_WORK = 2**31
"""Under this many pairs times axes, differences take less time than preparing the tensor cores' operands."""
_MIN_DENSE_LIFTED_AXES = 17  # With fewer, writing the matrix is the bottleneck.
_MAX_CANCELLATION = {torch.float32: 100, torch.float64: 1e4}
_PROGRAMS_PER_PROCESSOR = 16


class _LiftedTerm(NamedTuple):
    factors: Factors
    distances: Distances | None
    x: Tensor
    y: Tensor
    """The points, in the coordinates in which gradients are summed."""


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _block_shape(
    task: str, dtype: torch.dtype, n: int, width: int, lifted: bool, sparse: bool
) -> tuple[int, int, dict[str, int]]:
    """Rows, columns and launch options, as measured on an H100."""
    if n <= 16:
        return 16, 64, {"num_warps": 2}
    if dtype == torch.float64:
        return 64, 32, {"num_warps": 4}
    return 64, 64, {"num_warps": 4}


class TritonTiles(Tiles):
    def matmul(self, rhs: Tensor) -> Tensor:
        batch, n, m = self.shape
        columns = rhs.shape[-1]
        width = (
            1
            if columns == 1
            else min(128 if rhs.dtype == torch.float32 else 64, max(16, 1 << (columns - 1).bit_length()))
        )
        # With many axes, adding to memory costs less than computing the distances again for each block of columns.
        looped = columns > width and self.formula.num_axes > 128
        with self._on_device():
            if width == 1:
                arguments = {"right": pad(rhs[..., 0], (0, padded(m) - m)).contiguous()}
            else:
                arguments = dict(zip(("right", "largest"), operands.pack(rhs, width), strict=True))
            variant = self._variant("matmul", width=width, looped_width=looped)
            blocks = 1 if looped else ceil_div(columns, width)
            splits = self._splits(variant, blocks)
            out = (rhs.new_zeros if looped else rhs.new_empty)(batch, self.schedule(splits)[1], n, columns)
            self._run(variant, splits, blocks, out=out, width=columns, **arguments)
        return out.sum(1) if out.shape[1] > 1 else out.squeeze(1)

    def dense(self) -> Tensor:
        out = self.rows.new_empty(self.shape)
        with self._on_device():
            self._run(self._variant("dense"), ceil_div(self.shape[2], 4 * TILE), out=out)
        return out

    def gradient(self, cotangent: Cotangent, in_rows: bool) -> tuple[Tensor, Tensor | None]:
        with self._on_device():
            return self._gradient(cotangent, in_rows, moments=True) or self._gradient(cotangent, in_rows, moments=False)

    def _on_device(self) -> Any:
        return torch.cuda.device(self.rows.device) if self.rows.is_cuda else contextlib.nullcontext()

    def _gradient(self, cotangent: Cotangent, in_rows: bool, moments: bool) -> Any:
        """None if summing through moments cancelled too many digits."""
        batch, n, m = self.shape
        arguments: dict[str, Any]
        if isinstance(cotangent, LowRank):
            left, right, chunks = operands.inner_products(*cotangent)
            right[:, m:] = 0
            variant = self._variant("low_rank_gradient", moments, in_rows=in_rows, cotangent_chunks=chunks)
            arguments = {"left": left, "right": right, "depth": left.shape[-1] // 16}
        else:
            task = "symmetrised_gradient" if cotangent.symmetrised else "stored_gradient"
            variant = self._variant(task, moments, in_rows=in_rows)
            arguments = dict(
                zip(("batch_stride", "row_stride", "column_stride"), cotangent.matrix.stride(), strict=True)
            )
            arguments["left"] = cotangent.matrix
        summed = [lifted for lifted in variant.lifted if lifted.moments]
        for lifted in summed:
            y = self._lifted(lifted.term).y
            powers = torch.cat([y, y.square()], -1) if self.formula.terms[lifted.term].distance else y
            packed = operands.pack(powers.to(self.rows.dtype), moment_width(lifted.moments))
            arguments |= {f"moments{lifted.term}": packed.blocks, f"largest{lifted.term}": packed.largest}

        sizes = [variant.num_direct_sums, *(1 + lifted.moments for lifted in summed)]
        splits = self._splits(variant, 1)
        out = self.rows.new_zeros(batch, self.schedule(splits)[1], sum(sizes), n)
        self._run(variant, splits, out=out, num_sums=sum(sizes), **arguments)
        sums, *all_moments = (out.sum(1) if out.shape[1] > 1 else out.squeeze(1)).mT.split(sizes, -1)
        for lifted, term_moments in zip(summed, all_moments, strict=True):
            if not self._add_moments(sums, self.formula.terms[lifted.term], self._lifted(lifted.term).x, term_moments):
                return None
        return self.split_gradient(sums)

    def _add_moments(self, sums: Tensor, term: Term, x: Tensor, moments: Tensor) -> bool:
        """Adds a term's gradient, from Σⱼ adjointᵢⱼ · (1, yⱼ, yⱼ²). Says whether enough digits were left."""
        learnable, weight = self.formula.learnable, self._weight(term)
        zeroth, first, second = moments[..., :1], moments[..., 1 : 1 + term.size], moments[..., 1 + term.size :]
        if term.distance:
            offsets = x * zeroth - first
            spreads = x * (offsets - first) + second
            norms = (
                torch.linalg.vector_norm(part, dim=(1, 2))
                for part in (x.square() * zeroth.abs() + second.abs(), spreads)
            )
            if ((next(norms) > _MAX_CANCELLATION[sums.dtype] * next(norms)) | (weight == 0).any(-1)[:, 0]).any():
                return False
            in_weight, in_point = 2 / weight * spreads, 2 * weight * offsets
        else:
            in_weight, in_point = x * first, weight * first
        sums.narrow(-1, learnable.index(term.weight), term.size).add_(in_weight)
        if sums.shape[-1] > len(learnable):
            sums.narrow(-1, len(learnable) + term.axis, term.size).add_(in_point)
        return True

    def _weight(self, term: Term) -> Tensor:
        return self.parameters[:, None, term.weight : term.weight + term.size]

    @cached_property
    def _points(self) -> tuple[Tensor, Tensor]:
        columns = pad_rows(self.columns).mT.contiguous()
        return columns if self.rows is self.columns else pad_rows(self.rows).mT.contiguous(), columns

    @cached_property
    def _lifted_terms(self) -> dict[int, Any]:
        return {}

    def _lifted(self, index: int) -> Any:
        """A `_LiftedTerm`, or None where its points are not finite."""
        if index not in self._lifted_terms:
            term = self.formula.terms[index]
            y = self.columns.narrow(-1, term.axis, term.size)
            x = y if self.rows is self.columns else self.rows.narrow(-1, term.axis, term.size)
            if term.is_dot:
                self._lifted_terms[index] = _LiftedTerm(operands.inner_products(x * self._weight(term), y), None, x, y)
            else:
                x, y = operands.centred(x, y, self._weight(term))
                distances = operands.squared_distances(x, y, self.rows.dtype)
                self._lifted_terms[index] = distances and _LiftedTerm(distances.factors, distances, x, y)
        return self._lifted_terms[index]

    def _variant(self, task: Any, moments: bool = False, **options: Any) -> Variant:
        batch, n, m = self.shape
        lifted = []
        summed = {through.term for through in self.formula.gradient.through_terms} if moments else ()
        for index, term in enumerate(self.formula.terms):
            wide = term.size >= (_MIN_DENSE_LIFTED_AXES if task == "dense" else MIN_LIFTED_AXES)
            worthwhile = wide and batch * n * m * term.size >= MIN_LIFTED_WORK and (term.is_euclidean or term.is_dot)
            found = self._lifted(index) if worthwhile else None
            if found:
                relaxed = task == "matmul" and self.formula.smooth
                guarded = term.distance and (found.distances.needs_cuts or not relaxed)
                columns = (term in summed) * term.size * (1 + term.distance)
                lifted.append(Lifted(index, found.factors.chunks, found.factors.left.shape[-1], guarded, columns))
        rows, columns, _ = self._shape_for(task, options.get("width", 0), bool(lifted))
        return Variant(self.formula, task, self.rows.dtype, rows, columns, tuple(lifted), **options)

    def _shape_for(self, task: str, width: int, lifted: bool) -> tuple[int, int, dict[str, int]]:
        return _block_shape(task, self.rows.dtype, self.shape[1], width, lifted, self.runs is not None)

    def _splits(self, variant: Variant, blocks: int) -> int:
        batch, n, m = self.shape
        programs = batch * blocks * ceil_div(n, variant.block_rows)
        return max(1, min(ceil_div(_PROGRAMS_PER_PROCESSOR * _processors(self.rows.device), programs), m // (4 * TILE)))

    def _run(self, variant: Variant, wanted_splits: int, blocks: int = 1, **given: Any) -> None:
        batch, n, m = self.shape
        runs, splits = self.schedule(wanted_splits)
        given |= runs._asdict() | dict(zip(("rows", "columns"), self._points, strict=True))
        given |= {
            "parameters": self.parameters.contiguous(),
            "n": n,
            "m": m,
            "splits": splits,
            "sparse": int(self.runs is not None),
        }
        for index in (lifted.term for lifted in variant.lifted):
            factors, distances, *_ = self._lifted(index)
            given |= {f"left{index}": factors.left, f"right{index}": factors.right}
            if distances:
                given |= {f"unit{index}": distances.unit, f"cuts{index}": distances.cuts}
        arguments = [given.get(name) for name in variant.pointers()] + [given.get(name, 0) for name in SIZES]
        launch = kernel(variant)[(batch * splits * blocks * ceil_div(n, variant.block_rows),)]
        options = self._shape_for(variant.task, variant.width, bool(variant.lifted))[2]
        with_working_cache(lambda: launch(*arguments, padded(n) // PADDING, padded(m) // PADDING, **options))

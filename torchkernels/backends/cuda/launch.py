"""Prepares operands for the Triton tile loops, and runs them by the first plan that works."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ... import hardware
from ...formula.graph import factors
from ...formula.slopes import envelopes
from .. import ranges
from ..compiled import CompiledTiles, CompilerFailure, stored_arguments, warn_once
from ..interface import TILE, Cotangent, LowRank, ceil_div
from ..variant import Task
from . import operands
from .jit import DoesNotFit, argument_names, launch, require_viable
from .operands import pad_rows, padded
from .plans import MIRRORED_SHAPE, Plan, least_shared_memory, mirrored_shape, plans, tile_shape, with_resident_rows
from .terms import TermOperands
from .variant import FRACTION_UNIT, PADDING, GPUVariant, TensorCoreTerm

MIN_TENSOR_CORE_AXES = 5
"""Under this many axes, tensor cores serve only products with several columns that need no guard."""
MIN_TENSOR_CORE_WORK = 2**31
"""Under this many pairs times axes, differences take less time than preparing the tensor cores' operands."""
_MIN_DENSE_TENSOR_CORE_AXES = 17  # With fewer, writing the matrix is the bottleneck.
MIN_MIRRORED_POINTS = 16384
_FIXED_POINT_UNIT = 2.0**-60  # Of the largest sum. It leaves int64 three bits to spare.
_MIN_LOOPED_AXES = 128
_WARPS_PER_PROCESSOR = 256
_MAX_SUMMED_TILES = 4096
_MAX_PARTIAL_SUMS = 2**25


class TritonTiles(CompiledTiles):
    name = "triton"

    @cached_property
    def _gpu(self) -> hardware.GPU:
        return hardware.gpu(self.rows.device)

    def _planned(self, attempt: Callable[[Plan], Tensor]) -> Tensor:
        """By the first plan that fits the device and compiles."""
        *ambitious, last = plans(self._gpu, self.rows.dtype)
        with torch.cuda.device_of(self.rows), torch.autocast(self.rows.device.type, enabled=False):
            for plan in ambitious:
                try:
                    return attempt(plan)
                except DoesNotFit:
                    continue
                except CompilerFailure as failure:
                    # Smaller tiles would meet the same fault, and each takes seconds to compile.
                    cause = str(failure)
                result = attempt(last)
                warn_once(self.name, "tile loops without tensor cores", cause)
                return result
            return attempt(last)

    def _product(self, rhs: Tensor) -> Tensor:
        return self._planned(partial(self._times_vector if rhs.shape[-1] == 1 else self._times_matrix, rhs))

    def _times_matrix(self, rhs: Tensor, plan: Plan) -> Tensor:
        columns = rhs.shape[-1]
        width = plan.width(columns, rhs.dtype)
        # With many axes, adding to memory costs less than computing the distances again for each block of columns.
        looped = plan.uses_dot and columns > width and self.formula.num_axes > _MIN_LOOPED_AXES
        # In a sum, parts of either sign may cancel at zero distance.
        falls = self.formula.decays and self.formula.falling == (factors(self.formula.profile)[1],)
        peaks = falls and self.rows is self.columns and plan.uses_dot and rhs.dtype == torch.float32
        variant = self._variant(plan, "matmul", width=width, looped_width=looped, peaks_on_diagonal=peaks)
        if plan.uses_dot:
            arguments = dict(zip(("right", "largest"), operands.pack(rhs, width), strict=True))
        else:
            arguments = {"right": operands.by_column(rhs, width)}
        blocks = 1 if looped else ceil_div(columns, width)
        return self._row_sums(variant, (self.shape[1], columns), blocks, width=columns, **arguments)

    def _times_vector(self, rhs: Tensor, plan: Plan) -> Tensor:
        n, variant, right = self.shape[1], self._variant(plan, "matmul", width=1), operands.by_column(rhs)[:, 0]
        symmetric = self.rows is self.columns and self.formula.decays and self.runs is None and plan == Plan()
        if not (symmetric and variant.shape.rows_last and n >= MIN_MIRRORED_POINTS) or self._unit_peaks is None:
            return self._row_sums(variant, (n, 1), right=right, width=1)
        # The columns' sums are in fixed point. None of them can exceed k(0) · Σ|right|.
        norms, wide = torch.linalg.vector_norm(right, 1, 1, True, dtype=torch.float64), rhs.dtype == torch.float64
        mirror = right.new_zeros(len(right), 1 + wide, right.shape[1], dtype=torch.int64)
        variant = replace(variant, mirrored=True, shape=mirrored_shape(variant))
        arguments = {"left": right / norms, "right": right, "units": self._unit_peaks, "mirror": mirror}
        upper = self._row_sums(variant, (n, 1), width=1, **arguments)
        sums = mirror[:, 0].double().add_(mirror[:, 1], alpha=FRACTION_UNIT) if wide else mirror[:, 0]
        return upper.add_((sums * self._unit_peaks[:, None] * norms)[:, :n, None])

    @cached_property
    def _unit_peaks(self) -> Tensor | None:
        """2⁻⁶⁰ of the largest |k|, or NaN if a point is not finite. None if float32 cannot scale a tile that far."""
        # So few numbers are quicker on the host.
        parameters, profile = self.parameters.cpu().double(), self.formula.profile
        zero = parameters.new_zeros(self.formula.num_axes, 1)
        envelope = envelopes(self.formula, "product")._replace(roots=(profile, factors(profile)[1]))
        peaks, in_tiles = torch.cat(
            [ranges.largest(envelope, own, (zero, zero), (zero, zero)) for own in parameters], 1
        )
        if not in_tiles.min() > _FIXED_POINT_UNIT:
            return None
        return (peaks * _FIXED_POINT_UNIT).to(self.rows.device) + (self.rows * 0).sum((1, 2))

    def _transposed_dense(self) -> Tensor:
        batch, n, m = self.shape
        out = self.rows.new_empty(batch, m, n)

        def attempt(plan: Plan) -> Tensor:
            variant = self._variant(plan, "dense")
            self._run(variant, max(self._splits(variant, 1, m), ceil_div(m, 4 * TILE)), out=out)
            return out

        return self._planned(attempt)

    def _row_gradients(self, cotangent: Cotangent, wants_rows: bool) -> Tensor:
        def attempt(plan: Plan) -> Tensor:
            sums = self._sums(plan, cotangent, wants_rows, moments=True)
            return self._sums(plan, cotangent, wants_rows, moments=False) if sums is None else sums

        return self._planned(attempt)

    def _row_sums(self, variant: GPUVariant, shape: tuple[int, int], blocks: int = 1, **arguments: Any) -> Tensor:
        splits = self._splits(variant, blocks, _MAX_PARTIAL_SUMS // (self.shape[0] * shape[0] * shape[1]))
        overwritten = variant.task == "matmul" and not variant.looped_width
        out = (self.rows.new_empty if overwritten else self.rows.new_zeros)(
            self.shape[0], self.schedule(splits)[1], *shape
        )
        self._run(variant, splits, blocks, out=out, **arguments)
        return out.sum(1) if out.shape[1] > 1 else out.squeeze(1)

    def _sums(self, plan: Plan, cotangent: Cotangent, wants_rows: bool, moments: bool) -> Any:
        """None if summing through moments cancelled too many digits."""
        _, n, m = self.shape
        arguments: dict[str, Any]
        if isinstance(cotangent, LowRank) and not plan.uses_dot:
            variant = self._variant(plan, "low_rank_gradient", wants_rows=wants_rows)
            left, right = map(operands.by_column, cotangent)
            arguments = {"left": left, "right": right, "width": left.shape[1]}
        elif isinstance(cotangent, LowRank):
            left, right, units, parts, depth = operands.inner_products(*cotangent)
            right[:, m:] = 0
            variant = self._variant(plan, "low_rank_gradient", moments, wants_rows=wants_rows, cotangent_sums=parts)
            arguments = {"left": left, "right": right, "units": units, "depth": depth // 16, "used": depth}
        else:
            variant = self._variant(
                plan, "stored_gradient", moments, wants_rows=wants_rows, symmetrised=cotangent.symmetrised
            )
            arguments = stored_arguments(cotangent)
        summed = {core.term: self._term(core.term) for core in variant.on_tensor_cores if core.moments}
        for index, term in summed.items():
            arguments |= {f"moments{index}": term.powers.blocks, f"largest{index}": term.powers.largest}

        sizes = [variant.num_sums, *(1 + term.num_powers for term in summed.values())]
        found = self._row_sums(variant, (sum(sizes), n), num_sums=sum(sizes), **arguments)
        sums, *all_moments = found.mT.split(sizes, -1)
        kept_digits = all(term.add_gradient(sums, own) for term, own in zip(summed.values(), all_moments, strict=True))
        return sums if kept_digits else None

    @cached_property
    def _points(self) -> tuple[Tensor, Tensor]:
        columns = pad_rows(self.columns).mT.contiguous()
        return columns if self.rows is self.columns else pad_rows(self.rows).mT.contiguous(), columns

    @cached_property
    def _terms(self) -> dict[int, TermOperands]:
        return {}

    def _term(self, index: int) -> TermOperands:
        if index not in self._terms:
            self._terms[index] = TermOperands(self.formula.terms[index], self)
        return self._terms[index]

    def _variant(self, plan: Plan, task: Task, moments: bool = False, **options: Any) -> GPUVariant:
        batch, n, m = self.shape
        chosen = []
        summed = {through.term for through in self.formula.gradient.passing(options["wants_rows"])} if moments else ()
        relaxed = task == "matmul" and self.formula.smooth
        fewest_axes = MIN_TENSOR_CORE_AXES if task in ("matmul", "low_rank_gradient") else _MIN_DENSE_TENSOR_CORE_AXES
        plain = relaxed and options["width"] > 1 and self.runs is None and len(self.formula.terms) == 1
        for index, term in enumerate(self.formula.terms if plan.terms_on_tensor_cores else ()):
            wide = term.size >= fewest_axes
            worthwhile = (wide or (plain and term.size > 1)) and batch * n * m * term.size >= MIN_TENSOR_CORE_WORK
            found = self._term(index) if worthwhile and (term.is_euclidean or term.is_dot) else None
            if not (found and found.factors):
                continue
            guarded = found.distances is not None and (found.distances.needs_cuts or not relaxed)
            if wide or not guarded:
                columns = (term in summed) * found.num_powers
                chosen.append(TensorCoreTerm(index, found.factors.sums, found.factors.left.shape[-1], guarded, columns))
        variant = GPUVariant(
            self.formula, task, self.rows.dtype, shape=MIRRORED_SHAPE, on_tensor_cores=tuple(chosen), **options
        )
        variant = replace(variant, shape=tile_shape(plan, variant, n, self.runs is not None))
        if plan == Plan() and len(chosen) == 1 and (distances := self._term(chosen[0].term).distances):
            variant = with_resident_rows(variant, distances.unrolled, self._gpu)
        if least_shared_memory(variant) > self._gpu.shared_memory:
            raise DoesNotFit("its operands exceed the shared memory")
        require_viable(self._gpu, variant)
        return variant

    def _splits(self, variant: GPUVariant, blocks: int, affordable: int) -> int:
        batch, n, m = self.shape
        warps = batch * blocks * ceil_div(n, variant.shape.rows) * variant.shape.warps
        wanted = ceil_div(_WARPS_PER_PROCESSOR * self._gpu.processors, warps)
        # Long sums are split as well, which limits their rounding.
        return max(ceil_div(m, _MAX_SUMMED_TILES * variant.shape.columns), min(wanted, m // (2 * TILE), affordable))

    def _run(self, variant: GPUVariant, wanted_splits: int, blocks: int = 1, **given: Any) -> None:
        batch, n, m = self.shape
        given |= self.loop_arguments(wanted_splits) | dict(zip(("rows", "columns"), self._points, strict=True))
        given |= {"n_padding": padded(n) // PADDING, "m_padding": padded(m) // PADDING}
        for core in variant.on_tensor_cores:
            given |= {f"{name}{core.term}": value for name, value in self._term(core.term).arguments.items()}
        programs = batch * given["splits"] * blocks * ceil_div(n, variant.shape.rows)
        launch(self._gpu, variant, programs, [given[name] for name in argument_names(variant)])

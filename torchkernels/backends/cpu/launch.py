"""Runs the CPU's tile loops on torch's number of threads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import memory
from ..compiled import CompiledTiles, stored_arguments
from ..interface import TILE, Cotangent, LowRank, ceil_div
from ..variant import Task
from .jit import compiled, register_shape
from .threads import run_together
from .variant import CPUVariant, Team

# Work is counted in pairs times (axes + right-hand columns + the profile's cost).
_PROFILE_COST = 16
_ROW_COST = 16  # In pairs: moving a row into the lanes and out, or leaving most of a register empty.
_WORK_PER_THREAD = 2**22  # Less does not repay waking a thread.
_WORK_PER_CALL = 2**31  # For each thread. Python gets control back this often, so that Ctrl-C is prompt.
_DENSE_COLUMNS = 4 * TILE
_TURNS_PER_THREAD = 16  # Threads take work in this many portions, which evens out skipped tiles.
_LINE = 64  # Bytes in a cache line, and in the widest vector.
_MIN_ITEMS = 256  # Enough to keep 64 threads evenly busy.


class NumbaTiles(CompiledTiles):
    name = "numba"

    def _product(self, rhs: Tensor) -> Tensor:
        return self._row_sums(self._variant("matmul"), rhs.shape[-1], right=rhs.contiguous(), width=rhs.shape[-1])

    def _row_gradients(self, cotangent: Cotangent, wants_rows: bool) -> Tensor:
        arguments: dict[str, Any]
        if isinstance(cotangent, LowRank):
            variant = self._variant("low_rank_gradient", wants_rows)
            left, right = (factor.contiguous() for factor in cotangent)
            arguments = {"left": left, "right": right, "width": left.shape[-1]}
        else:
            variant = self._variant("stored_gradient", wants_rows)
            arguments = stored_arguments(cotangent) | {"symmetrised": int(cotangent.symmetrised)}
        return self._row_sums(variant, variant.num_sums, **arguments)

    def _transposed_dense(self) -> Tensor:
        batch, n, m = self.shape
        out = memory.empty_on_cpu((batch, m, n), self.rows.dtype)
        self._run(self._variant("dense"), ceil_div(m, _DENSE_COLUMNS), out=out)
        return out

    def _variant(self, task: Task, wants_rows: bool = False) -> CPUVariant:
        dtype, n = self.rows.dtype, self.shape[1]
        register_bytes, registers = register_shape()
        register_lanes = register_bytes // dtype.itemsize
        lanes = 4 if n <= 4 else register_lanes if n <= 32 else register_lanes * registers
        return CPUVariant(self.formula, task, dtype, wants_rows, lanes=lanes, register_lanes=register_lanes)

    def _row_sums(self, variant: CPUVariant, count: int, **arguments: Any) -> Tensor:
        batch, n, m = self.shape
        # Independent of the number of threads, so that results are too.
        wanted = max(1, min(_MIN_ITEMS // (batch * ceil_div(n, variant.lanes)), m // (32 * TILE)))
        splits = self.schedule(wanted)[1]
        out = torch.empty(batch, splits, n, count, dtype=variant.dtype, device="cpu")
        self._run(variant, wanted, out=out, **arguments)
        return out.sum(1) if splits > 1 else out.squeeze(1)

    def _run(self, variant: CPUVariant, wanted_splits: int, **given: Any) -> None:
        batch, n, m = self.shape
        given |= self.loop_arguments(wanted_splits) | {"rows": self.rows, "columns": self.columns}
        values = [given[name] for name in variant.arguments]
        arguments = np.array([value.data_ptr() if torch.is_tensor(value) else value for value in values], np.int64)
        function, width = compiled(variant), given.get("width", 0)

        items = batch * given["splits"] * ceil_div(n, variant.lanes)
        visited = int(m * self.density)
        work = batch * max(n, _ROW_COST) * (visited + _ROW_COST) * (self.formula.num_axes + width + _PROFILE_COST)
        threads = max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD, items))
        per_call = ceil_div(items, max(1, work // (_WORK_PER_CALL * threads)))
        scratch_bytes = ceil_div(variant.scratch_vectors(width) * variant.lanes * variant.dtype.itemsize, _LINE) * _LINE
        scratch = np.empty(threads * scratch_bytes + _LINE, np.uint8)
        addresses = arguments.ctypes.data, ceil_div(scratch.ctypes.data, _LINE) * _LINE
        for first in range(0, items, per_call):
            last = min(first + per_call, items)
            step = ceil_div(last - first, _TURNS_PER_THREAD * threads)
            team = np.array(Team(*addresses, scratch_bytes, threads, 0, first, last, step), np.int64)
            run_together(function, team.ctypes.data, threads)

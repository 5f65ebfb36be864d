"""Writes the Triton source of a tile loop.

One program owns a block of rows and visits its runs of columns. It alone writes its part of the output, in a fixed
order, so results never vary from run to run.
"""

import re

import torch

from ...formula.graph import Expr, factors, quantity
from ...formula.strides import axis_sums
from ...formula.terms import ADJOINT, TermGradient
from ..interface import TILE
from .tile import Tile
from .variant import FRACTION_UNIT, PADDING, GPUVariant, moment_width, right_depth

_POINTERS = ("parameters", "rows", "columns", "out", "left", "right", "largest", "units", "mirror", "offsets", "bounds")
_TERM_POINTERS = ("left", "right", "units", "cuts", "moments", "largest")
_SIZES = (
    "n",
    "m",
    "width",
    "num_sums",
    "splits",
    "sparse",
    "batch_stride",
    "row_stride",
    "column_stride",
    "depth",
    "used",
    "n_padding",
    "m_padding",
)


def write(variant: GPUVariant) -> str:
    return _Tasks(variant).source()


def signature(source: str) -> list[str]:
    return source.partition("def tiles(")[2].partition(")")[0].split(", ")


class _Tasks(Tile):
    """What becomes of the terms: a product, a dense matrix or a gradient."""

    def __init__(self, variant: GPUVariant) -> None:
        super().__init__(variant)
        self.row_sums: dict[int, str] = {}

    def source(self) -> str:
        variant, formula = self.variant, self.formula
        {"matmul": self.matmul, "dense": self.dense}.get(variant.task, self.gradient)()

        blocks = f"tl.cdiv(width, {variant.width})" if variant.width > 1 and not variant.looped_width else "1"
        opening = [
            "program = tl.program_id(0).to(tl.int64)",
            f"row_blocks = tl.cdiv(n, {variant.shape.rows})",
            f"first_row = (program % row_blocks).to(tl.int32) * {variant.shape.rows}",
            f"block = program // row_blocks % {blocks}",
            f"part = program // row_blocks // {blocks}",
            "batch = part // splits",
            f"lane = tl.arange(0, {variant.shape.columns})",
            f"i = first_row + tl.arange(0, {variant.shape.rows})",
            f"padded_n = n_padding.to(tl.int64) * {PADDING}",
            f"padded_m = m_padding.to(tl.int64) * {PADDING}",
            f"parameters += batch * {formula.num_parameters}",
            f"rows += batch * {formula.num_axes} * padded_n",
            f"columns += batch * {formula.num_axes} * padded_m",
        ]
        loop = [
            f"group = first_row // {TILE} * sparse + part % splits",
            "for run in range(tl.load(offsets + group), tl.load(offsets + group + 1)):",
            f"    start = tl.maximum(tl.load(bounds + 2 * run).to(tl.int32), {'first_row' if variant.mirrored else 0})",
            f"    for first in range(start, tl.load(bounds + 2 * run + 1).to(tl.int32), {variant.shape.columns}):",
            f"        first_column = tl.multiple_of(first, {variant.shape.columns})",
            "        j = first_column + lane",
            *[" " * 8 + line for line in self.body],
        ]
        body = opening + self.before + loop + self.after
        # Only what the code reads is an argument, so that the launcher can insist on each.
        used = set(re.findall(r"\w+", "\n".join(body)))
        numbers = [core.term for core in variant.on_tensor_cores]
        pointers = [*_POINTERS, *(f"{name}{number}" for number in numbers for name in _TERM_POINTERS)]
        pointers, sizes = (
            [name for name in names if name in used]
            for names in (pointers, [*_SIZES, *(f"used{number}" for number in numbers)])
        )
        return "\n".join(
            [
                f"@triton.jit(do_not_specialize={sizes}, do_not_specialize_on_alignment=['parameters', 'largest'])",
                f"def tiles({', '.join(pointers + sizes)}):",
                *["    " + line for line in body],
                "",
            ]
        )

    def as_tile(self, value: str, root: Expr) -> str:
        return self.let(f"{value} + tl.zeros({self.tile}, {self.float})") if root.uniform else value

    def dense(self) -> None:
        """Writes the transpose, in which the rows are contiguous."""
        (value,) = self.evaluate([self.formula.profile])
        inside = f"(i{self.per_row} < n) & (j{self.per_column} < m)"
        self.line(f"tl.store(out + (batch * m + j{self.per_column}) * n + i{self.per_row}, {value}, {inside})")

    def matmul(self) -> None:
        variant = self.variant
        uniform, varying = factors(self.formula.profile)
        tile = self.as_tile(self.evaluate([varying])[0], varying)
        with self.before_the_loop():
            (scale,) = self.evaluate([uniform])
            peak = None
            if variant.peaks_on_diagonal:
                zero = self.hoist(f"tl.full((), 0, {self.float})")
                (peak,) = self.evaluate([varying], dict.fromkeys(map(quantity, range(len(variant.terms))), zero))
        target = self.hoist("out + (part * n + i) * width")
        if variant.width > 1 and variant.shape.rows_last:
            first = f"(batch * tl.cdiv(width, {variant.width}) + block) * {variant.width}"
            for column in range(variant.width):
                total = self.variable(f"tl.zeros(({variant.shape.rows},), {self.float})")
                values = f"tl.load(right + ({first} + {column}) * padded_m + j){self.per_column}"
                self.line(f"{total} += tl.sum({tile} * {values}, {self.across})")
                place = f"block * {variant.width} + {column}"
                self.after.append(
                    f"tl.store({target} + {place}, {scale} * {total}, i < tl.where({place} < width, n, 0))"
                )
        elif variant.width == 1:
            total = self.variable(f"tl.zeros(({variant.shape.rows},), {self.float})")
            self.line(
                f"{total} += tl.sum({tile} * tl.load(right + batch * padded_m + j){self.per_column}, {self.across})"
            )
            self.after.append(f"tl.store({target}, {scale} * {total}, i < n)")
            if variant.mirrored:
                self.mirror(tile, scale)
        else:
            self.product(
                tile, "right", "largest", "width", variant.width, variant.looped_width, target, "1", scale, peak
            )

    def mirror(self, tile: str, scale: str) -> None:
        """Many programs add to one column's sum. In fixed point their order cannot change the result."""
        in_units = f"tl.load(left + batch * padded_m + i) * ({scale} / tl.load(units + batch))"
        own = self.hoist(f"({in_units}).to({self.float}){self.per_row}")
        sums = self.let(f"tl.sum({tile} * {own}, {1 - self.across})")
        words = [self.let(f"{sums}.to(tl.int64)")]
        if self.variant.dtype == torch.float64:
            words.append(f"(({sums} - {words[0]}.to(tl.float64)) * {1 / FRACTION_UNIT}).to(tl.int64)")
        beyond = f"j >= first_row + {self.variant.shape.rows}"
        for place, word in enumerate(words):
            target = f"mirror + (batch * {len(words)} + {place}) * padded_m + j"
            self.line(f"tl.atomic_add({target}, {word}, {beyond}, sem='relaxed')")

    def product(
        self,
        tile: str,
        operand: str,
        largest: str,
        columns: str,
        width: int,
        looped: bool,
        target: str,
        stride: str,
        scale: str,
        peak: str | None = None,
    ) -> None:
        """Adds scale · tile @ operand to the `columns` outputs of each row, which start at `target`.

        A `peak` that every row is known to reach saves the search for each tile's largest entries.
        """
        blocks, row_length = f"tl.cdiv({columns}, {width})", width * (1 if self.variant.dtype == torch.float64 else 2)

        def multiply(block: str) -> str:
            start = f"{operand} + ((batch * {blocks} + {block}) * padded_m + first_column) * {row_length}"
            return f"tile_product({tile}, {peak or f'tl.max(tl.abs({tile}), 1)[:, None]'}, {start}, {width})"

        def output(block: str, value: str) -> str:
            column = f"({block} * {width} + tl.arange(0, {width}))"
            scales = f"tl.load({largest} + batch * {columns} + {column}, {column} < {columns}, 1.0)"
            value = f"{scale} * unscaled({value}, {scales})"
            inside = f"(i[:, None] < n) & ({column}[None, :] < {columns})"
            return f"{target}[:, None] + {column}[None, :] * {stride}, {value}, {inside}"

        if looped:
            block = self.name()
            with self.block(f"for {block} in range({blocks}):"):
                self.line(f"tl.atomic_add({output(block, multiply(block))}, sem='relaxed')")
        else:
            total = self.variable(f"tl.zeros(({self.variant.shape.rows}, {width}), {self.float})")
            self.line(f"{total} += {multiply('block')}")
            self.after.append(f"tl.store({output('block', total)})")

    def sums_at(self, slot: int | str) -> str:
        """Gradients are laid out as (part, slot, row)."""
        return f"(out + (part * num_sums + {slot}) * n + i)"

    def add_row_sums(self, slot: int, offset: int | str, tile: str, scale: str) -> None:
        value = f"{scale} * tl.sum({tile}, {self.across})"
        if isinstance(offset, str):
            self.line(f"tl.atomic_add({self.sums_at(f'{slot} + {offset}')}, {value}, i < n, sem='relaxed')")
            return
        if slot + offset not in self.row_sums:
            total = self.row_sums[slot + offset] = self.variable(
                f"tl.zeros(({self.variant.shape.rows},), {self.float})"
            )
            self.after.append(f"tl.atomic_add({self.sums_at(slot + offset)}, {total}, i < n, sem='relaxed')")
        self.line(f"{self.row_sums[slot + offset]} += {value}")

    def cotangent(self) -> str:
        if self.variant.task == "low_rank_gradient" and self.variant.shape.rows_last:
            total, column = self.let(f"tl.zeros({self.tile}, {self.float})"), self.name()
            with self.block(f"for {column} in range(width):"):
                left = f"tl.load(left + (batch * width + {column}) * padded_n + i){self.per_row}"
                right = f"tl.load(right + (batch * width + {column}) * padded_m + j){self.per_column}"
                self.line(f"{total} += {left} * {right}")
            return total
        if self.variant.task == "low_rank_gradient":
            sums = self.variant.cotangent_sums
            return self.let(" * ".join(self.factored("", sums, right_depth(sums) if sums else "(depth * 16)")))
        row, column = (
            f"tl.minimum(i, n - 1){self.per_row}.to(tl.int64)",
            f"tl.minimum(j, m - 1){self.per_column}.to(tl.int64)",
        )
        orders = [(row, column), (column, row)][: 1 + self.variant.symmetrised]
        entries = [f"gather(left + batch * batch_stride + {a} * row_stride + {b} * column_stride)" for a, b in orders]
        return self.let(f"tl.where(j{self.per_column} < m, {' + '.join(entries)}, 0)")

    def gradient(self) -> None:
        plan, learnable = self.formula.gradient, self.formula.learnable
        weights = self.cotangent()
        values = self.evaluate(
            [*plan.parameter_slopes.values(), *(through.adjoint for through in self.variant.passing)]
        )
        values = [self.let(f"{weights} * {value}") for value in values]
        for index, value in zip(plan.parameter_slopes, values, strict=False):
            self.add_row_sums(learnable.index(index), 0, value, "1")
        slot = self.variant.num_sums
        moments = {plan.terms[core.term]: core for core in self.variant.on_tensor_cores if core.moments}
        for through, adjoint in zip(self.variant.passing, values[len(plan.parameter_slopes) :], strict=True):
            core = moments.get(through.term)
            if core is None:
                self.through_axes(through, adjoint)
                continue
            width, target = moment_width(core.moments), self.hoist(self.sums_at(slot + 1))
            self.add_row_sums(slot, 0, adjoint, "1")
            operands = f"moments{core.term}", f"largest{core.term}"
            self.product(
                adjoint, *operands, str(core.moments), width, core.moments > width, target, "n.to(tl.int64)", "1"
            )
            slot += 1 + core.moments

    def through_axes(self, through: TermGradient, adjoint: str) -> None:
        targets = axis_sums(self.formula, through, self.variant.wants_rows)
        for axis, leaves in self.axes(through.term):
            values = self.evaluate(
                [part for *_, slope in targets for part in factors(slope)], leaves | {ADJOINT: adjoint}
            )
            for (slot, per_axis, _), scale, tile in zip(targets, values[::2], values[1::2], strict=True):
                self.add_row_sums(slot, axis if per_axis else 0, tile, scale)

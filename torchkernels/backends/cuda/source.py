"""Writes the Triton source of a tile loop.

One program owns a block of rows and visits its runs of columns. It alone writes its part of the output, in a fixed
order, so results never vary from run to run.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from ...formula.graph import WEIGHT, Expr, X, Y, factors, ordered, quantity, square
from ...formula.primitives import PRIMITIVES, lower
from ...formula.strides import axis_sums, strided
from ...formula.terms import ADJOINT, TOTAL, Formula, Term, TermGradient
from ..interface import TILE

PADDING = 256
"""Operands have a multiple of this many rows, so that tile loops load them without masks."""
LOOP_CHUNK = 64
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
MAX_UNROLLED_AXES = 12


class TensorCoreTerm(NamedTuple):
    """A term that tensor cores compute."""

    term: int
    chunks: tuple[int, ...]
    depth: int
    guarded: bool
    """Whether tiles with a near pair are recomputed from differences."""
    moments: int
    """The columns of the operand through which its gradient is summed, or 0 to sum it axis by axis."""


class Shape(NamedTuple):
    """A tile, and how Triton runs it."""

    rows: int
    columns: int
    warps: int
    stages: int = 3
    rows_last: bool = False
    """Whether rows lie along the threads, which suits tiles that no tensor core touches."""
    unrolled: bool = True
    """Whether a term of few axes keeps them in registers."""


class Variant(NamedTuple):
    """Everything that the generated code depends on."""

    formula: Formula
    task: Literal["matmul", "dense", "low_rank_gradient", "stored_gradient", "symmetrised_gradient"]
    dtype: torch.dtype
    shape: Shape
    on_tensor_cores: tuple[TensorCoreTerm, ...] = ()
    wants_rows: bool = False
    width: int = 0
    """The right-hand columns of one product."""
    looped_width: bool = False
    """Whether one program takes all right-hand columns in turn, rather than one block of them."""
    cotangent_chunks: tuple[int, ...] = ()
    mirrored: bool = False
    """Whether each tile of a symmetric matrix also stands for its transpose. For one right-hand column."""

    @property
    def num_direct_sums(self) -> int:
        return len(self.formula.learnable) + self.wants_rows * self.formula.num_axes


def moment_width(columns: int) -> int:
    return min(64, max(16, 1 << (columns - 1).bit_length()))


def write(variant: Variant) -> str:
    return _Writer(variant).source()


def signature(source: str) -> list[str]:
    return source.partition("def tiles(")[2].partition(")")[0].split(", ")


class _Writer:
    """Lines go to the part before the column loop, its body, or the part after it."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.formula = variant, variant.formula
        self.before: list[str] = []
        self.body: list[str] = []
        self.after: list[str] = []
        self.lines, self.indent, self.count = self.body, 0, 0
        self.hoisted: dict[str, str] = {}
        self.row_sums: dict[int, str] = {}
        self.known: dict[Expr, str] = {}
        self.float = str(variant.dtype).replace("torch", "tl")
        self.operand = "tl.float16" if variant.dtype == torch.float32 else self.float
        rows, columns, rows_last = variant.shape.rows, variant.shape.columns, variant.shape.rows_last
        self.tile = str((columns, rows) if rows_last else (rows, columns))
        # How a vector over rows, or over columns, broadcasts to a tile, and which of its axes holds the columns.
        self.per_row, self.per_column = ("[None, :]", "[:, None]") if rows_last else ("[:, None]", "[None, :]")
        self.across = int(not rows_last)
        self.inside = f"(i{self.per_row} < n) & (j{self.per_column} < m)"

    def source(self) -> str:
        variant, formula = self.variant, self.formula
        for found in formula.nodes:
            if found.op == "parameter":
                self.known[found] = self.hoist(f"tl.load(parameters + {found.data})")
        gradient = variant.task.endswith("gradient")
        for index, term in enumerate(formula.gradient.terms if gradient else formula.terms):
            self.term(index, term)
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

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.indent += 1
        yield
        self.indent -= 1

    def name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def let(self, value: str) -> str:
        name = self.name()
        self.line(f"{name} = {value}")
        return name

    def variable(self, initial: str) -> str:
        """A value that lives across the column loop."""
        name = self.name()
        self.before.append(f"{name} = {initial}")
        return name

    def hoist(self, value: str) -> str:
        if value not in self.hoisted:
            self.hoisted[value] = self.variable(value)
        return self.hoisted[value]

    def evaluate(self, roots: Sequence[Expr], given: Mapping[Expr, str] | None = None) -> list[str]:
        roots = [lower(root, "triton", self.variant.dtype) for root in roots]
        names = ChainMap({}, dict(given or {}), self.known)
        for found in ordered(roots):
            if found.op == "constant":
                names[found] = self.hoist(f"tl.full((), float('{found.data!r}'), {self.float})")
            elif found.op == "lookup":
                names[found] = self.let(f"gather(parameters + small_integer({names[found.args[0]]}) + {found.data[0]})")
            elif found.args and found.op != "beside":
                names[found] = self.let(str(PRIMITIVES[found.op].triton).format(*[names[arg] for arg in found.args]))
        return [names[root] for root in roots]

    def axes(self, term: Term, unroll: bool = True) -> Iterator[tuple[int | str, dict[Expr, str]]]:
        """Each axis and its symbols' values: one by one if there are few, or once inside a loop."""

        def leaves(axis: int | str) -> dict[Expr, str]:
            keep = self.hoist if isinstance(axis, int) else self.let

            def coordinate(side: Expr, first: int) -> str:
                if side is X:
                    return keep(f"tl.load(rows + ({first} + {axis}) * padded_n + i){self.per_row}")
                return self.let(f"tl.load(columns + ({first} + {axis}) * padded_m + j){self.per_column}")

            return {
                **{side: coordinate(side, term.axis) for side in (X, Y)},
                WEIGHT: keep(f"tl.load(parameters + {term.weight} + {axis})"),
                **{symbol: coordinate(symbol.args[0], term.axis + symbol.data) for symbol in strided(term)},
            }

        if unroll and self.variant.shape.unrolled and term.size <= MAX_UNROLLED_AXES:
            for axis in range(term.size):
                yield axis, leaves(axis)
        else:
            name = self.name()
            with self.block(f"for {name} in range({term.size}):"):
                yield name, leaves(name)

    def reduce(self, total: str, term: Term, unroll: bool) -> None:
        def anchored(value: str) -> str:
            if self.variant.shape.rows_last:
                return value
            zeros = (
                f"tl.zeros({shape}, {self.operand})"
                for shape in ((self.variant.shape.rows, 16), (16, self.variant.shape.columns))
            )
            return f"laid_out_like({value}, {self.hoist('tl.dot({}, {}, out_dtype={})'.format(*zeros, self.float))})"

        self.line(f"{total} = {anchored(f'tl.full({self.tile}, {term.initial}, {self.float})')}")
        # A shared weight's power of two scales each point exactly, and the rest of it waits until after the sum.
        shared = term.is_euclidean and term.fixed_weight and unroll and 1 < term.size <= MAX_UNROLLED_AXES
        factored = shared and self.variant.dtype == torch.float32 and not self.variant.wants_rows
        if factored:
            weight = self.hoist(f"tl.load(parameters + {term.weight})")
            power, term = self.hoist(f"float16_scales({weight})[1]"), replace(term, element=square(X - Y))
        for axis, leaves in self.axes(term, unroll):
            if factored:
                leaves = {X: self.hoist(f"{leaves[X]} * {power}"), Y: self.let(f"{leaves[Y]} * {power}")}
            (value,) = self.evaluate([term.element if axis == 0 else term.step], leaves | {TOTAL: total})
            self.line(f"{total} = {anchored(value) if axis == 0 else value}")
        if factored:
            rest = self.hoist(f"tl.div_rn({weight}, {power})")
            self.line(f"{total} *= {self.hoist(f'{rest} * {rest}')}")

    def factored(self, suffix: str, chunks: tuple[int, ...], depth: int | str) -> str:
        """One tile of `operands.Factors`."""
        left = self.hoist(f"left{suffix} + (batch * padded_n + i[:, None]) * {depth}")
        right = self.let(f"right{suffix} + (batch * padded_m + first_column) * {depth}")
        total = self.let(f"tl.zeros({self.tile}, {self.float})")

        def chunk(start: int | str, size: int) -> tuple[str, str]:
            place = f"{start} + tl.arange(0, {size})"
            return (
                f"tl.load({left} + ({place})[None, :])",
                f"tl.load({right} + lane[None, :] * {depth} + ({place})[:, None])",
            )

        for place, size in enumerate(chunks):
            a, b = chunk(sum(chunks[:place]), size)
            self.line(f"{total} = tl.dot({self.hoist(a)}, {b}, {total}, out_dtype={self.float})")
        if not chunks:
            start = self.name()
            with self.block(f"for {start} in range(0, used{suffix}, {LOOP_CHUNK}):"):
                # Tensor cores truncate when they accumulate, so long sums are added up outside them.
                product = self.let("tl.dot({}, {}, out_dtype={})".format(*chunk(start, LOOP_CHUNK), self.float))
                self.line(f"{total} = tl.fma({product}, tl.full({self.tile}, 1, {self.float}), {total})")
        return self.let(f"{total} * {self.hoist(f'tl.load(units{suffix} + batch * padded_n + i)[:, None]')}")

    def term(self, index: int, term: Term) -> None:
        total = f"term{index}"
        core = next((core for core in self.variant.on_tensor_cores if core.term == index), None)
        if core is None:
            self.reduce(total, term, self.variant.shape.unrolled)
        else:
            product = self.factored(str(index), core.chunks, core.depth)
            self.line(f"{total} = tl.abs({product})" if term.distance else f"{total} = {product}")
            if core.guarded:
                cuts = self.hoist(f"tl.load(cuts{index} + batch * padded_n + i)")
                with self.block(f"if tl.min(tl.min({total}, 1) - {cuts}) <= 0:"):
                    self.reduce(total, term, unroll=False)
        self.known[quantity(index)] = total

    def as_tile(self, value: str, root: Expr) -> str:
        return self.let(f"{value} + tl.zeros({self.tile}, {self.float})") if root.uniform else value

    def dense(self) -> None:
        """Writes the transpose, in which the rows are contiguous."""
        (value,) = self.evaluate([self.formula.profile])
        self.line(f"tl.store(out + (batch * m + j{self.per_column}) * n + i{self.per_row}, {value}, {self.inside})")

    def matmul(self) -> None:
        variant = self.variant
        uniform, varying = factors(self.formula.profile)
        tile = self.as_tile(self.evaluate([varying])[0], varying)
        self.lines = self.before
        (scale,) = self.evaluate([uniform])
        self.lines = self.body
        target = self.hoist("out + (part * n + i) * width")
        if variant.width > 1 and variant.shape.rows_last:
            first = f"(batch * tl.cdiv(width, {variant.width}) + block) * {variant.width}"
            for column in range(variant.width):
                total = self.variable(f"tl.zeros(({variant.shape.rows},), {self.float})")
                values = f"tl.load(right + ({first} + {column}) * padded_m + j){self.per_column}"
                self.line(f"{total} += tl.sum({tile} * {values}, {self.across})")
                place = f"block * {variant.width} + {column}"
                self.after.append(f"tl.store({target} + {place}, {scale} * {total}, (i < n) & ({place} < width))")
        elif variant.width == 1:
            total = self.variable(f"tl.zeros(({variant.shape.rows},), {self.float})")
            self.line(
                f"{total} += tl.sum({tile} * tl.load(right + batch * padded_m + j){self.per_column}, {self.across})"
            )
            self.after.append(f"tl.store({target}, {scale} * {total}, i < n)")
            if variant.mirrored:
                # Many programs add to one column's sum. In fixed point their order cannot change the result.
                in_units = f"tl.load(right + batch * padded_m + i) * ({scale} / tl.load(units + batch))"
                own = self.hoist(f"({in_units}).to(tl.float32){self.per_row}")
                sums = f"tl.sum({tile} * {own}, {1 - self.across}).to(tl.int64)"
                beyond = f"j >= first_row + {variant.shape.rows}"
                self.line(f"tl.atomic_add(mirror + batch * padded_m + j, {sums}, {beyond}, sem='relaxed')")
        else:
            self.product(tile, "right", "largest", "width", variant.width, variant.looped_width, target, "1", scale)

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
    ) -> None:
        """Adds scale · tile @ operand to the `columns` outputs of each row, which start at `target`."""
        blocks, row_length = f"tl.cdiv({columns}, {width})", width * (1 if self.variant.dtype == torch.float64 else 2)

        def multiply(block: str) -> str:
            start = f"{operand} + ((batch * {blocks} + {block}) * padded_m + first_column) * {row_length}"
            return f"tile_product({tile}, {start}, {width})"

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
            chunks = self.variant.cotangent_chunks
            return self.factored("", chunks, sum(chunks) or "(depth * 16)")
        row, column = (
            f"tl.minimum(i, n - 1){self.per_row}.to(tl.int64)",
            f"tl.minimum(j, m - 1){self.per_column}.to(tl.int64)",
        )
        orders = [(row, column), (column, row)][: 1 + (self.variant.task == "symmetrised_gradient")]
        entries = [f"gather(left + batch * batch_stride + {a} * row_stride + {b} * column_stride)" for a, b in orders]
        return self.let(f"tl.where(j{self.per_column} < m, {' + '.join(entries)}, 0)")

    def gradient(self) -> None:
        plan, learnable = self.formula.gradient, self.formula.learnable
        weights = self.cotangent()
        values = self.evaluate(
            [*plan.parameter_slopes.values(), *(through.adjoint for through in plan.passing(self.variant.wants_rows))]
        )
        values = [self.let(f"{weights} * {value}") for value in values]
        for index, value in zip(plan.parameter_slopes, values, strict=False):
            self.add_row_sums(learnable.index(index), 0, value, "1")
        slot = self.variant.num_direct_sums
        moments = {plan.terms[core.term]: core for core in self.variant.on_tensor_cores if core.moments}
        for through, adjoint in zip(
            plan.passing(self.variant.wants_rows), values[len(plan.parameter_slopes) :], strict=True
        ):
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

"""The CPU's tile loops. Running this code emits them.

A block of rows lies along the vector lanes. Columns pass in chunks, through stages that hand on their results in
buffers small enough for the L1 cache: each term's reduction, the profile, and then the product or the gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

import torch
from llvmlite import ir

from ...formula.graph import WEIGHT, Expr, X, Y, factors, node, ordered, square
from ...formula.strides import axis_sums, strided
from ...formula.terms import ADJOINT, TOTAL, Formula, Term, TermGradient
from ..interface import TILE
from .vectors import INDEX, Index, Value, Vectors, raw

_POINTERS = ("parameters", "rows", "columns", "out", "left", "right", "offsets", "bounds")
_ARGUMENTS = ("parameters", "rows", "columns", "out", "offsets", "bounds", "n", "m", "splits", "sparse")
_TASK_ARGUMENTS = {
    "matmul": ("right", "width"),
    "dense": (),
    "low_rank_gradient": ("left", "right", "width"),
    "stored_gradient": ("left", "batch_stride", "row_stride", "column_stride", "symmetrised"),
}
_UNROLLED_COLUMNS = 4
_MIN_FACTORED_AXES = 4
_RHS_GROUPS = (6, 4, 1)  # Columns of the right-hand side whose sums stay in registers together.


class Variant(NamedTuple):
    """Everything that the generated code depends on."""

    formula: Formula
    task: Literal["matmul", "dense", "low_rank_gradient", "stored_gradient"]
    wants_rows: bool
    dtype: torch.dtype
    lanes: int
    register_lanes: int

    @property
    def arguments(self) -> tuple[str, ...]:
        """All that the code can read, in order."""
        return _ARGUMENTS + _TASK_ARGUMENTS[self.task]

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.formula.gradient.terms if self.task.endswith("gradient") else self.formula.terms

    @property
    def chunk(self) -> int:
        return TILE if len(self.terms) < 3 else TILE // 4

    @property
    def num_sums(self) -> int:
        return len(self.formula.learnable) + self.wants_rows * self.formula.num_axes

    def scratch_vectors(self, width: int) -> int:
        return self.formula.num_axes + (2 * len(self.terms) + 1) * self.chunk + width + self.num_sums


class Team(NamedTuple):
    """What the threads of one call share. An item is a block of rows and its columns."""

    arguments: int
    scratch: int
    scratch_bytes: int
    seats: int
    seats_taken: int
    next_item: int
    last_item: int
    step: int


def emit(variant: Variant) -> ir.Module:
    """A module with `tiles(team)`, which any number of threads may call at once. None of them needs Python."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX.as_pointer()]), "tiles")
    builder = ir.IRBuilder(function.append_basic_block())
    fused = not variant.task.endswith("gradient") or variant.formula.gradient.may_fuse_rounding
    code = Vectors(builder, variant.dtype, variant.lanes, variant.register_lanes, fused)

    def field(name: str) -> Index:
        return code.read_index(function.args[0], Team._fields.index(name))

    def take(name: str, count: Index | int) -> Index:
        place = code.at(function.args[0], Team._fields.index(name))
        return Index(builder, builder.atomic_rmw("add", place, raw(count), "monotonic"))

    seat, last, step = take("seats_taken", 1), field("last_item"), field("step")
    with builder.if_then(seat.is_below(field("seats"))):
        arguments = builder.inttoptr(field("arguments").value, INDEX.as_pointer())
        scratch = builder.inttoptr((field("scratch") + seat * field("scratch_bytes")).value, code.scalar.as_pointer())
        with code.loop(0, last):
            first = take("next_item", step)
            with builder.if_then(builder.not_(first.is_below(last))):
                builder.ret_void()
            with code.loop(first, (first + step).at_most(last)) as item:
                block = _Block(variant, code, arguments, scratch, item)
                {"matmul": block.matmul, "dense": block.dense}.get(variant.task, block.gradient)()
    builder.ret_void()
    return module


class _Block:
    """Emits the work on one block of rows."""

    def __init__(self, variant: Variant, code: Vectors, arguments: Value, scratch: Value, item: Index) -> None:
        self.variant, self.formula, self.code, self.builder = variant, variant.formula, code, code.builder
        self.size = {name: code.read_index(arguments, place) for place, name in enumerate(variant.arguments)}
        self.pointer = {
            name: self.builder.inttoptr(
                self.size.pop(name).value, (INDEX if name in ("offsets", "bounds") else code.scalar).as_pointer()
            )
            for name in variant.arguments
            if name in _POINTERS
        }
        self.n, self.m, self.width = self.size["n"], self.size["m"], self.size.get("width", item * 0)
        blocks = (self.n + (code.lanes - 1)) // code.lanes
        self.first_row, self.part = item % blocks * code.lanes, item // blocks
        self.batch = self.part // self.size["splits"]
        self.num_rows = (self.n - self.first_row).at_most(code.lanes)

        axes, chunk = self.formula.num_axes, variant.chunk
        self.parameters = code.at(self.pointer["parameters"], self.batch * self.formula.num_parameters)
        self.columns = code.at(self.pointer["columns"], self.batch * self.m * axes)
        self.scalars = {
            found: code.broadcast(self.parameters, found.data)
            for found in self.formula.nodes
            if found.op == "parameter"
        }
        self.x = scratch
        buffers = [self.slot(scratch, axes + place * chunk) for place in range(2 * len(variant.terms) + 2)]
        self.quantities, self.adjoints = buffers[: len(variant.terms)], buffers[len(variant.terms) : -2]
        self.values, self.wide = buffers[-2:]
        self.load_rows(self.x, code.at(self.pointer["rows"], self.batch * self.n * axes), axes, axes)

    def slot(self, buffer: Value, index: Index | int) -> Value:
        return self.code.at(buffer, index * self.code.lanes)

    def load_rows(
        self,
        buffer: Value,
        matrix: Value,
        count: Index | int,
        row_stride: Index | int,
        stride: Index | int = 1,
        add: bool = False,
    ) -> None:
        """Transposes `count` entries of each of this block's rows into the lanes. Spare lanes repeat the last row."""
        code = self.code
        with code.loop(0, code.lanes) as lane:
            row = code.at(matrix, (self.first_row + lane).at_most(self.n - 1) * row_stride)
            with code.loop(0, count) as index:
                target, value = code.at(self.slot(buffer, index), lane), self.builder.load(code.at(row, index * stride))
                self.builder.store(code.add(self.builder.load(target), value) if add else value, target)

    @contextmanager
    def summing_into(self, buffer: Value, count: Index | int) -> Iterator[None]:
        """Clears `count` sums per row, and afterwards writes them to the output."""
        code = self.code
        with code.loop(0, count) as index:
            code.store(code.constant(0), self.slot(buffer, index))
        yield
        with code.loop(0, self.num_rows) as lane:
            row = code.at(self.pointer["out"], (self.part * self.n + self.first_row + lane) * count)
            with code.loop(0, count) as index:
                self.builder.store(self.builder.load(code.at(self.slot(buffer, index), lane)), code.at(row, index))

    @contextmanager
    def chunks(self) -> Iterator[tuple[Index, Index]]:
        """Visits the columns, and yields each chunk's start and length with its terms computed."""
        code = self.code
        group = self.first_row // TILE * self.size["sparse"] + self.part % self.size["splits"]
        first_run, last_run = (code.read_index(self.pointer["offsets"], group + end) for end in (0, 1))
        with code.loop(first_run, last_run) as run:
            start, stop = (code.read_index(self.pointer["bounds"], run * 2 + end) for end in (0, 1))
            with code.loop(start, stop, self.variant.chunk) as first:
                count = (stop - first).at_most(self.variant.chunk)
                for term, buffer in zip(self.variant.terms, self.quantities, strict=True):
                    self.term(term, buffer, first, count)
                yield first, count

    def term(self, term: Term, buffer: Value, first: Index, count: Index) -> None:
        reduce = partial(self.reduce, buffer, count, term.size, term.initial, leaves=self.axis_leaves(term, first))
        if not (term.is_euclidean and term.fixed_weight and term.size >= _MIN_FACTORED_AXES):
            reduce(term.step)
            return
        # A shared weight can wait until after the sum, unless the squares could then leave the range of floats.
        code, weight = self.code, self.code.broadcast(self.parameters, term.weight)
        with self.builder.if_else(code.is_moderate(self.parameters, term.weight), likely=True) as (moderate, extreme):
            with moderate:
                reduce(TOTAL + square(X - Y), factor=code.square(weight))
            with extreme:
                reduce(term.step)

    def axis_leaves(self, term: Term, first: Index) -> Callable[[Index, Index], dict[Expr, Value]]:
        code = self.code

        def coordinate(side: Expr, column: Index, axis: Index) -> Value:
            if side is X:
                return code.load(self.slot(self.x, axis + term.axis))
            return code.broadcast(self.columns, (first + column) * self.formula.num_axes + axis + term.axis)

        return lambda column, axis: {
            **{side: coordinate(side, column, axis) for side in (X, Y)},
            WEIGHT: code.broadcast(self.parameters, axis + term.weight),
            **{symbol: coordinate(symbol.args[0], column, axis + symbol.data) for symbol in strided(term)},
        }

    def evaluate(
        self, roots: Sequence[Expr], column: Index | None, given: dict[Expr, Value] | None = None
    ) -> list[Value]:
        known = self.scalars | (given or {})

        def leaf(symbol: Expr) -> Value:
            if symbol in known or column is None:
                return known[symbol]
            return self.code.load(self.slot(self.quantities[symbol.data], column))

        return self.code.evaluate(roots, leaf, self.parameters)

    def reduce(
        self,
        buffer: Value,
        count: Index,
        size: Index | int,
        initial: float,
        step: Expr,
        leaves: Callable[[Index, Index], dict[Expr, Value]],
        factor: Value | None = None,
    ) -> None:
        """Folds `step` over `size` axes for each column. Several columns share each load of the rows."""
        code = self.code
        unrolled = _UNROLLED_COLUMNS if len(ordered([step])) < 12 else 1
        with code.loop(0, count, unrolled) as column:
            totals = [code.variable(initial) for _ in range(unrolled)]
            with code.loop(0, size) as axis:
                for offset, total in enumerate(totals):
                    own = (column + offset).at_most(count - 1)
                    (value,) = self.evaluate([step], own, leaves(own, axis) | {TOTAL: code.load(total)})
                    code.store(value, total)
            for offset, total in enumerate(totals):
                value = code.load(total)
                code.store(value if factor is None else code.mul(factor, value), self.slot(buffer, column + offset))

    def right_rows(self, first: Index) -> Value:
        return self.code.at(self.pointer["right"], (self.batch * self.m + first) * self.width)

    def matmul(self) -> None:
        code = self.code
        with self.summing_into(self.wide, self.width), self.chunks() as (first, count):
            with code.loop(0, count) as column:
                code.store(self.evaluate([self.formula.profile], column)[0], self.slot(self.values, column))
            rhs, done = self.right_rows(first), self.width * 0
            for group in _RHS_GROUPS:
                stop = self.width - (self.width - done) % group
                with code.loop(done, stop, group) as index:
                    sums = [code.variable(0) for _ in range(group)]
                    with code.loop(0, count) as column:
                        value = code.load(self.slot(self.values, column))
                        for offset, total in enumerate(sums):
                            code.add_to(
                                total, code.mul(value, code.broadcast(rhs, column * self.width + index + offset))
                            )
                    for offset, total in enumerate(sums):
                        code.add_to(self.slot(self.wide, index + offset), code.load(total))
                done = stop

    def dense(self) -> None:
        """Writes the transpose, in which the lanes are contiguous."""
        code = self.code
        with self.chunks() as (first, count), code.loop(0, count) as column:
            (value,) = self.evaluate([self.formula.profile], column)
            target = code.at(self.pointer["out"], (self.batch * self.m + first + column) * self.n + self.first_row)
            with self.builder.if_else(self.num_rows.equals(code.lanes), likely=True) as (whole, cut):
                with whole:
                    code.store(value, target)
                with cut:
                    code.store(value, self.values)
                    with code.loop(0, self.num_rows) as lane:
                        self.builder.store(self.builder.load(code.at(self.values, lane)), code.at(target, lane))

    def gradient(self) -> None:
        code, plan = self.code, self.formula.gradient
        sums = self.slot(self.wide, self.width)
        if self.variant.task == "low_rank_gradient":
            self.load_rows(
                self.wide, code.at(self.pointer["left"], self.batch * self.n * self.width), self.width, self.width
            )
        with self.summing_into(sums, self.variant.num_sums), self.chunks() as (first, count):
            self.load_cotangent(first, count)
            slopes = [
                (self.slot(sums, self.formula.learnable.index(index)), slope)
                for index, slope in plan.parameter_slopes.items()
            ]
            adjoints = [through.adjoint for through in plan.passing(self.variant.wants_rows)]
            totals = [code.variable(0) for _ in slopes]
            with code.loop(0, count) as column:
                weight = code.load(self.slot(self.values, column))
                values = [
                    code.mul(weight, value)
                    for value in self.evaluate([*(slope for _, slope in slopes), *adjoints], column)
                ]
                for total, value in zip(totals, values, strict=False):
                    code.add_to(total, value)
                for buffer, value in zip(self.adjoints, values[len(totals) :], strict=False):
                    code.store(value, self.slot(buffer, column))
            for (target, _), total in zip(slopes, totals, strict=True):
                code.add_to(target, code.load(total))
            for through, buffer in zip(plan.passing(self.variant.wants_rows), self.adjoints, strict=False):
                self.through_axes(through, buffer, sums, first, count)

    def load_cotangent(self, first: Index, count: Index) -> None:
        code = self.code
        if self.variant.task == "low_rank_gradient":
            right = self.right_rows(first)
            self.reduce(
                self.values,
                count,
                self.width,
                0,
                TOTAL + node("mul", X, Y),
                lambda column, index: {
                    X: code.load(self.slot(self.wide, index)),
                    Y: code.broadcast(right, column * self.width + index),
                },
            )
            return
        matrix = code.at(self.pointer["left"], self.batch * self.size["batch_stride"])
        strides = self.size["row_stride"], self.size["column_stride"]
        self.load_stored(matrix, first, count, *strides, add=False)
        with self.builder.if_then(self.size["symmetrised"].equals(1)):
            self.load_stored(matrix, first, count, *strides[::-1], add=True)

    def load_stored(
        self, matrix: Value, first: Index, count: Index, row_stride: Index, stride: Index, add: bool
    ) -> None:
        code, builder = self.code, self.builder
        matrix = code.at(matrix, first * stride)
        with builder.if_else(builder.and_(row_stride.equals(1), self.num_rows.equals(code.lanes))) as (
            contiguous,
            strided,
        ):
            with contiguous, code.loop(0, count) as column:
                target, value = (
                    self.slot(self.values, column),
                    code.load(code.at(matrix, column * stride + self.first_row)),
                )
                code.store(code.add(code.load(target), value) if add else value, target)
            with strided:
                self.load_rows(self.values, matrix, count, row_stride, stride, add)

    def through_axes(self, through: TermGradient, adjoints: Value, sums: Value, first: Index, count: Index) -> None:
        code, term = self.code, through.term
        leaves = self.axis_leaves(term, first)
        with code.loop(0, term.size) as axis:
            targets = [
                (axis + slot if per_axis else slot, slope)
                for slot, per_axis, slope in axis_sums(self.formula, through, self.variant.wants_rows)
            ]
            totals = [code.variable(0) for _ in targets]
            with code.loop(0, count) as column:
                given = leaves(column, axis) | {ADJOINT: code.load(self.slot(adjoints, column))}
                values = self.evaluate([factors(slope)[1] for _, slope in targets], column, given)
                for total, value in zip(totals, values, strict=True):
                    code.add_to(total, value)
            scales = self.evaluate([factors(slope)[0] for _, slope in targets], None, leaves(count * 0, axis))
            for (place, _), total, scale in zip(targets, totals, scales, strict=True):
                code.add_to(self.slot(sums, place), code.mul(scale, code.load(total)))

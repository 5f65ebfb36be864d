"""The CPU's tile loops, one for each task. Running this code emits them."""

from llvmlite import ir

from ...formula.graph import X, Y, factors, node
from ...formula.strides import axis_sums
from ...formula.terms import ADJOINT, TOTAL, TermGradient
from .block import Block
from .variant import CPUVariant, Team
from .vectors import INDEX, Index, Value, Vectors, raw

_RHS_GROUPS = (6, 4, 1)  # Columns of the right-hand side whose sums stay in registers together.


def emit(variant: CPUVariant) -> ir.Module:
    """A module with `tiles(team)`, which any number of threads may call at once. None of them needs Python."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX.as_pointer()]), "tiles")
    builder = ir.IRBuilder(function.append_basic_block())
    code = Vectors(builder, variant.dtype, variant.lanes, variant.register_lanes, variant.may_fuse_rounding)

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
                block = _Tasks(variant, code, arguments, scratch, item)
                {"matmul": block.matmul, "dense": block.dense}.get(variant.task, block.gradient)()
    builder.ret_void()
    return module


class _Tasks(Block):
    """What becomes of the terms: a product, a dense matrix or a gradient."""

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
            adjoints = [through.adjoint for through in self.variant.passing]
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
            for through, buffer in zip(self.variant.passing, self.adjoints, strict=False):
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

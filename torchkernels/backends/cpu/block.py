"""One block of rows, which lies along the vector lanes. Running this code emits it.

Columns pass in chunks, through stages that hand on their results in buffers small enough for the L1 cache: each term's
reduction, the profile, and then the product or the gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ...formula.graph import WEIGHT, Expr, X, Y, ordered
from ...formula.strides import strided
from ...formula.terms import TOTAL, Term
from ..interface import TILE
from ..variant import without_shared_weight
from .variant import POINTERS, CPUVariant
from .vectors import INDEX, Index, Value, Vectors

_UNROLLED_COLUMNS = 4
_MIN_FACTORED_AXES = 4


class Block:
    """Emits what every task needs for one block of rows: its points, its columns, and the terms between them."""

    def __init__(self, variant: CPUVariant, code: Vectors, arguments: Value, scratch: Value, item: Index) -> None:
        self.variant, self.formula, self.code, self.builder = variant, variant.formula, code, code.builder
        self.size = {name: code.read_index(arguments, place) for place, name in enumerate(variant.arguments)}
        self.pointer = {
            name: self.builder.inttoptr(
                self.size.pop(name).value, (INDEX if name in ("offsets", "bounds") else code.scalar).as_pointer()
            )
            for name in variant.arguments
            if name in POINTERS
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
        if term.size < _MIN_FACTORED_AXES or not (plain := without_shared_weight(term)):
            reduce(term.step)
            return
        # Under an extreme weight, the plain squares could leave the range of floats.
        code, weight = self.code, self.code.broadcast(self.parameters, term.weight)
        with self.builder.if_else(code.is_moderate(self.parameters, term.weight), likely=True) as (moderate, extreme):
            with moderate:
                reduce(plain.step, factor=code.square(weight))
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

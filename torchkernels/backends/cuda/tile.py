"""Writes the Triton source that computes a formula on one tile: rows `i` and columns `j`."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce

import torch

from ...formula.graph import WEIGHT, Expr, X, Y, multiply, ordered, quantity, rewrite
from ...formula.lowering import lower
from ...formula.primitives import PRIMITIVES
from ...formula.strides import strided
from ...formula.terms import TOTAL, Term
from ..variant import without_shared_weight
from .lines import Lines
from .variant import LOOP_CHUNK, MAX_UNROLLED_AXES, GPUVariant, Sums


def _with_one_constant(found: Expr) -> Expr:
    return multiply(*found.args) if found.op == "mul" and all(arg.op == "constant" for arg in found.args) else found


class Tile(Lines):
    """Making one writes the terms, of which `evaluate` then writes any function."""

    def __init__(self, variant: GPUVariant) -> None:
        super().__init__()
        self.variant, self.formula = variant, variant.formula
        self.known: dict[Expr, str] = {}
        self.unscaled: dict[Expr, tuple[str, str]] = {}
        """Distances as the magnitude of a tile times a factor that the column loop does not change."""
        self.float = str(variant.dtype).replace("torch", "tl")
        self.operand = "tl.float16" if variant.dtype == torch.float32 else self.float
        rows, columns, rows_last = variant.shape.rows, variant.shape.columns, variant.shape.rows_last
        self.tile = str((columns, rows) if rows_last else (rows, columns))
        # How a vector over rows, or over columns, broadcasts to a tile, and which of its axes holds the columns.
        self.per_row, self.per_column = ("[None, :]", "[:, None]") if rows_last else ("[:, None]", "[None, :]")
        self.across = int(not rows_last)
        for found in self.formula.nodes:
            if found.op == "parameter":
                self.known[found] = self.hoist(f"tl.load(parameters + {found.data})")
        for index, term in enumerate(variant.terms):
            self.term(index, term)

    def evaluate(self, roots: Sequence[Expr], given: Mapping[Expr, str] | None = None) -> list[str]:
        roots = [rewrite(lower(root, "triton", self.variant.dtype), _with_one_constant) for root in roots]
        names = ChainMap({}, dict(given or {}), self.known)
        for found in ordered(roots):
            if found.op == "constant":
                names[found] = self.hoist(f"tl.full((), float('{found.data!r}'), {self.float})")
            elif found.op == "lookup":
                names[found] = self.let(f"gather(parameters + small_integer({names[found.args[0]]}) + {found.data[0]})")
            elif found.op == "mul" and found.args[0].op == "constant" and not given and found.args[1] in self.unscaled:
                # One multiplication serves both factors. The magnitude and the sign take no instruction.
                (tile, factor), constant = self.unscaled[found.args[1]], found.args[0]
                sign = math.copysign(1, constant.data)
                names[found] = self.let(f"tl.abs({tile} * ({factor} * {names[constant]})) * {sign}")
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

    def reduce(self, total: str, term: Term, unroll: bool) -> str | None:
        """Leaves the term in `total`, but for the factor that it may return."""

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
        few = unroll and term.size <= MAX_UNROLLED_AXES
        plain = without_shared_weight(term) if few and not self.variant.wants_rows else None
        if plain:
            weight = self.hoist(f"tl.load(parameters + {term.weight})")
            power, rest, term = *(self.hoist(f"power_and_rest({weight})[{part}]") for part in (0, 1)), plain
        for axis, leaves in self.axes(term, unroll):
            if plain:
                leaves = {X: self.hoist(f"{leaves[X]} * {power}"), Y: self.let(f"{leaves[Y]} * {power}")}
            (value,) = self.evaluate([term.element if axis == 0 else term.step], leaves | {TOTAL: total})
            self.line(f"{total} = {anchored(value) if axis == 0 else value}")
        return self.hoist(f"{rest} * {rest}") if plain else None

    def factored(self, suffix: str, sums: Sums, depth: int | str) -> tuple[str, str]:
        """One tile of `operands.Factors`, and its rows' units."""
        left = self.hoist(f"left{suffix} + (batch * padded_n + i[:, None]) * {depth}")
        right = self.let(f"right{suffix} + (batch * padded_m + first_column) * {depth}")
        zeros = f"tl.zeros({self.tile}, {self.float})"

        def load_left(start: int | str, size: int) -> str:
            return f"tl.load({left} + ({start} + tl.arange(0, {size}))[None, :])"

        def load_right(start: int | str, size: int) -> str:
            return f"tl.load({right} + lane[None, :] * {depth} + ({start} + tl.arange(0, {size}))[:, None])"

        def added(part: str, total: str) -> str:
            # Tensor cores truncate when they accumulate, and Triton would hand a plain sum to them.
            return f"tl.fma({part}, tl.full({self.tile}, 1, {self.float}), {total})"

        loaded = cache(lambda start, size: self.let(load_right(start, size)))
        parts = [self.let(zeros) for _ in sums]
        for part, chunks in zip(parts, sums, strict=True):
            for chunk in chunks:
                operands = f"{self.hoist(load_left(chunk.left, chunk.size))}, {loaded(chunk.right, chunk.size)}"
                self.line(f"{part} = tl.dot({operands}, {part}, out_dtype={self.float})")
        total = self.let(reduce(added, parts) if parts else zeros)
        if not sums:
            start = self.name()
            with self.block(f"for {start} in range(0, used{suffix}, {LOOP_CHUNK}):"):
                operands = f"{load_left(start, LOOP_CHUNK)}, {load_right(start, LOOP_CHUNK)}"
                self.line(f"{total} = {added(f'tl.dot({operands}, out_dtype={self.float})', total)}")
        if self.variant.dtype == torch.float64:
            return total, "1"
        return total, self.hoist(f"tl.load(units{suffix} + batch * padded_n + i)[:, None]")

    def term(self, index: int, term: Term) -> None:
        total = self.known[quantity(index)] = f"term{index}"
        core = next((core for core in self.variant.on_tensor_cores if core.term == index), None)
        if core is None:
            factor = self.reduce(total, term, self.variant.shape.unrolled)
            tile = self.let(total)
        else:
            tile, factor = self.factored(str(index), core.sums, core.depth)
        if factor:
            self.line(
                f"{total} = tl.abs({tile} * {factor})" if core and term.distance else f"{total} = {tile} * {factor}"
            )
        if factor and term.distance and not (core and core.guarded):
            self.unscaled[quantity(index)] = tile, factor
        if core and core.guarded:
            cuts = self.hoist(f"tl.load(cuts{index} + batch * padded_n + i)")
            with self.block(f"if tl.min(tl.min({total}, 1) - {cuts}) <= 0:"):
                self.reduce(total, term, unroll=False)

"""Emits LLVM vector code. Explicit vectors compile in a fraction of the time of loops left to the auto-vectoriser."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from ...formula.graph import Expr, ordered
from ...formula.lowering import lower
from ...formula.primitives import PRIMITIVES

INDEX = ir.IntType(64)
_LANE = ir.IntType(32)

Value = Any


class Index:
    """A 64-bit integer in generated code, with Python's operators."""

    def __init__(self, builder: ir.IRBuilder, value: Value) -> None:
        self.builder, self.value = builder, value

    def _apply(self, operation: str, other: "Index | int") -> "Index":
        return Index(self.builder, getattr(self.builder, operation)(self.value, raw(other)))

    def __add__(self, other: "Index | int") -> "Index":
        return self._apply("add", other)

    def __sub__(self, other: "Index | int") -> "Index":
        return self._apply("sub", other)

    def __mul__(self, other: "Index | int") -> "Index":
        return self._apply("mul", other)

    def __floordiv__(self, other: "Index | int") -> "Index":
        return self._apply("udiv", other)

    def __mod__(self, other: "Index | int") -> "Index":
        return self._apply("urem", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: "Index | int") -> Value:
        return self.builder.icmp_signed("==", self.value, raw(other))

    def is_below(self, other: "Index | int") -> Value:
        return self.builder.icmp_signed("<", self.value, raw(other))

    def at_most(self, other: "Index | int") -> "Index":
        return Index(self.builder, self.builder.select(self.is_below(other), self.value, raw(other)))


def raw(index: Index | int) -> Value:
    return index.value if isinstance(index, Index) else INDEX(index)


class Vectors:
    """Arithmetic, memory access and loops on vectors of `lanes` floats."""

    def __init__(self, builder: ir.IRBuilder, dtype: torch.dtype, lanes: int, register_lanes: int, fused: bool) -> None:
        self.builder, self.dtype, self.lanes, self.register_lanes = builder, dtype, lanes, register_lanes
        # Any flag stronger than this would let LLVM assume that there are no NaNs.
        self.flags = ("contract",) if fused else ()
        self.bits = 8 * dtype.itemsize
        self.fraction_bits = -int(math.log2(torch.finfo(dtype).eps))
        self.scalar = ir.FloatType() if self.bits == 32 else ir.DoubleType()
        self.vector = ir.VectorType(self.scalar, lanes)
        self.integers = ir.VectorType(ir.IntType(self.bits), lanes)

    @contextmanager
    def loop(self, start: Index | int, stop: Index | int, step: int = 1) -> Iterator[Index]:
        with cgutils.for_range_slice(self.builder, raw(start), raw(stop), INDEX(step)) as (index, _):
            yield Index(self.builder, index)

    def at(self, pointer: Value, offset: Index | int) -> Value:
        return self.builder.gep(pointer, [raw(offset)])

    def read_index(self, pointer: Value, offset: Index | int) -> Index:
        return Index(self.builder, self.builder.load(self.at(pointer, offset)))

    def load(self, pointer: Value) -> Value:
        return self.builder.load(self.builder.bitcast(pointer, self.vector.as_pointer()), align=self.bits // 8)

    def store(self, value: Value, pointer: Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, self.vector.as_pointer()), align=self.bits // 8)

    def add_to(self, pointer: Value, value: Value) -> None:
        self.store(self.add(self.load(pointer), value), pointer)

    def variable(self, initial: float) -> Value:
        pointer = cgutils.alloca_once(self.builder, self.vector)
        self.store(self.constant(initial), pointer)
        return pointer

    def broadcast(self, pointer: Value, offset: Index | int) -> Value:
        """One float from memory, in every lane."""
        single = self.builder.insert_element(
            self.vector(ir.Undefined), self.builder.load(self.at(pointer, offset)), _LANE(0)
        )
        return self.builder.shuffle_vector(single, single, ir.VectorType(_LANE, self.lanes)(None))

    def is_moderate(self, pointer: Value, offset: Index | int) -> Value:
        """Whether one float in memory lies between 2⁻¹² and 2¹²."""
        builder, value = self.builder, self.builder.load(self.at(pointer, offset))
        bounds = [
            builder.fcmp_ordered(order, value, self.scalar(2.0**power)) for order, power in ((">", -12), ("<", 12))
        ]
        return builder.and_(*bounds)

    def constant(self, value: float) -> Value:
        return self.vector([torch.tensor(value, dtype=self.dtype).item()] * self.lanes)

    def evaluate(self, roots: Sequence[Expr], leaf: Callable[[Expr], Value], parameters: Value) -> list[Value]:
        """Emits `roots`. `leaf` gives the value of each symbol, and `parameters` points at the tables."""
        roots = [lower(root, "llvm", self.dtype) for root in roots]
        values: dict[Expr, Value] = {}
        for found in ordered(roots):
            if found.op == "constant":
                values[found] = self.constant(found.data)
            elif found.op == "lookup":
                values[found] = self.lookup(self.at(parameters, found.data[0]), found.data[1], values[found.args[0]])
            elif found.args and found.op != "beside":
                values[found] = getattr(self, str(PRIMITIVES[found.op].llvm))(*[values[arg] for arg in found.args])
            else:
                values[found] = leaf(found)
        return [values[root] for root in roots]

    def add(self, a: Value, b: Value) -> Value:
        return self.builder.fadd(a, b, flags=self.flags)

    def sub(self, a: Value, b: Value) -> Value:
        return self.builder.fsub(a, b, flags=self.flags)

    def mul(self, a: Value, b: Value) -> Value:
        return self.builder.fmul(a, b, flags=self.flags)

    def div(self, a: Value, b: Value) -> Value:
        return self.builder.fdiv(a, b)

    def square(self, a: Value) -> Value:
        return self.mul(a, a)

    def _intrinsic(self, name: str, a: Value) -> Value:
        signature = ir.FunctionType(self.vector, [self.vector])
        name = f"llvm.{name}.v{self.lanes}f{self.bits}"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), [a])

    def sqrt(self, a: Value) -> Value:
        return self._intrinsic("sqrt", a)

    def abs(self, a: Value) -> Value:
        return self._intrinsic("fabs", a)

    def floor(self, a: Value) -> Value:
        return self._intrinsic("floor", a)

    def round(self, a: Value) -> Value:
        return self._intrinsic("rint", a)

    def if_less(self, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), then, otherwise)

    def if_equal(self, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered("==", a, b), then, otherwise)

    def _integer(self, value: int) -> Value:
        return self.integers([value] * self.lanes)

    def power_of_two(self, whole: Value) -> Value:
        # Adding 2^fraction_bits leaves the biased exponent in the low bits, and is defined for NaN too.
        bias = 2 ** (self.bits - self.fraction_bits - 2) - 1
        biased = self.builder.fadd(whole, self.constant(2.0**self.fraction_bits + bias))
        shifted = self.builder.shl(self.builder.bitcast(biased, self.integers), self._integer(self.fraction_bits))
        return self.builder.bitcast(shifted, self.vector)

    def _integer_exponent(self, a: Value) -> Value:
        root_half = np.array(math.sqrt(0.5), f"float{self.bits}").view(f"int{self.bits}").item()
        above = self.builder.sub(self.builder.bitcast(a, self.integers), self._integer(root_half))
        return self.builder.ashr(above, self._integer(self.fraction_bits))

    def exponent(self, a: Value) -> Value:
        return self.builder.sitofp(self._integer_exponent(a), self.vector)

    def mantissa(self, a: Value) -> Value:
        exponent = self.builder.shl(self._integer_exponent(a), self._integer(self.fraction_bits))
        return self.builder.bitcast(self.builder.sub(self.builder.bitcast(a, self.integers), exponent), self.vector)

    def lookup(self, table: Value, size: int, piece: Value) -> Value:
        builder = self.builder
        indices = builder.fptosi(piece, ir.VectorType(_LANE, self.lanes))
        if size == self.register_lanes == 16 and self.lanes % size == 0:
            return self._permute(table, indices)
        result = self.vector(ir.Undefined)
        for lane in map(_LANE, range(self.lanes)):
            entry = builder.load(builder.gep(table, [builder.extract_element(indices, lane)]))
            result = builder.insert_element(result, entry, lane)
        return result

    def _permute(self, table: Value, indices: Value) -> Value:
        """A lookup in a table that fills one AVX-512 register."""
        builder, floats, integers = self.builder, ir.VectorType(self.scalar, 16), ir.VectorType(_LANE, 16)
        signature = ir.FunctionType(floats, [floats, integers])
        permute = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512.permvar.sf.512")
        entries = builder.load(builder.bitcast(table, floats.as_pointer()), align=4)
        parts = [
            builder.call(
                permute, [entries, builder.shuffle_vector(indices, indices, integers(list(range(first, first + 16))))]
            )
            for first in range(0, self.lanes, 16)
        ]
        while len(parts) > 1:
            count = 2 * parts[0].type.count
            both = ir.VectorType(_LANE, count)(list(range(count)))
            parts = [builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

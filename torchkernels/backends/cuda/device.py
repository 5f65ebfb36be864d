# mypy: disable-error-code="no-untyped-def"
"""What generated kernels call. Triton gives annotations a meaning, so most arguments have none."""

import torch
import triton
import triton.language as tl

PORTABLE = tl.constexpr(bool(triton.knobs.runtime.interpret) or torch.version.hip is not None)
"""The interpreter and ROCm take no PTX."""


@triton.jit
def log2(x):
    if PORTABLE or x.dtype != tl.float32:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def divide(x, y):
    if PORTABLE or y.dtype != tl.float32:
        return x / y
    else:
        return x * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [y], tl.float32, True, 1)


@triton.jit
def sqrt(x):
    """In float64, two Newton steps from a 20-bit estimate. Triton's root branches, and so serialises a tile."""
    if x.dtype == tl.float32:
        return tl.sqrt(x)
    else:
        if PORTABLE:
            estimate = ((1 / tl.sqrt(x)).to(tl.int64, bitcast=True) >> 32 << 32).to(tl.float64, bitcast=True)
        else:
            estimate = tl.inline_asm_elementwise("rsqrt.approx.ftz.f64 $0, $1;", "=d,d", [x], tl.float64, True, 1)
        root, half = x * estimate, 0.5 * estimate
        root += root * (0.5 - root * half)
        root += half * (x - root * root)
        # 0 and infinity are their own roots, and subnormal numbers count as 0.
        top = (x.to(tl.int64, bitcast=True) >> 32).to(tl.int32)
        return tl.where(((top & 0x7FF00000) == 0) | (top == 0x7FF00000), x, root)


@triton.jit
def power_of_two(whole):
    """For float64. Adding 2⁵² leaves the biased exponent in the low bits."""
    biased = whole + tl.full((), 2.0**52 + 1023, tl.float64)
    return (biased.to(tl.int64, bitcast=True) << 52).to(tl.float64, bitcast=True)


@triton.jit
def small_integer(x):
    """A whole number under 256 as an integer, without a conversion instruction."""
    if x.dtype == tl.float32:
        return (x + 8388608.0).to(tl.int32, bitcast=True) & 255
    else:
        return x.to(tl.int32)


@triton.jit
def gather(pointers):
    """A load that leaves its tile in registers: tl.load would rearrange it through shared memory."""
    if PORTABLE:
        return tl.load(pointers)
    elif pointers.dtype.element_ty == tl.float32:
        return tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [pointers.to(tl.int64)], tl.float32, True, 1
        )
    else:
        return tl.inline_asm_elementwise(
            "ld.global.nc.f64 $0, [$1];", "=d,l", [pointers.to(tl.int64)], tl.float64, True, 1
        )


@triton.jit
def laid_out_like(x, anchor):
    """x, in the tensor cores' register layout that `anchor` has. Triton would otherwise pick a slow one."""
    if PORTABLE:
        return x
    elif x.dtype == tl.float32:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f,f", [x, anchor], tl.float32, True, 1)
    else:
        return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d,d", [x, anchor], tl.float64, True, 1)


@triton.jit
def computed_once(x):
    """x, behind a fence: Triton would otherwise evaluate the whole formula again for each product that uses it."""
    if PORTABLE:
        return x
    elif x.dtype == tl.float16:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float16, False, 2)
    else:
        return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [x], tl.float64, False, 1)


@triton.jit
def float16_scales(largest):
    """The power of two that takes `largest` to the top of float16's range, and the one just under `largest`."""
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) & 255, 29)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def power_and_rest(x):
    """x as a power of two, which is not tiny, and the other factor."""
    if x.dtype == tl.float32:
        power = float16_scales(x)[1]
        return power, tl.div_rn(x, power)
    else:
        power = (tl.maximum((x.to(tl.int64, bitcast=True) >> 52) & 2047, 29) << 52).to(tl.float64, bitcast=True)
        return power, x / power


@triton.jit
def halves(x):
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def tile_product(tile, largest, operand, WIDTH: tl.constexpr):
    """tile @ operand, where `operand` points at the rows that `conversions.pack` wrote for the tile's columns.

    In float32 both are split into two float16 halves. Each row of the tile is scaled by its `largest` entry, so
    unbounded kernels and far tails keep their relative accuracy.
    """
    row, column = tl.arange(0, tile.shape[1])[:, None], tl.arange(0, WIDTH)[None, :]
    if tile.dtype == tl.float64:
        return tl.dot(computed_once(tile), tl.load(operand + row * WIDTH + column), out_dtype=tl.float64)
    else:
        scale, unit = float16_scales(largest)
        high, low = halves(tile * scale)
        high, low = computed_once(high), computed_once(low)
        operand_high = tl.load(operand + row * (2 * WIDTH) + column)
        operand_low = tl.load(operand + row * (2 * WIDTH) + WIDTH + column)
        return tl.dot(high, operand_high, tl.dot(high, operand_low, tl.dot(low, operand_high))) * (unit * 2.0**-28)


@triton.jit
def unscaled(product, largest):
    """Undoes the scaling of each column by `conversions.pack`."""
    if product.dtype == tl.float64:
        return product
    else:
        return product * float16_scales(largest)[1][None, :]

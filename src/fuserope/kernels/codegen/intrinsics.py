"""What the handwritten kernels need to run both on a GPU and in Triton's interpreter."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads annotations as its own types, so only compile-time constants have them.

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fuserope.kernels.codegen.triton_section import PREFETCH_PTX
from fuserope.kernels.target import interpreting

# The interpreter has no libdevice, truncates where it should round to bfloat16, and mishandles
# bfloat16's denormals.
INTERPRETED = tl.constexpr(interpreting())
_PREFETCH = tl.constexpr(PREFETCH_PTX)


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """The float32 `x` at the precision of `dtype`, still as float32."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = tl.where(x != x, x, bits.to(tl.float32, bitcast=True))
    else:
        result = x.to(dtype).to(tl.float32)
    return result


@triton.jit
def store(pointer, x, mask=None):
    """Store the float32 `x`, rounded to the type of the memory."""
    if INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        bits = tl.where(x != x, 0x7FC0, rounded(x, tl.bfloat16).to(tl.uint32, bitcast=True) >> 16)
        tl.store(pointer, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(pointer, x.to(pointer.dtype.element_ty), mask)


@triton.jit
def widened(x):
    """What was loaded, as float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        result = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def exp(x):
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def rsqrt(x):
    return tl.rsqrt(x) if INTERPRETED else libdevice.rsqrt(x)


@triton.jit
def silu(x):
    return tl.div_rn(x, 1.0 + exp(x * -1.0))


@triton.jit
def log(x):
    return tl.log(x) if INTERPRETED else libdevice.log(x)


@triton.jit
def fma(a, b, c):
    """The interpreter's own would round the product."""
    if INTERPRETED:
        result = (tl.cast(a, tl.float64) * tl.cast(b, tl.float64) + c).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def exp2(x, flushes: tl.constexpr = True):
    """The hardware's approximation, which flushes denormals, or CUDA's `exp2f`, which does not."""
    if INTERPRETED:
        result = tl.exp2(x)
    else:
        text: tl.constexpr = "ex2.approx.ftz.f32 $0, $1;" if flushes else "ex2.approx.f32 $0, $1;"
        result = tl.inline_asm_elementwise(text, "=r,r", [x], x.dtype, True, 1)
    return result


@triton.jit
def log2(x):
    """The hardware's approximation."""
    if INTERPRETED:
        result = tl.log2(x)
    else:
        result = tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
    return result


@triton.jit
def reciprocal(x):
    """The hardware's approximation, which flushes denormals."""
    if INTERPRETED:
        result = 1.0 / x
    else:
        result = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1
        )
    return result


@triton.jit
def dot(a, b, total):
    """On tensor cores, with `a` rounded to the 16 bits of `b`."""
    if INTERPRETED:
        result = tl.dot(rounded(widened(a), b.dtype), widened(b), total)
    else:
        result = tl.dot(a.to(b.dtype), b, total)
    return result


@triton.jit
def _itself(x):
    return x


loop_bound = (lambda x: x.handle.data.item()) if interpreting() else _itself
"""The interpreter of Triton 3.6 cannot count to a tensor."""


@triton.jit
def opaque(x):
    """Hides where `x` comes from, since Triton reorders the sum of a dot that depends on bytes."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)
    return x


@triton.jit
def flushing_product(a, b):
    """`a * b`, with zeros for denormal operands and results."""
    if INTERPRETED:
        result = a * b
    else:
        text: tl.constexpr = "mul.rn.ftz.f32 $0, $1, $2;"
        result = tl.inline_asm_elementwise(text, "=r,r,r", [a, b], a.dtype, True, 1)
    return result


@triton.jit
def prefetch(pointer, count):
    """One thread asks for `count` elements to be in the L2 cache, if they are aligned vectors."""
    size = tl.cast(count, tl.int32) * (pointer.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
    tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [pointer, size], tl.int32, False, 1)

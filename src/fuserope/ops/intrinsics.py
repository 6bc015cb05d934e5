"""What the handwritten kernels need to run both on a GPU and in Triton's interpreter."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads annotations as its own types, so only compile-time constants have them.

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fuserope.kernels.target import interpreting

# The interpreter has no libdevice, truncates where it should round to bfloat16, and mishandles
# bfloat16's denormals.
INTERPRETED = tl.constexpr(interpreting())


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

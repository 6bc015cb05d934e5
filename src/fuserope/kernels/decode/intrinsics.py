"""Triton functions that give ATen's bits on CUDA, and that also run in Triton's interpreter."""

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
def number(BITS: tl.constexpr):
    return tl.full((), BITS, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def column(x, COLUMN: tl.constexpr):
    """One column of a narrow matrix."""
    if x.shape[1] == 1:
        result = tl.reshape(x, (x.shape[0],))
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        result = column(odd if COLUMN % 2 else even, COLUMN // 2)
    return result


@triton.jit
def product(a, b):
    """See `Target.pairs_products`."""
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], a.dtype, True, 1)


@triton.jit
def exp(x):
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def rsqrt(x):
    return tl.rsqrt(x) if INTERPRETED else libdevice.rsqrt(x)


@triton.jit
def log1p(x):
    return tl.log(1 + x.to(tl.float64)).to(tl.float32) if INTERPRETED else libdevice.log1p(x)


@triton.jit
def sigmoid(x):
    return tl.div_rn(1.0, 1.0 + exp(x * -1.0))


@triton.jit
def silu(x):
    return tl.div_rn(x, 1.0 + exp(x * -1.0))


@triton.jit
def softplus(x, beta, threshold):
    return tl.where(x * beta > threshold, x, tl.div_rn(log1p(exp(x * beta)), beta))


@triton.jit
def halves(x):
    """The upper and the lower rows of a matrix."""
    return tl.split(tl.permute(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0)))


@triton.jit
def chain(total, x):
    """Add to `total` each block of `x`'s rows that is as high as it is, from first to last."""
    if x.shape[0] == total.shape[0]:
        result = total + x
    else:
        upper, lower = halves(x)
        result = chain(chain(total, upper), lower)
    return result


@triton.jit
def fold(x):
    """Sum the rows of a matrix by adding its lower half to its upper half, again and again."""
    if x.shape[0] == 1:
        result = tl.reshape(x, (x.shape[1],))
    else:
        result = fold(tl.sum(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), 0))
    return result


@triton.jit
def ordered_sum(x, THREADS: tl.constexpr, VECTORS: tl.constexpr):
    """Sum the rows of a matrix in the order of ATen's CUDA kernel: see `orders.SumOrder`."""
    COLUMNS: tl.constexpr = x.shape[1]
    SUMS: tl.constexpr = min(4 * THREADS, x.shape[0])
    sums = chain(tl.zeros((SUMS, COLUMNS), tl.float32), x)
    if VECTORS:
        sums = tl.permute(tl.reshape(sums, (THREADS, 4, COLUMNS)), (1, 0, 2))
        sums = tl.reshape(sums, (SUMS, COLUMNS))
    return fold(chain(tl.zeros((THREADS, COLUMNS), tl.float32), sums))

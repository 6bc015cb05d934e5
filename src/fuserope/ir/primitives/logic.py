"""Comparisons, selection, operations on integers, and the bits of 8-bit floats."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fuserope.ir.primitives.entry import Helper, Logic

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}

# Kernels hold an 8-bit float as its bits. The GPU's own conversion needs sm_89 and saturates.
# Adding `tiny` rounds a number below the least normal one, and leaves the result in the low bits.
_FLOAT8 = """
@triton.jit
def float8(x, DIGITS: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr):
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    odd = (size >> (23 - DIGITS)) & 1
    normal = (size - ((127 - BIAS) << 23) + (1 << (22 - DIGITS)) - 1 + odd) >> (23 - DIGITS)
    tiny = tl.full((1, 1), (151 - BIAS - DIGITS) << 23, tl.int32)
    small = (tl.abs(x) + tiny.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - tiny
    code = tl.where(size < ((128 - BIAS) << 23), small, tl.minimum(normal, TOP))
    return (tl.where(size > 0x7F800000, 0x7F, code) | ((bits >> 24) & 0x80)).to(tl.uint8)
"""


def _float8(dtype: torch.dtype, digits: int, bias: int, top: int) -> Logic:
    """The entry of a conversion to float8. `top` is the code for a number that is too large."""
    text = Helper(f"float8({{}}, {digits}, {bias}, {top})", _FLOAT8)
    return Logic(partial(Tensor.to, dtype=dtype), {"any": text})


ENTRIES = {
    **{
        name: Logic(getattr(torch, name), {"any": f"{{}} {sign} {{}}"})
        for name, sign in (COMPARISONS | BITWISE).items()
    },
    "select": Logic(torch.where, {"any": "tl.where({}, {}, {})"}),
    # The divisor is positive. Triton's division rounds towards zero.
    "floor_divide": Logic(
        torch.floor_divide, {"any": "{0} // {1} - ({0} % {1} < 0).to({0}.dtype)"}
    ),
    "remainder": Logic(torch.remainder, {"any": "{0} % {1} + tl.where({0} % {1} < 0, {1}, 0)"}),
    "e4m3": _float8(torch.float8_e4m3fn, 3, 7, 0x7F),
    "e4m3_saturated": _float8(torch.float8_e4m3fn, 3, 7, 0x7E),
    "e5m2": _float8(torch.float8_e5m2, 2, 15, 0x7C),
}

"""Pointwise operations that round once.

Kernels are compiled without contraction, so `a * b + c` rounds twice, as eager does.
"""

from __future__ import annotations

import functools
import operator
import struct

import torch
from torch import Tensor

from fuserope.ir import expr
from fuserope.ir.primitives.entry import Arithmetic, Helper

_LIBDEVICE = "from triton.language.extra import libdevice\n"
_PRODUCT = """
@triton.jit
def product(a, b):
    tl.static_assert(a.dtype == tl.float32 and b.dtype == tl.float32)
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], a.dtype, True, 1)
"""

# Triton's own rsqrt flushes denormals, and CUDA's rsqrtf does not.
_RSQRT = """
@triton.jit
def rsqrt(x):
    tl.static_assert(x.dtype == tl.float32)
    return tl.inline_asm_elementwise("rsqrt.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
"""


# The coefficients of CUDA 13's `erff`, for arguments from about 1 on and for smaller ones.
_ERF_LARGE = 0x38EB4C3A, 0xBAAE005B, 0x3C09919F, 0xBD24D99A, 0x3E235519, 0x3F69B4F9, 0x3F210A14
_ERF_SMALL = 0x38B1E96A, 0xBA574D20, 0x3BAAD5EA, 0xBCDC1BE7, 0x3DE718AF, 0xBEC093AC, 0x3E0375D3
_ERF = """
@triton.jit
def erf(x):
    size = tl.abs(x)
    large = size >= {}
    t, u = tl.where(large, size, x * x), tl.where(large, size * -1.0, x)
    p = {}
    r = tl.fma(p, u, u)
    e = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [r], tl.float32, True, 1)
    return tl.where(large, tl.where(x < 0, e - 1.0, 1.0 - e), r)
"""
_INTERPRETED_POWER = """
@triton.jit
def power(x, y):
    size = tl.exp(y.to(tl.float64) * tl.log(tl.abs(x).to(tl.float64))).to(x.dtype)
    sign = tl.where(y % 2 == 0, 1.0, tl.where(y % 1 == 0, -1.0, float("nan")))
    return tl.where(x < 0, size * sign, size)
"""


def _erf_of_cuda_13() -> Helper:
    def number(bits: int) -> float:
        return float(struct.unpack("f", struct.pack("I", bits))[0])

    terms = [f"tl.where(large, {number(a)}, {number(b)})" for a, b in zip(_ERF_LARGE, _ERF_SMALL)]
    polynomial = functools.reduce("tl.fma({}, t, {})".format, terms)
    return Helper("erf({})", _ERF.format(number(0x3F8060FE), polynomial))


def _from_libdevice(name: str, interpreted: str = "") -> dict[str, str | Helper]:
    """The interpreter lacks some functions. `interpreted` then computes them from a float64."""
    stand_in = f"({interpreted.format('{0}.to(tl.float64)')}).to({{0}}.dtype)"
    return {
        "interpreter": stand_in if interpreted else f"tl.{name}({{}})",
        "any": Helper(f"libdevice.{name}({{}})", _LIBDEVICE),
    }


def _extreme(name: str, sign: str) -> Arithmetic:
    """The entry of a maximum or a minimum that propagates NaN."""

    def reference(a: Tensor, b: Tensor | float) -> Tensor:
        return a.clamp_min(b) if sign == ">" else a.clamp_max(b)

    first = f"({{0}} {sign} {{1}}) | ({{0}} != {{0}})"
    triton = {
        "interpreter": f"tl.where({first}, {{0}}, {{1}})",
        "any": f"tl.{name}({{}}, {{}}, tl.PropagateNan.ALL)",
    }
    return Arithmetic(reference, triton)


ENTRIES = {
    "neg": Arithmetic(
        reference=torch.neg,
        triton={
            "integer": "-{}",
            "any": "{} * -1.0",
        },  # -x is compiled as 0 - x, which is wrong for 0
        cpp="-{}",
        simplified=expr.neg,
    ),
    "add": Arithmetic(operator.add, {"any": "{} + {}"}, "{} + {}", expr.add),
    "sub": Arithmetic(
        reference=operator.sub,
        triton={"any": "{} - {}"},
        cpp="{} - {}",
        simplified=expr.sub,
    ),
    "mul": Arithmetic(
        reference=operator.mul,
        triton={"paired float32": Helper("product({}, {})", _PRODUCT), "any": "{} * {}"},
        cpp="{} * {}",
        simplified=expr.mul,
    ),
    "div": Arithmetic(
        reference=torch.div,
        triton={"float32": "tl.div_rn({}, {})", "any": "{} / {}"},
        cpp="{} / {}",
        simplified=expr.div,
    ),
    "fma": Arithmetic(
        reference=lambda a, b, c: a * b + c,
        triton={
            "interpreter float32": "({0}{w} * {1}{w} + {2}{w}).to(tl.float32)".replace(
                "{w}", ".to(tl.float64)"
            ),
            "any": "tl.fma({}, {}, {})",
        },
        cpp="fused({}, {}, {})",
    ),
    "sqrt": Arithmetic(
        reference=torch.sqrt,
        triton={"float32": "tl.sqrt_rn({})", "any": "tl.sqrt({})"},
        cpp="root({})",
    ),
    "rsqrt": Arithmetic(
        reference=torch.rsqrt,
        triton={"cuda float32": Helper("rsqrt({})", _RSQRT), **_from_libdevice("rsqrt")},
        cpp="1 / root({})",
    ),
    "cosine": Arithmetic(torch.cos, _from_libdevice("cos")),
    "sine": Arithmetic(torch.sin, _from_libdevice("sin")),
    "exponential": Arithmetic(torch.exp, _from_libdevice("exp")),
    "logarithm": Arithmetic(torch.log, _from_libdevice("log")),
    "logarithm_1p": Arithmetic(
        reference=torch.log1p,
        triton=_from_libdevice("log1p", "tl.log(1 + {})"),
    ),
    "hyperbolic_tangent": Arithmetic(
        reference=torch.tanh,
        triton=_from_libdevice("tanh", "1 - 2 / (tl.exp(2 * {}) + 1)"),
    ),
    "error_function": Arithmetic(torch.erf, _from_libdevice("erf")),
    "error_function_13": Arithmetic(
        reference=torch.erf,
        triton={"cuda float32": _erf_of_cuda_13(), **_from_libdevice("erf")},
    ),
    "power": Arithmetic(
        reference=torch.pow,
        triton={
            "interpreter": Helper("power({}, {})", _INTERPRETED_POWER),
            "any": Helper("libdevice.pow({}, {})", _LIBDEVICE),
        },
    ),
    "abs": Arithmetic(torch.abs, {"any": "tl.abs({})"}, "magnitude({})"),
    "larger": _extreme("maximum", ">"),
    "smaller": _extreme("minimum", "<"),
    "larger_number": Arithmetic(
        reference=torch.fmax,
        triton={"interpreter": "tl.where({1} > {0}, {1}, {0})", "any": "tl.maximum({}, {})"},
    ),
    "clamp_min": Arithmetic(
        reference=torch.clamp_min,
        triton={"any": "tl.where({0} < {1}, {1}, {0})"},
        cpp="{0} < {1} ? {1} : {0}",
    ),
}

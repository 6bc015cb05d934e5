"""Pointwise operations that round once.

Kernels are compiled without contraction, so `a * b + c` rounds twice, as eager does.
"""

from __future__ import annotations

import operator

import torch

from fuserope.ir import expr
from fuserope.ir.primitives.entry import Arithmetic, Helper
from fuserope.ir.values import Value, pointwise, times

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


def _from_libdevice(name: str) -> dict[str, str | Helper]:
    return {"interpreter": f"tl.{name}({{}})", "any": Helper(f"libdevice.{name}({{}})", _LIBDEVICE)}


def _div_derivative(value: Value, gradient: Value, position: int) -> Value:
    share = pointwise("div", gradient, value.args[1])
    return share if position == 0 else pointwise("neg", times(share, value))


def _sqrt_derivative(value: Value, gradient: Value, _: int) -> Value:
    """No gradient at the root of 0, as for `vector_norm`."""
    slope = pointwise("div", times(gradient, 0.5), value)
    return pointwise("keep_if_at_least", slope, value, torch.finfo(value.dtype).tiny)


ENTRIES = {
    "neg": Arithmetic(
        reference=torch.neg,
        triton={"any": "{} * -1.0"},  # -x is compiled as 0 - x, which is wrong for 0
        cpp="-{}",
        derivative=lambda v, g, _: pointwise("neg", g),
        simplified=expr.neg,
    ),
    "add": Arithmetic(operator.add, {"any": "{} + {}"}, "{} + {}", lambda v, g, _: g, expr.add),
    "sub": Arithmetic(
        reference=operator.sub,
        triton={"any": "{} - {}"},
        cpp="{} - {}",
        derivative=lambda v, g, i: pointwise("neg", g) if i else g,
        simplified=expr.sub,
    ),
    "mul": Arithmetic(
        reference=operator.mul,
        triton={"paired float32": Helper("product({}, {})", _PRODUCT), "any": "{} * {}"},
        cpp="{} * {}",
        derivative=lambda v, g, i: times(g, v.args[1 - i]),
        simplified=expr.mul,
    ),
    "div": Arithmetic(
        reference=torch.div,
        triton={"float32": "tl.div_rn({}, {})", "any": "{} / {}"},
        cpp="{} / {}",
        derivative=_div_derivative,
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
        cpp="{} * {} + {}",
        derivative=lambda v, g, i: g if i == 2 else times(g, v.args[1 - i]),
    ),
    "sqrt": Arithmetic(
        reference=torch.sqrt,
        triton={"float32": "tl.sqrt_rn({})", "any": "tl.sqrt({})"},
        cpp="std::sqrt({})",
        derivative=_sqrt_derivative,
    ),
    "rsqrt": Arithmetic(
        reference=torch.rsqrt,
        triton={"cuda float32": Helper("rsqrt({})", _RSQRT), **_from_libdevice("rsqrt")},
        cpp="1 / std::sqrt({})",
        derivative=lambda v, g, _: times(g, v, v, v, -0.5),
    ),
    "cosine": Arithmetic(
        reference=torch.cos,
        triton=_from_libdevice("cos"),
        cpp="std::cos({})",
        derivative=lambda v, g, _: times(g, pointwise("sine", *v.args), -1),
    ),
    "sine": Arithmetic(
        reference=torch.sin,
        triton=_from_libdevice("sin"),
        cpp="std::sin({})",
        derivative=lambda v, g, _: times(g, pointwise("cosine", *v.args)),
    ),
    "clamp_min": Arithmetic(
        reference=torch.clamp_min,
        triton={"any": "tl.where({0} < {1}, {1}, {0})"},
        cpp="{0} < {1} ? {1} : {0}",
        derivative=lambda v, g, i: pointwise("keep_if_at_least", g, v.args[i], v.args[1 - i]),
    ),
    "keep_if_at_least": Arithmetic(
        reference=lambda x, value, bound: torch.where(value >= bound, x, 0),
        triton={"any": "tl.where({1} >= {2}, {0}, 0.0)"},
        cpp="{1} >= {2} ? {0} : 0",
        derivative=lambda v, g, i: times(g, 0) if i else pointwise(v.op, g, *v.args[1:]),
    ),
}

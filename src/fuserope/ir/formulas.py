"""Library ops, and the arithmetic that ATen's CUDA kernels do for each.

Their bits depend on more than the operands' values: on the order of a sum, on which product is
contracted into an FMA, and on CPU on where vector loops end. So they stay single nodes of a plan,
with the strides that eager gave their operands. The PyTorch form of a plan calls ATen on exactly
that layout. A kernel uses the formula below, after a probe has shown that ATen agrees with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuserope.ir import values
from fuserope.ir.sizes import Shape
from fuserope.ir.values import Value, cast, pointwise, reduce, wide

NORMS = ("rms_norm", "layer_norm")
REDUCTIONS = ("sum", "mean", "var", "norm2", *NORMS)
VECTORISED_WIDTH = 128
"""From this many channels on, ATen's CUDA reductions read a row in vectors."""


def library(
    op: str, args: Sequence[Value], strides: Sequence[Shape], shape: Shape, dtype: torch.dtype
) -> Value:
    """`strides` has an entry for each leading argument whose layout matters."""
    return values.make(op, args, strides, shape, dtype)


def is_library(value: Value) -> bool:
    return value.op in _FORMULAS


def variants(value: Value) -> int:
    """How many ways there are to contract the formula. ATen's depends on its build."""
    return {"complex_mul": 4, "addcmul": 2, "div_by_number": 2}.get(value.op, 1)


def expand(value: Value, choice: Any = None) -> Value:
    """A library op as primitives. `choice` is an order for a reduction, else a variant's number."""
    if not is_library(value):
        return value
    operands = [cast(arg, wide(value.dtype)) for arg in value.args]
    return cast(_FORMULAS[value.op](choice, *operands), value.dtype)


def _mul(a: Value, b: Value | float) -> Value:
    return pointwise("mul", a, b)


def _complex_mul(variant: int | None, x: Value, y: Value) -> Value:
    (a, b), (c, d), variant = values.components(x), values.components(y), variant or 0
    if variant & 2:
        real = pointwise("fma", pointwise("neg", b), d, _mul(a, c))
    else:
        real = pointwise("fma", a, c, pointwise("neg", _mul(b, d)))
    imag = pointwise("fma", b, c, _mul(a, d)) if variant & 1 else pointwise("fma", a, d, _mul(b, c))
    return values.cat([real, imag], len(real.shape) - 1)


def _addcmul(variant: int | None, a: Value, b: Value, c: Value, scale: Value) -> Value:
    if variant or scale is values.number(1):
        return pointwise("fma", _mul(b, scale), c, a)
    return pointwise("fma", _mul(b, c), scale, a)


def _div_by_number(variant: int | None, x: Value, divisor: Value) -> Value:
    one = values.full(1, (), x.dtype if variant else torch.float64)
    return _mul(x, cast(pointwise("div", one, divisor), x.dtype))


def _matmul_by_two(_: None, x: Value, y: Value) -> Value:
    (a, b), (c, d) = values.components(x), values.components(y, -2)
    return pointwise("fma", b, d, _mul(a, c))


def _squares(x: Value, order: Any) -> Value:
    return reduce(x, "squares", order) if order else reduce(_mul(x, x))


def _divided(x: Value, count: int) -> Value:
    return _mul(x, 1 / count) if count & (count - 1) == 0 else pointwise("div", x, count)


def _variance(_: None, x: Value, correction: Value) -> Value:
    centred = pointwise("sub", x, _divided(reduce(x), x.shape[-1]))
    return _divided(_squares(centred, None), x.shape[-1] - int(_number(correction)))


def _number(value: Value) -> float:
    return float(values.in_order([value])[0].attrs[0])


def _inverse_deviation(squares: Value, count: int, eps: Value) -> Value:
    return pointwise("rsqrt", pointwise("add", _divided(squares, count), eps))


def _rms_norm(order: Any, x: Value, weight: Value, eps: Value) -> Value:
    return _mul(_mul(_inverse_deviation(_squares(x, order), x.shape[-1], eps), x), weight)


def _layer_norm(order: Any, x: Value, weight: Value, bias: Value, eps: Value) -> Value:
    count = x.shape[-1]
    mean = reduce(x, "mean", order) if order else _divided(reduce(x), count)
    centred = pointwise("sub", x, mean)
    squares = reduce(x, "deviations", order) if order else _squares(centred, None)
    scale = _inverse_deviation(squares, count, eps)
    if bias.op == "number":
        return _mul(_mul(scale, centred), weight)
    if weight.op == "number":
        return pointwise("fma", scale, centred, bias)
    return pointwise("fma", _mul(scale, centred), weight, bias)


# An absent weight is the number 1, and an absent bias the number 0.
_FORMULAS: dict[str, Callable[..., Value]] = {
    "complex_mul": _complex_mul,
    "addcmul": _addcmul,
    "add_scaled": lambda _, a, b, alpha: pointwise("fma", b, alpha, a),
    "div_by_number": _div_by_number,
    "matmul_by_two": _matmul_by_two,
    "cpu_sqrt": lambda _, x: pointwise("sqrt", x),
    "narrow_rsqrt": lambda _, x: pointwise("rsqrt", x),
    "narrow_root": lambda _, x, power: pointwise("sqrt" if _number(power) > 0 else "rsqrt", x),
    "cos": lambda _, x: pointwise("cosine", x),
    "sin": lambda _, x: pointwise("sine", x),
    "var": _variance,
    "sum": lambda order, x: reduce(x, "sum", order),
    "mean": lambda order, x: _mul(reduce(x, "sum", order), 1 / x.shape[-1]),
    "norm2": lambda order, x: pointwise("sqrt", _squares(x, order)),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
}

"""Library ops, and the arithmetic that ATen's CUDA kernels do for each.

Their bits depend on more than the operands' values: on the order of a sum, on which product is
contracted into an FMA, and on CPU on where vector loops end. So they stay single nodes of a plan,
whose `attrs` are the strides that eager gave their operands. The PyTorch form of a plan calls ATen
on exactly that layout. A kernel uses the formula below, once a probe has shown that ATen agrees.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.ir import values
from fuserope.ir.attributes import Cascade, Combiner, Slices, Tail
from fuserope.ir.primitives import functions, images, softmax
from fuserope.ir.primitives.entry import Library
from fuserope.ir.values import Value, cast, opmath_dtype, pointwise, reduce, times

NORMS = ("rms_norm", "layer_norm", "rms_scale", "layer_mean", "layer_scale")
"""The last three are the statistics that the CUDA kernels of the first two also return."""
MOMENTS = ("var", "std", "running_mean")
SUMS = ("sum", "sum_across")
"""For the second, eager's operand had the summed dimension in another place than the last."""
REDUCTIONS = (*SUMS, "mean", "norm2", *MOMENTS, *NORMS, *softmax.ENTRIES, *images.GROUP_NORMS)
CONTRACTIONS = ("sum_across", "matmul", "depthwise")
"""Only a decode step holds these."""
PRODUCTS = ("product", "batched_product")
"""Of few rows, in the order of cuBLAS."""
VECTORISED_WIDTH = 128
"""From this many channels on, ATen's CUDA reductions read a row in vectors."""
TRUE_DIVISION = "true division"
"""The choice for `div_by_number` on the CPU. CUDA multiplies by a reciprocal."""


def is_library(value: Value) -> bool:
    return value.op in ENTRIES


def expand(value: Value, choice: Any = None) -> Value:
    """A library op as primitives. `choice` is an order for a reduction, else a variant's number."""
    if not is_library(value):
        return value
    entry, math = ENTRIES[value.op], opmath_dtype(value.dtype)
    operands = [cast(arg, math) if entry.widens else arg for arg in value.args]
    return cast(entry.formula(choice, *operands), value.dtype)


def expand_all(value: Value) -> Value:
    """`value` with no library op left, in any order of summation. For recognition."""
    return values.rewrite([value], lambda _, new: expand(new))[value]


def _complex_mul(variant: int | Tail | None, x: Value, y: Value) -> Value:
    if isinstance(variant, Tail):
        return _complex_mul_on_cpu(variant.length, x, y)
    (a, b), (c, d), variant = values.components(x), values.components(y), variant or 0
    if variant & 2:
        real = pointwise("fma", pointwise("neg", b), d, times(a, c))
    else:
        real = pointwise("fma", a, c, pointwise("neg", times(b, d)))
    imag = (
        pointwise("fma", b, c, times(a, d)) if variant & 1 else pointwise("fma", a, d, times(b, c))
    )
    return values.cat([real, imag], len(real.shape) - 1)


def _complex_mul_on_cpu(tail: int, x: Value, y: Value) -> Value:
    (a, b), (c, d), dim = values.components(x), values.components(y), len(x.shape) - 2
    real = pointwise("sub", times(a, c), times(b, d))
    imag = pointwise("add", times(a, d), times(b, c))
    plain, start = values.cat([real, imag], dim + 1), x.shape[dim] - tail
    if not tail:
        return plain
    return values.put(plain, values.narrow(_complex_mul(0, x, y), dim, start, tail), dim, start, 1)


def _addcmul(variant: int | None, a: Value, b: Value, c: Value, scale: Value) -> Value:
    if variant or scale is values.number(1):
        return pointwise("fma", times(b, scale), c, a)
    return pointwise("fma", times(b, c), scale, a)


def _div_by_number(variant: int | str | None, x: Value, divisor: Value) -> Value:
    if variant == TRUE_DIVISION:
        return pointwise("div", x, divisor)
    one = values.full(1, (), x.dtype if variant else torch.float64)
    return times(x, cast(pointwise("div", one, divisor), x.dtype))


def _matmul_by_two(_: None, x: Value, y: Value) -> Value:
    (a, b), (c, d) = values.components(x), values.components(y, -2)
    return pointwise("fma", b, d, times(a, c))


def _matmul(_: None, x: Value, y: Value) -> Value:
    """An outer product, or a matrix and a vector."""
    (batch, rows, inner), columns = x.shape, y.shape[2]
    if inner == 1:
        return times(x, y)
    terms = times(values.reshape(x, (*x.shape, 1)), values.reshape(y, (batch, 1, inner, columns)))
    return values.reshape(reduce(terms, Combiner.SUM, None, axes=[2]), (batch, rows, columns))


def _product(order: Slices | None, x: Value, weight: Value, bias: Value) -> Value:
    """Of `x[m, k]` and `weight[k, n]`. The bias is added before the one rounding."""
    (rows, inner), columns = x.shape, weight.shape[1]
    terms = times(values.reshape(x, (rows, 1, inner)), values.permute(weight, (1, 0)))
    total = values.reshape(reduce(terms, Combiner.SUM, order), (rows, columns))
    return total if bias.op == "number" else pointwise("add", total, bias)


def _batched_product(order: Slices | None, a: Value, b: Value) -> Value:
    """A `bmm` of one vector with each matrix, from either side."""
    x, weight = (a, values.permute(b, (0, 2, 1))) if a.shape[1] == 1 else (b, a)
    terms = times(values.reshape(x, (a.shape[0], 1, a.shape[2])), weight)
    return values.reshape(reduce(terms, Combiner.SUM, order), (*a.shape[:2], b.shape[2]))


def _multiplied(_: torch.dtype, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    return torch.addmm(bias, x, weight) if isinstance(bias, Tensor) else torch.mm(x, weight)


def _depthwise(
    _: int | None, x: Value, weight: Value, bias: Value, stride: Value, dilation: Value
) -> Value:
    """The bias, and then one FMA for each tap."""
    step, apart, channels = (
        int(values.constant_of(stride)),
        int(values.constant_of(dilation)),
        (weight.shape[0], 1),
    )
    length = (x.shape[2] - (weight.shape[2] - 1) * apart - 1) // step + 1
    total = bias if bias.op == "number" else values.reshape(bias, channels)
    for place, tap in enumerate(values.components(weight)):
        columns = values.narrow(x, 2, place * apart, length, step)
        total = pointwise("fma", values.reshape(tap, channels), columns, total)
    return total


def _convolved(_: torch.dtype, x: Tensor, weight: Tensor, bias: Any, *steps: int) -> Tensor:
    given = bias if isinstance(bias, Tensor) else None
    return F.conv1d(x, weight, given, steps[0], 0, steps[1], groups=len(weight))


def _squares(x: Value, order: Any) -> Value:
    return reduce(x, Combiner.SUM_OF_SQUARES, order)


def _divided(x: Value, count: int) -> Value:
    return times(x, 1 / count) if count & (count - 1) == 0 else pointwise("div", x, count)


def _mean(order: Any, x: Value) -> Value:
    total, count = reduce(x, Combiner.SUM, order), x.shape[-1]
    return _divided(total, count) if isinstance(order, Cascade) else times(total, 1 / count)


def _moments(order: Any, x: Value) -> tuple[Value, Value]:
    """The mean, and the sum of squared deviations from it."""
    return reduce(x, Combiner.MEAN, order), reduce(x, Combiner.SQUARED_DEVIATIONS, order)


def _variance(order: Any, x: Value, correction: Value) -> Value:
    return _divided(_moments(order, x)[1], x.shape[-1] - int(values.constant_of(correction)))


def _inverse_deviation(squares: Value, count: int, eps: Value) -> Value:
    return pointwise("rsqrt", pointwise("add", _divided(squares, count), eps))


def _rms_scale(order: Any, x: Value, eps: Value) -> Value:
    return _inverse_deviation(_squares(x, order), x.shape[-1], eps)


def _rms_norm(order: Any, x: Value, weight: Value, eps: Value) -> Value:
    return times(times(_rms_scale(order, x, eps), x), weight)


def _layer_scale(order: Any, x: Value, eps: Value) -> Value:
    return _inverse_deviation(_moments(order, x)[1], x.shape[-1], eps)


def _layer_norm(order: Any, x: Value, weight: Value, bias: Value, eps: Value) -> Value:
    centred, scale = pointwise("sub", x, _moments(order, x)[0]), _layer_scale(order, x, eps)
    if bias.op == "number":
        return times(times(scale, centred), weight)
    if weight.op == "number":
        return pointwise("fma", scale, centred, bias)
    return pointwise("fma", times(scale, centred), weight, bias)


def _complex_product(_: torch.dtype, *pairs: Tensor) -> Tensor:
    a, b = (torch.view_as_complex(x.clone() if x.storage_offset() % 2 else x) for x in pairs)
    return torch.view_as_real(a * b)


def _by_torch(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The reference of a norm. An absent weight is the number 1, and an absent bias 0."""

    def reference(_: torch.dtype, x: Tensor, *rest: Any) -> Tensor:
        parameters = (given if isinstance(given, Tensor) else None for given in rest[:-1])
        return norm(x, x.shape[-1:], *parameters, rest[-1])

    return reference


def _layer_statistic(place: int, _: torch.dtype, x: Tensor, eps: float) -> Tensor:
    return torch.native_layer_norm(x, x.shape[-1:], None, None, eps)[place]


_SUM = Library(
    formula=lambda order, x: reduce(x, Combiner.SUM, order),
    reference=lambda dtype, x: x.sum(-1, keepdim=True, dtype=dtype),
)

ENTRIES = {
    **functions.ENTRIES,
    **softmax.ENTRIES,
    **images.ENTRIES,
    "complex_mul": Library(_complex_mul, _complex_product, variants=4),
    "addcmul": Library(_addcmul, lambda _, a, b, c, scale: torch.addcmul(a, b, c, value=scale), 2),
    "add_scaled": Library(
        formula=lambda _, a, b, alpha: pointwise("fma", b, alpha, a),
        reference=lambda _, a, b, alpha: torch.add(a, b, alpha=alpha),
    ),
    "div_by_number": Library(_div_by_number, lambda _, x, divisor: x / divisor, variants=2),
    # cuBLAS picks its kernel by shape, so a probe at another shape would prove no variant.
    "matmul_by_two": Library(_matmul_by_two, lambda _, a, b: torch.bmm(a, b), variants=0),
    "matmul": Library(_matmul, lambda _, a, b: torch.bmm(a, b), variants=0),
    "product": Library(_product, _multiplied),
    "batched_product": Library(_batched_product, lambda _, a, b: torch.bmm(a, b)),
    "depthwise": Library(_depthwise, _convolved),
    "cpu_sqrt": Library(lambda _, x: pointwise("sqrt", x), lambda _, x: x.sqrt()),
    "narrow_rsqrt": Library(lambda _, x: pointwise("rsqrt", x), lambda _, x: x.rsqrt()),
    "narrow_root": Library(
        formula=lambda _, x, power: pointwise(
            "sqrt" if values.constant_of(power) > 0 else "rsqrt", x
        ),
        reference=lambda _, x, power: x.pow(power),
    ),
    "cos": Library(lambda _, x: pointwise("cosine", x), lambda _, x: x.cos()),
    "sin": Library(lambda _, x: pointwise("sine", x), lambda _, x: x.sin()),
    "var": Library(_variance, lambda _, x, less: x.var(-1, keepdim=True, correction=less)),
    "std": Library(
        formula=lambda order, x, less: pointwise("sqrt", _variance(order, x, less)),
        reference=lambda _, x, less: x.std(-1, keepdim=True, correction=less),
    ),
    "running_mean": Library(
        formula=lambda order, x: _moments(order, x)[0],
        reference=lambda _, x: torch.var_mean(x, -1, keepdim=True)[1],
    ),
    **dict.fromkeys(SUMS, _SUM),
    "mean": Library(
        formula=_mean,
        reference=lambda dtype, x: x.mean(-1, keepdim=True, dtype=dtype),
    ),
    "norm2": Library(
        formula=lambda order, x: pointwise("sqrt", _squares(x, order)),
        reference=lambda dtype, x: torch.linalg.vector_norm(x, 2, -1, keepdim=True, dtype=dtype),
    ),
    "rms_norm": Library(_rms_norm, _by_torch(F.rms_norm)),
    "layer_norm": Library(_layer_norm, _by_torch(F.layer_norm)),
    "rms_scale": Library(
        _rms_scale, lambda _, x, eps: torch.ops.aten._fused_rms_norm(x, x.shape[-1:], None, eps)[1]
    ),
    "layer_mean": Library(lambda order, x, _: _moments(order, x)[0], partial(_layer_statistic, 1)),
    "layer_scale": Library(_layer_scale, partial(_layer_statistic, 2)),
}

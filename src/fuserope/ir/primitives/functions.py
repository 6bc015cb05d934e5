"""Activations and other functions of one element, as ATen's CUDA kernels spell them.

All are library ops: on CPU, a vector loop and its tail use different approximations, and disagree
about which of two zeros is the larger.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.ir import values
from fuserope.ir.primitives.entry import Library
from fuserope.ir.values import Value, pointwise, times

_ERROR_FUNCTIONS = "error_function", "error_function_13"


def _function(formula: Callable[..., Value], reference: Callable[..., Tensor]) -> Library:
    return Library(lambda _, *args: formula(*args), lambda _, *args: reference(*args))


def _primitive(op: str, reference: Callable[..., Tensor]) -> Library:
    return _function(partial(pointwise, op), reference)


def _one_plus(op: str, x: Value) -> Value:
    return pointwise("add", pointwise(op, x), 1)


def _over_logistic(numerator: Value | float, x: Value) -> Value:
    return pointwise("div", numerator, _one_plus("exponential", pointwise("neg", x)))


def _gelu(variant: int | None, x: Value) -> Value:
    return times(x, 0.5, _one_plus(_ERROR_FUNCTIONS[variant or 0], times(x, math.sqrt(0.5))))


def _gelu_by_tanh(x: Value) -> Value:
    inner = times(pointwise("fma", times(x, x, x), 0.044715, x), math.sqrt(2 / math.pi))
    return times(x, 0.5, _one_plus("hyperbolic_tangent", inner))


def _log_one_plus_exp(x: Value) -> Value:
    return pointwise("logarithm_1p", pointwise("exponential", x))


def _above(x: Value, bound: Value) -> Value:
    return values.compare("gt", x, values.filled(bound, x.shape, x.dtype))


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    scaled = times(x, beta)
    smooth = pointwise("div", _log_one_plus_exp(scaled), beta)
    return values.select(_above(scaled, threshold), x, smooth)


def _leaky_relu(x: Value, slope: Value) -> Value:
    return values.select(_above(x, values.number(0)), x, times(x, slope))


def _mish(x: Value) -> Value:
    return times(x, pointwise("hyperbolic_tangent", _log_one_plus_exp(x)))


def _silu_slope(gradient: Value, x: Value) -> Value:
    logistic = _over_logistic(1, x)
    return times(gradient, logistic, pointwise("fma", x, pointwise("sub", 1, logistic), 1))


def _tanh_slope(_: int | None, gradient: Value, y: Value) -> Value:
    """`tanh_backward`. It computes in the operands' dtype, so 16 bits round at each step."""
    if y.dtype.itemsize == 2:
        return times(gradient, pointwise("sub", 1, times(y, y)))
    return times(gradient, pointwise("fma", pointwise("neg", y), y, 1))


def _sum_of_products(variant: int, a: Value, b: Value | float, c: Value, d: Value) -> Value:
    """`a * b + c * d`. `variant` says which product the compiler has contracted into an FMA."""
    return pointwise("fma", a, b, times(c, d)) if variant else pointwise("fma", c, d, times(a, b))


def _gelu_slope(variant: int | None, gradient: Value, x: Value) -> Value:
    version, contraction = divmod(variant or 0, 2)
    below = _one_plus(_ERROR_FUNCTIONS[version], times(x, math.sqrt(0.5)))
    density = times(pointwise("exponential", times(x, -0.5, x)), 1 / math.sqrt(2 * math.pi))
    return times(gradient, _sum_of_products(contraction, below, 0.5, x, density))


def _gelu_by_tanh_slope(variant: int | None, gradient: Value, x: Value) -> Value:
    square, scale = times(x, x), math.sqrt(2 / math.pi)
    inner = times(pointwise("fma", times(square, x), 0.044715, x), scale)
    tanh = pointwise("hyperbolic_tangent", inner)
    outer = times(x, 0.5, pointwise("fma", pointwise("neg", tanh), tanh, 1))
    tripled = 3 * values.converted_number(0.044715, x.dtype)
    steepness = times(pointwise("fma", square, tripled, 1), scale)
    slope = _sum_of_products(variant or 0, pointwise("add", tanh, 1), 0.5, outer, steepness)
    return times(gradient, slope)


def _between(x: Value, low: Value, high: Value) -> Value:
    return pointwise("smaller", pointwise("larger", x, low), high)


def _relu6_of_shifted(x: Value) -> Value:
    return _between(pointwise("add", x, 3), values.number(0), values.number(6))


def _float8(dtype: torch.dtype, *ops: str) -> Library:
    """A conversion to float8, with a variant for each way that torch has treated an overflow."""
    return Library(
        formula=lambda variant, x: values.make(ops[variant or 0], (x,), (), x.shape, dtype),
        reference=lambda _, x: x.to(dtype),
        variants=len(ops),
    )


CONVERSIONS = {torch.float8_e4m3fn: "to_e4m3", torch.float8_e5m2: "to_e5m2"}

ENTRIES = {
    "exp": _primitive("exponential", torch.exp),
    "log": _primitive("logarithm", torch.log),
    "log1p": _primitive("logarithm_1p", torch.log1p),
    "tanh": _primitive("hyperbolic_tangent", torch.tanh),
    "erf": Library(lambda v, x: pointwise(_ERROR_FUNCTIONS[v or 0], x), lambda _, x: x.erf(), 2),
    "pow": _primitive("power", torch.pow),
    "power_of": _function(lambda x, base: pointwise("power", base, x), lambda x, base: base**x),
    "sigmoid": _function(partial(_over_logistic, 1), torch.sigmoid),
    "silu": _function(lambda x: _over_logistic(x, x), F.silu),
    "gelu": Library(_gelu, lambda _, x: F.gelu(x), 2),
    "gelu_by_tanh": _function(_gelu_by_tanh, partial(F.gelu, approximate="tanh")),
    "silu_slope": _function(_silu_slope, torch.ops.aten.silu_backward),
    "gelu_slope": Library(_gelu_slope, lambda _, g, x: torch.ops.aten.gelu_backward(g, x), 4),
    "gelu_by_tanh_slope": Library(
        _gelu_by_tanh_slope,
        lambda _, g, x: torch.ops.aten.gelu_backward(g, x, approximate="tanh"),
        2,
    ),
    "tanh_slope": Library(
        _tanh_slope, lambda _, g, y: torch.ops.aten.tanh_backward(g, y), widens=False
    ),
    "softplus": _function(_softplus, F.softplus),
    "leaky_relu": _function(_leaky_relu, F.leaky_relu),
    "hardsigmoid": _function(lambda x: times(_relu6_of_shifted(x), 1 / 6), F.hardsigmoid),
    "hardswish": _function(lambda x: times(x, _relu6_of_shifted(x), 1 / 6), F.hardswish),
    "mish": _function(_mish, F.mish),
    "maximum": _primitive("larger", torch.maximum),
    "minimum": _primitive("smaller", torch.minimum),
    "at_least": _primitive("larger", torch.clamp_min),
    "at_most": _primitive("smaller", torch.clamp_max),
    "between": _function(_between, torch.clamp),
    "to_e4m3": _float8(torch.float8_e4m3fn, "e4m3", "e4m3_saturated"),
    "to_e5m2": _float8(torch.float8_e5m2, "e5m2"),
}

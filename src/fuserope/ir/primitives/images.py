"""The norms and the pooling of convolutional nets, as ATen's CUDA kernels do them.

The first operand has the axes (batch, channel, *space), and parameters are vectors. An absent
weight is the number 1, and an absent bias the number 0.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.ir import values
from fuserope.ir.attributes import WELFORD
from fuserope.ir.primitives.entry import Library
from fuserope.ir.values import SCALARS, Value, cast, opmath_dtype, pointwise, resized, times, where

GROUP_NORMS = "group_norm", "instance_norm"


def _per_channel(x: Value, parameter: Value) -> Value:
    """A vector, or one for each image, ready to broadcast against `x`."""
    if parameter.op in SCALARS:
        return parameter
    batch = parameter.shape[:1] if len(parameter.shape) > 1 else ()
    return values.reshape(parameter, (*batch, x.shape[1], *(1 for _ in x.shape[2:])))


def _moments(order: Any, x: Value, groups: int, eps: Value) -> tuple[Value, Value]:
    """The mean and the inverse deviation of each group, repeated for its channels."""
    shape = x.shape[0], groups, x.shape[1] // groups
    grouped, axes = values.reshape(x, (*shape, *x.shape[2:])), range(2, len(x.shape) + 1)
    mean, squares, count = (values.reduce(grouped, part, order, axes) for part in WELFORD)
    scale = pointwise("rsqrt", pointwise("add", pointwise("div", squares, count), eps))
    columns = (values.reshape(y, (*shape[:2], 1)) for y in (mean, scale))
    mean, scale = (_per_channel(x, values.expand(column, shape)) for column in columns)
    return mean, scale


def _group_norm(
    choice: Any, x: Value, weight: Value, bias: Value, groups: Value, eps: Value
) -> Value:
    """GroupNorm. The variant says whether the statistics are rounded to the dtype of `x`."""
    (order, variant), dtype, math = choice or (None, 0), x.dtype, opmath_dtype(x.dtype)
    x, weight, bias = (cast(y, math) for y in (x, weight, bias))
    eps = cast(values.filled(eps, (), dtype), math)
    found = _moments(order, x, int(values.constant_of(groups)), eps)
    mean, scale = (y if variant else cast(cast(y, dtype), math) for y in found)
    if weight.op == bias.op == "number":
        return times(pointwise("sub", x, mean), scale)
    scale = times(scale, _per_channel(x, weight))
    shift = pointwise("add", times(pointwise("neg", scale), mean), _per_channel(x, bias))
    return pointwise("fma", scale, x, shift)


def _normalised(variant: int | None, x: Value, mean: Value, scale: Value, *affine: Value) -> Value:
    """`(x - mean) * scale * weight + bias`, as ATen (variants 0 and 1) or perhaps cuDNN does it."""
    weight, bias = (_per_channel(x, parameter) for parameter in affine)
    centred, factor = pointwise("sub", x, mean), times(scale, weight)
    ways = (
        (times(centred, weight), scale, bias),
        (times(centred, scale), weight, bias),
        (centred, factor, bias),
        (x, factor, pointwise("fma", pointwise("neg", mean), factor, bias)),
        (x, factor, pointwise("fma", times(pointwise("neg", mean), weight), scale, bias)),
    )
    return pointwise("fma", *ways[variant or 0])


def _instance_norm(order: Any, x: Value, weight: Value, bias: Value, eps: Value) -> Value:
    """BatchNorm in training, for a batch of one."""
    return _normalised(0, x, *_moments(order, x, x.shape[1], eps), weight, bias)


def _batch_norm(variant: int | None, x: Value, mean: Value, variance: Value, *rest: Value) -> Value:
    *affine, eps = rest
    scale = pointwise("rsqrt", pointwise("add", variance, eps))
    return _normalised(variant, x, _per_channel(x, mean), _per_channel(x, scale), *affine)


def _max_pool(_: Any, x: Value, *settings: Value) -> Value:
    """Max pooling with a square window's size, stride and padding. The first maximum wins."""
    size, stride, padding = (int(values.constant_of(setting)) for setting in settings)
    for dim in (2, 3) if padding else ():
        edge = values.full(float("-inf"), resized(x.shape, dim, padding), x.dtype)
        x = values.cat([edge, x, edge], dim)
    height, width = ((length - size) // stride + 1 for length in x.shape[2:])
    best, *others = (
        values.narrow(values.narrow(x, 2, row, height, stride), 3, column, width, stride)
        for row, column in itertools.product(range(size), repeat=2)
    )
    for other in others:
        best = where("ne", other, other, other, where("gt", other, best, other, best))
    return best


def _given(*parameters: Any) -> Any:
    return [x if isinstance(x, Tensor) else None for x in parameters]


def _instance_norm_by_torch(
    _: torch.dtype, x: Tensor, weight: Any, bias: Any, eps: float
) -> Tensor:
    weight, bias = _given(weight, bias)
    return F.instance_norm(x, weight=weight, bias=bias, eps=eps)


ENTRIES = {
    "group_norm": Library(
        formula=_group_norm,
        reference=lambda _, x, w, b, groups, eps: F.group_norm(x, groups, *[*_given(w, b), eps]),
        variants=2,
        widens=False,
    ),
    "instance_norm": Library(_instance_norm, _instance_norm_by_torch),
    "batch_norm": Library(
        formula=_batch_norm,
        reference=lambda _, x, *rest: F.batch_norm(x, *[*_given(*rest[:-1]), False, 0.0, rest[-1]]),
        variants=5,
    ),
    "max_pool": Library(_max_pool, lambda _, x, *settings: F.max_pool2d(x, *settings)),
}

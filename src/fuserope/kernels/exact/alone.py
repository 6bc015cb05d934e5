"""The plan that runs one library op alone, at a small shape for which ATen takes the same path."""

from __future__ import annotations

import math

import torch

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.primitives import formulas, images
from fuserope.ir.sizes import Hints, Shape, dense_strides
from fuserope.ir.values import SCALARS, Value
from fuserope.kernels.exact.cpu_formulas import COMPLEX_VECTOR
from fuserope.kernels.exact.orders import columns

_POINTWISE_ROWS = 4096
_ANY_NUMBER = 0.013
"""Its reciprocal differs between float32 and float64 arithmetic."""
_GROUP = 1174
"""Over two elements for each of 512 threads, and no multiple of a warp."""


def alone(value: Value, rows: int, hints: Hints, device: torch.device) -> Plan:
    layouts: list[Layout] = []

    def stand_in(arg: Value) -> Value:
        if arg.op in SCALARS:
            number = _ANY_NUMBER if value.dtype.is_floating_point else 1
            return arg if arg.op == "number" else values.number(number)
        shape, order = _shape(value, arg, rows, hints, device)
        strides = dense_strides(shape, order)
        if layouts and _has_tail(value, device):  # gaps keep ATen from joining the rows
            strides = (strides[0] + 2, *strides[1:])
        layouts.append(Layout(shape, strides, arg.dtype))
        return values.tensor_input(len(layouts) - 1, shape, arg.dtype)

    args = [stand_in(arg) for arg in value.args]
    if value.op == "group_norm":
        args[3] = values.number(1)
    strides = [layout.strides for layout in layouts[: len(value.attrs)]]
    shape = formulas.expand(values.library(value.op, args, strides, (), value.dtype)).shape
    result = values.library(value.op, args, strides, shape, value.dtype)
    layout = Layout(shape, dense_strides(shape), result.dtype)
    return Plan(device.type, tuple(layouts), 0, 0, (Output(result, layout),))


def _has_tail(value: Value, device: torch.device) -> bool:
    return value.op == "complex_mul" and device.type == "cpu"


def _shape(
    value: Value, arg: Value, rows: int, hints: Hints, device: torch.device
) -> tuple[Shape, Shape | None]:
    """The probe's shape for one operand, and the order of its axes in memory."""
    real, is_parameter = hints.of_all(arg.shape), len(arg.shape) < len(value.args[0].shape)
    if value.op in images.ENTRIES:
        shape = _image(value, rows, hints)
        if is_parameter:
            return shape[1:2], None
        return shape, (0, *range(2, len(shape)), 1) if value.attrs[0][1] == 1 else None
    if (width := columns(value, hints)) > 1:
        return (rows, min(width, 256 + width % 4), real[-1]), (0, 2, 1)
    if value.op == "depthwise":
        outer = (_POINTWISE_ROWS, 64) if arg is value.args[0] else (64, 1)
        return (64,) if is_parameter else (*outer, real[2]), None
    if value.op in formulas.REDUCTIONS:
        own = value.op in formulas.NORMS and arg is not value.args[0]
        return real if own else (rows, real[-1]), None
    if _has_tail(value, device):  # a turn of ATen's loop, of two vectors, and what that leaves
        turn = 2 * COMPLEX_VECTOR
        return (rows, turn + (real[-2] % turn or COMPLEX_VECTOR), 2), None
    return (_POINTWISE_ROWS, 64, 2), None


def _image(value: Value, rows: int, hints: Hints) -> Shape:
    _, channels, *space = hints.of_all(value.args[0].shape)
    if value.op == "max_pool":
        return rows, 16, 16, 16
    if value.op == "batch_norm":  # with 16 bits, only many channels give many cases
        return rows, 2048, *(1 for _ in space[1:]), 8
    pixels = min(math.prod(space), _GROUP)
    groups = values.constant_of(value.args[3]) if value.op == "group_norm" else channels
    return rows, min(channels // int(groups), _GROUP // pixels + 1), pixels

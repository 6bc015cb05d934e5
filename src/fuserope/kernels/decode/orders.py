"""Which of a plan's ATen calls a kernel reproduces bit for bit, and in what order it must sum.

The rules follow `setReduceConfig` in ATen's `native/cuda/Reduce.cuh`, for dense float32 input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

import torch

from fuserope.compat.dispatch import uses_own_depthwise_kernel
from fuserope.ir.decode import KEY, AtenCall, Buffer, StepLayout, StepPlan
from fuserope.ir.sizes import span
from fuserope.kernels.target import Target

_MAX_THREADS, _WARP, _VECTOR = 512, 32, 4
_SAME_AS_ATEN = ("exp", "log1p", "rsqrt", "sigmoid", "silu", "softplus", "sqrt")


@dataclass(frozen=True)
class SumOrder:
    """Each of `threads` keeps four running sums, and adds them up from first to last.

    The threads' totals are then folded, half onto half. With `vectors`, a thread reads four
    neighbouring terms at a time. Otherwise neighbouring terms go to neighbouring threads.
    """

    threads: int
    vectors: bool = False


class Method(Enum):
    FORMULA = "by its formula"
    ATEN = "by ATen, between two kernels"


Choice = Method | SumOrder


def exact_choices(plan: StepPlan, batch: int, device: torch.device) -> tuple[Choice, ...]:
    """How to compute each of `plan.calls` so that it has eager's bits."""
    if Target.of(device).backend != "cuda":
        return (Method.ATEN,) * len(plan.calls)
    return tuple(_choose(plan, call, batch, device) for call in plan.calls)


def _choose(plan: StepPlan, call: AtenCall, batch: int, device: torch.device) -> Choice:
    arguments = dict(call.arguments)
    if call.op == "sum.dim_IntList" and plan.extents[KEY] > 1:
        layout = arguments["self"].layout
        return sum_order(plan.shape(layout, batch), layout, arguments["dim"][0]) or Method.ATEN
    if call.op == "convolution":
        values = [
            torch.empty_strided(
                plan.shape(x.layout, batch), x.layout.strides, dtype=x.layout.dtype, device=device
            )
            if isinstance(x, Buffer)
            else x
            for x in arguments.values()
        ]
        return Method.FORMULA if uses_own_depthwise_kernel(*values) else Method.ATEN
    return Method.FORMULA if call.op in _SAME_AS_ATEN else Method.ATEN


def sum_order(shape: tuple[int, ...], layout: StepLayout, dim: int) -> SumOrder | None:
    """None where ATen sums in a way that `SumOrder` does not describe."""
    terms, stride, size = shape[dim], layout.strides[dim], math.prod(shape)
    if layout.dtype != torch.float32 or span(shape, layout.strides) != size:
        return None
    sums, vectors = size // terms, stride == 1 and terms >= 128
    if stride == 1:
        width, height = _block(terms // _VECTOR if vectors else terms, sums, _MAX_THREADS)
        if (vectors and terms % _VECTOR) or -(-terms // width) >= min(16 * height, 256):
            return None
        return SumOrder(width, vectors)
    together = math.gcd(stride, _VECTOR)  # outputs that one thread computes
    _, height = _block(sums // together, terms, _MAX_THREADS // together)
    if terms < min(16 * height, 256):
        return SumOrder(1)
    return SumOrder(height) if -(-terms // height) < 256 else None


def _block(along_x: int, along_y: int, threads: int) -> tuple[int, int]:
    x, y = (min(1 << (n.bit_length() - 1), threads) for n in (along_x, along_y))
    height = min(y, threads // min(x, _WARP))
    return min(x, threads // height), height

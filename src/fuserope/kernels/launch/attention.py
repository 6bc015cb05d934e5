"""Sizes and launches the kernels of attention for a few query rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuserope.ir.sizes import next_power_of_two
from fuserope.ir.values import converted_number
from fuserope.kernels.launch.specialise import LaunchRequest, launch, load
from fuserope.kernels.schedule.attention_orders import AttentionOrder, combining_lanes
from fuserope.kernels.target import Target

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
MAX_QUERIES = 16
_PROGRAMS = 128
"""With fewer, a head's channels are shared out, though each program then reads all keys."""
_PREFETCHED = 2**23
"""The most elements of the cache that a launch asks into the L2 cache."""


def requests_for(
    order: AttentionOrder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    mask: Tensor | None,
    scale: float,
    masked_score: float,
) -> list[LaunchRequest]:
    """`masked_score` is what ATen adds to the scores that a boolean mask hides."""
    from fuserope.kernels.codegen.attention_kernel import combine_splits, decode_attention

    target, length, group = Target.of(q.device), k.shape[2], q.shape[1] // k.shape[1]
    mask = None if mask is None else _packed(mask.expand(*q.shape[:3], length), group)
    q, out = _packed(q, group), _packed(out, group)
    batch, heads, rows, channels = q.shape
    strides = [n for x in (q, k, v, out) for n in x.stride()[:3]]
    strides += (0,) * 4 if mask is None else mask.stride()
    height, width = next_power_of_two(max(rows, 2)), next_power_of_two(channels)
    columns = max(next_power_of_two(batch * heads * order.splits * width // _PROGRAMS), 32)
    if order.library == "efficient":  # its factors pass through shared memory at twice their size
        width = 64
    columns = min(columns, width, 128)
    programs = batch * heads * order.splits * -(-channels // columns)

    shared: dict[str, Any] = {"heads": heads, "rows": rows, "channels": channels, "width": width}
    shared["waits"] = target.launches_early
    constants = shared | {"library": order.library, "tile": order.tile, "columns": columns}
    constants |= {"height": height, "mask_height": height if strides[-2] else 1}
    constants["group"] = heads // k.shape[1]
    constants["stages"] = _stages(order, channels + -channels % width + columns, programs, target)
    constants["ahead"] = _PREFETCHED // (2 * batch * k.shape[1] * channels * order.splits)
    numbers = [scale, converted_number(masked_score, q.dtype), length]
    if order.library == "flash":  # it multiplies in float64
        numbers.append(converted_number(scale, torch.float32) * math.log2(math.e))
    splits = (order.splits, *_scratch(order, q)) if order.splits > 1 else ()
    arguments = q, k, v, out, mask, *strides, *numbers, *splits
    constants = dict.fromkeys(decode_attention.arg_names[len(arguments) :]) | constants
    first = LaunchRequest(decode_attention, programs, arguments, constants, 4, frozenset({"mask"}))
    if not splits:
        return [first]
    combined, constants = (out, *out.stride()[:3], *splits), {"lanes": combining_lanes(channels)}
    second = LaunchRequest(combine_splits, batch * heads * rows, combined, shared | constants, 1)
    return [first, second]


def _packed(x: Tensor, group: int) -> Tensor:
    """Makes rows of the single queries that share their keys, which are then read once."""
    rows = max(n for n in range(1, MAX_QUERIES + 1) if group % n == 0)
    return x[:, :, 0].unflatten(1, (-1, rows)) if x.shape[2] == 1 else x


def _scratch(order: AttentionOrder, q: Tensor) -> list[Tensor]:
    """Room for each split's results, followed by their logsumexps."""
    if order.splits == 1:
        return []
    return [q.new_empty(order.splits * (q.numel() + q.numel() // q.shape[3]), dtype=torch.float32)]


def _stages(order: AttentionOrder, channels: int, programs: int, target: Target) -> int:
    """Three need room for two tiles with so many `channels` of K and V, and two for one."""
    if order.library == "cudnn":
        return 3 if channels <= 288 else 2
    tile, others = 2 * channels * order.tile, (51 if order.library == "efficient" else 16) * 1024
    resident = 2 if programs > _PROGRAMS else 1
    if (2 * tile + others) * resident <= target.shared_memory:
        return 3
    return 2 if tile + others <= target.shared_memory else 1


def by_kernel(
    order: AttentionOrder,
    *example: Any,
    strides: tuple[int, ...],
    scale: float,
    masked_score: float,
) -> Attend:
    """For operands that are laid out like the `example`, and a result with these `strides`."""
    q, k, v, mask = example
    shape, out = q.shape, q.new_empty_strided(q.shape, strides)
    requests = requests_for(order, q, k, v, out, mask, scale, masked_score)
    end = -1 if order.splits > 1 else None
    launches = [
        (request._replace(arguments=()), load(request), request.arguments[tensors:end])
        for request, tensors in zip(requests, (5, 1))
    ]

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        out, scratch = q.new_empty_strided(shape, strides), _scratch(order, q)
        for (request, kernel, scalars), tensors in zip(launches, ((q, k, v, out, mask), (out,))):
            launch(request._replace(arguments=(*tensors, *scalars, *scratch)), kernel)
        return out

    return attend

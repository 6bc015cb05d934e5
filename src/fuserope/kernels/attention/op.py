"""`scaled_dot_product_attention` for one query token and a mask, as an op."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuserope.ir.sizes import next_power_of_two
from fuserope.kernels.custom_ops.fallback import Fallback
from fuserope.kernels.custom_ops.library import define
from fuserope.kernels.launch.specialise import LaunchRequest, launch
from fuserope.kernels.target import Target, runs_kernels

PROGRAMS = 4
"""For each multiprocessor."""
MAX_SHARES = 32
_FALLBACK = Fallback()


def takes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> bool:
    """For fake tensors of [batch, heads, tokens, channels]."""
    conditions = [
        *(size == 1 for size in (q.shape[2], *mask.shape[-3:-1])),
        *(a == b for a, b in zip(k.shape, v.shape)),
        q.shape[0] == k.shape[0],
    ]
    narrow = q.dtype.itemsize == 2 and mask.dtype in (torch.bool, q.dtype)
    return runs_kernels(q.device) and narrow and all(map(statically_known_true, conditions))


def requests(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None
) -> list[LaunchRequest]:
    from fuserope.kernels.attention import handwritten

    batch, heads, places, channels = k.shape
    group, width = q.shape[1] // heads, max(next_power_of_two(channels), 16)
    block = 64 if width <= 128 else 32
    blocks = -(-places // block)
    wanted = -(-PROGRAMS * Target.of(q.device).multiprocessors // (batch * heads))
    shares = min(next_power_of_two(wanted + 1) // 2, next_power_of_two(blocks), MAX_SHARES)
    turns = -(-blocks // shares)
    turns += -turns % max(next_power_of_two(turns) // 8, 1)  # so that few kernels are built
    sums = q.new_empty(out.numel() * shares, dtype=torch.float32)
    peaks = q.new_empty(2 * batch * q.shape[1] * shares, dtype=torch.float32)
    mask = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    arguments = [
        *(q, *q.stride()[:2], k, *k.stride()[:3], v, *v.stride()[:3]),
        *(mask, *mask.expand(batch, 1, 1, places).stride()[::3]),
        *(sums, peaks, channels**-0.5 if scale is None else float(scale), heads, places),
    ]
    sizes = {"CHANNELS": channels, "WIDTH": width, "SHARES": shares}
    tile = {
        "GROUP": group,
        "ROWS": max(next_power_of_two(group), 16),
        "BLOCK": block,
        "TURNS": turns,
    }
    return [
        LaunchRequest(
            handwritten.attend_to_shares, batch * heads * shares, arguments, sizes | tile, 4
        ),
        LaunchRequest(
            handwritten.attend_by_joining, batch * q.shape[1], [out, sums, peaks], sizes, 4
        ),
    ]


def _by_kernels(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    out = _fake(q)
    for request in requests(out, q, k, v, mask, scale):
        launch(request)
    return out


def _by_aten(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return _fake(q).copy_(result)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    fits = q.numel() and k.numel() and k.shape[3] <= 256 and q.shape[1] <= 128 * k.shape[1]
    if not (fits and runs_kernels(q.device) and all(x.stride(3) == 1 for x in (q, k, v))):
        return _by_aten(q, k, v, mask, scale)
    return _FALLBACK.run(_by_kernels, _by_aten, q, k, v, mask, scale)


def _fake(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


attend_one_token = define(
    "attend_one_token",
    "(Tensor q, Tensor k, Tensor v, Tensor mask, float? scale) -> Tensor",
    _run,
    _fake,
)

"""Attention for a few query rows, by our kernel wherever that has had cuDNN's bits.

cuDNN picks its kernel by shape, so each layout is checked before its first use.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions, layout
from fuserope.ir.sizes import next_power_of_two, span
from fuserope.ir.values import converted_number
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops.library import define
from fuserope.kernels.exact.samples import noise_like
from fuserope.kernels.exact.verify import verify
from fuserope.kernels.launch.specialise import LaunchRequest, launch, load
from fuserope.kernels.target import Target

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
_PROGRAMS = 128
"""With fewer, a head's channels are shared out, though each program then reads all keys."""


def request_for(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    mask: Tensor | None,
    scale: float,
    masked_score: float,
) -> LaunchRequest:
    """`masked_score` is what ATen adds to the scores that a boolean mask hides."""
    from fuserope.kernels.codegen.attention_kernel import decode_attention

    (batch, heads, rows, channels), length = q.shape, k.shape[2]
    strides = [n for x in (q, k, v, out) for n in x.stride()[:3]]
    strides += (0,) * 4 if mask is None else mask.expand(batch, heads, rows, length).stride()
    height, width = next_power_of_two(max(rows, 2)), next_power_of_two(channels)
    columns = min(max(next_power_of_two(batch * heads * width // _PROGRAMS), 32), width, 128)
    constants = {"heads": heads, "group": heads // k.shape[1], "rows": rows, "channels": channels}
    constants |= {"height": height, "mask_height": height if strides[-2] else 1}
    constants |= {"width": width, "columns": columns, "stages": 3 if width + columns <= 288 else 2}
    constants["waits"] = Target.of(q.device).launches_early
    arguments = q, k, v, out, mask, *strides, scale, converted_number(masked_score, q.dtype), length
    programs = batch * heads * -(-channels // columns)
    return LaunchRequest(decode_attention, programs, arguments, constants, 4)


def kernel_source() -> str:
    from fuserope.kernels.codegen import attention_kernel

    return inspect.getsource(attention_kernel)


def by_kernel(*example: Any, strides: tuple[int, ...], scale: float, masked_score: float) -> Attend:
    """For operands that are laid out like the `example`, and a result with these `strides`."""
    q, k, v, mask = example
    shape, out = q.shape, q.new_empty_strided(q.shape, strides)
    request = request_for(q, k, v, out, mask, scale, masked_score)
    kernel, scalars, request = load(request), request.arguments[5:], request._replace(arguments=())

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        out = q.new_empty_strided(shape, strides)
        launch(request._replace(arguments=(q, k, v, out, mask, *scalars)), kernel)
        return out

    return attend


def checked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, masked_score: float
) -> tuple[Attend, str]:
    """What runs operands with these layouts, and why that is ATen, if it is."""
    theirs = partial(
        F.scaled_dot_product_attention, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
    )
    if is_capturing():
        return theirs, "no kernel can be checked while a CUDA graph is captured"
    strides = theirs(q, k, v, mask).stride()
    if k.shape != v.shape or len(q) != len(k):
        return theirs, "its operands broadcast, or have two head sizes"
    if any(x[-1] != 1 for x in (strides, q.stride(), k.stride(), v.stride())):
        return theirs, "its channels are not adjacent"
    try:
        ours = by_kernel(q, k, v, mask, strides=strides, scale=scale, masked_score=masked_score)
    except Exception as error:  # as on a GPU with too little shared memory
        return theirs, f"its kernel does not build: {error}"
    cache = functools.cache(lambda: noise_like([k, v], 0))

    def run(attend: Attend, given: list[Tensor]) -> list[Tensor]:
        keys, values = cache()
        return [attend(given[0], keys, values, given[1] if given[1:] else None)]

    def draw(seed: int) -> list[Tensor]:
        return [*noise_like([q], seed + 2), *([] if mask is None else [_random_mask(mask, seed)])]

    operands = [x for x in (q, k, v, mask) if x is not None]
    conditions = Conditions.now(("attention", scale, masked_score), q.device, *operands)
    if problem := verify(conditions, partial(run, ours), partial(run, theirs), draw):
        return theirs, f"no kernel has cuDNN's bits for it: {problem}"
    return ours, ""


def _random_mask(like: Tensor, seed: int) -> Tensor:
    """It hides single keys, and a run at each end. For one seed it hides them all."""
    (mask,), length = noise_like([like], seed), like.shape[-1]
    if hides := like.dtype == torch.bool:
        (memory,) = noise_like(
            [like.new_empty(span(like.shape, like.stride()), dtype=torch.half)], seed
        )
        mask = (memory > -1).as_strided(like.shape, like.stride())
    front, back = (seed * step % (length // 3 + 1) for step in (37, 53))
    for part in (mask[..., : length if seed == 0 else front], mask[..., length - back :]):
        part.fill_(False if hides else -torch.inf)
    return mask


_by_layout: LruCache[Attend] = LruCache(1024)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    """The last of the `settings` stands for the global ones, by which the graph is guarded."""
    key = layout(q), layout(k), layout(v), mask is None or layout(mask), *settings
    if not (attend := _by_layout.get(key)):
        attend, _ = checked(q, k, v, mask, *settings[:2])
        if not is_capturing():
            _by_layout.put(key, attend)
    return attend(q, k, v, mask)


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *_: Any) -> Tensor:
    return torch.empty_like(q)


_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, float masked_score, int settings)"
    " -> Tensor"
)
decode_attention = define("decode_attention", _SCHEMA, _run, _fake, torch.Tag.needs_exact_strides)

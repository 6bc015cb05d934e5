"""Decides who computes attention for one layout: our kernel, in the library's order, or ATen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.settings import attention_library
from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions
from fuserope.ir.sizes import span
from fuserope.kernels.exact.samples import noise_like
from fuserope.kernels.exact.speed import Calls, why_slower
from fuserope.kernels.exact.verify import verify
from fuserope.kernels.launch.attention import Attend, by_kernel
from fuserope.kernels.schedule.attention_orders import LIBRARIES, AttentionOrder, attention_order
from fuserope.kernels.target import Target

_CANCELLED = 2**13
"""The least number of results that are compared for values that cancel."""


def checked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, masked_score: float
) -> tuple[Attend, str]:
    """What runs operands with these layouts, and why that is ATen, if it is."""
    theirs = partial(by_library, scale=scale)
    if is_capturing():
        return theirs, "no kernel can be checked while a CUDA graph is captured"
    if k.shape != v.shape or len(q) != len(k) or q.shape[1] % k.shape[1]:
        return theirs, "its operands broadcast, or have two head sizes"
    library = attention_library(q, k, v, mask)
    name = LIBRARIES.get(library, f"the {library} backend")
    if library == "cudnn" and q.shape[2] == 1:
        return theirs, "for one query row, cuDNN adds in an order that can change between runs"
    if q.itemsize != 2 or not (order := order_on_device(library, q, k)):
        return theirs, f"the order of {name} is not known for this dtype, GPU and number of queries"
    strides = theirs(q, k, v, mask).stride()
    if any(x[-1] != 1 for x in (strides, q.stride(), k.stride(), v.stride())):
        return theirs, "its channels are not adjacent"
    numbers = {"scale": scale, "masked_score": masked_score}
    build = functools.cache(partial(by_kernel, order, q, k, v, mask, strides=strides, **numbers))

    def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return build()(q, k, v, mask)  # so that a stored refusal costs no build

    def conditions(subject: str) -> Conditions:
        operands = (x for x in (q, k, v, mask) if x is not None)
        return Conditions.now((subject, order, scale, masked_score), q.device, *operands)

    try:
        if problem := _mismatch(conditions, ours, theirs, q, k, v, mask):
            return theirs, f"no kernel has the bits of {name} for it: {problem}"
        calls = partial(timed_calls, ours, theirs, q, k, v, mask, masked_score)
        if times := why_slower(conditions("speed of attention"), calls):
            return theirs, f"{name} is faster for it: {times}"
        return build(), ""
    except Exception as error:  # as on a GPU with too little shared memory
        return theirs, f"its kernel does not build or run: {error}"


def by_library(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    grouped = q.shape[1] > k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)


def order_on_device(library: str, q: Tensor, k: Tensor) -> AttentionOrder | None:
    if (target := Target.of(q.device)).backend != "cuda":
        return None
    processors = torch.cuda.get_device_properties(q.device).multi_processor_count
    return attention_order(library, q.shape, k.shape, int(target.arch), processors)


def _mismatch(
    conditions: Callable[[str], Conditions],
    ours: Attend,
    theirs: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
) -> str:
    """Random operands test the masks and the softmax, and values that cancel test their sum."""
    cache: Callable[[], list[Tensor]] = functools.cache(lambda: noise_like([k, v], 0))

    def run(attend: Attend, given: list[Tensor]) -> list[Tensor]:
        keys, values = cache()
        return [attend(given[0], keys, values, given[1] if given[1:] else None)]

    def draw(seed: int, new_mask: Callable[[Tensor, int], Tensor] = _random_mask) -> list[Tensor]:
        return [*noise_like([q], seed + 2), *([] if mask is None else [new_mask(mask, seed)])]

    runs = partial(run, ours), partial(run, theirs)
    if problem := verify(conditions("attention"), *runs, draw):
        return problem
    cache = functools.cache(lambda: cancelling(*noise_like([k, v], 0)))
    unmasked = partial(draw, new_mask=lambda like, _: _open_mask(like, k.shape[2]))
    return verify(conditions("attention that cancels"), *runs, unmasked, _CANCELLED)


def cancelling(k: Tensor, v: Tensor) -> list[Tensor]:
    """Repeats the first half of the keys, with opposite values. The result is rounding error."""
    half = k.shape[2] // 2
    for x, sign in ((k, 1), (v, -1)):
        distinct = x[tuple(slice(None if stride else 1) for stride in x.stride()[:2])]
        distinct[:, :, half : 2 * half] = sign * distinct[:, :, :half]
        distinct[:, :, 2 * half :] = 0
    return [k, v]


def timed_calls(
    ours: Attend,
    theirs: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    masked_score: float,
) -> Calls:
    """A mask hides half of the cache. ATen gets it as a bias, which all layers would share."""
    bias = mask = None if mask is None else _open_mask(mask, k.shape[2] // 2)
    if mask is not None and mask.dtype == torch.bool:
        bias = torch.where(mask, q.new_zeros(()), q.new_full((), masked_score))
    q, k, v = noise_like([q, k, v], 0)
    return partial(ours, q, k, v, mask), partial(theirs, q, k, v, bias)


def _open_mask(like: Tensor, visible: int) -> Tensor:
    """It is true, or a bias of zero, for the first keys, and hides the others."""
    mask = _random_mask(like, 0)
    mask[..., :visible].fill_(like.dtype == torch.bool)
    return mask


def _random_mask(like: Tensor, seed: int) -> Tensor:
    """It hides single keys, and a run at each end. For the seed 0 it hides them all."""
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

"""Attention within each segment of a packed sequence, for any number of segments."""

from __future__ import annotations

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.foresight import is_capturing
from fuserope.compat.lengths import attention_settings, packed_flash_attention
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops.library import LIBRARY
from fuserope.kernels.exact.samples import noise_like

# Above this length a segment keeps the GPU busy for as long as its own call takes on the host,
# and PyTorch may have a faster kernel for it than the packed one.
LONGEST_PACKED = 1024
_verdicts: LruCache[bool] = LruCache(1024)

LIBRARY.define(
    "segment_attention(Tensor q, Tensor k, Tensor v, Tensor lengths, Tensor? offsets, "
    "bool is_causal, float? scale, bool enable_gqa, int[] order) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    offsets: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    order: list[int],
) -> Tensor:
    """`cat([sdpa(q_i, k_i, v_i).permute(order) ...])`, where `lengths` is on the host.

    Given `offsets`, the running sum of `lengths` on the device, short segments share one launch.
    Without them, neighbours of one length share a call where that has eager's bits.
    """
    sizes = lengths.tolist()
    if offsets is not None and _can_pack(q, k, v, sizes, is_causal, enable_gqa):
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        packed = packed_flash_attention(q, k, v, offsets, max(sizes), is_causal, scale)
        return packed.transpose(0, 1)[None].permute(order).contiguous()
    attend = partial(
        F.scaled_dot_product_attention, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )
    batches = _batches(sizes) if q.ndim == 4 and len(q) == 1 else [(1, size) for size in sizes]
    pieces = (x.split_with_sizes([count * size for count, size in batches], -2) for x in (q, k, v))
    results = [
        result.permute(order)
        for (count, _), *operands in zip(batches, *pieces)
        for result in _attend_to_each(attend, operands, count)
    ]
    whole = results[0] if len(results) == 1 else torch.cat(results, order.index(q.ndim - 2))
    return whole.contiguous()


def _batches(sizes: list[int]) -> list[tuple[int, int]]:
    """Each is a number of segments and their length. Powers of two keep the shapes few."""
    runs = ((len(list(run)), size) for size, run in itertools.groupby(sizes))
    return [
        (1 << bit, size)
        for count, size in runs
        for bit in reversed(range(count.bit_length()))
        if count >> bit & 1
    ]


def _attend_to_each(attend: partial[Tensor], operands: list[Tensor], count: int) -> list[Tensor]:
    if count == 1 or not operands[0].numel():
        return [attend(*operands)]
    if _batch_is_exact(attend, operands, count):
        return [_as_batch(attend, operands, count)]
    return _one_by_one(attend, operands, count)


def _one_by_one(attend: partial[Tensor], operands: list[Tensor], count: int) -> list[Tensor]:
    return [attend(*segment) for segment in zip(*(x.chunk(count, 2) for x in operands))]


def _as_batch(attend: partial[Tensor], operands: list[Tensor], count: int) -> Tensor:
    result = attend(*(x[0].unflatten(1, (count, -1)).transpose(0, 1) for x in operands))
    return result.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None]


def _batch_is_exact(attend: partial[Tensor], operands: list[Tensor], count: int) -> bool:
    """Tried once for each layout, on random numbers."""
    q = operands[0]
    if is_capturing():
        return False

    def check() -> bool:
        generator = torch.Generator(q.device).manual_seed(0)
        samples = [noise_like(x, generator) for x in operands]
        want = torch.cat(_one_by_one(attend, samples, count), 2)
        return torch.equal(_as_batch(attend, samples, count), want)

    layouts = ((x.shape, x.stride()[1:], x.data_ptr() % 16) for x in operands)
    settings = *attend.keywords.values(), attention_settings()
    return _verdicts.get_or_make((q.device, q.dtype, count, *layouts, *settings), check)


def _can_pack(
    q: Tensor, k: Tensor, v: Tensor, sizes: list[int], is_causal: bool, enable_gqa: bool
) -> bool:
    if len(sizes) < 2 or min(sizes) < 1 or max(sizes) > LONGEST_PACKED:
        return False
    if q.ndim != 4 or q.shape[0] != 1 or q.shape[-1] % 8 or sum(sizes) != q.shape[2]:
        return False
    if k.shape[2] != q.shape[2] or v.shape != k.shape or not all(map(_is_aligned, (q, k, v))):
        return False
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, enable_gqa)
    return torch.backends.cuda.can_use_flash_attention(parameters)


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.stride(1) % 8 == 0 and x.stride(2) % 8 == 0


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: list[int]) -> Tensor:
    shape = (*q.shape[:-1], v.shape[-1])
    return q.new_empty([shape[axis] for axis in rest[-1]])


LIBRARY.impl("segment_attention", _run, "CompositeExplicitAutograd")
LIBRARY.impl("segment_attention", torch.library.fallthrough_kernel, "Autograd")  # for tangents
torch.library.register_fake("fuserope::segment_attention", _fake, lib=LIBRARY)
segment_attention = torch.ops.fuserope.segment_attention.default

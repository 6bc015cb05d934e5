"""Attention within each segment of a packed sequence, for any number of segments."""

from __future__ import annotations

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions
from fuserope.kernels.custom_ops.library import LIBRARY, define
from fuserope.kernels.exact.samples import noise_like
from fuserope.kernels.exact.verify import ENOUGH, ENOUGH_NARROWED, MAX_DRAWS, verify


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    order: list[int],
) -> Tensor:
    """`cat([sdpa(q_i, k_i, v_i).permute(order) ...])`, where `lengths` is on the host.

    Neighbours of one length share a call where that has eager's bits.
    """
    sizes = lengths.tolist()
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
    joined = results[0] if len(results) == 1 else torch.cat(results, order.index(q.ndim - 2))
    return joined.contiguous()


def _batches(sizes: list[int]) -> list[tuple[int, int]]:
    """Group the segments as (count, length). Counts are powers of two, to keep the shapes few."""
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
    """Whether one batched call has eager's bits. False for a layout too small to tell."""
    q = operands[0]
    elements = ENOUGH_NARROWED if q.itemsize == 2 else ENOUGH
    if is_capturing() or q.numel() * MAX_DRAWS < elements:
        return False
    # The stride of their one batch varies with the other segments, and no kernel uses it.
    subject = "segments", count, *attend.keywords.items()
    return not verify(
        Conditions.now(subject, q.device, *(x[0] for x in operands)),
        lambda given: [_as_batch(attend, given, count).flatten()],
        lambda given: [torch.cat(_one_by_one(attend, given, count), 2).flatten()],
        partial(noise_like, operands),
        elements,
    )


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: list[int]) -> Tensor:
    shape = (*q.shape[:-1], v.shape[-1])
    return q.new_empty([shape[axis] for axis in rest[-1]])


_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor lengths, "
    "bool is_causal, float? scale, bool enable_gqa, int[] order) -> Tensor"
)
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe
segment_attention = define("segment_attention", _SCHEMA, _run, _fake, *_TAGS)
LIBRARY.impl("segment_attention", torch.library.fallthrough_kernel, "Autograd")  # for tangents

"""Attention for a few query rows, with the arithmetic of cuDNN's kernel for Hopper.

That kernel takes the keys in tiles of 128, first to last, with a running maximum. Four threads
share a row: each has two neighbours of every eight weights, and adds them upwards.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from fuserope.kernels.codegen import intrinsics as aten

TILE = tl.constexpr(128)
HIDDEN = tl.constexpr(-60000.0)
"""A key with a lower bias has a weight of exactly zero beside one whose bias is above `OPEN`."""
OPEN = tl.constexpr(-1000.0)
_LOG2E = tl.constexpr(1.4426950408889634)
_SCAN = tl.constexpr(1024)


@triton.jit
def _bias(pointers, live, masked_score):
    given = tl.load(pointers, live)
    if pointers.dtype.element_ty == tl.int1:
        bias = aten.opaque(tl.where(given, 0.0, masked_score))
    else:
        bias = aten.widened(given)
    return tl.where(live, bias, float("-inf"))


@triton.jit
def _visible(mask, key_stride, live_rows, length, masked_score):
    """The first tile and the last key that count. A row that hides all its keys needs them all."""
    first, end, largest = length, length * 0, tl.full([mask.shape[0]], float("-inf"), tl.float32)
    for start in range(0, aten.loop_bound(length), _SCAN):
        keys = start + tl.arange(0, _SCAN)[None, :]
        bias = _bias(mask + keys * key_stride, live_rows & (keys < length), masked_score)
        first = tl.minimum(first, tl.min(tl.where(bias < HIDDEN, length, keys)))
        end = tl.maximum(end, tl.max(tl.where(bias < HIDDEN, 0, keys + 1)))
        largest = tl.maximum(largest, tl.max(bias, 1))
    skips = tl.min(tl.where(live_rows, largest[:, None], 0.0)) > OPEN
    return tl.where(skips, first // TILE * TILE, 0), tl.where(skips, end, length)


@triton.jit
def _added_upwards(total, x):
    """`total + x[..., 0] + x[..., 1] + ...`."""
    if x.shape[2] == 1:
        result = total + tl.reshape(x, total.shape)
    else:
        halves = tl.reshape(x, [x.shape[0], x.shape[1], 2, x.shape[2] // 2])
        low, high = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        result = _added_upwards(_added_upwards(total, low), high)
    return result


@triton.jit
def decode_attention(
    q, k, v, out, mask,
    q_batch_stride, q_head_stride, q_row_stride,
    k_batch_stride, k_head_stride, k_row_stride,
    v_batch_stride, v_head_stride, v_row_stride,
    out_batch_stride, out_head_stride, out_row_stride,
    mask_batch_stride, mask_head_stride, mask_row_stride, mask_key_stride,
    scale, masked_score, length,
    heads: tl.constexpr, group: tl.constexpr, rows: tl.constexpr, channels: tl.constexpr,
    height: tl.constexpr, mask_height: tl.constexpr, width: tl.constexpr, columns: tl.constexpr,
    stages: tl.constexpr, waits: tl.constexpr,
):  # fmt: skip
    """A program gives `columns` channels of one head. `height` and `width` are powers of two."""
    if waits:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    blocks: tl.constexpr = (channels + columns - 1) // columns
    program, length = tl.program_id(0), tl.cast(length, tl.int32)
    batch, head = program // blocks // heads, program // blocks % heads
    row, channel = tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    column = program % blocks * columns + tl.arange(0, columns)[None, :]
    q += batch * q_batch_stride + head * q_head_stride + row * q_row_stride + channel
    k += batch * k_batch_stride + head // group * k_head_stride + channel
    v += batch * v_batch_stride + head // group * v_head_stride + column
    query, first, end = tl.load(q, (row < rows) & (channel < channels), 0.0), length * 0, length
    if mask is not None:
        mask_row = tl.arange(0, mask_height)[:, None]
        mask += batch * mask_batch_stride + head * mask_head_stride + mask_row * mask_row_stride
        first, end = _visible(mask, mask_key_stride, mask_row < rows, length, masked_score)

    largest = tl.full([height, 1], float("-inf"), tl.float32)
    totals, result = tl.zeros([height, 4], tl.float32), tl.zeros([height, columns], tl.float32)
    for start in tl.range(aten.loop_bound(first), aten.loop_bound(end), TILE, num_stages=stages):
        place, key = start + tl.arange(0, TILE)[:, None], start + tl.arange(0, TILE)[None, :]
        keys = tl.load(k + place * k_row_stride, (place < length) & (channel < channels), 0.0)
        values = tl.load(v + place * v_row_stride, (place < length) & (column < channels), 0.0)
        scores = aten.dot(query, tl.trans(keys), tl.zeros([height, TILE], tl.float32))
        if mask is None:
            scores = tl.where(key < length, scores * (scale * _LOG2E), float("-inf"))
        else:
            live = (mask_row < rows) & (key < length)
            bias = _bias(mask + key * mask_key_stride, live, masked_score)
            scores = tl.fma(scores, scale, bias) * _LOG2E
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        base = tl.where(largest == float("-inf"), 0.0, largest)
        weights, decay = aten.exp2(scores - base), aten.exp2(before - base)
        by_thread = tl.permute(tl.reshape(weights, [height, TILE // 8, 4, 2]), (0, 2, 1, 3))
        sums = _added_upwards(tl.zeros_like(totals), tl.reshape(by_thread, [height, 4, TILE // 4]))
        totals = tl.fma(totals, decay, sums)
        result = aten.dot(weights, values, aten.flushing_product(result, decay))

    total = tl.sum(tl.sum(tl.reshape(totals, [height, 2, 2]), 2), 1, keep_dims=True)
    out += batch * out_batch_stride + head * out_head_stride + row * out_row_stride + column
    factor = tl.where(total == 0, 1.0, aten.reciprocal(total))
    aten.store(out, aten.flushing_product(result, factor), (row < rows) & (column < channels))

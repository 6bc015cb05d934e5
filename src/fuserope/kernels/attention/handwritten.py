"""The two Triton kernels. The places of a cache are dealt out in blocks to several programs."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads annotations as its own types, so only compile-time constants have them.

import triton
import triton.language as tl


@triton.jit
def attend_to_shares(
    q, q_batch_stride, q_head_stride,
    k, k_batch_stride, k_head_stride, k_place_stride,
    v, v_batch_stride, v_head_stride, v_place_stride,
    mask, mask_batch_stride, mask_place_stride,
    sums, peaks, scale, heads, places,
    GROUP: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, SHARES: tl.constexpr, TURNS: tl.constexpr,
):  # fmt: skip
    """A group's queries are the rows of one tile. A hidden place is never read."""
    program = tl.program_id(0).to(tl.int64)
    share, head, batch = program % SHARES, program // SHARES % heads, program // SHARES // heads
    row, channel = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    real = (row[:, None] < GROUP) & (channel < CHANNELS)
    q += batch * q_batch_stride + (head * GROUP + row[:, None]) * q_head_stride
    query = tl.load(q + channel, real, 0.0)
    k += batch * k_batch_stride + head * k_head_stride + channel
    v += batch * v_batch_stride + head * v_head_stride + channel
    mask += batch * mask_batch_stride

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total, result = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for turn in range(TURNS):
        place = (turn * SHARES + share) * BLOCK + tl.arange(0, BLOCK)
        given = tl.load(mask + place * mask_place_stride, place < places, 0)
        if given.dtype.is_floating():
            bias = tl.where(place < places, given.to(tl.float32), float("-inf"))
        else:
            bias = tl.where(given != 0, 0.0, float("-inf"))
        seen = (bias != float("-inf"))[:, None] & (channel < CHANNELS)
        keys = tl.load(k + place[:, None] * k_place_stride, seen, 0.0)
        values = tl.load(v + place[:, None] * v_place_stride, seen, 0.0)
        scores = tl.dot(query, tl.trans(keys)) * scale + bias[None, :]
        higher = tl.maximum(peak, tl.max(scores, 1))
        level = tl.where(higher == float("-inf"), 0.0, higher)
        weights, decay = tl.exp(scores - level[:, None]), tl.exp(peak - level)
        total, peak = total * decay + tl.sum(weights, 1), higher
        # Two 16-bit parts carry the weights almost as float32 would.
        coarse = weights.to(values.dtype)
        result = tl.dot(coarse, values, result * decay[:, None])
        result = tl.dot((weights - coarse.to(tl.float32)).to(values.dtype), values, result)

    slot = ((batch * heads + head) * GROUP + row) * SHARES + share
    tl.store(sums + slot[:, None] * CHANNELS + channel, result, real)
    tl.store(peaks + 2 * slot, peak, row < GROUP)
    tl.store(peaks + 2 * slot + 1, total, row < GROUP)


@triton.jit
def attend_by_joining(
    out, sums, peaks, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, SHARES: tl.constexpr
):
    """A query that sees nothing gets zeros, as from ATen."""
    query, channel = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    slot = query * SHARES + tl.arange(0, SHARES)
    parts = tl.load(sums + slot[:, None] * CHANNELS + channel, channel[None, :] < CHANNELS, 0.0)
    peak, totals = tl.load(peaks + 2 * slot), tl.load(peaks + 2 * slot + 1)
    highest = tl.max(peak, 0)
    weights = tl.exp(peak - tl.where(highest == float("-inf"), 0.0, highest))
    total = tl.sum(weights * totals, 0)
    result = tl.sum(parts * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    tl.store(out + query * CHANNELS + channel, result, channel < CHANNELS)

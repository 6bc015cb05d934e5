"""Attention for a few query rows, with the arithmetic of one of the libraries behind ATen.

Each takes the keys in tiles, with a running maximum. Four threads share a row: each has two
neighbours of every eight weights, and adds them upwards. docs/decode.md lists how they differ.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from fuserope.kernels.codegen import intrinsics as aten
from fuserope.kernels.target import triton_version

HIDDEN = tl.constexpr(-60000.0)
"""A key with a lower bias has a weight of exactly zero beside one whose bias is above `OPEN`."""
OPEN = tl.constexpr(-1000.0)
_LOG2E = tl.constexpr(1.4426950408889634)
_LN2 = tl.constexpr(0.6931471805599453)
_SCAN = tl.constexpr(1024)
_PIPELINES_ANY_START = tl.constexpr(triton_version() < (3, 8))


@triton.jit
def _bias(pointers, live, masked_score):
    given = tl.load(pointers, live)
    if pointers.dtype.element_ty == tl.int1:
        bias = aten.opaque(tl.where(given, 0.0, masked_score))
    else:
        bias = aten.widened(given)
    return tl.where(live, bias, float("-inf"))


@triton.jit
def _visible(mask, key_stride, live_rows, length, masked_score, tile: tl.constexpr):
    """The first tile and the last key that count. A row that hides all its keys needs them all."""
    first, end, largest = length, length * 0, tl.full([mask.shape[0]], float("-inf"), tl.float32)
    for start in range(0, aten.loop_bound(length), _SCAN):
        keys = start + tl.arange(0, _SCAN)[None, :]
        bias = _bias(mask + keys * key_stride, live_rows & (keys < length), masked_score)
        first = tl.minimum(first, tl.min(tl.where(bias < HIDDEN, length, keys)))
        end = tl.maximum(end, tl.max(tl.where(bias < HIDDEN, 0, keys + 1)))
        largest = tl.maximum(largest, tl.max(bias, 1))
    skips = tl.min(tl.where(live_rows, largest[:, None], 0.0)) > OPEN
    return tl.where(skips, first // tile * tile, 0), tl.where(skips, end, length)


@triton.jit
def _added_upwards(total, x, factor=None):
    """`total * factor + x[..., 0] + x[..., 1] + ...`, where the product is not rounded."""
    if x.shape[2] == 1:
        term = tl.reshape(x, total.shape)
        result = total + term if factor is None else aten.fma(total, factor, term)
    else:
        halves = tl.reshape(x, [x.shape[0], x.shape[1], 2, x.shape[2] // 2])
        low, high = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        result = _added_upwards(_added_upwards(total, low, factor), high)
    return result


@triton.jit
def _by_thread(weights, runs: tl.constexpr):
    """`[row and run, thread, its weights]`, where each run of a row has four threads of its own."""
    rows: tl.constexpr = weights.shape[0] * runs
    count: tl.constexpr = weights.shape[1] // runs // 4
    pairs = tl.permute(tl.reshape(weights, [rows, count // 2, 4, 2]), (0, 2, 1, 3))
    return tl.reshape(pairs, [rows, 4, count])


@triton.jit
def _near_sum(x):
    """`(a + b) + (c + d)` for each row of four."""
    return tl.sum(tl.sum(tl.reshape(x, [x.shape[0], 2, 2]), 2), 1, keep_dims=True)


@triton.jit
def _far_sum(x):
    """Adds the upper half of each row to the lower, until one column is left."""
    if x.shape[1] > 1:
        result = _far_sum(tl.sum(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 1))
    else:
        result = x
    return result


@triton.jit
def _inverse(total):
    return tl.where(total == 0, 1.0, tl.div_rn(1.0, total))


@triton.jit
def _dot_by_eights(a, b, total):
    """Tensor cores round once for 16 terms. With eight zeros among them, they do so for eight."""
    height: tl.constexpr = a.shape[0]
    depth: tl.constexpr = b.shape[0]
    width: tl.constexpr = b.shape[1]
    real = tl.arange(0, 2) == 0
    a = tl.where(real[None, None, :, None], tl.reshape(a, [height, depth // 8, 1, 8]), 0.0)
    b = tl.where(real[None, :, None, None], tl.reshape(b, [depth // 8, 1, 8, width]), 0.0)
    return aten.dot(tl.reshape(a, [height, 2 * depth]), tl.reshape(b, [2 * depth, width]), total)


@triton.jit
def _cudnn_tile(scores, values, largest, totals, result):
    before, largest = largest, tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    base = tl.where(largest == float("-inf"), 0.0, largest)
    weights, decay = aten.exp2(scores - base), aten.exp2(before - base)
    by_thread = _by_thread(weights, 1)
    totals = aten.fma(totals, decay, _added_upwards(tl.zeros_like(totals), by_thread))
    return largest, totals, aten.dot(weights, values, aten.flushing_product(result, decay))


@triton.jit
def _flash_tile(scores, values, largest, totals, result, factor, is_first):
    """A thread's first weight is added by the multiply-add that rescales its total."""
    before, largest = largest, tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    base = tl.where(largest == float("-inf"), 0.0, largest * factor)
    weights = aten.exp2(scores * factor - base, False)
    decay = tl.where(is_first, 0.0, aten.exp2((before - largest) * factor, False))
    totals = _added_upwards(totals, _by_thread(weights, 1), decay)
    return largest, totals, aten.dot(weights, values, result * decay)


@triton.jit
def _efficient_tile(scores, values, largest, total, result, apart: tl.constexpr, is_last):
    """A warp sums 32 weights. If `apart`, the product starts from zero, and the last is divided."""
    before, largest = largest, tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    weights = aten.exp2(scores - tl.where(largest == float("-inf"), 0.0, largest), False)
    decay = tl.where(before < largest, aten.exp2(before - largest, False), 1.0)
    height: tl.constexpr = scores.shape[0]
    warps: tl.constexpr = scores.shape[1] // 32
    sums = _added_upwards(tl.zeros([height * warps, 4], tl.float32), _by_thread(weights, warps))
    total = _added_upwards(total * decay, tl.reshape(_near_sum(sums), [height, 1, warps]))
    if apart:
        factor = _inverse(total)
        product = _dot_by_eights(weights, values, tl.zeros_like(result))
        last = aten.fma(factor, product, factor * decay * result)
        result = tl.where(is_last, last, aten.fma(decay, result, product))
    else:
        result = _dot_by_eights(weights, values, result * decay)
    return largest, total, result


@triton.jit
def decode_attention(
    q, k, v, out, mask,
    q_batch_stride, q_head_stride, q_row_stride,
    k_batch_stride, k_head_stride, k_row_stride,
    v_batch_stride, v_head_stride, v_row_stride,
    out_batch_stride, out_head_stride, out_row_stride,
    mask_batch_stride, mask_head_stride, mask_row_stride, mask_key_stride,
    scale, masked_score, length, scale_log2, splits, parts,
    library: tl.constexpr, tile: tl.constexpr,
    heads: tl.constexpr, group: tl.constexpr, rows: tl.constexpr, channels: tl.constexpr,
    height: tl.constexpr, mask_height: tl.constexpr, width: tl.constexpr, columns: tl.constexpr,
    stages: tl.constexpr, waits: tl.constexpr, ahead: tl.constexpr,
):  # fmt: skip
    """A program gives `columns` channels of one head, or of one of its `splits`.

    `height` and `width` are powers of two. A load takes `width` channels of Q or K. The arguments
    after `length` are FlashAttention's, which takes no mask. Before its wait for the kernel ahead,
    it reads the mask, and asks for up to `ahead` visible keys and values to be in the L2 cache.
    """
    if waits:
        tl.extra.cuda.gdc_launch_dependents()
    blocks: tl.constexpr = (channels + columns - 1) // columns
    program, length = tl.program_id(0), tl.cast(length, tl.int32)
    scale = tl.cast(scale, tl.float32)  # the interpreter has left it a Python float
    if splits is not None:
        splits = tl.cast(splits, tl.int32)
        program, split = program // splits, program % splits
    batch, head = program // blocks // heads, program // blocks % heads
    row, channel = tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    column = program % blocks * columns + tl.arange(0, columns)[None, :]
    q += batch * q_batch_stride + head * q_head_stride + row * q_row_stride + channel
    k += batch * k_batch_stride + head // group * k_head_stride
    v += batch * v_batch_stride + head // group * v_head_stride
    first, end = length * 0, length
    if mask is not None:
        mask_row = tl.arange(0, mask_height)[:, None]
        mask += batch * mask_batch_stride + head * mask_head_stride + mask_row * mask_row_stride
        first, end = _visible(mask, mask_key_stride, mask_row < rows, length, masked_score, tile)
    if splits is not None:
        share = tl.cdiv(tl.cdiv(length, tile), splits) * tile
        first, end = split * share, tl.minimum(split * share + share, length)
    if waits:
        if ahead:
            count = tl.minimum(end - first, ahead)
            begin = first + count * (program % blocks) // blocks
            count = first + count * (program % blocks + 1) // blocks - begin
            aten.prefetch(k + begin * k_row_stride, (k_row_stride == channels) * count * channels)
            aten.prefetch(v + begin * v_row_stride, (v_row_stride == channels) * count * channels)
        tl.extra.cuda.gdc_wait()
    k, v, query = k + channel, v + column, tl.load(q, (row < rows) & (channel < channels), 0.0)

    apart: tl.constexpr = library == "efficient" and channels > tile
    largest = tl.full([height, 1], float("-inf"), tl.float32)
    totals = tl.zeros([height, 1 if library == "efficient" else 4], tl.float32)
    result = tl.zeros([height, columns], tl.float32)
    # Triton 3.8 neither vectorises nor pipelines a loop whose start comes from another loop.
    direct: tl.constexpr = library == "cudnn" and _PIPELINES_ANY_START
    low, high = (first, end) if direct else (length * 0, end - first)
    for step in tl.range(aten.loop_bound(low), aten.loop_bound(high), tile, num_stages=stages):
        if library == "flash":
            start = (end - 1) // tile * tile - step
        else:
            start = step if direct else first + step
        place, key = start + tl.arange(0, tile)[:, None], start + tl.arange(0, tile)[None, :]
        keys = tl.load(k + place * k_row_stride, (place < end) & (channel < channels), 0.0)
        values = tl.load(v + place * v_row_stride, (place < end) & (column < channels), 0.0)
        if library == "efficient":
            scores = _dot_by_eights(query, tl.trans(keys), tl.zeros([height, tile], tl.float32))
            for skip in tl.static_range(width, channels, width):
                inside = skip + channel < channels
                piece = tl.load(q + skip, (row < rows) & inside, 0.0)
                keys = tl.load(k + place * k_row_stride + skip, (place < end) & inside, 0.0)
                scores = _dot_by_eights(piece, tl.trans(keys), scores)
        else:
            scores = aten.dot(query, tl.trans(keys), tl.zeros([height, tile], tl.float32))
        if mask is not None:
            live = (mask_row < rows) & (key < length)
            bias = _bias(mask + key * mask_key_stride, live, masked_score)
        if library == "cudnn":
            if mask is None:
                scores = tl.where(key < length, scores * (scale * _LOG2E), float("-inf"))
            else:
                scores = aten.fma(scores, scale, bias) * _LOG2E
            largest, totals, result = _cudnn_tile(scores, values, largest, totals, result)
        elif library == "flash":
            scores = tl.where(key < length, scores, float("-inf"))
            largest, totals, result = _flash_tile(
                scores, values, largest, totals, result, scale_log2, step == 0
            )
        else:
            scores = scores * scale if mask is None else scores * scale + bias
            scores = tl.where(key < length, scores * _LOG2E, float("-inf"))
            largest, totals, result = _efficient_tile(
                scores, values, largest, totals, result, apart, length <= start + tile
            )

    if library == "cudnn":
        total = _near_sum(totals)
    elif library == "flash":
        total = _far_sum(totals)
        total = tl.where(total == total, total, 0.0)
    else:  # the last tile has divided, unless it was skipped
        total = tl.where(tl.cdiv(end, tile) * tile < length, totals, 1.0) if apart else totals
    out += batch * out_batch_stride + head * out_head_stride + row * out_row_stride + column
    if library == "cudnn":
        result = aten.flushing_product(result, tl.where(total == 0, 1.0, aten.reciprocal(total)))
    else:
        result *= _inverse(total)
    if splits is None:
        aten.store(out, result, (row < rows) & (column < channels))
    else:
        part = (program // blocks * rows + row) * splits + split
        tl.store(parts + part * channels + column, result, (row < rows) & (column < channels))
        logsumexp = aten.fma(largest, scale, aten.log2(total) * _LN2)
        parts += tl.num_programs(0) // blocks * rows * channels + part
        writes = row + program % blocks * rows < rows  # in the first block alone
        tl.store(parts, tl.where(total == 0, float("-inf"), logsumexp), writes)


@triton.jit
def combine_splits(
    out, out_batch_stride, out_head_stride, out_row_stride, splits, parts,
    heads: tl.constexpr, rows: tl.constexpr, channels: tl.constexpr, width: tl.constexpr,
    lanes: tl.constexpr, waits: tl.constexpr,
):  # fmt: skip
    """FlashAttention's weighted sum of up to 128 splits, first to last. A program has one row."""
    if waits:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    program, splits = tl.program_id(0), tl.cast(splits, tl.int32)
    logsumexps = parts + (tl.num_programs(0) * channels + program) * splits
    split = tl.arange(0, lanes)[None, :, None] + tl.arange(0, 128 // lanes)[None, None, :] * lanes
    each = tl.load(logsumexps + split, split < splits, float("-inf"))
    largest = tl.max(each)
    base = tl.where(largest == float("-inf"), 0.0, largest)
    sums = _added_upwards(tl.zeros([1, lanes], tl.float32), aten.exp(each - base))
    total = tl.sum(_far_sum(sums))
    overall = tl.where(total > 0, aten.log(total) + base, float("inf"))

    column, result = tl.arange(0, width), tl.zeros([width], tl.float32)
    parts += program * splits * channels + column
    for start in range(0, aten.loop_bound(splits), 8):
        for offset in tl.static_range(8):  # so that the loads overlap
            live = splits > start + offset
            logsumexp = tl.load(logsumexps + start + offset, live, float("-inf"))
            part = tl.load(
                parts + (start + offset) * channels, column < tl.where(live, channels, 0)
            )
            result = tl.where(live, aten.fma(aten.exp(logsumexp - overall), part, result), result)
    out += program // rows // heads * out_batch_stride + program // rows % heads * out_head_stride
    aten.store(out + program % rows * out_row_stride + column, result, column < channels)

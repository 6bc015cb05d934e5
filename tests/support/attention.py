"""Operands for attention, and each library's arithmetic spelled out in NumPy for one head."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F

LOG2E, LN2 = np.float32(math.log2(math.e)), np.float32(math.log(2))


def operands(
    device, mask, rows=2, length=300, channels=128, batch=2, group=1, dtype=torch.bfloat16, heads=2
):
    q = torch.randn(batch, rows, heads * group, channels, device=device).transpose(1, 2)
    k, v = torch.randn(2, batch, heads, length, channels, device=device)
    place, row = torch.arange(length, device=device), torch.arange(rows, device=device)[:, None]
    window = ((place > 130) & (place < length - 40)).expand(batch, 1, 1, length)
    masks = {
        "none": None,
        "window": window,
        "causal": (place <= 127 + row)[None, None],
        "blind row": (window & (row > 0)),
        "bias": torch.randn_like(window, dtype=dtype).masked_fill(~window, -math.inf),
        "by head": torch.rand(batch, heads * group, rows, length, device=device) > 0.3,
    }
    return q.to(dtype), k.to(dtype), v.to(dtype), masks[mask]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])


def tensor_cores(a, b, total, step=16):
    """`total + a @ b`, rounded once for each `step` terms."""
    for start in range(0, len(b), step):
        part = slice(start, start + step)
        total = (total + a[:, part].astype(float) @ b[part].astype(float)).astype(np.float32)
    return total


def interpret_tensor_cores(monkeypatch):
    """The interpreter's own `tl.dot` adds in the order of the CPU's BLAS."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_, a, b, total, *settings):
        return TensorHandle(tensor_cores(a.data, b.data, total.data), total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def fma(a, b, c):
    return (np.float64(a) * np.float64(b) + c).astype(np.float32)


def by_thread(weights):
    """Yields what the four threads of each row hold, in the order in which they add it."""
    for start in range(0, weights.shape[1], 8):
        yield weights[:, start : start + 8 : 2]
        yield weights[:, start + 1 : start + 8 : 2]


def near_sum(x):
    return (x[:, 0:1] + x[:, 1:2]) + (x[:, 2:3] + x[:, 3:4])


def far_sum(x):
    while x.shape[1] > 1:
        x = np.add(*np.hsplit(x, 2))
    return x


def finite(largest):
    return np.where(largest == -np.inf, np.float32(0), largest)


def inverse(total):
    return 1 / np.where(total == 0, np.float32(1), total)


def cudnn(tiles, scale, narrow):
    largest, totals, result = np.float32(-np.inf), np.float32(0), np.float32(0)
    for scores, bias, values, live in tiles:
        scores = scores * (scale * LOG2E) if bias is None else fma(scores, scale, bias) * LOG2E
        scores = np.where(live, scores, -np.inf)
        before, largest = largest, np.maximum(largest, scores.max(1, keepdims=True))
        weights, decay = np.exp2(scores - finite(largest)), np.exp2(before - finite(largest))
        totals = fma(totals, decay, sum(by_thread(weights)))
        result = tensor_cores(narrow(weights), values, result * decay)
    return result * inverse(near_sum(totals))


def efficient(tiles, scale, narrow):
    largest, total, result = np.float32(-np.inf), np.float32(0), np.float32(0)
    in_memory = tiles[0][2].shape[1] > 128
    for count, (scores, bias, values, live) in enumerate(tiles, 1):
        scores = scores * scale if bias is None else scores * scale + bias
        scores = np.where(live, scores * LOG2E, -np.inf)
        before, largest = largest, np.maximum(largest, scores.max(1, keepdims=True))
        weights = np.exp2(scores - finite(largest))
        decay = np.where(before < largest, np.exp2(before - largest), np.float32(1))
        total = total * decay
        for of_warp in np.hsplit(weights, len(values) // 32):
            total = total + near_sum(sum(by_thread(of_warp)))
        if in_memory and count < len(tiles):
            result = fma(decay, result, tensor_cores(narrow(weights), values, 0, 8))
        elif in_memory:
            alpha = inverse(total)
            result = fma(alpha, tensor_cores(narrow(weights), values, 0, 8), alpha * decay * result)
        else:
            result = tensor_cores(narrow(weights), values, result * decay, 8)
    return result if in_memory else result * inverse(total)


def flash_split(tiles, scale, narrow):
    """The result for these tiles alone, and their logsumexp."""
    factor = np.float32(float(scale) * math.log2(math.e))
    largest, totals, result = np.float32(-np.inf), np.float32(0), np.float32(0)
    for scores, _, values, live in reversed(tiles):
        scores = np.where(live, scores, -np.inf)
        before, largest = largest, np.maximum(largest, scores.max(1, keepdims=True))
        weights = np.exp2(scores * factor - largest * factor)
        decay = np.exp2((before - largest) * factor)
        first, *others = by_thread(weights)
        totals = sum(others, fma(totals, decay, first))
        result = tensor_cores(narrow(weights), values, result * decay)
    total = far_sum(totals)
    return result * inverse(total), fma(largest, scale, np.log2(total) * LN2)


def flash(tiles, scale, narrow, splits):
    if splits == 1:
        return flash_split(tiles, scale, narrow)[0]
    share = math.ceil(len(tiles) / splits)
    runs = [tiles[start : start + share] for start in range(0, len(tiles), share)]
    parts, logsumexps = zip(*(flash_split(run, scale, narrow) for run in runs))
    built_for = next(n for n in (64, 96, 128, 192, 256) if n >= parts[0].shape[1])
    lanes, largest = {64: 16, 96: 8, 128: 32, 192: 16, 256: 32}[built_for], np.max(logsumexps, 0)
    sums = np.zeros((len(largest), lanes), np.float32)
    for split, logsumexp in enumerate(logsumexps):
        sums[:, [split % lanes]] += np.exp(logsumexp - largest)
    overall, result = np.log(far_sum(sums)) + largest, 0
    for part, logsumexp in zip(parts, logsumexps):
        result = fma(np.exp(logsumexp - overall), part, result)
    return result


def in_order(order, q, k, v, mask, scale, masked_score=-math.inf):
    """The result before its last rounding. No tile is skipped, and no heads are packed."""
    library = {"cudnn": cudnn, "efficient": efficient}.get(order.library)
    library = library or functools.partial(flash, splits=order.splits)
    length, group, padding = k.shape[2], q.shape[1] // k.shape[1], -k.shape[2] % order.tile
    keys, values = (F.pad(x.float(), (0, 0, 0, padding)).numpy() for x in (k, v))
    if mask is not None:
        mask = torch.where(mask, 0.0, masked_score) if mask.dtype == torch.bool else mask.float()
        mask = F.pad(mask.expand(*q.shape[:3], length), (0, padding)).numpy()

    def narrow(x):
        return torch.from_numpy(x).to(q.dtype).float().numpy()

    result, step = torch.empty(q.shape), 8 if order.library == "efficient" else 16
    for batch, head in np.ndindex(q.shape[:2]):
        query, own, tiles = q[batch, head].float().numpy(), (batch, head // group), []
        for place in np.arange(length + padding).reshape(-1, order.tile):
            bias = None if mask is None else mask[batch, head][:, place]
            scores = tensor_cores(query, keys[own][place].T, 0, step)
            tiles.append((scores, bias, values[own][place], place < length))
        with np.errstate(invalid="ignore"):
            result[batch, head] = torch.from_numpy(library(tiles, np.float32(scale), narrow))
    return result

"""The orders in which the kernels behind `scaled_dot_product_attention` take a few query rows."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

LIBRARIES = {
    "cudnn": "cuDNN",
    "flash": "FlashAttention",
    "efficient": "the memory-efficient kernel",
}


class AttentionOrder(NamedTuple):
    library: str
    """One of `LIBRARIES`, whose arithmetic the kernel has."""
    tile: int
    """The number of keys between two updates of the running maximum."""
    splits: int = 1
    """With more, each takes a run of tiles, and a second launch combines their results."""


def attention_order(
    library: str, q: Sequence[int], k: Sequence[int], arch: int, processors: int
) -> AttentionOrder | None:
    """What `library` does for 16-bit operands of the shapes `q` and `k`, if that is known."""
    (batch, heads, rows, channels), (_, key_heads, length, _) = q, k
    if library not in LIBRARIES or arch < 80:
        return None
    if library == "cudnn":  # its warps add their sums for a single row in the order they arrive
        return AttentionOrder(library, 128) if rows > 1 else None
    if library == "efficient":
        return AttentionOrder(library, 64 if channels <= 64 else 128)
    # For a single row, FlashAttention makes rows of a group's heads, and a block takes 64.
    blocks = batch * (heads if rows > 1 else key_heads * -(-heads // key_heads // 64))
    tile = 256 if channels <= 64 else 128 if channels <= 128 else 64
    if (splits := flash_splits(blocks, -(-length // tile), 2 * processors)) > 1:
        return AttentionOrder(library, tile, splits)
    narrow = 96 < channels <= 128 and 80 < arch < 90
    return AttentionOrder(library, 128 if channels <= 64 else 32 if narrow else 64)


def flash_splits(blocks: int, tiles: int, slots: int) -> int:
    """The fewest splits whose waves fill the GPU's `slots` at least 85% as well as any."""
    if blocks >= _float32(_float32(0.8) * slots):
        return 1
    counts = range(1, min(128, slots, tiles) + 1)
    waves = {n: _float32(blocks * n / slots) for n in counts if n == -(-tiles // -(-tiles // n))}
    filled = {n: _float32(count / math.ceil(count)) for n, count in waves.items()}
    return next(n for n, share in filled.items() if share >= 0.85 * max(filled.values()))


def _float32(x: float) -> float:
    """Its rounding decides a tie."""
    return ctypes.c_float(x).value


def combining_lanes(channels: int) -> int:
    """How many of FlashAttention's threads share the sum over the splits of one row."""
    padded = channels + -channels % (32 if channels <= 128 else 64)
    return 32 if padded % 128 == 0 else 16 if padded % 64 == 0 else 8

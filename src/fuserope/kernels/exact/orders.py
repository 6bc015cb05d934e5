"""The order in which ATen's CUDA kernels add up a row. A probe checks it before it is trusted."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fuserope.ir.attributes import WARP, Order
from fuserope.ir.plan import MAX_KEYS
from fuserope.ir.primitives import softmax
from fuserope.ir.primitives.formulas import MOMENTS, NORMS, SUMS, VECTORISED_WIDTH
from fuserope.ir.sizes import Hints, dense_strides, next_power_of_two, product, quotient, span
from fuserope.ir.values import Value, constant_of, viewed

_SHARED_MEMORY = 48 * 1024
_NO_SIZES = Hints(())
FULL_GRID = 1024
"""With more rows than this, no GPU has blocks to spare that would share a long row."""


def aten_order(value: Value, rows: int, hints: Hints = _NO_SIZES) -> Order | None:
    """ATen's order for `rows` rows, or matrices. None where it takes a path not modelled here."""
    op, shape, dtype = value.op, hints.of_all(value.args[0].shape), value.args[0].dtype
    if op in NORMS:
        return _norm_order(shape[-1], dtype)
    if op in softmax.SOFTMAXES:
        return _softmax_order(shape[-1], dtype.itemsize, widens=dtype != value.dtype)
    if op in softmax.SLOPES:
        return _slope_order(shape[-1], dtype.itemsize)
    if op == "nll_loss":
        threads = min(max(2 ** round(math.log2(max(shape[-1] // 16, 1))), WARP), 1024)
        return Order(threads, 1, True, _halving(threads))
    if op == "group_norm":
        threads = 512 if math.prod(shape[1:]) >= 512 * constant_of(value.args[3]) else WARP
        return Order(threads, 1, True, _by_warps(threads))
    if op == "instance_norm":
        threads = min(max(next_power_of_two(math.prod(shape[2:])), WARP), 512)
        return Order(threads, 1, True, _halving(1024)[::-1], weighted=True)
    return _general_order(value, rows, hints)


def _general_order(value: Value, rows: int, hints: Hints) -> Order | None:
    """The order of the kernel behind `sum`, `mean` and their like."""
    x, op, (strides,) = value.args[0], value.op, value.attrs
    width = hints.of(x.shape[-1])
    # A mean multiplies by float(rows) / float(rows * width), which is 1 / width only while exact.
    count = rows * (apart := columns(value, hints)) * width
    if op == "mean" and count // (count & -count) >= 2**24 and width & (width - 1):
        return None
    if strides[-1] != 1:
        order = _column_order(width, rows, apart) if apart > 1 else None
        return order and replace(order, across=op not in SUMS)
    narrow = x.dtype.itemsize == 2 and op not in ("norm2", "amax")
    vector = 2 if op in MOMENTS else 8 if narrow else 4
    dense = op == "logsumexp" or strides == dense_strides(x.shape)
    if width < VECTORISED_WIDTH or (width % vector == 0 and _rows_are_aligned(value, vector)):
        return _reduction_order(width, rows, vector)
    if not dense or vector * x.dtype.itemsize > 16:
        return None
    order = _reduction_order(width, rows, vector)
    return order and replace(order, head=vector, tail=vector)


def columns(value: Value, hints: Hints) -> int:
    """The number of columns, if a statistic runs down those of dense matrices. Otherwise 1."""
    if value.op not in (*SUMS, "mean", "norm2", *MOMENTS):
        return 1
    x, (strides,) = value.args[0], value.attrs
    state = x.dtype == torch.float32 and isinstance(strides[-1], int) and x.shape[-1] <= MAX_KEYS
    dense = span(x.shape, strides) == product(x.shape) and (state or value.op not in SUMS)
    return max(hints.of(strides[-1]), 1) if dense else 1


def _column_order(height: int, matrices: int, width: int) -> Order | None:
    """The order of `Reduce.cuh` down columns: a thread sums up to four, and few share one."""
    together = math.gcd(width, 4)
    across = min(_last_power_of_two(matrices * width // together), WARP)
    threads = min(_last_power_of_two(height), 512 // together // across)
    if height < min(16 * threads, 256):
        threads = 1
    return Order(threads, 1, False, _halving(threads)) if -(-height // threads) < 256 else None


def _rows_are_aligned(value: Value, vector: int) -> bool:
    """Whether every row starts at a vector if the first does. A launch checks only 16 bytes."""
    rows = value.args[0]
    if value.op == "logsumexp":  # it sums a new tensor
        return True
    if vector * rows.dtype.itemsize > 16 and viewed(rows).op == "input":
        return False
    steps = (stride for size, stride in zip(rows.shape[:-1], value.attrs[0]) if size != 1)
    return all(quotient(step, vector) is not None for step in steps)


def _halving(threads: int) -> tuple[int, ...]:
    return tuple(threads >> shift for shift in range(1, threads.bit_length()))


def _by_warps(threads: int) -> tuple[int, ...]:
    """The distances at which each warp folds on its own, and then the warps do."""
    return _halving(min(threads, WARP)) + tuple(d for d in _halving(threads) if d >= WARP)


def _in_a_warp(width: int) -> Order:
    """The order of `PersistentSoftmax.cuh`, in which one warp holds a row."""
    threads = min(next_power_of_two(width), WARP)
    return Order(threads, 1, True, _halving(threads))


def _in_a_block(width: int, itemsize: int, threads: int) -> Order:
    """The order of `SoftMax.cu`, whose loop is simpler for a row that fits into shared memory."""
    vector = 16 // itemsize
    order = Order(threads, vector, True, _by_warps(threads))
    if width % vector == 0 and width < _SHARED_MEMORY // itemsize - threads // WARP * 4 // itemsize:
        return order
    return replace(order, head=threads * bool(width % vector), tail=threads * vector)


def _softmax_order(width: int, itemsize: int, widens: bool) -> Order:
    if width <= 1024 or (width <= 2048 and itemsize <= 4 and not widens):
        return _in_a_warp(width)
    if width <= 9 * 1024 and not widens:  # the row is in registers
        return Order(1024, 1, True, _by_warps(1024))
    return _in_a_block(width, itemsize, 1024)


def _slope_order(width: int, itemsize: int) -> Order:
    if width <= 1024 and width * itemsize <= 4096:
        return _in_a_warp(width)
    threads = max(next_power_of_two(min(width * itemsize // 16, 1024) // 2), WARP)
    order = _in_a_block(width, itemsize, threads)
    return replace(order, serial=bool(order.tail))


def _norm_order(width: int, dtype: torch.dtype) -> Order | None:
    """The order of `layer_norm_kernel.cu`: four warps fold on their own, and then together."""
    if width % 4 or dtype == torch.float64:
        return None
    threads = min(next_power_of_two(width // 4), 4 * WARP)
    return Order(threads, 4, True, _by_warps(threads))


def _reduction_order(width: int, rows: int, vector: int) -> Order | None:
    """The order of `Reduce.cuh`: 512 threads are shared between the row and its neighbours."""
    if width < VECTORISED_WIDTH:
        vector = 1
    across = min(_last_power_of_two(width // vector), 512)
    height = min(_last_power_of_two(rows), 512 // min(across, WARP))
    threads = min(across, 512 // height)
    if -(-width // (threads * height)) >= 256 and rows <= FULL_GRID:
        return None
    if height > 1 and -(-width // threads) >= min(16 * height, 256):
        # A long row is split between the neighbours too. Each folds its share, then all do.
        shares = tuple(threads * distance for distance in _halving(height))
        return Order(threads * height, vector, False, _halving(threads) + shares)
    if vector == 1 and width == 2 * threads:
        threads = width  # the same tree, and a layout that matches the rotation's
    return Order(threads, vector, False, _halving(threads))


def _last_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)

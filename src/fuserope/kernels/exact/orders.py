"""The order in which ATen's CUDA kernels add up a row. A probe checks it before it is trusted."""

from __future__ import annotations

import math

import torch

from fuserope.ir.attributes import WARP, Order
from fuserope.ir.plan import MAX_KEYS
from fuserope.ir.primitives.formulas import MOMENTS, NORMS, SUMS, VECTORISED_WIDTH
from fuserope.ir.sizes import next_power_of_two, product, quotient, span
from fuserope.ir.values import Value, viewed


def aten_order(value: Value, rows: int) -> Order | None:
    """For `rows` rows, or matrices. None where ATen takes a path not modelled here."""
    width, dtype = value.args[0].shape[-1], value.args[0].dtype
    if value.op in NORMS:
        return _norm_order(width, dtype)
    if value.attrs[0][-1] != 1:
        return _column_order(width, rows, apart) if (apart := columns(value)) > 1 else None
    # A mean multiplies by float(rows) / float(rows * width), which is 1 / width only while exact.
    odd = (rows * width) // ((rows * width) & -(rows * width))
    if value.op == "mean" and odd >= 2**24 and width & (width - 1):
        return None
    vector = 2 if value.op in MOMENTS else 8 if dtype.itemsize == 2 and value.op != "norm2" else 4
    if width >= VECTORISED_WIDTH and not _rows_are_aligned(value, vector):
        return None  # ATen adds the head of such a row apart from its vectors
    return _reduction_order(width, rows, vector)


def columns(value: Value) -> int:
    """If a sum runs down the columns of dense float32 matrices, how many one has. Otherwise 1."""
    if value.op not in SUMS:
        return 1
    (x,), (strides,) = value.args, value.attrs
    dense = span(x.shape, strides) == product(x.shape) and isinstance(strides[-1], int)
    return (
        max(strides[-1], 1) if dense and x.dtype == torch.float32 and x.shape[-1] <= MAX_KEYS else 1
    )


def _column_order(height: int, matrices: int, width: int) -> Order | None:
    """`Reduce.cuh`: a thread sums up to four columns, and few threads share one."""
    together = math.gcd(width, 4)
    across = min(_last_power_of_two(matrices * width // together), WARP)
    threads = min(_last_power_of_two(height), 512 // together // across)
    if height < min(16 * threads, 256):
        threads = 1
    return Order(threads, 1, False, _halving(threads)) if -(-height // threads) < 256 else None


def _rows_are_aligned(value: Value, vector: int) -> bool:
    """Given that the first one is. A launch checks that, but only to 16 bytes."""
    rows = value.args[0]
    if vector * rows.dtype.itemsize > 16 and viewed(rows).op == "input":
        return False
    steps = (stride for size, stride in zip(rows.shape[:-1], value.attrs[0]) if size != 1)
    return all(quotient(step, vector) is not None for step in steps)


def _halving(threads: int) -> tuple[int, ...]:
    return tuple(threads >> shift for shift in range(1, threads.bit_length()))


def _norm_order(width: int, dtype: torch.dtype) -> Order | None:
    """`layer_norm_kernel.cu`: four warps fold on their own, and then together."""
    if width % 4 or dtype == torch.float64:
        return None
    threads = min(next_power_of_two(width // 4), 4 * WARP)
    folds = _halving(min(threads, WARP)) + tuple(d for d in _halving(threads) if d >= WARP)
    return Order(threads, 4, True, folds)


def _reduction_order(width: int, rows: int, vector: int) -> Order | None:
    """`Reduce.cuh`: a block of 512 threads is shared between the row and its neighbours."""
    if width < VECTORISED_WIDTH:
        vector = 1
    elif width % vector:
        return None
    across = min(_last_power_of_two(width // vector), 512)
    height = min(_last_power_of_two(rows), 512 // min(across, WARP))
    threads = min(across, 512 // height)
    if height > 1 and -(-width // threads) >= min(16 * height, 256):
        # A long row is split between the neighbours too. Each folds its share, then all do.
        shares = tuple(threads * distance for distance in _halving(height))
        return Order(threads * height, vector, False, _halving(threads) + shares)
    if vector == 1 and width == 2 * threads:
        threads = width  # the same tree, and a layout that matches the rotation's
    return Order(threads, vector, False, _halving(threads))


def _last_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)

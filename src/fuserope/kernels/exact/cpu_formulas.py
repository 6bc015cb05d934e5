"""The formulas that might have the bits of ATen's CPU kernels. A probe checks each.

ATen's other functions have one approximation for a vector and another for a row's last elements,
or come from libraries such as MKL. The loops leave those to ATen.
"""

from __future__ import annotations

from typing import Any

import torch

from fuserope.ir.attributes import Cascade, Tail
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints, product
from fuserope.ir.values import Value, toposort
from fuserope.kernels.codegen.cpp import GRAIN_SIZE
from fuserope.kernels.codegen.cpp_code import STORED
from fuserope.kernels.exact.orders import columns

_VECTOR_BYTES = 32, 16
"""Sums use AVX2 even where there is AVX-512."""
MAX_ROW = GRAIN_SIZE // 2
"""A row is kept on the stack, and ATen's threads would share a much longer one."""
COMPLEX_VECTOR = 8
"""ATen multiplies so many complex numbers without contraction. It may contract in fewer."""


def cpu_candidates(value: Value, hints: Hints) -> list[Any]:
    """The formulas that might be ATen's at these sizes, with the current number of threads."""
    if value.op in (*formulas.SUMS, "mean"):
        return _orders(value, hints)
    if value.op == "complex_mul":
        return _tails(value, hints)
    return [formulas.TRUE_DIVISION] if value.op == "div_by_number" else []


def reads_other_dtypes(value: Value) -> bool:
    """Whether it is made from a dtype that C++ loops lack, such as that of run-time indices."""
    unknown = toposort(arg for arg in value.args if arg.dtype not in STORED)
    return value.dtype in STORED and any(not x.args and x.op != "table" for x in unknown)


def _orders(value: Value, hints: Hints) -> list[Cascade]:
    """The orders of `SumKernel.cpp`. Threads never share a row, and take 128 bytes of columns."""
    (x,), (strides,) = value.args, value.attrs
    if x.dtype.itemsize == 2 or not isinstance(x.shape[-1], int) or x.shape[-1] > MAX_ROW:
        return []
    if strides[-1] == 1:
        lanes = (size // x.dtype.itemsize for size in _VECTOR_BYTES)
        return [Cascade(count) for count in lanes if count <= x.shape[-1]]
    kept = [(size, stride) for size, stride in zip(x.shape[:-1], strides) if size != 1]
    width = columns(value, hints)
    return [Cascade(0)] if kept[-1:] == [(width, 1)] and width % 32 == 0 else []


def _tails(value: Value, hints: Hints) -> list[Tail]:
    """The possible tails of a complex product, if ATen's runs end at whole vectors or at rows."""
    *rows, width, _ = value.shape
    outer = [hints.of_all(tuple(x)) for size, *x in zip(rows, *value.attrs) if size != 1]
    adjacent = all(strides[-2] == 2 for strides in value.attrs) and not any(2 in x for x in outer)
    if not (adjacent and isinstance(width, int) and width > 1):
        return []
    count = hints.of(product(value.shape[:-1]))
    threads = min(torch.get_num_threads(), -(-count // GRAIN_SIZE))
    if threads > 1 and not torch.backends.openmp.is_available():
        return []
    share = -(-count // max(threads, 1))
    if not (tail := width % COMPLEX_VECTOR):
        return [] if share % COMPLEX_VECTOR else [Tail(0)]
    return [] if share % width or (2 * width, 2 * width) in outer else [Tail(tail), Tail(0)]

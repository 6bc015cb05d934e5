"""Rules for the matrix products and convolutions that are small enough to be written out."""

from __future__ import annotations

from typing import Any

import torch

from fuserope.compat.symbols import hint
from fuserope.conditions import MAX_ALIGNMENT
from fuserope.graph.operands import Operand, Site, concrete, free_symbols
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.plan import MAX_COLUMNS, MAX_EXPERT_ROWS, MAX_KEYS, MAX_ROWS
from fuserope.ir.sizes import Shape
from fuserope.ir.values import Unsupported, Value

MIN_EXPERT_WEIGHTS = 2**17
"""A smaller matrix that an index picks may be the state of a decode step."""


def _is_plain(out: Site, x: Operand) -> bool:
    return out.fake.is_floating_point() and x.fake.dtype == out.dtype


def _by_library(out: Site, op: str, *operands: Operand | int) -> Value:
    """The library op `op`, on tensors and then numbers."""
    args = [x.value if isinstance(x, Operand) else values.number(x) for x in operands]
    strides = [x.strides_in(x.value.shape) for x in operands if isinstance(x, Operand)]
    return values.library(op, args, strides, out.shape, out.dtype)


@rule(Kind.COMBINE, "bmm")
def _bmm(out: Site, self: Operand, mat2: Operand) -> Value:
    _, rows, inner, columns = concrete((*self.fake.shape, mat2.fake.shape[2]))
    large = inner * rows * columns >= MIN_EXPERT_WEIGHTS and out.dtype.itemsize == 2
    if large and 1 in (rows, columns) and out.is_picked():
        return _experts(out, self, mat2)
    thin = inner <= 2 or (1 in (rows, columns) and inner <= MAX_KEYS)
    if not (thin and inner and _is_plain(out, self)):
        raise Unsupported("it is a matrix product")
    return _by_library(out, "matmul_by_two" if inner == 2 else "matmul", self, mat2)


def _require_few_rows(out: Site, operands: list[Operand], weight: Shape, most: int) -> None:
    rows, inner = operands[0].fake.shape[0], operands[0].fake.shape[-1]
    if not (0 < (hint(rows) or 0) <= most and concrete(inner) and _is_plain(out, operands[0])):
        raise Unsupported("it is a matrix product")
    if out.dtype.itemsize != 2 or not all(isinstance(n, int) for n in weight):
        raise Unsupported("its weight has more than 16 bits, or a dynamic size")
    if any(hint(x.offset) % MAX_ALIGNMENT or free_symbols(x.offset) for x in operands):
        raise Unsupported("an operand begins inside a tensor, which can change cuBLAS's kernel")
    if isinstance(few := rows <= most, torch.SymBool):
        out.symbols.conditions.append(few)


def _experts(out: Site, a: Operand, b: Operand) -> Value:
    _require_few_rows(out, [a, b], (*a.value.shape[1:], *b.value.shape[1:]), MAX_EXPERT_ROWS)
    return _by_library(out, "batched_product", a, b)


@rule(Kind.PRODUCT | Kind.GLUE, "mm")
def _mm(out: Site, self: Operand, mat2: Operand, bias: Operand | None = None, **_: Any) -> Value:
    operands = [self, mat2, *filter(None, [bias])]
    _require_few_rows(out, operands, mat2.value.shape, MAX_ROWS)
    return _by_library(out, "product", *operands, *[0] * (bias is None))


@rule(Kind.PRODUCT | Kind.GLUE, "addmm")
def _addmm(out: Site, self: Operand, mat1: Operand, mat2: Operand, **scales: Any) -> Value:
    if self.value.shape != mat2.value.shape[1:] or {scales["alpha"], scales["beta"]} != {1}:
        raise Unsupported("it is a matrix product")
    return _mm(out, mat1, mat2, self)


@rule(Kind.COMBINE, "convolution")
def _convolution(
    out: Site, input: Operand, weight: Operand, bias: Operand | None, **settings: Any
) -> Value:
    """A depthwise 1-D convolution over at most `MAX_COLUMNS` columns."""
    shape, given = concrete(input.fake.shape), {k: concrete(v) for k, v in settings.items()}
    short = len(shape) == 3 and shape[2] <= MAX_COLUMNS and not given["padding"][0]
    depthwise = 1 < shape[1] == concrete(weight.fake.shape[0]) == given["groups"]
    if not (short and depthwise and _is_plain(out, input)) or given["transposed"]:
        raise Unsupported("it is a convolution")
    steps = [out.symbols.size(settings[name][0]) for name in ("stride", "dilation")]
    if not all(isinstance(n, int) for n in (*steps, input.value.shape[2], weight.value.shape[2])):
        raise Unsupported("its window is dynamic")
    return _by_library(out, "depthwise", input, weight, bias or 0, *steps)

"""Rules for reductions and norms."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuserope.compat.tracing import without_guards
from fuserope.graph.operands import Operand, Site
from fuserope.graph.rules.movement import converted
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.plan import MAX_WIDTH
from fuserope.ir.primitives.formulas import VECTORISED_WIDTH
from fuserope.ir.sizes import Shape, normal, product
from fuserope.ir.values import Unsupported, Value, cast, pointwise

_STATISTICS = {"rms_norm": ["rms_scale"], "layer_norm": ["layer_mean", "layer_scale"]}
"""A backward pass needs them."""


def _rows(x: Operand, dims: list[int] | None, fixed: bool = True) -> tuple[Value, Shape]:
    """`x` with the trailing `dims` as one, and eager's strides for that shape."""
    rank, layout = x.fake.dim(), x.symbols.layout(x.fake)
    first = rank - len(dims or ())
    if not dims or sorted(map(x.axis, dims)) != list(range(first, rank)) or x.fake.is_complex():
        raise Unsupported("it does not reduce the last dimensions")
    if not x.fake.is_floating_point():
        raise Unsupported("it reduces integers")
    width = product(layout.shape[first:])
    if width in (0, 1) or (fixed and not isinstance(width, int)):
        raise Unsupported("it does not reduce a fixed number of at least 2 channels")
    inner = zip(layout.strides[first:], layout.strides[first + 1 :], layout.shape[first + 1 :])
    if any(outer != normal(stride * size) for outer, stride, size in inner):
        raise Unsupported("it reduces dimensions that are apart in memory")
    rows = values.reshape(x.value, (*layout.shape[:first], width))
    return rows, (*layout.strides[:first], layout.strides[-1])


def check_alignment(x: Operand) -> None:
    """Raises `Unsupported` if `x` may be misaligned on CUDA, where ATen adds in another order."""
    vector = max(4 * x.fake.itemsize, 16)
    if x.fake.is_cuda and not statically_known_true(x.offset % vector == 0):
        raise Unsupported(f"it reads a slice that may not start at a multiple of {vector} bytes")


def statistic(
    out: Site, op: str, x: Operand, dims: list[int] | None, *numbers: Value, fixed: bool = True
) -> Value:
    """The library op `op` along `dims`. Unless `fixed`, their length may be dynamic."""
    if dims and len(dims) == 1 and x.axis(dims[0]) < x.fake.dim() - 1:
        x, dims = _moved_last(x, x.axis(dims[0])), [-1]
    rows, strides = _rows(x, dims, fixed)
    if not isinstance(rows.shape[-1], int) or rows.shape[-1] >= VECTORISED_WIDTH:
        check_alignment(x)
    widens = rows.dtype.itemsize == 2 and out.dtype == torch.float32
    if not (rows.dtype == out.dtype or widens or op == "argmax"):
        raise Unsupported("it casts while it reduces")
    result = values.library(op, [rows, *numbers], [strides], (*rows.shape[:-1], 1), out.dtype)
    return values.reshape(result, out.shape)


@rule(Kind.REDUCE | Kind.COMBINE, "sum")
def _sum(out: Site, self: Operand, dim: list[int] | None = None, **_: Any) -> Value:
    floats = out.dtype.is_floating_point
    if floats and dim and len(dim) == 1 and self.value.shape[self.axis(dim[0])] == 2:
        x = cast(converted(self, out.fake), values.opmath_dtype(out.dtype))
        pair = pointwise("add", *values.components(x, self.axis(dim[0])))
        return values.reshape(cast(pointwise("add", pair, 0.0), out.dtype), out.shape)
    across = dim and len(dim) == 1 and self.axis(dim[0]) < self.fake.dim() - 1
    return statistic(out, "sum_across" if across else "sum", self, dim)


def _moved_last(x: Operand, dim: int) -> Operand:
    """`x` with `dim` as its last dimension. ATen goes by the strides, so it sums as before."""
    order = sorted(range(x.fake.dim()), key=lambda other: other == dim)
    with without_guards(x.fake.fake_mode):  # type: ignore[attr-defined]
        fake = x.fake.permute(order)
    return replace(x, fake=fake, read=lambda: values.permute(x.value, order))


@rule(Kind.REDUCE, "mean")
def _mean(out: Site, self: Operand, dim: list[int] | None = None, **_: Any) -> Value:
    return statistic(out, "mean", self, dim)


def _spread(
    op: str, out: Site, self: Operand, dim: Any = None, correction: Any = None, **_: Any
) -> Value:
    if correction not in (None, 0, 1):
        raise Unsupported("its correction is not 0 or 1")
    return statistic(out, op, self, dim, values.number(1 if correction is None else correction))


def _with_mean(op: str, out: Site, self: Operand, dim: Any = None, **rest: Any) -> list[Value]:
    return [_spread(op, out, self, dim, **rest), statistic(out, "running_mean", self, dim)]


for _op in ("var", "std"):
    rule(Kind.REDUCE, _op)(partial(_spread, _op))
    rule(Kind.REDUCE, f"{_op}_mean")(partial(_with_mean, _op))


@rule(Kind.REDUCE, "linalg_vector_norm")
def _vector_norm(out: Site, self: Operand, ord: Any, dim: list[int] | None, **_: Any) -> Value:
    if ord != 2:
        raise Unsupported("it is not the Euclidean norm")
    return statistic(out, "norm2", self, dim)


def _norm(out: Site, op: str, x: Operand, shape: list[Any], eps: Any, *affine: Any) -> list[Value]:
    """A norm and its statistics. `affine` pairs each optional parameter with its neutral value."""
    rows, strides = _rows(x, list(range(-len(shape), 0)))
    if rows.shape[-1] > MAX_WIDTH:
        raise Unsupported(f"it spans over {MAX_WIDTH} channels")
    for operand in filter(None, (x, *(given for given, _ in affine))):
        if rows.shape[-1] % 4 == 0:
            check_alignment(operand)
    parameters = [
        values.reshape(given.value, rows.shape[-1:]) if given else values.number(absent)
        for given, absent in affine
    ]
    args = [rows, *parameters, out.number(eps)]
    results = [values.library(op, args, [strides], rows.shape, out.dtype)]
    for name, fake in zip(_STATISTICS[op] if x.fake.is_cuda else (), out.results[1:]):
        column = (*rows.shape[:-1], 1)
        results.append(values.library(name, [rows, args[-1]], [strides], column, fake.dtype))
    return [values.reshape(y, out.symbols.shape(fake)) for y, fake in zip(results, out.results)]


@rule(Kind.REDUCE, "_fused_rms_norm")
def _rms_norm(out: Site, input: Operand, normalized_shape: Any, weight: Any, eps: Any) -> Any:
    eps = torch.finfo(values.opmath_dtype(out.dtype)).eps if eps is None else eps
    return _norm(out, "rms_norm", input, normalized_shape, eps, (weight, 1))


@rule(Kind.REDUCE, "native_layer_norm")
def _layer_norm(
    out: Site, input: Operand, normalized_shape: Any, weight: Any, bias: Any, eps: Any
) -> Any:
    return _norm(out, "layer_norm", input, normalized_shape, eps, (weight, 1), (bias, 0))

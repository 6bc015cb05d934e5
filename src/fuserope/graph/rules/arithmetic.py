"""Rules for pointwise arithmetic, reductions and norms."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuserope.graph.operands import Operand, Site, concrete
from fuserope.graph.rules.movement import converted
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.primitives.formulas import VECTORISED_WIDTH
from fuserope.ir.sizes import Shape, normal, product
from fuserope.ir.values import Unsupported, Value, cast, pointwise

MAX_WIDTH = 8192
"""The most channels that a statistic may span."""


def _promoted(out: Site, *operands: Any) -> list[Value]:
    """The operands in the dtype that eager computes in; an in-place op then casts the result."""
    tensors = [x for x in operands if isinstance(x, Operand)]
    if out.fake.is_complex():
        if len(tensors) < len(operands) or any(x.fake.dtype != out.fake.dtype for x in tensors):
            raise Unsupported("it mixes complex numbers with others")
        return [x.value for x in tensors]
    dtype = out.dtype
    for x in tensors:
        if x.fake.dim():
            dtype = torch.promote_types(dtype, x.fake.dtype)
    narrowed = (x for x in tensors if torch.promote_types(dtype, x.fake.dtype) != dtype)
    if out.fake.device.type == "cpu" and any(narrowed):
        raise Unsupported("CPU kernels keep the precision of its 0-dimensional operand")
    return [cast(x.value, dtype) if isinstance(x, Operand) else out.number(x) for x in operands]


def _apply(out: Site, op: str, *operands: Any) -> Value:
    if out.fake.is_complex() and op not in ("add", "sub", "neg"):
        raise Unsupported(f"it is a complex {op}")
    return cast(pointwise(op, *_promoted(out, *operands)), out.dtype)


def _by_library(out: Site, op: str, *operands: Any) -> Value:
    """A pointwise library op. Its tensor operands come first."""
    if out.fake.is_complex():
        raise Unsupported(f"it is a complex {op}")
    args = [
        x if x.op in values.SCALARS else values.expand(x, out.shape)
        for x in _promoted(out, *operands)
    ]
    strides = [x.strides_in(out.shape) for x in operands if isinstance(x, Operand)]
    return cast(values.make(op, args, strides, out.shape, args[0].dtype), out.dtype)


def _is_one(scalar: Any) -> bool:
    return isinstance(scalar, (int, float)) and scalar == 1


@rule(Kind.SCALE, "neg")
def _neg(out: Site, self: Operand) -> Value:
    return _apply(out, "neg", self)


@rule(Kind.SCALE, "mul")
def _mul(out: Site, self: Any, other: Any) -> Value:
    if not out.fake.is_complex():
        return _apply(out, "mul", self, other)
    factors = self, other
    if not all(isinstance(x, Operand) and x.fake.dim() for x in factors):
        raise Unsupported("it scales complex numbers")
    if torch.promote_types(self.fake.dtype, other.fake.dtype) != out.fake.dtype:
        raise Unsupported("it narrows complex numbers in place")
    args = [values.expand(converted(x, out.fake), out.shape) for x in factors]
    strides = [
        x.strides_in(out.shape)
        if x.fake.is_complex()
        else (*(normal(2 * stride) for stride in x.strides_in(out.shape[:-1])), 1)
        for x in factors
    ]
    return values.make("complex_mul", args, strides, out.shape, out.dtype)


@rule(Kind.COMBINE, "add")
def _add(out: Site, self: Any, other: Any, alpha: Any) -> Value:
    if _is_one(alpha):
        return _apply(out, "add", self, other)
    if not (isinstance(self, Operand) and isinstance(other, Operand)):
        raise Unsupported("it scales a scalar")
    return _by_library(out, "add_scaled", self, other, alpha)


@rule(Kind.COMBINE, "sub")
def _sub(out: Site, self: Any, other: Any, alpha: Any) -> Value:
    return _apply(out, "sub", self, other) if _is_one(alpha) else _add(out, self, other, -alpha)


@rule(Kind.COMBINE, "addcmul")
def _addcmul(out: Site, self: Operand, tensor1: Operand, tensor2: Operand, value: Any) -> Value:
    return _by_library(out, "addcmul", self, tensor1, tensor2, 1 if _is_one(value) else value)


@rule(Kind.COMBINE, "bmm")
def _bmm(out: Site, self: Operand, mat2: Operand) -> Value:
    if concrete(self.fake.shape[-1]) != 2 or out.fake.is_complex() or self.fake.dtype != out.dtype:
        raise Unsupported("it is a matrix product")
    strides = [x.strides_in(x.value.shape) for x in (self, mat2)]
    return values.make("matmul_by_two", [self.value, mat2.value], strides, out.shape, out.dtype)


@rule(Kind.OTHER, "div")
def _div(out: Site, self: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode or not isinstance(self, Operand):
        raise Unsupported("it is not a plain division of a tensor")
    if isinstance(other, Operand):
        return _apply(out, "div", self, other)
    return _by_library(out, "div_by_number", self, other)


@rule(Kind.OTHER, "reciprocal")
def _reciprocal(out: Site, self: Operand) -> Value:
    if out.fake.is_complex():
        raise Unsupported("it is a complex reciprocal")
    return pointwise("div", values.full(1.0, out.shape, out.dtype), cast(self.value, out.dtype))


@rule(Kind.OTHER, "sqrt")
def _sqrt(out: Site, self: Operand) -> Value:
    approximate = out.fake.device.type == "cpu"  # MKL's root is not always the nearest float
    return _by_library(out, "cpu_sqrt", self) if approximate else _apply(out, "sqrt", self)


@rule(Kind.OTHER, "rsqrt")
def _rsqrt(out: Site, self: Operand) -> Value:
    narrow = out.dtype.itemsize == 2  # on CPU, the tail of a vector loop rounds it twice
    return _by_library(out, "narrow_rsqrt", self) if narrow else _apply(out, "rsqrt", self)


@rule(Kind.ANGLE, "cos")
def _cos(out: Site, self: Operand) -> Value:
    return _by_library(out, "cos", self)


@rule(Kind.ANGLE, "sin")
def _sin(out: Site, self: Operand) -> Value:
    return _by_library(out, "sin", self)


@rule(Kind.OTHER, "pow")
def _pow(out: Site, self: Any, exponent: Any) -> Value:
    if isinstance(self, Operand) and isinstance(exponent, (int, float)):
        if exponent == 2:
            return _apply(out, "mul", self, self)
        if abs(exponent) == 0.5 and out.dtype.itemsize > 2:
            return _sqrt(out, self) if exponent > 0 else _rsqrt(out, self)
        if abs(exponent) == 0.5:
            return _by_library(out, "narrow_root", self, exponent)
    raise Unsupported("its exponent is not 2, 0.5 or -0.5")


@rule(Kind.OTHER, "clamp_min", "clamp")
def _clamp_min(out: Site, self: Operand, min: Any, max: Any = None) -> Value:
    if max is not None or not isinstance(min, (int, float)) or min <= 0:
        raise Unsupported("it is not a positive lower bound")
    return _apply(out, "clamp_min", self, min)


def _rows(x: Operand, dims: list[int] | None) -> tuple[Value, Shape]:
    """`x` with the trailing `dims` as one, and eager's strides for that shape."""
    rank, layout = x.fake.dim(), x.symbols.layout(x.fake)
    first = rank - len(dims or ())
    if not dims or sorted(map(x.axis, dims)) != list(range(first, rank)) or x.fake.is_complex():
        raise Unsupported("it does not reduce the last dimensions")
    width = product(layout.shape[first:])
    if not isinstance(width, int) or not 1 < width <= MAX_WIDTH:
        raise Unsupported(f"it does not reduce a fixed 2 to {MAX_WIDTH} channels")
    inner = zip(layout.strides[first:], layout.strides[first + 1 :], layout.shape[first + 1 :])
    if any(outer != normal(stride * size) for outer, stride, size in inner):
        raise Unsupported("it reduces dimensions that are apart in memory")
    rows = values.reshape(x.value, (*layout.shape[:first], width))
    return rows, (*layout.strides[:first], layout.strides[-1])


def _check_alignment(x: Operand) -> None:
    """ATen's CUDA kernels read vectors. Where none can start, they add in another order."""
    vector = max(4 * x.fake.itemsize, 16)
    if x.fake.is_cuda and not statically_known_true(x.offset % vector == 0):
        raise Unsupported(f"it reads a slice that may not start at a multiple of {vector} bytes")


def _statistic(out: Site, op: str, x: Operand, dims: list[int] | None, *numbers: Value) -> Value:
    rows, strides = _rows(x, dims)
    if rows.shape[-1] >= VECTORISED_WIDTH:
        _check_alignment(x)
    if not (rows.dtype == out.dtype or (rows.dtype.itemsize == 2 and out.dtype == torch.float32)):
        raise Unsupported("it casts while it reduces")
    result = values.make(op, [rows, *numbers], [strides], (*rows.shape[:-1], 1), out.dtype)
    return values.reshape(result, out.shape)


@rule(Kind.REDUCE | Kind.COMBINE, "sum")
def _sum(out: Site, self: Operand, dim: list[int] | None = None, **_: Any) -> Value:
    if dim and len(dim) == 1 and self.value.shape[self.axis(dim[0])] == 2:
        x = cast(converted(self, out.fake), values.wide(out.dtype))
        pair = pointwise("add", *values.components(x, self.axis(dim[0])))
        return values.reshape(cast(pointwise("add", pair, 0.0), out.dtype), out.shape)
    return _statistic(out, "sum", self, dim)


@rule(Kind.REDUCE, "mean")
def _mean(out: Site, self: Operand, dim: list[int] | None = None, **_: Any) -> Value:
    return _statistic(out, "mean", self, dim)


@rule(Kind.REDUCE, "var")
def _variance(out: Site, self: Operand, dim: Any = None, correction: Any = None, **_: Any) -> Value:
    if correction not in (None, 0, 1):
        raise Unsupported("its correction is not 0 or 1")
    return _statistic(out, "var", self, dim, values.number(1 if correction is None else correction))


@rule(Kind.REDUCE, "linalg_vector_norm")
def _vector_norm(out: Site, self: Operand, ord: Any, dim: list[int] | None, **_: Any) -> Value:
    if ord != 2:
        raise Unsupported("it is not the Euclidean norm")
    return _statistic(out, "norm2", self, dim)


def _norm(out: Site, op: str, x: Operand, shape: list[Any], eps: Any, *affine: Any) -> list[Value]:
    """`affine` holds each optional parameter with the number that stands for its absence."""
    rows, strides = _rows(x, list(range(-len(shape), 0)))
    for operand in filter(None, (x, *(given for given, _ in affine))):
        if rows.shape[-1] % 4 == 0:
            _check_alignment(operand)
    parameters = [
        values.reshape(given.value, rows.shape[-1:]) if given else values.number(absent)
        for given, absent in affine
    ]
    args = [rows, *parameters, out.number(eps)]
    return [values.reshape(values.make(op, args, [strides], rows.shape, out.dtype), out.shape)]


@rule(Kind.REDUCE, "_fused_rms_norm")
def _rms_norm(out: Site, input: Operand, normalized_shape: Any, weight: Any, eps: Any) -> Any:
    eps = torch.finfo(values.wide(out.dtype)).eps if eps is None else eps
    return _norm(out, "rms_norm", input, normalized_shape, eps, (weight, 1))


@rule(Kind.REDUCE, "native_layer_norm")
def _layer_norm(
    out: Site, input: Operand, normalized_shape: Any, weight: Any, bias: Any, eps: Any
) -> Any:
    return _norm(out, "layer_norm", input, normalized_shape, eps, (weight, 1), (bias, 0))

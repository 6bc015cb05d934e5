"""Rules for pointwise arithmetic."""

from __future__ import annotations

from typing import Any

import torch

from fuserope.graph.operands import Operand, Site, concrete
from fuserope.graph.rules.logic import by_divisor
from fuserope.graph.rules.movement import converted
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.sizes import normal
from fuserope.ir.values import Unsupported, Value, cast, pointwise


def _is_narrowed_scalar(x: Operand, dtype: torch.dtype) -> bool:
    if x.fake.is_floating_point() or dtype.itemsize > 2:
        return torch.promote_types(dtype, x.fake.dtype) != dtype
    steps = zip(*concrete((x.fake.shape, x.fake.stride())))
    return x.fake.dtype != torch.bool and all(size == 1 or not stride for size, stride in steps)


def _promoted(out: Site, *operands: Any) -> list[Value]:
    """The operands in the dtype that eager computes in; an in-place op then casts the result."""
    tensors = [x for x in operands if isinstance(x, Operand)]
    if not tensors:
        raise Unsupported("it computes with Python numbers alone")
    dtype = out.dtype
    for x in tensors:
        if x.fake.dim():
            dtype = torch.promote_types(dtype, x.fake.dtype)
    if dtype == torch.bool or dtype in values.FLOAT8:
        raise Unsupported(f"it is arithmetic on {dtype}")
    if out.fake.device.type == "cpu" and any(_is_narrowed_scalar(x, dtype) for x in tensors):
        raise Unsupported("CPU kernels keep the precision of its 0-dimensional operand")
    return [cast(x.value, dtype) if isinstance(x, Operand) else out.number(x) for x in operands]


def _apply(out: Site, op: str, *operands: Any) -> Value:
    if out.fake.is_complex() and op != "neg":
        raise Unsupported(f"it is a complex {op}")
    return cast(pointwise(op, *_promoted(out, *operands)), out.dtype)


def by_library(out: Site, op: str, *operands: Any) -> Value:
    """A pointwise library op. Its tensor operands come first."""
    if out.fake.is_complex():
        raise Unsupported(f"it is a complex {op}")
    args = [
        x if x.op in values.SCALARS else values.expand(x, out.shape)
        for x in _promoted(out, *operands)
    ]
    strides = [x.strides_in(out.shape) for x in operands if isinstance(x, Operand)]
    return cast(values.library(op, args, strides, out.shape, args[0].dtype), out.dtype)


def library_rule(kind: Kind, name: str, *parameters: str, op: str = "") -> None:
    """Register a rule that passes the op's `parameters` to the library op of its name, or `op`."""

    @rule(kind, name)
    def apply(out: Site, **given: Any) -> Value:
        if others := given.keys() - parameters:
            raise Unsupported(f"it has the argument `{min(others)}`")
        return by_library(out, op or name, *map(given.get, parameters))


library_rule(Kind.ANGLE, "cos", "self")
library_rule(Kind.ANGLE, "sin", "self")
library_rule(Kind.OTHER, "maximum", "self", "other")
library_rule(Kind.OTHER, "minimum", "self", "other")


def _check_floats(out: Site) -> None:
    if not out.dtype.is_floating_point:
        raise Unsupported(f"it computes in {out.dtype}")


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
    if isinstance(other, complex) and other in (1j, -1j):
        return _times_unit(converted(self, out.fake), other)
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
    return values.library("complex_mul", args, strides, out.shape, out.dtype)


def _times_unit(z: Value, unit: complex) -> Value:
    """`z` times ±1 or ±1j. ATen multiplies by the zero too, which shows in infinities and -0."""
    a, b = values.components(z)
    real = pointwise("sub", values.times(a, unit.real), values.times(b, unit.imag))
    imaginary = pointwise("add", values.times(a, unit.imag), values.times(b, unit.real))
    return values.cat([real, imaginary], len(z.shape) - 1)


def _complex_sum(out: Site, self: Any, other: Any, alpha: Any) -> Value:
    if not (isinstance(self, Operand) and isinstance(other, Operand) and alpha in (1, -1)):
        raise Unsupported("it is a complex sum with a scalar")
    if torch.promote_types(self.fake.dtype, other.fake.dtype) != out.fake.dtype:
        raise Unsupported("it narrows complex numbers")
    scaled = _times_unit(converted(other, out.fake), complex(alpha))
    return pointwise("add", converted(self, out.fake), scaled)


@rule(Kind.COMBINE, "add")
def _add(out: Site, self: Any, other: Any, alpha: Any) -> Value:
    if out.fake.is_complex():
        return _complex_sum(out, self, other, alpha)
    if _is_one(alpha):
        return _apply(out, "add", self, other)
    if not (isinstance(self, Operand) and isinstance(other, Operand)):
        raise Unsupported("it scales a scalar")
    _check_floats(out)
    return by_library(out, "add_scaled", self, other, alpha)


@rule(Kind.COMBINE, "sub")
def _sub(out: Site, self: Any, other: Any, alpha: Any) -> Value:
    plain = _is_one(alpha) and not out.fake.is_complex()
    return _apply(out, "sub", self, other) if plain else _add(out, self, other, -alpha)


@rule(Kind.COMBINE, "rsub")
def _reversed_sub(out: Site, self: Any, other: Any, alpha: Any) -> Value:
    if isinstance(other, Operand) or not _is_one(alpha) or out.fake.is_complex():
        return _sub(out, other, self, alpha)
    negated = pointwise("neg", *_promoted(out, self))
    return cast(pointwise("add", negated, out.number(other)), out.dtype)


@rule(Kind.COMBINE, "addcmul")
def _addcmul(out: Site, self: Operand, tensor1: Operand, tensor2: Operand, value: Any) -> Value:
    _check_floats(out)
    return by_library(out, "addcmul", self, tensor1, tensor2, 1 if _is_one(value) else value)


@rule(Kind.OTHER, "div")
def _div(out: Site, self: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return by_divisor("floor_divide", out, self, other)
    if rounding_mode or not isinstance(self, Operand):
        raise Unsupported("it is not a plain division of a tensor")
    if isinstance(other, Operand):
        return _apply(out, "div", self, other)
    return by_library(out, "div_by_number", self, other)


@rule(Kind.OTHER, "reciprocal")
def _reciprocal(out: Site, self: Operand) -> Value:
    if out.fake.is_complex():
        raise Unsupported("it is a complex reciprocal")
    return pointwise("div", values.full(1.0, out.shape, out.dtype), cast(self.value, out.dtype))


@rule(Kind.OTHER, "sqrt")
def _sqrt(out: Site, self: Operand) -> Value:
    approximate = out.fake.device.type == "cpu"  # MKL's root is not always the nearest float
    return by_library(out, "cpu_sqrt", self) if approximate else _apply(out, "sqrt", self)


@rule(Kind.OTHER, "rsqrt")
def _rsqrt(out: Site, self: Operand) -> Value:
    narrow = out.dtype.itemsize == 2  # on CPU, the tail of a vector loop rounds it twice
    return by_library(out, "narrow_rsqrt", self) if narrow else _apply(out, "rsqrt", self)


@rule(Kind.OTHER, "pow")
def _pow(out: Site, self: Any, exponent: Any) -> Value:
    """A power, by the kernel that ATen has for its exponent."""
    if isinstance(self, Operand) and isinstance(exponent, (int, float)):
        if exponent == 1 and self.fake.dtype == out.fake.dtype:
            return self.value
        if exponent == 2:
            return _apply(out, "mul", self, self)
        _check_floats(out)
        if abs(exponent) == 0.5 and out.dtype.itemsize > 2:
            return _sqrt(out, self) if exponent > 0 else _rsqrt(out, self)
        if abs(exponent) == 0.5:
            return by_library(out, "narrow_root", self, exponent)
        if exponent == 3 and (out.dtype != torch.float16 or out.fake.is_cuda):
            return cast(
                values.times(_apply(out, "mul", self, self), *_promoted(out, self)), out.dtype
            )
        if exponent == -1 and (out.dtype.itemsize > 2 or out.fake.is_cuda):
            return _reciprocal(out, self)
    _check_floats(out)
    if isinstance(self, Operand):
        return by_library(out, "pow", self, exponent)
    return by_library(out, "power_of", exponent, self)


@rule(Kind.OTHER, "abs")
def _abs(out: Site, self: Operand) -> Value:
    if self.fake.is_complex():
        raise Unsupported("it is a complex abs")
    return _apply(out, "abs", self)


@rule(Kind.OTHER, "clamp", "clamp_min", "clamp_max")
def clamp(out: Site, self: Operand, min: Any = None, max: Any = None) -> Value:
    bounds = [bound for bound in (min, max) if bound is not None]
    if any(isinstance(bound, Operand) for bound in bounds):
        raise Unsupported("its bounds are tensors")
    if max is None and isinstance(min, (int, float)) and min > 0:  # no zero can meet another
        return _apply(out, "clamp_min", self, min)
    op = "at_least" if max is None else "at_most" if min is None else "between"
    return by_library(out, op, self, *bounds)

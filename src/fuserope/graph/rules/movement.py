"""Rules for ops that move, copy or create elements."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch

from fuserope.graph.operands import Operand, Site, concrete
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir import values
from fuserope.ir.primitives.functions import CONVERSIONS
from fuserope.ir.sizes import Shape, Size, normal
from fuserope.ir.values import Unsupported, Value, resized


def converted(x: Operand, like: torch.Tensor) -> Value:
    """`x` in the dtype of `like`, complex or not."""
    if x.fake.is_complex() and not like.is_complex():
        raise Unsupported("it discards an imaginary part")
    if like.dtype in CONVERSIONS and like.dtype != x.fake.dtype:
        source = values.cast(x.value, torch.float32)
        return values.library(CONVERSIONS[like.dtype], [source], (), source.shape, like.dtype)
    value = values.cast(x.value, like.dtype.to_real())
    if like.is_complex() and not x.fake.is_complex():
        return _paired(value, values.full(0.0, value.shape, value.dtype))
    return value


def constant(out: Site, scalar: Any, shape: Shape, dtype: torch.dtype) -> Value:
    """A tensor that holds `scalar` everywhere."""
    number = out.number(scalar)
    fixed, zeros = number.op == "number", map(values.number, (0, 0.0))
    if (out.fake.is_complex() or dtype in values.FLOAT8) and number not in zeros:
        raise Unsupported(f"it fills a tensor of {out.fake.dtype}")
    if not dtype.is_floating_point and (
        values.converted_number(scalar, dtype) != scalar if fixed else dtype != torch.int64
    ):
        raise Unsupported(f"its scalar may not fit into {dtype}")
    return values.filled(number, shape, dtype)


def _paired(real: Value, imaginary: Value) -> Value:
    parts = [values.reshape(part, (*part.shape, 1)) for part in (real, imaginary)]
    return values.cat(parts, len(real.shape))


def _position(out: Site, index: Any, size: Size) -> Size:
    """Resolves an index that counts from the end."""
    return normal(out.symbols.size(index) + (size if out.symbols.is_negative(index) else 0))


@rule(Kind.VIEW, "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias")
@rule(Kind.VIEW, "view_as_real", "view_as_complex", "lift_fresh", "detach")
def _reshape(out: Site, self: Operand, **_: Any) -> Value:
    if self.fake.dtype.to_real() != out.dtype:
        raise Unsupported("it reinterprets bits")
    return values.reshape(self.value, out.shape)


@rule(Kind.VIEW, "expand")
def _expand(out: Site, self: Operand, **_: Any) -> Value:
    return values.expand(self.value, out.shape)


@rule(Kind.VIEW, "permute")
def _permute(out: Site, self: Operand, dims: list[int]) -> Value:
    order = [self.axis(dim) for dim in dims]
    return values.permute(self.value, [*order, *range(len(order), len(out.shape))])


@rule(Kind.VIEW, "transpose", "t")
def _transpose(out: Site, self: Operand, dim0: int = 0, dim1: int = -1) -> Value:
    swap = {self.axis(dim0): self.axis(dim1), self.axis(dim1): self.axis(dim0)}
    return _permute(out, self, [swap.get(dim, dim) for dim in range(self.fake.dim())])


@rule(Kind.VIEW, "slice")
def _slice(out: Site, self: Operand, dim: int, start: Any, end: Any, step: Any) -> Value:
    dim, step = self.axis(dim), out.symbols.size(step)
    if not isinstance(step, int):
        raise Unsupported("its step is dynamic")
    first = 0 if start is None else _position(out, start, self.value.shape[dim])
    if start is not None and concrete(start) < 0:
        first = normal(sympy.Max(first, 0))
    return values.narrow(self.value, dim, first, out.shape[dim], step)


@rule(Kind.VIEW, "select")
def _select(out: Site, self: Operand, dim: int, index: Any) -> Value:
    x, dim = self.value, self.axis(dim)
    return values.reshape(values.narrow(x, dim, _position(out, index, x.shape[dim]), 1), out.shape)


@rule(Kind.VIEW, "split", "split_with_sizes", "unbind")
def _split(out: Site, self: Operand, dim: int, **_: Any) -> list[Value]:
    dim, start, parts = self.axis(dim), 0, []
    for result in out.results:
        shape = out.symbols.shape(result)
        length = shape[dim] if result.dim() == self.fake.dim() else 1
        parts.append(values.reshape(values.narrow(self.value, dim, start, length), shape))
        start += length
    return parts


@rule(Kind.VIEW, "as_strided")
def _window(out: Site, self: Operand, **_: Any) -> Value:
    """`as_strided` as slices, for recognition only: no guard fixes an input's storage offset."""
    if self.fake.is_complex() or self.fake.dim() != out.fake.dim():
        raise Unsupported("it addresses memory directly")
    x, offset = (
        self.value,
        concrete(out.fake.storage_offset()) - concrete(self.fake.storage_offset()),
    )
    old, new = concrete((self.fake.stride(), out.fake.stride()))
    for dim in sorted(range(len(old)), key=lambda dim: -old[dim]):
        start, offset = divmod(offset, old[dim] or 1)
        step, length = new[dim] // (old[dim] or 1) or 1, out.shape[dim]
        start *= length < x.shape[dim]
        inside = 0 <= start < x.shape[dim] - (length - 1) * step
        if not inside or (length > 1 and step * old[dim] != new[dim]):
            raise Unsupported("it addresses memory directly")
        x = values.narrow(x, dim, start, length, step)
    return x


@rule(Kind.VIEW, "_conj")
def _conjugate(out: Site, self: Operand) -> Value:
    real, imaginary = values.components(self.value)
    return values.cat([real, values.pointwise("neg", imaginary)], self.fake.dim())


@rule(Kind.COPY, "clone", "lift_fresh_copy")
@rule(Kind.CAST, "_to_copy", "convert_element_type")
def _cast(out: Site, **given: Any) -> Value:
    return converted(given["self" if "self" in given else "a"], out.fake)


@rule(Kind.JOIN, "slice_scatter", "select_scatter")
def _scatter(out: Site, self: Operand, src: Operand, **where: Any) -> Value:
    view: Any = _select if "index" in where else _slice
    part = view(replace(out, results=[src.fake]), self, **where)
    return values.written(part, self.value, converted(src, out.fake))


@rule(Kind.JOIN, "slice_backward", "select_backward")
def _among_zeros(out: Site, grad_output: Operand, input_sizes: Any, **where: Any) -> Value:
    zeros = values.full(0.0, out.shape, out.dtype)
    base = Operand(out.fake, out.symbols, lambda: zeros, lambda: None)
    return _scatter(out, base, grad_output, **where)


@rule(Kind.COPY, "copy")
def _copy(out: Site, src: Operand, **_: Any) -> Value:
    return values.expand(converted(src, out.fake), out.shape)


@rule(Kind.COPY, "flip")
def _flip(out: Site, self: Operand, dims: list[int]) -> Value:
    x = self.value
    for dim in dims:
        x = values.flip(x, self.axis(dim))
    return x


@rule(Kind.COPY, "roll")
def _roll(out: Site, self: Operand, shifts: list[Any], dims: list[int]) -> Value:
    x = self.value
    if not dims:
        raise Unsupported("it rolls the flattened tensor")
    for shift, dim in zip(map(out.symbols.size, shifts), map(self.axis, dims)):
        size = x.shape[dim]
        if not (isinstance(shift, int) and isinstance(size, int)):
            raise Unsupported("it rolls a dynamic dimension")
        if cut := -shift % size:
            parts = values.narrow(x, dim, cut, size - cut), values.narrow(x, dim, 0, cut)
            x = values.cat(parts, dim)
    return x


@rule(Kind.COPY, "repeat")
def _repeat(out: Site, self: Operand, repeats: list[Any]) -> Value:
    shape = (1,) * (len(out.shape) - len(self.value.shape)) + self.value.shape
    counts = (*map(out.symbols.size, repeats), 1)
    spread = values.reshape(self.value, [n for size in shape for n in (1, size)])
    tiled = values.expand(spread, [n for pair in zip(counts, shape) for n in pair])
    return values.reshape(tiled, out.shape)


@rule(Kind.JOIN, "cat", "stack")
def _cat(out: Site, tensors: list[Operand], dim: int, **_: Any) -> Value:
    dim %= out.fake.dim()
    parts = [converted(x, out.fake) for x in tensors if 0 not in concrete(x.fake.shape)]
    if len(parts[0].shape) < len(out.shape):
        parts = [values.reshape(part, resized(out.shape, dim, 1)) for part in parts]
    return values.cat(parts, dim)


@rule(Kind.JOIN, "complex")
def _complex(out: Site, real: Operand, imag: Operand) -> Value:
    return _paired(*(values.expand(part.value, out.shape[:-1]) for part in (real, imag)))


@rule(Kind.JOIN, "constant_pad_nd")
def _pad(out: Site, self: Operand, pad: list[Any], value: Any) -> Value:
    x = self.value
    for dim, *sides in zip(reversed(range(self.fake.dim())), pad[::2], pad[1::2]):
        cuts = [-out.symbols.size(n) if out.symbols.is_negative(n) else 0 for n in sides]
        x = values.narrow(x, dim, cuts[0], x.shape[dim] - sum(cuts))
        before, after = (
            [constant(out, value, resized(x.shape, dim, size), x.dtype)] if size and not cut else []
            for size, cut in zip(map(out.symbols.size, sides), cuts)
        )
        x = values.cat([*before, x, *after], dim)
    return x


@rule(Kind.BLANK, "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(out: Site, **_: Any) -> Value:
    return values.nothing(out.shape, out.dtype)


@rule(Kind.BLANK, "zeros", "zeros_like", "new_zeros")
def _zeros(out: Site, **_: Any) -> Value:
    return values.full(0.0, out.shape, out.dtype)


@rule(Kind.BLANK, "ones", "ones_like", "new_ones", "full", "full_like", "new_full")
def _full(out: Site, fill_value: Any = 1, **_: Any) -> Value:
    return constant(out, fill_value, out.shape, out.dtype)


@rule(Kind.BLANK, "scalar_tensor")
def _scalar_tensor(out: Site, s: Any, **_: Any) -> Value:
    return constant(out, s, out.shape, out.dtype)


@rule(Kind.COPY, "fill", "zero")
def _fill(out: Site, value: Any = 0, **_: Any) -> Value:
    if isinstance(value, Operand):
        return _copy(out, value)
    return constant(out, value, out.shape, out.dtype)

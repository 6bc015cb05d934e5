"""Tensor sizes, which are ints or polynomials in the symbols of a dynamic graph."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from fuserope.compat.symbols import SIZE_FUNCTIONS, size_function
from fuserope.compat.tracing import python_source

Size = Any
"""An `int`, or a sympy expression that is not a constant."""
Shape = tuple[Size, ...]


@functools.lru_cache(maxsize=256)
def symbol(number: int) -> sympy.Symbol:
    """The size symbol of this number. It has any sign, since it may stand for a Python int."""
    return sympy.Symbol(f"s{number}", integer=True)


def normal(size: Size) -> Size:
    """The canonical form, in which equal polynomials compare equal."""
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size, deep=False) if size.is_Mul or size.is_Pow else size
    size = sympy.Add(*map(_expanded, size.args)) if size.is_Add else size
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor` if that is an integer for every value of the symbols, else None."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    return _polynomial_quotient(dividend, divisor)


@functools.lru_cache(maxsize=4096)
def _polynomial_quotient(dividend: Size, divisor: Size) -> Size | None:
    ratio, denominator = sympy.fraction(sympy.cancel(sympy.sympify(dividend) / divisor))
    integral = denominator == 1 and all(c.is_Integer for c in ratio.as_coefficients_dict().values())
    return normal(ratio) if integral else None


def floor_divide(size: Size, divisor: int) -> Size:
    if isinstance(size, int):
        return size // divisor
    return normal(SIZE_FUNCTIONS["torch FloorDiv"](size, divisor))


def ceil_divide(size: Size, divisor: int) -> Size:
    exact = quotient(size, divisor)
    return floor_divide(normal(size + divisor - 1), divisor) if exact is None else exact


def source(size: Size) -> str:
    """Python code for `size`, in which `s` is the sequence of the symbols' values."""
    return re.sub(r"\bs(\d+)\b", r"s[\1]", python_source(size))


def size_parts(size: sympy.Basic) -> list[Any]:
    """A name and arguments, from which `size_of` makes `size` again."""
    if size.is_Symbol:
        return ["symbol", int(size.name[1:])]
    if size.is_Float:
        return ["Float", float(size)]
    return ["Rational", size.p, size.q] if size.is_Rational else [size_function(size), *size.args]


def size_of(name: str, *args: Any) -> Size:
    return symbol(*args) if name == "symbol" else SIZE_FUNCTIONS[name](*args)


@functools.lru_cache(maxsize=4096)
def _function(size: sympy.Expr) -> Callable[[Sequence[int]], int]:
    return host_function(source(size))


def host_function(code: str) -> Callable[[Sequence[int]], Any]:
    """Compile `code`, made of `source` texts, into a function of the symbols' values."""
    return eval(f"lambda s: {code}", {"math": math, "torch": torch})


def span(shape: Shape, strides: Shape) -> Size:
    """How many elements of storage lie from a tensor's first element to its last."""
    return normal(1 + sum((size - 1) * stride for size, stride in zip(shape, strides)))


def byte_length(tensor: torch.Tensor) -> int:
    """How many bytes lie from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.numel() * tensor.itemsize)
    return int(span(tensor.shape, tensor.stride()) * tensor.itemsize)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps; `order` lists the dimensions from outermost to innermost."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, normal(step * shape[dim])
    return tuple(strides)


def match_strides(
    shape: Sequence[Any], strides: Sequence[int], value: Callable[[Any], int]
) -> list[Any]:
    """Each of the `strides` as a product of the symbolic sizes in `shape`, or None if it is none.

    `value` gives the number that a size stands for.
    """
    known: dict[int, Any] = {0: 0, 1: 1}
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        if strides[dim] in known:
            known.setdefault(strides[dim] * value(shape[dim]), known[strides[dim]] * shape[dim])
    return list(map(known.get, strides))


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


class Hints:
    """A value for each symbol. Decisions made from these values are kept as assumptions.

    That replaces a prover: code is generated for the sizes at hand, and is reused for any other
    sizes under which its assumptions still hold.
    """

    def __init__(self, values: Sequence[int]) -> None:
        self.values = tuple(values)
        self.assumptions: dict[sympy.Expr, None] = {}
        """Expressions that were taken to be positive."""

    def of(self, size: Size) -> int:
        """The value of `size`, recording no assumption: for choices that are right anyway."""
        return size if isinstance(size, int) else _function(size)(self.values)

    def of_all(self, sizes: Shape) -> tuple[int, ...]:
        return tuple(map(self.of, sizes))

    def less(self, left: Size, right: Size) -> bool:
        gap = normal(right - left)
        holds = self.of(gap) > 0
        if not isinstance(gap, int):
            self.assumptions[gap if holds else normal(1 - gap)] = None
        return holds

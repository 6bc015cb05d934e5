"""The tensors and scalars that a rule is given, in the terms of a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuserope.compat.symbols import SYMBOLIC, traced_value
from fuserope.ir import sizes
from fuserope.ir.plan import Layout
from fuserope.ir.sizes import Shape, Size
from fuserope.ir.values import Unsupported, Value

# Stands in for a size or a scalar that depends on data, in the checks at compile time.
_ANY_SCALAR = 3


def concrete(value: Any) -> Any:
    """`value` with each symbolic number replaced by the one that it had while tracing."""
    if type(value) is int or (type(value) is torch.Size and all(type(n) is int for n in value)):
        return value
    if isinstance(value, torch.SymInt) and value.node.hint is None:
        return int(
            value.node.expr.xreplace({s: symbol_hint(s, value) for s in free_symbols(value)})
        )
    if isinstance(value, SYMBOLIC):
        return _ANY_SCALAR if value.node.hint is None else value.node.hint
    return type(value)(map(concrete, value)) if isinstance(value, (tuple, list)) else value


def symbol_hint(symbol: sympy.Symbol, size: torch.SymInt) -> sympy.Integer:
    value = traced_value(symbol, size)
    return sympy.Integer(_ANY_SCALAR if value is None else value)


def free_symbols(*values: Any) -> set[sympy.Symbol]:
    return {
        s for value in values if isinstance(value, SYMBOLIC) for s in value.node.expr.free_symbols
    }


def real_zeros(fake: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros in the layout that `fake` had while tracing. Call it under `real_execution`."""
    shape, strides = concrete((fake.shape, fake.stride()))
    count = max(sizes.span(shape, strides), 0)
    memory = torch.zeros(count, dtype=dtype or fake.dtype, device=fake.device)
    return memory.as_strided(shape, strides)


class Symbols:
    """Renames torch's size symbols in order of use, so that equal regions give equal plans.

    `pinned` symbols become the numbers they had while tracing. With None, all do.
    """

    def __init__(self, pinned: Collection[sympy.Symbol] | None) -> None:
        self.pinned = pinned
        self.free: dict[sympy.Symbol, int] = {}
        """The symbols that the plan takes as arguments, with their traced values."""
        self.fixed: dict[sympy.Symbol, Any] = {}
        """The pinned symbols that were met, each with a size or a tensor of the graph."""
        self.conditions: list[torch.SymBool] = []
        """What else the plan relies on, and the graph must be guarded by."""
        self._names: dict[sympy.Symbol, Any] = {}

    def size(self, size: Any) -> Size:
        if not isinstance(size, torch.SymInt):
            return size
        expr = size.node.expr
        for symbol in sorted(expr.free_symbols - self._names.keys(), key=str):
            if self.pinned is not None and symbol not in self.pinned:
                self._names[symbol] = sizes.symbol(len(self.free))
                self.free[symbol] = int(symbol_hint(symbol, size))
            elif self.pinned is None or traced_value(symbol, size) is not None:
                self._names[symbol], self.fixed[symbol] = symbol_hint(symbol, size), size
            else:
                raise Unsupported("its number of channels depends on data")
        return sizes.normal(expr.xreplace(self._names))

    def is_negative(self, number: Any) -> bool:
        negative = bool(concrete(number) < 0)
        if isinstance(number, torch.SymInt):
            self.conditions.append(number < 0 if negative else number >= 0)
            if number.node.hint is None and not statically_known_true(self.conditions[-1]):
                raise Unsupported("the sign of an index depends on data")
        return negative

    def shape(self, tensor: Tensor) -> Shape:
        return (*map(self.size, tensor.shape), *[2] * tensor.is_complex())

    def layout(self, tensor: Tensor) -> Layout:
        strides = tuple(map(self.size, tensor.stride()))
        if tensor.is_complex():
            strides = (*(sizes.normal(2 * stride) for stride in strides), 1)
        return Layout(self.shape(tensor), strides, tensor.dtype.to_real(), tensor.is_complex())


@dataclass
class Operand:
    """A tensor argument. It becomes an input of the plan only if a rule asks for its `value`."""

    fake: Tensor
    symbols: Symbols
    read: Callable[[], Value]
    read_constant: Callable[[], Value | None]
    offset: Any = 0
    """In bytes, from the start of the input or the new tensor that this is a view of."""

    @cached_property
    def value(self) -> Value:
        return self.read()

    def axis(self, dim: int) -> int:
        return dim % max(self.fake.dim(), 1)

    def strides_in(self, shape: Shape) -> Shape:
        """Eager's strides, once it is broadcast to `shape`."""
        layout = self.symbols.layout(self.fake)
        pad = len(shape) - len(layout.shape)
        # Two dynamic sizes may be spelled differently, and be equal by a guard.
        kept = zip(layout.shape, layout.strides, shape[pad:])
        return (0,) * pad + tuple(0 if size == 1 != full else stride for size, stride, full in kept)


@dataclass
class Site:
    """Where a rule is applied: the fake results of the op, and ways to convert its scalars."""

    results: list[Tensor]
    symbols: Symbols
    number: Callable[[Any], Value]
    is_picked: Callable[[], bool]
    """Whether an index has picked the node's largest operand, as a router picks experts."""

    @property
    def fake(self) -> Tensor:
        return self.results[0]

    @property
    def shape(self) -> Shape:
        return self.symbols.shape(self.fake)

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype.to_real()

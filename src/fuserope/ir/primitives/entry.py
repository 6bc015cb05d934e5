"""The five kinds of primitive, and the parts that an entry of each kind has.

Every `reference` computes the value with PyTorch ops, from the tensors of its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from fuserope.ir.attributes import NoAttributes, OperandStrides
from fuserope.ir.expr import Expr
from fuserope.ir.index import Box, Index
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Value


class Elements(Protocol):
    """What an entry may ask of `ir.elements.Evaluator`."""

    hints: Hints

    def element(self, value: Value, at: Index) -> Expr: ...
    def pieces(self, value: Value, box: Box) -> list[tuple[Box, Expr]]: ...
    def reduction(self, value: Value, at: Index) -> Expr: ...


class Invocation(NamedTuple):
    """The call of a plan during which a reference runs."""

    tensors: Sequence[Tensor]
    numbers: Sequence[Any]
    sizes: Hints
    device: torch.device

    def shape(self, value: Value) -> tuple[int, ...]:
        return self.sizes.of_all(value.shape)


@dataclass(frozen=True)
class Basic:
    """A leaf, a cast or a reduction. Each code generator prints the terms of its element."""

    element: Callable[[Elements, Value, Index], Expr]
    reference: Callable[..., Any]
    """Takes the `Invocation` and the value first."""
    attributes: type = NoAttributes


@dataclass(frozen=True)
class Movement:
    """Each element is one of an argument's, so it costs no code but an index."""

    source: Callable[[Elements, Value, Index], tuple[Value, Index]]
    reference: Callable[..., Tensor]
    """Takes the `Invocation` and the value first."""
    attributes: type = NoAttributes


class Helper(NamedTuple):
    """Triton text that needs a `definition` at the top of the kernel's file."""

    text: str
    definition: str


@dataclass(frozen=True)
class Arithmetic:
    """One pointwise operation, whose bits depend on nothing but its operands."""

    reference: Callable[..., Tensor]
    triton: Mapping[str, str | Helper]
    """The text for each case of `TritonArithmetic.cases` that needs its own, and for "any"."""
    cpp: str | None = None
    """None unless C++ has ATen's bits for it."""
    attributes: ClassVar = NoAttributes
    simplified: Callable[..., Expr] | None = None
    """Makes the term, if there are cases that can be folded with no change of a bit."""


@dataclass(frozen=True)
class Logic:
    """A pointwise operation whose operands need not have its dtype, or that takes no floats."""

    reference: Callable[..., Tensor]
    triton: Mapping[str, str | Helper]
    attributes: ClassVar = NoAttributes


@dataclass(frozen=True)
class Library:
    """An ATen op whose bits depend on how it is run. Its code is its formula's."""

    formula: Callable[..., Value]
    """Takes the choice among orders or variants first."""
    reference: Callable[..., Tensor]
    """Takes the result's dtype first."""
    attributes: ClassVar = OperandStrides
    variants: int = 1
    """How many ways there are to contract the formula. ATen's depends on its build."""
    widens: bool = True
    """Whether the formula gets its operands in the dtype that ATen computes in."""


Primitive = Basic | Movement | Arithmetic | Logic | Library

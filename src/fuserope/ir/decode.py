"""The plan of one decode step: the model's own expression for each element that it stores.

Both steps live on four axes. A gated-delta state spans all of them. A convolution's channels lie
along `VALUE`, and its few columns are written out one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

BATCH, HEAD, KEY, VALUE = AXES = range(4)
AXIS_NAMES = "row", "head", "key", "channel"
"""In generated code."""
GATED_DELTA, CAUSAL_CONV = "gated_delta", "causal_conv"
MAX_KEYS = 1024
"""A kernel holds all of a head's keys at once."""


class Digit(NamedTuple):
    """`coordinate // divisor % extent` on one axis. Grouped heads read at `head // group`."""

    axis: int
    divisor: int
    extent: int


class DigitIndex(NamedTuple):
    """`offset + sum(digit * factor)`, with the largest factor first."""

    offset: int = 0
    terms: tuple[tuple[Digit, int], ...] = ()

    @property
    def last(self) -> int:
        return self.offset + sum((digit.extent - 1) * factor for digit, factor in self.terms)


Position = tuple[DigitIndex, ...]
"""One index for each dimension of a tensor."""


def axes_of(position: Position) -> frozenset[int]:
    return frozenset(digit.axis for index in position for digit, _ in index.terms)


@dataclass(frozen=True)
class StepLayout:
    """A tensor as eager lays it out, at the batch size that was compiled."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    batch_dim: int | None = None
    """The dimension that grows with a dynamic batch size. It is the outermost one."""


class StepStore(NamedTuple):
    position: Position
    value: int
    """Like every `int` that stands for a value: a place in `Plan.values`."""


@dataclass(frozen=True)
class Buffer:
    """A new tensor, and what goes into it."""

    layout: StepLayout
    stores: tuple[StepStore, ...]


@dataclass(frozen=True)
class AtenCall:
    """An ATen op whose bits depend on its operands' layout, such as `exp` on a CPU, or `sum`."""

    op: str
    arguments: tuple[tuple[str, Any], ...]
    """By name. Tensors are `Buffer`s."""

    @property
    def buffers(self) -> list[Buffer]:
        return [value for _, value in self.arguments if isinstance(value, Buffer)]


@dataclass(frozen=True)
class Load:
    source: int
    position: Position
    dtype: torch.dtype


@dataclass(frozen=True)
class Constant:
    """A Python number. It is kept as text, under which 0.0 and -0.0 differ."""

    text: str
    dtype: None = None


@dataclass(frozen=True)
class Apply:
    """A pointwise op, or `sum` over `KEY`, computed in float32 and rounded to `dtype`."""

    op: str
    operands: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Result:
    """An element of what `call` returns. `formula` is the same number, up to rounding."""

    call: AtenCall
    position: Position
    formula: int
    dtype: torch.dtype


StepValue = Load | Constant | Apply | Result


@dataclass(frozen=True)
class StepPlan:
    kind: str
    extents: tuple[int, int, int, int]
    """Of each axis, at the batch size that was compiled."""
    values: tuple[StepValue, ...]
    """Each after its operands."""
    inputs: tuple[StepLayout, ...]
    outputs: tuple[Buffer, ...]
    updates: tuple[tuple[int, StepStore], ...]
    """In-place writes, each with its input. They happen after all loads."""
    batch_source: tuple[int, int] | None = None
    """The input and dimension that give the batch size, if it is dynamic."""
    numbers: ClassVar[int] = 0
    symbols: ClassVar[int] = 0
    """Unlike a `Plan`, it takes nothing but tensors."""

    @property
    def stores(self) -> list[StepStore]:
        fresh = [store for output in self.outputs for store in output.stores]
        return fresh + [store for _, store in self.updates]

    @cached_property
    def written(self) -> tuple[int, ...]:
        return tuple(sorted({source for source, _ in self.updates}))

    @cached_property
    def calls(self) -> tuple[AtenCall, ...]:
        """Each after those that it depends on."""
        return tuple(dict.fromkeys(x.call for x in self.values if isinstance(x, Result)))

    def batch(self, inputs: Sequence[torch.Tensor]) -> Any:
        if self.batch_source is None:
            return self.extents[BATCH]
        source, dim = self.batch_source
        return inputs[source].shape[dim]

    def returned(self, inputs: Sequence[torch.Tensor]) -> list[tuple[Any, Any, torch.dtype]]:
        """The shape, strides and dtype of each result of a call."""
        batch, layouts = self.batch(inputs), (output.layout for output in self.outputs)
        return [(self.shape(x, batch), x.strides, x.dtype) for x in layouts]

    @property
    def adjacent_axes(self) -> set[int]:
        """Those along which the matrices that it loads have stride 1."""
        return {
            digit.axis
            for value in self.values
            if isinstance(value, Load) and axes_of(value.position) >= {KEY, VALUE}
            for index, stride in zip(value.position, self.inputs[value.source].strides)
            for digit, factor in index.terms
            if factor * stride == 1
        }

    def spell(self, digit: Digit, names: Sequence[str] = AXIS_NAMES, divide: str = "//") -> str:
        """`digit` as an expression, without the steps that change nothing."""
        text = names[digit.axis]
        if digit.divisor > 1:
            text += f" {divide} {digit.divisor}"
        if digit.divisor * digit.extent < self.extents[digit.axis]:
            text += f" % {digit.extent}"
        return text

    def shape(self, layout: StepLayout, batch: Any) -> tuple[Any, ...]:
        if layout.batch_dim is None or self.batch_source is None:
            return layout.shape
        rows = layout.shape[layout.batch_dim] // self.extents[BATCH] * batch
        return (*layout.shape[: layout.batch_dim], rows, *layout.shape[layout.batch_dim + 1 :])


def operands(value: StepValue) -> Iterator[int]:
    if isinstance(value, Apply):
        yield from value.operands
    elif isinstance(value, Result):
        yield value.formula
        yield from (store.value for buffer in value.call.buffers for store in buffer.stores)


def reachable(values: Sequence[StepValue], roots: Iterable[int]) -> list[int]:
    """`roots` and all that they are computed from, in order."""
    found, pending = set(), list(roots)
    while pending:
        if (number := pending.pop()) not in found:
            found.add(number)
            pending.extend(operands(values[number]))
    return sorted(found)


def map_buffer(buffer: Buffer, new: Callable[[int], int]) -> Buffer:
    return replace(buffer, stores=tuple(StepStore(at, new(value)) for at, value in buffer.stores))


def map_value(value: StepValue, new: Callable[[int], int]) -> StepValue:
    """`value` with its operands renumbered."""
    if isinstance(value, Apply):
        return replace(value, operands=tuple(map(new, value.operands)))
    if not isinstance(value, Result):
        return value
    arguments = tuple(
        (name, map_buffer(given, new) if isinstance(given, Buffer) else given)
        for name, given in value.call.arguments
    )
    return replace(value, call=replace(value.call, arguments=arguments), formula=new(value.formula))

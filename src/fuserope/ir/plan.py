"""A plan: everything that one fused call computes, as frozen data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fuserope.ir import values
from fuserope.ir.sizes import Hints, Shape
from fuserope.ir.values import Value

GLUE = "glue"
GATED_DELTA, CAUSAL_CONV = STEPS = "gated_delta_step", "causal_conv_step"
"""The kinds of plan that update a state. A kind only names a plan; see `structure`."""
MAX_WIDTH = 16384
"""The longest row that a program holds at once. Longer ones are loops."""
MAX_KEYS = 1024
"""A program holds all of a head's keys at once."""
MAX_ROWS = 32
"""Of a matrix product in a plan. One program holds them all."""
MAX_EXPERT_ROWS = 128
"""Of a product in which each row has the weight of its own expert."""
MAX_COLUMNS = 24
"""The longest window of a convolution. Its columns are written out one by one."""


@dataclass(frozen=True)
class Layout:
    """A tensor in memory. For a complex one, shape, strides and dtype are its real view's."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    complex: bool = False

    def resolved(self, sizes: Hints) -> tuple[Any, Any, torch.dtype]:
        """The shape, strides and dtype of the tensor that an op takes or returns for it."""
        shape, strides = sizes.of_all(self.shape), sizes.of_all(self.strides)
        if not self.complex:
            return shape, strides, self.dtype
        return shape[:-1], tuple(stride // 2 for stride in strides[:-1]), self.dtype.to_complex()


@dataclass(frozen=True)
class Output:
    """A new tensor that the call returns."""

    value: Value
    layout: Layout


@dataclass(frozen=True)
class Write:
    """A copy of `value` into `target`: views of an input, then any number of `take`s."""

    target: Value
    value: Value

    @property
    def slot(self) -> int:
        view = self.target
        while view.op != "input":
            view = view.args[0]
        return int(view.attrs.slot)


@dataclass(frozen=True)
class Plan:
    """The call's arguments are its tensors, then its Python numbers, then its size symbols.

    Values see the inputs as they were before any write.
    """

    device: str
    inputs: tuple[Layout, ...]
    numbers: int
    symbols: int
    outputs: tuple[Output, ...]
    writes: tuple[Write, ...] = ()
    kind: str = "region"
    """The names of its op and of its kernels begin with this."""

    def input(self, slot: int) -> Value:
        return values.tensor_input(slot, self.inputs[slot].shape, self.inputs[slot].dtype)

    @cached_property
    def results(self) -> list[Value]:
        return [store.value for store in self.outputs] + [store.value for store in self.writes]

    @cached_property
    def values(self) -> list[Value]:
        """Every value, each after its arguments."""
        return values.toposort(self.results + [write.target for write in self.writes])

    @cached_property
    def written(self) -> list[int]:
        """The inputs that it writes to."""
        return sorted({write.slot for write in self.writes})

    def sizes(self, args: Sequence[Any]) -> Hints:
        return Hints(args[len(self.inputs) + self.numbers :])

    def returned(self, args: Sequence[Any]) -> list[tuple[Any, Any, torch.dtype]]:
        """The shape, strides and dtype of each result of a call."""
        return [output.layout.resolved(self.sizes(args)) for output in self.outputs]

    def rewritten(self, rule: Callable[[Value, Value], Value]) -> Plan:
        """The plan with `values.rewrite` applied to its results."""
        new = values.rewrite(self.results, rule)
        return replace(
            self,
            outputs=tuple(replace(store, value=new[store.value]) for store in self.outputs),
            writes=tuple(replace(store, value=new[store.value]) for store in self.writes),
        )

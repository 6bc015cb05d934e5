"""What one element of a memory is at one moment, as an expression over loads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fuserope.graph.examples import example
from fuserope.graph.trace import Mode
from fuserope.ir.decode import (
    Apply,
    Constant,
    DigitIndex,
    Load,
    Position,
    StepValue,
    axes_of,
    operands,
)
from fuserope.ir.values import Unsupported
from fuserope.patterns.decode.memory import Fill, Memories, Memory, Time, View, is_view_step
from fuserope.patterns.decode.rules import RULES, StepSite

MAX_DEPTH = 64
"""Of ops in a row. What lies further upstream is loaded."""


class Blocked(Exception):
    """An element of `node` has no expression, so its result would have to be loaded."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node


@dataclass
class StepEvaluator:
    """Looks through every op that has a rule, except for the nodes in `barriers`.

    It notes what it looked through and what it loaded. A `Load`'s source is a place in `sources`.
    """

    memories: Memories
    mode: Mode
    extents: tuple[int, int, int, int]
    barriers: set[fx.Node]
    values: list[StepValue] = field(default_factory=list)
    sources: list[Memory] = field(default_factory=list)
    absorbed: dict[fx.Node, set[int]] = field(default_factory=dict)
    """The nodes looked through, with the values that they compute."""
    loads: set[tuple[Memory, Time]] = field(default_factory=set)
    _numbers: dict[StepValue, int] = field(default_factory=dict)
    _known: dict[tuple[Time, Position], int] = field(default_factory=dict)
    _loads: dict[int, frozenset[Load]] = field(default_factory=dict)
    _depth: int = 0

    def read(self, view: View, position: Position, time: Time) -> int:
        """The element of `view` at `position`, just before `time`."""
        address, memory = view.place.address(position), view.memory
        earlier = [fill for fill in self.memories.fills(memory) if fill.time < time]
        for fill in reversed(earlier):
            if not (fill.target and self.sees_through(fill.time[0])):
                break
            if (inside := fill.target.place.locate(address)) is not None:
                return self.compute(fill, inside)
            if not fill.target.place.misses(address, self.memories.view(memory.root).place):
                raise Blocked(fill.time[0])
        return self._load(memory, address, time)

    def written(self, node: fx.Node, view: View, positions: Sequence[Position]) -> list[int]:
        """The elements of `view` just after `node`."""
        return [self.read(view, position, (node.next, 0)) for position in positions]

    def loads_of(self, value: int) -> frozenset[Load]:
        if value not in self._loads:
            found = self.values[value]
            own = frozenset([found] if isinstance(found, Load) else [])
            self._loads[value] = own.union(*map(self.loads_of, operands(found)))
        return self._loads[value]

    def compute(self, fill: Fill, position: Position) -> int:
        """The element that `fill` writes at `position` of its target."""
        assert fill.step and fill.target
        node = fill.time[0]
        if (fill.time, position) not in self._known:
            if self._depth >= MAX_DEPTH:
                raise Blocked(node)
            self._depth += 1
            try:
                site = StepSite(self, fill.time, fill.step, fill.target, self.memories.slots(node))
                self._known[fill.time, position] = RULES[fill.step.op](site, position)
            except Unsupported:
                raise Blocked(node) from None
            finally:
                self._depth -= 1
            self.absorbed.setdefault(node, set()).add(self._known[fill.time, position])
        return self._known[fill.time, position]

    def sees_through(self, node: fx.Node) -> bool:
        trace, mode = self.memories.trace(node), self.memories.flow.facts[node].mode
        if not trace or node in self.barriers:
            return False
        same_mode = (mode.grad, mode.inference) == (self.mode.grad, self.mode.inference)
        known = all(step.op in RULES or is_view_step(step, trace) for step in trace.steps)
        return same_mode and known

    def add(self, value: StepValue) -> int:
        """Equal values get equal numbers."""
        if value not in self._numbers:
            self._numbers[value] = len(self.values)
            self.values.append(value)
        return self._numbers[value]

    def constant(self, number: Any) -> int:
        return self.add(Constant(repr(float(number))))

    def apply(self, op: str, arguments: Sequence[int], dtype: torch.dtype) -> int:
        if op == "cast" and self.values[arguments[0]].dtype == dtype:
            return arguments[0]
        return self.add(Apply(op, tuple(arguments), dtype))

    def source(self, memory: Memory) -> int:
        if memory not in self.sources:
            self.sources.append(memory)
        return self.sources.index(memory)

    def _load(self, memory: Memory, address: DigitIndex, time: Time) -> int:
        if memory.temporary is not None:
            raise Blocked(time[0])
        position = self.memories.view(memory.root).place.locate(address)
        if position is None or axes_of(position) != axes_of((address,)):
            raise Blocked(time[0])
        self.loads.add((memory, time))
        return self.add(Load(self.source(memory), position, example(memory.root).dtype))

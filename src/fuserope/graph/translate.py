"""Translates a set of nodes into a plan, by running their traces on symbolic tensors.

Memory is modelled as it is in eager: a tensor is a chain of views on a buffer, and a write changes
what the buffer holds. That makes in-place code functional, whichever way it is spelled.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from fuserope.compat.dispatch import real_execution
from fuserope.compat.symbols import SYMBOLIC
from fuserope.compat.tracing import FakeTensor
from fuserope.graph.constants import constant
from fuserope.graph.examples import example
from fuserope.graph.flow import Flow, storages
from fuserope.graph.operands import Operand, Site, Symbols, concrete, free_symbols
from fuserope.graph.rules import Kind, op_name, rule_for
from fuserope.graph.trace import Slot, Step, is_unpacking, tensor_arguments
from fuserope.ir import values
from fuserope.ir.plan import Output, Plan, Write
from fuserope.ir.values import Unsupported, Value

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64, torch.bool)
_DTYPES = (*_FLOATS, *_INTEGERS, *values.FLOAT8)
_READABLE = (*_FLOATS, *_INTEGERS, torch.uint8, torch.int8, torch.int16)
_EXACT_IN_FLOAT64 = 2**53


@dataclass(eq=False)
class _Allocation:
    value: Value | None = None
    outside: fx.Node | None = None
    """The node that provides it, unless the translated nodes create it."""
    literal: Tensor | None = None
    writes: list[Write] = field(default_factory=list)


@dataclass(frozen=True)
class _Tensor:
    buffer: _Allocation
    views: tuple[Callable[[Value], Value], ...] = ()
    offset: Any = 0
    """In bytes, within the buffer."""


class Translator:
    """Give `run` the nodes in the graph's order. Any other node that they read becomes an input.

    `aliases` has the nodes outside that return the same tensor as another.
    """

    def __init__(
        self,
        flow: Flow,
        pinned: Collection[sympy.Symbol] | None,
        aliases: Mapping[fx.Node, fx.Node] = {},
    ) -> None:
        self.flow, self.symbols, self.aliases = flow, Symbols(pinned), aliases
        self.inputs: list[fx.Node] = []
        self.numbers: list[fx.Node] = []
        self.origins: dict[Value, fx.Node] = {}
        self._tensors: dict[fx.Node, Any] = {}
        self._outside: list[_Allocation] = []

    def run(self, node: fx.Node) -> None:
        """Translate `node`. Raises `Unsupported`."""
        if is_unpacking(node):
            parts, position = self._tensors.get(node.args[0]), node.args[1]  # type: ignore[arg-type]
            if not isinstance(parts, list) or not isinstance(position, int):
                raise Unsupported("it unpacks the result of an unknown op")
            self._tensors[node] = parts[position]
            return
        if (trace := self.flow.facts[node].trace) is None:
            raise Unsupported("it cannot be traced on plain tensors")
        slots = {i: self._tensor(source) for i, source in enumerate(tensor_arguments(node))}
        given = {tensor.buffer for tensor in slots.values()}
        for step in trace.steps:
            self._step(node, step, trace.tensors, slots)
        results = [slots.get(slot.index) for slot in trace.results]
        needed = range(len(results)) if isinstance(example(node), Tensor) else _items_used(node)
        if not all(results[position] for position in needed if results):
            raise Unsupported("it returns a tensor that no rule computes")
        # Other nodes can reach new memory only through the tensor that is returned.
        own = [
            _Tensor(_Allocation(self._read(x))) if x and x.buffer not in given else x
            for x in results
        ]
        if isinstance(example(node), Tensor):
            self._tensors[node] = own[0]
        elif any(self.flow.creators[s] is node for user in node.users for s in storages(user)):
            raise Unsupported("it returns several new tensors, which are not simply unpacked")
        else:
            self._tensors[node] = own

    def value(self, node: fx.Node) -> Value:
        """What the tensor of `node` holds now."""
        return self._read(self._tensor(node))

    def plan(self, exports: Sequence[fx.Node], device: str) -> Plan:
        outputs = [Output(self.value(node), self.symbols.layout(example(node))) for node in exports]
        writes = [write for buffer in self._outside for write in self._net_writes(buffer)]
        inputs = tuple(self.symbols.layout(example(node)) for node in self.inputs)
        counts = len(self.numbers), len(self.symbols.free)
        return Plan(device, inputs, *counts, tuple(outputs), tuple(writes))

    def _net_writes(self, buffer: _Allocation) -> list[Write]:
        """The writes to `buffer`. Overlapping ones become one, as stores are unordered."""
        pairs = itertools.combinations((write.target for write in buffer.writes), 2)
        if all(itertools.starmap(values.are_disjoint, pairs)):
            return buffer.writes
        if any(write.target.op == "take" for write in buffer.writes):
            raise Unsupported("it scatters into a tensor that it also writes in another way")
        assert buffer.outside and buffer.value
        return [Write(self._input(buffer.outside), buffer.value)]

    def _tensor(self, node: fx.Node) -> _Tensor:
        while node in self.aliases:
            node = self.aliases[node]
        if node not in self._tensors:
            self._outside.append(_Allocation(outside=node))
            self._tensors[node] = _Tensor(self._outside[-1])
        return self._tensors[node]  # type: ignore[no-any-return]

    def _input(self, node: fx.Node) -> Value:
        if node not in self.inputs:
            self.inputs.append(node)
        fake = example(node)
        return values.tensor_input(
            self.inputs.index(node), self.symbols.shape(fake), fake.dtype.to_real()
        )

    def _read(self, tensor: _Tensor, base: Value | None = None) -> Value:
        buffer = tensor.buffer
        if buffer.literal is not None:
            raise Unsupported("it computes with a literal tensor")
        if buffer.value is None and buffer.outside:
            buffer.value = self._input(buffer.outside)
        value = base or buffer.value
        assert value is not None
        for view in tensor.views:
            value = view(value)
        scatters = (write.target for write in buffer.writes if write.target.op == "take")
        if not all(values.are_disjoint(target, value) for target in scatters):
            raise Unsupported("it uses a tensor after a scatter into it")
        return value

    def _constant(self, tensor: _Tensor) -> Value | None:
        buffer, data = tensor.buffer, tensor.buffer.literal
        if buffer.outside and not tensor.views and (found := constant(self.flow, buffer.outside)):
            pinned = self.symbols.pinned
            if pinned is None or free_symbols(*found[1]) <= set(pinned):
                data = found[0]
                for size in found[1]:
                    self.symbols.size(size)  # records that the plan relies on its value
        if data is None or data.is_floating_point() or not data.numel():
            return None
        with real_execution():
            return values.table(data.long().flatten().tolist(), tuple(data.shape))

    def _number(self, node: fx.Node, scalar: Any) -> Value:
        if isinstance(scalar, float) or (
            isinstance(scalar, int) and abs(scalar) <= _EXACT_IN_FLOAT64
        ):
            return values.number(scalar)
        for source in node.all_input_nodes if isinstance(scalar, SYMBOLIC) else ():
            if (
                isinstance(given := example(source), SYMBOLIC)
                and given.node.expr == scalar.node.expr
            ):
                if source not in self.numbers:
                    self.numbers.append(source)
                return values.argument(self.numbers.index(source))
        raise Unsupported(f"it has the operand {scalar!r}")

    def _step(
        self, node: fx.Node, step: Step, fakes: Sequence[Tensor], slots: dict[int, _Tensor]
    ) -> None:
        results = [fakes[slot.index] for slot in step.results]
        if literal := _literal(step, fakes, slots):
            slots[step.results[0].index] = literal
            return
        if (rule := rule_for(step.op)) is None or not results:
            raise Unsupported(f"fuserope has no rule for {step.op.name()}")
        if rule.kind != Kind.VIEW and not any(concrete(x.numel()) for x in results):
            if rule.kind == Kind.BLANK:  # as BatchNorm's workspace; using it is refused
                return
            raise Unsupported("its result is empty")
        if {"dim", "dims"} & step.arguments.keys() and _has_no_dimension(step, fakes):
            raise Unsupported("it names a dimension of a tensor that has none")
        if results[0].dtype.to_real() not in _DTYPES or results[0].dtype == torch.complex32:
            raise Unsupported(f"its result is {results[0].dtype}")
        if op_name(step.op) == "detach" and self.flow.is_tracked(node):
            # Factories such as `empty_like` detach their own result, which has no history.
            held = _computed(slots, step.arguments["self"]).buffer.value
            if not held or held.op not in ("nothing", "full"):
                raise Unsupported("it detaches from autograd")

        def operand(slot: Slot, base: Value | None = None) -> Operand:
            tensor = _computed(slots, slot)
            if fakes[slot.index].device != results[0].device and tensor.buffer.literal is None:
                raise Unsupported("its tensors are on different devices")
            dtype = fakes[slot.index].dtype.to_real()
            if dtype not in _READABLE and dtype != results[0].dtype:
                raise Unsupported(f"it computes with {dtype}")
            read = (lambda: base) if base else partial(self._read, tensor)
            known = partial(self._constant, tensor)
            return Operand(fakes[slot.index], self.symbols, read, known, tensor.offset)

        def apply(base: Value | None = None) -> list[Any]:
            given = {name: value for name, value in step.arguments.items() if name != "out"}
            operands = map_aggregate(
                given, lambda x: operand(x, base) if isinstance(x, Slot) else x
            )
            about = partial(self._number, node), partial(_is_picked, self.flow, node)
            made = rule.apply(Site(results, self.symbols, *about), **operands)
            made = made if isinstance(made, list) else [made]
            self._record_origin(node, (v for v in made if isinstance(v, Value)))
            return made

        if step.op._schema.is_mutable:
            if (written := step.arguments.get("out", step.arguments.get("self"))) is None:
                raise Unsupported("it updates statistics or other state beside its result")
            target = _computed(slots, written)
            self._write(target, apply()[0], node)
            slots[step.results[0].index] = target
        elif rule.kind == Kind.VIEW:
            source, parent = _computed(slots, step.arguments["self"]), step.arguments["self"].index
            for i, slot in enumerate(step.results):
                view = partial(lambda i, base: apply(base)[i], i)
                offset = source.offset + _offset(fakes[slot.index]) - _offset(fakes[parent])
                slots[slot.index] = _Tensor(source.buffer, (*source.views, view), offset)
        else:
            for slot, value in zip(step.results, apply()):
                if not isinstance(value, Value):
                    raise Unsupported("it scatters into a new tensor")
                slots[slot.index] = _Tensor(_Allocation(value))

    def _write(self, target: _Tensor, new: Any, node: fx.Node) -> None:
        buffer = target.buffer
        if isinstance(new, tuple):
            if not buffer.outside or buffer.value is not self._input(buffer.outside):
                raise Unsupported("it scatters into a tensor of the region")
            buffer.writes.append(Write(*new))
            return
        view = self._read(target)
        if view is new:
            return
        if buffer.outside:
            buffer.writes.append(Write(self._read(target, self._input(buffer.outside)), new))
        assert buffer.value is not None
        buffer.value = values.written(view, buffer.value, new)
        self._record_origin(node, [buffer.value])

    def _record_origin(self, node: fx.Node, made: Iterable[Value]) -> None:
        for value in values.toposort(made, lambda v: () if v in self.origins else v.args):
            self.origins.setdefault(value, node)


def _computed(slots: dict[int, _Tensor], slot: Slot) -> _Tensor:
    if slot.index not in slots:
        raise Unsupported("it uses a tensor that no rule computes")
    return slots[slot.index]


def _has_no_dimension(step: Step, fakes: Sequence[Tensor]) -> bool:
    """Whether the op names a dimension of a 0-dimensional tensor, which torch allows."""
    source = step.arguments.get("self")
    reshapes = op_name(step.op) in ("unsqueeze", "squeeze")
    return isinstance(source, Slot) and not fakes[source.index].dim() and not reshapes


def _offset(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize


def _literal(step: Step, fakes: Sequence[Tensor], slots: dict[int, _Tensor]) -> _Tensor | None:
    """A Python list used as an index appears as a real tensor, then moves to the device."""
    source = step.arguments.get("self")
    if not isinstance(source, Slot) or op_name(step.op) not in ("lift_fresh", "_to_copy"):
        return None
    if source.index not in slots and not isinstance(fakes[source.index], FakeTensor):
        return _Tensor(_Allocation(literal=fakes[source.index]))
    known = slots.get(source.index)
    return known if known and known.buffer.literal is not None else None


def _items_used(node: fx.Node) -> list[Any]:
    return [user.args[1] for user in node.users if is_unpacking(user) and user.users]


def _is_picked(flow: Flow, node: fx.Node) -> bool:
    largest = max(tensor_arguments(node), key=lambda x: concrete(example(x).numel()))
    creators = (flow.creators[storage] for storage in storages(largest))
    return all({"index", "index_select"}.intersection(flow.facts[x].ops) for x in creators)

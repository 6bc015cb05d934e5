"""The graph as memories, the ATen ops that fill them, and the views through which they are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.symbols import SYMBOLIC, expression, hint
from fuserope.compat.tracing import pytree, storage_key
from fuserope.graph.examples import example, reads_metadata
from fuserope.graph.flow import Flow, storages
from fuserope.graph.trace import Slot, Step, Trace, is_unpacking, tensor_arguments
from fuserope.graph.walk import reached
from fuserope.patterns.decode.addresses import Strided

aten = torch.ops.aten
Time = tuple[fx.Node, int]
"""A node, and how many of its steps have run."""


@dataclass(frozen=True)
class Memory:
    root: fx.Node
    """The node that allocates it. For an input, or a view that is not looked through, that node."""
    temporary: int | None = None
    """Tells apart the memories that never leave `root`. None for the one that it returns."""


class View(NamedTuple):
    memory: Memory
    place: Strided
    fake: Tensor


class Fill(NamedTuple):
    """A write to a memory. One that is not understood has no step."""

    time: Time
    step: Step | None = None
    target: View | None = None


def size_symbols(numbers: Any) -> set[sympy.Symbol]:
    symbolic = (n for n in pytree.tree_leaves(numbers) if isinstance(n, SYMBOLIC))
    return {symbol for number in symbolic for symbol in expression(number).free_symbols}


def is_view_step(step: Step, trace: Trace) -> bool:
    source = step.arguments.get("self")
    if step.op._schema.is_mutable or not isinstance(source, Slot) or not step.results:
        return False
    ends = (trace.tensors[slot.index] for slot in (source, step.results[0]))
    return len(set(map(storage_key, ends))) == 1


class Memories:
    """Answers for one state of a graph: make a new one after an edit."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._views: dict[fx.Node, View] = {}
        self._slots: dict[fx.Node, list[View]] = {}
        self._fills: dict[Memory, list[Fill]] = {}

    def trace(self, node: fx.Node) -> Trace | None:
        """None also if a size depends on data."""
        trace = self.flow.facts[node].trace
        if node not in self._slots and trace and not all(map(has_hints, trace.tensors)):
            return None
        return trace

    def view(self, node: fx.Node) -> View:
        """The tensor that `node` returns."""
        if node not in self._views:
            # Earlier views go first, so that a long chain of them needs no recursion.
            for source in sorted(reached([node], self._unknown_parents)):
                if isinstance(fake := example(source), Tensor) and source not in self._views:
                    own = View(Memory(source), Strided.of(fake), fake)
                    self._views[source] = self._through(source, own) or own
        return self._views[node]

    def _unknown_parents(self, node: fx.Node) -> list[fx.Node]:
        if not (self.trace(node) or is_unpacking(node)):
            return []
        parents = (x for x in node.all_input_nodes if storages(x) & storages(node))
        return [x for x in parents if x not in self._views]

    def slots(self, node: fx.Node) -> list[View]:
        """The tensors of `node`'s trace."""
        if node not in self._slots:
            trace = self.trace(node)
            assert trace
            views = [self.view(source) for source in tensor_arguments(node)]
            bases = dict(zip(map(storage_key, trace.tensors), views))
            if isinstance(example(node), Tensor):
                result = trace.tensors[trace.results[0].index]
                origin = Strided.of(result, -hint(result.storage_offset()))
                bases.setdefault(storage_key(result), View(Memory(node), origin, result))
            for number, fake in list(enumerate(trace.tensors))[len(views) :]:
                temporary = View(Memory(node, number), Strided.of(fake), fake)
                views.append(_within(bases.setdefault(storage_key(fake), temporary), fake))
            self._slots[node] = views
        return self._slots[node]

    def fills(self, memory: Memory) -> list[Fill]:
        """Every write to `memory`, in order."""
        if memory not in self._fills:
            found = self._steps_filling(memory, memory.root)
            if memory.temporary is None:
                writers = {
                    n for key in storages(memory.root) for n in self.flow.writers.get(key, ())
                }
                for writer in sorted(node for node in writers if node > memory.root):
                    found += self._steps_filling(memory, writer) or [Fill((writer, 0))]
            self._fills[memory] = found
        return self._fills[memory]

    def filled_by(self, node: fx.Node) -> View | None:
        """Where `node` puts its result: in its own tensor, or in a part of an argument."""
        trace = self.trace(node)
        if trace and trace.writes:
            targets = [
                self.slots(node)[step.results[0].index] for step in trace.steps if _writes(step)
            ]
            return targets[0] if len(targets) == 1 and targets[0].memory.root is not node else None
        if trace and isinstance(example(node), Tensor) and self.view(node).memory.root is node:
            return None if self.is_view(node) else self.view(node)
        return None

    def is_view(self, node: fx.Node) -> bool:
        """Whether `node` only hands on its arguments' memory, without touching it."""
        facts = self.flow.facts[node]
        return facts.pure and bool(storages(node)) and storages(node) <= facts.reads

    def accessors(self, memory: Memory) -> list[fx.Node]:
        """The nodes that may read or write the storage behind `memory`, in order."""
        shared = storages(memory.root)
        pending = [self.flow.creators.get(key, memory.root) for key in shared]
        seen: set[fx.Node] = set()
        while pending:
            users = pending.pop().users.keys() - seen
            seen |= users
            pending += [user for user in users if storages(user) & shared]
        return sorted(node for node in seen if not (self.is_view(node) or reads_metadata(node)))

    def _steps_filling(self, memory: Memory, node: fx.Node) -> list[Fill]:
        trace = self.trace(node)
        if not trace:
            return []
        found = []
        for number, step in enumerate(trace.steps):
            for slot in () if is_view_step(step, trace) else step.results:
                if (target := self.slots(node)[slot.index]).memory == memory:
                    found.append(Fill((node, number), step, target))
        return found

    def _through(self, node: fx.Node, own: View) -> View | None:
        """`node` as a view of another node's memory, if it is one that can be looked through."""
        maker, item = node.args if is_unpacking(node) else (node, 0)
        assert isinstance(maker, fx.Node)
        trace = self.trace(maker)
        if not trace or not isinstance(item, int) or not trace.results:
            return None
        result = trace.tensors[trace.results[item].index]
        arguments = dict(zip(map(storage_key, trace.tensors), tensor_arguments(maker)))
        if storage_key(result) not in arguments or not all(map(_keeps_meaning, trace.steps)):
            return None
        seen = _within(self.view(arguments[storage_key(result)]), result)
        parent = self.view(seen.memory.root)
        if own.fake.dtype != parent.fake.dtype or own.fake.is_neg():
            return None
        if parent.fake.requires_grad and any(
            step.op is aten.detach.default for step in trace.steps
        ):
            return None
        if seen.memory.root.op == "placeholder" and _picks_one_of_many(node, parent, trace):
            # `cache[layer]` is a memory of its own, so that all layers have one plan.
            call = node.target, node.args, node.kwargs
            twins = (n for n in seen.memory.root.users if (n.target, n.args, n.kwargs) == call)
            return own._replace(memory=Memory(min(twins, default=node)))
        # Looking through `hidden[:, -1]` would tie the graph to one sequence length.
        dropped = size_symbols(list(parent.fake.shape)) - size_symbols(list(own.fake.shape))
        if dropped and not any(self.flow.writers.get(key) for key in storages(node)):
            filled_by = {fill.step and fill.step.op for fill in self.fills(seen.memory)}
            if aten.cat.default not in filled_by:
                return None
        return seen


def has_hints(tensor: Tensor) -> bool:
    return None not in map(hint, (*tensor.shape, *tensor.stride(), tensor.storage_offset()))


def _within(base: View, fake: Tensor) -> View:
    """A tensor of a trace, in which `base` lay at the start of its storage."""
    return View(
        base.memory, Strided.of(fake, base.place.offset + hint(fake.storage_offset())), fake
    )


def _writes(step: Step) -> bool:
    return bool(step.op._schema.is_mutable and step.results)


def _keeps_meaning(step: Step) -> bool:
    """False for ops whose result depends on the strides, or that change a tensor's metadata."""
    return step.op is not aten.as_strided.default and torch.Tag.inplace_view not in step.op.tags


def _picks_one_of_many(node: fx.Node, parent: View, trace: Trace) -> bool:
    if is_unpacking(node) or example(tensor_arguments(node)[0]) is not parent.fake:
        return False
    picks = (aten.select.int, aten.slice.Tensor)
    first = trace.steps[0] if trace.steps else None
    if trace.writes or not first or first.op not in picks or first.arguments["dim"] != 0:
        return False
    return bool(hint(example(node).numel()) < hint(parent.fake.numel()))

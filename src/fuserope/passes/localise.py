"""Moves each rotation of DTensors onto this rank's shards, where the other passes can fuse it.

Before:  q = rope(norm(q, w), cos, sin)                                         all DTensors
After:   q = from_local(rope(norm(to_local(q), to_local(w)), to_local(cos), to_local(sin)))

An op that needs a collective, such as a mean over a sharded axis, stays a DTensor op.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.dtensor import even_dims, from_local, shard, to_local
from fuserope.compat.tracing import pytree, without_guards
from fuserope.graph.examples import call, example, reads_metadata, set_example, tensors_in
from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.trace import Slot, Step, Trace, fingerprint, is_unpacking, tensor_arguments
from fuserope.passes.context import Context
from fuserope.passes.insert import Inserter
from fuserope.patterns.rope.rotations import find_rotations
from fuserope.patterns.shards import local_groups, local_trace


def localise(flow: Flow, context: Context) -> None:
    copies = [_LocalCopy(flow, group) for group in local_groups(flow)]
    rotations = find_rotations(GraphInfo(flow))[0] if copies else []
    seeds = {seed for rotation in rotations for seed in rotation.ends}
    for copy in copies:
        if seeds.isdisjoint(copy.added):
            copy.discard()
        else:
            copy.take_over()


class _LocalCopy:
    """Repeats a group of DTensor nodes on shards. Nothing uses the copy until it takes over."""

    def __init__(self, flow: Flow, group: Sequence[fx.Node]) -> None:
        self.flow, self.group, self.insert = flow, group, Inserter(flow)
        self.mode = flow.facts[group[0]].mode
        self.local: dict[fx.Node, fx.Node] = {}
        self.added: list[fx.Node] = []
        for node in group:
            self.local[node] = self.insert.before(node, partial(self._copy, node))

    def discard(self) -> None:
        for node in reversed(self.added):
            if not node.users:
                self.flow.erase(node)

    def take_over(self) -> None:
        inside = set(self.group)
        peer = tensor_arguments(self.added[0])[0]  # the DTensor that the first node unwraps
        for node in reversed(self.group):
            for query in [user for user in node.users if reads_metadata(user)]:
                self.insert.answer(query)
            if users := sorted(user for user in node.users if user not in inside):
                # As late as can be, so that the fused call can wait for its other rotations.
                place = users[0] if self.flow.facts[users[0]].mode == self.mode else node
                whole = self.insert.before(place, partial(self._wrap, node, peer))
                node.replace_all_uses_with(whole)
                for user in users:
                    self.flow.refresh(user)
            self.flow.erase(node)
            if self.local[node].target is not to_local:
                self.local[node].name = node.name  # reports know the original graph

    def _wrap(self, node: fx.Node, peer: fx.Node) -> fx.Node:
        fake = example(node)
        layout = even_dims(fake), self.insert.size(fake.shape), self.insert.size(fake.stride())
        whole = self.flow.graph.call_function(from_local, (self.local[node], peer, *layout))
        whole.meta = dict(node.meta)
        return whole

    def _copy(self, node: fx.Node) -> fx.Node:
        for source in tensor_arguments(node):
            if source not in self.local:
                self.local[source] = self._unwrap(source, node)
        given: Any = node.args, node.kwargs
        args, kwargs = fx.map_arg(given, lambda source: self.local.get(source, source))
        if is_unpacking(node):
            return self._add(node, "call_function", operator.getitem, args, kwargs)
        trace = local_trace(self.flow, node)
        assert trace
        if self._means_the_same(node, trace, args, kwargs):
            return self._add(node, node.op, node.target, args, kwargs)
        slots = {Slot(i): self.local[source] for i, source in enumerate(tensor_arguments(node))}
        last = slots[Slot(0)]
        for step in trace.steps:
            last = self._add(node, "call_function", step.op, *self._arguments(step, slots))
            for i, slot in enumerate(step.results):
                several = not isinstance(example(last), Tensor)
                picks: Any = "call_function", operator.getitem, (last, i), {}
                slots[slot] = self._add(node, *picks) if several else last
        return slots[trace.results[0]] if isinstance(example(node), Tensor) else last

    def _unwrap(self, source: fx.Node, user: fx.Node) -> fx.Node:
        fake, dims = example(source), even_dims(tensors_in(example(user))[0])
        node = self.flow.graph.call_function(to_local, (source, dims))
        with without_guards(shard(fake).fake_mode):  # type: ignore[attr-defined]
            local = shard(fake).detach().requires_grad_(fake.requires_grad and self.mode.grad)
        node.meta = dict(user.meta)
        self.added.append(set_example(node, local))
        return node

    def _means_the_same(self, node: fx.Node, trace: Trace, args: Any, kwargs: Any) -> bool:
        """Not so for a `view` to global sizes, or where DTensor cuts a replicated operand."""
        trial = self.flow.graph.create_node(node.op, node.target, args, kwargs)
        set_example(trial, pytree.tree_map(shard, example(node)))
        direct = self.flow.tracer.trace(trial, self.mode)
        self.flow.graph.erase_node(trial)
        return direct is not None and _outline(direct) == _outline(trace)

    def _arguments(self, step: Step, slots: dict[Slot, fx.Node]) -> tuple[Any, Any]:
        def convert(value: Any) -> Any:
            return slots[value] if isinstance(value, Slot) else self.insert.size(value)

        args, kwargs = [], {}
        for parameter in step.op._schema.arguments:
            value = pytree.tree_map(convert, step.arguments[parameter.name])
            if not (parameter.has_default_value() or parameter.kwarg_only):
                args.append(value)
            elif value != parameter.default_value:
                kwargs[parameter.name] = value
        return tuple(args), kwargs

    def _add(self, original: fx.Node, op: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
        node = self.flow.graph.create_node(op, target, args, kwargs)
        fake_mode = example(self.added[0]).fake_mode
        with without_guards(fake_mode), self.mode.without_autograd():
            torch.set_grad_enabled(self.mode.grad)
            result = call(node, *fx.map_arg((args, kwargs), example))
        node.meta = dict(original.meta)
        self.added.append(set_example(node, result))
        return node


def _outline(trace: Trace) -> list[Any]:
    shapes = [fingerprint(tensor.shape) for tensor in trace.tensors]
    return [(step.op, [shapes[slot.index] for slot in step.results]) for step in trace.steps]

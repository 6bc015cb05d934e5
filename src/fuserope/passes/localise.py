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

from torch import Tensor, fx

from fuserope.compat.dtensor import even_dims, from_local, shard, to_local
from fuserope.compat.tracing import pytree, without_guards
from fuserope.graph.examples import example, reads_metadata, set_example, tensors_of
from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.trace import Trace, fingerprint, is_unpacking, tensor_arguments
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor
from fuserope.passes.inline import replay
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
            copy.commit()


class _LocalCopy:
    """Repeats a group of DTensor nodes on shards. Nothing uses the copy until `commit`."""

    def __init__(self, flow: Flow, group: Sequence[fx.Node]) -> None:
        self.flow, self.group, self.editor = flow, group, Editor(flow)
        self.mode = flow.facts[group[0]].mode
        self.local: dict[fx.Node, fx.Node] = {}
        self.added: list[fx.Node] = []
        for node in group:
            self.local[node] = self._copy(node)

    def discard(self) -> None:
        self.editor.erase_dead(self.added, replaced=self.added)

    def commit(self) -> None:
        inside = set(self.group)
        peer = tensor_arguments(self.added[0])[0]  # the DTensor that the first node unwraps
        for node in reversed(self.group):
            for query in [user for user in node.users if reads_metadata(user)]:
                self.editor.fold_query(query)
            if users := sorted(user for user in node.users if user not in inside):
                # As late as can be, so that the fused call can wait for its other rotations.
                place = users[0] if self.flow.facts[users[0]].mode == self.mode else node
                self.editor.replace(node, self._wrap(node, peer, place))
            self.flow.erase(node)
            if self.local[node].target is not to_local:
                self.local[node].name = node.name  # reports know the original graph

    def _wrap(self, node: fx.Node, peer: fx.Node, before: fx.Node) -> fx.Node:
        fake = example(node)
        layout = self.editor.size(before, (tuple(fake.shape), fake.stride()))
        args = self.local[node], peer, even_dims(fake), *layout
        return self.editor.insert(before, from_local, args, value=fake, like=node)

    def _copy(self, node: fx.Node) -> fx.Node:
        for source in tensor_arguments(node):
            if source not in self.local:
                self.local[source] = self._unwrap(source, node)
        given: Any = node.args, node.kwargs
        args, kwargs = fx.map_arg(given, lambda source: self.local.get(source, source))
        if is_unpacking(node):
            return self._add(node, operator.getitem, args, kwargs)
        trace = local_trace(self.flow, node)
        assert trace
        if self._runs_unchanged_on_shards(node, trace, args, kwargs):
            return self._add(node, node.target, args, kwargs)
        shards = [self.local[source] for source in tensor_arguments(node)]
        slots = replay(trace, shards, partial(self._add, node), partial(self.editor.size, node))
        return slots[trace.results[0].index if isinstance(example(node), Tensor) else -1]

    def _unwrap(self, source: fx.Node, user: fx.Node) -> fx.Node:
        fake, dims = example(source), even_dims(tensors_of(user)[0])
        with without_guards(shard(fake).fake_mode):  # type: ignore[attr-defined]
            local = shard(fake).detach().requires_grad_(fake.requires_grad and self.mode.grad)
        return self._add(user, to_local, (source, dims), value=local)

    def _add(self, before: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        self.added.append(self.editor.insert(before, *args, **kwargs))
        return self.added[-1]

    def _runs_unchanged_on_shards(
        self, node: fx.Node, trace: Trace, args: Any, kwargs: Any
    ) -> bool:
        """Whether the same call works on shards. A `view` to global sizes does not, for example."""
        trial = self.flow.graph.create_node(node.op, node.target, args, kwargs)
        set_example(trial, pytree.tree_map(shard, example(node)))
        direct = self.flow.tracer.trace(trial, self.mode)
        self.flow.graph.erase_node(trial)
        return direct is not None and _outline(direct) == _outline(trace)


def _outline(trace: Trace) -> list[Any]:
    shapes = [fingerprint(tensor.shape) for tensor in trace.tensors]
    return [(step.op, [shapes[slot.index] for slot in step.results]) for step in trace.steps]

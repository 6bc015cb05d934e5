"""Finds the DTensor ops that each rank runs on its own shards, with no collective."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from torch import fx

from fuserope.compat.dtensor import even_dims
from fuserope.graph.examples import tensors_of
from fuserope.graph.flow import Flow
from fuserope.graph.rules import op_name, rule_for
from fuserope.graph.trace import Step, Trace, is_unpacking, slots_in


def local_trace(flow: Flow, node: fx.Node) -> Trace | None:
    """The ops on this rank's shards. The ones that DTensor runs to learn shapes are left out."""
    if not (trace := flow.tracer.trace(node, flow.facts[node].mode, shards=True)):
        return None
    needed = set(trace.results)
    steps: list[Step] = []
    for step in reversed(trace.steps):
        if needed.intersection(step.results):
            needed.update(slots_in(step.arguments))
            steps.insert(0, step)
    return replace(trace, steps=tuple(steps))


def local_groups(flow: Flow) -> list[list[fx.Node]]:
    """Connected nodes that are local, are spread alike, and have a product among them."""
    keys: dict[fx.Node, Hashable] = {}
    groups: dict[fx.Node, list[fx.Node]] = {}
    products = set()
    for node in flow.graph.nodes:
        if is_unpacking(node):
            key = keys.get(node.all_input_nodes[0])
        elif (key := _spread(flow, node)) and (ops := _local_ops(flow, node)) is not None:
            products |= {node} if "mul" in ops else set()
        else:
            key = None
        if key is None:
            continue
        keys[node], groups[node] = key, [node]
        for source in node.all_input_nodes:
            if keys.get(source) == key and groups[source] is not groups[node]:
                small, large = sorted((groups[source], groups[node]), key=len)
                large += small
                groups |= dict.fromkeys(small, large)
    distinct = {id(group): group for group in groups.values()}.values()
    return [sorted(group) for group in distinct if products.intersection(group)]


def _spread(flow: Flow, node: fx.Node) -> Hashable:
    """The mode, the mesh and its dimensions that shard the result. None if it is not so simple.

    Nodes that differ in this would disagree on whether an input's gradient is a partial sum.
    """
    results, tensors = tensors_of(node), tensors_of(node, *node.all_input_nodes)
    if not results or None in map(even_dims, tensors) or flow.is_written(node):
        return None
    sharded = tuple(dim is not None for dim in even_dims(results[0]) or ())
    return flow.facts[node].mode, results[0].device_mesh, sharded  # type: ignore[attr-defined]


def _local_ops(flow: Flow, node: fx.Node) -> set[str] | None:
    trace = local_trace(flow, node)
    if not trace or trace.writes or not all(rule_for(s.op) or s.op.is_view for s in trace.steps):
        return None
    return {op_name(step.op) for step in trace.steps}

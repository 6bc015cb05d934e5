"""Reads each integer back from the device once, before the layers that need it.

Before::

    x = attend(x, cu_seqlens, (cu_seqlens[1:] - cu_seqlens[:-1]).max().item())
    x = attend(x, cu_seqlens, (cu_seqlens[1:] - cu_seqlens[:-1]).max().item())

After::

    longest = (cu_seqlens[1:] - cu_seqlens[:-1]).max().item()
    x = attend(x, cu_seqlens, longest)
    x = attend(x, cu_seqlens, longest)

Where the graph itself copies `cu_seqlens` from the CPU, the first line runs on that source.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from fuserope.compat.symbols import unbacked_symbols
from fuserope.graph.equal_values import EqualValues
from fuserope.graph.examples import example, is_fractional, is_item, tensors_of
from fuserope.graph.flow import Flow, can_reorder, storages
from fuserope.graph.source_lines import hoisted, location, module_path, target_name
from fuserope.graph.trace import tensor_arguments
from fuserope.ir.remarks import Hoisted, Location
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor
from fuserope.passes.merge_equal import equal_groups
from fuserope.patterns.tables import is_integral, upstream

ON_HOST = "fuserope_on_host"
"""Marks, in a node's `meta`, a copy to the host that only our own ops read."""


def hoist_read_backs(flow: Flow, context: Context) -> None:
    if not any(map(_is_read_back, flow.graph.nodes)) or not can_reorder(flow):
        return
    context.remarks += _merge(flow)
    values = EqualValues(flow)
    on_device = {node for node in flow.facts if _is_on_device(node)}
    for node in [node for node in flow.graph.nodes if _is_read_back(node)]:
        if _compute_on_host(values, node, on_device):
            context.remarks.append(hoisted(node, "read-back (computed on the host instead)", 1))
    _move_up(flow)


def _is_read_back(node: fx.Node) -> bool:
    item = is_item(node) and bool(node.users)
    return ON_HOST in node.meta or (item and is_integral(node.all_input_nodes[0]))


def _merge(flow: Flow) -> Iterator[Hoisted]:
    values = EqualValues(flow)
    # Dynamo's fake shapes would go on naming a symbol whose node is gone.
    in_shapes = unbacked_symbols([tensors_of(node) for node in flow.graph.nodes])
    copies: dict[Location, list[fx.Node]] = defaultdict(list)
    kept: dict[Location, fx.Node] = {}
    for group in equal_groups(values):
        for node in group[1:] if is_item(group[0]) else ():
            if _is_read_back(node) and not unbacked_symbols(example(node)) & in_shapes:
                Editor(flow).replace(node, group[0])
                copies[location(node)].append(node)
                kept.setdefault(location(node), group[0])
    for line, nodes in copies.items():
        yield Hoisted(line, module_path(kept[line]), "read-back (item)", len(nodes))
        Editor(flow).erase_dead(nodes)


def _compute_on_host(values: EqualValues, read: fx.Node, on_device: set[fx.Node]) -> bool:
    """Repeat the integer work behind `read` on the CPU tensors that it started from, if any."""
    flow, source = values.flow, read.all_input_nodes[0]
    if source not in on_device:
        return False
    chain = sorted(upstream(values, [source], on_device))
    if not all(_can_repeat(values, node, read) for node in chain):
        return False
    on_host: dict[fx.Node, fx.Node] = {}
    for node in chain:
        args: Any
        if _is_conversion(values, node):
            original = values.sources[node][0]
            args = on_host.get(original, original), example(node).dtype
            on_host[node] = Editor(flow).insert(read, "to", args)
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: on_host.get(x, x))
        kwargs = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
        on_host[node] = Editor(flow).insert(read, node.target, args, kwargs)
    done = not any(map(_is_on_device, on_host.values()))
    if done:
        Editor(flow).replace(source, on_host[source], [read])
    Editor(flow).erase_dead([source if done else on_host[source]])
    return done


def _is_on_device(node: fx.Node) -> bool:
    return any(not tensor.is_cpu for tensor in tensors_of(node))


def _is_conversion(values: EqualValues, node: fx.Node) -> bool:
    """A change of device or dtype, which may have nothing to do."""
    traced = values.flow.facts[node].trace and isinstance(example(node), Tensor)
    return bool(
        traced and values.sources[node] and set(values.flow.facts[node].ops) <= {"_to_copy"}
    )


def _can_repeat(values: EqualValues, node: fx.Node, at: fx.Node) -> bool:
    """Whether `node` is integer arithmetic whose inputs are unchanged up to `at`."""
    flow = values.flow
    facts = flow.facts[node]
    if not (node.op.startswith("call") and facts.pure and is_integral(node)):
        return False
    tensors = [source for source in values.sources[node] if tensors_of(source)]
    if not _is_conversion(values, node) and not set(tensor_arguments(node)) <= set(tensors):
        return False
    return all(map(is_integral, tensors)) and not any(
        flow.writes_between(storage, node, at) for storage in facts.reads | storages(node)
    )


def _move_up(flow: Flow) -> None:
    """Start each read-back as early as its inputs allow, while the device has little queued."""
    values = EqualValues(flow)
    reads = [node for node in flow.graph.nodes if _is_read_back(node)]
    movable = {
        node
        for node, facts in flow.facts.items()
        if node.op.startswith("call") and facts.pure and not _has_floats(node)
    }
    moving, first = upstream(values, reads, movable) & movable, next(iter(flow.graph.nodes))
    barrier = first
    for node in list(flow.graph.nodes):
        if _is_barrier(flow, node):
            barrier = node
        elif node in moving:
            read = flow.facts[node].reads
            writes = [w for storage in read for w in flow.writes_between(storage, barrier, node)]
            if (anchor := max([*node.all_input_nodes, *writes, barrier])) is not node.prev:
                anchor.append(node)


def _has_floats(node: fx.Node) -> bool:
    return any(map(is_fractional, tensors_of(node, *node.all_input_nodes)))


def _is_barrier(flow: Flow, node: fx.Node) -> bool:
    """Whether it is an input, or an effect that must have happened if a read-back raises.

    Grad mode and autocast leave integers alone, and a write to a temporary is never seen.
    """
    facts = flow.facts[node]
    if facts.pure:
        return node.op == "placeholder"
    if facts.trace and tensors_of(node):
        return facts.trace.random or any(map(flow.is_foreign, facts.writes))
    return target_name(node) not in ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")

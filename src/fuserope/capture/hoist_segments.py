"""Replaces a Python loop over the segments of a packed sequence by one op.

Before, in every layer::

    splits = [x.split(lengths.tolist(), dim=2) for x in (q, k, v)]
    torch.cat([sdpa(*segment).transpose(1, 2) for segment in zip(*splits)], dim=1)

After::

    on_host = lengths.cpu()  # once
    torch.ops.fuserope.segment_attention(q, k, v, on_host, ...)

Neither the lengths nor their number is part of the graph, so a new image size needs no new graph.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from torch import fx

from fuserope.capture.read_backs import segments
from fuserope.capture.read_backs.items import CaptureDeclined
from fuserope.graph.equal_values import EqualValues
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Flow, picks_attention_kernel
from fuserope.graph.source_lines import location, module_path, target_name
from fuserope.ir.remarks import Hoisted, Location
from fuserope.kernels.custom_ops.segment_attention import segment_attention
from fuserope.passes.editor import Editor
from fuserope.passes.hoist_read_backs import ON_HOST

_STAND_INS = (segments.split_stand_in, segments.attention_stand_in, segments.cat_stand_in)


def hoist_segments(flow: Flow, lists: list[fx.Node]) -> list[Hoisted]:
    """Replace the loops over the `tolist` results `lists`. Raises `CaptureDeclined` otherwise."""
    graph = flow.graph
    if picks_attention_kernel(flow):
        raise CaptureDeclined("the model picks its attention kernel with `sdpa_kernel`", lists[0])
    for node in lists:
        if not node.users or any(user.target is not segments.split_stand_in for user in node.users):
            raise CaptureDeclined("the graph ends before the list of lengths is used up", node)
    for node in graph.nodes:
        if node.target in _STAND_INS:
            flow.declare_read_only(node)
    values = EqualValues(flow)
    cats = graph.find_nodes(op="call_function", target=segments.cat_stand_in)
    inside = _between(flow, cats)
    found = {cat: _checked_match(values, cat, inside) for cat in cats}
    remarks = _remarks(values, lists)
    shared: dict[Hashable, fx.Node] = {}
    for cat, attention in found.items():
        lengths = attention.operands[0].lengths
        key = values.final(lengths)
        if key not in shared:
            shared[key] = _copy_to_host(flow, lengths)
        _replace(flow, cat, attention, shared[key])
    for node in sorted({*cats, *inside, *lists}, reverse=True):
        flow.erase(node)
    graph.lint()
    flow.module.recompile()
    return remarks


def _checked_match(
    values: EqualValues, cat: fx.Node, inside: set[fx.Node]
) -> segments.SegmentAttention:
    flow, attention = values.flow, segments.match(cat)
    lists = [operand.lengths for operand in attention.operands]
    if len(set(map(values.final, lists))) > 1:
        raise CaptureDeclined("Q, K and V are split by different lengths", cat)
    node = min(lists)
    while node is not cat:
        if not (node in inside or flow.facts[node].pure):
            raise CaptureDeclined(
                f"`{target_name(node)}` has effects between `split` and `cat`", node
            )
        node = node.next
    return attention


def _between(flow: Flow, cats: list[fx.Node]) -> set[fx.Node]:
    """The nodes that work on stand-in segments. Nothing but the `cats` may carry on from them."""
    inside: set[fx.Node] = set()
    for node in flow.graph.nodes:
        follows = not inside.isdisjoint(node.all_input_nodes) and node not in cats
        if node.target is segments.split_stand_in or follows:
            if node.op == "output":
                raise CaptureDeclined("the graph ends before the segments are joined", max(inside))
            if tensors_in(example(node)) and not node.users:
                raise CaptureDeclined("a segment is used for something besides attention", node)
            inside.add(node)
    return inside


def _copy_to_host(flow: Flow, at: fx.Node) -> fx.Node:
    on_host = Editor(flow).insert(at, "to", (at.all_input_nodes[0], "cpu"), {"copy": True})
    on_host.meta[ON_HOST] = True
    return on_host


def _replace(
    flow: Flow, cat: fx.Node, attention: segments.SegmentAttention, lengths: fx.Node
) -> None:
    operands, dtype = [], example(cat).dtype
    for operand in attention.operands:
        node = operand.packed
        if operand.order != tuple(sorted(operand.order)):
            node = Editor(flow).insert(cat, "permute", (node, operand.order))
        if example(node).dtype != dtype and flow.facts[cat].mode.autocast:
            node = Editor(flow).insert(cat, "to", (node, dtype))
        operands.append(node)
    flags = attention.is_causal, attention.scale, attention.enable_gqa, list(attention.order)
    arguments = (*operands, lengths, *flags)
    cat.replace_all_uses_with(Editor(flow).insert(cat, segment_attention, arguments))


def _remarks(values: EqualValues, lists: list[fx.Node]) -> list[Hoisted]:
    lines: dict[Location, list[fx.Node]] = defaultdict(list)
    seen = set()
    for node in lists:
        if values.final(node) in seen:
            lines[location(node)].append(node)
        seen.add(values.final(node))
    return [
        Hoisted(line, module_path(nodes[0]), "read-back (tolist)", len(nodes))
        for line, nodes in lines.items()
    ]

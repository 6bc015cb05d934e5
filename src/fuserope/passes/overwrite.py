"""Runs an unfused activation in place if nothing else needs its input. The kernel is the same.

Before:  h = linear(x); y = gelu(h)          After:  h = linear(x); y = gelu_(h)
"""

from __future__ import annotations

import torch
from torch import fx

from fuserope.graph.examples import example
from fuserope.graph.flow import Flow, can_reorder, storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.rules import op_name
from fuserope.graph.trace import Slot, fingerprint
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor
from fuserope.patterns.glue.costs import LARGE

_ACTIVATIONS = "gelu", "silu", "relu", "sigmoid", "tanh", "mish"


def overwrite_inputs(flow: Flow, context: Context) -> None:
    if flow.owner or not can_reorder(flow):
        return
    info = GraphInfo(flow)
    for node in list(flow.graph.nodes):
        steps = flow.facts[node].steps if flow.facts[node].pure else ()
        if len(steps) == 1 and op_name(steps[0].op) in _ACTIVATIONS and _may_overwrite(info, node):
            target = getattr(torch.ops.aten, f"{op_name(steps[0].op)}_").default
            settings = {k: v for k, v in steps[0].arguments.items() if not isinstance(v, Slot)}
            new = Editor(flow).insert(node, target, (*node.all_input_nodes,), settings)
            Editor(flow).replace(node, new)
            flow.erase(node)


def _may_overwrite(info: GraphInfo, node: fx.Node) -> bool:
    flow, (source,) = info.flow, node.all_input_nodes
    (storage,), x, y = storages(source), example(source), example(node)
    maker = flow.creators[storage]
    return (
        not (flow.facts[node].mode.grad or flow.is_foreign(storage) or x.requires_grad)
        and flow.facts[maker].pure
        and flow.facts[maker].mode.inference == flow.facts[node].mode.inference
        and numel(maker) == numel(node) >= LARGE
        and fingerprint(x) == fingerprint(y)
        and set(info.accessors(storage)) == {node}
    )

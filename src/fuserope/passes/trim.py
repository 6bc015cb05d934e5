"""Removes the calls that fusion has left and that only cost host time.

Before:  a = linear(silu(t)); h = dropout(h, training=False); b = linear(silu(t))
After:   s = silu(t); a = linear(s); b = linear(s)
"""

from __future__ import annotations

import torch
from torch import fx

from fuserope.graph.equal_values import EqualValues, returned_argument
from fuserope.graph.flow import Flow, can_reorder
from fuserope.graph.source_lines import target_name
from fuserope.kernels.custom_ops.plan_op import runner_of
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor
from fuserope.passes.merge_equal import equal_groups, merge
from fuserope.patterns.glue.costs import is_small
from fuserope.patterns.tables import allocates

_MAY_BE_IDLE = "dropout", "to", "type_as", "float", "half", "bfloat16"


def trim(flow: Flow, context: Context) -> None:
    """A graph without a fused call stays as it is, so that it needs no guard."""
    if not (can_reorder(flow) and any(runner_of(node.target) for node in flow.graph.nodes)):
        return
    for node in list(flow.graph.nodes):
        if source := _passed_on(flow, node):
            Editor(flow).replace(node, source)
            flow.erase(node)
    values = EqualValues(flow)
    small = (group for group in equal_groups(values) if is_small(group[0]))
    merge(values, [[node for node in group if allocates(flow, node)] for group in small])


def _passed_on(flow: Flow, node: fx.Node) -> fx.Node | None:
    """The argument that `node` returns without any work, whatever its real strides are."""
    trace, given = flow.facts[node].trace, (*node.args, *node.kwargs.values())
    if not trace or trace.steps or target_name(node) not in _MAY_BE_IDLE or flow.owner:
        return None
    relays = any(isinstance(x, torch.memory_format) for x in given)
    return None if relays else returned_argument(node, trace)

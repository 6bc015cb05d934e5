"""Moves the layers' arithmetic on their own counters to the start, where one launch does it all.

Before:  a = steps + count0; count0 += n; layer(a); b = steps + count1; count1 += n; layer(b)
After:   a = steps + count0; count0 += n; b = steps + count1; count1 += n; layer(a); layer(b)
"""

from __future__ import annotations

from torch import fx

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import Flow, can_reorder, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.rules import Kind
from fuserope.graph.walk import reached
from fuserope.kernels.target import runs_kernels
from fuserope.passes.context import Context
from fuserope.patterns.glue.costs import is_counter
from fuserope.patterns.tables import is_integral


def hoist_counters(flow: Flow, context: Context) -> None:
    """Move the counters up. Not on the CPU, where launches are cheap and a layer can raise."""
    inputs = flow.graph.find_nodes(op="placeholder")
    counters = [node for node in inputs if is_counter(node) and flow.is_written(node)]
    counters = [node for node in counters if runs_kernels(example(node).device)]
    if len(counters) < 2 or not can_reorder(flow):
        return
    info = GraphInfo(flow, Kind.NONE)
    uses = {user for x in counters for s in storages(x) for user in info.accessors(s)}
    # They join the work on the mask, which reads one of them first.
    last = first = min(uses)
    ready = {node for node in flow.graph.nodes if node <= first or node.op == "placeholder"}
    for node in sorted(node for node in uses - ready if is_integral(node)):
        needed = reached([node], lambda n: (x for x in n.all_input_nodes if x not in ready))
        moving = sorted(needed)
        if all(_may_move(info, step, last, moving) for step in moving):
            for step in moving:
                last.append(step)
                last = step
            ready.update(moving)


def _may_move(info: GraphInfo, node: fx.Node, after: fx.Node, together: list[fx.Node]) -> bool:
    flow, facts = info.flow, info.flow.facts[node]
    if not tensors_of(node):
        return facts.pure and not facts.reads
    if not (is_integral(node) and info.supported(node)) or facts.mode != flow.facts[after].mode:
        return False
    if info.of(node).kind & Kind.COPY or any(
        flow.writes_between(s, after, node) for s in facts.reads
    ):
        return False
    passed = (user for s in facts.writes for user in info.accessors(s) if after < user < node)
    return all(user in together for user in passed)

"""Makes a graph carry its plans, so that it can be saved.

Before:  y = rope_<digest>(x, cos, s0)          After:  y = rope_stored(text, [x, cos], [s0])[0]
"""

from __future__ import annotations

import operator

from torch import fx

from fuserope.compat.tracing import graph_modules
from fuserope.graph.examples import example, set_example, tensors_in
from fuserope.kernels.custom_ops.plan_op import PlanOp
from fuserope.kernels.custom_ops.portable import portable_call


def make_portable(root: fx.GraphModule) -> None:
    for module in graph_modules(root):
        graph = module.graph
        for node in list(graph.nodes):
            if not (family := PlanOp.family(node.target)):
                continue
            node.target, node.args = portable_call(family[0], node.args)
            if family[0].plan.written:
                continue
            if len(results := tensors_in(example(node))) == 1:
                with graph.inserting_after(node):
                    first = graph.call_function(operator.getitem, (node, 0))
                first.meta = dict(node.meta)
                node.replace_all_uses_with(first, lambda user: user is not first)  # noqa: B023
            set_example(node, results)
        module.recompile()

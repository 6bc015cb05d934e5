"""Makes a graph carry its plans, so that it can be saved.

Before:  y = rope_<digest>(x, cos, s0)          After:  y = rope_stored(text, [x, cos], [s0])[0]
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from fuserope.compat.tracing import graph_modules
from fuserope.deploy.stored_ops import MAX_RESULTS, portable_call
from fuserope.graph.examples import example, set_example, tensors_in
from fuserope.graph.node_info import GraphInfo
from fuserope.ir.remarks import Reason
from fuserope.kernels.custom_ops.plan_op import runner_of
from fuserope.passes.fuse import dispensable
from fuserope.regions.extraction import Extraction
from fuserope.regions.region import Refusal


def make_portable(root: fx.GraphModule) -> None:
    for module in graph_modules(root):
        graph = module.graph
        for node in list(graph.nodes):
            if not (runner := runner_of(node.target)):
                continue
            node.target, node.args = portable_call(runner, node.args)
            if runner.plan.written:
                continue
            if len(results := tensors_in(example(node))) == 1:
                with graph.inserting_after(node):
                    first = graph.call_function(operator.getitem, (node, 0))
                first.meta = dict(node.meta)
                node.replace_all_uses_with(first, lambda user: user is not first)  # noqa: B023
            set_example(node, results)
        module.recompile()


def check_storable(info: GraphInfo, found: Extraction) -> None:
    """Raises `Refusal` for a region whose call does not fit the schema of any stored op."""
    if not all(isinstance(example(x), torch.SymInt) for x in found.numbers):
        why = "an op that is to be saved cannot take a float that varies"
    elif found.plan.written and len(found.plan.outputs) > MAX_RESULTS:
        why = f"an op that is to be saved cannot write, and have over {MAX_RESULTS} results too"
    else:
        return
    drop = dispensable(info, found.region, None)
    raise Refusal(Reason.UNSUPPORTED_TENSOR, why, found.region.first, drop)

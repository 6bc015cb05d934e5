"""Makes a graph carry its plans, so that it can be saved.

Before:  y = rope_<digest>(x, cos, s0)          After:  y = rope_stored(text, [x, cos], [s0])[0]
"""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch import fx

from fuserope.autograd.accumulation import Accumulation
from fuserope.autograd.rules import needs_gradient
from fuserope.compat.tracing import graph_modules
from fuserope.deploy.stored_ops import MAX_RESULTS, portable_call
from fuserope.graph.examples import example, is_fractional, set_example, tensors_of
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.walk import reached
from fuserope.ir.plan import STEPS
from fuserope.ir.remarks import Reason
from fuserope.kernels.custom_ops.plan_op import runner_of
from fuserope.passes.fuse import Check, node_to_drop
from fuserope.regions.extraction import Extraction
from fuserope.regions.region import Refusal


def make_portable(root: fx.GraphModule, differentiable: bool) -> None:
    """The calls of a `differentiable` graph also carry the nodes that they replace."""
    for module in graph_modules(root):
        graph = module.graph
        for node in list(graph.nodes):
            if not (runner := runner_of(node.target)):
                continue
            node.target, node.args = portable_call(runner, node.args, differentiable)
            if runner.plan.written:
                continue
            if len(results := tensors_of(node)) == 1:
                with graph.inserting_after(node):
                    first = graph.call_function(operator.getitem, (node, 0))
                first.meta = dict(node.meta)
                node.replace_all_uses_with(first, lambda user: user is not first)  # noqa: B023
            set_example(node, results)
        module.recompile()


def keeps_gradient_order(given: fx.GraphModule) -> Check:
    """A check that autograd will add the gradients of a rewritten `given` in eager's order.

    The rewrite runs without gradients, so it follows the arguments and weights that need one.
    """
    names = {
        node.name for node in given.graph.nodes if node.op == "placeholder" and needs_gradient(node)
    }
    names |= {name for name, weight in given.named_parameters() if weight.requires_grad}

    def users(node: fx.Node) -> Iterator[fx.Node]:
        passing = (user for user in node.users if user.target is not torch.ops.aten.detach.default)
        return (user for user in passing if any(map(is_fractional, tensors_of(user))))

    def check(info: GraphInfo, found: Extraction) -> None:
        graph = info.flow.graph
        sources = *graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr")
        tracked = set(reached((x for x in sources if {x.name, x.target} & names), users))
        if found.plan.kind not in STEPS and not found.plan.written:
            Accumulation(info, found, tracked.__contains__).check([])

    return check


def check_storable(info: GraphInfo, found: Extraction) -> None:
    """Raises `Refusal` for a region whose call does not fit the schema of any stored op."""
    if not all(isinstance(example(x), torch.SymInt) for x in found.numbers):
        why = "an op that is to be saved cannot take a float that varies"
    elif found.plan.written and len(found.plan.outputs) > MAX_RESULTS:
        why = f"an op that is to be saved cannot write, and have over {MAX_RESULTS} results too"
    else:
        return
    drop = node_to_drop(info, found.region, None)
    raise Refusal(Reason.UNSUPPORTED_TENSOR, why, found.region.first, drop)

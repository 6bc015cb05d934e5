"""Prepares a traced backward pass for fusion, and prints the fused one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuserope.graph.examples import example
from fuserope.graph.flow import Flow
from fuserope.runtime.analysis import call_sites
from fuserope.runtime.program import Run, program
from fuserope.runtime.spec import RuntimeSpec

aten = torch.ops.aten
MAX_EXACT_COUNT = 2**24
"""ATen may count in float32."""
_SUM, _VIEW = aten.sum.dim_IntList, aten.view.default
_METHODS = {_SUM: "sum", _VIEW: "view", aten._unsafe_view.default: "view"}


def simplify(graph: fx.Graph) -> None:
    """Take out of the way what would cut the recomputation off from the gradients."""
    for loss in graph.find_nodes(op="call_function", target=aten.nll_loss_forward.default):
        _count_targets(graph, loss)
    graph.eliminate_dead_code()
    _sum_last(graph)


def _count_targets(graph: fx.Graph, loss: Any) -> None:
    """The divisor of a mean loss follows from the targets alone."""

    def call(op: Any, x: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        node = graph.call_function(op, (x, *args), kwargs)
        node.meta["val"] = op(example(x), *args, **kwargs)
        return node

    _, targets, weight, reduction, ignored = loss.args
    if weight is None and reduction and example(targets).numel() <= MAX_EXACT_COUNT:
        for total in [user for user in loss.users if user.args[1] == 1]:
            with graph.inserting_before(loss):
                count = call(aten.sum.default, call(aten.ne.Scalar, targets, ignored))
                count = call(aten._to_copy.default, count, dtype=example(total).dtype)
            total.replace_all_uses_with(count)


def _sum_last(graph: fx.Graph) -> None:
    """Move the sums that are results, such as a weight's gradient, behind all other work."""
    tail = graph.output_node()
    for node in reversed(list(graph.nodes)):
        if node.target in (_SUM, _VIEW) and all(user >= tail for user in node.users):
            tail.prepend(node)
            tail = node


def _fold_into_sum(view: Any) -> None:
    """A result `x.sum(dims, keepdim=True).view(...)` that only drops those dimensions again."""
    total, output = view.args[0], view.graph.output_node()
    if total.target is _SUM and [*total.users, *view.users] == [view, output]:
        x, dims, *keeps = total.args
        kept = example(total).shape[len(dims or ()) :]
        leading = keeps == [True] and dims and [*dims] == [*range(len(dims))]
        if leading and str(kept) == str(example(view).shape):
            total.args = x, dims
            view.replace_all_uses_with(total)
            view.graph.erase_node(view)


def programs(flow: Flow) -> Callable[[int | None], Run | None]:
    """Give a function for the place of an argument that may be overwritten, or for None.

    It makes the graph's program, or returns None if no result can take that argument's memory.
    """
    graph = flow.graph
    sites = {None: call_sites(flow)}
    arguments = enumerate(graph.find_nodes(op="placeholder"))
    donating: Any = {place: call_sites(flow, spare) for place, spare in arguments}
    sites |= {place: found for place, found in donating.items() if found != sites[None]}
    for view in graph.find_nodes(op="call_function", target=_VIEW):
        _fold_into_sum(view)
    for node in graph.nodes:
        if node.target in _METHODS:  # a method takes a third of an op's host time
            node.op, node.target = "call_method", _METHODS[node.target]
    (module := flow.module).recompile()
    return functools.cache(lambda n: program(module, RuntimeSpec(sites[n])) if n in sites else None)

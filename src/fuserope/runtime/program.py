"""Prints a rewritten graph as straight-line Python, which frees each tensor at its last use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuserope.compat.dispatch import is_profiling, is_watched
from fuserope.compat.tracing import compiled_forward
from fuserope.ir.schedule import Schedule
from fuserope.runtime.sites import site

Run = Callable[..., Any]
MAX_BRANCH_ROWS = 256
"""A product with more rows fills the GPU by itself."""


def program(module: fx.GraphModule, schedule: Schedule, branching: bool = False) -> Run:
    """With `branching`, for a CUDA graph: independent products go to streams of their own."""
    if not (schedule.sites or branching):
        return compiled_forward(module)  # type: ignore[no-any-return]
    graph, nodes = fx.Graph(), {node.name: node for node in module.graph.nodes}
    groups = {group[0]: group for group in schedule.branches} if branching else {}
    copies: dict[fx.Node, fx.Node] = {}
    for node in nodes.values():
        if node.name in schedule.sites:
            function, given = _site(node, [nodes[name] for name in schedule.sites[node.name]])
            copies[node] = graph.call_function(function, tuple(copies[x] for x in given))
        elif node.name in groups:
            products = [nodes[name] for name in groups[node.name]]
            operands = fx.map_arg(tuple(x.args for x in products), copies.__getitem__)
            results = graph.call_function(side_by_side, operands)
            for place, product in enumerate(products):
                copies[product] = graph.call_function(operator.getitem, (results, place))
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta, copies[node].type = {}, None
    views = {nodes[name] for names in schedule.sites.values() for name in names}
    for view in sorted(views, reverse=True):
        for part in (user for user in view.users if user.target is operator.getitem):
            _erase_if_unused(graph, copies, part)
        _erase_if_unused(graph, copies, view)
    direct = compiled_forward(fx.GraphModule(module, graph))
    if branching:
        return direct  # type: ignore[no-any-return]
    plain = functools.cache(lambda: compiled_forward(module))
    return lambda *args: (plain() if is_profiling() or is_watched() else direct)(*args)


def _erase_if_unused(graph: fx.Graph, copies: dict[fx.Node, fx.Node], node: fx.Node) -> None:
    if node in copies and not copies[node].users:
        graph.erase_node(copies.pop(node))


def _site(call: fx.Node, views: Sequence[fx.Node]) -> tuple[Run, list[fx.Node]]:
    """The function that stands for `call` and its `views`, and the nodes that it takes."""
    needed = (x for node in (*views, call) for x in node.all_input_nodes if x not in views)
    given = list(dict.fromkeys(needed))
    values: dict[fx.Node, Any] = {n: n.meta.get("example_value", n.meta.get("val")) for n in given}
    tensors = [node for node in given if isinstance(values[node], Tensor)]
    owners = {node: place for place, node in enumerate(given) if node in tensors}
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{place}") for place, node in enumerate(given)}
    for view in views:
        copies[view] = graph.node_copy(view, copies.__getitem__)
        copies[view].meta = {}
        owners[view] = next(owners[x] for x in view.all_input_nodes if x in owners)
    graph.output(fx.map_arg(call.args, copies.__getitem__))

    def kind(node: fx.Node) -> str:
        if node not in tensors:
            return "number"
        fixed = all(type(n) is int for n in (*values[node].shape, *values[node].stride()))
        return "fixed" if fixed and node.op == "placeholder" else "tensor"

    printed = functools.cache(lambda: compiled_forward(fx.GraphModule({}, graph)))
    places = [owners[x] for x in call.args if isinstance(x, fx.Node) and x in owners]
    device = values[tensors[0]].device
    return site(
        call.target, lambda *x: printed()(*x), list(map(kind, given)), places, device
    ), given


@functools.cache
def _side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(*products: tuple[Tensor, ...]) -> list[Tensor]:
    """`F.linear` for each. All have ended for the current stream when this returns."""
    x = products[0][0]
    if x.numel() > MAX_BRANCH_ROWS * x.shape[-1]:
        return [F.linear(*operands) for operands in products]
    main, results = torch.cuda.current_stream(), []
    streams = [_side_stream(x.device, number) for number in range(len(products) - 1)]
    for stream, operands in zip(streams, products[1:]):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results.append(F.linear(*operands))
    results.insert(0, F.linear(*products[0]))
    for stream in streams:
        main.wait_stream(stream)
    return results

"""Prints a rewritten graph as straight-line Python, which frees each tensor at its last use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuserope.compat.cuda_graphs import private_stream
from fuserope.compat.dispatch import is_profiling, is_watched
from fuserope.compat.tracing import compiled_forward
from fuserope.runtime.pool import pool_of
from fuserope.runtime.sites import site
from fuserope.runtime.spec import CallSite, RuntimeSpec

Run = Callable[..., Any]
_RETRY = """\
while True:
    try: {}; break
    except torch.OutOfMemoryError:
        if not self.release(): raise
"""
MAX_BRANCH_ROWS = 256
"""A product with more rows fills the GPU by itself."""


def program(module: fx.GraphModule, spec: RuntimeSpec, branching: bool = False) -> Run:
    """With `branching`, for a CUDA graph: independent products go to streams of their own."""
    if not (spec.sites or spec.capturing):
        return compiled_forward(module)  # type: ignore[no-any-return]
    graph, nodes = fx.Graph(), {node.name: node for node in module.graph.nodes}
    groups = {group[0]: group for group in spec.branches} if branching else {}
    copies: dict[fx.Node, fx.Node] = {}
    sites: dict[Hashable, Run] = {}
    for node in nodes.values():
        if node.name in spec.sites:
            about = spec.sites[node.name]
            given = tuple(copies[nodes[name]] for name in about.given)
            copies[node] = graph.call_function(_site(node, about, nodes, sites), given)
        elif node.name in groups:
            products = [nodes[name] for name in groups[node.name]]
            operands = fx.map_arg(tuple(x.args for x in products), copies.__getitem__)
            results = graph.call_function(side_by_side, operands)
            for place, product in enumerate(products):
                copies[product] = graph.call_function(operator.getitem, (results, place))
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta, copies[node].type = {}, None
    views = {nodes[name] for about in spec.sites.values() for name in about.views}
    for view in sorted(views, reverse=True):
        for part in (user for user in view.users if user.target is operator.getitem):
            _erase_if_unused(graph, copies, part)
        _erase_if_unused(graph, copies, view)
    if spec.capturing and not branching:
        graph.on_generate_code(lambda _: _retrying)
    printed, capturing = fx.GraphModule(module, graph), spec.capturing
    printed.release = lambda: capturing and pool_of(capturing.device).release()  # type: ignore[assignment]
    direct = compiled_forward(printed)
    if branching:
        return direct  # type: ignore[no-any-return]
    plain = functools.cache(lambda: compiled_forward(module))
    return lambda *args: (plain() if is_profiling() or is_watched() else direct)(*args)


def _retrying(body: list[str]) -> list[str]:
    """A statement that runs out of memory drops the device's CUDA graphs, and runs again."""
    lines = filter(str.strip, "".join(body).splitlines())
    return [_RETRY.format(line) for line in lines if not line.startswith("#")]


def _erase_if_unused(graph: fx.Graph, copies: dict[fx.Node, fx.Node], node: fx.Node) -> None:
    if node in copies and not copies[node].users:
        graph.erase_node(copies.pop(node))


def _site(
    call: fx.Node, about: CallSite, nodes: dict[str, fx.Node], sites: dict[Hashable, Run]
) -> Run:
    """Equal layers share one of the `sites`, so that only the first works out each new length."""
    given, graph = [nodes[name] for name in about.given], fx.Graph()
    owners = {x: place for place, x in enumerate(given)}
    copies = {node: graph.placeholder(f"x{place}") for place, node in enumerate(given)}
    for view in map(nodes.__getitem__, about.views):
        copies[view] = graph.node_copy(view, copies.__getitem__)
        copies[view].meta = {}
        owners[view] = next(
            owners[x] for x in view.all_input_nodes if about.given.get(x.name) != "number"
        )
    graph.output(fx.map_arg(call.args, copies.__getitem__))
    places = [owners[x] for x in call.args if isinstance(x, fx.Node)]
    op: Any = call.target
    views, kinds = functools.partial(_interpret, graph), list(about.given.values())
    if hasattr(op, "history"):
        run = site(op.runner, lambda *x: views(*map(_detached, x)), kinds, places, about.device)
        return op.history.around(run, op, about.donor)  # type: ignore[no-any-return]
    numbers = {node: f"%{place}" for place, node in enumerate(graph.nodes)}
    steps = [(x.target, fx.map_arg((x.args, x.kwargs), numbers.get)) for x in graph.nodes]
    if (key := (op, repr(steps), *kinds, about.device, about.donor)) not in sites:
        sites[key] = site(op.runner, views, kinds, places, about.device, about.donor)
    return sites[key]


def _detached(x: Any) -> Any:
    return x.detach() if getattr(x, "requires_grad", False) else x


def _interpret(graph: fx.Graph, *args: Any) -> Any:
    """The views are built once for each layout, which is not worth printing them."""
    return fx.Interpreter(torch.nn.Module(), graph=graph).run(*args, enable_io_processing=False)


def side_by_side(*products: tuple[Tensor, ...]) -> list[Tensor]:
    """`F.linear` for each. All have ended for the current stream when this returns."""
    x = products[0][0]
    if x.numel() > MAX_BRANCH_ROWS * x.shape[-1]:
        return [F.linear(*operands) for operands in products]
    main, results = torch.cuda.current_stream(), []
    streams = [private_stream(x.device, number) for number in range(1, len(products))]
    for stream, operands in zip(streams, products[1:]):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results.append(F.linear(*operands))
    results.insert(0, F.linear(*products[0]))
    for stream in streams:
        main.wait_stream(stream)
    return results
